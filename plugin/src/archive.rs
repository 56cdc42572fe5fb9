//! `report`: one archive for a bug report. Of the API's objects it takes only fields that are named here.

use std::fmt;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use flate2::write::GzEncoder;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use reports::target::Target;
use reports::{Report, table};
use serde::Serialize;
use serde_json::{Value, json};

use crate::agents::{self, Absent, Agents, Answer, Reply};
use crate::redact::redact;
use crate::{Error, explain};

const COMMANDS: [&str; 3] = ["status", "doctor", "history"];
const LOG_LINES: &str = "--tail=2000";
/// The variables whose values are kept. Of the others, the archive has the names.
const KEPT_VARIABLES: [&str; 2] = ["FAIRLEAD_", "KUBERNETES_SERVICE_"];

/// A path and its text.
type File = (String, String);

#[derive(Serialize)]
pub struct Written {
    file: PathBuf,
    /// Each with the number of its files.
    nodes: Vec<Reply<usize>>,
}

pub async fn write(agents: &Agents, target: Option<Target>, file: Option<PathBuf>) -> Result<Written, Error> {
    let now = Timestamp::now();
    let file = file.unwrap_or_else(|| format!("fairlead-report-{}.tar.gz", now.strftime("%Y%m%d-%H%M%S")).into());
    let cannot_write = |error| Error::System(format!("write {}", file.display()), error);
    if file.exists() {
        return Err(cannot_write(io::Error::other("it exists; name another with --file")));
    }
    // Only its owner can read it, and it gets its name when it is whole.
    let folder = file.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
    let draft = tempfile::NamedTempFile::new_in(folder).map_err(cannot_write)?;
    let mut files = of_cluster(agents, target).await;
    let mut nodes = Vec::new();
    for (reply, own) in agents.on_each(&agents.chosen, async |node| of_node(agents, node).await).await {
        nodes.push(reply);
        files.extend(own);
    }
    files.push(("unanswered.txt".into(), Absent(&nodes).lines().join("\n")));
    pack(draft.as_file(), now, files).map_err(cannot_write)?;
    draft.persist_noclobber(&file).map_err(|it| cannot_write(it.error))?;
    Ok(Written { file, nodes })
}

fn pretty(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).unwrap_or_default() + "\n"
}

fn or_why_not(result: Result<String, impl fmt::Display>) -> String {
    result.unwrap_or_else(|error| format!("Not available: {error}\n"))
}

async fn of_cluster(agents: &Agents, target: Option<Target>) -> Vec<File> {
    let kubectl = &agents.kubectl;
    let nodes = kubectl.list::<Node>("nodes", &[]).await.map(|nodes| {
        let chosen = nodes
            .iter()
            .filter(|it| it.metadata.name.as_ref().is_some_and(|it| agents.chosen.binary_search(it).is_ok()));
        pretty(&Vec::from_iter(chosen.map(outline_of_node)))
    });
    let events =
        kubectl.text(&["get", "events", "--all-namespaces", "--field-selector=reportingComponent=fairlead"]).await;
    let versions =
        kubectl.text(&["version"]).await.map(|it| format!("Plugin Version: v{}\n{it}", env!("CARGO_PKG_VERSION")));
    let mut files = Vec::from(
        [("nodes.json", nodes), ("events.txt", events), ("versions.txt", versions)]
            .map(|(name, text)| (name.into(), or_why_not(text))),
    );
    if let Some(target) = target {
        let explained = explain::run(agents, &target, None, None, false).await;
        files.push(("explain.txt".into(), or_why_not(explained.as_ref().map(ToString::to_string))));
        files.extend(explained.ok().map(|it| ("explain.json".into(), pretty(&it))));
    }
    files
}

