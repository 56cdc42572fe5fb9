//! The table's chains. Their number depends on the kinds of frontend, the lists of source ranges, the port ranges and
//! the ports with direct return, not on the other Services.

use std::sync::Arc;

use ebpf::edge::Ports;
use model::{Audience, Family, Host, List, NodePortAddresses, PodMatch, SourceRanges};

use super::direct::{self, Steering};
use super::draw::{Draw, RANDOM_DRAWS};
use super::entry::Shape;
use super::keys::{KeyForm, Keying};
use super::sets::{Element, Packed, Set};
use super::sticky_chains::{self, StickyChain};
use super::syntax::Field::*;
use super::syntax::Statement::{self, *};
use super::syntax::{self, Chain, Field, HookPoint, Lookup, Rule, address_offsets};
use super::{Options, gate, pings, plain, sources, tags};

/// An empty chain that names the version of the table's layout.
pub const LAYOUT_MARKER: &str = "layout-7";
/// The layouts that are brought up to date in place. The first has other hooks, and other types of keys.
pub const KNOWN_LAYOUTS: [&str; 7] =
    [LAYOUT_MARKER, "layout-6", "layout-5", "layout-4", "layout-3", "layout-2", "layout-1"];

// The first NAT binding skips later chains. Other programs, and kube-proxy, translate at -100 and at 100.
const GATED_DNAT_PRIORITY: i32 = -101;
const DNAT_PRIORITY: i32 = -99;
const SNAT_PRIORITY: i32 = 101;
/// All nat chains run together at 100, whatever their order among themselves.
const AFTER_SNAT_PRIORITY: i32 = 101;

/// Where the usual range of NodePorts ends.
const ABOVE_NODE_PORTS: u16 = 32_768;

const SERVICES: &str = "services";
pub const REFUSE: &str = "refuse";
const MASQUERADE: &str = "masquerade-beside-edge";
const STICKY_DELIVER: &str = "sticky-deliver";

/// A chain that exists while some frontend needs it. All frontends of one kind share it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum SharedChain {
    /// Tells the source's class, marks for masquerade, and goes on to a list.
    Entry(Shape),
    /// Drops whoever is not in this list.
    Sources(Arc<SourceRanges>),
    /// Draws a backend.
    Pick(Keying, List, Draw),
    /// Finds the client's remembered backend, or draws one.
    Recall(List, Draw),
    /// Records the client's backend for this many seconds.
    Remember(u32),
    /// Does the work of the last two for one list, where rules may not write to packets.
    Sticky(StickyChain),
    /// Sends on what belongs to another node.
    Direct(Steering),
    /// Answers these clients' pings.
    Ping(Audience),
}

impl SharedChain {
    pub fn name(&self) -> String {
        match self {
            Self::Entry(shape) => shape.name(),
            Self::Sources(list) => sources::chain_name(sources::id(list)),
            Self::Pick(keying, list, draw) => format!("pick/{}-{}{}", keying.name(), list.name(), draw.name()),
            Self::Recall(list, draw) => format!("recall/{}{}", list.name(), draw.name()),
            Self::Remember(seconds) => format!("remember/{seconds}s"),
            Self::Sticky(chain) => sticky_chains::name(chain.id()),
            Self::Direct(steering) => steering.name(),
            Self::Ping(audience) => pings::chain_name(audience),
        }
    }

    /// Those of all its [`Self::chains`].
    pub fn names(&self) -> Vec<String> {
        match self {
            Self::Direct(steering) => steering.chain_names().into(),
            _ => [self.name()].into_iter().chain(self.draw_name()).collect(),
        }
    }

    fn draw_name(&self) -> Option<String> {
        matches!(self, Self::Pick(.., Draw::Random(2..)) | Self::Recall(_, Draw::Random(2..)))
            .then(|| self.name() + "/draw")
    }

    /// The sets that its rules name and that not every table has.
    pub fn optional_sets(&self) -> Vec<Set> {
        match self {
            Self::Entry(shape) if shape.keying.form.is_range() => Set::of_form(shape.keying.form).into(),
            Self::Entry(Shape { keying, steered, .. }) => {
                let lists = List::ALL.into_iter().filter(|list| steered[*list as usize].is_some());
                lists.map(|list| Set::Budgets(keying.form, list)).collect()
            }
            Self::Sticky(_) => vec![Set::Clients],
            _ => Vec::new(),
        }
    }

