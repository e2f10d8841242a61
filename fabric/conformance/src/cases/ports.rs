//! Ports, their events, and the faults that raise them.

use fabric::raw::{Completion, QpState, Transition};
use fabric::{Error, Event, LinkLayer, PortState};
use wire::sa::{JoinState, Status, member_mask};
use wire::{Gid, Lid, Mtu, PKey};

use super::{assert_reaches, group, pair};
use crate::Side::{A, B};
use crate::rig::{counted, open, wait_for};
use crate::{B_LIMITED, Endpoint, Fault, JUMBO, ONLY_A, Rig, SaClient, is_ready};

pub fn ports_are_listed_and_configured(rig: &dyn Rig) {
    let ports = rig.fabric().ports().unwrap();
    for (side, mtu, pkey) in [(A, Mtu::B4096, B_LIMITED), (B, Mtu::B2048, PKey(0x0003))] {
        let name = ports.iter().find(|name| name.device == rig.device(side)).unwrap();
        assert_eq!((name.port, name.link_layer), (1, LinkLayer::InfiniBand));

        let mut port = open(rig, side);
        let info = port.info().unwrap();
        assert_eq!(info.state, PortState::Active);
        assert_eq!(info.gid, Gid::new(Gid::DEFAULT_PREFIX, name.guid));
        assert!(info.lid.is_unicast() && info.sm_lid.is_unicast() && info.lid != info.sm_lid);
        assert_eq!((info.max_mtu, info.active_mtu), (mtu, mtu));
        assert_eq!(info.pkeys[0], PKey::DEFAULT);
        assert_eq!(info.find_pkey(B_LIMITED).unwrap().1, pkey);
        assert_eq!(info.find_pkey(ONLY_A).is_some(), side == A);
        assert!(!is_ready(port.event_fd()));
        assert_eq!(port.next_event(), None);
    }
}

pub fn unknown_devices_and_ports_are_named(rig: &dyn Rig) {
    let refusal = |device: &str, port| rig.fabric().open(device, port).err().unwrap();
    assert!(matches!(refusal("absent9", 1), Error::NoDevice(name) if name == "absent9"));
    for port in [0, 2] {
        assert!(matches!(refusal(&rig.device(A), port), Error::NoPort { ports: 1, .. }));
    }
}

pub fn cable_takes_the_link_and_memberships(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    let (mut sa_a, mut sa_b) = (SaClient::open(rig, A), SaClient::open(rig, B));
    sa_b.join(group(40), JoinState::FULL).unwrap();

    rig.apply(Fault::PullCable(B));
    assert_eq!(b.events_until(Event::PortError), [Event::PortError]);
    assert_eq!(b.info().state, PortState::Down);
    assert_eq!(b.qp.state().unwrap(), QpState::Rts);
    counted(rig, B, "tx_link_down", || b.send(a.address(), b"lost without an error"));
    wait_for("the group to go", || sa_a.find(group(40), member_mask::MGID).err());

    rig.apply(Fault::PlugCable(B));
    assert_eq!(b.events_until(Event::PortActive), [Event::ClientReregister, Event::PortActive]);
    assert_eq!(sa_b.membership(group(40)), Err(Status::NO_RECORDS));
    assert_reaches(&mut a, &mut b);
}

pub fn pkey_is_withdrawn_and_returned(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    let mut sa = SaClient::open(rig, A);
    for member in [false, true] {
        rig.apply(Fault::JumboHasMembers(member));
        for endpoint in [&mut a, &mut b] {
            assert_eq!(endpoint.events_until(Event::PKeyChange), [Event::PKeyChange]);
            wait_for("the table", || {
                (endpoint.info().find_pkey(JUMBO).is_some() == member).then_some(())
            });
        }
        wait_for("the SA to agree", || (sa.join_broadcast(JUMBO).is_ok() == member).then_some(()));
        assert_reaches(&mut a, &mut b);
    }
}

pub fn restarted_sm_asks_to_reregister(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    let mut sa = SaClient::open(rig, A);
    sa.join(group(41), JoinState::FULL).unwrap();

    rig.apply(Fault::StopSm);
    assert_eq!(sa.membership(group(41)), Err(Status::BAD_ATTRIBUTE));
    assert_eq!(a.info().state, PortState::Active);
    assert_reaches(&mut a, &mut b);

    rig.apply(Fault::StartSm);
    assert_eq!(a.events_until(Event::ClientReregister), [Event::ClientReregister]);
    assert_eq!(sa.membership(group(41)), Err(Status::NO_RECORDS));
    assert_reaches(&mut a, &mut b);
}

pub fn removal_ends_all_that_is_open(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    let mut sa = SaClient::open(rig, B);
    let request = b.request(a.address(), b"too late");
    b.qp.attach(group(42), Lid(0xc100)).unwrap();
    b.listen(2);

    rig.apply(Fault::Unplug(B));
    assert_eq!(b.events_until(Event::DeviceFatal), [Event::DeviceFatal]);
    let listed = || rig.fabric().ports().unwrap().iter().any(|name| name.device == rig.device(B));
    wait_for("the device to go", || (!listed()).then_some(()));
    assert_eq!(b.port.next_event(), None);
    assert!(is_ready(sa.channel.fd()));
    assert!(matches!(sa.channel.receive(), Err(Error::DeviceGone)));
    assert!(matches!(b.qp.modify(Transition::Error), Err(Error::DeviceGone)));
    match b.receives.poll(&mut [Completion::default()]) {
        Ok(0) if rig.maps_queues() => {}
        outcome => assert!(matches!(outcome, Err(Error::DeviceGone)), "{outcome:?}"),
    }
    assert!(matches!(b.post(&[request]).unwrap_err().cause, Error::DeviceGone));

    rig.apply(Fault::Plug(B));
    let port = wait_for("the device", || rig.fabric().open(&rig.device(B), 1).ok());
    wait_for("the port", || port.info().unwrap().sa_address());
    assert!(matches!(b.port.info(), Err(Error::DeviceGone)), "the old handle stays dead");
    let mut returned = Endpoint::new(port);
    returned.start(PKey::DEFAULT);
    assert_ne!(returned.qp.qpn(), b.qp.qpn());
    drop(b);
    assert_reaches(&mut a, &mut returned);
}
