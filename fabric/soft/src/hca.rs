//! One adapter, as the switch and the subnet manager see it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fabric::{Error, Event, LinkLayer, PortInfo, PortName, PortState, Result, SaReceipt};
use foldhash::HashMap;
use wire::{Gid, Guid, Lid, Mgid, PKey, Qpn};

use crate::AdapterConfig;
use crate::counters::{Budget, Counters};
use crate::qp::Qp;
pub(crate) use crate::qp::{PKEY_TABLE_LEN, pkeys_match};
use crate::signal::Listeners;
use crate::support::invalid;

/// A locally administered EUI-64.
const FIRST_NODE_GUID: u64 = 0x0250_f7ff_fe00_0000;

/// The part of an adapter that is used without the subnet's lock. It outlives a replug.
#[derive(Default)]
pub(crate) struct Registers {
    pub counters: Counters,
    /// By [`crate::Direction`].
    pub drop_data: [Budget; 2],
    pub drop_sa: [Budget; 2],
    pub fail_sa: [Budget; 2],
    pub fail_sends: Budget,
    pub hold_sends: AtomicBool,
    pub attach_delay: Mutex<Duration>,
    pub guest_delay: Mutex<Duration>,
    pub live_qps: AtomicUsize,
    pub live_addresses: AtomicUsize,
}

/// Says whether an adapter has been removed since it was opened. Each replug makes a new one.
#[derive(Clone, Default)]
pub(crate) struct Presence(Arc<AtomicBool>);

impl Presence {
    pub fn check(&self) -> Result<()> {
        if self.has_ended() { Err(Error::DeviceGone) } else { Ok(()) }
    }

    pub fn has_ended(&self) -> bool {
        self.0.load(SeqCst)
    }
}

pub(crate) struct Hca {
    pub name: PortName,
    pub config: AdapterConfig,
    pub registers: Arc<Registers>,
    pub presence: Presence,
    pub cabled: bool,
    pub info: PortInfo,
    /// What the subnet manager gives it in a sweep.
    pub assigned_lid: Lid,
    pub pkey_override: Option<Vec<PKey>>,
    pub sa_requests: u64,
    pub events: Listeners<Event>,
    pub sa_channels: Listeners<SaReceipt>,
    pub qps: HashMap<Qpn, Arc<Qp>>,
    /// For each QP of an SRQ, the QP that the SRQ was made from.
    pub guest_qps: HashMap<Qpn, Arc<Qp>>,
    pub attachments: HashMap<(Mgid, Lid), Vec<Arc<Qp>>>,
    attachment_count: usize,
    last_qpn: u32,
}

impl Hca {
    pub fn new(index: usize, config: AdapterConfig, assigned_lid: Lid) -> Self {
        let node_guid = Guid(FIRST_NODE_GUID + ((index as u64) << 4));
        let guid = Guid(node_guid.0 + 1);
        let device = format!("soft{index}");
        Self {
            name: PortName { device, port: 1, guid, node_guid, link_layer: config.link_layer },
            config,
            registers: Arc::default(),
            presence: Presence::default(),
            cabled: true,
            info: unconfigured_port(guid, &config),
            assigned_lid,
            pkey_override: None,
            sa_requests: 0,
            events: Listeners::new(),
            sa_channels: Listeners::new(),
            qps: HashMap::default(),
            guest_qps: HashMap::default(),
            attachments: HashMap::default(),
            attachment_count: 0,
            // Each adapter has its own range, so that a test notices when one QP's number is taken
            // for another's.
            last_qpn: 0x01_0247 + 0x0101 * u32::try_from(index).unwrap_or(0),
        }
    }

    /// Whether the subnet manager can reach it.
    pub fn is_linked(&self) -> bool {
        self.info.state != PortState::Down && self.name.link_layer == LinkLayer::InfiniBand
    }

    pub fn is_active(&self) -> bool {
        self.is_linked() && self.info.state == PortState::Active
    }

    pub fn mtu(&self) -> usize {
        self.info.active_mtu.bytes().unwrap_or(0)
    }

    pub fn pkey(&self, index: u16) -> PKey {
        self.info.pkeys.get(usize::from(index)).copied().unwrap_or_default()
    }

