//! Other programs' netfilter rules in one form, whichever tool wrote them, so that a packet can be followed through.

mod iptables;
mod nftables;
mod packet;
mod walk;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use model::Family;
use nix::libc;

pub use self::packet::{Interface, Packet};
pub use self::walk::{End, Walk};
use crate::config::Variant;

/// The priority of iptables' nat table at the hooks that translate destinations.
pub const DNAT_PRIORITY: i32 = -100;

#[derive(Default)]
pub struct Rules {
    pub tables: Vec<Table>,
    /// Why some rules are missing here.
    pub failures: Vec<String>,
}

pub struct Table {
    pub name: String,
    /// `None` is both.
    pub family: Option<Family>,
    /// `None` is a table that only nftables can read.
    pub variant: Option<Variant>,
    pub bases: Vec<Base>,
    pub chains: BTreeMap<String, Vec<Rule>>,
}

/// A chain that a hook calls.
pub struct Base {
    pub chain: String,
    pub hook: Hook,
    pub priority: i32,
    pub is_nat: bool,
    pub drops: bool,
    /// How many its policy has met, in iptables.
    pub packets: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

impl Hook {
    /// In the order of the kernel's numbers.
    pub const ALL: [Self; 5] = [Self::Prerouting, Self::Input, Self::Forward, Self::Output, Self::Postrouting];
}

pub struct Rule {
    tests: Vec<Test>,
    pub action: Action,
    pub label: Label,
}

/// What an operator knows a rule by.
#[derive(Clone, Default)]
pub struct Label {
    /// Its place in the chain in iptables, and its handle in nftables.
    pub number: u64,
    /// The rule in iptables, and its comment in nftables.
    text: Arc<str>,
    /// How many it has matched, in iptables.
    pub packets: u64,
}

impl Rule {
    pub fn may_match(&self, packet: &Packet) -> bool {
        self.tests.iter().all(|test| packet.passes(test) != Some(false))
    }
}

#[derive(Clone, PartialEq, Eq)]
pub enum Action {
    End(End),
    Jump(String),
    Goto(String),
    /// The bits of the packet's mark that it may turn on, and off.
    Mark {
        sets: u32,
        clears: u32,
    },
}

#[derive(Clone)]
enum Test {
    Always(bool),
    /// Of something that is not modelled, such as an ipset or a rate.
    Unknown,
    Within {
        term: Term,
        ranges: Vec<RangeInclusive<u128>>,
        negated: bool,
    },
}

/// `(field & mask) ^ xor`. As in an nftables register, every value is its bytes from the left.
#[derive(Clone, Copy)]
struct Term {
    field: Field,
    mask: u128,
    xor: u128,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Field {
    Family,
    Protocol,
    /// What begins at this offset of the IP header.
    Header(u32),
    Port,
    Mark,
    State,
    Status,
    InName,
    OutName,
    InIndex,
    OutIndex,
    SourceType,
    DestinationType,
    /// Not zero, as a route back to the client exists.
    WayBack,
    /// The same for a route by the interface that the packet came in by.
    SameWayBack,
    Other,
}

fn from_left(bytes: &[u8]) -> u128 {
    u128::from_be_bytes(std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0)))
}

fn first_bytes(count: usize) -> u128 {
    !u128::MAX.checked_shr(8 * count.min(16) as u32).unwrap_or(0)
}

/// A value that the kernel keeps in the machine's byte order.
fn native(number: u32) -> u128 {
    from_left(&number.to_ne_bytes())
}

fn nfproto(family: Family) -> u8 {
    family.pick(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6) as u8
}

/// The proxies' chains for Services are many, and are judged elsewhere. Those that accept what a firewall would drop stay.
fn is_left_out(chain: &str) -> bool {
    let accepts = ["FL-INPUT", "FL-FORWARD", "FL-HEALTH"].iter().any(|it| chain.starts_with(it));
    chain == "KUBE-SERVICES" || (chain.starts_with("FL-") && !accepts)
}

impl Action {
    fn jump(chain: &str) -> Self {
        if chain == "FL-SERVICES" { Self::End(End::Ours) } else { Self::Jump(chain.into()) }
    }

