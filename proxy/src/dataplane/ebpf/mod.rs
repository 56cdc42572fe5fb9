//! The ebpf mode: the socket path, on top of the nftables tables that serve whatever it passes.

pub mod edge;
pub mod node_rules;
pub mod watchdog;

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ebpf::socket::{Offer, Outcome, SocketPath};
use ipnet::IpNet;
use parking_lot::Mutex;
use tracing::{info, warn};

use self::node_rules::Followed;
use super::survey::{Count, Fate};
use super::{Account, Dataplane, Error, Reconciled};
use crate::metrics::{self, Metrics};
use crate::model::{Change, Family, FrontendKey, Host, PodMatch, Protocol, Route, ServicePort};

/// Whose sockets are translated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    All,
    Node,
    None,
}

/// What decides a port's offer, beside the port itself.
pub struct Terms {
    pub scope: Scope,
    pub counted: bool,
    pub local_addresses: HashSet<IpAddr>,
    pub routing: Routing,
}

/// What the node's routing rules mean for the socket path. The default is a node without any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Routing {
    /// A nat rule may mark what leaves the pods' range, and it would not have seen a connection to a Service.
    by_mark: bool,
    /// The node's own connect gets its source from the address that it dials.
    by_own_source: bool,
    pods: Option<IpNet>,
    /// The kernel lets no program read a pod's routes.
    pods_are_unknown: bool,
}

impl Routing {
    fn may_divert(&self, backends: &[SocketAddr]) -> bool {
        self.by_mark && backends.iter().any(|it| self.pods.is_none_or(|range| !range.contains(&it.ip())))
    }
}

impl Terms {
    /// Only a cluster IP's TCP port has an offer. A connected UDP socket would stick to a dead backend.
    pub fn offer<'a>(&self, port: &'a ServicePort) -> Option<(SocketAddr, Offer<'a>)> {
        let route = port.cluster_frontend()?.routes.pod;
        let backends = route.list().map_or(&[][..], |list| port.list(list));
        let outcome = match route {
            _ if self.local_addresses.contains(&port.cluster_ip) => Outcome::LocalAddress,
            Route::Forward { .. } if port.affinity_seconds.is_some() => Outcome::Affinity,
            Route::Forward { masquerade: true, .. } => Outcome::Masquerade,
            Route::Forward { .. } if self.routing.may_divert(backends) => Outcome::NodeRules,
            Route::Forward { .. } => Outcome::Translated,
            _ => Outcome::NoBackend,
        };
        let unless = |is_so, reason| if is_so && outcome == Outcome::Translated { reason } else { outcome };
        let for_pods = unless(self.routing.pods_are_unknown, Outcome::Lockdown);
        let offer = Offer {
            backends: if outcome == Outcome::Translated { backends } else { &[] },
            for_pods: if self.scope == Scope::All { for_pods } else { Outcome::Scope },
            for_node: unless(self.routing.by_own_source, Outcome::NodeRules),
            watched: port.avoids_failing,
            counted: self.counted,
        };
        Some((frontend_of(port)?, offer))
    }
}

fn frontend_of(port: &ServicePort) -> Option<SocketAddr> {
    let key = port.cluster_frontend()?.key;
    (key.protocol == Protocol::Tcp).then_some(SocketAddr::new(port.cluster_ip, key.port))
}

pub fn describe(offer: &Offer<'_>) -> String {
    match (offer.for_node, offer.for_pods) {
        (Outcome::Translated, Outcome::Translated) => {
            "translated at connect, without masquerade, for sockets on this node, unless bound, the kernel's or in a pod with an OUTPUT hook or unusual routes"
        }
        (Outcome::NodeRules, Outcome::Translated) => {
            "translated at connect, without masquerade, for ordinary pods only, as a routing rule tests the node's own address"
        }
        (Outcome::NodeRules, _) => "passed, because the node's routing rules test a mark or its own address",
        (Outcome::Translated, Outcome::Lockdown) => {
            "translated at connect, without masquerade, for the node's own sockets only (lockdown=confidentiality)"
        }
        (Outcome::Translated, _) => "translated at connect, without masquerade, for the node's own sockets only (--ebpf-socket-scope)",
        (Outcome::LocalAddress, _) => "passed, because the address is local to the node",
        (Outcome::Affinity, _) => "passed, because of sessionAffinity",
        (Outcome::Masquerade, _) => "passed, because of --masquerade-all",
        _ => "passed, because there is no backend",
    }
    .into()
}

