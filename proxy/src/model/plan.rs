//! What the model hands to a data plane. Nothing here names a condition, a hint or a policy.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;

use super::net::Protocol;
use super::objects::{Kind, Name};

/// Names a Service port within one address family.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PortId {
    pub service: Name,
    pub name: Arc<str>,
    pub protocol: Protocol,
}

impl fmt::Display for PortId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.name.is_empty() { "" } else { ":" };
        write!(f, "{}{separator}{}", self.service, self.name.escape_debug())
    }
}

/// The unit of proxying: one port of one Service in one family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    pub id: PortId,
    pub cluster_ip: IpAddr,
    /// No other Service port has any of these keys.
    pub frontends: Box<[Frontend]>,
    /// Indexed by [`List`]. Each is sorted, and is empty exactly when no route forwards to it.
    pub lists: [Box<[SocketAddr]>; 2],
    /// Sorted backends that get no new flows from this node but keep the UDP flows they have.
    pub draining: Box<[SocketAddr]>,
    /// For how many idle seconds a client stays with its backend.
    pub affinity_seconds: Option<u32>,
    /// Whether backends that fail should be reported, with [`super::Update::Failing`].
    pub avoids_failing: bool,
    /// Sorted backends that are left out of the lists because they fail.
    pub ejected: Box<[SocketAddr]>,
    /// A Service has one health check per family, which its first port carries.
    pub health_check: Option<HealthCheck>,
}

impl ServicePort {
    pub fn list(&self, list: List) -> &[SocketAddr] {
        &self.lists[list as usize]
    }

    /// Every backend that `frontend` can pick for some source, sorted.
    pub fn backends_of(&self, frontend: &Frontend) -> Vec<SocketAddr> {
        let lists = List::ALL.into_iter().filter(|list| frontend.routes.forwards_to(*list));
        Vec::from_iter(BTreeSet::from_iter(lists.flat_map(|list| self.list(list)).copied()))
    }

    pub fn cluster_frontend(&self) -> Option<&Frontend> {
        self.frontends.iter().find(|frontend| frontend.kind == FrontendKind::ClusterIp)
    }

    /// Whether the cluster IP, or else the other frontends, drop for want of a backend in their list.
    pub fn drops(&self, at_cluster_ip: bool) -> bool {
        self.frontends
            .iter()
            .any(|it| (it.kind == FrontendKind::ClusterIp) == at_cluster_ip && it.routes.outside == Route::Drop)
    }

    /// The lists that some route forwards to.
    pub fn used_lists(&self) -> impl Iterator<Item = List> {
        List::ALL.into_iter().filter(|list| !self.list(*list).is_empty())
    }

    /// Every backend that an existing flow may stay with. One in both lists comes twice.
    pub fn backends(&self) -> impl Iterator<Item = SocketAddr> {
        self.lists.iter().chain([&self.draining]).flatten().copied()
    }

    pub fn keeps(&self, backend: SocketAddr) -> bool {
        self.lists.iter().chain([&self.draining]).any(|list| list.binary_search(&backend).is_ok())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum List {
    Cluster,
    Local,
}

impl List {
    pub const ALL: [Self; 2] = [Self::Cluster, Self::Local];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cluster => "cluster",
            Self::Local => "local",
        }
    }
}

/// What the first packet of a connection is matched on. Address frontends are tried before NodePorts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FrontendKey {
    /// `None` is a NodePort, on the addresses that [`super::Host`] gives.
    pub address: Option<IpAddr>,
    pub protocol: Protocol,
    pub port: u16,
}

impl FrontendKey {
    pub fn at(destination: SocketAddr, protocol: Protocol) -> Self {
        Self { address: Some(destination.ip()), protocol, port: destination.port() }
    }

    pub fn node_port(port: u16, protocol: Protocol) -> Self {
        Self { address: None, protocol, port }
    }
}

impl fmt::Display for FrontendKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => write!(f, "{}/{}", SocketAddr::new(address, self.port), self.protocol),
            None => write!(f, "NodePort {}/{}", self.port, self.protocol),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FrontendKind {
    ClusterIp,
    LoadBalancer,
    ExternalIp,
    NodePort,
}

