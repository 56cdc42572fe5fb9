//! When a lane looks for drift, reads back and tries again. These values are given the time, and read no clock.

use std::time::{Duration, Instant};

use crate::stages::Drift;

const FIRST_RETRY: Duration = Duration::from_millis(50);
/// However fast commits and updates come, drift is looked for no more often than this.
pub const LOOK_PAUSE: Duration = Duration::from_millis(100);
/// Repairs come at once until there have been this many in a row, each soon after the last.
const FREE_REPAIRS: u32 = 10;
/// The least rest between read-backs on mere suspicion, which a busy neighbour could otherwise make endless.
const AUDIT_PAUSE: Duration = Duration::from_millis(400);
/// Beyond this much, a read-back on suspicion takes at most one part in [`AUDIT_SHARE`] of the time.
const CHEAP_AUDIT: Duration = Duration::from_millis(200);
const AUDIT_SHARE: u32 = 20;

/// Doubles with each attempt.
fn delay(attempts: u32, limit: Duration) -> Duration {
    FIRST_RETRY.saturating_mul((1 << attempts.min(20)) - 1).min(limit)
}

#[derive(Debug)]
pub struct BackOff {
    limit: Duration,
    pub failures: u32,
    pub retry_at: Instant,
}

impl BackOff {
    pub fn new(limit: Duration, now: Instant) -> Self {
        Self { limit, failures: 0, retry_at: now }
    }

    /// Returns the pause.
    pub fn failed(&mut self, now: Instant) -> Duration {
        self.failures = self.failures.saturating_add(1);
        self.retry_at = now + delay(self.failures, self.limit);
        self.retry_at - now
    }

    pub fn succeeded(&mut self, now: Instant) {
        *self = Self::new(self.limit, now);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Look {
    Quick,
    Thorough,
}

#[derive(Debug)]
pub struct DriftSchedule {
    period: Duration,
    look_at: Instant,
    /// Whether there is cause for a look, which must then come without a further wake.
    is_look_pending: bool,
    last_thorough: Instant,
    audit_at: Instant,
    repairs_in_a_row: u32,
    last_repair: Instant,
}

impl DriftSchedule {
    pub fn new(period: Duration, now: Instant) -> Self {
        let (is_look_pending, repairs_in_a_row) = (false, 0);
        Self {
            period,
            look_at: now,
            is_look_pending,
            last_thorough: now,
            audit_at: now,
            repairs_in_a_row,
            last_repair: now,
        }
    }

    /// The look that is due now, if one is.
    pub fn take_look(&mut self, now: Instant) -> Option<Look> {
        let is_thorough = now - self.last_thorough >= self.period;
        if !is_thorough && now < self.next_look() {
            return None;
        }
        (self.look_at, self.is_look_pending) = (now + LOOK_PAUSE, false);
        if is_thorough {
            self.last_thorough = now;
        }
        Some(if is_thorough { Look::Thorough } else { Look::Quick })
    }

    pub fn ask_for_look(&mut self) {
        self.is_look_pending = true;
    }

    pub fn pending_look(&self) -> Option<Instant> {
        self.is_look_pending.then(|| self.next_look())
    }

    fn next_look(&self) -> Instant {
        self.look_at.max(self.repair_at())
    }

    /// Two programs that undo each other's work must not do so at full speed.
    pub fn repair_at(&self) -> Instant {
        self.last_repair + delay(self.repairs_in_a_row.saturating_sub(FREE_REPAIRS), self.period)
    }

    /// When the rules are to be read back for this finding.
    pub fn audit_at(&self, drift: Drift) -> Option<Instant> {
        match drift {
            Drift::None | Drift::Pending => None,
            Drift::Suspected => Some(self.audit_at.max(self.repair_at())),
            Drift::Damaged => Some(self.repair_at()),
        }
    }

    /// `work` is what the read-back cost.
    pub fn read_back(&mut self, now: Instant, work: Duration) {
        let rest = work.saturating_sub(CHEAP_AUDIT).saturating_mul(AUDIT_SHARE);
        self.audit_at = now + rest.max(AUDIT_PAUSE).min(self.period);
    }

    /// Returns how many there have been in a row.
    pub fn repaired(&mut self, now: Instant) -> u32 {
        let is_soon = now - self.last_repair < self.period.saturating_mul(2);
        self.repairs_in_a_row = if is_soon { self.repairs_in_a_row.saturating_add(1) } else { 1 };
        self.last_repair = now;
        self.repairs_in_a_row
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: Duration = Duration::from_secs(30);
    const fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    #[test]
    fn retries_slow_down_to_the_period_and_start_afresh() {
        let now = Instant::now();
        let mut back_off = BackOff::new(PERIOD, now);
        let pauses = Vec::from_iter((0..100).map(|_| back_off.failed(now)));
        assert_eq!(pauses[..4], [ms(50), ms(150), ms(350), ms(750)]);
        assert!(pauses.is_sorted() && pauses[9..].iter().all(|pause| *pause == PERIOD));
        back_off.succeeded(now);
        assert_eq!((back_off.retry_at, back_off.failed(now)), (now, ms(50)));
    }

    #[test]
    fn looks_are_spaced_and_none_that_is_put_off_is_forgotten() {
        let (start, mut random) = (Instant::now(), fastrand::Rng::with_seed(3));
        let (mut schedule, mut now, mut looks) = (DriftSchedule::new(PERIOD, start), start, Vec::new());
        while now < start + PERIOD * 10 {
            schedule.ask_for_look();
            match schedule.take_look(now) {
                Some(look) => looks.extend(schedule.pending_look().is_none().then_some((now, look))),
                None => assert!(schedule.pending_look().is_some_and(|at| at > now && at <= now + LOOK_PAUSE)),
            }
            now += ms(random.u64(..150));
        }
        assert!(looks.windows(2).all(|it| it[1].1 == Look::Thorough || it[1].0 - it[0].0 >= LOOK_PAUSE));
        assert_eq!(looks.iter().filter(|(_, look)| *look == Look::Thorough).count(), 9);
    }

    #[test]
    fn suspicion_waits_for_its_share_and_damage_does_not() {
        let now = Instant::now();
        let mut schedule = DriftSchedule::new(PERIOD, now);
        for (work, rest) in [(ms(5), AUDIT_PAUSE), (ms(700), ms(10_000)), (ms(9000), PERIOD)] {
            schedule.read_back(now, work);
            let due = [Drift::None, Drift::Suspected, Drift::Damaged].map(|drift| schedule.audit_at(drift));
            assert_eq!(due, [None, Some(now + rest), Some(now)]);
        }
    }

    #[test]
    fn a_fight_slows_down_and_is_forgotten() {
        let mut now = Instant::now();
        let mut schedule = DriftSchedule::new(PERIOD, now);
        for count in 1..=25 {
            now = schedule.repair_at();
            assert_eq!(schedule.repaired(now), count);
            assert_eq!(schedule.repair_at() == now, count <= FREE_REPAIRS);
        }
        assert_eq!(schedule.repair_at(), now + PERIOD);
        assert_eq!(schedule.repaired(now + PERIOD * 2), 1);
    }
}
