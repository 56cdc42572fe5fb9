//! The userspace mode: a relay for TCP and UDP.
//!
//! The nftables data plane steers, given each Service port with its listeners in place of its backends. So source
//! ranges, the choice of list, drop and reject are exactly the other modes'. It is given the backends too, for the time
//! in which no relay listens.

mod allocator;
mod limits;
mod loopback;
mod picker;
mod splice;
mod steering;
mod tcp;
mod udp;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinHandle;

use self::allocator::Allocator;
pub use self::limits::Limits;
pub use self::loopback::Loopback;
use self::picker::Picker;
pub use self::steering::{direct, steered};
use super::nftables::{Nftables, Presence};
use super::sweep::Swept;
use super::{Account, Dataplane, Error, Reconciled};
use crate::config::PortRange;
use crate::metrics::{self, Metrics};
use crate::model::{Change, FrontendKey, FrontendKind, Host, List, Notice, PortId, Protocol, Route, ServicePort};

/// How long a listener outlasts the rules that led to it. It covers a handshake's first retransmission.
const LINGER: Duration = Duration::from_millis(1500);

/// What every listener shares.
pub struct Relay {
    pub runtime: Handle,
    pub limits: Limits,
    pub udp_timeout: Duration,
    /// Set on connections to backends, so that the steering rules pass them by.
    pub mark: u32,
    pub metrics: Arc<Metrics>,
}

pub struct Userspace {
    steering: Swept<Nftables>,
    /// Without it the rules always lead to the listeners.
    presence: Option<Presence>,
    relay: Arc<Relay>,
    allocator: Allocator,
    address: Option<IpAddr>,
    ports: HashMap<PortId, Relayed>,
    /// Ports that lack a listener, each with whether that has been reported.
    waiting: BTreeMap<PortId, bool>,
    /// Retired listeners, each with when it closes, once no rule leads to it.
    lingering: Vec<(Listener, Option<Instant>)>,
    notices: Vec<Notice>,
}

struct Relayed {
    picker: Arc<Picker>,
    /// Indexed by [`List`]. Only a port that forwards to both lists has two.
    listeners: [Option<Listener>; 2],
    /// The port as the steering rules have it.
    steered: Option<Arc<ServicePort>>,
}

struct Listener {
    address: SocketAddr,
    protocol: Protocol,
    task: JoinHandle<()>,
    _descriptor: OwnedSemaphorePermit,
}

impl Userspace {
    pub fn new(steering: Swept<Nftables>, relay: Arc<Relay>, range: Option<PortRange>) -> Self {
        let allocator = Allocator::new(range);
        Self {
            steering,
            presence: None,
            relay,
            allocator,
            address: None,
            ports: HashMap::new(),
            waiting: BTreeMap::new(),
            lingering: Vec::new(),
            notices: Vec::new(),
        }
    }

    /// Takes in a port's new state, and moves the listeners that it no longer needs to `retired`.
    fn set(&mut self, id: &PortId, port: Option<&Arc<ServicePort>>, retired: &mut Vec<Listener>) -> Option<Change> {
        let Some(port) = port else {
            self.waiting.remove(id);
            self.steering.inner.direct_ports().remove(id);
            let gone = self.ports.remove(id)?;
            retired.extend(gone.listeners.into_iter().flatten());
            return Some(Change { id: id.clone(), old: gone.steered, new: None });
        };
        let before = self.ports.get(id).map(|relayed| relayed.picker.port());
        if let Some(message) = shortfall(port).filter(|now| before.as_deref().and_then(shortfall) != Some(now)) {
            self.notices.push(Notice::about_service(&id.service, "UnsupportedByRelay", format!("{id}: {message}")));
        }
        let new =
            || Relayed { picker: Arc::new(Picker::new(port.clone())), listeners: Default::default(), steered: None };
        let relayed = self.ports.entry(id.clone()).or_insert_with(new);
        relayed.picker.set_port(port.clone());
        let needed = relayed.needed_lists();
        for list in List::ALL {
            let is_misplaced =
                |listener: &mut Listener| !needed.contains(&list) || Some(listener.address.ip()) != self.address;
            retired.extend(relayed.listeners[list as usize].take_if(is_misplaced));
        }
        None
    }

