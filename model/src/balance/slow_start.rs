//! Since when each endpoint of a Service has been ready, while that is less than its slow start.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

/// A weight rises in tenths.
pub(crate) const WARM: u8 = 10;
/// Bounds how often a Service is written for its slow start.
const SHORTEST_STEP: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) struct SlowStart {
    /// Sorted.
    ready: Box<[IpAddr]>,
    /// Those that are not warm yet, each with when it turned ready and its tenths.
    warming: BTreeMap<IpAddr, (Instant, u8)>,
    /// When the weights are to be raised next, if any is still rising.
    pub due_at: Option<Instant>,
}

impl SlowStart {
    /// The endpoints that are there at first are warm.
    pub fn new(ready: Box<[IpAddr]>) -> Self {
        Self { ready, warming: BTreeMap::new(), due_at: None }
    }

    pub fn follow(mut self, ready: Box<[IpAddr]>, period: Duration, now: Instant) -> Self {
        let is_new = |address: &&IpAddr| self.ready.binary_search(address).is_err();
        self.warming.extend(ready.iter().filter(is_new).map(|address| (*address, (now, 1))));
        self.warming.retain(|address, (since, tenths)| {
            *tenths = (f64::from(WARM) * (now - *since).div_duration_f64(period)).clamp(1.0, WARM.into()) as u8;
            *tenths < WARM && ready.binary_search(address).is_ok()
        });
        self.ready = ready;
        // All of a Service's endpoints rise together, so a rolling update costs no more steps than one pod does.
        let next_step = now + (period / WARM.into()).max(SHORTEST_STEP);
        let due_at = self.due_at.filter(|at| *at > now).map_or(next_step, |at| at.min(next_step));
        self.due_at = (!self.warming.is_empty()).then_some(due_at);
        self
    }

    pub fn warmth(&self, address: IpAddr) -> u8 {
        self.warming.get(&address).map_or(WARM, |(_, tenths)| *tenths)
    }
}
