//! DHCP between Ethernet's form and IPoIB's (RFC 4390).
//!
//! An IPoIB address does not fit in `chaddr`. On the fabric that field is empty, a client is known
//! by its identifier (option 61), and replies are broadcast until it has an address.
//!
//! Requests are rewritten and remembered, and their replies are turned back: those of local
//! clients by transaction ID, those of a local server or relay by a `chaddr` invented for the
//! remote client. The two tables are separate, so a host may be both. A remote client that fills
//! `chaddr` in, as boot firmware does with its GUID, keeps it.
//!
//! A router's packets must pass untouched, and only the caller knows which addresses are local.
//! [`client_of_request`] and [`is_request`] help it to tell.

mod client_id;
mod message;
mod recent;

use std::net::Ipv4Addr;
use std::time::Instant;

use wire::{LinkAddr, Mac};

pub use client_id::ClientId;
use message::{Chaddr, Fields, Message, Op};
pub use message::{client_of_request, is_request};
use recent::Recent;

use crate::Malformed;
use crate::hardware::Hardware;

/// The identifier that the host's own DHCP client has on the fabric.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Identity {
    /// This one, whatever the client sent, so that reservations match.
    Fixed(ClientId),
    /// This one, unless the client sent one that its administrator has chosen.
    Preferred(ClientId),
    /// As for a guest: the client's own, or [`ClientId::of_mac`] if it sent none or just its MAC.
    #[default]
    ClientsOwn,
}

/// What to do with a packet from the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToFabric {
    /// Send the original, by the frame's destination.
    Unchanged,
    /// Send `out`, by the frame's destination; but see [`Translator::is_invented`].
    Rewritten,
    /// Send `out` to the broadcast group, whatever the frame's destination.
    Broadcast,
}

/// What to do with a packet from the fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToHost {
    /// Deliver the original, as any other packet.
    Unchanged,
    /// Deliver `out`, as any other packet. It is a request, for a server or relay.
    Rewritten,
    /// Deliver `out` to the local client that has this MAC.
    ForClient(Mac),
}

/// A local client's request, as it was and as it left.
#[derive(Debug)]
struct LocalRequest {
    mac: Mac,
    fields: Fields,
    id: Option<ClientId>,
    id_on_fabric: ClientId,
}

/// A remote client's request, as it came.
#[derive(Debug)]
struct RemoteRequest {
    fields: Fields,
    has_address: bool,
}

/// Translates one interface's DHCP, for any number of local clients, servers and relays.
/// Every client counts as a guest until [`Self::set_identity`].
///
/// Each of its two tables holds at most 4,096 requests, for two minutes.
#[derive(Debug, Default)]
pub struct Translator {
    host_mac: Mac,
    identity: Identity,
    /// By the transaction ID on the fabric.
    local: Recent<u32, LocalRequest>,
    /// By the invented `chaddr`, or by a MAC derived in the same way from the one that the client
    /// sent.
    remote: Recent<Mac, RemoteRequest>,
}

impl Translator {
    /// Says which client is the host, and what it is called on the fabric.
    pub fn set_identity(&mut self, host_mac: Mac, identity: Identity) {
        self.host_mac = host_mac;
        self.identity = identity;
    }

    /// Translates a packet of [`crate::ip::Kind::Dhcp`] from the host. Call it before routing: a
    /// server may address its frame to a MAC that only this translator knows.
    pub fn to_fabric(
        &mut self,
        now: Instant,
        packet: &[u8],
        source_mac: Mac,
        out: &mut Vec<u8>,
    ) -> Result<ToFabric, Malformed> {
        let Some(message) = Message::parse(packet)? else { return Ok(ToFabric::Unchanged) };
        Ok(match message.op {
            Op::Request if message.is_relayed || message.fields.chaddr.is_infiniband() => {
                ToFabric::Unchanged
            }
            Op::Request => self.send_request(now, message, source_mac, out),
            Op::Reply => self.send_reply(now, message, out),
        })
    }

