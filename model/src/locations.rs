//! Numbers the nodes that endpoints are on, so that an endpoint's node and zone take two bytes.

use std::collections::HashMap;

/// The number of a location that is not known, as when every other number is taken.
const NOWHERE: u16 = u16::MAX;

#[derive(Default)]
pub(crate) struct Locations {
    /// By number: the node, the zone, and how many endpoints are there.
    entries: Vec<(Box<str>, Box<str>, usize)>,
    /// A node that changes its zone has its latest here.
    by_node: HashMap<Box<str>, u16>,
    free: Vec<u16>,
}

impl Locations {
    pub fn take(&mut self, node: &str, zone: &str) -> u16 {
        if let Some(&number) = self.by_node.get(node).filter(|it| *self.entries[usize::from(**it)].1 == *zone) {
            self.entries[usize::from(number)].2 += 1;
            return number;
        }
        let number = self.free.pop().unwrap_or(self.entries.len() as u16);
        if number != NOWHERE {
            self.entries.resize_with(self.entries.len().max(usize::from(number) + 1), Default::default);
            self.entries[usize::from(number)] = (node.into(), zone.into(), 1);
            self.by_node.insert(node.into(), number);
        }
        number
    }

    pub fn give_back(&mut self, number: u16) {
        let Some((node, _, uses)) = self.entries.get_mut(usize::from(number)) else { return };
        *uses -= 1;
        if *uses == 0 {
            self.free.push(number);
            if self.by_node.get(node) == Some(&number) {
                self.by_node.remove(node);
            }
        }
    }

    /// The node and the zone.
    pub fn get(&self, number: u16) -> [&str; 2] {
        self.entries.get(usize::from(number)).map_or([""; 2], |(node, zone, _)| [node, zone])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_kept_once_and_only_while_it_has_endpoints() {
        let mut locations = Locations::default();
        let kept = locations.take("kept", "a");
        for turn in 0..100_000 {
            let number = locations.take(&format!("gone-{turn}"), "a");
            locations.give_back(number);
        }
        assert_eq!((locations.take("kept", "a"), locations.entries.len(), locations.by_node.len()), (kept, 2, 1));
        let moved = locations.take("kept", "b");
        assert_eq!([kept, moved].map(|it| locations.get(it)), [["kept", "a"], ["kept", "b"]]);

        let last = (0..70_000).map(|turn| locations.take(&turn.to_string(), "a")).fold(0, |_, it| it);
        locations.give_back(last);
        assert_eq!([kept, last].map(|it| locations.get(it)), [["kept", "a"], ["", ""]]);
    }
}