pub struct Ebpf {
    beneath: Box<dyn Dataplane>,
    /// Shared by both families, as an IPv6 socket can dial either.
    path: Arc<Mutex<SocketPath>>,
    family: Family,
    terms: Terms,
    rules: Followed,
    ports: HashMap<SocketAddr, Arc<ServicePort>>,
    was_tampered_with: bool,
    metrics: Arc<Metrics>,
}

impl Ebpf {
    pub fn new(
        beneath: Box<dyn Dataplane>,
        path: Arc<Mutex<SocketPath>>,
        family: Family,
        mut terms: Terms,
        rules: Followed,
        metrics: Arc<Metrics>,
    ) -> Self {
        terms.routing.pods_are_unknown = path.lock().is_locked_down();
        Self { beneath, path, family, terms, rules, ports: HashMap::new(), was_tampered_with: false, metrics }
    }

    /// A change of the node's rules is no damage, so it is written at once and is not a repair.
    fn follow_rules(&mut self) {
        let (rules, before) = (self.rules.lock()[self.family].clone(), self.terms.routing);
        let mut own = self.terms.local_addresses.iter().filter(|address| !address.is_loopback());
        self.terms.routing.by_own_source = own.any(|address| rules.test_source(*address));
        self.terms.routing.by_mark = rules.test_marks;
        if self.terms.routing != before {
            // What fails here is left to the tables, and missed by the next check.
            _ = self.write(self.ports.values());
        }
    }

    /// A frontend that cannot be written is removed, so that the tables serve it. Returns whether any differed.
    fn write<'a>(&self, ports: impl Iterator<Item = &'a Arc<ServicePort>>) -> Result<bool, ebpf::Error> {
        let frontends = &mut self.path.lock().frontends;
        let mut result = Ok(false);
        for (frontend, offer) in ports.filter_map(|port| self.terms.offer(port)) {
            let written = frontends.set(frontend, &offer).inspect_err(|_| frontends.remove(frontend));
            result = result.and_then(|wrote| Ok(wrote | written?));
        }
        result
    }

    fn remove_unwanted(&self, frontends: impl Iterator<Item = SocketAddr>) {
        let path = &mut self.path.lock();
        frontends.filter(|it| !self.ports.contains_key(it)).for_each(|frontend| path.frontends.remove(frontend));
    }

    fn in_kernel(&self) -> Vec<SocketAddr> {
        self.path.lock().frontends.addresses().filter(|frontend| self.family.holds(frontend.ip())).collect()
    }

    fn note_ejections(&self, old: Option<&Arc<ServicePort>>, new: Option<&Arc<ServicePort>>) {
        let [before, now] = [old, new].map(|port| port.map_or(&[][..], |port| &port.ejected));
        if let Some(port) = new {
            for backend in now.iter().filter(|backend| !before.contains(backend)) {
                self.metrics.ejections.inc();
                warn!(port = %port.id, %backend, "the backend fails, and gets no new connections from this node");
            }
            for backend in before.iter().filter(|backend| port.keeps(**backend)) {
                info!(port = %port.id, %backend, "the backend gets connections again");
            }
        }
        if before.len() != now.len() {
            self.metrics
                .ejected
                .get_or_create(&metrics::of(self.family))
                .inc_by(now.len() as i64 - before.len() as i64);
        }
    }
}

