//! The changes that wait to enter a family's table.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use foldhash::{HashMap, HashSet};
use model::{Change, FrontendKey, HealthCheck, ServicePort, Table};

#[derive(Debug, Default)]
pub struct Queue {
    /// Each with when it was received, the oldest first.
    changes: Vec<(Change, Instant)>,
    /// How many of the first are known to be of different ports.
    merged: usize,
}

impl Queue {
    /// `changes` has at most one per port.
    pub fn push(&mut self, mut changes: Vec<Change>, received: Instant) {
        // A range must not be written before the declared ports that it covers.
        changes.sort_by_key(|change| change.new.as_ref().is_some_and(|port| port.is_range()));
        // A balancer must not be invited before the Service's other ports are written.
        let passes = |port: &Option<Arc<ServicePort>>| check_of(port).is_some_and(|check| check.local_endpoints > 0);
        let last = Vec::from_iter(changes.extract_if(.., |change| passes(&change.new) && !passes(&change.old)));
        changes.extend(last);
        let was_empty = self.changes.is_empty();
        self.changes.extend(changes.into_iter().map(|change| (change, received)));
        if was_empty {
            self.merged = self.changes.len();
        } else if self.changes.len() >= 2 * self.merged {
            self.merge();
        }
    }

    pub fn oldest(&self) -> Option<Instant> {
        self.changes.first().map(|(_, received)| *received)
    }

    /// Takes the changes, one per port. Those that put a Service over `budget` stay, so that it holds no other up.
    pub fn take(&mut self, table: &Table, budget: usize) -> Vec<Change> {
        self.merge();
        let (mut taken, mut spent) = (Vec::with_capacity(self.changes.len()), HashMap::default());
        let is_small = self.changes.iter().map(|(change, _)| size(change)).sum::<usize>() <= budget;
        for (change, received) in std::mem::take(&mut self.changes) {
            let spent = if is_small { &mut 0 } else { spent.entry(change.id.service.clone()).or_insert(0) };
            if *spent < budget {
                *spent += size(&change);
                taken.push(change);
            } else {
                self.changes.push((change, received));
            }
        }
        // What gives up a key or a health check's port goes no later than what takes it, and may take one in turn.
        while let Some(holders) = self.holders(table, &taken) {
            taken.extend(holders);
        }
        self.merged = self.changes.len();
        taken
    }

    fn holders(&mut self, table: &Table, taken: &[Change]) -> Option<Vec<Change>> {
        self.changes.first()?;
        let keys = taken.iter().flat_map(|change| &change.new).flat_map(|port| &port.frontends);
        let overlapped = |key: FrontendKey| table.ranges().overlapping(key).filter(move |_| key.is_range());
        let keys = keys.flat_map(|frontend| overlapped(frontend.key).chain([frontend.key]));
        let owners = keys.filter_map(|key| Some(&table.port(&key)?.id));
        let owners = HashSet::<_>::from_iter(owners);
        let check = |port: &_| check_of(port).map(|check| check.port);
        let must_go = |(change, _): &mut (Change, _)| {
            owners.contains(&change.id) || check(&change.old).is_some_and(|old| check(&change.new) != Some(old))
        };
        Some(Vec::from_iter(self.changes.extract_if(.., must_go).map(|(change, _)| change))).filter(|it| !it.is_empty())
    }

    fn merge(&mut self) {
        if self.merged < self.changes.len() {
            let (mut places, mut merged) = (HashMap::<_, usize>::default(), Vec::<(Change, Instant)>::new());
            for (change, received) in std::mem::take(&mut self.changes) {
                match places.entry(change.id.clone()) {
                    Entry::Occupied(place) => merged[*place.get()].0.new = change.new,
                    Entry::Vacant(place) => {
                        place.insert(merged.len());
                        merged.push((change, received));
                    }
                }
            }
            merged.retain(|(change, _)| change.old.is_some() || change.new.is_some());
            (self.merged, self.changes) = (merged.len(), merged);
        }
    }
}

fn check_of(port: &Option<Arc<ServicePort>>) -> Option<HealthCheck> {
    port.as_ref()?.health_check
}

/// In pairs of a frontend and a backend.
fn size(change: &Change) -> usize {
    let pairs = |port: &ServicePort| {
        port.frontends.len() * (1 + model::List::ALL.map(|it| port.pool.count(it)).iter().sum::<usize>())
    };
    change.old.iter().chain(&change.new).map(|port| pairs(port)).max().unwrap_or(0)
}
