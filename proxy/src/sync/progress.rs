//! Tells health, the metrics, the history and the log how a lane is getting on.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use model::{Change, Family, Name};
use reports::history::Kind;
use tracing::{debug, error, info, warn};

use crate::health::{FamilyHealth, Health};
use crate::history::History;
use crate::metrics::{self, Metrics};
use crate::stages::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Round {
    /// Of changes alone.
    Partial,
    /// With a read-back.
    Full,
}

/// Measures a round for the metrics. Nothing is decided by it.
#[derive(Clone, Copy)]
pub struct Stopwatch(Round, Instant);

impl Stopwatch {
    pub fn after(self, earlier_work: Duration) -> Self {
        Self(self.0, self.1.checked_sub(earlier_work).unwrap_or(self.1))
    }
}

pub struct Progress {
    family: Family,
    health: Arc<Health>,
    metrics: Arc<Metrics>,
    history: Arc<History>,
    state: FamilyHealth,
    /// Whether the audit under way is for damage that is certain.
    pub is_repairing: bool,
    /// The last round that wrote the rules, until every stage has caught up with it.
    unreported: Option<(Stopwatch, usize)>,
    /// How many rounds have written the rules.
    pub rounds: u64,
    /// All, and those that drop for want of a local endpoint: at the cluster IP, and elsewhere.
    ports: [i64; 3],
    trigger_times: HashMap<Name, Timestamp>,
}

impl Progress {
    pub fn new(family: Family, health: Arc<Health>, metrics: Arc<Metrics>, history: Arc<History>) -> Self {
        metrics.start_at_zero(family);
        let (state, is_repairing, unreported, rounds, ports, trigger_times) = Default::default();
        Self { family, health, metrics, history, state, is_repairing, unreported, rounds, ports, trigger_times }
    }

    /// Notes when the change behind a slice's update happened.
    pub fn triggered(&mut self, slice: &Name, time: Timestamp) {
        self.trigger_times.entry(slice.clone()).or_insert(time);
    }

    pub fn queued(&mut self, since: Instant) {
        self.metrics.last_queued.get_or_create(&self.labels()).set(Timestamp::now().as_duration().as_secs_f64());
        self.behind(since);
    }

    pub fn behind(&mut self, since: Instant) {
        if self.state.waiting_since.is_none_or(|known| since < known) {
            self.state.waiting_since = Some(since);
            self.health.set(self.family, self.state.clone());
        }
    }

    /// Keeps count of what is in the table. The gauges follow once the stages have it.
    pub fn planned(&mut self, changes: &[Change]) {
        for (port, by) in changes.iter().flat_map(|it| [(&it.old, -1), (&it.new, 1)]) {
            let counts = port.as_ref().map_or([false; 3], |port| [true, port.drops(true), port.drops(false)]);
            self.ports.iter_mut().zip(counts).for_each(|(total, counts)| *total += by * i64::from(counts));
        }
    }

    pub fn begin(&self, round: Round) -> Stopwatch {
        Stopwatch(round, Instant::now())
    }

    pub fn ended(&mut self, Stopwatch(round, started): Stopwatch) {
        let metrics = &self.metrics;
        let of_kind = if round == Round::Full { &metrics.full_sync_duration } else { &metrics.partial_sync_duration };
        for histogram in [of_kind, &metrics.sync_duration] {
            histogram.get_or_create(&self.labels()).observe(started.elapsed().as_secs_f64());
        }
        self.rounds += 1;
    }

    /// The rules have been written for this many ports.
    pub fn synced(&mut self, stopwatch: Stopwatch, ports: usize) {
        self.ended(stopwatch);
        self.unreported = Some((stopwatch, ports));
        debug!(family = %self.family, ports, round = ?stopwatch.0, took = ?stopwatch.1.elapsed(), "synced");
    }

    pub fn read_back(&self, took: Duration) {
        self.metrics.read_back_duration.get_or_create(&self.labels()).observe(took.as_secs_f64());
    }

    /// Every stage has all that is in the table. Further changes may have been waiting since `waiting_since`.
    pub fn caught_up(&mut self, waiting_since: Option<Instant>) {
        let (family, labels, before) = (self.family, self.labels(), self.state.clone());
        if let Some((Stopwatch(_, started), service_ports)) = self.unreported.take() {
            let now = Timestamp::now();
            if self.state.last_sync.replace(now).is_none() {
                info!(%family, service_ports, took = ?started.elapsed(), "the rules are in place");
                let message =
                    format!("the agent started, and the {family} rules are in place; nothing earlier is known");
                self.history.record(Kind::Start, None, &message);
            }
            self.metrics.last_sync.get_or_create(&labels).set(now.as_duration().as_secs_f64());
            self.metrics.service_ports.get_or_create(&labels).set(self.ports[0]);
            for (policy, count) in [("internal", self.ports[1]), ("external", self.ports[2])] {
                self.metrics.no_local_endpoints.get_or_create(&[labels[0], ("traffic_policy", policy)]).set(count);
            }
            for time in self.trigger_times.values().filter(|_| waiting_since.is_none()) {
                let seconds = now.duration_since(*time).as_secs_f64().max(0.0);
                self.metrics.programming_duration.get_or_create(&labels).observe(seconds);
            }
        }
        if waiting_since.is_none() {
            self.trigger_times.clear();
        }
        if self.state.failure.take().is_some() && before.last_sync.is_some() {
            info!(%family, "the rules are up to date again");
            self.history.record(Kind::Recovery, None, &format!("the {family} rules are up to date again"));
        }
        self.state.waiting_since = waiting_since;
        if self.state != before {
            self.health.set(family, self.state.clone());
        }
    }

    pub fn repaired(&self, in_a_row: u32, damage: &[String], writer: Option<&str>) {
        let (family, damage) = (self.family, damage.join("; "));
        self.metrics.repairs.get_or_create(&self.labels()).inc();
        warn!(%family, in_a_row, damage, writer, "another program changed the rules; repaired");
        let writer = writer.map_or("another program".into(), |name| format!("the program {name:?}"));
        let details = if damage.is_empty() { damage } else { format!(" ({damage})") };
        self.history.record(Kind::Repair, None, &format!("{writer} changed the {family} rules; repaired{details}"));
    }

    pub fn failed(&mut self, what: &str, error: &Error, round: Round, retry_in: Duration, now: Instant) {
        self.state.failure = Some(error.to_string());
        self.state.waiting_since.get_or_insert(now);
        self.health.set(self.family, self.state.clone());
        self.metrics.sync_failed(self.family, round == Round::Partial);
        self.history.record(Kind::FailedWrite, None, &format!("{}: {what}: {error}", self.family));
        error!(family = %self.family, error = error.to_string(), ?retry_in, "{what}");
    }

    /// The rules cannot be written, and no Service needs them.
    pub fn excused(&mut self, error: &Error, is_first: bool) {
        if is_first {
            warn!(error = error.to_string(), "cannot write {} rules; no Service needs them yet", self.family);
        }
        self.state = FamilyHealth { last_sync: Some(Timestamp::now()), ..FamilyHealth::default() };
        self.health.set(self.family, self.state.clone());
    }

    fn labels(&self) -> [(&'static str, &'static str); 1] {
        metrics::of(self.family)
    }
}
