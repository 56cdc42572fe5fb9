//! The edge path as a router: checksums, offloads, hop limits, ICMP errors and fragments.

use std::io::Read;
use std::net::SocketAddr;
use std::time::Duration;

use nix::{libc, setsockopt_impl, sockopt_impl};
use socket2::{Socket, Type};

use crate::edge_support::*;

scenarios! {
    checksums_are_right_with_and_without_offload: edge_only(),
    a_large_buffer_is_forwarded_in_one_piece: at_one_hook().bridged(),
    hop_limits_are_spent_and_reported: edge_only(),
    a_closed_port_is_reported_to_the_client: edge_only(),
    a_narrow_hop_on_the_node_is_crossed: edge_only().bridged(),
    a_narrow_hop_beyond_the_node_is_crossed: edge_only().bridged(),
    a_sender_that_leaves_fragmenting_to_routers_gets_through: edge_only().wired(Wiring::Vxlan),
    a_reset_out_of_sequence_ends_no_flow: at_one_hook(),
    a_flow_that_has_lost_its_client_expires_early: at_one_hook(),
    our_udp_masquerade_keeps_off_node_ports: at_one_hook(),
    xdp_sends_only_what_the_device_delivers:
        edge_only().bridged().except(|it| it.edge == Some(Hook::Tc), "it is about XDP"),
}

sockopt_impl!(NoChecksum, SetOnly, libc::SOL_SOCKET, libc::SO_NO_CHECK, bool);

/// The first datagrams may be spent on learning the path's MTU.
#[track_caller]
fn echoes_datagram(mut socket: &Socket, length: usize) {
    let sent = Vec::from_iter((0..length).map(|index| (index % 251) as u8));
    eventually(&format!("{length} bytes come back from {:?}", socket.peer_addr().unwrap().as_socket()), || {
        let mut received = vec![0; 9000];
        let result = socket.send(&sent).and_then(|_| socket.read(&mut received));
        require(result.as_ref().is_ok_and(|length| received[..*length] == sent), result)
    });
}

/// Moves `bytes` each way over TCP, and datagrams of 8 KB, through each of the targets.
#[track_caller]
fn transfers(client: &Host, [web, dns]: [Target; 2], bytes: usize) {
    web.addresses.iter().for_each(|address| Stream::open(client, *address).echoes(bytes));
    let pinned = PinnedUdp::open(client, &dns);
    // A flow that began with a fragment would be left to the kernel.
    pinned.sees("an answer", |outcome| outcome.backend().is_some());
    for socket in &pinned.0 {
        [101, 101, 8192].into_iter().for_each(|length| echoes_datagram(socket, length));
    }
}

fn narrow(router: &Host, to: &Host, way: impl Fn(Family) -> String) {
    router
        .ip(&Family::ALL.map(|it| format!("route replace {} {} mtu lock 1280\n", to.addresses[it], way(it))).concat());
}

fn checksums_are_right_with_and_without_offload(lab: &Lab<'_>) {
    let services = [remote(lab, Tcp), remote(lab, Udp)];
    let proxy = start(lab, &[]);
    // Only node1's own device finishes checksums at first, and then they arrive finished too.
    lab.node1.sh("ethtool --features eth0 tx off");
    for arriving in ["on", "off"] {
        lab.elsewhere.sh(&format!("ethtool --features {} tx {arriving}", lab.uplink()));
        transfers(&lab.outside, services.each_ref().map(Service::balancer), 1 << 20);
    }
    assert_eq!(flows(&proxy, "taken"), 8.0);

    // Finished checksums are the ones that XDP adjusts itself.
    let (hook, pinned) = (busy_hook(lab), PinnedUdp::open(&lab.outside, &services[1].balancer()));
    (0..5).for_each(|_| pinned.reaches(&lab.b));
    let before = packets(&proxy, hook);
    (0..50).for_each(|_| pinned.reaches(&lab.b));
    assert!(packets(&proxy, hook) >= before + 180.0, "{}", counters(&proxy));

    // An IPv4 datagram may have none, and must not gain a wrong one.
    nix::sys::socket::setsockopt(&pinned.0[0], NoChecksum, &true).unwrap();
    (0..5).for_each(|_| pinned.reaches(&lab.b));
    assert_eq!([&lab.outside, &lab.node2, &lab.b].map(|host| statistic(host, "*CsumErrors")), [0; 3]);
}

