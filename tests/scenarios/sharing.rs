//! The order of Fairlead's rules among its neighbours', and the marks that they share.

use crate::node::*;
use crate::support::*;

scenarios! {
    a_service_goes_before_an_appended_nat_rule: except(|it| it == Subject::kube_proxy(Mode::Nftables), LAST_WINS),
    a_cluster_ip_is_not_marked_as_leaving_the_cluster: without_edge()
        .not_relayed("relayed traffic is not forwarded")
        .except(|it| it == Subject::kube_proxy(Mode::Nftables), LAST_WINS),
    an_inserted_snat_goes_first: except(has_edge, "the edge path passes by it, and doctor says so")
        .not_relayed("a relay shows its own address"),
    other_packets_keep_their_mark_and_priority: without_edge(),
    a_new_flow_that_is_not_translated_keeps_its_mark: without_edge().differs("kube-proxy clears the bit"),
    a_take_over_opens_no_policy: own_feature().iptables_only(),
    a_repair_keeps_the_place: iptables_only().differs("kube-proxy puts a missing jump at the head"),
    services_are_served_beside_a_native_rule: iptables_only().except(is_legacy, "its tables cannot hold one"),
    chains_that_go_during_a_read_back_are_no_damage: own_feature().slow()
        .except(|it| it.mode != Mode::Iptables(Variant::Nft), "only iptables-nft reads other programs' tables"),
    a_native_rule_stops_nothing: differs("it is about a take-over from kube-proxy").without_edge().except(is_legacy, "its tables cannot hold one"),
}

const LAST_WINS: &str = "of two nat chains at one priority, the later one goes first";

fn is_legacy(subject: Subject) -> bool {
    subject.variant() == Variant::Legacy
}

/// Runs iptables and ip6tables in the node's variant, with the arguments that `rule` gives for each family.
fn iptables(lab: &Lab<'_>, rule: impl Fn(Family) -> String) {
    let command = |it: Family| {
        format!("{}-{} --wait {}", it.pick("iptables", "ip6tables"), lab.subject.variant().name(), rule(it))
    };
    lab.node1.sh(&Family::ALL.map(command).join("\n"));
}

fn at(host: &Host, family: Family) -> std::net::SocketAddr {
    (host.addresses[family], 8080).into()
}

/// As a hostPort does, with a load balancer's address on the node.
fn a_service_goes_before_an_appended_nat_rule(lab: &Lab<'_>) {
    let host_port = |chain: &str, protocol: Protocol| {
        let rule = format!("-t nat -A {chain} -m addrtype --dst-type LOCAL -p {protocol} --dport 80 -j DNAT --to");
        iptables(lab, |family| format!("{rule} {}", at(&lab.a2, family)));
    };
    let [before, after] = [Tcp, Udp].map(|it| lab.apply(lab.service(it.name(), it).exposed().to(&[&lab.a])));
    for address in [&before, &after].iter().flat_map(|it| it.balancer().addresses) {
        lab.node1.ip(&format!("address add {} dev eth0", address.ip()));
    }
    ["PREROUTING", "OUTPUT"].iter().for_each(|chain| host_port(chain, Tcp));
    let proxy = lab.start(&[]);
    ["PREROUTING", "OUTPUT"].iter().for_each(|chain| host_port(chain, Udp));
    for (client, service) in [&lab.outside, &lab.node1].into_iter().flat_map(|it| [(it, &before), (it, &after)]) {
        client.reaches(&service.balancer(), &[&lab.a]);
    }
    lab.outside.reaches(&Target::new(&lab.node1.addresses, 80, Tcp), &[&lab.a2]);

    drop(proxy);
    if lab.subject.mode != Mode::Userspace {
        lab.outside.reaches(&before.balancer(), &[&lab.a]);
    }
}

/// As the AWS VPC CNI does: a pod's traffic leaves by its own uplink, unless a nat rule marks it as bound for outside.
fn a_cluster_ip_is_not_marked_as_leaving_the_cluster(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.b]));
    let _proxy = lab.start(&[]);
    let pods = |family| CLUSTER_CIDRS[family as usize];
    iptables(lab, |it| format!("-t nat -A PREROUTING -s {0} ! -d {0} -j CONNMARK --set-xmark 0x80/0x80", pods(it)));
    iptables(lab, |_| "-t nat -A PREROUTING -j CONNMARK --restore-mark --mask 0x80".into());
    // The node's first uplink does not carry a pod's address to another pod.
    for family in Family::ALL {
        lab.node1.sh(&format!("ip -{} rule add fwmark 0x80/0x80 to {} blackhole", family.pick(4, 6), pods(family)));
    }
    lab.client.reaches_as(&web.cluster(), &[&lab.b], Seen::Client);
}

