//! Affinity, traffic policies and traffic distribution.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use lab::Protocol::{Tcp, Udp};
use lab::cluster::{pod_spec, workload};
use lab::{Host, NAMESPACE, Protocol, Seen, Target, eventually, eventually_within, require};
use serde_json::json;

use super::stage::*;
use crate::traffic::new_connections;

fn backends_of(client: &Host, address: SocketAddr, protocol: Protocol) -> BTreeSet<Option<String>> {
    (0..40).map(|_| client.probe_once(address, protocol).backend().map(str::to_owned)).collect()
}

pub fn affinity_holds_switches_and_times_out(stage: &Stage<'_>) {
    let ([client, _], [node, _], [first, second]) = (stage.clients, stage.nodes, stage.pods([0, 0]));
    let services = [stage.exposed(), stage.exposed().external_local()];
    let ways = || {
        let each = services.iter().flat_map(|it| {
            [(client, it.cluster()), (stage.outside, it.node_port(node)), (stage.outside, it.balancer())]
        });
        each.flat_map(|(client, target)| [Tcp, Udp].map(|protocol| (client, target.clone().over(protocol))))
    };
    let is_spread = || {
        services.iter().for_each(|service| drop(stage.apply(service.clone().with(json!({"sessionAffinity": "None"})))));
        ways().for_each(|(client, target)| reaches(client, &target, &[&first, &second]));
    };
    is_spread();
    services.iter().for_each(|service| drop(stage.apply(service.clone().sticky(600))));
    for (client, target) in ways() {
        for address in target.addresses {
            let backends = || backends_of(client, address, target.protocol);
            let chosen =
                eventually("affinity begins", || Some(backends()).filter(|it| it.len() == 1).ok_or("spread".into()));
            assert!(backends() == chosen && !chosen.contains(&None), "{address} left {chosen:?}");
        }
    }
    is_spread();

    let service = stage.apply(services[0].clone().sticky(1));
    let ways = [(client, service.cluster().addresses[0]), (stage.outside, service.node_port(node).addresses[1])];
    let mut seen = [BTreeSet::new(), BTreeSet::new()];
    eventually("affinity begins", || {
        require(ways.iter().all(|(client, it)| backends_of(client, *it, Tcp).len() == 1), "spread")
    });
    eventually_within(Duration::from_secs(90), "idle clients are assigned afresh", || {
        std::thread::sleep(Duration::from_millis(1500));
        ways.iter().zip(&mut seen).for_each(|((client, it), seen)| seen.extend(backends_of(client, *it, Tcp)));
        assert!(seen.iter().all(|it| !it.contains(&None)), "{seen:?}");
        require(seen.iter().all(|it| it.len() == 2), &seen)
    });
}

pub fn the_internal_local_policy_holds_on_the_hosts_network(stage: &Stage<'_>) {
    let (mut service, mut on_host) = (stage.service(), pod_spec(9090, &[DRAINS]));
    let is_local = |service: &lab::Service, pod: &Host| {
        let target = stage.apply(service.clone().internal_local()).cluster();
        [stage.clients[0], stage.nodes[0]].into_iter().for_each(|client| reaches_both(client, &target, &[pod]));
        [stage.clients[1], stage.nodes[1]].into_iter().for_each(|client| client.forgets(&target).is_dropped(&target));
    };
    let [pod] = stage.pods([0]);
    is_local(&service, &pod);

    stage.site.run(&format!("kubectl -n {NAMESPACE} label pod {} app-", pod.name));
    on_host["hostNetwork"] = true.into();
    let [pod] = stage.pods_from([(0, on_host)]);
    service = stage.service();
    (0..2).for_each(|index| service.object["spec"]["ports"][index]["targetPort"] = 9090.into());
    let target = stage.apply(service.clone()).cluster();
    stage.site.inside().for_each(|client| reaches_both(client, &target, &[&pod]));
    is_local(&service, &pod);
}

pub fn the_health_check_follows_the_external_policy(stage: &Stage<'_>) {
    let ([pod], [with, without], outside) = (stage.pods([0]), stage.nodes, stage.outside);
    let everywhere = stage.exposed().with(json!({"externalTrafficPolicy": "Cluster"}));
    let health = |node: &Host| Target::new(&node.addresses, everywhere.health_check_port(), Tcp);
    for _ in 0..2 {
        let local = stage.apply(everywhere.clone().external_local());
        for (node, status) in [(with, 200), (without, 503)] {
            health(node)
                .addresses
                .into_iter()
                .for_each(|address| drop(outside.gets_status(address, "/healthz", status)));
        }
        for target in [local.node_port(with), local.balancer()] {
            reaches_as(outside, &target, &[&pod], Seen::Client);
        }
        outside.forgets(&local.node_port(without)).is_dropped(&local.node_port(without));
        // From within the cluster the policy does not count.
        reaches(stage.clients[1], &local.balancer(), &[&pod]);

        stage.apply(everywhere.clone());
        for node in stage.nodes {
            is_refused(outside, &health(node));
            reaches_as(outside, &everywhere.node_port(node), &[&pod], Seen::Masqueraded);
        }
    }
}

/// Each node is a zone.
pub fn traffic_stays_close_and_falls_back(stage: &Stage<'_>) {
    let pods = stage.pods([0, 1]);
    let mut by_hints = stage.service();
    by_hints.object["metadata"]["annotations"]["service.kubernetes.io/topology-mode"] = "Auto".into();
    let preferring = ["PreferClose", "PreferSameZone", "PreferSameNode"]
        .map(|it| stage.service().with(json!({"trafficDistribution": it})));
    let targets =
        Vec::from_iter(preferring.into_iter().chain([by_hints]).map(|service| stage.apply(service).cluster()));
    for (client, pod) in stage.clients.into_iter().zip(&pods) {
        targets.iter().for_each(|target| reaches(client, target, &[pod]));
    }
    stage.terminate(&pods[0]);
    targets.iter().for_each(|target| reaches(stage.clients[0], target, &[&pods[1]]));
}

pub fn a_balancer_loses_nothing_in_a_rolling_update(stage: &Stage<'_>) {
    let mut daemon_set = workload("DaemonSet", &stage.app, pod_spec(8080, &[("SERVES_FOR", 1), ("DRAINS_FOR", 3)]));
    daemon_set["spec"]["updateStrategy"]["rollingUpdate"] = json!({"maxSurge": 1, "maxUnavailable": 0});
    stage.create(daemon_set);
    let name = format!("daemonset/{}", stage.app);
    let roll_out = || stage.site.run(&format!("kubectl -n {NAMESPACE} rollout status {name}"));
    roll_out();
    let [everywhere, local] = [stage.exposed(), stage.exposed().external_local()].map(|it| stage.apply(it).balancer());
    let pods = stage.site.cluster.enter_all(NAMESPACE, &format!("app={}", stage.app));
    reaches(stage.outside, &everywhere, &[&pods[0], &pods[1]]);
    reaches(stage.outside, &local, &[&pods[0]]);
    drop(pods);

    let checks = [everywhere, local].map(|target| new_connections(stage.outside, target, &stage.app));
    stage.site.meanwhile(checks.into(), || {
        stage.site.run(&format!("kubectl -n {NAMESPACE} rollout restart {name}"));
        roll_out();
        stage.site.cluster.eventually("the old pods are gone", || {
            require(stage.site.cluster.pods(NAMESPACE, &format!("app={}", stage.app)).len() == 2, "not yet")
        });
    });
}
