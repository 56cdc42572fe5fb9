//! The first packet of a connection, as far as it is known, and whether a rule's test holds for it.

use std::net::IpAddr;

use ipnet::IpNet;
use model::{Family, Protocol};
use nix::libc;

use super::{Field, Test, first_bytes, from_left, native, nfproto};

const STATE_NEW: u32 = 8;
pub(super) const STATUS_DNAT: u32 = 0x20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub index: u32,
}

/// `None` stands for any value.
#[derive(Clone)]
pub struct Packet {
    pub family: Family,
    pub protocol: Option<Protocol>,
    pub source: Option<IpNet>,
    pub destination: Option<IpAddr>,
    pub port: Option<u16>,
    pub from: Option<Interface>,
    pub to: Option<Interface>,
    pub is_from_node: bool,
    pub is_for_node: bool,
    pub is_translated: bool,
    /// Whether the route to its source leaves by the interface that it came in by.
    pub has_way_back: bool,
    /// The masquerade bit, and whether it is on. Other bits are the neighbours', and are not followed.
    pub mark: Option<(u32, bool)>,
}

impl Packet {
    pub fn any(family: Family) -> Self {
        Self {
            family,
            protocol: None,
            source: None,
            destination: None,
            port: None,
            from: None,
            to: None,
            is_from_node: false,
            is_for_node: false,
            is_translated: false,
            has_way_back: true,
            mark: None,
        }
    }

    /// A field's value, and which of its bits are known.
    fn bits(&self, field: Field) -> Option<(u128, u128)> {
        let kind = |is_local| native(if is_local { libc::RTN_LOCAL } else { libc::RTN_UNICAST }.into());
        let [protocol, source, destination] = self.family.pick([9, 12, 16], [6, 8, 24]);
        let value = match field {
            Field::Family => from_left(&[nfproto(self.family)]),
            Field::Protocol => from_left(&[self.protocol? as u8]),
            Field::Header(offset) if offset == protocol => {
                return Some((self.bits(Field::Protocol)?.0, first_bytes(1)));
            }
            Field::Header(offset) if offset == source => {
                return self.source.map(|range| (address_bits(range.network()), address_bits(range.netmask())));
            }
            Field::Header(offset) if offset == destination => address_bits(self.destination?),
            Field::Port => from_left(&self.port?.to_be_bytes()),
            Field::Mark => return self.mark.map(|(bit, is_on)| (if is_on { native(bit) } else { 0 }, native(bit))),
            Field::State => native(STATE_NEW),
            Field::Status => native(if self.is_translated { STATUS_DNAT } else { 0 }),
            Field::InName => from_left(self.from.as_ref()?.name.as_bytes()),
            Field::OutName => from_left(self.to.as_ref()?.name.as_bytes()),
            Field::InIndex => native(self.from.as_ref()?.index),
            Field::OutIndex => native(self.to.as_ref()?.index),
            Field::SourceType => kind(self.is_from_node),
            Field::DestinationType => kind(self.is_for_node),
            Field::WayBack => from_left(&[1]),
            Field::SameWayBack => from_left(&[self.has_way_back.into()]),
            Field::Header(_) | Field::Other => return None,
        };
        Some((value, u128::MAX))
    }

    /// `None` if that depends on what is not known.
    pub(super) fn passes(&self, test: &Test) -> Option<bool> {
        let (term, ranges, negated) = match test {
            Test::Always(holds) => return Some(*holds),
            Test::Unknown => return None,
            Test::Within { term, ranges, negated } => (term, ranges, *negated),
        };
        let (value, known) = self.bits(term.field).unwrap_or_default();
        let open = term.mask & !known;
        let lowest = ((value & term.mask) ^ term.xor) & !open;
        let highest = lowest | open;
        if ranges.iter().any(|range| range.contains(&lowest) && range.contains(&highest)) {
            Some(!negated)
        } else {
            ranges.iter().all(|range| *range.end() < lowest || highest < *range.start()).then_some(negated)
        }
    }
}

pub(super) fn address_bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => from_left(&address.octets()),
        IpAddr::V6(address) => address.to_bits(),
    }
}
