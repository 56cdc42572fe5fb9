//! API objects reduced to what a packet could notice, so that equality means "nothing to do".

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use arcstr::ArcStr;
use ipnet::IpNet;

use super::names::{Names, Roster};
use super::net::{Family, PerFamily, Protocol};
use super::{Annotations, TunnelKey};

/// An object's namespace and name. It is a key in many tables, so it is one word.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name(ArcStr);

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self([namespace, "/", name].concat().into())
    }

    pub fn namespace(&self) -> &str {
        self.0.split_once('/').unwrap_or_default().0
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').unwrap_or_default().1
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.trim_start_matches('/').escape_debug())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    Service,
    EndpointSlice,
    Node,
    ServiceCidr,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Service, Self::EndpointSlice, Self::Node, Self::ServiceCidr];

    pub fn name(self) -> &'static str {
        match self {
            Self::Service => "Service",
            Self::EndpointSlice => "EndpointSlice",
            Self::Node => "Node",
            Self::ServiceCidr => "ServiceCIDR",
        }
    }
}

/// The state of one object.
#[derive(Clone, Debug)]
pub struct Object {
    pub kind: Kind,
    pub name: Name,
    /// What was wrong with it, each naming a field. The flawed parts are left out.
    pub flaws: Vec<String>,
    /// Reasons and messages about parts that take effect, though not as their author may think.
    pub warnings: Vec<(&'static str, String)>,
    /// When the change behind a slice's update happened, and in which family.
    pub triggered: Option<(Family, SystemTime)>,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub enum Content {
    /// Deleted, or not Fairlead's to serve.
    Absent,
    /// It exists but could not be decoded, so the last good state stands.
    Unreadable,
    Service(Arc<Service>),
    Slice(Arc<Slice>),
    Node(Arc<Node>),
    OtherNode(Arc<OtherNode>),
    ServiceCidr(Vec<IpNet>),
}

impl Object {
    pub fn deleted(kind: Kind, name: Name) -> Self {
        Self { kind, name, flaws: Vec::new(), warnings: Vec::new(), triggered: None, content: Content::Absent }
    }

    pub fn unreadable(kind: Kind, name: Name, cause: String) -> Self {
        Self { flaws: vec![cause], content: Content::Unreadable, ..Self::deleted(kind, name) }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Service {
    pub uid: Box<str>,
    pub created: Option<i64>,
    pub cluster_ips: PerFamily<Option<IpAddr>>,
    /// Sorted, as are the other lists here.
    pub ports: Arc<[Port]>,
    pub external_ips: Box<[IpAddr]>,
    pub balancer_ips: Box<[IpAddr]>,
    pub source_ranges: Box<[IpNet]>,
    /// Such a range may have been of either family, so neither counts as unrestricted.
    pub has_unreadable_range: bool,
    pub internal_local: bool,
    pub external_local: bool,
    pub health_check_port: Option<u16>,
    pub affinity_seconds: Option<u32>,
    /// `None` if it has no valid one.
    pub annotations: Option<Box<Annotations>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Port {
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub number: u16,
    pub node_port: Option<u16>,
}

impl Port {
    /// What stands for a Service's ranges of one protocol.
    pub(crate) fn of_ranges(protocol: Protocol) -> Self {
        Self { name: crate::port_ranges::PORT_NAME.into(), protocol, number: 0, node_port: None }
    }
}

#[derive(Debug, PartialEq)]
pub struct Slice {
    pub service: Name,
    pub family: Family,
    /// Sorted.
    pub ports: Arc<[Port]>,
    pub endpoints: Box<[Endpoint]>,
    pub roster: Roster,
}

impl Slice {
    pub fn named_endpoints(&self) -> impl Iterator<Item = (&Endpoint, Names)> {
        self.endpoints.iter().zip(self.roster.iter())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub address: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub local: bool,
    /// Whether its node hints name this node, if it has any.
    pub hinted_here: Option<bool>,
    pub zone_hints: ZoneHints,
}

/// One word, as most endpoints have none.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ZoneHints(Option<Box<Box<[Box<str>]>>>);

impl ZoneHints {
    pub fn new(zones: Box<[Box<str>]>) -> Self {
        Self((!zones.is_empty()).then(|| zones.into()))
    }

    /// `None` without any.
    pub fn name(&self, zone: Option<&str>) -> Option<bool> {
        self.0.as_ref().map(|zones| zones.iter().any(|it| Some(&**it) == zone))
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Node {
    pub addresses: PerFamily<Option<IpAddr>>,
    /// Every InternalIP and ExternalIP.
    pub all_addresses: Box<[IpAddr]>,
    pub has_unreadable_address: bool,
    pub pod_cidrs: PerFamily<Option<IpNet>>,
    pub zone: Option<String>,
    pub eligible: bool,
    pub tunnel_key: TunnelKey,
    /// What `spec.providerID` begins with, such as `aws`.
    pub provider: Option<String>,
}

#[derive(Debug, Default, PartialEq)]
pub struct OtherNode {
    pub addresses: PerFamily<Option<IpAddr>>,
    pub all_addresses: Box<[IpAddr]>,
    pub tunnel_key: TunnelKey,
}
