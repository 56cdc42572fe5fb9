//! How one Service port lies in the table: the chains that it leads to, and its elements.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;

use model::{Family, Frontend, List, Pool, Relay, Route, ServicePort};

use super::chains::SharedChain;
use super::direct::{self, Steering};
use super::draw::{Draw, FIRST_STEERED_SLOT};
use super::entry::Shape;
use super::keys::{KeyForm, Keying};
use super::plain::Plain;
use super::presence::LISTENER_SLOT;
use super::sets::{Element, Packed, Set, Value};
use super::sticky_chains::{self, StickyChain};
use super::syntax::Verdict;
use super::{Options, sources};

pub struct Placement<'a> {
    /// Whose backends the slots hold.
    port: Cow<'a, ServicePort>,
    /// The same port with the relay's listeners for backends, if those go first.
    relayed: Option<ServicePort>,
    /// A port with affinity and without this has chains of its own.
    sticky: Option<&'a Sticky>,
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

    /// Keeps the numbers that the port and its backends had `before`.
    pub fn assign(&mut self, port: &ServicePort, before: Option<&Sticky>) -> Sticky {
        let id = self.claim(before.map(|sticky| sticky.id));
        let token = |backend| (backend, self.claim(before.and_then(|sticky| sticky.tokens.get(&backend).copied())));
        Sticky { id, tokens: port.pool.serving().map(token).collect() }
    }

    pub fn release(&mut self, sticky: &Sticky) {
        sticky.tokens.values().chain([&sticky.id]).for_each(|tag| _ = self.0.remove(tag));
    }
}

impl<'a> Placement<'a> {
    pub fn new(port: &'a ServicePort, relay: &Relay, sticky: Option<&'a Sticky>) -> Self {
        let (port, relayed) = match port.through_relay() {
            None => (Cow::Borrowed(port), None),
            Some(relayed) if relay.has_fallback => (Cow::Owned(port.past_relay()), Some(relayed)),
            Some(relayed) => (Cow::Owned(relayed), None),
        };
        Self { port, relayed, sticky }
    }

    /// The shared chains that the elements lead to, some more than once.
    pub fn chains(&self) -> impl Iterator<Item = SharedChain> {
        let of_frontends = self.port.frontends.iter().flat_map(|frontend| {
            let shape = self.shape(frontend);
            let choosers =
                frontend.routes.lists().flat_map(move |list| shape.draws(list).map(move |it| shape.chooser(list, it)));
            let own = List::ALL.into_iter().filter_map(|it| self.sticky_chain(frontend, it)).map(SharedChain::Sticky);
            let sources = frontend.allowed_sources.clone().map(SharedChain::Sources);
            choosers.chain(own).chain(sources).chain([SharedChain::Entry(shape)])
        });
        let remember = self.sticky.and(self.port.affinity_seconds).map(SharedChain::Remember);
        of_frontends.chain(remember).chain(Steering::of(&self.port).map(SharedChain::Direct))
    }

    pub fn plain(&self) -> Option<Plain> {
        self.port.cluster_frontend().and_then(|frontend| Plain::of(frontend, &self.shape(frontend)))
    }

    pub fn elements(&self, options: Options, emit: &mut impl FnMut(Element)) {
        self.elements_beside(None, options, emit);
    }

    /// Leaves out the backends that `other` has in the same slots. With the two swapped, it leaves out the same.
    pub fn elements_beside(&self, other: Option<&Self>, options: Options, emit: &mut impl FnMut(Element)) {
        let other = other.filter(|it| it.sticky.is_none()).map(|it| &*it.port);
        for (index, frontend) in self.port.frontends.iter().enumerate() {
            let twin = other.and_then(|it| Some((it.frontends.get(index)?, &it.pool)));
            self.frontend_elements(frontend, twin.filter(|(it, _)| it.key == frontend.key), emit);
            if options.counts {
                let (form, has) =
                    (KeyForm::of(&frontend.key), |route| frontend.routes.cases().any(|(_, it)| it == route));
                let sets = [
                    (Set::Rejected(form), has(Route::Reject)),
                    (Set::Dropped(form), has(Route::Drop) || (frontend.allowed_sources.is_some() && !form.is_range())),
                ];
                sets.into_iter()
                    .filter(|(_, happens)| *happens)
                    .for_each(|(set, _)| emit(Element::member(set, Packed::frontend(&frontend.key))));
            }
        }
        if let (Some(sticky), Some(seconds)) = (&self.sticky, self.port.affinity_seconds) {
            self.sticky_elements(sticky, seconds, emit);
        }
        direct::elements(&self.port, emit);
    }

