//! From a port's endpoints, and from what is known of their nodes, to its rows.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;

use super::rendezvous::{self, Contender};
use super::{BackendNode, Direct, Place, Reach, Row};
use crate::backends::Candidates;
use crate::balance::{ByGroup, percents};
use crate::frontends::Planner;
use crate::limits::MAX_DIRECT_PORTS;
use crate::objects::{Endpoint, Slice};
use crate::{Algorithm, FrontendKey, Notice, PortId, Protocol};

/// The weights of a port's endpoints add up to about this.
const WHOLE: u32 = 100_000_000;
const NAMED_NODES: usize = 3;

pub(crate) struct Planned {
    pub direct: Direct,
    /// The backends for the flows that come to this node, and each group's part of those. `None` leaves it to the
    /// node's own endpoints.
    pub local: Option<(Box<[SocketAddr]>, ByGroup<u32>)>,
}

/// One Service in one family.
pub(crate) struct DirectPlanner<'a> {
    planner: &'a Planner<'a>,
    slices: &'a [Arc<Slice>],
    node_names: OnceCell<HashMap<*const Endpoint, String>>,
    /// Why the Service is not served as it asks.
    obstacles: BTreeSet<(&'static str, String)>,
    /// The nodes that are served by NAT, by the cause.
    passed_over: BTreeMap<&'static str, BTreeSet<Box<str>>>,
}

/// The endpoints of one node: their positions in the port's list, each with its weight.
type Endpoints = Vec<(usize, u32)>;

impl<'a> DirectPlanner<'a> {
    pub fn new(planner: &'a Planner<'a>, slices: &'a [Arc<Slice>]) -> Self {
        let (node_names, obstacles, passed_over) = Default::default();
        Self { planner, slices, node_names, obstacles, passed_over }
    }

    /// `keys` are those of the port's frontends that can be direct.
    pub fn plan(
        &mut self,
        id: &PortId,
        mut keys: impl Iterator<Item = FrontendKey> + Clone,
        candidates: &Candidates<'_>,
    ) -> Option<Planned> {
        let Planner { settings, family, terms, service, memory, tunnel, .. } = *self.planner;
        keys.clone().next()?;
        let mut is_served = terms.is_direct && self.is_possible(id.protocol);
        settings.tunnel_port.ok().and(tunnel)?;
        let observed = memory.direct.of(id, family);
        let inherited = keys.find_map(|key| memory.direct.inherited_peers(&key));
        if !is_served && observed.is_none() && inherited.is_none() {
            return None;
        }

        let weights = self.weights(candidates);
        let by_node = self.by_node(candidates, &weights);
        if is_served && by_node.len() > Direct::ROWS {
            let why = format!("its endpoints are on more than {} nodes; split the Service", Direct::ROWS);
            is_served = self.refuse(Notice::DIRECT_RETURN_FALLBACK, &why);
        }
        let place = |name: &str| match self.planner.node.peer(name) {
            _ if name == settings.node_name => Place::Here,
            None => Place::Unaddressed,
            Some(peer) => Place::Peer(
                peer,
                match observed.and_then(|it| it.reach.get(&peer)) {
                    Some(reach) => *reach,
                    None if inherited.is_some_and(|it| it.contains(&peer.address)) => Reach::Direct,
                    None => Reach::Unknown,
                },
            ),
        };
        let listed = Box::from_iter(candidates.all().map(|(backend, endpoint)| (backend, endpoint.local)));
        let nodes = Box::from_iter(by_node.iter().map(|(name, own)| BackendNode {
            name: name.clone(),
            place: place(name),
            backends: own.iter().filter(|it| it.1 > 0).map(|it| listed[it.0].0).collect(),
        }));
        let endpoints = Vec::from_iter(by_node.into_values());
        let mut direct = Direct {
            with_port: service.affinity_seconds.is_none() && terms.algorithm != Algorithm::SourceHash,
            is_draining: !is_served,
            takes_part: listed.iter().any(|it| it.1) && (is_served || observed.is_none_or(|it| !it.is_drained)),
            departed: Box::default(),
            rows: Box::default(),
            nodes,
            listed,
        };
        let present = BTreeSet::from_iter(direct.peers().map(|(peer, _)| peer));
        direct.departed =
            observed.iter().flat_map(|it| it.reach.keys()).filter(|it| !present.contains(it)).copied().collect();
        let may_have_flows = |(_, reach)| matches!(reach, Reach::Unknown | Reach::Direct | Reach::Lost);
        if !is_served
            && (direct.nodes.len() > usize::from(u16::MAX)
                || !(direct.takes_part || direct.peers().any(may_have_flows)))
        {
            return None;
        }
        direct.rows = self.rows(&direct, &endpoints, id.protocol);
        let local = local_list(&direct, &weights, candidates).filter(|_| is_served && terms.shares.is_some());
        if is_served {
            self.note_fallbacks(&direct);
        }
        Some(Planned { direct, local })
    }

