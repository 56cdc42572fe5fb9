//! Finds out what on this node stops a probe's packets.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use model::Family;
use reports::explain::{Attempt, Outcome, Role};
use reports::table::some_of;

use super::{Origin, dial};
use crate::config::Variant;
use crate::inspect::rules::{End, Hook, Packet, Rules, Walk};
use crate::stages::nftables::{Kernel, Sighting, Traced, Tracer};

/// Each costs every packet on the node a few comparisons while the trace lasts.
const MAX_TRACED: usize = 32;
/// For the first packet and its reply.
const PATIENCE: Duration = Duration::from_millis(400);
pub const SENDING: &str = "a rule or a BPF program that forbids sending it";
pub const ROUTING: &str = "the routing decision (no route or neighbour, forwarding off, or rp_filter)";

pub async fn find(
    attempts: &mut [Attempt],
    origin: &Origin,
    rules: &Rules,
    notes: &mut Vec<String>,
    flows: &mut Vec<dial::Flow>,
) {
    let mut doubtful = Vec::from_iter(attempts.iter_mut().filter(|it| it.outcome != Outcome::Answered));
    doubtful.sort_by_key(|it| !it.has_failed());
    let open = |attempt: &Attempt| {
        let ([socket], family) =
            (dial::sockets(attempt.address, attempt.protocol).ok()?, Family::of(attempt.address.ip()));
        let client = (dial::source_towards(attempt.address)?, dial::bind(&socket, family).ok()?).into();
        Some((Traced { protocol: attempt.protocol, client }, socket))
    };
    let (mut chosen, mut ports) = (Vec::new(), BTreeSet::new());
    origin.within(|| {
        // The trace tells connections apart by their port alone.
        let mut distinct = |it: &Attempt| {
            std::iter::repeat_with(|| open(it)).take(4).flatten().find(|it| ports.insert(it.0.client.port()))
        };
        chosen.extend(doubtful.into_iter().take(MAX_TRACED).filter_map(|it| Some((distinct(it)?, it))));
    });
    if chosen.is_empty() {
        return;
    }
    let tracer = Tracer::start(&Vec::from_iter(chosen.iter().map(|((traced, _), _)| *traced)));
    // What no trace can follow shows in its rules' counters.
    let has_legacy = rules.tables.iter().any(|table| table.variant == Some(Variant::Legacy));
    let variants = if tracer.is_err() { &Variant::ALL[..] } else { &[Variant::Legacy][..usize::from(has_legacy)] };
    let before = Rules::read_iptables(variants).await;
    let dials = chosen.into_iter().map(async |((traced, socket), attempt)| {
        (dial::dial(socket, attempt.address, attempt.protocol, PATIENCE).await, traced, attempt)
    });
    let results = join_all(dials).await;
    let sightings = match tracer {
        Ok(tracer) => tracer.sightings(&Vec::from_iter(ports)).ok_or("the kernel lost some of it".into()),
        Err(error) => Err(format!("it needs Linux 5.13 and CAP_NET_ADMIN ({error})")),
    };
    if let Err(reason) = &sightings {
        notes.push(format!("There is no trace of the packets on this node, as {reason}."));
    }
    let counters = Counters { before, after: Rules::read_iptables(variants).await };
    for (dialled, traced, attempt) in results {
        flows.extend(dialled.leftover);
        let is_backend = attempt.role == Role::Backend;
        let packet = Packet {
            protocol: Some(attempt.protocol),
            destination: is_backend.then_some(attempt.address.ip()),
            port: is_backend.then_some(attempt.address.port()),
            is_from_node: !origin.is_a_pod(),
            is_translated: !is_backend,
            ..Packet::any(Family::of(traced.client.ip()))
        };
        match &sightings {
            _ if dialled.outcome == Outcome::Answered => attempt.passed_this_node = true,
            Ok(sightings) => {
                let [request, reply] = sightings.get(&traced.client.port()).cloned().unwrap_or_default();
                let has_passed = |hook: Hook| request == Some(Sighting::Leaving(hook as usize));
                attempt.passed_this_node |= has_passed(Hook::Postrouting) || has_passed(Hook::Input);
                let blame = |last, packet: &_| culprit(last, attempt.outcome, rules, &counters, packet);
                let of_reply = || blame(reply?, &Packet::any(Family::of(traced.client.ip())));
                attempt.dropped_by = request
                    .and_then(|last| blame(last, &packet))
                    .or_else(|| Some(format!("{}, on the way back", of_reply()?)))
                    .or(attempt.dropped_by.take());
            }
            // Another client's packets may have moved a counter, which is too little to make silence a failure.
            Err(_) if attempt.has_failed() => {
                let hooks = if origin.is_a_pod() { &[Hook::Prerouting, Hook::Forward][..] } else { &[Hook::Output] };
                let suspects = Vec::from_iter(hooks.iter().flat_map(|it| counters.risen(*it, &packet, true)));
                attempt.dropped_by = (!suspects.is_empty())
                    .then(|| format!("probably {}", some_of(suspects)))
                    .or(attempt.dropped_by.take());
            }
            Err(_) => {}
        }
    }
}

