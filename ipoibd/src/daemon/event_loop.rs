//! Drives [`Links`]: takes its inputs and its clients' calls, and sleeps until its next deadline.

use std::convert::Infallible;
use std::time::Instant;

use tokio::sync::mpsc;

use super::calls::Calls;
use super::inbox::Input;
use super::links::Links;

/// A burst of inputs is handled as one change.
const INPUTS_PER_TURN: usize = 256;

/// Runs until it is dropped. `on_tick` is called only while the loop is responsive.
pub async fn run(
    mut links: Links,
    mut inputs: mpsc::UnboundedReceiver<Input>,
    mut calls: Calls,
    mut on_tick: impl FnMut(&Links),
) -> Infallible {
    loop {
        let now = Instant::now();
        if links.tick(now) {
            on_tick(&links);
        }
        let wake = if links.settle(now) { now } else { links.deadline() };
        tokio::select! {
            Some(first) = inputs.recv() => {
                let rest = std::iter::from_fn(|| inputs.try_recv().ok());
                for input in std::iter::once(first).chain(rest).take(INPUTS_PER_TURN) {
                    links.handle(Instant::now(), input);
                }
            }
            Some(call) = calls.next() => calls.answer(Instant::now(), call, &mut links),
            () = std::future::ready(()), if wake <= now => {}
            () = tokio::time::sleep_until(wake.into()) => continue,
        }
        // The supervisor, and the tasks that watch descriptors and serve clients, share this thread.
        if wake <= now || !inputs.is_empty() || calls.is_backlogged() {
            tokio::task::yield_now().await;
        }
    }
}