    /// Opens a listener if the port lacks it, on the port `number` or else on any.
    fn listen_for(&mut self, id: &PortId, list: List, number: Option<u16>) -> Result<(), allocator::Error> {
        let Some(relayed) = self.ports.get_mut(id).filter(|it| it.listeners[list as usize].is_none()) else {
            return Ok(());
        };
        let address = self.address.ok_or(allocator::Error::NoAddress)?;
        let descriptor = self.relay.limits.admit_listener().ok_or(allocator::Error::NoDescriptor)?;
        let (socket, port) = self.allocator.bind(address, id.protocol, number)?;
        let (relay, picker) = (self.relay.clone(), relayed.picker.clone());
        let task = match id.protocol {
            Protocol::Udp => self.relay.runtime.spawn(udp::serve(socket, relay, picker, list)),
            _ => self.relay.runtime.spawn(tcp::serve(socket, relay, picker, list)),
        };
        let address = SocketAddr::new(address, port);
        relayed.listeners[list as usize] =
            Some(Listener { address, protocol: id.protocol, task, _descriptor: descriptor });
        Ok(())
    }

    /// Opens the listeners that a port lacks. If it cannot, the port waits.
    fn listen(&mut self, id: &PortId) -> Result<(), allocator::Error> {
        let needed = self.ports.get(id).map(Relayed::needed_lists).unwrap_or_default();
        let result = needed.into_iter().try_for_each(|list| self.listen_for(id, list, None));
        if result.is_ok() {
            self.waiting.remove(id);
        } else {
            self.waiting.entry(id.clone()).or_insert(false);
        }
        result
    }

    /// The change to the steering rules that a port's listeners call for.
    fn steer(&mut self, id: &PortId) -> Option<Change> {
        let relayed = self.ports.get_mut(id)?;
        let port = relayed.picker.port();
        let steered = steered(&port, relayed.listeners.each_ref().map(|it| Some(it.as_ref()?.address)));
        let mut differs = relayed.steered.as_deref() != Some(&steered);
        if self.presence.is_some() {
            let direct = Some(direct(&port, &steered)).filter(|it| *it != *port).map_or(port, Arc::new);
            differs |= self.steering.inner.direct_ports().insert(id.clone(), direct.clone()) != Some(direct);
        }
        differs.then(|| {
            let new = Some(Arc::new(steered));
            Change { id: id.clone(), old: std::mem::replace(&mut relayed.steered, new.clone()), new }
        })
    }

    /// Keeps listeners that the next write leads nothing more to. Connections may be on their way to them.
    fn retire(&mut self, listeners: Vec<Listener>) {
        if !listeners.is_empty() {
            self.lingering.extend(listeners.into_iter().map(|listener| (listener, None)));
            self.guard_lingering();
        }
    }

    fn guard_lingering(&mut self) {
        let keys = self.lingering.iter().map(|(it, _)| FrontendKey::at(it.address, it.protocol));
        self.steering.inner.set_lingering(keys.collect());
    }

    /// Call while the rules are as planned. Returns whether any listener closed.
    fn close_lingering(&mut self) -> bool {
        let now = Instant::now();
        let is_due = |(_, until): &mut (_, Option<Instant>)| *until.get_or_insert(now + LINGER) <= now;
        let due = Vec::from_iter(self.lingering.extract_if(.., is_due).map(|(listener, _)| listener));
        if due.is_empty() {
            return false;
        }
        due.iter().for_each(|listener| listener.task.abort());
        // Waits for each socket to close, so that its port can be bound again at once.
        for listener in due {
            _ = self.relay.runtime.block_on(listener.task);
            self.allocator.release(listener.protocol, listener.address.port());
        }
        self.guard_lingering();
        true
    }

    fn serve_waiting(&mut self) -> Result<(), Error> {
        let some_closed = self.close_lingering();
        self.allocator.look_again();
        let mut changes = Vec::new();
        for id in Vec::from_iter(self.waiting.keys().cloned()) {
            if let Err(error) = self.listen(&id)
                && self.waiting.insert(id.clone(), true) == Some(false)
            {
                let message =
                    format!("{id} ({}) is refused until it can have a listener: {error}", self.steering.family);
                self.notices.push(Notice::about_service(&id.service, "NoProxyPort", message));
            }
            changes.extend(self.steer(&id));
        }
        self.relay
            .metrics
            .waiting_for_port
            .get_or_create(&metrics::of(self.steering.family))
            .set(self.waiting.len() as i64);
        if changes.is_empty() && !some_closed { Ok(()) } else { self.steering.update(&changes) }
    }
}

impl Relayed {
    /// A port without backends keeps its listener, and so its number.
    fn needed_lists(&self) -> Vec<List> {
        let port = self.picker.port();
        match port.used_lists().collect::<Vec<_>>() {
            _ if port.id.protocol == Protocol::Sctp => vec![],
            used if !used.is_empty() => used,
            _ => vec![if self.listeners[List::Local as usize].is_some() { List::Local } else { List::Cluster }],
        }
    }
}

