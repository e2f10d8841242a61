//! The suite that real verbs and OpenSM pass in the lab, on the software fabric.

use fabric::Fabric;
use fabric_conformance::{
    B_LIMITED, BOTH_LIMITED, Fault, JUMBO, JUMBO_QKEY, ONLY_A, Rig, Side, cases, with_cases,
};
use ib_fabric_soft::{
    Adapter, AdapterConfig, Direction, Host, Membership, Partition, Provider, Subnet,
};
use wire::{Mtu, PKey};

struct Soft {
    subnet: Subnet,
    adapters: [Adapter; 2],
    host: Host,
    provider: Provider,
}

impl Soft {
    fn new(provider: Provider) -> Self {
        let subnet = Subnet::default();
        let adapters = [Mtu::B4096, Mtu::B2048].map(|mtu| {
            subnet.add_adapter(AdapterConfig { mtu, provider, ..AdapterConfig::default() })
        });
        let rig = Self { subnet, host: Host::new(adapters.clone()), adapters, provider };
        rig.set_partitions(Membership::Full);
        rig
    }

    fn set_partitions(&self, jumbo: Membership) {
        let full_a = vec![(self.adapter(Side::A).guid(), Membership::Full)];
        let limited = |pkey| Partition {
            ipoib: false,
            everyone: Membership::Limited,
            ..Partition::ipoib(pkey)
        };
        self.subnet.set_partitions(vec![
            Partition::ipoib(PKey::DEFAULT),
            Partition {
                mtu: Mtu::B4096,
                qkey: JUMBO_QKEY,
                everyone: jumbo,
                ..Partition::ipoib(JUMBO)
            },
            limited(BOTH_LIMITED),
            Partition { members: full_a.clone(), ..limited(B_LIMITED) },
            Partition { members: full_a, everyone: Membership::None, ..Partition::ipoib(ONLY_A) },
        ]);
    }

    fn adapter(&self, side: Side) -> &Adapter {
        &self.adapters[side as usize]
    }
}

impl Rig for Soft {
    fn fabric(&self) -> &dyn Fabric {
        &self.host
    }

    fn device(&self, side: Side) -> String {
        self.adapter(side).name().device
    }

    fn apply(&self, fault: Fault) {
        match fault {
            Fault::PullCable(side) => self.adapter(side).pull_cable(),
            Fault::PlugCable(side) => self.adapter(side).plug_cable(),
            Fault::Unplug(side) => self.adapter(side).unplug(),
            Fault::Plug(side) => self.adapter(side).plug(),
            Fault::HoldSends(side) => self.adapter(side).hold_sends(),
            Fault::ReleaseSends(side) => self.adapter(side).release_sends(),
            Fault::FailQps(side) => self.adapter(side).fail_qps(),
            Fault::DropSaReply(side) => self.adapter(side).drop_sa(Direction::Rx, 1),
            Fault::JumboHasMembers(true) => self.set_partitions(Membership::Full),
            Fault::JumboHasMembers(false) => self.set_partitions(Membership::None),
            Fault::StopSm => self.subnet.stop_sm(),
            Fault::StartSm => self.subnet.start_sm(),
        }
    }

    fn counter(&self, side: Side, name: &str) -> u64 {
        self.adapter(side).counters().get(name).copied().unwrap_or(0)
    }

    fn keeps_completions(&self, _: Side) -> bool {
        self.provider == Provider::Rdmavt
    }
}

macro_rules! tests {
    ($($module:ident::$case:ident,)*) => {$(
        #[test]
        fn $case() {
            for provider in Provider::EACH {
                println!("on {provider:?}");
                cases::$module::$case(&Soft::new(provider));
            }
        }
    )*};
}
with_cases!(tests);
