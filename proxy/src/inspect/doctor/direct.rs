//! What on this node, or beyond it, would drop direct return's packets or their replies.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use model::{Direct, Family, Notice, Protocol, Reach};
use serde::{Deserialize, Serialize};

use super::Finding;
use super::firewall::stops;
use super::neighbours::some_of;
use crate::inspect::routes::{self, Router};
use crate::inspect::rules::{Hook, Interface, Packet, Rules};
use crate::node;
use crate::node::tunnel::Device;
use crate::stages::nftables::Kernel;
use crate::view::View;

const CHECK: &str = "direct return";
const MAX_FRONTENDS: usize = 256;
/// Fewer handshakes that hang could be chance.
const HANGING: usize = 3;
/// By `spec.providerID`: the clouds that drop packets from a foreign address, and how each is told not to.
const SOURCE_CHECKS: [(&str, &str); 4] = [
    ("aws", "turn off the source/destination check on the nodes' network interfaces"),
    ("gce", "create the nodes with canIpForward"),
    ("azure", "turn on IP forwarding on the nodes' network interfaces"),
    ("openstack", "add the Services' addresses to the allowed address pairs of the nodes' ports"),
];

/// What the running agent knows of it.
#[derive(Serialize, Deserialize)]
pub struct DirectUse {
    /// This node's end, and some other Node's address.
    tunnel: Option<(SocketAddr, Option<IpAddr>)>,
    is_up: bool,
    provider: Option<String>,
    /// Whether some peer's packets from a Service's address have arrived here.
    has_proof: bool,
    cannot_tell_pods: bool,
    fallbacks: Vec<String>,
    /// A sample.
    frontends: Vec<Served>,
}

#[derive(Serialize, Deserialize)]
struct Served {
    address: SocketAddr,
    #[serde(with = "reports::protocol")]
    protocol: Protocol,
    local_backend: Option<SocketAddr>,
}

impl DirectUse {
    /// `None` on a node that has nothing to do with it.
    pub fn gather(view: &View) -> Option<Self> {
        let model = view.model.read();
        let fallbacks = model.notices().filter(|it| it.reason == Notice::DIRECT_RETURN_FALLBACK);
        let mut found = Self {
            tunnel: None,
            is_up: view.metrics.tunnel_ready.get() == 1,
            provider: model.provider().map(Into::into),
            has_proof: false,
            cannot_tell_pods: false,
            fallbacks: fallbacks.map(|it| format!("{}: {}", it.object, it.message)).collect(),
            frontends: Vec::new(),
        };
        drop(model);
        for &family in &view.families {
            let (host, nodes) = (view.tables[family].read().host.clone(), view.tables[family].read().nodes.clone());
            if let Some(tunnel) = host.tunnel.filter(|it| family.holds(it.own.address)) {
                found.tunnel = Some(((tunnel.own.address, tunnel.port).into(), nodes.first().copied()));
            }
            let ports = view.ports(family);
            let direct = ports.iter().filter_map(|port| Some((port, port.direct.as_deref()?)));
            for (port, direct) in direct.take(MAX_FRONTENDS) {
                found.has_proof |= direct.peers().any(|(_, reach)| reach == Reach::Direct);
                found.cannot_tell_pods |= host.pods.is_none();
                let (protocol, local_backend) = (port.id.protocol, local_backend(direct));
                let served = |address| Served { address, protocol, local_backend };
                found.frontends.extend(port.direct_frontends().take(MAX_FRONTENDS).map(served));
            }
        }
        (view.config.settings.tunnel_port.is_ok() || !found.fallbacks.is_empty()).then_some(found)
    }
}

fn local_backend(direct: &Direct) -> Option<SocketAddr> {
    direct.listed.iter().find(|(_, is_local)| *is_local).map(|(backend, _)| *backend)
}

pub async fn check(used: &DirectUse, rules: &Rules) -> Vec<Finding> {
    let mut findings = firewalls(used, rules).await;
    let frontends =
        HashSet::from_iter(used.frontends.iter().filter(|it| it.protocol == Protocol::Tcp).map(|it| it.address));
    findings.extend(crate::off_thread(move || hanging_handshakes(&frontends)).await);
    let look = |mut kernel: Kernel| Family::ALL.into_iter().any(|family| kernel.has_misrouted_clients(family));
    let has_misrouted = crate::off_thread(move || Kernel::open().is_ok_and(look)).await;
    let mut warn =
        |holds: bool, message: &str, cure: &str| findings.extend(holds.then(|| Finding::warning(CHECK, message, cure)));
    let some = some_of(used.fallbacks.iter().take(1).cloned());
    let message = format!("{}, the first for {some}", reports::table::counted(used.fallbacks.len(), "fallback"));
    warn(!used.fallbacks.is_empty(), &message, "fairlead status lists them all");
    warn(
        !used.is_up && used.fallbacks.is_empty(),
        "this node's end of the tunnel is not up",
        "read the agent's log, and check that the Node has an address",
    );
    if let Some((cloud, cure)) = SOURCE_CHECKS.iter().find(|it| Some(it.0) == used.provider.as_deref()) {
        warn(
            !used.has_proof,
            &format!("the cloud ({cloud}) drops replies from a Service's address, unless its source check is off"),
            cure,
        );
    }
    warn(
        used.is_up && !node::picks_up_connections(),
        "conntrack takes up no connection in mid-stream, so a client whose backend is gone gets no reset",
        "set net.netfilter.nf_conntrack_tcp_loose=1, and restart the agent",
    );
    warn(
        has_misrouted && used.cannot_tell_pods,
        "clients have gone by NAT in the last ten minutes, as they came by another interface than that of the Node's address, and may be pods",
        "if they came from outside, set --cluster-cidr or another --detect-local-mode",
    );
    warn(
        has_misrouted && !used.cannot_tell_pods,
        "clients have gone by NAT in the last ten minutes, as the route back to them leaves by another interface than they came by",
        "unless a pod forges its address, give the node a route to the clients by each interface that they come by",
    );
    if findings.is_empty() {
        findings.push(Finding::ok(CHECK, "the tunnel is up, and nothing in sight drops its packets or the replies"));
    }
    findings
}

