//! The small application that the cluster serves. Its pods run src/bin/app.rs.

use serde_json::{Value, json};

use super::Cluster;
use crate::{NAMESPACE, Protocol, Service};

pub const HOST_PORT: u16 = 8888;

#[derive(Clone)]
pub struct Application {
    /// TCP and UDP, to the Deployment `web`.
    pub web: Service,
    /// To the DaemonSet `client`, whose pods stay through a drain and have a hostPort.
    pub steady: Service,
}

/// A pod that serves `port` and the next one, with `variables` for the application.
pub fn pod_spec(port: u16, variables: &[(&str, u16)]) -> Value {
    let of_pod = |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let mut environment = vec![of_pod("POD_NAME", "metadata.name"), of_pod("POD_IPS", "status.podIPs")];
    let variables = variables.iter().copied().chain([("PORT", port)]);
    environment.extend(variables.map(|(name, value)| json!({"name": name, "value": value.to_string()})));
    json!({
        "automountServiceAccountToken": false, "enableServiceLinks": false,
        "containers": [{
            "name": "app", "image": "registry.example/app:1", "env": environment,
            "readinessProbe": {"tcpSocket": {"port": port - 1}, "periodSeconds": 1, "failureThreshold": 1},
        }],
    })
}

pub fn workload(kind: &str, name: &str, pod: Value) -> Value {
    let labels = json!({"app": name});
    json!({
        "apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    })
}

impl Service {
    /// Leaves its endpoints to the controller, and serves both TCP and UDP.
    pub fn selecting(mut self, app: &str) -> Self {
        let port = |protocol: &str| {
            let node_port = &self.object["spec"]["ports"][0]["nodePort"];
            json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": 80, "targetPort": 8080, "nodePort": node_port})
        };
        self.object["spec"]["ports"] = json!([port("TCP"), port("UDP")]);
        self.with(json!({"selector": {"app": app}}))
    }
}

impl Application {
    pub fn install(cluster: &Cluster) -> Self {
        // As a well-made application does, it turns unready before it ends.
        let mut pod = pod_spec(8080, &[("SERVES_FOR", 1), ("DRAINS_FOR", 5)]);
        pod["topologySpreadConstraints"] = json!([{
            "topologyKey": "kubernetes.io/hostname", "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": {"app": "web"}}, "matchLabelKeys": ["pod-template-hash"],
        }]);
        let mut deployment = workload("Deployment", "web", pod);
        deployment["spec"]["replicas"] = 2.into();
        let mut pod = pod_spec(8080, &[]);
        pod["containers"][0]["ports"] = json!([{"containerPort": 8081, "hostPort": HOST_PORT}]);
        let [web, steady] = [("web", 1, "web"), ("steady", 2, "client")]
            .map(|(name, number, app)| Service::numbered(name, number, Protocol::Tcp).exposed().selecting(app));
        for object in [&deployment, &workload("DaemonSet", "client", pod), &web.object, &steady.object] {
            cluster.api.apply(object);
        }
        for (namespace, workload) in
            [(NAMESPACE, "deployment/web"), (NAMESPACE, "daemonset/client"), ("kube-system", "deployment/coredns")]
        {
            cluster.rolled_out(namespace, workload);
        }
        Self { web, steady }
    }
}
