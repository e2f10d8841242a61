//! `status` lists the addresses that the host really has.

use std::collections::BTreeSet;
use std::io::Write;

use fabric_soft::Subnet;
use ipoibd::report::AddressState::{self, Duplicate, Tentative, Usable};
use ipoibd::report::Status;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::support::*;

fn state_of(host: &Host, interface: &str, address: &str) -> Option<AddressState> {
    let mut all = host.status().addresses?.into_iter();
    let own = all.find(|own| own.interface == interface && own.address.to_string() == address);
    own.map(|own| own.state)
}

/// Waits until `status` has just what `ip address` shows on these links.
#[track_caller]
fn await_those_of(host: &Host, namespace: &Namespace, links: &[&str]) {
    let listed = || -> BTreeSet<_> {
        let all = host.status().addresses.into_iter().flatten();
        all.map(|own| (own.interface, own.address.address)).collect()
    };
    let real = || -> BTreeSet<_> {
        let of = |link: &'_ str| namespace.addresses(link).into_iter();
        links.iter().flat_map(|&link| of(link).map(move |ip| (link.to_owned(), ip))).collect()
    };
    eventually(|| listed() == real());
    assert_eq!(listed(), real());
}

#[test]
fn addresses_are_listed_whoever_gave_them_and_marked_until_they_are_usable() {
    let [a, b] = hosts(&Subnet::default());
    assert_eq!(state_of(&a, "ipoib0", "10.77.0.1/16"), Some(Usable));
    a.ip("address add 10.88.0.1/24 dev ipoib0 valid_lft 600 preferred_lft 600");
    a.ip("address delete 10.77.0.1/16 dev ipoib0");
    for odd in ["239.1.2.3/32 autojoin", "127.1.2.3/8", "10.89.0.1/0", "10.90.0.1 peer 10.91.0.1"] {
        a.ip(&format!("address add {odd} dev ipoib0"));
    }
    await_those_of(&a, &a, &["ipoib0"]);
    let read: Status = serde_json::from_value(a.ask(json!({ "op": "status" }))).unwrap();
    assert_eq!(read.interfaces[0].addresses, a.status().addresses);

    a.sysctl("ipv6/conf/ipoib0/accept_dad", "1");
    a.sysctl("ipv6/conf/ipoib0/dad_transmits", "100");
    a.ip("address add fd88::1/64 dev ipoib0");
    let taken = format!("{}/64", b.ipv6);
    a.ip(&format!("address add {taken} dev ipoib0"));
    wait_for("the duplicate", || state_of(&a, "ipoib0", &taken) == Some(Duplicate));
    assert_eq!(state_of(&a, "ipoib0", "fd88::1/64"), Some(Tentative));
}

#[test]
fn a_bridges_thousands_are_listed_and_a_guests_are_not() {
    let [a] = hosts(&Subnet::default());
    a.ip("link add br0 up type bridge");
    a.ip("link set ipoib0 master br0");
    a.ip("link add guest link br0 up type macvlan");
    a.ip("address add 10.99.0.1/24 dev guest");
    let mut batch = NamedTempFile::new().unwrap();
    for n in 0..3000 {
        writeln!(batch, "address add 10.88.{}.{}/32 dev br0", n / 250, n % 250).unwrap();
    }
    a.ip(&format!("-batch {}", batch.path().display()));
    await_those_of(&a, &a, &["ipoib0", "br0"]);
    assert!(a.status().addresses.unwrap().len() >= 3000);
}

#[test]
fn in_a_container_they_are_the_containers() {
    let ([a], container) = (hosts(&Subnet::default()), Namespace::new());
    let index = a.index();
    a.ip(&format!("link set ipoib0 netns {}", container.path()));
    a.ip(&format!("link add other index {index} type bridge"));
    a.ip("address add 10.99.0.1/24 dev other");
    container.ip("link set ipoib0 name eth1");
    container.ip("link set eth1 up");
    container.ip("address add fd88::1/64 dev eth1");
    container.ip("link add br0 up type bridge");
    container.ip("link set eth1 master br0");
    container.ip("address add 10.88.0.1/24 dev br0");
    await_those_of(&a, &container, &["eth1", "br0"]);
    assert_eq!(state_of(&a, "br0", "10.88.0.1/24"), Some(Usable));
}
