//! Keeps one copy of each node's name and zone, for all the endpoints there.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use model::Location;

#[derive(Default)]
struct Known {
    by_node: HashMap<Box<str>, Arc<Location>>,
    /// Nodes come and go. At this size, those that no endpoint has are forgotten.
    purge_at: usize,
}

thread_local!(static KNOWN: RefCell<Known> = RefCell::default());

pub fn shared(node: &str, zone: &str) -> Arc<Location> {
    KNOWN.with_borrow_mut(|Known { by_node, purge_at }| {
        if let Some(known) = by_node.get(node).filter(|it| *it.zone == *zone) {
            return known.clone();
        }
        if by_node.len() >= *purge_at {
            by_node.retain(|_, location| Arc::strong_count(location) > 1);
            *purge_at = 2 * by_node.len() + 64;
        }
        let location = Arc::new(Location { node: node.into(), zone: zone.into() });
        by_node.insert(node.into(), location.clone());
        location
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_kept_once_and_only_while_it_has_endpoints() {
        let kept = shared("kept", "a");
        (0..10_000).for_each(|number| drop(shared(&format!("gone-{number}"), "a")));
        assert!(Arc::ptr_eq(&kept, &shared("kept", "a")) && KNOWN.with_borrow(|it| it.by_node.len()) < 100);
        assert_eq!(&*shared("kept", "b").zone, "b");
    }
}
