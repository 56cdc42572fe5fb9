//! The known objects, what was last planned from them, and the difference.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use smallvec::SmallVec;

use super::balance::{Memory, Tally, Terms};
use super::claims::Claims;
use super::direct::{Affected, Observation};
use super::frontends::Planner;
use super::host::{Host, Settings};
use super::net::{Family, PerFamily};
use super::objects::{Content, Kind, Name, Node, Object, Service, Slice};
use super::own_node::OwnNode;
use super::plan::{Change, FrontendKey, PortId, ServicePort};
use super::port_ranges::{RangeClaims, RangePlanner};
use super::{Algorithm, Lack, Notice, PortRanges, Table};

#[derive(Clone, Debug)]
pub enum Update {
    Object(Object),
    /// Every object of this kind follows.
    ListStarted(Kind),
    /// The objects that the list did not hold are gone.
    ListFinished(Kind),
    /// Whether the lists of Nodes have them all, or the server refuses that. Until this comes they have only this node's.
    AllNodesListed(bool),
    /// The addresses on this host's interfaces.
    LocalAddresses(Vec<IpAddr>),
    /// A backend has begun or ceased to fail connects to this TCP port of a cluster IP.
    Failing {
        frontend: SocketAddr,
        backend: SocketAddr,
        fails: bool,
    },
    /// The connections of a least-connections port have been counted. It names each backend that the port had
    /// when the count began.
    Counted {
        port: PortId,
        family: Family,
        tallies: BTreeMap<SocketAddr, Tally>,
    },
    Lacks(Lack),
    Observed(Observation),
}

/// What the updates since the last [`Model::settle`] amount to.
#[derive(Debug, Default)]
pub struct Delta {
    pub changes: PerFamily<Vec<Change>>,
    /// Notices that were not true before.
    pub notices: Vec<Notice>,
    /// The slices that have been replaced or deleted, which alone know the names of the endpoints that went.
    pub former_slices: Vec<Arc<Slice>>,
    /// How many object updates changed nothing that a packet could notice.
    pub skipped: u64,
}

#[derive(Debug, Default)]
struct Entry {
    service: Option<Arc<Service>>,
    slices: SmallVec<[(Name, Arc<Slice>); 1]>,
    /// Sorted by id.
    planned: PerFamily<Box<[Arc<ServicePort>]>>,
}

#[derive(Debug)]
pub struct Model {
    pub(super) settings: Settings,
    entries: HashMap<Name, Entry>,
    /// The Service that each slice belongs to.
    slice_owners: HashMap<Name, Name>,
    claims: Claims,
    range_claims: RangeClaims,
    /// Whether a Service has ever had port ranges on a balancer's address, which must be no Node's.
    wants_all_nodes: bool,
    has_all_nodes: Option<bool>,
    node: OwnNode,
    node_notices: Vec<Notice>,
    /// As in [`Table::nodes`].
    other_nodes: PerFamily<Arc<Vec<IpAddr>>>,
    /// Those that have come, gone or changed since the last plan.
    changed_nodes: HashSet<Box<str>>,
    service_cidrs: BTreeMap<Name, Vec<IpNet>>,
    local_addresses: Vec<IpAddr>,
    /// The backends that fail, by the cluster IP's port, the oldest first.
    failing: HashMap<IpAddr, Vec<(SocketAddr, SocketAddr)>>,
    pub(super) memory: Memory,
    listed: HashSet<Kind>,
    is_complete: bool,
    /// For each list under way, the known objects that it has not shown yet.
    unseen: HashMap<Kind, HashSet<Name>>,
    /// The Services to plan again, each with the number of updates that led there.
    dirty: HashMap<Name, u64>,
    flaws: HashMap<(Kind, Name), Vec<Notice>>,
    service_notices: HashMap<Name, Vec<Notice>>,
    delta: Delta,
}

impl Model {
    pub fn new(settings: Settings) -> Self {
        Self {
            // Manifests are read whole.
            has_all_nodes: (!settings.needs_node).then_some(true),
            settings,
            range_claims: RangeClaims::default(),
            wants_all_nodes: false,
            is_complete: false,
            entries: HashMap::default(),
            slice_owners: HashMap::default(),
            claims: Claims::default(),
            node: OwnNode::default(),
            node_notices: Vec::new(),
            other_nodes: Default::default(),
            changed_nodes: HashSet::default(),
            service_cidrs: BTreeMap::new(),
            local_addresses: Vec::new(),
            failing: HashMap::default(),
            memory: Memory::default(),
            listed: HashSet::default(),
            unseen: HashMap::default(),
            dirty: HashMap::default(),
            flaws: HashMap::default(),
            service_notices: HashMap::default(),
            delta: Delta::default(),
        }
    }

