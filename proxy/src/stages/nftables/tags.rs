//! How the edge path tells the rules which backend it has picked for a flow that it leaves to them.
//!
//! The pick travels in the packet's priority, as the mark's bits are spoken for. `nft` takes no priority where a map
//! has a slot number, but it takes a hash of one. So a slot's tag is a priority that hashes to that slot.

use std::sync::LazyLock;

/// The upper half of every tag.
pub(super) const MAJOR: u32 = 0xfa1e_0000;
pub(super) const SLOTS: u32 = 4096;
pub(super) const SEED: u32 = 1;

/// Beyond the last slot that has a tag it is 0, for which the rules draw by themselves.
pub fn of_slot(slot: usize) -> u32 {
    static TAGS: LazyLock<Vec<u32>> = LazyLock::new(|| {
        let mut tags = vec![0; SLOTS as usize];
        for tag in MAJOR..=MAJOR | 0xffff {
            tags[model::jhash_below(&[u32::from_le_bytes(tag.to_ne_bytes())], SEED, SLOTS) as usize] = tag;
        }
        tags
    });
    TAGS.get(slot).copied().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_slot_has_a_tag() {
        assert!((0..SLOTS as usize).all(|slot| of_slot(slot) & 0xffff_0000 == MAJOR));
        assert_eq!(of_slot(SLOTS as usize), 0);
    }
}
