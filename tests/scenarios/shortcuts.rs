//! A shortcut never changes where a packet goes. Each story also runs against kube-proxy, which shows the right value.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use crate::node::*;
use crate::socket_path::{outcome, peer};
use crate::{edge_support, support::*};

scenarios! {
    a_pod_with_a_second_interface_is_routed_by_the_service: except(has_no_socket_path, NO_SHORTCUT).bridged(),
    a_pods_own_routes_and_rules_see_the_service: except(has_no_socket_path, NO_SHORTCUT).bridged(),
    pods_of_the_usual_plugins_take_the_shortcut: except(is_not_ebpf, NOT_EBPF).wired(Wiring::Routed),
    the_nodes_routing_rules_see_what_the_tables_would_show: except(has_no_socket_path, NO_SHORTCUT).bridged(),
    the_peer_name_outlives_the_agent: except(is_not_ebpf, NOT_EBPF),
    a_helper_gets_its_flows: except(has_no_edge_path, NO_SHORTCUT),
    only_services_that_a_helper_may_get_leave_the_edge_path: at_one_hook(),
    a_user_namespace_is_served_by_the_tables: except(is_not_ebpf, NOT_EBPF),
}

const NO_SHORTCUT: &str = "it has no such shortcut";

fn is_the_reference(subject: Subject) -> bool {
    subject == Subject::kube_proxy(Mode::Iptables(Variant::Nft))
}

fn has_no_socket_path(subject: Subject) -> bool {
    subject != Subject::fairlead(Mode::Ebpf) && !is_the_reference(subject)
}

fn has_no_edge_path(subject: Subject) -> bool {
    subject.edge.is_none() && !is_the_reference(subject)
}

/// With no wait and no second try: each connect is answered by `backend` or by nobody, and is counted under `name`.
#[track_caller]
fn goes(lab: &Lab<'_>, proxy: &Proxy<'_>, client: &Host, target: &Target, backend: Option<&Host>, name: &str) {
    let before = proxy.metrics().sum(&outcome(name));
    for &address in &target.addresses {
        let seen = match backend {
            Some(_) => Stream::open(client, address).greeting,
            None => client.probe(address, Tcp),
        };
        assert_eq!(seen.backend(), backend.map(|it| it.name), "{} to {address}: {seen:?}", client.name);
    }
    if lab.subject.is_fairlead() {
        let counted = proxy.metrics().sum(&outcome(name)) - before;
        assert_eq!(counted, target.addresses.len() as f64, "{name} for {} to {target:?}", client.name);
    }
}

/// Runs `ip` commands in both families. Each `{4|6}` stands for the part that belongs to the family.
fn in_both(host: &Host, commands: &str) {
    for family in Family::ALL {
        let mut pieces = commands.split(['{', '}']);
        let mut text = String::new();
        while let Some(plain) = pieces.next() {
            text += plain;
            text.extend(pieces.next().and_then(|it| it.split('|').nth(family as usize)));
        }
        text.lines().for_each(|line| drop(host.sh(&format!("ip {} {line}", family.pick("-4", "-6")))));
    }
}

fn a_pod_with_a_second_interface_is_routed_by_the_service(lab: &Lab<'_>) {
    let on_node = lab.apply(lab.service("on-node", Tcp).to(&[&lab.node1]));
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.b]));
    let proxy = lab.start(&[]);
    goes(lab, &proxy, &lab.client, &on_node.cluster(), Some(&lab.node1), "translated");

    // A macvlan cannot reach the device that it sits on.
    for (pod, number) in [(&lab.client, 50), (&lab.a, 51), (&lab.a2, 52)] {
        lab.node1.ip(&format!("link add link eth0 name lan netns {} type macvlan mode bridge", pod.pid()));
        in_both(pod, &format!("address add {{192.0.2.{number}/24|2001:db8::{number}/64}} dev lan\nlink set lan up"));
    }
    goes(lab, &proxy, &lab.client, &on_node.cluster(), Some(&lab.node1), "pod_routes");

    // The second interface has the default route, which leads nowhere, and the first has the Services' range.
    in_both(&lab.a, "route add {10.96.0.0/12 via 10.244.1.1|fd00:96::/108 via fd00:244:1::1}");
    in_both(&lab.a, "route replace default via {192.0.2.99|2001:db8::99}");
    goes(lab, &proxy, &lab.a, &web.cluster(), Some(&lab.b), "pod_routes");

    // With the macvlan alone, no packet comes by the node's rules.
    lab.a2.ip("link delete eth0");
    in_both(&lab.a2, "route add default via {192.0.2.1|2001:db8::1}");
    goes(lab, &proxy, &lab.a2, &web.cluster(), Some(lab.elsewhere), "pod_routes");
}

