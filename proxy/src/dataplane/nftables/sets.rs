//! The table's sets and maps, and the elements in them.

use std::net::{IpAddr, SocketAddr};

use smallvec::SmallVec;

use super::syntax::{Field, Verdict, address_offsets};
use crate::model::{Family, FrontendKey, List, Protocol};

/// How many clients' affinities a family remembers. Further clients are served without affinity.
pub const AFFINITY_CAPACITY: u32 = 262_144;

/// Address frontends and NodePorts have keys of different shapes, so each has its own maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Door {
    Address,
    NodePort,
}

impl Door {
    pub const ALL: [Self; 2] = [Self::Address, Self::NodePort];

    pub fn of(key: &FrontendKey) -> Self {
        if key.address.is_some() { Self::Address } else { Self::NodePort }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Address => "address",
            Self::NodePort => "node-port",
        }
    }

    pub fn key(self) -> Vec<Field> {
        match self {
            Self::Address => vec![Field::Destination, Field::Protocol, Field::Port],
            Self::NodePort => vec![Field::Protocol, Field::Port],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Set {
    /// Frontend to entry chain.
    Frontends(Door),
    /// Frontend and slot to backend.
    Backends(Door, List),
    /// Address, port and source range. There is one per protocol because `nft` 1.0.6 cannot load a rule that
    /// looks up `meta l4proto` in a set of ranges.
    AllowedSources(Protocol),
    /// Frontends whose rejects are counted.
    Rejected(Door),
    /// Frontends whose drops are counted.
    Dropped(Door),
    ClusterIps,
    NodePortAddresses,
    /// The 256 pairs of equal bytes.
    EqualBytes,
    /// Where the userspace relay listens.
    RelayPorts,

    /// Client and port id to backend token. Packets fill it.
    Affinity,
    /// Frontend to port id.
    StickyPorts(Door),
    /// Port id to the chain that records with that port's timeout.
    StickyTimeouts,
    /// Port id and slot to token.
    StickySlots(List),
    /// Port id and token, for each backend now in the list.
    StickyTokens(List),
    /// Token to backend.
    StickyBackends,
    /// Token, address and port of backends that may be the very destination the client dialled.
    StickyIdentities,
    /// Client and backend token. It takes the affinity map's place where rules may not write to packets.
    Clients,
}

/// What a set maps its keys to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    None,
    Verdict,
    Fields(&'static [Field]),
}

impl Set {
    /// The sets that every table has.
    pub fn all() -> impl Iterator<Item = Self> {
        use Set::*;
        let of_door = |door| {
            [Frontends(door), Backends(door, List::Cluster), Backends(door, List::Local), Rejected(door), Dropped(door)]
        };
        (Door::ALL.into_iter().flat_map(of_door))
            .chain(Protocol::ALL.map(AllowedSources))
            .chain([ClusterIps, NodePortAddresses, EqualBytes, RelayPorts, Affinity])
            .chain(Door::ALL.map(StickyPorts))
            .chain(List::ALL.into_iter().flat_map(|list| [StickySlots(list), StickyTokens(list)]))
            .chain([StickyTimeouts, StickyBackends, StickyIdentities])
    }

    pub fn name(self) -> String {
        match self {
            Self::Frontends(door) => format!("{}-frontends", door.name()),
            Self::Backends(door, list) => format!("{}-{}-backends", door.name(), list.name()),
            Self::AllowedSources(protocol) => format!("allowed-{protocol}-sources"),
            Self::Rejected(door) => format!("{}-rejects", door.name()),
            Self::Dropped(door) => format!("{}-drops", door.name()),
            Self::ClusterIps => "cluster-ips".into(),
            Self::NodePortAddresses => "node-port-addresses".into(),
            Self::EqualBytes => "equal-bytes".into(),
            Self::RelayPorts => "relay-ports".into(),
            Self::Affinity => "affinity".into(),
            Self::StickyPorts(door) => format!("sticky-{}-ids", door.name()),
            Self::StickyTimeouts => "sticky-timeouts".into(),
            Self::StickySlots(list) => format!("sticky-{}-slots", list.name()),
            Self::StickyTokens(list) => format!("sticky-{}-tokens", list.name()),
            Self::StickyBackends => "sticky-backends".into(),
            Self::StickyIdentities => "sticky-identities".into(),
            Self::Clients => "clients".into(),
        }
    }

    pub fn key(self, family: Family) -> Vec<Field> {
        use Field::*;
        let (source, destination) = address_offsets(family);
        match self {
            Self::Frontends(door) | Self::StickyPorts(door) | Self::Rejected(door) | Self::Dropped(door) => door.key(),
            Self::Backends(door, _) => [door.key(), vec![Slot(2)]].concat(),
            Self::AllowedSources(_) => vec![Destination, Port, Source],
            Self::ClusterIps | Self::NodePortAddresses | Self::StickyTimeouts | Self::StickyBackends => {
                vec![Destination]
            }
            Self::EqualBytes => vec![Field::byte(source), Field::byte(destination)],
            Self::RelayPorts => Door::Address.key(),
            // `nft` 1.0.6 cannot load an update whose key exceeds 16 bytes, so an IPv6 client is known by 64 bits of
            // hash. Two clients that collided would merely share a backend.
            Self::Affinity => family.pick(
                vec![OriginalSource, Source],
                vec![SourceHash(1), SourceHash(2), Raw { offset: source + 12, len: 4 }],
            ),
            Self::Clients => family.pick(vec![OriginalSource, Slot(2)], vec![SourceHash(1), SourceHash(2), Slot(2)]),
            Self::StickyTokens(_) => vec![Source, Destination],
            Self::StickySlots(_) => vec![Source, Slot(2)],
            Self::StickyIdentities => vec![Destination, Destination, Port],
        }
    }

    pub fn values(self) -> Values {
        match self {
            Self::Frontends(_) | Self::StickyTimeouts => Values::Verdict,
            Self::Backends(..) | Self::StickyBackends => Values::Fields(&[Field::Destination, Field::Port]),
            Self::Affinity | Self::StickyPorts(_) | Self::StickySlots(_) => Values::Fields(&[Field::Destination]),
            _ => Values::None,
        }
    }

    /// Whether its elements have counters under `--service-metrics`.
    pub fn counts(self) -> bool {
        matches!(self, Self::Backends(..) | Self::StickyBackends | Self::Rejected(_) | Self::Dropped(_))
    }

    /// Whether packets fill it, and not Fairlead.
    pub fn is_dynamic(self) -> bool {
        matches!(self, Self::Affinity | Self::Clients)
    }

    pub fn has_ranges(self) -> bool {
        matches!(self, Self::AllowedSources(_))
    }
}

/// Concatenated fields, as the kernel stores them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Packed(pub SmallVec<[u8; 32]>);

impl Packed {
    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn address(self, address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => self.bytes(&address.octets()),
            IpAddr::V6(address) => self.bytes(&address.octets()),
        }
    }

    pub fn port(self, port: u16) -> Self {
        self.bytes(&port.to_be_bytes())
    }

    pub fn socket(self, socket: SocketAddr) -> Self {
        self.address(socket.ip()).port(socket.port())
    }

    pub fn slot(self, slot: usize) -> Self {
        self.bytes(&(slot as u32).to_ne_bytes())
    }

    /// An id or a token, in the shape of an address.
    pub fn tag(self, family: Family, tag: u32) -> Self {
        self.bytes(family.pick(&[], &[0; 12])).bytes(&tag.to_be_bytes())
    }

    pub fn frontend(key: &FrontendKey) -> Self {
        key.address.into_iter().fold(Self::default(), Self::address).bytes(&[key.protocol as u8]).port(key.port)
    }

    pub fn read(&self, family: Family) -> Unpacker<'_> {
        Unpacker(&self.0, family)
    }
}

