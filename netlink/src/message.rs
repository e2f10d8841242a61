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
const NESTED: u16 = short(libc::NLA_F_NESTED);
const TYPE_MASK: u16 = 0x3fff;

/// libc gives every constant as an `int`, whatever the width of its field.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is checked")]
pub(crate) const fn short(constant: libc::c_int) -> u16 {
    assert!(constant >= 0 && constant <= 0xffff);
    constant as u16
}

/// As [`short`], for an address family.
pub(crate) const fn family(constant: libc::c_int) -> u8 {
    let [0, family] = short(constant).to_be_bytes() else { panic!("families fit a byte") };
    family
}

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
        Self { kind, flags: short(libc::NLM_F_REQUEST), body: fixed.as_bytes().to_vec() }
    }

    pub fn flags(mut self, flags: libc::c_int) -> Self {
        self.flags |= short(flags);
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

    /// Adds attributes that the kernel has listed, except those of the given kinds.
    pub fn with_all(self, attributes: Attributes<'_>, except: &[u16]) -> Self {
        let kept = attributes.all().filter(|(kind, _)| !except.contains(kind));
        kept.fold(self, |request, (kind, value)| request.with(kind, value))
    }

    pub fn into_body(self) -> Vec<u8> {
        self.body
    }

    pub fn nested(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        self.attribute(kind | NESTED, fill)
    }

    fn attribute(mut self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        let start = self.body.len();
        self.body.extend([0, kind].as_bytes());
        self = fill(self);
        let len = u16::try_from(self.body.len() - start).expect("our attributes are short");
        self.body[start..start + 2].copy_from_slice(len.as_bytes());
        self.body.resize(aligned(self.body.len()), 0);
        self
    }

    pub fn to_bytes(&self, sequence: u32) -> Vec<u8> {
        let len = u32::try_from(HEADER_LEN + self.body.len()).expect("our requests are short");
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
        self.flags & short(flag) != 0
    }

    /// The fixed part that starts the body, and the attributes after it.
    pub fn split<T: FromBytes>(self) -> Option<(T, Attributes<'a>)> {
        Attributes::after(self.body)
    }

    pub fn body(self) -> &'a [u8] {
        self.body
    }

    /// The errno (0 for success) of an `NLMSG_ERROR` or `NLMSG_DONE`, and its extra attributes.
    pub fn status(self) -> Option<(i32, Attributes<'a>)> {
        // The team driver ends its lists without a code.
        if self.kind == short(libc::NLMSG_DONE) && self.body.is_empty() {
            return Some((0, Attributes::default()));
        }
        let (code, Attributes(mut rest)) = self.split::<i32>()?;
        if self.kind == short(libc::NLMSG_ERROR) {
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
    /// Splits a message's body into its fixed part and its attributes.
    pub fn after<T: FromBytes>(body: &'a [u8]) -> Option<(T, Self)> {
        let (fixed, rest) = T::read_from_prefix(body).ok()?;
        Some((fixed, Self(rest)))
    }

    /// Each attribute's type and value, up to the first that is malformed.
    pub fn all(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let ([len, kind], _) = <[u16; 2]>::read_from_prefix(rest).ok()?;
            Some((kind & TYPE_MASK, take_record(&mut rest, ATTRIBUTE_HEADER_LEN, len.into())?))
        })
    }

    pub fn bytes(self, wanted: u16) -> Option<&'a [u8]> {
        self.all().find_map(|(kind, value)| (kind == wanted).then_some(value))
    }

    /// The attributes inside each one, as in a list.
    pub fn items(self) -> impl Iterator<Item = Self> {
        self.all().map(|(_, value)| Self(value))
    }

    /// The interface and the attributes of each `struct rtnexthop` inside one.
    pub fn next_hops(self, kind: u16) -> impl Iterator<Item = (u32, Self)> {
        let mut rest = self.nested(kind).0;
        std::iter::from_fn(move || {
            let (len, _) = u16::read_from_prefix(rest).ok()?;
            // The length, the flags and the weight take as much room as an attribute's header.
            let hop = take_record(&mut rest, ATTRIBUTE_HEADER_LEN, len.into())?;
            let (interface, attributes) = u32::read_from_prefix(hop).ok()?;
            Some((interface, Self(attributes)))
        })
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

pub(crate) const IPV4: u8 = family(libc::AF_INET);
pub(crate) const IPV6: u8 = family(libc::AF_INET6);
pub(crate) const BRIDGE: u8 = family(libc::AF_BRIDGE);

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

        /// Small numbers are favoured, because they make lengths and types that look valid.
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
