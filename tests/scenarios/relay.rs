//! What only the userspace mode does.

use std::collections::BTreeSet;
use std::io::Read;
use std::net::SocketAddr;
use std::time::Duration;

use crate::support::*;

scenarios! {
    a_failed_connect_is_tried_on_the_next_backend: relay_only(),
    a_reset_is_passed_on: relay_only(),
    a_stream_goes_on_after_urgent_data: relay_only(),
    the_longest_datagram_is_relayed: relay_only(),
    idle_udp_sessions_end: relay_only(),
    ports_come_from_the_range_and_a_full_range_waits: relay_only(),
    a_port_that_another_program_holds_is_passed_over: relay_only(),
    a_service_keeps_its_port_across_a_restart: relay_only(),
    plain_nat_serves_while_no_relay_listens: relay_only(),
    an_address_passes_between_services_without_a_loss: relay_only(),
    at_the_limit_new_flows_are_refused_and_open_ones_live: relay_only(),
    the_relays_ports_cannot_be_dialled: relay_only(),
    what_a_relay_cannot_do_is_an_event: relay_only(),
}

/// The IPv4 ports on which the proxy listens at the node's address.
fn listeners(lab: &Lab<'_>, protocol: Protocol) -> BTreeSet<u16> {
    let sockets =
        lab.node1.sh(&format!("ss -Hlnp4 --{protocol} src {} | grep fairlead || true", lab.node1.addresses[V4]));
    let local = |line: &str| line.split_whitespace().find_map(|word| word.parse::<SocketAddr>().ok());
    sockets.lines().filter_map(local).map(|address| address.port()).collect()
}

fn served(lab: &Lab<'_>, name: &str, protocol: Protocol) -> Service {
    let service = lab.apply(lab.service(name, protocol).to(&[&lab.a]));
    lab.client.reaches(&service.cluster(), &[&lab.a]);
    service
}

fn a_failed_connect_is_tried_on_the_next_backend(lab: &Lab<'_>) {
    let mute = |host: &Host, verdict| {
        host.nft(&format!(
            "table inet mute {{ chain c {{ type filter hook input priority 0; tcp dport 8080 {verdict}; }}; }}"
        ))
    };
    mute(&lab.a2, "reject with tcp reset");
    mute(&lab.b2, "drop");
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a2, &lab.b, &lab.b2]));
    let proxy = lab.start(&[]);

    for address in web.cluster().addresses.into_iter().cycle().take(16) {
        assert_eq!(Stream::open(&lab.client, address).greeting.backend(), Some("b"));
    }
    assert!(proxy.metrics().sum("fairlead_relay_failed_connects_total") > 0.0);

    let web = lab.apply_endpoints(web.to(&[&lab.a2]));
    eventually("with no backend alive, the client is reset", || {
        let outcome = lab.client.probe(web.cluster().addresses[0], Tcp);
        require(matches!(&outcome, Outcome::Failed(cause) if cause.contains("reset")), outcome)
    });
}

