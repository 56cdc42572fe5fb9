//! Finds the ports to which the node may give a conntrack helper, whose flows only the kernel can carry.
//!
//! A rule is judged by its own test of protocol and destination port. Whatever else it or a jump to it asks can only
//! narrow that, so the answer may be too wide and is never too narrow.

mod legacy;
mod nft;

use std::ops::RangeInclusive;

use model::{Family, Protocol};

use crate::node;

/// Before Linux 6.0 a sysctl could give each loaded helper its ports unasked. These are the modules and their defaults.
const AUTOMATIC: [(&str, Option<Protocol>, &[u16]); 9] = [
    ("amanda", Some(Protocol::Udp), &[10080]),
    ("ftp", Some(Protocol::Tcp), &[21]),
    ("h323", None, &[1719, 1720]),
    ("irc", Some(Protocol::Tcp), &[6667]),
    ("pptp", Some(Protocol::Tcp), &[1723]),
    ("sane", Some(Protocol::Tcp), &[6566]),
    ("sip", None, &[5060]),
    ("snmp", Some(Protocol::Udp), &[161, 162]),
    ("tftp", Some(Protocol::Udp), &[69]),
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot look for conntrack helpers in nftables: {0}")]
    Nft(#[from] nfnetlink::Error),
    #[error("cannot look for conntrack helpers in iptables-legacy's raw table: {0}")]
    Legacy(#[from] std::io::Error),
}

/// The flows that one rule may give a helper. `None` is any.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Reach {
    family: Option<Family>,
    protocol: Option<u8>,
    ports: Option<Vec<RangeInclusive<u16>>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Helpers(Vec<Reach>);

impl Helpers {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn may_help(&self, family: Family, protocol: Protocol, port: u16) -> bool {
        self.0.iter().any(|it| {
            it.family.is_none_or(|it| it == family)
                && it.protocol.is_none_or(|it| it == protocol as u8)
                && it.ports.as_ref().is_none_or(|ranges| ranges.iter().any(|range| range.contains(&port)))
        })
    }

    /// Whether some rule names no port that could be read.
    pub fn has_unbounded_rule(&self) -> bool {
        self.0.iter().any(|it| it.ports.is_none())
    }
}

#[derive(Default)]
pub struct Finder(nft::Finder);

impl Finder {
    pub fn find(&mut self) -> Result<Helpers, Error> {
        let mut found = self.0.find()?.to_vec();
        for family in Family::ALL {
            found.extend(legacy::find(family)?);
        }
        if node::sysctl("net/netfilter/nf_conntrack_helper").is_ok_and(|it| it != "0") {
            found.extend(AUTOMATIC.map(automatic));
        }
        Ok(Helpers(found))
    }
}

fn automatic((module, protocol, defaults): (&str, Option<Protocol>, &[u16])) -> Reach {
    let chosen = std::fs::read_to_string(format!("/sys/module/nf_conntrack_{module}/parameters/ports"));
    let chosen = chosen.unwrap_or_default();
    let ports = chosen.trim().split(',').filter_map(|it| it.parse().ok()).chain(defaults.iter().copied());
    Reach { family: None, protocol: protocol.map(|it| it as u8), ports: Some(ports.map(|it| it..=it).collect()) }
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// Both variants of iptables hand the kernel the same data for an extension. Here it is `xt_ct_target_info`.
fn target_names_a_helper(name: &str, data: &[u8]) -> bool {
    const HELPER: usize = 12;
    name == "CT" && data.get(HELPER).is_some_and(|first| *first != 0)
}

/// The destination ports that an iptables match keeps to, if it keeps to some.
fn ports_of_match(name: &str, revision: u32, data: &[u8]) -> Option<Vec<RangeInclusive<u16>>> {
    const INVERTED_DESTINATION: u8 = 2;
    const BY_DESTINATION: u8 = 1;
    // Where `xt_multiport_v1` has its ports, the marks of those that begin a range, and its negation.
    const PORTS: usize = 2;
    const RANGES: usize = 32;
    const INVERTED: usize = 47;
    match (name, revision) {
        ("tcp" | "udp", 0) => {
            let inversions = data.get(if name == "tcp" { 11 } else { 8 })?;
            let range = u16_at(data, 4)?..=u16_at(data, 6)?;
            (inversions & INVERTED_DESTINATION == 0 && range != (0..=u16::MAX)).then(|| vec![range])
        }
        ("multiport", 1) if *data.first()? == BY_DESTINATION && *data.get(INVERTED)? == 0 => {
            let range = |index: usize| {
                let last = index + usize::from(*data.get(RANGES + index)? != 0);
                Some(u16_at(data, PORTS + 2 * index)?..=u16_at(data, PORTS + 2 * last)?)
            };
            (0..data[1].into()).map(range).collect()
        }
        _ => None,
    }
}