    fn shape(&self, frontend: &Frontend) -> Shape {
        let (pool, is_used) = (&self.port.pool, |list: &List| frontend.routes.forwards_to(*list));
        // The relay counts for itself, and the rules stand in for it only while nothing counts.
        let steered = |list| pool.steered_count(list).filter(|_| self.port.listeners.is_none());
        Shape {
            keying: Keying::of(&frontend.key),
            sources: frontend.allowed_sources.as_deref().map(sources::id),
            sticky: self.sticky.is_some(),
            relayed: self.relayed.is_some(),
            routes: frontend.routes,
            draws: List::ALL.map(|list| if is_used(&list) { Draw::of(pool, list) } else { Draw::Random(0) }),
            steered: List::ALL.map(|list| Some(Draw::Steered(steered(Some(list).filter(is_used)?)? as u32))),
            sticky_chains: List::ALL.map(|list| self.sticky_chain(frontend, list).map(|chain| chain.id())),
            direct: self.port.direct_at(frontend).and_then(|it| Some((Steering::of(&self.port)?, it.is_draining))),
        }
    }

    fn sticky_chain(&self, frontend: &Frontend, list: List) -> Option<StickyChain> {
        let seconds =
            self.port.affinity_seconds.filter(|_| self.sticky.is_none() && frontend.routes.forwards_to(list))?;
        let (pool, token) = (&self.port.pool, |backend| sticky_chains::token(&self.port, backend));
        let mut weights = BTreeMap::from_iter(pool.weights(list));
        let backend = |(slot, it)| {
            Some(sticky_chains::Backend { slot: slot as u32, weight: weights.remove(&it)?, token: token(it) })
        };
        // A client that two backends remember must get the same one at every port.
        let mut backends = Vec::from_iter(pool.slots(list).filter_map(backend));
        backends.sort_unstable_by_key(|it| it.token);
        Some(StickyChain { keying: Keying::of(&frontend.key), list, seconds, backends: backends.into() })
    }

    fn frontend_elements(&self, frontend: &Frontend, twin: Option<(&Frontend, &Pool)>, emit: &mut impl FnMut(Element)) {
        let (form, key) = (KeyForm::of(&frontend.key), Packed::frontend(&frontend.key));
        let shape = self.shape(frontend);
        emit(match Plain::of(frontend, &shape) {
            Some(plain) => Element::member(Set::Plain(plain), key),
            None => Element { set: Set::Frontends(form), key, value: Value::Verdict(Verdict::Goto(shape.name())) },
        });

        let backend = |list, slot, backend: SocketAddr| {
            let address = Packed::default().address(backend.ip());
            let value = Value::Data(if form.is_range() { address } else { address.port(backend.port()) });
            Element { set: Set::Backends(form, list), key: key.slot(slot), value }
        };
        for list in frontend.routes.lists() {
            let listener = self.relayed.iter().flat_map(|relayed| relayed.pool.sorted(list));
            listener.for_each(|listener| emit(backend(list, LISTENER_SLOT as usize, listener)));
            if let Some((budget, _)) = self.port.pool.steering(list) {
                emit(Element { set: Set::Budgets(form, list), key, value: Value::Budget(budget) });
            }
        }
        if let Some(sticky) = &self.sticky {
            let id = Packed::default().tag(Family::of(self.port.cluster_ip), sticky.id);
            return emit(Element { set: Set::StickyPorts(form), key, value: Value::Data(id) });
        }
        for list in frontend.routes.lists() {
            let pool = twin.filter(|(it, _)| it.routes.forwards_to(list)).map(|(_, pool)| pool);
            let differs = |&(slot, address): &_| pool.is_none_or(|pool| pool.in_slot(list, slot) != Some(address));
            self.slots(list).filter(differs).for_each(|(slot, address)| emit(backend(list, slot, address)));
        }
    }

    /// With the steered rows.
    fn slots(&self, list: List) -> impl Iterator<Item = (usize, SocketAddr)> {
        let steered = self.port.pool.steering(list).into_iter().flat_map(|(_, rows)| rows);
        self.port.pool.slots(list).chain((FIRST_STEERED_SLOT as usize..).zip(steered))
    }

    fn sticky_elements(&self, sticky: &Sticky, seconds: u32, emit: &mut impl FnMut(Element)) {
        let family = Family::of(self.port.cluster_ip);
        let tag = |tag| Packed::default().tag(family, tag);
        let remember = Value::Verdict(Verdict::Jump(SharedChain::Remember(seconds).name()));
        emit(Element { set: Set::StickyTimeouts, key: tag(sticky.id), value: remember });
        for list in List::ALL {
            for (slot, backend) in self.slots(list) {
                let value = Value::Data(tag(sticky.tokens[&backend]));
                emit(Element { set: Set::StickySlots(list), key: tag(sticky.id).slot(slot), value });
            }
            for backend in self.port.pool.sorted(list) {
                emit(Element::member(Set::StickyTokens(list), tag(sticky.id).tag(family, sticky.tokens[&backend])));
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
