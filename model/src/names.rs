//! The pod, node and zone of each endpoint. Few Services depend on any, so they are kept small, and out of the diff.

use std::iter::repeat_with;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::locations::Locations;

/// No name holds it.
const SEPARATOR: &str = "/";

/// Of one endpoint. What the slice does not give is empty.
#[derive(Debug, Default)]
pub struct Names {
    pub pod: String,
    pub node: String,
    pub zone: String,
}

/// Of a slice's endpoints, in their order.
#[derive(Debug, Default)]
pub struct Roster {
    /// What all the pods' names begin with, and then the rest of each.
    pods: Box<str>,
    locations: Box<[u16]>,
}

/// Shared by every roster, as slices are made before a model has them.
fn locations() -> MutexGuard<'static, Locations> {
    static LOCATIONS: LazyLock<Mutex<Locations>> = LazyLock::new(Mutex::default);
    LOCATIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A change of names alone is a non-update.
impl PartialEq for Roster {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Drop for Roster {
    fn drop(&mut self) {
        let mut locations = locations();
        self.locations.iter().for_each(|number| locations.give_back(*number));
    }
}

impl Roster {
    /// Each entry is a pod, a node and a zone.
    pub fn new<'a>(entries: impl Iterator<Item = [&'a str; 3]> + Clone) -> Self {
        let pods = entries.clone().map(|[pod, ..]| if pod.contains(SEPARATOR) { "" } else { pod });
        let shared = |left: &'a str, right: &str| {
            &left[..left.floor_char_boundary(left.bytes().zip(right.bytes()).take_while(|it| it.0 == it.1).count())]
        };
        let prefix = pods.clone().reduce(|left, right| shared(left, right)).unwrap_or_default();
        let parts = Vec::from_iter([prefix].into_iter().chain(pods.map(|pod| &pod[prefix.len()..])));
        let mut known = locations();
        Self {
            pods: parts.join(SEPARATOR).into(),
            locations: entries.map(|[_, node, zone]| known.take(node, zone)).collect(),
        }
    }

    /// One for each endpoint, and then blank ones without end.
    pub fn iter(&self) -> impl Iterator<Item = Names> {
        self.starting_at(0)
    }

    pub fn get(&self, position: usize) -> Names {
        self.starting_at(position).next().unwrap_or_default()
    }

    pub(crate) fn has_same_pods(&self, other: &Self) -> bool {
        self.pods == other.pods
    }

    pub(crate) fn has_same_nodes(&self, other: &Self) -> bool {
        self.locations == other.locations
    }

    fn starting_at(&self, position: usize) -> impl Iterator<Item = Names> {
        let mut parts = self.pods.split(SEPARATOR);
        let prefix = parts.next().unwrap_or_default();
        let names = move |(rest, number): (&str, &u16)| {
            let [node, zone] = locations().get(*number).map(String::from);
            Names { pod: [prefix, rest].concat(), node, zone }
        };
        parts.zip(&self.locations).skip(position).map(names).chain(repeat_with(Names::default))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_come_back_as_they_went_in() {
        let lists: [&[&str]; 6] =
            [&[], &["web-0"], &["web-1", "web-10", "web-1"], &["web-a", "", "web-b"], &["é", "è"], &["", ""]];
        for pods in lists {
            let roster = Roster::new(pods.iter().map(|pod| [*pod, "node", "zone"]));
            let found = Vec::from_iter(roster.iter().take(pods.len() + 1).map(|it| it.pod));
            assert_eq!(found, [pods, &[""]].concat());
        }
        let roster = Roster::new(["a/b", "c"].into_iter().map(|pod| [pod, "node", "zone"]));
        assert_eq!(Vec::from_iter(roster.iter().take(2).map(|it| it.pod)), ["", "c"]);
    }
}
