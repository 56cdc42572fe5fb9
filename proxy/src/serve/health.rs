//! Whether the proxy is keeping up, as `/healthz` and `/livez` report it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;

use crate::model::Family;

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
}

#[derive(Default)]
struct State {
    families: BTreeMap<Family, Progress>,
    eligible: bool,
    has_listed: bool,
    rival: Option<Rival>,
    obstacles: BTreeMap<Obstacle, String>,
}

#[derive(Default)]
struct Progress {
    last_sync: Option<Timestamp>,
    waiting_since: Option<Instant>,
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
        Self { limit: sync_period.saturating_mul(2), state: Mutex::default() }
    }

    pub fn change_is_waiting(&self, family: Family) {
        self.state.lock().families.entry(family).or_default().waiting_since.get_or_insert_with(Instant::now);
    }

    pub fn synced(&self, family: Family) {
        self.state.lock().families.insert(family, Progress { last_sync: Some(Timestamp::now()), waiting_since: None });
    }

    pub fn set_eligible(&self, eligible: bool) {
        self.state.lock().eligible = eligible;
    }

    /// Every kind of object has been listed.
    pub fn listed(&self) {
        self.state.lock().has_listed = true;
    }

    /// Returns the one before.
    pub fn set_rival(&self, rival: Option<Rival>) -> Option<Rival> {
        std::mem::replace(&mut self.state.lock().rival, rival)
    }

    pub fn is_healthy(&self) -> bool {
        self.state.lock().families.values().all(|progress| self.keeps_up(progress))
    }

    pub fn has_synced(&self, family: Family) -> bool {
        self.state.lock().families.get(&family).is_some_and(|progress| progress.last_sync.is_some())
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
        let now = Timestamp::now();
        let report = |progress: &Progress| FamilyReport {
            last_updated: progress.last_sync.unwrap_or_default(),
            healthy: self.keeps_up(progress),
        };
        let status: BTreeMap<_, _> = state.families.iter().map(|(family, it)| (family.name(), report(it))).collect();
        let healthy = status.values().all(|family| family.healthy);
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

    fn keeps_up(&self, progress: &Progress) -> bool {
        progress.waiting_since.is_none_or(|since| since.elapsed() < self.limit)
    }
}
