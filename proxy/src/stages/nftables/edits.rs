//! Changes to a table that is serving, in up to three commits.
//!
//! New chains go first and unused ones last, each with its source ranges. A packet reads its rules from the generation
//! in which it started but its elements from the current one, and must never be led to an empty chain.

use std::collections::{HashMap, HashSet};

use super::batch::Batch;
use super::contents::Contents;
use super::sets::{Element, Packed, Set};
use super::syntax::Chain;
use super::{Error, Kernel};

const FIRST: usize = 0;
const MAIN: usize = 1;
const LAST: usize = 2;

pub struct Edits {
    pub batches: Vec<Batch>,
    /// Kept while an audit is under way.
    pub journal: Option<Journal>,
}

/// The elements that have been written since a read-back began. What it says of them is out of date.
#[derive(Default)]
pub struct Journal {
    pub keys: HashSet<(Set, Packed)>,
    pub growth: HashMap<Set, isize>,
}

impl Edits {
    pub fn new(contents: &Contents) -> Self {
        Self { batches: [FIRST, MAIN, LAST].map(|_| contents.batch()).into(), journal: None }
    }

    /// All in one batch, in which a refusal names its element.
    pub fn for_trial(contents: &Contents) -> Self {
        let mut batch = contents.batch();
        batch.is_itemised = true;
        Self { batches: vec![batch], journal: None }
    }

    /// Returns whether there was anything to write.
    pub fn commit(self, kernel: &mut Kernel) -> Result<bool, Error> {
        self.batches.into_iter().try_fold(false, |wrote, batch| Ok(kernel.commit(batch)? | wrote))
    }

    fn batch(&mut self, turn: usize) -> &mut Batch {
        let last = self.batches.len() - 1;
        &mut self.batches[turn.min(last)]
    }

    pub fn add(&mut self, element: &Element) {
        self.batch(if element.set == Set::AllowedSources { FIRST } else { MAIN }).add(element);
        self.note(element, 1);
    }

    pub fn delete(&mut self, element: &Element) {
        self.batch(if element.set == Set::AllowedSources { LAST } else { MAIN }).delete(element);
        self.note(element, -1);
    }

    /// For a frontend that has come to another set, which the rules before this write may not ask.
    pub fn delete_last(&mut self, element: &Element) {
        self.batch(LAST).delete(element);
    }

    /// Deletes a source range in the commit that adds it again.
    pub fn make_room_for(&mut self, range: &Element) {
        self.batch(FIRST).delete(range);
    }

    fn note(&mut self, element: &Element, growth: isize) {
        if let Some(journal) = &mut self.journal {
            journal.keys.insert((element.set, element.key));
            *journal.growth.entry(element.set).or_default() += growth;
        }
    }

    pub fn add_chain(&mut self, chain: &Chain) {
        self.batch(if chain.hook.is_some() { MAIN } else { FIRST }).add_chain(chain);
    }

    pub fn replace_chain(&mut self, chain: &Chain) {
        self.batch(MAIN).replace_rules(chain);
    }

    /// For a chain that must lead to both the old and the new place of an element while that moves.
    pub fn replace_chain_in_two_steps(&mut self, before: Option<&Chain>, after: Option<&Chain>) {
        for (turn, chain) in [(FIRST, before), (LAST, after)] {
            chain.into_iter().for_each(|chain| self.batch(turn).replace_rules(chain));
        }
    }

    pub fn delete_chain(&mut self, name: &str) {
        self.batch(LAST).delete_chain(name);
    }

    pub fn add_set(&mut self, set: Set) {
        self.batch(FIRST).add_set(set);
    }

    pub fn delete_set(&mut self, name: &str) {
        self.batch(LAST).delete_set_at_the_end(name);
    }
}
