//! The truth table of traffic policies, and the detectors that decide who is a pod.

use crate::support::*;

scenarios! {
    cluster_ip_with_cluster_policy,
    cluster_ip_with_local_policy,
    external_frontends_with_cluster_policy,
    external_frontends_with_local_policy,
    external_frontends_with_local_policy: wired(Wiring::Vxlan),
    each_policy_leaves_the_other_frontends_alone,
    without_any_endpoint_local_policies_refuse,
    a_proxied_balancer_address_is_left_alone,
    masquerade_all_covers_cluster_ips_only,
    without_a_detector_nothing_is_a_pod: not_relayed("it is about masquerading"),
    node_cidr_detects_this_nodes_pods,
    a_bridge_detects_pods: bridged(),
    an_interface_prefix_detects_pods: wired(Wiring::Routed),
}

/// Towards a local pod, masquerading shows the bridge's address. Without a bridge it leaves the node's own.
fn from_node_to_pod(lab: &Lab<'_>) -> Seen {
    if lab.wiring == Wiring::Routed { Seen::Client } else { Seen::Masqueraded }
}

fn cluster_ip_with_cluster_policy(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a, &lab.b]));
    lab.client.reaches_as(&web.cluster(), &[&lab.a, &lab.b], kept(lab));
    lab.outside.reaches_as(&web.cluster(), &[&lab.a, &lab.b], Seen::Masqueraded);

    let web = lab.apply_endpoints(web.to(&[&lab.a]));
    lab.node1.reaches_as(&web.cluster(), &[&lab.a], from_node_to_pod(lab));
}

fn cluster_ip_with_local_policy(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let web = lab.apply(lab.service("web", Tcp).internal_local().to(&[&lab.a, &lab.b]));
    lab.client.reaches_as(&web.cluster(), &[&lab.a], kept(lab));
    lab.node1.reaches_as(&web.cluster(), &[&lab.a], from_node_to_pod(lab));
    lab.outside.reaches_as(&web.cluster(), &[&lab.a], Seen::Masqueraded);

    let web = lab.apply_endpoints(web.to(&[&lab.b]));
    [&lab.client, &lab.node1, &lab.outside].iter().for_each(|client| client.is_dropped(&web.cluster()));
}

fn external_frontends_with_cluster_policy(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let web = lab.apply(lab.service("web", Tcp).exposed().to(&[&lab.a, &lab.b]));
    for target in web.externals(&lab.node1) {
        lab.client.reaches_as(&target, &[&lab.a, &lab.b], Seen::Masqueraded);
        lab.outside.reaches_as(&target, &[&lab.a, &lab.b], Seen::Masqueraded);
    }

    let web = lab.apply_endpoints(web.to(&[&lab.a]));
    web.externals(&lab.node1).iter().for_each(|target| lab.node1.reaches_as(target, &[&lab.a], from_node_to_pod(lab)));
}

fn external_frontends_with_local_policy(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let web = lab.apply(lab.service("web", Tcp).exposed().external_local().to(&[&lab.a, &lab.b]));
    for target in web.externals(&lab.node1) {
        lab.client.reaches_as(&target, &[&lab.a, &lab.b], kept(lab));
        lab.node1.reaches(&target, &[&lab.a, &lab.b]);
        lab.outside.reaches_as(&target, &[&lab.a], kept(lab));
    }

    let web = lab.apply_endpoints(web.to(&[&lab.a]));
    lab.node1.reaches_as(&web.balancer(), &[&lab.a], from_node_to_pod(lab));
    lab.a.reaches_as(&web.balancer(), &[&lab.a], Seen::Masqueraded);

    let web = lab.apply_endpoints(web.to(&[&lab.b]));
    for target in web.externals(&lab.node1) {
        lab.client.reaches_as(&target, &[&lab.b], kept(lab));
        lab.node1.reaches(&target, &[&lab.b]);
        lab.outside.is_dropped(&target);
    }
}