    /// What an iptables target does, if it decides the packet's fate.
    fn of_target(name: &str) -> Option<Self> {
        Some(Self::End(match name {
            "ACCEPT" | "NFQUEUE" | "QUEUE" | "MASQUERADE" => End::Accepted,
            "DROP" | "REJECT" => End::Refused,
            "DNAT" | "SNAT" | "REDIRECT" | "NETMAP" => End::Translated,
            "RETURN" => End::Returned,
            _ => return None,
        }))
    }
}

impl Rules {
    pub async fn read_iptables(variants: &[Variant]) -> Self {
        let mut rules = Self::default();
        for (variant, family) in variants.iter().flat_map(|it| Family::ALL.map(|family| (*it, family))) {
            match iptables::read(variant, family).await {
                Ok(tables) => rules.tables.extend(tables),
                Err(failure) => rules.failures.push(failure),
            }
        }
        rules
    }

    pub async fn read() -> Self {
        let mut rules = Self::read_iptables(&Variant::ALL).await;
        let through_iptables = rules.tables.iter().filter(|table| table.variant == Some(Variant::Nft));
        let known = Vec::from_iter(through_iptables.map(|table| (table.family, table.name.clone())));
        match crate::off_thread(move || nftables::read(&known)).await {
            Ok(tables) => rules.tables.extend(tables),
            // A kernel without nftables has no such rules.
            Err(_) if rules.tables.iter().any(|table| table.variant == Some(Variant::Legacy) && table.is_ours()) => {}
            Err(error) => rules.failures.push(error.to_string()),
        }
        rules
    }

    pub fn at(&self, family: Family, hook: Hook) -> impl Iterator<Item = (&Table, &Base)> {
        let tables = self.tables.iter().filter(move |table| table.family.is_none_or(|it| it == family));
        tables.flat_map(move |table| table.bases.iter().filter(move |it| it.hook == hook).map(move |it| (table, it)))
    }

    pub fn has_chain(&self, prefix: &str) -> bool {
        self.tables.iter().any(|table| table.has_chain(prefix))
    }
}

impl Table {
    pub fn has_chain(&self, prefix: &str) -> bool {
        self.chains.keys().any(|chain| chain.starts_with(prefix))
    }

    /// Whether the iptables mode writes to it.
    pub fn is_ours(&self) -> bool {
        self.chains.contains_key("FL-SERVICES") || self.chains.contains_key("FL-FORWARD")
    }

    /// The rules that drop or reject in a base chain, and in those that it can lead to.
    pub fn refusals_behind<'a>(&'a self, base: &'a Base) -> Vec<(&'a str, &'a Rule)> {
        let (mut found, mut seen, mut pending) = (Vec::new(), BTreeSet::new(), vec![&*base.chain]);
        while let Some(chain) = pending.pop() {
            for rule in self.chains.get(chain).filter(|_| seen.insert(chain)).into_iter().flatten() {
                match &rule.action {
                    Action::Jump(next) | Action::Goto(next) => pending.push(next),
                    Action::End(End::Refused) => found.push((chain, rule)),
                    _ => {}
                }
            }
        }
        found
    }

    /// Names a rule, or else the chain's policy, so that the tool which wrote it can show it.
    pub fn describe(&self, chain: &str, rule: Option<&Rule>) -> String {
        let (name, label) = (&self.name, rule.map(|rule| &rule.label));
        let family = |names: [&'static str; 3]| self.family.map_or(names[2], |it| it.pick(names[0], names[1]));
        let (which, table, tool) = match self.variant {
            Some(variant) => {
                ("rule", name.clone(), format!("{}-{}", family(["iptables", "ip6tables", ""]), variant.name()))
            }
            None => ("the rule with handle", format!("{} {name}", family(["ip", "ip6", "inet"])), "nftables".into()),
        };
        let rule = label.map_or("the policy".into(), |it| format!("{which} {}", it.number));
        let text = label.map(|it| &it.text).filter(|it| !it.is_empty()).map(|it| format!(": {it}")).unwrap_or_default();
        reports::table::plain(&format!("{rule} of chain {chain} in table {table} ({tool}{text})"))
    }

    pub fn title(&self, chain: &str) -> String {
        reports::table::plain(&format!("{chain} in table {}", self.name))
    }
}
