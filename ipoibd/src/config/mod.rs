//! The daemon's settings, from files, from flags or from the control socket.

mod device;
mod dhcp;
mod file;
mod flags;
mod help;
mod include;
mod key;
mod misspelling;
mod node;
mod port;
mod print;
mod route;
mod settings;
mod source;
pub mod template;
#[cfg(test)]
mod tests;
pub mod value;
mod warnings;

pub use device::{DeviceChoice, PciAddress};
pub use dhcp::DhcpClientId;
pub use file::read;
pub(crate) use help::{KeyHelp, key_help};
pub use node::LONGEST_LIST;
pub use port::{HostPort, PickError, pick_among, pick_port};
pub use print::short_form;
pub use route::{RouteTemplate, SMALLEST_IPV6_MTU};
pub use settings::{Config, DEFAULT_SOCKET, InterfaceConfig, InterfaceTable, MOST_INTERFACES};
pub use source::{InterfaceFlags, Source};
pub use warnings::warnings;