fn a_reset_is_passed_on(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let stream = Stream::open(&lab.client, served(lab, "web", Tcp).cluster().addresses[0]);
    lab.a.nft(
        "table inet mute { chain c { type filter hook input priority 0; tcp dport 8080 reject with tcp reset; }; }",
    );

    stream.socket.send(b"ping").unwrap();
    assert_eq!((&stream.socket).read(&mut [0; 4]).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}

fn the_longest_datagram_is_relayed(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let flow = PinnedUdp::open(&lab.client, &served(lab, "dns", Udp).cluster());
    for (mut socket, length) in flow.0.iter().zip([65_507, 65_527]) {
        let (sent, mut received) = (Vec::from_iter((0..length).map(|it| it as u8)), vec![0; 70_000]);
        socket.set_read_timeout(Some(Duration::from_secs(5))).and_then(|()| socket.send(&sent)).unwrap();
        let length = socket.read(&mut received).unwrap();
        assert!(received[..length] == sent, "{length} bytes came back");
    }
}

fn idle_udp_sessions_end(lab: &Lab<'_>) {
    let dns = lab.apply(lab.service("dns", Udp).in_families(&[V4]).to(&[&lab.a, &lab.b]));
    let proxy = lab.start(&["--udp-timeout=1s"]);
    let flow = PinnedUdp::open(&lab.client, &dns.cluster());
    let sessions = || lab.node1.sh("ss -Hun4 state established | awk '{print $3}'");
    flow.sees("an answer", |outcome| outcome.backend().is_some());
    let first = sessions();

    holds_for(Duration::from_secs(2), "use keeps the session", || {
        flow.tell();
        require(sessions() == first && !first.is_empty(), sessions())
    });
    eventually("the session ends", || {
        require(sessions().is_empty() && proxy.metrics().sum("fairlead_relay_flows") == 0.0, sessions())
    });
    flow.sees("an answer", |outcome| outcome.backend().is_some());
}

fn ports_come_from_the_range_and_a_full_range_waits(lab: &Lab<'_>) {
    let proxy = lab.start(&["--proxy-port-range=61000+2"]);
    // The API server's own Service has one port already.
    let [first, _] = ["first", "second"].map(|name| served(lab, name, Tcp));
    served(lab, "dns", Udp);
    assert_eq!((listeners(lab, Tcp), listeners(lab, Udp)), ((61000..=61002).collect(), [61000].into()));

    let third = lab.apply(lab.service("third", Tcp).in_families(&[V4]).to(&[&lab.b]));
    assert!(lab.event(&third, "NoProxyPort").contains("61000-61002"));
    assert_eq!(proxy.metrics().sum("fairlead_relay_waiting_service_ports"), 1.0);
    lab.client.is_refused(&third.cluster());

    lab.api.delete(&first.object);
    lab.client.reaches(&third.cluster(), &[&lab.b]);
    eventually("nothing waits", || {
        require(proxy.metrics().sum("fairlead_relay_waiting_service_ports") == 0.0, "one does")
    });
}

fn a_port_that_another_program_holds_is_passed_over(lab: &Lab<'_>) {
    let taken = SocketAddr::from(([0, 0, 0, 0], 61000));
    let squatter = lab.node1.client_socket(Some(taken), taken, Udp);
    let _proxy = lab.start(&["--proxy-port-range=61000-61001", "--iptables-sync-period=300ms"]);
    served(lab, "first", Udp);
    assert_eq!(listeners(lab, Udp), [61001].into());

    let second = lab.apply(lab.service("second", Udp).to(&[&lab.b]));
    lab.event(&second, "NoProxyPort");
    drop(squatter);
    lab.client.reaches(&second.cluster(), &[&lab.b]);
}

fn a_service_keeps_its_port_across_a_restart(lab: &Lab<'_>) {
    let port_of = |service: &Service| {
        let rules = lab.node1.sh(&format!(
            "nft list map ip fairlead address-cluster-backends | grep -o '{} [^,]*: {} [^,]*'",
            service.cluster_ips()[V4],
            lab.node1.addresses[V4]
        ));
        rules.rsplit(". ").next().unwrap().trim_matches(|it: char| !it.is_ascii_digit()).parse::<u16>().unwrap()
    };
    let proxy = lab.start(&["--proxy-port-range=61000-61009"]);
    // Made against the order of their names, in which a fresh start would number them.
    let services = ["c", "b", "a"].map(|name| served(lab, name, Udp));
    assert_eq!(services.each_ref().map(port_of), [61000, 61001, 61002]);
    let flow = PinnedUdp::open(&lab.client, &services[0].cluster());
    flow.reaches(&lab.a);

    drop(proxy);
    let proxy = lab.start(&["--proxy-port-range=61000-61009"]);
    assert_eq!(services.each_ref().map(port_of), [61000, 61001, 61002]);

    drop(proxy);
    let _proxy = lab.start(&["--proxy-port-range=61001-61003"]);
    assert_eq!(services.each_ref().map(port_of), [61003, 61001, 61002]);
    flow.reaches(&lab.a);
}

fn plain_nat_serves_while_no_relay_listens(lab: &Lab<'_>) {
    let ranges = json!({"loadBalancerSourceRanges": ["192.0.2.96/28", "2001:db8::100/128"]});
    let web = lab.apply(lab.service("web", Tcp).exposed().with(ranges).to(&[&lab.a, &lab.b]));
    let sticky = lab.apply(lab.service("sticky", Tcp).sticky(600).to(&[&lab.a2]));
    let signalling = lab.apply(lab.service("signalling", Sctp).to(&[&lab.a]));
    let dns = lab.apply(lab.service("dns", Udp).to(&[&lab.a]));
    let serves = |seen| {
        lab.client.reaches_as(&web.cluster(), &[&lab.a, &lab.b], seen);
        lab.client.reaches_as(&sticky.cluster(), &[&lab.a2], seen);
        lab.outside.reaches_as(&web.balancer(), &[&lab.a, &lab.b], Seen::Masqueraded);
        lab.node1.reaches(&web.node_port(&lab.node1), &[&lab.a, &lab.b]);
        lab.client.is_dropped(&web.balancer());
    };
    let (proxy, flow) = (lab.start(&[]), PinnedUdp::open(&lab.client, &dns.cluster()));
    serves(Seen::Masqueraded);
    flow.reaches(&lab.a);
    // What changes under the relay counts without it too.
    let dns = lab.apply_endpoints(dns.to(&[&lab.b]));
    flow.reaches(&lab.b);

    let proxy = Traffic::survives(&lab.outside, &web.external(), &[&lab.a, &lab.b], || {
        assert!(proxy.stop().success());
        serves(Seen::Client);
        flow.reaches(&lab.b);
        lab.client.is_refused(&signalling.cluster());
        lab.start(&[])
    });
    serves(Seen::Masqueraded);
    // This flow still goes by NAT, and must move all the same.
    lab.apply_endpoints(dns.to(&[&lab.a2]));
    flow.reaches(&lab.a2);

    drop(proxy);
    serves(Seen::Client);
}

fn an_address_passes_between_services_without_a_loss(lab: &Lab<'_>) {
    let [mut first, mut second] =
        [("first", &lab.a), ("second", &lab.b)].map(|(name, it)| lab.service(name, Tcp).to(&[it]));
    let shared = first.external();
    let addresses = json!({"externalIPs": Vec::from_iter(shared.addresses.iter().map(SocketAddr::ip))});
    (first, second) = (first.with(addresses.clone()), second.with(addresses));
    let path = lab.folder.join("services.yaml");
    let publish = |it: &Service| save(&path, &[it.objects(), vec![lab.node_object(&lab.node1)]].concat());
    publish(&first);
    let _proxy = start_on_manifests(lab, &path);
    lab.outside.reaches(&shared, &[&lab.a]);

    Traffic::survives(&lab.outside, &shared, &[&lab.a, &lab.b], || {
        for (service, backend) in [(&second, "b"), (&first, "a")].into_iter().cycle().take(20) {
            // A connection whose handshake is half done when the address moves: the relay has not seen its ACK.
            lab.outside.nft("table inet late { chain c { type filter hook output priority 0; tcp sport 999 tcp flags == ack drop; }; }");
            let address = shared.addresses[0];
            let slow = lab.outside.client_socket(Some((V4.unspecified(), 999).into()), address, Tcp);
            slow.connect(&address.into()).unwrap();
            publish(service);
            eventually("the address has moved", || {
                let outcome = lab.client.probe(address, Tcp);
                require(outcome.backend() == Some(backend), outcome)
            });
            slow.set_read_timeout(Some(stretched(Duration::from_secs(5)))).and_then(|()| slow.send(b"ping")).unwrap();
            let mut greeting = [0; 2];
            (&slow).read_exact(&mut greeting).expect("the connection that was on its way is served");
            assert_eq!(&greeting, if backend == "a" { b"b " } else { b"a " });
            lab.outside.nft("delete table inet late");
        }
    });
    eventually("only the last Service's listener is left", || {
        require(listeners(lab, Tcp).len() == 1, listeners(lab, Tcp))
    });
}

fn at_the_limit_new_flows_are_refused_and_open_ones_live(lab: &Lab<'_>) {
    let [web, dns] = [Tcp, Udp].map(|it| lab.apply(lab.service(it.name(), it).in_families(&[V4]).to(&[&lab.a])));
    let address = web.cluster().addresses[0];
    let proxy = lab.start(&["--userspace-max-flows=3"]);
    let flows = PinnedUdp((0..3).flat_map(|_| PinnedUdp::open(&lab.client, &dns.cluster()).0).collect());
    flows.reaches(&lab.a);
    let mut streams: Vec<_> = (0..3).map(|_| Stream::open(&lab.client, address)).collect();

    assert_eq!(lab.client.probe(address, Tcp).backend(), None);
    lab.client.is_dropped(&dns.cluster());
    proxy.counts("fairlead_relay_refused_flows_total", 2.0);
    streams.iter().for_each(Stream::is_alive);
    flows.reaches(&lab.a);
    lab.apply_endpoints(dns.to(&[&lab.b]));
    flows.reaches(&lab.b);
    streams.pop();
    eventually("a connection is admitted again", || {
        require(lab.client.probe(address, Tcp).backend().is_some(), "refused")
    });

    // The same at the limit on open files.
    drop((proxy, streams));
    let mut command = lab.node1.command("prlimit");
    command
        .arg("--nofile=256")
        .arg(program("fairlead"))
        .args([lab.subject.mode_flag(), "--kubeconfig"])
        .arg(lab.api.kubeconfig("proxy"));
    let proxy = Proxy::spawn(&lab.node1, command.arg("--hostname-override=node1")).synced(&Family::ALL);
    let oldest = Stream::open(&lab.client, address);
    let flood = (0..300).map(|_| lab.client.client_socket(None, address, Tcp));
    let _flood: Vec<_> = flood.inspect(|socket| _ = socket.connect(&address.into())).collect();
    proxy.counts("fairlead_relay_refused_flows_total", 250.0);
    oldest.echoes(1 << 20);
}

fn the_relays_ports_cannot_be_dialled(lab: &Lab<'_>) {
    let _proxy = lab.start(&["--proxy-port-range=61000-61001"]);
    for protocol in [Tcp, Udp] {
        let service = served(lab, protocol.name(), protocol);
        let rules = lab.node1.sh("nft list set ip fairlead relay-ports");
        let port =
            listeners(lab, protocol).into_iter().find(|port| rules.contains(&format!("{protocol} . {port}"))).unwrap();
        for client in [&lab.outside, &lab.client, &lab.node1] {
            client.is_refused(&Target::new(&lab.node1.addresses, port, protocol).only(V4));
        }
        lab.outside.reaches(&service.cluster(), &[&lab.a]);
    }
}

fn what_a_relay_cannot_do_is_an_event(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let signalling = lab.apply(lab.service("signalling", Sctp).to(&[&lab.a]));
    let local = lab.apply(lab.service("local", Tcp).exposed().external_local().to(&[&lab.a]));

    assert!(lab.event(&signalling, "UnsupportedByRelay").contains("SCTP"));
    assert!(lab.event(&local, "UnsupportedByRelay").contains("not the client's"));
    lab.client.is_refused(&signalling.cluster());
}

fn a_stream_goes_on_after_urgent_data(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let stream = Stream::open(&lab.client, served(lab, "web", Tcp).cluster().addresses[0]);
    stream.is_alive();
    stream.socket.send_out_of_band(b"!").unwrap();
    stream.echoes(1 << 20);
}