    pub fn apply(&mut self, update: Update) {
        match update {
            Update::Object(object) => self.set(object),
            Update::ListStarted(kind) => drop(self.unseen.insert(kind, self.known(kind))),
            Update::ListFinished(kind) => {
                for name in self.unseen.remove(&kind).unwrap_or_default() {
                    self.set(Object::deleted(kind, name));
                }
                self.listed.insert(kind);
            }
            Update::LocalAddresses(mut addresses) => {
                addresses.sort_unstable();
                addresses.dedup();
                let before = std::mem::replace(&mut self.local_addresses, addresses.clone());
                self.touch_ranges_at(before.into_iter().chain(addresses));
            }
            Update::AllNodesListed(has) => {
                if self.has_all_nodes.replace(has) != Some(has) {
                    self.range_claims.services().for_each(|it| _ = self.dirty.entry(it.clone()).or_default());
                }
            }
            Update::Failing { frontend, backend, fails } => self.set_failing(frontend, backend, fails),
            Update::Counted { port, family, tallies } => self.count(port, family, &tallies),
            Update::Lacks(lack) => {
                self.settings.lacks.push(lack);
                self.touch_all();
            }
            Update::Observed(observation) => match self.memory.direct.note(observation) {
                Affected::Nobody => {}
                Affected::One(service) => _ = self.dirty.entry(service).or_default(),
                Affected::All => self.touch_all(),
            },
        }
        self.is_complete |=
            self.listed.len() == Kind::ALL.len() && (!self.wants_all_nodes || self.has_all_nodes.is_some());
    }

    /// The same, for a caller that begins from [`Self::ports`] and not from the first changes.
    ///
    /// While the lists arrive, a usual Service is planned as soon as it has a slice. Another slice undoes that.
    pub fn apply_and_plan_ahead(&mut self, update: Update) {
        let service = match &update {
            _ if self.is_complete || !self.listed.contains(&Kind::Node) => None,
            Update::Object(Object { content: Content::Service(_), name, .. }) => Some(name.clone()),
            Update::Object(Object { content: Content::Slice(slice), .. }) => Some(slice.service.clone()),
            _ => None,
        };
        self.apply(update);
        let Some(name) = service.filter(|name| self.dirty.contains_key(name)) else { return };
        let Some(entry) = self.entries.get_mut(&name) else { return };
        // The slots of a first plan are in the order of the addresses, as a restart expects to find them.
        entry.planned = PerFamily::default();
        // What the others ask for begins with their first plan.
        let is_usual = |service: &Arc<Service>| {
            let terms = Terms::new(service, &self.settings, |_, _| {});
            terms.algorithm == Algorithm::Random && terms.slow_start.is_none() && !terms.is_direct
        };
        if entry.slices.len() == 1 && entry.service.as_ref().is_some_and(is_usual) {
            self.dirty.remove(&name);
            self.plan_again(&name);
            Family::ALL.into_iter().for_each(|family| self.delta.changes[family].clear());
        }
    }

    /// The next [`Self::settle`] goes by this time.
    pub fn set_time(&mut self, now: Instant) {
        self.memory.set_time(now).for_each(|service| _ = self.dirty.entry(service.clone()).or_default());
    }

    /// When the plan changes without an update, as it does during a slow start.
    pub fn due_at(&self) -> Option<Instant> {
        self.memory.next_step()
    }

