//! The verdicts that follow from a probe.

use std::collections::{BTreeMap, BTreeSet};

use reports::explain::{Attempt, Cause, Explanation, Outcome, Role, Verdict};
use reports::table::some_of;

use super::blame::ROUTING;

pub fn add(explanation: &mut Explanation, attempts: &[Attempt]) {
    let has_bad_backend = |it: &Attempt| {
        attempts.iter().any(|other| {
            (other.role, other.protocol, other.address.is_ipv4()) == (Role::Backend, it.protocol, it.address.is_ipv4())
                && other.has_failed()
        })
    };
    let mut groups = BTreeMap::<_, Vec<&Attempt>>::new();
    // Past the number that is traced, those of which nothing is known most likely share the fate of the others.
    let is_blamed = attempts.iter().any(|it| it.dropped_by.is_some());
    let is_implied = |it: &Attempt| {
        // A frontend fails with its backends.
        it.dropped_by.is_none()
            && ((is_blamed && !it.passed_this_node) || (it.role == Role::Frontend && has_bad_backend(it)))
    };
    for it in attempts.iter().filter(|it| it.has_failed() && !is_implied(it)) {
        let outcome = it.dropped_by.is_none().then_some(it.outcome);
        groups.entry((it.dropped_by.as_deref(), outcome, it.role)).or_default().push(it);
    }
    for ((culprit, outcome, role), group) in groups {
        let is_told = |culprit: &str| explanation.faults.iter().any(|fault| fault.summary.contains(culprit));
        let who = match role {
            Role::Backend => explanation.name_backends(group.iter().map(|it| it.address)),
            Role::Frontend => some_of(group.iter().map(|it| format!("{}/{}", it.address, it.protocol))),
        };
        let subject = explanation.subject().unwrap_or_default();
        let fault = match (culprit, outcome.unwrap_or(Outcome::Silent)) {
            (Some(culprit), _) if is_told(culprit) => continue,
            (Some(culprit), _) if culprit.contains(" of chain ") => Verdict::new(
                Cause::Firewall,
                format!("A firewall on this node drops the probe to {who}: {culprit}"),
                "Change that rule, or accept the traffic before it; if a NetworkPolicy has made it, change the policy",
            ),
            (Some(culprit), _) => Verdict::new(
                Cause::DroppedOnNode,
                format!("This node drops the probe to {who}, in {culprit}"),
                if culprit.starts_with(ROUTING) {
                    "Check its routes and settings with ip route get and fairlead doctor"
                } else {
                    "Run fairlead doctor there, and read the kernel's log"
                },
            ),
            (None, outcome) if role == Role::Frontend => Verdict::new(
                Cause::FrontendFails,
                format!("From this node the backends of {subject} do not fail, but {who} is {}", outcome.name()),
                "Run fairlead doctor there, which finds other programs' rules that take the address or undo the masquerade",
            ),
            (None, Outcome::Refused) => refusal(attempts, &group, &subject, &who),
            (None, Outcome::Unroutable) if explanation.faults.iter().any(|it| it.cause == Cause::NoRoute) => continue,
            (None, Outcome::Unroutable) => Verdict::new(
                Cause::BackendUnreachable,
                format!("The network reports {who} as unreachable"),
                "Check that the pod exists, and the routes and firewalls between the nodes",
            ),
            (None, _) => Verdict::new(
                Cause::BackendSilent,
                format!("Connections to {subject} hang when they go to {who}, where the probe got no answer"),
                "Look at that pod; if it is well, a NetworkPolicy or the network on the way drops the packets",
            ),
        };
        explanation.add(fault);
    }
}

fn refusal(attempts: &[Attempt], group: &[&Attempt], subject: &str, who: &str) -> Verdict {
    let port = |it: &Attempt| (it.address.port(), it.protocol);
    let ports = BTreeSet::from_iter(group.iter().map(|it| port(it)));
    let mut peers = attempts.iter().filter(|it| it.role == Role::Backend && ports.contains(&port(it)));
    let named = some_of(ports.iter().map(|(number, protocol)| format!("{number}/{protocol}")));
    if peers.all(|it| it.outcome == Outcome::Refused) {
        Verdict::new(
            Cause::BackendRefuses,
            format!("Nothing listens on port {named} behind {subject}: it is refused by {who}"),
            "Set targetPort to the port that the container listens on, on more than localhost; a NetworkPolicy may also reject the probe",
        )
    } else {
        Verdict::new(
            Cause::BackendRefuses,
            format!("Some connections to {subject} fail, as port {named} is refused by {who}"),
            "Check that the pod listens on that address, and give it a readiness probe that fails when it does not",
        )
    }
}
