//! The edge path among agents that come and go, devices that do, and other programs.

use std::time::Duration;

use aya::maps::{LpmTrie, Map};

use crate::edge_support::*;
use crate::node::{bpf_map, fairlead, hash_map};

scenarios! {
    flows_survive_restarts_and_a_change_of_hook: at_one_hook(),
    without_its_agent_it_yields_to_kube_proxy: edge_only(),
    a_successor_without_it_and_cleanup_remove_it: edge_only(),
    devices_are_followed: edge_only().bridged(),
    a_device_is_shared_with_another_program: at_one_hook(),
    a_detached_program_is_put_back: at_one_hook(),
    added_and_deleted_entries_are_repaired: at_one_hook(),
    settings_that_cannot_work_are_refused: at_one_hook(),
}

fn filters(lab: &Lab<'_>) -> String {
    lab.node1.sh("tc filter show dev eth0 ingress; ip link show eth0")
}

fn flows_survive_restarts_and_a_change_of_hook(lab: &Lab<'_>) {
    let web = remote(lab, Tcp);
    let dns = lab.apply(lab.service("dns", Udp).exposed().to(&[&lab.b, &lab.b2]));
    let mut proxy = start(lab, &[]);
    let open = streams(lab, &web.balancer());
    let pinned = PinnedUdp((0..10).flat_map(|_| PinnedUdp::open(&lab.outside, &dns.balancer()).0).collect());
    pinned.sees("an answer", |outcome| outcome.backend().is_some());
    let answers = pinned.ask();

    for hook in [Hook::Tc, Hook::Clsact, Hook::Clsact, Hook::Xdp, Hook::Xdp, Hook::Tc] {
        proxy = Traffic::survives(&lab.outside, &web.external(), &[&lab.b], || {
            drop(proxy);
            open.iter().for_each(Stream::is_alive);
            start_as(lab, Subject::edge(hook), &[])
        });
        let before = packets(&proxy, "tc");
        open.iter().for_each(Stream::is_alive);
        assert!(pinned.ask() == answers && packets(&proxy, "tc") >= before + 44.0, "{hook:?}: {:?}", pinned.ask());
        eventually("no program of the earlier hook is left", || {
            let found = filters(lab);
            let counts = ["handle 0xfa1e", "prog/xdp"].map(|text| found.matches(text).count());
            require(counts == [hook == Hook::Clsact, hook == Hook::Xdp].map(usize::from), found)
        });
    }
    assert!(flow_ids(&lab.node1, &dns.balancer()).is_empty());
}

fn without_its_agent_it_yields_to_kube_proxy(lab: &Lab<'_>) {
    let (web, dns) = (remote(lab, Tcp), remote(lab, Udp));
    let proxy = start(lab, &["--proxy-port-range=62000-62001"]);
    let (open, pinned) = (streams(lab, &web.balancer()), PinnedUdp::open(&lab.outside, &dns.balancer()));
    pinned.reaches(&lab.b);
    drop(streams(lab, &web.balancer()));

    drop(proxy);
    let (web, _dns) = (lab.apply_endpoints(web.to(&[&lab.b2])), lab.apply_endpoints(dns.to(&[&lab.b2])));
    let _kube_proxy = start_as(lab, Subject::kube_proxy(Mode::Nftables), &[]);
    lab.outside.reaches(&web.balancer(), &[&lab.b2]);

    // Nobody has expired the closed flows, and a masquerade may pick their ports.
    lab.node1.nft("table inet next { chain c { type nat hook postrouting priority 50; tcp dport 8080 masquerade to :62000-62001; }; }");
    for address in Target::new(&lab.b.addresses, 8080, Tcp).addresses {
        let listing = lab.b.sh(&format!("ss -Hnt state established src {address}"));
        let free = [62_000, 62_001].into_iter().find(|port| !listing.contains(&format!(":{port}"))).unwrap();
        let source = std::net::SocketAddr::new(Family::of(address.ip()).unspecified(), free);
        Stream::connect(lab.client.client_socket(Some(source), address, Tcp), address).is_alive();
    }
    eventually_within(Duration::from_secs(40), "UDP flows are given up", || {
        let outcomes = pinned.ask();
        require(outcomes.iter().all(|it| it.backend() == Some("b2")), outcomes)
    });
    open.iter().for_each(Stream::is_alive);
}

