//! The keys of a table as flags on the command line.

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use super::key::{Flag, Key, ListFlag, Table};
use super::node::{Entry, Node, Value};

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
        let entry = |key: &'static Key<T>| {
            Some((key, Entry::new(key.name, value(matches, key.name, key.flag?)?)))
        };
        let (given, entries) = T::KEYS.iter().filter_map(entry).unzip();
        let table = T::read(&Value::Table(entries).into())
            .map_err(|fault| clap::Error::raw(ErrorKind::ValueValidation, fault.diagnosis))?;
        Ok(Self { table, given })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        let newer = Self::from_arg_matches(matches)?;
        newer.apply(&mut self.table);
        self.given.extend(newer.given);
        Ok(())
    }
}

fn argument<T: Table>(key: &'static Key<T>, flag: Flag) -> Arg {
    let argument = Arg::new(key.name).long(flag.name).help(help(key, flag));
    let Some(value_name) = flag.value_name else { return argument.action(ArgAction::SetTrue) };
    // Each value is tried at once, so that clap's message names its flag.
    let check = |text: &str| {
        let node = Node::text(text);
        (key.read)(&mut T::default(), &node).map(|()| node).map_err(|fault| fault.diagnosis)
    };
    argument
        .value_name(value_name)
        .value_parser(check)
        .allow_negative_numbers(true)
        .action(if flag.list.is_some() { ArgAction::Append } else { ArgAction::Set })
        .value_delimiter((flag.list == Some(ListFlag::WithCommas)).then_some(','))
}

fn help<T: Table>(key: &Key<T>, flag: Flag) -> String {
    let default = match (key.print)(&T::default()).map(|node| node.value) {
        Some(Value::Text(text)) => Some(text),
        Some(Value::Integer(number)) => Some(number.to_string()),
        Some(Value::Bool(on)) => flag.value_name.map(|_| if on { "on" } else { "off" }.into()),
        _ => key.default_help.map(Into::into),
    };
    match default {
        Some(default) => format!("{} [default: {default}]", key.help),
        None if flag.list == Some(ListFlag::Repeated) => format!("{}; may be repeated", key.help),
        None => key.help.into(),
    }
}

/// `None` if the flag was not given.
fn value(matches: &ArgMatches, id: &str, flag: Flag) -> Option<Node> {
    match (flag.value_name, flag.list) {
        (None, _) => matches.get_flag(id).then(|| Value::Bool(true).into()),
        (Some(_), None) => matches.get_one(id).cloned(),
        (Some(_), Some(_)) => Some(Value::List(matches.get_many(id)?.cloned().collect()).into()),
    }
}
