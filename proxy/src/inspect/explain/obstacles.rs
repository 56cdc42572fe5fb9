//! What else on this node stops a connection that Fairlead forwards. Only what is certain counts, and nothing is sent.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use model::{Class, Family};
use reports::explain::{Action, Cause, Explanation, Finding, Shortcut, Verdict};
use reports::table::{some_of, spread};

use super::Settings;
use crate::inspect::routes::{NoWay, Router, Way, stranger};
use crate::inspect::rules::{DNAT_PRIORITY, Hook, Packet, Rules, Walk};
use crate::node;

/// Of each frontend. Every one costs a walk through the firewall.
const MAX_BACKENDS: usize = 128;
/// The kernel makes room by dropping entries, so a table that overflows is seldom at its very limit.
const FULL: f64 = 0.99;

/// The first packet of a connection from some client to one backend.
struct Trip<'a> {
    finding: &'a Finding,
    class: Class,
    /// `None` stands for any value.
    source: Option<IpNet>,
    from: Option<&'a Way>,
    backend: SocketAddr,
    to: &'a Way,
    masquerade: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Obstacle {
    NoRoute(&'static str),
    ForwardingOff(Family),
    Bridge(String, Family),
    Firewall(String),
}

/// Whom an obstacle stops, and on the way to which backends.
#[derive(Default)]
struct Victims {
    clients: BTreeSet<&'static str>,
    backends: BTreeSet<SocketAddr>,
}

type Routes = HashMap<IpAddr, Result<Way, NoWay>>;

async fn look_up(addresses: impl Iterator<Item = IpAddr>) -> Routes {
    let (router, mut routes, mut has_pods) = (Router::open(), Routes::new(), HashMap::new());
    for address in BTreeSet::from_iter(addresses) {
        let mut route = router.look_up(address).await;
        // An uplink may be a bridge too.
        if let (Ok(way @ Way { bridge: Some(_), .. }), Some(handle)) = (&mut route, &router.0) {
            let index = way.interface.index;
            if let Entry::Vacant(place) = has_pods.entry(index) {
                place.insert(node::bridges::has_pods(handle, Some(index)).await == Some(true));
            }
            way.bridge = way.bridge.filter(|_| has_pods[&index]);
        }
        routes.insert(address, route);
    }
    routes
}

impl Settings {
    fn pod_ranges(&self) -> impl Iterator<Item = IpNet> {
        self.pod_ranges.iter().filter_map(|it| it.parse().ok())
    }

    /// The source and the way in of some pods of this node. An obstacle counts only if it stops them all.
    fn local_pods<'a>(&self, routes: &'a Routes, backend: IpAddr) -> Vec<(Option<IpNet>, Option<&'a Way>)> {
        let way = |address: &IpAddr| routes.get(address)?.as_ref().ok().filter(|way| way.is_attached && !way.is_local);
        let ranges = || self.pod_ranges().filter(|it| it.addr().is_ipv4() == backend.is_ipv4());
        let known = self.pods.iter().filter(|it| it.is_ipv4() == backend.is_ipv4()).filter_map(|address| {
            let own = Some(IpNet::from(*address)).filter(|_| *address != backend);
            Some((ranges().find(|range| range.contains(address)).or(own), Some(way(address)?)))
        });
        // Where no pod is an endpoint, the route to the node's range may show their bridge.
        let bridged =
            ranges().find_map(|range| Some((Some(range), Some(way(&inside(range)).filter(|it| it.bridge.is_some())?))));
        Some(Vec::from_iter(known))
            .filter(|it| !it.is_empty())
            .unwrap_or(vec![bridged.unwrap_or((ranges().last(), None))])
    }
}

/// The first addresses of a range are often the node's own.
fn inside(range: IpNet) -> IpAddr {
    range.hosts().nth(5).unwrap_or(range.addr())
}

