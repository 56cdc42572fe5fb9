//! Keeps the sweeps to a fifth of a core. It is given the time, and reads no clock.

use std::time::{Duration, Instant};

/// One part in this many, which leaves room for the burst, and for the sweep whose rest is still to come.
const SHARE: f64 = 5.75;
/// After a quiet time, this much work goes without a rest, so that a few changes in a row wait for nothing.
const BURST: Duration = Duration::from_millis(100);

pub struct Pace {
    /// When the work so far will have had its rest.
    paid_at: Instant,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { paid_at: now }
    }

    pub fn worked(&mut self, since: Instant, cpu: Duration) {
        self.paid_at = self.paid_at.max(since) + cpu.mul_f64(SHARE);
    }

    /// How long the next sweep must wait.
    pub fn rest(&self, now: Instant) -> Duration {
        (self.paid_at - now).saturating_sub(BURST.mul_f64(SHARE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_sweeps_take_a_fifth_and_the_first_do_not_wait() {
        for cost in [1, 30, 150, 900].map(Duration::from_millis) {
            let start = Instant::now();
            let (mut pace, mut now, mut work) = (Pace::new(start), start, Duration::ZERO);
            while now - start < Duration::from_secs(100) {
                let rest = pace.rest(now);
                assert!(rest <= cost.mul_f64(SHARE - 0.99) && (rest.is_zero() || work > BURST), "{cost:?}: {rest:?}");
                pace.worked(now + rest, cost);
                (now, work) = (now + rest + cost, work + cost);
            }
            assert!((0.17..=0.19).contains(&work.div_duration_f64(now - start)), "{cost:?}: {work:?}");
        }
    }
}
