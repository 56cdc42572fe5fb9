//! One address family's way from the model's changes to its stages. A failure in one lane leaves the other alone.
//!
//! A lane starts no thread and waits for nothing: it is given the time, and hands each read-back to its caller.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use model::{Change, Family, FrontendKey, Host, Notice, Table};
use parking_lot::RwLock;

use super::features::Shortfalls;
use super::progress::{Progress, Round};
use super::queue::Queue;
use super::schedule::{BackOff, DriftSchedule, Look};
use crate::stages::{Drift, Error, Findings, Purpose, ReadBack, Rules, SharedStage, Stage, Stages};

/// Below this many frontends a slow read-back has waited for a lock or a CPU, and has cost nothing to rest from.
const SMALL_TABLE: usize = 1000;

/// What is known of the rules in the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// Nothing. Changes wait until the rules have been read back.
    Unknown(Cause),
    /// That read-back is under way.
    Recovering(Cause),
    /// They are as the table says.
    InStep,
    /// The same, while a read-back checks it.
    Auditing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Cause {
    Start,
    Failure,
    /// A write failed on what another program had done.
    Damage,
}

/// A read-back, for another thread to run. Its result goes to [`Lane::read_back_ended`], with its number.
pub struct Job {
    pub number: u64,
    pub work: ReadBack,
}

/// A stage beside the rules.
struct Beside {
    stage: SharedStage,
    /// Why it must be rewritten, if it must. It gets the changes meanwhile.
    stale: Option<Cause>,
}

pub struct Lane {
    pub family: Family,
    pub progress: Progress,
    table: Arc<RwLock<Table>>,
    rules: Box<dyn Rules>,
    beside: Vec<Beside>,
    shortfalls: Shortfalls,

    queue: Queue,
    /// The host that is to enter the table, and when it was received.
    next_host: Option<(Host, Instant)>,
    /// Whether a stage has asked for a round, or the refused ports are due for a trial.
    needs_round: bool,
    needs_trial: bool,

    state: State,
    /// What the rules have reported since they were last read back.
    drift: Drift,
    /// The last read-back's number, and when it began.
    job: (u64, Instant),
    schedule: DriftSchedule,
    rules_retry: BackOff,
    beside_retry: BackOff,
    notices: Vec<Notice>,
}

impl Lane {
    pub fn new(Stages { table, rules, beside }: Stages, progress: Progress, period: Duration, now: Instant) -> Self {
        let family = table.read().host.family;
        Self {
            family,
            progress,
            shortfalls: Shortfalls::of(&*rules, &beside),
            table,
            rules,
            beside: beside.into_iter().map(|stage| Beside { stage, stale: None }).collect(),
            queue: Queue::default(),
            next_host: None,
            needs_round: false,
            needs_trial: false,
            state: State::Unknown(Cause::Start),
            drift: Drift::None,
            job: (0, now),
            schedule: DriftSchedule::new(period, now),
            rules_retry: BackOff::new(period, now),
            beside_retry: BackOff::new(period, now),
            notices: Vec::new(),
        }
    }

    pub fn enqueue(&mut self, host: Host, changes: Vec<Change>, received: Instant) {
        let since = self.next_host.take().map_or(received, |(_, since)| since);
        self.next_host = (host != *self.table.read().host).then_some((host, since));
        if !changes.is_empty() || self.next_host.is_some() || self.job.0 == 0 {
            self.queue.push(changes, received);
            self.progress.queued(self.waiting_since().unwrap_or(received));
        }
    }

    /// The rules follow them in the next round.
    pub fn set_nodes(&mut self, nodes: Arc<Vec<IpAddr>>) {
        if nodes != self.table.read().nodes {
            self.table.write().nodes = nodes;
            self.needs_round = true;
        }
    }

    /// Some program has committed to nftables.
    pub fn saw_commit(&mut self) {
        self.schedule.ask_for_look();
    }

