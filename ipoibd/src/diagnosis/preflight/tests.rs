//! Each rule, on a made-up host. `tests/lab-suite/doctor.sh` holds them against the real kernel.

use fabric_soft::{AdapterConfig, Partition, Subnet, SubnetConfig};
use netlink::{Address, Ipv4Settings, KernelIpoib, Link, LinkKind};
use serde_json::{Value, json};
use wire::{Mac, Qpn};

use super::inventory::Role;
use super::*;
use crate::report::Outcome;

/// A host with one port in the partitions 0xffff and 0x8001, and an `eth0` with 192.168.0.2.
struct Node {
    adapter: fabric_soft::Adapter,
    links: Vec<HostLink>,
    has_ipv6: bool,
}

impl Node {
    fn new() -> Self {
        let partitions = [PKey::DEFAULT, PKey(1)].map(Partition::ipoib).into();
        let subnet = Subnet::new(SubnetConfig { partitions, ..SubnetConfig::default() });
        let adapter = subnet.add_adapter(AdapterConfig::default());
        let node = Self { adapter, links: Vec::new(), has_ipv6: true };
        node.with("eth0", Role::Other, &["192.168.0.2/24"])
    }

    fn with_ib0(self, addresses: &[&str]) -> Self {
        let (guid, pkey) = (self.adapter.guid(), PKey::DEFAULT);
        let kernel = KernelIpoib {
            index: 2,
            name: "ib0".into(),
            up: true,
            qpn: Qpn(9),
            guid,
            pkey,
            parent: None,
            address: [0; 20],
            broadcast: [0; 20],
        };
        self.with("ib0", Role::Kernel(kernel), addresses)
    }

    /// An address that ends in `~` is leased.
    fn with(mut self, name: &str, role: Role, addresses: &[&str]) -> Self {
        let address = |text: &&str| Address {
            cidr: text.trim_end_matches('~').parse().unwrap(),
            tentative: false,
            dad_failed: false,
            permanent: !text.ends_with('~'),
            ours: true,
        };
        let link = Link {
            index: u32::try_from(self.links.len()).unwrap() + 1,
            name: name.into(),
            mac: Mac::default(),
            mtu: 2044,
            up: true,
            carrier: true,
            alias: None,
            kind: LinkKind::Other,
            master: None,
            group: 0,
            parent: None,
            standby: false,
            multicast_router: false,
            open_queues: 0,
            is_persistent: false,
            is_promiscuous: false,
            gro_max_size: None,
            ipv4: Ipv4Settings::default(),
            ipv6: None,
        };
        self.links.push(HostLink {
            link,
            addresses: addresses.iter().map(address).collect(),
            role,
        });
        self
    }

    /// The faults and warnings for one table or a list, such as `FAULT P_Key, WARN routes`.
    fn objections(&self, tables: Value) -> String {
        let tables = if tables.is_array() { tables } else { json!([tables]) };
        let config =
            Config { interfaces: serde_json::from_value(tables).unwrap(), ..Config::default() };
        let fabric = self.adapter.host();
        let host = system::host(&fabric).unwrap();
        let preflight = Preflight::on(&config, &host, &fabric, self.links.clone(), self.has_ipv6);
        let mut out = std::io::sink();
        let mut findings = Findings::new(&mut out, true);
        for own in &preflight.candidates {
            preflight.obstacles(own).iter().for_each(|(step, why)| findings.fault(step, why));
            preflight.examine(own, &mut findings);
        }
        let all = findings.steps().iter().map(|step| &step.finding);
        let labels = all.filter(|finding| finding.cure.is_some()).map(|finding| {
            let label = if finding.outcome == Outcome::Fault { "FAULT" } else { "WARN" };
            format!("{label} {}", finding.step)
        });
        labels.collect::<Vec<_>>().join(", ")
    }
}

#[test]
fn an_address_belongs_in_the_partition_where_the_host_uses_it() {
    let node = Node::new().with_ib0(&["10.0.0.2/24"]);
    let with = |node: &Node, name, pkey: Value, address| {
        node.objections(json!({"name": name, "pkey": pkey, "addresses": [address]}))
    };
    assert_eq!(with(&node, "ib0", Value::Null, "10.0.0.2/24"), "");
    assert_eq!(with(&node, "ib0", json!("0x7fff"), "10.0.0.2/24"), "");
    assert_eq!(with(&node, "ib0", json!(1), "10.0.0.2/24"), "FAULT name, FAULT P_Key");
    assert_eq!(with(&node, "new", json!(1), "10.0.0.2/16"), "FAULT P_Key, WARN addresses");
    assert_eq!(with(&node, "new", json!(1), "10.0.0.9/24"), "WARN P_Key");
    assert_eq!(with(&node, "new", json!(1), "10.0.1.2/24"), "");
    assert_eq!(with(&node, "new", Value::Null, "10.0.0.2/24"), "WARN addresses");

    let node = Node::new();
    let tap = Role::Tap(Some((node.adapter.guid(), PKey(0x8001))));
    let node = node.with("old", tap, &["10.0.0.2/24"]);
    assert_eq!(with(&node, "renamed", json!(1), "10.0.0.2/24"), "");
    assert_eq!(with(&node, "old", Value::Null, "10.0.0.2/24"), "WARN P_Key");
}

