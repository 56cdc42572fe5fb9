//! The ebpf mode's socket path: taken where it is safe, and avoided where it is not.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use crate::node::*;
use crate::support::*;

scenarios! {
    a_connect_is_translated_without_nat: except(is_not_ebpf, NOT_EBPF),
    it_steps_aside_when_a_pod_joins_a_mesh: except(is_not_ebpf, NOT_EBPF),
    it_steps_aside_for_local_addresses: except(is_not_ebpf, NOT_EBPF),
    it_steps_aside_for_bound_sockets: except(is_not_ebpf, NOT_EBPF),
    it_steps_aside_where_the_service_needs_the_tables: except(is_not_ebpf, NOT_EBPF),
    the_scope_narrows_it: except(is_not_ebpf, NOT_EBPF),
    a_router_pod_is_served_by_the_tables: except(is_not_ebpf, NOT_EBPF),
    a_connected_udp_socket_follows_its_service: except(is_not_ebpf, NOT_EBPF),
    no_connect_sees_a_half_written_list: except(is_not_ebpf, NOT_EBPF),
    maps_grow_while_connections_go_on: except(is_not_ebpf, NOT_EBPF),
    a_detached_link_and_an_altered_map_are_repaired: except(is_not_ebpf, NOT_EBPF),
    an_altered_map_is_repaired_while_services_come_and_go: except(is_not_ebpf, NOT_EBPF),
    a_mount_that_cannot_serve_is_named: except(is_not_ebpf, NOT_EBPF),
    replies_leave_by_the_uplink_that_a_cni_marked: not_relayed("relayed traffic is not forwarded").bridged(),
}

pub fn outcome(name: &str) -> String {
    format!("fairlead_socket_connects_total{{outcome=\"{name}\"}}")
}

/// Requires that connects reach `backend`, and that each is counted under `name` and none under another.
#[track_caller]
fn is_counted(proxy: &Proxy<'_>, name: &str, backend: &Host, connect: impl Fn() -> Outcome) {
    let counts = || (proxy.metrics().sum(&outcome(name)), proxy.metrics().sum("fairlead_socket_connects_total"));
    eventually(&format!("a connect reaches {} as {name}", backend.name), || {
        let (before, seen) = (counts(), connect());
        require(
            seen.backend() == Some(backend.name) && counts() == (before.0 + 1.0, before.1 + 1.0),
            (seen, before, counts()),
        )
    });
}

#[track_caller]
pub fn each_is_counted(proxy: &Proxy<'_>, name: &str, client: &Host, service: &Service, backend: &Host) {
    service.cluster().addresses.into_iter().for_each(|at| is_counted(proxy, name, backend, || client.probe(at, Tcp)));
}

pub fn peer(stream: &Stream) -> SocketAddr {
    stream.socket.peer_addr().unwrap().as_socket().unwrap()
}

fn a_connect_is_translated_without_nat(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.b]));
    let proxy = lab.start(&[]);
    let IpAddr::V4(v4) = web.cluster_ips()[V4] else { panic!("an IPv4 address") };
    let addresses = [web.cluster().addresses, vec![(v4.to_ipv6_mapped(), 80).into()]].concat();
    for (client, address) in
        [&lab.client, &lab.node1].into_iter().flat_map(|it| addresses.iter().map(move |at| (it, *at)))
    {
        is_counted(&proxy, "translated", &lab.b, || client.probe(address, Tcp));
        let stream = Stream::open(client, address);
        assert_eq!(peer(&stream), address);
        assert!(flow_ids(&lab.node1, &web.cluster()).is_empty());
    }
    // Another node's pods are not this agent's.
    lab.b2.reaches(&web.cluster(), &[lab.elsewhere]);
}

fn it_steps_aside_when_a_pod_joins_a_mesh(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.b]));
    let proxy = lab.start(&[]);
    for (pod, variant) in [(&lab.client, "nft"), (&lab.a, "legacy")] {
        each_is_counted(&proxy, "translated", pod, &web, &lab.b);
        for (family, address) in Family::ALL.into_iter().zip(web.cluster().addresses) {
            let sidecar = pod.client_socket(Some((family.localhost(), 15001).into()), address, Tcp);
            sidecar.listen(1).unwrap();
            pod.sh(&format!(
                "{}-{variant} -t nat -A OUTPUT -p tcp -j REDIRECT --to-ports 15001",
                family.pick("iptables", "ip6tables")
            ));
            let (before, socket) =
                (proxy.metrics().sum(&outcome("output_hook")), pod.client_socket(None, address, Tcp));
            socket.connect_timeout(&address.into(), Duration::from_secs(5)).unwrap();
            let (accepted, _) = sidecar.accept().unwrap();
            let original = if family == V4 { accepted.original_dst_v4() } else { accepted.original_dst_v6() };
            assert_eq!(original.unwrap().as_socket(), Some(address));
            assert_eq!(proxy.metrics().sum(&outcome("output_hook")), before + 1.0);
        }
    }
    each_is_counted(&proxy, "translated", &lab.a2, &web, &lab.b);
}

