//! IGMP (RFC 1112, 2236, 3376) and MLD (RFC 2710, 3810): reading reports and writing queries.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use wire::ipoib::ALL_NODES;

use crate::ip::{IpFields, Kind, V4, V6};
use crate::numbers::protocol;
use crate::{Malformed, checksum, field, require, to_u8, to_u16, word};

const IGMP_QUERY: u8 = 0x11;
const IGMP_V1_REPORT: u8 = 0x12;
const IGMP_V2_REPORT: u8 = 0x16;
const IGMP_V2_LEAVE: u8 = 0x17;
const IGMP_V3_REPORT: u8 = 0x22;
const MLD_QUERY: u8 = 130;
const MLD_V1_REPORT: u8 = 131;
const MLD_V1_DONE: u8 = 132;
const MLD_V2_REPORT: u8 = 143;

const MODE_IS_INCLUDE: u8 = 1;
const MODE_IS_EXCLUDE: u8 = 2;
const CHANGE_TO_INCLUDE: u8 = 3;
const CHANGE_TO_EXCLUDE: u8 = 4;
const ALLOW_NEW_SOURCES: u8 = 5;
const BLOCK_OLD_SOURCES: u8 = 6;

const ALL_SYSTEMS: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 1);
const ROUTER_ALERT_V4: [u8; 4] = [0x94, 4, 0, 0];
const ROUTER_ALERT_V6: [u8; 8] = [protocol::ICMPV6, 0, 5, 2, 0, 0, 1, 0];
/// The protocols' default, which listeners adopt from a query.
const ROBUSTNESS: u8 = 2;

/// What a report says about one group. InfiniBand cannot filter by source, so any source counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// The sender wants it.
    Listening,
    /// The sender has left it, or some of its sources. Only a query shows whether anyone remains.
    MaybeLeft,
}

/// Why a message was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It asks who listens.
    Query,
    /// It may answer a query. Before IGMPv3 and MLDv2, the report of a join looks the same.
    Answer,
    /// It tells of a change, or is of another type.
    Other,
}

/// The groups that a packet of [`Kind::Membership`] reports. A query reports none.
pub fn parse(packet: &[u8]) -> Result<Report<'_>, Malformed> {
    let [first] = field(packet, 0)?;
    if first >> 4 == 4 { parse_igmp(packet) } else { parse_mld(packet) }
}

fn parse_igmp(packet: &[u8]) -> Result<Report<'_>, Malformed> {
    let message = V4::verified(packet, Kind::Membership)?.payload;
    let [message_type, ..] = field::<8>(message, 0)?;
    checksum::verify(checksum::plain(message))?;
    let single = |interest| Ok(Report::single(Family::V4.address(message, 4)?, interest));
    match message_type {
        IGMP_V1_REPORT | IGMP_V2_REPORT => single(Interest::Listening),
        IGMP_V2_LEAVE => single(Interest::MaybeLeft),
        IGMP_QUERY => Ok(Report::QUERY),
        IGMP_V3_REPORT => Report::of_records(Family::V4, message),
        _ => Ok(Report::EMPTY),
    }
}

fn parse_mld(packet: &[u8]) -> Result<Report<'_>, Malformed> {
    let ip = V6::parse(packet)?;
    let message = ip.mld().ok_or(Malformed::Invalid)?;
    let [message_type, ..] = field::<8>(message, 0)?;
    checksum::verify(checksum::icmpv6(ip.source, ip.destination, message))?;
    let single = |interest| Ok(Report::single(Family::V6.address(message, 8)?, interest));
    match message_type {
        MLD_V1_REPORT => single(Interest::Listening),
        MLD_V1_DONE => single(Interest::MaybeLeft),
        MLD_QUERY => Ok(Report::QUERY),
        MLD_V2_REPORT => Report::of_records(Family::V6, message),
        _ => Ok(Report::EMPTY),
    }
}

/// Yields each multicast group of a report, and the sender's interest in it.
#[derive(Clone, Debug)]
pub struct Report<'a> {
    purpose: Purpose,
    /// The one group of a message from before IGMPv3 and MLDv2.
    single: Option<(IpAddr, Interest)>,
    family: Family,
    records: &'a [u8],
    count: u16,
}

impl<'a> Report<'a> {
    const EMPTY: Self =
        Self { purpose: Purpose::Other, single: None, family: Family::V4, records: &[], count: 0 };
    const QUERY: Self = Self { purpose: Purpose::Query, ..Self::EMPTY };

    /// Why it was sent.
    pub fn purpose(&self) -> Purpose {
        self.purpose
    }

    /// The group whose other listeners keep quiet once they have heard this report (RFC 2236, 3).
    pub fn silenced_group(&self) -> Option<IpAddr> {
        self.single.filter(|&(_, interest)| interest == Interest::Listening).map(|(group, _)| group)
    }

    fn single(group: IpAddr, interest: Interest) -> Self {
        let purpose =
            if interest == Interest::Listening { Purpose::Answer } else { Purpose::Other };
        Self { purpose, single: group.is_multicast().then_some((group, interest)), ..Self::EMPTY }
    }

