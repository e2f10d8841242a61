//! The daemon's settings, from files, from flags or from the control socket.

mod device;
mod dhcp;
mod file;
mod json;
mod keys;
mod port;
mod settings;
mod source;
pub mod template;
pub mod value;
mod warnings;

pub use device::{DeviceChoice, PciAddress};
pub use dhcp::DhcpClientId;
pub use file::read;
pub use port::{HostPort, PickError, pick_among, pick_port};
pub use settings::{Config, DEFAULT_SOCKET, InterfaceConfig, MOST_INTERFACES};
pub use source::{InterfaceFlags, Source};
pub use warnings::warnings;
