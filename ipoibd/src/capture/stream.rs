//! Turns queued packets into a pcapng stream.

use std::io;
use std::num::NonZeroU64;

use pcap_file::DataLink;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption,
};
use pcap_file::pcapng::blocks::interface_statistics::{
    InterfaceStatisticsBlock, InterfaceStatisticsOption,
};
use pcap_file::pcapng::{PcapNgBlock, PcapNgWriter};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::packet::Direction;
use super::sink::{CaptureSink, Origin, Packet, since_epoch};

/// A full queue takes about 17 MiB at the largest MTU.
const QUEUE_LEN: usize = 4096;
/// A batch is small enough that encoding it does not hold up the control plane.
const BATCH_LEN: usize = 64;
const SNAP_LEN: u32 = 1 << 18;

/// The reading end of a [`CaptureSink`].
pub struct Capture {
    queue: mpsc::Receiver<Packet>,
    /// This copy keeps the queue open while the daemon has no interface to capture from.
    sink: CaptureSink,
    remaining: u64,
}

impl Capture {
    pub fn new(count: Option<NonZeroU64>, with_sa: bool) -> (Self, CaptureSink) {
        let (sender, queue) = mpsc::channel(QUEUE_LEN);
        let sink = CaptureSink::new(sender, with_sa);
        let remaining = count.map_or(u64::MAX, NonZeroU64::get);
        (Self { queue, sink: sink.clone(), remaining }, sink)
    }

    /// Writes until the count is reached, or the client shuts down its half and the queue is empty.
    pub async fn stream(mut self, client: &mut UnixStream) -> io::Result<()> {
        let mut file = File::new()?;
        let mut batch = Vec::new();
        while self.remaining > 0 {
            client.write_all(&file.take()).await?;
            let most = usize::try_from(self.remaining).map_or(BATCH_LEN, |n| n.min(BATCH_LEN));
            tokio::select! {
                _ = client.read_u8(), if !self.queue.is_closed() => self.queue.close(),
                count = self.queue.recv_many(&mut batch, most) => match count {
                    0 => break,
                    count => self.remaining -= count as u64,
                },
            }
            batch.drain(..).try_for_each(|packet| file.add(packet))?;
        }
        self.queue.close();
        file.finish(self.sink.dropped())?;
        client.write_all(&file.take()).await
    }
}

struct File {
    writer: PcapNgWriter<Vec<u8>>,
    /// The index in this list is the interface's ID in the file.
    origins: Vec<Origin>,
}

impl File {
    fn new() -> io::Result<Self> {
        let writer = PcapNgWriter::new(Vec::new()).map_err(io::Error::other)?;
        Ok(Self { writer, origins: Vec::new() })
    }

    fn take(&mut self) -> Vec<u8> {
        std::mem::take(self.writer.get_mut())
    }

    fn write<'a>(&mut self, block: impl PcapNgBlock<'a>) -> io::Result<()> {
        self.writer.write_pcapng_block(block).map(drop).map_err(io::Error::other)
    }

    fn add(&mut self, packet: Packet) -> io::Result<()> {
        let flags = match packet.direction {
            Direction::In => 1,
            Direction::Out => 2,
        };
        let interface_id = self.interface_id(packet.origin)?;
        self.write(EnhancedPacketBlock {
            interface_id,
            timestamp: packet.since_epoch,
            original_len: packet.bytes.len().try_into().map_err(io::Error::other)?,
            data: packet.bytes.into(),
            options: vec![EnhancedPacketOption::Flags(flags)],
        })
    }

    fn interface_id(&mut self, origin: Origin) -> io::Result<u32> {
        if let Some(known) = self.origins.iter().position(|known| *known == origin) {
            return known.try_into().map_err(io::Error::other);
        }
        let (linktype, name) = match &origin {
            Origin::Interface(name) => (DataLink::IPOIB, name.clone()),
            Origin::Sa(port) => (DataLink::ERF, format!("SA on {port}")),
        };
        let options = vec![InterfaceDescriptionOption::IfName(name.into())];
        self.write(InterfaceDescriptionBlock { linktype, snaplen: SNAP_LEN, options })?;
        self.origins.push(origin);
        (self.origins.len() - 1).try_into().map_err(io::Error::other)
    }

    /// Records all the capture's drops in the statistics of its first interface.
    fn finish(&mut self, dropped: u64) -> io::Result<()> {
        if self.origins.is_empty() {
            return Ok(());
        }
        self.write(InterfaceStatisticsBlock {
            interface_id: 0,
            timestamp: since_epoch(),
            options: vec![InterfaceStatisticsOption::IsbOsDrop(dropped)],
        })
    }
}
