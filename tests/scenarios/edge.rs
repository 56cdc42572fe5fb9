//! The edge path: which flows it takes, and what becomes of them.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use crate::edge_support::*;

scenarios! {
    every_exposed_frontend_is_forwarded_past_netfilter: edge_only().bridged(),
    every_exposed_frontend_is_forwarded_past_netfilter: edge_only().wired(Wiring::Routed),
    every_exposed_frontend_is_forwarded_past_netfilter: edge_only().wired(Wiring::Vxlan),
    what_only_the_rules_can_do_is_passed: at_one_hook(),
    source_ranges_are_checked: at_one_hook(),
    the_spread_over_local_and_remote_backends_is_even: at_one_hook(),
    a_full_port_range_overflows_to_the_kernel: at_one_hook(),
    closed_connections_give_way_to_those_that_the_backend_will_take: edge_only(),
    a_full_table_evicts_nothing: at_one_hook(),
    older_flows_keep_their_path_and_their_ports: at_one_hook(),
    a_flow_that_lacks_a_neighbour_stays_with_the_kernel: at_one_hook().bridged(),
    flows_expire_by_state_and_idle_time: edge_only(),
    flows_that_can_move_leave_a_removed_backend: edge_only(),
    reused_source_ports_start_new_flows: edge_only(),
    explain_and_service_metrics_cover_it: at_one_hook(),
}

fn every_exposed_frontend_is_forwarded_past_netfilter(lab: &Lab<'_>) {
    let services = [Tcp, Udp].map(|it| lab.apply(lab.service(it.name(), it).exposed().to(&[&lab.b, &lab.b2])));
    let proxy = start(lab, &[]);
    lab.node1.nft("table inet firewall { chain c { type filter hook forward priority 0; policy drop; }; }");

    for target in services.iter().flat_map(|service| service.externals(&lab.node1)) {
        let before = flows(&proxy, "taken");
        lab.outside.reaches_as(&target, &[&lab.b, &lab.b2], Seen::Masqueraded);
        assert!(flows(&proxy, "taken") >= before + 64.0, "{target:?}");
        assert!(flow_ids(&lab.node1, &target).is_empty(), "conntrack saw {target:?}");
    }
    let hook = busy_hook(lab);
    for stream in streams(lab, &services[0].balancer()) {
        let before = packets(&proxy, hook);
        (0..100).for_each(|_| stream.is_alive());
        assert!(packets(&proxy, hook) >= before + 180.0, "{}", counters(&proxy));
        stream.echoes(1 << 20);
    }
    lab.outside.is_dropped(&services[0].cluster());
}

fn what_only_the_rules_can_do_is_passed(lab: &Lab<'_>) {
    let (web, dns) = (remote(lab, Tcp), remote(lab, Udp));
    let sticky = lab.apply(lab.service("sticky", Tcp).exposed().sticky(60).to(&[&lab.b]));
    let local = lab.apply(lab.service("local", Tcp).exposed().external_local().to(&[&lab.a, &lab.b]));
    // An address frontend goes before the NodePort of the same number.
    let own = Family::ALL.map(|family| lab.node1.addresses[family]);
    let mut shadow = lab.service("shadow", Tcp).with(json!({"externalIPs": own})).sticky(60).to(&[&lab.b2]);
    shadow.object["spec"]["ports"][0]["port"] = web.node_port_number().into();
    lab.apply(shadow);
    let proxy = start(lab, &["--ebpf-edge-udp=false"]);

    lab.outside.reaches(&sticky.balancer(), &[&lab.b]);
    lab.outside.reaches_as(&local.balancer(), &[&lab.a], Seen::Client);
    lab.outside.reaches(&web.node_port(&lab.node1), &[&lab.b2]);
    lab.outside.reaches(&web.cluster(), &[&lab.b]);
    lab.outside.reaches(&dns.balancer(), &[&lab.b]);
    assert!(flows(&proxy, "taken") == 0.0 && flows(&proxy, "not_offered") >= 192.0, "{}", counters(&proxy));
}

fn source_ranges_are_checked(lab: &Lab<'_>) {
    let ranges = json!({"loadBalancerSourceRanges": ["172.20.0.2/31", "fd00:20::2/127"]});
    let web = lab.apply(lab.service("web", Tcp).exposed().with(ranges).to(&[&lab.b]));
    let proxy = start(lab, &[]);
    for (family, address) in Family::ALL.into_iter().zip(web.balancer().addresses) {
        let clients = outside_clients(lab, family, 4).into_iter();
        let answered = Vec::from_iter(clients.map(|it| lab.outside.probe_from(it, address, Tcp).backend().is_some()));
        assert_eq!(answered, [false, true, true, false]);
    }
    assert_eq!([flows(&proxy, "taken"), flows(&proxy, "source_range")], [4.0, 4.0]);
}

