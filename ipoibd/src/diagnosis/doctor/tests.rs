//! The fabric's faults, on the software fabric. `tests/lab-suite/doctor.sh` has the host's faults.

use fabric::LinkLayer;
use fabric_soft::{AdapterConfig, Partition, SaMode, SaQuirk, Subnet, SubnetConfig};
use wire::{Mtu, PKey, QKey, Rate};

use super::*;
use crate::config::value;
use crate::report::LinkState;

const EDR: Rate = Rate(16);
const QDR: Rate = Rate(7);

fn subnet() -> Subnet {
    let partitions = vec![
        Partition::ipoib(PKey::DEFAULT),
        Partition { mtu: Mtu::B4096, ..Partition::ipoib(PKey(1)) },
        Partition { ipoib: false, ..Partition::ipoib(PKey(2)) },
        Partition { rate: EDR, ..Partition::ipoib(PKey(3)) },
    ];
    Subnet::new(SubnetConfig { partitions, ..SubnetConfig::default() })
}

fn examine(fabric: &dyn Fabric, pkey: u16) -> Result<link::UsableLink, String> {
    let target = Target { pkey: Some(PKey(pkey)), ..Target::default() };
    let mut out = std::io::sink();
    Examiner::new(fabric, |_| Ok(()))
        .examine(&target, &PacketOptions::default(), None, &mut Findings::new(&mut out, false))
        .map_err(|Stopped(fault)| fault.to_string())
}

#[track_caller]
fn assert_fault(fabric: &dyn Fabric, pkey: u16, expected: &str) {
    let fault = examine(fabric, pkey).unwrap_err();
    assert!(fault.contains(expected), "{fault}");
}

#[test]
fn a_sound_link_passes_and_nothing_is_left_behind() {
    let subnet = subnet();
    let adapter = subnet.add_adapter(AdapterConfig::default());
    let link = examine(&adapter.host(), 0x8001).unwrap();
    assert_eq!(
        (link.guid, link.pkey, link.qkey),
        (adapter.guid(), PKey(0x8001), Some(QKey(0x0b1b)))
    );
    assert_eq!((adapter.memberships().len(), adapter.live_qps(), adapter.sa_requests()), (0, 0, 1));
}

#[test]
fn a_port_costs_the_sa_one_question_however_many_interfaces_run_on_it() {
    let subnet = subnet();
    let adapter = subnet.add_adapter(AdapterConfig::default());
    let host = adapter.host();
    let up =
        InterfaceStatus { state: LinkState::Up, qkey: Some(QKey(0x0b1b)), ..Default::default() };
    let mut out = std::io::sink();
    let mut works = |examiner: &mut Examiner, pkey| {
        let target = Target { pkey: Some(PKey(pkey)), ..Target::default() };
        let findings = &mut Findings::new(&mut out, false);
        examiner.examine(&target, &PacketOptions::default(), Some(&up), findings).is_ok()
    };
    let examiner = &mut Examiner::new(&host, |_| Ok(()));
    assert!(works(examiner, 0xffff) && works(examiner, 0x8001));
    assert_eq!(adapter.sa_requests(), 1);

    subnet.set_sa_mode(SaMode::Silent);
    let examiner = &mut Examiner::new(&host, |_| Ok(()));
    assert!(!works(examiner, 0xffff));
    let requests = adapter.sa_requests();
    assert!(requests <= 1 + 6, "{requests}");
    assert!(!works(examiner, 0x8001));
    assert_eq!(adapter.sa_requests(), requests);
}

#[test]
fn an_sa_that_drops_some_queries_is_not_called_dead() {
    let adapter = subnet().add_adapter(AdapterConfig::default());
    adapter.set_sa_quirk(SaQuirk::Mlx4Proxy, true);
    assert_eq!(examine(&adapter.host(), 0xffff).unwrap().qkey, Some(QKey(0x0b1b)));
    adapter.set_sa_quirk(SaQuirk::NoMemberTables, true);
    assert_eq!(examine(&adapter.host(), 0xffff).unwrap().qkey, None);
}

#[test]
fn every_infiniband_port_is_meant_unless_one_is_named() {
    let subnet = subnet();
    let roce = AdapterConfig { link_layer: LinkLayer::Ethernet, ..AdapterConfig::default() };
    let configs = [AdapterConfig::default(), roce, AdapterConfig::default()];
    let host = fabric_soft::Host::new(configs.map(|config| subnet.add_adapter(config)));
    let meant = |device: Option<&str>| {
        let device = device.map(|text| value::device(text).unwrap());
        let ports = matching_ports(&host, &Target { device, ..Target::default() });
        ports.into_iter().map(|port| port.device).collect::<Vec<_>>()
    };
    assert_eq!(meant(None), ["soft0", "soft2"]);
    assert_eq!(meant(Some("soft*")), ["soft0", "soft2"]);
    assert_eq!(meant(Some("soft2")), ["soft2"]);
}

#[test]
fn names_what_is_wrong_with_a_partition() {
    let subnet = subnet();
    let small = AdapterConfig { mtu: Mtu::B2048, rate: QDR, ..AdapterConfig::default() };
    let host = &subnet.add_adapter(small).host();
    assert_fault(host, 0x8001, "the group's MTU is 4096 and this port's is 2048; set mtu=4");
    assert_fault(host, 0x8002, "partition 0x8002 has no broadcast group; add `ipoib` to it");
    assert_fault(host, 0x8003, "the group's rate is 100 Gb/s and this port's is 40 Gb/s");
    assert_fault(host, 0x8004, "0x8004 is not in the port's table (it has 0xffff, 0x8001, ");
}

#[test]
fn names_what_is_wrong_with_a_port() {
    let subnet = subnet();
    let adapter = subnet.add_adapter(AdapterConfig::default());
    let host = &adapter.host();
    subnet.set_sa_mode(SaMode::Silent);
    assert_fault(host, 0xffff, "does not answer");
    subnet.stop_sm();
    assert_fault(host, 0xffff, "does not answer");
    adapter.pull_cable();
    assert_fault(host, 0xffff, "check the cable");
    adapter.plug_cable();
    assert_fault(host, 0xffff, "no subnet manager has configured it");
    adapter.unplug();
    assert_fault(host, 0xffff, "there is no InfiniBand port");

    let roce = AdapterConfig { link_layer: LinkLayer::Ethernet, ..AdapterConfig::default() };
    assert_fault(&subnet.add_adapter(roce).host(), 0xffff, "RoCE");
}
