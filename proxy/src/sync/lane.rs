//! One address family's way to the kernel. A failure in one lane leaves the other alone.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::runtime::Handle;
use tracing::{debug, error, info, warn};

use super::alarm::DRIFT_PAUSE;
use crate::dataplane::sweep::Sweeper;
use crate::dataplane::{Account, Dataplane, Error};
use crate::metrics::{self, Metrics};
use crate::model::{Change, Family, Host, Model, Name, Notice, PortId, ServicePort};
use crate::node::held_ports::HeldPorts;
use crate::serve::health::Health;
use crate::serve::health_checks::HealthChecks;

const FIRST_RETRY: Duration = Duration::from_millis(50);
/// Repairs come at once until there have been this many in a row, each soon after the last.
const FREE_REPAIRS: u32 = 10;

/// What the lanes have in common.
#[derive(Clone)]
pub struct Shared {
    pub sweeper: Sweeper,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
    pub runtime: Handle,
    pub sync_period: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reason {
    Start,
    HostChanged,
    Failure,
    Suspicion,
}

pub struct Lane {
    pub family: Family,
    shared: Shared,
    dataplane: Box<dyn Dataplane>,
    held_ports: Option<HeldPorts>,
    health_checks: HealthChecks,
    host: Option<Host>,
    local_addresses: Vec<IpAddr>,
    /// Changes since the last success, merged to one per port. None is lost to a failed write.
    pending: HashMap<PortId, Change>,
    trigger_times: HashMap<Name, Timestamp>,
    /// Why the kernel must be read back, if it must.
    reconcile: Option<Reason>,
    failures: u32,
    retry_at: Instant,
    repairs: u32,
    last_repair: Instant,
    last_check: Instant,
    owes_a_look: bool,
    last_thorough_check: Instant,
    pub last_sync: Option<Timestamp>,
    /// Why the last sync failed, if it did.
    pub failure: Option<String>,
}

impl Lane {
    pub fn new(family: Family, shared: Shared, dataplane: Box<dyn Dataplane>, held_ports: Option<HeldPorts>) -> Self {
        let now = Instant::now();
        shared.metrics.start_at_zero(family);
        Self {
            family,
            health_checks: HealthChecks::new(shared.runtime.clone(), shared.health.clone()),
            shared,
            dataplane,
            held_ports,
            host: None,
            local_addresses: Vec::new(),
            pending: HashMap::new(),
            trigger_times: HashMap::new(),
            reconcile: Some(Reason::Start),
            failures: 0,
            retry_at: now,
            repairs: 0,
            last_repair: now,
            last_check: now,
            owes_a_look: false,
            last_thorough_check: now,
            last_sync: None,
            failure: None,
        }
    }

    /// Notes when the change behind a slice's update happened.
    pub fn triggered(&mut self, slice: &Name, time: Timestamp) {
        self.trigger_times.entry(slice.clone()).or_insert(time);
    }

    pub fn is_up_to_date(&self) -> bool {
        self.pending.is_empty() && self.reconcile.is_none()
    }

    /// Whether nothing is outstanding, not even a look for drift that came too soon after the last.
    pub fn is_settled(&self) -> bool {
        self.is_up_to_date() && !self.owes_a_look
    }

    pub fn account(&mut self, port: &ServicePort) -> Account {
        self.dataplane.account(port)
    }

    pub fn stop(&mut self) {
        self.dataplane.stop();
    }

    pub fn stand_by(&mut self) {
        self.trigger_times.clear();
    }

    pub fn enqueue(&mut self, model: &Model, changes: Vec<Change>) {
        let host = model.host(self.family);
        let is_news = !changes.is_empty() || self.host.as_ref() != Some(&host);
        if self.host.as_ref().is_some_and(|known| *known != host) {
            self.reconcile = self.reconcile.filter(|reason| *reason != Reason::Suspicion).or(Some(Reason::HostChanged));
        }
        self.host = Some(host);
        // Until the first success everything is new, also what changed while standing by.
        for change in changes.into_iter().filter(|_| self.reconcile != Some(Reason::Start)) {
            match self.pending.entry(change.id.clone()) {
                Entry::Vacant(entry) => drop(entry.insert(change)),
                Entry::Occupied(entry) if entry.get().old.is_none() && change.new.is_none() => drop(entry.remove()),
                Entry::Occupied(entry) => entry.into_mut().new = change.new,
            }
        }
        if is_news {
            self.queued();
        }
    }

