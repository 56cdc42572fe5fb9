//! Replies that are on their way when a UDP flow is deleted.
//!
//! That of a translated flow would be lost. That of an untranslated one starts the flow again, backwards: the client's
//! datagrams then count as replies, and no rule ever sees them. So such flows are looked for a little later.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use conntrack::{Flow, Table};
use model::{Family, Protocol};

use super::due::widest;
use crate::node;

/// The pauses before each look.
const PAUSES: [Duration; 3] = [Duration::from_millis(50), Duration::from_millis(250), Duration::from_secs(2)];
const MAX_FLOWS: usize = 16_384;
/// A flow that has been silent for longer is taken to await no reply.
const BUSY: Duration = Duration::from_secs(2);

/// Picks the translated flows of one sweep whose replies should still be delivered.
#[derive(Default)]
pub struct BusyFlows {
    /// What a packet sets a flow's time to: for an exchange, and for a stream.
    timeouts: Option<[Duration; 2]>,
    count: usize,
}

impl BusyFlows {
    pub fn admits(&mut self, flow: &Flow<'_>) -> bool {
        if flow.protocol != Protocol::Udp as u8 || !flow.is_translated() || self.count == MAX_FLOWS {
            return false;
        }
        let read = || {
            [("udp_timeout", 30), ("udp_timeout_stream", 120)].map(|(name, usual)| node::conntrack_timeout(name, usual))
        };
        let is_recent = |full: &Duration| full.checked_sub(flow.time_left()).is_some_and(|silence| silence <= BUSY);
        let is_busy = self.timeouts.get_or_insert_with(read).iter().any(is_recent);
        self.count += usize::from(is_busy);
        is_busy
    }
}

#[derive(Default)]
pub struct LateReplies {
    /// The destination and the client of each deleted flow.
    flows: HashSet<(SocketAddr, SocketAddr)>,
    looks: usize,
    pub next_look: Option<Instant>,
}

impl LateReplies {
    pub fn deleting(&mut self, flow: &Flow<'_>) {
        // An unanswered flow counts too, as its first reply may be the one on its way.
        if flow.protocol == Protocol::Udp as u8 && !flow.is_translated() && self.flows.len() < MAX_FLOWS {
            self.flows.insert((flow.destination, flow.client));
            (self.looks, self.next_look) = (0, Some(Instant::now() + PAUSES[0]));
        }
    }

    pub fn is_due(&self) -> bool {
        self.next_look.is_some_and(|time| time <= Instant::now())
    }

    pub fn look(&mut self, table: &mut Table) {
        for family in Family::ALL.into_iter().filter(|it| self.flows.iter().any(|(address, _)| it.holds(address.ip())))
        {
            let filter = widest(family, Protocol::Udp);
            // The next look makes up for a failure.
            _ = table.delete_where(&filter, |flow| self.flows.contains(&(flow.client, flow.destination)));
        }
        self.looks += 1;
        self.next_look = PAUSES.get(self.looks).map(|pause| Instant::now() + *pause);
        if self.next_look.is_none() {
            self.flows = HashSet::new();
        }
    }
}
