//! Finds an agent that has missed a change. It may not know that yet, as a silent connection takes a while to time out.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use reports::explain::{Cause, Explanation, Verdict};
use reports::table::some_of;

use super::objects::Objects;
use super::{Replies, reports};
use crate::Error;
use crate::agents::{Agents, Answer};

/// For a change that is merely on its way.
const GRACE: Duration = Duration::from_secs(2);

/// What the API server and an agent must agree on.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Fact {
    ClusterIp(IpAddr, u16),
    Ready(IpAddr, u16),
}

type Facts = BTreeSet<Fact>;

/// Gives each such agent's explanation a fault. `is_whole` is whether the agents were asked for all of the Service.
pub async fn mark(agents: &Agents, objects: &Objects, is_whole: bool, replies: &mut Replies) -> Result<(), Error> {
    let service = format!("{}/{}", objects.namespace, objects.name);
    let first = of_api(agents, objects).await?;
    // An answer for one port or family lacks the other frontends, so it is doubted only for what it has.
    let is_doubted = |explanation: &Explanation| {
        let known = of_agent(explanation, &service);
        let is_owed = |it: &&Fact| is_whole || explanation.frontends.is_empty() || matches!(it, Fact::Ready(..));
        is_comparable(explanation)
            && !(known.is_subset(&first) && first.iter().filter(is_owed).all(|it| known.contains(it)))
    };
    let doubted = reports(replies).filter(|(_, it)| is_doubted(it));
    let nodes = Vec::from_iter(doubted.map(|(node, _)| node.to_owned()));
    if nodes.is_empty() {
        return Ok(());
    }
    tokio::time::sleep(GRACE).await;
    let again = agents.ask::<Explanation>(&nodes, &["explain", &service]).await?;
    let last = of_api(agents, objects).await?;
    for (node, explanation) in reports(&again).filter(|(_, it)| is_comparable(it)) {
        // The API server has said so from before the grace until after the agent's answer.
        let known = of_agent(explanation, &service);
        let before = reports(replies).find(|it| it.0 == node).map(|it| of_agent(it.1, &service)).unwrap_or_default();
        let missing = Vec::from_iter(first.intersection(&last).filter(|it| !known.contains(it)));
        let surplus =
            Vec::from_iter(known.intersection(&before).filter(|it| !first.contains(it) && !last.contains(it)));
        let lists = [("lacks", missing), ("still has", surplus)].into_iter().filter(|(_, facts)| !facts.is_empty());
        let differences = Vec::from_iter(lists.map(|(verb, facts)| format!("{verb} {}", some_of(facts))));
        let own = replies.iter_mut().find(|reply| reply.node == node).map(|reply| &mut reply.answer);
        if let Some(Answer::Report(own)) = own.filter(|_| !differences.is_empty()) {
            own.faults.insert(0, Verdict::new(
                Cause::StaleAgent,
                format!("The agent on this node does not follow the API server, so its rules for {service} are stale: it {}", differences.join(", and ")),
                "Read the agent's log, and check the way from the node to the API server",
            ));
            own.conclude();
        }
    }
    Ok(())
}

impl std::fmt::Display for Fact {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (kind, Self::ClusterIp(address, port) | Self::Ready(address, port)) =
            (if matches!(self, Self::Ready(..)) { "endpoint" } else { "frontend" }, self);
        write!(f, "the {kind} {}", std::net::SocketAddr::new(*address, *port))
    }
}

/// An earlier release names no node and lists no endpoints. What is left out on purpose is no sign of staleness.
fn is_comparable(explanation: &Explanation) -> bool {
    !explanation.node.is_empty() && explanation.faults.iter().all(|it| it.cause != Cause::LeftOut)
}

fn of_agent(explanation: &Explanation, service: &str) -> Facts {
    let frontends = explanation.frontends.iter().filter(|it| it.is_internal() && it.entry.service == service);
    let ready = explanation.endpoints.iter().filter(|it| it.ready && it.service == service);
    let ready = ready.flat_map(|it| it.ports.iter().map(|port| Fact::Ready(it.address, *port)));
    frontends
        .filter_map(|it| Some(Fact::ClusterIp(it.entry.place.address?, it.entry.place.port)))
        .chain(ready)
        .collect()
}

async fn of_api(agents: &Agents, Objects { namespace, name, .. }: &Objects) -> Result<Facts, Error> {
    let flags = ["--namespace", namespace, &format!("--selector=kubernetes.io/service-name={name}")];
    let (service, slices) = tokio::try_join!(
        agents.kubectl.get::<Service>("service", namespace, name),
        agents.kubectl.list::<EndpointSlice>("endpointslices", &flags)
    )?;
    let now = Objects::of_service(service);
    let (Some(spec), mut facts) = (now.spec().filter(|_| now.why_not_proxied().is_none()), Facts::new()) else {
        return Ok(Facts::new());
    };
    for address in spec.cluster_ips.iter().flatten().filter_map(|it| it.parse().ok()) {
        facts.extend(spec.ports.iter().flatten().map(|it| Fact::ClusterIp(address, it.port as u16)));
    }
    for slice in &slices {
        let ready = slice.endpoints.iter().filter(|it| it.conditions.as_ref().and_then(|it| it.ready) != Some(false));
        for address in ready.filter_map(|it| it.addresses.first()?.parse().ok()) {
            facts.extend(slice.ports.iter().flatten().filter_map(|it| Some(Fact::Ready(address, it.port? as u16))));
        }
    }
    Ok(facts)
}
