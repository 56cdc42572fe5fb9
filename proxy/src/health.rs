//! Whether the proxy is keeping up, as `/healthz` and `/livez` report it.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use model::Family;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::Notify;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Probe {
    Livez,
    /// Also fails on a node that load balancers should drain.
    Healthz,
}

/// What keeps rules that are in place from deciding where packets go.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    OtherProxy,
    NoGate,
}

/// Who holds the node while an agent stands by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rival {
    Fairlead,
    KubeProxy,
}

impl Rival {
    pub fn name(self) -> &'static str {
        if self == Self::Fairlead { "another Fairlead" } else { "kube-proxy" }
    }
}

pub struct Health {
    /// A change that has waited this long makes its family unhealthy.
    limit: Duration,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    families: BTreeMap<Family, FamilyHealth>,
    /// When each message in the inbox was sent, the oldest first. It may hold a change for either family.
    receipts: VecDeque<Instant>,
    eligible: bool,
    has_listed: bool,
    rival: Option<Rival>,
    obstacles: BTreeMap<Obstacle, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FamilyHealth {
    pub last_sync: Option<Timestamp>,
    /// Since when the kernel has lacked something that it should have.
    pub waiting_since: Option<Instant>,
    /// Why, if something has failed.
    pub failure: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    last_updated: Timestamp,
    current_time: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    node_eligible: Option<bool>,
    healthy: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    status: BTreeMap<&'static str, FamilyReport>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FamilyReport {
    last_updated: Timestamp,
    healthy: bool,
}

impl Health {
    pub fn new(sync_period: Duration) -> Self {
        Self { limit: sync_period.saturating_mul(2), state: Mutex::default(), changed: Notify::new() }
    }

    pub fn received(&self, now: Instant) {
        self.state.lock().receipts.push_back(now);
    }

    pub fn take_receipt_back(&self) {
        self.state.lock().receipts.pop_back();
    }

    pub fn oldest_receipt(&self) -> Option<Instant> {
        self.state.lock().receipts.front().copied()
    }

    pub fn forget_receipts(&self, count: usize) {
        self.state.lock().receipts.drain(..count);
    }

    pub fn set(&self, family: Family, health: FamilyHealth) {
        self.state.lock().families.insert(family, health);
        self.changed.notify_waiters();
    }

    /// `waiting_since` covers the inbox too.
    pub fn of(&self, family: Family) -> FamilyHealth {
        let state = self.state.lock();
        let health = state.families.get(&family).cloned().unwrap_or_default();
        FamilyHealth {
            waiting_since: health.waiting_since.into_iter().chain(state.receipts.front().copied()).min(),
            ..health
        }
    }

    /// Every kind of object has been listed. `eligible` is whether load balancers should send traffic to this node.
    pub fn listed(&self, eligible: bool) {
        let state = &mut *self.state.lock();
        (state.has_listed, state.eligible) = (true, eligible);
    }

    /// Returns the one before.
    pub fn set_rival(&self, rival: Option<Rival>) -> Option<Rival> {
        std::mem::replace(&mut self.state.lock().rival, rival)
    }

    pub fn is_healthy(&self, now: Instant) -> bool {
        let state = self.state.lock();
        self.keeps_up(state.receipts.front(), now)
            && state.families.values().all(|family| self.keeps_up(family.waiting_since.as_ref(), now))
    }

    /// Waits until at least one of `families` has had its first sync, and returns those that have.
    pub async fn first_sync(&self, families: &[Family]) -> Vec<Family> {
        loop {
            let changed = self.changed.notified();
            let synced = Vec::from_iter(families.iter().copied().filter(|it| self.of(*it).last_sync.is_some()));
            if !synced.is_empty() {
                return synced;
            }
            changed.await;
        }
    }

    /// Without a `reason`, the obstacle is gone.
    pub fn set_obstacle(&self, obstacle: Obstacle, reason: Option<String>) {
        let obstacles = &mut self.state.lock().obstacles;
        obstacles.remove(&obstacle);
        obstacles.extend(reason.map(|reason| (obstacle, reason)));
    }

    pub fn why_not_ready(&self) -> Option<String> {
        let State { families, obstacles, .. } = &*self.state.lock();
        if families.is_empty() || families.values().any(|progress| progress.last_sync.is_none()) {
            return Some("the first sync has not finished".into());
        }
        obstacles.values().next().cloned()
    }

    /// As [`Self::why_not_ready`], but an agent that could take over from another Fairlead at once passes too.
    pub fn why_not_fit(&self) -> Option<String> {
        let standing = {
            let state = self.state.lock();
            state.rival.map(|rival| (rival, state.has_listed))
        };
        match standing {
            None => self.why_not_ready(),
            Some((Rival::Fairlead, true)) => None,
            Some((Rival::Fairlead, false)) => Some("the Services have not been listed yet".into()),
            Some((Rival::KubeProxy, _)) => Some("kube-proxy serves this node".into()),
        }
    }

    /// Whether the probe passes, and the body that kube-proxy would send.
    pub fn answer(&self, probe: Probe) -> (bool, String) {
        let state = self.state.lock();
        let (now, instant) = (Timestamp::now(), Instant::now());
        let is_inbox_moving = self.keeps_up(state.receipts.front(), instant);
        let report = |progress: &FamilyHealth| FamilyReport {
            last_updated: progress.last_sync.unwrap_or_default(),
            healthy: is_inbox_moving && self.keeps_up(progress.waiting_since.as_ref(), instant),
        };
        let status: BTreeMap<_, _> = state.families.iter().map(|(family, it)| (family.name(), report(it))).collect();
        let healthy = is_inbox_moving && status.values().all(|family| family.healthy);
        let node_eligible = (probe == Probe::Healthz).then_some(state.eligible);
        let passes = healthy && node_eligible != Some(false);
        let newest = status.values().map(|family| family.last_updated).max().unwrap_or_default();
        let report = Report {
            last_updated: if passes { now } else { newest },
            current_time: now,
            node_eligible,
            healthy,
            status,
        };
        (passes, serde_json::to_string(&report).unwrap_or_default())
    }

    fn keeps_up(&self, waiting_since: Option<&Instant>, now: Instant) -> bool {
        waiting_since.is_none_or(|since| now - *since < self.limit)
    }
}