fn a_large_buffer_is_forwarded_in_one_piece(lab: &Lab<'_>) {
    let web = remote(lab, Tcp);
    let proxy = start(lab, &[]);
    streams(lab, &web.balancer()).into_iter().for_each(|stream| stream.echoes(10 << 20));
    // In segments, the data alone would be 29,000 packets.
    assert!(
        (640.0..14_000.0).contains(&packets(&proxy, "tc")) && packets(&proxy, "too_big") == 0.0,
        "{}",
        counters(&proxy)
    );
}

fn hop_limits_are_spent_and_reported(lab: &Lab<'_>) {
    let dns = remote(lab, Udp);
    let proxy = start(lab, &[]);
    let pinned = PinnedUdp::open(&lab.outside, &dns.balancer());
    (0..2).for_each(|_| pinned.reaches(&lab.b));
    let limit = |hops| pinned.0[0].set_ttl_v4(hops).and(pinned.0[1].set_unicast_hops_v6(hops)).unwrap();

    // node1 is the first router, and node2 the second.
    for (hops, outcome) in [(1, "hops_exceeded"), (2, "error_relayed")] {
        limit(hops);
        pinned.tell();
        eventually("the client is told", || {
            let told = statistic(&lab.outside, "Icmp*InTimeExcds");
            require(told == 2 * u64::from(hops), told)
        });
        assert_eq!(packets(&proxy, outcome), 2.0, "{outcome}");
    }
    limit(3);
    pinned.reaches(&lab.b);
}

fn a_closed_port_is_reported_to_the_client(lab: &Lab<'_>) {
    let closed = |it: Protocol| Service { target_port: 9, ..lab.service(it.name(), it).exposed().to(&[&lab.b]) };
    let services = [Tcp, Udp].map(|protocol| lab.apply(closed(protocol)));
    let proxy = start(lab, &[]);
    services.iter().flat_map(|it| it.externals(&lab.node1)).for_each(|target| lab.outside.is_refused(&target));
    assert!(flows(&proxy, "taken") >= 12.0 && packets(&proxy, "error_relayed") >= 6.0, "{}", counters(&proxy));
}

fn a_narrow_hop_on_the_node_is_crossed(lab: &Lab<'_>) {
    let [web, dns] = [remote(lab, Tcp), remote(lab, Udp)];
    let proxy = start(lab, &[]);
    // The errors that node1 makes must be right by themselves, and not by the grace of a virtual link.
    lab.node1.sh("ethtool --features eth0 tx off");
    narrow(&lab.node1, &lab.outside, |_| "dev eth0".into());
    narrow(&lab.node1, &lab.b, |family| format!("via {}", lab.node2.addresses[family]));
    for targets in web.externals(&lab.node1).into_iter().zip(dns.externals(&lab.node1)) {
        transfers(&lab.outside, targets.into(), 10 << 20);
    }
    assert!(flows(&proxy, "taken") == 12.0 && packets(&proxy, "too_big") >= 8.0, "{}", counters(&proxy));
}

fn a_narrow_hop_beyond_the_node_is_crossed(lab: &Lab<'_>) {
    let proxy = start(lab, &[]);
    // node2 is the narrow router: first before the backend, and then before the client.
    for (client, backend, pod) in [(&lab.outside, &lab.b, &lab.b), (&lab.b2, &lab.outside, &lab.b2)] {
        let name = |protocol| format!("{protocol}-{}", backend.name);
        let services = [Tcp, Udp].map(|it| lab.apply(lab.service(&name(it), it).with_node_port().to(&[backend])));
        lab.settle();
        lab.outside.sh("ip -4 route flush cache; ip -6 route flush cache");
        narrow(&lab.node2, pod, |_| "dev cni0".into());
        let before = packets(&proxy, "error_relayed");
        transfers(client, services.map(|it| it.node_port(&lab.node1)), 10 << 20);
        assert!(packets(&proxy, "error_relayed") >= before + 2.0, "{}", counters(&proxy));
    }
    assert_eq!(flows(&proxy, "taken"), 8.0);
}

fn a_sender_that_leaves_fragmenting_to_routers_gets_through(lab: &Lab<'_>) {
    let services = [remote(lab, Tcp), remote(lab, Udp)];
    let proxy = start(lab, &[]);
    lab.outside.sysctl("ipv4/ip_no_pmtu_disc", "1");
    narrow(&lab.node1, &lab.b, |family| format!("via {}", family.pick("10.244.0.2", "fd00:244::2")));
    lab.node1.sh("ethtool --features tunnel tx off");
    transfers(&lab.outside, services.each_ref().map(|it| it.balancer().only(V4)), 1 << 20);

    // This one arrives whole, and perhaps with its checksum unfinished.
    let pinned = PinnedUdp::open(&lab.outside, &services[1].balancer().only(V4));
    pinned.reaches(&lab.b);
    echoes_datagram(&pinned.0[0], 1399);
    assert!(packets(&proxy, "fragmented") >= 7.0, "{}", counters(&proxy));
    assert_eq!([flows(&proxy, "taken"), packets(&proxy, "too_big")], [3.0, 0.0]);
    assert_eq!(statistic(&lab.b, "*CsumErrors"), 0);
}