    fn is_possible(&mut self, protocol: Protocol) -> bool {
        let Planner { settings, family, service, memory, tunnel, .. } = *self.planner;
        let (reason, why) = match (settings.tunnel_port, &memory.direct.fault) {
            _ if service.external_local => (
                Notice::INEFFECTIVE_ANNOTATION,
                "externalTrafficPolicy is Local, which keeps each flow on its first node; set that to Cluster".into(),
            ),
            _ if protocol == Protocol::Sctp => (Notice::INEFFECTIVE_ANNOTATION, "it does not carry SCTP".into()),
            _ if service.ports.len() > MAX_DIRECT_PORTS => (
                Notice::INEFFECTIVE_ANNOTATION,
                format!("the Service has more than {MAX_DIRECT_PORTS} ports; split it"),
            ),
            _ if self.is_cut() => (
                Notice::INEFFECTIVE_ANNOTATION,
                "each node uses other endpoints of so large a Service; split it".into(),
            ),
            (Err(why), _) => (Notice::DIRECT_RETURN_FALLBACK, why.into()),
            (_, Some(fault)) => (Notice::DIRECT_RETURN_FALLBACK, fault.clone()),
            _ if tunnel.is_none() => {
                (Notice::DIRECT_RETURN_FALLBACK, format!("the Node has no {family} InternalIP or ExternalIP"))
            }
            _ => return true,
        };
        self.refuse(reason, &why)
    }

    /// Whether the slices are copies, which the limits have left only some endpoints in.
    fn is_cut(&self) -> bool {
        self.slices.first().is_some_and(|first| !self.planner.slices.iter().any(|(_, it)| Arc::ptr_eq(it, first)))
    }

    fn refuse(&mut self, reason: &'static str, why: &str) -> bool {
        let effect = if reason == Notice::DIRECT_RETURN_FALLBACK { "gives way to NAT here" } else { "has no effect" };
        self.obstacles.insert((reason, format!("fairlead/forwarding: direct {effect}, as {why}")));
        false
    }

    /// Of each endpoint, by position. Hints and slow start differ from node to node, and so do not count.
    fn weights(&self, candidates: &Candidates<'_>) -> Vec<u32> {
        let (serving, mut counts) = (candidates.anywhere(), ByGroup::<u32>::default());
        let groups = || serving.iter().map(|it| candidates.group(*it));
        groups().for_each(|group| counts[usize::from(group)] += 1);
        let percents = percents(self.planner.terms.shares.unwrap_or(&Default::default()), groups());
        let weight = |backend| match usize::from(candidates.group(backend)) {
            _ if serving.binary_search(&backend).is_err() => 0,
            _ if percents == ByGroup::default() => WHOLE / serving.len() as u32,
            group => (WHOLE / 100 * percents[group] / counts[group]).max(1),
        };
        candidates.all().map(|(backend, _)| weight(backend)).collect()
    }

    fn by_node(&self, candidates: &Candidates<'_>, weights: &[u32]) -> BTreeMap<Box<str>, Endpoints> {
        let named = || self.slices.iter().flat_map(|slice| slice.named_endpoints());
        let names = self.node_names.get_or_init(|| named().map(|(it, names)| (it as *const _, names.node)).collect());
        let mut by_node = BTreeMap::<_, Endpoints>::new();
        for (at, (_, endpoint)) in candidates.all().enumerate() {
            let name = if endpoint.local { &self.planner.settings.node_name } else { &names[&(endpoint as *const _)] };
            by_node.entry(name.as_str().into()).or_default().push((at, weights[at]));
        }
        by_node
    }

