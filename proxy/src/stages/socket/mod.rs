//! The ebpf mode's socket path. The rules serve whatever it passes.

mod node_rules;
mod terms;
mod watchdog;

use std::net::SocketAddr;
use std::sync::Arc;

use ebpf::socket::{Outcome, SocketPath};
use model::{Change, Class, Family, Feature, FrontendKey, Protocol, ServicePort, State, Table};
use parking_lot::Mutex;
use tracing::{info, warn};

use self::node_rules::Followed;
use self::terms::{Routing, frontend_of};
pub use self::terms::{Terms, describe};
use super::builder::withhold;
use super::survey::{self, Count};
use super::{Drift, Error, PortStatus, Stage, Support, audit_in_steps};
use crate::config::{Config, Scope};
use crate::inbox::Sink;
use crate::metrics::{self, Metrics};

/// Shared by both families, as an IPv6 socket can dial either.
#[derive(Clone)]
pub struct Sockets {
    path: Arc<Mutex<SocketPath>>,
    node_rules: Followed,
    scope: Scope,
    counted: bool,
    metrics: Arc<Metrics>,
}

impl Sockets {
    /// Failing backends are reported to `sink`. Without one this is a mere check, which leaves no pin behind.
    pub async fn load(config: &Config, metrics: Arc<Metrics>, sink: Option<Sink>) -> Result<Self, Error> {
        let (root, pin_dir) = (config.ebpf.cgroup_root.clone(), sink.is_some().then(|| config.ebpf.pin_dir.clone()));
        let (path, outcomes, reports) = crate::off_thread(move || SocketPath::load(&root, pin_dir.as_deref())).await?;
        if path.is_locked_down() && config.ebpf.scope == Scope::All {
            let message = "kernel lockdown at the level confidentiality forbids reading a pod's routes, so the tables serve pods' \
                           connects; boot with lockdown=integrity, or set --ebpf-socket-scope=node";
            withhold(&metrics, "lockdown", message);
        }
        if sink.is_some() && !path.is_pinned() {
            let message = "--ebpf-pin-dir is not in a writable BPF file system, so getpeername will show the backends of open \
                           connections once the agent ends; mount the host's /sys/fs/bpf";
            withhold(&metrics, "no_pins", message);
        }
        metrics.on_scrape(move |metrics| {
            for (outcome, name) in Outcome::NAMES {
                metrics::set(&metrics.socket_connects.get_or_create(&[("outcome", name)]), outcomes.count(outcome));
            }
        });
        if let Some(sink) = sink {
            watchdog::spawn(reports, sink);
        }
        let node_rules =
            node_rules::follow().await.map_err(|it| Error::System("follow the node's routing rules", it))?;
        let (scope, counted) = (config.ebpf.scope, config.service_metrics);
        Ok(Self { path: Arc::new(Mutex::new(path)), node_rules, scope, counted, metrics })
    }
}

pub struct Socket {
    sockets: Sockets,
    family: Family,
    /// Those by which the map was written.
    terms: Option<Terms>,
    /// Changes that eject a backend or bring one back. They are reported once they are in force.
    unreported: Vec<Change>,
}

impl Socket {
    pub fn new(sockets: Sockets, family: Family) -> Self {
        Self { sockets, family, terms: None, unreported: Vec::new() }
    }

    /// A change of the node's routing rules or addresses is no damage, so it is written like any other.
    fn terms_now(&self, table: &Table) -> Terms {
        let Sockets { path, node_rules, scope, counted, .. } = &self.sockets;
        let pods_are_unknown = path.lock().is_locked_down();
        let rules = &node_rules.lock()[self.family];
        let by_own_source = table.host.local_addresses.iter().any(|it| !it.is_loopback() && rules.test_source(*it));
        let routing = Routing { by_mark: rules.test_marks, by_own_source, pods_are_unknown };
        Terms { scope: *scope, counted: *counted, host: table.host.clone(), routing }
    }

    /// A frontend that cannot be written is removed, so that the rules serve it.
    fn set<'a>(&self, terms: &Terms, ports: impl Iterator<Item = &'a Arc<ServicePort>>) -> Result<(), Error> {
        let (frontends, mut backends, mut result) = (&mut self.sockets.path.lock().frontends, Vec::new(), Ok(()));
        for port in ports {
            if let Some((frontend, offer)) = terms.offer(port, &mut backends) {
                let written = frontends.set(frontend, &offer).inspect_err(|_| frontends.remove(frontend));
                result = result.and(written.map(drop).map_err(Error::from));
            }
        }
        result
    }

    fn remove_unwanted(&self, table: &Table, frontends: impl Iterator<Item = SocketAddr>) {
        let is_wanted =
            |it: &_| table.port(&FrontendKey::at(*it, Protocol::Tcp)).and_then(|it| frontend_of(it)) == Some(*it);
        let path = &mut self.sockets.path.lock();
        frontends.filter(|it| !is_wanted(it)).for_each(|frontend| path.frontends.remove(frontend));
    }

    fn report_ejections(&mut self) {
        std::mem::take(&mut self.unreported).iter().for_each(|change| self.report(change));
    }

    fn report(&self, Change { id, old, new }: &Change) {
        let [before, now] = [old, new].map(|port| Vec::from_iter(port.iter().flat_map(|it| it.pool.ejected())));
        for backend in now.iter().filter(|backend| !before.contains(backend)) {
            self.sockets.metrics.ejections.inc();
            warn!(port = %id, %backend, "the backend fails, and gets no new connections from this node");
        }
        let is_back = |it: &&_| matches!(new.as_ref().and_then(|port| port.pool.state(**it)), Some(State::Serving(_)));
        before
            .iter()
            .filter(is_back)
            .for_each(|backend| info!(port = %id, %backend, "the backend gets connections again"));
        if before.len() != now.len() {
            let ejected = self.sockets.metrics.ejected.get_or_create(&metrics::of(self.family));
            ejected.inc_by(now.len() as i64 - before.len() as i64);
        }
    }
}

