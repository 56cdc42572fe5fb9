//! Clears conntrack entries that would pin a client to a backend that is gone.
//!
//! [`Swept`] wraps a kernel data plane. The dumps run on a thread of their own, after the rules are in place.

mod late_replies;
mod ledger;
mod worker;

use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use self::ledger::Ledger;
use super::{Dataplane, Error, Reconciled};
use crate::metrics::Metrics;
use crate::model::{Change, Family, Host, PerFamily, ServicePort};

/// A handle on the thread that sweeps.
#[derive(Clone)]
pub struct Sweeper(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    ledgers: PerFamily<Ledger>,
    sweeping: bool,
}

impl Sweeper {
    pub fn start(metrics: Arc<Metrics>) -> Result<Self, conntrack::Error> {
        let table = conntrack::Table::open()?;
        let shared = Arc::<Shared>::default();
        let sweeper = Self(shared.clone());
        std::thread::spawn(move || worker::run(&shared, table, &metrics));
        Ok(sweeper)
    }

    /// Call once the rules serve NodePorts as `host` says, or a swept flow would be translated again.
    pub fn set_local_addresses(&self, host: &Host, addresses: &[IpAddr]) {
        let local = addresses.iter().copied().filter(|address| host.family.holds(*address));
        let serving = local.clone().filter(|address| host.serves_node_ports_on(*address)).collect();
        self.note(host.family, |ledger| ledger.set_node_port_addresses(serving, local.collect()));
    }

    /// For when other rules than the plan's may have translated flows.
    pub fn sweep_everything(&self) {
        Family::ALL.into_iter().for_each(|family| self.note(family, Ledger::mark_all));
    }

    /// Waits for the UDP sweeps that are due. Once a deleted Service has left the rules, nothing else remembers it.
    pub fn finish(&self) {
        let busy = |state: &mut State| state.sweeping || Family::ALL.iter().any(|it| state.ledgers[*it].has_udp_due());
        self.0.changed.wait_while(&mut self.0.state.lock(), busy);
    }

    fn note(&self, family: Family, change: impl FnOnce(&mut Ledger)) {
        let ledger = &mut self.0.state.lock().ledgers[family];
        change(ledger);
        if ledger.has_udp_due() || ledger.has_tcp_due() {
            self.0.changed.notify_all();
        }
    }
}

pub struct Swept<D> {
    pub inner: D,
    pub sweeper: Sweeper,
    pub family: Family,
}

impl<D> Swept<D> {
    /// For changes that came into force without a write.
    pub fn follow(&self, changes: &[Change]) {
        self.sweeper.note(self.family, |ledger| ledger.updated(changes));
    }
}

impl<D: Dataplane> Dataplane for Swept<D> {
    fn reconcile(&mut self, host: &Host, ports: &[Arc<ServicePort>]) -> Result<Reconciled, Error> {
        self.sweeper.note(self.family, |ledger| ledger.expect(ports.iter()));
        let reconciled = self.inner.reconcile(host, ports)?;
        self.sweeper.note(self.family, |ledger| ledger.reconciled(ports, &reconciled));
        Ok(reconciled)
    }

    fn update(&mut self, changes: &[Change]) -> Result<(), Error> {
        self.sweeper.note(self.family, |ledger| ledger.expect(changes.iter().filter_map(|change| change.new.as_ref())));
        self.inner.update(changes)?;
        self.follow(changes);
        Ok(())
    }

    fn beneath(&mut self) -> Option<&mut dyn Dataplane> {
        Some(&mut self.inner)
    }
}
