//! Flows that would stay with a backend that is gone, and flows that must be left alone.

use std::io::Read;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::support::*;

scenarios! {
    a_pinned_flow_follows_a_replaced_backend,
    a_pinned_flow_follows_the_target_port,
    a_one_way_flow_follows_too,
    a_flow_from_before_the_service_is_taken_in,
    a_first_reply_after_the_sweep_does_not_pin_the_flow: differs("kube-proxy does not look again after a sweep"),
    a_reply_on_its_way_outlives_the_move: differs("kube-proxy loses it")
        .not_relayed("a relay moves its own sessions")
        .without_edge(),
    a_flow_to_an_emptied_or_deleted_service_reaches_nobody: differs("kube-proxy leaves it with the old backend"),
    changes_made_while_the_proxy_was_down_are_swept: differs("kube-proxy never clears a deleted Service's flows"),
    only_the_removed_backends_flows_move,
    a_flow_to_another_host_on_a_node_ports_number_is_spared: differs("kube-proxy deletes by port number alone"),
    flows_in_other_zones_are_swept: differs("kube-proxy deletes in zone 0 only"),
    established_tcp_outlives_its_endpoint_and_its_service,
    an_unanswered_connect_is_cleared: differs("kube-proxy clears UDP only"),
    flows_follow_the_addresses_that_serve_node_ports: differs("kube-proxy sweeps only when a slice changes"),
    reused_source_ports_reach_the_new_backend,
    one_source_port_reaches_one_backend_three_ways,
}

/// A pinned flow through each frontend, from a pod, the node and outside.
fn pin_everywhere(lab: &Lab<'_>, service: &Service) -> PinnedUdp {
    let targets = service.frontends(&lab.node1);
    let flows =
        [&lab.client, &lab.node1, &lab.outside].map(|client| targets.iter().map(move |it| PinnedUdp::open(client, it)));
    PinnedUdp(flows.into_iter().flatten().flat_map(|flow| flow.0).collect())
}

fn a_pinned_flow_follows_a_replaced_backend(lab: &Lab<'_>) {
    let dns = lab.apply(lab.service("dns", Udp).exposed().to(&[&lab.a]));
    let _proxy = lab.start(&[]);
    let flows = pin_everywhere(lab, &dns);
    flows.reaches(&lab.a);

    lab.apply_endpoints(dns.to(&[&lab.b]));
    flows.reaches(&lab.b);
}

fn a_pinned_flow_follows_the_target_port(lab: &Lab<'_>) {
    let dns = lab.apply(lab.service("dns", Udp).exposed().to(&[&lab.a]));
    let _proxy = lab.start(&[]);
    let flows = pin_everywhere(lab, &dns);
    flows.reaches(&lab.a);

    lab.apply_endpoints(Service { target_port: 8081, ..dns });
    flows.sees("port 8081", |outcome| matches!(outcome, Outcome::Answered(answer) if answer.port == 8081));
}

fn a_one_way_flow_follows_too(lab: &Lab<'_>) {
    let statsd = lab.apply(lab.service("statsd", Udp).exposed().to(&[&lab.a]));
    let _proxy = lab.start(&[]);
    let flows = pin_everywhere(lab, &statsd);
    let all_arrive_at = |backend: &Host| {
        eventually(&format!("every flow arrives at {}", backend.name), || {
            let before = backend.datagrams.load(Ordering::Relaxed);
            flows.tell();
            std::thread::sleep(Duration::from_millis(50));
            let arrived = backend.datagrams.load(Ordering::Relaxed) - before;
            require(arrived == flows.0.len() as u64, arrived)
        });
    };
    all_arrive_at(&lab.a);

    lab.apply_endpoints(statsd.to(&[&lab.b]));
    all_arrive_at(&lab.b);
}

fn a_flow_from_before_the_service_is_taken_in(lab: &Lab<'_>) {
    let dns = lab.service("dns", Udp).exposed();
    // Any rule that uses conntrack makes the node track flows, as a CNI's do.
    lab.node1.nft("table inet cni { chain c { type filter hook forward priority 0; ct state invalid counter; }; }");
    let flows = pin_everywhere(lab, &dns);
    flows.sees("no backend", |outcome| outcome.backend() == Some("elsewhere") || *outcome == Outcome::Refused);
    let _proxy = lab.start(&[]);

    let dns = lab.apply(dns);
    lab.settle();
    flows.tell();
    lab.apply_endpoints(dns.to(&[&lab.a]));
    flows.reaches(&lab.a);
}

