//! Runs the conformance cases whose names contain the argument, or all, on the lab's adapters.
//!
//! `tests/lab-suite/conformance.sh` prepares the fabric and starts this.

use std::process::{Command, ExitCode};
use std::{env, fs, panic};

use fabric::Fabric;
use fabric_conformance::{Fault, Rig, Side, cases, with_cases};
use fabric_verbs::Verbs;

type Case = (&'static str, fn(&dyn Rig));

macro_rules! table {
    ($($module:ident::$case:ident,)*) => {
        const CASES: &[Case] = &[$((stringify!($case), cases::$module::$case)),*];
    };
}
with_cases!(table);

struct Lab(Verbs);

fn hca(side: Side) -> u8 {
    match side {
        Side::A => 1,
        Side::B => 2,
    }
}

impl Rig for Lab {
    fn fabric(&self) -> &dyn Fabric {
        &self.0
    }

    fn device(&self, side: Side) -> String {
        format!("vib{}", hca(side))
    }

    fn apply(&self, fault: Fault) {
        let call = match fault {
            Fault::PullCable(side) => format!("cable_pull {}", hca(side)),
            Fault::PlugCable(side) => format!("cable_plug {}", hca(side)),
            Fault::Unplug(side) => format!("hca_unplug {}", hca(side)),
            Fault::Plug(side) => format!("hca_plug {}", hca(side)),
            Fault::HoldSends(side) => format!("tx_hold {}", hca(side)),
            Fault::ReleaseSends(side) => format!("tx_release {}", hca(side)),
            Fault::FailQps(side) => format!("qp_fatal {}", hca(side)),
            Fault::DropSaReply(side) => format!("drop_sa {} rx 1", hca(side)),
            Fault::JumboHasMembers(has) => {
                let members = if has { "ALL=full" } else { "SELF=full" };
                format!(
                    "sed -i '/^Jumbo/s/:.*/:{members};/' /run/iblab/partitions.conf && sm_sweep"
                )
            }
            Fault::StopSm => "sm_stop".into(),
            Fault::StartSm => "fabric_up".into(),
        };
        let script = format!("source \"$IBLAB_LIB\" && {call}");
        let status = Command::new("bash").args(["-c", &script]).status().expect("bash starts");
        assert!(status.success(), "{call}: {status}");
    }

    fn counter(&self, side: Side, name: &str) -> u64 {
        let path = format!("/run/iblab/vib/{}/counters", self.device(side));
        let counters = fs::read_to_string(path).expect("the lab's counters");
        let value = counters.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
        value.unwrap_or_else(|| panic!("the lab has no counter named {name}"))
    }

    fn keeps_completions(&self, side: Side) -> bool {
        let path = format!("/run/iblab/vib/{}/keeps_completions", self.device(side));
        matches!(fs::read_to_string(path).expect("the lab's switch").trim(), "1" | "Y")
    }

    fn maps_queues(&self) -> bool {
        true
    }
}

fn main() -> ExitCode {
    if env::var_os("IBLAB_LIB").is_none() {
        eprintln!("this runs only in the lab's guest; use tests/lab-suite/conformance.sh");
        return ExitCode::FAILURE;
    }
    let filter = env::args().nth(1).unwrap_or_default();
    let (mut passed, mut failed) = (0, 0);
    for (name, case) in CASES.iter().filter(|(name, _)| name.contains(&filter)) {
        let ok = panic::catch_unwind(|| case(&Lab(Verbs::default()))).is_ok();
        println!("{name} ... {}", if ok { "ok" } else { "FAILED" });
        *(if ok { &mut passed } else { &mut failed }) += 1;
    }
    println!("{passed} passed, {failed} failed");
    if passed > 0 && failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