fn a_pods_own_routes_and_rules_see_the_service(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.b]));
    let (proxy, target, pod) = (lab.start(&[]), web.cluster(), &lab.client);
    let (services, backends) = ("{10.96.0.0/12|fd00:96::/108}", "{10.244.2.0/24|fd00:244:2::/64}");
    pod.sh("ip tuntap add vpn mode tun; ip link set vpn up");
    for (change, backend) in [
        (format!("route # {backends} dev vpn"), Some(&lab.b)),
        (format!("route # {services} dev vpn"), None),
        (format!("route # prohibit {backends}"), Some(&lab.b)),
        (format!("route # prohibit {services}"), None),
        (format!("route # {backends} dev eth0"), Some(&lab.b)),
        ("route # {10.244.0.0/16|fd00:244::/32} dev eth0".into(), Some(&lab.b)),
        (format!("route # {backends} via {{10.244.1.12|fd00:244:1::12}}"), Some(&lab.b)),
        ("address # {10.244.2.21|fd00:244:2::21} dev lo".into(), Some(&lab.b)),
        (format!("xfrm policy # dst {backends} dir out"), Some(&lab.b)),
    ] {
        eventually("the shortcut is taken", || {
            let before = proxy.metrics().sum(&outcome("translated"));
            target.addresses.iter().for_each(|at| assert_eq!(Stream::open(pod, *at).greeting.backend(), Some("b")));
            let counted = proxy.metrics().sum(&outcome("translated")) - before;
            require(counted == 2.0 || !lab.subject.is_fairlead(), counted)
        });
        let action = if change.starts_with("xfrm") { " action block" } else { "" };
        in_both(pod, &(change.replace('#', "add") + action));
        goes(lab, &proxy, pod, &target, backend, "pod_routes");
        in_both(pod, &change.replace('#', "delete"));
    }
    in_both(pod, &format!("rule add to {backends} prohibit"));
    goes(lab, &proxy, pod, &target, Some(&lab.b), "pod_routes");

    // The gateway is another pod, which forwards nothing. The bridge's rules take the Service's packets from it.
    in_both(&lab.a, "route replace default via {10.244.1.12|fd00:244:1::12}");
    goes(lab, &proxy, &lab.a, &target, Some(&lab.b), "pod_routes");

    lab.a2.nft(
        "table inet own { chain last { type filter hook postrouting priority 0
            ip daddr 10.244.2.0/24 drop; ip6 daddr fd00:244:2::/64 drop
        }; }",
    );
    goes(lab, &proxy, &lab.a2, &target, Some(&lab.b), "output_hook");
}

fn pods_of_the_usual_plugins_take_the_shortcut(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.b]));
    let proxy = lab.start(&[]);
    // As Calico, Cilium and the AWS CNI do: a route to the gateway alone, and the default route by it.
    in_both(&lab.node1, "address add {169.254.1.1|fd00:169::1} dev pod-a");
    in_both(
        &lab.a,
        "route add {169.254.1.1|fd00:169::1} dev eth0\nroute replace default via {169.254.1.1|fd00:169::1}",
    );
    // As ptp and flannel do: further routes by the same gateway.
    in_both(&lab.a2, "route add {10.244.0.0/16 via inet6|fd00:244::/32 via} fe80::1 dev eth0");
    // Tunnel modules put such a device in every namespace.
    lab.client.sh("ip tuntap add unused mode tun");
    for pod in [&lab.client, &lab.a, &lab.a2] {
        goes(lab, &proxy, pod, &web.cluster(), Some(&lab.b), "translated");
    }
}