fn the_spread_over_local_and_remote_backends_is_even(lab: &Lab<'_>) {
    // The local backends come later, so that the rules do not number them in the list's order.
    let web = lab.apply(lab.service("web", Tcp).exposed().to(&[&lab.b, &lab.b2]));
    let proxy = start(lab, &[]);
    let web = lab.apply_endpoints(web.to(&[&lab.a, &lab.a2, &lab.b, &lab.b2, &lab.node1]));
    lab.settle();

    let mut counts = BTreeMap::<_, u32>::new();
    for address in [web.balancer(), web.node_port(&lab.node1)].iter().flat_map(|it| &it.addresses).cycle().take(2000) {
        let outcome = Stream::open(&lab.outside, *address).greeting;
        *counts.entry(outcome.backend().unwrap().to_owned()).or_default() += 1;
    }
    // 400 each is expected, and 100 is 5.6 standard deviations. A second draw would leave each local backend 240.
    assert!(counts.len() == 5 && counts.values().all(|count| (300..=500).contains(count)), "{counts:?}");
    assert!(flows(&proxy, "taken") >= 600.0 && flows(&proxy, "local_backend") >= 900.0, "{}", counters(&proxy));
}

fn a_full_port_range_overflows_to_the_kernel(lab: &Lab<'_>) {
    let web = remote(lab, Tcp);
    let other = lab.apply(lab.service("other", Tcp).exposed().to(&[&lab.b2]));
    let proxy = start(lab, &["--proxy-port-range=62000-62003"]);
    let open =
        |service: &Service, count| Vec::from_iter((0..count).flat_map(|_| streams(lab, &service.balancer().only(V4))));
    let backend = SocketAddr::new(lab.b.addresses[V4], 8080);
    let own = Stream::connect(lab.node1.client_socket(Some((V4.unspecified(), 62_001).into()), backend, Tcp), backend);

    let all = [open(&web, 10), open(&other, 4), vec![own]];
    all.iter().flatten().for_each(Stream::is_alive);
    assert_eq!([flows(&proxy, "taken"), flows(&proxy, "no_port")], [7.0, 7.0]);
    for backend in [&lab.b, &lab.b2] {
        assert_eq!(Vec::from_iter(source_ports(backend).range(62_000..).copied()), [62_000, 62_001, 62_002, 62_003]);
    }

    // With a range this wide, a masquerade that did not keep out of it would show at once.
    drop((all, proxy));
    drop(start(lab, &["--proxy-port-range=1024-30000"]));
    lab.node1.sh("nft list ruleset > /run/saved; nft flush ruleset; nft -f /run/saved");
    let masqueraded = Vec::from_iter((0..20).flat_map(|_| streams(lab, &other.cluster())));
    assert!(masqueraded.len() == 40 && source_ports(&lab.b2).first() > Some(&30_000), "{:?}", source_ports(&lab.b2));
}

/// The backend closes first, so it has each of them in TIME_WAIT.
fn closed_connections_give_way_to_those_that_the_backend_will_take(lab: &Lab<'_>) {
    let web = lab.apply(Service { target_port: 9000, ..lab.service("web", Tcp).exposed().to(&[&lab.b]) });
    let proxy = start(lab, &["--proxy-port-range=62000-62031"]);
    let listener = lab.b.within(|| std::net::TcpListener::bind("[::]:9000")).unwrap();
    let open = |address: SocketAddr| {
        let client = lab.outside.socket(Family::of(address.ip()), socket2::Type::STREAM, 0);
        client.connect_timeout(&address.into(), Duration::from_secs(5)).unwrap();
        client.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        (client, listener.accept().unwrap().0)
    };
    let mut lasting = Vec::from_iter(web.balancer().addresses.repeat(2).into_iter().map(open));
    // Of these both FINs pass the node, but the answer is lost beyond it.
    let ports = lasting[2..].iter().map(|(client, _)| client.local_addr().unwrap().as_socket().unwrap().port());
    let losses = ["ipv4", "ipv6"]
        .into_iter()
        .zip(ports)
        .map(|(family, port)| format!("meta nfproto {family} tcp dport {port} drop;"));
    let losses = String::from_iter(losses);
    lab.outside.nft(&format!("table inet loss {{ chain in {{ type filter hook input priority 0; {losses} }}; }}"));
    let unfinished = Vec::from_iter(lasting.drain(2..).map(|(client, mut server)| {
        client.shutdown(Shutdown::Write).and_then(|()| server.read(&mut [0])).and_then(|_| server.write(b"!")).unwrap();
        client
    }));
    for timestamps in ["1", "1", "1", "0", "0", "1", "1"] {
        lab.outside.sysctl("ipv4/tcp_timestamps", timestamps);
        for (mut client, server) in web.balancer().addresses.repeat(20).into_iter().map(open) {
            drop(server);
            assert_eq!(client.read(&mut [0]).unwrap(), 0);
        }
        std::thread::sleep(Duration::from_millis(350));
    }
    // There are 64 ports in the two families, for 284 connections.
    assert!(flows(&proxy, "taken") > 220.0, "{}", counters(&proxy));
    assert_eq!(["TcpExtTCPSynRetrans", "TcpOutRsts"].map(|it| statistic(&lab.outside, it)), [0, 0]);
    lab.outside.nft("delete table inet loss");
    unfinished.into_iter().for_each(|mut client| client.read_exact(&mut [0]).unwrap());
    for (client, server) in &mut lasting {
        server.write_all(b"!").and_then(|()| client.read_exact(&mut [0])).unwrap();
    }
}