    /// Does whatever is due, and returns whether that included a sync.
    pub fn step(&mut self, model: &Model, notices: &mut Vec<Notice>) -> bool {
        let thorough = self.last_thorough_check.elapsed() >= self.shared.sync_period;
        if thorough {
            self.last_thorough_check = Instant::now();
            self.held_ports.iter_mut().for_each(HeldPorts::retry);
            self.health_checks.retry(notices);
        }
        let may_repair = self.until_next_repair().is_zero();
        let may_look =
            self.reconcile.is_none() && (thorough || (may_repair && self.last_check.elapsed() >= DRIFT_PAUSE));
        self.owes_a_look = !may_look;
        if may_look {
            self.last_check = Instant::now();
            self.reconcile = self.dataplane.needs_reconcile(thorough).then_some(Reason::Suspicion);
        }
        let is_due = (self.reconcile.is_some() || !self.pending.is_empty()) && Instant::now() >= self.retry_at;
        if is_due {
            self.sync(model, notices);
        }
        if self.reconcile.is_none() {
            self.trigger_times.clear();
            if self.local_addresses != model.local_addresses() {
                self.follow_addresses(model, notices);
            }
        }
        notices.extend(self.dataplane.take_notices());
        is_due
    }

    fn sync(&mut self, model: &Model, notices: &mut Vec<Notice>) {
        let (started, family, metrics) = (Instant::now(), self.family, self.shared.metrics.clone());
        let mut changes: Vec<Change> = std::mem::take(&mut self.pending).into_values().collect();
        // Before its rules go, or the socket that holds a port would swallow datagrams that should be refused.
        self.held_ports.iter_mut().for_each(|held| held.release_old(&changes));
        let (result, histogram) = match self.reconcile {
            Some(reason) => (self.read_back(model, reason, &changes), &metrics.full_sync_duration),
            None => (self.dataplane.update(&changes), &metrics.partial_sync_duration),
        };
        for histogram in [histogram, &metrics.sync_duration] {
            histogram.get_or_create(&metrics::of(family)).observe(started.elapsed().as_secs_f64());
        }
        if let Err(error) = result {
            self.pending = changes.into_iter().map(|change| (change.id.clone(), change)).collect();
            return self.failed(&error, model);
        }

        debug!(%family, changes = changes.len(), read_back = ?self.reconcile, took = ?started.elapsed(), "synced");
        if self.reconcile == Some(Reason::Start) {
            changes =
                model.ports(family).map(|it| Change { id: it.id.clone(), old: None, new: Some(it.clone()) }).collect();
            info!(%family, service_ports = changes.len(), took = ?started.elapsed(), "the rules are in place");
        } else if self.failures > 0 {
            info!(%family, "the rules are up to date again");
        }
        if self.reconcile.take().is_some() {
            self.follow_addresses(model, notices);
        }
        self.succeeded(&changes, notices);
    }

    fn read_back(&mut self, model: &Model, reason: Reason, changes: &[Change]) -> Result<(), Error> {
        let is_repair = match reason {
            Reason::Start | Reason::HostChanged => false,
            Reason::Suspicion if changes.is_empty() => true,
            // With the changes in, whatever is still to write is another program's doing.
            Reason::Suspicion if self.failures == 0 => {
                self.dataplane.update(changes).is_ok() || self.dataplane.needs_reconcile(false)
            }
            // A write fails when what it builds on has been removed.
            Reason::Suspicion | Reason::Failure => self.dataplane.needs_reconcile(false),
        };
        let ports: Vec<_> = model.ports(self.family).cloned().collect();
        self.dataplane.set_local_addresses(model.local_addresses());
        let reconciled = self.dataplane.reconcile(&model.host(self.family), &ports)?;
        if is_repair && reconciled.wrote {
            let in_a_row = self.last_repair.elapsed() < self.shared.sync_period.saturating_mul(2);
            self.repairs = if in_a_row { self.repairs.saturating_add(1) } else { 1 };
            self.last_repair = Instant::now();
            self.shared.metrics.repairs.get_or_create(&metrics::of(self.family)).inc();
            warn!(family = %self.family, in_a_row = self.repairs, "another program changed the rules; repaired");
        }
        Ok(())
    }

