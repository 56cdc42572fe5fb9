//! Health checks for load balancers.

use std::net::SocketAddr;

use crate::support::*;

scenarios! {
    the_health_check_counts_ready_local_endpoints,
    the_health_check_listens_on_node_port_addresses_only,
    each_family_has_its_own_health_check: differs("kube-proxy's two families share one socket").in_one_mode(),
    a_taken_health_check_port_is_reported_and_tried_again: in_one_mode(),
    a_draining_node_fails_healthz_but_not_livez: in_one_mode(),
}

fn check_on(address: std::net::IpAddr, service: &Service) -> SocketAddr {
    SocketAddr::new(address, service.health_check_port())
}

fn balanced(lab: &Lab<'_>) -> Service {
    lab.service("web", Tcp).in_families(&[V4]).exposed().external_local().to(&[&lab.a])
}

fn the_health_check_counts_ready_local_endpoints(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let mut web = balanced(lab).to(&[&lab.a, &lab.a2, &lab.b]);
    web.object["spec"]["ports"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "second", "port": 81, "protocol": "TCP", "nodePort": 30900}));
    let web = lab.apply(web);
    let address = check_on(lab.node1.addresses[V4], &web);
    let expect = |status, count| {
        let (head, body) = lab.outside.gets_status(address, "/any/path", status);
        let wanted = "{\n\t\"service\": {\n\t\t\"namespace\": \"lab\",\n\t\t\"name\": \"web\"\n\t},\n\t\"localEndpoints\": N,\n\t\"serviceProxyHealthy\": true\n}";
        assert_eq!(body, wanted.replace('N', count));
        for header in [
            "Content-Type: application/json",
            "X-Content-Type-Options: nosniff",
            &format!("X-Load-Balancing-Endpoint-Weight: {count}"),
        ] {
            assert!(head.lines().any(|line| line == header), "no {header} in {head}");
        }
    };
    expect(200, "2");

    let web = lab.apply_endpoints(web.to_endpoints([lab.a.endpoint().terminating(), lab.b.endpoint()]));
    expect(503, "0");

    lab.api.delete(&web.object);
    lab.outside.is_refused(&Target { addresses: vec![address], protocol: Tcp });
}

fn the_health_check_listens_on_node_port_addresses_only(lab: &Lab<'_>) {
    lab.node1.ip("address add 172.20.0.1/32 dev eth0");
    let _proxy = lab.start(&["--nodeport-addresses=172.20.0.0/24,fd00:20::/64"]);
    let web = lab.apply(balanced(lab));

    lab.client.gets_status(check_on(ip("172.20.0.1"), &web), "/", 200);
    lab.client.is_refused(&Target::new(&lab.node1.addresses, web.health_check_port(), Tcp));
}

fn each_family_has_its_own_health_check(lab: &Lab<'_>) {
    let proxy = lab.start(&["--nodeport-addresses=all"]);
    let web = lab.apply(lab.service("web", Tcp).exposed().external_local().to(&[&lab.b]));
    lab.api.apply(&web.clone().to(&[&lab.a]).slices()[1]);

    lab.outside.gets_status(check_on(lab.node1.addresses[V6], &web), "/", 200);
    lab.outside.gets_status(check_on(lab.node1.addresses[V4], &web), "/", 503);
    assert!(!proxy.log().contains("WARN"), "{}", proxy.log());
}

fn a_taken_health_check_port_is_reported_and_tried_again(lab: &Lab<'_>) {
    let _proxy = lab.start(&["--iptables-sync-period=1s"]);
    let web = balanced(lab);
    let address = check_on(lab.node1.addresses[V4], &web);
    let squatter = lab.node1.client_socket(Some(address), address, Tcp);
    let web = lab.apply(web);
    lab.event(&web, "FailedToStartServiceHealthcheck");
    lab.outside.reaches(&web.balancer(), &[&lab.a]);

    drop(squatter);
    lab.apply_endpoints(web.to(&[&lab.a2]));
    lab.outside.gets_status(address, "/", 200);
}

fn a_draining_node_fails_healthz_but_not_livez(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let address = (lab.node1.addresses[V4], 10256).into();
    lab.outside.gets_status(address, "/healthz", 200);

    let mut node = lab.node_object(&lab.node1);
    let taint = json!({"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"});
    node["spec"]["taints"] = json!([taint]);
    lab.api.apply(&node);

    let (_, body) = lab.outside.gets_status(address, "/healthz", 503);
    assert!(body.contains(r#""nodeEligible":false,"healthy":true,"status":{"IPv4":{"lastUpdated":""#), "{body}");
    assert!(!lab.outside.gets_status(address, "/livez", 200).1.contains("nodeEligible"));
}