fn a_reset_out_of_sequence_ends_no_flow(lab: &Lab<'_>) {
    let address = remote(lab, Tcp).balancer().addresses[0];
    let proxy = start(lab, &[]);
    set_timeout(lab, "tcp_timeout_close", 1);
    let raw = lab.outside.socket(V4, Type::RAW, Tcp as i32);
    raw.connect(&SocketAddr::new(address.ip(), 0).into()).unwrap();
    let stream = Stream::open(&lab.outside, address);

    // The backend's first segment shows the ports, and the sequence number that it expects.
    let mut answer = [0; 128];
    assert!((&raw).read(&mut answer).unwrap() >= 40);
    let tcp = &answer[20..];
    // One is far out. The other is near enough to count, until the client is seen to carry on.
    for (offset, carries_on) in [(1 << 31, false), (1 << 23, true)] {
        let sequence = u32::from_be_bytes(*tcp[8..].first_chunk().unwrap()).wrapping_add(offset).to_be_bytes();
        let before = packets(&proxy, "tc");
        raw.send(&[&tcp[2..4], &tcp[..2], &sequence, &[0; 4], &[0x50, 0x04], &[0; 6]].concat()).unwrap();
        if carries_on {
            stream.is_alive();
        }
        proxy.counts("fairlead_edge_packets_total{outcome=\"tc\"", before + 1.0);
        carries(&proxy, 1);
        holds_for(Duration::from_secs(3), "the flow stays", || {
            require(proxy.metrics().sum("fairlead_edge_flows ") == 1.0, "gone")
        });
    }
    stream.is_alive();
}

fn a_flow_that_has_lost_its_client_expires_early(lab: &Lab<'_>) {
    let address = remote(lab, Tcp).balancer().addresses[0];
    let proxy = start(lab, &[]);
    set_timeout(lab, "tcp_timeout_unacknowledged", 1);
    let (idle, lost) = (Stream::open(&lab.outside, address), Stream::open(&lab.outside, address));
    carries(&proxy, 2);
    // The client's last request gets through, and then nothing more in either direction.
    let port = lost.socket.local_addr().unwrap().as_socket().unwrap().port();
    lab.outside
        .nft(&format!("table ip gone {{ chain in {{ type filter hook input priority 0; tcp dport {port} drop; }}; }}"));
    lost.socket.send(b"ping").unwrap();
    lab.outside.nft(&format!(
        "table ip gone {{ chain out {{ type filter hook output priority 0; tcp sport {port} drop; }}; }}"
    ));
    carries(&proxy, 1);
    idle.is_alive();
}

fn our_udp_masquerade_keeps_off_node_ports(lab: &Lab<'_>) {
    let dns = lab.apply(lab.service("dns", Udp).in_families(&[V4]).with_node_port().to(&[&lab.a]));
    let _proxy = start(lab, &[]);
    lab.outside.reaches(&dns.node_port(&lab.node1), &[&lab.a]);
    let (filter, mut ports) = (
        ::conntrack::Filter {
            protocol: Udp as u8,
            destination_port: Some(dns.node_port_number()),
            ..Default::default()
        },
        Vec::new(),
    );
    lab.node1
        .within(::conntrack::Table::open)
        .unwrap()
        .for_each(&filter, |flow| ports.push(flow.seen_client.port()))
        .unwrap();
    assert!(ports.len() >= 32 && ports.iter().all(|port| (32_768..61_000).contains(port)), "{ports:?}");
}

fn xdp_sends_only_what_the_device_delivers(lab: &Lab<'_>) {
    let web = remote(lab, Tcp);
    let talk = || streams(lab, &web.balancer()).iter().for_each(|stream| (0..20).for_each(|_| stream.is_alive()));
    lab.elsewhere.sh(&format!("ethtool --features {} gro off", lab.uplink()));
    let proxy = start(lab, &[]);
    talk();
    assert_eq!([flows(&proxy, "taken"), packets(&proxy, "xdp")], [2.0, 0.0]);

    lab.elsewhere.sh(&format!("ethtool --features {} gro on", lab.uplink()));
    eventually("XDP forwards", || {
        talk();
        require(packets(&proxy, "xdp") > 0.0, "nothing so far")
    });
}
