//! The pod, node and zone of each endpoint. No packet depends on them, so they are kept small, and out of the diff.

use std::iter::repeat_with;
use std::sync::{Arc, LazyLock};

/// No name holds it.
const SEPARATOR: char = '/';

/// Shared by all the endpoints on a node. What the slice does not give is empty.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Location {
    pub node: Box<str>,
    pub zone: Box<str>,
}

/// Of one endpoint.
#[derive(Debug)]
pub struct Names<'a> {
    pub pod: String,
    pub location: &'a Location,
}

/// Of a slice's endpoints, in their order.
#[derive(Debug, Default)]
pub struct Roster {
    /// What all the pods' names begin with, and then the rest of each.
    pods: Box<str>,
    locations: Box<[Arc<Location>]>,
}

/// A change of names alone is a non-update.
impl PartialEq for Roster {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Roster {
    pub fn new<'a>(entries: impl Iterator<Item = (&'a str, Arc<Location>)>) -> Self {
        let valid = |pod: &'a str| if pod.contains(SEPARATOR) { "" } else { pod };
        let (pods, locations): (Vec<_>, Vec<_>) = entries.map(|(pod, location)| (valid(pod), location)).unzip();
        let shared = |left: &'a str, right: &str| {
            &left[..left.floor_char_boundary(left.bytes().zip(right.bytes()).take_while(|it| it.0 == it.1).count())]
        };
        let prefix = pods.iter().copied().reduce(|left, right| shared(left, right)).unwrap_or_default();
        let parts = Vec::from_iter([prefix].into_iter().chain(pods.iter().map(|pod| &pod[prefix.len()..])));
        Self { pods: parts.join(SEPARATOR.encode_utf8(&mut [0; 4])).into(), locations: locations.into() }
    }

    /// One for each endpoint, and then blank ones without end.
    pub fn iter(&self) -> impl Iterator<Item = Names<'_>> {
        self.starting_at(0)
    }

    pub fn get(&self, position: usize) -> Names<'_> {
        self.starting_at(position).next().expect("they have no end")
    }

    fn starting_at(&self, position: usize) -> impl Iterator<Item = Names<'_>> {
        static NOWHERE: LazyLock<Location> = LazyLock::new(Location::default);
        let mut parts = self.pods.split(SEPARATOR);
        let prefix = parts.next().unwrap_or_default();
        let known = parts.zip(&self.locations).skip(position);
        let blank = || Names { pod: String::new(), location: &NOWHERE };
        known.map(move |(rest, location)| Names { pod: [prefix, rest].concat(), location }).chain(repeat_with(blank))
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
            let roster = Roster::new(pods.iter().map(|pod| (*pod, Arc::default())));
            let found = Vec::from_iter(roster.iter().take(pods.len() + 1).map(|it| it.pod));
            assert_eq!(found, [pods, &[""]].concat());
        }
        let roster = Roster::new(["a/b", "c"].into_iter().map(|pod| (pod, Arc::default())));
        assert_eq!(Vec::from_iter(roster.iter().take(2).map(|it| it.pod)), ["", "c"]);
    }
}
