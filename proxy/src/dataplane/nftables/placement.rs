//! How one Service port lies in the table: which backend has which slot, and the elements that follow.

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

use super::Options;
use super::chains::{Shape, Shared};
use super::presence::LISTENER_SLOT;
use super::sets::{Door, Element, Packed, Set, Value};
use super::sticky_chains::{self, StickyChain};
use super::syntax::Verdict;
use crate::model::{Family, Frontend, List, Route, ServicePort};

#[derive(Debug)]
pub struct Placement {
    pub port: Arc<ServicePort>,
    /// The same port with the relay's listeners for backends, if those go first.
    pub steered: Option<Arc<ServicePort>>,
    /// For each list, the position in it of the backend in each slot.
    slots: [Box<[u32]>; 2],
    /// A port with affinity and without this has chains of its own.
    pub sticky: Option<Box<Sticky>>,
}

/// The numbers by which the affinity map knows a port and its backends. They must outlive updates and restarts.
#[derive(Clone, Debug, Default)]
pub struct Sticky {
    pub id: u32,
    pub tokens: BTreeMap<SocketAddr, u32>,
}

/// The ids and tokens in use.
#[derive(Debug, Default)]
pub struct Tags(HashSet<u32>);

impl Tags {
    /// Random, so that what the affinity map remembers of a departed backend means nothing to a later one.
    fn claim(&mut self, wish: Option<u32>) -> u32 {
        let mut tag = wish.unwrap_or_else(|| fastrand::u32(..));
        while !self.0.insert(tag) {
            tag = fastrand::u32(..);
        }
        tag
    }

    pub fn release(&mut self, placement: &Placement) {
        for tag in placement.sticky.iter().flat_map(|sticky| sticky.tokens.values().chain([&sticky.id])) {
            self.0.remove(tag);
        }
    }
}

impl Placement {
    /// Places `port`, keeping the slots that backends had `before` and the numbers in `sticky`.
    ///
    /// Without `tags`, affinity is by [`StickyChain`].
    pub fn new(
        port: Arc<ServicePort>,
        before: Option<&Self>,
        sticky: Option<&Sticky>,
        tags: Option<&mut Tags>,
    ) -> Self {
        let slots =
            List::ALL.map(|list| keep_slots(before.into_iter().flat_map(|it| it.in_slots(list)), port.list(list)));
        let sticky = port.affinity_seconds.and(tags).map(|tags| {
            let mut tokens = BTreeMap::new();
            for backend in port.lists.iter().flatten() {
                let known = sticky.and_then(|sticky| sticky.tokens.get(backend).copied());
                tokens.entry(*backend).or_insert_with(|| tags.claim(known));
            }
            Box::new(Sticky { id: tags.claim(sticky.map(|sticky| sticky.id)), tokens })
        });
        Self { port, steered: None, slots, sticky }
    }

    /// The port as the data plane was given it.
    pub fn given(&self) -> &Arc<ServicePort> {
        self.steered.as_ref().unwrap_or(&self.port)
    }

    /// The shared chains that the elements lead to, some more than once.
    pub fn chains(&self) -> impl Iterator<Item = Shared> {
        let of_frontends = self.port.frontends.iter().flat_map(|frontend| {
            let shape = self.shape(frontend);
            let lists = List::ALL.into_iter().filter(move |list| shape.routes.forwards_to(*list));
            let own = List::ALL.into_iter().filter_map(|list| self.sticky_chain(frontend, list)).map(Shared::Sticky);
            lists.map(move |list| shape.chooser(list)).chain(own).chain([Shared::Entry(shape)])
        });
        of_frontends.chain(self.sticky.as_ref().and(self.port.affinity_seconds).map(Shared::Remember))
    }

    pub fn elements(&self, options: Options, emit: &mut impl FnMut(Element)) {
        for frontend in &self.port.frontends {
            self.frontend_elements(frontend, emit);
            if options.counts {
                let (door, has) = (Door::of(&frontend.key), |route| frontend.routes.cases().any(|(_, it)| it == route));
                let sets = [
                    (Set::Rejected(door), has(Route::Reject)),
                    (Set::Dropped(door), has(Route::Drop) || frontend.allowed_sources.is_some()),
                ];
                sets.into_iter()
                    .filter(|(_, happens)| *happens)
                    .for_each(|(set, _)| emit(Element::member(set, Packed::frontend(&frontend.key))));
            }
        }
        if let (Some(sticky), Some(seconds)) = (&self.sticky, self.port.affinity_seconds) {
            self.sticky_elements(sticky, seconds, emit);
        }
    }

    pub fn in_slots(&self, list: List) -> impl Iterator<Item = SocketAddr> {
        self.slots[list as usize].iter().map(move |position| self.port.list(list)[*position as usize])
    }

    fn shape(&self, frontend: &Frontend) -> Shape {
        let slots = |list| (self.port.list(list).len() as u32).next_power_of_two();
        Shape {
            door: Door::of(&frontend.key),
            restricted: frontend.allowed_sources.is_some(),
            sticky: self.sticky.is_some(),
            relayed: self.steered.is_some(),
            routes: frontend.routes,
            slots: List::ALL.map(|list| if frontend.routes.forwards_to(list) { slots(list) } else { 0 }),
            sticky_chains: List::ALL.map(|list| self.sticky_chain(frontend, list).map(|chain| chain.id())),
        }
    }