    fn rows(&self, direct: &Direct, endpoints: &[Endpoints], protocol: Protocol) -> Box<[Row]> {
        let (mut serving, mut holding) = (Vec::new(), Vec::new());
        for (node, own) in direct.nodes.iter().zip(endpoints) {
            let (contender, weight) = (Contender::named(&node.name), own.iter().map(|it| it.1).sum::<u32>());
            serving.push((contender, if matches!(node.place, Place::Peer(_, Reach::Unknown)) { 0 } else { weight }));
            // Endpoints that get no new connections may have their part of the old ones.
            holding.push((contender, weight.max(WHOLE / direct.listed.len() as u32 * own.len() as u32)));
        }
        let (mut rows, mut by_nat) = (vec![Row::default(); Direct::ROWS], BTreeMap::<_, Vec<_>>::new());
        let is_reached = |at: usize| matches!(direct.nodes[at].place, Place::Peer(_, Reach::Direct));
        let here = Contender::named(&self.planner.settings.node_name);
        for (row, first) in rendezvous::assign(&Vec::from_iter(0..Direct::ROWS), &serving).into_iter().enumerate() {
            rows[row].first = first.map(|at| at as u16);
            if let Some(at) = first.filter(|at| direct.nodes[*at].place != Place::Here && !is_reached(*at)) {
                by_nat.entry(at).or_default().push(row);
            }
            // Nothing tells a UDP flow's first packet from its others.
            if protocol == Protocol::Tcp {
                let others =
                    Vec::from_iter(rendezvous::searched(row, &holding).into_iter().filter(|at| is_reached(*at)));
                rows[row].start = others.first().map(|at| *at as u16);
                rows[row].next =
                    others.iter().find(|at| holding[**at].0.rank(row) > here.rank(row)).map(|at| *at as u16);
            }
        }
        for (node, numbers) in by_nat {
            let contender =
                |(at, weight): &(usize, u32)| (Contender::named(&direct.listed[*at].0.ip().to_string()), *weight);
            let chosen = rendezvous::assign(&numbers, &Vec::from_iter(endpoints[node].iter().map(contender)));
            for (row, at) in numbers.into_iter().zip(chosen) {
                rows[row].backend = at.map(|at| endpoints[node][at].0 as u32);
            }
        }
        rows.into()
    }

    fn note_fallbacks(&mut self, direct: &Direct) {
        for node in direct.nodes.iter().filter(|node| !node.backends.is_empty()) {
            if let Some(cause) = node.place.why_not_direct() {
                self.passed_over.entry(cause).or_default().insert(node.name.clone());
            }
        }
    }

    /// Each is an Event's reason and message.
    pub fn complaints(self) -> impl Iterator<Item = (&'static str, String)> {
        let of_nodes = self.passed_over.into_iter().map(|(cause, nodes)| {
            let mut names = Vec::from_iter(nodes.iter().take(NAMED_NODES).map(|it| format!("{it:?}"))).join(", ");
            names += if nodes.len() > NAMED_NODES { " and others" } else { "" };
            let message = format!("the endpoints on {names} are reached by NAT, and not directly, as the node {cause}");
            (Notice::DIRECT_RETURN_FALLBACK, message)
        });
        self.obstacles.into_iter().chain(of_nodes)
    }
}

/// A node is weighted by its endpoints' shares of the whole, so it must divide its flows by the same.
fn local_list(
    direct: &Direct,
    weights: &[u32],
    candidates: &Candidates<'_>,
) -> Option<(Box<[SocketAddr]>, ByGroup<u32>)> {
    let (mut backends, mut parts) = (Vec::new(), ByGroup::default());
    for (&(backend, _), weight) in direct.listed.iter().zip(weights).filter(|(it, weight)| it.1 && **weight > 0) {
        backends.push(backend);
        parts[usize::from(candidates.group(backend))] += weight;
    }
    (!backends.is_empty()).then(|| (backends.into(), parts))
}

impl Place {
    /// It follows "the node".
    pub fn why_not_direct(self) -> Option<&'static str> {
        match self {
            Self::Here | Self::Peer(_, Reach::Direct | Reach::Unknown) => None,
            Self::Peer(_, Reach::Lost | Reach::Silent) => Some(
                "does not answer through the tunnel; it must be up, run Fairlead with --direct-return, and have the \
                 tunnel's UDP port open, which fairlead doctor checks there",
            ),
            Self::Peer(_, Reach::RepliesDropped) => Some(
                "sends packets from the Service's address that do not arrive; turn off the network's check of source \
                 addresses for the nodes",
            ),
            Self::Unaddressed => Some("is not a Node with an address in the tunnel's family"),
        }
    }
}
