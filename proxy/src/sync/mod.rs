//! The one loop: take in updates, plan, and write. Whatever reads the kernel runs beside it.
//!
//! It has a thread of its own. Updates that arrive during a write wait in the inbox and are applied together.

mod commits;
mod features;
mod lane;
mod progress;
mod queue;
mod schedule;
#[cfg(test)]
mod tests;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use model::{Change, Kind, Model, Notice, Update};
use parking_lot::RwLock;
use tokio::sync::{mpsc, watch};

use self::commits::Commits;
use self::lane::Job;
pub use self::lane::Lane;
pub use self::progress::Progress;
use crate::events::Reporter;
use crate::health::Health;
use crate::history::History;
use crate::inbox::Inbox;
use crate::metrics::Metrics;
use crate::stages::{Error, Findings};

/// The index of a lane, the number of its read-back, and what that found.
type Ended = (usize, u64, Result<Findings, Error>);

pub struct SyncLoop {
    pub model: Arc<RwLock<Model>>,
    pub lanes: Vec<Lane>,
    pub inbox: Inbox,
    pub role: watch::Receiver<Role>,
    /// Readable when a program commits to nftables.
    pub commits: Option<OwnedFd>,
    pub reporter: Reporter,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
    pub history: Arc<History>,
    pub sync_period: Duration,
    pub min_sync_period: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Keeps the model current, but writes and binds nothing.
    StandingBy,
    Writing,
    Stopping,
}

impl SyncLoop {
    pub fn run(mut self) {
        // With a runtime of its own, a tick or a commit wakes this thread alone.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("the runtime starts");
        let mut commits = runtime.block_on(async { Commits::new(self.commits.take()) });
        let (finished, mut read_backs) = mpsc::unbounded_channel::<Ended>();
        let (started, mut not_before, mut has_begun) = (Timestamp::now(), Instant::now(), false);
        loop {
            let next_plan = self.inbox.oldest_unplanned().or(self.model.read().due_at());
            let due = self.lanes.iter().filter_map(Lane::due_at).chain(next_plan).min();
            let until_due = due.filter(|_| has_begun).map(|at| at.max(not_before) - Instant::now());
            let (mut updates, mut ended) = (Vec::new(), Vec::new());
            runtime.block_on(async {
                tokio::select! {
                    biased;
                    Ok(()) = self.role.changed() => {}
                    Some(read_back) = read_backs.recv() => ended.push(read_back),
                    Some(received) = self.inbox.receive() => updates = received,
                    has_committed = commits.next(until_due.unwrap_or(Duration::MAX).min(self.sync_period)) => {
                        self.lanes.iter_mut().filter(|_| has_committed).for_each(Lane::saw_commit);
                    }
                }
            });
            let role = *self.role.borrow_and_update();
            if role == Role::Stopping {
                return self.lanes.iter_mut().for_each(|lane| lane.stop(Instant::now()));
            }
            self.take_in(updates, Some(started).filter(|_| role == Role::Writing));
            let rounds = self.rounds();
            for (lane, number, findings) in ended {
                self.lanes[lane].read_back_ended(number, findings, Instant::now());
            }

            if role == Role::StandingBy || !self.model.read().is_complete() {
                self.stand_by();
            } else if Instant::now() >= not_before {
                let is_due = self.model.read().due_at().is_some_and(|at| at <= Instant::now());
                if !has_begun || self.inbox.oldest_unplanned().is_some() || is_due {
                    self.plan(std::mem::replace(&mut has_begun, true));
                }
                self.step(&finished);
            }
            if self.rounds() > rounds && !self.lanes.iter().any(Lane::has_more_to_write) {
                not_before = Instant::now() + self.min_sync_period;
            }
        }
    }

    fn rounds(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.progress.rounds).sum()
    }

    /// Changes that happened after `timed_from` count towards the metric of programming time.
    fn take_in(&mut self, messages: Vec<Vec<Update>>, timed_from: Option<Timestamp>) {
        let metrics = &self.metrics;
        for update in messages.into_iter().flatten() {
            if let Update::Object(object) = &update {
                match object.kind {
                    Kind::Service => _ = (metrics.service_changes.inc(), metrics.pending_service_changes.inc()),
                    Kind::EndpointSlice => _ = (metrics.endpoint_changes.inc(), metrics.pending_endpoint_changes.inc()),
                    Kind::Node | Kind::ServiceCidr => {}
                }
                if let Some((family, time)) = object.triggered
                    && let Ok(time) = Timestamp::try_from(time)
                    && timed_from.is_some_and(|from| time >= from)
                    && let Some(lane) = self.lanes.iter_mut().find(|lane| lane.family == family)
                {
                    lane.progress.triggered(&object.name, time);
                }
            }
            self.model.write().apply_and_plan_ahead(update);
        }
        if self.model.read().wants_all_nodes() {
            self.inbox.ask_for_all_nodes();
        }
    }

    /// No rules are due yet, so nothing counts as waiting.
    fn stand_by(&mut self) {
        let mut model = self.model.write();
        if model.is_complete() {
            model.set_time(Instant::now());
            self.metrics.skipped_updates.inc_by(model.settle().skipped);
            self.health.listed(model.is_node_eligible());
        }
        self.inbox.planned();
    }

    /// Hands the lanes what the updates amount to. At first that is everything, also what came while standing by.
    fn plan(&mut self, has_begun: bool) {
        self.model.write().set_time(Instant::now());
        let mut delta = self.model.write().settle();
        let (model, received) = (self.model.read(), self.inbox.oldest_unplanned().unwrap_or_else(Instant::now));
        self.metrics.skipped_updates.inc_by(delta.skipped);
        self.health.listed(model.is_node_eligible());
        if has_begun {
            self.history.record_changes(&model, &delta);
        }
        for lane in &mut self.lanes {
            let mut changes = std::mem::take(&mut delta.changes[lane.family]);
            if !has_begun {
                changes.clear();
                changes.extend(model.ports(lane.family).cloned().map(Change::addition));
            }
            lane.set_nodes(model.other_nodes(lane.family));
            lane.enqueue(model.host(lane.family), changes, received);
        }
        self.inbox.planned();
        let notices = if has_begun { delta.notices } else { model.notices().cloned().collect() };
        drop(model);
        self.report(&notices);
    }

    fn step(&mut self, finished: &mpsc::UnboundedSender<Ended>) {
        let mut notices = Vec::new();
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            if let Some(Job { number, work }) = lane.step(Instant::now()) {
                let sender = finished.clone();
                let thread = std::thread::Builder::new().name("read-back".into());
                if let Err(error) = thread.spawn(move || drop(sender.send((index, number, work())))) {
                    _ = finished.send((index, number, Err(Error::Thread(error))));
                }
            }
            notices.extend(lane.take_notices());
        }
        if self.lanes.iter().all(Lane::is_up_to_date) {
            self.metrics.pending_service_changes.set(0);
            self.metrics.pending_endpoint_changes.set(0);
        }
        self.report(&notices);
    }

    fn report(&self, notices: &[Notice]) {
        let model = self.model.read();
        for notice in notices {
            let uid = model.service_uid(&notice.object).filter(|_| notice.kind == Kind::Service);
            self.reporter.report(notice, uid.unwrap_or_default());
        }
    }
}