fn a_first_reply_after_the_sweep_does_not_pin_the_flow(lab: &Lab<'_>) {
    let (_proxy, target) = (lab.start(&[]), Target::new(&lab.outside.addresses, 80, Udp));
    let slow_servers = Vec::from_iter(target.addresses.iter().map(|it| lab.outside.client_socket(Some(*it), *it, Udp)));
    let flow = PinnedUdp::open(&lab.client, &target);
    flow.tell();
    eventually("the node tracks both flows", || require(flow_ids(&lab.node1, &target).len() == 2, "fewer"));

    let claim = json!({"externalIPs": Family::ALL.map(|family| lab.outside.addresses[family])});
    lab.apply(lab.service("dns", Udp).with(claim).to(&[&lab.a]));
    for (server, client) in slow_servers.iter().zip(&flow.0) {
        let own = Target { addresses: Vec::from_iter(server.local_addr().unwrap().as_socket()), protocol: Udp };
        eventually("the flow is swept", || require(flow_ids(&lab.node1, &own).is_empty(), "its entry"));
        server.send_to(b"late", &client.local_addr().unwrap()).unwrap();
    }
    flow.reaches(&lab.a);
}

fn a_reply_on_its_way_outlives_the_move(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    for client in [&lab.client, &lab.outside] {
        for family in Family::ALL {
            let name = format!("{}-{family}", client.name).to_lowercase();
            let dns = Service { target_port: 5353, ..lab.service(&name, Udp) }.with_node_port().to(&[&lab.b]);
            let target = if client.name == "outside" { dns.node_port(&lab.node1) } else { dns.cluster() };
            let (target, address) = (target.only(family), (lab.b.addresses[family], dns.target_port).into());
            let (slow_server, flow) =
                (lab.b.client_socket(Some(address), address, Udp), PinnedUdp::open(client, &target));
            lab.apply(dns.clone());
            let (_, asker) = eventually("the slow server is asked", || {
                flow.tell();
                slow_server.recv_from(&mut []).map_err(|error| error.to_string())
            });

            lab.apply_endpoints(Service { target_port: 8080, ..dns.clone() }.to(&[&lab.b2]));
            eventually("the flow is swept", || {
                flow.tell();
                let servers = of_flows(&lab.node1, &target, |flow| flow.server);
                require(!servers.contains(&address), servers)
            });
            let late_reply = || {
                slow_server.send_to(b"late", &asker).unwrap();
                (&flow.0[0]).read(&mut [0; 8]).map_err(|error| error.kind())
            };
            assert_eq!(late_reply(), Ok(4), "{target:?}");
            flow.reaches(&lab.b2);
            if family == V6 && client.name == "outside" {
                eventually("replies do not keep the way open", || require(late_reply().is_err(), "they do"));
            }
        }
    }
}

fn a_flow_to_an_emptied_or_deleted_service_reaches_nobody(lab: &Lab<'_>) {
    let dns = lab.apply(lab.service("dns", Udp).exposed().to(&[&lab.a]));
    let _proxy = lab.start(&[]);
    let flows = pin_everywhere(lab, &dns);
    flows.reaches(&lab.a);

    let dns = lab.apply_endpoints(dns.to(&[]));
    flows.sees("nothing from a", |outcome| outcome.backend() != Some("a"));
    let dns = lab.apply_endpoints(dns.to(&[&lab.a]));
    flows.reaches(&lab.a);

    lab.api.delete(&dns.object);
    flows.sees("nothing from a", |outcome| outcome.backend() != Some("a"));
}

fn changes_made_while_the_proxy_was_down_are_swept(lab: &Lab<'_>) {
    let [moved, deleted] = ["moved", "deleted"].map(|name| lab.apply(lab.service(name, Udp).exposed().to(&[&lab.a])));
    let proxy = lab.start(&[]);
    let [to_moved, to_deleted] = [&moved, &deleted].map(|service| pin_everywhere(lab, service));
    to_moved.reaches(&lab.a);
    to_deleted.reaches(&lab.a);

    drop(proxy);
    lab.apply_endpoints(moved.to(&[&lab.b]));
    lab.api.delete(&deleted.object);
    let _proxy = lab.start(&[]);

    to_moved.reaches(&lab.b);
    to_deleted.sees("nothing from a", |outcome| outcome.backend() != Some("a"));
}