    pub fn chains(&self, host: &Host, options: Options) -> Vec<Chain> {
        let rules = match *self {
            Self::Entry(shape) => shape.rules(host),
            Self::Sources(ref list) => sources::rules(list),
            Self::Pick(keying, list, draw) => {
                let backends = Set::Backends(keying.form, list);
                let translate = |slot| Translate(Lookup([keying.key(), vec![slot]].concat(), backends));
                let tagged = options
                    .edge_ports
                    .filter(|_| matches!(draw, Draw::Random(_)) && !keying.form.is_range())
                    .map(|_| vec![PriorityIs(0xffff_0000, tags::MAJOR), translate(TaggedSlot)]);
                return self.drawing(Vec::from_iter(tagged), draw, |slot| vec![translate(slot)]);
            }
            Self::Recall(list, draw) => {
                let load = |slot| Load(Destination, Lookup(vec![Source, slot], Set::StickySlots(list)));
                return self.drawing(recall(host.family, list), draw, |slot| vec![load(slot), goto(STICKY_DELIVER)]);
            }
            Self::Remember(seconds) => vec![vec![Update(affinity(host.family), Some(Destination), seconds)]],
            Self::Sticky(ref chain) => chain.rules(host.family),
            Self::Ping(ref audience) => pings::rules(audience),
            Self::Direct(steering) => return steering.chains(),
        };
        vec![Chain::plain(&self.name(), rules)]
    }

    /// Draws until a slot is full. A packet that straddles a commit may find none, and must not leave untranslated.
    ///
    /// The kernel walks a whole map for each new rule that names it, so random draws share one rule, in a chain of its own.
    fn drawing(&self, mut rules: Vec<Rule>, draw: Draw, attempt: impl Fn(Field) -> Rule) -> Vec<Chain> {
        let shared = match draw {
            Draw::Random(slots) => self.draw_name().map(|name| Chain::plain(&name, vec![attempt(Slot(slots))])),
            _ => None,
        };
        rules.extend(shared.iter().flat_map(|chain| vec![vec![jump(&chain.name)]; RANDOM_DRAWS]));
        rules.extend(draw.single_tries().into_iter().chain([Slot(1)]).map(attempt));
        rules.push(vec![DROP]);
        shared.into_iter().chain([Chain::plain(&self.name(), rules)]).collect()
    }
}

// `nft` cannot feed one map's result to another lookup, so affinity borrows the packet's two addresses: the source
// carries the port's id and the destination a backend's token. `sticky_deliver` puts the source back from conntrack
// and DNAT overwrites the destination. Ports are never written, which keeps SCTP's checksum valid.

fn affinity(family: Family) -> Lookup {
    Lookup(Set::Affinity.key(family), Set::Affinity)
}

fn recall(family: Family, list: List) -> Vec<Rule> {
    let remembered = Load(Destination, affinity(family));
    let live = Lookup(vec![Source, Destination], Set::StickyTokens(list));
    vec![
        vec![remembered.clone(), In(live.clone()), goto(STICKY_DELIVER)],
        // An update would keep the old token.
        vec![remembered, NotIn(live), Delete(affinity(family), Some(Destination))],
    ]
}

pub fn sticky_deliver() -> Chain {
    // When the backend is the dialled destination, DNAT rewrites nothing and would leave the token in the packet.
    let is_identity = In(Lookup(vec![Destination, OriginalDestination, Port], Set::StickyIdentities));
    let mut rules = vec![
        vec![Dispatch(Lookup(vec![Source], Set::StickyTimeouts))],
        vec![Copy(Source, OriginalSource)],
        vec![is_identity, Copy(Destination, OriginalDestination), TranslateToItself],
    ];
    // `nft` loads a translation of ports only after a match on the protocol.
    let deliver = |protocol| vec![ProtocolIs(protocol), Translate(Lookup(vec![Destination], Set::StickyBackends))];
    rules.extend(model::Protocol::ALL.map(deliver));
    rules.push(vec![DROP]);
    Chain::plain(STICKY_DELIVER, rules)
}

