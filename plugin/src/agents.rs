//! Finds the agent of each node, and asks them side by side.

use std::collections::BTreeMap;
use std::fmt;

use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use k8s_openapi::api::core::v1::{Container, Node, Pod};
use reports::table::some_of;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;
use crate::cli::Options;
use crate::kubectl::{self, Kubectl};

/// The chart's pods have it too.
const LABEL: &str = "--selector=k8s-app=kube-proxy";

#[derive(Clone)]
pub struct Agents {
    pub kubectl: Kubectl,
    /// The nodes to ask, sorted.
    pub chosen: Vec<String>,
    /// Whether `--node` or `-l` chose them.
    pub is_narrowed: bool,
    pub shows_progress: bool,
    pub parallel: usize,
    /// Of every node, the likeliest first. A node has two during a canary or a surge.
    pods: BTreeMap<String, Vec<Pod>>,
}

#[derive(Serialize)]
pub struct Reply<T> {
    pub node: String,
    #[serde(flatten)]
    pub answer: Answer<T>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Answer<T> {
    Report(T),
    /// Why the node is not Fairlead's to answer for. That is no fault.
    Skipped(String),
    Error(String),
    /// The agent itself has said why it gives no report.
    #[serde(rename = "error")]
    Refused(String),
}

impl<T> Reply<T> {
    pub fn report(&self) -> Option<&T> {
        if let Answer::Report(report) = &self.answer { Some(report) } else { None }
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.answer, Answer::Error(_) | Answer::Refused(_))
    }
}

pub fn container_of(pod: &Pod) -> Option<&Container> {
    let containers = &pod.spec.as_ref()?.containers;
    containers.iter().find(|it| ["fairlead", "kube-proxy"].contains(&&*it.name)).or(containers.first())
}

/// The arguments by which kubectl names the agent's container.
pub fn address_of(pod: &Pod) -> [String; 3] {
    let (name, namespace) = (pod.metadata.name.clone(), pod.metadata.namespace.clone());
    let container = container_of(pod).map(|it| it.name.clone()).unwrap_or_default();
    [
        name.unwrap_or_default(),
        format!("--namespace={}", namespace.unwrap_or_default()),
        format!("--container={container}"),
    ]
}

impl Agents {
    pub async fn find(kubectl: Kubectl, options: &Options) -> Result<Self, Error> {
        let pods = async {
            match kubectl.list::<Pod>("pods", &[LABEL, "--all-namespaces"]).await {
                Err(kubectl::Error::Failed(text)) if text.contains("Forbidden") => {
                    kubectl.list("pods", &[LABEL, "--namespace=kube-system"]).await
                }
                result => result,
            }
        };
        let selector = format!("--selector={}", options.selector.as_deref().unwrap_or_default());
        let (pods, nodes) = tokio::try_join!(pods, async { kubectl.list::<Node>("nodes", &[&selector]).await })?;
        let is_linux = |node: &Node| {
            node.metadata.labels.as_ref().and_then(|it| it.get("kubernetes.io/os")).is_none_or(|it| it == "linux")
        };
        let mut chosen = Vec::from_iter(nodes.into_iter().filter(is_linux).filter_map(|node| node.metadata.name));
        if let Some(unknown) = options.node.iter().find(|name| !chosen.contains(name)) {
            return Err(Error::Usage(format!(
                "there is no Linux node {unknown:?}{}",
                if options.selector.is_some() { " with those labels" } else { "" }
            )));
        }
        chosen.retain(|name| options.node.is_empty() || options.node.contains(name));
        chosen.sort();
        if chosen.is_empty() {
            return Err(Error::NoAgent("no Linux node has those labels".into()));
        }
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        // Anybody may give a pod the label, but only a trusted one has the node's network.
        for pod in pods.into_iter().filter(|pod| pod.spec.as_ref().is_some_and(|it| it.host_network == Some(true))) {
            by_node
                .entry(pod.spec.as_ref().and_then(|it| it.node_name.clone()).unwrap_or_default())
                .or_default()
                .push(pod);
        }
        let rank = |pod: &Pod| {
            (container_of(pod).is_none_or(|it| it.name != "fairlead"), pod.metadata.deletion_timestamp.is_some())
        };
        by_node.values_mut().for_each(|pods| pods.sort_by_key(rank));
        let is_narrowed = !options.node.is_empty() || options.selector.is_some();
        Ok(Self { kubectl, chosen, is_narrowed, shows_progress: true, parallel: options.parallel.get(), pods: by_node })
    }

    pub fn pods_on(&self, node: &str) -> &[Pod] {
        self.pods.get(node).map_or(&[], Vec::as_slice)
    }

