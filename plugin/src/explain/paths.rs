//! Sets the nodes' probes beside each other. One node cannot tell a dead backend from a broken way to it, but two can.

use std::collections::{BTreeSet, HashSet};

use reports::explain::{Attempt, Cause, Explanation, Outcome, Role, Verdict};
use reports::table::some_of;

use super::objects::Objects;
use super::{Replies, reports};
use crate::agents::Answer;

/// What an agent says of a backend that it cannot reach.
const OF_BACKENDS: [Cause; 3] = [Cause::BackendRefuses, Cause::BackendUnreachable, Cause::BackendSilent];

fn backends(explanation: &Explanation) -> impl Iterator<Item = &Attempt> {
    explanation.probe.iter().flat_map(|it| &it.attempts).filter(|it| it.role == Role::Backend)
}

pub fn sharpen(replies: &mut Replies, witnesses: &Replies, objects: Option<&Objects>) {
    let all = reports(replies).chain(reports(witnesses)).flat_map(|(_, it)| backends(it));
    let answering =
        HashSet::<_>::from_iter(all.filter(|it| it.outcome == Outcome::Answered).map(|it| (it.address, it.protocol)));
    let alive = HashSet::<_>::from_iter(answering.iter().map(|(address, _)| address.ip()));
    for reply in replies {
        let Answer::Report(explanation) = &mut reply.answer else { continue };
        let failed = Vec::from_iter(backends(explanation).filter(|it| it.has_failed() && it.dropped_by.is_none()));
        // A UDP server seldom answers anybody, so there another port of the same pod speaks for the way.
        let is_cut_off = |it: &&Attempt| {
            it.answered == 0
                && (answering.contains(&(it.address, it.protocol))
                    || (it.protocol.name() == "udp"
                        && it.outcome == Outcome::Unroutable
                        && alive.contains(&it.address.ip())))
        };
        let cut_off = Vec::from_iter(failed.iter().copied().filter(is_cut_off));
        let verdict = (!cut_off.is_empty()).then(|| broken_way(explanation, &cut_off, objects));
        if cut_off.len() == failed.len() {
            explanation.faults.retain(|fault| !OF_BACKENDS.contains(&fault.cause));
        }
        let declared = objects.map(Objects::declared_ports).filter(|it| !it.is_empty());
        for (fault, declared) in
            explanation.faults.iter_mut().filter(|it| it.cause == Cause::BackendRefuses).zip(declared.iter().cycle())
        {
            fault.advice =
                format!("{}; the containers declare {}.", fault.advice.trim_end_matches('.'), some_of(declared));
        }
        // The agent has seen the cause itself.
        let is_known = explanation.faults.iter().any(|it| [Cause::NoRoute, Cause::ConntrackFull].contains(&it.cause));
        explanation.faults.extend(verdict.filter(|_| !is_known));
        explanation.conclude();
    }
}

fn broken_way(explanation: &Explanation, attempts: &[&Attempt], objects: Option<&Objects>) -> Verdict {
    let who = explanation.name_backends(attempts.iter().map(|it| it.address));
    let origin = explanation.probe.as_ref().map(|it| &*it.from).filter(|it| *it != "this node");
    let origin = origin.map_or("this node".into(), |client| format!("{client} on this node"));
    let pods = attempts.iter().filter_map(|it| it.names.pod.as_deref());
    let policies =
        BTreeSet::from_iter(pods.flat_map(|pod| objects.map(|it| it.policies_isolating(pod)).unwrap_or_default()));
    let hosts = some_of(BTreeSet::from_iter(attempts.iter().filter_map(|it| it.names.node.as_ref())));
    match attempts.iter().find_map(|it| it.default_gateway.as_ref()) {
        _ if !policies.is_empty() => Verdict::new(
            Cause::NetworkPolicy,
            format!("The NetworkPolicy {} probably keeps {origin} from {who}, which answers others", some_of(policies)),
            "Admit the client in that policy; a probe from a node is seldom admitted, so name a real client with --from",
        ),
        Some(gateway) => Verdict::new(
            Cause::NoRoute,
            format!(
                "This node has no route of its own to {who}, which answers others: the default route to {gateway} does not lead there"
            ),
            format!(
                "Check the CNI's agent on the node, or the cloud's route table, for the route to the pods of {hosts}"
            ),
        ),
        None => Verdict::new(
            Cause::PathBroken,
            format!("The way from {origin} to {who} is broken, as that answers others"),
            format!(
                "Check the firewall of {hosts} with kubectl fairlead doctor, and then the CNI's tunnel or routes and any cloud firewall"
            ),
        ),
    }
}
