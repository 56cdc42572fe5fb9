//! Fairlead from its chart, or from the plain manifest.

use std::fs;

use lab::cluster::Cluster;
use lab::{Host, Metrics, Mode, require};
use serde_json::Value;

use crate::manual;
use crate::site::{EVERY_CHANGE, IPTABLES, Site, TAG, Trace, name_of};
use crate::traffic::{Backends, Check};

const INSTALL: &str = "apiServer.host=";
const PARK: &str = "\"parked\": \"true\"";
const UNPARK: &str = "\"parked\": null";
const EDGE: &str = "--set ebpf.edgeDevices={eth0}";

fn bpf_traces(mode: Mode) -> &'static [Trace] {
    if mode == Mode::Ebpf { &[Trace::SocketPath, Trace::EdgePath] } else { &[] }
}

impl Site {
    /// Installs the chart in kube-proxy's place, with its ConfigMap. The ebpf mode gets the edge path.
    pub fn install_chart(&self, mode: Mode) {
        self.install_chart_with(mode, "");
    }

    /// Each of the `values` follows a comma.
    pub fn install_chart_with(&self, mode: Mode, values: &str) {
        self.manual_with(
            INSTALL,
            ["mode=nftables", &format!("mode={},existingConfigMap=kube-proxy{values} {EDGE}", name_of(mode))],
        );
        self.take_over(mode, bpf_traces(mode));
    }

    fn take_over(&self, mode: Mode, besides: &[Trace]) {
        self.stand_by(2);
        self.manual(PARK);
        self.manual("rollout status daemonset/fairlead");
        self.is_served_by("fairlead", mode, besides);
    }

    /// Waits until this many agents stand by for kube-proxy.
    fn stand_by(&self, count: usize) {
        self.cluster.eventually("the agents stand by", || {
            let logs = self.cluster.run(
                "kubectl -n kube-system logs -l app.kubernetes.io/name=fairlead -c fairlead --ignore-errors || true",
            );
            require(logs.matches("kube-proxy runs on this node").count() == count, logs)
        });
    }

    /// kube-proxy starts beside Fairlead, which then goes.
    fn give_back(&self) {
        self.manual(UNPARK);
        self.cluster.rolled_out("kube-system", "daemonset/kube-proxy");
        self.uninstall();
    }

    /// The kept connections of the traffic were opened after this, so some of them are the edge path's.
    fn wait_for_the_edge_path(&self) {
        self.cluster.eventually("the edge path takes flows", || {
            let metrics = Metrics(self.cluster.nodes()[0].http(([127, 0, 0, 1], 10_249).into(), "/metrics")?.1);
            require(metrics.sum("fairlead_edge_ready") == 2.0, "not yet")
        });
    }
}

pub fn a_canary_is_rolled_out_and_removed() {
    let site = Site::start();
    let ([canary, other], system) = (site.cluster.nodes(), "kube-system");
    let is_canary = || {
        site.cluster.eventually("the canary has a pod", || {
            require(site.cluster.pods(system, "app.kubernetes.io/name=fairlead").len() == 1, "none")
        });
        site.cluster.rolled_out(system, "daemonset/fairlead");
        site.holds_only(canary, &[Trace::Nftables]);
        site.holds_only(other, &[Trace::KubeProxy]);
        site.follows_changes();
    };
    site.under_traffic(|| {
        site.manual("canary.enabled=true");
        site.manual("DoesNotExist");
        site.cluster.rolled_out(system, "daemonset/kube-proxy");
        site.manual("fairlead-canary=true");
        site.manual("wait daemonset/fairlead");
        assert!(site.manual("fairlead status").contains("nftables"));
        is_canary();
        site.cluster.eventually("the loss is told", || {
            let events = site.manual("get events");
            require(events.contains("LocalhostNodePortsLost"), events)
        });

        site.manual("configOverride");
        is_canary();
        site.serves_node_ports_everywhere(canary);
        // kube-proxy reads the ConfigMap that they share only when it starts.
        site.run("kubectl -n kube-system rollout restart daemonset/kube-proxy");
        site.cluster.rolled_out(system, "daemonset/kube-proxy");
        is_canary();

        site.manual("fairlead-canary-");
        site.holds_only(canary, &[Trace::KubeProxy, Trace::Nftables]);
        site.cluster.rolled_out(system, "daemonset/kube-proxy");
        site.follows_changes();
        site.manual("fairlead-canary=true");
        is_canary();
        site.nothing_has_restarted();

        site.manual("canary.enabled=false");
        site.manual(PARK);
        site.is_served_by("fairlead", Mode::Nftables, &[]);
        assert!(site.debug_pod().contains("has every right"));

        site.refuses(manual::command("uninstall.sh registry"), "no kube-proxy runs on: node1 node2");
        site.give_back();
    });
}