async fn of_node(agents: &Agents, node: &str) -> (Reply<usize>, Vec<File>) {
    let pods = agents.pods_on(node);
    let (mut files, mut failure) =
        (vec![("pods.json".into(), pretty(&Vec::from_iter(pods.iter().map(outline_of_pod))))], None);
    for command in COMMANDS {
        match agents.ask_one::<Value>(node, &[command]).await.answer {
            Answer::Report(report) => files.push((format!("{command}.json"), pretty(&report))),
            Answer::Skipped(reason) => failure = failure.or(Some(Answer::Skipped(reason))),
            Answer::Error(reason) | Answer::Refused(reason) => {
                failure = failure.or(Some(Answer::Error(format!("{command}: {reason}"))))
            }
        }
    }
    for pod in pods {
        let [name, namespace, container] = agents::address_of(pod);
        let has_restarted =
            pod.status.iter().flat_map(|it| it.container_statuses.iter().flatten()).any(|it| it.restart_count > 0);
        for (suffix, flag) in
            [("", "--previous=false"), ("-previous", "--previous")].into_iter().take(1 + usize::from(has_restarted))
        {
            let log =
                agents.kubectl.text(&["logs", &name, &namespace, &container, LOG_LINES, "--timestamps", flag]).await;
            files.push((format!("{name}{suffix}.log"), or_why_not(log)));
        }
    }
    let reply = Reply { node: node.into(), answer: failure.unwrap_or(Answer::Report(files.len())) };
    (reply, files.into_iter().map(|(name, text)| (format!("nodes/{node}/{name}"), text)).collect())
}

fn outline_of_node(node: &Node) -> Value {
    let (status, info) = (node.status.as_ref(), node.status.as_ref().and_then(|it| it.node_info.as_ref()));
    let conditions = status.and_then(|it| it.conditions.as_ref()).into_iter().flatten();
    json!({
        "name": node.metadata.name,
        "podCIDRs": node.spec.as_ref().map(|it| &it.pod_cidrs),
        "addresses": status.map(|it| &it.addresses),
        "conditions": Vec::from_iter(conditions.map(|it| format!("{}={}", it.type_, it.status))),
        "versions": info.map(|it| [&it.os_image, &it.kernel_version, &it.architecture, &it.kubelet_version, &it.container_runtime_version]),
    })
}

fn outline_of_pod(pod: &Pod) -> Value {
    let container = agents::container_of(pod).cloned().unwrap_or_default();
    let variables = container.env.into_iter().flatten().map(|it| match it.value {
        Some(value) if KEPT_VARIABLES.iter().any(|prefix| it.name.starts_with(prefix)) => {
            format!("{}={value}", it.name)
        }
        _ => it.name,
    });
    let statuses = pod.status.iter().flat_map(|it| it.container_statuses.iter().flatten());
    let statuses = statuses.map(|it| json!({"name": it.name, "ready": it.ready, "restarts": it.restart_count, "state": it.state, "lastState": it.last_state}));
    json!({
        "name": pod.metadata.name,
        "namespace": pod.metadata.namespace,
        "image": container.image,
        "command": Vec::from_iter(container.command.into_iter().chain(container.args).flatten()).join(" "),
        "variables": Vec::from_iter(variables),
        "securityContext": container.security_context,
        "mounts": Vec::from_iter(container.volume_mounts.into_iter().flatten().map(|it| it.mount_path)),
        "containers": Vec::from_iter(statuses),
    })
}

fn pack(out: impl Write, time: Timestamp, files: Vec<File>) -> io::Result<()> {
    let mut archive = tar::Builder::new(GzEncoder::new(out, flate2::Compression::default()));
    for (path, text) in files {
        let (text, mut header) = (redact(&text), tar::Header::new_gnu());
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(time.as_second().unsigned_abs());
        archive.append_data(&mut header, format!("fairlead-report/{path}"), text.as_bytes())?;
    }
    archive.into_inner()?.finish()?.flush()
}

impl Report for Written {
    fn shows_a_problem(&self) -> bool {
        self.nodes.iter().any(Reply::has_failed)
    }
}

impl fmt::Display for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Wrote {}, for {}.", self.file.display(), table::counted(self.nodes.len(), "node"))?;
        writeln!(f, "It has no credentials, but it does have the names and addresses of nodes, Services and pods.")?;
        write!(f, "{}", Absent(&self.nodes))
    }
}
