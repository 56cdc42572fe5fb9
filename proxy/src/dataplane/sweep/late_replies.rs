//! A reply that is on its way when an untranslated flow is deleted starts that flow again, backwards. The client's
//! datagrams then count as replies, and no rule ever sees them. So such flows are looked for a little later.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use conntrack::{Filter, Flow, Table};

use crate::model::{Family, Protocol};

/// The pauses before each look.
const PAUSES: [Duration; 3] = [Duration::from_millis(50), Duration::from_millis(250), Duration::from_secs(2)];
const MAX_FLOWS: usize = 16_384;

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
            let filter = Filter { ipv6: family == Family::V6, protocol: Protocol::Udp as u8, ..Filter::default() };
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
