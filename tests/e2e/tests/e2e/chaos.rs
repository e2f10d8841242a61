//! Every fault, mixed at random under traffic.
//!
//! `IPOIBD_CHAOS_SEED` chooses the sequence: a number, or `new` for one that is drawn and printed.
//! `IPOIBD_CHAOS_ROUNDS` gives its length. A round is a burst of overlapping faults, after which all
//! is mended and must work. The quirks of other fabrics are no faults, and so stay.

use std::time::Duration;

use fabric::Event;
use fabric_soft::{Announce, Direction, Partition, SaMode, SaQuirk};
use fastrand::Rng;
use wire::{Gid, Lid, Mtu, PKey, QKey};

use crate::support::*;

const FAULTS_PER_ROUND: usize = 25;
const GROUP: &str = "239.1.1.1";
/// Rings are mapped and unmapped whole, but the allocator keeps some of what it is given back.
const MEMORY_SLACK_KIB: u64 = 4096;

fn setting(name: &str, default: u64) -> u64 {
    match std::env::var(name).as_deref() {
        Ok("new" | "random") => fastrand::u32(..).into(),
        Ok(text) => text.parse().expect(name),
        Err(_) => default,
    }
}

struct Chaos {
    hosts: [Host; 3],
    /// A port that no host uses.
    probe: fabric_soft::Adapter,
    random: Rng,
    last_lid: Lid,
    /// The hosts whose SA has at some time not listed their groups.
    unlisted: [bool; 3],
}

impl Chaos {
    fn fresh_lid(&mut self) -> Lid {
        self.last_lid = Lid(100 + (self.last_lid.0 + 1) % 40_000);
        self.last_lid
    }

    fn strike(&mut self) {
        let victim = self.random.usize(..self.hosts.len());
        let fault = if self.random.u8(..5) < 2 { self.hit_subnet() } else { self.hit_host(victim) };
        println!("{fault} ({victim})");
    }

    fn hit_subnet(&mut self) -> &'static str {
        let (lid, subnet, random) = (self.fresh_lid(), &self.hosts[0].subnet, &mut self.random);
        let announce = [Announce::Everything, Announce::ReregisterOnly, Announce::Nothing];
        let mode = [SaMode::Silent, SaMode::Busy, SaMode::Answer, SaMode::Answer];
        let (announce, mode) = (random.choice(announce).unwrap(), random.choice(mode).unwrap());
        let prefix = Gid::DEFAULT_PREFIX + random.u64(..3);
        let link = Partition {
            qkey: QKey(random.u32(1..)),
            mtu: random.choice([Mtu::B2048, Mtu::B4096]).unwrap(),
            sl: random.u8(..8),
            ..Partition::ipoib(PKey::DEFAULT)
        };
        let faults: [(_, &dyn Fn()); 6] = [
            ("stop the SM", &|| subnet.stop_sm()),
            ("restart the SM", &|| subnet.start_sm()),
            ("move the SM", &|| subnet.move_sm(lid, announce)),
            ("change the SA's mode", &|| subnet.set_sa_mode(mode)),
            ("change the prefix", &|| subnet.set_prefix(prefix)),
            ("change the link", &|| {
                subnet.set_partitions(vec![link.clone(), Partition::ipoib(STORAGE)]);
                subnet.start_sm();
            }),
        ];
        let (name, fault) = random.choice(faults).unwrap();
        fault();
        name
    }

    fn hit_host(&mut self, victim: usize) -> &'static str {
        let (lid, host, random) = (self.fresh_lid(), &mut self.hosts[victim], &mut self.random);
        if random.u8(..20) == 0 {
            host.stop();
            host.start();
            return "restart the daemon";
        }
        let adapter = &host.adapter;
        if random.u8(..6) == 0 {
            let quirk = random.choice(SaQuirk::EACH).unwrap();
            adapter.set_sa_quirk(quirk, random.u8(..4) > 0);
            self.unlisted[victim] |= quirk != SaQuirk::OmniPathMtu;
            return "change a quirk of the SA";
        }
        let attach_delay = Duration::from_millis(random.choice([0, 5, 25]).unwrap());
        let group = random.choice([broadcast(PKey::DEFAULT), mgid(ip(GROUP))]).unwrap();
        let direction = random.choice([Direction::Tx, Direction::Rx]).unwrap();
        let table = random.choice([[STORAGE, PKey::DEFAULT], [PKey(0), PKey::DEFAULT]]).unwrap();
        let faults: [(_, &dyn Fn()); 15] = [
            ("pull the cable", &|| adapter.pull_cable()),
            ("unplug", &|| adapter.unplug()),
            ("change the LID", &|| adapter.set_lid(lid)),
            ("change the P_Keys", &|| adapter.set_pkeys(Some(table.into()))),
            ("reregister", &|| adapter.raise(Event::ClientReregister)),
            ("delete a membership", &|| adapter.delete_membership(group)),
            ("lose MADs", &|| adapter.drop_sa(direction, 3)),
            ("fail a send", &|| adapter.fail_sends(1)),
            ("fail the QP", &|| adapter.fail_qps()),
            ("fail the CQ", &|| adapter.fail_cqs()),
            ("slow the attachments", &|| adapter.set_attach_delay(attach_delay)),
            ("hold sends", &|| adapter.hold_sends()),
            ("mend", &|| mend(host)),
            ("mend", &|| mend(host)),
            ("mend", &|| mend(host)),
        ];
        let (name, fault) = random.choice(faults).unwrap();
        fault();
        name
    }

    /// Undoes what lasts. The SM is started only if it may be stopped, as a start hides much.
    fn mend_all(&self) {
        let subnet = &self.hosts[0].subnet;
        subnet.set_sa_mode(SaMode::Answer);
        self.hosts.iter().for_each(mend);
        if self.is_sm_stopped() {
            subnet.start_sm();
        }
    }

    /// Only a running SM activates a new port.
    fn is_sm_stopped(&self) -> bool {
        let probe = &self.probe;
        probe.pull_cable();
        probe.plug_cable();
        probe.info().state != fabric::PortState::Active
    }

    fn pairs(&self) -> [(&Host, &Host); 3] {
        let [a, b, c] = &self.hosts;
        [(a, b), (b, c), (c, a)]
    }

    fn assert_working(&self, connections: &[Connection], listeners: &[Listener]) {
        for host in &self.hosts {
            wait_for("the partition", || host.status().pkey == Some(PKey::DEFAULT));
            host.await_up();
        }
        for ((a, b), listener) in self.pairs().into_iter().zip(listeners) {
            await_traffic(a, b);
            listener.await_from(b);
        }
        connections.iter().for_each(|connection| connection.exchange(100_000));
        for (host, is_unlisted) in self.hosts.iter().zip(self.unlisted) {
            if is_unlisted {
                delete_unclaimed_memberships(host);
            }
            host.await_agreement();
        }
    }

    /// Descriptors, QPs and address handles, less one for each group that was sent to lately:
    /// which those are depends on the kernel's timers, and each is given up after a minute.
    fn resources(&self) -> [usize; 3] {
        let handles = |host: &Host| {
            let senders = usize::try_from(host.count("groups_sent_to")).unwrap();
            host.adapter.live_addresses().saturating_sub(senders)
        };
        let qps = self.hosts.iter().map(|host| host.adapter.live_qps()).sum();
        [descriptors(), qps, self.hosts.iter().map(handles).sum()]
    }
}

