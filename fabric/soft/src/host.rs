//! Adapters as a program sees them.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use fabric::memory::Region;
use fabric::raw::{QpHints, QueueSizes, RawQueuePair};
use fabric::{
    Error, Event, Fabric, LinkLayer, Port, PortInfo, PortName, Result, SaAddress, SaChannel,
    SaReceipt,
};
use wire::sa::Mad;
use wire::{PKey, Qpn};

use crate::device::Device;
use crate::handle::QpHandle;
use crate::signal::Mailbox;
use crate::subnet::State;
use crate::support::invalid;
use crate::{Adapter, Counter, Direction};

/// The half of a transaction ID that the kernel replaces with its agent's number.
const AGENT_IN_TID: std::ops::Range<usize> = 8..12;

/// The adapters of one machine, which may be on different subnets.
#[derive(Clone, Default)]
pub struct Host(Vec<Adapter>);

impl Host {
    /// A machine that lists these adapters in this order, while they are plugged in.
    pub fn new(adapters: impl IntoIterator<Item = Adapter>) -> Self {
        Self(adapters.into_iter().collect())
    }

    fn present(&self) -> impl Iterator<Item = &Adapter> {
        self.0.iter().filter(|adapter| !adapter.device().presence.has_ended())
    }
}

impl Adapter {
    /// A machine that has only this adapter.
    pub fn host(&self) -> Host {
        Host::new([self.clone()])
    }
}

impl Fabric for Host {
    fn ports(&self) -> Result<Vec<PortName>> {
        Ok(self.present().map(Adapter::name).collect())
    }

    fn open(&self, device: &str, port: u8) -> Result<Box<dyn Port>> {
        let Some(adapter) = self.present().find(|adapter| adapter.name().device == device) else {
            return Err(Error::NoDevice(device.into()));
        };
        if port != 1 {
            return Err(Error::NoPort { device: device.into(), port, ports: 1 });
        }
        let device = adapter.device();
        let events = device.change(|hca| hca.events.subscribe())?;
        Ok(Box::new(OpenPort { device, events }))
    }
}

struct OpenPort {
    device: Device,
    events: Arc<Mailbox<Event>>,
}

impl Port for OpenPort {
    fn info(&self) -> Result<PortInfo> {
        Ok(self.device.read()?.switch.hcas[self.device.index].info.clone())
    }

    fn event_fd(&self) -> BorrowedFd<'_> {
        self.events.signal.fd()
    }

    fn next_event(&mut self) -> Option<Event> {
        self.events.pop()
    }

    fn open_sa(&self) -> Result<Box<dyn SaChannel>> {
        let replies = self.device.change(|hca| match hca.name.link_layer {
            LinkLayer::InfiniBand => hca.sa_channels.subscribe(),
            LinkLayer::Ethernet => Err(invalid("reach an SA from an Ethernet port")),
        })?;
        Ok(Box::new(Channel { device: self.device.clone(), replies }))
    }

    fn create_qp(
        &self,
        memory: Arc<Region>,
        sizes: QueueSizes,
        _: QpHints,
    ) -> Result<RawQueuePair> {
        QpHandle::create(self.device.clone(), memory, sizes, self.events.clone())
    }

    fn out_of_buffer(&self) -> Option<u64> {
        Some(self.device.registers.counters.get(Counter::RxNoBuffer))
    }

    /// A simulated adapter is never renamed.
    fn present_name(&self) -> Option<String> {
        None
    }

    /// The kernel cannot see a simulated adapter, and so has no interface on it.
    fn kernel_ipoib_objects(&mut self) -> Result<Vec<u64>> {
        Ok(Vec::new())
    }

    fn kernel_ipoib_queue_pairs(&mut self) -> Result<Vec<(Qpn, bool)>> {
        Ok(Vec::new())
    }
}

struct Channel {
    device: Device,
    replies: Arc<Mailbox<SaReceipt>>,
}

impl SaChannel for Channel {
    fn send(&mut self, to: &SaAddress, request: &Mad, timeout: Duration) -> Result<()> {
        let State { switch, manager } = &mut *self.device.subnet.write();
        self.device.check_sa(Direction::Tx)?;
        let hca = &mut switch.hcas[self.device.index];
        if hca.info.grh_required && to.gid.is_none() {
            return Err(invalid("send to the SA without a GRH"));
        }
        hca.sa_requests += 1;
        if !hca.is_active() {
            hca.registers.counters.add(Counter::TxLinkDown, 1);
            return Ok(());
        }
        if self.device.loses_mad(Direction::Tx) {
            return Ok(());
        }
        if to.lid != manager.lid {
            hca.registers.counters.add(Counter::TxNoRoute, 1);
            return Ok(());
        }
        if !hca.pkey(to.pkey_index).same_partition(PKey::DEFAULT) {
            return Ok(());
        }

        let mut request = *request;
        let agent = u32::try_from(self.device.index + 1).unwrap_or(u32::MAX);
        request[AGENT_IN_TID].copy_from_slice(&agent.to_be_bytes());
        // The kernel keeps no record of a request without a time-out, and so discards its reply.
        if let Some(message) = manager.answer(switch, self.device.index, &request)
            && !self.device.loses_mad(Direction::Rx)
            && !timeout.is_zero()
        {
            self.replies.push(SaReceipt { from: manager.lid, message });
        }
        Ok(())
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.replies.signal.fd()
    }

    fn receive(&mut self) -> Result<Option<SaReceipt>> {
        self.device.check_sa(Direction::Rx)?;
        Ok(self.replies.pop())
    }
}
