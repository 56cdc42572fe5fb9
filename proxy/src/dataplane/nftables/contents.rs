//! What one family's table should hold, and how a change alters that. Nothing here talks to the kernel.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::Options;
use super::batch::Batch;
use super::chains::{self, Shared};
use super::placement::{Placement, Sticky, Tags};
use super::recover::Affinities;
use super::sets::{Element, Packed, Set};
use super::syntax::Chain;
use super::uses::Uses;
use crate::model::{Change, FrontendKey, Host, PortId, ServicePort};

pub struct Contents {
    pub options: Options,
    /// Whether the kernel forbids the rules by which all ports share one affinity map.
    pub has_sticky_chains: bool,
    pub placements: HashMap<PortId, Placement>,
    /// For each port that leads to the relay, what serves in its place while no relay listens.
    pub direct: HashMap<PortId, Arc<ServicePort>>,
    /// Listeners that no port leads to any longer, and that must still refuse whoever dials them.
    lingering: Vec<FrontendKey>,
    tags: Tags,
    shared_chains: Uses<Shared>,
    cluster_ips: Uses<IpAddr>,
    listeners: Uses<FrontendKey>,
}

impl Contents {
    pub fn new(options: Options) -> Self {
        let (placements, direct, lingering, tags, shared_chains, cluster_ips, listeners) = Default::default();
        let has_sticky_chains = false;
        Self { options, has_sticky_chains, placements, direct, lingering, tags, shared_chains, cluster_ips, listeners }
    }

    pub fn set_lingering(&mut self, listeners: Vec<FrontendKey>) {
        listeners.iter().for_each(|listener| self.listeners.count(*listener, 1));
        std::mem::replace(&mut self.lingering, listeners).into_iter().for_each(|it| self.listeners.count(it, -1));
    }

    /// Ports keep their slots and affinity numbers, from this run or from what an earlier one `left`.
    pub fn place_all(&mut self, ports: &[Arc<ServicePort>], left: &Affinities) {
        let empty = Self { has_sticky_chains: self.has_sticky_chains, ..Self::new(self.options) };
        let Self { placements: before, direct, lingering, .. } = std::mem::replace(self, empty);
        self.direct = direct;
        self.set_lingering(lingering);
        self.placements.reserve(ports.len());
        for port in ports {
            let before = before.get(&port.id);
            let sticky = before.and_then(|it| it.sticky.as_deref()).or_else(|| left.of(port));
            let placement = self.place(port, before, sticky);
            self.placements.insert(port.id.clone(), placement);
        }
        self.shared_chains.settle();
        self.cluster_ips.settle();
        self.listeners.settle();
    }

    pub fn chains(&self, host: &Host) -> Vec<Chain> {
        let mut shared = Vec::from_iter(self.shared_chains.used());
        shared.sort_unstable();
        let mut chains = chains::fixed(host, self.options);
        chains.extend((!self.has_sticky_chains).then(chains::sticky_deliver));
        chains.extend(shared.iter().map(|it| it.chain(host, self.options)));
        chains
    }

    pub fn sets(&self) -> impl Iterator<Item = Set> + use<> {
        Set::all().chain(self.has_sticky_chains.then_some(Set::Clients))
    }

    pub fn each_element(&self, host: &Host, mut visit: impl FnMut(Element)) {
        chains::fixed_elements(host).for_each(&mut visit);
        self.cluster_ips.used().for_each(|address| visit(Element::address(Set::ClusterIps, address)));
        self.listeners.used().map(guard).for_each(&mut visit);
        self.placements.values().for_each(|placement| placement.elements(self.options, &mut visit));
    }

    /// Puts the elements that differ in `batch`, and returns the chains that came into use and those that left it.
    pub fn change(&mut self, changes: &[Change], batch: &mut Batch) -> (Vec<Shared>, Vec<Shared>) {
        changes.iter().for_each(|change| self.change_port(change, batch));
        let (added, removed) = self.cluster_ips.settle();
        added.into_iter().for_each(|address| batch.add(&Element::address(Set::ClusterIps, address)));
        removed.into_iter().for_each(|address| batch.delete(&Element::address(Set::ClusterIps, address)));
        let (added, removed) = self.listeners.settle();
        added.into_iter().for_each(|listener| batch.add(&guard(listener)));
        removed.into_iter().for_each(|listener| batch.delete(&guard(listener)));
        self.shared_chains.settle()
    }

    fn change_port(&mut self, change: &Change, batch: &mut Batch) {
        let before = self.placements.remove(&change.id);
        let mut unwanted = HashSet::new();
        if let Some(before) = &before {
            self.count_uses(before, -1);
            self.tags.release(before);
            before.elements(self.options, &mut |element| _ = unwanted.insert(element));
        }
        if let Some(port) = &change.new {
            let sticky = before.as_ref().and_then(|it| it.sticky.as_deref());
            let placement = self.place(port, before.as_ref(), sticky);
            placement.elements(self.options, &mut |element| {
                if !unwanted.remove(&element) {
                    batch.add(&element);
                }
            });
            self.placements.insert(change.id.clone(), placement);
        }
        unwanted.iter().for_each(|element| batch.delete(element));
    }

    fn place(&mut self, port: &Arc<ServicePort>, before: Option<&Placement>, sticky: Option<&Sticky>) -> Placement {
        let (direct, tags) = (self.direct.get(&port.id), (!self.has_sticky_chains).then_some(&mut self.tags));
        let mut placement = Placement::new(direct.unwrap_or(port).clone(), before, sticky, tags);
        placement.steered = direct.map(|_| port.clone());
        self.count_uses(&placement, 1);
        placement
    }

    fn count_uses(&mut self, placement: &Placement, by: isize) {
        placement.chains().for_each(|chain| self.shared_chains.count(chain, by));
        self.cluster_ips.count(placement.port.cluster_ip, by);
        for listener in placement.given().lists.iter().flatten().filter(|_| self.options.relay) {
            self.listeners.count(FrontendKey::at(*listener, placement.port.id.protocol), by);
        }
    }
}

fn guard(listener: FrontendKey) -> Element {
    Element::member(Set::RelayPorts, Packed::frontend(&listener))
}