fn only_the_removed_backends_flows_move(lab: &Lab<'_>) {
    let dns = lab.apply(lab.service("dns", Udp).to(&[&lab.a, &lab.a2, &lab.b]));
    let mut proxy = lab.start(&[]);
    let flows = PinnedUdp((0..50).flat_map(|_| PinnedUdp::open(&lab.client, &dns.cluster()).0).collect());
    flows.sees("an answer", |outcome| outcome.backend().is_some());
    let ids = flow_ids(&lab.node1, &dns.cluster());

    // A relay's sessions end with its process.
    if lab.subject.mode != Mode::Userspace {
        drop(proxy);
        proxy = lab.start(&[]);
    }
    let before = flows.ask();
    assert_eq!(flow_ids(&lab.node1, &dns.cluster()), ids, "a restart deleted entries");

    // a2 gets no new flows, but still serves the ones it has.
    let dns = lab.apply_endpoints(dns.to_endpoints([lab.a2.endpoint().terminating(), lab.b.endpoint()]));
    flows.sees("an answer, but not from a", |outcome| outcome.backend().is_some_and(|name| name != "a"));
    for (before, after) in before.iter().zip(flows.ask()) {
        assert_eq!(after.backend(), before.backend().map(|name| if name == "a" { "b" } else { name }));
    }
    let spared = before.iter().filter(|outcome| outcome.backend() != Some("a")).count();
    assert!(flow_ids(&lab.node1, &dns.cluster()).intersection(&ids).count() >= spared);

    lab.apply_endpoints(dns.to(&[&lab.b]));
    flows.reaches(&lab.b);
    drop(proxy);
}

fn a_flow_to_another_host_on_a_node_ports_number_is_spared(lab: &Lab<'_>) {
    let dns = lab.apply(lab.service("dns", Udp).with_node_port().to(&[&lab.a]));
    let _proxy = lab.start(&[]);
    let unrelated = dns.node_port(&lab.outside);
    unrelated.addresses.iter().for_each(|address| lab.serve(&lab.outside, *address));
    let (bystander, flow) =
        (PinnedUdp::open(&lab.client, &unrelated), PinnedUdp::open(&lab.client, &dns.node_port(&lab.node1)));
    bystander.reaches(&lab.outside);
    flow.reaches(&lab.a);
    let ids = flow_ids(&lab.node1, &unrelated);

    let dns = lab.apply_endpoints(dns.to(&[&lab.b]));
    flow.reaches(&lab.b);
    lab.api.delete(&dns.object);
    flow.sees("nothing from b", |outcome| outcome.backend().is_none());

    assert_eq!((ids.len(), flow_ids(&lab.node1, &unrelated)), (2, ids));
}

fn flows_in_other_zones_are_swept(lab: &Lab<'_>) {
    let mut dns = lab.apply(lab.service("dns", Udp).to(&[&lab.b]));
    let _proxy = lab.start(&[]);
    for (zone, next) in [("ct zone set 7", &lab.b2), ("ct original zone set 9", &lab.b)] {
        let chain =
            |hook| format!("chain {hook} {{ type filter hook {hook} priority raw; meta l4proto udp {zone}; }};");
        lab.node1.nft(&format!(
            "add table inet zones; flush table inet zones; table inet zones {{ {} {} }}",
            chain("prerouting"),
            chain("output")
        ));
        let flow = PinnedUdp::open(&lab.client, &dns.cluster());
        flow.sees("an answer", |outcome| outcome.backend().is_some());

        dns = lab.apply_endpoints(dns.to(&[next]));
        flow.reaches(next);
    }
    assert!(lab.node1.sh("conntrack -L -p udp").contains("zone-orig=9"));
}

fn established_tcp_outlives_its_endpoint_and_its_service(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).exposed().to(&[&lab.b]));
    let _proxy = lab.start(&[]);
    let addresses = web.frontends(&lab.node1).into_iter().flat_map(|target| target.addresses);
    let streams: Vec<_> = addresses.map(|address| Stream::open(&lab.outside, address)).collect();

    let web = lab.apply_endpoints(web.to(&[&lab.a]));
    lab.outside.reaches(&web.cluster(), &[&lab.a]);
    lab.api.delete(&web.object);
    holds_for(Duration::from_millis(1200), "the streams live through every sweep", || {
        streams.iter().for_each(Stream::is_alive);
        Ok(())
    });
}

