//! Where NodePorts are served, and how the node's own facts are followed.

use std::net::SocketAddr;

use crate::node::report;
use crate::support::*;

scenarios! {
    the_default_addresses_follow_the_mode,
    primary_and_cidrs_select_addresses,
    keywords_mix_with_cidrs: differs("kube-proxy 1.34 has only primary, alone"),
    interface_addresses_are_followed: differs("kube-proxy reads them at a later sync"),
    the_node_object_is_followed: differs("kube-proxy reads it once, or exits"),
    a_missing_node_is_named_and_opens_no_address: own_feature().in_one_mode(),
    the_headless_label_hides_no_service_with_a_cluster_ip: differs("kube-proxy serves it from 1.36").in_one_mode(),
    service_cidrs_are_followed: differs("kube-proxy waits for its next full sync").nftables_only(),
    node_ports_are_held_and_released: own_feature(),
    a_node_port_that_is_taken_is_reported_and_served: own_feature(),
}

const SECOND: [&str; 2] = ["192.0.2.51", "2001:db8::51"];

fn second_address(lab: &Lab<'_>, action: &str) {
    lab.node1.ip(&format!("address {action} {}/24 dev eth0\naddress {action} {}/64 dev eth0", SECOND[0], SECOND[1]));
}

fn on_second(service: &Service) -> Target {
    Target::new(&PerFamily::from_fn(|family| ip(SECOND[family as usize])), service.node_port_number(), Tcp)
}

fn web(lab: &Lab<'_>) -> Service {
    lab.apply(lab.service("web", Tcp).with_node_port().to(&[&lab.a]))
}

fn the_default_addresses_follow_the_mode(lab: &Lab<'_>) {
    second_address(lab, "add");
    let (web, _proxy) = (web(lab), lab.start(&[]));
    let loopback = Target::at("127.0.0.1", web.node_port_number(), Tcp);

    lab.outside.reaches(&web.node_port(&lab.node1), &[&lab.a]);
    lab.node1.is_refused(&Target::at("::1", web.node_port_number(), Tcp));
    if lab.subject.is_iptables() {
        lab.outside.reaches(&on_second(&web), &[&lab.a]);
        lab.node1.reaches(&loopback, &[&lab.a]);
    } else {
        lab.outside.is_refused(&on_second(&web));
        lab.node1.is_refused(&loopback);
        assert_eq!(lab.node1.sh("cat /proc/sys/net/ipv4/conf/all/route_localnet"), "0\n");
    }
}

fn primary_and_cidrs_select_addresses(lab: &Lab<'_>) {
    second_address(lab, "add");
    let (web, proxy) = (web(lab), lab.start(&["--nodeport-addresses=primary"]));
    lab.outside.reaches(&web.node_port(&lab.node1), &[&lab.a]);
    lab.outside.is_refused(&on_second(&web));
    lab.node1.is_refused(&Target::at("127.0.0.1", web.node_port_number(), Tcp));

    // A family that the list does not speak of gets all of its addresses.
    drop(proxy);
    let _proxy = lab.start(&["--nodeport-addresses=192.0.2.48/28"]);
    lab.outside.reaches(&on_second(&web), &[&lab.a]);
    lab.outside.is_refused(&web.node_port(&lab.node1).only(V4));
    lab.outside.reaches(&web.node_port(&lab.node1).only(V6), &[&lab.a]);
}

fn keywords_mix_with_cidrs(lab: &Lab<'_>) {
    second_address(lab, "add");
    lab.node1.ip("address add 172.20.0.1/32 dev eth0");
    let (web, proxy) =
        (web(lab), lab.start(&["--nodeport-addresses=primary,localhost", "--nodeport-addresses=172.20.0.0/24"]));
    let loopback = Target::at("127.0.0.1", web.node_port_number(), Tcp);
    lab.outside.reaches(&web.node_port(&lab.node1), &[&lab.a]);
    lab.outside.reaches(&Target::at("172.20.0.1", web.node_port_number(), Tcp), &[&lab.a]);
    lab.outside.is_refused(&on_second(&web));
    if lab.subject.is_iptables() {
        lab.node1.reaches(&loopback, &[&lab.a])
    } else {
        lab.node1.is_refused(&loopback)
    }

    drop(proxy);
    let _proxy = lab.start(&["--nodeport-addresses=all"]);
    lab.outside.reaches(&on_second(&web), &[&lab.a]);
}

fn interface_addresses_are_followed(lab: &Lab<'_>) {
    let (web, _proxy) = (web(lab), lab.start(&["--nodeport-addresses=192.0.2.48/28,2001:db8::50/124"]));

    second_address(lab, "add");
    lab.outside.reaches(&on_second(&web), &[&lab.a]);
    second_address(lab, "delete");
    eventually("the address serves no more", || {
        let outcome = lab.client.probe(on_second(&web).addresses[0], Tcp);
        require(outcome.backend().is_none(), outcome)
    });
}

