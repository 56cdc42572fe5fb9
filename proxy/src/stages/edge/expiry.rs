//! When a flow of the edge path ends: after conntrack's own timeouts, or because its backend is gone.

use std::net::SocketAddr;
use std::time::Duration;

use ebpf::edge::{Entry, Flows, Phase};
use model::{Fate, Flow, Protocol, Table};

use crate::node;

/// Later than a live backend would answer, and before the client's first retransmission at one second.
pub const CONNECT_PATIENCE: Duration = Duration::from_millis(400);
/// A Linux backend's TIME_WAIT. Holding a port for longer would only use up the range.
const LONGEST_TIME_WAIT: Duration = Duration::from_secs(60);

/// A live peer acknowledges a segment well within this.
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(5);

/// For how long a flow may be idle.
pub struct Timeouts {
    unanswered: Duration,
    answered: Duration,
    established: Duration,
    unacknowledged: Duration,
    half_closed: Duration,
    closed: Duration,
    reset: Duration,
    udp: Duration,
    udp_stream: Duration,
}

impl Timeouts {
    pub fn of_conntrack() -> Self {
        let read = node::conntrack_timeout;
        Self {
            unanswered: read("tcp_timeout_syn_sent", 120),
            answered: read("tcp_timeout_syn_recv", 60),
            established: read("tcp_timeout_established", 432_000),
            unacknowledged: read("tcp_timeout_unacknowledged", 300),
            half_closed: read("tcp_timeout_close_wait", 60),
            closed: read("tcp_timeout_time_wait", 120).min(LONGEST_TIME_WAIT),
            reset: read("tcp_timeout_close", 10),
            udp: read("udp_timeout", 30),
            udp_stream: read("udp_timeout_stream", 120),
        }
    }

    pub fn of(&self, entry: &Entry, flows: &Flows) -> Duration {
        let has_lost_a_side = || entry.idle() > self.unacknowledged && flows.unanswered_for(entry) > LONGEST_ROUND_TRIP;
        let is_open_tcp = entry.protocol() == Protocol::Tcp as u8 && entry.phase() == Phase::Established;
        if is_open_tcp && has_lost_a_side() { self.unacknowledged } else { self.of_phase(entry) }
    }

    pub fn of_phase(&self, entry: &Entry) -> Duration {
        match (entry.protocol() == Protocol::Udp as u8, entry.phase()) {
            (true, Phase::Established) => self.udp_stream,
            (true, _) => self.udp,
            (_, Phase::Unanswered) => self.unanswered,
            (_, Phase::Answered) => self.answered,
            (_, Phase::Established) => self.established,
            (_, Phase::HalfClosed) => self.half_closed,
            (_, Phase::Closed) => self.closed,
            (_, Phase::Reset) => self.reset,
        }
    }
}

/// Whether a flow must end although it is in use.
pub fn is_stale(table: &Table, entry: &Entry, destination: SocketAddr, source: SocketAddr, server: SocketAddr) -> bool {
    let Some(protocol) = Protocol::from_number(entry.protocol()) else { return true };
    let is_unanswered = entry.phase() == Phase::Unanswered && entry.age() > CONNECT_PATIENCE;
    table.fate(&Flow { protocol, destination, server, is_unanswered, masqueraded_as: Some(source.ip()) })
        == Fate::Forget
}
