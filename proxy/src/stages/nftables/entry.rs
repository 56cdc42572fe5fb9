//! The entry chains, each of which serves all frontends of one shape, and what their names tell.

use model::{Class, Host, List, PodMatch, Route, Routes};

use super::chains::{DROP, REFUSE, SharedChain, goto, jump};
use super::draw::Draw;
use super::sets::{KeyForm, Set};
use super::syntax::Field::*;
use super::syntax::Statement::*;
use super::syntax::{self, Lookup, Rule};
use super::{presence, sources, sticky_chains};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub form: KeyForm,
    /// The id of its list of source ranges, if it has one.
    pub sources: Option<u64>,
    pub sticky: bool,
    /// Whether each list has a listener of the relay, which goes before its backends.
    pub relayed: bool,
    pub routes: Routes,
    /// For each list that a route leads to.
    pub draws: [Draw; 2],
    /// What goes before those while the frontend has a budget.
    pub steered: [Option<Draw>; 2],
    /// The id of each list's [`StickyChain`], if it has one.
    pub sticky_chains: [Option<u64>; 2],
}

impl Shape {
    /// The chain that chooses a backend from `list`.
    pub fn chooser(&self, list: List, draw: Draw) -> SharedChain {
        if self.sticky { SharedChain::Recall(list, draw) } else { SharedChain::Pick(self.form, list, draw) }
    }

    pub fn draws(&self, list: List) -> impl Iterator<Item = Draw> + use<> {
        [self.draws[list as usize]].into_iter().chain(self.steered[list as usize])
    }

    pub fn name(&self) -> String {
        let mut name = self.form.name().to_owned();
        name.extend(self.sources.map(|id| format!("-from-{id:016x}")));
        name += if self.sticky { "-sticky" } else { "" };
        name += if self.relayed { "-relayed" } else { "" };
        for (class, route) in self.routes.cases() {
            let class = if class == Class::Outside { "any" } else { class.name() };
            name += &match route {
                Route::Forward { list, masquerade } => {
                    let suffix = if masquerade { "-masq" } else { "" };
                    let own = self.sticky_chains[list as usize].map(|id| format!("-{id:016x}")).unwrap_or_default();
                    let draws = String::from_iter(self.draws(list).map(Draw::name));
                    format!("/{class}-{}{draws}{suffix}{own}", list.name())
                }
                Route::Drop => format!("/{class}-drop"),
                Route::Reject => format!("/{class}-reject"),
                Route::RejectIfLocal => format!("/{class}-reject-if-local"),
            };
        }
        name
    }

    pub fn rules(&self, host: &Host) -> Vec<Rule> {
        let mut rules = Vec::from_iter(self.sources.map(|id| vec![jump(&sources::chain_name(id))]));
        for (class, route) in self.routes.cases() {
            let mut rule = match (class, &host.pods) {
                (Class::Pod, None) => continue,
                (Class::Pod, Some(PodMatch::Source(range))) => vec![Within(Source, *range)],
                (Class::Pod, Some(PodMatch::Interface(name))) => vec![Interface(name.clone())],
                (Class::Pod, Some(PodMatch::InterfacePrefix(prefix))) => vec![InterfacePrefix(prefix.clone())],
                (Class::Node, _) => vec![IsLocal(Source, true)],
                (Class::Outside, _) => vec![],
            };
            let counted = |test: &Rule, set| [test.clone(), vec![In(Lookup(self.form.key(), set))]].concat();
            match route {
                Route::Forward { list, masquerade } => {
                    if self.relayed {
                        let key = [self.form.key(), vec![Constant(presence::LISTENER_SLOT)]].concat();
                        let to_listener = Translate(Lookup(key, Set::Backends(self.form, list)));
                        rules.push([rule.clone(), vec![presence::HAS_TOKEN, to_listener]].concat());
                    }
                    let onward = |draw| {
                        let own = self.sticky_chains[list as usize].map(sticky_chains::name);
                        (masquerade.then_some(SetMark(host.masquerade_mark)).into_iter())
                            .chain(
                                self.sticky.then(|| Load(Source, Lookup(self.form.key(), Set::StickyPorts(self.form)))),
                            )
                            .chain([goto(&own.unwrap_or_else(|| self.chooser(list, draw).name()))])
                    };
                    if let Some(steered) = self.steered[list as usize] {
                        rules.push(
                            counted(&rule, Set::Budgets(self.form, list)).into_iter().chain(onward(steered)).collect(),
                        );
                    }
                    rule.extend(onward(self.draws[list as usize]));
                }
                Route::Drop => {
                    rules.push(counted(&rule, Set::Dropped(self.form)));
                    rule.push(DROP);
                }
                Route::Reject => {
                    rules.push(counted(&rule, Set::Rejected(self.form)));
                    rule.push(goto(REFUSE));
                }
                Route::RejectIfLocal => {
                    rules.push([rule.clone(), vec![IsLocal(Destination, true), goto(REFUSE)]].concat());
                    rule.push(Verdict(syntax::Verdict::Return));
                }
            }
            rules.push(rule);
        }
        rules.extend(self.sticky.then(|| vec![DROP]));
        rules
    }
}

/// What an entry chain's name says of the elements that go with its frontends.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reach {
    /// How many slots each list can have.
    pub slots: [u32; 2],
    /// How many steered rows either can have.
    pub steered: u32,
    pub sticky: bool,
    pub relayed: bool,
}

impl Reach {
    /// Undoes [`Shape::name`].
    pub fn of(entry_chain: &str) -> Self {
        /// Another program may have made the name up.
        const MAX_SLOTS: u32 = 1 << 20;
        let words = || entry_chain.split(['/', '-']);
        let has = |word| words().any(|it| it == word);
        let number =
            |word| words().filter_map(|it| it.strip_prefix(word)?.parse().ok()).max().unwrap_or(0).min(MAX_SLOTS);
        Self {
            slots: List::ALL.map(|list| number(list.name())),
            steered: number("steered"),
            sticky: has("sticky"),
            relayed: has("relayed"),
        }
    }
}