    /// Checks every record first, so that a bad report changes nothing.
    fn of_records(family: Family, message: &'a [u8]) -> Result<Self, Malformed> {
        let count = word(message, 6)?;
        let mut report =
            Self { purpose: Purpose::Answer, single: None, family, records: &message[8..], count };
        let mut trial = report.clone();
        for _ in 0..count {
            if !matches!(trial.records, [MODE_IS_INCLUDE | MODE_IS_EXCLUDE, ..]) {
                report.purpose = Purpose::Other;
            }
            trial.take_record()?;
        }
        Ok(report)
    }

    fn take_record(&mut self) -> Result<Option<(IpAddr, Interest)>, Malformed> {
        let [record_type, auxiliary_words] = field(self.records, 0)?;
        let sources = usize::from(word(self.records, 2)?);
        let group = self.family.address(self.records, 4)?;
        let len = 4 + (1 + sources) * self.family.address_len() + usize::from(auxiliary_words) * 4;
        require(self.records.split_off(..len).is_some(), Malformed::Truncated)?;
        self.count -= 1;
        let interest = match (record_type, sources) {
            (MODE_IS_EXCLUDE | CHANGE_TO_EXCLUDE, _)
            | (MODE_IS_INCLUDE | CHANGE_TO_INCLUDE | ALLOW_NEW_SOURCES, 1..) => Interest::Listening,
            (MODE_IS_INCLUDE | CHANGE_TO_INCLUDE, 0) | (BLOCK_OLD_SOURCES, 1..) => {
                Interest::MaybeLeft
            }
            _ => return Ok(None),
        };
        Ok(group.is_multicast().then_some((group, interest)))
    }
}

impl Iterator for Report<'_> {
    type Item = (IpAddr, Interest);

    fn next(&mut self) -> Option<Self::Item> {
        while self.count > 0 {
            if let Some(item) = self.take_record().ok()? {
                return Some(item);
            }
        }
        self.single.take()
    }
}

#[derive(Clone, Copy, Debug)]
enum Family {
    V4,
    V6,
}

impl Family {
    fn address_len(self) -> usize {
        match self {
            Self::V4 => 4,
            Self::V6 => 16,
        }
    }

    fn address(self, bytes: &[u8], offset: usize) -> Result<IpAddr, Malformed> {
        match self {
            Self::V4 => field::<4>(bytes, offset).map(IpAddr::from),
            Self::V6 => field::<16>(bytes, offset).map(IpAddr::from),
        }
    }
}

/// The times that a query states. Each is rounded down to what its field can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timing {
    /// How long a listener may wait before it answers.
    pub max_response: Duration,
    /// The time between general queries.
    pub interval: Duration,
}

impl Timing {
    /// A query's last fields: no flag, the robustness, the interval and no sources.
    fn tail(self) -> [u8; 4] {
        [ROBUSTNESS, to_u8(time_code(self.interval.as_secs().into(), 4)), 0, 0]
    }
}

/// Appends an IGMPv3 query for one group or for all, and returns the group that it is sent to.
///
/// Its source is 0.0.0.0, which takes no part in the election of a querier (RFC 4541, 2.1.1).
pub fn igmp_query(group: Option<Ipv4Addr>, timing: Timing, out: &mut Vec<u8>) -> Ipv4Addr {
    let destination = group.unwrap_or(ALL_SYSTEMS);
    let source = Ipv4Addr::UNSPECIFIED;
    // Listeners may take a code of 0 for IGMPv1.
    let tenths = time_code(timing.max_response.as_millis() / 100, 4).max(1);
    let head = [IGMP_QUERY, to_u8(tenths), 0, 0];
    let group = group.unwrap_or(Ipv4Addr::UNSPECIFIED).octets();
    let ip_fields = IpFields { source, destination, hop_limit: 1, options: &ROUTER_ALERT_V4 };
    ip_fields.write(protocol::IGMP, &[&head, &group, &timing.tail()], out);
    destination
}

/// Appends an MLDv2 query for one group or for all, and returns the group that it is sent to.
///
/// Listeners ignore it unless `source` is link-local.
pub fn mld_query(
    source: Ipv6Addr,
    group: Option<Ipv6Addr>,
    timing: Timing,
    out: &mut Vec<u8>,
) -> Ipv6Addr {
    let destination = group.unwrap_or(ALL_NODES);
    let [high, low] = time_code(timing.max_response.as_millis(), 12).to_be_bytes();
    let head = [MLD_QUERY, 0, 0, 0, high, low, 0, 0];
    let group = group.unwrap_or(Ipv6Addr::UNSPECIFIED).octets();
    let ip_fields = IpFields { source, destination, hop_limit: 1, options: &ROUTER_ALERT_V6 };
    ip_fields.write(&[&head, &group, &timing.tail()], out);
    destination
}

/// A small value stands for itself. A large one is a set bit, a 3-bit exponent and a mantissa
/// (RFC 3376, 4.1.1; RFC 3810, 5.1.3).
fn time_code(value: u128, mantissa_bits: u32) -> u16 {
    let first_float = 1 << (mantissa_bits + 3);
    if value < first_float {
        return to_u16(value);
    }
    let value = value.min((first_float << 8) - 1);
    let exponent = value.ilog2() - mantissa_bits - 3;
    let mantissa = value >> (exponent + 3) & ((1 << mantissa_bits) - 1);
    to_u16(first_float | u128::from(exponent) << mantissa_bits | mantissa)
}
