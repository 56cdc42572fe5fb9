//! Dispatch in three steps of sixteen, so that a first packet meets few rules however many Services there are.
//!
//! Addresses branch on their last twelve bits. Those spread evenly whatever the prefix, in both families, and for
//! scattered external addresses too. Ports branch on ranges.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use model::{Family, FrontendKey, Protocol};

use super::chain::Chain;
use super::rules::frontend_test;

const DEPTH: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Root {
    Addresses,
    Ports(Protocol),
}

/// A node: its root, and the branch taken at each level so far.
type Path = (Root, Vec<u8>);

/// Maps frontends to their rules, and knows which chains a change has touched.
pub struct Tree {
    prefix: &'static str,
    family: Family,
    leaves: BTreeMap<Path, BTreeMap<FrontendKey, Vec<String>>>,
    /// The declared ports that have no rules, and must not fall to a range for that.
    silent: BTreeSet<FrontendKey>,
    touched: BTreeSet<Path>,
}

impl Tree {
    pub fn new(prefix: &'static str, family: Family) -> Self {
        let roots = [Root::Addresses].into_iter().chain(Protocol::ALL.map(Root::Ports));
        let touched = roots.map(|root| (root, Vec::new())).collect();
        Self { prefix, family, leaves: BTreeMap::new(), silent: BTreeSet::new(), touched }
    }

    pub fn address_root(prefix: &str) -> String {
        name(prefix, &(Root::Addresses, Vec::new()))
    }

    pub fn port_root(prefix: &str, protocol: Protocol) -> String {
        name(prefix, &(Root::Ports(protocol), Vec::new()))
    }

    /// With no rules, the frontend is removed.
    pub fn set(&mut self, key: FrontendKey, rules: Vec<String>) {
        let path = path_of(&key);
        if self.leaves.get(&path).and_then(|leaf| leaf.get(&key)).map_or(rules.is_empty(), |held| *held == rules) {
            return;
        }
        self.touched.extend((0..=DEPTH).map(|depth| (path.0, path.1[..depth].to_vec())));
        let leaf = self.leaves.entry(path.clone()).or_default();
        if !rules.is_empty() {
            leaf.insert(key, rules);
        } else if leaf.remove(&key).is_some() && leaf.is_empty() {
            self.leaves.remove(&path);
        }
    }

    pub fn set_silent(&mut self, key: FrontendKey, is_silent: bool) {
        let has_changed = if is_silent { self.silent.insert(key) } else { self.silent.remove(&key) };
        let has_ranges = |leaf: &BTreeMap<FrontendKey, _>| leaf.keys().any(FrontendKey::is_range);
        if has_changed && self.leaves.get(&path_of(&key)).is_some_and(has_ranges) {
            self.touched.insert(path_of(&key));
        }
    }

    /// A range comes after the declared ports, and takes nothing that one of those has let pass.
    fn rules_of(&self, leaf: &BTreeMap<FrontendKey, Vec<String>>) -> Vec<String> {
        let mut all = Vec::new();
        for (key, rules) in leaf {
            if key.is_range() {
                let [first, last] = [key.port, *key.ports().end()].map(|port| FrontendKey { last: None, port, ..*key });
                let declared = leaf.range(first..=last).map(|it| it.0).chain(self.silent.range(first..=last));
                all.extend(declared.map(|it| format!("{} -j RETURN", frontend_test(it))));
            }
            all.extend_from_slice(rules);
        }
        all
    }

    /// The touched chains, children first, and the names of those that are now unused.
    pub fn take_touched(&mut self) -> (Vec<Chain>, Vec<String>) {
        let (mut chains, mut unused) = (Vec::new(), Vec::new());
        let mut touched = Vec::from_iter(std::mem::take(&mut self.touched));
        touched.sort_by_key(|(_, branches)| std::cmp::Reverse(branches.len()));
        for path in touched {
            let rules: Vec<String> = match self.leaves.get(&path) {
                Some(leaf) => self.rules_of(leaf),
                None => {
                    self.children(&path).map(|it| format!("{} -j {}", self.test(&it), name(self.prefix, &it))).collect()
                }
            };
            if rules.is_empty() && !path.1.is_empty() {
                unused.push(name(self.prefix, &path));
            } else {
                chains.push(Chain::new(name(self.prefix, &path), rules));
            }
        }
        (chains, unused)
    }

    fn children(&self, (root, branches): &Path) -> impl Iterator<Item = Path> {
        let has_leaves = |child: &Path| {
            self.leaves
                .range(child..)
                .next()
                .is_some_and(|((root, leaf), _)| *root == child.0 && leaf.starts_with(&child.1))
        };
        (0..16).map(|branch| (*root, [branches, &[branch][..]].concat())).filter(has_leaves)
    }

    /// The match that leads from a node's parent to it.
    fn test(&self, (root, branches): &Path) -> String {
        let bits = 4 * branches.len();
        match root {
            Root::Addresses => {
                let value = branches.iter().rev().fold(0, |value, branch| value << 4 | u32::from(*branch));
                let address = |bits: u32| -> IpAddr {
                    self.family.pick(Ipv4Addr::from_bits(bits).into(), Ipv6Addr::from_bits(bits.into()).into())
                };
                format!("-d {}/{}", address(value), address((1 << bits) - 1))
            }
            Root::Ports(protocol) => {
                let first = branches.iter().fold(0, |value, branch| value << 4 | u16::from(*branch)) << (16 - bits);
                format!("-p {protocol} -m {protocol} --dport {first}:{}", first | u16::MAX >> bits)
            }
        }
    }
}

/// Sorts frontends in the order in which the kernel walks the tree.
pub fn place_of(key: &FrontendKey) -> impl Ord + use<> {
    path_of(key)
}

fn path_of(key: &FrontendKey) -> Path {
    let nibbles = |value: u16, shifts: [u16; DEPTH]| shifts.map(|shift| (value >> shift & 0xf) as u8).into();
    match key.address {
        Some(IpAddr::V4(address)) => (Root::Addresses, nibbles(address.to_bits() as u16, [0, 4, 8])),
        Some(IpAddr::V6(address)) => (Root::Addresses, nibbles(address.to_bits() as u16, [0, 4, 8])),
        None => (Root::Ports(key.protocol), nibbles(key.port, [12, 8, 4])),
    }
}

fn name(prefix: &str, (root, branches): &Path) -> String {
    let root = match root {
        Root::Addresses => "IP".into(),
        Root::Ports(protocol) => protocol.name().to_uppercase(),
    };
    let branches: String = branches.iter().map(|branch| format!("-{branch:X}")).collect();
    format!("{prefix}-{root}{branches}")
}
