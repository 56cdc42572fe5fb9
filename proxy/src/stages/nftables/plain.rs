//! The usual cluster IPs, which lie in sets and not in the verdict map.
//!
//! A new verdict makes the kernel validate every element of every verdict map in the table. A new member of a set does not.

use model::{Family, Frontend, FrontendKind, List, Route, Routes};

use super::chains::{dispatch, goto};
use super::draw::Draw;
use super::entry::Shape;
use super::keys::{KeyForm, Keying};
use super::sets::Set;
use super::syntax::Statement::In;
use super::syntax::{Chain, Lookup};

pub const CHAIN: &str = "cluster-ips";
/// A longer list belongs to one of few Services.
const SLOTS: [u8; 8] = [1, 2, 4, 8, 16, 32, 64, 128];

/// A shape that has a set of its own. They are asked in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Plain {
    /// At random from the cluster list, with so many slots.
    Forward(u8, Masquerade),
    Reject,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Masquerade {
    Nobody,
    AllButPods,
    All,
}

impl Plain {
    pub fn all() -> impl Iterator<Item = Self> {
        let of_size =
            |slots| [Masquerade::Nobody, Masquerade::AllButPods, Masquerade::All].map(|it| Self::Forward(slots, it));
        SLOTS.into_iter().flat_map(of_size).chain([Self::Reject])
    }

    pub fn of(frontend: &Frontend, shape: &Shape) -> Option<Self> {
        let likely = match (shape.routes.pod, shape.routes.outside, shape.draws[List::Cluster as usize]) {
            (
                Route::Forward { masquerade: pods, .. },
                Route::Forward { masquerade: others, .. },
                Draw::Random(slots),
            ) => {
                let masquerade = match (pods, others) {
                    (true, _) => Masquerade::All,
                    (false, true) => Masquerade::AllButPods,
                    (false, false) => Masquerade::Nobody,
                };
                Self::Forward(slots.try_into().ok()?, masquerade)
            }
            _ => Self::Reject,
        };
        (frontend.kind == FrontendKind::ClusterIp && likely.shape() == *shape).then_some(likely)
    }

    pub fn slots(self) -> u32 {
        if let Self::Forward(slots, _) = self { slots.into() } else { 0 }
    }

    pub fn set_name(self) -> String {
        match self {
            Self::Forward(slots, Masquerade::Nobody) => format!("plain{slots}-unmasked-frontends"),
            Self::Forward(slots, Masquerade::AllButPods) => format!("plain{slots}-frontends"),
            Self::Forward(slots, Masquerade::All) => format!("plain{slots}-masq-frontends"),
            Self::Reject => "plain-reject-frontends".into(),
        }
    }

    fn shape(self) -> Shape {
        let to = |masquerade| Route::Forward { list: List::Cluster, masquerade };
        let routes = match self {
            Self::Forward(_, it) => {
                Routes { pod: to(it == Masquerade::All), ..Routes::uniform(to(it != Masquerade::Nobody)) }
            }
            Self::Reject => Routes::uniform(Route::Reject),
        };
        Shape {
            keying: Keying::BY_ADDRESS,
            sources: None,
            sticky: false,
            relayed: false,
            routes,
            draws: [Draw::Random(self.slots()), Draw::Random(0)],
            steered: [None; 2],
            sticky_chains: [None; 2],
            direct: None,
        }
    }
}

/// A frontend may move from one set to another between two lookups. So a packet that finds it nowhere asks again.
pub fn chain(family: Family, used: impl Iterator<Item = Plain>) -> Chain {
    let mut used = Vec::from_iter(used);
    used.sort_unstable();
    let rule = |it: &Plain| vec![In(Lookup(KeyForm::Address.key(), Set::Plain(*it))), goto(&it.shape().name())];
    let sets = || used.iter().map(rule);
    Chain::plain(CHAIN, sets().chain([vec![dispatch(family, KeyForm::Address)]]).chain(sets()).collect())
}