    /// Does `work` for each node, some at a time. The bar shows only on a terminal.
    pub async fn on_each<'a, T>(&self, nodes: &'a [String], work: impl AsyncFn(&'a str) -> T) -> Vec<T> {
        let bar = if self.shows_progress { ProgressBar::new(nodes.len() as u64) } else { ProgressBar::hidden() };
        bar.set_style(
            ProgressStyle::with_template("Asking {pos} of {len} nodes {bar:30} {elapsed}").expect("it is valid"),
        );
        bar.enable_steady_tick(std::time::Duration::from_millis(250));
        // A silent node must not hold up those behind it.
        let numbered = stream::iter(nodes.iter().enumerate()).map(async |(at, node)| (at, work(node).await));
        let mut results: Vec<_> = numbered.buffer_unordered(self.parallel).inspect(|_| bar.inc(1)).collect().await;
        bar.finish_and_clear();
        results.sort_by_key(|(at, _)| *at);
        results.into_iter().map(|(_, result)| result).collect()
    }

    pub async fn ask<T: DeserializeOwned>(&self, nodes: &[String], command: &[&str]) -> Result<Vec<Reply<T>>, Error> {
        some_answer(self.on_each(nodes, async |node| self.ask_one(node, command).await).await)
    }

    pub async fn ask_one<T: DeserializeOwned>(&self, node: &str, command: &[&str]) -> Reply<T> {
        let mut failures = Vec::new();
        for pod in self.pods_on(node) {
            match self.exec(pod, command).await {
                Answer::Report(report) => return Reply { node: node.into(), answer: Answer::Report(report) },
                failure => failures.push(failure),
            }
        }
        // Beside kube-proxy, an agent stands by and answers nothing.
        failures.sort_by_key(|it| !matches!(it, Answer::Skipped(_)));
        let none = "no pod with the label k8s-app=kube-proxy runs there, so Services may not work on it";
        Reply { node: node.into(), answer: failures.into_iter().next().unwrap_or(Answer::Error(none.into())) }
    }

    async fn exec<T: DeserializeOwned>(&self, pod: &Pod, command: &[&str]) -> Answer<T> {
        let [name, namespace, container] = address_of(pod);
        let statuses = pod.status.iter().flat_map(|it| it.container_statuses.iter().flatten());
        let own = statuses.filter(|it| container_of(pod).is_some_and(|own| own.name == it.name));
        if let Some(reason) = own.filter_map(|it| it.state.as_ref()?.waiting.as_ref()?.reason.as_ref()).next() {
            return Answer::Error(format!("the agent's pod {name} is in {reason}; see kubectl describe pod"));
        }
        let arguments =
            [&["exec", &name, &namespace, &container, "--", "fairlead"], command, &["--output=json"]].concat();
        let output = match self.kubectl.output(&arguments).await {
            Ok(output) => output,
            Err(error) => return Answer::Error(error.to_string()),
        };
        // The status is 1 when the report shows a problem.
        let error = match serde_json::from_slice(&output.stdout) {
            Ok(report) => return Answer::Report(report),
            Err(error) => error,
        };
        let complaint = kubectl::complaint(&output);
        let says = |words: &str| complaint.contains(words) || String::from_utf8_lossy(&output.stdout).contains(words);
        match () {
            () if says("executable file") && says("not found") => {
                Answer::Skipped("it runs kube-proxy, and not Fairlead".into())
            }
            () if says("unexpected argument") || says("unrecognized subcommand") => {
                Answer::Error("its Fairlead is too old for this; upgrade it".into())
            }
            () if output.stderr.is_empty() => Answer::Error(format!("its answer cannot be read: {error}")),
            () if String::from_utf8_lossy(&output.stderr).contains("terminated with exit code 1\n") => {
                Answer::Refused(complaint)
            }
            () => Answer::Error(complaint),
        }
    }
}

/// Fails if no node has given a report.
pub fn some_answer<T>(replies: Vec<Reply<T>>) -> Result<Vec<Reply<T>>, Error> {
    let refusal = replies
        .iter()
        .find_map(|it| if let Answer::Refused(reason) = &it.answer { Some((&it.node, reason)) } else { None });
    match refusal {
        _ if replies.iter().any(|reply| reply.report().is_some()) => Ok(replies),
        Some((node, reason)) => Err(Error::Refused(format!("{node}: {reason}"))),
        None => Err(Error::NoAgent(format!("No agent answers.\n{}", Absent(&replies)))),
    }
}

/// Names the nodes that gave no report, with the reasons.
pub struct Absent<'a, T>(pub &'a [Reply<T>]);

impl<T> Absent<'_, T> {
    pub fn lines(&self) -> Vec<String> {
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        for reply in self.0 {
            match &reply.answer {
                Answer::Report(_) => {}
                Answer::Skipped(reason) => nodes.entry(("Left out:", reason)).or_default().push(&reply.node),
                Answer::Error(reason) | Answer::Refused(reason) => {
                    nodes.entry(("NO ANSWER from", reason)).or_default().push(&reply.node)
                }
            }
        }
        let line = |((start, reason), nodes): ((_, _), Vec<_>)| format!("{start} {}: {reason}", some_of(nodes));
        nodes.into_iter().map(line).map(|it| reports::table::plain(&it)).collect()
    }
}

impl<T> fmt::Display for Absent<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines().iter().try_for_each(|line| write!(f, "\n{line}\n"))
    }
}
