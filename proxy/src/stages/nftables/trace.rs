//! Follows chosen connections through every nftables chain, whoever owns it, for `fairlead explain --probe`.
//!
//! The table that asks for the trace belongs to a socket, so the kernel removes it however the process ends. It has a
//! chain at each end of each hook, which shows how far a packet came even where no nftables rule stopped it.

use std::collections::HashMap;
use std::net::SocketAddr;

use model::{Family, Protocol};
use nfnetlink::{Attributes, Message, Socket};
use nix::libc;

use super::batch::Batch;
use super::syntax::Statement::{PortIs, ProtocolIs, SourcePortIs, Trace, Within};
use super::syntax::{Chain, Field, HookPoint};
use super::{Error, Kernel};

const QUEUE_LEN: usize = 4 << 20;
const HOOKS: [HookPoint; 5] =
    [HookPoint::Prerouting, HookPoint::Input, HookPoint::Forward, HookPoint::Output, HookPoint::Postrouting];
/// Before defragmentation and every table, and after all but conntrack's confirmation.
const PRIORITIES: [i32; 2] = [-100_000, i32::MAX - 1];

/// Attribute numbers, from linux/netfilter/nf_tables.h.
mod attribute {
    pub const TABLE: u16 = 1;
    pub const CHAIN: u16 = 2;
    pub const RULE_HANDLE: u16 = 3;
    pub const VERDICT: u16 = 5;
    pub const ID: u16 = 6;
    pub const TRANSPORT_HEADER: u16 = 9;
    pub const POLICY: u16 = 16;
    pub const VERDICT_CODE: u16 = 1;
}

/// Where a packet was last seen.
#[derive(Clone, Debug, PartialEq)]
pub enum Sighting {
    /// With netfilter's number of the hook.
    Entering(usize),
    Leaving(usize),
    Dropped {
        /// `None` is inet.
        family: Option<Family>,
        table: String,
        chain: String,
        /// `None` is the chain's policy.
        handle: Option<u64>,
    },
}

/// What a client's connection is known by.
#[derive(Clone, Copy)]
pub struct Traced {
    pub protocol: Protocol,
    pub client: SocketAddr,
}

pub struct Tracer {
    _owner: Kernel,
    listener: Socket,
    table: &'static str,
}

impl Tracer {
    /// Fails before Linux 5.13, where no table ends with its socket.
    pub fn start(connections: &[Traced]) -> Result<Self, Error> {
        let (mut owner, mut listener) = (Kernel::open()?, Socket::open()?);
        listener.set_queue_len(QUEUE_LEN)?;
        listener.subscribe(libc::NFNLGRP_NFTRACE as u32, true)?;
        let table = &*format!("fairlead-probe-{:08x}", fastrand::u32(..)).leak();
        for family in Family::ALL.into_iter().filter(|family| connections.iter().any(|it| family.holds(it.client.ip())))
        {
            let rules = connections.iter().filter(|it| family.holds(it.client.ip())).flat_map(
                |&Traced { protocol, client }| {
                    [(Field::Source, SourcePortIs(client.port())), (Field::Destination, PortIs(client.port()))]
                        .map(|(end, port)| vec![ProtocolIs(protocol), port, Within(end, client.ip().into()), Trace])
                },
            );
            let mut batch = Batch::new(family, table);
            batch.add_owned_table();
            for (point, end) in HOOKS.into_iter().flat_map(|point| [(point, 0), (point, 1)]) {
                // The reply to a masqueraded packet has the client's port only at the end of its first hook.
                let asks = matches!((point, end), (HookPoint::Prerouting, _) | (HookPoint::Output, 0));
                let rules = if asks { rules.clone().collect() } else { Vec::new() };
                batch.add_chain(&Chain::hooked(
                    &format!("at-{}", 2 * point as usize + end),
                    false,
                    point,
                    PRIORITIES[end],
                    rules,
                ));
            }
            owner.commit(batch)?;
        }
        Ok(Self { _owner: owner, listener, table })
    }

    /// By the client's port, the last sighting of its packets and of the replies. `None` if some were lost.
    pub fn sightings(mut self, ports: &[u16]) -> Option<HashMap<u16, [Option<Sighting>; 2]>> {
        let (mut packets, mut found) = (HashMap::new(), HashMap::<_, [_; 2]>::new());
        let lost = self.listener.notifications(|message| {
            let attributes = message.attributes();
            let id = attributes.get(attribute::ID).and_then(Attributes::be_u32);
            // Only the first message of each base chain has the headers, and a masquerade changes the port.
            let header = attributes.get(attribute::TRANSPORT_HEADER).map_or(&[][..], Attributes::bytes);
            let ends = header.chunks_exact(2).take(2).map(|it| u16::from_be_bytes([it[0], it[1]]));
            packets.extend(ends.zip(0..2).find(|(port, _)| ports.contains(port)).map(|end| (id, end)));
            if let Some((port, direction)) = packets.get(&id).copied()
                && let Some(sighting) = sighting(message, self.table)
            {
                found.entry(port).or_default()[direction] = Some(sighting);
            }
        });
        (!lost.ok()?).then_some(found)
    }
}

fn sighting(message: Message<'_>, own_table: &str) -> Option<Sighting> {
    let attributes = message.attributes();
    let (table, chain) = (attributes.get(attribute::TABLE)?.text()?, attributes.get(attribute::CHAIN)?.text()?);
    if table == own_table {
        let number: usize = chain.strip_prefix("at-")?.parse().ok()?;
        return Some(if number.is_multiple_of(2) {
            Sighting::Entering(number / 2)
        } else {
            Sighting::Leaving(number / 2)
        });
    }
    let policy = attributes.get(attribute::POLICY);
    let code = policy.or_else(|| attributes.get(attribute::VERDICT)?.get(attribute::VERDICT_CODE))?.be_u32()? as i32;
    let handle = attributes.get(attribute::RULE_HANDLE).and_then(Attributes::array).map(u64::from_be_bytes);
    let family = Family::ALL.into_iter().find(|it| message.family() == Some(super::expressions::nfproto(*it) as u8));
    (code & libc::NF_VERDICT_MASK == libc::NF_DROP).then(|| Sighting::Dropped {
        family,
        table: table.into(),
        chain: chain.into(),
        handle: handle.filter(|_| policy.is_none()),
    })
}
