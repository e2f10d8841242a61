//! What the packet thread counts. It never logs, and no packet disappears without a count.

use std::ops::{AddAssign, Index, IndexMut};

macro_rules! named {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$doc])* $variant,)* }

        impl $name {
            const ALL: &[(Self, &str)] = &[$((Self::$variant, $text),)*];
        }
    };
}

named! {
    /// Work done.
    Counter {
        /// Datagrams handed to the adapter.
        TxPackets = "tx_packets",
        /// Their bytes, with the IPoIB header.
        TxBytes = "tx_bytes",
        /// Super-packets that were cut into datagrams.
        TxSuperPackets = "tx_super_packets",
        /// Times that the TAP had to wait for the send queue.
        TxStalls = "tx_stalls",
        /// Datagrams taken from the adapter.
        RxPackets = "rx_packets",
        /// Their bytes, with the IPoIB header.
        RxBytes = "rx_bytes",
        /// Super-packets that were made of datagrams.
        RxSuperPackets = "rx_super_packets",
        /// TCP acknowledgements left out, because the next in their batch said more.
        RxAcksSuperseded = "rx_acks_superseded",
        /// Frames delivered with a placeholder for their sender's MAC.
        RxUnknownSender = "rx_unknown_sender",
        /// Peers forgotten to make room.
        PeersEvicted = "peers_evicted",
        /// Addresses announced by gratuitous ARP or unsolicited advertisement.
        Announcements = "announcements",
        /// Times that the QP was brought back from an error.
        QpRepairs = "qp_repairs",
    }
}

named! {
    /// Why a packet went no further.
    DropReason {
        /// The link is down.
        TxNoLink = "tx_no_link",
        /// The frame is cut off or garbled.
        TxMalformed = "tx_malformed",
        /// IPoIB cannot carry it: a VLAN tag, STP, LLDP or another protocol.
        TxUnsupported = "tx_unsupported",
        /// It exceeds the link's MTU.
        TxOverMtu = "tx_over_mtu",
        /// A super-packet has more segments than the interface allows.
        TxTooManySegments = "tx_too_many_segments",
        /// Its destination MAC is no peer's, as when a bridge floods, or it is an ARP reply for
        /// the address of another rail.
        TxNotForFabric = "tx_not_for_fabric",
        /// It came from the fabric, and a bridge sent it back.
        TxReflected = "tx_reflected",
        /// Its destination MAC is a forgotten peer's, who could not be found again.
        TxUnknownPeer = "tx_unknown_peer",
        /// The SA has no path to the peer, or did not answer in time.
        TxNoPath = "tx_no_path",
        /// The group could not be joined, or not in time.
        TxNoGroup = "tx_no_group",
        /// Too many packets, paths or groups are waiting for the SA.
        TxBacklogFull = "tx_backlog_full",
        /// The adapter refused an address handle.
        TxNoAddressHandle = "tx_no_address_handle",
        /// The adapter failed or flushed the send.
        TxAdapterError = "tx_adapter_error",
        /// The link is down.
        RxNoLink = "rx_no_link",
        /// The datagram is cut off or garbled.
        RxMalformed = "rx_malformed",
        /// It is not IPv4, IPv6 or ARP.
        RxUnsupported = "rx_unsupported",
        /// It exceeds the link's MTU.
        RxOverMtu = "rx_over_mtu",
        /// It is our own multicast, which adapters copy back. This is normal.
        RxOwnMulticast = "rx_own_multicast",
        /// It is multicast, and the interface is a spare of a bond that would take it twice.
        RxStandby = "rx_standby",
        /// Every MAC that its sender could have is another peer's.
        RxMacCollision = "rx_mac_collision",
        /// The TAP refused it, as it does while the interface is down.
        RxTapRefused = "rx_tap_refused",
        /// The adapter failed the receive.
        RxAdapterError = "rx_adapter_error",
    }
}

named! {
    /// Events that are shown with the [`Counter`]s. That public type cannot gain a variant.
    Incident {
        /// Times that another port claimed an address that the host answers for.
        AddressConflicts = "address_conflicts",
        /// Times that the adapter may have had no buffer to receive into.
        RxRingEmpty = "rx_ring_empty",
        /// Times that the QP was reset because its send queue had stalled.
        TxQueueResets = "tx_queue_resets",
    }
}

named! {
    /// Drops that keep the host out of a partition that is for guests only.
    Isolation {
        /// The host sent the frame.
        TxGuestsOnly = "tx_guests_only",
        /// No guest is known to have the packet's destination.
        RxGuestsOnly = "rx_guests_only",
    }
}

/// One interface's totals since it was started.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    work: [u64; Counter::ALL.len()],
    drops: [u64; DropReason::ALL.len()],
    incidents: [u64; Incident::ALL.len()],
    isolation: [u64; Isolation::ALL.len()],
}

impl Counters {
    /// The name and value of each [`Counter`], and of events that have no variant there.
    pub fn work(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.named(Counter::ALL).chain(self.named(Incident::ALL))
    }

    /// The name and value of each [`DropReason`], and of drops that have no variant there.
    pub fn drops(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.named(DropReason::ALL).chain(self.named(Isolation::ALL))
    }

    fn named<K: Copy>(
        &self,
        keys: &'static [(K, &'static str)],
    ) -> impl Iterator<Item = (&'static str, u64)>
    where
        Self: Index<K, Output = u64>,
    {
        keys.iter().map(|&(key, name)| (name, self[key]))
    }

    /// Counts the reason, if there is one.
    #[inline]
    pub(crate) fn count<T>(&mut self, outcome: Result<T, DropReason>) -> Option<T> {
        outcome.map_err(|reason| self[reason] += 1).ok()
    }
}

impl AddAssign<&Self> for Counters {
    fn add_assign(&mut self, other: &Self) {
        let add = |totals: &mut [u64], parts: &[u64]| {
            totals.iter_mut().zip(parts).for_each(|(total, part)| *total += part);
        };
        add(&mut self.work, &other.work);
        add(&mut self.drops, &other.drops);
        add(&mut self.incidents, &other.incidents);
        add(&mut self.isolation, &other.isolation);
    }
}

macro_rules! index_by {
    ($key:ty, $field:ident) => {
        impl Index<$key> for Counters {
            type Output = u64;

            fn index(&self, key: $key) -> &u64 {
                &self.$field[key as usize]
            }
        }

        impl IndexMut<$key> for Counters {
            fn index_mut(&mut self, key: $key) -> &mut u64 {
                &mut self.$field[key as usize]
            }
        }
    };
}
index_by!(Counter, work);
index_by!(DropReason, drops);
index_by!(Incident, incidents);
index_by!(Isolation, isolation);