    fn sticky_chain(&self, frontend: &Frontend, list: List) -> Option<StickyChain> {
        let seconds =
            self.port.affinity_seconds.filter(|_| self.sticky.is_none() && frontend.routes.forwards_to(list))?;
        let tokens = self.in_slots(list).map(|backend| sticky_chains::token(&self.port.id, backend)).collect();
        Some(StickyChain { door: Door::of(&frontend.key), list, seconds, tokens })
    }

    fn frontend_elements(&self, frontend: &Frontend, emit: &mut impl FnMut(Element)) {
        let (door, key) = (Door::of(&frontend.key), Packed::frontend(&frontend.key));
        let entry = Value::Verdict(Verdict::Goto(Shared::Entry(self.shape(frontend)).name()));
        emit(Element { set: Set::Frontends(door), key: key.clone(), value: entry });

        if let (Some(ranges), Some(address)) = (&frontend.allowed_sources, frontend.key.address) {
            let with_source = |source| Packed::default().address(address).port(frontend.key.port).address(source);
            for range in ranges.iter() {
                let (key, value) = (with_source(range.network()), Value::RangeEnd(with_source(range.broadcast())));
                emit(Element { set: Set::AllowedSources(frontend.key.protocol), key, value });
            }
        }

        let lists = || List::ALL.into_iter().filter(|list| frontend.routes.forwards_to(*list));
        let backend = |list, slot, backend| {
            let value = Value::Data(Packed::default().socket(backend));
            Element { set: Set::Backends(door, list), key: key.clone().slot(slot), value }
        };
        for list in lists() {
            let listener = self.steered.iter().flat_map(|steered| steered.list(list));
            listener.for_each(|listener| emit(backend(list, LISTENER_SLOT as usize, *listener)));
        }
        if let Some(sticky) = &self.sticky {
            let id = Packed::default().tag(Family::of(self.port.cluster_ip), sticky.id);
            return emit(Element { set: Set::StickyPorts(door), key, value: Value::Data(id) });
        }
        for list in lists() {
            self.in_slots(list).enumerate().for_each(|(slot, address)| emit(backend(list, slot, address)));
        }
    }

    fn sticky_elements(&self, sticky: &Sticky, seconds: u32, emit: &mut impl FnMut(Element)) {
        let family = Family::of(self.port.cluster_ip);
        let tag = |tag| Packed::default().tag(family, tag);
        let remember = Value::Verdict(Verdict::Jump(Shared::Remember(seconds).name()));
        emit(Element { set: Set::StickyTimeouts, key: tag(sticky.id), value: remember });
        for list in List::ALL {
            for (slot, backend) in self.in_slots(list).enumerate() {
                let token = sticky.tokens[&backend];
                let value = Value::Data(tag(token));
                emit(Element { set: Set::StickySlots(list), key: tag(sticky.id).slot(slot), value });
                emit(Element::member(Set::StickyTokens(list), tag(sticky.id).tag(family, token)));
            }
        }
        for (&backend, &token) in &sticky.tokens {
            let value = Value::Data(Packed::default().socket(backend));
            emit(Element { set: Set::StickyBackends, key: tag(token), value });
            let mut keys = self.port.frontends.iter().map(|frontend| frontend.key);
            if keys.any(|key| key.port == backend.port() && key.address.is_none_or(|it| it == backend.ip())) {
                emit(Element::member(Set::StickyIdentities, tag(token).socket(backend)));
            }
        }
    }
}

/// Gives each backend of the sorted `list` one of the slots `0..list.len()`, moving as few as possible.
fn keep_slots(before: impl Iterator<Item = SocketAddr>, list: &[SocketAddr]) -> Box<[u32]> {
    let mut slots: Vec<Option<usize>> = before.take(list.len()).map(|it| list.binary_search(&it).ok()).collect();
    slots.resize(list.len(), None);
    let mut placed = vec![false; list.len()];
    slots.iter().flatten().for_each(|position| placed[*position] = true);
    let mut unplaced = (0..list.len()).filter(|position| !placed[*position]);
    slots.into_iter().filter_map(|slot| slot.or_else(|| unplaced.next())).map(|position| position as u32).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_backend_more_or_less_moves_at_most_one_slot() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut list: Vec<SocketAddr> = Vec::new();
        let mut before = Vec::new();
        for _ in 0..2000 {
            let backend = SocketAddr::from(([10, 0, 0, random.u8(..40)], 80));
            match list.binary_search(&backend) {
                Ok(position) => drop(list.remove(position)),
                Err(position) => list.insert(position, backend),
            }
            let slots = keep_slots(before.iter().copied(), &list);
            let after: Vec<_> = slots.iter().map(|position| list[*position as usize]).collect();

            assert!(before.iter().zip(&after).filter(|(old, new)| old != new).count() <= 1);
            let mut held = after.clone();
            held.sort();
            assert_eq!(held, list);
            before = after;
        }
    }
}
