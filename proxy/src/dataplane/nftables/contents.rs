//! What one family's table should hold, and how a change alters that. Nothing here talks to the kernel.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::Options;
use super::batch::Batch;
use super::chains::{self, Shared};
use super::placement::{Placement, Tags};
use super::recover::Affinities;
use super::sets::{Element, Set};
use super::syntax::Chain;
use super::uses::Uses;
use crate::model::{Change, Host, PortId, ServicePort};

pub struct Contents {
    pub options: Options,
    /// Whether the kernel forbids the rules by which all ports share one affinity map.
    pub has_sticky_chains: bool,
    pub placements: HashMap<PortId, Placement>,
    tags: Tags,
    shared_chains: Uses<Shared>,
    cluster_ips: Uses<IpAddr>,
}

impl Contents {
    pub fn new(options: Options) -> Self {
        let (placements, tags, shared_chains, cluster_ips) = Default::default();
        Self { options, has_sticky_chains: false, placements, tags, shared_chains, cluster_ips }
    }

    /// Ports keep their slots and affinity numbers, from this run or from what an earlier one `left`.
    pub fn place_all(&mut self, ports: &[Arc<ServicePort>], left: &Affinities) {
        let empty = Self { has_sticky_chains: self.has_sticky_chains, ..Self::new(self.options) };
        let before = std::mem::replace(self, empty).placements;
        self.placements.reserve(ports.len());
        for port in ports {
            let before = before.get(&port.id);
            let sticky = before.and_then(|it| it.sticky.as_deref()).or_else(|| left.of(port));
            let placement = Placement::new(port.clone(), before, sticky, self.tags());
            self.count_uses(&placement, 1);
            self.placements.insert(port.id.clone(), placement);
        }
        self.shared_chains.settle();
        self.cluster_ips.settle();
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
        self.placements.values().for_each(|placement| placement.elements(self.options, &mut visit));
    }

    /// Puts the elements that differ in `batch`, and returns the chains that came into use and those that left it.
    pub fn change(&mut self, changes: &[Change], batch: &mut Batch) -> (Vec<Shared>, Vec<Shared>) {
        changes.iter().for_each(|change| self.change_port(change, batch));
        let (added, removed) = self.cluster_ips.settle();
        added.into_iter().for_each(|address| batch.add(&Element::address(Set::ClusterIps, address)));
        removed.into_iter().for_each(|address| batch.delete(&Element::address(Set::ClusterIps, address)));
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
            let placement = Placement::new(port.clone(), before.as_ref(), sticky, self.tags());
            self.count_uses(&placement, 1);
            placement.elements(self.options, &mut |element| {
                if !unwanted.remove(&element) {
                    batch.add(&element);
                }
            });
            self.placements.insert(change.id.clone(), placement);
        }
        unwanted.iter().for_each(|element| batch.delete(element));
    }

    fn tags(&mut self) -> Option<&mut Tags> {
        (!self.has_sticky_chains).then_some(&mut self.tags)
    }

    fn count_uses(&mut self, placement: &Placement, by: isize) {
        placement.chains().for_each(|chain| self.shared_chains.count(chain, by));
        self.cluster_ips.count(placement.port.cluster_ip, by);
    }
}
