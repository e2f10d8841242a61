//! The answers to clients' questions, as functions of what the loop and the supervisor own.
//!
//! A report that needs a packet thread or the SA is a future, so that the loop waits for neither.

mod diagnose;
mod groups;
mod inquiry;
mod neighbours;
mod stats;
mod status;

use tokio::sync::oneshot;

pub use self::diagnose::diagnose;
pub use self::groups::{groups, look_up};
pub use self::neighbours::neighbours;
pub use self::stats::stats;
pub use self::status::status;
use crate::control::{Code, Refusal};
use crate::diagnosis::Diagnosis;

/// Makes the report in a task of its own, which ends if the client goes.
pub fn send<T: Send + 'static>(
    report: impl Future<Output = T> + Send + 'static,
    mut reply: oneshot::Sender<T>,
) {
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = reply.closed() => {}
            report = report => drop(reply.send(report)),
        }
    });
}

pub fn no_port() -> Refusal {
    let why = Diagnosis::new("the interface has no active port", "`ipoibd status` says why");
    Refusal::new(Code::Unavailable, why)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_report_s_work_ends_with_its_client() {
        let ((reply, client), (work, ended)) = (oneshot::channel::<()>(), oneshot::channel::<()>());
        let endless = async move {
            let _work = work;
            std::future::pending().await
        };
        send(endless, reply);
        drop(client);
        assert!(ended.await.is_err());
    }
}