fn the_nodes_routing_rules_see_what_the_tables_would_show(lab: &Lab<'_>) {
    let in_range = lab.apply(lab.service("in-range", Tcp).to(&[&lab.a]));
    let beyond = lab.apply(lab.service("beyond", Tcp).to(&[&lab.node2]));
    let proxy = lab.start(&[]);
    let is_told = |service: &Service, text: &str| {
        for address in service.cluster().addresses.iter().filter(|_| lab.subject.is_fairlead()) {
            eventually("the agent knows of the rule", || {
                let explained = report(lab, &["explain", &address.to_string()]).1.to_string();
                require(explained.contains(text), explained)
            });
        }
    };
    goes(lab, &proxy, &lab.client, &beyond.cluster(), Some(&lab.node2), "translated");

    // As the AWS CNI does, an appended nat rule marks what leaves the pods' range. Here that way is closed.
    for (tool, range) in ["iptables", "ip6tables"].into_iter().zip(CLUSTER_CIDRS) {
        lab.node1.sh(&format!(
            "{tool} -t nat -A PREROUTING -i cni0 -p tcp ! -d {range} -j CONNMARK --set-xmark 0x80/0x80
             {tool} -t nat -A PREROUTING -j CONNMARK --restore-mark --mask 0x80"
        ));
    }
    in_both(&lab.node1, "rule add fwmark 0x80/0x80 prohibit");
    is_told(&beyond, "routing rules test a mark");
    goes(lab, &proxy, &lab.client, &beyond.cluster(), Some(&lab.node2), "node_rules");
    goes(lab, &proxy, &lab.client, &in_range.cluster(), Some(&lab.a), "translated");
    goes(lab, &proxy, &lab.node1, &in_range.cluster(), Some(&lab.a), "translated");

    // The node dials a Service from its uplink's address, and would dial this backend from the bridge's.
    in_both(&lab.node1, "rule add from {10.244.1.1|fd00:244:1::1} ipproto tcp prohibit");
    is_told(&in_range, "for ordinary pods only");
    goes(lab, &proxy, &lab.node1, &in_range.cluster(), Some(&lab.a), "node_rules");
    goes(lab, &proxy, &lab.client, &in_range.cluster(), Some(&lab.a), "translated");
}

fn the_peer_name_outlives_the_agent(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.b]));
    let mut streams = Vec::new();
    let all_show_the_service = |streams: &[(SocketAddr, Stream)]| {
        for (address, stream) in streams {
            assert_eq!(peer(stream), *address);
            stream.is_alive();
        }
    };
    let all_show_the_backend = |streams: &[(SocketAddr, Stream)]| {
        eventually("no program is left", || {
            require(streams.iter().all(|it| peer(&it.1).port() == 8080), "one answers")
        });
    };
    for crashes in [false, true] {
        let proxy = lab.start(&[]);
        streams.extend(web.cluster().addresses.into_iter().map(|at| (at, Stream::open(&lab.client, at))));
        assert_eq!(proxy.metrics().sum(&outcome("translated")), 2.0);
        all_show_the_service(&streams);
        if crashes {
            drop(proxy)
        } else {
            assert!(proxy.stop().success())
        }
        all_show_the_service(&streams);
        // The tables take new connections, and so conntrack knows them by the Service's address.
        let before = flow_ids(&lab.node1, &web.cluster());
        let _open = Vec::from_iter(web.cluster().addresses.into_iter().map(|at| Stream::open(&lab.client, at)));
        assert_eq!(flow_ids(&lab.node1, &web.cluster()).difference(&before).count(), 2);
    }

    // The first release pinned the map alone.
    lab.node1.sh("rm /sys/fs/bpf/fairlead/socket-1/getpeername*");
    all_show_the_backend(&streams);
    let proxy = lab.start(&[]);
    all_show_the_service(&streams);
    lab.node1.sh("rm -r /sys/fs/bpf/fairlead");
    proxy.counts("fairlead_repairs_total", 1.0);
    drop(proxy);
    all_show_the_service(&streams);
    assert_eq!(lab.node1.sh("ls /sys/fs/bpf/fairlead/socket-1"), "connects\ngetpeername4\ngetpeername6\n");

    let cleaned = lab.node1.command(program("fairlead")).arg("--cleanup").output().unwrap();
    assert!(cleaned.status.success(), "{cleaned:?}");
    all_show_the_backend(&streams);
    assert!(!lab.node1.sh("ls /sys/fs/bpf").contains("fairlead"));
}

