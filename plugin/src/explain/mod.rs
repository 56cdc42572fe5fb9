//! `explain`: every node's verdict, set beside what only the operator may read, and beside each other.

mod objects;
mod paths;
mod staleness;
mod summary;

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::Pod;
use reports::explain::{Explanation, Role};
use reports::table::spread;
use reports::target::Target;

use self::objects::Objects;
pub use self::summary::Summary;
use crate::Error;
use crate::agents::{Agents, Answer, Reply, some_answer};
use crate::cli::is_name;

/// Of the nodes whose backends fail, when they were not among those to ask.
const MAX_WITNESSES: usize = 8;
/// Unless the nodes are chosen. Thousands of them would be a load test of each backend.
const MAX_PROBING_NODES: usize = 32;

type Replies = [Reply<Explanation>];

fn reports(replies: &Replies) -> impl Iterator<Item = (&str, &Explanation)> + Clone {
    replies.iter().filter_map(|reply| Some((&*reply.node, reply.report()?)))
}

pub async fn run(
    agents: &Agents,
    target: &Target,
    from: Option<&str>,
    from_port: Option<u16>,
    probes: bool,
) -> Result<Summary, Error> {
    let (client, pod) = match from {
        Some(from) => resolve(agents, from).await?,
        None => (None, None),
    };
    let home = Vec::from_iter(pod.as_ref().and_then(|pod| pod.spec.as_ref()?.node_name.clone()));
    if agents.is_narrowed && home.iter().any(|node| !agents.chosen.contains(node)) {
        return Err(Error::Usage(format!("the pod runs on {}, which --node or -l leaves out", home[0])));
    }
    let (text, from) = (target.to_string(), client.map(|it| format!("--from={it}")));
    let from_port = from_port.map(|it| format!("--from-port={it}"));
    let command = |probes: bool| Vec::from_iter(["explain", &text].into_iter().chain(probes.then_some("--probe")));
    let (nodes, mut notes) = (if home.is_empty() { &agents.chosen } else { &home }, Vec::new());
    let probing = BTreeSet::from_iter(
        spread(nodes, if agents.is_narrowed { usize::MAX } else { MAX_PROBING_NODES }).map(String::as_str),
    );
    if probes && probing.len() < nodes.len() {
        notes.push(format!(
            "Every node was checked, and {MAX_PROBING_NODES} made the probe; choose those with --node or -l."
        ));
    }
    let ask = async |node| {
        let own = Vec::from_iter(
            command(probes && probing.contains(node)).into_iter().chain(from.as_deref()).chain(from_port.as_deref()),
        );
        agents.ask_one::<Explanation>(node, &own).await
    };
    let mut replies = some_answer(agents.on_each(nodes, ask).await)?;
    for reply in &mut replies {
        if let Answer::Report(explanation) = &mut reply.answer {
            // An agent of an earlier release gives no verdict.
            explanation.conclude();
            // The agent was given only the pod's addresses.
            let probe = explanation.probe.as_mut().filter(|it| it.from != "this node");
            if let Some((probe, name)) = probe.zip(pod.as_ref().and_then(|it| it.metadata.name.as_ref())) {
                probe.from = format!("the pod {name}");
            }
        }
    }

    let attempts = reports(&replies).flat_map(|(_, it)| &it.probe).flat_map(|it| &it.attempts);
    let hosts =
        attempts.filter(|it| it.role == Role::Backend && it.has_failed()).filter_map(|it| it.names.node.clone());
    let unasked = BTreeSet::from_iter(hosts.filter(|node| !probing.contains(&**node)));
    let witnesses =
        agents.ask(&Vec::from_iter(unasked.into_iter().take(MAX_WITNESSES)), &command(true)).await.unwrap_or_default();

    let objects = Objects::read(&agents.kubectl, target, &replies, &mut notes).await;
    if let Some(objects) = &objects {
        let is_whole = from.is_none() && matches!(target, Target::Service { port: None, .. });
        if let Err(error) = staleness::mark(agents, objects, is_whole, &mut replies).await {
            notes.push(format!("The agents were not compared with the API server, so one may be stale: {error}"));
        }
    }
    paths::sharpen(&mut replies, &witnesses, objects.as_ref());
    let faults = objects.as_ref().map(|it| it.faults(target, &replies)).unwrap_or_default();
    Ok(Summary::new(faults, replies, witnesses, notes))
}

/// The client as an agent takes it, and its pod if it is one.
async fn resolve(agents: &Agents, from: &str) -> Result<(Option<String>, Option<Pod>), Error> {
    if from.split(',').all(|it| it.parse::<IpAddr>().is_ok()) {
        return Ok((Some(from.into()), None));
    }
    let default = agents.kubectl.namespace().await?;
    let bare = ["pod/", "pods/", "po/"].iter().find_map(|kind| from.strip_prefix(kind));
    let (namespace, name) = bare.map(|name| (&*default, name)).or(from.split_once('/')).unwrap_or((&default, from));
    if !is_name(namespace) || !is_name(name) {
        return Err(Error::Usage(format!("--from {from:?} must be an address, or a pod as [namespace/]name")));
    }
    let pod: Option<Pod> = agents.kubectl.get("pod", namespace, name).await?;
    let pod = pod.ok_or_else(|| {
        Error::Usage(format!("--from: {from:?} is no address, and there is no pod {namespace}/{name}"))
    })?;
    let addresses =
        Vec::from_iter(pod.status.iter().flat_map(|it| it.pod_ips.iter().flatten()).map(|it| it.ip.clone()));
    if addresses.is_empty() {
        return Err(Error::Usage(format!("--from: the pod {namespace}/{name} has no address, as it does not run")));
    }
    Ok((Some(addresses.join(",")), Some(pod)))
}
