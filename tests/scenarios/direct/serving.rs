//! What a direct Service's clients and backends see.

use super::*;

scenarios! {
    backends_see_the_client_and_the_ingress_keeps_nothing: everywhere(),
    source_ranges_and_policies_go_by_the_clients_address: everywhere(),
    affinity_holds_whichever_node_the_router_picks: everywhere(),
    terminating_endpoints_serve_only_when_no_other_does: everywhere(),
    shares_hold_across_nodes_and_algorithms_within_one: without_edge(),
    backends_may_be_the_nodes_whose_addresses_are_the_frontends: bridged(),
}

fn backends_see_the_client_and_the_ingress_keeps_nothing(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let backends = [&lab.a, &lab.b, &lab.b2, &fleet.c];
    let [web, dns] = [Tcp, Udp].map(|protocol| lab.apply(direct(lab, protocol).to(&backends)));
    let _proxies = start(&fleet, &[&web, &dns]);
    let given = Counter::new(fleet.router(), "given", "postrouting", "rt ip nexthop 192.0.2.14 th dport 80");
    let replies =
        Counter::new(&fleet.node4, "replies", "postrouting", "meta l4proto { tcp, udp } th sport { 80, 8080 }");

    for service in [&web, &dns] {
        fleet.customer.reaches_as(&service.external(), &backends, Seen::Client);
        spreads(&fleet, &service.balancer(), &backends.map(|it| (it.name, true, 25)));
        assert_eq!(flow_ids(&fleet.node4, &service.balancer()).len(), 0);
    }
    assert!(given.packets() > 200, "the router gives node4 a part");
    assert_eq!(replies.packets(), 0);
    assert_eq!(fleet.node4.sh("grep -c dport=6403 /proc/net/nf_conntrack || true").trim(), "0");

    // The other frontends, and the clients within the cluster, are served as ever.
    fleet.customer.reaches_as(&web.node_port(&fleet.node4), &backends, Seen::Masqueraded);
    fleet.d.reaches_as(&web.balancer(), &backends, Seen::Masqueraded);
    fleet.node4.reaches(&dns.balancer(), &backends);
    lab.client.reaches(&web.cluster(), &backends);
    let nodes = ["node1: 25.0 %, on this node", "node2: 50.0 %, through the tunnel", "kernel: agrees"];
    says(
        &lab.node1,
        &["explain", "lab/tcp"],
        &[&nodes[..], &["from outside: forwarded (fairlead/forwarding is direct)"]].concat(),
    );
}

/// As with an ingress controller on the hosts' network.
fn backends_may_be_the_nodes_whose_addresses_are_the_frontends(lab: &Lab<'_>) {
    let nodes = [&lab.node1, &lab.node2];
    let addresses = Vec::from_iter(nodes.iter().flat_map(|node| Family::ALL.map(|family| node.addresses[family])));
    let on = |node: &Host| Endpoint { fields: json!({"nodeName": node.name}), ..node.endpoint() };
    let mut web = lab.service("web", Tcp).asking("forwarding", "direct").with(json!({"externalIPs": addresses}));
    web.object["spec"]["ports"][0]["port"] = 8080.into();
    let web = lab.apply(web.to_endpoints(nodes.map(on)));
    let proxies = nodes.map(|node| lab.start_on(node, &[FLAG]));
    settle(&proxies, &[&web]);
    lab.client.reaches(&web.cluster().port(8080), &nodes);
    lab.node2.reaches(&web.cluster().port(8080), &nodes);
}