fn it_steps_aside_for_local_addresses(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.b]));
    let proxy = lab.start(&[]);
    for address in web.cluster().addresses {
        lab.client.ip(&format!("address add {} dev lo", address.ip()));
        lab.serve(&lab.client, address);
    }
    each_is_counted(&proxy, "pod_loopback", &lab.client, &web, &lab.client);
    for (verb, name) in [("add", "local_address"), ("delete", "translated")] {
        Family::ALL.into_iter().for_each(|it| {
            lab.node1.ip(&format!("address {verb} {}/{} dev lo", web.cluster_ips()[it], it.pick(32, 128)))
        });
        each_is_counted(&proxy, name, &lab.a, &web, &lab.b);
    }
}

fn it_steps_aside_for_bound_sockets(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.b]));
    let proxy = lab.start(&[]);
    for (family, address) in Family::ALL.into_iter().zip(web.cluster().addresses) {
        is_counted(&proxy, "bound_socket", &lab.b, || {
            lab.client.probe_from(lab.client.addresses[family], address, Tcp)
        });
        is_counted(&proxy, "bound_socket", &lab.b, || {
            let socket = lab.client.client_socket(None, address, Tcp);
            socket.bind_device(Some(b"eth0")).unwrap();
            Stream::connect(socket, address).greeting
        });
        // A port alone says nothing of the route.
        is_counted(&proxy, "translated", &lab.b, || lab.client.probe_from(family.unspecified(), address, Tcp));
    }
    assert!(flow_ids(&lab.node1, &web.cluster()).len() >= 4);
}

fn it_steps_aside_where_the_service_needs_the_tables(lab: &Lab<'_>) {
    let sticky = lab.apply(lab.service("sticky", Tcp).sticky(60).to(&[&lab.b]));
    let (plain, empty) = (lab.apply(lab.service("plain", Tcp).to(&[&lab.b])), lab.apply(lab.service("empty", Tcp)));
    let proxy = lab.start(&[]);
    each_is_counted(&proxy, "affinity", &lab.client, &sticky, &lab.b);
    lab.client.is_refused(&empty.cluster());
    proxy.counts(&outcome("no_backend"), 2.0);
    drop(proxy);
    each_is_counted(&lab.start(&["--masquerade-all"]), "masquerade", &lab.client, &plain, &lab.b);
}

fn the_scope_narrows_it(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.b]));
    let proxy = lab.start(&["--ebpf-socket-scope=node"]);
    each_is_counted(&proxy, "scope", &lab.client, &web, &lab.b);
    each_is_counted(&proxy, "translated", &lab.node1, &web, &lab.b);
    drop(proxy);
    let proxy = lab.start(&["--ebpf-socket-scope=none", "--ebpf-cgroup-root=/nowhere"]);
    lab.node1.reaches(&web.cluster(), &[&lab.b]);
    assert_eq!(proxy.metrics().sum("fairlead_socket_connects_total"), 0.0);
}

fn a_router_pod_is_served_by_the_tables(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).in_families(&[V4]).to(&[&lab.b]));
    let proxy = lab.start(&[]);
    lab.client.ip(&format!(
        "link add vpn type veth peer name vpn netns {}\naddress add 172.30.0.1/24 dev vpn\nlink set vpn up",
        lab.outside.pid()
    ));
    lab.outside.ip("address add 172.30.0.2/24 dev vpn\nlink set vpn up\nroute add 10.96.0.0/12 via 172.30.0.1");
    lab.client.sysctl("ipv4/ip_forward", "1");
    lab.client.nft("table ip vpn { chain out { type nat hook postrouting priority srcnat; masquerade; }; }");
    lab.outside.reaches(&web.cluster(), &[&lab.b]);
    let Outcome::Answered(answer) = Stream::open(&lab.outside, web.cluster().addresses[0]).greeting else {
        panic!("an answer")
    };
    assert_eq!((answer.source, proxy.metrics().sum("fairlead_socket_connects_total")), (lab.client.addresses[V4], 0.0));
}

