//! Which frontends need a sweep, and which flows are stale.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use conntrack::Filter;

use crate::dataplane::Reconciled;
use crate::model::{Change, Family, FrontendKey, Protocol, ServicePort};

/// The kernel walks its whole table for each dump, so past this many one wider dump is cheaper.
const MAX_DUMPS: usize = 3;

/// One family's frontends as the kernel has them.
#[derive(Debug, Default)]
pub struct Ledger {
    frontends: HashMap<FrontendKey, Arc<ServicePort>>,
    /// What a write under way may already have programmed. A sweep must spare flows to those backends too.
    expected: HashMap<FrontendKey, Arc<ServicePort>>,
    /// `None` until the first write, before which any local address may have served them.
    node_port_addresses: Option<HashSet<IpAddr>>,
    udp: Due,
    /// Connects are given a moment to complete: they wait here, then in `tcp_ripe`.
    tcp_fresh: Due,
    tcp_ripe: Due,
}

/// The frontends whose flows are to be examined.
#[derive(Debug, Default)]
pub struct Due {
    keys: HashSet<FrontendKey>,
    removed_backends: HashSet<SocketAddr>,
    /// Whether flows to other than the removed backends may be stale.
    wide: bool,
}

impl Due {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// The narrowest few dumps that cover every flow that may be stale.
    pub fn filters(&self, family: Family, protocol: Protocol) -> BTreeSet<Filter> {
        let base = Filter {
            ipv6: family == Family::V6,
            protocol: protocol as u8,
            unanswered_only: protocol == Protocol::Tcp,
            ..Filter::default()
        };
        let by_backend = self.removed_backends.iter().map(|it| Filter { server_address: Some(it.ip()), ..base });
        let by_port = |key: &FrontendKey| Filter { destination_port: Some(key.port), ..base };
        let by_frontend = |key: &FrontendKey| Filter { destination_address: key.address, ..by_port(key) };
        let choices = [
            few(by_backend.filter(|_| !self.wide && family == Family::V4)),
            few(self.keys.iter().map(by_frontend)),
            few(self.keys.iter().map(by_port)),
        ];
        // Unanswered connects are few, so they need no narrower filter.
        let narrow = choices.into_iter().flatten().filter(|_| protocol == Protocol::Udp);
        narrow.min_by_key(BTreeSet::len).unwrap_or([base].into())
    }
}

/// The distinct filters, if there are some and not too many.
fn few(mut filters: impl Iterator<Item = Filter>) -> Option<BTreeSet<Filter>> {
    let mut distinct = BTreeSet::new();
    let fits = filters.all(|filter| !distinct.insert(filter) || distinct.len() <= MAX_DUMPS);
    (fits && !distinct.is_empty()).then_some(distinct)
}