fn an_unanswered_connect_is_cleared(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    lab.b.nft("table inet mute { chain c { type filter hook input priority 0; meta l4proto tcp drop; }; }");
    let [web, twin] = ["web", "twin"].map(|name| lab.apply(lab.service(name, Tcp).to(&[&lab.b])));
    lab.settle();
    // Nothing answers for this address until a Service claims it.
    let unclaimed = Target::at("203.0.113.7", 80, Tcp);
    let late = lab.service("late", Tcp).with(json!({"externalIPs": ["203.0.113.7"]})).to(&[&lab.a]);

    std::thread::scope(|scope| {
        // A relay answers the client's connect itself, so only the unclaimed address leaves one waiting.
        let targets =
            if lab.subject.mode == Mode::Userspace { vec![unclaimed] } else { vec![web.cluster(), unclaimed] };
        let addresses = targets.iter().flat_map(|target| target.addresses.clone());
        // Bound, so that it takes the packet path in every mode.
        let source = |address: std::net::SocketAddr| Some((lab.client.addresses[Family::of(address.ip())], 0).into());
        let patient = move |address| lab.client.probe_with(source(address), address, Tcp, Duration::from_secs(20));
        let connects: Vec<_> = addresses.map(|address| scope.spawn(move || patient(address))).collect();
        for target in &targets {
            eventually("the connects are under way", || {
                require(flow_ids(&lab.node1, target).len() == target.addresses.len(), target)
            });
        }

        lab.apply_endpoints(web.to(&[&lab.a]));
        lab.apply_endpoints(twin.to(&[&lab.a]));
        lab.apply(late);
        for connect in connects {
            assert_eq!(connect.join().unwrap().backend(), Some("a"));
        }
    });
}

fn reused_source_ports_reach_the_new_backend(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).in_families(&[V4]).to(&[&lab.a]));
    let _proxy = lab.start(&[]);
    let address = web.cluster().addresses[0];
    let from_fifty_ports = |backend: &Host| {
        for port in 61_000..61_050 {
            let socket = lab.client.client_socket(Some((lab.client.addresses[V4], port).into()), address, Tcp);
            assert_eq!(Stream::connect(socket, address).greeting.backend(), Some(backend.name), "from port {port}");
        }
    };
    from_fifty_ports(&lab.a);

    let web = lab.apply_endpoints(web.to(&[&lab.b]));
    lab.client.reaches(&web.cluster(), &[&lab.b]);
    from_fifty_ports(&lab.b);
}

fn one_source_port_reaches_one_backend_three_ways(lab: &Lab<'_>) {
    let [first, second] =
        ["first", "second"].map(|it| lab.apply(lab.service(it, Tcp).exposed().external_local().to(&[&lab.a])));
    let _proxy = lab.start(&[]);

    let targets = [first.balancer(), second.balancer(), Target::new(&lab.a.addresses, 8080, Tcp)];
    let streams = targets.map(|target| {
        let socket = lab.outside.socket(V4, socket2::Type::STREAM, 0);
        socket.set_reuse_address(true).unwrap();
        socket.bind(&std::net::SocketAddr::new(lab.outside.addresses[V4], 61_000).into()).unwrap();
        Stream::connect(socket, target.addresses[0])
    });
    streams.iter().for_each(Stream::is_alive);
}

fn flows_follow_the_addresses_that_serve_node_ports(lab: &Lab<'_>) {
    let dns = lab.apply(lab.service("dns", Udp).in_families(&[V4]).with_node_port().to(&[&lab.a]));
    let proxy = lab.start(&["--nodeport-addresses=all"]);
    let flow = PinnedUdp::open(&lab.client, &Target::at("198.51.100.200", dns.node_port_number(), Udp));
    flow.reaches(lab.elsewhere);

    lab.node1.ip("address add 198.51.100.200/32 dev eth0");
    flow.reaches(&lab.a);

    drop(proxy);
    let _proxy = lab.start(&["--nodeport-addresses=primary"]);
    flow.sees("no answer", |outcome| outcome.backend().is_none());
}
