//! Data planes: each makes the kernel carry out the model's plan for one address family.

mod digest;
pub mod ebpf;
pub mod iptables;
pub mod isolate;
mod monitor;
pub mod nftables;
pub mod survey;
pub mod sweep;
pub mod userspace;

use std::net::IpAddr;
use std::sync::Arc;

use self::survey::Count;
use crate::model::{Change, FrontendKey, Host, Notice, PortId, ServicePort};

/// A data plane that is built on another names it in `beneath`, and gets the remaining methods from there.
pub trait Dataplane: Send {
    /// Reads back what is programmed, and writes only where it differs from `host` and `ports`.
    ///
    /// This is how a data plane starts, and how it recovers after an error or a change of host.
    fn reconcile(&mut self, host: &Host, ports: &[Arc<ServicePort>]) -> Result<Reconciled, Error>;

    /// Applies changes, at most one per port, on top of the last successful call.
    fn update(&mut self, changes: &[Change]) -> Result<(), Error>;

    fn beneath(&mut self) -> Option<&mut dyn Dataplane> {
        None
    }

    /// Whether a reconcile is called for. Asked several times a second, and with `thorough` once per sync period.
    fn needs_reconcile(&mut self, thorough: bool) -> bool {
        self.beneath().is_some_and(|it| it.needs_reconcile(thorough))
    }

    /// After a failed reconcile of `ports`, those that the kernel refuses on their own account.
    fn culprits(&mut self, ports: &[Arc<ServicePort>]) -> Vec<PortId> {
        self.beneath().map(|it| it.culprits(ports)).unwrap_or_default()
    }

    /// The backends of a programmed list, in the order in which the rules number them.
    fn slots(&mut self, port: &PortId, list: crate::model::List) -> Vec<std::net::SocketAddr> {
        self.beneath().map(|it| it.slots(port, list)).unwrap_or_default()
    }

    /// Told before the first reconcile, and after each change.
    fn set_local_addresses(&mut self, addresses: &[IpAddr]) {
        self.beneath().into_iter().for_each(|it| it.set_local_addresses(addresses));
    }

    /// What has newly come up that an operator should know.
    fn take_notices(&mut self) -> Vec<Notice> {
        self.beneath().map(|it| it.take_notices()).unwrap_or_default()
    }

    /// The process is about to end.
    fn stop(&mut self) {
        self.beneath().into_iter().for_each(|it| it.stop());
    }

    /// How the port is served, beyond what the rules show.
    fn account(&mut self, port: &ServicePort) -> Account {
        self.beneath().map(|it| it.account(port)).unwrap_or_default()
    }
}

#[derive(Debug, Default)]
pub struct Reconciled {
    /// Whether anything had to be written.
    pub wrote: bool,
    /// Frontends that were in the kernel and may be in the plan no longer.
    pub departed: Vec<FrontendKey>,
}

#[derive(Debug, Default)]
pub struct Account {
    /// Why the port is not programmed, if it is not.
    pub refusal: Option<String>,
    /// What serves a frontend before the rules can, or why that steps aside.
    pub shortcuts: Vec<(FrontendKey, String)>,
    /// Whether a BPF map, read back, differs from the plan.
    pub map_differs: bool,
    /// What the rules hold in the port's place: the relay's listeners.
    pub stand_in: Option<Arc<ServicePort>>,
    /// Connections that the rules do not count.
    pub counts: Vec<Count>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Nftables(#[from] nftables::Error),
    #[error(transparent)]
    Iptables(#[from] iptables::Error),
    #[error(transparent)]
    Ebpf(#[from] ::ebpf::Error),
}