fn source_ranges_and_policies_go_by_the_clients_address(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let ranges = json!({"loadBalancerSourceRanges": ["172.20.1.0/24", "fd00:20::100/120"]});
    let web = lab.apply(direct(lab, Tcp).with(ranges).to(&[&lab.b, &fleet.c]));
    let _proxies = start(&fleet, &[&web]);
    // As a NetworkPolicy would, with the rule for invalid packets that most engines add.
    for node in [&lab.node2, &fleet.node3] {
        node.nft(
            "table inet engine { chain through { type filter hook forward priority 0;
                ct state invalid drop; ct state established,related accept
                ip saddr 172.20.1.7 drop; ip6 saddr fd00:20::107 drop;
            }; }",
        );
    }
    fleet.customer.is_dropped(&web.balancer());
    fleet.customer.reaches_as(&web.external(), &[&lab.b, &fleet.c], Seen::Client);
    for address in web.balancer().addresses {
        assert!(answers(&fleet, address, Tcp, 7).iter().all(|(_, sees_client)| *sees_client));
        let denied = Fleet::customer_address(Family::of(address.ip()), 7);
        (0..3).for_each(|_| assert_eq!(fleet.customer.probe_from(denied, address, Tcp), Outcome::Silent));
    }
}

fn affinity_holds_whichever_node_the_router_picks(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let backends = [&lab.a, &lab.a2, &lab.b, &lab.b2, &fleet.c];
    let [web, dns] = [Tcp, Udp].map(|protocol| lab.apply(direct(lab, protocol).sticky(600).to(&backends)));
    let _proxies = start(&fleet, &[&web, &dns]);
    for (address, protocol) in
        [&web, &dns].into_iter().flat_map(|it| it.balancer().addresses.into_iter().map(|at| (at, it.protocol)))
    {
        let first = answers(&fleet, address, protocol, 100);
        assert!(backends.iter().all(|backend| first.contains(&(backend.name.into(), true))), "{first:?}");
        (0..3).for_each(|_| assert_eq!(answers(&fleet, address, protocol, 100), first));
    }
}

fn terminating_endpoints_serve_only_when_no_other_does(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let web = lab.apply(direct(lab, Tcp).to_endpoints([lab.b.endpoint().terminating(), fleet.c.endpoint()]));
    let _proxies = start(&fleet, &[&web]);
    fleet.customer.reaches_as(&web.balancer(), &[&fleet.c], Seen::Client);
    let streams = open(&fleet, &web.balancer(), 40);

    let web = lab.apply_endpoints(web.to_endpoints([lab.b.endpoint().terminating(), fleet.c.endpoint().unready()]));
    everywhere_says(&fleet, "node2: 100.0 %");
    fleet.customer.reaches_as(&web.balancer(), &[&lab.b], Seen::Client);
    let web = lab.apply_endpoints(web.to_endpoints([fleet.c.endpoint().unready()]));
    everywhere_says(&fleet, "from pod, node, outside: REJECTED");
    fleet.customer.is_refused(&web.balancer());
    all_live(&streams);
}

fn shares_hold_across_nodes_and_algorithms_within_one(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let named =
        [(&lab.a, "canary-1"), (&lab.b, "canary-2"), (&lab.b2, "web-1"), (&fleet.c, "web-2"), (&fleet.d, "old-1")];
    let endpoints = named.map(|(host, name)| host.endpoint().named(name).for_zone("zone-1"));
    let web = direct(lab, Tcp).asking("shares", "canary-*=20,old-*=0").asking("algorithm", "hash");
    let web = lab.apply(web.to_endpoints(endpoints));
    let _proxies = start(&fleet, &[&web]);
    spreads(&fleet, &web.balancer(), &[("a", true, 10), ("b", true, 10), ("b2", true, 40), ("c", true, 40)]);

    for (address, port) in web.balancer().addresses.into_iter().flat_map(|it| (2000..2008).map(move |port| (it, port)))
    {
        let source = SocketAddr::new(Fleet::customer_address(Family::of(address.ip()), 2000), port);
        let backend = answer(&fleet, source, address, Tcp).0;
        let node = named.iter().find(|it| it.0.name == backend).and_then(|it| it.0.node).unwrap();
        let [target, from, port] = [address.to_string(), source.ip().to_string(), port.to_string()];
        says(
            &fleet.node4,
            &["explain", &target, "--from", &from, "--from-port", &port],
            &[&format!("hashed to {node}")],
        );
    }
}