pub async fn find(explanation: &mut Explanation, settings: &Settings, clients: &[IpAddr], rules: &Rules) {
    let ways = || explanation.frontends.iter().flat_map(|it| &it.ways);
    let backends = ways().flat_map(|way| spread(&way.backends, MAX_BACKENDS)).map(SocketAddr::ip);
    let others = [clients, &settings.pods, &Family::ALL.map(stranger)].concat();
    let routes = look_up(backends.chain(others).chain(settings.pod_ranges().map(inside))).await;
    let (mut found, mut notes) = (BTreeMap::<Obstacle, Victims>::new(), BTreeSet::new());
    if ways().any(|way| way.backends.len() > MAX_BACKENDS) {
        notes.insert(format!("Routes and rules were checked for {MAX_BACKENDS} of each frontend's backends."));
    }
    for finding in &explanation.frontends {
        let usual = if finding.is_internal() { Class::Pod } else { Class::Outside };
        let named = |class: &Class| finding.ways.iter().any(|way| way.from == [class.name()]);
        let class = Class::ALL.into_iter().find(named).filter(|_| !clients.is_empty()).unwrap_or(usual);
        let Some(way) = finding.way_of(class).filter(|way| way.action == Action::Forward) else { continue };
        let direct = finding.direct_return.as_ref().filter(|_| class == Class::Outside);
        for &backend in
            spread(&way.backends, MAX_BACKENDS).filter(|it| !direct.is_some_and(|direct| direct.hands_over(**it)))
        {
            let client = clients.iter().copied().find(|it| it.is_ipv4() == backend.is_ipv4());
            let (whose, origins) = match client {
                Some(client) => ("the client", vec![(Some(client.into()), routes[&client].as_ref().ok())]),
                None if class == Class::Pod => ("pods", settings.local_pods(&routes, backend.ip())),
                None => ("outside", vec![(None, None)]),
            };
            let obstacle_for = |(source, from)| match &routes[&backend.ip()] {
                Ok(to) => Trip { finding, class, source, from, backend, to, masquerade: way.masquerade }
                    .obstacle(rules, settings.masquerade_mark),
                Err(NoWay::Unroutable(reason)) => Some(Obstacle::NoRoute(reason)),
                Err(NoWay::Unknown) => None,
            };
            let obstacles: Option<Vec<_>> = origins.into_iter().map(obstacle_for).collect();
            if let Some(obstacle) = obstacles.into_iter().flatten().next() {
                let victims = found.entry(obstacle).or_default();
                victims.clients.insert(whose);
                victims.backends.insert(backend);
            } else if let ("outside", Ok(uplink)) = (whose, &routes[&stranger(Family::of(backend.ip()))])
                && let Some(Obstacle::Firewall(culprit)) = obstacle_for((None, Some(uplink)))
            {
                // The balancer may well use another interface.
                notes.insert(format!(
                    "Connections from outside that arrive by {} are dropped: {culprit}.",
                    uplink.interface.name
                ));
            }
        }
    }
    let faults = Vec::from_iter(found.into_iter().map(|(obstacle, victims)| obstacle.verdict(explanation, victims)));
    let conntrack = full_conntrack().filter(|_| !explanation.frontends.is_empty());
    faults.into_iter().chain(conntrack).for_each(|fault| explanation.add(fault));
    explanation.notes.extend(notes);
}

fn full_conntrack() -> Option<Verdict> {
    let [_, limit] = node::conntrack_use().filter(|[count, limit]| count / limit >= FULL)?;
    Some(Verdict::new(
        Cause::ConntrackFull,
        format!("The conntrack table of this node is full at {limit} entries, so the kernel drops new connections"),
        "Raise --conntrack-max-per-core or net.netfilter.nf_conntrack_max, and look for what fills it with fairlead top",
    ))
}

