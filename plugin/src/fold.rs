//! Folds the nodes' equal answers together, so that the one which differs stands out.

use std::collections::HashMap;

use reports::table::some_of;

/// A number before one of these differs from node to node without meaning anything.
const UNITS: [&str; 2] = ["s", "%"];

pub struct Group<T> {
    /// The first node's.
    pub item: T,
    /// With the range of each measurement.
    pub text: String,
    pub nodes: Vec<String>,
}

/// Groups items by their text, in the order in which they first come.
pub fn fold<'a, T>(items: impl IntoIterator<Item = (&'a str, String, T)>) -> Vec<Group<T>> {
    let (mut groups, mut places) = (Vec::<(Group<T>, Vec<[u64; 2]>)>::new(), HashMap::new());
    for (node, text, item) in items {
        let mut numbers = Vec::new();
        let pattern = with_measurements(&text, |number| {
            numbers.push([number; 2]);
            "0".into()
        });
        let at = *places.entry(pattern).or_insert(groups.len());
        if at == groups.len() {
            groups.push((Group { item, text, nodes: Vec::new() }, numbers.clone()));
        }
        let (group, ranges) = &mut groups[at];
        group.nodes.extend(group.nodes.last().is_none_or(|last| last != node).then(|| node.into()));
        ranges.iter_mut().zip(numbers).for_each(|(range, [it, _])| *range = [range[0].min(it), range[1].max(it)]);
    }
    let finish = |(group, ranges): (Group<T>, Vec<[u64; 2]>)| {
        let mut ranges = ranges.into_iter();
        let text = with_measurements(&group.text, |own| match ranges.next() {
            Some([least, most]) if least < most => format!("{least} to {most}"),
            _ => own.to_string(),
        });
        Group { text, ..group }
    };
    groups.into_iter().map(finish).collect()
}

fn with_measurements(text: &str, mut replace: impl FnMut(u64) -> String) -> String {
    let words = Vec::from_iter(text.split(' '));
    let is_unit =
        |at: usize| words.get(at).is_some_and(|it| UNITS.contains(&it.trim_end_matches([',', '.', ';', '\n'])));
    let word =
        |(at, word): (usize, &&str)| word.parse().ok().filter(|_| is_unit(at + 1)).map_or((*word).into(), &mut replace);
    Vec::from_iter(words.iter().enumerate().map(word)).join(" ")
}

/// Names some of `all` in the shortest way.
pub fn name_nodes(nodes: &[String], all: &[&str]) -> String {
    let among = std::collections::HashSet::<&str>::from_iter(nodes.iter().map(String::as_str));
    let others = Vec::from_iter(all.iter().filter(|node| !among.contains(**node)));
    match others.len() {
        0 if nodes.len() > 1 => format!("all {} nodes", nodes.len()),
        1..=3 if nodes.len() > 4 => format!("all nodes but {}", some_of(others)),
        _ => some_of(nodes),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn measurements_fold_into_a_range_and_counts_do_not() {
        let lines = [
            ("a", "3 Services"),
            ("a", "stale for 41 s, and 5 % full"),
            ("b", "3 Services"),
            ("b", "3 Services"),
            ("b", "stale for 9 s, and 5 % full"),
            ("c", "2 Services"),
        ];
        let groups = fold(lines.map(|(node, text)| (node, text.to_owned(), ())));
        let found =
            Vec::from_iter(groups.iter().map(|it| format!("{}: {}", name_nodes(&it.nodes, &["a", "b", "c"]), it.text)));
        assert_eq!(found, ["a and b: 3 Services", "a and b: stale for 9 to 41 s, and 5 % full", "c: 2 Services"]);
    }

    #[test]
    fn the_odd_node_is_named_among_many() {
        let all = Vec::from_iter((0..100).map(|it| format!("n{it}")));
        let names = Vec::from_iter(all.iter().map(String::as_str));
        assert_eq!(name_nodes(&all, &names), "all 100 nodes");
        assert_eq!(name_nodes(&all[1..], &names), "all nodes but n0");
        assert_eq!(name_nodes(&all[..50], &names), "n0, n1, n2 and 47 more");
    }
}
