//! A cluster with its application, and what the stories ask of its nodes.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use aya::programs::{SchedClassifier, TcAttachType};
use lab::cluster::{Application, Cluster};
use lab::{Family, Host, Mode, NAMESPACE, Protocol, Service, Subject, Target, Variant, holds_for, require};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::manual;

pub const IPTABLES: Mode = Mode::Iptables(Variant::Nft);
pub const KERNEL_MODES: [Mode; 3] = [IPTABLES, Mode::Nftables, Mode::Ebpf];
/// From the iptables mode, these make each change between two kernel modes once.
pub const EVERY_CHANGE: [Mode; 6] = [Mode::Nftables, Mode::Ebpf, IPTABLES, Mode::Ebpf, Mode::Nftables, IPTABLES];
/// The tag that the manual names.
pub const TAG: &str = env!("CARGO_PKG_VERSION");

pub fn name_of(mode: Mode) -> &'static str {
    Subject::fairlead(mode).mode_flag().trim_start_matches("--proxy-mode=")
}

/// What a proxy keeps on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trace {
    KubeProxy,
    Iptables,
    Nftables,
    SocketPath,
    EdgePath,
}

pub struct Site {
    /// The pods of the DaemonSet, node1's first.
    pub clients: Vec<Host>,
    pub application: Application,
    pub cluster: Cluster,
    /// The administrator's last command, for a failure to name.
    pub step: Mutex<String>,
    changes: AtomicUsize,
}

impl Site {
    /// With kube-proxy as kubeadm leaves it.
    pub fn start() -> Self {
        Self::on(Cluster::start(""))
    }

    pub fn on(cluster: Cluster) -> Self {
        let application = Application::install(&cluster);
        let clients = cluster.enter_all(NAMESPACE, "app=client");
        let site = Self { clients, application, cluster, step: Mutex::default(), changes: AtomicUsize::new(0) };
        site.follows_changes();
        // CoreDNS may be ready a moment before the rules know of it, or it of the Service.
        let address = site.application.web.cluster_ips()[Family::V4];
        site.cluster.eventually("names resolve", || {
            site.inside().try_for_each(|client| crate::traffic::resolves(client, "web.lab.svc.cluster.local", address))
        });
        site
    }

    pub fn inside(&self) -> impl Iterator<Item = &Host> {
        self.clients.iter().chain(self.cluster.nodes())
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        *self.step.lock() = script.into();
        self.cluster.run(&format!("NODE=node1\n{script}"))
    }

    /// Runs the manual's one command that holds `words`.
    #[track_caller]
    pub fn manual(&self, words: &str) -> String {
        self.run(manual::take(words))
    }

    /// The same for an annotation, whose namespace the manual leaves to the reader's context.
    #[track_caller]
    pub fn annotate(&self, words: &str) {
        self.run(&format!("kubectl() {{ command kubectl -n {NAMESPACE} \"$@\"; }}\n{}", manual::take(words)));
        self.follows_changes();
    }

    /// The same, with another value for the one that the manual has.
    #[track_caller]
    pub fn manual_with(&self, words: &str, [value, other]: [&str; 2]) -> String {
        let command = if value == other { manual::take(words) } else { manual::command(words) };
        assert!(command.contains(value), "{command} has no {value}");
        self.run(&command.replace(value, other))
    }

    /// Waits until a DaemonSet of kube-system has rolled out, and both nodes are served in `mode` by its pods alone.
    #[track_caller]
    pub fn is_served_by(&self, daemon_set: &str, mode: Mode, besides: &[Trace]) {
        self.cluster.rolled_out("kube-system", &format!("daemonset/{daemon_set}"));
        let rules = if mode == IPTABLES { Trace::Iptables } else { Trace::Nftables };
        for node in self.cluster.nodes() {
            self.cluster.eventually(&format!("{} is in the mode {mode:?}", node.name), || {
                let (_, found) = node.http(([127, 0, 0, 1], 10_249).into(), "/proxyMode")?;
                require(found == name_of(mode), found)
            });
            self.holds_only(node, &[&[rules], besides].concat());
        }
        self.follows_changes();
        self.nothing_has_restarted();
    }

    #[track_caller]
    pub fn holds_only(&self, node: &Host, wanted: &[Trace]) {
        self.cluster.eventually(&format!("{} holds only {wanted:?}", node.name), || {
            let found = traces(node);
            require(found == wanted.iter().copied().collect(), found)
        });
    }

    #[track_caller]
    pub fn nothing_has_restarted(&self) {
        for pod in self.cluster.pods("kube-system", "k8s-app=kube-proxy") {
            let restarts = &pod["status"]["containerStatuses"][0]["restartCount"];
            assert!(restarts.as_u64().unwrap_or(0) == 0, "a proxy has restarted\n{}", self.cluster.describe());
        }
    }

    /// Rules that nobody attends to serve steady traffic too. Only a change shows that a proxy is alive.
    #[track_caller]
    pub fn follows_changes(&self) {
        self.follows_changes_on(&[0, 1]);
    }

    #[track_caller]
    pub fn follows_changes_on(&self, nodes: &[usize]) {
        let turn = self.changes.fetch_add(1, Ordering::Relaxed);
        let backend = &self.clients[turn % 2];
        let mut service = Service::numbered("changing", 3, Protocol::Tcp).with_node_port().to(&[backend]);
        service.target_port = 8080 + (turn / 2 % 2) as u16;
        service.objects().iter().for_each(|object| self.cluster.api.apply(object));
        for index in nodes {
            let (client, node) = (&self.clients[*index], self.cluster.nodes()[*index]);
            for (client, target) in [(client, service.cluster()), (&self.cluster.outside, service.node_port(node))] {
                for address in target.addresses {
                    self.cluster.eventually(&format!("{} follows a change at {address}", node.name), || {
                        let outcome = client.probe(address, Protocol::Tcp);
                        let is_new = |it: &lab::Answer| it.backend == backend.name && it.port == service.target_port;
                        require(matches!(&outcome, lab::Outcome::Answered(answer) if is_new(answer)), outcome)
                    });
                }
            }
        }
    }

