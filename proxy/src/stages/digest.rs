//! Stands for a chain's rules, so that they can be compared without being kept.

use std::hash::{DefaultHasher, Hash, Hasher};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Digest {
    hash: u64,
    pub rules: usize,
}

impl Digest {
    pub fn with(self, rule: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        (self.hash, rule).hash(&mut hasher);
        Self { hash: hasher.finish(), rules: self.rules + 1 }
    }
}
