//! `doctor`, on a node that is broken in each way that it should find.

use crate::node::*;
use crate::support::*;

scenarios! {
    a_sound_node_has_no_finding: own_feature().except(has_edge, SAME_WITH_EDGE),
    each_fault_of_the_node_is_found: own_feature().in_one_mode().bridged(),
    another_proxy_is_found: own_feature().in_one_mode(),
    an_api_server_that_is_away_or_refuses_is_found: own_feature().in_one_mode(),
    a_nat_rule_that_goes_first_is_found: own_feature().except(has_edge, SAME_WITH_EDGE),
    a_firewall_is_judged_by_what_it_does: own_feature().bridged().except(has_edge, SAME_WITH_EDGE),
    a_policy_behind_the_accept_rules_is_found: own_feature().iptables_only(),
    a_rule_that_the_edge_path_passes_by_is_found: at_one_hook().bridged(),
    another_user_of_the_masquerade_bit_is_found: own_feature().in_one_mode(),
    a_network_that_translates_services_is_found: own_feature().in_one_mode(),
}

/// The exit status, and a line for each finding that is not "ok".
fn doctor(lab: &Lab<'_>, flags: &[&str]) -> (i32, Vec<String>) {
    let (status, diagnosis) = report(lab, &[&["doctor"], flags].concat());
    let faults = items(&diagnosis["findings"]).iter().filter(|it| it["level"] != "ok");
    (
        status,
        faults
            .map(|it| ["level", "check", "message", "cure"].map(|field| it[field].as_str().unwrap()).join(": "))
            .collect(),
    )
}

#[track_caller]
pub fn finds(lab: &Lab<'_>, flags: &[&str], status: i32, wanted: &[(&str, &str)]) {
    let found = doctor(lab, flags);
    let is_there =
        |(start, text): &(&str, &str)| found.1.iter().any(|line| line.starts_with(start) && line.contains(text));
    assert!(found.0 == status && wanted.iter().all(is_there), "{found:#?}");
}

#[track_caller]
pub fn finds_nothing(lab: &Lab<'_>) {
    assert_eq!(doctor(lab, &[]), (0, vec![]));
}

fn a_sound_node_has_no_finding(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let before = nftables_generation(&lab.node1);
    eventually("no finding", || {
        Some(doctor(lab, &[])).filter(|it| *it != (0, vec![])).map_or(Ok(()), |it| Err(format!("{it:#?}")))
    });
    assert_eq!(nftables_generation(&lab.node1), before);
    assert!(fairlead(lab, &["doctor"]).1.contains("the account has every right"));
}

fn each_fault_of_the_node_is_found(lab: &Lab<'_>) {
    let [limit, _] = stand_in_for_limits(lab);
    lab.node1.nft("table inet filter { chain pass { type filter hook forward priority 0; policy drop; ct state established accept; }; }");
    lab.node1.sh("iptables-legacy -P INPUT DROP; iptables-nft -A FORWARD -j REJECT");
    lab.client.probe((lab.node1.addresses[V6], 8080).into(), Udp);
    std::fs::write(limit, "1").unwrap();
    lab.node1.sysctl("ipv4/ip_forward", "0");
    lab.set_bridge_netfilter(false);
    let wanted = [
        ("warning: agent", "none runs"),
        ("problem: ebpf mode", "is not a cgroup v2 mount"),
        ("problem: forwarding", "set net.ipv4.ip_forward=1"),
        ("problem: bridge", "br_netfilter"),
        ("problem: conntrack", "--conntrack-max-per-core"),
        ("warning: firewall", "FORWARD in table filter, INPUT in table filter, pass in table filter"),
        ("warning: API server", "--kubeconfig"),
    ];
    finds(lab, &["--proxy-mode=ebpf", "--ebpf-cgroup-root=/run"], 1, &wanted);

    let mut command = lab.node1.command(program("fairlead"));
    let patterns = with_choosy_restore(lab, command.args(["doctor", "--iptables-variant=nft"]));
    std::fs::write(patterns, "m recent\n").unwrap();
    let text = finish(&mut command).1;
    assert!(text.contains("iptables mode   PROBLEM") && text.contains("nftables mode   ok"), "{text}");
}

