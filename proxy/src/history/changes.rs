//! Puts the model's changes into words.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use model::objects::Slice;
use model::{Change, Delta, Family, Model, Name, Pool, ServicePort, State};
use reports::explain::Names;
use reports::history::Kind;
use reports::table::{counted, some_of};

use super::History;

/// Of the backends that one change moves in one way. The rest are counted.
const MAX_NAMED: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Move {
    Went,
    Ejected,
    Readmitted,
    Came,
}

impl History {
    pub fn record_changes(&self, model: &Model, delta: &Delta) {
        let mut former = HashMap::<&Name, Vec<&Arc<Slice>>>::new();
        delta.former_slices.iter().for_each(|slice| former.entry(&slice.service).or_default().push(slice));
        let all = Family::ALL.map(|family| &delta.changes[family]);
        for changes in all.iter().flat_map(|it| it.chunk_by(|left, right| left.id.service == right.id.service)) {
            let service = &changes[0].id.service;
            self.record_frontends(service, changes);
            self.record_backends(model, former.get(service).map_or(&[], Vec::as_slice), changes);
        }
    }

    fn record_frontends(&self, service: &Name, changes: &[Change]) {
        let keys = |of: fn(&Change) -> &Option<Arc<ServicePort>>| {
            BTreeSet::from_iter(changes.iter().flat_map(of).flat_map(|port| &port.frontends).map(|it| it.key))
        };
        let (old, new) = (keys(|it| &it.old), keys(|it| &it.new));
        for (from, to, verb) in [(&old, &new, "went"), (&new, &old, "came")] {
            if !from.is_subset(to) {
                self.record(Kind::Frontend, Some(service), &format!("{} {verb}", some_of(from.difference(to))));
            }
        }
        let mut pairs = changes.iter().filter_map(|it| it.old.as_ref().zip(it.new.as_ref()));
        let ranges = |port: &'_ ServicePort| port.frontends.iter().find_map(|it| it.allowed_sources.clone());
        if old == new && pairs.clone().any(|(old, new)| ranges(old) != ranges(new)) {
            self.record(Kind::Frontend, Some(service), "the source ranges changed");
        }
        if pairs.clone().any(|(old, new)| old.affinity_seconds != new.affinity_seconds) {
            self.record(Kind::Frontend, Some(service), "the session affinity changed");
        }
        if let Some((_, new)) = pairs.clone().find(|(old, new)| old.pool.algorithm() != new.pool.algorithm()) {
            self.record(
                Kind::Frontend,
                Some(service),
                &format!("the algorithm is now {}", new.pool.algorithm().name()),
            );
        }
        if let Some((_, new)) = pairs.find(|(old, new)| old.pool.asked_shares() != new.pool.asked_shares()) {
            let shares = new.pool.asked_shares().map_or("none".into(), ToString::to_string);
            self.record(Kind::Frontend, Some(service), &format!("the shares are now {shares}"));
        }
    }

    /// A pod that serves several ports gets one entry.
    fn record_backends(&self, model: &Model, former: &[&Arc<Slice>], changes: &[Change]) {
        let (service, mut moved) = (&changes[0].id.service, BTreeMap::<Move, BTreeMap<IpAddr, BTreeSet<u16>>>::new());
        for (how, backend) in changes.iter().flat_map(moves) {
            moved.entry(how).or_default().entry(backend.ip()).or_default().insert(backend.port());
        }
        for (how, backends) in moved {
            let (kind, verb) = match how {
                Move::Went => (Kind::Endpoint, "went"),
                Move::Came => (Kind::Endpoint, "came"),
                Move::Ejected => (Kind::Ejection, "was ejected, as its connects fail"),
                Move::Readmitted => (Kind::Ejection, "is let back in"),
            };
            for (address, ports) in backends.iter().take(MAX_NAMED) {
                let find = |slice: &Arc<Slice>| {
                    let at = slice.endpoints.binary_search_by_key(address, |it| it.address).ok()?;
                    Some((slice.endpoints[at].clone(), Names::from(slice.roster.get(at))))
                };
                let now = model.slices_of(service).find_map(find);
                let why = match &now {
                    _ if how != Move::Went => "",
                    None => ": it left the slices",
                    Some((endpoint, _)) if endpoint.terminating => ": it is terminating",
                    Some((endpoint, _)) if !endpoint.ready => ": it is not ready",
                    Some(_) => ": it is listed, but no longer chosen there",
                };
                let names = now.or_else(|| former.iter().copied().find_map(find)).map(|it| it.1).unwrap_or_default();
                let place = match Vec::from_iter(ports)[..] {
                    [port] => SocketAddr::new(*address, *port).to_string(),
                    _ => format!("{address}, ports {}", some_of(ports)),
                };
                self.record(kind, Some(service), &format!("{} {verb}{why}", names.title(place)));
            }
            if backends.len() > MAX_NAMED {
                let more = counted(backends.len() - MAX_NAMED, "more backend");
                self.record(kind, Some(service), &format!("the same for {more}"));
            }
        }
    }
}

fn moves(Change { old, new, .. }: &Change) -> Vec<(Move, SocketAddr)> {
    let (none, mut found) = (Pool::default(), Vec::new());
    let [old, new] = [old, new].map(|port| port.as_ref().map_or(&none, |it| &it.pool));
    for (backend, states) in old.differences(new) {
        let how = match states {
            [Some(State::Serving(_)), Some(State::Serving(_))] => continue,
            [_, Some(State::Ejected)] => Move::Ejected,
            [Some(State::Ejected), Some(State::Serving(_))] => Move::Readmitted,
            [_, Some(State::Serving(_))] => Move::Came,
            [Some(State::Serving(_) | State::Ejected), _] => Move::Went,
            _ => continue,
        };
        found.push((how, backend));
    }
    found
}

#[cfg(test)]
mod tests {
    use model::{Update, samples};

    use super::*;

    #[test]
    fn a_large_change_names_some_backends_once_for_all_ports_and_counts_the_rest() {
        let (history, mut model) = (History::default(), Model::new(samples::settings()));
        model.apply(Update::Object(samples::service("web", [10, 96, 0, 1].into(), 2, |_| {})));
        model.settle();
        let endpoints = (1..=100).map(|last| samples::endpoint([10, 0, 0, last].into()));
        model.apply(Update::Object(samples::slice("web-1", "web", 2, endpoints)));
        let delta = model.settle();
        history.record_changes(&model, &delta);

        let messages = Vec::from_iter(history.report(None).entries.into_iter().map(|it| it.message));
        assert_eq!(messages.len(), MAX_NAMED + 1);
        assert_eq!(
            [&messages[0], &messages[8]],
            ["pod-10.0.0.1 (10.0.0.1, ports 80 and 81) came", "the same for 92 more backends"]
        );
    }
}