fn each_policy_leaves_the_other_frontends_alone(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let internal = lab.apply(lab.service("internal", Tcp).exposed().internal_local().to(&[&lab.a, &lab.b]));
    let external = lab.apply(lab.service("external", Tcp).exposed().external_local().to(&[&lab.a, &lab.b]));

    lab.client.reaches(&internal.balancer(), &[&lab.a, &lab.b]);
    lab.outside.reaches(&external.cluster(), &[&lab.a, &lab.b]);
}

fn without_any_endpoint_local_policies_refuse(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let web = lab.apply(
        lab.service("web", Tcp).exposed().external_local().internal_local().to_endpoints([lab.b.endpoint().unready()]),
    );

    for target in web.frontends(&lab.node1) {
        lab.client.is_refused(&target);
        lab.outside.is_refused(&target);
    }
}

fn a_proxied_balancer_address_is_left_alone(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let mut web = lab.apply(lab.service("web", Tcp).exposed().to(&[&lab.a]));
    lab.client.reaches(&web.balancer(), &[&lab.a]);

    let ingress = web.object["status"]["loadBalancer"]["ingress"].as_array_mut().unwrap();
    ingress.iter_mut().for_each(|entry| entry["ipMode"] = json!("Proxy"));
    ingress.push(json!({"hostname": "balancer.example"}));
    let web = lab.apply(web);

    for client in [&lab.client, &lab.node1] {
        client.reaches_as(&web.balancer(), &[lab.elsewhere], Seen::Client);
        client.reaches(&web.external(), &[&lab.a]);
    }
}

fn masquerade_all_covers_cluster_ips_only(lab: &Lab<'_>) {
    let _proxy = lab.start(&["--masquerade-all"]);
    let web = lab.apply(lab.service("web", Tcp).exposed().external_local().to(&[&lab.a]));

    lab.client.reaches_as(&web.cluster(), &[&lab.a], Seen::Masqueraded);
    lab.client.reaches_as(&web.balancer(), &[&lab.a], kept(lab));
    lab.outside.reaches_as(&web.balancer(), &[&lab.a], kept(lab));
}

fn without_a_detector_nothing_is_a_pod(lab: &Lab<'_>) {
    let _proxy = lab.spawn(&lab.node1, &[]).synced(&Family::ALL);
    let web = lab.apply(lab.service("web", Tcp).exposed().external_local().to(&[&lab.a]));
    [&lab.client, &lab.outside].iter().for_each(|client| client.reaches_as(&web.cluster(), &[&lab.a], Seen::Client));

    let web = lab.apply_endpoints(web.to(&[&lab.b]));
    lab.client.is_dropped(&web.balancer());
}

/// Only this node's own pods count: one on the other node is an outsider here.
fn only_local_pods_are_detected(lab: &Lab<'_>, flags: &[&str]) {
    let _proxy = lab.start(flags);
    let web = lab.apply(lab.service("web", Tcp).exposed().external_local().to(&[&lab.a, &lab.b]));

    lab.client.reaches_as(&web.cluster(), &[&lab.a, &lab.b], kept(lab));
    lab.client.reaches(&web.node_port(&lab.node1), &[&lab.a, &lab.b]);
    lab.outside.reaches_as(&web.cluster(), &[&lab.a, &lab.b], Seen::Masqueraded);
    lab.b2.reaches_as(&web.node_port(&lab.node1), &[&lab.a], kept(lab));
}

fn node_cidr_detects_this_nodes_pods(lab: &Lab<'_>) {
    only_local_pods_are_detected(lab, &["--detect-local-mode=NodeCIDR"]);
}

fn a_bridge_detects_pods(lab: &Lab<'_>) {
    only_local_pods_are_detected(lab, &["--detect-local-mode=BridgeInterface", "--pod-bridge-interface=cni0"]);
}

fn an_interface_prefix_detects_pods(lab: &Lab<'_>) {
    only_local_pods_are_detected(lab, &["--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=pod-"]);

    // A prefix that no interface has yet is no error.
    let _proxy = lab.start(&["--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=later"]);
    let other = lab.apply(lab.service("other", Tcp).to(&[&lab.b]));
    lab.client.reaches_as(&other.cluster(), &[&lab.b], masqueraded_unless_at_the_socket(lab));
}
