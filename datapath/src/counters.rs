//! What the packet path counts. It never logs, and no packet disappears without a count.
//!
//! A row in the table below is all that a counter needs to appear in `ipoibd stats` and `/metrics`,
//! and a loss in the kernel's counters too.

use std::ops::{Add, AddAssign, Index, IndexMut, Range};

macro_rules! counters {
    ($($kind:ident { $($variant:ident = $name:literal, $help:literal;)* })*) => {
        /// One of an interface's counters. As the error of a `Result`, it is the reason for a drop.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter { $($(#[doc = $help] $variant,)*)* }

        /// The rows are in the order of [`Counter`]'s variants.
        const TABLE: &[Row] = &[$($(Row { kind: Kind::$kind, name: $name, help: $help },)*)*];
    };
}

counters! {
    Event {
        TxPackets = "tx_packets", "Datagrams handed to the adapter, counted after segmentation.";
        TxBytes = "tx_bytes", "The size of the datagrams sent, with their 4-byte IPoIB header.";
        TxSuperPackets = "tx_super_packets",
            "Large TCP or UDP packets from the host that were cut into datagrams.";
        TxStalls = "tx_stalls",
            "Times that the host's packets had to wait because the adapter's send queue was full.";
        RxPackets = "rx_packets", "Datagrams taken from the adapter, counted before coalescing.";
        RxBytes = "rx_bytes", "The size of the datagrams received, with their 4-byte IPoIB header.";
        RxSuperPackets = "rx_super_packets",
            "Large packets that were merged from several datagrams for the host.";
        RxAcksSuperseded = "rx_acks_superseded",
            "TCP acknowledgements left out because the next one said more. This is no loss.";
        RxUnknownSender = "rx_unknown_sender",
            "Frames given a placeholder source MAC, because their sender had not yet shown its \
             address.";
        PeersEvicted = "peers_evicted",
            "Remote nodes that were forgotten because the table of them was full.";
        Announcements = "announcements",
            "Gratuitous ARPs and unsolicited neighbour advertisements, which tell peers where an \
             address is.";
        HairpinFrames = "hairpin_frames",
            "Frames that were turned back between the host and its guests.";
        GuestsRefused = "guests_refused",
            "Times that a MAC behind the interface got no queue pair, because there are too many \
             or the adapter refused.";
        QpRepairs = "qp_repairs", "Times that the queue pair was brought back from an error state.";
        AddressConflicts = "address_conflicts",
            "Times that another port claimed one of our IP addresses. The log has its GUID.";
        RxRingEmpty = "rx_ring_empty",
            "Times that the adapter may have had no buffer to receive into, and so lost packets. \
             Raise rx_buffers.";
        TxQueueResets = "tx_queue_resets",
            "Times that the queue pair was reset because no send had completed for 30 seconds.";
    }
    TxLoss {
        TxNoLink = "tx_no_link", "The link is down.";
        TxMalformed = "tx_malformed", "The frame is cut off or garbled.";
        TxUnsupported = "tx_unsupported",
            "IPoIB cannot carry the frame: it has a VLAN tag, or is STP, LLDP or another \
             protocol.";
        TxOverMtu = "tx_over_mtu", "The packet exceeds the link's MTU.";
        TxTooManySegments = "tx_too_many_segments",
            "A super-packet has more segments than the interface allows.";
        TxUnknownPeer = "tx_unknown_peer",
            "The destination MAC is that of a forgotten peer, which could not be found again.";
        TxNoPath = "tx_no_path", "The SA has no path to the peer, or did not answer in time.";
        TxNoGroup = "tx_no_group", "The group could not be joined, or not in time.";
        TxBacklogFull = "tx_backlog_full",
            "Too many packets, paths or groups are waiting for the SA.";
        TxNoAddressHandle = "tx_no_address_handle", "The adapter refused an address handle.";
        TxAdapterError = "tx_adapter_error", "The adapter failed or flushed the send.";
        TxNoGuestQp = "tx_no_guest_qp",
            "The frame is ARP or neighbour discovery of a guest that has no queue pair.";
    }
    RxLoss {
        RxMalformed = "rx_malformed", "The datagram is cut off or garbled.";
        RxUnsupported = "rx_unsupported", "The packet is not IPv4, IPv6 or ARP.";
        RxOverMtu = "rx_over_mtu", "The packet exceeds the link's MTU.";
        RxMacCollision = "rx_mac_collision",
            "Every MAC that the sender could have is another peer's.";
        RxAdapterError = "rx_adapter_error", "The adapter failed the receive.";
        RxNoGuest = "rx_no_guest", "The guest was forgotten while the packet was on its way.";
        RxCopiesFull = "rx_copies_full",
            "Too many multicast packets are waiting to be copied to each of the guests.";
    }
    Refusal {
        RxTapRefused = "rx_tap_refused",
            "The TAP refused the frame, as it does while the interface is down.";
    }
    Filter {
        TxNotForFabric = "tx_not_for_fabric",
            "The destination MAC is no peer's, as when a bridge floods, or the frame is an ARP \
             reply for the address of another rail.";
        TxReflected = "tx_reflected", "The frame came from the fabric, and a bridge sent it back.";
        TxGuestsOnly = "tx_guests_only",
            "The host sent the frame, and the partition is for guests only.";
        RxNoLink = "rx_no_link", "The link is down.";
        RxOwnMulticast = "rx_own_multicast",
            "The packet is our own multicast, which adapters loop back. This is normal.";
        RxStandby = "rx_standby",
            "The packet is multicast, and the interface is a standby port of a bond that would \
             take it twice.";
        RxGuestsOnly = "rx_guests_only",
            "The packet is for the host, and the partition is for guests only.";
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Event,
    /// A packet that should have arrived. The TAP's `tx_dropped` or `rx_dropped` rises for it.
    TxLoss,
    RxLoss,
    /// A loss that the kernel has counted itself.
    Refusal,
    /// A packet that is left out on purpose, and that ib0 or an Ethernet would not count either.
    Filter,
}

impl Kind {
    /// Its rows, which the table keeps together.
    const fn rows(self) -> Range<usize> {
        let mut start = 0;
        while TABLE[start].kind as u8 != self as u8 {
            start += 1;
        }
        let mut end = start;
        while end < TABLE.len() && TABLE[end].kind as u8 == self as u8 {
            end += 1;
        }
        start..end
    }
}

/// The packets that were lost in each direction, and that the kernel knows nothing of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Losses {
    pub tx: u64,
    pub rx: u64,
}

