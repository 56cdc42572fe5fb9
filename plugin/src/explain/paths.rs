//! Sets the nodes' probes beside each other. One node cannot tell a dead backend from a broken way to it, but two can.

use std::collections::{BTreeSet, HashSet};

use reports::explain::{Attempt, Cause, Explanation, Outcome, Role, Verdict};
use reports::table::some_of;

use super::objects::Objects;
use super::{Replies, reports};
use crate::agents::Answer;

/// What an agent says of a backend that it cannot reach.
const OF_BACKENDS: [Cause; 3] = [Cause::BackendRefuses, Cause::BackendUnreachable, Cause::BackendSilent];
/// What a node can do to the others' connections too.
pub const OF_PASSAGE: [Cause; 3] = [Cause::ConntrackFull, Cause::ForwardingOff, Cause::Firewall];

fn backends(explanation: &Explanation) -> impl Iterator<Item = &Attempt> {
    explanation.probe.iter().flat_map(|it| &it.attempts).filter(|it| it.role == Role::Backend)
}

pub fn sharpen(replies: &mut Replies, witnesses: &Replies, objects: Option<&Objects>) {
    let all = reports(replies).chain(reports(witnesses)).flat_map(|(_, it)| backends(it));
    let answering =
        HashSet::<_>::from_iter(all.filter(|it| it.outcome == Outcome::Answered).map(|it| (it.address, it.protocol)));
    let alive = HashSet::<_>::from_iter(answering.iter().map(|(address, _)| address.ip()));
    let all = || reports(replies).chain(reports(witnesses));
    // In some clouds the default route is the right way to other nodes' pods.
    let expects_routes = all().flat_map(|(_, it)| backends(it)).any(|it| it.gateway.is_some() && !it.by_default_route);
    let blocks = |it: &Explanation| it.faults.iter().any(|fault| OF_PASSAGE.contains(&fault.cause));
    let blocked = HashSet::<_>::from_iter(all().filter(|(_, it)| blocks(it)).map(|(node, _)| node.to_owned()));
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
        // The backend's own node may have named the cause.
        let is_explained = |it: &&Attempt| it.names.node.as_ref().is_some_and(|node| blocked.contains(node));
        let (explained, others): (Vec<_>, Vec<_>) = cut_off.iter().copied().partition(is_explained);
        let verdict = match (&others[..], &explained[..]) {
            ([], []) => None,
            ([], _) => {
                let who = explanation.name_backends(explained.iter().map(|it| it.address));
                let advice = "Mend the fault that was found at that end first";
                Some(Verdict::new(Cause::PathBroken, format!("This node does not reach {who}"), advice))
            }
            _ => Some(broken_way(explanation, &others, objects, expects_routes)),
        };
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

fn broken_way(
    explanation: &Explanation,
    attempts: &[&Attempt],
    objects: Option<&Objects>,
    expects_routes: bool,
) -> Verdict {
    let who = explanation.name_backends(attempts.iter().map(|it| it.address));
    let origin = explanation.probe.as_ref().map(|it| &*it.from).filter(|it| *it != "this node");
    let origin = origin.map_or("this node".into(), |client| format!("{client} on this node"));
    let pods = attempts.iter().filter_map(|it| it.names.pod.as_deref());
    let policies =
        BTreeSet::from_iter(pods.flat_map(|pod| objects.map(|it| it.policies_isolating(pod)).unwrap_or_default()));
    let hosts = BTreeSet::from_iter(attempts.iter().filter_map(|it| it.names.node.as_ref()));
    let hosts = if hosts.is_empty() { "the far end".into() } else { some_of(hosts) };
    match attempts.iter().filter(|it| it.by_default_route && expects_routes).find_map(|it| it.gateway) {
        Some(gateway) => Verdict::new(
            Cause::NoRoute,
            format!(
                "This node has no route of its own to {who}, and its default route by {gateway} does not lead there"
            ),
            format!("Check the CNI's agent on the node, which keeps the route to {hosts}"),
        ),
        None if !policies.is_empty() => Verdict::new(
            Cause::NetworkPolicy,
            format!(
                "The NetworkPolicy {} probably keeps {origin} from {who}, as others get an answer",
                some_of(policies)
            ),
            "If the client should get in, admit it in that policy; a node is seldom admitted, so name a real client with --from",
        ),
        None => Verdict::new(
            Cause::PathBroken,
            format!("The way from {origin} to {who} is broken, as others get an answer"),
            format!("Check the firewall at {hosts}, the CNI's tunnel or routes, and any cloud firewall or route table"),
        ),
    }
}