    /// Whether every kind has been listed. Until then the plan would lack Services that do exist.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn wants_all_nodes(&self) -> bool {
        self.wants_all_nodes
    }

    /// Plans the Services that updates have touched, and returns what differs from the last plan.
    pub fn settle(&mut self) -> Delta {
        self.follow_other_nodes();
        for (name, updates) in std::mem::take(&mut self.dirty) {
            if !self.plan_again(&name) {
                self.delta.skipped += updates;
            }
        }
        self.memory.direct.forget_inherited();
        let notice = self.node.notice(&self.settings).filter(|_| self.listed.contains(&Kind::Node));
        let notices = Vec::from_iter(notice.into_iter().chain(self.settings.notice_of_defaults()));
        self.delta.notices.extend(notices.iter().filter(|it| !self.node_notices.contains(it)).cloned());
        self.node_notices = notices;
        std::mem::take(&mut self.delta)
    }

    fn follow_other_nodes(&mut self) {
        let changed = std::mem::take(&mut self.changed_nodes);
        if changed.is_empty() {
            return;
        }
        self.other_nodes = PerFamily::from_fn(|family| self.node.addresses_of_others(family).into());
        for (service, entry) in self.memory.direct.services().filter_map(|it| self.entries.get_key_value(it)) {
            let ports = Family::ALL.into_iter().flat_map(|family| &entry.planned[family]);
            if ports.flat_map(|port| &port.direct).flat_map(|it| &it.nodes).any(|node| changed.contains(&node.name)) {
                self.dirty.entry(service.clone()).or_default();
            }
        }
    }

    pub fn host(&self, family: Family) -> Host {
        let ranges: Vec<_> = self.service_cidrs.values().flatten().copied().collect();
        let tunnel = self.node.tunnel(family, &self.settings, self.memory.direct.mtu());
        let host = Host::new(family, &self.settings, &self.node, &self.local_addresses, &ranges);
        let uplink = self.memory.direct.uplink.as_ref().filter(|_| host.pods.is_none()).map(|it| it.name.clone());
        Host { tunnel, uplink, ..host }
    }

    /// For [`Table::nodes`].
    pub fn other_nodes(&self, family: Family) -> Arc<Vec<IpAddr>> {
        self.other_nodes[family].clone()
    }

    /// The cloud that the Node says it is in.
    pub fn provider(&self) -> Option<&str> {
        self.node.facts.provider.as_deref()
    }

    pub fn ports(&self, family: Family) -> impl Iterator<Item = &Arc<ServicePort>> {
        self.entries.values().flat_map(move |entry| &entry.planned[family])
    }

    /// The table that the changes so far add up to.
    pub fn table(&self, family: Family) -> Table {
        let mut table = Table::new(self.host(family).into());
        table.nodes = self.other_nodes(family);
        table.apply(self.ports(family).cloned().map(Change::addition).collect());
        table
    }

    /// Whether load balancers should send traffic to this node.
    pub fn is_node_eligible(&self) -> bool {
        self.node.facts.eligible
    }

    pub fn service_uid(&self, name: &Name) -> Option<&str> {
        Some(&self.entries.get(name)?.service.as_ref()?.uid)
    }

    pub fn node_addresses(&self) -> impl Iterator<Item = IpAddr> {
        Family::ALL.into_iter().filter_map(|family| self.settings.primary_address(family, &self.node.facts))
    }

    pub fn slices_of(&self, service: &Name) -> impl Iterator<Item = &Arc<Slice>> {
        self.objects_of(service).1.iter().map(|(_, slice)| slice)
    }

    pub fn pod_cidr(&self, family: Family) -> Option<IpNet> {
        self.node.facts.pod_cidrs[family]
    }

    pub fn slices(&self) -> impl Iterator<Item = &Arc<Slice>> {
        self.entries.values().flat_map(|entry| &entry.slices).map(|(_, slice)| slice)
    }

    pub(super) fn zone(&self) -> Option<&str> {
        self.node.facts.zone.as_deref()
    }

    pub(super) fn objects_of(&self, name: &Name) -> (Option<&Service>, &[(Name, Arc<Slice>)]) {
        self.entries.get(name).map_or((None, &[]), |entry| (entry.service.as_deref(), &entry.slices[..]))
    }

    /// Everything that is wrong with the objects now.
    pub fn notices(&self) -> impl Iterator<Item = &Notice> {
        self.flaws.values().chain(self.service_notices.values()).flatten().chain(&self.node_notices)
    }

    fn known(&self, kind: Kind) -> HashSet<Name> {
        let flawed = self.flaws.keys().filter(|(of, _)| *of == kind).map(|(_, name)| name);
        let held: Vec<&Name> = match kind {
            Kind::Service => self.entries.iter().filter(|(_, it)| it.service.is_some()).map(|(name, _)| name).collect(),
            Kind::EndpointSlice => self.slice_owners.keys().collect(),
            Kind::ServiceCidr => self.service_cidrs.keys().collect(),
            Kind::Node => self.node.known().collect(),
        };
        flawed.chain(held).cloned().collect()
    }

    fn set(&mut self, Object { kind, name, flaws, warnings, content, .. }: Object) {
        if let Some(unseen) = self.unseen.get_mut(&kind) {
            unseen.remove(&name);
        }
        let moved = (kind == Kind::Node).then(|| self.node.note(&name, &content, &self.settings)).flatten();
        let is_new_peer = moved.is_some() && self.settings.tunnel_port.is_ok();
        self.touch_ranges_at(moved.into_iter().flatten());
        self.changed_nodes.extend(is_new_peer.then(|| name.name().into()));
        let notice = |(reason, message)| Notice { kind, object: name.clone(), reason, message };
        let notices = flaws.into_iter().map(|flaw| ("InvalidObject", flaw)).chain(warnings).map(notice).collect();
        replace_notices(&mut self.flaws, (kind, name.clone()), notices, &mut self.delta);

        let changed = match (kind, content) {
            (_, Content::Unreadable | Content::OtherNode(_)) => false,
            (_, Content::Service(service)) => self.set_service(name, Some(service)),
            (_, Content::Slice(slice)) => self.set_slice(name, Some(slice)),
            (_, Content::Node(node)) => self.set_node(node),
            (_, Content::ServiceCidr(ranges)) => self.service_cidrs.insert(name, ranges.clone()) != Some(ranges),
            (Kind::Service, Content::Absent) => self.set_service(name, None),
            (Kind::EndpointSlice, Content::Absent) => self.set_slice(name, None),
            (Kind::ServiceCidr, Content::Absent) => self.service_cidrs.remove(&name).is_some(),
            (Kind::Node, Content::Absent) => false,
        };
        self.delta.skipped += u64::from(!changed && !is_new_peer);
    }

    fn set_service(&mut self, name: Name, service: Option<Arc<Service>>) -> bool {
        if self.entries.get(&name).and_then(|entry| entry.service.as_ref()) == service.as_ref() {
            return false;
        }
        let entry = self.entries.entry(name.clone()).or_default();
        let mut affected = |other: &Name| _ = self.dirty.entry(other.clone()).or_default();
        if let Some(old) = &entry.service {
            self.claims.remove(&name, old, &mut affected);
            PortRanges::of(old, &self.settings).inspect(|_| self.range_claims.set(&name, old, None, &mut affected));
        }
        if let Some(new) = &service {
            self.claims.add(&name, new, &mut affected);
            if let ranges @ Some(_) = PortRanges::of(new, &self.settings) {
                self.range_claims.set(&name, new, ranges, &mut affected);
                self.wants_all_nodes |= !new.balancer_ips.is_empty();
            }
        }
        entry.service = service;
        *self.dirty.entry(name).or_default() += 1;
        true
    }

    fn set_slice(&mut self, name: Name, slice: Option<Arc<Slice>>) -> bool {
        let (mut touched, is_complete) = (None, self.is_complete());
        if let Some(owner) = self.slice_owners.get(&name)
            && let Some(entry) = self.entries.get_mut(owner)
            && let Some(index) = entry.slices.iter().position(|(held, _)| *held == name)
        {
            if let Some(equal) = slice.as_ref().filter(|it| **it == entry.slices[index].1) {
                // Its names may differ.
                let former = std::mem::replace(&mut entry.slices[index].1, equal.clone());
                let matters = entry.service.as_ref().is_some_and(|service| {
                    let terms = Terms::new(service, &self.settings, |_, _| {});
                    (terms.shares.is_some() && !former.roster.has_same_pods(&equal.roster))
                        || (terms.is_direct && !former.roster.has_same_nodes(&equal.roster))
                });
                if matters {
                    *self.dirty.entry(owner.clone()).or_default() += 1;
                }
                return matters;
            }
            let (_, former) = entry.slices.swap_remove(index);
            self.delta.former_slices.extend(is_complete.then_some(former));
            self.dirty.entry(owner.clone()).or_default();
            touched = self.slice_owners.remove(&name);
        }
        if let Some(slice) = slice {
            let owner = slice.service.clone();
            self.entries.entry(owner.clone()).or_default().slices.push((name.clone(), slice));
            self.slice_owners.insert(name, owner.clone());
            touched = Some(owner);
        }
        touched.map(|owner| *self.dirty.entry(owner).or_default() += 1).is_some()
    }

    fn set_failing(&mut self, frontend: SocketAddr, backend: SocketAddr, fails: bool) {
        let pairs = self.failing.entry(frontend.ip()).or_default();
        pairs.retain(|pair| *pair != (frontend, backend));
        pairs.extend(fails.then_some((frontend, backend)));
        self.failing.retain(|_, pairs| !pairs.is_empty());
        if let Some(name) =
            self.claims.winner(Family::of(frontend.ip()), &FrontendKey::at(frontend, super::Protocol::Tcp))
        {
            self.dirty.entry(name.clone()).or_default();
        }
    }

    fn count(&mut self, id: PortId, family: Family, tallies: &BTreeMap<SocketAddr, Tally>) {
        let Some(planned) = self.entries.get(&id.service).map(|entry| &entry.planned[family]) else { return };
        let Ok(pool) = planned.binary_search_by_key(&&id, |port| &port.id).map(|at| &planned[at].pool) else { return };
        if pool.algorithm() == Algorithm::LeastConnections
            && self.memory.loads.entry((id.clone(), family)).or_default().count(pool, id.protocol, tallies)
        {
            self.dirty.entry(id.service).or_default();
        }
    }

    fn set_node(&mut self, node: Arc<Node>) -> bool {
        if self.node.facts == node {
            return false;
        }
        self.node.facts = node;
        self.touch_all();
        true
    }

    fn touch_ranges_at(&mut self, addresses: impl Iterator<Item = IpAddr>) {
        for name in addresses.flat_map(|address| self.range_claims.services_at(address)) {
            self.dirty.entry(name.clone()).or_default();
        }
    }

    fn touch_all(&mut self) {
        for name in self.entries.keys() {
            self.dirty.entry(name.clone()).or_default();
        }
    }

    /// Returns whether any port of the Service changed.
    fn plan_again(&mut self, name: &Name) -> bool {
        let Some(entry) = self.entries.get_mut(name) else { return false };
        let mut notices = Vec::new();
        let mut changed = false;
        let say = |reason, message| notices.push(Notice::about_service(name, reason, message));
        let asked = entry.service.as_deref().map(|service| (service, Terms::new(service, &self.settings, say)));
        self.memory.follow_endpoints(name, asked.as_ref().and_then(|(_, terms)| terms.slow_start), &entry.slices);
        for family in Family::ALL {
            let ports = asked.as_ref().map_or_else(Vec::new, |(service, terms)| {
                let (settings, node, slices, memory) = (&self.settings, &self.node, &entry.slices[..], &self.memory);
                let tunnel = node.tunnel(family, settings, memory.direct.mtu());
                let rival = |key: &_| self.claims.winner(family, key).filter(|winner| *winner != name).cloned();
                let failing =
                    service.cluster_ips[family].and_then(|it| self.failing.get(&it)).map_or(&[][..], Vec::as_slice);
                let (claims, local_addresses, has_all_nodes) =
                    (&self.range_claims, &self.local_addresses[..], self.has_all_nodes);
                let of_ranges =
                    |ranges| RangePlanner { name, service, ranges, claims, node, local_addresses, has_all_nodes };
                let ranges =
                    &terms.port_ranges.map_or_else(Vec::new, |it| of_ranges(it).keys(family, &mut notices))[..];
                Planner { settings, node, tunnel, family, name, service, slices, failing, terms, memory, ranges }
                    .plan(rival, &mut notices)
            });
            let changes = &mut self.delta.changes[family];
            let before = changes.len();
            entry.planned[family] = diff(std::mem::take(&mut entry.planned[family]), ports, changes);
            changed |= changes.len() > before;
            self.memory.follow_ports(family, &changes[before..]);
        }
        if entry.service.is_none() && entry.slices.is_empty() {
            self.entries.remove(name);
        }
        replace_notices(&mut self.service_notices, name.clone(), notices, &mut self.delta);
        changed
    }
}