impl Add for Losses {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { tx: self.tx + other.tx, rx: self.rx + other.rx }
    }
}

struct Row {
    kind: Kind,
    name: &'static str,
    help: &'static str,
}

impl Counter {
    /// What the counter of this name counts.
    pub fn help(name: &str) -> Option<&'static str> {
        TABLE.iter().find(|row| row.name == name).map(|row| row.help)
    }

    /// The names of the reasons for a drop that is no loss.
    pub fn filters() -> impl Iterator<Item = &'static str> {
        TABLE[Kind::Filter.rows()].iter().map(|row| row.name)
    }
}

/// One interface's totals since it was started.
#[derive(Clone, Debug)]
pub struct Counters([u64; TABLE.len()]);

impl Default for Counters {
    fn default() -> Self {
        Self([0; TABLE.len()])
    }
}

impl Counters {
    /// The name and value of each counter that is not for drops.
    pub fn events(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.named(|kind| kind == Kind::Event)
    }

    /// The name and value of each reason for a drop.
    pub fn drops(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.named(|kind| kind != Kind::Event)
    }

    #[inline]
    pub(crate) fn losses(&self) -> Losses {
        Losses {
            tx: self.0[const { Kind::TxLoss.rows() }].iter().sum(),
            rx: self.0[const { Kind::RxLoss.rows() }].iter().sum(),
        }
    }

    fn named(&self, is_wanted: fn(Kind) -> bool) -> impl Iterator<Item = (&'static str, u64)> {
        let rows = TABLE.iter().zip(self.0).filter(move |(row, _)| is_wanted(row.kind));
        rows.map(|(row, value)| (row.name, value))
    }

    /// Counts a drop if `outcome` is one, and otherwise gives its value.
    #[inline]
    pub(crate) fn count<T>(&mut self, outcome: Result<T, Counter>) -> Option<T> {
        outcome.map_err(|reason| self[reason] += 1).ok()
    }
}

impl AddAssign<&Self> for Counters {
    fn add_assign(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(total, part)| *total += part);
    }
}

impl Index<Counter> for Counters {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

impl IndexMut<Counter> for Counters {
    fn index_mut(&mut self, counter: Counter) -> &mut u64 {
        &mut self.0[counter as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_loss_counts_in_the_direction_of_its_name() {
        for (index, row) in TABLE.iter().enumerate() {
            let mut counters = Counters::default();
            counters.0[index] = 1;
            let is_loss = matches!(row.kind, Kind::TxLoss | Kind::RxLoss);
            let count = |prefix| u64::from(is_loss && row.name.starts_with(prefix));
            let expected = Losses { tx: count("tx_"), rx: count("rx_") };
            assert_eq!(counters.losses(), expected, "{}", row.name);
        }
    }
}
