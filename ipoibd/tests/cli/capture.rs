//! Captures of Linux's and OpenSM's own packets, read back by tshark.

use std::io::BufReader;
use std::path::Path;
use std::process::{Command, Stdio};

use datapath::Datagram;
use fabric::{LinkLayer, PortName};
use ipoibd::capture::{CaptureSink, Direction, SaMessage};
use ipoibd::control::{Call, Code, Refusal};
use rustix::process::Signal;
use vectors::Packet;
use wire::{Guid, Lid, LinkAddr, Qpn};

use crate::mock::*;

/// The port that sent the ping in `arp-path-icmp`.
const OUR_LID: u16 = 3;

fn accept(mock: &mut Mock) -> CaptureSink {
    let Call::Capture { sink, reply, .. } = mock.next_call() else { panic!("not a capture") };
    reply.send(Ok(())).unwrap();
    sink
}

fn feed(sink: &CaptureSink, packet: &Packet) {
    let direction = if packet.slid == OUR_LID { Direction::Out } else { Direction::In };
    if packet.is_mad() {
        let (guid, link_layer) = (Guid(1), LinkLayer::InfiniBand);
        let port = &PortName { device: "vib1".into(), port: 1, guid, node_guid: guid, link_layer };
        let (source, destination) = (Lid(packet.slid), Lid(packet.dlid));
        sink.mad(&SaMessage { port, direction, source, destination, bytes: &packet.payload });
    } else {
        let end = |qpn, gid: &str| LinkAddr { qpn: Qpn(qpn), gid: gid.parse().unwrap() };
        let (source, destination) = (end(0x11, "fe80::a"), end(0x22, "fe80::b"));
        let outbound = direction == Direction::Out;
        let parts = [&packet.payload[..9], &packet.payload[9..]];
        sink.datagram("ipoib0", &Datagram { outbound, source, destination, parts });
    }
}

/// The given fields of the packets that match `filter`.
fn tshark(file: &Path, filter: &str, fields: &[&str]) -> Vec<String> {
    let mut command = Command::new("tshark");
    command.arg("-r").arg(file).args(["-Y", filter, "-T", "fields", "-E", "separator=|"]);
    command.args(fields.iter().flat_map(|field| ["-e", field]));
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    success(child.expect("this test needs tshark")).lines().map(String::from).collect()
}

#[test]
fn tshark_decodes_both_ipoib_and_the_sa() {
    let mut mock = Mock::start();
    let packets = vectors::capture("arp-path-icmp");
    let file = mock.directory.path().join("out.pcapng");
    let child = mock.spawn(&format!("capture -c {} -w {}", packets.len(), file.display()));
    let sink = accept(&mut mock);
    packets.iter().chain(&packets).for_each(|packet| feed(&sink, packet));
    success(child);
    assert!(sink.is_closed());

    assert_eq!(tshark(&file, "!_ws.malformed", &["frame.number"]).len(), packets.len());
    let gaps = tshark(&file, "frame.time_delta < 0 || frame.time_delta > 60", &["frame.number"]);
    assert_eq!(gaps, [""; 0], "the two link types keep one clock");
    let fields = ["frame.interface_name", "ip.src", "ipoib.daddr.qpn", "ipoib.grh.sqpn"];
    let pings = tshark(&file, "icmp", &[&fields[..], &["ipoib.grh.sgid", "ipoib.dgid"]].concat());
    assert_eq!(
        pings[..2],
        ["ipoib0|10.0.0.1|0x000022|||fe80::b", "ipoib0|10.0.0.2||0x000011|fe80::a|fe80::b"]
    );
    let original =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/vectors/arp-path-icmp.pcap");
    let fields = ["infiniband.lrh.slid", "infiniband.mad.method", "infiniband.pathrecord.dgid"];
    let paths = tshark(&file, "infiniband.pathrecord.dgid", &fields);
    assert!(!paths.is_empty());
    assert_eq!(paths, tshark(&original, "infiniband.pathrecord.dgid", &fields));
}

#[test]
fn a_slow_reader_loses_copies_and_is_told_how_many() {
    const OFFERED: usize = 20_000;
    let mut mock = Mock::start();
    let mut child = mock.spawn("capture --no-sa -w -");
    let sink = accept(&mut mock);
    let mut remarks = BufReader::new(child.stderr.take().unwrap());
    assert_eq!(read_line(&mut remarks), "capturing");
    let packets = vectors::capture("arp-path-icmp");
    let one_of_each = [false, true].map(|mad| packets.iter().find(|p| p.is_mad() == mad).unwrap());
    one_of_each.iter().cycle().take(2 * OFFERED).for_each(|packet| feed(&sink, packet));
    signal(&child, Signal::INT);

    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    let file = mock.directory.path().join("out.pcapng");
    std::fs::write(&file, output.stdout).unwrap();
    let kept = tshark(&file, "arp", &["frame.number"]).len();
    assert!((4096..OFFERED).contains(&kept), "{kept}");
    let totals = format!("{kept} packets captured, {} missed", OFFERED - kept);
    assert_eq!(read_line(&mut remarks), totals);
}

#[test]
fn a_refused_capture_leaves_the_file_alone() {
    let mut mock = Mock::start();
    let file = mock.directory.path().join("earlier");
    std::fs::write(&file, "precious").unwrap();
    let child = mock.spawn(&format!("capture -i nope -w {}", file.display()));
    let Call::Capture { interface, reply, .. } = mock.next_call() else { panic!("not a capture") };
    assert_eq!(interface.as_deref(), Some("nope"));
    reply.send(Err(Refusal::new(Code::NotFound, "no interface is named nope"))).unwrap();
    assert_eq!(failure(child), "error: no interface is named nope\n");
    assert_eq!(std::fs::read_to_string(file).unwrap(), "precious");
}
