//! All that a proxy keeps on node1, as the host's own tools list it.

use std::collections::BTreeSet;

use crate::node::{items, report};
use crate::support::*;

/// One line for each table, chain, rule, set, pin and hook, and for each frontend with its backends.
pub struct Footprint(BTreeSet<String>);

impl Footprint {
    pub fn of(lab: &Lab<'_>) -> Self {
        let mut all = Self::without_frontends(lab);
        for mut frontend in items(&report(lab, &["dump"]).1["frontends"]).iter().cloned() {
            // A relay's backends are its listeners, whose ports the kernel chose.
            if lab.subject.mode == Mode::Userspace {
                frontend["backends"] = items(&frontend["backends"]).len().into();
            }
            all.0.insert(frontend.to_string());
        }
        all
    }

    /// For the release's rules, which the current build's `dump` need not be able to read.
    pub fn without_frontends(lab: &Lab<'_>) -> Self {
        let mut lines = BTreeSet::from_iter(nftables(lab));
        for save in ["iptables-nft", "ip6tables-nft", "iptables-legacy", "ip6tables-legacy"] {
            lines.extend(iptables(&lab.node1.sh(&format!("{save}-save"))).map(|line| format!("{save} {line}")));
        }
        let others = lab.node1.sh("find /sys/fs/bpf
             find /proc/net/ -path '*/xt_recent/*'
             tc filter show dev eth0 ingress | grep -o 'handle [^ ]*' | cat -n
             ip link show eth0 | grep -o prog/xdp || true");
        lines.extend(others.lines().map(str::to_owned));
        Self(lines)
    }

    pub fn equals(&self, wanted: &Self) -> Result<(), String> {
        self.keeps(wanted).and(all_in(&self.0, &wanted.0, "left over"))
    }

    pub fn keeps(&self, earlier: &Self) -> Result<(), String> {
        all_in(&earlier.0, &self.0, "missing")
    }
}

fn all_in(some: &BTreeSet<String>, all: &BTreeSet<String>, fault: &str) -> Result<(), String> {
    let strays = Vec::from_iter(some.difference(all));
    if strays.is_empty() {
        Ok(())
    } else {
        Err(format!("{} {fault}: {:#?}", strays.len(), &strays[..strays.len().min(20)]))
    }
}

/// Slots, tokens and listeners' ports depend on history, so a set's elements are only counted. Those that packets
/// add are left out.
fn nftables(lab: &Lab<'_>) -> Vec<String> {
    let listing = lab.node1.sh("nft --stateless list ruleset");
    let mut lines = Vec::new();
    for table in listing.split("\n}\n").filter(|it| !it.trim().is_empty()) {
        let (name, body) = table.split_once(" {").expect("a table begins");
        // These are iptables-nft's, which lists them better.
        if [" nat", " filter", " mangle", " raw"].iter().any(|end| name.ends_with(end)) {
            continue;
        }
        lines.push(name.to_owned());
        for object in body.split("\n\t}").map(str::trim).filter(|it| !it.is_empty()) {
            let (declaration, elements) = object.split_once("elements = {").unwrap_or((object, ""));
            let mut parts = declaration.lines().map(str::trim).filter(|it| !it.is_empty());
            let head = format!("{name} {}", parts.next().unwrap_or_default());
            lines.extend(parts.enumerate().map(|(place, part)| format!("{head} {place}: {part}")));
            if !elements.is_empty() && !declaration.contains("dynamic") && !declaration.contains("timeout") {
                lines.push(format!("{head} {} elements", elements.split(',').count()));
            }
            lines.push(head);
        }
    }
    lines
}

/// A built-in chain is left out, as its table stays once it has been used.
fn iptables(saved: &str) -> impl Iterator<Item = String> {
    let (mut table, mut chain, mut place) = ("", "", 0);
    saved.lines().filter_map(move |line| match Vec::from_iter(line.splitn(3, ' '))[..] {
        [name] if name.starts_with('*') => {
            (table, chain) = (name, "");
            None
        }
        [name, "-", _] if name.starts_with(':') => Some(format!("{table} {name}")),
        ["-A", name, rule] => {
            place = if std::mem::replace(&mut chain, name) == name { place + 1 } else { 0 };
            Some(format!("{table} {name} {place}: {rule}"))
        }
        _ => None,
    })
}
