//! One scenario's world.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU16, Ordering};

use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::host::unique_number;
use crate::{
    CLUSTER_CIDRS, ControlPlane, Endpoint, Family, Hook, Host, NAMESPACE, PerFamily, Protocol, Proxy, Service, Subject,
    Wiring, backend, eventually, network, scratch,
};

/// Every host serves TCP and UDP on ports 8080 and 8081.
pub struct Lab<'a> {
    pub subject: Subject,
    pub wiring: Wiring,
    pub api: &'a ControlPlane,
    /// Answers for Service addresses that no node has taken.
    pub elsewhere: &'a Host,
    /// A folder for the scenario's files.
    pub folder: PathBuf,
    backends: Runtime,
    ports: [String; 3],
    services: AtomicU16,
    keeps_objects: bool,
    // Pods come before nodes, so that their cgroups go first.
    pub client: Host,
    pub a: Host,
    pub a2: Host,
    pub b: Host,
    pub b2: Host,
    /// In `zone-1`, with the pods `client`, `a` and `a2`.
    pub node1: Host,
    /// In `zone-2`, with the pods `b` and `b2`.
    pub node2: Host,
    pub outside: Host,
}

impl<'a> Lab<'a> {
    pub fn new(api: &'a ControlPlane, subject: Subject, wiring: Wiring) -> Self {
        let fabric = &api.fabric;
        let (node1, port1) = wired_node(fabric, "node1", subject, wiring);
        let (node2, port2) = wired_node(fabric, "node2", subject, wiring);
        let (outside, port3) = network::outside(fabric);
        let lab = Self {
            subject,
            wiring,
            api,
            elsewhere: fabric,
            folder: scratch().join(format!("lab-{}", unique_number())),
            backends: tokio::runtime::Builder::new_multi_thread()
                .worker_threads(1)
                .enable_all()
                .build()
                .expect("a runtime"),
            ports: [port1, port2, port3],
            services: AtomicU16::new(1),
            keeps_objects: false,
            client: network::pod(&node1, 1, "client", 9, wiring),
            a: network::pod(&node1, 1, "a", 11, wiring),
            a2: network::pod(&node1, 1, "a2", 12, wiring),
            b: network::pod(&node2, 2, "b", 21, wiring),
            b2: network::pod(&node2, 2, "b2", 22, wiring),
            node1,
            node2,
            outside,
        };
        std::fs::create_dir(&lab.folder).expect("a folder for the scenario");
        lab.hosts().into_iter().for_each(|host| lab.furnish(host));
        lab.wait_for_links(&[&lab.hosts()[..], &[lab.elsewhere]].concat());
        lab
    }

    /// One more node, with the fabric's end of its link.
    pub(crate) fn node(&self, name: &'static str) -> (Host, String) {
        wired_node(self.elsewhere, name, self.subject, self.wiring)
    }

    /// Starts the host's backends, and makes a node known.
    pub(crate) fn furnish(&self, host: &Host) {
        host.memory.subject.get_or_init(|| self.subject);
        for (family, port) in Family::ALL.into_iter().flat_map(|family| backend::PORTS.map(|port| (family, port))) {
            self.serve(host, (host.addresses[family], port).into());
        }
        if host.node != Some(host.name) {
            return;
        }
        if self.subject.is_iptables() {
            // As the kubelet does, to show which variant the node uses.
            host.sh(&format!("iptables-{} -t mangle -N KUBE-IPTABLES-HINT", self.subject.variant().name()));
        }
        if self.api.has_api() {
            self.api.apply(&self.node_object(host));
        }
    }

    /// Leaves the objects on the API server for the next lab.
    pub fn keeping_objects(mut self) -> Self {
        self.keeps_objects = true;
        self
    }

    pub fn hosts(&self) -> [&Host; 8] {
        [&self.client, &self.a, &self.a2, &self.b, &self.b2, &self.node1, &self.node2, &self.outside]
    }

    /// The other end of node1's `eth0`, which is in [`Self::elsewhere`].
    pub fn uplink(&self) -> &str {
        &self.ports[0]
    }

    /// Starts a backend on one more address or port of `host`.
    pub fn serve(&self, host: &Host, address: SocketAddr) {
        backend::serve(&self.backends, host, host.name, address);
    }

    /// Gives a pod on a bridge more addresses, each of which serves as a pod of its own: `b-0`, `b-1` and so on.
    pub fn replicas(&self, pod: &Host, count: u8) -> Vec<Endpoint> {
        let replica = |index: u8| {
            let name = &*format!("{}-{index}", pod.name).leak();
            let addresses = PerFamily::from_fn(|family| {
                let base = pod.addresses[family].to_string();
                let prefix = base.trim_end_matches(|it: char| it.is_ascii_digit());
                format!("{prefix}{}", 100 + index).parse().expect("an address")
            });
            // Unless it is deprecated, IPv6 may take it for the pod's own connections.
            pod.ip(&format!(
                "address add {}/32 dev eth0\naddress add {}/128 dev eth0 preferred_lft 0",
                addresses[Family::V4],
                addresses[Family::V6]
            ));
            for family in Family::ALL {
                backend::serve(&self.backends, pod, name, (addresses[family], backend::PORTS[0]).into());
            }
            Endpoint { addresses, ..pod.named_endpoint() }.named(name)
        };
        (0..count).map(replica).collect()
    }