    /// Does whatever is due.
    pub fn step(&mut self, now: Instant) -> Option<Job> {
        let job = match self.state {
            State::Unknown(cause) if now >= self.recovery_at() => self.recover(cause, now),
            State::Unknown(_) | State::Recovering(_) => None,
            State::InStep | State::Auditing => {
                self.look(now);
                if self.waiting_since().is_some() || self.needs_round || self.needs_trial {
                    self.write(now);
                }
                if self.is_in_step() && self.has_stale_stage() && now >= self.beside_retry.retry_at {
                    self.rewrite_beside(&[], now);
                }
                self.audit_at().filter(|at| now >= *at).map(|_| self.audit(now))
            }
        };
        self.publish();
        job
    }

    /// When [`Self::step`] has work, even if nothing happens until then.
    pub fn due_at(&self) -> Option<Instant> {
        match self.state {
            State::Unknown(_) => Some(self.recovery_at()),
            State::Recovering(_) => None,
            State::InStep | State::Auditing => {
                let retry = self.has_stale_stage().then_some(self.beside_retry.retry_at);
                let at_once = self.waiting_since().or(self.needs_trial.then_some(self.job.1));
                [at_once, retry, self.audit_at(), self.schedule.pending_look()].into_iter().flatten().min()
            }
        }
    }

    pub fn is_up_to_date(&self) -> bool {
        self.is_in_step() && self.waiting_since().is_none() && !self.has_stale_stage()
    }

    /// Whether the last write has left part of a large change for the next.
    pub fn has_more_to_write(&self) -> bool {
        self.is_in_step() && self.queue.oldest().is_some()
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        self.notices.extend(self.beside.iter().flat_map(|it| it.stage.lock().take_notices()));
        std::mem::take(&mut self.notices)
    }

    pub fn stop(&mut self, now: Instant) {
        let changes = Vec::from_iter(self.beside.iter().flat_map(|it| it.stage.lock().stop()));
        if !changes.is_empty() {
            let changes = self.table.write().apply(changes);
            self.each_beside(now, |stage, table| stage.prepare(table, &changes).and(stage.write(table, &changes)));
        }
    }

    fn is_in_step(&self) -> bool {
        matches!(self.state, State::InStep | State::Auditing)
    }

    fn has_stale_stage(&self) -> bool {
        self.beside.iter().any(|it| it.stale.is_some())
    }

    fn waiting_since(&self) -> Option<Instant> {
        self.queue.oldest().into_iter().chain(self.next_host.as_ref().map(|(_, since)| *since)).min()
    }

    fn recovery_at(&self) -> Instant {
        self.rules_retry.retry_at.max(self.schedule.repair_at())
    }

    fn audit_at(&self) -> Option<Instant> {
        Some(self.schedule.audit_at(self.drift).filter(|_| self.state == State::InStep)?.max(self.rules_retry.retry_at))
    }

    fn publish(&mut self) {
        let is_repairing = self.state == State::Auditing && self.progress.is_repairing;
        if self.is_in_step() && !self.has_stale_stage() && self.rules_retry.failures == 0 && !is_repairing {
            self.progress.caught_up(self.waiting_since());
        }
    }

    fn look(&mut self, now: Instant) {
        let Some(look) = self.schedule.take_look(now) else { return };
        let (table, thorough) = (self.table.read(), look == Look::Thorough);
        self.drift = self.drift.max(self.rules.look(&table, thorough));
        for Beside { stage, stale } in &mut self.beside {
            match stage.lock().look(&table, thorough) {
                Drift::None => {}
                Drift::Pending => self.needs_round = true,
                Drift::Suspected | Drift::Damaged => *stale = stale.or(Some(Cause::Damage)),
            }
        }
        self.needs_trial |= thorough && table.refused_ports().next().is_some();
    }

