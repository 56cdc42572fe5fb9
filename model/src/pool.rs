//! The backends of one Service port, and the slots by which every stage numbers them.

use std::net::{IpAddr, SocketAddr};

use crate::annotations::Group;
use crate::balance::{Filling, Member, Terms};
use crate::{Algorithm, Hashing, Shares};

/// In a slot, in place of a position.
pub(crate) const EMPTY: u32 = u32::MAX;
const MIN_STEERED_ROWS: usize = 32;

pub(crate) fn steered_rows_for(backends: usize) -> usize {
    backends.next_power_of_two().max(MIN_STEERED_ROWS)
}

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
    /// For each list, the position in `backends` of the one in each slot. A backend's weight is its number of slots.
    slots: [Box<[u32]>; 2],
    /// `None` for a Service that asks for neither an algorithm nor shares.
    balance: Option<Box<Balance>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Balance {
    algorithm: Algorithm,
    shares: Option<Shares>,
    /// By position, if there are shares.
    groups: Box<[Group]>,
    hashing: [Option<Hashing>; 2],
    /// Rows like the slots, which go before them for a budget of connections.
    steering: [(Box<[u32]>, u32); 2],
}

impl Pool {
    /// No address may come twice. Each backend has one slot, in the order of the addresses.
    pub fn new(backends: impl Iterator<Item = (SocketAddr, State)>) -> Self {
        let backend = |(address, state): (SocketAddr, _)| Backend { ip: address.ip(), port: address.port(), state };
        let mut backends: Box<[Backend]> = backends.map(backend).collect();
        backends.sort_unstable_by_key(|backend| (backend.ip, backend.port));
        let slots = |list| (0..).zip(&backends).filter(|(_, it)| it.is_in(list)).map(|(at, _)| at).collect();
        Self { slots: List::ALL.map(slots), backends, balance: None }
    }

    /// Each list comes with the members by which its filling counts.
    pub(crate) fn balanced(
        mut self,
        terms: &Terms<'_>,
        lists: [(Vec<Member>, Filling); 2],
        group: impl Fn(SocketAddr) -> Group,
    ) -> Self {
        let groups = self.backends.iter().filter(|_| terms.shares.is_some()).map(|it| group(it.address())).collect();
        let mut balance =
            Balance { algorithm: terms.algorithm, shares: terms.shares.cloned(), groups, ..Balance::default() };
        for (list, (members, filling)) in lists.into_iter().enumerate() {
            let positions =
                Vec::from_iter(members.iter().map(|it| self.position(it.backend).map_or(EMPTY, |at| at as u32)));
            let placed =
                |slots: Vec<u32>| slots.into_iter().map(|it| *positions.get(it as usize).unwrap_or(&EMPTY)).collect();
            (self.slots[list], balance.hashing[list]) = (placed(filling.slots), filling.hashing);
            balance.steering[list] = filling.steering.map(|(rows, budget)| (placed(rows), budget)).unwrap_or_default();
        }
        self.balance = (balance != Balance::default()).then(|| balance.into());
        self
    }

    /// Leaves as many backends as it can in the slots that they had `before`, so that little has to be written.
    pub(crate) fn keep_slots(&mut self, before: &Self) {
        let moves = &mut Vec::with_capacity(before.backends.len());
        before.pair_with(self, |[was, is]| moves.extend(was.map(|_| is)));
        for list in List::ALL {
            if self.hashing(list).is_none() {
                self.slots[list as usize] =
                    self.arranged(&self.slots[list as usize], moves, &before.slots[list as usize]);
            }
            let rows = self.arranged(self.steered_rows(list), moves, before.steered_rows(list));
            self.balance.iter_mut().for_each(|it| it.steering[list as usize].0.clone_from(&rows));
        }
    }

    /// The backends whose state is another in a `later` pool, by address, with both states.
    pub fn differences(&self, later: &Self) -> Vec<(SocketAddr, [Option<State>; 2])> {
        let mut found = Vec::new();
        self.pair_with(later, |places| {
            let backends = [places[0].map(|at| &self.backends[at]), places[1].map(|at| &later.backends[at])];
            let states = backends.map(|it| it.map(|backend| backend.state));
            if states[0] != states[1] {
                found.extend(backends[0].or(backends[1]).map(|backend| (backend.address(), states)));
            }
        });
        found
    }

    /// Visits the positions of each backend in this pool and in the other. Both are sorted, so that takes one pass.
    fn pair_with(&self, other: &Self, mut visit: impl FnMut([Option<usize>; 2])) {
        let (mut here, mut there) = (0, 0);
        loop {
            let order = match (self.backends.get(here), other.backends.get(there)) {
                (None, None) => return,
                (Some(own), Some(theirs)) => (own.ip, own.port).cmp(&(theirs.ip, theirs.port)),
                (own, _) => own.is_none().cmp(&own.is_some()),
            };
            visit([order.is_le().then_some(here), order.is_ge().then_some(there)]);
            (here, there) = (here + usize::from(order.is_le()), there + usize::from(order.is_ge()));
        }
    }

