//! Who gets an address and port that several Services ask for. Every node comes to the same answer.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::frontends::wanted;
use super::net::{Family, PerFamily};
use super::objects::{Name, Service};
use super::plan::{FrontendKey, FrontendKind};

/// The least claim wins: a cluster IP, then the older Service, then the first by name.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Claim {
    is_not_cluster_ip: bool,
    created: i64,
    pub service: Name,
}

impl Claim {
    pub fn new(name: &Name, service: &Service, kind: FrontendKind) -> Self {
        let created = service.created.unwrap_or(i64::MAX);
        Self { is_not_cluster_ip: kind != FrontendKind::ClusterIp, created, service: name.clone() }
    }
}

/// Each key's claims are kept sorted.
#[derive(Debug, Default)]
pub(super) struct Claims(PerFamily<HashMap<FrontendKey, SmallVec<[Claim; 1]>>>);

impl Claims {
    /// Calls `affected` with the Services that may now have lost a key, or face a new winner.
    pub fn add(&mut self, name: &Name, service: &Service, mut affected: impl FnMut(&Name)) {
        for family in Family::ALL {
            for (key, kind, _) in wanted(service, family) {
                let claim = Claim::new(name, service, kind);
                let claims = self.0[family].entry(key).or_default();
                let place = claims.partition_point(|other| *other < claim);
                if place == 0 {
                    claims.iter().for_each(|other| affected(&other.service));
                }
                claims.insert(place, claim);
            }
        }
    }

    /// Calls `affected` with the Services that may now have won a key, or face a new winner.
    pub fn remove(&mut self, name: &Name, service: &Service, mut affected: impl FnMut(&Name)) {
        for family in Family::ALL {
            for (key, ..) in wanted(service, family) {
                let Some(claims) = self.0[family].get_mut(&key) else { continue };
                let was_winner = claims[0].service == *name;
                claims.retain(|claim| claim.service != *name);
                if claims.is_empty() {
                    self.0[family].remove(&key);
                } else if was_winner {
                    claims.iter().for_each(|other| affected(&other.service));
                }
            }
        }
    }

    pub fn winner(&self, family: Family, key: &FrontendKey) -> Option<&Name> {
        Some(&self.0[family].get(key)?[0].service)
    }
}
