//! Large packets, fragments and ICMP errors.

use super::*;

scenarios! {
    full_size_packets_pass_with_icmp_blocked: everywhere(),
    fragments_meet_whichever_nodes_they_are_given_to: everywhere(),
    icmp_errors_find_their_flow: everywhere(),
    nodes_without_ipv4_tunnel_over_ipv6: bridged(),
}

fn block_icmp(fleet: &Fleet<'_>) {
    let rules = "icmp type destination-unreachable drop; icmpv6 type packet-too-big drop";
    for host in fleet.nodes().into_iter().chain([fleet.router()]) {
        host.nft(&format!(
            "table inet deaf {{ chain out {{ type filter hook postrouting priority 300; {rules}; }}; }}"
        ));
    }
}

/// Each from a port of its own, and at its first attempt.
#[track_caller]
fn echoes_datagrams(fleet: &Fleet<'_>, address: SocketAddr, length: usize) {
    let (sent, mut received) = (Vec::from_iter((0..length).map(|index| (index % 251) as u8)), vec![0; 9000]);
    for _ in 0..12 {
        let socket = fleet.customer.client_socket(None, address, Udp);
        socket.set_read_timeout(Some(stretched(Duration::from_secs(5)))).unwrap();
        let result = socket
            .connect(&address.into())
            .and_then(|()| socket.send(&sent))
            .and_then(|_| (&socket).read(&mut received));
        assert!(
            result.as_ref().is_ok_and(|length| received[..*length] == sent),
            "{length} bytes to {address}: {result:?}"
        );
    }
}

/// No node may fragment an IPv6 packet to fit a pod of an overlay, with or without direct return.
fn largest_ipv6_packet(fleet: &Fleet<'_>) -> usize {
    if fleet.lab.wiring != Wiring::Vxlan {
        return 1500;
    }
    fleet.customer.ip("route change default via fd00:21::2 src fd00:20::1 mtu 1450");
    1450
}

fn full_size_packets_pass_with_icmp_blocked(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let [web, dns] = [Tcp, Udp].map(|protocol| lab.apply(direct(lab, protocol).to(&[&lab.b, &fleet.c])));
    let _proxies = start(&fleet, &[&web, &dns]);
    block_icmp(&fleet);
    fleet.route_through(&[&fleet.node4]);
    // So that the segments are of their real size, and have their checksums.
    fleet.customer.sh("ethtool --features eth0 tx off");
    let split = Counter::new(&lab.node2, "split", "prerouting", "ip frag-off & 0x3fff != 0");
    open(&fleet, &web.balancer(), 8).into_iter().for_each(|stream| stream.echoes(1 << 19));
    assert_eq!(split.packets(), 0, "TCP leaves room for the tunnel");
    fleet.customer.sh("ethtool --features eth0 tx on");
    open(&fleet, &web.balancer(), 8).into_iter().for_each(|stream| stream.echoes(1 << 20));

    let lengths = [1500 - 28, largest_ipv6_packet(&fleet) - 48];
    for (address, length) in dns.balancer().addresses.into_iter().zip(lengths) {
        [length, length - 1, 5000].into_iter().for_each(|length| echoes_datagrams(&fleet, address, length));
    }
}

