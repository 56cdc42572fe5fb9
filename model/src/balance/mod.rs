//! Fills a list's slots for a Service that asks for an algorithm or for weights. docs/balancing.md has the rules.

mod hash;
mod load;
mod maglev;
mod memory;
mod slow_start;
mod steering;
mod terms;
#[cfg(test)]
mod tests;
mod weights;

use std::hash::{DefaultHasher, Hash, Hasher};

pub(crate) use self::hash::Key;
pub use self::hash::{Hashing, jhash_below};
pub use self::load::Tally;
pub(crate) use self::load::{Load, Standing};
pub(crate) use self::memory::Memory;
pub(crate) use self::slow_start::{SlowStart, WARM};
use self::steering::Steerer;
pub(crate) use self::terms::Terms;
use self::weights::Weights;
pub(crate) use self::weights::{ByGroup, Member, apportion, percents};
use crate::Algorithm;

/// Weights take at most this many slots, or two for each backend.
const MAX_WEIGHTED_SLOTS: usize = 4096;
/// With fewer rows for each backend, rounding alone makes some a tenth busier than others.
pub(crate) const ROWS_PER_BACKEND: usize = 10;
const TOLERATED_GROUP_ERROR: f64 = 0.01;

/// One list's slots, each with the index of its member.
#[derive(Debug, Default)]
pub(crate) struct Filling {
    pub slots: Vec<u32>,
    pub hashing: Option<Hashing>,
    /// Further rows, and for how many connections they hold.
    pub steering: Option<(Vec<u32>, u32)>,
    pub is_table_too_small: bool,
}

/// What decides the slots of one Service port, beside its lists.
pub(crate) struct Balancer<'a> {
    pub terms: &'a Terms<'a>,
    /// How many slots a list may have.
    pub room: usize,
    pub load: Option<&'a Load>,
    pub has_affinity: bool,
    pub node_name: &'a str,
    /// Each group's part of the list, where that is not what the shares say.
    pub parts: Option<ByGroup<u32>>,
}

impl Balancer<'_> {
    /// The members are sorted.
    pub fn fill(&self, members: &mut [Member]) -> Filling {
        if members.len() < 2 {
            return Filling { slots: vec![0; members.len()], ..Filling::default() };
        }
        let weights = Weights::new(members, self.terms.shares.unwrap_or(&Default::default()), self.parts);
        if self.terms.algorithm.is_hash() { self.hashed(&weights) } else { self.drawn(&weights) }
    }

    fn hashed(&self, weights: &Weights<'_>) -> Filling {
        let (members, with_port) = (weights.members(), self.terms.algorithm == Algorithm::Hash);
        if !self.terms.wants_table && weights.has_one_group() {
            let slots = maglev::fill_sparse(members);
            let hashing = Some(Hashing { with_port, rows: slots.len() as u32 - 1, is_sparse: true });
            return Filling { slots, hashing, ..Filling::default() };
        }
        let rows = self.terms.rows.min(self.room as u32);
        let quotas = weights.quotas(rows);
        Filling {
            slots: maglev::fill(members, &quotas, rows),
            hashing: Some(Hashing { with_port, rows, is_sparse: false }),
            steering: None,
            is_table_too_small: (rows as usize) < ROWS_PER_BACKEND * members.len()
                || quotas.contains(&0)
                || weights.group_error(&quotas) > TOLERATED_GROUP_ERROR,
        }
    }

    fn drawn(&self, weights: &Weights<'_>) -> Filling {
        let members = weights.members();
        let counts = weights.fewest_slots(MAX_WEIGHTED_SLOTS.max(2 * members.len()).min(self.room) as u32);
        let slots = (0..).zip(&counts).flat_map(|(index, count)| std::iter::repeat_n(index, *count as usize)).collect();
        Filling { slots, steering: self.steering(members, &counts), ..Filling::default() }
    }

    /// Among the members that have a slot.
    fn steering(&self, members: &[Member], counts: &[u32]) -> Option<(Vec<u32>, u32)> {
        let (load, total) = (self.load?, f64::from(counts.iter().sum::<u32>()));
        let indexes = Vec::from_iter((0..members.len()).filter(|at| counts[*at] > 0));
        let (members, usual): (Vec<_>, Vec<_>) =
            indexes.iter().map(|at| (members[*at], f64::from(counts[*at]) / total)).unzip();
        let mut hasher = DefaultHasher::new();
        (self.node_name, load.turn).hash(&mut hasher);
        let chance = f64::from(hasher.finish() as u16) / 65_536.0;
        let (rows, budget) =
            Steerer { load, members: &members, usual: &usual, has_affinity: self.has_affinity, chance }.plan()?;
        Some((rows.into_iter().map(|at| indexes[at as usize] as u32).collect(), budget))
    }
}
