//! What one address family's stages are to carry out. They all read this, and none asks another.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use foldhash::HashMap;

use crate::{Change, FrontendKey, Host, Name, PortId, Protocol, RangeKeys, Relay, ServicePort};

#[derive(Debug)]
pub struct Table {
    pub host: Arc<Host>,
    pub relay: Relay,
    /// With direct return, the other Nodes' addresses, sorted. They change too often to be part of the host.
    pub nodes: Arc<Vec<IpAddr>>,
    /// Each port stands under every one of its keys.
    frontends: HashMap<FrontendKey, Arc<ServicePort>>,
    ranges: RangeKeys,
    /// The ports whose rules the kernel refuses, with its reason. No stage is told of them.
    refused: BTreeMap<PortId, (Arc<ServicePort>, String)>,
    without_listener: BTreeSet<PortId>,
}

impl Table {
    pub fn new(host: Arc<Host>) -> Self {
        let (relay, nodes, frontends, ranges, refused, without_listener) = Default::default();
        Self { host, relay, nodes, frontends, ranges, refused, without_listener }
    }

    /// Takes at most one change per port, and returns what the stages must be told.
    pub fn apply(&mut self, mut changes: Vec<Change>) -> Vec<Change> {
        changes.retain(|change| {
            let Some((port, _)) = self.refused.get_mut(&change.id) else { return true };
            match &change.new {
                Some(new) => *port = new.clone(),
                None => drop(self.refused.remove(&change.id)),
            }
            false
        });
        // A key may pass from one port to another, so all go before any comes.
        for change in &mut changes {
            change.old = change.old.take().and_then(|old| self.remove(&old));
        }
        self.frontends.reserve(changes.len());
        for port in changes.iter().flat_map(|change| &change.new) {
            self.frontends.extend(port.frontends.iter().map(|frontend| (frontend.key, port.clone())));
            port.frontends.iter().for_each(|frontend| self.ranges.insert(frontend.key));
            if port.lacks_listener() {
                self.without_listener.insert(port.id.clone());
            }
        }
        changes
    }

    /// Returns the table's own version of the port, which may have listeners.
    fn remove(&mut self, port: &ServicePort) -> Option<Arc<ServicePort>> {
        self.without_listener.remove(&port.id);
        port.frontends.iter().for_each(|frontend| self.ranges.remove(&frontend.key));
        port.frontends.iter().filter_map(|frontend| self.frontends.remove(&frontend.key)).last()
    }

    /// Leaves the port out until it is readmitted, through whatever changes it.
    pub fn refuse(&mut self, port: &ServicePort, cause: String) -> Change {
        let old = self.remove(port);
        self.refused.extend(old.clone().map(|old| (port.id.clone(), (old, cause))));
        Change { id: port.id.clone(), old, new: None }
    }

    /// The change that brings a refused port back. It must be applied.
    pub fn readmit(&mut self, id: &PortId) -> Option<Change> {
        Some(Change::addition(self.refused.remove(id)?.0))
    }

    /// Those that are to be served, in no order.
    pub fn ports(&self) -> impl Iterator<Item = &Arc<ServicePort>> {
        self.frontends.iter().filter(|(key, port)| port.frontends[0].key == **key).map(|(_, port)| port)
    }

    pub fn refused_ports(&self) -> impl Iterator<Item = &Arc<ServicePort>> {
        self.refused.values().map(|(port, _)| port)
    }

    /// Served or not.
    pub fn all_ports(&self) -> impl Iterator<Item = &Arc<ServicePort>> {
        self.ports().chain(self.refused_ports())
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = FrontendKey> {
        self.frontends.keys().copied()
    }

    pub fn port(&self, key: &FrontendKey) -> Option<&Arc<ServicePort>> {
        self.frontends.get(key)
    }

    /// The keys that a new flow to `destination` is matched on, in their order.
    pub fn keys_at(&self, destination: SocketAddr, protocol: Protocol) -> impl Iterator<Item = FrontendKey> {
        let is_on_node = self.host.has_node_ports_on(destination.ip());
        let node_port = is_on_node.then(|| FrontendKey::node_port(destination.port(), protocol));
        [FrontendKey::at(destination, protocol)]
            .into_iter()
            .chain(node_port)
            .chain(self.ranges.at(destination, protocol))
    }

    pub fn key_at(&self, destination: SocketAddr, protocol: Protocol) -> Option<FrontendKey> {
        self.keys_at(destination, protocol).find(|key| self.frontends.contains_key(key))
    }

    pub fn ranges(&self) -> &RangeKeys {
        &self.ranges
    }

    pub fn port_at(&self, destination: SocketAddr, protocol: Protocol) -> Option<&Arc<ServicePort>> {
        self.keys_at(destination, protocol).find_map(|key| self.port(&key))
    }

    pub fn is_refused(&self, id: &PortId) -> bool {
        self.refused.contains_key(id)
    }

    /// Why this node does not serve the port as it is planned, if it does not.
    pub fn why_left_out(&self, port: &ServicePort) -> Option<&str> {
        self.refused.get(&port.id).map(|(_, cause)| &**cause).or_else(|| port.why_not_relayed())
    }

    /// The Services that have a port left out which another node may well serve.
    pub fn served_in_part(&self) -> impl Iterator<Item = &Name> {
        self.refused.keys().chain(&self.without_listener).map(|id| &id.service)
    }
}
