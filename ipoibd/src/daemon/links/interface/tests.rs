//! Tables for the two pure functions: each row changes a working interface, and lists the steps.

use std::net::IpAddr;

use datapath::{ClientId, LinkConfig, macs};
use fabric::{Keys, LinkLayer, PortInfo, PortName, PortState};
use netlink::{Cidr, Ipv6Settings, Prefix, Route};
use wire::ipoib::Partition;
use wire::sa::{McMemberRecord, Selected};
use wire::{Gid, Guid, Lid, LinkAddr, Mac, Mtu, PKey, QKey, Qpn};

use super::desired::{Desired, PortView, desired};
use super::diff::PartitionStep::*;
use super::diff::Step::{self, CreateQueuePair, EnterPartition, LeavePartition};
use super::diff::TapStep::{self, *};
use super::diff::ThreadStep::*;
use super::diff::steps;
use super::memberships::Priority;
use super::observed::{Listeners, Observed, Siblings};
use super::packet_path::ThreadState;
use super::partition::{Attachment, PartitionState};
use super::tap::{Bond, Departure, HostState, TapState, Top, subnet};
use super::tenancy::Tenancy;
use crate::config::InterfaceConfig;
use crate::daemon::links::port::KernelUse;

macro_rules! steps {
    ($($step:expr),* $(,)?) => { Vec::<Step>::from([$($step.into()),*]) };
}

const GUID: Guid = Guid(0xf452_1403_0028_0581);
/// What Linux gives the ib0 of that port.
const LINK_LOCAL: &str = "fe80::f652:1403:28:581";
const DEFAULT: Partition = Partition::new(PKey::DEFAULT);
const STORAGE: Partition = Partition::new(PKey(0x8001));
const IPV6: Ipv6Settings = Ipv6Settings { forwarding: false, token: None, addr_gen_mode: None };

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn cidr(text: &str) -> Cidr {
    text.parse().unwrap()
}

fn link_local() -> Cidr {
    cidr(&format!("{LINK_LOCAL}/64"))
}

fn add_link_local() -> TapStep {
    AddLinkLocal(LINK_LOCAL.parse().unwrap())
}

fn route() -> Route {
    let to = Prefix { address: ip("10.1.0.0"), len: 16 };
    Route { via: Some(ip("10.0.0.1")), ..Route::new(to) }
}

fn mac() -> Mac {
    macs::own(GUID, None)
}

fn link() -> LinkConfig {
    LinkConfig {
        address: LinkAddr { qpn: Qpn(0x48), gid: Gid::default() },
        lid: Lid(7),
        partition: DEFAULT,
        keys: Keys { pkey: PKey::DEFAULT, pkey_index: 0, qkey: QKey(0xb1b) },
        mtu: 2044,
    }
}

struct World {
    config: InterfaceConfig,
    name: PortName,
    info: Option<PortInfo>,
    tap: TapState,
    thread: ThreadState,
    partition: Option<PartitionState>,
    listeners: Listeners,
    siblings: Siblings,
    tenancy: Tenancy,
}

impl World {
    /// An interface with 10.0.0.2/24 that is up, and has nothing left to do.
    fn working() -> Self {
        let config = InterfaceConfig { addresses: vec![cidr("10.0.0.2/24")], ..Default::default() };
        let (device, link_layer) = ("mlx5_0".into(), LinkLayer::InfiniBand);
        let name = PortName { device, port: 1, guid: GUID, node_guid: GUID, link_layer };
        let info = PortInfo {
            state: PortState::Active,
            gid: Gid::default(),
            lid: Lid(7),
            lmc: 0,
            sm_lid: Lid(1),
            sm_sl: 0,
            max_mtu: Mtu::B4096,
            active_mtu: Mtu::B4096,
            mbps: 0,
            grh_required: false,
            pkeys: vec![PKey::DEFAULT, STORAGE.pkey()],
        };
        let thread = ThreadState {
            qpn: Some(Qpn(0x48)),
            link: Some(link()),
            link_mtu: Some(2044),
            is_link_confirmed: true,
            ..ThreadState::default()
        };
        let mut world = Self {
            config,
            name,
            info: Some(info),
            tap: working_tap(),
            thread,
            partition: Some(working_partition()),
            listeners: Listeners { host: Some([].into()), ..Listeners::default() },
            siblings: Siblings::default(),
            tenancy: Tenancy::default(),
        };
        world.thread.host = world.desired().host;
        world
    }

