//! The envelope of every SA request and reply.

use std::fmt;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::ParseError;

/// The size of one management datagram.
pub const MAD_LEN: usize = 256;

/// One management datagram, as it is sent.
pub type Mad = [u8; MAD_LEN];

const BASE_VERSION: u8 = 1;
const SA_CLASS: u8 = 3;
const SA_CLASS_VERSION: u8 = 2;
const STRIDE_UNIT: usize = 8;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Layout {
    base_version: u8,
    class: u8,
    class_version: u8,
    method: u8,
    status: U16,
    class_specific: U16,
    tid: U64,
    attribute: U16,
    reserved: U16,
    attribute_modifier: U32,
    rmpp: [u8; 12],
    sm_key: U64,
    stride: U16,
    reserved_after_stride: U16,
    mask: U64,
}
const HEADER_LEN: usize = size_of::<Layout>();
const _: () = assert!(HEADER_LEN == 56);

/// What a MAD asks for or answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Method(pub u8);

impl Method {
    /// Reads one record.
    pub const GET: Self = Self(0x01);
    /// Joins or creates a group.
    pub const SET: Self = Self(0x02);
    /// Reads every record that matches.
    pub const GET_TABLE: Self = Self(0x12);
    /// Leaves a group.
    pub const DELETE: Self = Self(0x15);
    const RESPONSE: u8 = 0x80;

    /// The method of the reply to this request. A Set is answered as a Get is.
    pub const fn response(self) -> Self {
        match self {
            Self::SET => Self::GET.response(),
            _ => Self(self.0 | Self::RESPONSE),
        }
    }

    /// Whether this is the method of a reply.
    pub const fn is_response(self) -> bool {
        self.0 & Self::RESPONSE != 0
    }
}

impl fmt::Display for Method {
    /// The name that the specification gives it (IBA 13.4.5 and 15.2.2).
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match Self(self.0 & !Self::RESPONSE) {
            Self::GET => "Get",
            Self::SET => "Set",
            Self::GET_TABLE => "GetTable",
            Self::DELETE => "Delete",
            _ => return write!(f, "{:#04x}", self.0),
        };
        write!(f, "{name}{}", if self.is_response() { "Resp" } else { "" })
    }
}

/// The kind of record that a MAD carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attribute(pub u16);

impl Attribute {
    /// See [`super::ClassPortInfo`].
    pub const CLASS_PORT_INFO: Self = Self(0x01);
    /// See [`super::NodeRecord`].
    pub const NODE_RECORD: Self = Self(0x11);
    /// See [`super::PortInfoRecord`].
    pub const PORT_INFO_RECORD: Self = Self(0x12);
    /// See [`super::PathRecord`].
    pub const PATH_RECORD: Self = Self(0x35);
    /// See [`super::McMemberRecord`].
    pub const MC_MEMBER_RECORD: Self = Self(0x38);
}

impl fmt::Display for Attribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::CLASS_PORT_INFO => "ClassPortInfo",
            Self::NODE_RECORD => "NodeRecord",
            Self::PORT_INFO_RECORD => "PortInfoRecord",
            Self::PATH_RECORD => "PathRecord",
            Self::MC_MEMBER_RECORD => "MCMemberRecord",
            _ => return write!(f, "{:#06x}", self.0),
        })
    }
}

/// A reply's outcome. The low byte is common to all classes, and the high byte is the SA's.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Status(pub u16);