/// Merges two lists that are sorted by id. An unchanged port keeps its allocation, which the table shares.
fn diff(old: Box<[Arc<ServicePort>]>, new: Vec<ServicePort>, changes: &mut Vec<Change>) -> Box<[Arc<ServicePort>]> {
    let removal = |port: Arc<ServicePort>| Change { id: port.id.clone(), old: Some(port), new: None };
    let mut old = old.into_iter().peekable();
    let mut merged = Vec::with_capacity(new.len());
    for mut port in new {
        changes.extend(std::iter::from_fn(|| old.next_if(|before| before.id < port.id)).map(removal));
        let before = old.next_if(|before| before.id == port.id);
        before.iter().for_each(|before| port.pool.keep_slots(&before.pool));
        match before {
            Some(before) if *before == port => merged.push(before),
            before => {
                let port = Arc::new(port);
                changes.push(Change { id: port.id.clone(), old: before, new: Some(port.clone()) });
                merged.push(port);
            }
        }
    }
    changes.extend(old.map(removal));
    merged.into()
}

fn replace_notices<K: Eq + std::hash::Hash>(
    held: &mut HashMap<K, Vec<Notice>>,
    key: K,
    mut notices: Vec<Notice>,
    delta: &mut Delta,
) {
    // Both families may come to the same.
    notices.sort();
    notices.dedup();
    let before: HashSet<Notice> = held.remove(&key).into_iter().flatten().collect();
    delta.notices.extend(notices.iter().filter(|notice| !before.contains(notice)).cloned());
    if !notices.is_empty() {
        held.insert(key, notices);
    }
}
