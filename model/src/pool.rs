//! The backends of one Service port, and the slots by which every stage numbers them.

use std::net::{IpAddr, SocketAddr};

/// The backends that a route draws from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum List {
    Cluster,
    Local,
}

impl List {
    pub const ALL: [Self; 2] = [Self::Cluster, Self::Local];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cluster => "cluster",
            Self::Local => "local",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Gets new flows. Indexed by [`List`], whether it is in that list.
    Serving([bool; 2]),
    /// Gets no new flows from this node, but keeps the UDP flows that it has.
    Draining,
    /// Is left out because it fails.
    Ejected,
}

/// A `SocketAddr` alone would take more room than all of this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Backend {
    ip: IpAddr,
    port: u16,
    state: State,
}

impl Backend {
    fn address(&self) -> SocketAddr {
        SocketAddr::new(self.ip, self.port)
    }

    fn is_in(&self, list: List) -> bool {
        matches!(self.state, State::Serving(lists) if lists[list as usize])
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pool {
    /// Sorted by address.
    backends: Box<[Backend]>,
    /// For each list, the position in `backends` of the one in each slot.
    slots: [Box<[u32]>; 2],
}

impl Pool {
    /// No address may come twice. The slots follow the order of the addresses.
    pub fn new(backends: impl Iterator<Item = (SocketAddr, State)>) -> Self {
        let backend = |(address, state): (SocketAddr, _)| Backend { ip: address.ip(), port: address.port(), state };
        let mut backends: Box<[Backend]> = backends.map(backend).collect();
        backends.sort_unstable_by_key(|backend| (backend.ip, backend.port));
        let slots = |list| (0..).zip(&backends).filter(|(_, it)| it.is_in(list)).map(|(at, _)| at).collect();
        Self { slots: List::ALL.map(slots), backends }
    }

    /// Leaves as many backends as it can in the slots that they had `before`, so that little has to be written.
    pub(crate) fn keep_slots(&mut self, before: &Self) {
        for list in List::ALL {
            let mut is_placed = vec![false; self.backends.len()];
            let mut kept = vec![None; self.count(list)];
            for (slot, address) in kept.iter_mut().zip(before.slots(list)) {
                if let Some(position) = self.position(address).filter(|at| self.backends[*at].is_in(list)) {
                    (*slot, is_placed[position]) = (Some(position as u32), true);
                }
            }
            let mut others = self.slots[list as usize].iter().copied().filter(|at| !is_placed[*at as usize]);
            self.slots[list as usize] = kept.into_iter().filter_map(|slot| slot.or_else(|| others.next())).collect();
        }
    }

    /// A list is empty exactly when no route forwards to it.
    pub fn count(&self, list: List) -> usize {
        self.slots[list as usize].len()
    }

    pub fn used_lists(&self) -> impl Iterator<Item = List> {
        List::ALL.into_iter().filter(|list| self.count(*list) > 0)
    }

    /// The backends of a list, by slot.
    pub fn slots(&self, list: List) -> impl ExactSizeIterator<Item = SocketAddr> {
        self.slots[list as usize].iter().map(|at| self.backends[*at as usize].address())
    }

    pub fn in_slot(&self, list: List, slot: usize) -> Option<SocketAddr> {
        Some(self.backends[*self.slots[list as usize].get(slot)? as usize].address())
    }

    /// The backends of a list, by address, and so whatever came and went before.
    pub fn sorted(&self, list: List) -> impl Iterator<Item = SocketAddr> {
        self.backends.iter().filter(move |it| it.is_in(list)).map(Backend::address)
    }

    /// Every backend, by address.
    pub fn all(&self) -> impl Iterator<Item = (SocketAddr, State)> {
        self.backends.iter().map(|it| (it.address(), it.state))
    }

    /// Those that are in some list, by address.
    pub fn serving(&self) -> impl Iterator<Item = SocketAddr> {
        self.backends.iter().filter(|it| matches!(it.state, State::Serving(_))).map(Backend::address)
    }

    pub fn ejected(&self) -> impl Iterator<Item = SocketAddr> {
        self.backends.iter().filter(|it| it.state == State::Ejected).map(Backend::address)
    }

    pub fn state(&self, backend: SocketAddr) -> Option<State> {
        Some(self.backends[self.position(backend)?].state)
    }

    pub fn has(&self, list: List, backend: SocketAddr) -> bool {
        self.position(backend).is_some_and(|at| self.backends[at].is_in(list))
    }

    fn position(&self, backend: SocketAddr) -> Option<usize> {
        self.backends.binary_search_by_key(&(backend.ip(), backend.port()), |it| (it.ip, it.port)).ok()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn one_backend_more_or_less_moves_at_most_one_slot() {
        let mut random = fastrand::Rng::with_seed(7);
        let (mut members, mut before) = (BTreeSet::new(), Pool::default());
        for _ in 0..2000 {
            let backend = SocketAddr::from(([10, 0, 0, random.u8(..40)], 80));
            if !members.remove(&backend) {
                members.insert(backend);
            }
            let mut after = Pool::new(members.iter().map(|it| (*it, State::Serving([true, false]))));
            after.keep_slots(&before);

            let moved = before.slots(List::Cluster).zip(after.slots(List::Cluster)).filter(|(old, new)| old != new);
            assert!(moved.count() <= 1);
            assert_eq!(after.count(List::Cluster), members.len());
            assert_eq!(BTreeSet::from_iter(after.slots(List::Cluster)), members);
            before = after;
        }
    }
}