macro_rules! statuses {
    ($($name:ident = $value:literal: $text:literal,)*) => {
        impl Status {
            $(#[doc = concat!("\"", $text, "\".")] pub const $name: Self = Self($value);)*
        }

        impl fmt::Display for Status {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {
                    $(Self::$name => write!(f, "{} (status {:#06x})", $text, self.0),)*
                    _ => write!(f, "status {:#06x}", self.0),
                }
            }
        }
    };
}
statuses! {
    OK = 0x0000: "success",
    BUSY = 0x0001: "busy",
    REDIRECT = 0x0002: "redirected",
    BAD_VERSION = 0x0004: "unsupported version",
    BAD_METHOD = 0x0008: "unsupported method",
    BAD_ATTRIBUTE = 0x000c: "unsupported method and attribute",
    BAD_VALUE = 0x001c: "invalid field",
    NO_RESOURCES = 0x0100: "no resources",
    INVALID_REQUEST = 0x0200: "invalid request",
    NO_RECORDS = 0x0300: "no records",
    TOO_MANY_RECORDS = 0x0400: "too many records",
    INVALID_GID = 0x0500: "invalid GID",
    INSUFFICIENT_COMPONENTS = 0x0600: "insufficient components",
    DENIED = 0x0700: "denied",
}
crate::debug_as_display!(Status);

/// The fields of an SA MAD's header that a client or an SA acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// What is asked or answered.
    pub method: Method,
    /// [`Status::OK`] in a request.
    pub status: Status,
    /// Pairs a reply with its request. The kernel overwrites the upper 32 bits.
    pub tid: u64,
    /// The kind of record that follows.
    pub attribute: Attribute,
    /// Which of the record's fields count: [`super::member_mask`] or [`super::path_mask`].
    pub mask: u64,
}

impl Header {
    /// The most bytes of a record that one MAD holds.
    pub const MAX_RECORD_LEN: usize = MAD_LEN - HEADER_LEN;

    /// A MAD of this header and one record.
    pub fn with_record<const N: usize>(&self, record: &[u8; N]) -> Mad {
        const { assert!(HEADER_LEN + N <= MAD_LEN) };
        let mut mad = [0; MAD_LEN];
        let stride = if self.method.is_response() { N } else { 0 };
        mad[..HEADER_LEN].copy_from_slice(self.layout(stride).as_bytes());
        mad[HEADER_LEN..][..N].copy_from_slice(record);
        mad
    }

    /// A GetTable reply, as the kernel hands it over once it has joined the segments.
    pub fn with_table<const N: usize>(&self, records: impl Iterator<Item = [u8; N]>) -> Vec<u8> {
        let mut message = self.layout(N).as_bytes().to_vec();
        for record in records {
            message.extend_from_slice(&record);
            message.resize(message.len().next_multiple_of(STRIDE_UNIT), 0);
        }
        message
    }

    fn layout(&self, record_len: usize) -> Layout {
        Layout {
            base_version: BASE_VERSION,
            class: SA_CLASS,
            class_version: SA_CLASS_VERSION,
            method: self.method.0,
            status: self.status.0.into(),
            tid: self.tid.into(),
            attribute: self.attribute.0.into(),
            stride: u16::try_from(record_len.div_ceil(STRIDE_UNIT)).unwrap_or(u16::MAX).into(),
            mask: self.mask.into(),
            ..Layout::new_zeroed()
        }
    }
}

/// A view of one SA request or reply.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    /// Its header. An error reply echoes the request's record, so check the status first.
    pub header: Header,
    /// All that follows the header: a record and padding, or a table.
    pub data: &'a [u8],
    stride: usize,
}

impl<'a> Message<'a> {
    /// Reads a MAD, or a reassembled table, of the SA's class.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, ParseError> {
        let raw: &Layout = crate::layout(bytes)?;
        if (raw.base_version, raw.class, raw.class_version)
            != (BASE_VERSION, SA_CLASS, SA_CLASS_VERSION)
        {
            return Err(ParseError::Invalid("MAD class or version"));
        }
        Ok(Self {
            header: Header {
                method: Method(raw.method),
                status: Status(raw.status.get()),
                tid: raw.tid.get(),
                attribute: Attribute(raw.attribute.get()),
                mask: raw.mask.get(),
            },
            data: &bytes[HEADER_LEN..],
            stride: usize::from(raw.stride.get()) * STRIDE_UNIT,
        })
    }

    /// The records of a GetTable reply. An empty table may have a stride of 0.
    pub fn table(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let data = if self.stride == 0 { &[] } else { self.data };
        data.chunks_exact(self.stride.max(1))
    }
}
