//! Fairlead in kube-proxy's own DaemonSet.

use lab::Mode;
use serde_json::{Value, json};

use crate::manual;
use crate::site::{EVERY_CHANGE, IPTABLES, Site, TAG, Trace, name_of};

const SWAP: &str = "\"readinessProbe\": {";

impl Site {
    pub fn swap_in(&self) {
        self.manual(SWAP);
        self.manual("rollout status daemonset/kube-proxy");
        self.is_served_by("kube-proxy", IPTABLES, &[]);
    }

    /// kubeadm's pod has no BPF file system, so it pins nothing.
    fn set_mode(&self, mode: Mode) {
        self.manual_with("FAIRLEAD_PROXY_MODE=", ["nftables", name_of(mode)]);
        self.is_served_by("kube-proxy", mode, &[]);
    }
}

fn has_image(pod: &Value, tag: &str) -> bool {
    pod["spec"]["containers"][0]["image"].as_str().is_some_and(|image| image.ends_with(tag))
}

pub fn the_readmes_commands_swap_the_image() {
    let site = Site::start();
    site.under_traffic(|| {
        site.debug_pod();
        site.manual("set image daemonset");
        site.is_served_by("kube-proxy", IPTABLES, &[]);
        assert!(site.manual("explain default/kubernetes").contains("kernel: agrees"));
        assert!(site.debug_pod().contains("10.97.0.1:80/tcp"));
    });
}

pub fn the_image_is_swapped_and_every_mode_follows_every_other() {
    let site = Site::start();
    site.under_traffic(|| {
        site.swap_in();
        EVERY_CHANGE.into_iter().for_each(|mode| site.set_mode(mode));
    });
}

pub fn a_broken_image_stops_at_its_first_node() {
    let site = Site::start();
    site.under_traffic(|| {
        site.swap_in();
        site.manual_with(SWAP, [TAG, "broken"]);
        let spared = site.stops_at_one_node(|pod| has_image(pod, "broken"));
        site.follows_changes_on(&[spared]);
        site.manual("rollout undo");
        site.is_served_by("kube-proxy", IPTABLES, &[]);
    });
}

pub fn the_release_is_upgraded() {
    let site = Site::start();
    site.under_traffic(|| {
        site.manual_with("set image daemonset", [TAG, "release"]);
        site.is_served_by("kube-proxy", IPTABLES, &[]);
        site.swap_in();
    });
}

/// With the override in place, on which kube-proxy would not start if it were in the ConfigMap.
pub fn kube_proxy_comes_back(mode: Mode) {
    let site = Site::start();
    site.under_traffic(|| {
        site.manual(SWAP);
        site.manual("FAIRLEAD_CONFIG_OVERRIDE");
        site.set_mode(mode);
        site.cluster.nodes().into_iter().for_each(|node| site.serves_node_ports_everywhere(node));
        site.refuses(manual::command("uninstall.sh registry"), "has Fairlead's image on: node1 node2");

        site.manual("\"readinessProbe\": null");
        site.cluster.rolled_out("kube-system", "daemonset/kube-proxy");
        site.follows_changes();
        let leftover = if mode == IPTABLES { Trace::Iptables } else { Trace::Nftables };
        site.cluster.nodes().into_iter().for_each(|node| site.holds_only(node, &[Trace::KubeProxy, leftover]));
        site.uninstall();
        site.nothing_has_restarted();
    });
}

pub fn kubeadm_upgrade_is_told_to_leave_it() {
    let site = Site::start();
    let (api, node) = (&site.cluster.api, site.cluster.nodes()[0]);
    // What kubeadm needs to take node1 for a control plane that it has made.
    api.apply(&json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {
            "name": "kube-apiserver-node1", "namespace": "kube-system",
            "labels": {"component": "kube-apiserver", "tier": "control-plane"},
            "annotations": {"kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint": "192.0.2.1:6443"},
        },
        "spec": {"nodeName": "node1", "containers": [{"name": "kube-apiserver", "image": "registry.example/pause:1"}]},
    }));
    site.run(r#"kubeadm init phase upload-config all --config kubeadm.yaml --kubeconfig "$KUBECONFIG""#);
    node.sh("echo 'containerRuntimeEndpoint: unix:///run/containerd/containerd.sock' > /var/lib/kubelet/instance-config.yaml");
    let (kubeadm, [admin, kubelet]) = (lab::program("kubeadm"), ["admin", "node1"].map(|user| api.kubeconfig(user)));
    node.sh(&format!(
        "mkdir -p /etc/kubernetes; cd /etc/kubernetes; cp {admin:?} admin.conf; cp {kubelet:?} kubelet.conf"
    ));
    // The lab's control plane is not in static pods, so the phases that replace those are left out.
    let upgrade = || {
        let others = "preflight,control-plane,kubeconfig,kubelet-config,bootstrap-token,addon/coredns,post-upgrade";
        node.sh(&format!(
            "env -i {kubeadm:?} upgrade apply $({kubeadm:?} version -o short) --yes --skip-phases={others}"
        ));
        let daemon_set = api.get("/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy");
        has_image(&daemon_set["spec"]["template"], TAG)
    };

    site.under_traffic(|| {
        site.swap_in();
        assert!(!upgrade(), "kubeadm leaves the image alone by itself now, so the manual is out of date");
        site.cluster.rolled_out("kube-system", "daemonset/kube-proxy");
        site.follows_changes();

        site.swap_in();
        site.manual("kubeadm-config");
        // Each upgrade writes kubeadm's ConfigMap again, and must keep the setting.
        assert!(upgrade() && upgrade(), "kubeadm has put kube-proxy back");
        site.is_served_by("kube-proxy", IPTABLES, &[]);
    });
}

/// A relay's open connections end with its process, so only new ones count.
pub fn a_relay_restarts_without_an_outage() {
    let site = Site::start();
    site.meanwhile(site.new_connections(), || {
        site.manual(SWAP);
        site.set_mode(Mode::Userspace);
        site.run("kubectl -n kube-system rollout restart daemonset/kube-proxy");
        site.is_served_by("kube-proxy", Mode::Userspace, &[]);
        site.set_mode(Mode::Nftables);
    });
}