    fn failed(&mut self, error: &Error, model: &Model) {
        let was_partial = self.reconcile.is_none();
        self.reconcile = self.reconcile.or(Some(Reason::Failure));
        self.failures = self.failures.saturating_add(1);
        let delay = self.back_off(self.failures).max(self.until_next_repair());
        self.retry_at = Instant::now() + delay;
        // Many nodes of IPv4 clusters have IPv6 switched on, and no means to translate it.
        if self.family == Family::V6
            && self.reconcile == Some(Reason::Start)
            && model.ports(self.family).next().is_none()
        {
            if self.failures == 1 {
                warn!(error = error.to_string(), "cannot write IPv6 rules; no Service needs them yet");
            }
            return self.shared.health.synced(self.family);
        }
        self.failure = Some(error.to_string());
        self.shared.metrics.sync_failed(self.family, was_partial);
        self.shared.health.change_is_waiting(self.family);
        error!(family = %self.family, error = error.to_string(), retry_in = ?delay, "cannot write the rules; the old ones keep serving");
    }

    fn succeeded(&mut self, changes: &[Change], notices: &mut Vec<Notice>) {
        (self.failures, self.failure, self.last_sync) = (0, None, Some(Timestamp::now()));
        self.shared.health.synced(self.family);
        // A port number may pass between a NodePort and a health check, either way, so holding comes last.
        self.health_checks.follow(changes, notices);
        self.held_ports.iter_mut().for_each(|held| held.hold_new(changes, notices));

        let (metrics, labels, now) = (&self.shared.metrics, metrics::of(self.family), Timestamp::now());
        metrics.last_sync.get_or_create(&labels).set(now.as_duration().as_secs_f64());
        let growth = |counts: &dyn Fn(&ServicePort) -> bool| {
            let count = |port: &Option<Arc<ServicePort>>| i64::from(port.as_deref().is_some_and(counts));
            changes.iter().map(|change| count(&change.new) - count(&change.old)).sum()
        };
        metrics.service_ports.get_or_create(&labels).inc_by(growth(&|_| true));
        for (policy, is_internal) in [("internal", true), ("external", false)] {
            let gauge = metrics.no_local_endpoints.get_or_create(&[labels[0], ("traffic_policy", policy)]);
            gauge.inc_by(growth(&|port| port.drops(is_internal)));
        }
        for (_, time) in self.trigger_times.drain() {
            metrics
                .programming_duration
                .get_or_create(&labels)
                .observe(now.duration_since(time).as_secs_f64().max(0.0));
        }
    }

    fn queued(&self) {
        self.shared.health.change_is_waiting(self.family);
        let now = Timestamp::now().as_duration().as_secs_f64();
        self.shared.metrics.last_queued.get_or_create(&metrics::of(self.family)).set(now);
    }

    fn follow_addresses(&mut self, model: &Model, notices: &mut Vec<Notice>) {
        self.local_addresses = model.local_addresses().to_vec();
        self.dataplane.set_local_addresses(&self.local_addresses);
        self.shared.sweeper.set_local_addresses(&model.host(self.family), &self.local_addresses);
        self.health_checks.set_addresses(model.health_check_addresses(self.family), notices);
    }

    fn until_next_repair(&self) -> Duration {
        self.back_off(self.repairs.saturating_sub(FREE_REPAIRS)).saturating_sub(self.last_repair.elapsed())
    }

    /// Doubles with each attempt, up to the sync period.
    fn back_off(&self, attempts: u32) -> Duration {
        FIRST_RETRY.saturating_mul((1 << attempts.min(20)) - 1).min(self.shared.sync_period)
    }
}
