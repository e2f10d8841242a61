//! Unicast routes through one interface (`linux/rtnetlink.h`).

mod entry;
mod requests;

pub use entry::{Prefix, Route};
pub use requests::NextHop;
pub(crate) use requests::{RTAX_MTU, RTM_F_CLONED, RTPROT_OURS, RouteHeader};