    /// Waits for a new pod that `is_broken` picks, and requires that it stays the only one, and unready. Returns the
    /// index of the node that is spared.
    #[track_caller]
    pub fn stops_at_one_node(&self, is_broken: impl Fn(&Value) -> bool) -> usize {
        let broken =
            || Vec::from_iter(self.cluster.pods("kube-system", "k8s-app=kube-proxy").into_iter().filter(&is_broken));
        let first = self.cluster.eventually("a broken pod runs", || {
            let is_running = |pod: &Value| pod["status"]["containerStatuses"][0]["state"]["running"].is_object();
            broken().into_iter().find(is_running).ok_or("none".into())
        });
        holds_for(Duration::from_secs(12), "the roll-out has stopped", || {
            std::thread::sleep(Duration::from_millis(250));
            let states =
                Vec::from_iter(broken().iter().map(|pod| pod["status"]["containerStatuses"][0]["ready"].clone()));
            require(states == [false], states)
        });
        usize::from(first["spec"]["nodeName"] == "node1")
    }

    /// What the manual's override is for.
    #[track_caller]
    pub fn serves_node_ports_everywhere(&self, node: &Host) {
        let (_, text) = node.gets_status(([127, 0, 0, 1], 10_249).into(), "/configz", 200);
        let shown = &serde_json::from_str::<Value>(&text).expect("JSON")["kubeproxy.config.k8s.io"];
        let wanted = json!([["all", "localhost"], {"KubeProxyNFTablesLocalhostNodePorts": true}]);
        assert_eq!(json!([shown["NodePortAddresses"], shown["FeatureGates"]]), wanted);
        let (port, backends) = (self.application.steady.node_port_number(), [&self.clients[0], &self.clients[1]]);
        // The second is the pods' gateway.
        for address in ["127.0.0.1", if node.name == "node1" { "10.244.1.1" } else { "10.244.2.1" }] {
            let target = Target::at(address, port, Protocol::Tcp);
            node.forgets(&target).reaches(&target, &backends);
        }
    }

    /// Returns what the debug pod printed.
    #[track_caller]
    pub fn debug_pod(&self) -> String {
        self.manual("deploy/debug-pod.yaml");
        self.manual("wait pod/fairlead-debug");
        let log = self.manual("logs fairlead-debug");
        self.manual("delete pod fairlead-debug");
        assert!(log.matches("this node can serve it").count() >= 3 && !log.contains("PROBLEM"), "{log}");
        log
    }

    /// Removes Fairlead from beside a kube-proxy that serves, and whose rules must not change.
    #[track_caller]
    pub fn uninstall(&self) {
        self.manual("uninstall.sh registry");
        self.cluster.nodes().into_iter().for_each(|node| self.holds_only(node, &[Trace::KubeProxy]));
        self.is_uninstalled();
        self.follows_changes();
    }

    /// The script must end with this `cause`, and leave the agents to serve.
    #[track_caller]
    pub fn refuses(&self, script: &str, cause: &str) {
        let refusal = self.cluster.shell(script).output().expect("a shell starts");
        assert!(!refusal.status.success() && String::from_utf8_lossy(&refusal.stderr).contains(cause), "{refusal:?}");
        assert!(!self.run("kubectl get daemonsets -A -o name").contains("fairlead-uninstall"));
        self.follows_changes();
    }

    #[track_caller]
    pub fn is_uninstalled(&self) {
        let left =
            self.run("kubectl get daemonsets,pods,serviceaccounts,secrets,clusterroles,clusterrolebindings -A -o name");
        assert!(!left.contains("fairlead"), "{left}");
    }

    /// The release's deploy/, under the name `release`.
    pub fn fetch_release(&self) {
        let binary = std::env::var_os("LAB_RELEASE").expect("make test-cluster sets LAB_RELEASE");
        self.cluster.copy_manifests(&Path::new(&binary).with_file_name("deploy"), "release");
    }
}

fn traces(node: &Host) -> BTreeSet<Trace> {
    let (tables, chains) = (node.sh("nft list tables"), node.sh("nft list chains"));
    let pins = Path::new(&format!("/proc/{}/root/sys/fs/bpf/fairlead", node.pid())).to_owned();
    let has_pins = |name| pins.join(name).exists();
    let at_tcx = node.within(|| SchedClassifier::query_tcx("eth0", TcAttachType::Ingress).map_or(0, |it| it.1.len()));
    let at_edge = at_tcx > 0 || node.sh("tc filter show dev eth0 ingress").contains("fairlead");
    let found = [
        (Trace::KubeProxy, chains.contains("chain KUBE-SERVICES") || chains.contains("chain filter-input")),
        (Trace::Iptables, chains.contains("chain FL-")),
        (Trace::Nftables, tables.contains("fairlead") || chains.contains("fairlead")),
        (Trace::SocketPath, has_pins("socket-1")),
        (Trace::EdgePath, at_edge || has_pins("edge-1")),
    ];
    found.into_iter().filter_map(|(trace, is_there)| is_there.then_some(trace)).collect()
}
