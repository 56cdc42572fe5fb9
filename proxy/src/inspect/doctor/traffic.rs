//! What the running agent serves, as far as a neighbour's rules could bear on it.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::config::{Config, Mode};
use crate::dataplane::ebpf::Scope;
use crate::model::{Class, Family, FrontendKind, Model, PodMatch, Protocol, Route, Routes, ServicePort};
use crate::node;
use crate::serve::View;
use crate::sync::Lane;

/// Of each kind in each family. Every one costs a walk through the firewall.
const MAX_CONNECTIONS: usize = 256;

#[derive(Serialize, Deserialize)]
pub struct Traffic {
    pub masquerade_mark: u32,
    pub pod_ranges: Vec<String>,
    pub doors: Vec<Door>,
    /// A sample.
    pub connections: Vec<Connection>,
}

/// A frontend at one address.
#[derive(Serialize, Deserialize)]
pub struct Door {
    pub service: String,
    pub address: SocketAddr,
    pub protocol: Protocol,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Origin {
    Pod,
    Outside,
    HealthCheck,
}

/// A connection as it is after Fairlead has translated it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Connection {
    pub origin: Origin,
    pub protocol: Protocol,
    pub destination: SocketAddr,
    /// The socket path leaves no trace of a translation in the packet.
    pub is_translated: bool,
    pub is_masqueraded: bool,
    /// The frontend, if the edge path takes it whenever the backend is on another node.
    pub edge_door: Option<SocketAddr>,
}

impl Traffic {
    /// All that is known without an agent.
    pub fn configured(config: &Config) -> Self {
        let model = Model::new(config.settings.clone());
        Self::of(config, &model, &[])
    }

    pub async fn gather(view: &View) -> Result<Self, String> {
        let local = node::addresses::present().await.map_err(|error| error.to_string())?;
        let mut config = view.config.clone();
        // What the host withholds of the shortcuts, the tables carry.
        if node::in_user_namespace() {
            (config.ebpf.scope, config.ebpf.edge) = (Scope::None, None);
        } else if view.metrics.withheld.get(&[("reason", "lockdown")]).is_some() {
            config.ebpf.scope = Scope::Node;
        }
        view.inspector
            .ask(move |model: &Model, lanes: &mut [Lane]| {
                let mut traffic = Self::of(&config, model, &local);
                if config.mode == Mode::Userspace {
                    traffic.connections = lanes.iter_mut().flat_map(|lane| relayed(&config, model, lane)).collect();
                }
                traffic
            })
            .await
    }

    fn of(config: &Config, model: &Model, local: &[IpAddr]) -> Self {
        let masquerade_mark = 1 << config.settings.masquerade_bit;
        let mut traffic = Self { masquerade_mark, pod_ranges: vec![], doors: vec![], connections: vec![] };
        for family in Family::ALL {
            let host = model.host(family);
            if let Some(PodMatch::Source(range)) = &host.pods {
                traffic.pod_ranges.push(range.to_string());
            }
            let serves = |it: &&IpAddr| family.holds(**it) && !it.is_loopback() && host.serves_node_ports_on(**it);
            let node_addresses = Vec::from_iter(local.iter().filter(serves).copied());
            for port in model.ports(family) {
                for key in port.frontends.iter().map(|frontend| frontend.key) {
                    let addresses = key.address.as_ref().map_or(&node_addresses[..], std::slice::from_ref);
                    traffic.doors.extend(addresses.iter().map(|address| Door {
                        service: port.id.to_string(),
                        address: (*address, key.port).into(),
                        protocol: key.protocol,
                    }));
                }
            }
            let all = model.ports(family).flat_map(|port| connections(config, port, host.own_address));
            traffic.connections.extend(sample(all));
        }
        traffic
    }

    pub fn pod_range(&self, family: Family) -> Option<ipnet::IpNet> {
        self.pod_ranges.iter().filter_map(|it| it.parse().ok()).find(|it: &ipnet::IpNet| family.holds(it.addr()))
    }
}

/// What arrives for the relay's listeners.
fn relayed(config: &Config, model: &Model, lane: &mut Lane) -> Vec<Connection> {
    let (family, own_address) = (lane.family, model.host(lane.family).own_address);
    let stand_ins = model.ports(family).filter_map(|port| lane.account(port).stand_in);
    sample(stand_ins.flat_map(|port| connections(config, &port, own_address)))
}

fn connections(config: &Config, port: &ServicePort, own_address: Option<IpAddr>) -> Vec<Connection> {
    let (protocol, mut found) = (port.id.protocol, Vec::new());
    for frontend in &port.frontends {
        let is_internal = frontend.kind == FrontendKind::ClusterIp;
        let (origin, class) = if is_internal { (Origin::Pod, Class::Pod) } else { (Origin::Outside, Class::Outside) };
        let route @ Route::Forward { list, masquerade } = frontend.routes.of(class) else { continue };
        let has_shortcut = config.mode == Mode::Ebpf && port.affinity_seconds.is_none();
        let is_at_socket =
            has_shortcut && is_internal && protocol == Protocol::Tcp && !masquerade && config.ebpf.scope == Scope::All;
        let takes = |udp| protocol == Protocol::Tcp || (udp && protocol == Protocol::Udp);
        let is_at_edge = has_shortcut
            && !is_internal
            && masquerade
            && frontend.routes == Routes::uniform(route)
            && config.ebpf.edge.as_ref().is_some_and(|edge| takes(edge.udp));
        let door = frontend.key.address.or(own_address).map(|address| SocketAddr::new(address, frontend.key.port));
        found.extend(port.list(list).iter().map(|backend| Connection {
            origin,
            protocol,
            destination: *backend,
            is_translated: !is_at_socket,
            is_masqueraded: masquerade,
            edge_door: door.filter(|_| is_at_edge),
        }));
    }
    found.extend(port.health_check.zip(own_address).map(|(check, address)| Connection {
        origin: Origin::HealthCheck,
        protocol: Protocol::Tcp,
        destination: (address, check.port).into(),
        is_translated: false,
        is_masqueraded: false,
        edge_door: None,
    }));
    found
}

/// Draws evenly from each kind, so that a few NodePorts are not lost among many cluster IPs.
fn sample(all: impl Iterator<Item = Connection>) -> Vec<Connection> {
    let mut kinds: BTreeMap<_, (usize, Vec<Connection>)> = BTreeMap::new();
    let mut random = fastrand::Rng::with_seed(0);
    for it in all {
        let (count, kept) = kinds.entry((it.origin, it.protocol, it.is_translated, it.is_masqueraded)).or_default();
        *count += 1;
        if kept.len() < MAX_CONNECTIONS {
            kept.push(it);
        } else if let Some(place) = kept.get_mut(random.usize(..*count)) {
            *place = it;
        }
    }
    let mut seen = HashSet::new();
    kinds.into_values().flat_map(|(_, kept)| kept).filter(|connection| seen.insert(*connection)).collect()
}
