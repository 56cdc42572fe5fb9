//! The one loop: take in updates, plan, apply, retry, repair.
//!
//! It runs on a thread of its own. Updates that arrive during a write wait in the channel and are applied together.

mod alarm;
mod lane;
mod queries;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{mpsc, watch};

use self::alarm::Alarm;
pub use self::lane::{Lane, Shared};
pub use self::queries::{Inspector, Query};
use crate::metrics::Metrics;
use crate::model::{Kind, Model, Update};
use crate::serve::events::Reporter;
use crate::serve::health::Health;

/// Bounds one round, so that a source that never pauses cannot keep changes from the kernel.
const MAX_MESSAGES_PER_ROUND: usize = 4096;

pub struct SyncLoop {
    pub model: Model,
    pub lanes: Vec<Lane>,
    pub updates: mpsc::Receiver<Vec<Update>>,
    pub queries: mpsc::Receiver<Query>,
    pub role: watch::Receiver<Role>,
    /// Readable when a program commits to nftables.
    pub bell: Option<OwnedFd>,
    pub reporter: Reporter,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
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
        let runtime = Builder::new_current_thread().enable_all().build().expect("the runtime starts");
        let mut alarm = runtime.block_on(async { Alarm::new(self.bell.take()) });
        let started = Timestamp::now();
        let mut not_before = Instant::now();
        let mut reported_all = false;
        loop {
            self.receive(&runtime, &mut alarm, started);
            let role = *self.role.borrow_and_update();
            if role == Role::Stopping {
                return self.lanes.iter_mut().for_each(Lane::stop);
            }
            if !self.model.is_complete() || Instant::now() < not_before {
                continue;
            }
            let mut delta = self.model.settle();
            self.metrics.skipped_updates.inc_by(delta.skipped);
            self.health.set_eligible(self.model.is_node_eligible());
            if role == Role::StandingBy {
                self.health.listed();
                self.lanes.iter_mut().for_each(Lane::stand_by);
                continue;
            }
            if !std::mem::replace(&mut reported_all, true) {
                delta.notices = self.model.notices().cloned().collect();
            }

            for lane in &mut self.lanes {
                lane.enqueue(&self.model, std::mem::take(&mut delta.changes[lane.family]));
            }
            let wrote =
                self.lanes.iter_mut().fold(false, |wrote, lane| lane.step(&self.model, &mut delta.notices) | wrote);
            if self.lanes.iter().all(Lane::is_up_to_date) {
                self.metrics.pending_service_changes.set(0);
                self.metrics.pending_endpoint_changes.set(0);
            }
            if wrote || !self.lanes.iter().all(Lane::is_settled) {
                alarm.stay_alert();
            }
            if wrote {
                not_before = Instant::now() + self.min_sync_period;
            }
            for notice in &delta.notices {
                let uid = self.model.service_uid(&notice.object).filter(|_| notice.kind == Kind::Service);
                self.reporter.report(notice, uid.unwrap_or_default());
            }
        }
    }

    /// Waits for updates or the alarm, and then takes all that have gathered.
    fn receive(&mut self, runtime: &Runtime, alarm: &mut Alarm, started: Timestamp) {
        let at_most = if self.min_sync_period.is_zero() { self.sync_period } else { self.min_sync_period };
        let mut messages = Vec::new();
        runtime.block_on(async {
            tokio::select! {
                1.. = self.updates.recv_many(&mut messages, MAX_MESSAGES_PER_ROUND) => {}
                Some(query) = self.queries.recv() => query(&self.model, &mut self.lanes),
                Ok(()) = self.role.changed() => {}
                () = alarm.ring(at_most) => {}
            }
        });
        for update in messages.into_iter().flatten() {
            if let Update::Object(object) = &update {
                match object.kind {
                    Kind::Service => {
                        _ = (self.metrics.service_changes.inc(), self.metrics.pending_service_changes.inc())
                    }
                    Kind::EndpointSlice => {
                        _ = (self.metrics.endpoint_changes.inc(), self.metrics.pending_endpoint_changes.inc())
                    }
                    Kind::Node | Kind::ServiceCidr => {}
                }
                if let Some((family, time)) = object.triggered.filter(|(_, time)| *time >= started) {
                    self.lanes
                        .iter_mut()
                        .filter(|lane| lane.family == family)
                        .for_each(|lane| lane.triggered(&object.name, time));
                }
            }
            self.model.apply(update);
        }
    }
}