fn culprit(last: Sighting, outcome: Outcome, rules: &Rules, counters: &Counters, packet: &Packet) -> Option<String> {
    match last {
        Sighting::Dropped { family, table, chain, handle } => Some(name_rule(rules, family, &table, &chain, handle)),
        Sighting::Entering(hook) => Some(match &counters.risen(Hook::ALL[hook], packet, false)[..] {
            // Such a drop is silent. The one traced packet may meet it, but it is not why the others were refused.
            [] if outcome == Outcome::Refused => return None,
            [] => {
                format!(
                    "something other than a rule at the {:?} hook, such as conntrack, a queue or a missing route",
                    Hook::ALL[hook]
                )
            }
            [only] => only.clone(),
            several => format!("one of these: {}", some_of(several)),
        }),
        Sighting::Leaving(hook) => (hook == Hook::Prerouting as usize).then(|| ROUTING.into()),
    }
}

/// In the terms of the tool that wrote it.
fn name_rule(rules: &Rules, family: Option<Family>, name: &str, chain: &str, handle: Option<u64>) -> String {
    let is_it = |it: &&crate::inspect::rules::Table| {
        (it.family, &*it.name) == (family, name) && it.variant != Some(Variant::Legacy)
    };
    let known = rules.tables.iter().find(is_it).and_then(|table| {
        let Some(handle) = handle else { return Some(table.describe(chain, None)) };
        // iptables numbers a chain's rules from 1, and knows no handles.
        let number = match table.variant {
            Some(_) => {
                Kernel::open()
                    .ok()?
                    .rules(family?, name, Some(chain))
                    .ok()?
                    .iter()
                    .position(|it| it.handle == handle)? as u64
                    + 1
            }
            None => handle,
        };
        Some(table.describe(chain, Some(table.chains.get(chain)?.iter().find(|rule| rule.label.number == number)?)))
    });
    known.unwrap_or_else(|| {
        let rule = handle.map_or("the policy".into(), |handle| format!("the rule with handle {handle}"));
        format!(
            "{rule} of chain {chain} in table {} {name} (nftables)",
            family.map_or("inet", |it| it.pick("ip", "ip6"))
        )
    })
}

struct Counters {
    before: Rules,
    after: Rules,
}

impl Counters {
    /// The rules and policies behind a hook that have dropped something meanwhile, and that may match the packet.
    fn risen(&self, hook: Hook, packet: &Packet, is_in_doubt: bool) -> Vec<String> {
        let mut found = Vec::new();
        for ((table, base), (earlier, earlier_base)) in
            self.after.at(packet.family, hook).zip(self.before.at(packet.family, hook))
        {
            if is_in_doubt && Walk::new(table, base, packet).can_be(End::Refused).is_none() {
                continue;
            }
            for (chain, rule) in table.refusals_behind(base).into_iter().filter(|(_, rule)| rule.may_match(packet)) {
                let same =
                    earlier.chains.get(chain).into_iter().flatten().find(|it| it.label.number == rule.label.number);
                found.extend(
                    same.filter(|it| it.label.packets < rule.label.packets).map(|_| table.describe(chain, Some(rule))),
                );
            }
            found
                .extend((base.drops && earlier_base.packets < base.packets).then(|| table.describe(&base.chain, None)));
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_that_vanishes_explains_silence_and_no_refusal() {
        let (counters, packet) =
            (Counters { before: Rules::default(), after: Rules::default() }, Packet::any(Family::V6));
        let blame = |outcome| {
            culprit(Sighting::Entering(Hook::Postrouting as usize), outcome, &counters.after, &counters, &packet)
        };
        assert!(blame(Outcome::Silent).is_some_and(|it| it.contains("at the Postrouting hook")));
        assert_eq!(blame(Outcome::Refused), None);
    }
}
