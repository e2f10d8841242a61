//! Why packets were lost. The names are those of the lab's adapters.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

macro_rules! counters {
    ($($variant:ident $name:literal $meaning:literal,)*) => {
        /// One of an adapter's counters.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter {
            $(#[doc = $meaning] $variant,)*
        }

        impl Counter {
            pub(crate) const EACH: &[Self] = &[$(Self::$variant),*];

            /// Its name in the lab, such as `rx_bad_qkey`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}
counters! {
    TxPackets "tx_packets" "Datagrams that left the port, MADs apart.",
    RxPackets "rx_packets" "Datagrams put in a receive buffer.",
    TxLinkDown "tx_link_down" "The sending port was not active.",
    TxOverMtu "tx_over_mtu" "Above the sending port's MTU: the send fails.",
    TxBadLkey "tx_bad_lkey" "Outside the registered memory: the send fails.",
    TxNoRoute "tx_no_route" "No port has the LID.",
    TxMcastMalformed "tx_mcast_malformed" "Multicast without a GRH, an MGID and QPN 0xffffff.",
    TxMcastNoRoute "tx_mcast_no_route" "The MLID has fewer than two ports.",
    TxMcastUnjoined "tx_mcast_unjoined" "The sender has not joined the MLID. Still forwarded.",
    TxInjected "tx_injected" "Dropped on request.",
    RxLinkDown "rx_link_down" "The receiving port was not active.",
    RxOverMtu "rx_over_mtu" "Above the receiving port's MTU.",
    RxWrongGid "rx_wrong_gid" "The GRH names another port.",
    RxNoQp "rx_no_qp" "No QP has the number.",
    RxQpNotReady "rx_qp_not_ready" "The QP is in a state that cannot receive.",
    RxBadPkey "rx_bad_pkey" "Another partition, or two limited members.",
    RxBadQkey "rx_bad_qkey" "Another Q_Key.",
    RxNoBuffer "rx_no_buffer" "The receive queue was empty.",
    RxShortBuffer "rx_short_buffer" "The buffer was too small: the QP fails.",
    RxBadLkey "rx_bad_lkey" "The buffer is outside the registered memory: the QP fails.",
    RxMcastNotAttached "rx_mcast_not_attached" "No QP is attached to the MGID and MLID.",
    RxInjected "rx_injected" "Dropped on request.",
    SqFull "sq_full" "A send was refused for want of room.",
    RqFull "rq_full" "A receive buffer was refused for want of room.",
    CqOverrun "cq_overrun" "A CQ failed.",
}

/// Which way a packet crosses a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Out of it.
    Tx,
    /// Into it.
    Rx,
}

impl Direction {
    pub(crate) fn injected(self) -> Counter {
        match self {
            Self::Tx => Counter::TxInjected,
            Self::Rx => Counter::RxInjected,
        }
    }
}

#[derive(Default)]
pub(crate) struct Counters([AtomicU64; Counter::EACH.len()]);

impl Counters {
    pub fn add(&self, counter: Counter, count: usize) {
        if count > 0 {
            self.0[counter as usize].fetch_add(count as u64, Relaxed);
        }
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize].load(Relaxed)
    }
}

/// How many more times to inject a fault.
#[derive(Default)]
pub(crate) struct Budget(AtomicU64);

impl Budget {
    pub fn set(&self, count: u64) {
        self.0.store(count, Relaxed);
    }

    /// How many of the next `chances` get the fault. It writes nothing once the count is 0.
    pub fn take(&self, chances: usize) -> usize {
        let spend = |left: u64| (left > 0).then(|| left.saturating_sub(chances as u64));
        let left = self.0.fetch_update(Relaxed, Relaxed, spend).unwrap_or(0);
        usize::try_from(left).map_or(chances, |left| left.min(chances))
    }
}
