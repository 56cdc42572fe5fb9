//! Nodes that cannot take part, and the annotation as it comes and goes.

use super::*;

scenarios! {
    nodes_that_cannot_take_the_tunnel_are_served_by_nat: everywhere(),
    a_node_that_goes_back_to_kube_proxy_gets_no_more: in_one_mode(),
    what_drops_the_replies_is_named: everywhere().without_edge(),
    the_annotation_comes_and_goes_under_open_connections: everywhere(),
    each_address_must_be_allowed_as_a_source: in_one_mode(),
    what_cannot_be_direct_is_served_and_named: in_one_mode(),
}

const FALLBACK: &str = "DirectReturnFallback";

fn nodes_that_cannot_take_the_tunnel_are_served_by_nat(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let [web, dns] = [Tcp, Udp].map(|it| lab.apply(direct(lab, it).to(&[&lab.a, &lab.b, &lab.b2, &fleet.c, &fleet.d])));
    fleet.route_through(&[&fleet.node4]);
    let tunnelled = Counter::new(&fleet.node4, "tunnelled", "postrouting", INTO_TUNNEL);
    fleet.node3.nft("table inet wall { chain in { type filter hook input priority 0; udp dport 6403 drop; }; }");
    let _theirs = fleet.start(Subject::kube_proxy(Mode::Nftables), &[&lab.node1], &[]);
    let _plain = fleet.start(lab.subject, &[&lab.node2], &[]);
    let proxies = fleet.start(lab.subject, &[&fleet.node3, &fleet.node4], &[FLAG]);
    fleet.customer.reaches(&web.balancer(), &[&lab.a, &lab.b, &lab.b2, &fleet.c, &fleet.d]);
    has_peers(&proxies[1], [0, 12]);

    let shares =
        |is_direct| [("a", false, 20), ("b", false, 20), ("b2", false, 20), ("c", is_direct, 20), ("d", true, 20)];
    spreads(&fleet, &web.balancer(), &shares(false));
    assert_eq!(tunnelled.packets(), 0);
    assert!(lab.event(&web, FALLBACK).contains("--direct-return"));
    let by_nat = [
        "node1: 20.0 %, BY NAT, as the node does not answer",
        "node3: 20.0 %, BY NAT",
        "\"node1\", \"node2\", \"node3\" are reached by NAT",
    ];
    says(&fleet.node4, &["explain", "lab/tcp"], &by_nat);
    says(&lab.node2, &["explain", "lab/tcp"], &["gives way to NAT here, as the agent runs without --direct-return"]);
    says(
        &fleet.node3,
        &["doctor"],
        &["the tunnel's packets from other nodes are not let through", "accept UDP port 6403"],
    );

    fleet.node3.sh("nft delete table inet wall");
    has_peers(&proxies[1], [4, 8]);
    spreads(&fleet, &dns.balancer(), &shares(true));
}

fn a_node_that_goes_back_to_kube_proxy_gets_no_more(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let web = lab.apply(direct(lab, Tcp).to(&[&lab.b, &fleet.c]));
    let mut proxies = start(&fleet, &[&web]);
    fleet.route_through(&[&fleet.node4]);
    // Fairlead's rules and devices stay behind.
    assert!(proxies.remove(1).stop().success());
    let _theirs = fleet.start(Subject::kube_proxy(Mode::Nftables), &[&lab.node2], &[]);
    has_peers(&proxies[2], [2, 2]);
    spreads(&fleet, &web.balancer(), &[("b", false, 50), ("c", true, 50)]);
}

fn what_drops_the_replies_is_named(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let web = lab.apply(direct(lab, Tcp).to(&[&lab.a, &lab.b, &fleet.c]));
    let mut in_a_cloud = lab.node_object(&fleet.node4);
    in_a_cloud["spec"]["providerID"] = "aws:///zone/i-1".into();
    lab.api.apply(&in_a_cloud);
    fleet.route_through(&[&fleet.node4]);
    let from_services = "ip saddr 198.51.100.0/24 drop; ip6 saddr 2001:db8:100::/64 drop";
    // A cloud's source check at one node, and the two kinds of strict reverse-path rule at the others.
    lab.node1.nft(&format!(
        "table inet cloud {{ chain out {{ type filter hook postrouting priority 300; {from_services}; }}; }}"
    ));
    let strict = "chain in { type filter hook prerouting priority 10; meta l4proto ipv6-icmp accept; fib saddr . mark . iif oif missing drop; }";
    lab.node2.nft(&format!("table inet strict {{ {strict}; }}"));
    fleet.node3.nft("table ip6 cloud { chain out { type filter hook postrouting priority 300; ip6 saddr 2001:db8:100::/64 drop; }; }");
    // That of ip6tables asks for a route by the tunnel's device, which the tunnel's own table has.
    fleet.node3.sh("ip6tables-nft -t mangle -A PREROUTING -p icmpv6 -j ACCEPT");
    fleet
        .node3
        .sh("for it in iptables ip6tables; do $it-nft -t mangle -A PREROUTING -m rpfilter --invert -j DROP; done");
    let proxies = fleet.start(lab.subject, &fleet.nodes(), &[FLAG]);
    has_peers(&proxies[3], [0, 6]);
    fleet.customer.reaches_as(&web.balancer(), &[&lab.a, &lab.b, &fleet.c], Seen::Masqueraded);
    says(
        &fleet.node4,
        &["explain", "lab/tcp"],
        &["BY NAT, as the node sends packets from the Service's address that do not arrive"],
    );
    says(&fleet.node4, &["doctor"], &["source/destination check", "are reached by NAT"]);
    for node in [&lab.node2, &fleet.node3] {
        says(node, &["doctor"], &["clients' packets from the tunnel are not let through", "strict reverse-path check"]);
    }

    lab.node1.sh("nft delete table inet cloud");
    lab.node2.sh("nft delete table inet strict");
    fleet
        .node3
        .sh("nft delete table ip6 cloud; iptables-nft -t mangle -R PREROUTING 1 -m rpfilter --loose --invert -j DROP");
    settle(&proxies, &[&web]);
    [&fleet.node3, &fleet.node4]
        .into_iter()
        .for_each(|node| says(node, &["doctor"], &["nothing in sight drops its packets"]));

    // The router's own check lies beyond what a probe crosses.
    fleet.router().nft(&format!(
        "table inet strict {{ chain in {{ type filter hook prerouting priority 0; {from_services}; }}; }}"
    ));
    let address = web.balancer().addresses[0];
    let sockets = Vec::from_iter((0..60).map(|_| fleet.customer.client_socket(None, address, Tcp)));
    sockets.iter().for_each(|it| _ = it.set_nonblocking(true).and_then(|()| it.connect(&address.into())));
    says(&fleet.node3, &["doctor"], &["hang in their handshake", "a router's strict reverse-path check"]);
}