/// Takes fields back out of a [`Packed`], in order.
pub struct Unpacker<'a>(&'a [u8], Family);

impl Unpacker<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let field = *self.0.first_chunk()?;
        self.0 = self.0.get(N.next_multiple_of(4)..)?;
        Some(field)
    }

    fn address(&mut self) -> Option<IpAddr> {
        match self.1 {
            Family::V4 => self.take::<4>().map(IpAddr::from),
            Family::V6 => self.take::<16>().map(IpAddr::from),
        }
    }

    pub fn socket(&mut self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.address()?, u16::from_be_bytes(self.take()?)))
    }

    pub fn slot(&mut self) -> Option<u32> {
        self.take().map(u32::from_ne_bytes)
    }

    pub fn tag(&mut self) -> Option<u32> {
        Some(match self.address()? {
            IpAddr::V4(address) => address.to_bits(),
            IpAddr::V6(address) => address.to_bits() as u32,
        })
    }

    pub fn frontend(&mut self, door: Door) -> Option<FrontendKey> {
        let address = if door == Door::Address { Some(self.address()?) } else { None };
        let protocol = Protocol::from_number(self.take::<1>()?[0])?;
        Some(FrontendKey { address, protocol, port: u16::from_be_bytes(self.take()?) })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Element {
    pub set: Set,
    pub key: Packed,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    None,
    /// The key is the start of a range that ends here.
    RangeEnd(Packed),
    Data(Packed),
    Verdict(Verdict),
    /// In a dynamic set. Its times are in milliseconds.
    Expiring {
        data: Option<Packed>,
        timeout: u64,
        left: u64,
    },
}

impl Element {
    pub fn member(set: Set, key: Packed) -> Self {
        Self { set, key, value: Value::None }
    }

    pub fn address(set: Set, address: IpAddr) -> Self {
        Self::member(set, Packed::default().address(address))
    }
}
