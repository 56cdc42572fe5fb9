//! Counts the users of things that several ports share.

use std::hash::Hash;

use foldhash::HashMap;

pub struct Uses<T> {
    counts: HashMap<T, isize>,
    pending: HashMap<T, isize>,
}

impl<T> Default for Uses<T> {
    fn default() -> Self {
        Self { counts: HashMap::default(), pending: HashMap::default() }
    }
}

impl<T: Clone + Eq + Hash> Uses<T> {
    pub fn count(&mut self, thing: T, by: isize) {
        *self.pending.entry(thing).or_default() += by;
    }

    /// Returns what came into use, and what went out of it, since the last call.
    pub fn settle(&mut self) -> (Vec<T>, Vec<T>) {
        let (mut added, mut removed) = (Vec::new(), Vec::new());
        for (thing, by) in std::mem::take(&mut self.pending).into_iter().filter(|(_, by)| *by != 0) {
            let count = self.counts.entry(thing.clone()).or_default();
            added.extend((*count == 0).then(|| thing.clone()));
            *count += by;
            if *count == 0 {
                self.counts.remove(&thing);
                removed.push(thing);
            }
        }
        (added, removed)
    }

    pub fn used(&self) -> impl Iterator<Item = T> {
        self.counts.keys().cloned()
    }
}