    /// Translates a packet of [`crate::ip::Kind::Dhcp`] from the fabric.
    pub fn to_host(
        &mut self,
        now: Instant,
        packet: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<ToHost, Malformed> {
        let Some(message) = Message::parse(packet)? else { return Ok(ToHost::Unchanged) };
        Ok(match message.op {
            Op::Request if message.is_relayed => ToHost::Unchanged,
            Op::Request => self.deliver_request(now, message, out),
            Op::Reply => self.deliver_reply(now, message, out),
        })
    }

    /// Whether `mac` is a `chaddr` that stands for a remote client. Some servers address even a
    /// renewal's reply to it. It is no peer's MAC, so route such a frame by its IP destination, or
    /// send it to the broadcast group.
    pub fn is_invented(&self, now: Instant, mac: Mac) -> bool {
        self.remote.get(now, &mac).is_some()
    }

    fn send_request(
        &mut self,
        now: Instant,
        mut message: Message,
        mac: Mac,
        out: &mut Vec<u8>,
    ) -> ToFabric {
        let fields = message.fields;
        let id = message.client_id.take();
        let client = fields.chaddr.mac().unwrap_or(mac);
        let id_on_fabric = match (&self.identity, &id) {
            (Identity::Fixed(fixed), _) if client == self.host_mac => fixed.clone(),
            (Identity::Preferred(preferred), own)
                if client == self.host_mac
                    && own.as_ref().is_none_or(|own| own.is_made_up(client)) =>
            {
                preferred.clone()
            }
            (_, Some(own)) if !own.is_just(client) => own.clone(),
            _ => ClientId::of_mac(client),
        };
        let request = LocalRequest { mac, fields, id, id_on_fabric };
        let xid = self.free_xid(now, &request);

        let chaddr = Chaddr::empty(LinkAddr::TYPE);
        message.fields = Fields { xid, chaddr, broadcast: !message.has_address };
        message.client_id = Some(request.id_on_fabric.clone());
        message.write(out);
        self.local.insert(now, xid, request);
        ToFabric::Rewritten
    }

    /// A reply may name its client by nothing but the transaction ID, so no two may share one.
    fn free_xid(&self, now: Instant, request: &LocalRequest) -> u32 {
        let mut xid = request.fields.xid;
        if request.mac != self.host_mac {
            // Clones of one guest draw the same numbers, and may sit behind different ports.
            let [.., a, b, c, d] = request.id_on_fabric.digest().to_be_bytes();
            xid ^= u32::from_be_bytes([a, b, c, d]);
        }
        let is_taken = |known: &LocalRequest| {
            (known.mac, known.fields.xid, &known.id_on_fabric)
                != (request.mac, request.fields.xid, &request.id_on_fabric)
        };
        while self.local.get(now, &xid).is_some_and(is_taken) {
            xid = xid.wrapping_add(1);
        }
        xid
    }

    fn deliver_reply(&self, now: Instant, mut message: Message, out: &mut Vec<u8>) -> ToHost {
        let is_for = |request: &&LocalRequest| {
            message.fields.chaddr.is_blank()
                && message.client_id.as_ref().is_none_or(|id| *id == request.id_on_fabric)
        };
        let Some(request) = self.local.get(now, &message.fields.xid).filter(is_for) else {
            return ToHost::Unchanged;
        };
        message.fields = request.fields;
        if message.client_id.is_some() {
            message.client_id.clone_from(&request.id);
        }
        message.write(out);
        ToHost::ForClient(request.mac)
    }

    fn deliver_request(&mut self, now: Instant, mut message: Message, out: &mut Vec<u8>) -> ToHost {
        let Message { fields, has_address, .. } = message;
        let name = fields.chaddr.as_client_id().or_else(|| message.client_id.clone());
        let (Some(name), None) = (name, fields.chaddr.mac()) else { return ToHost::Unchanged };
        let mac = name.invent_mac();
        self.remote.insert(now, mac, RemoteRequest { fields, has_address });
        if fields.chaddr.is_blank() {
            // Many servers on an Ethernet refuse a request that names no hardware address.
            message.fields.chaddr = Chaddr::of_mac(mac);
        } else if has_address || fields.broadcast {
            return ToHost::Unchanged;
        }
        // Otherwise the server would put `chaddr` in its host's ARP table (RFC 2131, 4.1).
        message.fields.broadcast |= !has_address;
        message.write(out);
        ToHost::Rewritten
    }

    fn send_reply(&self, now: Instant, mut message: Message, out: &mut Vec<u8>) -> ToFabric {
        let chaddr = message.fields.chaddr;
        let key = chaddr.mac().or_else(|| chaddr.as_client_id().map(|name| name.invent_mac()));
        let request = key.and_then(|mac| self.remote.get(now, &mac));
        let Some(request) = request else { return ToFabric::Unchanged };
        if request.has_address && chaddr.mac().is_none() {
            return ToFabric::Unchanged;
        }
        message.fields = Fields { xid: message.fields.xid, ..request.fields };
        if !request.has_address {
            message.destination = Ipv4Addr::BROADCAST;
        }
        message.write(out);
        if message.destination.is_broadcast() { ToFabric::Broadcast } else { ToFabric::Rewritten }
    }
}
