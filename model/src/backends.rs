//! Which endpoints of a Service port get new connections.

use std::net::SocketAddr;
use std::sync::Arc;

use super::annotations::{Group, Shares};
use super::balance::percents;
use super::objects::{Endpoint, Port, Slice};

/// The group of each endpoint of each slice, for a Service with shares.
pub(super) struct Groups<'a>(Vec<Vec<Group>>, Option<&'a Shares>);

impl<'a> Groups<'a> {
    pub fn of(slices: &[Arc<Slice>], shares: Option<&'a Shares>) -> Self {
        let of_slice =
            |shares: &Shares, slice: &Slice| slice.named_endpoints().map(|it| shares.group_of(&it.1.pod)).collect();
        Self(
            shares.map_or_else(Vec::new, |shares| slices.iter().map(|slice| of_slice(shares, slice)).collect()),
            shares,
        )
    }
}

/// The endpoints of one Service port, sorted by address and port, without duplicates.
pub(super) struct Candidates<'a>(Vec<(SocketAddr, &'a Endpoint, Group)>, Option<&'a Shares>);

impl<'a> Candidates<'a> {
    pub fn gather(slices: &'a [Arc<Slice>], groups: &Groups<'a>, port: &Port) -> Self {
        let mut found = Vec::<(SocketAddr, _, _)>::with_capacity(slices.iter().map(|it| it.endpoints.len()).sum());
        for (index, slice) in slices.iter().enumerate() {
            let group = |at: usize| groups.0.get(index).map_or(0, |groups| groups[at]);
            let named = &slice.ports[slice.ports.partition_point(|it| it.name < port.name)..];
            let targets = named.iter().take_while(|it| it.name == port.name).filter(|it| it.protocol == port.protocol);
            // A range goes to every endpoint, whatever ports its slice names.
            let targets =
                targets.map(|it| it.number).filter(|_| port.number != 0).chain((port.number == 0).then_some(0));
            for target in targets {
                let candidate = |(at, it): (usize, &'a Endpoint)| (SocketAddr::new(it.address, target), it, group(at));
                found.extend(slice.endpoints.iter().enumerate().map(candidate));
            }
        }
        // Of twins the liveliest stays, so a dying pod never hides the new owner of its address.
        // Each slice is sorted already, and this sort makes use of that.
        let rank =
            |&(_, it, group): &(_, &'a Endpoint, _)| (it.terminating, !it.ready, !it.serving, !it.local, it, group);
        found.sort_by(|left, right| left.0.cmp(&right.0).then_with(|| rank(left).cmp(&rank(right))));
        found.dedup_by_key(|(backend, ..)| *backend);
        Self(found, groups.1)
    }

    /// Ready endpoints that pass the hints, or else every one that is serving while it terminates.
    pub fn cluster(&self, zone: Option<&str>, node_hints: bool, min_nearby: usize) -> Box<[SocketAddr]> {
        self.for_this_node(node_hints, min_nearby)
            .or_else(|| self.hinted(min_nearby, |endpoint| endpoint.zone_hints.name(zone)))
            .unwrap_or_else(|| self.anywhere())
    }

    /// The same, whatever the hints.
    pub fn anywhere(&self) -> Box<[SocketAddr]> {
        self.ready_or_terminating(|_| true)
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
    fn with_a_share(&self, list: Box<[SocketAddr]>) -> Box<[SocketAddr]> {
        let Some(shares) = self.1 else { return list };
        let percents = percents(shares, list.iter().map(|it| self.group(*it)));
        let chosen = Box::from_iter(list.iter().copied().filter(|it| percents[usize::from(self.group(*it))] > 0));
        if chosen.is_empty() { list } else { chosen }
    }

    pub fn local(&self) -> Box<[SocketAddr]> {
        self.ready_or_terminating(|endpoint| endpoint.local)
    }

    pub fn ready_and_local(&self) -> Box<[SocketAddr]> {
        self.select(|endpoint| endpoint.ready && endpoint.local)
    }

    /// Hints count only if every ready endpoint has them and at least `least` with a share point here.
    fn hinted(&self, least: usize, points_here: impl Fn(&Endpoint) -> Option<bool>) -> Option<Box<[SocketAddr]>> {
        if self.0.iter().any(|(_, endpoint, _)| endpoint.ready && points_here(endpoint).is_none()) {
            return None;
        }
        let mut chosen = self.select(|endpoint| endpoint.ready && points_here(endpoint) == Some(true));
        if self.1.is_some() {
            let anywhere = self.anywhere();
            chosen = self.with_a_share(chosen.into_iter().filter(|it| anywhere.binary_search(it).is_ok()).collect());
        }
        Some(chosen).filter(|chosen| chosen.len() >= least.max(1))
    }

    fn ready_or_terminating(&self, in_scope: impl Fn(&Endpoint) -> bool) -> Box<[SocketAddr]> {
        let ready = self.select(|endpoint| in_scope(endpoint) && endpoint.ready);
        let terminating = || self.select(|endpoint| in_scope(endpoint) && endpoint.serving && endpoint.terminating);
        self.with_a_share(if ready.is_empty() { terminating() } else { ready })
    }

    fn select(&self, wanted: impl Fn(&Endpoint) -> bool) -> Box<[SocketAddr]> {
        self.all().filter(|(_, endpoint)| wanted(endpoint)).map(|(backend, _)| backend).collect()
    }
}