fn a_successor_without_it_and_cleanup_remove_it(lab: &Lab<'_>) {
    let web = remote(lab, Tcp);
    let is_gone = || {
        eventually("nothing of the edge path is left", || {
            require(!has_pins(lab) && !filters(lab).contains("fairlead"), filters(lab))
        });
    };
    let dns = remote(lab, Udp);
    for (subject, successor) in [(lab.subject, Mode::Ebpf), (Subject::edge(Hook::Clsact), Mode::Iptables(Variant::Nft))]
    {
        let dns = lab.apply_endpoints(dns.clone());
        let proxy = start_as(lab, subject, &[]);
        let (open, pinned) = (streams(lab, &web.balancer()), PinnedUdp::open(&lab.outside, &dns.balancer()));
        pinned.reaches(&lab.b);
        assert!(has_pins(lab) && flows(&proxy, "taken") == 4.0, "{}", counters(&proxy));

        let _proxy = Traffic::survives(&lab.outside, &web.external(), &[&lab.b], || {
            drop(proxy);
            let proxy = start_as(lab, Subject::fairlead(successor), &[]);
            is_gone();
            proxy
        });
        open.into_iter().for_each(|stream| stream.echoes(1 << 20));
        lab.apply_endpoints(dns.to(&[&lab.b2]));
        pinned.reaches(&lab.b2);
    }
    drop(start(lab, &[]));
    assert_eq!(fairlead(lab, &["--cleanup"]).0, 0);
    is_gone();
}

fn devices_are_followed(lab: &Lab<'_>) {
    let web = remote(lab, Tcp);
    let proxy = start(lab, &[]);
    let has_devices = |count| {
        eventually(&format!("{count} devices are in use"), || {
            let metrics = proxy.metrics();
            let found = [metrics.sum("fairlead_edge_devices"), metrics.sum("fairlead_edge_ready")];
            require(found == [count, 2.0], found)
        });
    };
    let target = web.balancer().only(V4);
    for _ in 0..2 {
        // A second link to the client, so that flows cross from one device to another.
        lab.node1.ip(&format!(
            "link add spare type veth peer name second netns {}\naddress add 203.0.113.1/24 dev spare",
            lab.outside.pid()
        ));
        lab.outside.sh("ethtool --features second tx off gro on");
        lab.node1.ip("link set spare name eth1\nlink set eth1 up");
        lab.outside
            .ip("address add 203.0.113.2/24 dev second\nlink set second up\nroute add 198.51.100.0/24 via 203.0.113.1");
        has_devices(2.0);
        lab.outside.reaches(&target, &[&lab.b]);

        let hook = lab.subject.edge.unwrap().name();
        let before = packets(&proxy, hook);
        streams(lab, &target).iter().for_each(|stream| (0..100).for_each(|_| stream.is_alive()));
        assert!(packets(&proxy, hook) >= before + 180.0, "{}", counters(&proxy));

        // This client's replies would leave by the other device.
        let before = flows(&proxy, "other_way_back");
        assert_eq!(lab.outside.probe_from(lab.outside.addresses[V4], target.addresses[0], Tcp).backend(), Some("b"));
        assert_eq!(flows(&proxy, "other_way_back"), before + 1.0);

        lab.node1.ip("link delete eth1");
        has_devices(1.0);
    }
    assert_eq!(lab.node1.sh("ls /sys/fs/bpf/fairlead/edge-1 | grep -c ^tc-"), "1\n");
    lab.node1.ip("tuntap add mode tun name eth2");
    proxy.logs("it has no Ethernet header");
}

