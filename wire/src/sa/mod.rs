//! Subnet administration: the management datagrams (MADs) and records of joins and paths.

mod class_port_info;
mod mad;
mod member;
mod path;
mod selector;

pub use class_port_info::ClassPortInfo;
pub use mad::{Attribute, Header, MAD_LEN, Mad, Message, Method, Status};
pub use member::{JoinState, McMemberRecord, member_mask};
pub use path::{PathRecord, path_mask};
pub use selector::{Selected, Selector};