fn each_address_must_be_allowed_as_a_source(lab: &Lab<'_>) {
    let web = lab.apply(direct(lab, Tcp).to(&[&lab.b]));
    let (v4, v6) = (web.external().addresses[0].ip(), web.balancer().addresses[1].ip());
    lab.node2.nft(&format!(
        "table inet cloud {{ chain out {{ type filter hook postrouting priority 300; ip saddr {v4} drop; ip6 saddr {v6} drop; }}; }}"
    ));
    let proxies = [&lab.node1, &lab.node2].map(|node| lab.start_on(node, &[FLAG]));
    has_peers(&proxies[0], [0, 2]);
    [web.external(), web.balancer()].iter().for_each(|it| lab.outside.reaches_as(it, &[&lab.b], Seen::Masqueraded));
}

fn the_annotation_comes_and_goes_under_open_connections(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let backends = [&lab.a, &lab.b, &fleet.c];
    let web = lab.apply(direct(lab, Tcp).asking("forwarding", "nat").to(&backends));
    let proxies = start(&fleet, &[]);
    let mut streams = open(&fleet, &web.balancer(), 100);
    let turn = |streams: &[Stream], value, words| {
        in_use(streams, || {
            lab.apply(web.clone().asking("forwarding", value));
            everywhere_says(&fleet, words);
        });
    };
    turn(&streams, "direct", "direct return, for");
    settle(&proxies, &[&web]);
    fleet.customer.reaches_as(&web.balancer(), &backends, Seen::Client);
    streams.extend(open(&fleet, &web.balancer(), 100));

    turn(&streams, "nat", "direct return: draining");
    fleet.customer.reaches_as(&web.balancer(), &backends, Seen::Masqueraded);
    // It goes on draining through a restart, and for as long as the connections last.
    let proxies = in_use(&streams, || {
        drop(proxies);
        let proxies = start(&fleet, &[&web]);
        std::thread::sleep(Duration::from_secs(3));
        proxies
    });
    settle(&proxies, &[&web]);
    drop(streams);
    proxies.iter().for_each(|proxy| has_peers(proxy, [0, 0]));
    for node in fleet.nodes() {
        eventually("nothing of it is left", || {
            require(!command(node, &["explain", "lab/tcp"]).1.contains("direct"), node.name)
        });
        assert!(!node.sh("nft --terse list ruleset").contains("/strays"));
    }
}

fn what_cannot_be_direct_is_served_and_named(lab: &Lab<'_>) {
    let local = lab.apply(
        lab.service("local", Tcp).exposed().external_local().asking("forwarding", "direct").to(&[&lab.a, &lab.b]),
    );
    let afar = Endpoint { fields: json!({"conditions": {"ready": true}}), ..lab.b.endpoint() };
    let web = lab.apply(direct(lab, Tcp).to_endpoints([afar]));
    let proxy = lab.start(&[FLAG]);
    assert!(lab.event(&local, "IneffectiveAnnotation").contains("externalTrafficPolicy is Local"));
    lab.outside.reaches_as(&local.balancer(), &[&lab.a], Seen::Client);
    assert!(lab.event(&web, FALLBACK).contains("is not a Node"));
    lab.outside.reaches_as(&web.balancer(), &[&lab.b], Seen::Masqueraded);
    drop(proxy);

    let taken = lab.node1.client_socket(Some(([0, 0, 0, 0], 6404).into()), localhost(1), Udp);
    let proxy = lab.start(&[FLAG, "--direct-return-port=6404"]);
    says(&lab.node1, &["status"], &["another program has the tunnel's port"]);
    assert_eq!(proxy.metrics().sum("fairlead_direct_return_ready"), 0.0);
    lab.outside.reaches_as(&web.balancer(), &[&lab.b], Seen::Masqueraded);
    drop(taken);
    proxy.counts("fairlead_direct_return_ready", 1.0);
    drop(proxy);

    let _proxy = lab.start(&[FLAG, "--proxy-mode=userspace"]);
    says(&lab.node1, &["status"], &["only the nftables and ebpf modes have direct return"]);
}
