//! Which endpoints of a Service port get new connections.

use std::net::SocketAddr;
use std::sync::Arc;

use super::objects::{Endpoint, Port, Slice};

/// The endpoints of one Service port, sorted by address and port, without duplicates.
pub(super) struct Candidates<'a>(Vec<(SocketAddr, &'a Endpoint)>);

impl<'a> Candidates<'a> {
    pub fn gather(slices: &'a [Arc<Slice>], port: &Port) -> Self {
        let mut found = Vec::new();
        for slice in slices {
            let named = &slice.ports[slice.ports.partition_point(|it| it.name < port.name)..];
            for target in named.iter().take_while(|it| it.name == port.name).filter(|it| it.protocol == port.protocol) {
                found.extend(slice.endpoints.iter().map(|it| (SocketAddr::new(it.address, target.number), it)));
            }
        }
        // Of twins the liveliest stays, so a dying pod never hides the new owner of its address.
        found.sort_unstable_by_key(|&(backend, it)| (backend, it.terminating, !it.ready, !it.serving, !it.local, it));
        found.dedup_by_key(|(backend, _)| *backend);
        Self(found)
    }

    /// Ready endpoints that pass the hints, or else every one that is serving while it terminates.
    pub fn cluster(&self, zone: Option<&str>, node_hints: bool) -> Box<[SocketAddr]> {
        let for_zone = |endpoint: &Endpoint| {
            let hints = &endpoint.zone_hints;
            (!hints.is_empty()).then(|| hints.iter().any(|hint| Some(&**hint) == zone))
        };
        self.for_this_node(node_hints)
            .or_else(|| self.hinted(for_zone))
            .unwrap_or_else(|| self.ready_or_terminating(|_| true))
    }

    pub fn for_this_node(&self, node_hints: bool) -> Option<Box<[SocketAddr]>> {
        self.hinted(|endpoint| endpoint.hinted_here.filter(|_| node_hints))
    }

    pub fn all(&self) -> impl Iterator<Item = (SocketAddr, &'a Endpoint)> {
        self.0.iter().copied()
    }

    pub fn local(&self) -> Box<[SocketAddr]> {
        self.ready_or_terminating(|endpoint| endpoint.local)
    }

    pub fn ready_and_local(&self) -> Box<[SocketAddr]> {
        self.select(|endpoint| endpoint.ready && endpoint.local)
    }

    /// Hints count only if every ready endpoint has them and some point here.
    fn hinted(&self, points_here: impl Fn(&Endpoint) -> Option<bool>) -> Option<Box<[SocketAddr]>> {
        if self.0.iter().any(|(_, endpoint)| endpoint.ready && points_here(endpoint).is_none()) {
            return None;
        }
        Some(self.select(|endpoint| endpoint.ready && points_here(endpoint) == Some(true)))
            .filter(|chosen| !chosen.is_empty())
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
        self.0.iter().filter(|(_, endpoint)| wanted(endpoint)).map(|(backend, _)| *backend).collect()
    }
}
