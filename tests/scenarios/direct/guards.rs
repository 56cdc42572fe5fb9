//! The tunnel is no back door.

use std::net::IpAddr;
use std::sync::atomic::Ordering;

use super::*;

scenarios! {
    only_nodes_reach_the_tunnel: everywhere().without_edge(),
    the_tunnel_leads_only_to_direct_frontends: everywhere().without_edge(),
    a_pod_sends_nothing_into_the_tunnel: everywhere().without_edge(),
    without_its_rules_the_tunnel_is_shut: in_one_mode(),
    nodes_that_disagree_send_no_packet_round: everywhere().without_edge(),
}

const PORT: u16 = Entrance::PORT;

/// With `source`, the sender claims that address.
fn send(sender: &Host, source: Option<IpAddr>, to: SocketAddr, bytes: &[u8]) {
    let socket = sender.client_socket(source.map(|it| (it, 0).into()), to, Udp);
    socket.set_ip_transparent_v4(source.is_some()).and_then(|()| socket.send_to(bytes, &to.into())).unwrap();
}

fn port_of(node: &Host) -> SocketAddr {
    (node.addresses[V4], PORT).into()
}

/// Sends what must get through to `b`, and requires that nothing before it has reached any host.
#[track_caller]
fn only_this_arrives(fleet: &Fleet<'_>, before: u64, bytes: &[u8], what: &str) -> u64 {
    send(&fleet.node4, None, port_of(&fleet.lab.node2), bytes);
    let after = eventually("the datagram of a Node arrives", || {
        Some(received(fleet)).filter(|it| *it > before).ok_or("none".into())
    });
    holds_for(Duration::from_millis(50), what, || require(received(fleet) == before + 1, received(fleet) - before));
    after
}

fn received(fleet: &Fleet<'_>) -> u64 {
    let hosts = fleet.lab.hosts().into_iter().chain([&fleet.c, &fleet.d, &fleet.node3, &fleet.node4]);
    hosts.map(|host| host.datagrams.load(Ordering::Relaxed)).sum()
}

fn only_nodes_reach_the_tunnel(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let dns = lab.apply(direct(lab, Udp).to(&[&lab.b]));
    let detour = lab.apply(Service { target_port: PORT, ..lab.service("detour", Udp).exposed().to(&[&lab.node2]) });
    let proxies = fleet.start(lab.subject, &[&lab.node1, &lab.node2, &fleet.node4], &[FLAG]);
    settle(&proxies, &[&dns]);
    for node in fleet.nodes() {
        // As most network plugins do. The kernel's own check of the source is off, so that it is the rules that refuse.
        node.nft("table ip cni { chain out { type nat hook postrouting priority 100; ip saddr 10.244.0.0/16 ip daddr 192.0.2.0/24 masquerade; }; }");
        node.sysctl("ipv4/conf/all/rp_filter", "0");
    }
    let (entrance, port, a_node) =
        (Entrance::of(&lab.node2, "fairlead0"), port_of(&lab.node2), Some(fleet.node4.addresses[V4]));
    let broadcast = Entrance { mac: [0xff; 6], ..entrance };
    let attempts = [
        ("a host that is no Node", fleet.router(), None, port, entrance),
        ("a pod of the node", &lab.b2, None, port, entrance),
        ("a pod of the node that claims a Node's address", &lab.b2, a_node, port, entrance),
        ("a pod that its own node masquerades", &fleet.d, None, port, entrance),
        ("a pod of another node that claims a Node's address", &lab.a, a_node, port, entrance),
        (
            "an outsider, by a Service that leads to the port",
            &fleet.customer,
            None,
            detour.node_port(&lab.node1).addresses[0],
            entrance,
        ),
        // That node guards nothing, so what stops its pods is that they cannot read the Node.
        ("a pod of a node without the flag, by broadcast", &fleet.c, None, port, broadcast),
        (
            "the same with another network identifier",
            &fleet.c,
            None,
            port,
            Entrance { vni: entrance.vni ^ 2, ..entrance },
        ),
    ];
    let mut count = received(&fleet);
    for ((who, sender, source, to, used), frontend) in
        attempts.into_iter().flat_map(|it| dns.balancer().addresses.into_iter().map(move |at| (it, at)))
    {
        send(sender, source, to, &used.datagram(frontend));
        count = only_this_arrives(&fleet, count, &entrance.datagram(frontend), &format!("nothing comes from {who}"));
    }

    lab.api.delete(&lab.node_object(&fleet.node4));
    eventually("the deleted Node is forgotten", || {
        require(!lab.node2.sh("nft list set ip fairlead direct-nodes").contains("192.0.2.14"), "not yet")
    });
    send(&fleet.node4, None, port, &entrance.datagram(dns.balancer().addresses[0]));
    holds_for(Duration::from_millis(100), "nothing comes from a former Node", || {
        require(received(&fleet) == count, "it does")
    });
}

