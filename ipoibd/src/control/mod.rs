//! The control socket. The daemon sees only [`Call`]s; `docs/control-protocol.md` has the rest.

mod call;
pub(crate) mod client;
mod connection;
mod events;
mod hang_up;
pub(crate) mod late_group;
mod listener;
mod listings;
pub(crate) mod protocol;
mod quota;
pub mod server;

pub(crate) use call::ask;
pub use call::{Call, Change, ClientId, Reply};
pub use events::EventSink;
pub use protocol::{
    Added, Code, GroupName, GroupRecord, JoinSpec, MembershipEvent, MembershipId, Refusal,
    Reloaded, Transferred,
};