async fn firewalls(used: &DirectUse, rules: &Rules) -> Vec<Finding> {
    let (router, mut trips) = (Router::open(), Vec::new());
    let udp = |family| Packet { protocol: Some(Protocol::Udp), ..Packet::any(family) };
    if let Some((own, Some(peer))) = used.tunnel {
        let (family, port) = (Family::of(peer), Some(own.port()));
        let uplink = router.way_to(peer).await.map(|way| way.interface);
        let cure = format!("accept UDP port {} between the Nodes' addresses, also untracked", own.port());
        let (source, destination) = (Some(peer.into()), Some(own.ip()));
        let arriving = Packet { source, destination, port, from: uplink.clone(), is_for_node: true, ..udp(family) };
        trips.push(("the tunnel's packets from other nodes", Hook::Input, arriving, cure.clone()));
        let (source, destination) = (Some(own.ip().into()), Some(peer));
        let leaving = Packet { source, destination, port, to: uplink, is_from_node: true, ..udp(family) };
        trips.push(("the tunnel's packets to other nodes", Hook::Output, leaving, cure));
    }
    let device = Some(Interface { name: Device::First.name(), index: Device::First.index() });
    let devices = Device::ALL.map(Device::name).join(" and ");
    for Served { address, protocol, local_backend } in &used.frontends {
        let family = Family::of(address.ip());
        let to = |at: &SocketAddr| Packet {
            source: Some(routes::stranger(family).into()),
            protocol: Some(*protocol),
            destination: Some(at.ip()),
            port: Some(at.port()),
            ..Packet::any(family)
        };
        let cure = format!("accept what leaves by {devices}");
        trips.push((
            "clients' packets on their way into the tunnel",
            Hook::Output,
            Packet { to: device.clone(), ..to(address) },
            cure,
        ));
        let Some(backend) = local_backend else { continue };
        let arrived = |at| Packet { from: device.clone(), has_way_back: false, ..to(at) };
        let (what, cure) = ("clients' packets from the tunnel", format!("accept what comes by {devices}"));
        trips.push((what, Hook::Prerouting, Packet { has_way_back: true, ..arrived(address) }, cure));
        let cure = format!("that is a strict reverse-path check; make it loose, or exempt {devices}");
        trips.push((what, Hook::Prerouting, arrived(address), cure));
        let way = router.way_to(backend.ip()).await;
        let is_for_node = way.as_ref().is_some_and(|way| way.is_local);
        let onward = Packet { to: way.map(|way| way.interface), is_for_node, is_translated: true, ..arrived(backend) };
        let cure = format!("accept ct status dnat (--ctstate DNAT) from {devices}, after any NetworkPolicy");
        trips.push((
            "clients' packets on their way to a backend",
            if is_for_node { Hook::Input } else { Hook::Forward },
            onward,
            cure,
        ));
    }
    let mut told = HashSet::new();
    let finding = |(what, hook, packet, cure): (&'static str, _, Packet, String)| {
        // The check of ip6tables asks for a route by the device, and so finds the tunnel's own.
        let finds_a_way = hook == Hook::Prerouting && packet.family == Family::V6 && !packet.has_way_back;
        let blocking = stops(rules, hook, &packet).filter(|(table, ..)| !finds_a_way || table.variant.is_none());
        let chains = Vec::from_iter(blocking.map(|(table, chain, _)| table.title(chain)));
        let message = format!("{what} are not let through {}", some_of(chains.clone()));
        (!chains.is_empty() && told.insert(message.clone())).then(|| Finding::problem(CHECK, message, cure))
    };
    trips.into_iter().filter_map(finding).collect()
}

/// No probe crosses the router that leads to the clients, so only real connections show that it drops the replies.
fn hanging_handshakes(frontends: &HashSet<SocketAddr>) -> Option<Finding> {
    let (mut conntrack, mut hanging, mut others) = (conntrack::Table::open().ok()?, 0, 0);
    for ipv6 in [false, true].into_iter().filter(|ipv6| frontends.iter().any(|it| it.is_ipv6() == *ipv6)) {
        let filter = conntrack::Filter { ipv6, protocol: Protocol::Tcp as u8, ..Default::default() };
        let count = |flow: &conntrack::Flow<'_>| {
            if frontends.contains(&flow.destination) && flow.seen_client.ip() == flow.client.ip() && flow.is_open() {
                *if flow.awaits_last_ack() { &mut hanging } else { &mut others } += 1;
            }
        };
        conntrack.for_each(&filter, count).ok()?;
    }
    (hanging >= HANGING && hanging > others).then(|| {
        Finding::problem(
            CHECK,
            format!("{hanging} of {} connections that came here hang in their handshake, as if the replies were dropped", hanging + others),
            "unless it is a SYN flood, let this node send from the Services' addresses: turn off a cloud's source check, \
             or a router's strict reverse-path check",
        )
    })
}
