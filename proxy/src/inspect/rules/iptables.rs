//! Reads what `iptables-save` prints.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use model::{Family, Protocol};
use nix::libc;

use super::packet::{STATUS_DNAT, address_bits};
use super::{Action, Base, DNAT_PRIORITY, Field, Hook, Label, Rule, Table, Term, Test};
use super::{first_bytes, from_left, is_left_out, native};
use crate::config::Variant;

const PATIENCE: Duration = Duration::from_secs(60);
const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
/// The matches that test nothing but what their options say.
const PLAIN: [&str; 10] =
    ["tcp", "udp", "sctp", "multiport", "conntrack", "state", "comment", "addrtype", "mark", "rpfilter"];

/// What iptables-nft cannot read is left out, and is then read as any nftables table is.
pub async fn read(variant: Variant, family: Family) -> Result<Vec<Table>, String> {
    let names = std::fs::read_to_string(family.pick("/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"));
    let has_none = names.map_or_else(|error| error.kind() == ErrorKind::NotFound, |names| names.is_empty());
    if variant == Variant::Legacy && has_none {
        return Ok(Vec::new());
    }
    let program = format!("{}-{}-save", family.pick("iptables", "ip6tables"), variant.name());
    let output =
        tokio::time::timeout(PATIENCE, tokio::process::Command::new(&program).arg("-c").kill_on_drop(true).output());
    match output.await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(output) if output.status.success() => Ok(parse(&String::from_utf8_lossy(&output.stdout), variant, family)),
        _ if variant == Variant::Nft => Ok(Vec::new()),
        Ok(output) => Err(format!("{program}: {}", String::from_utf8_lossy(&output.stderr).trim())),
        Err(error) => Err(format!("{program}: {error}")),
    }
}

pub fn parse(text: &str, variant: Variant, family: Family) -> Vec<Table> {
    let (mut tables, mut place) = (Vec::new(), ("", 0));
    for line in text.lines() {
        let (packets, line) = counted(line);
        if let Some(name) = line.strip_prefix('*') {
            let (family, variant) = (Some(family), Some(variant));
            place = ("", 0);
            tables.push(Table { name: name.into(), family, variant, bases: Vec::new(), chains: Default::default() });
        }
        let Some(table) = tables.last_mut() else { continue };
        if let Some((chain, policy)) = line.strip_prefix(':').and_then(|it| it.split_once(' ')) {
            table.chains.insert(chain.into(), Vec::new());
            table.bases.extend(base(&table.name, chain, policy));
        } else if let Some(rest) = line.strip_prefix("-A ") {
            let (chain, text) = rest.split_once(' ').unwrap_or((rest, ""));
            place = (chain, if place.0 == chain { place.1 + 1 } else { 1 });
            if !is_left_out(chain)
                && let Some((tests, action)) = rule(table, family, &words(text))
            {
                let label = Label { number: place.1, text: text.into(), packets };
                table.chains.entry(chain.into()).or_default().push(Rule { tests, action, label });
            }
        }
    }
    tables
}

/// Splits `[packets:bytes]` off the front.
fn counted(text: &str) -> (u64, &str) {
    let split = || {
        let (counters, rest) = text.strip_prefix('[')?.split_once(']')?;
        Some((counters.split_once(':')?.0.parse().ok()?, rest.trim_start()))
    };
    split().unwrap_or((0, text))
}

fn base(table: &str, chain: &str, policy: &str) -> Option<Base> {
    let hook = Hook::ALL[BUILT_IN.iter().position(|it| *it == chain)?];
    let priority = match (table, hook) {
        ("raw", _) => -300,
        ("mangle", _) => -150,
        ("nat", Hook::Prerouting | Hook::Output) => DNAT_PRIORITY,
        ("nat", _) => 100,
        _ => 0,
    };
    let (policy, counters) = policy.split_once(' ').unwrap_or((policy, ""));
    let (drops, packets) = (policy == "DROP", counted(counters).0);
    Some(Base { chain: chain.into(), hook, priority, is_nat: table == "nat", drops, packets })
}

/// A quoted text is one word, and keeps its quotes, so that it never looks like an option.
fn words(text: &str) -> Vec<&str> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let ends_a_word = |letter: char| {
        is_quoted ^= letter == '"' && !is_escaped;
        is_escaped = letter == '\\' && !is_escaped;
        letter == ' ' && !is_quoted
    };
    text.split(ends_a_word).filter(|word| !word.is_empty()).collect()
}