/// What the port asks for that a relay cannot give.
fn shortfall(port: &ServicePort) -> Option<&'static str> {
    let external = port.frontends.iter().filter(|frontend| frontend.kind != FrontendKind::ClusterIp);
    let keeps_address =
        external.map(|it| it.routes.outside).any(|it| matches!(it, Route::Forward { masquerade: false, .. }));
    match port.id.protocol {
        Protocol::Sctp => Some("the userspace mode does not carry SCTP, so this port is refused; use another mode"),
        _ if keeps_address => {
            Some("in the userspace mode backends see the node's address, not the client's; use another mode")
        }
        _ => None,
    }
}

impl Dataplane for Userspace {
    fn reconcile(&mut self, host: &Host, ports: &[Arc<ServicePort>]) -> Result<Reconciled, Error> {
        self.address = host.own_address;
        if self.presence.is_none() {
            self.presence = Presence::claim(host.family)?;
        }
        let wanted: HashMap<_, _> = ports.iter().map(|port| (&port.id, port)).collect();
        let ids: BTreeSet<PortId> = self.ports.keys().chain(wanted.keys().copied()).cloned().collect();
        let mut retired = Vec::new();
        ids.iter().for_each(|id| drop(self.set(id, wanted.get(id).copied(), &mut retired)));
        self.retire(retired);

        // Until the rules are rewritten, a port number that they steer to must serve the same Service or none.
        let steered = self.steering.inner.programmed_listeners()?;
        for port in ports {
            for list in self.ports[&port.id].needed_lists() {
                if let Some(former) = port.frontends.iter().find_map(|frontend| steered.get(&(frontend.key, list))) {
                    _ = self.listen_for(&port.id, list, Some(former.port()));
                }
            }
        }
        self.allocator.avoid(steered.iter().map(|((key, _), listener)| (key.protocol, listener.port())));
        ids.iter().for_each(|id| _ = self.listen(id));
        self.allocator.avoid(std::iter::empty());

        ids.iter().for_each(|id| drop(self.steer(id)));
        let ports: Vec<_> = self.ports.values().filter_map(|relayed| relayed.steered.clone()).collect();
        let reconciled = self.steering.reconcile(host, &ports)?;
        self.presence.iter_mut().try_for_each(Presence::announce)?;
        self.serve_waiting()?;
        Ok(reconciled)
    }

    fn update(&mut self, changes: &[Change]) -> Result<(), Error> {
        let mut retired = Vec::new();
        let mut steering: Vec<_> =
            changes.iter().filter_map(|it| self.set(&it.id, it.new.as_ref(), &mut retired)).collect();
        for change in changes {
            _ = self.listen(&change.id);
            steering.extend(self.steer(&change.id));
        }
        self.retire(retired);
        self.steering.update(&steering)?;
        self.serve_waiting()
    }

    fn stop(&mut self) {
        if self.presence.take().is_some() {
            // UDP flows would go on to the listeners.
            let change = |(id, direct): (PortId, _)| Change {
                old: self.ports.get(&id).and_then(|it| it.steered.clone()),
                id,
                new: Some(direct),
            };
            let changes = Vec::from_iter(self.steering.inner.direct_ports().drain().map(change));
            self.steering.follow(&changes);
        }
    }

    fn beneath(&mut self) -> Option<&mut dyn Dataplane> {
        Some(&mut self.steering)
    }

    fn account(&mut self, port: &ServicePort) -> Account {
        let Some(relayed) = self.ports.get(&port.id) else { return Account::default() };
        let refusal = match port.id.protocol {
            Protocol::Sctp => shortfall(port),
            _ => self.waiting.contains_key(&port.id).then_some("it waits for a listener; see --proxy-port-range"),
        };
        Account {
            refusal: refusal.map(String::from),
            stand_in: relayed.steered.clone(),
            counts: relayed.picker.counts(),
            ..Account::default()
        }
    }

    fn needs_reconcile(&mut self, thorough: bool) -> bool {
        // Another program may have let go of a port, or a listener be due to.
        let is_due = |(_, until): &(_, Option<Instant>)| until.is_some_and(|until| until <= Instant::now());
        let may_serve_more = thorough || self.lingering.iter().any(is_due);
        self.steering.needs_reconcile(thorough) || (may_serve_more && self.serve_waiting().is_err())
    }

    fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }
}
