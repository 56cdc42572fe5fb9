//! kube-proxy and CoreDNS, as kubeadm installs them.

use serde_json::json;

use super::Cluster;
use crate::{CLUSTER_CIDRS, Family, SERVICE_CIDRS, require};

/// kubeadm's own needs a later CoreDNS, and a resolver outside.
const COREFILE: &str = ".:53 {
    errors
    health {
        lameduck 5s
    }
    ready
    kubernetes cluster.local
}";

pub fn install(cluster: &Cluster, mode: &str) {
    let (version, api) = (cluster.run("kubeadm version --output short"), "kubeadm.k8s.io/v1beta4");
    let configuration = [
        json!({
            "apiVersion": api, "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": cluster.api.fabric.addresses[Family::V4]},
            "nodeRegistration": {"name": "node1", "criSocket": "unix:///run/containerd/containerd.sock"},
        }),
        json!({
            "apiVersion": api, "kind": "ClusterConfiguration", "kubernetesVersion": version.trim(),
            "networking": {"podSubnet": "10.244.0.0/16,fd00:244::/56", "serviceSubnet": SERVICE_CIDRS.join(",")},
        }),
        // The conntrack limit is the whole machine's.
        json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "mode": mode,
            "clusterCIDR": CLUSTER_CIDRS.join(","), "conntrack": {"maxPerCore": 0}, "oomScoreAdj": 0,
        }),
    ];
    let text = String::from_iter(configuration.iter().map(|document| format!("---\n{document}\n")));
    std::fs::write(cluster.folder.0.join("kubeadm.yaml"), text).expect("a file");
    cluster.eventually("both nodes are ready", || {
        let nodes = cluster.api.get("/api/v1/nodes");
        let is_ready = |index: usize| {
            let node = &nodes["items"][index];
            node["status"].to_string().contains("KubeletReady") && node["spec"]["taints"].is_null()
        };
        require(is_ready(0) && is_ready(1), nodes["items"].as_array().map(Vec::len))
    });
    cluster.run(r#"kubeadm init phase addon kube-proxy --config kubeadm.yaml --kubeconfig "$KUBECONFIG""#);
    cluster.rolled_out("kube-system", "daemonset/kube-proxy");

    let manifests = cluster.run("kubeadm init phase addon coredns --config kubeadm.yaml --print-manifest");
    for mut object in serde_saphyr::from_multiple::<serde_json::Value>(&manifests).expect("YAML documents") {
        if object["kind"] == "ConfigMap" {
            object["data"]["Corefile"] = COREFILE.into();
        } else if let Some(container) = object.pointer_mut("/spec/template/spec/containers/0") {
            container["image"] = "registry.example/coredns:lab".into();
            container["readinessProbe"]["periodSeconds"] = 1.into();
            // This CoreDNS passes /ready up to 100 ms before it binds its port, and would refuse a query meanwhile.
            container["startupProbe"] = json!({"tcpSocket": {"port": 53}, "periodSeconds": 1, "failureThreshold": 120});
        }
        cluster.api.apply(&object);
    }
}