fn the_node_object_is_followed(lab: &Lab<'_>) {
    second_address(lab, "add");
    let mut node = lab.node_object(&lab.node1);
    lab.api.delete(&node);
    let web = lab.apply(lab.service("web", Tcp).exposed().external_local().to(&[&lab.a, &lab.b]));
    let dns = lab.apply(lab.service("dns", Udp).with_node_port().to(&[&lab.a]));
    let _proxy = lab.start(&["--nodeport-addresses=primary", "--detect-local-mode=NodeCIDR"]);
    let health = |target: Target| SocketAddr::new(target.addresses[0].ip(), web.health_check_port());

    lab.api.apply(&node);
    lab.outside.is_refused(&on_second(&web));
    lab.client.reaches(&web.balancer(), &[&lab.a, &lab.b]);
    let flow = PinnedUdp::open(&lab.outside, &dns.node_port(&lab.node1));
    flow.reaches(&lab.a);

    node["status"]["addresses"] = json!(SECOND.map(|address| json!({"type": "InternalIP", "address": address})));
    lab.api.apply(&node);
    lab.outside.reaches(&on_second(&web), &[&lab.a]);
    lab.outside.gets_status(health(on_second(&web)), "/", 200);
    lab.outside.is_refused(&web.node_port(&lab.node1));
    lab.outside.is_refused(&web.node_port(&lab.node1).port(web.health_check_port()));
    flow.sees("no answer", |outcome| outcome.backend().is_none());

    // With another pod range, the client is an outsider.
    lab.api.delete(&node);
    node["spec"] = json!({"podCIDR": "10.244.7.0/24", "podCIDRs": ["10.244.7.0/24", "fd00:244:7::/64"]});
    lab.api.apply(&node);
    lab.client.reaches(&web.balancer(), &[&lab.a]);
    lab.client.reaches_as(&web.cluster().only(V4), &[&lab.a, &lab.b], masqueraded_unless_at_the_socket(lab));
}

fn a_missing_node_is_named_and_opens_no_address(lab: &Lab<'_>) {
    second_address(lab, "add");
    let (web, proxy) = (web(lab), lab.start(&["--hostname-override=typo"]));
    proxy.logs("the Node \"typo\" does not exist");
    let (status, state) = report(lab, &["status"]);
    assert!(status == 1 && state["warnings"][0]["name"] == "typo", "{state}");
    lab.client.reaches(&web.cluster(), &[&lab.a]);
    lab.outside.is_refused(&web.node_port(&lab.node1));
    lab.outside.is_refused(&on_second(&web));

    let mut node = lab.node_object(&lab.node1);
    node["metadata"]["name"] = json!("typo");
    lab.api.apply(&node);
    lab.outside.reaches(&web.node_port(&lab.node1), &[&lab.a]);
    lab.outside.is_refused(&on_second(&web));
    assert_eq!(report(lab, &["status"]).1["warnings"], json!([]));
}

fn the_headless_label_hides_no_service_with_a_cluster_ip(lab: &Lab<'_>) {
    let mut web = lab.service("web", Tcp).with_node_port().to(&[&lab.a]);
    web.object["metadata"]["labels"] = json!({"service.kubernetes.io/headless": ""});
    let (web, _proxy) = (lab.apply(web), lab.start(&[]));
    lab.client.reaches(&web.cluster(), &[&lab.a]);
    lab.outside.reaches(&web.node_port(&lab.node1), &[&lab.a]);
}

fn service_cidrs_are_followed(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let unallocated = Target::at("198.51.100.77", 80, Tcp);
    lab.client.reaches(&unallocated, &[lab.elsewhere]);

    let range = json!({"apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR", "metadata": {"name": "more"}, "spec": {"cidrs": ["198.51.100.64/26"]}});
    lab.api.apply(&range);
    lab.client.is_dropped(&unallocated);
    lab.api.delete(&range);
    lab.client.reaches(&unallocated, &[lab.elsewhere]);
}

fn can_bind(lab: &Lab<'_>, target: &Target) -> Vec<bool> {
    let bind = |address: &SocketAddr| {
        let socket = lab.node1.client_socket(None, *address, target.protocol);
        socket.set_reuse_address(true).unwrap();
        socket.bind(&(*address).into()).is_ok()
    };
    target.addresses.iter().map(bind).collect()
}

fn node_ports_are_held_and_released(lab: &Lab<'_>) {
    let services = [Tcp, Udp].map(|it| lab.apply(lab.service(it.name(), it).with_node_port().to(&[&lab.a])));
    let proxy = lab.start(&["--hold-node-ports=false"]);
    services.iter().for_each(|it| assert_eq!(can_bind(lab, &it.node_port(&lab.node1)), [true, true]));

    drop(proxy);
    let _proxy = lab.start(&[]);
    for service in services {
        let target = service.node_port(&lab.node1);
        assert_eq!(can_bind(lab, &target), [false, false]);
        lab.api.delete(&service.object);
        eventually("the port is released", || require(can_bind(lab, &target) == [true, true], &target));
    }
}

fn a_node_port_that_is_taken_is_reported_and_served(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let web = lab.service("web", Tcp).with_node_port().to(&[&lab.a]);
    lab.serve(&lab.node1, web.node_port(&lab.node1).addresses[0]);

    let web = lab.apply(web);
    assert!(lab.event(&web, "NodePortNotHeld").contains(&web.node_port_number().to_string()));
    lab.outside.reaches(&web.node_port(&lab.node1), &[&lab.a]);
}