const PATIENCE: Option<Duration> = Some(Duration::from_secs(5));

/// A TFTP server answers from a new port, which only the helper connects with the request.
#[track_caller]
fn tftp_block_arrives(lab: &Lab<'_>, at: SocketAddr, port: u16) {
    let bind = |host: &Host, port| {
        let socket = host.within(|| UdpSocket::bind((host.addresses[Family::of(at.ip())], port))).unwrap();
        socket.set_read_timeout(PATIENCE).unwrap();
        socket
    };
    let (client, server, mut buffer) = (bind(&lab.outside, 0), bind(&lab.b, port), [0; 64]);
    client.send_to(b"\0\x01file\0octet\0", at).unwrap();
    let (_, seen) = server.recv_from(&mut buffer).expect("the request");
    bind(&lab.b, 0).send_to(b"\0\x03\0\x01block", seen).unwrap();
    let (length, from) = client.recv_from(&mut buffer).unwrap_or_else(|error| panic!("no block from {at}: {error}"));
    assert_eq!((&buffer[..length], from.ip()), (&b"\0\x03\0\x01block"[..], at.ip()));
}

/// An FTP server names a port for the data, which only the helper leads to it.
#[track_caller]
fn ftp_data_connects(lab: &Lab<'_>, at: SocketAddr, port: u16) {
    let own = lab.b.addresses[Family::of(at.ip())];
    let listener = lab.b.within(|| std::net::TcpListener::bind((own, port))).unwrap();
    let client = lab.outside.within(|| TcpStream::connect_timeout(&at, PATIENCE.unwrap())).unwrap();
    client.set_read_timeout(PATIENCE).unwrap();
    let (mut server, mut lines) = (listener.accept().unwrap().0, BufReader::new(&client).lines());
    // The helper reads only what follows a line's end.
    server.write_all(b"220 ready\r\n").unwrap();
    lines.next().unwrap().unwrap();
    server.write_all(b"229 Entering Extended Passive Mode (|||8081|)\r\n").unwrap();
    let data_port = lines.next().unwrap().unwrap().split('|').nth(3).unwrap().parse().unwrap();
    assert_eq!(Stream::open(&lab.outside, (at.ip(), data_port).into()).greeting.backend(), Some("b"));
}

/// Waits until the edge path takes the Service's flows, or leaves them for a helper's sake.
#[track_caller]
fn is_left(lab: &Lab<'_>, service: &Service, protocol: Protocol, wanted: bool) {
    for address in service.external().addresses.iter().filter(|_| lab.subject.is_fairlead()) {
        eventually(&format!("{} is left to the kernel: {wanted}", service.name), || {
            let explained = report(lab, &["explain", &format!("{address}/{protocol}")]).1.to_string();
            require(explained.contains(if wanted { "a conntrack helper" } else { "forwarded in BPF" }), explained)
        });
    }
}

