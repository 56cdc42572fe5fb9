//! Direct return: which node takes each client of a Service port. docs/direct-return.md has the rules.

mod memory;
mod planner;
mod rendezvous;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};

pub use self::memory::Observation;
pub(crate) use self::memory::{Affected, Observations};
pub(crate) use self::planner::{DirectPlanner, Planned};
use crate::balance::Key;
use crate::{Family, Frontend, FrontendKind, ServicePort};

/// Known only to those who may read the Node.
pub type TunnelKey = [u8; 12];

/// One end of the tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Peer {
    pub address: IpAddr,
    pub key: TunnelKey,
}

/// This node's end, as one family's packets use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tunnel {
    pub port: u16,
    /// Its address is of IPv4 if the Node has one, whatever the packets' family.
    pub own: Peer,
    /// The Node's address in the packets' family.
    pub address: IpAddr,
    /// Of the interface that has `own`'s address.
    pub mtu: u32,
}

/// The interface that has the address of this node's end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uplink {
    pub name: String,
    pub mtu: u32,
}

/// What probes have shown of a peer, for one Service port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reach {
    #[default]
    Unknown,
    Direct,
    /// It has only just ceased to answer, and may still have connections.
    Lost,
    Silent,
    /// It answers, but not from the Service's address.
    RepliesDropped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Here,
    Peer(Peer, Reach),
    /// It is no Node, or has no address for the tunnel.
    Unaddressed,
}

/// A node on which the port has endpoints, ready or not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackendNode {
    pub name: Box<str>,
    pub place: Place,
    /// Those that get new flows.
    pub backends: Box<[SocketAddr]>,
}

/// Where the new flows of a row go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum First {
    Here,
    Peer(Peer),
    /// To a backend of a node that the tunnel does not reach, masqueraded.
    Nat(SocketAddr),
}

/// Positions in [`Direct::nodes`], and in [`Direct::listed`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Row {
    first: Option<u16>,
    backend: Option<u32>,
    start: Option<u16>,
    next: Option<u16>,
}

/// How a port's load balancer addresses and external IPs serve clients from outside.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Direct {
    /// Whether the client's port is hashed beside its address.
    pub with_port: bool,
    /// New flows go by the frontend's routes, while connections that began direct are still looked for.
    pub is_draining: bool,
    /// Whether this node has, or may get, connections that other nodes are to send it.
    pub takes_part: bool,
    /// By name.
    pub nodes: Box<[BackendNode]>,
    /// Peers that have lost their last endpoint a moment ago. It may be on its way to another slice.
    pub departed: Box<[Peer]>,
    /// Every endpoint, sorted, and whether it is on this node.
    pub listed: Box<[(SocketAddr, bool)]>,
    rows: Box<[Row]>,
}

impl Direct {
    /// Nodes of different releases must agree on these.
    pub const ROWS: usize = 1024;
    pub const SEED: u32 = 0x4469_7265;

    pub fn row_of(&self, client: SocketAddr) -> usize {
        let [high, low] = client.port().to_be_bytes();
        Key::new(client.ip(), self.with_port.then_some([high, low, 0, 0])).below(Self::ROWS as u32, Self::SEED) as usize
    }

    /// `None` while no node is known to serve.
    pub fn node(&self, row: usize) -> Option<&BackendNode> {
        Some(&self.nodes[usize::from(self.rows[row].first?)])
    }

    pub fn first(&self, row: usize) -> Option<First> {
        Some(match self.node(row)?.place {
            Place::Here => First::Here,
            Place::Peer(peer, Reach::Direct) => First::Peer(peer),
            _ => First::Nat(self.listed[self.rows[row].backend? as usize].0),
        })
    }

    /// Where the search for a connection begins, once the first node has not known it.
    pub fn start(&self, row: usize) -> Option<Peer> {
        self.peer(self.rows[row].start?)
    }

    /// Where that search goes on from this node. All nodes agree on the order, so it never comes back.
    pub fn next(&self, row: usize) -> Option<Peer> {
        self.peer(self.rows[row].next?)
    }

    fn peer(&self, node: u16) -> Option<Peer> {
        if let Place::Peer(peer, _) = self.nodes[usize::from(node)].place { Some(peer) } else { None }
    }

    pub fn peers(&self) -> impl Iterator<Item = (Peer, Reach)> {
        self.nodes
            .iter()
            .filter_map(|it| if let Place::Peer(peer, reach) = it.place { Some((peer, reach)) } else { None })
    }

    /// Whether the search may pass over a node that has the connection, so that its failure proves nothing.
    pub fn is_in_doubt(&self) -> bool {
        !self.departed.is_empty() || self.peers().any(|(_, reach)| matches!(reach, Reach::Unknown | Reach::Lost))
    }

    /// Whether no new flow leaves state on a node other than its backend's.
    pub fn is_stateless(&self) -> bool {
        !self.is_draining && (0..Self::ROWS).all(|row| matches!(self.first(row), Some(First::Here | First::Peer(_))))
    }

    pub fn lists(&self, backend: SocketAddr) -> bool {
        self.listed.binary_search_by_key(&backend, |it| it.0).is_ok()
    }
}

impl Tunnel {
    /// The longest packet that crosses it in one piece.
    pub fn inner_mtu(&self) -> u32 {
        self.mtu.saturating_sub(Family::of(self.own.address).pick(50, 70))
    }
}

impl FrontendKind {
    /// A NodePort's address dies with its node.
    pub(crate) fn can_be_direct(self) -> bool {
        matches!(self, Self::LoadBalancer | Self::ExternalIp)
    }
}

impl ServicePort {
    pub fn direct_at(&self, frontend: &Frontend) -> Option<&Direct> {
        self.direct.as_deref().filter(|_| frontend.kind.can_be_direct())
    }

    /// A port that has [`Self::direct`] has at least one.
    pub fn direct_frontends(&self) -> impl Iterator<Item = SocketAddr> {
        let direct = self.frontends.iter().filter(|it| self.direct_at(it).is_some());
        direct.filter_map(|it| Some(SocketAddr::new(it.key.address?, it.key.port)))
    }
}
