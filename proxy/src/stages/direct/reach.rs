//! From a peer's answers, for one Service port, to what the model is told. It counts probes and not time, so an agent
//! that has been held up does not take its peers for lost.

use std::time::{Duration, Instant};

use model::Reach;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LAST_RETRY: Duration = Duration::from_millis(500);
/// About 3 s.
const MISSES_UNTIL_LOST: u32 = 9;
/// And 15 s more.
const MISSES_UNTIL_SILENT: u32 = MISSES_UNTIL_LOST + 30;
const PROBES_TO_FORGET_AN_ANSWER: u32 = 4;
const MISSES_UNTIL_SUSPECT: u32 = 3;
/// The network may let one address be a source and not another, so a peer must answer for this many before it is used.
const FRONTENDS_TO_PROVE: usize = 16;

#[derive(Debug)]
pub struct Prober {
    pub reach: Reach,
    pub due_at: Instant,
    /// It is kept until it is answered, so that a slow answer counts.
    pub number: u32,
    /// How many probes have been answered. The port's frontends take turns by it.
    pub turn: usize,
    /// How many of them in a row.
    streak: usize,
    misses: u32,
    /// How many more probes an answer from the node's own address counts for.
    is_heard_for: u32,
}

impl Prober {
    pub fn new(reach: Reach, now: Instant) -> Self {
        Self { reach, due_at: now, number: fastrand::u32(..), turn: 0, streak: 0, misses: 0, is_heard_for: 0 }
    }

    pub fn is_waiting(&self) -> bool {
        self.misses > 0
    }

    /// Whether it has just missed so many that the peer's other ports should be probed too.
    pub fn has_turned_suspect(&self) -> bool {
        self.reach == Reach::Direct && self.misses == MISSES_UNTIL_SUSPECT
    }

    /// An answer has come from the address of one of so many frontends.
    pub fn answered(&mut self, next: Instant, frontends: usize) {
        let (turn, streak) = (self.turn + 1, self.streak + 1);
        let is_proven = self.reach == Reach::Direct || streak >= frontends.min(FRONTENDS_TO_PROVE);
        let fresh = if is_proven { Self::new(Reach::Direct, next) } else { Self::new(self.reach, Instant::now()) };
        *self = Self { turn, streak, ..fresh };
    }

    /// One has come from the node's own.
    pub fn heard(&mut self) {
        self.is_heard_for = PROBES_TO_FORGET_AN_ANSWER;
    }

    /// A probe is sent, as none since the last answer has come back.
    pub fn probing(&mut self, now: Instant, period: Duration) {
        let failed = if self.is_heard_for > 0 { Reach::RepliesDropped } else { Reach::Silent };
        self.streak = if self.misses >= MISSES_UNTIL_LOST { 0 } else { self.streak };
        self.reach = match self.reach {
            Reach::Direct if self.misses >= MISSES_UNTIL_LOST => Reach::Lost,
            Reach::Unknown | Reach::Silent | Reach::RepliesDropped if self.misses >= MISSES_UNTIL_LOST => failed,
            Reach::Lost if self.misses >= MISSES_UNTIL_SILENT => failed,
            same => same,
        };
        let is_settled = matches!(self.reach, Reach::Silent | Reach::RepliesDropped);
        self.due_at = now + if is_settled { period } else { (FIRST_RETRY * (1 << self.misses.min(8))).min(LAST_RETRY) };
        (self.misses, self.is_heard_for) = (self.misses.saturating_add(1), self.is_heard_for.saturating_sub(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: Duration = Duration::from_secs(1);

    /// Probes in vain until the verdict changes, and returns it with the whole seconds that this took.
    fn next_verdict(prober: &mut Prober, is_heard: bool) -> (Reach, u64) {
        let (start, before) = (prober.due_at, prober.reach);
        for _ in 0..100 {
            let now = prober.due_at;
            prober.probing(now, PERIOD);
            if prober.reach != before {
                return (prober.reach, (now - start).as_secs_f64().round() as u64);
            }
            if is_heard {
                prober.heard();
            }
        }
        panic!("it stays {before:?}");
    }

    #[test]
    fn a_peer_that_falls_silent_is_lost_for_a_while_first() {
        let mut prober = Prober::new(Reach::Direct, Instant::now());
        assert_eq!(next_verdict(&mut prober, false), (Reach::Lost, 3));
        assert_eq!(next_verdict(&mut prober, false), (Reach::Silent, 15));
        prober.answered(prober.due_at, 1);
        assert_eq!(next_verdict(&mut prober, false), (Reach::Lost, 3));
    }

    #[test]
    fn a_peer_that_answers_only_from_its_own_address_has_its_replies_dropped() {
        let mut prober = Prober::new(Reach::Unknown, Instant::now());
        assert_eq!(next_verdict(&mut prober, true), (Reach::RepliesDropped, 3));
        assert_eq!(next_verdict(&mut prober, false).0, Reach::Silent);
    }

    #[test]
    fn a_peer_must_answer_for_each_frontend() {
        let mut prober = Prober::new(Reach::Unknown, Instant::now());
        prober.answered(prober.due_at, 2);
        assert_eq!((next_verdict(&mut prober, true).0, prober.turn), (Reach::RepliesDropped, 1));
        prober.answered(prober.due_at, 2);
        assert_eq!(prober.reach, Reach::RepliesDropped);
        prober.answered(prober.due_at, 2);
        assert_eq!(prober.reach, Reach::Direct);
    }

    #[test]
    fn only_a_peer_in_use_turns_suspect_and_only_once() {
        for (reach, expected) in [(Reach::Direct, vec![3]), (Reach::Unknown, vec![])] {
            let mut prober = Prober::new(reach, Instant::now());
            let suspect_at = (1..100).filter(|_| {
                prober.probing(prober.due_at, PERIOD);
                prober.has_turned_suspect()
            });
            assert_eq!(Vec::from_iter(suspect_at), expected);
        }
    }

    #[test]
    fn a_long_pause_of_the_agent_loses_no_peer() {
        let mut prober = Prober::new(Reach::Direct, Instant::now());
        (0..3).for_each(|_| prober.probing(prober.due_at + Duration::from_secs(60), PERIOD));
        assert_eq!(prober.reach, Reach::Direct);
    }
}