fn by_frontend<'a>(ports: impl Iterator<Item = &'a Arc<ServicePort>>) -> HashMap<SocketAddr, Arc<ServicePort>> {
    ports.filter_map(|port| Some((frontend_of(port)?, port.clone()))).collect()
}

impl Dataplane for Ebpf {
    fn reconcile(&mut self, host: &Host, ports: &[Arc<ServicePort>]) -> Result<Reconciled, Error> {
        let mut reconciled = self.beneath.reconcile(host, ports)?;
        self.follow_rules();
        self.terms.routing.pods = if let Some(PodMatch::Source(range)) = host.pods { Some(range) } else { None };
        let before = std::mem::replace(&mut self.ports, by_frontend(ports.iter()));
        for frontend in before.keys().filter(|it| !self.ports.contains_key(it)).chain(self.ports.keys()) {
            self.note_ejections(before.get(frontend), self.ports.get(frontend));
        }
        self.path.lock().frontends.audit();
        reconciled.wrote |= self.path.lock().frontends.take_damage(self.family == Family::V6)
            | std::mem::take(&mut self.was_tampered_with);
        self.remove_unwanted(self.in_kernel().into_iter());
        self.path.lock().frontends.reserve(self.ports.len().saturating_sub(before.len()))?;
        reconciled.wrote |= self.write(self.ports.values())?;
        reconciled.wrote |= self.path.lock().attach()?;
        Ok(reconciled)
    }

    fn update(&mut self, changes: &[Change]) -> Result<(), Error> {
        self.beneath.update(changes)?;
        changes.iter().for_each(|change| self.note_ejections(change.old.as_ref(), change.new.as_ref()));
        let old = by_frontend(changes.iter().filter_map(|change| change.old.as_ref()));
        let new = || changes.iter().filter_map(|change| change.new.as_ref());
        old.keys().for_each(|frontend| drop(self.ports.remove(frontend)));
        self.ports.extend(by_frontend(new()));
        self.remove_unwanted(old.into_keys());
        Ok(self.write(new()).map(drop)?)
    }

    fn beneath(&mut self) -> Option<&mut dyn Dataplane> {
        Some(&mut *self.beneath)
    }

    fn needs_reconcile(&mut self, thorough: bool) -> bool {
        self.follow_rules();
        {
            let frontends = &mut self.path.lock().frontends;
            // One comparison covers both families.
            if frontends.needs_audit() || (thorough && self.family == Family::V4) {
                frontends.audit();
            }
            let is_ipv6 = self.family == Family::V6;
            // A frontend that could not be written is missing too.
            self.was_tampered_with |= frontends.take_damage(is_ipv6) || frontends.count(is_ipv6) != self.ports.len();
        }
        self.beneath.needs_reconcile(thorough) || self.was_tampered_with || !self.path.lock().is_attached()
    }

    fn set_local_addresses(&mut self, addresses: &[IpAddr]) {
        self.beneath.set_local_addresses(addresses);
        let before = std::mem::replace(&mut self.terms.local_addresses, addresses.iter().copied().collect());
        let has_moved = |address| before.contains(&address) != self.terms.local_addresses.contains(&address);
        // What fails here is left to the tables, and missed by the next check.
        _ = self.write(self.ports.values().filter(|port| has_moved(port.cluster_ip)));
        self.follow_rules();
    }

    fn account(&mut self, port: &ServicePort) -> Account {
        let mut account = self.beneath.account(port);
        if let Some((frontend, offer)) = self.terms.offer(port) {
            let (list, slots) = self.path.lock().frontends.read(frontend);
            account.map_differs |= slots.iter().map(|(backend, _)| backend).ne(offer.backends);
            account
                .shortcuts
                .push((FrontendKey::at(frontend, Protocol::Tcp), format!("the socket path: {}", describe(&offer))));
            account
                .counts
                .extend(slots.into_iter().map(|(backend, value)| Count::new(Fate::Connected(backend), value, list)));
        }
        account
    }
}
