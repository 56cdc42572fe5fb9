//! Pods and Services that last for one behaviour.

use std::cell::Cell;
use std::sync::atomic::{AtomicU16, Ordering};

use lab::cluster::pod_spec;
use lab::{Host, NAMESPACE, Protocol, Seen, Service, Subject, Target, eventually, require};
use serde_json::{Value, json};

use crate::site::Site;

/// A pod serves on when it is deleted, so that only the proxy decides when traffic leaves it.
pub const DRAINS: (&str, u16) = ("DRAINS_FOR", 25);

pub struct Stage<'a> {
    pub site: &'a Site,
    pub subject: Subject,
    /// A pod on each node.
    pub clients: [&'a Host; 2],
    pub nodes: [&'a Host; 2],
    pub outside: &'a Host,
    /// The label `app` of this behaviour's pods.
    pub app: String,
    next_number: Cell<u16>,
    pods: Cell<u16>,
}

impl<'a> Stage<'a> {
    pub fn new(site: &'a Site, subject: Subject) -> Self {
        // No behaviour meets the addresses of the one before, whose flows may linger.
        static TURNS: AtomicU16 = AtomicU16::new(0);
        let number = 8 + 5 * (TURNS.fetch_add(1, Ordering::Relaxed) % 24);
        let (clients, nodes) = ([&site.clients[0], &site.clients[1]], site.cluster.nodes());
        let (outside, app) = (&site.cluster.outside, format!("b{number}"));
        Self { site, subject, clients, nodes, outside, app, next_number: number.into(), pods: 1.into() }
    }

    /// TCP and UDP on port 80, for this behaviour's pods. It is not applied yet.
    pub fn service(&self) -> Service {
        self.blank_service().selecting(&self.app)
    }

    /// The same with every kind of frontend.
    pub fn exposed(&self) -> Service {
        self.blank_service().exposed().selecting(&self.app)
    }

    pub fn blank_service(&self) -> Service {
        let number = self.next_number.replace(self.next_number.get() + 1);
        Service::numbered(&format!("s{number}"), number, Protocol::Tcp)
    }

    #[track_caller]
    pub fn apply(&self, service: Service) -> Service {
        self.create(service.object.clone());
        service
    }

    #[track_caller]
    pub fn create(&self, mut object: Value) {
        object["metadata"]["labels"]["behaviour"] = "true".into();
        self.site.cluster.api.apply(&object);
    }

    /// A ready pod on each of these nodes.
    #[track_caller]
    pub fn pods<const N: usize>(&self, nodes: [usize; N]) -> [Host; N] {
        self.pods_from(nodes.map(|node| (node, pod_spec(8080, &[DRAINS]))))
    }

    /// Returns once each serves, which is once it is ready unless it has a readiness gate.
    #[track_caller]
    pub fn pods_from<const N: usize>(&self, pods: [(usize, Value); N]) -> [Host; N] {
        let names = pods.map(|(node, mut spec)| {
            spec["nodeName"] = self.nodes[node].name.into();
            let name = format!("{}-pod{}", self.app, self.pods.replace(self.pods.get() + 1));
            let metadata = json!({"name": name, "namespace": NAMESPACE, "labels": {"app": self.app}});
            self.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}));
            name
        });
        names.map(|name| {
            self.site.cluster.eventually(&format!("{name} serves"), || {
                let pod = self.site.cluster.api.get(&format!("/api/v1/namespaces/{NAMESPACE}/pods/{name}"));
                require(pod["status"]["containerStatuses"][0]["ready"] == true, &pod["status"])
            });
            self.site.cluster.enter(NAMESPACE, &name)
        })
    }

    /// Begins a pod's graceful end.
    pub fn terminate(&self, pod: &Host) {
        self.site.cluster.api.must("DELETE", &format!("/api/v1/namespaces/{NAMESPACE}/pods/{}", pod.name), &json!({}));
    }

    /// The condition that [`gated`] waits for.
    pub fn set_ready(&self, pod: &Host, is_ready: bool) {
        let status = if is_ready { "True" } else { "False" };
        let patch = json!({"status": {"conditions": [{"type": GATE, "status": status}]}});
        self.site.run(&format!("kubectl -n {NAMESPACE} patch pod {} --subresource status -p '{patch}'", pod.name));
    }

    pub fn clear(self) {
        let kinds = "daemonsets,services,endpointslices,pods";
        self.site.run(&format!("kubectl -n {NAMESPACE} delete {kinds} -l behaviour --force --wait=false"));
    }
}

const GATE: &str = "example.com/ready";

/// A pod that is not ready until [`Stage::set_ready`] says so.
pub fn gated() -> Value {
    let mut spec = pod_spec(8080, &[DRAINS]);
    spec["readinessGates"] = json!([{"conditionType": GATE}]);
    spec
}

/// Controllers make a change in several steps, so nothing is known of the answers on the way.
#[track_caller]
pub fn reaches(client: &Host, target: &Target, backends: &[&Host]) {
    client.forgets(target).reaches(target, backends);
}

/// Over TCP and UDP.
#[track_caller]
pub fn reaches_both(client: &Host, target: &Target, backends: &[&Host]) {
    [Protocol::Tcp, Protocol::Udp].into_iter().for_each(|it| reaches(client, &target.clone().over(it), backends));
}

#[track_caller]
pub fn reaches_as(client: &Host, target: &Target, backends: &[&Host], seen: Seen) {
    client.forgets(target).reaches_as(target, backends, seen);
}

#[track_caller]
pub fn is_refused(client: &Host, target: &Target) {
    client.forgets(target).is_refused(target);
}

/// Whether that is a refusal, a drop or a way out of the cluster depends on the mode.
#[track_caller]
pub fn reaches_no_pod(client: &Host, target: &Target) {
    for address in &target.addresses {
        eventually(&format!("{} reaches no pod at {address}", client.name), || {
            let mut outcomes = (0..2).map(|_| client.probe(*address, target.protocol));
            outcomes.try_for_each(|it| require(it.backend().is_none_or(|name| name == "elsewhere"), &it))
        });
    }
}