fn a_helper_gets_its_flows(lab: &Lab<'_>) {
    let service = |name, protocol, target_port| {
        lab.apply(Service { target_port, ..lab.service(name, protocol).exposed().to(&[&lab.b]) })
    };
    let (tftp, ftp) = (service("tftp", Udp, 69), service("ftp", Tcp, 21));
    lab.node1.sh(&format!(
        "for tool in iptables ip6tables; do
            $tool -t raw -A PREROUTING -p udp -m multiport --dports 80,{} -j CT --helper tftp
         done",
        tftp.node_port_number()
    ));
    let proxy = edge_support::start(lab, &[]);
    let frontends =
        |service: &Service| [service.external().addresses, service.node_port(&lab.node1).addresses].concat();
    frontends(&tftp).into_iter().for_each(|at| tftp_block_arrives(lab, at, 69));

    // This rule comes while the proxy runs, and sees the backend's port.
    lab.node1.nft(
        "table inet firewall {
            ct helper files { type \"ftp\" protocol tcp; }
            chain helpers { type filter hook prerouting priority 0; tcp dport 21 ct helper set \"files\"; }
        }",
    );
    is_left(lab, &ftp, Tcp, true);
    frontends(&ftp).into_iter().for_each(|at| ftp_data_connects(lab, at, 21));
    if lab.subject.is_fairlead() {
        assert_eq!(["conntrack_helper", "taken"].map(|it| edge_support::flows(&proxy, it)), [8.0, 0.0]);
    }
}

fn only_services_that_a_helper_may_get_leave_the_edge_path(lab: &Lab<'_>) {
    let helped = lab.apply(Service { target_port: 8081, ..lab.service("helped", Udp).exposed().to(&[&lab.b]) });
    let (other, web) = (edge_support::remote(lab, Udp), edge_support::remote(lab, Tcp));
    let proxy = edge_support::start(lab, &[]);
    let number = helped.node_port_number();
    let iptables = |variant: &str, test: &str| {
        let each = |rest: &str| format!("for tool in iptables ip6tables; do $tool-{variant} -t raw {rest}; done");
        (each(&format!("-A PREROUTING -p udp {test} -j CT --helper sip")), each("-F"))
    };
    let nft = |rule: &str| {
        let table =
            format!("table inet own {{ ct helper calls {{ type \"sip\" protocol udp; }}; chain c {{ {rule}; }}; }}");
        (format!("echo '{table}' | nft -f -"), "nft delete table inet own".to_owned())
    };
    for ((add, remove), takes_all_udp) in [
        (iptables("nft", &format!("--dport {number}")), false),
        (iptables("nft", "--dport 8081:8090"), false),
        (iptables("legacy", &format!("--dport {number}")), false),
        (iptables("legacy", "-m multiport --dports 69,8081:8090"), false),
        (iptables("legacy", "! --dport 53"), true),
        (nft("udp dport 8081-8090 ct helper set \"calls\""), false),
        (nft("udp dport { 5060, 8081 } ct helper set \"calls\""), false),
        (nft("ct helper set udp dport map { 8081 : \"calls\" }"), false),
        (nft("udp dport != 53 ct helper set \"calls\""), true),
    ] {
        lab.node1.sh(&add);
        is_left(lab, &helped, Udp, true);
        for (service, is_taken) in [(&helped, false), (&other, !takes_all_udp), (&web, true)] {
            let (target, name) = (service.external(), if is_taken { "taken" } else { "conntrack_helper" });
            let before = edge_support::flows(&proxy, name);
            // The helper would drop what is not SIP, so only the count is judged.
            for at in &target.addresses {
                let socket = lab.outside.client_socket(None, *at, target.protocol);
                socket.connect(&(*at).into()).and_then(|()| socket.send(b"")).unwrap();
            }
            eventually(&format!("{} counts as {name} after {add}", service.name), || {
                require(edge_support::flows(&proxy, name) == before + 2.0, edge_support::counters(&proxy))
            });
        }
        lab.node1.sh(&remove);
        is_left(lab, &helped, Udp, false);
    }
}

fn a_user_namespace_is_served_by_the_tables(lab: &Lab<'_>) {
    let (path, web) = (lab.folder.join("web.yaml"), lab.service("web", Tcp).in_families(&[V4]).to(&[&lab.a]));
    save(&path, &web.objects());
    let script = format!(
        "ip link set lo up; ip address add {} dev lo; ip route add default dev lo; exec \"$@\"",
        lab.a.addresses[V4]
    );
    let mut command = lab.node1.command("unshare");
    command.args(["--user", "--map-root-user", "--net", "sh", "-ec", &script, "sh"]).arg(program("fairlead"));
    command.args(["--proxy-mode=ebpf", "--ebpf-edge-devices=eth0", "--conntrack-max-per-core=0", "--oom-score-adj=0"]);
    let agent = Process::start("proxy", command.arg("--manifests").arg(&path));
    agent.logs("the kernel loads no BPF program from a user namespace");

    let namespace = std::fs::File::open(format!("/proc/{}/ns/net", agent.pid())).unwrap();
    lab.node1.within(|| {
        nix::sched::setns(&namespace, nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
        let _backend = std::net::TcpListener::bind((lab.a.addresses[V4], 8080)).unwrap();
        eventually("the tables serve", || {
            let connected = TcpStream::connect_timeout(&web.cluster().addresses[0], Duration::from_millis(200));
            require(connected.is_ok(), agent.log())
        });
    });
    assert!(!agent.log().contains("CAP_"), "{}", agent.log());
}