    /// A port answers to its GUID under the default prefix too.
    pub fn has_gid(&self, gid: Gid) -> bool {
        gid == self.info.gid || gid == Gid::new(Gid::DEFAULT_PREFIX, self.name.guid)
    }

    pub fn raise(&self, event: Event) {
        self.events.iter().for_each(|mailbox| mailbox.push(event));
    }

    pub fn next_qpn(&mut self) -> Qpn {
        self.last_qpn = if self.last_qpn + 1 < Qpn::MULTICAST.0 { self.last_qpn + 1 } else { 2 };
        Qpn(self.last_qpn)
    }

    pub fn set_cable(&mut self, cabled: bool) {
        self.cabled = cabled;
        let was = self.info.state;
        if !cabled || self.presence.has_ended() {
            self.info.state = PortState::Down;
            if was == PortState::Active {
                self.raise(Event::PortError);
            }
        } else if was == PortState::Down {
            self.info.state = linked_state(&self.config);
        }
    }

    /// Ends all that is open. Every descriptor becomes readable, as a real one reports an error.
    pub fn unplug(&mut self) {
        self.presence.0.store(true, SeqCst);
        self.info.state = PortState::Down;
        self.raise(Event::DeviceFatal);
        self.sa_channels.iter().for_each(|mailbox| mailbox.signal.raise());
        self.qps.drain().for_each(|(_, qp)| qp.notification.raise());
        self.events = Listeners::new();
        self.sa_channels = Listeners::new();
        self.guest_qps.clear();
        self.attachments.clear();
        self.attachment_count = 0;
    }

    pub fn plug(&mut self) {
        if self.presence.has_ended() {
            self.presence = Presence::default();
            self.info = unconfigured_port(self.name.guid, &self.config);
            self.set_cable(self.cabled);
        }
    }

    pub fn attach(&mut self, qp: &Arc<Qp>, group: (Mgid, Lid)) -> Result<()> {
        if Gid::from(group.0).as_multicast().is_none() || !group.1.is_multicast() {
            return Err(invalid("attach to a group"));
        }
        if self.attachments.get(&group).is_some_and(|qps| qps.iter().any(|q| q.qpn == qp.qpn)) {
            return Ok(());
        }
        if self.attachment_count >= self.config.attachment_limit {
            return Err(Error::AttachmentsExhausted);
        }
        self.attachments.entry(group).or_default().push(qp.clone());
        self.attachment_count += 1;
        Ok(())
    }

    /// Returns whether the QP was attached.
    pub fn detach(&mut self, qpn: Qpn, group: (Mgid, Lid)) -> bool {
        let Some(qps) = self.attachments.get_mut(&group) else { return false };
        let detached = qps.extract_if(.., |qp| qp.qpn == qpn).count();
        if qps.is_empty() {
            self.attachments.remove(&group);
        }
        self.attachment_count -= detached;
        detached > 0
    }

    pub fn groups_of(&self, qpn: Qpn) -> Vec<(Mgid, Lid)> {
        let groups = self.attachments.iter().filter(|(_, qps)| qps.iter().any(|qp| qp.qpn == qpn));
        groups.map(|(&group, _)| group).collect()
    }
}

/// An Ethernet port needs no subnet manager.
fn linked_state(config: &AdapterConfig) -> PortState {
    match config.link_layer {
        LinkLayer::InfiniBand => PortState::Init,
        LinkLayer::Ethernet => PortState::Active,
    }
}

fn unconfigured_port(guid: Guid, config: &AdapterConfig) -> PortInfo {
    let mut pkeys = vec![PKey::default(); PKEY_TABLE_LEN];
    pkeys[0] = PKey::DEFAULT;
    PortInfo {
        state: linked_state(config),
        gid: Gid::new(Gid::DEFAULT_PREFIX, guid),
        lid: Lid(0),
        lmc: 0,
        sm_lid: Lid(0),
        sm_sl: 0,
        max_mtu: config.mtu,
        active_mtu: config.mtu,
        mbps: config.rate.mbps().unwrap_or(0),
        grh_required: config.grh_required,
        pkeys,
    }
}