    /// Moves changes from the queue into the table, and has the stages beside the rules prepare for them.
    fn enter(&mut self, budget: usize, now: Instant) -> (Vec<Change>, Result<(), Error>) {
        self.progress.behind(self.waiting_since().unwrap_or(now));
        let mut changes = self.queue.take(&self.table.read(), budget);
        self.progress.planned(&changes);
        self.shortfalls.report(&changes, &mut self.notices);
        if changes.iter().any(|change| self.table.read().is_refused(&change.id)) {
            // In the next round, when the table has the change.
            self.needs_trial = true;
        } else if self.is_in_step() && self.queue.oldest().is_none() && std::mem::take(&mut self.needs_trial) {
            changes.extend(self.readmit());
        }
        self.needs_round = false;

        // The stages first: a command may hold one while it waits for a thread that reads the table.
        let mut stages = Vec::from_iter(self.beside.iter().map(|it| it.stage.lock()));
        let mut table = self.table.write();
        if let Some((host, _)) = self.next_host.take() {
            table.host = host.into();
        }
        let admitted = Vec::from_iter(stages.iter_mut().map(|stage| stage.admit(&mut table, &mut changes)));
        let changes = table.apply(changes);
        drop((table, stages));
        self.each_beside(now, |stage, table| stage.prepare(table, &changes));
        (changes, admitted.into_iter().collect())
    }

    fn write(&mut self, now: Instant) {
        let (changes, admitted) = self.enter(self.rules.largest_write(), now);
        let round = self.progress.begin(Round::Partial);
        match admitted.and_then(|()| self.rules.write(&self.table.read(), &changes)) {
            Ok(()) => {
                self.each_beside(now, |stage, table| stage.write(table, &changes));
                self.progress.synced(round, changes.len());
                // The write may have taken word of another program's off the socket, or left a stage work to do.
                self.schedule.ask_for_look();
            }
            Err(error) => {
                self.progress.ended(round);
                self.fail(Cause::Failure, &error, Round::Partial, now);
            }
        }
    }

    fn recover(&mut self, mut cause: Cause, now: Instant) -> Option<Job> {
        if cause == Cause::Failure && self.drift.max(self.rules.look(&self.table.read(), false)) >= Drift::Suspected {
            cause = Cause::Damage;
        }
        if let (_, Err(error)) = self.enter(usize::MAX, now) {
            self.fail(cause, &error, Round::Full, now);
            return None;
        }
        self.state = State::Recovering(cause);
        Some(self.read_back(Purpose::Recovery, now))
    }

    fn audit(&mut self, now: Instant) -> Job {
        self.progress.is_repairing = self.drift == Drift::Damaged;
        if self.progress.is_repairing {
            self.progress.behind(now);
        }
        self.state = State::Auditing;
        self.read_back(Purpose::Audit, now)
    }

    fn read_back(&mut self, purpose: Purpose, now: Instant) -> Job {
        (self.job, self.drift) = ((self.job.0 + 1, now), Drift::None);
        Job { number: self.job.0, work: self.rules.read_back(&self.table.read(), purpose) }
    }

    pub fn read_back_ended(&mut self, number: u64, findings: Result<Findings, Error>, now: Instant) {
        let cause = match self.state {
            State::Recovering(cause) if number == self.job.0 => cause,
            State::Auditing if number == self.job.0 => Cause::Damage,
            // A write has failed since it began.
            _ => return,
        };
        let took = now - self.job.1;
        self.schedule.read_back(now, if self.table.read().keys().len() < SMALL_TABLE { Duration::ZERO } else { took });
        self.progress.read_back(took);
        self.schedule.ask_for_look();
        match findings {
            Ok(findings) => self.repair(cause, findings, took, now),
            // Rules that cannot be read can often still be written.
            Err(error) if self.state == State::Auditing => {
                (self.state, self.drift) = (State::InStep, Drift::Damaged);
                self.progress.failed(
                    "cannot read the rules back",
                    &error,
                    Round::Full,
                    self.rules_retry.failed(now),
                    now,
                );
            }
            Err(error) => self.fail(cause, &error, Round::Full, now),
        }
        self.publish();
    }

    fn repair(&mut self, cause: Cause, findings: Findings, read_for: Duration, now: Instant) {
        let round = self.progress.begin(Round::Full).after(read_for);
        let result = self.rules.repair(&self.table.read(), findings);
        let repair = match result {
            Ok(repair) => repair,
            Err(error) => {
                self.progress.ended(round);
                if self.refuse_culprits(&error, now) {
                    self.state = State::Unknown(cause);
                } else {
                    self.fail(cause, &error, Round::Full, now);
                }
                return;
            }
        };
        let was_audit = std::mem::replace(&mut self.state, State::InStep) == State::Auditing;
        self.rules_retry.succeeded(now);
        if cause == Cause::Damage && repair.wrote {
            self.progress.repaired(self.schedule.repaired(now), &repair.damage, repair.writer.as_deref());
        }
        if repair.wrote || !was_audit {
            self.beside.iter_mut().for_each(|it| it.stale = Some(Cause::Failure));
            self.rewrite_beside(&repair.departed, now);
            self.progress.synced(round, self.table.read().ports().count());
        }
    }

