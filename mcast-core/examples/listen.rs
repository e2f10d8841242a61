//! The loop that drives an engine: joins a link's broadcast group, then an IP group with the
//! link's attributes, and follows an SM restart. A model of OpenSM stands in for libibumad, and
//! `println!` for `ibv_attach_mcast`.

// The tests use more of the model than this does.
#[allow(dead_code)]
#[path = "../tests/engine/sa.rs"]
mod sa;

use std::time::Instant;

use mcast_core::{Config, Engine, Event, Handle, JoinRequest, Output, PortEvent, QpId};
use sa::{LINK, SM_LID, Sa, link_record};

const QP: QpId = QpId(0);

struct Listener {
    now: Instant,
    engine: Engine,
    broadcast: Handle,
    mdns: Option<Handle>,
}

impl Listener {
    fn run_until_idle(&mut self, sa: &mut Sa) {
        loop {
            while let Some(output) = self.engine.poll_output() {
                self.carry_out(output, sa);
            }
            // A real program waits here for a MAD, a port event or the deadline.
            match self.engine.poll_timeout() {
                Some(deadline) if !self.engine.is_idle() => self.now = deadline,
                _ => return,
            }
            self.engine.handle_timeout(self.now);
        }
    }

    fn carry_out(&mut self, output: Output, sa: &mut Sa) {
        match output {
            Output::SendMad { mad, .. } => {
                self.engine.handle_mad(self.now, SM_LID, &sa.answer(&*mad));
            }
            Output::Event { handle, event: Event::Joined(record) } => {
                println!("joined {} with Q_Key {}", record.mgid, record.qkey);
                if handle == self.broadcast {
                    let group = LINK.group([224, 0, 0, 251].into());
                    self.replace_mdns(JoinRequest::listener(group, &record));
                }
            }
            Output::Event { event: Event::Lost(loss), .. } => println!("lost: {loss}"),
            Output::Event { event: Event::Failed(error), .. } => println!("failed: {error}"),
            Output::Attach { qp, mgid, mlid } => {
                println!("attach {mgid} at {mlid}");
                self.engine.handle_attach_result(qp, mgid, mlid, Ok(()));
            }
            Output::Detach { mgid, mlid, .. } => println!("detach {mgid} at {mlid}"),
            Output::ReadPort | Output::Path { .. } => {}
        }
    }

    /// The new handle comes before the old one goes, so nothing is left or detached between.
    fn replace_mdns(&mut self, request: JoinRequest) {
        let handle = self.engine.join(self.now, request);
        self.engine.attach(handle, QP);
        if let Some(old) = self.mdns.replace(handle) {
            self.engine.release(self.now, old);
        }
    }
}

fn main() {
    let (now, gid) = (Instant::now(), sa::gid(0x11));
    let mut engine = Engine::new(now, gid.guid().0, Config::default());
    engine.set_port(now, Some(sa::port(gid)));
    let broadcast = engine.join(now, JoinRequest::broadcast(LINK));
    let mut listener = Listener { now, engine, broadcast, mdns: None };
    listener.run_until_idle(&mut Sa::new(&[link_record(LINK)], 0xc000));

    println!("-- the SM restarts");
    listener.engine.handle_event(listener.now, PortEvent::Reregister);
    listener.run_until_idle(&mut Sa::new(&[link_record(LINK)], 0xc100));
}