fn an_inserted_snat_goes_first(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).with_node_port().to(&[&lab.b]));
    let _proxy = lab.start(&[]);
    let bridge = |family: Family| ip(family.pick("10.244.1.1", "fd00:244:1::1"));
    iptables(lab, |it| {
        let (here, there) = it.pick(("10.244.1.0/24", "10.244.2.0/24"), ("fd00:244:1::/64", "fd00:244:2::/64"));
        format!("-t nat -I POSTROUTING ! -s {here} -d {there} -j SNAT --to-source {}", bridge(it))
    });
    lab.outside.reaches(&web.node_port(&lab.node1), &[&lab.b]);
    for address in web.node_port(&lab.node1).addresses {
        let greeting = Stream::open(&lab.outside, address).greeting;
        assert!(
            matches!(&greeting, Outcome::Answered(it) if it.source == bridge(Family::of(address.ip()))),
            "{greeting:?}"
        );
    }
}

/// Runs `first` on the client's packets to b's port 8080, and counts those that leave as `test` says and the rest.
fn leave_as(lab: &Lab<'_>, first: &str, test: &str, traffic: impl FnOnce(&Target)) {
    lab.node1.nft(&format!(
        "table inet watch {{
            counter right {{}}
            counter wrong {{}}
            chain first {{ type filter hook prerouting priority raw; {first}; }}
            chain last {{
                type filter hook postrouting priority 1000
                th dport 8080 {test} counter name right accept
                th dport 8080 counter name wrong
            }}
        }}"
    ));
    traffic(&Target::new(&lab.b.addresses, 8080, Tcp));
    let counters = lab.node1.sh("nft list counters; nft delete table inet watch");
    let (right, wrong) = counters.split_once("wrong").unwrap();
    assert!(!right.contains("packets 0 ") && wrong.contains("packets 0 "), "after {first}: {counters}");
}

fn other_packets_keep_their_mark_and_priority(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let connect = |target: &Target| target.addresses.iter().for_each(|at| Stream::open(&lab.client, *at).is_alive());
    // A mark of Cilium's, which holds the masquerade bit by chance.
    leave_as(lab, "meta l4proto tcp notrack meta mark set 0x4e00", "meta mark 0x4e00", connect);
    leave_as(
        lab,
        "tcp flags & syn == 0 meta mark set 0x4e00",
        "tcp flags & syn == 0 meta mark 0x4e00 counter name right accept; tcp flags & syn != 0",
        connect,
    );
    // IPv4 takes a forwarded packet's priority from its header, so the node's own packets show more.
    leave_as(lab, "counter", "meta mark 0 meta priority 1:10", |target| {
        for address in &target.addresses {
            let socket = lab.node1.client_socket(None, *address, Tcp);
            socket.set_priority(0x1_0010).unwrap();
            let stream = Stream::connect(socket, *address);
            stream.is_alive();
            // The reset at its close has a priority of its own.
            std::mem::forget(stream);
        }
    });
}

fn a_new_flow_that_is_not_translated_keeps_its_mark(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    leave_as(lab, "meta l4proto tcp meta mark set 0x4e00", "meta mark 0x4e00", |target| {
        lab.client.reaches(target, &[&lab.b])
    });
}

/// A NetworkPolicy that closes `a`, as a CNI puts it before kube-proxy's accept rules.
fn close_a(lab: &Lab<'_>) {
    iptables(lab, |it| format!("-I FORWARD -d {} -m conntrack --ctstate NEW -j DROP", lab.a.addresses[it]));
}

fn a_take_over_opens_no_policy(lab: &Lab<'_>) {
    let [closed, open] = [&lab.a, &lab.a2].map(|it| lab.apply(lab.service(it.name, Tcp).with_node_port().to(&[it])));
    for mode in [lab.subject.mode, Mode::Nftables] {
        let former = start_as(lab, Subject::kube_proxy(mode)).synced(&Family::ALL);
        close_a(lab);
        if mode != Mode::Nftables {
            // Services must still go before what was appended.
            iptables(lab, |_| "-A FORWARD -p tcp -j DROP".into());
        }
        lab.outside.is_dropped(&closed.node_port(&lab.node1));
        drop(former);
        let proxy = lab.start(&[]);
        proxy.logs("removed the rules of the proxy that ran before");
        lab.outside.is_dropped(&closed.node_port(&lab.node1));
        lab.outside.reaches(&open.node_port(&lab.node1), &[&lab.a2]);
        drop(proxy);
        assert_eq!(fairlead(lab, &["--cleanup"]).0, 0);
        iptables(lab, |_| "-F FORWARD".into());
    }
}