fn a_connected_udp_socket_follows_its_service(lab: &Lab<'_>) {
    let mut dns = lab.apply(lab.service("dns", Udp).to(&[&lab.a]));
    let _proxy = lab.start(&[]);
    let flows = [&lab.client, &lab.node1].map(|client| PinnedUdp::open(client, &dns.cluster()));
    for backend in [&lab.a, &lab.b] {
        dns = lab.apply_endpoints(dns.to(&[backend]));
        for flow in &flows {
            flow.reaches(backend);
            assert_eq!(
                Vec::from_iter(flow.0.iter().filter_map(|it| it.peer_addr().ok()?.as_socket())),
                dns.cluster().addresses
            );
        }
    }
}

/// Gives `host` many addresses that all serve, and returns them as endpoints.
fn many_endpoints(lab: &Lab<'_>, host: &Host, third: u8) -> Vec<Endpoint> {
    host.ip(&format!("route add local 172.21.{third}.0/24 dev lo"));
    lab.node1.ip(&format!("route add 172.21.{third}.0/24 via {}", host.addresses[V4]));
    lab.serve(host, (V4.unspecified(), 9000).into());
    let addresses =
        |last: u8| PerFamily::from_fn(|it| it.pick([172, 21, third, last].into(), Ipv6Addr::LOCALHOST.into()));
    (1..=50).map(|last| Endpoint { addresses: addresses(last), ..host.endpoint() }).collect()
}

fn no_connect_sees_a_half_written_list(lab: &Lab<'_>) {
    let endpoints = [many_endpoints(lab, &lab.a, 1), many_endpoints(lab, &lab.a2, 2)].concat();
    let web = Service { target_port: 9000, ..lab.service("web", Tcp).in_families(&[V4]) };
    let web = lab.apply(web.to_endpoints(endpoints.clone()));
    let (proxy, mut random) = (lab.start(&[]), fastrand::Rng::with_seed(9));
    Traffic::survives(&lab.client, &web.cluster(), &[&lab.a, &lab.a2], || {
        for _ in 0..200 {
            let count = random.usize(1..=endpoints.len());
            lab.apply_endpoints(web.clone().to_endpoints(random.choose_multiple(endpoints.clone(), count)));
        }
    });
    proxy.counts(&outcome("translated"), 20.0);
    // Every page of a long list is found.
    lab.apply_endpoints(web.clone().to_endpoints(endpoints[26..74].to_vec()));
    lab.settle();
    let before = proxy.metrics().sum(&outcome("translated"));
    let answers = std::collections::BTreeSet::from_iter(
        (0..200).map(|_| Stream::open(&lab.client, web.cluster().addresses[0]).greeting),
    );
    assert_eq!((answers.len(), proxy.metrics().sum(&outcome("translated"))), (2, before + 200.0));
}

fn maps_grow_while_connections_go_on(lab: &Lab<'_>) {
    let endpoints = many_endpoints(lab, &lab.a, 1);
    let service = |number, ports: u16, backends: usize| {
        let ports =
            Vec::from_iter((0..ports).map(|it| json!({"name": format!("p{it}"), "port": 80 + it, "protocol": "TCP"})));
        let service =
            Service::numbered(&format!("s{number}"), number, Tcp).in_families(&[V4]).with(json!({"ports": ports}));
        Service { target_port: 9000, ..service.to_endpoints(endpoints[..backends].to_vec()) }
    };
    // Each step adds this many Services, of so many ports and backends.
    let steps = [(20, 100, 50), (if crate::endurance::is_soak() { 100 } else { 2 }, 500, 2)];
    let (path, first) = (lab.folder.join("services.yaml"), service(1, 1, 50));
    let mut objects = first.objects();
    save(&path, &objects);
    let proxy = start_on_manifests(lab, &path);
    let (idle, first_capacity) = (Stream::open(&lab.client, first.cluster().addresses[0]), 1024);
    let (mut numbers, mut service_ports, mut last_ports) = (2.., 1, Vec::new());
    Traffic::survives(&lab.client, &first.cluster(), &[&lab.a], || {
        for (services, ports, backends) in steps {
            for added in numbers.by_ref().take(services).map(|number| service(number, ports, backends)) {
                objects.extend(added.objects());
                last_ports.push(added.cluster().port(79 + ports).addresses[0]);
                service_ports += ports;
            }
            save(&path, &objects);
            programs_ports(&proxy, service_ports);
        }
    });
    assert!(socket_pages(&proxy).keys().count() > 10 * first_capacity);
    for address in last_ports {
        is_counted(&proxy, "translated", &lab.a, || lab.client.probe(address, Tcp));
    }
    idle.is_alive();
}

