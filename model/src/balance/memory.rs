//! What balancing remembers beside the objects. A Service that asks for nothing has no entry here.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Load, SlowStart};
use crate::direct::Observations;
use crate::objects::Slice;
use crate::{Algorithm, Change, Family, Name, PortId};

#[derive(Debug, Default)]
pub(crate) struct Memory {
    /// Until the time is given, every endpoint is warm.
    now: Option<Instant>,
    slow_starts: HashMap<Name, SlowStart>,
    /// The Services whose weights are rising, by when they next do.
    steps: BTreeSet<(Instant, Name)>,
    pub loads: HashMap<(PortId, Family), Load>,
    pub direct: Observations,
}

impl Memory {
    /// Returns the Services whose weights are due to rise.
    pub fn set_time(&mut self, now: Instant) -> impl Iterator<Item = &Name> {
        self.now = Some(now);
        self.steps.iter().take_while(move |(at, _)| *at <= now).map(|(_, service)| service)
    }

    pub fn next_step(&self) -> Option<Instant> {
        self.steps.first().map(|(at, _)| *at)
    }

    pub fn follow_endpoints(&mut self, service: &Name, slow_start: Option<Duration>, slices: &[(Name, Arc<Slice>)]) {
        let known = self.slow_starts.remove(service);
        known.iter().flat_map(|it| it.due_at).for_each(|at| _ = self.steps.remove(&(at, service.clone())));
        let Some((period, now)) = slow_start.zip(self.now) else { return };
        let ready = slices.iter().flat_map(|(_, slice)| &slice.endpoints).filter(|it| it.ready).map(|it| it.address);
        let ready = BTreeSet::from_iter(ready).into_iter().collect();
        let state = match known {
            Some(state) => state.follow(ready, period, now),
            None => SlowStart::new(ready),
        };
        self.steps.extend(state.due_at.map(|at| (at, service.clone())));
        self.slow_starts.insert(service.clone(), state);
    }

    /// Only while some of its endpoints are not warm.
    pub fn slow_start(&self, service: &Name) -> Option<&SlowStart> {
        self.slow_starts.get(service).filter(|it| it.due_at.is_some())
    }

    pub fn follow_ports(&mut self, family: Family, changes: &[Change]) {
        self.direct.follow_ports(family, changes);
        let counts = |port: &Option<Arc<crate::ServicePort>>| {
            port.as_ref().is_some_and(|it| it.pool.algorithm() == Algorithm::LeastConnections)
        };
        for change in changes.iter().filter(|change| counts(&change.old) && !counts(&change.new)) {
            self.loads.remove(&(change.id.clone(), family));
        }
    }
}
