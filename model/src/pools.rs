//! From the lists that have been chosen to a port's pool: ejection, and then the slots.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use crate::backends::Candidates;
use crate::balance::{Balancer, ByGroup, Filling, Member, ROWS_PER_BACKEND, SlowStart, WARM};
use crate::frontends::Planner;
use crate::objects::Endpoint;
use crate::{Algorithm, Notice, Pool, PortId, Protocol, State, limits};

/// Indexed by [`crate::List`], and sorted.
type Lists = [Box<[SocketAddr]>; 2];

/// Makes the pools of one Service in one family.
pub(super) struct Pools<'a> {
    planner: &'a Planner<'a>,
    slow_start: Option<&'a SlowStart>,
    /// How many slots a list may have.
    room: usize,
    has_table: bool,
    is_table_too_small: bool,
}

impl<'a> Pools<'a> {
    pub fn new(planner: &'a Planner<'a>, room: usize) -> Self {
        let slow_start = planner.memory.slow_start(planner.name);
        Self { planner, slow_start, room, has_table: false, is_table_too_small: false }
    }

    pub fn pool(
        &mut self,
        id: &PortId,
        lists: Lists,
        local_parts: Option<ByGroup<u32>>,
        candidates: &Candidates<'_>,
        failing: impl Iterator<Item = SocketAddr>,
    ) -> Pool {
        let terms = self.planner.terms;
        let ejected = eject(&lists, failing);
        let of_lists = |lists: Lists| {
            // The candidates come in the order of the lists.
            let mut rests = lists.each_ref().map(|list| list.iter().peekable());
            let mut state =
                |backend, endpoint: &Endpoint| match rests.each_mut().map(|it| it.next_if_eq(&&backend).is_some()) {
                    _ if ejected.contains(&backend) => Some(State::Ejected),
                    // Only UDP flows are ever moved, so elsewhere a change in who is draining is no change.
                    [false, false] if id.protocol != Protocol::Udp => None,
                    [false, false] => (endpoint.serving || endpoint.ready).then_some(State::Draining),
                    in_lists => Some(State::Serving(in_lists)),
                };
            Pool::new(candidates.all().filter_map(|(backend, it)| Some((backend, state(backend, it)?))))
        };
        if terms.algorithm == Algorithm::Random && terms.shares.is_none() && self.slow_start.is_none() {
            return of_lists(lists);
        }
        let [cluster, local] = lists;
        let filled = [(cluster, None), (local, local_parts)]
            .map(|(list, parts)| self.fill(id, list.into_iter().filter(|it| !ejected.contains(it)), parts, candidates));
        let pool = of_lists(filled.each_ref().map(|(members, filling)| with_a_slot(members, filling)));
        pool.balanced(terms, filled, |backend| candidates.group(backend))
    }

    fn fill(
        &mut self,
        id: &PortId,
        list: impl Iterator<Item = SocketAddr>,
        parts: Option<ByGroup<u32>>,
        candidates: &Candidates<'_>,
    ) -> (Vec<Member>, Filling) {
        let Planner { terms, memory, family, service, settings, .. } = self.planner;
        let member = |backend: SocketAddr| Member {
            backend,
            group: candidates.group(backend),
            warmth: self.slow_start.map_or(WARM, |it| it.warmth(backend.ip())),
        };
        let mut members = Vec::from_iter(list.map(member));
        // A group whose backends are all ejected has no part.
        let is_present = |group: usize| members.iter().any(|it| usize::from(it.group) == group);
        let parts = parts.map(|parts| std::array::from_fn(|group| if is_present(group) { parts[group] } else { 0 }));
        let balancer = Balancer {
            parts,
            terms,
            room: self.room,
            load: memory.loads.get(&(id.clone(), *family)).filter(|_| terms.algorithm == Algorithm::LeastConnections),
            has_affinity: service.affinity_seconds.is_some(),
            node_name: &settings.node_name,
        };
        let filling = balancer.fill(&mut members);
        self.has_table |= filling.hashing.is_some_and(|it| !it.is_sparse);
        self.is_table_too_small |= filling.is_table_too_small;
        (members, filling)
    }

    /// An Event's reason and message. Neither names a number that changes with the backends.
    pub fn complaint(&self) -> Option<(&'static str, String)> {
        let (rows, room, most) = (self.planner.terms.rows, self.room, limits::MAX_PAIRS);
        if self.has_table && rows as usize > room {
            let message = format!(
                "its frontends times its {rows} rows exceed {most}, so its hash table has only {room}; lower \
                 fairlead/hash-table-size, or split the Service"
            );
            return Some((Notice::HASH_TABLE_TOO_LARGE, message));
        }
        self.is_table_too_small.then(|| {
            let message = format!(
                "a hash table of {rows} rows is too small to give each backend its part; raise fairlead/hash-table-size \
                 to a prime of at least {ROWS_PER_BACKEND} times their number, and more with shares"
            );
            (Notice::HASH_TABLE_TOO_SMALL, message)
        })
    }
}

fn with_a_slot(members: &[Member], filling: &Filling) -> Box<[SocketAddr]> {
    let mut has_slot = vec![false; members.len()];
    filling.slots.iter().for_each(|at| _ = has_slot.get_mut(*at as usize).map(|it| *it = true));
    members.iter().zip(has_slot).filter(|(_, has_slot)| *has_slot).map(|(it, _)| it.backend).collect()
}

/// The failing backends that can go, as long as each list keeps at least half of its own.
fn eject(lists: &Lists, failing: impl Iterator<Item = SocketAddr>) -> BTreeSet<SocketAddr> {
    let mut room = lists.each_ref().map(|list| list.len() / 2);
    let mut ejected = BTreeSet::new();
    for backend in failing {
        let holders = || (0..2).filter(|index| lists[*index].binary_search(&backend).is_ok());
        if holders().next().is_some() && holders().all(|index| room[index] > 0) {
            holders().for_each(|index| room[index] -= 1);
            ejected.insert(backend);
        }
    }
    ejected
}