fn a_device_is_shared_with_another_program(lab: &Lab<'_>) {
    let web = remote(lab, Tcp);
    // It drops IPv4 packets to port 8081, and has the last word on all others.
    lab.node1.sh("tc qdisc add dev eth0 clsact
         tc filter add dev eth0 ingress prio 1 handle 1 bpf da bytecode '4,40 0 0 36,21 0 1 8081,6 0 0 2,6 0 0 0'");
    let own = Target::new(&lab.node1.addresses, 8081, Tcp).only(V4);
    for hook in [Hook::Tc, Hook::Clsact] {
        let proxy = start_as(lab, Subject::edge(hook), &[]);
        lab.outside.reaches(&web.balancer(), &[&lab.b]);
        assert!(flows(&proxy, "taken") >= 64.0, "{hook:?}");
        lab.outside.is_dropped(&own);
    }
    assert_eq!(fairlead(lab, &["--cleanup"]).0, 0);
    assert!(!filters(lab).contains("fairlead"), "{}", filters(lab));
    lab.outside.is_dropped(&own);
}

fn a_detached_program_is_put_back(lab: &Lab<'_>) {
    let web = remote(lab, Tcp);
    for (hook, damage) in
        [(Hook::Tc, "rm /sys/fs/bpf/fairlead/edge-1/tc-*"), (Hook::Clsact, "tc qdisc delete dev eth0 clsact")]
    {
        let proxy = start_as(lab, Subject::edge(hook), &[]);
        let open = streams(lab, &web.balancer());
        lab.node1.sh(damage);
        proxy.counts("fairlead_repairs_total", 1.0);
        open.iter().for_each(Stream::is_alive);
    }
}

fn added_and_deleted_entries_are_repaired(lab: &Lab<'_>) {
    let web = remote(lab, Tcp);
    let proxy = start(lab, &["--iptables-sync-period=5m"]);
    let (mut frontends, mut slots) = (hash_map::<20, 16>(&proxy), hash_map::<28, 32>(&proxy));
    let mut sources: LpmTrie<_, [u8; 20], u8> = Map::LpmTrie(bpf_map(&proxy, 24, 1)).try_into().unwrap();
    let before = [frontends.keys().count(), slots.keys().count(), sources.keys().count()];
    for damage in 0..4 {
        match damage {
            0 => frontends.remove(&frontends.keys().flatten().next().unwrap()).unwrap(),
            1 => slots.remove(&slots.keys().flatten().next().unwrap()).unwrap(),
            2 => slots.insert([7; 28], [7; 32], 0).unwrap(),
            _ => sources.remove(&sources.keys().flatten().next().unwrap()).unwrap(),
        }
        eventually("the maps are as before", || {
            let now = [frontends.keys().count(), slots.keys().count(), sources.keys().count()];
            require(now == before, (damage, before, now))
        });
    }
    proxy.counts("fairlead_repairs_total", 4.0);
    lab.outside.reaches(&web.balancer(), &[&lab.b]);
}

fn settings_that_cannot_work_are_refused(lab: &Lab<'_>) {
    let cases = [
        ("--ebpf-edge-devices=eth 0", 2, "must be device names"),
        ("--ebpf-edge-hook=generic", 2, "must be one of tc, xdp, clsact"),
        ("--proxy-port-range=40000-41000", 1, "overlaps net.ipv4.ip_local_port_range"),
        ("--ebpf-pin-dir=/run/pins", 1, "is not in a BPF file system"),
    ];
    for (flag, status, text) in cases {
        let mut proxy = lab.spawn(&lab.node1, &[flag]);
        assert_eq!(proxy.exit_status().code(), Some(status), "{flag}");
        proxy.logs(text);
    }
    assert!(!has_pins(lab));
}
