//! Asks the fabric who has an address, for a diagnosis, and collects the interfaces that answer.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use wire::LinkAddr;

use crate::limits;

const ROUNDS: u8 = 3;
const ROUND_TIME: Duration = Duration::from_millis(400);

#[derive(Debug, PartialEq, Eq)]
pub enum ProbeAction<R> {
    Ask(IpAddr),
    /// The probe is over. `R` is what the caller gave at its start.
    Finish(R, Vec<LinkAddr>),
}

struct Probe<R> {
    target: IpAddr,
    due: Instant,
    rounds_left: u8,
    answers: Vec<LinkAddr>,
    reply: R,
}

pub struct Prober<R>(Vec<Probe<R>>);

impl<R> Default for Prober<R> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<R> Prober<R> {
    /// Gives `reply` back if too many probes are running.
    pub fn start(&mut self, now: Instant, target: IpAddr, reply: R) -> Result<(), R> {
        if self.0.len() >= limits::PROBES {
            return Err(reply);
        }
        self.0.push(Probe { target, due: now, rounds_left: ROUNDS, answers: Vec::new(), reply });
        Ok(())
    }

    pub fn handle_claim(&mut self, ip: IpAddr, claimant: LinkAddr) {
        for Probe { answers, .. } in self.0.iter_mut().filter(|probe| probe.target == ip) {
            if answers.len() < limits::PROBE_ANSWERS && !answers.contains(&claimant) {
                answers.push(claimant);
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.0.iter().map(|probe| probe.due).min()
    }

    pub fn poll(&mut self, now: Instant) -> Option<ProbeAction<R>> {
        let index = self.0.iter().position(|probe| probe.due <= now)?;
        let probe = &mut self.0[index];
        if probe.rounds_left == 0 {
            let Probe { reply, answers, .. } = self.0.swap_remove(index);
            return Some(ProbeAction::Finish(reply, answers));
        }
        probe.rounds_left -= 1;
        probe.due = now + ROUND_TIME;
        Some(ProbeAction::Ask(probe.target))
    }
}

#[cfg(test)]
mod tests {
    use wire::Qpn;

    use super::*;
    use crate::clock::{self, at};

    #[test]
    fn a_probe_asks_three_times_and_names_each_claimant_once() {
        let (mut prober, ip) = (Prober::default(), IpAddr::from([10, 0, 0, 1]));
        let [one, two, other] =
            [2, 3, 4].map(|qpn| LinkAddr { qpn: Qpn(qpn), ..Default::default() });
        prober.start(at(0), ip, "reply").unwrap();
        [one, two, one].into_iter().for_each(|claimant| prober.handle_claim(ip, claimant));
        prober.handle_claim([10, 0, 0, 2].into(), other);
        let asks = [0, 400, 800].map(|time| (time, ProbeAction::Ask(ip)));
        let steps = clock::run(&mut prober, 5000, Prober::next_deadline, Prober::poll);
        assert_eq!(steps[..3], asks);
        assert_eq!(steps[3..], [(1200, ProbeAction::Finish("reply", vec![one, two]))]);
    }
}