    /// The same as `slots`, in an order close to that of `former`, whose positions `moves` turns into this pool's.
    fn arranged(&self, slots: &[u32], moves: &[Option<usize>], former: &[u32]) -> Box<[u32]> {
        if slots.is_empty() {
            return Box::default();
        }
        let (mut unplaced, mut kept) = (self.count_by_position(slots), vec![None; slots.len()]);
        for (slot, was) in kept.iter_mut().zip(former) {
            if let Some(position) = moves.get(*was as usize).copied().flatten().filter(|at| unplaced[*at] > 0) {
                *slot = Some(position as u32);
                unplaced[position] -= 1;
            }
        }
        let mut others =
            (0..).zip(unplaced).flat_map(|(position, count)| std::iter::repeat_n(position, count as usize));
        kept.into_iter().filter_map(|slot| slot.or_else(|| others.next())).collect()
    }

    pub fn algorithm(&self) -> Algorithm {
        self.balance.as_ref().map_or(Algorithm::Random, |it| it.algorithm)
    }

    pub fn asked_shares(&self) -> Option<&Shares> {
        self.balance.as_ref()?.shares.as_ref()
    }

    /// Backends of the same group share one percentage.
    pub fn group(&self, backend: SocketAddr) -> Option<Group> {
        self.balance.as_ref()?.groups.get(self.position(backend)?).copied()
    }

    /// Without one, a slot is drawn at random. Only with one can a slot be empty.
    pub fn hashing(&self, list: List) -> Option<Hashing> {
        self.balance.as_ref()?.hashing[list as usize]
    }

    /// The client's backend under a hash, and then the others in an order that is the client's too.
    pub fn hashed(&self, list: List, client: SocketAddr) -> impl Iterator<Item = SocketAddr> {
        let mut tried = self.hashing(list).into_iter().flat_map(move |hashing| hashing.slots_of(client));
        let first = tried.find(|slot| self.in_slot(list, *slot).is_some()).unwrap_or(0);
        (first..self.count(list)).chain(0..first).filter_map(move |slot| self.in_slot(list, slot))
    }

    /// How many slots it has. A list has none exactly when no route forwards to it.
    pub fn count(&self, list: List) -> usize {
        self.slots[list as usize].len()
    }

    pub fn used_lists(&self) -> impl Iterator<Item = List> {
        List::ALL.into_iter().filter(|list| self.count(*list) > 0)
    }

    /// The slots of a list that are full, each with its backend.
    pub fn slots(&self, list: List) -> impl Iterator<Item = (usize, SocketAddr)> {
        self.slots[list as usize].iter().enumerate().filter_map(|(slot, at)| Some((slot, self.address(*at)?)))
    }

    pub fn in_slot(&self, list: List, slot: usize) -> Option<SocketAddr> {
        self.address(*self.slots[list as usize].get(slot)?)
    }

    /// The backends of a list, by address, each with its number of slots.
    pub fn weights(&self, list: List) -> impl Iterator<Item = (SocketAddr, u32)> {
        let first = self.hashing(list).map_or(0, Hashing::first_slot) as usize;
        self.weights_in(list, &self.slots[list as usize][first..])
    }

    /// The same as parts of the whole.
    pub fn shares(&self, list: List) -> impl Iterator<Item = (SocketAddr, f64)> {
        let total = f64::from(self.weights(list).map(|(_, slots)| slots).sum::<u32>());
        self.weights(list).map(move |(backend, slots)| (backend, f64::from(slots) / total))
    }

    /// How many steered rows the list has while it has any, if it ever does.
    pub fn steered_count(&self, list: List) -> Option<usize> {
        let is_steered = self.algorithm() == Algorithm::LeastConnections && self.count(list) > 1;
        is_steered.then(|| steered_rows_for(self.sorted(list).count()))
    }

    /// For how many connections the steered rows go before the slots, and their backends.
    pub fn steering(&self, list: List) -> Option<(u32, impl Iterator<Item = SocketAddr>)> {
        let (rows, budget) = &self.balance.as_ref()?.steering[list as usize];
        (!rows.is_empty()).then(|| (*budget, rows.iter().filter_map(|at| self.address(*at))))
    }

    /// As [`Self::shares`], of the steered rows. Without those it is empty.
    pub fn steered_shares(&self, list: List) -> impl Iterator<Item = (SocketAddr, f64)> {
        let rows = self.steered_rows(list);
        let weights = self.weights_in(list, rows).filter(|_| !rows.is_empty());
        weights.map(|(backend, count)| (backend, f64::from(count) / rows.len() as f64))
    }

    fn steered_rows(&self, list: List) -> &[u32] {
        self.balance.as_ref().map_or(&[], |it| &it.steering[list as usize].0)
    }

    fn weights_in(&self, list: List, slots: &[u32]) -> impl Iterator<Item = (SocketAddr, u32)> {
        let members = self.backends.iter().zip(self.count_by_position(slots)).filter(move |(it, _)| it.is_in(list));
        members.map(|(backend, count)| (backend.address(), count))
    }

    fn count_by_position(&self, slots: &[u32]) -> Vec<u32> {
        let mut counts = vec![0; self.backends.len()];
        slots.iter().filter(|at| **at != EMPTY).for_each(|at| counts[*at as usize] += 1);
        counts
    }

    fn address(&self, position: u32) -> Option<SocketAddr> {
        self.backends.get(position as usize).map(Backend::address)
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
            assert_eq!(BTreeSet::from_iter(after.slots(List::Cluster).map(|it| it.1)), members);
            before = after;
        }
    }
}
