//! How other subnet managers and adapters differ from OpenSM on a plain port.

use wire::sa::{
    Attribute, Header, McMemberRecord, Message, Method, PathRecord, Selected, Status, member_mask,
};
use wire::{Gid, Mtu};

/// Omni-Path's code for 10,240 bytes.
const OMNI_PATH_MTU: Mtu = Mtu(7);

/// One way in which the SA looks different from one port. The lab has a switch for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SaQuirk {
    /// A GetTable of MCMemberRecord is never answered, as by NVIDIA's subnet manager with
    /// `sa_enhanced_trust_model`.
    NoMemberTables,
    /// MCMemberRecord goes through the proxy of a ConnectX-3. A Delete is answered with a GetResp,
    /// or not at all if it fails. A Get is never answered, and the port's own table is empty.
    Mlx4Proxy,
    /// Every path has an MTU of 10,240 bytes, as on Omni-Path.
    OmniPathMtu,
}

impl SaQuirk {
    /// Every quirk.
    pub const EACH: [Self; 3] = [Self::NoMemberTables, Self::Mlx4Proxy, Self::OmniPathMtu];

    /// What the port `own` gets in place of OpenSM's `reply` to `request`.
    pub(crate) fn apply(self, own: Gid, request: &[u8], reply: Vec<u8>) -> Option<Vec<u8>> {
        const MEMBER: Attribute = Attribute::MC_MEMBER_RECORD;
        let asked = Message::parse(request).ok()?;
        let got = Message::parse(&reply).ok()?;
        let has_succeeded = got.header.status == Status::OK;
        match (self, asked.header.attribute, asked.header.method) {
            (Self::NoMemberTables, MEMBER, Method::GET_TABLE) => None,
            (Self::Mlx4Proxy, MEMBER, Method::GET) => None,
            (Self::Mlx4Proxy, MEMBER, Method::GET_TABLE)
                if asked.header.mask & member_mask::PORT_GID != 0
                    && McMemberRecord::parse(asked.data).ok()?.port_gid == own =>
            {
                Some(got.header.with_table::<{ McMemberRecord::LEN }>(std::iter::empty()))
            }
            (Self::Mlx4Proxy, MEMBER, Method::DELETE) => {
                let header = Header { method: Method::GET.response(), ..got.header };
                let record = McMemberRecord::parse(got.data).ok()?;
                has_succeeded.then(|| header.with_record(&record.to_bytes()).into())
            }
            (Self::OmniPathMtu, Attribute::PATH_RECORD, Method::GET) if has_succeeded => {
                let mtu = Selected::exactly(OMNI_PATH_MTU);
                let path = PathRecord { mtu, ..PathRecord::parse(got.data).ok()? };
                Some(got.header.with_record(&path.to_bytes()).into())
            }
            _ => Some(reply),
        }
    }
}