fn another_proxy_is_found(lab: &Lab<'_>) {
    let mut command = Subject::kube_proxy(Mode::Iptables(Variant::Legacy)).command(&lab.node1);
    let kube_proxy =
        Proxy::spawn(&lab.node1, command.arg("--kubeconfig").arg(lab.api.kubeconfig("proxy"))).synced(&Family::ALL);
    finds(lab, &[], 0, &[("warning: other proxies", "kube-proxy is running")]);
    drop(kube_proxy);
    finds(lab, &[], 0, &[("warning: other proxies", "rules in iptables-legacy")]);
    let proxy = lab.start(&[]);
    proxy.logs("removed the rules");
    // The rules of one that comes later stay for as long as it runs.
    let ports = ["--healthz-bind-address=127.0.0.1:20256", "--metrics-bind-address=127.0.0.1:20249"];
    let _latecomer = Proxy::spawn(&lab.node1, command.args(ports));
    proxy.logs("since Fairlead started");
    finds(lab, &[], 1, &[("problem: other proxies", "rules in iptables-legacy")]);
}

fn an_api_server_that_is_away_or_refuses_is_found(lab: &Lab<'_>) {
    let (path, proxy) = (lab.folder.join("kubeconfig"), lab.api.kubeconfig("proxy"));
    finds(
        lab,
        &["--kubeconfig", proxy.to_str().unwrap(), "--master=https://192.0.2.1:1"],
        1,
        &[("problem: API server", "refused")],
    );
    let mut settings: Value = serde_json::from_slice(&std::fs::read(lab.api.kubeconfig("admin")).unwrap()).unwrap();
    settings["users"][0]["user"]["as"] = json!("nobody");
    std::fs::write(&path, settings.to_string()).unwrap();
    let flags = ["--kubeconfig", path.to_str().unwrap()];
    finds(lab, &flags, 1, &[("problem: RBAC", "may not list services, watch services, list endpointslices")]);
    // A running agent's own credentials are the ones that count.
    let agent = lab.spawn(&lab.node1, &flags);
    agent.logs("answered 403");
    finds(lab, &[], 1, &[("problem: RBAC", "system:node-proxier"), ("problem: agent", "fairlead status")]);
}

fn a_nat_rule_that_goes_first_is_found(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let web = lab.apply(lab.service("web", Tcp).exposed().to(&[&lab.a]));
    lab.outside.reaches(&web.balancer(), &[&lab.a]);
    let ([v4, v6], other) = ([V4, V6].map(|family| web.balancer().only(family)), &lab.a2.addresses);
    lab.node1.nft(&format!(
        "table inet early {{
            chain divert {{ ip6 daddr 2001:db8:100::80-2001:db8:100::ff tcp dport 80 dnat to [{}]:8080; }}
            chain arriving {{ type nat hook prerouting priority -110; tcp dport vmap {{ 81 : jump divert }}; }}
        }}",
        other[V6]
    ));
    finds_nothing(lab);

    lab.node1.nft("insert rule inet early arriving meta l4proto tcp th dport { 80, 443 } jump divert");
    lab.outside.reaches(&v6, &[&lab.a2]);
    let taken = format!("divert in table early takes connections to lab/web:main at {}/tcp:", v6.addresses[0]);
    finds(lab, &[], 1, &[("problem: nat order", &taken)]);

    lab.node1.nft("delete table inet early");
    let (variant, address) = (lab.subject.variant().name(), v4.addresses[0].ip());
    lab.node1
        .sh(&format!("iptables-{variant} -t nat -I PREROUTING -d {address} -p tcp -j DNAT --to {}:8080", other[V4]));
    if lab.subject.is_iptables() {
        lab.outside.reaches(&v4, &[&lab.a2]);
        finds(lab, &[], 1, &[("problem: nat order", "behind the jump to FL-SERVICES")]);
    } else {
        lab.outside.reaches(&v4, &[&lab.a]);
        finds_nothing(lab);
    }
}

fn a_firewall_is_judged_by_what_it_does(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let web = lab.apply(lab.service("web", Tcp).exposed().to(&[&lab.a, &lab.b]));
    lab.client.reaches(&web.cluster(), &[&lab.a, &lab.b]);
    lab.node1.nft(
        "table inet wall {
            set pods { type ipv4_addr; flags interval; elements = { 10.244.0.0/16 }; }
            chain allowed { }
            chain judge { ct state vmap { established : accept, invalid : drop }; jump allowed; drop; }
            chain passing { type filter hook forward priority 0; icmpv6 type != 128 accept; goto judge; }
            chain arriving { type filter hook input priority 0; iif != lo tcp dport > 32767 goto judge; }
        }",
    );
    if lab.subject.mode == Mode::Userspace {
        // What it relays is not forwarded, and arrives at a port of its own.
        lab.node1.nft("add rule inet wall arriving ct status dnat goto judge");
        lab.client.is_dropped(&web.cluster());
        finds(lab, &[], 0, &[("warning: firewall", "arriving in table wall: pods' connections are dropped")]);
        lab.node1.nft("add rule inet wall allowed ct status dnat accept");
    } else {
        lab.client.is_dropped(&web.cluster());
        finds(lab, &[], 1, &[("problem: firewall", "passing in table wall: pods' connections are dropped")]);
        lab.node1.nft("add rule inet wall allowed ip daddr @pods accept\nadd rule inet wall allowed ip6 daddr fd00:244::/32 accept");
    }
    lab.client.reaches(&web.cluster(), &[&lab.a, &lab.b]);
    lab.outside.reaches(&web.balancer(), &[&lab.a, &lab.b]);
    finds_nothing(lab);
}

