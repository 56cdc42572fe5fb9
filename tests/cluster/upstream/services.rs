//! Changes to the Service itself.

use lab::Family::{V4, V6};
use lab::Protocol::{Tcp, Udp};
use lab::{Target, require};
use serde_json::json;

use super::stage::*;
use crate::traffic::{ip, look_up, resolves};

pub fn ports_are_added_changed_and_deleted(stage: &Stage<'_>) {
    let ([client, _], [node, _], [pod]) = (stage.clients, stage.nodes, stage.pods([1]));
    let mut service = stage.exposed();
    let (tcp, udp) = (service.object["spec"]["ports"][0].take(), service.object["spec"]["ports"][1].take());
    service = stage.apply(service.with(json!({"ports": [tcp]})));
    reaches(client, &service.cluster(), &[&pod]);
    reaches_no_pod(client, &service.cluster().over(Udp));

    // One number under two protocols.
    service = stage.apply(service.with(json!({"ports": [tcp, udp]})));
    for target in service.externals(node) {
        reaches_both(stage.outside, &target, &[&pod]);
    }
    reaches_both(node, &service.cluster(), &[&pod]);

    let (mut moved, node_port) = (udp, service.node_port_number() + 500);
    (moved["port"], moved["nodePort"]) = (81.into(), node_port.into());
    service = stage.apply(service.with(json!({"ports": [moved]})));
    reaches(stage.outside, &service.balancer().port(81).over(Udp), &[&pod]);
    reaches(stage.outside, &service.node_port(node).port(node_port).over(Udp), &[&pod]);
    for protocol in [Tcp, Udp] {
        reaches_no_pod(client, &service.cluster().over(protocol));
        is_refused(stage.outside, &service.node_port(node).over(protocol));
    }
}

pub fn the_type_changes_to_and_from_external_name(stage: &Stage<'_>) {
    let ([client, _], [node, _], [pod]) = (stage.clients, stage.nodes, stage.pods([1]));
    let plain = stage.service();
    let with_node_port = plain.clone().with_node_port();
    let mut alias = plain.clone();
    alias.object["spec"] = json!({"type": "ExternalName", "externalName": "web.lab.svc.cluster.local"});
    let name = format!("{}.lab.svc.cluster.local", plain.name);
    let is_alias = || {
        stage.apply(alias.clone());
        stage.site.cluster.eventually("the name is an alias", || {
            let answer = look_up(client, &name)?;
            require(answer.windows(4).any(|label| label == b"\x03web"), answer)
        });
        reaches_no_pod(client, &plain.cluster());
        is_refused(stage.outside, &plain.node_port(node));
    };
    is_alias();
    for service in [&plain, &with_node_port] {
        stage.apply(service.clone());
        stage.site.cluster.eventually("the name is the Service's", || resolves(client, &name, plain.cluster_ips()[V4]));
        reaches_both(client, &service.cluster(), &[&pod]);
        if service.object == with_node_port.object {
            reaches(stage.outside, &service.node_port(node), &[&pod]);
        }
        is_alias();
    }
}

pub fn a_service_is_deleted_and_made_again(stage: &Stage<'_>) {
    let ([client, _], [node, _], [first, second]) = (stage.clients, stage.nodes, stage.pods([0, 1]));
    let (service, bystander) = (stage.exposed(), stage.apply(stage.service()));
    for _ in 0..2 {
        stage.apply(service.clone());
        reaches_both(client, &service.cluster(), &[&first, &second]);
        reaches(stage.outside, &service.node_port(node), &[&first, &second]);
        stage.site.cluster.api.delete(&service.object);
        reaches_no_pod(client, &service.cluster());
        is_refused(stage.outside, &service.node_port(node));
        reaches(client, &bystander.cluster(), &[&first, &second]);
    }
}

pub fn another_proxys_label_comes_and_goes(stage: &Stage<'_>) {
    let ([client, _], [pod], service) = (stage.clients, stage.pods([1]), stage.apply(stage.service()));
    reaches(client, &service.cluster(), &[&pod]);
    let mut labelled = service.clone();
    labelled.object["metadata"]["labels"]["service.kubernetes.io/service-proxy-name"] = "other".into();
    stage.apply(labelled);
    reaches_no_pod(client, &service.cluster());
    reaches(client, &stage.apply(service).cluster(), &[&pod]);
}

pub fn each_order_of_families_shares_one_selector(stage: &Stage<'_>) {
    let [first, second] = stage.pods([0, 1]);
    let orders = [&[V4][..], &[V6], &[V4, V6], &[V6, V4]];
    let services =
        orders.map(|it| stage.apply(stage.blank_service().in_families(it).with_node_port().selecting(&stage.app)));
    for service in &services {
        for client in [stage.clients[0], stage.nodes[1], &first] {
            reaches_both(client, &service.cluster(), &[&first, &second]);
        }
        reaches_both(stage.clients[1], &service.node_port(stage.nodes[0]), &[&first, &second]);
    }
    let unserved = Target::new(&stage.nodes[0].addresses, services[0].node_port_number(), Tcp).only(V6);
    is_refused(stage.outside, &unserved);
}

pub fn a_balancer_serves_without_node_ports_and_within_ranges(stage: &Stage<'_>) {
    let ([client, _], [pod], mut service) = (stage.clients, stage.pods([1]), stage.exposed());
    for index in [0, 1] {
        service.object["spec"]["ports"][index]["nodePort"].take();
    }
    service = stage.apply(service.with(json!({"allocateLoadBalancerNodePorts": false})));
    // No node has either address.
    for (client, target) in
        [(stage.outside, service.balancer()), (client, service.balancer()), (client, service.external())]
    {
        reaches_both(client, &target, &[&pod]);
    }
    for (allowed, stranger) in [(client, stage.outside), (stage.outside, client)] {
        let ranges = [format!("{}/32", allowed.addresses[V4]), format!("{}/128", allowed.addresses[V6])];
        let target = stage.apply(service.clone().with(json!({"loadBalancerSourceRanges": ranges}))).balancer();
        stranger.forgets(&target).is_dropped(&target);
        reaches(allowed, &target, &[&pod]);
    }
}

pub fn a_second_service_cidr_is_served(stage: &Stage<'_>) {
    let ([pod], cluster) = (stage.pods([1]), &stage.site.cluster);
    let spec = json!({"cidrs": ["10.200.0.0/24"]});
    cluster.api.apply(&json!({"apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR", "metadata": {"name": "more"}, "spec": spec}));
    stage.site.run("kubectl wait servicecidr/more --for condition=Ready");
    let address = ip("10.200.0.10");
    stage.apply(stage.service().in_families(&[V4]).with(json!({"clusterIP": address, "clusterIPs": [address]})));
    for client in [stage.clients[0], stage.nodes[0]] {
        reaches_both(client, &Target::at("10.200.0.10", 80, Tcp), &[&pod]);
    }
}
