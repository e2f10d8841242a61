//! Subnet administration: the management datagrams (MADs) and records of joins, paths and ports.

mod class_port_info;
mod mad;
mod member;
mod node;
mod path;
mod port_info;
mod selector;

pub use class_port_info::ClassPortInfo;
pub use mad::{Attribute, Header, MAD_LEN, Mad, Message, Method, Status};
pub use member::{JoinState, McMemberRecord, member_mask};
pub use node::{NodeRecord, node_mask};
pub use path::{PathRecord, path_mask};
pub use port_info::{PortInfoRecord, port_info_mask};
pub use selector::{Selected, Selector};
