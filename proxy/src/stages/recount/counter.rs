//! The thread that dumps conntrack, and tells the model what it finds.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use conntrack::{Filter, Flow, Sightings};
use model::{Family, Notice, Protocol, ServicePort, Tally, Update};
use tracing::debug;

use super::Recount;
use crate::inbox::Sink;
use crate::node::thread_cpu_time;

/// Each count may lead to a commit, and a commit makes every listing by `nft` or `iptables-nft-save` start again.
const PERIOD: Duration = Duration::from_secs(1);
/// The same after a change of backends.
const SHORT_PERIOD: Duration = Duration::from_millis(250);
/// The counts take at most one part in this many of a core.
const SHARE: u32 = 10;

type Tallies = BTreeMap<SocketAddr, Tally>;

pub struct Counter {
    stage: Recount,
    conntrack: conntrack::Table,
    sink: Sink,
    /// The last count's flows, each with whether it had been answered.
    seen: Sightings<bool>,
    is_failing: bool,
}

impl Counter {
    pub fn new(stage: Recount, conntrack: conntrack::Table, sink: Sink) -> Self {
        Self { stage, conntrack, sink, seen: Sightings::default(), is_failing: false }
    }

    pub fn run(mut self) {
        let (mut earliest, mut latest) = (Instant::now(), Instant::now());
        loop {
            std::thread::sleep(earliest - Instant::now());
            let (ports, started, cpu) = (self.wait(latest), Instant::now(), thread_cpu_time());
            let result = self.count(&ports);
            let rest = thread_cpu_time().saturating_sub(cpu) * SHARE;
            (earliest, latest) = (started + rest.max(SHORT_PERIOD), started + PERIOD);
            debug!(ports = ports.len(), took = ?started.elapsed(), "counted connections");
            match result {
                Ok(tallies) => self.report(&ports, tallies),
                Err(error) => self.fail(&ports[0], &error),
            }
        }
    }

    /// Returns at least one port.
    fn wait(&mut self, until: Instant) -> Vec<Arc<ServicePort>> {
        let mut state = self.stage.state.lock();
        self.stage.changed.wait_while_until(&mut state, |it| !it.is_outdated, until);
        if state.ports.is_empty() {
            self.seen = Sightings::default();
            self.stage.changed.wait_while(&mut state, |it| it.ports.is_empty());
        }
        state.is_outdated = false;
        state.ports.values().map(|it| it.port.clone()).collect()
    }

    /// The kernel walks its whole table for each dump, so there is one for each family and protocol.
    fn count(&mut self, ports: &[Arc<ServicePort>]) -> Result<Vec<Tallies>, conntrack::Error> {
        let mut kinds = BTreeMap::<(Family, Protocol), HashMap<_, _>>::new();
        for (index, port) in ports.iter().enumerate() {
            let frontends = kinds.entry((Family::of(port.cluster_ip), port.id.protocol)).or_default();
            frontends.extend(port.frontends.iter().map(|frontend| (frontend.key, index)));
        }
        let (mut tallies, mut seen) = (vec![Tallies::new(); ports.len()], Sightings::default());
        for ((family, protocol), frontends) in kinds {
            let host = self.stage.tables[family].read().host.clone();
            let only_port =
                frontends.keys().map(|key| key.port).next().filter(|it| frontends.keys().all(|key| key.port == *it));
            let (ipv6, destination_port) = (family == Family::V6, only_port);
            let filter = Filter { ipv6, protocol: protocol as u8, destination_port, ..Filter::default() };
            self.conntrack.for_each(&filter, |flow| {
                let dialled = host.keys_dialled(flow.destination, protocol).find_map(|key| frontends.get(&key));
                if let Some(&index) = dialled.filter(|index| ports[**index].keeps(flow.server)) {
                    add(tallies[index].entry(flow.server).or_default(), flow, self.seen.note_of(flow));
                    seen.add(flow, flow.answered);
                }
            })?;
        }
        seen.sort();
        self.seen = seen;
        Ok(tallies)
    }

    fn report(&mut self, ports: &[Arc<ServicePort>], tallies: Vec<Tallies>) {
        let (mut state, mut updates) = (self.stage.state.lock(), Vec::new());
        for (port, mut tallies) in ports.iter().zip(tallies) {
            let family = Family::of(port.cluster_ip);
            let Some(counted) = state.ports.get_mut(&(family, port.id.clone())) else { continue };
            let was_busy = counted.was_busy.replace(!tallies.is_empty());
            for (backend, tally) in &mut tallies {
                if was_busy.is_none() {
                    (tally.new, tally.new_and_open) = (0, 0);
                }
                *counted.totals.entry(*backend).or_default() += u64::from(tally.new);
            }
            if was_busy == Some(true) || !tallies.is_empty() {
                port.pool.serving().for_each(|idle| _ = tallies.entry(idle).or_default());
                updates.push(Update::Counted { port: port.id.clone(), family, tallies });
            }
        }
        drop(state);
        self.is_failing = false;
        if !updates.is_empty() {
            self.sink.blocking_send(updates);
        }
    }

    /// The cause is the node's, so one Service's Event stands for all.
    fn fail(&mut self, port: &ServicePort, error: &conntrack::Error) {
        if !std::mem::replace(&mut self.is_failing, true) {
            let message = format!("least-connections draws at random on this node, for every Service: {error}");
            let notice = Notice::about_service(&port.id.service, "CannotCount", message);
            self.stage.state.lock().notices.push(notice);
        }
        // The socket may hold the rest of an answer.
        conntrack::Table::open().into_iter().for_each(|fresh| self.conntrack = fresh);
    }
}

/// `before` is whether the flow had been answered at the last count, if it was there.
fn add(tally: &mut Tally, flow: &Flow<'_>, before: Option<bool>) {
    let (is_open, is_new) = (flow.is_open() || !flow.answered, before.is_none());
    tally.open += u32::from(is_open);
    tally.new += u32::from(is_new);
    tally.new_and_open += u32::from(is_new && is_open);
    tally.answered += u32::from(flow.answered && before != Some(true));
}