#[test]
fn the_addresses_of_a_bond_count_for_its_ports() {
    let mut node = Node::new().with_ib0(&[]).with("bond0", Role::Other, &["10.0.0.2/24"]);
    node.links[1].link.master = Some(3);
    node.links[2].link.kind = LinkKind::Bond { takes_active_mac: true, has_one_active_port: true };
    let table = json!({"pkey": 1, "addresses": ["10.0.0.2/24"]});
    assert_eq!(node.objections(table), "FAULT P_Key, WARN addresses");
}

#[test]
fn a_gateway_must_be_on_the_link() {
    let addresses = ["10.0.0.2/24", "10.5.0.2/32", "fd00::2/64"];
    let via = |via: &str, table: Value, on_link: Value| {
        let mut routes = vec![json!({"to": "default", "via": via, "table": table})];
        routes.extend(on_link.is_object().then_some(on_link));
        Node::new().objections(json!({"addresses": addresses, "routes": routes}))
    };
    let plain = |gateway| via(gateway, Value::Null, Value::Null);
    for gateway in ["10.0.0.1", "fd00::1", "fe80::1"] {
        assert_eq!(plain(gateway), "", "{gateway}");
        assert_eq!(via(gateway, json!(7), Value::Null), "", "{gateway}");
    }
    for gateway in
        ["10.0.1.1", "10.5.0.1", "192.168.0.1", "169.254.0.1", "10.0.0.255", "fd01::1", "fd00::2"]
    {
        assert_eq!(plain(gateway), "FAULT routes", "{gateway}");
    }
    assert_eq!(plain("10.0.0.2"), "WARN routes");
    assert_eq!(via("10.0.1.1", json!(7), json!({"to": "10.0.1.1", "table": 7})), "");
    assert_eq!(via("fd01::1", json!(7), json!({"to": "fd01::/64"})), "");
    assert_eq!(via("10.0.1.1", json!(7), json!({"to": "10.0.1.1", "table": 8})), "FAULT routes");
    let behind_a_router = json!({"to": "10.0.1.0/24", "via": "10.0.0.1"});
    assert_eq!(via("10.0.1.1", Value::Null, behind_a_router), "FAULT routes");
}

#[test]
fn a_route_may_rely_on_an_address_that_another_program_gives() {
    let table = |via| json!({"name": "ib0", "routes": [{"to": "default", "via": via}]});
    assert_eq!(Node::new().objections(table("10.0.0.1")), "WARN routes");
    let leased = Node::new().with_ib0(&["10.0.0.2/24~"]);
    assert_eq!(leased.objections(table("10.0.0.1")), "WARN routes");
    assert_eq!(leased.objections(table("10.0.1.1")), "FAULT routes");
}

#[test]
fn a_source_must_be_an_address_that_the_host_will_have() {
    let node = Node::new().with_ib0(&["10.0.0.2/24", "10.0.0.3/24", "10.0.0.4/24~"]);
    let from = |src| {
        let routes = json!([{"to": "10.9.0.0/16", "src": src}]);
        node.objections(json!([
            {"name": "ib0", "addresses": ["10.0.0.2/24"], "routes": routes},
            {"name": "child", "pkey": 1, "addresses": ["10.1.0.2/24"]},
        ]))
    };
    // Each file also lacks 10.0.0.3.
    for src in ["10.0.0.2", "10.1.0.2", "192.168.0.2"] {
        assert_eq!(from(src), "WARN addresses", "{src}");
    }
    assert_eq!(from("10.0.0.4"), "WARN addresses, WARN routes");
    assert_eq!(from("10.0.0.3"), "WARN addresses, FAULT routes");
    assert_eq!(from("10.0.0.9"), "WARN addresses, FAULT routes");
}

#[test]
fn a_name_must_be_free_or_be_freed() {
    let node = Node::new().with_ib0(&[]);
    assert_eq!(node.objections(json!({"name": "eth0"})), "FAULT name");
    assert_eq!(node.objections(json!({"name": "ib0"})), "");
    let crowded = node.with("kib0", Role::Other, &[]);
    assert_eq!(crowded.objections(json!({"name": "ib0"})), "FAULT name");
}

#[test]
fn settings_that_contradict_each_other_or_the_host() {
    let mut node = Node::new();
    assert_eq!(
        node.objections(json!([{"name": "a"}, {"name": "b", "pkey": "ffff"}])),
        "FAULT file"
    );
    assert_eq!(node.objections(json!({"addresses": ["10.0.0.127/25"]})), "FAULT addresses");
    assert_eq!(node.objections(json!({"addresses": ["fd00::2/64"], "mtu": 1279})), "FAULT MTU");
    node.has_ipv6 = false;
    assert_eq!(node.objections(json!({"addresses": ["fd00::2/64"]})), "FAULT addresses");
    assert_eq!(node.objections(json!({"addresses": ["10.0.0.2/24"], "mtu": 1279})), "");
}
