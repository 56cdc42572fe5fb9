//! The table's sets and maps, and the elements in them.

use std::net::{IpAddr, SocketAddr};

use model::{Family, FrontendKey, List, Protocol};

use super::direct::DirectSet;
use super::keys::KeyForm;
use super::plain::Plain;
use super::ranges;
use super::syntax::{Field, Verdict, address_offsets};

/// How many clients' affinities a family remembers. Further clients are served without affinity.
pub const AFFINITY_CAPACITY: u32 = 262_144;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Set {
    /// Frontend to entry chain.
    Frontends(KeyForm),
    /// The cluster IPs' frontends that have this shape, and so are not in that map.
    Plain(Plain),
    /// Frontend and slot to backend.
    Backends(KeyForm, List),
    /// A source range's first address, and two numbers that stand for its length and its list.
    AllowedSources,
    /// Frontends whose rejects are counted.
    Rejected(KeyForm),
    /// Frontends whose drops are counted.
    Dropped(KeyForm),
    ClusterIps,
    NodePortAddresses,
    /// The 256 pairs of equal bytes.
    EqualBytes,
    /// Where the userspace relay listens.
    RelayPorts,

    /// Client and port id to backend token. Packets fill it.
    Affinity,
    /// Frontend to port id.
    StickyPorts(KeyForm),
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
    /// Client and backend token. It takes the affinity map's place for the ports that have chains of their own.
    Clients,

    /// Frontends whose next so many connections go by their steered rows. It needs the module `nft_limit`, so it is
    /// declared only once a Service needs it.
    Budgets(KeyForm, List),

    /// Address to the chain that tells whose pings are answered.
    Pings,

    Direct(DirectSet),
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
        (KeyForm::USUAL.into_iter().flat_map(Self::of_form))
            .chain([AllowedSources, ClusterIps, NodePortAddresses, EqualBytes, RelayPorts, Affinity])
            .chain(KeyForm::USUAL.map(StickyPorts))
            .chain(List::ALL.into_iter().flat_map(|list| [StickySlots(list), StickyTokens(list)]))
            .chain([StickyTimeouts, StickyBackends, StickyIdentities])
    }

    pub fn of_form(form: KeyForm) -> [Self; 5] {
        use Set::*;
        [Frontends(form), Backends(form, List::Cluster), Backends(form, List::Local), Rejected(form), Dropped(form)]
    }

    /// Those that a table has only once a Service or a flag needs them.
    pub fn optional() -> impl Iterator<Item = Self> {
        let budgets = KeyForm::USUAL.into_iter().flat_map(|form| List::ALL.map(|list| Self::Budgets(form, list)));
        budgets
            .chain(Protocol::ALL.map(KeyForm::Range).into_iter().flat_map(Self::of_form))
            .chain([Self::Clients, Self::Pings])
            .chain(DirectSet::all())
            .chain(Plain::all().map(Self::Plain))
    }

    /// The form of its keys, if those are the frontends themselves.
    pub fn frontends(self) -> Option<KeyForm> {
        match self {
            Self::Frontends(form) => Some(form),
            Self::Plain(_) => Some(KeyForm::Address),
            _ => None,
        }
    }

    pub fn has_intervals(self) -> bool {
        matches!(self, Self::Frontends(KeyForm::Range(_)))
    }

    pub fn name(self) -> String {
        match self {
            Self::Budgets(form, list) => format!("{}-{}-budgets", form.name(), list.name()),
            Self::Frontends(form) => format!("{}-frontends", form.name()),
            Self::Plain(plain) => plain.set_name(),
            Self::Backends(form, list) => format!("{}-{}-backends", form.name(), list.name()),
            Self::AllowedSources => "allowed-sources".into(),
            Self::Rejected(form) => format!("{}-rejects", form.name()),
            Self::Dropped(form) => format!("{}-drops", form.name()),
            Self::ClusterIps => "cluster-ips".into(),
            Self::NodePortAddresses => "node-port-addresses".into(),
            Self::EqualBytes => "equal-bytes".into(),
            Self::RelayPorts => "relay-ports".into(),
            Self::Affinity => "affinity".into(),
            Self::StickyPorts(form) => format!("sticky-{}-ids", form.name()),
            Self::StickyTimeouts => "sticky-timeouts".into(),
            Self::StickySlots(list) => format!("sticky-{}-slots", list.name()),
            Self::StickyTokens(list) => format!("sticky-{}-tokens", list.name()),
            Self::StickyBackends => "sticky-backends".into(),
            Self::StickyIdentities => "sticky-identities".into(),
            Self::Clients => "clients".into(),
            Self::Pings => "pings".into(),
            Self::Direct(set) => set.name(),
        }
    }

    pub fn key(self, family: Family) -> Vec<Field> {
        use Field::*;
        let (source, destination) = address_offsets(family);
        match self {
            Self::Frontends(KeyForm::Range(_)) => vec![Destination, Port],
            Self::Frontends(form)
            | Self::StickyPorts(form)
            | Self::Rejected(form)
            | Self::Dropped(form)
            | Self::Budgets(form, _) => form.key(),
            Self::Backends(form, _) => [form.key(), vec![Slot(2)]].concat(),
            Self::AllowedSources => vec![Source, Slot(2), Slot(2)],
            Self::ClusterIps | Self::Pings | Self::NodePortAddresses | Self::StickyTimeouts | Self::StickyBackends => {
                vec![Destination]
            }
            Self::EqualBytes => vec![Field::byte(source), Field::byte(destination)],
            Self::RelayPorts | Self::Plain(_) => KeyForm::Address.key(),
            // `nft` 1.0.6 cannot load an update whose key exceeds 16 bytes, so an IPv6 client is known by 64 bits of
            // hash. Two clients that collided would merely share a backend.
            Self::Affinity => family.pick(
                vec![OriginalSource, Source],
                vec![SourceHash(1), SourceHash(2), Raw { offset: source + 12, len: 4 }],
            ),
            Self::Clients => family.pick(vec![OriginalSource, Slot(2)], vec![SourceHash(1), SourceHash(2), Slot(2)]),
            Self::Direct(set) => set.key(family),
            Self::StickyTokens(_) => vec![Source, Destination],
            Self::StickySlots(_) => vec![Source, Slot(2)],
            Self::StickyIdentities => vec![Destination, Destination, Port],
        }
    }

    pub fn values(self) -> Values {
        match self {
            Self::Frontends(_) | Self::StickyTimeouts | Self::Pings => Values::Verdict,
            Self::Backends(KeyForm::Range(_), _) => Values::Fields(&[Field::Destination]),
            Self::Backends(..) | Self::StickyBackends => Values::Fields(&[Field::Destination, Field::Port]),
            Self::Affinity | Self::StickyPorts(_) | Self::StickySlots(_) => Values::Fields(&[Field::Destination]),
            Self::Direct(set) => set.values(),
            _ => Values::None,
        }
    }

    /// Whether its elements have counters under `--service-metrics`.
    pub fn counts(self) -> bool {
        matches!(self, Self::Backends(..) | Self::StickyBackends | Self::Rejected(_) | Self::Dropped(_))
    }

    /// Whether packets fill it, and not Fairlead.
    pub fn is_dynamic(self) -> bool {
        matches!(self, Self::Affinity | Self::Clients) || DirectSet::DYNAMIC.map(Self::Direct).contains(&self)
    }
}

