//! An `[[interface]]` table as a JSON object, for the control socket and the daemon's record.
//!
//! Both directions pass through the table's TOML, so that a key means the same everywhere.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::{Map, Value};
use toml::de::{DeTable, DeValue};

use super::keys;
use super::settings::{InterfaceConfig, quoted};

impl Serialize for InterfaceConfig {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let text = self.to_string();
        let file = DeTable::parse(&text).map_err(ser::Error::custom)?;
        to_json(&DeValue::Table(file.into_inner()))["interface"][0].serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for InterfaceConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = toml_entries(&Map::deserialize(deserializer)?).join("\n");
        let table = DeTable::parse(&text).map_err(|error| de::Error::custom(error.message()))?;
        keys::interface(table.get_ref()).map_err(|fault| de::Error::custom(fault.diagnosis))
    }
}

fn to_json(value: &DeValue) -> Value {
    match value {
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Integer(number) => number.as_str().parse::<u64>().ok().into(),
        DeValue::Boolean(flag) => (*flag).into(),
        DeValue::Array(items) => items.iter().map(|item| to_json(item.get_ref())).collect(),
        DeValue::Table(table) => {
            table.iter().map(|(key, value)| (key.to_string(), to_json(value.get_ref()))).collect()
        }
        // The normal form has neither.
        DeValue::Float(_) | DeValue::Datetime(_) => Value::Null,
    }
}

/// TOML has no null, which here means that the key is left out.
fn toml_entries(object: &Map<String, Value>) -> Vec<String> {
    let given = object.iter().filter(|(_, value)| !value.is_null());
    given.map(|(key, value)| format!("{} = {}", quoted(key), to_toml(value))).collect()
}

fn to_toml(value: &Value) -> String {
    match value {
        Value::String(text) => quoted(text),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(to_toml).collect::<Vec<_>>().join(", "))
        }
        Value::Object(object) => format!("{{ {} }}", toml_entries(object).join(", ")),
        Value::Null | Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}
