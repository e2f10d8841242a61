//! Reregisters 10,000 ports at once against one SA of limited capacity, in simulated time, with
//! real engines and with Linux's retry schedule. `docs/join-engine.md` has the method.

mod clients;
#[path = "../../tests/engine/kernel.rs"]
mod kernel;
// The tests use more of the model than this does.
#[allow(dead_code)]
#[path = "../../tests/engine/sa.rs"]
mod sa;
mod subnet;

use std::time::Duration;

use clients::{Client, EngineClient, LinuxClient};
use subnet::{Server, Subnet, TIME_LIMIT};

const PORTS: usize = 10_000;
const CAPACITIES: [u32; 3] = [2_000, 10_000, 50_000];
/// OpenSM's default `max_msg_fifo_timeout`, and that of an SA which sheds load early.
const QUEUE_LIMITS: [Duration; 2] = [Duration::from_secs(10), Duration::from_millis(100)];

fn main() {
    println!(
        "| SA, requests/s | Queue limit | Client | All rejoined | Requests | Peak/s over 1 s \
         | Peak/s over 0.1 s | Then, requests/s (peak) |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for queue_limit in QUEUE_LIMITS {
        for capacity in CAPACITIES {
            let server = Server { capacity, queue_limit };
            print_row::<EngineClient>(server);
            print_row::<LinuxClient>(server);
        }
    }
}

fn print_row<C: Client>(server: Server) {
    let mut subnet = Subnet::<C>::new(PORTS, server);
    let rejoin = subnet.reregister();
    let (time, steady) = match subnet.waiting() {
        0 => {
            // The first minute still holds the end of the storm.
            subnet.idle(Duration::from_secs(60));
            let audits = subnet.idle(Duration::from_secs(300));
            let steady = format!("{} ({})", audits.requests() / 300, audits.peak(10));
            (format!("{:.1} s", rejoin.duration.as_secs_f64()), steady)
        }
        waiting => (format!("{waiting} ports not in {} s", TIME_LIMIT.as_secs()), "-".to_owned()),
    };
    println!(
        "| {} | {:?} | {} | {time} | {} | {} | {} | {steady} |",
        server.capacity,
        server.queue_limit,
        C::NAME,
        rejoin.requests(),
        rejoin.peak(10),
        rejoin.peak(1),
    );
}
