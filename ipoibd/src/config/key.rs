//! What is known of each key of a table, and reading and writing a table by its keys.

use super::node::{Entry, Fault, Node};
use crate::diagnosis::Diagnosis;

/// Declares a table's struct, its `Default`, and the list of its [`Key`]s. A key is written as:
///
/// ```text
/// /// One line of help
/// name: Type = default => reader(parser) as printer, option(...), ...;
/// ```
///
/// The reader is a method of [`Node`]: `one`, `optional`, `list` or `each`. The printer is needed
/// only where [`Print`](super::print::Print) will not do. The options are methods of [`Key`].
macro_rules! keys {
    (
        pub const $list:ident: &[Key<$table:ty>];

        $(#[$attribute:meta])*
        pub struct $struct:ident $(<$($parameter:ident = $usual:ty),+>)? {$(
            $(#[doc = $help:literal])+
            $key:ident: $type:ty = $default:expr => $reader:ident($parser:expr)
                $(as $printer:path)? $(, $option:ident($($argument:expr),*))*;
        )+}

        not keys {$(
            $(#[$field_attribute:meta])*
            $field:ident: $field_type:ty;
        )*}

        $($conversion:tt)*
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $struct $(<$($parameter = $usual),+>)? {
            $($(#[doc = $help])+ pub $key: $type,)+
            $($(#[$field_attribute])* pub $field: $field_type,)*
        }

        impl $(<$($parameter),+>)? Default for $struct $(<$($parameter),+>)? {
            fn default() -> Self {
                Self { $($key: $default,)+ $($field: Default::default(),)* }
            }
        }

        pub const $list: &[Key<$table>] = &[$(
            Key::<$table>::new(
                stringify!($key),
                concat!($($help),+),
                |table, node| node.$reader($parser).map(|value| table.$key = value),
                |table| keys!(@printer $($printer)?)(&table.$key),
                |to, from| to.$key.clone_from(&from.$key),
            )$(.$option($($argument),*))*
        ),+];

        keys!(@convert $struct [$($key)+ $($field)*] $($conversion)*);
    };
    (@printer) => { $crate::config::print::Print::print };
    (@printer $printer:path) => { $printer };
    // `..self` cannot change a struct's type parameters, so this moves each field by name.
    (
        @convert $struct:ident [$($field:ident)+]
        impl<$($old:ident),+> {
            $(#[$attribute:meta])*
            pub fn $name:ident<$($new:ident),+>(self, $($replaced:ident: $type:ty),+);
        }
    ) => {
        impl<$($old),+> $struct<$($old),+> {
            $(#[$attribute])*
            pub fn $name<$($new),+>(self, $($replaced: $type),+) -> $struct<$($new),+> {
                let replacements = ($($replaced,)+);
                let Self { $($field),+ } = self;
                $(drop($replaced);)+
                let ($($replaced,)+) = replacements;
                $struct { $($field),+ }
            }
        }
    };
    (@convert $struct:ident [$($field:ident)+]) => {};
}
pub(super) use keys;

/// One key of the table `T`.
#[derive(Debug)]
pub struct Key<T> {
    pub name: &'static str,
    pub help: &'static str,
    /// What holds without the key, if that is not a value that could be written.
    pub default_help: Option<&'static str>,
    pub flag: Option<Flag>,
    /// Whether its flag may be given with `--config`, and then holds for every table of the file.
    pub overrides_file: bool,
    /// Whether the normal form has the key even at its default.
    is_always_shown: bool,
    pub(super) read: fn(&mut T, &Node) -> Result<(), Fault>,
    pub(super) print: fn(&T) -> Option<Node>,
    pub(super) copy: fn(&mut T, &T),
}

/// A key on the command line.
#[derive(Clone, Copy, Debug)]
pub struct Flag {
    /// Without its dashes.
    pub name: &'static str,
    /// What the help calls its value. A flag with none turns its key on.
    pub value_name: Option<&'static str>,
    pub(super) list: Option<ListFlag>,
}

/// How a flag gives a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListFlag {
    Repeated,
    /// It may be repeated too.
    WithCommas,
}

impl<T> Key<T> {
    pub(super) const fn new(
        name: &'static str,
        help: &'static str,
        read: fn(&mut T, &Node) -> Result<(), Fault>,
        print: fn(&T) -> Option<Node>,
        copy: fn(&mut T, &T),
    ) -> Self {
        Self {
            name,
            help: help.trim_ascii(),
            default_help: None,
            flag: None,
            overrides_file: false,
            is_always_shown: false,
            read,
            print,
            copy,
        }
    }

    pub(super) const fn flag(self, name: &'static str, value_name: &'static str) -> Self {
        Self { flag: Some(Flag { name, value_name: Some(value_name), list: None }), ..self }
    }

    pub(super) const fn list_flag(
        self,
        name: &'static str,
        value_name: &'static str,
        list: ListFlag,
    ) -> Self {
        Self { flag: Some(Flag { name, value_name: Some(value_name), list: Some(list) }), ..self }
    }

    pub(super) const fn switch(self, name: &'static str) -> Self {
        Self { flag: Some(Flag { name, value_name: None, list: None }), ..self }
    }

    pub(super) const fn overrides_file(self) -> Self {
        Self { overrides_file: true, ..self }
    }

    pub(super) const fn default_help(self, text: &'static str) -> Self {
        Self { default_help: Some(text), ..self }
    }

    pub(super) const fn always_shown(self) -> Self {
        Self { is_always_shown: true, ..self }
    }
}

/// A struct that `keys!` has declared.
pub trait Table: Default + 'static {
    const KEYS: &[Key<Self>];

    fn unknown_key(key: &str) -> Diagnosis;

    /// Checks and derives what depends on several keys, once `node` has been read into the table.
    fn finish(&mut self, _node: &Node) -> Result<(), Fault> {
        Ok(())
    }

    fn read(node: &Node) -> Result<Self, Fault> {
        let mut table = Self::default();
        for entry in node.entries() {
            let key = Self::KEYS.iter().find(|key| key.name == entry.key);
            let key = key.ok_or_else(|| entry.fault(Self::unknown_key(&entry.key)))?;
            (key.read)(&mut table, &entry.node)?;
        }
        table.finish(node)?;
        Ok(table)
    }

    /// The entries that [`Table::read`] reads back as this table.
    fn normal_form(&self) -> Vec<Entry> {
        let default = Self::default();
        let entry = |key: &Key<Self>| {
            let node = (key.print)(self)?;
            let is_shown = key.is_always_shown || (key.print)(&default).as_ref() != Some(&node);
            is_shown.then(|| Entry::new(key.name, node))
        };
        Self::KEYS.iter().filter_map(entry).collect()
    }
}