/// Concatenated fields, as the kernel stores them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packed {
    /// The longest key is two IPv6 addresses and a port.
    bytes: [u8; 36],
    len: u8,
}

impl Default for Packed {
    fn default() -> Self {
        Self { bytes: [0; _], len: 0 }
    }
}

impl std::hash::Hash for Packed {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        hasher.write(self.as_bytes());
    }
}

impl Packed {
    /// What does not fit is cut off. Only another program's element can be that long.
    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        let room = &mut self.bytes[usize::from(self.len)..];
        let len = bytes.len().min(room.len());
        room[..len].copy_from_slice(&bytes[..len]);
        self.len += len.next_multiple_of(4) as u8;
        self
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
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
        let address = key.address.into_iter().fold(Self::default(), Self::address);
        if key.is_range() {
            address.slot(ranges::number(key.ports()) as usize)
        } else {
            address.bytes(&[key.protocol as u8]).port(key.port)
        }
    }

    pub fn read(&self, family: Family) -> Unpacker<'_> {
        Unpacker(self.as_bytes(), family)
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

    pub fn address(&mut self) -> Option<IpAddr> {
        match self.1 {
            Family::V4 => self.take::<4>().map(IpAddr::from),
            Family::V6 => self.take::<16>().map(IpAddr::from),
        }
    }

    pub fn port(&mut self) -> Option<u16> {
        self.take().map(u16::from_be_bytes)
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

    pub fn frontend(&mut self, form: KeyForm) -> Option<FrontendKey> {
        let address = if form == KeyForm::NodePort { None } else { Some(self.address()?) };
        if let KeyForm::Range(protocol) = form {
            return Some(FrontendKey::range(address?, protocol, ranges::of_number(self.slot()?)?));
        }
        let protocol = Protocol::from_number(self.take::<1>()?[0])?;
        Some(FrontendKey { address, protocol, last: None, port: self.port()? })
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
    Data(Packed),
    Verdict(Verdict),
    /// In a dynamic set.
    Expiring(Box<Expiring>),
    /// It matches so many packets, and then one an hour.
    Budget(u32),
}

/// Its times are in milliseconds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Expiring {
    pub data: Option<Packed>,
    pub timeout: u64,
    pub left: u64,
}

impl Element {
    pub fn member(set: Set, key: Packed) -> Self {
        Self { set, key, value: Value::None }
    }

    pub fn address(set: Set, address: IpAddr) -> Self {
        Self::member(set, Packed::default().address(address))
    }
}

/// Lists the sets for which a copy under another name stands in, while they are declared anew.
#[derive(Default)]
pub struct SetNames(pub Vec<Set>);

impl SetNames {
    pub fn of(&self, set: Set) -> String {
        if self.0.contains(&set) { Self::stand_in(set) } else { set.name() }
    }

    pub fn stand_in(set: Set) -> String {
        set.name() + "-copy"
    }
}
