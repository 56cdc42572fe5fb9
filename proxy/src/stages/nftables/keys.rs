//! The forms of a frontend's key.

use model::{FrontendKey, Protocol};

use super::ranges;
use super::syntax::Field;

/// Address frontends, NodePorts and port ranges have keys of different forms, so each has its own maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum KeyForm {
    Address,
    NodePort,
    /// Only the map of frontends has intervals. The others know a range by its [number](ranges::number).
    ///
    /// Each protocol has its own, as `nft` 1.0.6 cannot load a rule that looks a protocol up among intervals.
    Range(Protocol),
}

impl KeyForm {
    /// Those whose sets every table has.
    pub const USUAL: [Self; 2] = [Self::Address, Self::NodePort];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::USUAL.into_iter().chain(Protocol::ALL.map(Self::Range))
    }

    pub fn is_range(self) -> bool {
        matches!(self, Self::Range(_))
    }

    pub fn of(key: &FrontendKey) -> Self {
        match key.address {
            _ if key.is_range() => Self::Range(key.protocol),
            Some(_) => Self::Address,
            None => Self::NodePort,
        }
    }

    pub fn name(self) -> String {
        match self {
            Self::Address => "address".into(),
            Self::NodePort => "node-port".into(),
            Self::Range(protocol) => format!("{protocol}-range"),
        }
    }

    pub fn key(self) -> Vec<Field> {
        match self {
            Self::Address => vec![Field::Destination, Field::Protocol, Field::Port],
            Self::NodePort => vec![Field::Protocol, Field::Port],
            Self::Range(_) => vec![Field::Destination, Field::Slot(2)],
        }
    }
}

/// How a rule comes to a frontend's key. A packet does not show its range, so each range has rules of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Keying {
    pub form: KeyForm,
    range: Option<(u16, u16)>,
}

impl Keying {
    pub const BY_ADDRESS: Self = Self { form: KeyForm::Address, range: None };

    pub fn of(key: &FrontendKey) -> Self {
        Self { form: KeyForm::of(key), range: key.is_range().then(|| key.ports().into_inner()) }
    }

    pub fn name(self) -> String {
        self.form.name() + &self.range.map(|(first, last)| format!("{first}to{last}")).unwrap_or_default()
    }

    pub fn key(self) -> Vec<Field> {
        let of_range = |(first, last)| vec![Field::Destination, Field::Constant(ranges::number(first..=last))];
        self.range.map_or_else(|| self.form.key(), of_range)
    }
}
