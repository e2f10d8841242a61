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
            Key::<$table> {
                name: stringify!($key),
                help: concat!($($help),+).trim_ascii(),
                details: "",
                default_help: None,
                flag: None,
                value_name: None,
                overrides_file: false,
                is_always_shown: false,
                kind: |table| $crate::config::help::kind_of(&table.$key),
                read: |table, node| node.$reader($parser).map(|value| table.$key = value),
                print: |table| keys!(@printer $($printer)?)(&table.$key),
                copy: |to, from| to.$key.clone_from(&from.$key),
            }$(.$option($($argument),*))*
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
    /// The sentences that the man page adds to the help.
    pub details: &'static str,
    /// What holds without the key, if that is not a value that could be written.
    pub default_help: Option<&'static str>,
    /// Its flag on the command line, without the dashes.
    pub flag: Option<&'static str>,
    /// What the help calls the flag's value. A flag with none turns its key on.
    pub value_name: Option<&'static str>,
    /// Whether its flag may be given with `--config`, and then holds for every table of the file.
    pub overrides_file: bool,
    /// Whether the normal form has the key even at its default.
    pub is_always_shown: bool,
    /// The name of its TOML type.
    pub kind: fn(&T) -> String,
    pub read: fn(&mut T, &Node) -> Result<(), Fault>,
    pub print: fn(&T) -> Option<Node>,
    pub copy: fn(&mut T, &T),
}

impl<T> Key<T> {
    /// The flag of a list may be repeated. If `value_name` has a comma, it takes commas too.
    pub const fn flag(self, name: &'static str, value_name: &'static str) -> Self {
        Self { flag: Some(name), value_name: Some(value_name), ..self }
    }

    pub const fn switch(self, name: &'static str) -> Self {
        Self { flag: Some(name), ..self }
    }

    pub const fn overrides_file(self) -> Self {
        Self { overrides_file: true, ..self }
    }

    pub const fn details(self, text: &'static str) -> Self {
        Self { details: text, ..self }
    }

    pub const fn default_help(self, text: &'static str) -> Self {
        Self { default_help: Some(text), ..self }
    }

    pub const fn always_shown(self) -> Self {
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
        for (name, value) in node.entries() {
            let key = Self::KEYS.iter().find(|key| key.name == name);
            let key = key.ok_or_else(|| value.fault(Self::unknown_key(name)))?;
            (key.read)(&mut table, value)?;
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
            is_shown.then(|| (key.name.into(), node))
        };
        Self::KEYS.iter().filter_map(entry).collect()
    }
}
