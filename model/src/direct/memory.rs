//! What the node has found out for direct return. A Service that never asked for it has no entry here.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use super::{Peer, Reach, Uplink};
use crate::{Change, Family, FrontendKey, Name, PortId, Protocol};

const USUAL_MTU: u32 = 1500;

#[derive(Clone, Debug, PartialEq)]
pub enum Observation {
    /// [`Reach::Unknown`] forgets the peer.
    Probed {
        port: PortId,
        family: Family,
        peer: Peer,
        reach: Reach,
    },
    /// The last connection that came to this node directly has ended.
    Drained {
        port: PortId,
        family: Family,
    },
    /// Why this node's end of the tunnel does not work, or that it does again.
    Fault(Option<String>),
    Uplink(Uplink),
    /// What an earlier run has left in the kernel. It stands for the first plan, so that a restart changes nothing.
    Inherited {
        frontends: HashSet<(SocketAddr, Protocol)>,
        peers: HashSet<IpAddr>,
    },
}

#[derive(Debug, Default)]
pub(super) struct Observed {
    pub reach: BTreeMap<Peer, Reach>,
    pub is_drained: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Observations {
    ports: HashMap<(PortId, Family), Observed>,
    inherited: (HashSet<(SocketAddr, Protocol)>, HashSet<IpAddr>),
    pub(super) fault: Option<String>,
    pub uplink: Option<Uplink>,
}

/// The Services that an observation bears on.
pub(crate) enum Affected {
    Nobody,
    One(Name),
    All,
}

impl Observations {
    pub fn note(&mut self, observation: Observation) -> Affected {
        let mut of_port = |port: PortId, family, change: &dyn Fn(&mut Observed)| {
            let key = (port, family);
            self.ports.get_mut(&key).map(change).map_or(Affected::Nobody, |()| Affected::One(key.0.service))
        };
        match observation {
            Observation::Probed { port, family, peer, reach: Reach::Unknown } => {
                of_port(port, family, &|it| _ = it.reach.remove(&peer))
            }
            Observation::Probed { port, family, peer, reach } => {
                of_port(port, family, &|it| _ = it.reach.insert(peer, reach))
            }
            Observation::Drained { port, family } => of_port(port, family, &|it| it.is_drained = true),
            Observation::Fault(fault) => {
                self.fault = fault;
                Affected::All
            }
            Observation::Uplink(uplink) => {
                self.uplink = Some(uplink);
                Affected::Nobody
            }
            Observation::Inherited { frontends, peers } => {
                self.inherited = (frontends, peers);
                Affected::All
            }
        }
    }

    pub fn mtu(&self) -> u32 {
        self.uplink.as_ref().map_or(USUAL_MTU, |it| it.mtu)
    }

    /// Those with a direct port.
    pub fn services(&self) -> impl Iterator<Item = &Name> {
        HashSet::<_>::from_iter(self.ports.keys().map(|(port, _)| &port.service)).into_iter()
    }

    pub(super) fn of(&self, port: &PortId, family: Family) -> Option<&Observed> {
        self.ports.get(&(port.clone(), family))
    }

    /// The addresses that the last run sent to, if it served this frontend directly.
    pub(super) fn inherited_peers(&self, key: &FrontendKey) -> Option<&HashSet<IpAddr>> {
        let (frontends, peers) = &self.inherited;
        frontends.contains(&(SocketAddr::new(key.address?, key.port), key.protocol)).then_some(peers)
    }

    pub fn forget_inherited(&mut self) {
        self.inherited = Default::default();
    }

    pub fn follow_ports(&mut self, family: Family, changes: &[Change]) {
        for Change { id, old, new } in changes {
            if let Some(direct) = new.as_ref().and_then(|port| port.direct.as_deref()) {
                let observed = self.ports.entry((id.clone(), family)).or_default();
                // What was inherited holds until a probe says otherwise.
                observed.reach.extend(direct.peers().filter(|it| it.1 != Reach::Unknown));
                observed.is_drained &= direct.is_draining;
            } else if old.as_ref().is_some_and(|port| port.direct.is_some()) {
                self.ports.remove(&(id.clone(), family));
            }
        }
    }
}
