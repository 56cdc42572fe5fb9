//! What the rules in the kernel say, in the same terms for every mode. Reading it needs no agent.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;

use model::{Family, FrontendKey};

use super::Error;
use super::iptables::Commands;
use super::nftables::{self, Kernel};
use crate::config::Variant;

/// One family's frontends, each with its counters. Every backend has one, if only at zero.
pub type Survey = BTreeMap<FrontendKey, Vec<Count>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Outcome {
    Connected(SocketAddr),
    Rejected,
    Dropped,
}

#[derive(Clone, Copy, Debug)]
pub struct Count {
    pub outcome: Outcome,
    pub value: u64,
    /// The same for a counter that several frontends share, and new when a counter starts again.
    pub identity: u64,
}

impl Count {
    pub fn new(outcome: Outcome, value: u64, identity: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        (outcome, identity).hash(&mut hasher);
        Self { outcome, value, identity: hasher.finish() }
    }
}

/// Sorted, and each once.
pub fn backends(counts: &[Count]) -> Vec<SocketAddr> {
    let backend = |count: &Count| if let Outcome::Connected(backend) = count.outcome { Some(backend) } else { None };
    counts.iter().filter_map(backend).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

/// Where a mode keeps its rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Surveyor {
    Nftables,
    Iptables(Variant),
}

impl Surveyor {
    pub const ALL: [Self; 3] = [Self::Nftables, Self::Iptables(Variant::Nft), Self::Iptables(Variant::Legacy)];

    pub fn name(self) -> String {
        if let Self::Iptables(variant) = self { format!("iptables-{}", variant.name()) } else { "nftables".into() }
    }

    /// `None` if Fairlead has no rules there.
    pub async fn survey(self, family: Family) -> Result<Option<Survey>, Error> {
        Ok(match self {
            Self::Iptables(variant) => Commands { family, variant }.survey().await?,
            Self::Nftables => crate::off_thread(move || nftables::survey(&mut Kernel::open()?, family)).await?,
        })
    }
}
