//! What the table holds in the userspace mode, where the rules lead to the relay's listeners.

use std::net::SocketAddr;

use crate::{FrontendKey, List, Pool, Protocol, Route, ServicePort, State};

/// Indexed by [`List`].
pub type Listeners = [Option<SocketAddr>; 2];

/// The relay of one family, apart from its ports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Relay {
    /// Whether the rules can tell that no relay listens, and then lead straight to the backends.
    pub has_fallback: bool,
    /// Listeners that no port leads to any longer, and that must still refuse whoever dials them.
    pub retired: Vec<FrontendKey>,
}

impl ServicePort {
    fn listener(&self, list: List) -> Option<SocketAddr> {
        self.listeners.as_ref()?[list as usize].filter(|_| self.pool.count(list) > 0)
    }

    /// A port without backends keeps a listener that no rule leads to.
    pub fn listeners_in_use(&self) -> impl Iterator<Item = SocketAddr> {
        List::ALL.into_iter().filter_map(|list| self.listener(list))
    }

    pub(crate) fn lacks_listener(&self) -> bool {
        let Some(listeners) = self.listeners.as_deref().filter(|_| self.id.protocol != Protocol::Sctp) else {
            return false;
        };
        *listeners == [None; 2] || self.pool.used_lists().any(|list| listeners[list as usize].is_none())
    }

    pub(crate) fn why_not_relayed(&self) -> Option<&'static str> {
        if self.listeners.is_some() && self.id.protocol == Protocol::Sctp {
            return Some("the userspace mode does not carry SCTP, so this port is refused; use another mode");
        }
        self.lacks_listener().then_some("it waits for a listener; see --proxy-port-range")
    }

    /// The port with a listener in place of each list. `None` unless it is relayed.
    pub fn through_relay(&self) -> Option<Self> {
        self.listeners.as_ref()?;
        let in_lists = |listener| (listener, State::Serving(List::ALL.map(|it| self.listener(it) == Some(listener))));
        let pool = Pool::new(self.listeners_in_use().map(in_lists));
        let steered = self.rerouted(|list, _| Route::Forward { list, masquerade: false });
        Some(Self { pool, affinity_seconds: None, health_check: None, ..steered })
    }

    /// The port as plain NAT serves it while no relay listens.
    pub fn past_relay(&self) -> Self {
        self.rerouted(|list, masquerade| Route::Forward { list, masquerade })
    }

    /// What the relay has no listener for is rejected.
    fn rerouted(&self, forward: impl Fn(List, bool) -> Route) -> Self {
        let mut port = self.clone();
        for frontend in &mut port.frontends {
            frontend.routes = frontend.routes.map(|route| match route {
                Route::Forward { list, masquerade } if self.listener(list).is_some() => forward(list, masquerade),
                Route::Forward { .. } => Route::Reject,
                _ => route,
            });
        }
        port
    }
}
