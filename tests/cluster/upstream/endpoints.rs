//! Which pods a Service leads to.

use lab::Protocol::Tcp;
use lab::cluster::pod_spec;
use lab::{NAMESPACE, Outcome, Seen, Target};
use serde_json::{Value, json};

use super::stage::*;

fn naming(port: u16, name: &str) -> Value {
    let mut spec = pod_spec(port, &[DRAINS]);
    spec["containers"][0]["ports"] = json!([{"name": name, "containerPort": port}]);
    spec
}

pub fn named_ports_follow_each_pod_and_its_sidecar(stage: &Stage<'_>) {
    let [client, _] = stage.clients;
    let port = |number: u16, target: Value| json!({"name": format!("p{number}"), "port": number, "targetPort": target});
    let ports = [port(80, "main".into()), port(81, "side".into()), port(82, 7071.into())];
    let service = stage.apply(stage.service().with(json!({"ports": ports})));
    is_refused(client, &service.cluster());

    let mut with_sidecar = naming(9090, "main");
    with_sidecar["initContainers"] = naming(7070, "side")["containers"].take();
    with_sidecar["initContainers"][0]["name"] = "sidecar".into();
    with_sidecar["initContainers"][0]["restartPolicy"] = "Always".into();
    let [first] = stage.pods_from([(0, naming(8080, "main"))]);
    reaches(client, &service.cluster(), &[&first]);
    is_refused(client, &service.cluster().port(81));

    let [second] = stage.pods_from([(1, with_sidecar)]);
    reaches(client, &service.cluster(), &[&first, &second]);
    stage.terminate(&first);
    reaches(client, &service.cluster(), &[&second]);
    for (number, wanted) in [(80, 9090), (81, 7070), (82, 7071)] {
        let target = service.cluster().port(number);
        reaches(client, &target, &[&second]);
        let outcome = client.probe_once(target.addresses[0], Tcp);
        assert!(matches!(&outcome, Outcome::Answered(answer) if answer.port == wanted), "{outcome:?}");
    }
}

pub fn ports_and_addresses_span_slices(stage: &Stage<'_>) {
    let [first, second] = stage.pods([0, 1]);
    let ports = [("one", 80), ("two", 81)].map(|(name, port)| json!({"name": name, "port": port, "protocol": "TCP"}));
    let service = stage.apply(stage.blank_service().with(json!({"ports": ports})));
    for (suffix, port, pod) in [("a", 0, &first), ("b", 0, &second), ("c", 1, &second)] {
        let part = service.clone().with(json!({"ports": [ports[port]]})).to(&[pod]);
        part.slices_named(suffix).into_iter().for_each(|slice| stage.create(slice));
    }
    reaches(stage.clients[0], &service.cluster(), &[&first, &second]);
    reaches(stage.clients[0], &service.cluster().port(81), &[&second]);
}

pub fn a_pod_sees_its_client_and_reaches_itself(stage: &Stage<'_>) {
    let (service, pods) = (stage.apply(stage.service()), stage.pods([0, 1]));
    let backends = [&pods[0], &pods[1]];
    stage.clients.into_iter().for_each(|client| reaches_as(client, &service.cluster(), &backends, Seen::Client));
    // Over the bridge on one node, and over a route on the other.
    pods.iter().for_each(|pod| reaches_both(pod, &service.cluster(), &backends));
}

pub fn a_failed_or_evicted_pod_is_refused(stage: &Stage<'_>) {
    let ([client, _], cluster) = (stage.clients, &stage.site.cluster);
    let service = stage.apply(stage.service());
    let ends = [
        // The kubelet ends this one, and its object stays, as after an eviction for want of room.
        (
            "kubectl -n lab patch pod POD -p '{\"spec\": {\"activeDeadlineSeconds\": 1}}'",
            "--for jsonpath={.status.phase}=Failed",
        ),
        ("kubectl create --raw /api/v1/namespaces/lab/pods/POD/eviction -f - <<<'EVICTION'", "--for delete"),
    ];
    for (end, state) in ends {
        let [pod] = stage.pods_from([(1, pod_spec(8080, &[]))]);
        reaches(client, &service.cluster(), &[&pod]);
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}});
        let (name, end) = (pod.name, end.replace("POD", pod.name).replace("EVICTION", &eviction.to_string()));
        drop(pod);
        cluster.run(&format!("{end}\nkubectl -n {NAMESPACE} wait pod/{name} {state} --timeout 100s"));
        // A refusal must come from the rules, as nothing has the pod's address any longer.
        is_refused(client, &service.cluster());
    }
}

pub fn unready_pods_serve_only_if_published(stage: &Stage<'_>) {
    let ([client, _], [node, _]) = (stage.clients, stage.nodes);
    let publishing = stage.apply(stage.exposed().with(json!({"publishNotReadyAddresses": true})));
    let strict = stage.apply(stage.exposed());
    let [pod] = stage.pods_from([(1, gated())]);
    for is_terminating in [false, true] {
        if is_terminating {
            stage.terminate(&pod);
            stage.site.cluster.eventually("the endpoint terminates", || {
                let path = format!(
                    "/apis/discovery.k8s.io/v1/endpointslices?labelSelector=kubernetes.io/service-name={}",
                    publishing.name
                );
                let slices = stage.site.cluster.api.get(&path).to_string();
                lab::require(slices.matches("\"terminating\":true").count() == 2, slices)
            });
        }
        reaches(client, &publishing.cluster(), &[&pod]);
        reaches(stage.outside, &publishing.node_port(node), &[&pod]);
        is_refused(client, &strict.cluster());
        is_refused(stage.outside, &strict.node_port(node));
    }
}

pub fn terminating_pods_are_the_fallback_under_every_policy(stage: &Stage<'_>) {
    let mut spec = pod_spec(8080, &[("SERVES_FOR", 100)]);
    spec["terminationGracePeriodSeconds"] = 100.into();
    let ([pod], [near, far]) = (stage.pods_from([(0, spec)]), stage.clients);
    let (everywhere, local) =
        (stage.apply(stage.exposed()), stage.apply(stage.exposed().external_local().internal_local()));
    let health = Target::new(&stage.nodes[0].addresses, local.health_check_port(), Tcp).addresses[0];
    stage.outside.gets_status(health, "/healthz", 200);

    stage.terminate(&pod);
    stage.outside.gets_status(health, "/healthz", 503);
    for (client, node) in stage.clients.into_iter().zip(stage.nodes) {
        reaches(client, &everywhere.cluster(), &[&pod]);
        reaches(stage.outside, &everywhere.node_port(node), &[&pod]);
    }
    reaches(near, &local.cluster(), &[&pod]);
    reaches_as(stage.outside, &local.node_port(stage.nodes[0]), &[&pod], Seen::Client);
    far.is_dropped(&local.cluster());
    stage.outside.is_dropped(&local.node_port(stage.nodes[1]));
}
