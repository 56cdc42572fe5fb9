//! What one family's table should hold, and how a change alters that. Nothing here talks to the kernel.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use model::{Change, FrontendKey, Host, Pings, PortId, Protocol, Relay, ServicePort};

use super::batch::Batch;
use super::chains::{self, SharedChain};
use super::direct::{DirectSet, Gathering};
use super::edits::Edits;
use super::placement::{Placement, Sticky, Tags};
use super::plain::{self, Plain};
use super::sets::{Element, Packed, Set};
use super::syntax::Chain;
use super::{Options, TABLE, pings, sources};
use crate::stages::uses::Uses;

pub type Stickies = HashMap<PortId, Arc<Sticky>>;

/// Holds only what ports share, and what does not follow from a port. The ports themselves are the table's.
pub struct Contents {
    options: Options,
    pub host: Arc<Host>,
    relay: Relay,
    nodes: Arc<Vec<IpAddr>>,
    gathering: Gathering,
    pub stickies: Stickies,
    tags: Tags,
    shared_chains: Uses<SharedChain>,
    plain: Uses<Plain>,
    cluster_ips: Uses<IpAddr>,
    listeners: Uses<FrontendKey>,
    ranges: Uses<Protocol>,
    pings: Pings,
}

impl Contents {
    /// Ports keep the affinity numbers that they had `before`.
    pub fn new<'a>(
        options: Options,
        host: Arc<Host>,
        relay: Relay,
        nodes: Arc<Vec<IpAddr>>,
        ports: &[Arc<ServicePort>],
        before: impl Fn(&ServicePort) -> Option<&'a Sticky>,
    ) -> Self {
        let (stickies, tags, shared_chains, cluster_ips, mut listeners): (_, _, _, _, Uses<_>) = Default::default();
        relay.retired.iter().for_each(|listener| listeners.count(*listener, 1));
        let (nodes, gathering) = (if options.direct.is_some() { nodes } else { Arc::default() }, Gathering::default());
        let (plain, ranges, pings) = Default::default();
        let mut contents = Self {
            options,
            host,
            relay,
            nodes,
            gathering,
            stickies,
            tags,
            shared_chains,
            plain,
            cluster_ips,
            listeners,
            ranges,
            pings,
        };
        ports.iter().for_each(|port| contents.add(port, before(port)));
        contents.settle_pings(None);
        contents.shared_chains.settle();
        contents.plain.settle();
        contents.ranges.settle();
        contents.cluster_ips.settle();
        contents.listeners.settle();
        contents.gathering.settle();
        contents
    }

    pub fn batch(&self) -> Batch {
        let mut batch = Batch::new(self.host.family, TABLE);
        batch.counts = self.options.counts;
        batch
    }

    pub fn chains(&self) -> Vec<Chain> {
        let mut shared = Vec::from_iter(self.shared_chains.used().flat_map(|it| it.chains(&self.host, self.options)));
        shared.sort_unstable_by(|left, right| left.name.cmp(&right.name));
        let mut chains = chains::fixed(&self.host, self.options, &self.range_protocols());
        chains.extend((!self.options.has_sticky_chains).then(chains::sticky_deliver));
        chains.extend(shared);
        chains.push(plain::chain(self.host.family, self.plain.used()));
        chains
    }

    fn range_protocols(&self) -> Vec<Protocol> {
        Vec::from_iter(BTreeSet::from_iter(self.ranges.used()))
    }

    pub fn sets(&self) -> impl Iterator<Item = Set> + use<> {
        let mut optional = BTreeSet::from_iter(self.shared_chains.used().flat_map(|chain| chain.optional_sets()));
        optional.extend(self.plain.used().map(Set::Plain));
        optional.extend(self.host.answers_pings.then_some(Set::Pings));
        self.options.sets().for_each(|set| _ = optional.remove(&set));
        self.options.sets().chain(optional)
    }

    /// `ports` are those that it has been given.
    pub fn each_element<'a>(&self, ports: impl Iterator<Item = &'a Arc<ServicePort>>, mut visit: impl FnMut(Element)) {
        chains::fixed_elements(&self.host).for_each(&mut visit);
        self.shared_chains.used().for_each(|chain| ranges_of(&chain, &mut visit));
        self.cluster_ips.used().map(cluster_ip).for_each(&mut visit);
        self.pings.audiences().map(|(address, audience)| pings::element(address, audience)).for_each(&mut visit);
        self.listeners.used().map(guard).for_each(&mut visit);
        self.nodes.iter().map(node).chain(self.gathering.elements()).for_each(&mut visit);
        ports.for_each(|port| self.placement(port).elements(self.options, &mut visit));
    }

    /// Whether the port needs one of these chains or elements.
    pub fn needs_any(&self, port: &ServicePort, chains: &HashSet<String>, elements: &HashSet<Element>) -> bool {
        let (placement, mut found) = (self.placement(port), false);
        let mut check = |element| found |= elements.contains(&element);
        placement.elements(self.options, &mut check);
        let shared = HashSet::<_>::from_iter(placement.chains());
        shared.iter().for_each(|chain| ranges_of(chain, &mut check));
        found || shared.iter().flat_map(SharedChain::names).any(|name| chains.contains(&name))
    }

    pub fn set_host(&mut self, host: &Arc<Host>, edits: &mut Edits) {
        let before = std::mem::replace(&mut self.host, host.clone());
        self.pings.follow_host(&before, host);
        let old_chains = chains::fixed(&before, self.options, &self.range_protocols());
        let fixed = chains::fixed(host, self.options, &self.range_protocols())
            .into_iter()
            .filter(|chain| !old_chains.contains(chain));
        let entries =
            self.shared_chains.used().filter(|it| before.pods != host.pods && matches!(it, SharedChain::Entry(_)));
        fixed.chain(entries.flat_map(|it| it.chains(host, self.options))).for_each(|chain| edits.replace_chain(&chain));
        let [old, new] = [&before, host].map(|host| HashSet::<_>::from_iter(chains::fixed_elements(host)));
        old.difference(&new).for_each(|element| edits.delete(element));
        new.difference(&old).for_each(|element| edits.add(element));
    }

    pub fn set_nodes(&mut self, nodes: &Arc<Vec<IpAddr>>, edits: &mut Edits) {
        if self.options.direct.is_some() && self.nodes != *nodes {
            let before = std::mem::replace(&mut self.nodes, nodes.clone());
            before.iter().filter(|it| nodes.binary_search(it).is_err()).for_each(|it| edits.delete(&node(it)));
            nodes.iter().filter(|it| before.binary_search(it).is_err()).for_each(|it| edits.add(&node(it)));
        }
    }

    pub fn change(&mut self, changes: &[Change], relay: &Relay, edits: &mut Edits) {
        if self.relay.retired != relay.retired {
            relay.retired.iter().for_each(|listener| self.listeners.count(*listener, 1));
            let before = std::mem::replace(&mut self.relay.retired, relay.retired.clone());
            before.into_iter().for_each(|listener| self.listeners.count(listener, -1));
        }
        changes.iter().for_each(|change| self.change_port(change, edits));
        if self.ranges.settle() != (vec![], vec![]) {
            edits.replace_chain(&chains::services(&self.host, &self.range_protocols()));
        }
        self.settle_pings(Some(edits));
        let (added, removed) = self.cluster_ips.settle();
        added.into_iter().for_each(|address| edits.add(&cluster_ip(address)));
        removed.into_iter().for_each(|address| edits.delete(&cluster_ip(address)));
        let (added, removed) = self.listeners.settle();
        added.into_iter().for_each(|listener| edits.add(&guard(listener)));
        removed.into_iter().for_each(|listener| edits.delete(&guard(listener)));
        let (added, removed) = self.gathering.settle();
        removed.iter().for_each(|element| edits.delete(element));
        added.iter().for_each(|element| edits.add(element));
        let (added, removed) = self.shared_chains.settle();
        // To declare a set that is there does nothing. An empty one costs nothing, so it stays.
        BTreeSet::from_iter(added.iter().flat_map(SharedChain::optional_sets))
            .into_iter()
            .for_each(|set| edits.add_set(set));
        for chain in added {
            ranges_of(&chain, &mut |element| edits.add(&element));
            chain.chains(&self.host, self.options).iter().for_each(|chain| edits.add_chain(chain));
        }
        for chain in removed {
            ranges_of(&chain, &mut |element| edits.delete(&element));
            chain.names().iter().for_each(|name| edits.delete_chain(name));
        }
        self.settle_plain(edits);
    }

    fn settle_plain(&mut self, edits: &mut Edits) {
        let (added, removed) = self.plain.settle();
        added.iter().for_each(|plain| edits.add_set(Set::Plain(*plain)));
        let with = |more: &[Plain]| plain::chain(self.host.family, self.plain.used().chain(more.iter().copied()));
        let [before, after] = [(!added.is_empty()).then(|| with(&removed)), (!removed.is_empty()).then(|| with(&[]))];
        edits.replace_chain_in_two_steps(before.as_ref(), after.as_ref());
    }

    fn settle_pings(&mut self, mut edits: Option<&mut Edits>) {
        for (address, [old, new]) in self.pings.settle(&self.host) {
            for (audience, by, edit) in [(old, -1, Edits::delete as fn(&mut Edits, &Element)), (new, 1, Edits::add)] {
                let Some(audience) = audience else { continue };
                edits.iter_mut().for_each(|edits| edit(edits, &pings::element(address, &audience)));
                self.shared_chains.count(SharedChain::Ping(audience), by);
            }
        }
    }

    fn change_port(&mut self, change: &Change, edits: &mut Edits) {
        let mut sticky = None;
        if let Some(old) = &change.old {
            self.count_uses(old, -1);
            sticky = self.stickies.remove(&old.id).inspect(|sticky| self.tags.release(sticky));
        }
        change.new.iter().for_each(|new| self.add(new, sticky.as_deref()));
        let old = change.old.as_deref().map(|old| Placement::new(old, &self.relay, sticky.as_deref()));
        let (new, mut unwanted) = (change.new.as_deref().map(|new| self.placement(new)), HashSet::new());
        old.iter().for_each(|old| old.elements_beside(new.as_ref(), self.options, &mut |it| _ = unwanted.insert(it)));
        if let Some(new) = &new {
            new.elements_beside(old.as_ref(), self.options, &mut |element| {
                if !unwanted.remove(&element) {
                    edits.add(&element);
                }
            });
        }
        unwanted.iter().for_each(|element| edits.delete(element));
    }

    fn add(&mut self, port: &ServicePort, before: Option<&Sticky>) {
        let is_always_relayed = port.listeners.is_some() && !self.relay.has_fallback;
        if port.affinity_seconds.is_some()
            && !self.options.has_sticky_chains
            && !port.shares_affinity
            && !is_always_relayed
        {
            self.stickies.insert(port.id.clone(), self.tags.assign(port, before).into());
        }
        self.count_uses(port, 1);
    }

    fn placement<'a>(&'a self, port: &'a ServicePort) -> Placement<'a> {
        Placement::new(port, &self.relay, sticky_of(&self.stickies, port))
    }

    fn count_uses(&mut self, port: &ServicePort, by: isize) {
        let placement = Placement::new(port, &self.relay, sticky_of(&self.stickies, port));
        placement.chains().for_each(|it| self.shared_chains.count(it, by));
        placement.plain().into_iter().for_each(|it| self.plain.count(it, by));
        self.cluster_ips.count(port.cluster_ip, by);
        if port.is_range() {
            self.ranges.count(port.id.protocol, by);
        }
        self.pings.count(&self.host, port, by);
        if self.options.direct.is_some() {
            self.gathering.count(port, by);
        }
        port.listeners_in_use().for_each(|it| self.listeners.count(FrontendKey::at(it, port.id.protocol), by));
    }
}

fn sticky_of<'a>(stickies: &'a Stickies, port: &ServicePort) -> Option<&'a Sticky> {
    port.affinity_seconds.and_then(|_| stickies.get(&port.id)).map(Arc::as_ref)
}

fn ranges_of(chain: &SharedChain, visit: &mut impl FnMut(Element)) {
    if let SharedChain::Sources(list) = chain {
        sources::elements(list).for_each(visit);
    }
}

fn cluster_ip(address: IpAddr) -> Element {
    Element::address(Set::ClusterIps, address)
}

fn node(address: &IpAddr) -> Element {
    Element::address(Set::Direct(DirectSet::Nodes), *address)
}

fn guard(listener: FrontendKey) -> Element {
    Element::member(Set::RelayPorts, Packed::frontend(&listener))
}
