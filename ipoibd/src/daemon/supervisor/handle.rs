//! What the supervisor asks of the loop. Each method waits for as long as its work takes, while the
//! loop does one short piece of that work in a turn.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use datapath::{Command, TapError};
use fabric::PortName;
use mcast_core::{Query, QueryError};
use netlink::{ForeignLink, KernelIpoib, Netlink};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tracing::warn;
use wire::Guid;

use super::Progress;
use crate::config::InterfaceConfig;
use crate::daemon::host::{NoPort, guests};
use crate::daemon::ids::InterfaceId;
use crate::daemon::inbox::Inbox;
use crate::daemon::links::interface::{Assignment, Interface};
use crate::daemon::links::port::Port;
use crate::daemon::links::sa_reader::SaReader;
use crate::daemon::links::taps::{Existing, TapStatus};
use crate::daemon::links::{Links, Place, absence};
use crate::daemon::reports;
use crate::diagnosis::Diagnosis;
use crate::report::{Moved, Status};

/// A successor needs the old QP's locked memory, but a slow adapter may take long to detach it.
const QP_PATIENCE: Duration = Duration::from_millis(200);
const THREAD_PATIENCE: Duration = Duration::from_secs(1);
/// The last owner of a TAP may still be closing it, so it is tried again this often.
const TRIES_OF_A_BUSY_TAP: u32 = 10;
const BUSY_TAP_PAUSE: Duration = Duration::from_millis(100);
/// How long interfaces may take over the steps that new settings call for.
const STEPS_PATIENCE: Duration = Duration::from_secs(40);
/// How long a stop waits for the SA to confirm its next leave, and all of them.
const LEAVE_PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_LEAVING: Duration = Duration::from_secs(30);
const SA_PATIENCE: Duration = Duration::from_secs(5);
const TAPS_PER_COUNT: usize = 64;
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// An interface that has its link.
#[derive(Clone, Copy)]
pub struct Joined {
    pub id: InterfaceId,
    pub index: u32,
    pub link_mtu: u32,
}

#[derive(Clone)]
pub struct LinksHandle(pub Inbox);

impl LinksHandle {
    pub async fn existing(&self) -> netlink::Result<Vec<Existing>> {
        self.0.call(|links, now| links.survey(now)).await
    }

    /// How many guests each of these TAPs has, by its index. Those with none are left out.
    pub async fn count_guests(
        &self,
        taps: impl IntoIterator<Item = &Existing>,
    ) -> HashMap<u32, usize> {
        let present = taps.into_iter().filter(|tap| !matches!(tap.status, TapStatus::Gone(_)));
        let mut all = HashMap::new();
        for batch in present.map(|tap| tap.index).collect::<Vec<_>>().chunks(TAPS_PER_COUNT) {
            let taps = batch.to_vec();
            let counts =
                self.0.call(move |links, _| guests::count(&taps, links.environment())).await;
            all.extend(batch.iter().copied().zip(counts).filter(|&(_, count)| count > 0));
        }
        all
    }

    /// Whether each interface with one of these names still has a guest.
    pub async fn all_have_guests(&self, names: HashSet<String>) -> bool {
        let check = move |links: &mut Links, _| {
            let mut named =
                links.interfaces().values().filter(|own| names.contains(&own.config().name));
            named.all(|own| {
                own.has_its_tap() && guests::exist(own.host().index, links.environment())
            })
        };
        self.0.call(check).await
    }

    /// Is told when a TAP is back from another namespace, or was deleted there.
    pub async fn absence_ended(&self) -> Arc<Notify> {
        self.0.call(|links, _| Arc::clone(&links.environment().absence_ended)).await
    }

    /// Where a TAP is that is out of reach.
    pub async fn whereabouts(&self, tap: &Existing) -> Moved {
        let record = tap.record.clone();
        let find = move |links: &mut Links, _| {
            let netlink = &links.environment().netlink;
            let ForeignLink { namespace, link } =
                absence::find_foreign(&record, netlink).ok()??;
            let netns = netlink.namespace_name(namespace);
            Some(Moved { name: link.name, netns, netnsid: Some(namespace) })
        };
        self.0.call(find).await.unwrap_or_default()
    }

    pub async fn forget_taps_but(&self, present: HashSet<u32>) {
        self.0
            .call(move |links, _| {
                links.environment().records.forget_taps(|tap| !present.contains(&tap))
            })
            .await;
    }

    pub async fn assume_port(&self, config: &InterfaceConfig, port: Guid) {
        let config = config.clone();
        self.0.call(move |links, _| links.adapters_mut().assume(&config, port)).await;
    }