fn the_tunnel_leads_only_to_direct_frontends(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let dns = lab.apply(direct(lab, Udp).to(&[&lab.b]));
    let plain = lab.apply(lab.service("plain", Udp).exposed().to(&[&lab.b]));
    let _proxies = start(&fleet, &[&dns]);
    let at = |host: &Host| Target::new(&host.addresses, 8080, Udp);
    let others = [
        at(&lab.b),
        at(&lab.node2),
        at(&fleet.c),
        dns.cluster(),
        dns.node_port(&lab.node2),
        dns.balancer().port(81),
        plain.balancer(),
    ];
    let passed = Counter::new(&lab.node2, "passed", "forward", "iifname \"fairlead*\"");
    let (mut count, devices) = (received(&fleet), ["fairlead0", "fairlead1"].map(|it| Entrance::of(&lab.node2, it)));
    for (entrance, frontend) in
        devices.into_iter().flat_map(|it| dns.balancer().addresses.into_iter().map(move |at| (it, at)))
    {
        for address in others.iter().flat_map(|it| &it.addresses) {
            send(&fleet.node4, None, port_of(&lab.node2), &entrance.datagram(*address));
        }
        count = only_this_arrives(&fleet, count, &entrance.datagram(frontend), "nothing else is let in");
    }
    assert_eq!(passed.packets(), 4);
}

/// There it would pass by its node's check of its source, and its NetworkPolicy.
fn a_pod_sends_nothing_into_the_tunnel(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let dns = lab.apply(direct(lab, Udp).to(&[&lab.b]));
    let _backend = fleet.start(lab.subject, &[&lab.node2], &[FLAG]);
    fleet.route_through(&[&fleet.node4]);
    let tunnelled = Counter::new(&fleet.node4, "tunnelled", "postrouting", INTO_TUNNEL);
    let forged = (Some(Fleet::customer_address(V4, 7)), "the route back to them leaves by another interface");
    for (flag, (source, cause)) in [(Lab::cluster_cidr_flag(), forged), ("-v=0".into(), (None, "and may be pods"))] {
        let mut command = lab.subject.command(&fleet.node4);
        command.arg("--kubeconfig").arg(lab.api.kubeconfig("proxy")).args([FLAG, &flag]);
        let proxy = [Proxy::spawn(&fleet.node4, &mut command).synced(&Family::ALL)];
        settle(&proxy, &[&dns]);
        fleet.customer.reaches_as(&dns.balancer(), &[&lab.b], Seen::Client);
        let before = tunnelled.packets();
        (0..10).for_each(|_| send(&fleet.d, source, dns.balancer().addresses[0], &[]));
        says(&fleet.node4, &["doctor"], &[cause]);
        assert_eq!(tunnelled.packets(), before);
    }
}

/// As after a roll-back to a release that replaces the table, and does not know the devices.
fn without_its_rules_the_tunnel_is_shut(lab: &Lab<'_>) {
    lab.start(&[FLAG]).counts("fairlead_direct_return_ready", 1.0);
    lab.node1.sh("nft delete table ip fairlead; nft delete table ip6 fairlead");
    let [arrived, passed] = [("arrived", "prerouting"), ("passed", "forward")]
        .map(|(name, hook)| Counter::new(&lab.node1, name, hook, "iifname fairlead0"));
    for family in Family::ALL {
        let bytes = Entrance::of(&lab.node1, "fairlead0").datagram((lab.a.addresses[family], 8080).into());
        send(&lab.node2, None, port_of(&lab.node1), &bytes);
    }
    arrived.reaches(2);
    assert_eq!(passed.packets(), 0);
}

fn nodes_that_disagree_send_no_packet_round(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let [web, dns] = [Tcp, Udp].map(|protocol| lab.apply(direct(lab, protocol).to(&[&lab.b, &fleet.c])));
    let mut proxies = start(&fleet, &[&web, &dns]);
    // Each of the two is left believing that the other alone serves.
    for (place, serving, leaving) in [(2, &lab.b, &fleet.c), (1, &fleet.c, &lab.b)] {
        for service in [&web, &dns] {
            lab.apply_endpoints(service.clone().to_endpoints([serving.endpoint(), leaving.endpoint().terminating()]));
        }
        for name in ["lab/tcp", "lab/udp"] {
            says(
                proxies[place].node,
                &["explain", name],
                &[&format!("{}: 100.0 %", serving.node.unwrap()), "kernel: agrees"],
            );
        }
        lab.settle();
        proxies.remove(place);
    }
    drop(proxies);
    let hops = [&lab.node2, &fleet.node3].map(|node| Counter::new(node, "hops", "postrouting", INTO_TUNNEL));
    let sent = || hops.iter().map(Counter::packets).sum::<u64>();
    fleet.route_through(&[&lab.node2]);
    for address in dns.balancer().addresses {
        assert!(answers(&fleet, address, Udp, 10).iter().all(|it| *it == ("c".into(), true)));
    }
    assert_eq!(sent(), 20, "a datagram is passed on once");

    let resets = Counter::new(&fleet.customer, "resets", "input", "tcp flags & rst == rst");
    let stray =
        |address| send(&fleet.node4, None, port_of(&lab.node2), &Entrance::of(&lab.node2, "fairlead0").stray(address));
    web.balancer().addresses.iter().cycle().take(20).copied().for_each(stray);
    resets.reaches(20);
    let searched = sent();
    assert!(searched <= 20 + 2 * 20, "a segment visits each node once: {searched}");

    // Even with rules that lead in a ring, the TTL ends it.
    for node in [&lab.node2, &fleet.node3] {
        node.sh("for it in ip ip6; do nft flush map $it fairlead direct-next; echo add element $it fairlead direct-next $(nft list map $it fairlead direct-start | sed -n '/elements/,/}/p' | sed 's/elements =//') | nft -f -; done");
    }
    web.balancer().addresses.into_iter().for_each(stray);
    eventually("the two go round", || require(sent() == searched + 2 * 63, sent() - searched));
    holds_for(Duration::from_millis(200), "and no further", || require(sent() == searched + 2 * 63, sent() - searched));
}
