//! The thread that dumps and deletes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use model::{Family, Fate, Flow, Protocol};
use nix::time::{ClockId, clock_gettime};
use tracing::{debug, warn};

use super::Sweeper;
use super::due::Due;
use super::late_replies::{BusyFlows, LateReplies};
use super::pace::Pace;
use crate::metrics::Metrics;

/// An unanswered connect is cleared after one to two of these: later than a live backend would answer, and before
/// the client's first retransmission at one second. It also bounds how often TCP churn walks the table.
const TCP_PERIOD: Duration = Duration::from_millis(400);
const RETRY_DELAY: Duration = Duration::from_secs(1);

pub struct Worker {
    sweeper: Sweeper,
    conntrack: conntrack::Table,
    metrics: Arc<Metrics>,
    late: LateReplies,
    pace: Pace,
    next_tcp_turn: Instant,
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default()
}

impl Worker {
    pub fn new(sweeper: Sweeper, conntrack: conntrack::Table, metrics: Arc<Metrics>) -> Self {
        let now = Instant::now();
        Self { sweeper, conntrack, metrics, late: LateReplies::default(), pace: Pace::new(now), next_tcp_turn: now }
    }

    pub fn run(mut self) {
        loop {
            let (sweeps, started, cpu) = (self.wait_for_work(), Instant::now(), cpu_time());
            if self.late.is_due() {
                self.late.look(&mut self.conntrack);
            }
            for (family, protocol, due) in sweeps {
                if let Err(error) = self.sweep(family, protocol, &due) {
                    warn!(%family, %protocol, %error, "cannot clear stale conntrack entries; trying again");
                    self.sweeper.state.lock().agendas[family].retry(due);
                    std::thread::sleep(RETRY_DELAY);
                }
            }
            self.pace.worked(started, cpu_time().saturating_sub(cpu));
        }
    }

    /// Changes that come during a rest share the next sweep.
    fn wait_for_work(&mut self) -> Vec<(Family, Protocol, Due)> {
        let mut state = self.sweeper.state.lock();
        state.is_sweeping = false;
        self.sweeper.changed.notify_all();
        loop {
            let (now, agendas) = (Instant::now(), Family::ALL.map(|family| &state.agendas[family]));
            let udp = agendas.iter().any(|it| it.has_udp()).then_some(now);
            let tcp = agendas.iter().any(|it| it.has_tcp()).then_some(self.next_tcp_turn);
            let rested = now + if state.is_finishing { Duration::ZERO } else { self.pace.rest(now) };
            match [udp, tcp, self.late.next_look].into_iter().flatten().min().map(|due| due.max(rested)) {
                None => self.sweeper.changed.wait(&mut state),
                Some(due) if due > now => _ = self.sweeper.changed.wait_until(&mut state, due),
                Some(_) => {
                    let mut sweeps = Vec::from(Family::ALL.map(|it| (it, Protocol::Udp, state.agendas[it].take_udp())));
                    if tcp.is_some_and(|turn| turn <= now) {
                        sweeps.extend(Family::ALL.map(|it| (it, Protocol::Tcp, state.agendas[it].take_tcp())));
                        self.next_tcp_turn = now + TCP_PERIOD;
                    }
                    sweeps.retain(|(.., due)| !due.is_empty());
                    state.is_sweeping = true;
                    return sweeps;
                }
            }
        }
    }

    fn sweep(&mut self, family: Family, protocol: Protocol, due: &Due) -> Result<(), conntrack::Error> {
        let (started, mut deleted, mut busy) = (Instant::now(), 0, BusyFlows::default());
        for filter in due.filters(family, protocol) {
            deleted += self.conntrack.judge(&filter, |found| {
                let (destination, server) = (found.destination, found.server);
                let flow = Flow { protocol, destination, server, is_unanswered: !found.answered, masqueraded_as: None };
                // Each flow is judged by the table as it is now, which may be newer than this sweep.
                let table = self.sweeper.tables[family].read();
                let key = table.keys_at(destination, protocol).find(|key| due.has(key));
                let Some(key) = key.filter(|_| table.fate(&flow) == Fate::Forget) else {
                    return conntrack::Fate::Stays;
                };
                drop(table);
                if protocol == Protocol::Tcp && self.sweeper.state.lock().agendas[family].puts_off(key, server) {
                    return conntrack::Fate::Stays;
                }
                self.late.deleting(found);
                if busy.admits(found) { conntrack::Fate::DeletedButAnswered } else { conntrack::Fate::Deleted }
            })?;
        }
        self.metrics.swept(family, protocol, deleted, started.elapsed());
        debug!(%family, %protocol, deleted, "swept conntrack");
        Ok(())
    }
}