fn a_repair_keeps_the_place(lab: &Lab<'_>) {
    let [closed, open] = [&lab.a, &lab.a2].map(|it| lab.apply(lab.service(it.name, Tcp).with_node_port().to(&[it])));
    iptables(lab, |_| "-A FORWARD -p tcp -j DROP".into());
    let proxy = lab.start(&["--iptables-sync-period=5m"]);
    close_a(lab);
    let variant = lab.subject.variant().name();
    let reload = format!(
        "for it in iptables ip6tables; do $it-{variant}-save -t filter | grep -v FL- | $it-{variant}-restore --wait; done"
    );
    let remove_jump = format!("for it in iptables ip6tables; do $it-{variant} --wait -D FORWARD -j FL-FORWARD; done");
    for (repairs, damage) in [(2.0, remove_jump), (4.0, reload)] {
        lab.node1.sh(&damage);
        proxy.counts("fairlead_repairs_total", repairs);
        lab.outside.is_dropped(&closed.node_port(&lab.node1));
        lab.outside.reaches(&open.node_port(&lab.node1), &[&lab.a2]);
    }
}

fn services_are_served_beside_a_native_rule(lab: &Lab<'_>) {
    for family in ["ip", "ip6"] {
        lab.node1
            .nft(&format!("table {family} nat {{ chain vpn {{ meta mark and 0xff0000 == 0x40000 masquerade; }}; }}"));
    }
    let _proxy = lab.start(&[]);
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    lab.client.reaches(&web.cluster(), &[&lab.a]);
    lab.client.reaches(&lab.apply_endpoints(web.to(&[&lab.b])).cluster(), &[&lab.b]);
}

/// As a VPN writes them: in a chain of its own, and in the built-in ones.
fn a_native_rule_stops_nothing(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).exposed().to(&[&lab.a]));
    drop(start_as(lab, Subject::kube_proxy(Mode::Iptables(Variant::Nft))).synced(&Family::ALL));
    for family in ["ip", "ip6"] {
        lab.node1.nft(&format!(
            "add chain {family} nat vpn
             add rule {family} nat vpn meta mark and 0xff0000 == 0x40000 masquerade
             insert rule {family} nat POSTROUTING oifname {{ vpn0, vpn1 }} masquerade
             insert rule {family} filter FORWARD iifname {{ vpn0, vpn1 }} meta cpu 0 accept"
        ));
    }
    let proxy = lab.start(&["--iptables-sync-period=500ms"]);
    let web = lab.apply_endpoints(web.to(&[&lab.b]));
    lab.node1.gets_status(localhost(10256), "/readyz", 200);
    lab.outside.reaches(&web.balancer(), &[&lab.b]);
    let rules = || lab.node1.sh("nft list ruleset 2>/dev/null");
    eventually("kube-proxy's rules are gone", || require(!rules().contains("KUBE-SERVICES"), rules()));
    let (status, text) = fairlead(lab, &["explain", "lab/web"]);
    assert!(status == 0 && text.contains("kernel: agrees"), "{text}");
    assert_eq!(proxy.metrics().sum("fairlead_repairs_total"), 0.0, "{}", proxy.log());

    if lab.subject.is_iptables() {
        lab.node1.nft(
            "insert rule ip nat FL-SERVICES meta cpu != 999 return; add rule ip nat POSTROUTING jump FL-POSTROUTING",
        );
        proxy.counts("fairlead_repairs_total", 1.0);
        lab.outside.reaches(&web.balancer(), &[&lab.b]);
        assert_eq!(rules().matches("jump FL-POSTROUTING").count(), 2);
    }
    drop(proxy);
    assert_eq!(fairlead(lab, &["--cleanup"]).0, 0);
    let left = rules();
    assert!(
        !left.contains("FL-") && left.matches("vpn1").count() == 4 && left.matches("chain vpn").count() == 2,
        "{left}"
    );
}

/// A dump counts its way back to where it stopped, so it passes over a chain for each earlier one that goes meanwhile.
fn chains_that_go_during_a_read_back_are_no_damage(lab: &Lab<'_>) {
    let path = lab.folder.join("services.yaml");
    let ports = (80..280).map(|port| json!({"name": format!("p{port}"), "port": port, "protocol": "TCP"}));
    let web = lab.service("web", Tcp).in_families(&[V4]).with(json!({"ports": Vec::from_iter(ports)}));
    save(&path, &web.to(&[&lab.a, &lab.b]).objects());
    let chains = String::from_iter((0..400).map(|number| format!("chain other{number} {{}}\n")));
    lab.node1.nft(&format!("table ip nat {{ {chains} chain vpn {{ meta cpu 0 accept; }}; }}"));
    let mut command = manifests_command(lab, &path);
    let proxy = Proxy::spawn(&lab.node1, command.arg("--iptables-sync-period=100ms")).synced(&Family::ALL);

    let read_backs = || proxy.metrics().sum("fairlead_read_back_duration_seconds_count");
    let before = read_backs();
    lab.node1.sh("for number in $(seq 0 399); do nft delete chain ip nat other$number; done");
    assert!(read_backs() > before + 2.0);
    assert_eq!(proxy.metrics().sum("fairlead_repairs_total"), 0.0, "{}", proxy.log());
}
