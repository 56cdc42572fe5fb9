//! What is known of this node's Node, and what follows when that is too little. Of other Nodes, only their addresses.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use super::host::Settings;
use super::net::Family;
use super::objects::{Content, Kind, Name, Node, OtherNode};
use super::{Notice, Peer, Tunnel};

#[derive(Debug, Default)]
pub(super) struct OwnNode {
    /// These outlive the object: its deletion must not open NodePorts wider or end masquerading.
    pub facts: Arc<Node>,
    /// Set while the object exists.
    name: Option<Name>,
    has_existed: bool,
    others: HashMap<Name, Arc<OtherNode>>,
}

impl OwnNode {
    /// Returns whether another Node came, went or changed.
    pub fn note(&mut self, name: &Name, content: &Content, settings: &Settings) -> bool {
        match content {
            Content::OtherNode(node) => return self.others.insert(name.clone(), node.clone()).as_ref() != Some(node),
            Content::Absent => {
                self.name.take_if(|own| own == name);
                return self.others.remove(name).is_some();
            }
            Content::Unreadable if name.name() != settings.node_name => {}
            _ => (self.name, self.has_existed) = (Some(name.clone()), true),
        }
        false
    }

    /// Sorted.
    pub fn addresses_of_others(&self, family: Family) -> Vec<IpAddr> {
        let mut addresses = Vec::from_iter(self.others.values().filter_map(|node| node.addresses[family]));
        addresses.sort_unstable();
        addresses.dedup();
        addresses
    }

    fn tunnel_address(&self) -> Option<IpAddr> {
        Family::ALL.into_iter().find_map(|family| self.facts.addresses[family])
    }

    /// Other nodes know the Node's addresses, and not `--bind-address`.
    pub fn tunnel(&self, family: Family, settings: &Settings, mtu: u32) -> Option<Tunnel> {
        let (port, own) =
            (settings.tunnel_port.ok()?, Peer { address: self.tunnel_address()?, key: self.facts.tunnel_key });
        Some(Tunnel { port, own, address: self.facts.addresses[family]?, mtu })
    }

    pub fn peer(&self, name: &str) -> Option<Peer> {
        let node = self.others.get(&Name::new("", name))?;
        Some(Peer { address: node.addresses[Family::of(self.tunnel_address()?)]?, key: node.tunnel_key })
    }

    pub fn known(&self) -> impl Iterator<Item = &Name> {
        self.name.iter().chain(self.others.keys())
    }

    /// Whether the node may have a primary address that is not known. A family without one must then stay closed.
    pub fn is_address_in_doubt(&self, settings: &Settings) -> bool {
        let has_none = Family::ALL.into_iter().all(|family| self.facts.addresses[family].is_none());
        // A manifest may give a Node for its zone alone.
        let is_awaited = settings.needs_node || (!self.has_existed && !self.others.is_empty());
        self.facts.has_unreadable_address || (has_none && is_awaited)
    }

    pub fn notice(&self, settings: &Settings) -> Option<Notice> {
        let name = &settings.node_name;
        let in_doubt = self.is_address_in_doubt(settings);
        let is_closed = |family| settings.node_port_ranges(family, &self.facts, in_doubt).is_empty();
        let (reason, cause, cure) = match self.name {
            None if self.is_expected(settings) => (
                Notice::NODE_NOT_FOUND,
                "does not exist",
                "--hostname-override must give the name that the kubelet uses",
            ),
            Some(_) if Family::ALL.into_iter().all(is_closed) => (
                Notice::NODE_WITHOUT_ADDRESS,
                "has no InternalIP or ExternalIP",
                "give it one, or set --nodeport-addresses",
            ),
            _ => return None,
        };
        let effect = if Family::ALL.into_iter().all(is_closed) { ", so no address serves NodePorts" } else { "" };
        let message = format!("the Node {name:?} {cause}{effect}; {cure}");
        Some(Notice { kind: Kind::Node, object: Name::new("", name), reason, message })
    }

    /// Manifests may do without Nodes altogether.
    fn is_expected(&self, settings: &Settings) -> bool {
        settings.needs_node || self.has_existed || !self.others.is_empty()
    }
}