/// The chains that are always there. `ranges` are the protocols that have port ranges.
pub fn fixed(
    host: &Host,
    Options { relay, edge_ports, direct, .. }: Options,
    ranges: &[model::Protocol],
) -> Vec<Chain> {
    let mark = host.masquerade_mark;
    // The relay marks its own connections, or a backend that is also a frontend would lead back to it.
    let from_relay = relay.then(|| vec![HasMark(mark), RETURN]);
    let gated = || vec![[gate::take_token(), vec![goto(SERVICES)]].concat()];
    // A neighbour may have a use for an address or a port that no Service has, so those wait for the later hook.
    let arriving = [vec![vec![jump(SERVICES)]], unused_addresses(host, Some(IsLocal(Destination, false)))].concat();
    let leaving =
        from_relay.iter().cloned().chain([vec![jump(SERVICES)]]).chain(unused_addresses(host, None)).collect();
    let gated_from_relay = from_relay.map(|rule| [&rule[..1], &gate::take_token(), &rule[1..]].concat());
    let masquerade = if edge_ports.is_some() { goto(MASQUERADE) } else { Masquerade };
    // Whoever sets the bit gets masquerade, as from kube-proxy. But only a translated flow loses the bit: on any other
    // it may be part of a neighbour's mark.
    let masquerade = vec![
        vec![HasMark(mark), IsTranslated(true), ClearMark(mark), masquerade.clone()],
        vec![HasMark(mark), masquerade.clone()],
        hairpin(host, masquerade),
    ];
    // If another program masqueraded first, the mark is still set, and a tunnel would copy it to its outer packet.
    let mut unmark = vec![vec![HasMark(mark), IsFirst, IsTranslated(true), ClearMark(mark)]];
    if relay || host.relayed_node_ports.is_some() {
        unmark.push(vec![MarkIs(mark), IsLocal(Source, true), ClearMark(mark)]);
    }
    let probes = direct.and_then(|_| direct::keep_token_for_probes(host));
    let mut chains = vec![
        Chain::plain(LAYOUT_MARKER, vec![]),
        Chain::hooked(
            "nat-prerouting-first",
            true,
            HookPoint::Prerouting,
            GATED_DNAT_PRIORITY,
            probes.into_iter().chain(gated()).collect(),
        ),
        Chain::hooked(
            "nat-output-first",
            true,
            HookPoint::Output,
            GATED_DNAT_PRIORITY,
            gated_from_relay.into_iter().chain(gated()).collect(),
        ),
        Chain::hooked("nat-prerouting", true, HookPoint::Prerouting, DNAT_PRIORITY, arriving),
        Chain::hooked("nat-output", true, HookPoint::Output, DNAT_PRIORITY, leaving),
        Chain::hooked("nat-masquerade", true, HookPoint::Postrouting, SNAT_PRIORITY, masquerade),
        Chain::hooked("clear-mark", false, HookPoint::Postrouting, AFTER_SNAT_PRIORITY, unmark),
        services(host, ranges),
        Chain::plain(REFUSE, vec![vec![ProtocolIs(model::Protocol::Tcp), Reset], vec![Unreachable]]),
    ];
    chains.extend(pings::fixed_chains(host));
    chains.extend(edge_ports.map(masquerade_beside));
    chains.extend(direct.into_iter().flat_map(|options| direct::hooked_chains(host, options)));
    if relay {
        let direct =
            vec![IsTranslated(false), IsOriginal, In(Lookup(KeyForm::Address.key(), Set::RelayPorts)), goto(REFUSE)];
        chains.push(Chain::hooked("guard-relay", false, HookPoint::Input, 0, vec![direct]));
    }
    chains
}