fn a_full_table_evicts_nothing(lab: &Lab<'_>) {
    let web = remote(lab, Tcp);
    let proxy = start(lab, &["--ebpf-edge-max-flows=4"]);
    let open = Vec::from_iter((0..10).flat_map(|_| streams(lab, &web.external())));
    open.iter().for_each(Stream::is_alive);
    assert_eq!([flows(&proxy, "taken"), flows(&proxy, "table_full")], [4.0, 16.0]);
    assert_eq!(flow_ids(&lab.node1, &web.external()).len(), 16);
}

fn older_flows_keep_their_path_and_their_ports(lab: &Lab<'_>) {
    let web = remote(lab, Tcp);
    let dns = lab.apply(lab.service("dns", Udp).exposed().to(&[&lab.b, &lab.b2]));
    let before = start_as(lab, Subject::fairlead(Mode::Nftables), &[]);
    lab.node1.nft(
        "table inet old { chain c { type nat hook postrouting priority 50; tcp dport 8080 masquerade to :62000; }; }",
    );
    let old = streams(lab, &web.balancer());
    lab.node1.nft("delete table inet old");
    let pinned = PinnedUdp((0..10).flat_map(|_| PinnedUdp::open(&lab.outside, &dns.balancer()).0).collect());
    pinned.sees("an answer", |outcome| outcome.backend().is_some());
    let answers = pinned.ask();

    drop(before);
    let proxy = start(lab, &["--proxy-port-range=62000"]);
    assert_eq!(pinned.ask(), answers);
    let new = streams(lab, &web.balancer());
    old.iter().chain(&new).for_each(Stream::is_alive);
    assert_eq!([flows(&proxy, "taken"), flows(&proxy, "no_port")], [0.0, 2.0]);
}

fn a_flow_that_lacks_a_neighbour_stays_with_the_kernel(lab: &Lab<'_>) {
    let dns = remote(lab, Udp);
    let proxy = start(lab, &[]);
    let forget =
        || lab.node1.ip(&Family::ALL.map(|it| format!("neighbour flush to {}\n", lab.node2.addresses[it])).concat());
    forget();
    let first = PinnedUdp::open(&lab.outside, &dns.balancer());
    (0..3).for_each(|_| first.reaches(&lab.b));
    assert_eq!([flows(&proxy, "no_neighbour"), packets(&proxy, "tc")], [2.0, 0.0]);

    // A flow that was taken stays so, and finds the neighbour again.
    let second = PinnedUdp::open(&lab.outside, &dns.balancer());
    second.reaches(&lab.b);
    forget();
    eventually("the neighbour is known again", || {
        second.reaches(&lab.b);
        let known = lab.node1.sh("ip neighbour show nud reachable");
        require(Family::ALL.iter().all(|it| known.contains(&format!("{} ", lab.node2.addresses[*it]))), known)
    });
    assert_eq!((flows(&proxy, "taken"), flow_ids(&lab.node1, &dns.balancer()).len()), (2.0, 2));
}