    /// Where settings lead, and why their port cannot be used now.
    pub async fn locate(&self, config: &InterfaceConfig) -> (Place, Option<NoPort>) {
        let config = config.clone();
        self.0.call(move |links, now| links.locate(now, &config)).await
    }

    /// Lists the TAPs once the last run has closed its own.
    pub async fn existing_at_start(&self) -> netlink::Result<Vec<Existing>> {
        let is_closing = |tap: &Existing| tap.status == TapStatus::InUse && !tap.is_reconstructed;
        for _ in 0..TRIES_OF_A_BUSY_TAP {
            match self.existing().await? {
                all if all.iter().any(is_closing) => sleep(BUSY_TAP_PAUSE).await,
                all => return Ok(all),
            }
        }
        self.existing().await
    }

    pub async fn running(&self) -> Vec<Existing> {
        self.0.call(|links, _| links.interfaces().values().map(Interface::existing).collect()).await
    }

    pub async fn status(&self, progress: watch::Receiver<Progress>) -> Status {
        self.0.call(move |links, _| reports::status(links, &progress.borrow())).await
    }

    pub async fn netlink(&self) -> Arc<Netlink> {
        self.0.call(|links, _| Arc::clone(&links.environment().netlink)).await
    }

    /// Makes a change to the host's links of which the interfaces must see only the outcome.
    pub async fn change_host<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Netlink) -> T + Send + 'static,
    ) -> T {
        let call = |links: &mut Links, _| {
            let outcome = change(&links.environment().netlink);
            links.read_host_events(Instant::now());
            outcome
        };
        self.0.call(call).await
    }

    pub async fn port_name(&self, guid: Guid) -> Result<PortName> {
        let ports = self.0.call(|links, _| links.environment().fabric.ports()).await?;
        let port = ports.into_iter().find(|port| port.guid == guid);
        port.with_context(|| format!("libibverbs lists no port with the GUID {guid}"))
    }

    /// Fails unless the port's SA answers now. A link that works says nothing of that.
    pub async fn check_sa(&self, port: Guid) -> Result<(), Diagnosis> {
        match timeout(SA_PATIENCE, SaReader::new(&self.0, port).read(Query::class_port_info()))
            .await
        {
            Err(_) | Ok(Err(QueryError::NoAnswer | QueryError::PortDown)) => Err(Diagnosis::new(
                "the subnet administrator does not answer",
                "try again once the subnet manager is back",
            )),
            Ok(_) => Ok(()),
        }
    }

    /// Whether a program holds a membership through the TAP's interface.
    pub async fn has_clients(&self, tap: &Existing) -> bool {
        let Some(id) = tap.interface() else { return false };
        self.0.call(move |links, _| links.clients().uses(id)).await
    }

    pub async fn suspects_hidden_kernel(&self, port: Guid) -> bool {
        self.0
            .call(move |links, _| {
                links.ports().get(&port).is_some_and(Port::suspects_hidden_kernel)
            })
            .await
    }

    /// Whether these settings are worth another try, after the kernel's interface held their name.
    pub async fn is_name_free(&self, config: &InterfaceConfig) -> bool {
        let config = config.clone();
        let check = move |links: &mut Links, now| {
            let is_holder = |ib: &KernelIpoib| ib.up && ib.name == config.name;
            let is_up = links.environment().observer.kernel_ipoib().any(is_holder);
            !is_up && links.locate(now, &config).1.is_none()
        };
        self.0.call(check).await
    }

    /// The link of the interface with this name in its settings, or why it has none.
    pub async fn link_of(&self, name: &str) -> Result<Joined, String> {
        let name = name.to_owned();
        let find = move |links: &mut Links, _| {
            let own = links.interfaces().values().find(|own| own.config().name == name);
            let own = own.ok_or("the interface has gone")?;
            match own.observed().thread.link_mtu.filter(|_| own.is_up()) {
                Some(link_mtu) => Ok(Joined { id: own.id(), index: own.host().index, link_mtu }),
                None => Err(own.view(links.port_of(own)).reason().unwrap_or_default()),
            }
        };
        self.0.call(find).await
    }

    pub async fn set_audit_interval(&self, interval: Option<Duration>) {
        self.0.call(move |links, now| links.set_audit_interval(now, interval)).await;
    }

    /// Gives the settings to the TAP's interface, or starts one with them.
    pub async fn run(
        &self,
        new: Assignment,
        mut tap: Option<Existing>,
        moves_guests: bool,
    ) -> Result<()> {
        if let Some(id) = tap.as_ref().and_then(Existing::interface) {
            self.0.call(move |links, now| links.reconfigure(now, id, new, moves_guests)).await;
            return Ok(());
        }
        if let Some(tap) = tap.as_mut().filter(|_| moves_guests) {
            tap.partition = None;
        }
        self.while_busy(move |links, now| links.start(now, new.clone(), tap.as_ref())).await
    }

    /// Repeats a call that opens a TAP, for as long as its last owner may still be closing it.
    async fn while_busy<T: Send + 'static>(
        &self,
        call: impl Fn(&mut Links, Instant) -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        for _ in 0..TRIES_OF_A_BUSY_TAP {
            match self.0.call(call.clone()).await {
                Err(why) if matches!(why.downcast_ref(), Some(TapError::NameInUse)) => {}
                outcome => return outcome,
            }
            sleep(BUSY_TAP_PAUSE).await;
        }
        self.0.call(call).await
    }

    /// Whether the TAP can take `new` as it is, which is also so if it is not running.
    pub async fn can_become(&self, tap: &Existing, new: &InterfaceConfig) -> bool {
        let (Some(id), new) = (tap.interface(), new.clone()) else { return true };
        self.0
            .call(move |links, _| {
                links.interfaces().get(&id).is_some_and(|own| own.can_become(&new))
            })
            .await
    }

    pub async fn rename(&self, tap: &mut Existing, name: String) -> Result<()> {
        let old = tap.clone();
        let rename = move |links: &mut Links, now| {
            let mut own = old.clone();
            links.rename(now, &mut own, &name).map(|()| own)
        };
        *tap = self.while_busy(rename).await?;
        Ok(())
    }

    /// Asks the packet thread of a TAP, if it has one that answers.
    pub async fn ask<T: Send + 'static>(
        &self,
        tap: &Existing,
        command: impl FnOnce(Box<dyn FnOnce(T) + Send>) -> Command,
    ) -> Option<T> {
        timeout(THREAD_PATIENCE, self.0.ask(tap.interface()?, command)).await.ok()?
    }

    /// Stops the TAP's interface, and leaves the TAP for a successor or for the next run.
    pub async fn stop(&self, tap: &mut Existing, why: &'static str) {
        if tap.interface().is_none() {
            return;
        }
        // The packet thread's latest report of its guests may not be out yet.
        if let Some(known) = self.ask(tap, Command::LocalAddresses).await {
            let name = tap.name().to_owned();
            let saved =
                self.0.call(move |links, _| links.environment().records.save_guests(&name, known));
            saved.await.unwrap_or_else(|why| warn!("{}: {why}", tap.link_name));
        }
        self.end(tap, why, true).await;
        tap.status = TapStatus::Stopped;
    }

    pub async fn remove(&self, tap: &Existing) {
        self.end(tap, "the interface has been removed", false).await;
    }

    /// Stops the TAP's interface. A TAP that has none is deleted.
    pub async fn end(&self, tap: &Existing, why: &'static str, keeps_tap: bool) {
        let tap = tap.clone();
        let stopped = self.0.call(move |links, now| match tap.interface() {
            Some(id) => links.stop(now, id, why, keeps_tap),
            None => {
                tap.discard(links.environment());
                None
            }
        });
        if let Some(queue_pair_is_gone) = stopped.await {
            timeout(QP_PATIENCE, queue_pair_is_gone).await.ok();
        }
    }

    /// Waits until no interface has a step that is due, or an address that is being checked.
    pub async fn await_steps(&self) {
        let is_busy =
            |own: &Interface, now| own.is_due(now) || own.view(None).is_checking_addresses();
        self.until(STEPS_PATIENCE, move |links, now| {
            !links.interfaces().values().any(|own| is_busy(own, now))
        })
        .await;
    }

    /// Waits until each port has left its groups, or its SA has fallen silent.
    pub async fn await_leaves(&self) {
        let since = Instant::now();
        let has_left = move |links: &Links, now: Instant| {
            let mut clients = links.ports().values().map(|port| port.sa());
            clients.all(|sa| {
                sa.engine().is_idle() || now - sa.last_reply().max(since) >= LEAVE_PATIENCE
            })
        };
        self.until(LONGEST_LEAVING, has_left).await;
    }

    async fn until(
        &self,
        patience: Duration,
        holds: impl Fn(&Links, Instant) -> bool + Copy + Send + 'static,
    ) {
        let deadline = Instant::now() + patience;
        while !self.0.call(move |links, now| now >= deadline || holds(links, now)).await {
            sleep(POLL_INTERVAL).await;
        }
    }
}
