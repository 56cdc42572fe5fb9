//! Which frontends the edge path can serve, and which of its flows may stay with their backends.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ebpf::edge::Door;

use super::helpers::Helpers;
use crate::model::{
    Change, Family, Frontend, FrontendKey, FrontendKind, Host, List, Protocol, Route, Routes, ServicePort,
};

/// The list to pick from, or why the frontend is left to the rules.
pub fn terms(port: &ServicePort, frontend: &Frontend) -> Result<List, &'static str> {
    match frontend.routes.outside {
        _ if frontend.kind == FrontendKind::ClusterIp => Err("it is a cluster IP"),
        // The program does not tell pods from others, and only masquerade brings the replies back to it.
        route @ Route::Forward { list, masquerade: true } if frontend.routes == Routes::uniform(route) => {
            if port.affinity_seconds.is_some() { Err("of sessionAffinity") } else { Ok(list) }
        }
        Route::Forward { .. } => Err("backends must see the client's address"),
        _ => Err("there is no backend"),
    }
}

pub fn is_exposed(port: &ServicePort) -> bool {
    port.frontends.iter().any(|frontend| frontend.kind != FrontendKind::ClusterIp)
}

pub fn door(family: Family, key: FrontendKey) -> Door {
    Door::new(SocketAddr::new(key.address.unwrap_or(family.unspecified()), key.port), key.protocol as u8)
}

/// One family's exposed frontends and the node's addresses, as last written.
pub struct Plan {
    frontends: HashMap<FrontendKey, Arc<ServicePort>>,
    pub node_port_addresses: HashSet<IpAddr>,
    pub local_addresses: HashSet<IpAddr>,
    pub own_address: Option<IpAddr>,
}

impl Plan {
    pub fn new<'a>(host: &Host, local: &HashSet<IpAddr>, ports: impl Iterator<Item = &'a Arc<ServicePort>>) -> Self {
        let serves = |address: &IpAddr| !address.is_loopback() && host.serves_node_ports_on(*address);
        Self {
            frontends: ports.flat_map(by_key).collect(),
            node_port_addresses: local.iter().copied().filter(serves).collect(),
            local_addresses: local.clone(),
            own_address: host.own_address,
        }
    }

    /// Returns whether some flow may have lost its backend.
    pub fn change(&mut self, changes: &[Change]) -> bool {
        let old = Vec::from_iter(changes.iter().flat_map(|change| &change.old).flat_map(by_key));
        old.iter().for_each(|(key, _)| drop(self.frontends.remove(key)));
        self.frontends.extend(changes.iter().flat_map(|change| &change.new).flat_map(by_key));
        old.iter().any(|(key, old)| self.frontends.get(key).is_none_or(|new| old.backends().any(|it| !new.keeps(it))))
    }

    /// Every frontend of each Service that has a port which may get a helper. A rule sees the frontend's port or the
    /// backend's, by where it stands, and the flows that the helper expects may come to the Service's other ports.
    pub fn helped_doors(&self, family: Family, helpers: &Helpers) -> Vec<Door> {
        if helpers.is_empty() {
            return Vec::new();
        }
        let is_helped = |(key, port): &(&FrontendKey, &Arc<ServicePort>)| {
            let mut numbers = port.backends().map(|backend| backend.port()).chain([key.port]);
            numbers.any(|number| helpers.may_help(family, key.protocol, number))
        };
        let services = HashSet::<_>::from_iter(self.frontends.iter().filter(is_helped).map(|(_, it)| &it.id.service));
        let helped = self.frontends.iter().filter(|(_, port)| services.contains(&port.id.service));
        helped.map(|(key, _)| door(family, *key)).collect()
    }

    pub fn port_at(&self, destination: SocketAddr, protocol: Protocol) -> Option<&Arc<ServicePort>> {
        let is_on_node = self.node_port_addresses.contains(&destination.ip());
        let node_port = is_on_node.then(|| FrontendKey::node_port(destination.port(), protocol));
        [Some(FrontendKey::at(destination, protocol)), node_port]
            .iter()
            .flatten()
            .find_map(|key| self.frontends.get(key))
    }
}

fn by_key(port: &Arc<ServicePort>) -> impl Iterator<Item = (FrontendKey, Arc<ServicePort>)> {
    port.frontends.iter().filter(|it| it.kind != FrontendKind::ClusterIp).map(|it| (it.key, port.clone()))
}
