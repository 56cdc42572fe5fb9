//! The Services' UDP flows that the last wide dump showed, and those begun since.
//!
//! A large conntrack table cannot be dumped often. While the sweeps rest, these flows can be asked for one by one. The
//! list may lack some, so the next dump still comes.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use conntrack::Flow;

const MAX_FLOWS: usize = 1 << 20;
/// Each is judged several times a second.
const MAX_PATHS: usize = 1 << 15;

/// What was dialled, and where it leads.
pub type Path = (SocketAddr, SocketAddr);

#[derive(Default)]
pub struct KnownFlows {
    clients: HashMap<Path, Vec<(IpAddr, u16)>>,
    noted: usize,
}

impl KnownFlows {
    pub fn note(&mut self, flow: &Flow<'_>) {
        if self.noted < MAX_FLOWS && self.clients.len() < MAX_PATHS {
            self.clients
                .entry((flow.destination, flow.server))
                .or_default()
                .push((flow.client.ip(), flow.client.port()));
            self.noted += 1;
        }
    }

    pub fn paths(&self) -> impl Iterator<Item = Path> {
        self.clients.keys().copied()
    }

    /// The client and the destination of each of the path's flows.
    pub fn take(&mut self, path: Path) -> impl Iterator<Item = (SocketAddr, SocketAddr)> + use<> {
        self.clients.remove(&path).into_iter().flatten().map(move |client| (client.into(), path.0))
    }
}
