//! What becomes of a flow that has already begun. Conntrack's sweep, the edge path and the relay all ask here.

use std::net::{IpAddr, SocketAddr};

use crate::{Protocol, ServicePort, State, Table};

/// A flow to one of the table's frontends, or to one that it has had.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub protocol: Protocol,
    /// What the client dialled.
    pub destination: SocketAddr,
    /// Where its packets really go.
    pub server: SocketAddr,
    /// Whether it is a connect that has had time to be answered, and has not been.
    pub is_unanswered: bool,
    /// The node's address that the server sees, unless netfilter chose it and so looks after it.
    pub masqueraded_as: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Keep,
    /// Its next packet begins a new flow.
    Forget,
}

impl Table {
    pub fn fate(&self, flow: &Flow) -> Fate {
        // No reply would come to an address that has left the node.
        if flow.masqueraded_as.is_some_and(|address| !self.host.is_local(address)) {
            return Fate::Forget;
        }
        let can_move = flow.protocol == Protocol::Udp || (flow.protocol == Protocol::Tcp && flow.is_unanswered);
        let is_in_place = match self.port_at(flow.destination, flow.protocol) {
            Some(port) if port.is_range() => {
                flow.server.port() == flow.destination.port() && port.keeps(SocketAddr::new(flow.server.ip(), 0))
            }
            Some(port) => port.keeps(flow.server),
            // The frontend is gone, and a flow that was never translated is not ours.
            None => flow.server == flow.destination && flow.masqueraded_as.is_none(),
        };
        if can_move && !is_in_place { Fate::Forget } else { Fate::Keep }
    }
}

impl ServicePort {
    /// Whether a flow that could move may stay with `server`.
    pub fn keeps(&self, server: SocketAddr) -> bool {
        self.pool.state(server).is_some_and(|state| state != State::Ejected)
            || self.listeners_in_use().any(|listener| listener == server)
    }

    /// Every server that it [keeps](Self::keeps).
    pub fn servers(&self) -> impl Iterator<Item = SocketAddr> {
        self.backends().chain(self.listeners_in_use())
    }

    /// Those of them that a `later` version does not keep.
    pub fn servers_lost(&self, later: &Self) -> impl Iterator<Item = SocketAddr> {
        let changed = self.pool.differences(&later.pool).into_iter();
        let backends = changed.filter(|(_, [before, _])| before.is_some_and(|it| it != State::Ejected)).map(|it| it.0);
        backends.chain(self.listeners_in_use()).filter(|server| !later.keeps(*server))
    }

    /// Its servers, without the relay's listeners.
    pub fn backends(&self) -> impl Iterator<Item = SocketAddr> {
        self.pool.all().filter(|(_, state)| *state != State::Ejected).map(|(backend, _)| backend)
    }
}
