//! The bytes that pair an MTU, a rate or a lifetime with a comparison.

use std::cmp::Ordering;

/// How a request's value constrains the one that the SA finds or chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Selector {
    /// More than the value.
    #[default]
    Greater = 0,
    /// Less than the value.
    Less = 1,
    /// The value itself. Replies carry this.
    Exactly = 2,
    /// The best there is; the value is ignored.
    Best = 3,
}

impl Selector {
    /// Whether an actual value is acceptable, given how it compares with the requested one.
    pub fn accepts(self, actual_to_requested: Ordering) -> bool {
        match self {
            Self::Greater => actual_to_requested.is_gt(),
            Self::Less => actual_to_requested.is_lt(),
            Self::Exactly => actual_to_requested.is_eq(),
            Self::Best => true,
        }
    }
}

/// A 6-bit value and its selector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selected<T> {
    /// The comparison.
    pub selector: Selector,
    /// What is compared with.
    pub value: T,
}

impl<T> Selected<T> {
    /// Exactly `value`.
    pub const fn exactly(value: T) -> Self {
        Self { selector: Selector::Exactly, value }
    }

    pub(super) fn unpack(byte: u8, wrap: impl FnOnce(u8) -> T) -> Self {
        let selector = match byte >> 6 {
            0 => Selector::Greater,
            1 => Selector::Less,
            2 => Selector::Exactly,
            _ => Selector::Best,
        };
        Self { selector, value: wrap(byte & 0x3f) }
    }

    pub(super) fn pack(self, code: impl FnOnce(T) -> u8) -> u8 {
        (self.selector as u8) << 6 | code(self.value) & 0x3f
    }
}