impl Stage for Socket {
    fn title(&self) -> &'static str {
        "the socket path's map or programs"
    }

    fn support(&self, feature: Feature) -> Support {
        if feature == Feature::AvoidFailingBackends { Support::Offers } else { Support::Indifferent }
    }

    fn prepare(&mut self, _: &Table, changes: &[Change]) -> Result<(), Error> {
        let has_ejected = |it: &&Change| it.old.iter().chain(&it.new).any(|port| port.pool.ejected().next().is_some());
        self.unreported.extend(changes.iter().filter(has_ejected).cloned());
        Ok(())
    }

    fn write(&mut self, table: &Table, changes: &[Change]) -> Result<(), Error> {
        let terms = self.terms_now(table);
        self.remove_unwanted(table, changes.iter().filter_map(|change| frontend_of(change.old.as_deref()?)));
        let mut result = self.set(&terms, changes.iter().flat_map(|change| &change.new));
        if let Some(before) = self.terms.take().filter(|before| *before != terms) {
            let is_all = (before.routing, &before.host.pods) != (terms.routing, &terms.host.pods);
            let has_moved = |address| before.host.is_local(address) != terms.host.is_local(address);
            result = self.set(&terms, table.ports().filter(|port| is_all || has_moved(port.cluster_ip))).and(result);
        }
        self.terms = Some(terms);
        self.report_ejections();
        result
    }

    fn rewrite(&mut self, table: &Table, _: &[FrontendKey]) -> Result<(), Error> {
        let (terms, path) = (self.terms_now(table), &self.sockets.path);
        let present = Vec::from_iter(path.lock().frontends.addresses().filter(|it| self.family.holds(it.ip())));
        let more = table.ports().filter_map(|port| frontend_of(port)).count().saturating_sub(present.len());
        self.remove_unwanted(table, present.into_iter());
        let reserved = path.lock().frontends.reserve(more);
        let result = self.set(&terms, table.ports()).and(reserved.map_err(Error::from));
        self.terms = Some(terms);
        let attached = path.lock().attach();
        self.report_ejections();
        attached?;
        result
    }

    fn look(&mut self, table: &Table, thorough: bool) -> Drift {
        let path = self.sockets.path.clone();
        let is_due = {
            let frontends = &mut path.lock().frontends;
            // One comparison covers both families.
            (frontends.needs_audit() || (thorough && self.family == Family::V4)) && frontends.begin_audit()
        };
        if is_due {
            audit_in_steps(move || {
                let mut path = path.lock();
                let is_done = path.frontends.continue_audit();
                parking_lot::MutexGuard::unlock_fair(path);
                is_done
            });
        }
        let is_damaged = self.sockets.path.lock().frontends.take_damage(self.family == Family::V6);
        if is_damaged || !self.sockets.path.lock().is_attached() {
            Drift::Damaged
        } else if self.terms.as_ref().is_some_and(|terms| *terms != self.terms_now(table)) {
            Drift::Pending
        } else {
            Drift::None
        }
    }

    fn status(&self, port: &ServicePort, status: &mut PortStatus) {
        let mut backends = Vec::new();
        let Some((frontend, offer)) = self.terms.as_ref().and_then(|it| it.offer(port, &mut backends)) else { return };
        let (list, slots) = self.sockets.path.lock().frontends.read(frontend);
        let classes = [(Class::Pod, offer.for_pods), (Class::Node, offer.for_node)];
        status.at_socket.extend(classes.into_iter().filter(|it| it.1 == Outcome::Translated).map(|it| it.0));
        status.map_differs |= slots.iter().map(|(backend, _)| backend).ne(offer.backends);
        status
            .shortcuts
            .push((FrontendKey::at(frontend, Protocol::Tcp), format!("the socket path: {}", describe(&offer))));
        let count = |(slot, (backend, value))| Count::new(survey::Outcome::Connected(backend), value, (list, slot));
        status.counts.extend(slots.into_iter().enumerate().map(count));
    }
}
