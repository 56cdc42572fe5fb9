//! Least connections for rules that cannot count: where the connections until the next count are to go.
//!
//! They are shared out so that the backends would then be level. The plan holds for so many connections only. Further
//! ones are drawn as usual, so neither a burst nor a stopped agent can heap them on one backend.

use super::load::{Load, Standing};
use super::slow_start::WARM;
use super::weights::Member;

/// So many connections are planned for where few have come lately, if the backends differ by as many.
const FEW: f64 = 20.0;
/// A suspect backend keeps this part of its usual share, so that it can show that it has recovered.
const FLOOR: f64 = 1.0 / 16.0;
/// How many connections beyond its usual share a backend gets before it has answered one.
const ON_TRUST: f64 = 4.0;
/// Beyond what it lacks, a backend gets at most so many times its usual share, and this part of its group's. The
/// connections to come may last longer than those so far.
const MOST_TIMES_USUAL: f64 = 3.0;
const MOST_OF_GROUP: f64 = 0.9;
/// A plan is not worth writing if every share is within this part of the usual one.
const NEAR_ENOUGH: f64 = 0.1;
/// The kernel keeps a budget as nanoseconds, an hour for each connection, in 64 bits.
const MAX_BUDGET: f64 = 1e6;

pub(super) struct Steerer<'a> {
    pub load: &'a Load,
    pub members: &'a [Member],
    /// Each member's usual part of the connections.
    pub usual: &'a [f64],
    pub has_affinity: bool,
    /// From 0 to 1, and another for each node and turn. It settles ties.
    pub chance: f64,
}

/// What a member gets as the level rises.
struct Vessel {
    weight: f64,
    lasting: f64,
    retention: f64,
    least: f64,
    most: f64,
}

impl Vessel {
    fn takes(&self, level: f64) -> f64 {
        ((level * self.weight - self.lasting) / self.retention).clamp(self.least, self.most)
    }
}

impl Steerer<'_> {
    /// Each row's member, and the budget.
    pub fn plan(&self) -> Option<(Vec<u32>, u32)> {
        let new = self.members.iter().map(|it| f64::from(self.load.last(it.backend).new)).sum::<f64>();
        let groups = self.groups();
        let expected = new.max(groups.iter().flat_map(|group| self.shortfalls(group)).sum::<f64>().min(FEW));
        if expected < 1.0 {
            return None;
        }
        let mut shares = self.usual.to_vec();
        groups.iter().for_each(|group| self.level(group, expected, &mut shares));
        if shares.iter().zip(self.usual).all(|(share, usual)| (share - usual).abs() <= NEAR_ENOUGH * usual) {
            return None;
        }
        let trusted_for = |at: usize| {
            let on_trust = ON_TRUST / (shares[at] - self.usual[at]).max(f64::MIN_POSITIVE);
            match self.standing(at) {
                Standing::Unproven => on_trust,
                Standing::Quiet => on_trust.max(new),
                Standing::Answering | Standing::Suspect(_) => MAX_BUDGET,
            }
        };
        let budget = (0..shares.len()).map(trusted_for).fold((expected + new).min(MAX_BUDGET), f64::min).round() as u32;
        // Only another budget is a new one to the kernel.
        Some((self.rows(&shares), budget + (budget ^ self.load.turn) % 2))
    }

    /// Each group keeps its percentage, so its members are levelled among themselves.
    fn groups(&self) -> Vec<Vec<usize>> {
        let mut all = Vec::from_iter(0..self.members.len());
        all.sort_by_key(|at| self.members[*at].group);
        all.chunk_by(|left, right| self.members[*left].group == self.members[*right].group).map(Vec::from).collect()
    }

    fn standing(&self, at: usize) -> Standing {
        self.load.standing(self.members[at].backend)
    }

    /// How many connections would bring each up to the busiest.
    fn shortfalls(&self, group: &[usize]) -> impl Iterator<Item = f64> {
        let lasting = |at: usize| self.load.lasting(self.members[at].backend);
        let level = group.iter().map(|at| lasting(*at) / self.usual[*at]).fold(0.0, f64::max);
        group.iter().map(move |at| (level * self.usual[*at] - lasting(*at)).max(0.0))
    }

    fn level(&self, group: &[usize], expected: f64, shares: &mut [f64]) {
        let of_group = group.iter().map(|at| self.usual[*at]).sum::<f64>();
        let vessel = |(at, shortfall): (&usize, f64)| {
            let (backend, usual) = (self.members[*at].backend, self.usual[*at] * expected);
            let (least, most) = match self.standing(*at) {
                // Clients that come back to their own backends explain the silence as well.
                Standing::Suspect(_) if self.has_affinity => (0.0, usual),
                Standing::Suspect(trust) => (usual * FLOOR, usual * trust.max(FLOOR)),
                _ if self.members[*at].warmth < WARM => (0.0, usual),
                _ => (
                    0.0,
                    (usual * MOST_TIMES_USUAL)
                        .min(of_group * expected * MOST_OF_GROUP)
                        .max(usual + shortfall)
                        .min(expected),
                ),
            };
            let (lasting, retention) = (self.load.lasting(backend), self.load.retention(backend));
            Vessel { weight: self.usual[*at], lasting, retention, least, most }
        };
        let vessels = Vec::from_iter(group.iter().zip(self.shortfalls(group)).map(vessel));
        let taken = |level| vessels.iter().map(|it| it.takes(level)).sum::<f64>();
        let (mut low, mut high) =
            (0.0, vessels.iter().map(|it| (it.lasting + expected) / it.weight).fold(0.0, f64::max));
        for _ in 0..48 {
            let level = f64::midpoint(low, high);
            *(if taken(level) < of_group * expected { &mut low } else { &mut high }) = level;
        }
        let total = taken(high);
        group.iter().zip(&vessels).for_each(|(at, vessel)| shares[*at] = of_group * vessel.takes(high) / total);
    }

    /// Rounds the shares so that each is right on average, however small it is.
    fn rows(&self, shares: &[f64]) -> Vec<u32> {
        let count = crate::pool::steered_rows_for(self.members.len());
        let (mut rows, mut reached) = (Vec::with_capacity(count), self.chance);
        for at in self.groups().concat() {
            reached += shares[at] * count as f64;
            rows.resize(reached as usize, at as u32);
        }
        rows.resize(count, 0);
        rows
    }
}