    fn fail(&mut self, cause: Cause, error: &Error, round: Round, now: Instant) {
        self.state = State::Unknown(cause);
        let pause = self.rules_retry.failed(now);
        let is_needed = self.table.read().keys().len() > 0 || self.waiting_since().is_some();
        // Many nodes of IPv4 clusters have IPv6 switched on, and no means to translate it.
        if self.family == Family::V6 && cause == Cause::Start && !is_needed {
            self.progress.excused(error, self.rules_retry.failures == 1);
        } else {
            self.progress.failed("cannot write the rules; the old ones keep serving", error, round, pause, now);
        }
    }

    fn rewrite_beside(&mut self, departed: &[FrontendKey], now: Instant) {
        let (table, mut failure, mut damage) = (self.table.read(), None, Vec::new());
        for Beside { stage, stale } in self.beside.iter_mut().filter(|it| it.stale.is_some()) {
            let stage = &mut *stage.lock();
            match stage.rewrite(&table, departed) {
                Ok(()) => {
                    damage.extend((stale.take() == Some(Cause::Damage)).then(|| format!("altered: {}", stage.title())))
                }
                Err(error) => failure = Some(error),
            }
        }
        drop(table);
        if !damage.is_empty() {
            self.progress.repaired(self.schedule.repaired(now), &damage, None);
        }
        match failure {
            Some(error) => self.fail_beside(&error, now),
            None => self.beside_retry.succeeded(now),
        }
    }

    /// A stage that fails holds up neither the rules nor another stage.
    fn each_beside(&mut self, now: Instant, work: impl Fn(&mut dyn Stage, &Table) -> Result<(), Error>) {
        let (table, mut failure) = (self.table.read(), None);
        for Beside { stage, stale } in &mut self.beside {
            if let Err(error) = work(&mut *stage.lock(), &table)
                && stale.replace(Cause::Failure).is_none()
            {
                failure = Some(error);
            }
        }
        drop(table);
        failure.iter().for_each(|error| self.fail_beside(error, now));
    }

    fn fail_beside(&mut self, error: &Error, now: Instant) {
        let pause = self.beside_retry.failed(now);
        self.progress.failed("cannot write a shortcut; the rules serve in its place", error, Round::Full, pause, now);
    }

    /// Leaves out the ports that the kernel refuses, so that they do not stall the rest. Returns whether there were any.
    fn refuse_culprits(&mut self, error: &Error, now: Instant) -> bool {
        let mut ports = Vec::from_iter(self.table.read().ports().cloned());
        let (count, culprits) = (ports.len(), self.rules.culprits(&self.table.read(), &ports));
        ports.retain(|port| culprits.contains(&port.id));
        // If nothing is accepted, the fault is the node's and must show in its health.
        if ports.is_empty() || ports.len() == count {
            return false;
        }
        let changes = Vec::from_iter(ports.iter().map(|port| self.table.write().refuse(port, error.to_string())));
        for Change { id, .. } in &changes {
            let message = format!("{id} ({}) is left out, because the kernel refuses its rules: {error}", self.family);
            self.notices.push(Notice::about_service(&id.service, "RefusedByKernel", message));
        }
        self.each_beside(now, |stage, table| stage.prepare(table, &changes));
        true
    }

    /// The changes that bring back those refused ports which the kernel now takes.
    fn readmit(&mut self) -> Vec<Change> {
        let ports = Vec::from_iter(self.table.read().refused_ports().cloned());
        let culprits = self.rules.culprits(&self.table.read(), &ports);
        let accepted = ports.iter().filter(|port| !culprits.contains(&port.id));
        accepted.filter_map(|port| self.table.write().readmit(&port.id)).collect()
    }
}
