//! A setting's value apart from its notation. TOML, JSON and flags are all read into a [`Node`],
//! and the normal form and JSON are both written from one, so a key means the same everywhere.

use std::fmt;

use serde::{Serialize, Serializer};
use toml::Spanned;
use toml::de::DeValue;

use crate::diagnosis::Diagnosis;

/// For the addresses or the routes of one interface, and for the patterns of `include`.
pub const LONGEST_LIST: usize = 4096;

/// Reads one value as people type it.
pub type Parser<T> = fn(&str) -> Result<T, Diagnosis>;

/// What is wrong, and at which byte of the file.
#[derive(Debug)]
pub struct Fault {
    pub offset: usize,
    pub diagnosis: Diagnosis,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Node {
    /// Where the value, or its key, starts in its file; 0 if it is not from a file.
    #[serde(skip)]
    pub offset: usize,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Value {
    /// Every number and switch that is read is text too, so that quotes change nothing.
    Text(String),
    Integer(i64),
    Bool(bool),
    List(Vec<Node>),
    #[serde(serialize_with = "as_object")]
    Table(Vec<Entry>),
    /// The name of a type that no key takes.
    Other(&'static str),
}

/// A key and its value.
pub type Entry = (String, Node);

impl From<Value> for Node {
    fn from(value: Value) -> Self {
        Self { offset: 0, value }
    }
}

impl Node {
    pub fn text(text: impl fmt::Display) -> Self {
        Value::Text(text.to_string()).into()
    }

    /// A table's entries are put in the order of the file, so that its first fault is reported.
    pub fn from_toml(toml: &Spanned<DeValue>) -> Self {
        let value = match toml.get_ref() {
            DeValue::String(text) => Value::Text(text.trim().into()),
            DeValue::Integer(number) => Value::Text(number.to_string().replacen('+', "", 1)),
            DeValue::Float(number) => Value::Text(number.as_str().into()),
            DeValue::Boolean(flag) => Value::Text(flag.to_string()),
            DeValue::Array(items) => Value::List(items.iter().map(Self::from_toml).collect()),
            DeValue::Table(table) => {
                let mut entries = Vec::new();
                for (key, value) in table {
                    let node = Self { offset: key.span().start, ..Self::from_toml(value) };
                    entries.push((key.get_ref().to_string(), node));
                }
                entries.sort_by_key(|(_, node)| node.offset);
                Value::Table(entries)
            }
            other @ DeValue::Datetime(_) => Value::Other(other.type_str()),
        };
        Self { offset: toml.span().start, value }
    }

    /// A key whose value is null is taken to be left out.
    pub fn from_json(json: &serde_json::Value) -> Self {
        use serde_json::Value as Json;
        Self::from(match json {
            Json::String(text) => Value::Text(text.trim().into()),
            Json::Number(_) | Json::Bool(_) => Value::Text(json.to_string()),
            Json::Array(items) => Value::List(items.iter().map(Self::from_json).collect()),
            Json::Object(object) => {
                let given = object.iter().filter(|(_, value)| !value.is_null());
                let entries = given.map(|(key, value)| (key.clone(), Self::from_json(value)));
                Value::Table(entries.collect())
            }
            Json::Null => Value::Other("null"),
        })
    }

    pub fn fault(&self, diagnosis: Diagnosis) -> Fault {
        Fault { offset: self.offset, diagnosis }
    }

    /// The entries of a table. Anything else has none.
    pub fn entries(&self) -> &[Entry] {
        match &self.value {
            Value::Table(entries) => entries,
            _ => &[],
        }
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.entries().iter().find(|(own, _)| own == key).map(|(_, node)| node)
    }

    /// The items of a list. Any other value stands for a list of one.
    pub fn items(&self) -> &[Self] {
        match &self.value {
            Value::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    /// Reads a single value.
    pub fn one<T>(&self, parse: Parser<T>) -> Result<T, Fault> {
        let refuse = |kind| {
            let cure = "give one number, true, false, or text in quotes";
            Err(Diagnosis::new(format!("this key takes no {kind}"), cure))
        };
        let parsed = match &self.value {
            Value::Text(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
                Err(Diagnosis::new("the value is not valid UTF-8", "save the file as UTF-8"))
            }
            Value::Text(text) => parse(text),
            Value::Integer(_) | Value::Bool(_) => parse(&self.to_string()),
            Value::List(_) => refuse("array"),
            Value::Table(_) => refuse("table"),
            Value::Other(kind) => refuse(kind),
        };
        parsed.map_err(|diagnosis| self.fault(diagnosis))
    }

    /// Reads a single value, for a setting that has none by default.
    pub fn optional<T>(&self, parse: Parser<T>) -> Result<Option<T>, Fault> {
        self.one(parse).map(Some)
    }

    /// Reads a list of single values.
    pub fn list<T>(&self, parse: Parser<T>) -> Result<Vec<T>, Fault> {
        self.each(|item| item.one(parse))
    }

    /// Reads a list of anything.
    pub fn each<T>(&self, read: impl Fn(&Self) -> Result<T, Fault>) -> Result<Vec<T>, Fault> {
        let items = self.items();
        if items.len() > LONGEST_LIST {
            let cause = format!("the list has {} entries", items.len());
            return Err(self.fault(Diagnosis::new(cause, format!("give at most {LONGEST_LIST}"))));
        }
        items.iter().map(read).collect()
    }
}

/// Prints as a TOML value on one line.
impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.value {
            // A JSON string is also a TOML one, but for the character DEL.
            Value::Text(text) => {
                let json = serde_json::Value::from(text.as_str()).to_string();
                f.write_str(&json.replace('\x7f', r"\u007f"))
            }
            Value::Integer(number) => number.fmt(f),
            Value::Bool(flag) => flag.fmt(f),
            Value::List(items) => write!(f, "[{}]", with_commas(items)),
            Value::Table(entries) => {
                let pairs = entries.iter().map(|(key, node)| format!("{key} = {node}"));
                write!(f, "{{ {} }}", with_commas(pairs))
            }
            Value::Other(kind) => kind.fmt(f),
        }
    }
}

fn with_commas(items: impl IntoIterator<Item: fmt::Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn as_object<S: Serializer>(entries: &[Entry], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(entries.iter().map(|(key, node)| (key, node)))
}