fn fragments_meet_whichever_nodes_they_are_given_to(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let dns = lab.apply(direct(lab, Udp).to(&[&lab.a, &lab.b, &fleet.c]));
    let _proxies = start(&fleet, &[&dns]);
    largest_ipv6_packet(&fleet);
    // As a router does that hashes ports, which only the first fragment has.
    fleet.router().nft(
        "table inet scatter { chain in { type filter hook prerouting priority 0; iifname beyond ip frag-off & 0x1fff != 0 meta mark set 1
            iifname beyond frag frag-off != 0 meta mark set 1; }; }",
    );
    fleet.router().sh("for it in 4 6; do ip -$it rule add fwmark 1 lookup 1; done");
    for later in [&fleet.node4, &lab.node2] {
        fleet
            .router()
            .ip(&Family::ALL.map(|it| format!("route replace default via {} table 1\n", later.addresses[it])).concat());
        dns.balancer().addresses.into_iter().for_each(|address| echoes_datagrams(&fleet, address, 5000));
    }

    // A Service that shares the address must keep its fragments, which only the node that has its flow can use.
    fleet.router().sh("nft delete table inet scatter");
    let mut plain = lab.service("plain", Udp).exposed().to(&[&lab.b]);
    (plain.object["status"], plain.object["spec"]["ports"][0]["port"]) = (dns.object["status"].clone(), 81.into());
    lab.apply(plain);
    fleet.route_through(&[&fleet.node4]);
    fleet.customer.reaches(&dns.balancer().port(81), &[&lab.b]);
    for address in [80, 81].into_iter().flat_map(|port| dns.balancer().port(port).addresses) {
        echoes_datagrams(&fleet, address, 5000);
    }
}

fn icmp_errors_find_their_flow(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let web = lab.apply(direct(lab, Tcp).to(&[&lab.a, &lab.b]));
    let dns = lab.apply(direct(lab, Udp).to(&[&lab.a, &lab.b]));
    let proxies = start(&fleet, &[&web, &dns]);
    // A backend learns the path's MTU for each client, so each needs an error of its own.
    let connect = |(number, address): (u16, &SocketAddr)| {
        let source = (Fleet::customer_address(Family::of(address.ip()), number), 0).into();
        Stream::connect(fleet.customer.client_socket(Some(source), *address, Tcp), *address)
    };
    let streams = Vec::from_iter((0..24).zip(web.balancer().addresses.iter().cycle()).map(connect));
    let web = lab.apply_endpoints(web.to(&[&lab.a, &lab.b, &fleet.c, &fleet.d]));
    settle(&proxies, &[&web, &dns]);
    fleet.router().ip("route change 172.20.0.0/16 via 172.21.0.1 mtu lock 1280\nroute change fd00:20::/64 via fd00:21::1 mtu lock 1280");
    // The uploads teach the customer nothing, as the way up is wide.
    streams.into_iter().for_each(|stream| stream.echoes(20_000));

    fleet.customer.nft("table inet closed { chain in { type filter hook input priority 0; udp sport 80 reject; }; }");
    let errors = [&lab.a, &lab.b]
        .map(|pod| Counter::new(pod, "errors", "input", "meta l4proto { icmp, ipv6-icmp } @th,0,8 { 1, 3 }"));
    for (port, address) in (2000..2020).zip(dns.balancer().addresses.into_iter().cycle()) {
        let source = (Fleet::customer_address(Family::of(address.ip()), port), port).into();
        fleet.customer.client_socket(Some(source), address, Udp).send_to(b"?", &address.into()).unwrap();
    }
    eventually("each error reaches a backend", || {
        Some(errors.each_ref().map(Counter::packets)).filter(|it| it[0] + it[1] == 20).ok_or("fewer".into())
    });
}

fn nodes_without_ipv4_tunnel_over_ipv6(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    for node in fleet.nodes() {
        let mut object = lab.node_object(node);
        object["status"]["addresses"].as_array_mut().unwrap().remove(0);
        lab.api.apply(&object);
    }
    let [web, dns] =
        [Tcp, Udp].map(|it| lab.service(it.name(), it).in_families(&[V6]).exposed().asking("forwarding", "direct"));
    let [web, dns] = [web, dns].map(|service| lab.apply(service.to(&[&lab.b, &fleet.c])));
    let _proxies = start(&fleet, &[&web, &dns]);
    fleet.customer.reaches_as(&dns.balancer(), &[&lab.b, &fleet.c], Seen::Client);
    block_icmp(&fleet);
    let streams = open(&fleet, &web.balancer(), 16);
    fleet.lose(&fleet.node4);
    streams.into_iter().for_each(|stream| stream.echoes(1 << 18));
    echoes_datagrams(&fleet, dns.balancer().addresses[0], 1500 - 70 - 48);
}
