//! The P_Key table changes.

use fabric_soft::Counter;
use wire::PKey;

use super::Scene;
use crate::support::*;

fn in_storage() -> Scene {
    let subnet = subnet_with(two_partitions());
    Scene::of(hosts_with(&subnet, |host| host.settings().pkey = Some(STORAGE)))
}

#[track_caller]
fn assert_only_in(host: &Host, pkey: PKey) {
    let groups = host.adapter.memberships();
    assert!(groups.contains_key(&broadcast(pkey)));
    assert!(groups.keys().all(|mgid| mgid.0[4..6] == pkey.0.to_be_bytes()), "{groups:?}");
}

#[test]
fn an_absent_key_is_awaited() {
    let mut host = Host::new(&fabric_soft::Subnet::default(), 1);
    host.settings().pkey = Some(STORAGE);
    host.start();
    host.await_down("not in the port's table");
    assert!(host.adapter.memberships().is_empty());
    let before = host.status();
    host.subnet.set_partitions(two_partitions());
    host.await_up();
    assert_only_in(&host, STORAGE);
    assert_eq!((host.status().qpn, host.status().mac), (before.qpn, before.mac));
}

#[test]
fn carrier_follows_a_withdrawn_key_and_nothing_is_sent_under_its_successor() {
    let scene = in_storage();
    scene.assert_survives(|| {
        scene.a.adapter.set_pkeys(Some(vec![PKey::DEFAULT, PKey(0x8002)]));
        scene.a.await_down("not in the port's table");
        // The packet thread answers this only after it has given the link up.
        scene.a.count("tx_packets");
        let sent = scene.a.adapter.counter(Counter::TxPackets);
        assert!(!scene.a.run("ping -n -c 10 -i 0.01 -W 0.1 10.77.0.2").0);
        assert_eq!(scene.a.adapter.counter(Counter::TxPackets), sent);
        scene.a.adapter.set_pkeys(None);
    });
}

#[test]
fn the_qp_follows_its_key_to_another_index() {
    let scene = in_storage();
    let table = vec![PKey::DEFAULT, PKey(0x8002), PKey(0x8003), STORAGE];
    scene.assert_survives(|| scene.a.adapter.set_pkeys(Some(table)));
    assert_eq!(scene.a.adapter.qps()[0].pkey_index, 3);
    assert_eq!(scene.srq().qps[0].pkey_index, 3);
    assert_only_in(&scene.a, STORAGE);
}

#[test]
fn a_change_elsewhere_in_the_table_loses_nothing() {
    let scene = in_storage();
    let table = vec![PKey::DEFAULT, STORAGE, PKey(0x8002)];
    scene.assert_seamless(|_| scene.a.adapter.set_pkeys(Some(table)));
}

#[test]
fn every_group_follows_index_0() {
    // A guest would keep the interface in its partition.
    let scene = Scene::without_guest(hosts(&subnet_with(two_partitions())));
    for table in [[STORAGE, PKey::DEFAULT], [PKey::DEFAULT, STORAGE]] {
        scene.assert_survives(|| {
            for host in scene.hosts() {
                host.adapter.set_pkeys(Some(table.into()));
                wait_for("the new partition", || host.status().pkey == Some(table[0]));
            }
        });
        scene.hosts().into_iter().for_each(|host| assert_only_in(host, table[0]));
    }
}