    fn observed(&self) -> Observed<'_> {
        let Self { tap, thread, partition, listeners, siblings, tenancy, .. } = self;
        Observed {
            tap,
            thread,
            partition: partition.as_ref(),
            listeners,
            siblings,
            tenancy: *tenancy,
        }
    }

    fn desired(&self) -> Desired {
        let port = PortView { name: &self.name, info: self.info.as_ref() };
        desired(&self.config, Some(port), self.observed())
    }

    /// What the packet thread is told of the host has its own table.
    fn steps(&self) -> Vec<Step> {
        let mut steps = steps(&self.desired(), self.observed());
        steps.retain(|step| !matches!(step, Step::Thread(SetHost(_))));
        steps
    }

    fn reload(&mut self, change: impl FnOnce(&mut InterfaceConfig)) {
        change(&mut self.config);
        self.tap.ownership.renew(&self.config);
    }

    /// The kernel reports a change.
    fn host(&mut self, change: impl FnOnce(&mut HostState)) {
        let mut host = self.tap.host.clone();
        change(&mut host);
        self.tap.set_host(host, false, self.thread.link_mtu);
    }

    fn port(&mut self) -> &mut PortInfo {
        self.info.as_mut().unwrap()
    }

    fn partition(&mut self) -> &mut PartitionState {
        self.partition.as_mut().unwrap()
    }

    fn group_mtu(&mut self, mtu: Mtu) {
        self.partition().broadcast.as_mut().unwrap().mtu = Selected::exactly(mtu);
    }

    /// The settings and the TAP gain fd00::2.
    fn with_ipv6(&mut self) -> &mut Self {
        self.reload(|config| config.addresses.push(cidr("fd00::2/64")));
        self.host(|host| host.addresses.extend([cidr("fd00::2/64")]));
        self
    }
}

fn working_tap() -> TapState {
    let host = HostState {
        mac: mac(),
        mtu: 2044,
        is_admin_up: true,
        ipv6: Some(IPV6),
        addresses: [cidr("10.0.0.2/24"), link_local()].into(),
        top: Top { mac: mac(), ..Top::default() },
        ..HostState::default()
    };
    let alias = Some("ipoibd (ipoib0) on mlx5_0 port 1, partition 0xffff".into());
    let mut tap =
        TapState { host, mac: Some(mac()), alias, has_carrier: true, ..TapState::default() };
    tap.ownership.addresses = tap.host.addresses.clone();
    tap
}

fn working_partition() -> PartitionState {
    let (qkey, mtu) = (QKey(0xb1b), Selected::exactly(Mtu::B2048));
    PartitionState {
        is_shared: Some(false),
        holds_broadcast: true,
        broadcast: Some(McMemberRecord { qkey, mtu, ..McMemberRecord::default() }),
        broadcast_attachment: Attachment::Attached,
        ..PartitionState::new(DEFAULT)
    }
}

