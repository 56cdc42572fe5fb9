//! How a rule comes to one of a list's slots.

use model::{Hashing, List, Pool};

use super::syntax::Field;

/// More than half of the slots are full, so at most one connection in 65,536 falls back to slot 0.
pub const RANDOM_DRAWS: usize = 16;
/// Where a list's steered rows begin among its backends. No list has so many slots.
pub const FIRST_STEERED_SLOT: u32 = 500_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Draw {
    /// From this many slots, a power of two, until one is full.
    Random(u32),
    /// From this many steered rows.
    Steered(u32),
    Hashed(Hashing),
}

impl Draw {
    pub fn of(pool: &Pool, list: List) -> Self {
        pool.hashing(list).map_or(Self::Random((pool.count(list) as u32).next_power_of_two()), Self::Hashed)
    }

    /// It follows a list's name in the names of chains, and begins with the number of slots.
    pub fn name(self) -> String {
        match self {
            Self::Random(slots) => slots.to_string(),
            Self::Steered(rows) => format!("-steered{rows}"),
            Self::Hashed(it) => {
                let (sparse, source) =
                    (if it.is_sparse { "-sparse" } else { "" }, if it.with_port { "" } else { "-source" });
                format!("{}{sparse}{source}-hash", it.first_slot() + it.rows)
            }
        }
    }

    /// The slots that it tries once each.
    pub fn single_tries(self) -> Vec<Field> {
        match self {
            Self::Random(_) => Vec::new(),
            Self::Steered(rows) => vec![Field::SteeredSlot(rows)],
            Self::Hashed(hashing) => hashing.seeds().map(|seed| Field::HashedSlot(hashing, seed)).collect(),
        }
    }
}