/// Keeps out of the edge path's source ports. A client on a privileged port gets another such port, as it always does.
fn masquerade_beside(edge: Ports) -> Chain {
    let (first, last) = edge.largest_rest();
    // The edge path would take a reply to a UDP NodePort's number for a new flow.
    let for_udp = if last > ABOVE_NODE_PORTS + 4096 { first.max(ABOVE_NODE_PORTS) } else { first };
    let within =
        |protocol, first| vec![ProtocolIs(protocol), SourcePortFrom(Ports::LOWEST), MasqueradeWithin(first, last)];
    Chain::plain(
        MASQUERADE,
        vec![within(model::Protocol::Tcp, first), within(model::Protocol::Udp, for_udp), vec![Masquerade]],
    )
}

/// The elements that go with [`fixed`].
pub fn fixed_elements(host: &Host) -> impl Iterator<Item = Element> {
    let addresses = match &host.node_ports {
        NodePortAddresses::Only(addresses) => &addresses[..],
        NodePortAddresses::EveryLocal => &[],
    };
    let pairs =
        (0..=u8::MAX).map(|byte| Element::member(Set::EqualBytes, Packed::default().bytes(&[byte]).bytes(&[byte])));
    pairs.chain(addresses.iter().map(|address| Element::address(Set::NodePortAddresses, *address)))
}

pub fn dispatch(family: Family, form: KeyForm) -> Statement {
    Dispatch(Lookup(Set::Frontends(form).key(family), Set::Frontends(form)))
}

pub fn services(host: &Host, ranges: &[model::Protocol]) -> Chain {
    let dispatch = |form| dispatch(host.family, form);
    let mut node_ports = match host.node_ports {
        NodePortAddresses::EveryLocal => {
            vec![NotWithin(Destination, host.family.loopback()), IsLocal(Destination, true)]
        }
        NodePortAddresses::Only(_) => vec![In(Lookup(vec![Destination], Set::NodePortAddresses))],
    };
    node_ports.push(dispatch(KeyForm::NodePort));
    let at_cluster_ip = vec![In(Lookup(vec![Destination], Set::ClusterIps)), jump(plain::CHAIN)];
    let mut rules = vec![at_cluster_ip, vec![dispatch(KeyForm::Address)], node_ports];
    rules.extend(ranges.iter().map(|it| vec![ProtocolIs(*it), dispatch(KeyForm::Range(*it))]));
    rules.extend(pings::entry(host));
    Chain::plain(SERVICES, rules)
}

fn unused_addresses(host: &Host, condition: Option<Statement>) -> Vec<Rule> {
    let live = host.rejects_unused_ports.then(|| (In(Lookup(vec![Destination], Set::ClusterIps)), goto(REFUSE)));
    let unallocated = host.dropped_ranges.iter().map(|range| (Within(Destination, *range), DROP));
    let rule = |(test, verdict)| [Some(test), condition.clone(), Some(verdict)].into_iter().flatten().collect();
    live.into_iter().chain(unallocated).map(rule).collect()
}

/// Masquerades a client that was sent to itself. No rule can compare two fields, but one set of equal pairs can,
/// a byte at a time; that spares an element per endpoint. The last byte goes first, as it nearly always differs.
fn hairpin(host: &Host, masquerade: Statement) -> Rule {
    let (source, destination) = address_offsets(host.family);
    let equal =
        |index| In(Lookup(vec![Field::byte(source + index), Field::byte(destination + index)], Set::EqualBytes));
    let bytes = (0..Source.len(host.family)).rev().map(equal);
    [IsTranslated(true)].into_iter().chain(bytes).chain([IsLocal(Source, false), masquerade]).collect()
}

/// `None` where pods cannot be told apart.
pub fn from_pod(host: &Host) -> Option<Statement> {
    Some(match host.pods.clone()? {
        PodMatch::Source(range) => Within(Source, range),
        PodMatch::Interface(name) => Interface(name),
        PodMatch::InterfacePrefix(prefix) => InterfacePrefix(prefix),
    })
}

pub const DROP: Statement = Verdict(syntax::Verdict::Drop);
pub const RETURN: Statement = Verdict(syntax::Verdict::Return);

pub fn jump(chain: &str) -> Statement {
    Verdict(syntax::Verdict::Jump(chain.into()))
}

pub fn goto(chain: &str) -> Statement {
    Verdict(syntax::Verdict::Goto(chain.into()))
}
