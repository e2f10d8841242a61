//! How each type of setting is written, so that its parser reads it back as itself.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use wire::PKey;

use super::device::DeviceChoice;
use super::dhcp::DhcpClientId;
use super::node::{Node, Value};
use super::settings::{INTERFACE_KEYS, InterfaceTable};
use super::template::AddressTemplate;

pub trait Print {
    /// `None` if the setting has no value.
    fn print(&self) -> Option<Node>;
}

macro_rules! print_with {
    ($print:expr, $($type:ty),+) => {$(
        impl Print for $type {
            fn print(&self) -> Option<Node> {
                $print(self)
            }
        }
    )+};
}

print_with!(text, String, SocketAddr, PKey, DeviceChoice, DhcpClientId, AddressTemplate);
print_with!(integer, i8, u8, u16, u32, usize);
print_with!(|path: &PathBuf| text(&path.display()), PathBuf);
print_with!(|flag: &bool| Some(Value::Bool(*flag).into()), bool);

impl<T: Print> Print for Option<T> {
    fn print(&self) -> Option<Node> {
        self.as_ref()?.print()
    }
}

impl<T: Print> Print for Vec<T> {
    fn print(&self) -> Option<Node> {
        Some(Value::List(self.iter().filter_map(Print::print).collect()).into())
    }
}

fn text(value: &impl std::fmt::Display) -> Option<Node> {
    Some(Node::text(value))
}

fn integer(number: &(impl TryInto<i64> + Copy)) -> Option<Node> {
    Some(Value::Integer((*number).try_into().unwrap_or(i64::MAX)).into())
}

pub fn seconds(time: &Option<Duration>) -> Option<Node> {
    integer(&time.as_ref()?.as_secs())
}

pub fn microseconds(time: &Option<Duration>) -> Option<Node> {
    integer(&time.as_ref()?.as_micros())
}

/// Writes a list of one as its item.
pub fn short_list<T: Print>(list: &Vec<T>) -> Option<Node> {
    match &list[..] {
        [only] => only.print(),
        _ => list.print(),
    }
}

/// The table as a person would write it: with no default but its name, and a line for each route.
pub fn short_form(table: &InterfaceTable) -> String {
    let default = InterfaceTable::default();
    let mut text = String::from("[[interface]]\n");
    for key in INTERFACE_KEYS {
        let is_given =
            |node: &Node| key.name == "name" || (key.print)(&default).as_ref() != Some(node);
        let Some(node) = (key.print)(table).filter(is_given) else { continue };
        let value = match node.items() {
            items if items.len() > 3 || key.name == "routes" => {
                format!(
                    "[\n{}]",
                    items.iter().map(|item| format!("    {item},\n")).collect::<String>()
                )
            }
            _ => node.to_string(),
        };
        text += &format!("{} = {value}\n", key.name);
    }
    text
}
