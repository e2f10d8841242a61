//! How InfiniBand's types appear in JSON, for `#[serde(with = "plain")]`.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;

use netlink::Cidr;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use wire::sa::JoinState;
use wire::{Gid, Guid, Lid, Mac, Mgid, Mtu, PKey, QKey, Qpn, Rate};

use crate::config::value;

/// A type that JSON holds as a number or a string.
pub trait Plain: Sized {
    type Form: Serialize + DeserializeOwned;
    /// What is accepted, to follow "expected".
    const EXPECTED: &str;

    fn to_form(&self) -> Self::Form;
    fn from_form(form: Self::Form) -> Option<Self>;
}

pub fn serialize<T: Plain, S: Serializer>(value: &T, to: S) -> Result<S::Ok, S::Error> {
    value.to_form().serialize(to)
}

pub fn deserialize<'de, T: Plain, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    T::from_form(T::Form::deserialize(from)?)
        .ok_or_else(|| D::Error::custom(format_args!("expected {}", T::EXPECTED)))
}

/// The kernel takes addresses that the settings may not have, such as a group's.
pub fn any_cidr<'de, D: Deserializer<'de>>(from: D) -> Result<Cidr, D::Error> {
    let parse = |text: &str| {
        let (address, prefix_len) = text.split_once('/')?;
        Some(Cidr { address: address.parse().ok()?, prefix_len: prefix_len.parse().ok()? })
    };
    parse(&String::deserialize(from)?)
        .ok_or_else(|| D::Error::custom(format_args!("expected {}", Cidr::EXPECTED)))
}

impl<T: Plain> Plain for Option<T> {
    type Form = Option<T::Form>;
    const EXPECTED: &str = T::EXPECTED;

    fn to_form(&self) -> Self::Form {
        self.as_ref().map(T::to_form)
    }

    fn from_form(form: Self::Form) -> Option<Self> {
        form.map_or(Some(None), |form| T::from_form(form).map(Some))
    }
}

impl<T: Plain + Ord> Plain for BTreeSet<T> {
    type Form = Vec<T::Form>;
    const EXPECTED: &str = T::EXPECTED;

    fn to_form(&self) -> Self::Form {
        self.iter().map(T::to_form).collect()
    }

    fn from_form(form: Self::Form) -> Option<Self> {
        form.into_iter().map(T::from_form).collect()
    }
}

macro_rules! plain {
    ($($name:ty as $form:ty, $expected:literal: $to:expr, $from:expr;)*) => {$(
        impl Plain for $name {
            type Form = $form;
            const EXPECTED: &str = $expected;

            fn to_form(&self) -> $form {
                let to: fn(Self) -> $form = $to;
                to(*self)
            }

            fn from_form(form: $form) -> Option<Self> {
                let from: fn($form) -> Option<Self> = $from;
                from(form)
            }
        }
    )*};
}

plain! {
    Lid as u16, "a LID": |lid| lid.0, |number| Some(Lid(number));
    Qpn as u32, "a QPN": |qpn| qpn.0, |number| Some(Qpn(number));
    PKey as u16, "a P_Key": |pkey| pkey.0, |number| Some(PKey(number));
    QKey as u32, "a Q_Key": |qkey| qkey.0, |number| Some(QKey(number));
    Gid as Ipv6Addr, "a GID": |gid| gid.0.into(), |address| Some(Gid(address.octets()));
    Mgid as Ipv6Addr, "an MGID": |mgid| mgid.0.into(), |address| Some(Mgid(address.octets()));
    // A GUID is a string, because a JSON number is exact only to 53 bits.
    Guid as String, "a GUID": |guid| guid.to_string(),
        |text| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok().map(Guid);
    Mac as String, "a MAC address": |mac| mac.to_string(),
        |text| value::hex_groups(&text, 2)?.try_into().ok().map(Mac);
    Cidr as String, "an address with its prefix length": |cidr| cidr.to_string(),
        |text| text.parse().ok();
    JoinState as String, "full, non-member, send-only-non-member or send-only-full":
        |state| state.to_string(), |text| (0..16).map(JoinState).find(|s| s.to_string() == text);
    // A code that we do not know is written as 0.
    Mtu as usize, "an MTU of 256, 512, 1024, 2048 or 4096": |mtu| mtu.bytes().unwrap_or(0),
        |bytes| if bytes == 0 { Some(Mtu(0)) } else { Mtu::from_bytes(bytes) };
    Rate as u32, "an InfiniBand rate in Mb/s": |rate| rate.mbps().unwrap_or(0),
        |mbps| if mbps == 0 { Some(Rate(0)) } else { Rate::from_mbps(mbps) };
}