fn rule(table: &Table, family: Family, words: &[&str]) -> Option<(Vec<Test>, Action)> {
    let is_target = |at: &usize| ["-j", "-g"].contains(&words[*at]) && (*at == 0 || words[*at - 1] != "--comment");
    let (matches, target) = words.split_at((0..words.len()).find(is_target)?);
    let action = match *target {
        ["-g", chain, ..] => Action::Goto(chain.into()),
        [_, "MARK", "--set-xmark", value, ..] => {
            value_and_mask(value).map(|(value, mask)| Action::Mark { sets: value, clears: mask & !value })?
        }
        [_, "CONNMARK", "--restore-mark", "--nfmask", mask, ..] => Action::Mark { sets: 0, clears: number(mask)? },
        [_, chain, ..] if table.chains.contains_key(chain) => Action::jump(chain),
        [_, name, ..] => Action::of_target(name)?,
        _ => return None,
    };
    let (mut tests, mut module) = (Vec::new(), "");
    for (at, option) in matches.iter().enumerate().filter(|(_, word)| word.starts_with('-')) {
        let (negated, value) = (at > 0 && matches[at - 1] == "!", matches.get(at + 1).copied().unwrap_or_default());
        module = if *option == "-m" { value } else { module };
        tests.push(test(family, module, option, value, negated).unwrap_or(Test::Unknown));
    }
    if matches.windows(2).any(|pair| pair == ["-m", "rpfilter"]) {
        let field = if matches.contains(&"--loose") { Field::WayBack } else { Field::SameWayBack };
        let (term, negated) = (Term { field, mask: u128::MAX, xor: 0 }, !matches.contains(&"--invert"));
        tests.push(Test::Within { term, ranges: vec![0..=0], negated });
    }
    Some((tests, action))
}

fn test(family: Family, module: &str, option: &str, value: &str, negated: bool) -> Option<Test> {
    let within = |field, mask, ranges| Some(Test::Within { term: Term { field, mask, xor: 0 }, ranges, negated });
    let equals = |field, mask: u128, value: u128| within(field, mask, vec![value & mask..=value & mask]);
    let address = |offset| {
        let (address, mask) = match value.parse::<IpNet>() {
            Ok(range) => (range.addr(), range.netmask()),
            Err(_) => value.split_once('/').and_then(|it| it.0.parse().ok().zip(it.1.parse::<IpAddr>().ok()))?,
        };
        equals(Field::Header(offset), address_bits(mask), address_bits(address))
    };
    let interface = |field| match value.strip_suffix('+') {
        Some(prefix) => equals(field, first_bytes(prefix.len()), from_left(prefix.as_bytes())),
        None => equals(field, u128::MAX, from_left(value.as_bytes())),
    };
    let lists = |name| value.split(',').any(|it| it == name);
    let address_type = |field| {
        let types = [("LOCAL", libc::RTN_LOCAL), ("UNICAST", libc::RTN_UNICAST)].into_iter().filter(|it| lists(it.0));
        within(field, u128::MAX, types.map(|(_, kind)| native(kind.into())..=native(kind.into())).collect())
    };
    match (module, option) {
        // An ordinary packet has no routing header, and is no fragment.
        ("rt" | "frag", "-m") => Some(Test::Always(false)),
        (_, "-m") => PLAIN.contains(&module).then_some(Test::Always(true)),
        (_, "-s") => address(family.pick(12, 8)),
        (_, "-d") => address(family.pick(16, 24)),
        (_, "-i") => interface(Field::InName),
        (_, "-o") => interface(Field::OutName),
        (_, "-p") => {
            let is_named = |it: &Protocol| it.name() == value || value.parse() == Ok(*it as u8);
            match Protocol::ALL.into_iter().find(is_named) {
                Some(protocol) => equals(Field::Protocol, u128::MAX, from_left(&[protocol as u8])),
                None => Some(Test::Always(negated)),
            }
        }
        (_, "--dport" | "--dports") => {
            let port = |text: &str| Some(from_left(&text.parse::<u16>().ok()?.to_be_bytes()));
            let ends = value.split(',').map(|range| range.split_once(':').unwrap_or((range, range)));
            let ranges = ends.map(|(first, last)| Some(port(first)?..=port(last)?));
            within(Field::Port, first_bytes(2), ranges.collect::<Option<_>>()?)
        }
        (_, "--ctstate" | "--state") if lists("DNAT") && !lists("NEW") => {
            equals(Field::Status, native(STATUS_DNAT), u128::MAX)
        }
        (_, "--ctstate" | "--state") => Some(Test::Always(lists("NEW") != negated)),
        ("mark", "--mark") => {
            value_and_mask(value).and_then(|(value, mask)| equals(Field::Mark, native(mask), native(value)))
        }
        ("addrtype", "--src-type") => address_type(Field::SourceType),
        ("addrtype", "--dst-type") => address_type(Field::DestinationType),
        ("rpfilter" | "comment", _) => Some(Test::Always(true)),
        _ => None,
    }
}

fn value_and_mask(text: &str) -> Option<(u32, u32)> {
    let (value, mask) = text.split_once('/').unwrap_or((text, "0xffffffff"));
    number(value).zip(number(mask))
}

fn number(text: &str) -> Option<u32> {
    u32::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}