type Row<Expected> = (&'static str, fn(&mut World), Expected);

fn check<const N: usize>(rows: [Row<Vec<Step>>; N]) {
    for (situation, change, expected) in rows {
        let mut world = World::working();
        change(&mut world);
        assert_eq!(world.steps(), expected, "{situation}");
    }
}

fn drop_ipv6(host: &mut HostState) {
    host.addresses.retain(|cidr| cidr.address.is_ipv4());
}

#[test]
fn the_link() {
    let down = || steps![SetLink(None), SetCarrier(false)];
    let moved_key = Keys { pkey_index: 1, ..link().keys };
    check([
        ("nothing has changed", |_| {}, steps![]),
        ("the cable is pulled", |w| w.port().state = PortState::Down, down()),
        ("the SA refuses the group", |w| w.partition().broadcast = None, down()),
        (
            "the interface is set down",
            |w| w.host(|host| host.is_admin_up = false),
            steps![ReleaseGroups, SetLink(None), SetCarrier(false)],
        ),
        (
            "it is deleted",
            |w| w.host(|host| host.departure = Some(Departure::Deleted)),
            steps![ReleaseGroups, SetLink(None), SetCarrier(false)],
        ),
        (
            "the MLID changes",
            |w| w.partition().broadcast_attachment = Attachment::Changing,
            steps![],
        ),
        (
            "the QP has not taken its keys yet",
            |w| (w.tap.has_carrier, w.thread.is_link_confirmed) = (false, false),
            steps![],
        ),
        (
            "a configured key moves in the table",
            |w| {
                w.config.pkey = Some(PKey::DEFAULT);
                w.tap.mac = w.desired().mac;
                w.port().pkeys.reverse();
            },
            steps![SetLink(Some(LinkConfig { keys: moved_key, ..link() }))],
        ),
        (
            "the adapter is gone",
            |w| {
                w.info = None;
                w.partition().is_locked = false;
                w.thread.forget_queue_pair();
            },
            steps![SetCarrier(false)],
        ),
        (
            "it is back, and another daemon may have the partition",
            |w| {
                w.partition().is_locked = false;
                w.thread.forget_queue_pair();
            },
            steps![Lock, CreateQueuePair, ReleaseGroups, SetCarrier(false)],
        ),
    ]);
}

#[test]
fn the_old_partition_is_left_before_a_new_first_key_is_entered() {
    let mut world = World::working();
    world.port().pkeys.reverse();
    assert_eq!(world.steps()[0], LeavePartition);
    world.partition = None;
    assert_eq!(world.steps()[0], EnterPartition(STORAGE));
    world.siblings.rival = Some("other".into());
    assert!(!world.steps().contains(&EnterPartition(STORAGE)));
}

#[test]
fn guests_keep_the_interface_in_their_partition_with_the_addresses_that_it_had_there() {
    fn with_guest(world: &mut World) -> &mut World {
        world.tenancy = Tenancy { home: Some(DEFAULT), is_held: true };
        world
    }
    let moved_key = Keys { pkey_index: 1, ..link().keys };
    check([
        (
            "another key comes first",
            |w| with_guest(w).port().pkeys.reverse(),
            steps![SetLink(Some(LinkConfig { keys: moved_key, ..link() }))],
        ),
        (
            "theirs is gone",
            |w| with_guest(w).port().pkeys = vec![STORAGE.pkey()],
            steps![SetLink(None), SetCarrier(false)],
        ),
        (
            "the settings name another",
            |w| {
                with_guest(w).reload(|c| {
                    (c.pkey, c.addresses) = (Some(STORAGE.pkey()), vec![cidr("10.1.0.2/24")])
                })
            },
            steps![SetMac(macs::own(GUID, Some(STORAGE.pkey())))],
        ),
    ]);
}

#[test]
fn bonds() {
    const PLACEHOLDER: Mac = Mac([0xb2, 9, 9, 9, 9, 9]);
    fn enslave(world: &mut World, bond: Bond) -> &mut World {
        (world.tap.host.bond, world.tap.placeholder) = (Some(bond), PLACEHOLDER);
        world
    }
    check([
        (
            "its MTU is that of connected mode",
            |w| _ = enslave(w, Bond { mtu: 65_520, ..Bond::default() }),
            steps![LowerBondMtu { name: String::new(), from: 65_520, to: 2044 }],
        ),
        (
            "it was made before the adapter came",
            |w| _ = enslave(w, Bond { mac: PLACEHOLDER, ..Bond::default() }),
            steps![SetBondMac(mac())],
        ),
        (
            "another port carries its traffic",
            |w| enslave(w, Bond::default()).siblings.is_spare = true,
            steps![SetMuted(true)],
        ),
        (
            "the cable is pulled, and the kernel cannot turn the carrier off",
            |w| {
                enslave(w, Bond::default()).tap.lacks_carrier_control = true;
                w.port().state = PortState::Down;
            },
            steps![SetLink(None), SetCarrier(false), SetHeldDown(true)],
        ),
        (
            "it is plugged in again",
            |w| {
                let tap = &mut enslave(w, Bond::default()).tap;
                (tap.lacks_carrier_control, tap.is_held_down, tap.has_carrier) =
                    (true, true, false);
                w.host(|host| host.is_admin_up = false);
            },
            steps![SetCarrier(true), SetHeldDown(false)],
        ),
    ]);
}

#[test]
fn the_mtu() {
    let with_mtu = |mtu| SetLink(Some(LinkConfig { mtu, ..link() }));
    check([
        ("the group's rises", |w| w.group_mtu(Mtu::B4096), steps![SetMtu(4092), with_mtu(4092)]),
        ("it falls", |w| w.group_mtu(Mtu(3)), steps![SetMtu(1020), with_mtu(1020)]),
        (
            "it is one that only Omni-Path has",
            |w| w.group_mtu(Mtu(7)),
            steps![SetMtu(4092), with_mtu(4092)],
        ),
        (
            "the kernel has refused the new one",
            |w| {
                w.group_mtu(Mtu::B4096);
                w.thread.link = w.desired().link;
            },
            steps![SetMtu(4092)],
        ),
        (
            "an administrator has lowered it, and the group's rises",
            |w| {
                w.host(|host| host.mtu = 1500);
                w.group_mtu(Mtu::B4096);
            },
            steps![with_mtu(4092)],
        ),
        (
            "an administrator raises it beyond the link's and the settings'",
            |w| {
                w.reload(|config| config.mtu = Some(1500));
                w.host(|host| host.mtu = 9000);
            },
            steps![SetMtu(2044)],
        ),
        (
            "the settings' limit is taken out",
            |w| {
                w.reload(|config| config.mtu = Some(1500));
                w.tap.host.mtu = 1500;
                w.reload(|config| config.mtu = None);
            },
            steps![SetMtu(2044)],
        ),
        ("the settings limit it", |w| w.reload(|c| c.mtu = Some(1500)), steps![SetMtu(1500)]),
    ]);
}

#[test]
fn addresses() {
    let (old, new, ipv6) = (cidr("10.0.0.2/24"), cidr("10.0.0.3/24"), cidr("fd00::2/64"));
    check([
        (
            "a reload adds before it removes",
            |w| w.reload(|c| c.addresses = vec![cidr("fd00::2/64"), cidr("10.0.0.3/24")]),
            steps![AddAddress(ipv6), AddAddress(new), RemoveAddress(old)],
        ),
        (
            "an administrator adds one",
            |w| w.host(|h| h.addresses.extend([cidr("10.9.0.1/8")])),
            steps![],
        ),
        (
            "an administrator deletes ours",
            |w| w.host(|h| h.addresses.retain(|a| a.address.is_ipv6())),
            steps![],
        ),
        (
            "a reload gives that back",
            |w| {
                w.host(|host| host.addresses.retain(|cidr| cidr.address.is_ipv6()));
                w.reload(|_| {});
            },
            steps![AddAddress(old)],
        ),
        (
            "IPv6 is switched off, so that its refusal shows",
            |w| {
                w.with_ipv6().host(|host| host.ipv6 = None);
                w.host(drop_ipv6);
            },
            steps![AddAddress(ipv6)],
        ),
        (
            "it is switched off and on between two readings",
            |w| w.with_ipv6().host(drop_ipv6),
            steps![add_link_local(), AddAddress(ipv6)],
        ),
        (
            "a bond's port gets none",
            |w| {
                w.with_ipv6().host(|host| host.master = Some("bond0".into()));
                w.host(drop_ipv6);
            },
            steps![],
        ),
        (
            "it comes back from another namespace",
            |w| {
                w.host(|host| host.departure = Some(Departure::Moved));
                w.host(|host| (host.departure, host.addresses) = (None, [].into()));
            },
            steps![add_link_local(), AddAddress(old)],
        ),
        (
            "an earlier run gave one, and the settings now have none",
            |w| w.config.addresses.clear(),
            steps![RemoveAddress(old)],
        ),
        (
            "another now comes first in its subnet",
            |w| {
                w.reload(|config| config.addresses.insert(0, cidr("10.0.0.3/24")));
                w.host(|host| host.addresses.extend([cidr("10.0.0.3/24")]));
                w.tap
                    .host
                    .primaries
                    .insert(subnet(cidr("10.0.0.2/24")).unwrap(), cidr("10.0.0.2/24"));
            },
            steps![AddAddressAgain(old)],
        ),
        (
            "the kernel's ib0 comes up, and needs the GUID's address",
            |w| w.partition().kernel = KernelUse::Beside("ib0".into()),
            steps![
                AddLinkLocal(macs::link_local(mac())),
                RemoveAddress(link_local()),
                Listen(ip("224.0.0.2"), Priority::Ordinary),
                Listen(ip("224.0.0.22"), Priority::Ordinary),
                Listen(ip("ff02::2"), Priority::Ordinary),
                Listen(ip("ff02::16"), Priority::Ordinary),
            ],
        ),
        (
            "another node had one, and it is time to look again",
            |w| {
                w.with_ipv6().host(|host| host.duplicates.extend([cidr("fd00::2/64")]));
                w.tap.duplicates.due.extend([cidr("fd00::2/64")]);
            },
            steps![AddAddressAgain(ipv6)],
        ),
        (
            "the interface becomes one for guests",
            |w| w.reload(|config| config.guests_only = true),
            steps![
                SetIsolated(true),
                RemoveAddress(old),
                RemoveAddress(link_local()),
                SetGuestsOnly(true),
                SetCarrier(false),
            ],
        ),
        (
            "an administrator's own isolation stays",
            |w| w.host(|host| (host.ignores_ipv4, host.ipv6) = (true, None)),
            steps![],
        ),
    ]);
}

#[test]
fn routes() {
    check([
        ("one is added", |w| w.reload(|c| c.routes.push(route())), steps![AddRoute(route())]),
        (
            "it is there, under the metric that the kernel gave it",
            |w| {
                w.config.routes.push(Route { metric: Some(0), ..route() });
                w.tap.ownership.routes.insert(route(), true);
            },
            steps![],
        ),
        (
            "it is no longer in the settings",
            |w| w.tap.ownership.routes.extend([(route(), true)]),
            steps![RemoveRoute(route())],
        ),
        (
            "the interface has entered a VRF",
            |w| {
                w.config.routes.push(route());
                w.tap.ownership.routes.insert(route(), true);
                w.host(|host| host.vrf_table = Some(1000));
            },
            steps![AddRoute(Route { table: Some(1000), ..route() }), RemoveRoute(route())],
        ),
        (
            "it names the main table, in a VRF",
            |w| {
                w.config.routes.push(Route { table: Some(Route::MAIN_TABLE), ..route() });
                w.host(|host| host.vrf_table = Some(1000));
            },
            steps![AddRoute(route())],
        ),
        (
            "its MTU has changed, so the old one goes first",
            |w| {
                w.config.routes.push(Route { mtu: Some(1500), ..route() });
                w.tap.ownership.routes.insert(route(), true);
            },
            steps![RemoveRoute(route())],
        ),
        (
            "its MTU is above the interface's, and a second has the same key",
            |w| w.config.routes.extend([Route { mtu: Some(4092), ..route() }, route()]),
            steps![AddRoute(Route { mtu: Some(2044), ..route() })],
        ),
    ]);
}

#[test]
fn a_route_waits_for_its_source_address() {
    let (own, mut world) = (cidr("fd00::2/64"), World::working());
    let to = Prefix { address: ip("fd01::"), len: 64 };
    let route = Route { src: Some(own.address), ..Route::new(to) };
    world.reload(|config| config.routes.push(route));
    assert_eq!(world.steps(), steps![AddRoute(route)], "another interface may have the address");
    world.reload(|config| config.addresses.push(own));
    assert_eq!(world.steps(), steps![AddAddress(own)]);
    world.host(|host| {
        host.addresses.insert(own);
        host.tentative.insert(own);
    });
    assert_eq!(world.steps(), steps![]);
    world.host(|host| host.tentative.clear());
    assert_eq!(world.steps(), steps![AddRoute(route)]);
}

#[test]
fn essential_groups_come_before_the_carrier_and_the_others_after_it() {
    let (own, other) = (ip("ff02::1:ff28:581"), ip("ff02::1:ff00:1"));
    let mut world = World::working();
    world.tap.has_carrier = false;
    world.partition().has_stale_groups = true;
    world.tap.host.solicited_nodes.insert(own);
    let groups = [ip("239.0.0.1"), ip("224.0.0.1"), own, other];
    world.listeners.host = Some(groups.map(|group| (5, group)).into());
    world.partition().groups.insert(ip("239.0.0.2"), Priority::Ordinary);
    let expected = steps![
        Listen(ip("224.0.0.1"), Priority::Essential),
        Listen(own, Priority::Essential),
        SetCarrier(true),
        Listen(ip("239.0.0.1"), Priority::Ordinary),
        Listen(other, Priority::Ordinary),
        StopListening(ip("239.0.0.2")),
        LeaveStaleGroups,
    ];
    assert_eq!(world.steps(), expected);
}

#[test]
fn guests_need_all_nodes_and_have_only_so_many_essential_groups() {
    let mut world = World::working();
    world.listeners.guests = (0..1000).map(|n| ip(&format!("ff02::1:ff00:{n}"))).collect();
    let groups = world.desired().groups.unwrap();
    let essential = groups.values().filter(|&&priority| priority == Priority::Essential).count();
    assert_eq!((groups.len(), essential), (1000 + 2, 256 + 2));
}

#[test]
fn the_dhcp_identifier() {
    use datapath::Identity::{ClientsOwn, Preferred};
    const BOND_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
    fn bond(world: &mut World, has_changing_mac: bool) {
        world.tap.host.bond = Some(Bond { has_changing_mac, ..Bond::default() });
        world.tap.host.top.mac = BOND_MAC;
    }
    let rows: [Row<datapath::Identity>; 5] = [
        ("alone", |_| {}, Preferred(ClientId::mellanox(GUID))),
        (
            "beside ib0",
            |w| w.partition().kernel = KernelUse::Beside("ib0".into()),
            Preferred(ClientId::of_mac(mac())),
        ),
        (
            "beside a pod's",
            |w| w.partition().kernel = KernelUse::Elsewhere,
            Preferred(ClientId::mellanox(GUID)),
        ),
        ("in a bond", |w| bond(w, false), Preferred(ClientId::of_mac(BOND_MAC))),
        ("in one whose MAC follows its active port", |w| bond(w, true), ClientsOwn),
    ];
    for (situation, change, expected) in rows {
        let mut world = World::working();
        change(&mut world);
        assert_eq!(world.desired().host.unwrap().dhcp_identity, expected, "{situation}");
    }
}