fn flows_expire_by_state_and_idle_time(lab: &Lab<'_>) {
    let (web, dns) = (remote(lab, Tcp), remote(lab, Udp));
    let proxy = start(lab, &[]);
    let [busy, idle, closed, reset] = [(); 4].map(|()| streams(lab, &web.balancer()));
    PinnedUdp::open(&lab.outside, &dns.balancer()).reaches(&lab.b);
    for stream in &closed {
        stream.socket.shutdown(Shutdown::Write).unwrap();
        assert_eq!((&stream.socket).read(&mut [0]).unwrap(), 0);
    }
    drop(reset);
    carries(&proxy, 10);

    for (timeout, left) in [("tcp_timeout_close", 8), ("tcp_timeout_time_wait", 6), ("udp_timeout", 4)] {
        set_timeout(lab, timeout, 1);
        carries(&proxy, left);
    }
    idle.iter().chain(&busy).for_each(Stream::is_alive);
    set_timeout(lab, "tcp_timeout_established", 3);
    eventually("only the busy flows are left", || {
        busy.iter().for_each(Stream::is_alive);
        let left = proxy.metrics().sum("fairlead_edge_flows ");
        require(left == 2.0, left)
    });
    busy.iter().for_each(Stream::is_alive);
}

fn flows_that_can_move_leave_a_removed_backend(lab: &Lab<'_>) {
    let (web, dns) = (remote(lab, Tcp), remote(lab, Udp));
    let proxy = start(lab, &[]);
    let (established, pinned) =
        (streams(lab, &web.balancer()), PinnedUdp::open(&lab.outside, &dns.node_port(&lab.node1)));
    pinned.reaches(&lab.b);

    let dns = lab.apply_endpoints(dns.to_endpoints([lab.b.endpoint().terminating(), lab.b2.endpoint()]));
    lab.settle();
    holds_for(Duration::from_millis(1200), "a draining backend keeps its flows", || {
        let outcomes = pinned.ask();
        require(outcomes.iter().all(|it| it.backend() != Some("b2")), outcomes)
    });
    lab.apply_endpoints(dns.to(&[&lab.b2]));
    pinned.reaches(&lab.b2);
    assert_eq!(flows(&proxy, "taken"), 6.0);

    lab.b.nft("table inet mute { chain c { type filter hook input priority 0; tcp flags syn drop; }; }");
    std::thread::scope(|scope| {
        let patient = |address| move || lab.outside.probe_with(None, address, Tcp, Duration::from_secs(20));
        let connects = Vec::from_iter(web.balancer().addresses.into_iter().map(|it| scope.spawn(patient(it))));
        proxy.counts("fairlead_edge_new_flows_total{outcome=\"taken\"", 8.0);
        lab.apply_endpoints(web.to(&[&lab.b2]));
        connects.into_iter().for_each(|connect| assert_eq!(connect.join().unwrap().backend(), Some("b2")));
    });
    established.iter().for_each(Stream::is_alive);
}

fn reused_source_ports_start_new_flows(lab: &Lab<'_>) {
    let web = remote(lab, Tcp);
    let proxy = start(lab, &[]);
    let dial = |port, address| {
        let socket = lab.outside.socket(V4, socket2::Type::STREAM, 0);
        socket.set_reuse_address(true).and(socket.set_linger(Some(Duration::ZERO))).unwrap();
        socket.bind(&SocketAddr::new(lab.outside.addresses[V4], port).into()).unwrap();
        Stream::connect(socket, address)
    };
    let address = web.balancer().addresses[0];
    let from_fifty_ports = |backend: &Host| {
        (61_000..61_050)
            .for_each(|port| assert_eq!(dial(port, address).greeting.backend(), Some(backend.name), "{port}"));
    };
    from_fifty_ports(&lab.b);
    let web = lab.apply_endpoints(web.to(&[&lab.b2]));
    lab.settle();
    from_fifty_ports(&lab.b2);

    let ways = [web.balancer(), web.external(), Target::new(&lab.b2.addresses, 8080, Tcp)];
    ways.map(|target| dial(61_100, target.addresses[0])).iter().for_each(Stream::is_alive);
    assert_eq!(flows(&proxy, "taken"), 102.0);
}

fn explain_and_service_metrics_cover_it(lab: &Lab<'_>) {
    let web = remote(lab, Tcp);
    let sticky = lab.apply(lab.service("sticky", Tcp).exposed().sticky(60).to(&[&lab.b]));
    let proxy = start(lab, &["--service-metrics"]);
    for (service, text) in
        [(&web, "both reached by eth0 (tc)"), (&sticky, "the edge path: passed, because of sessionAffinity")]
    {
        let (status, output) = crate::node::fairlead(lab, &["explain", &service.balancer().addresses[0].to_string()]);
        assert!(status == 0 && output.contains(text), "{output}");
    }
    web.externals(&lab.node1).iter().for_each(|target| drop(streams(lab, target)));
    let counted = proxy.metrics().sum("fairlead_backend_connections_total{namespace=\"lab\",service=\"tcp\"");
    assert_eq!([flows(&proxy, "taken"), counted], [6.0, 6.0]);
}
