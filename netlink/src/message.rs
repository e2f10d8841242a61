//! Netlink framing: messages and their attributes, in host byte order (netlink(7)).

use std::net::IpAddr;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `struct nlmsghdr`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

const HEADER_LEN: usize = size_of::<Header>();
const ATTRIBUTE_HEADER_LEN: usize = 4;
const NESTED: u16 = libc::NLA_F_NESTED as u16;

fn aligned(len: usize) -> usize {
    len.next_multiple_of(4)
}

/// A message on its way to the kernel.
pub(crate) struct Request {
    kind: u16,
    flags: u16,
    body: Vec<u8>,
}

impl Request {
    pub fn new(kind: u16, fixed: impl IntoBytes + Immutable) -> Self {
        Self { kind, flags: libc::NLM_F_REQUEST as u16, body: fixed.as_bytes().to_vec() }
    }

    pub fn flags(mut self, flags: libc::c_int) -> Self {
        self.flags |= flags as u16;
        self
    }

    /// Adds an attribute. Callers keep its value far below the 64 KiB that a length can express.
    pub fn with(self, kind: u16, value: &(impl IntoBytes + Immutable + ?Sized)) -> Self {
        self.attribute(kind, |mut request| {
            request.body.extend(value.as_bytes());
            request
        })
    }

    pub fn with_ip(self, kind: u16, address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => self.with(kind, &address.octets()),
            IpAddr::V6(address) => self.with(kind, &address.octets()),
        }
    }

    pub fn nested(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        self.attribute(kind | NESTED, fill)
    }

    fn attribute(mut self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        let start = self.body.len();
        self.body.extend([0, kind].as_bytes());
        self = fill(self);
        let len = (self.body.len() - start) as u16;
        self.body[start..start + 2].copy_from_slice(len.as_bytes());
        self.body.resize(aligned(self.body.len()), 0);
        self
    }

    pub fn to_bytes(&self, sequence: u32) -> Vec<u8> {
        let len = (HEADER_LEN + self.body.len()) as u32;
        let header = Header { len, kind: self.kind, flags: self.flags, sequence, port: 0 };
        [header.as_bytes(), &self.body].concat()
    }
}

/// A message from the kernel.
#[derive(Clone, Copy)]
pub(crate) struct Message<'a> {
    pub kind: u16,
    pub sequence: u32,
    flags: u16,
    body: &'a [u8],
}

impl<'a> Message<'a> {
    /// The messages of a datagram, up to the first that is malformed.
    pub fn all(mut datagram: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let (Header { len, kind, flags, sequence, .. }, _) =
                Header::read_from_prefix(datagram).ok()?;
            let body = take_record(&mut datagram, HEADER_LEN, len as usize)?;
            Some(Self { kind, sequence, flags, body })
        })
    }

    pub fn has_flag(self, flag: libc::c_int) -> bool {
        self.flags & flag as u16 != 0
    }

    /// The fixed part that starts the body, and the attributes after it.
    pub fn split<T: FromBytes>(self) -> Option<(T, Attributes<'a>)> {
        let (fixed, rest) = T::read_from_prefix(self.body).ok()?;
        Some((fixed, Attributes(rest)))
    }

    /// The errno (0 for success) of an `NLMSG_ERROR` or `NLMSG_DONE`, and its extra attributes.
    pub fn status(self) -> Option<(i32, Attributes<'a>)> {
        let (code, Attributes(mut rest)) = self.split::<i32>()?;
        if self.kind == libc::NLMSG_ERROR as u16 {
            // Our request comes back first: whole, or capped to its header.
            let (echo, _) = Header::read_from_prefix(rest).ok()?;
            let capped = self.has_flag(libc::NLM_F_CAPPED);
            take_record(&mut rest, 0, if capped { HEADER_LEN } else { echo.len as usize });
        }
        let extra = if self.has_flag(libc::NLM_F_ACK_TLVS) { rest } else { &[] };
        Some((code.saturating_neg(), Attributes(extra)))
    }
}

/// Steps over a padded record of `len` bytes, and gives what follows its header.
fn take_record<'a>(bytes: &mut &'a [u8], header_len: usize, len: usize) -> Option<&'a [u8]> {
    let content = bytes.get(header_len..len)?;
    *bytes = bytes.get(aligned(len)..).unwrap_or_default();
    Some(content)
}

/// A run of attributes. One that is malformed or of the wrong size counts as absent.
#[derive(Clone, Copy, Default)]
pub(crate) struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    pub fn bytes(self, wanted: u16) -> Option<&'a [u8]> {
        let mut rest = self.0;
        loop {
            let ([len, kind], _) = <[u16; 2]>::read_from_prefix(rest).ok()?;
            let value = take_record(&mut rest, ATTRIBUTE_HEADER_LEN, len.into())?;
            if kind & libc::NLA_TYPE_MASK as u16 == wanted {
                return Some(value);
            }
        }
    }

    pub fn get<T: FromBytes>(self, kind: u16) -> Option<T> {
        T::read_from_bytes(self.bytes(kind)?).ok()
    }

    pub fn text(self, kind: u16) -> Option<String> {
        let text = self.bytes(kind)?.split(|&byte| byte == 0).next()?;
        Some(String::from_utf8_lossy(text).into_owned())
    }

    pub fn ip(self, kind: u16) -> Option<IpAddr> {
        let ipv4 = self.get::<[u8; 4]>(kind).map(IpAddr::from);
        ipv4.or_else(|| self.get::<[u8; 16]>(kind).map(IpAddr::from))
    }

    /// The attributes inside one; none if it is absent.
    pub fn nested(self, kind: u16) -> Self {
        Self(self.bytes(kind).unwrap_or_default())
    }
}

pub(crate) const IPV4: u8 = libc::AF_INET as u8;
pub(crate) const IPV6: u8 = libc::AF_INET6 as u8;

pub(crate) fn family_of(address: IpAddr) -> u8 {
    if address.is_ipv4() { IPV4 } else { IPV6 }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// Small numbers make lengths and types that get past the first check.
        #[test]
        fn nothing_is_read_from_beyond_a_message(
            words in prop::collection::vec(prop_oneof![Just(0), 0..48_u16, any::<u16>()], 0..64),
            kind in 2..4_u16,
            flags: u16,
        ) {
            let body = words.as_bytes();
            let datagram = Request { kind, flags, body: body.to_vec() }.to_bytes(7);
            let message = Message::all(&datagram).next().unwrap();
            prop_assert_eq!(message.body, body);
            prop_assert!(Message::all(&datagram[..datagram.len() - 1]).next().is_none());
            prop_assert!(Message::all(body).count() <= body.len() / HEADER_LEN);
            let extra = message.status().map(|(_, extra)| extra).unwrap_or_default();
            for kind in 0..48 {
                prop_assert!(extra.nested(kind).0.len() <= body.len());
                prop_assert!(Attributes(body).nested(kind).0.len() <= body.len());
            }
        }
    }
}