    /// Makes these hosts answer SCTP. A kernel with an SCTP stack would abort what it does not know, so that is muted.
    pub fn speak_sctp(&self, hosts: &[&Host]) {
        for host in hosts {
            host.nft("table inet mute { chain out { type filter hook output priority -400; meta l4proto sctp @th,96,8 6 drop; }; }");
            Family::ALL.into_iter().for_each(|family| backend::serve_sctp(&self.backends, host, family));
        }
    }

    pub fn set_bridge_netfilter(&self, on: bool) {
        network::bridge_netfilter(&self.node1, on);
    }

    pub fn node_object(&self, node: &Host) -> Value {
        let number = number_of(node.name);
        let (cidrs, addresses) = (network::pod_cidrs(number), Family::ALL.map(|family| node.addresses[family]));
        json!({
            "apiVersion": "v1", "kind": "Node",
            "metadata": {"name": node.name, "labels": {"topology.kubernetes.io/zone": format!("zone-{number}")}},
            "spec": {"podCIDR": cidrs[0], "podCIDRs": cidrs},
            "status": {"addresses": addresses.map(|address| json!({"type": "InternalIP", "address": address}))},
        })
    }

    pub fn service(&self, name: &str, protocol: Protocol) -> Service {
        Service::numbered(name, self.services.fetch_add(1, Ordering::Relaxed), protocol)
    }

    /// Writes the Service and its slices to the API server.
    #[track_caller]
    pub fn apply(&self, service: Service) -> Service {
        service.objects().iter().for_each(|object| self.api.apply(object));
        service
    }

    /// Writes only the slices.
    #[track_caller]
    pub fn apply_endpoints(&self, service: Service) -> Service {
        service.slices().iter().for_each(|slice| self.api.apply(slice));
        service
    }

    /// Starts the subject on node1 with the cluster's CIDRs and `flags`, and waits for its first sync.
    #[track_caller]
    pub fn start(&self, flags: &[&str]) -> Proxy<'_> {
        self.start_on(&self.node1, flags)
    }

    #[track_caller]
    pub fn start_on<'n>(&self, node: &'n Host, flags: &[&str]) -> Proxy<'n> {
        self.spawn(node, &[&[&*Self::cluster_cidr_flag()], flags].concat()).synced(&Family::ALL)
    }

    /// Starts the subject with only the API server's address and `flags`, and does not wait.
    pub fn spawn<'n>(&self, node: &'n Host, flags: &[&str]) -> Proxy<'n> {
        Proxy::spawn(node, self.subject.command(node).arg("--kubeconfig").arg(self.api.kubeconfig("proxy")).args(flags))
    }

    pub fn cluster_cidr_flag() -> String {
        format!("--cluster-cidr={}", CLUSTER_CIDRS.join(","))
    }

    /// Waits until node1's proxy has applied every Service and slice written so far. Each watch keeps its order, so
    /// a new Service that answers shows that.
    #[track_caller]
    pub fn settle(&self) {
        let name = format!("marker-{}", unique_number());
        let marker = self.apply(self.service(&name, Protocol::Tcp).to(&[&self.a]));
        self.node1.reaches(&marker.cluster(), &[&self.a]);
    }

    /// Waits for a Warning Event about a Service, and returns its text.
    #[track_caller]
    pub fn event(&self, service: &Service, reason: &str) -> String {
        eventually(&format!("an Event {reason} about {}", service.name), || {
            let events = self.api.get(&format!("/apis/events.k8s.io/v1/namespaces/{NAMESPACE}/events"));
            let is_wanted = |it: &&Value| {
                it["reason"] == reason && it["regarding"]["name"] == *service.name && it["type"] == "Warning"
            };
            let event = events["items"].as_array().into_iter().flatten().find(is_wanted);
            event.and_then(|event| event["note"].as_str()).map(str::to_owned).ok_or_else(|| events.to_string())
        })
    }

    pub(crate) fn wait_for_links(&self, hosts: &[&Host]) {
        hosts.iter().for_each(|host| self.client.waits_for(host));
    }
}

fn number_of(node: &str) -> u8 {
    node.trim_start_matches("node").parse().expect("a node's name ends in its number")
}

fn wired_node(fabric: &Host, name: &'static str, subject: Subject, wiring: Wiring) -> (Host, String) {
    let (node, port) = network::node(fabric, name, number_of(name), wiring);
    if subject.edge == Some(Hook::Xdp) {
        network::fit_for_xdp(fabric, &port);
    }
    (node, port)
}

impl Drop for Lab<'_> {
    fn drop(&mut self) {
        _ = std::fs::remove_dir_all(&self.folder);
        // After a failure the control plane is thrown away.
        if !std::thread::panicking() {
            network::unplug(self.elsewhere, &self.ports);
            if self.api.has_api() && !self.keeps_objects {
                self.api.clear();
            }
        }
    }
}