pub fn every_mode_follows_every_other() {
    let site = Site::start();
    site.under_traffic(|| site.install_chart(IPTABLES));
    for mode in EVERY_CHANGE {
        // Connections of each mode's own making.
        site.under_traffic(|| {
            site.manual_with("mode=ebpf", ["ebpf", name_of(mode)]);
            site.is_served_by("fairlead", mode, bpf_traces(mode));
        });
        if mode == Mode::Ebpf {
            site.wait_for_the_edge_path();
        }
    }
}

pub fn the_release_is_upgraded_and_removed(mode: Mode) {
    let site = Site::start();
    site.fetch_release();
    let values = format!("release/chart --set image.tag=release {EDGE}");
    site.run(&manual::command(INSTALL).replace("deploy/chart", &values).replace("nftables", name_of(mode)));
    site.take_over(mode, bpf_traces(mode));
    if mode == Mode::Ebpf {
        site.wait_for_the_edge_path();
    }
    site.under_traffic(|| {
        site.manual("image.tag=");
        site.is_served_by("fairlead", mode, bpf_traces(mode));
        site.give_back();
    });
}

/// An agent's process, whether it serves or stands by.
fn has_an_agent(node: &Host) -> Result<(), String> {
    let flag = format!("fairlead\0--hostname-override={}\0", node.name);
    let mut processes = fs::read_dir("/proc").expect("/proc").flatten();
    let is_agent = |line: Vec<u8>| line.starts_with(flag.as_bytes());
    require(processes.any(|it| fs::read(it.path().join("cmdline")).is_ok_and(is_agent)), "it has none")
}

pub fn a_surge_leaves_no_node_without_an_agent() {
    let site = Site::start();
    site.under_traffic(|| {
        site.manual(INSTALL);
        site.take_over(Mode::Nftables, &[]);
    });
    let mut checks = site.traffic(Backends::Stay);
    checks.extend(
        site.cluster.nodes().map(|it| Check::new(format!("the agent of {}", it.name), move || has_an_agent(it))),
    );
    site.meanwhile(checks, || {
        site.manual("maxSurge");
        site.is_served_by("fairlead", Mode::Nftables, &[]);
        site.manual("mode=ebpf");
        site.is_served_by("fairlead", Mode::Ebpf, &[Trace::SocketPath]);

        // The first hangs, past an init container that would give it away. The second cannot list the Services.
        for (values, sign) in [("broken,tuneKernel=false", ":broken"), (&format!("{TAG},apiServer.port=6444"), "6444")]
        {
            site.manual_with("image.tag=", [TAG, values]);
            site.stops_at_one_node(|pod: &Value| pod["spec"]["containers"].to_string().contains(sign));
            site.follows_changes();
            site.manual("helm rollback");
            site.is_served_by("fairlead", Mode::Ebpf, &[Trace::SocketPath]);
        }
    });
}

/// This kube-proxy does not notice that Fairlead has removed its rules.
pub fn a_kube_proxy_that_came_back_early_is_restarted() {
    let site = Site::on(Cluster::start("nftables"));
    site.under_traffic(|| {
        site.manual_with(INSTALL, ["mode=nftables", "mode=nftables,configOverride.nftables.syncPeriod=3s"]);
        site.take_over(Mode::Nftables, &[]);
        site.manual(UNPARK);
        site.cluster.eventually("both agents have seen kube-proxy", || {
            let events = site.manual("get events");
            require(events.matches("AnotherProxy").count() >= 2, events)
        });
        site.cluster.nodes().into_iter().for_each(|node| site.holds_only(node, &[Trace::Nftables]));
        site.uninstall();
    });
}

pub fn the_plain_manifest_is_installed_and_removed() {
    let site = Site::start();
    site.under_traffic(|| {
        site.manual("deploy/fairlead.yaml");
        site.take_over(Mode::Nftables, &[]);
        let mistyped = manual::command("--without-kube-proxy").replace(TAG, "missing");
        site.refuses(&format!("UNINSTALL_TIMEOUT=5s {mistyped}"), "do not start");
    });
    site.manual("--without-kube-proxy");
    site.cluster.nodes().into_iter().for_each(|node| site.holds_only(node, &[]));
    site.is_uninstalled();
}
