//! A real cluster on the lab's wiring: two nodes with kubelets, every controller, the scheduler, and kubeadm's own
//! kube-proxy and CoreDNS. Its images are those of scripts/build-cluster-images.sh.

mod addons;
mod application;
mod node;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

pub use self::application::{Application, HOST_PORT, pod_spec, workload};
use self::node::Node;
use crate::host::unique_number;
use crate::{ControlPlane, Host, Process, eventually_within, network, program, require, scratch};

pub const DNS_ADDRESS: &str = "10.96.0.10";
/// For what takes a kubelet, a controller and a container's start.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub struct Cluster {
    pub outside: Host,
    nodes: Vec<Node>,
    _managers: [Process; 2],
    pub api: ControlPlane,
    /// The administrator's, with a copy of deploy/.
    pub folder: Folder,
}

/// Removed when dropped, as the nodes' disks in it take memory.
pub struct Folder(pub PathBuf);

impl Drop for Folder {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}

pub fn in_checkout(path: &str) -> PathBuf {
    fs::canonicalize(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path))
        .unwrap_or_else(|error| panic!("cannot find {path}: {error}; run this through make"))
}

impl Cluster {
    /// kube-proxy runs in `mode`, which is empty for its default.
    pub fn start(mode: &str) -> Self {
        let folder = Folder(scratch().join(format!("cluster-{}", unique_number())));
        fs::create_dir(&folder.0).expect("a folder for the cluster");
        let api = ControlPlane::start_for(true);
        let managers = api.start_managers();
        let nodes = Vec::from_iter([1, 2].map(|number| Node::boot(&api, number, &disk(&folder, number))));
        let cluster = Self { outside: network::outside(&api.fabric).0, nodes, _managers: managers, api, folder };
        cluster.copy_manifests(&in_checkout("deploy"), "deploy");
        addons::install(&cluster, mode);
        cluster
    }

    pub fn nodes(&self) -> [&Host; 2] {
        [0, 1].map(|index| &self.nodes[index].host)
    }

    /// Cuts node2's power, and starts it again with nothing but its disk.
    pub fn reboot_node2(&mut self) {
        let old = self.nodes.pop().expect("two nodes");
        self.api.fabric.ip(&format!("link delete {}", old.port));
        let cgroup = old.host.cgroup.clone();
        drop(old);
        crate::isolation::remove_cgroup(&cgroup);
        self.nodes.push(Node::boot(&self.api, 2, &disk(&self.folder, 2)));
    }

    /// Copies a deploy/ folder for the administrator. The copy leaves the conntrack limit alone, which is the machine's.
    pub fn copy_manifests(&self, from: &Path, name: &str) {
        self.run(&format!(
            r"cp -r {from:?} {name}; cd {name}
              sed -Ei 's/(maxPerCore: |max-per-core=)[0-9]+/\10/' chart/values.yaml fairlead.yaml"
        ));
    }

    /// The administrator's shell, with kubectl and its plugin, helm and kubeadm.
    pub fn shell(&self, script: &str) -> Command {
        let folders = ["kubectl", "helm", "kubeadm", "kubectl-fairlead"].map(|name| program(name).with_file_name(""));
        let path = std::env::join_paths(folders.iter().map(PathBuf::as_path).chain(["/usr/bin".as_ref()]));
        let mut command = self.api.fabric.command("env");
        command.arg("--chdir").arg(&self.folder.0).arg("-i");
        command.args([
            format!("PATH={}", path.expect("plain paths").display()),
            format!("HOME={}", self.folder.0.display()),
        ]);
        command.arg(format!("KUBECONFIG={}", self.api.kubeconfig("admin").display()));
        command.args(["timeout", "300", "bash", "-euo", "pipefail", "-c", script]);
        command
    }

    /// Runs a script that must succeed in the administrator's shell, and returns its output.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let output = self.shell(script).output().expect("a shell starts");
        let [out, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(output.status.success(), "{script}\n{}\n{out}{errors}\n{}", output.status, self.describe());
        out.into_owned()
    }

    /// What a failure shows.
    pub fn describe(&self) -> String {
        let script = "kubectl get pods -A -o wide; kubectl get events -A --field-selector type=Warning | tail -n 15
             kubectl -n kube-system logs -l k8s-app=kube-proxy --prefix --tail 12 --ignore-errors";
        self.shell(script).output().map(|it| String::from_utf8_lossy(&it.stdout).into_owned()).unwrap_or_default()
    }

    /// Polls the API server at a pace that leaves the cluster its CPU.
    #[track_caller]
    pub fn eventually<T>(&self, what: &str, mut check: impl FnMut() -> Result<T, String>) -> T {
        let deadline = std::time::Instant::now() + crate::stretched(PATIENCE);
        eventually_within(2 * PATIENCE, what, || {
            check().inspect_err(|seen| {
                assert!(std::time::Instant::now() < deadline, "expected: {what}\nseen: {seen}\n{}", self.describe());
                std::thread::sleep(Duration::from_millis(200));
            })
        })
    }

    pub fn pods(&self, namespace: &str, label: &str) -> Vec<Value> {
        let list = self.api.get(&format!("/api/v1/namespaces/{namespace}/pods?labelSelector={label}"));
        list["items"].as_array().cloned().unwrap_or_default()
    }

    /// Waits until every pod of a workload is new and ready, and the old ones are gone.
    #[track_caller]
    pub fn rolled_out(&self, namespace: &str, workload: &str) {
        self.run(&format!("kubectl -n {namespace} rollout status {workload} --timeout {}s", PATIENCE.as_secs()));
        self.eventually("no pod is terminating", || {
            let pods = self.pods(namespace, "");
            let ending = pods.iter().find(|pod| pod["metadata"]["deletionTimestamp"].is_string());
            require(ending.is_none(), ending.map(|pod| &pod["metadata"]["name"]))
        });
    }

    fn node_of(&self, pod: &Value) -> Option<&Node> {
        self.nodes.iter().find(|node| pod["spec"]["nodeName"] == node.host.name)
    }

    /// The first process of a pod's first container.
    pub fn pid_of(&self, pod: &Value) -> Option<u32> {
        self.node_of(pod)?.pid_of(pod["status"]["containerStatuses"][0]["containerID"].as_str()?.rsplit('/').next()?)
    }

    /// A host in the network of a pod, once that runs.
    #[track_caller]
    pub fn enter(&self, namespace: &str, name: &str) -> Host {
        self.eventually(&format!("the pod {name} runs"), || {
            let pod = self.api.get(&format!("/api/v1/namespaces/{namespace}/pods/{name}"));
            let status = &pod["status"];
            let found = || {
                let (node, pid) = (self.node_of(&pod)?, self.pid_of(&pod)?);
                let address = |index: usize| Some(status["podIPs"][index]["ip"].as_str()?.to_owned());
                let (name, addresses) = (name.to_owned().leak(), [address(0)?, address(1)?]);
                Some(Host::start_in(Some(pid), name, addresses, node.host.node, Some(&node.host)))
            };
            found().ok_or_else(|| json!([status["phase"], status["containerStatuses"]]).to_string())
        })
    }

    /// The same for each pod of a workload, those of node1 first.
    pub fn enter_all(&self, namespace: &str, label: &str) -> Vec<Host> {
        let mut pods = self.pods(namespace, label);
        pods.sort_by_key(|pod| pod["spec"]["nodeName"].to_string());
        pods.iter().map(|pod| self.enter(namespace, pod["metadata"]["name"].as_str().expect("a name"))).collect()
    }
}

fn disk(folder: &Folder, node: u8) -> PathBuf {
    folder.0.join(format!("disk{node}"))
}
