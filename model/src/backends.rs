//! Which endpoints of a Service port get new connections.

use std::net::SocketAddr;
use std::sync::Arc;

use super::annotations::{Group, Shares};
use super::balance::percents;
use super::objects::{Endpoint, Port, Slice};

/// The group of each endpoint of each slice, for a Service with shares.
#[derive(Default)]
pub(super) struct Groups(Vec<Vec<Group>>);

impl Groups {
    pub fn of(slices: &[Arc<Slice>], shares: Option<&Shares>) -> Self {
        let of_slice =
            |shares: &Shares, slice: &Slice| slice.named_endpoints().map(|it| shares.group_of(&it.1.pod)).collect();
        Self(shares.map_or_else(Vec::new, |shares| slices.iter().map(|slice| of_slice(shares, slice)).collect()))
    }
}

/// The endpoints of one Service port, sorted by address and port, without duplicates.
pub(super) struct Candidates<'a>(Vec<(SocketAddr, &'a Endpoint, Group)>);

impl<'a> Candidates<'a> {
    pub fn gather(slices: &'a [Arc<Slice>], groups: &Groups, port: &Port) -> Self {
        let mut found = Vec::new();
        for (index, slice) in slices.iter().enumerate() {
            let group = |at: usize| groups.0.get(index).map_or(0, |groups| groups[at]);
            let named = &slice.ports[slice.ports.partition_point(|it| it.name < port.name)..];
            for target in named.iter().take_while(|it| it.name == port.name).filter(|it| it.protocol == port.protocol) {
                let candidate =
                    |(at, it): (usize, &'a Endpoint)| (SocketAddr::new(it.address, target.number), it, group(at));
                found.extend(slice.endpoints.iter().enumerate().map(candidate));
            }
        }
        // Of twins the liveliest stays, so a dying pod never hides the new owner of its address.
        found.sort_unstable_by_key(|&(backend, it, group)| {
            (backend, it.terminating, !it.ready, !it.serving, !it.local, it, group)
        });
        found.dedup_by_key(|(backend, ..)| *backend);
        Self(found)
    }

    /// Ready endpoints that pass the hints, or else every one that is serving while it terminates.
    pub fn cluster(&self, zone: Option<&str>, node_hints: bool, min_nearby: usize) -> Box<[SocketAddr]> {
        let for_zone = |endpoint: &Endpoint| {
            let hints = &endpoint.zone_hints;
            (!hints.is_empty()).then(|| hints.iter().any(|hint| Some(&**hint) == zone))
        };
        self.for_this_node(node_hints, min_nearby)
            .or_else(|| self.hinted(min_nearby, for_zone))
            .unwrap_or_else(|| self.ready_or_terminating(|_| true))
    }

    pub fn for_this_node(&self, node_hints: bool, min_nearby: usize) -> Option<Box<[SocketAddr]>> {
        self.hinted(min_nearby, |endpoint| endpoint.hinted_here.filter(|_| node_hints))
    }

    pub fn all(&self) -> impl Iterator<Item = (SocketAddr, &'a Endpoint)> {
        self.0.iter().map(|(backend, endpoint, _)| (*backend, *endpoint))
    }

    pub fn group(&self, backend: SocketAddr) -> Group {
        self.0.binary_search_by_key(&backend, |it| it.0).map_or(0, |at| self.0[at].2)
    }

    /// Leaves out those whose share is nothing, unless that is all of them.
    pub fn with_a_share(&self, list: &[SocketAddr], shares: &Shares) -> Box<[SocketAddr]> {
        let percents = percents(shares, list.iter().map(|it| self.group(*it)));
        let chosen = Box::from_iter(list.iter().copied().filter(|it| percents[usize::from(self.group(*it))] > 0));
        if chosen.is_empty() { list.into() } else { chosen }
    }

    pub fn local(&self) -> Box<[SocketAddr]> {
        self.ready_or_terminating(|endpoint| endpoint.local)
    }

    pub fn ready_and_local(&self) -> Box<[SocketAddr]> {
        self.select(|endpoint| endpoint.ready && endpoint.local)
    }

    /// Hints count only if every ready endpoint has them and at least `least` point here.
    fn hinted(&self, least: usize, points_here: impl Fn(&Endpoint) -> Option<bool>) -> Option<Box<[SocketAddr]>> {
        if self.0.iter().any(|(_, endpoint, _)| endpoint.ready && points_here(endpoint).is_none()) {
            return None;
        }
        Some(self.select(|endpoint| endpoint.ready && points_here(endpoint) == Some(true)))
            .filter(|chosen| chosen.len() >= least.max(1))
    }

    fn ready_or_terminating(&self, in_scope: impl Fn(&Endpoint) -> bool) -> Box<[SocketAddr]> {
        let ready = self.select(|endpoint| in_scope(endpoint) && endpoint.ready);
        if ready.is_empty() {
            self.select(|endpoint| in_scope(endpoint) && endpoint.serving && endpoint.terminating)
        } else {
            ready
        }
    }

    fn select(&self, wanted: impl Fn(&Endpoint) -> bool) -> Box<[SocketAddr]> {
        self.all().filter(|(_, endpoint)| wanted(endpoint)).map(|(backend, _)| backend).collect()
    }
}
