//! Network interfaces (rtnetlink(7), `linux/if_link.h`).

mod ip_settings;
mod ipoib;
mod requests;
mod state;

pub use ip_settings::{AddrGenMode, Ipv4Settings, Ipv6Settings};
pub use ipoib::KernelIpoib;
pub(crate) use requests::query;
pub(crate) use state::LinkHeader;
pub use state::{Link, LinkKind};