fn a_policy_behind_the_accept_rules_is_found(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let web = lab.apply(lab.service("web", Tcp).in_families(&[V4]).exposed().to(&[&lab.a]));
    let (iptables, outside) = (format!("iptables-{}", lab.subject.variant().name()), lab.outside.addresses[V4]);
    lab.node1.sh(&format!(
        "{iptables} -N cali-FORWARD; {iptables} -A cali-FORWARD -s {outside} -j DROP; {iptables} -A FORWARD -j cali-FORWARD"
    ));
    lab.outside.reaches(&web.balancer(), &[&lab.a]);
    finds(lab, &[], 0, &[("warning: policy order", "before cali-FORWARD")]);
    lab.node1.sh(&format!("{iptables} -D FORWARD -j cali-FORWARD; {iptables} -I FORWARD -j cali-FORWARD"));
    lab.outside.is_dropped(&web.balancer());
    finds_nothing(lab);
}

fn a_rule_that_the_edge_path_passes_by_is_found(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let web = lab.apply(lab.service("web", Tcp).exposed().to(&[&lab.b]));
    lab.outside.reaches(&web.balancer(), &[&lab.b]);
    finds_nothing(lab);
    lab.node1.sh(&format!("iptables-nft -t raw -A PREROUTING -s {} -j DROP", lab.outside.addresses[V4]));
    lab.outside.reaches(&web.balancer(), &[&lab.b]);
    finds(lab, &[], 0, &[("warning: edge path", "PREROUTING in table raw")]);

    lab.node1.sh("iptables-nft -t raw -F; iptables-nft -t nat -A POSTROUTING -d 10.244.2.0/24 -j MASQUERADE");
    finds_nothing(lab);
    lab.node1.sh("iptables-nft -t nat -I POSTROUTING ! -s 10.244.1.0/24 -d 10.244.2.0/24 -j SNAT --to 10.244.1.1");
    finds(lab, &[], 0, &[("warning: edge path", "another source address in POSTROUTING in table nat")]);
    lab.node1.sh("iptables-nft -t nat -F");
    lab.node1.nft("table ip6 cni { chain out { type nat hook postrouting priority 100; snat to fd00:244:1::1; }; }");
    finds(lab, &[], 0, &[("warning: edge path", "another source address in out in table cni")]);
}

fn another_user_of_the_masquerade_bit_is_found(lab: &Lab<'_>) {
    let _proxy = lab.start(&["--iptables-masquerade-bit=16"]);
    let web = lab.apply(lab.service("web", Tcp).exposed().to(&[&lab.a]));
    lab.outside.reaches_as(&web.balancer(), &[&lab.a], Seen::Masqueraded);
    lab.node1.sh("iptables-legacy -A INPUT -p udp -j MARK --set-xmark 0x10000/0x10000");
    lab.node1.ip("link add cilium_host type veth");
    let users = "bit 16 is also set by Cilium, for its identities, INPUT in table filter";
    finds(lab, &[], 0, &[("warning: masquerade bit", users), ("warning: masquerade bit", "such as 14")]);

    lab.node1.nft("table inet qos { chain classify { type filter hook forward priority mangle; meta mark set 7; }; }");
    lab.outside.reaches_as(&web.balancer(), &[&lab.a], Seen::Client);
    finds(lab, &[], 0, &[("warning: masquerade bit", "can be cleared in classify in table qos")]);
}

fn a_network_that_translates_services_is_found(lab: &Lab<'_>) {
    lab.node1.ip("link add cilium_host type veth");
    finds(lab, &[], 0, &[("warning: balancers", "where the host's /sys/fs/bpf is mounted")]);
    lab.node1.ip("link add bpfin.cali type veth");
    finds(lab, &[], 0, &[("warning: balancers", "Calico's eBPF data plane")]);
    lab.node1.sh("mkdir -p /sys/fs/bpf/cilium/socketlb/links/cgroup/cil_sock4_connect");
    finds(lab, &[], 0, &[("warning: balancers", "Cilium's socket load balancer")]);
}