/// Only a table can show the daemon what an earlier run, or a lost leave, has left at the SA.
fn delete_unclaimed_memberships(host: &Host) {
    for (mgid, states) in host.adapter.memberships() {
        if host.group(mgid).is_none_or(|group| group.join_state != states) {
            host.adapter.delete_membership(mgid);
        }
    }
}

fn mend(host: &Host) {
    host.adapter.plug();
    host.adapter.plug_cable();
    host.adapter.set_pkeys(None);
    host.adapter.release_sends();
}

#[test]
fn all_works_and_nothing_leaks_after_random_faults() {
    alone(|| {
        let (seed, rounds) = (setting("IPOIBD_CHAOS_SEED", 1), setting("IPOIBD_CHAOS_ROUNDS", 3));
        println!("to repeat this run, set IPOIBD_CHAOS_SEED={seed}");
        let subnet = subnet_with(two_partitions());
        let hosts = hosts_with(&subnet, |host| {
            (host.settings().persist, host.settings().wait_for_device) = (true, true);
            host.config.audit_interval = Some(Duration::from_millis(400));
        });
        let probe = subnet.add_adapter(Default::default());
        let random = Rng::with_seed(seed);
        let mut chaos = Chaos { hosts, probe, random, last_lid: Lid(0), unlisted: [false; 3] };
        let identities = |chaos: &Chaos| {
            chaos.hosts.each_ref().map(|h| (h.index(), h.status().mac, h.addresses("ipoib0")))
        };
        let connections = chaos.pairs().map(|(a, b)| Connection::open(a, b, b.ipv4));
        let listeners = chaos.hosts.each_ref().map(|host| Listener::join(host, ip(GROUP)));
        let pulses = chaos.pairs().map(|(a, b)| Pulse::start(a, b));
        chaos.assert_working(&connections, &listeners);
        let before = (identities(&chaos), chaos.resources(), memory_kib("VmData"));

        for round in 1..=rounds {
            println!("seed {seed}, round {round}");
            for _ in 0..FAULTS_PER_ROUND {
                chaos.strike();
                pulses[0].run_for(chaos.random.u32(..6));
            }
            chaos.mend_all();
            chaos.assert_working(&connections, &listeners);
        }

        assert_eq!(identities(&chaos), before.0);
        let is_back = || chaos.resources().iter().zip(before.1).all(|(&now, then)| now <= then);
        let what = "descriptors, QPs and address handles";
        assert!(eventually(is_back), "{what}: {:?}, were {:?}", chaos.resources(), before.1);
        let memory = memory_kib("VmData");
        assert!(memory <= before.2 + MEMORY_SLACK_KIB, "{memory} KiB, were {}", before.2);
    });
}
