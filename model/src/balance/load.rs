//! What the counts of a least-connections port have shown of its backends.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;
use std::net::SocketAddr;

use crate::{List, Pool, Protocol};

/// What is left of a count's weight after the next one.
const MEMORY: f64 = 0.9;
/// A backend is taken to keep connections open as the others do, until it has shown about this many of its own.
const PRIOR_CONNECTIONS: f64 = 4.0;
/// A sound backend is this silent once in 12 times, and once in 400. The first counts for one that has never answered.
const SUSPECT_FROM: [f64; 2] = [2.5, 6.0];
/// A connection may begin just before a plan is written.
const SUREST_DRAW: f64 = 0.99;

/// One backend's connections from this node, at one count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Not closed, whether answered or not.
    pub open: u32,
    /// Begun since the count before.
    pub new: u32,
    pub new_and_open: u32,
    /// Answered since the count before.
    pub answered: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Standing {
    /// It has answered nobody yet, or nobody since it lost most of its connections.
    Unproven,
    /// It has answered somebody, though nobody between the last two counts.
    Quiet,
    Answering,
    /// Connections should have reached it, and none was answered. With the chance that it is sound all the same.
    Suspect(f64),
}

#[derive(Clone, Copy, Debug, Default)]
struct Record {
    last: Tally,
    /// Of its new connections lately: how many there were, and how many lasted until they were counted.
    begun: f64,
    lasted: f64,
    has_answered: bool,
    /// The negative logarithm of the chance that a sound backend would have been silent for this long.
    silence: f64,
}

#[derive(Debug, Default)]
pub(crate) struct Load {
    records: BTreeMap<SocketAddr, Record>,
    /// Whether silence means anything. Some UDP Services never answer.
    expects_answers: bool,
    /// What part of all new connections lasts until it is counted.
    usual_retention: f64,
    /// How many counts have shown new connections.
    pub turn: u32,
}

impl Load {
    /// `pool` is how connections were shared out since the count before. Returns whether this one tells anything new.
    pub fn count(&mut self, pool: &Pool, protocol: Protocol, tallies: &BTreeMap<SocketAddr, Tally>) -> bool {
        let tally = |backend| tallies.get(&backend).copied().unwrap_or_default();
        let has_new = pool.serving().any(|it| tally(it).new > 0);
        // A backend that came during the count would be blamed by the next for connections from before its time.
        let counted = || pool.serving().filter(|backend| tallies.contains_key(backend));
        let known = self.records.iter().map(|(backend, record)| (*backend, record.last));
        if !has_new && known.eq(counted().map(|it| (it, tally(it)))) {
            return false;
        }
        self.turn = self.turn.wrapping_add(has_new.into());
        self.expects_answers |= protocol != Protocol::Udp || tallies.values().any(|it| it.answered > 0);
        let (odds, before) = (odds_of_getting_none(pool, tally), std::mem::take(&mut self.records));
        for backend in counted() {
            let (mut record, last) = (before.get(&backend).copied().unwrap_or_default(), tally(backend));
            let memory = if has_new { MEMORY } else { 1.0 };
            record.begun = record.begun * memory + f64::from(last.new);
            record.lasted = record.lasted * memory + f64::from(last.new_and_open);
            if self.answers(last) {
                (record.has_answered, record.silence) = (true, 0.0);
            } else if before.contains_key(&backend) {
                record.silence += LN_2 * f64::from(last.new) + odds[&backend];
            }
            // A pod that crashes is then the idlest, and may still be listed as ready.
            let had_lasted = record.last.open - record.last.new_and_open;
            record.has_answered &= had_lasted < 2 || last.open - last.new_and_open >= had_lasted / 2;
            self.records.insert(backend, Record { last, ..record });
        }
        let sum = |of: fn(&Record) -> f64| 1.0 + self.records.values().map(of).sum::<f64>();
        self.usual_retention = sum(|it| it.lasted) / sum(|it| it.begun);
        true
    }

    fn answers(&self, tally: Tally) -> bool {
        tally.answered > 0 || (!self.expects_answers && tally.open > 0)
    }

    pub fn last(&self, backend: SocketAddr) -> Tally {
        self.record(backend).last
    }

    /// What part of its new connections is still open when they are counted. A slow backend's is higher.
    pub fn retention(&self, backend: SocketAddr) -> f64 {
        let record = self.record(backend);
        (record.lasted + PRIOR_CONNECTIONS) / (record.begun + PRIOR_CONNECTIONS / self.usual_retention)
    }

    /// How many of its open connections are likely to be there at the next count.
    pub fn lasting(&self, backend: SocketAddr) -> f64 {
        let Tally { open, new_and_open, .. } = self.last(backend);
        f64::from(open) - f64::from(new_and_open) * (1.0 - self.retention(backend))
    }

    pub fn standing(&self, backend: SocketAddr) -> Standing {
        let Record { silence, has_answered, last, .. } = self.record(backend);
        match silence - SUSPECT_FROM[usize::from(has_answered)] {
            excess @ 0.0.. => Standing::Suspect((-excess).exp()),
            _ if !has_answered => Standing::Unproven,
            _ if self.answers(last) => Standing::Answering,
            _ => Standing::Quiet,
        }
    }

    fn record(&self, backend: SocketAddr) -> Record {
        self.records.get(&backend).copied().unwrap_or_default()
    }
}

/// How unlikely it is, as a negative logarithm, that each backend got no connection while the others got theirs.
///
/// Conntrack forgets at once a connection that is reset unanswered. So a backend that refuses looks idle, and shows
/// only in this way.
fn odds_of_getting_none(pool: &Pool, tally: impl Fn(SocketAddr) -> Tally) -> BTreeMap<SocketAddr, f64> {
    let lists_of = |backend| List::ALL.map(|list| pool.has(list, backend));
    let (mut new_by_lists, mut odds) = (BTreeMap::<_, f64>::new(), BTreeMap::new());
    pool.serving().for_each(|it| *new_by_lists.entry(lists_of(it)).or_default() += f64::from(tally(it).new));
    for list in List::ALL {
        let (budget, mut steered) = (pool.steering(list).map_or(0.0, |it| it.0.into()), pool.steered_shares(list));
        for (backend, usual) in pool.shares(list) {
            // Only these surely came through a list that has the backend.
            let is_within = |lists: &[bool; 2]| lists.iter().zip(lists_of(backend)).all(|(theirs, own)| own || !theirs);
            let new = new_by_lists.iter().filter(|it| is_within(it.0)).map(|it| it.1).sum::<f64>();
            let each = |share: f64| -(1.0 - share.min(SUREST_DRAW)).ln();
            let found =
                new.min(budget) * each(steered.next().map_or(0.0, |it| it.1)) + (new - budget).max(0.0) * each(usual);
            odds.entry(backend).and_modify(|least| *least = found.min(*least)).or_insert(found);
        }
    }
    odds
}
