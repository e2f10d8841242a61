//! The keys of a table as flags on the command line.

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use super::key::{Key, Table};
use super::node::{Node, Value};

/// The flags that were given for the keys of `T`.
#[derive(Clone, Debug)]
pub struct Flags<T: Table> {
    table: T,
    given: Vec<&'static Key<T>>,
}

impl<T: Table> Flags<T> {
    /// The table that the flags make on their own.
    pub fn table(&self) -> &T {
        &self.table
    }

    /// Sets the keys whose flags were given, and leaves the others.
    pub fn apply(&self, to: &mut T) {
        self.given.iter().for_each(|key| (key.copy)(to, &self.table));
    }
}

/// Each argument has its key's name for an id.
impl<T: Table> Args for Flags<T> {
    fn augment_args(command: Command) -> Command {
        command.args(T::KEYS.iter().filter_map(|key| Some(argument(key, key.flag?))))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: Table> FromArgMatches for Flags<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let entry = |key: &'static Key<T>| Some((key, (key.name.into(), value(matches, key)?)));
        let (given, entries) = T::KEYS.iter().filter_map(entry).unzip();
        let table = T::read(&Value::Table(entries).into())
            .map_err(|fault| clap::Error::raw(ErrorKind::ValueValidation, fault.diagnosis))?;
        Ok(Self { table, given })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

fn argument<T: Table>(key: &'static Key<T>, flag: &'static str) -> Arg {
    let argument = Arg::new(key.name).long(flag).help(help(key));
    let Some(value_name) = key.value_name else { return argument.action(ArgAction::SetTrue) };
    // Each value is tried at once, so that clap's message names its flag.
    let check = |text: &str| {
        let node = Node::text(text);
        (key.read)(&mut T::default(), &node).map(|()| node).map_err(|fault| fault.diagnosis)
    };
    argument
        .value_name(value_name)
        .value_parser(check)
        .allow_negative_numbers(true)
        .action(if is_list(key) { ArgAction::Append } else { ArgAction::Set })
        .value_delimiter(takes_commas(key).then_some(','))
}

fn default<T: Table>(key: &Key<T>) -> Option<Value> {
    (key.print)(&T::default()).map(|node| node.value)
}

fn is_list<T: Table>(key: &Key<T>) -> bool {
    matches!(default(key), Some(Value::List(_)))
}

fn takes_commas<T>(key: &Key<T>) -> bool {
    key.value_name.is_some_and(|name| name.contains(','))
}

fn help<T: Table>(key: &Key<T>) -> String {
    let default = match default(key) {
        Some(Value::Text(text)) => Some(text),
        Some(Value::Integer(number)) => Some(number.to_string()),
        Some(Value::Bool(on)) => key.value_name.map(|_| if on { "on" } else { "off" }.into()),
        _ => key.default_help.map(Into::into),
    };
    match default {
        Some(default) => format!("{} [default: {default}]", key.help),
        None if is_list(key) && !takes_commas(key) => format!("{}; may be repeated", key.help),
        None => key.help.into(),
    }
}

/// `None` if the key has no flag, or that was not given.
fn value<T: Table>(matches: &ArgMatches, key: &Key<T>) -> Option<Node> {
    if key.flag.is_none() {
        None
    } else if key.value_name.is_none() {
        matches.get_flag(key.name).then(|| Value::Bool(true).into())
    } else if is_list(key) {
        Some(Value::List(matches.get_many(key.name)?.cloned().collect()).into())
    } else {
        matches.get_one(key.name).cloned()
    }
}