impl Ledger {
    pub fn expect<'a>(&mut self, ports: impl Iterator<Item = &'a Arc<ServicePort>>) {
        let is_known = |key: &_, port| self.frontends.get(key).is_some_and(|known| Arc::ptr_eq(known, port));
        self.expected
            .extend(by_key(ports).filter(|(key, port)| !is_known(key, port)).map(|(key, port)| (key, port.clone())));
    }

    pub fn updated(&mut self, changes: &[Change]) {
        self.expected = HashMap::new();
        let old = by_key(changes.iter().filter_map(|change| change.old.as_ref()));
        let old = old.filter_map(|(key, _)| self.frontends.remove_entry(&key)).collect();
        self.replace(old, changes.iter().filter_map(|change| change.new.as_ref()));
    }

    pub fn reconciled(&mut self, ports: &[Arc<ServicePort>], reconciled: &Reconciled) {
        self.expected = HashMap::new();
        let old = std::mem::take(&mut self.frontends);
        self.replace(old, ports.iter());
        // While the rules were not as planned, any flow may have gone astray.
        let repaired = by_key(ports.iter()).map(|(key, _)| key).filter(|_| reconciled.wrote);
        repaired.chain(reconciled.departed.iter().copied()).for_each(|key| self.mark(key, None));
    }

    pub fn set_node_port_addresses(&mut self, serving: HashSet<IpAddr>, local: HashSet<IpAddr>) {
        let is_first = self.node_port_addresses.is_none();
        let before = self.node_port_addresses.replace(serving.clone()).unwrap_or(local);
        if before == serving && !is_first {
            return;
        }
        let node_ports: Vec<_> = self.frontends.keys().filter(|key| key.address.is_none()).copied().collect();
        for key in node_ports {
            if is_first || !serving.is_subset(&before) {
                self.mark(key, None);
            }
            for address in before.difference(&serving).filter(|_| key.protocol == Protocol::Udp) {
                self.mark(FrontendKey { address: Some(*address), ..key }, None);
            }
        }
    }

    pub fn has_udp_due(&self) -> bool {
        // Flows to NodePorts cannot be judged before their addresses are known.
        self.node_port_addresses.is_some() && !self.udp.is_empty()
    }

    pub fn has_tcp_due(&self) -> bool {
        !self.tcp_fresh.is_empty() || !self.tcp_ripe.is_empty()
    }

    pub fn take_udp(&mut self) -> Due {
        if self.has_udp_due() { std::mem::take(&mut self.udp) } else { Due::default() }
    }

    /// Returns what was already due at the call before this one.
    pub fn take_tcp(&mut self) -> Due {
        std::mem::replace(&mut self.tcp_ripe, std::mem::take(&mut self.tcp_fresh))
    }

    pub fn mark_all(&mut self) {
        Vec::from_iter(self.frontends.keys().copied()).into_iter().for_each(|key| self.mark(key, None));
    }

    /// Puts back a sweep that failed.
    pub fn retry(&mut self, due: Due) {
        due.keys.into_iter().for_each(|key| self.mark(key, None));
    }

    /// Whether a flow to `destination`, which conntrack delivers to `server`, should be forgotten.
    pub fn is_stale(&mut self, due: &Due, protocol: Protocol, destination: SocketAddr, server: SocketAddr) -> bool {
        let on_node = self.node_port_addresses.as_ref().is_some_and(|it| it.contains(&destination.ip()));
        let node_port = on_node.then(|| FrontendKey::node_port(destination.port(), protocol));
        let mut keys = [Some(FrontendKey::at(destination, protocol)), node_port].into_iter().flatten();
        let just_removed = [&self.tcp_fresh, &self.tcp_ripe].iter().any(|it| it.removed_backends.contains(&server));
        let Some(due_key) = keys.clone().find(|key| due.keys.contains(key)) else { return false };
        if protocol == Protocol::Tcp && just_removed {
            // That removal may be another Service's, whose sweep would pass this flow by.
            self.mark(due_key, None);
            return false;
        }
        if keys.clone().filter_map(|key| self.expected.get(&key)).any(|port| port.keeps(server)) {
            return false;
        }
        match keys.find_map(|key| self.frontends.get(&key)) {
            Some(port) => !port.keeps(server),
            // The frontend is gone, and a flow that was never translated is not ours.
            None => server != destination,
        }
    }

    fn replace<'a>(
        &mut self,
        mut old: HashMap<FrontendKey, Arc<ServicePort>>,
        new: impl Iterator<Item = &'a Arc<ServicePort>>,
    ) {
        for (key, port) in by_key(new) {
            match old.remove(&key) {
                Some(before) if Arc::ptr_eq(&before, port) => {}
                Some(before) if before.used_lists().next().is_some() => {
                    before.backends().filter(|it| !port.keeps(*it)).for_each(|it| self.mark(key, Some(it)));
                }
                // Flows that started before there was a backend bypass the rules.
                _ => self.mark(key, None),
            }
            self.frontends.insert(key, port.clone());
        }
        old.into_keys().for_each(|key| self.mark(key, None));
    }

    fn mark(&mut self, key: FrontendKey, removed_backend: Option<SocketAddr>) {
        let due = match key.protocol {
            Protocol::Udp => &mut self.udp,
            Protocol::Tcp => &mut self.tcp_fresh,
            Protocol::Sctp => return,
        };
        due.keys.insert(key);
        due.removed_backends.extend(removed_backend);
        due.wide |= removed_backend.is_none();
    }
}

fn by_key<'a>(
    ports: impl Iterator<Item = &'a Arc<ServicePort>>,
) -> impl Iterator<Item = (FrontendKey, &'a Arc<ServicePort>)> {
    ports.flat_map(|port| port.frontends.iter().map(move |frontend| (frontend.key, port)))
}
