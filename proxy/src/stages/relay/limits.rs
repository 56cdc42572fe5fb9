//! Admission. A flow reserves every descriptor it can ever need, so reaching a limit harms no open flow.

use std::sync::Arc;
use std::time::Duration;

use model::Protocol;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::metrics::Metrics;

/// Two sockets, and a pipe for each direction.
const TCP_DESCRIPTORS: u32 = 6;
/// Also long enough for a handshake that is under way to be accepted.
const DRAIN_POLL: Duration = Duration::from_millis(50);

pub struct Limits {
    descriptors: Arc<Semaphore>,
    /// Flows leave this many descriptors, so that a new Service can still have a listener.
    listener_reserve: usize,
    // Apart, so that a flood of datagrams cannot use up the connections.
    connections: Arc<Semaphore>,
    sessions: Arc<Semaphore>,
    metrics: Arc<Metrics>,
}

/// Held for as long as a flow lasts.
pub struct Admission {
    _permits: [OwnedSemaphorePermit; 2],
    open: Gauge,
}

impl Limits {
    pub fn new(descriptors: usize, flows: usize, metrics: Arc<Metrics>) -> Self {
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            drop(metrics.refused_flows.get_or_create(&[("protocol", protocol.name())]));
        }
        let semaphore = |permits: usize| Arc::new(Semaphore::new(permits.min(Semaphore::MAX_PERMITS)));
        // Each session takes an ephemeral port, and the node's other programs need those too.
        let sessions = flows.min(descriptors / 2).min(crate::node::ephemeral_ports().len() / 2);
        Self {
            descriptors: semaphore(descriptors),
            listener_reserve: descriptors / 16,
            connections: semaphore(flows),
            sessions: semaphore(sessions),
            metrics,
        }
    }

    /// Blocks until no TCP connection is open.
    pub fn wait_for_connections(&self) {
        let open = self.metrics.relayed_flows.get_or_create(&[("protocol", Protocol::Tcp.name())]).clone();
        std::thread::sleep(DRAIN_POLL);
        while open.get() > 0 {
            std::thread::sleep(DRAIN_POLL);
        }
    }

    pub(super) fn admit_listener(&self) -> Option<OwnedSemaphorePermit> {
        self.descriptors.clone().try_acquire_owned().ok()
    }

    pub(super) fn admit_flow(&self, protocol: Protocol) -> Option<Admission> {
        let (flows, descriptors) =
            if protocol == Protocol::Tcp { (&self.connections, TCP_DESCRIPTORS) } else { (&self.sessions, 1) };
        let labels = [("protocol", protocol.name())];
        let has_room = self.descriptors.available_permits() > self.listener_reserve;
        let (true, Ok(flow), Ok(descriptors)) =
            (has_room, flows.clone().try_acquire_owned(), self.descriptors.clone().try_acquire_many_owned(descriptors))
        else {
            self.metrics.refused_flows.get_or_create(&labels).inc();
            return None;
        };
        let open = self.metrics.relayed_flows.get_or_create(&labels).clone();
        open.inc();
        Some(Admission { _permits: [flow, descriptors], open })
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.open.dec();
    }
}
