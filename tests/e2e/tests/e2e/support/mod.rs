//! Subnets, hosts and traffic.

mod host;
mod namespace;
mod process;
mod traffic;

use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use fabric_soft::{Partition, Subnet, SubnetConfig};
use ipoibd::config::InterfaceTable;
use serde_json::Value;
use wire::{Mgid, PKey, ipoib};

pub use host::Host;
pub use namespace::Namespace;
pub use process::{alone, descriptors, memory_kib};
pub use traffic::{Connection, Listener, Pulse, await_reachable, await_traffic, noise};

const PATIENCE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(5);

/// A partition beside the default one.
pub const STORAGE: PKey = PKey(0x8001);

/// Whether `holds` came true in time.
pub fn eventually(mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > PATIENCE {
            return false;
        }
        thread::sleep(POLL);
    }
    true
}

#[track_caller]
pub fn wait_for(what: &str, holds: impl FnMut() -> bool) {
    assert!(eventually(holds), "gave up waiting for {what}");
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// A group's MGID in the default partition.
pub fn mgid(group: IpAddr) -> Mgid {
    ipoib::Partition::new(PKey::DEFAULT).group(group)
}

pub fn broadcast(pkey: PKey) -> Mgid {
    ipoib::Partition::new(pkey).broadcast()
}

pub fn subnet_with(partitions: Vec<Partition>) -> Subnet {
    Subnet::new(SubnetConfig { partitions, ..SubnetConfig::default() })
}

/// The default partition and [`STORAGE`].
pub fn two_partitions() -> Vec<Partition> {
    vec![Partition::ipoib(PKey::DEFAULT), Partition::ipoib(STORAGE)]
}

pub fn table(keys: Value) -> InterfaceTable {
    serde_json::from_value(keys).unwrap()
}

#[track_caller]
pub fn assert_refused(answer: Value, code: &str, words: &str) {
    assert_eq!(answer["code"], code, "{answer}");
    assert!(answer["message"].as_str().unwrap().contains(words), "{answer}");
}

/// Hosts that are up, numbered from 1.
pub fn hosts<const N: usize>(subnet: &Subnet) -> [Host; N] {
    hosts_with(subnet, |_| {})
}

/// The same, after `prepare` has changed each.
pub fn hosts_with<const N: usize>(subnet: &Subnet, prepare: impl Fn(&mut Host)) -> [Host; N] {
    let hosts = std::array::from_fn(|index| {
        let mut host = Host::new(subnet, u8::try_from(index + 1).unwrap());
        prepare(&mut host);
        host.start();
        host
    });
    hosts.iter().for_each(Host::await_up);
    hosts
}