impl Trip<'_> {
    fn obstacle(&self, rules: &Rules, mark: u32) -> Option<Obstacle> {
        let (family, shortcut) = (Family::of(self.backend.ip()), self.finding.shortcut);
        let is_from_node = self.class == Class::Node || shortcut == Some(Shortcut::Relay);
        let is_at_socket = shortcut == Some(Shortcut::Socket) && self.class != Class::Outside;
        let is_forwarded = !is_from_node && !self.to.is_local;
        let shares_bridge = self
            .from
            .map_or(self.class == Class::Pod, |from| from.bridge.is_some() && from.interface == self.to.interface);
        let is_switched = is_forwarded && shares_bridge && self.to.bridge.is_some_and(|it| !it.calls_netfilter(family));
        match () {
            () if is_switched && is_at_socket => return None,
            // A masquerade brings the reply to the node.
            () if is_switched && !self.masquerade && self.source != Some(self.backend.ip().into()) => {
                return Some(Obstacle::Bridge(self.to.interface.name.clone(), family));
            }
            () if is_forwarded && !self.from.unwrap_or(self.to).forwards(family) => {
                return Some(Obstacle::ForwardingOff(family));
            }
            // It passes by the firewall.
            () if shortcut == Some(Shortcut::Edge) && self.class == Class::Outside && is_forwarded => return None,
            () => {}
        }
        let is_translated = !is_at_socket && shortcut != Some(Shortcut::Relay);
        let translated = Packet {
            protocol: Some(self.finding.entry.place.protocol),
            source: self.source.filter(|_| shortcut != Some(Shortcut::Relay)),
            destination: Some(self.backend.ip()),
            port: Some(self.backend.port()),
            from: self.from.filter(|_| !is_from_node).map(|way| way.interface.clone()),
            to: Some(self.to.interface.clone()).filter(|_| is_forwarded),
            is_from_node,
            is_for_node: self.to.is_local,
            is_translated,
            mark: Some((mark, self.masquerade)).filter(|_| is_translated),
            ..Packet::any(family)
        };
        let hooks = match (is_from_node, is_forwarded) {
            (true, _) => &[Hook::Output][..],
            (false, true) => &[Hook::Prerouting, Hook::Forward],
            (false, false) => &[Hook::Prerouting, Hook::Input],
        };
        let bases = hooks.iter().flat_map(|hook| rules.at(family, *hook)).filter(|(_, base)| !base.is_nat);
        let culprit = bases.into_iter().find_map(|(table, base)| {
            let is_early = matches!(base.hook, Hook::Prerouting | Hook::Output) && base.priority < DNAT_PRIORITY;
            let dialled = self.finding.dialled.filter(|_| is_early && is_translated);
            let packet = match dialled {
                Some(it) => Packet {
                    destination: Some(it.ip()),
                    port: Some(it.port()),
                    is_for_node: self.finding.entry.place.address.is_none(),
                    is_translated: false,
                    mark: None,
                    to: None,
                    ..translated.clone()
                },
                None => translated.clone(),
            };
            Walk::new(table, base, &packet).sure_refusal().map(|(chain, rule)| table.describe(chain, rule))
        })?;
        Some(Obstacle::Firewall(culprit))
    }
}

impl Obstacle {
    fn verdict(self, explanation: &Explanation, Victims { clients, backends }: Victims) -> Verdict {
        let who = explanation.name_backends(backends.iter().copied());
        match self {
            Self::NoRoute(reason) => {
                let nodes = BTreeSet::from_iter(backends.iter().filter_map(|it| explanation.names_of(*it).node));
                let pods =
                    if nodes.is_empty() { "those addresses".into() } else { format!("the pods of {}", some_of(nodes)) };
                Verdict::new(
                    Cause::NoRoute,
                    format!("This node has no route to {who}: {reason}"),
                    format!("Check the CNI's agent on the node, which keeps the routes to {pods}"),
                )
            }
            Self::ForwardingOff(family) => Verdict::new(
                Cause::ForwardingOff,
                format!("This node does not forward {family}, so only its own processes reach {who}"),
                format!("Set {}=1, and find out what has turned it off", node::forwarding_setting(family)),
            ),
            Self::Bridge(bridge, family) => Verdict::new(
                Cause::BridgeNetfilterOff,
                format!(
                    "br_netfilter is off on this node, so pods on the bridge {bridge} get no usable reply from {who}"
                ),
                format!("Load br_netfilter, and set net.bridge.{}=1", node::bridges::setting(family)),
            ),
            Self::Firewall(culprit) => Verdict::new(
                Cause::Firewall,
                format!("A firewall on this node drops connections from {} to {who}: {culprit}", some_of(clients)),
                "Change that rule, or accept the traffic before it; fairlead doctor says how for ufw and firewalld",
            ),
        }
    }
}