impl FrontendKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::ClusterIp => "ClusterIP",
            Self::LoadBalancer => "LoadBalancer",
            Self::ExternalIp => "ExternalIP",
            Self::NodePort => "NodePort",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frontend {
    pub key: FrontendKey,
    pub kind: FrontendKind,
    /// Sorted and disjoint. Other sources are dropped before `routes` is consulted.
    pub allowed_sources: Option<Arc<[IpNet]>>,
    pub routes: Routes,
}

impl Frontend {
    pub fn admits(&self, source: IpAddr) -> bool {
        self.allowed_sources.as_ref().is_none_or(|ranges| ranges.iter().any(|range| range.contains(&source)))
    }
}

/// Where a packet comes from. The classes are tested in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Matches the host's [`super::PodMatch`].
    Pod,
    /// Has one of this host's addresses as its source.
    Node,
    Outside,
}

impl Class {
    pub const ALL: [Self; 3] = [Self::Pod, Self::Node, Self::Outside];

    pub fn name(self) -> &'static str {
        match self {
            Self::Pod => "pod",
            Self::Node => "node",
            Self::Outside => "outside",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Routes {
    pub pod: Route,
    pub node: Route,
    pub outside: Route,
}

impl Routes {
    pub fn uniform(route: Route) -> Self {
        Self { pod: route, node: route, outside: route }
    }

    pub fn map(self, change: impl Fn(Route) -> Route) -> Self {
        Self { pod: change(self.pod), node: change(self.node), outside: change(self.outside) }
    }

    pub fn of(&self, class: Class) -> Route {
        match class {
            Class::Pod => self.pod,
            Class::Node => self.node,
            Class::Outside => self.outside,
        }
    }

    /// The shortest sequence of tests that gives these routes. The last one, for `Outside`, matches everything.
    pub fn cases(&self) -> impl Iterator<Item = (Class, Route)> + use<> {
        let node_differs = self.node != self.outside;
        let pod_differs = node_differs || self.pod != self.outside;
        let routes = *self;
        [(Class::Pod, pod_differs), (Class::Node, node_differs), (Class::Outside, true)]
            .into_iter()
            .filter_map(move |(class, needed)| needed.then_some((class, routes.of(class))))
    }

    pub fn forwards_to(&self, list: List) -> bool {
        self.cases().any(|(_, route)| route.list() == Some(list))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Route {
    /// To a backend picked evenly from `list`. A client that reaches itself is masqueraded regardless.
    Forward {
        list: List,
        masquerade: bool,
    },
    Drop,
    Reject,
    /// Rejected if the destination is one of this host's addresses, and otherwise left alone.
    RejectIfLocal,
}

impl Route {
    pub fn list(self) -> Option<List> {
        match self {
            Self::Forward { list, .. } => Some(list),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub port: u16,
    pub local_endpoints: usize,
}

/// A Service port that came, went or changed.
#[derive(Clone, Debug)]
pub struct Change {
    pub id: PortId,
    pub old: Option<Arc<ServicePort>>,
    pub new: Option<Arc<ServicePort>>,
}

/// Something an operator should know about an object. It becomes a log line, an Event and a metric.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Notice {
    pub kind: Kind,
    pub object: Name,
    pub reason: &'static str,
    pub message: String,
}

impl Notice {
    pub(super) const UNRESTRICTED_FAMILY: &str = "UnrestrictedFamily";
    pub(super) const RANGES_NOT_ENFORCED: &str = "SourceRangesNotEnforced";
    pub(super) const NODE_NOT_FOUND: &str = "NodeNotFound";
    pub(super) const NODE_WITHOUT_ADDRESS: &str = "NodeWithoutAddress";

    pub fn leaves_something_out(&self) -> bool {
        ![Self::UNRESTRICTED_FAMILY, Self::RANGES_NOT_ENFORCED, Self::NODE_NOT_FOUND, Self::NODE_WITHOUT_ADDRESS]
            .contains(&self.reason)
    }

    pub fn about_service(service: &Name, reason: &'static str, message: String) -> Self {
        Self { kind: Kind::Service, object: service.clone(), reason, message }
    }
}
