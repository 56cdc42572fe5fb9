//! What is known of this node's Node, and what follows when that is too little.

use std::collections::HashSet;
use std::sync::Arc;

use super::Notice;
use super::host::Settings;
use super::net::Family;
use super::objects::{Content, Kind, Name, Node};

#[derive(Debug, Default)]
pub(super) struct OwnNode {
    /// These outlive the object: its deletion must not open NodePorts wider or end masquerading.
    pub facts: Arc<Node>,
    /// Set while the object exists.
    name: Option<Name>,
    has_existed: bool,
    others: HashSet<Name>,
}

impl OwnNode {
    pub fn note(&mut self, name: &Name, content: &Content) {
        match content {
            Content::OtherNode => _ = self.others.insert(name.clone()),
            Content::Absent => _ = (self.others.remove(name), self.name.take_if(|own| own == name)),
            _ => (self.name, self.has_existed) = (Some(name.clone()), true),
        }
    }

    pub fn known(&self) -> impl Iterator<Item = &Name> {
        self.name.iter().chain(&self.others)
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