fn a_detached_link_and_an_altered_map_are_repaired(lab: &Lab<'_>) {
    let (web, ghost) = (lab.apply(lab.service("web", Tcp).in_families(&[V4]).to(&[&lab.b])), lab.service("ghost", Tcp));
    let proxy = lab.start(&["--iptables-sync-period=5m"]);
    let mut pages = socket_pages(&proxy);
    let (key, page) = pages.iter().flatten().find(|(key, _)| key[12..16] == [10, 97, 0, 1]).unwrap();
    let mut stray = key;
    stray[15] = ghost.number as u8;
    Traffic::survives(&lab.client, &web.cluster(), &[&lab.b], || {
        for repairs in [1.0, 2.0, 3.0] {
            match repairs {
                1.0 => detach_connect_hook(&proxy),
                2.0 => pages.remove(&key).unwrap(),
                _ => pages.insert(stray, page, 0).unwrap(),
            }
            proxy.counts("fairlead_repairs_total", repairs);
        }
    });
    each_is_counted(&proxy, "translated", &lab.client, &web, &lab.b);
    lab.client.is_dropped(&ghost.cluster());
}

fn an_altered_map_is_repaired_while_services_come_and_go(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).in_families(&[V4]).to(&[&lab.b]));
    let busy = lab.service("busy", Tcp).in_families(&[V4]).to(&[&lab.a]);
    let proxy = lab.start(&["--iptables-sync-period=5m"]);
    let mut pages = socket_pages(&proxy);
    let (key, _) = pages.iter().flatten().find(|(key, _)| key[12..16] == [10, 97, 0, 1]).unwrap();
    let churn = || lab.api.delete(&lab.apply(busy.clone()).object);
    for repairs in [1.0, 2.0, 3.0] {
        (0..5).for_each(|_| churn());
        pages.remove(&key).unwrap();
        eventually("a repair", || {
            churn();
            require(proxy.metrics().sum("fairlead_repairs_total") == repairs, proxy.log())
        });
    }
    each_is_counted(&proxy, "translated", &lab.client, &web, &lab.b);
}

fn a_mount_that_cannot_serve_is_named(lab: &Lab<'_>) {
    lab.node1.sh("mkdir -p /sys/fs/cgroup/other/pod");
    for (root, cause) in [
        ("/run", "is not a cgroup v2 mount"),
        ("/sys/fs/cgroup/other/pod", "holds no pod"),
        ("/sys/fs/cgroup/other", "the self-test failed"),
    ] {
        let mut proxy = lab.spawn(&lab.node1, &["--ebpf-cgroup-root", root]);
        assert_eq!(proxy.exit_status().code(), Some(1));
        proxy.logs(cause);
    }
    assert!(!all_rules(lab).contains("fairlead"));
}

/// As AWS's CNI does: pods' traffic leaves by a second uplink, but replies to what reached the node's address do not.
fn replies_leave_by_the_uplink_that_a_cni_marked(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).in_families(&[V4]).exposed().external_local().to(&[&lab.a]));
    let _proxy = lab.start(&[]);
    lab.node1.ip(
        "link add eth1 type veth peer name unplugged\nlink set eth1 up\nlink set unplugged up\nroute add default dev eth1 table 2
        rule add priority 512 to 10.244.0.0/16 lookup main\nrule add priority 1024 fwmark 0x80/0x80 lookup main
        rule add priority 1536 from 10.244.1.11 lookup 2",
    );
    lab.node1.sysctl("ipv4/conf/eth0/rp_filter", "2");
    lab.outside.is_dropped(&web.node_port(&lab.node1));
    lab.node1.nft(
        "table ip cni { chain marks { type filter hook prerouting priority mangle
            iifname eth0 fib daddr type local ct mark set 0x80
            iifname cni0 ct mark 0x80 meta mark set meta mark | 0x80
        }; }",
    );
    lab.outside.reaches_as(&web.node_port(&lab.node1), &[&lab.a], Seen::Client);
}
