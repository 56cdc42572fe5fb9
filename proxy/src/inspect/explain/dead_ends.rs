//! The verdicts that follow from the agent's own state: frontends that forward nothing, and a plan that may be old.

use std::collections::BTreeSet;
use std::time::Instant;

use model::{Frontend, Kind};
use reports::explain::{Action, Cause, Endpoint, Finding, Verdict};
use reports::status::BEHIND_SECONDS;
use reports::table::some_of;

use super::plan::Client;
use crate::view::View;

/// What puts every other answer in doubt.
pub fn of_agent(view: &View) -> Vec<Verdict> {
    let watches = view.freshness.staleness().into_iter();
    let stale = watches.filter(|(kind, _)| [Kind::Service, Kind::EndpointSlice].contains(kind)).map(|it| it.1).max();
    let stale = stale.filter(|it| it.as_secs_f64() >= BEHIND_SECONDS).map(|age| {
        Verdict::new(
            Cause::StaleAgent,
            format!("The agent on this node lost the API server {} s ago, so its rules may be stale", age.as_secs()),
            "Read the agent's log for the reason, and check the way from the node to the API server",
        )
    });
    let stuck =
        (!view.health.is_healthy(Instant::now())).then(|| "changes have waited for twice the sync period".into());
    let unready = view.health.why_not_ready().or(stuck).map(|reason| {
        Verdict::new(
            Cause::AgentNotReady,
            format!("The agent's plan may not be what decides on this node: {reason}"),
            "Run fairlead status and fairlead doctor there",
        )
    });
    stale.into_iter().chain(unready).collect()
}

/// For a frontend none of whose ways forwards.
pub fn of_frontend(frontend: &Frontend, finding: &Finding, client: Option<&Client>, endpoints: &[Endpoint]) -> Verdict {
    let (entry, way) = (&finding.entry, &finding.ways[0]);
    let service = &entry.service;
    if way.from == ["any"] {
        return Verdict::new(
            Cause::NodePortNotServed,
            format!(
                "This node does not serve the NodePort {} on that {} address",
                entry.place.port, entry.place.family
            ),
            "Dial the Node's own address, or add this one to --nodeport-addresses",
        );
    }
    if let Some((address, ..)) = client.filter(|it| !frontend.admits(it.0)) {
        let ranges = some_of(finding.allowed_sources.iter().flatten());
        return Verdict::new(
            Cause::OutsideSourceRanges,
            format!(
                "This node drops {address} at the load balancer of {service}, as it is outside the source ranges ({ranges})"
            ),
            "Add the client to spec.loadBalancerSourceRanges, with the address that it has when it reaches the node",
        );
    }
    let listed = Vec::from_iter(endpoints.iter().filter(|it| it.service == *service));
    let pods = |wanted: &dyn Fn(&Endpoint) -> bool| {
        let title = |it: &&Endpoint| match (&it.names.pod, &it.names.node) {
            (Some(pod), Some(node)) => format!("{pod} on {node}"),
            _ => it.names.title(it.address),
        };
        some_of(BTreeSet::from_iter(listed.iter().filter(|it| wanted(it)).map(title)))
    };
    if way.action == Action::Drop {
        let policy = if finding.is_internal() { "internalTrafficPolicy" } else { "externalTrafficPolicy" };
        return Verdict::new(
            Cause::NoLocalEndpoint,
            format!(
                "This node drops connections to {service}, as its {policy} is Local and no endpoint is ready there"
            ),
            format!(
                "Run one of its pods on the node, or set {policy} to Cluster (ready now: {})",
                pods(&|it| it.ready)
            ),
        );
    }
    match &way.excluded[..] {
        [] if listed.is_empty() => Verdict::new(
            Cause::NoEndpoints,
            format!("{service} has no endpoints, so its connections are refused"),
            "Check that its selector matches pods that run, which kubectl fairlead explain does for you",
        ),
        [] => Verdict::new(
            Cause::NoEndpoints,
            format!("{service} has no {} endpoints, so connections in that family are refused", entry.place.family),
            "Give its pods addresses of that family, or take the family out of spec.ipFamilies",
        ),
        all if all.iter().all(|it| it.port.is_none()) => Verdict::new(
            Cause::NoSuchPortName,
            format!("No endpoint offers the port of {}, so its connections are refused", entry.title()),
            "Check that a container has a port with the name and the protocol that targetPort gives",
        ),
        _ => Verdict::new(
            Cause::PodsNotReady,
            format!("No pod of {service} is ready, so its connections are refused"),
            format!("Find out with kubectl describe pod what holds back {}", pods(&|it| !it.ready)),
        ),
    }
}
