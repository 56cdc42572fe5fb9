//! `explain`'s verdict and `--probe`, on a node that is broken in each way that they should find.

use std::process::Stdio;

use crate::node::*;
use crate::support::*;

scenarios! {
    a_sound_service_gets_a_calm_answer_and_no_payload: own_feature(),
    each_dead_end_has_its_cause: own_feature().in_one_mode(),
    a_backend_that_fails_is_named: own_feature().except(has_edge, SAME_WITH_EDGE),
    a_backend_that_leaves_during_the_probe_does_not_count: own_feature().in_one_mode(),
    what_the_node_lacks_is_found_without_a_packet: own_feature().in_one_mode().bridged(),
    a_bridge_without_netfilter_is_a_fault_only_where_it_hurts: own_feature().bridged().except(has_edge, SAME_WITH_EDGE),
    the_rule_that_drops_is_named_whoever_owns_it: own_feature().in_one_mode(),
    a_killed_probe_leaves_nothing_behind: own_feature().in_one_mode(),
    a_pod_is_found_by_its_name_and_missing_privilege_is_told: own_feature().in_one_mode(),
    a_node_without_backends_is_judged_for_its_pods: own_feature().in_one_mode().bridged(),
    a_large_service_is_sampled_and_says_so: own_feature().in_one_mode(),
    an_agent_that_has_lost_the_api_server_says_so: own_feature().in_one_mode(),
}

/// Requires the verdict's cause, and these words in its sentences. Returns the report.
#[track_caller]
fn verdict(lab: &Lab<'_>, arguments: &str, cause: &str, words: &[&str]) -> Value {
    let (status, explanation) = report(lab, &Vec::from_iter(["explain"].into_iter().chain(arguments.split(' '))));
    let found = &explanation["verdict"];
    let sentences = ["summary", "advice"].map(|key| found[key].as_str().unwrap()).join(" ");
    let is_right = found["cause"] == cause && words.iter().all(|it| sentences.contains(it));
    assert!(
        is_right && status == i32::from(cause != "None") && items(&explanation["problems"]).is_empty() == (status == 0),
        "{arguments}: status {status}, {:#}\n{}\n{}",
        json!([found, explanation["faults"]]),
        explanation["probe"],
        explanation["notes"]
    );
    explanation
}

/// Each probed address with its outcome.
fn outcomes(explanation: &Value) -> Vec<String> {
    let line = |it: &Value| ["address", "outcome"].map(|key| it[key].as_str().unwrap()).join(" ");
    items(&explanation["probe"]["attempts"]).iter().map(line).collect()
}

fn a_sound_service_gets_a_calm_answer_and_no_payload(lab: &Lab<'_>) {
    let ranges = json!({"loadBalancerSourceRanges": ["192.0.2.96/28", "2001:db8::100/128"]});
    lab.apply(
        lab.service("web", Tcp).exposed().with(ranges).to_endpoints([lab.a.named_endpoint(), lab.b.named_endpoint()]),
    );
    lab.apply(lab.service("dns", Udp).to(&[&lab.b]));
    let _proxy = lab.start(&[]);
    // Whatever leaves the node for another address, or carries data, is counted.
    lab.node1.nft(
        "table inet spy { chain out { type filter hook postrouting priority 0;
            oifname lo accept; tcp dport 6443 accept; ct direction reply accept; meta l4proto != { tcp, udp } accept
            tcp flags & psh == psh counter
            ip daddr != { 10.244.1.11, 10.244.2.21 } counter
            ip6 daddr != { fd00:244:1::11, fd00:244:2::21 } counter; }; }",
    );
    let calm = verdict(lab, "lab/web", "None", &["looks sound on this node", "2 backends"]);
    let names = json!({"pod": "b", "node": "node2", "zone": "zone-2"});
    assert!(names.as_object().unwrap().iter().all(|(key, name)| calm["endpoints"][1][key] == *name), "{calm}");

    let before = nftables_generation(&lab.node1);
    let probed = verdict(lab, "lab/web --probe", "None", &["lab/web:main works"]);
    let found = outcomes(&probed);
    assert!(found.len() == 10 && found.iter().all(|it| it.ends_with(" answered")), "{found:?}");
    assert!(probed["notes"].to_string().contains("198.51.100.129:80 was not probed"), "{}", probed["notes"]);
    let probed = verdict(
        lab,
        "lab/web:80 --probe --from 10.244.1.9",
        "None",
        &["works from 10.244.1.9", "must dial the cluster IP"],
    );
    assert_eq!(probed["probe"]["from"], "10.244.1.9");
    assert!(outcomes(&probed).iter().all(|it| it.ends_with(" answered")), "{probed}");
    assert_eq!(nftables_generation(&lab.node1), before);

    let probed = verdict(lab, "lab/dns --probe", "None", &["silence over UDP cannot prove"]);
    assert!(items(&probed["probe"]["attempts"]).iter().all(|it| it["passedThisNode"] == true), "{probed}");
    assert_eq!(lab.node1.sh("nft list table inet spy").matches("packets 0 ").count(), 3);
    let text = fairlead(lab, &["explain", "lab/web"]).1;
    assert!(
        text.starts_with("lab/web:main looks sound") && text.contains("10.244.2.21     b    node2  zone-2  ready"),
        "{text}"
    );
}

fn each_dead_end_has_its_cause(lab: &Lab<'_>) {
    let ranges = json!({"loadBalancerSourceRanges": ["192.0.2.96/28", "2001:db8::100/128"]});
    lab.apply(lab.service("guarded", Tcp).exposed().with(ranges).to(&[&lab.a]));
    lab.apply(lab.service("empty", Tcp));
    lab.apply(lab.service("unready", Tcp).to_endpoints([lab.b.named_endpoint().unready()]));
    lab.apply(lab.service("inside", Tcp).internal_local().to_endpoints([lab.b.named_endpoint()]));
    lab.apply(lab.service("outside", Tcp).exposed().external_local().to(&[&lab.b]));
    let misnamed = lab.apply(lab.service("misnamed", Tcp));
    for mut slice in misnamed.to(&[&lab.a]).slices() {
        slice["ports"] = json!([]);
        lab.api.apply(&slice);
    }
    lab.api.apply(&lab.apply(lab.service("half", Tcp)).to(&[&lab.a]).slices()[0]);
    let _proxy = lab.start(&[]);
    let cases: [(_, _, &[&str]); _] = [
        ("lab/guarded", "None", &["admits only some sources"]),
        ("lab/guarded --from 192.0.2.200", "OutsideSourceRanges", &["192.0.2.200", "192.0.2.96/28"]),
        ("lab/empty --probe", "NoEndpoints", &["lab/empty has no endpoints"]),
        ("lab/half", "NoEndpoints", &["no IPv6 endpoints"]),
        ("lab/unready", "PodsNotReady", &["b on node2"]),
        ("lab/misnamed", "NoSuchPortName", &["lab/misnamed:main", "targetPort"]),
        ("lab/inside", "NoLocalEndpoint", &["internalTrafficPolicy is Local", "b on node2"]),
        ("lab/outside --probe", "None", &["must use another node"]),
        ("lab/outside --from 192.0.2.100 --probe", "NoLocalEndpoint", &["externalTrafficPolicy is Local"]),
        ("10.244.1.1:30001", "NodePortNotServed", &["--nodeport-addresses"]),
        ("lab/nothing --probe", "NoSuchService", &["lab/nothing"]),
        ("lab/guarded:81", "NoSuchFrontend", &["no such port"]),
    ];
    for (arguments, cause, words) in cases {
        let explanation = verdict(lab, arguments, cause, words);
        assert!(items(&explanation["faults"]).len() <= 1, "{arguments}: {}", explanation["faults"]);
    }
}

const SWALLOW: &str = "table inet hole { chain in { type filter hook input priority 0; th dport 8080 drop; }; }";

fn a_backend_that_fails_is_named(lab: &Lab<'_>) {
    let three = || [&lab.a, &lab.b, &lab.b2].map(|pod| pod.named_endpoint());
    lab.apply(lab.service("web", Tcp).to_endpoints(three()));
    for (name, protocol) in [("tcp", Tcp), ("udp", Udp)] {
        lab.apply(Service { target_port: 9, ..lab.service(name, protocol).to_endpoints(three()) });
    }
    let _proxy = lab.start(&[]);
    verdict(lab, "lab/tcp --probe", "BackendRefuses", &["Nothing listens on port 9/tcp", "targetPort"]);
    verdict(lab, "lab/udp --probe", "BackendRefuses", &["Nothing listens on port 9/udp"]);

    lab.b2.nft(SWALLOW);
    let probed = verdict(lab, "lab/web --probe", "BackendSilent", &["go to b2 (10.244.2.22) on node2, where"]);
    let wanted = ["10.244.1.11:8080 answered", "10.244.2.21:8080 answered", "10.244.2.22:8080 silent"];
    assert_eq!(outcomes(&probed)[..3], wanted);
    assert_eq!(items(&probed["faults"]).len(), 1, "{}", probed["faults"]);

    lab.b2.nft("delete table inet hole");
    lab.node2.ip("route add unreachable 10.244.2.22");
    let probed = verdict(lab, "10.97.0.1:80 --probe", "BackendUnreachable", &["b2 (10.244.2.22) on node2"]);
    assert_eq!(outcomes(&probed)[2], "10.244.2.22:8080 unroutable");
}

fn a_backend_that_leaves_during_the_probe_does_not_count(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a, &lab.b2]));
    let _proxy = lab.start(&[]);
    lab.b2.nft(&SWALLOW.replace("drop", "counter drop"));
    std::thread::scope(|scope| {
        let probe = scope.spawn(|| verdict(lab, "lab/web --probe", "None", &["works"]));
        eventually("the probe has begun", || require(!lab.b2.sh("nft list ruleset").contains("packets 0 "), "not yet"));
        lab.apply_endpoints(web.to(&[&lab.a]));
        assert!(probe.join().unwrap()["notes"].to_string().contains("left during the probe"));
    });
}

fn what_the_node_lacks_is_found_without_a_packet(lab: &Lab<'_>) {
    lab.apply(lab.service("web", Tcp).exposed().to_endpoints([lab.a.named_endpoint(), lab.b.named_endpoint()]));
    let _proxy = lab.start(&[]);
    let (firewall, drop) =
        ("Firewall", "iptables-nft -A FORWARD -j LOG; iptables-nft -A FORWARD -d 10.244.2.0/24 -j DROP");
    let guard = "nft 'table inet guard { chain early { type filter hook prerouting priority raw; ip daddr 10.97.0.1 drop comment \"no\"; }; }'";
    let cases: [(_, _, _, &[&str]); _] = [
        (
            drop,
            "iptables-nft -F",
            firewall,
            &[
                "to b (10.244.2.21) on node2: rule 2 of chain FORWARD in table filter (iptables-nft: -d 10.244.2.0/24 -j DROP)",
            ],
        ),
        (
            "ip6tables-legacy -P FORWARD DROP",
            "ip6tables-legacy -P FORWARD ACCEPT",
            firewall,
            &["the policy of chain FORWARD in table filter (ip6tables-legacy)"],
        ),
        (
            guard,
            "nft delete table inet guard",
            firewall,
            &["handle 2 of chain early in table inet guard (nftables: comment \"no\")"],
        ),
        ("iptables-nft -A FORWARD -i cni0 -j DROP", "iptables-nft -F", firewall, &["from pods to", "-i cni0"]),
        ("iptables-nft -A FORWARD -s 10.244.1.0/24 -j DROP", "iptables-nft -F", firewall, &["from pods to"]),
        // It stops only some clients.
        ("iptables-nft -A FORWARD -s 10.244.1.12 -j DROP", "iptables-nft -F", "None", &[]),
        (
            "ip route add blackhole 10.244.2.21",
            "ip route del 10.244.2.21",
            "NoRoute",
            &["b (10.244.2.21) on node2", "blackhole"],
        ),
        ("ip route add unreachable fd00:244:2::21", "ip route del fd00:244:2::21", "NoRoute", &["the pods of node2"]),
        (
            "echo 0 > /proc/sys/net/ipv4/ip_forward",
            "echo 1 > /proc/sys/net/ipv4/ip_forward",
            "ForwardingOff",
            &["net.ipv4.ip_forward=1"],
        ),
    ];
    for (harm, cure, cause, words) in cases {
        lab.node1.sh(harm);
        verdict(lab, "lab/web", cause, words);
        lab.node1.sh(cure);
    }
    lab.node1.sh("iptables-nft -A FORWARD -s 10.244.1.12 -j DROP");
    verdict(lab, "lab/web --from 10.244.1.12", firewall, &["connections from the client"]);
    verdict(lab, "lab/web --from 10.244.1.9", "None", &[]);

    let [limit, _] = stand_in_for_limits(lab);
    lab.client.probe((lab.node1.addresses[V4], 8080).into(), Udp);
    std::fs::write(limit, "1").unwrap();
    verdict(lab, "lab/web", "ConntrackFull", &["nf_conntrack_max"]);
}

fn a_bridge_without_netfilter_is_a_fault_only_where_it_hurts(lab: &Lab<'_>) {
    let near = lab.apply(lab.service("near", Tcp).to(&[&lab.a]));
    lab.apply(lab.service("far", Tcp).to(&[&lab.b]));
    let _proxy = lab.start(&[]);
    lab.set_bridge_netfilter(false);
    // The socket path and the relay need no reply to be translated on the bridge.
    let is_spared = [Mode::Ebpf, Mode::Userspace].contains(&lab.subject.mode);
    let (cause, words) =
        if is_spared { ("None", &[][..]) } else { ("BridgeNetfilterOff", &["cni0", "bridge-nf-call-iptables=1"][..]) };
    verdict(lab, "lab/near", cause, words);
    let probed = verdict(lab, "lab/near --probe --from 10.244.1.9", cause, words);
    assert_eq!(outcomes(&probed)[1] == "10.97.0.1:80 answered", is_spared, "{probed}");
    verdict(lab, "lab/far", "None", &[]);
    verdict(lab, "lab/near --from 192.0.2.100", "None", &[]);

    lab.node1.ip("link set cni0 type bridge nf_call_iptables 1 nf_call_ip6tables 1");
    lab.client.reaches(&near.cluster(), &[&lab.a]);
    verdict(lab, "lab/near", "None", &[]);
}

fn the_rule_that_drops_is_named_whoever_owns_it(lab: &Lab<'_>) {
    lab.apply(lab.service("web", Tcp).to(&[&lab.b]));
    lab.apply(lab.service("dns", Udp).in_families(&[V4]).to(&[&lab.b]));
    let _proxy = lab.start(&[]);
    // Each tests something that only a real packet decides.
    let iptables = |tool: &str, chain: &str, rule: &str| {
        let others = "-m ttl --ttl-gt 200 -j DROP";
        let others = if tool.contains('6') { "-m hl --hl-gt 200 -j DROP" } else { others };
        let harm = format!("{tool} -N deep; {tool} -A {chain} -j deep; {tool} -A deep {others}; {tool} -A deep {rule}");
        (harm, format!("{tool} -F; {tool} -X"), format!("rule 2 of chain deep in table filter ({tool}: {rule})"))
    };
    let nft = |hook: &str, rule: &str, name: &str| {
        let harm = format!("nft 'table inet own {{ chain it {{ type filter hook {hook} priority 7; {rule}; }}; }}'");
        (harm, "nft delete table inet own".to_owned(), name.to_owned())
    };
    let (pod, short) = (" --from 10.244.1.9,fd00:244:1::9", "-m length --length 0:999 -j DROP");
    let cases = [
        (iptables("iptables-nft", "FORWARD", short), "lab/web", pod),
        (iptables("iptables-legacy", "FORWARD", short), "lab/dns", pod),
        (
            iptables("ip6tables-legacy", "OUTPUT", "-p tcp -m length --length 0:999 -j REJECT --reject-with tcp-reset"),
            "lab/web",
            "",
        ),
        (nft("output", "udp length 8 drop", "handle 2 of chain it in table inet own (nftables)"), "lab/dns", ""),
        (
            nft(
                "postrouting",
                "policy drop; tcp flags != syn accept; meta l4proto != tcp accept",
                "the policy of chain it in table inet own",
            ),
            "lab/web",
            pod,
        ),
        (nft("forward", "tcp sport 8080 drop", "table inet own (nftables), on the way back"), "lab/web", pod),
    ];
    for ((harm, cure, name), service, from) in cases {
        lab.node1.sh(&harm);
        verdict(lab, service, "None", &[]);
        verdict(lab, &format!("{service} --probe{from}"), "Firewall", &[&name]);
        lab.node1.sh(&cure);
    }
    assert!(!lab.node1.sh("nft list tables").contains("probe"));
}

fn a_killed_probe_leaves_nothing_behind(lab: &Lab<'_>) {
    lab.apply(lab.service("web", Tcp).to(&[&lab.b]));
    let _proxy = lab.start(&[]);
    lab.b.nft(SWALLOW);
    // The probe reads legacy rules while it traces, so this holds it there.
    lab.node1.sh("iptables-legacy -A INPUT -s 203.0.113.1 -j DROP");
    let (before, folder) = (lab.node1.sh("nft list ruleset 2>/dev/null"), lab.folder.join("bin"));
    let wrapper = format!(
        "#!/bin/sh\nnft list tables | grep -q fairlead-probe && kill -KILL $PPID\nexec {:?} \"$@\"\n",
        program("iptables-legacy-save")
    );
    lab.node1.sh(&format!(
        "mkdir {folder:?}; cat > {folder:?}/iptables-legacy-save <<'END'\n{wrapper}END\nchmod +x {folder:?}/*"
    ));
    let mut command = lab.node1.command("env");
    command.arg(format!("PATH={}:/usr/sbin:/usr/bin", folder.display())).arg(program("fairlead"));
    let status = command.args(["explain", "lab/web", "--probe"]).stdout(Stdio::null()).status().unwrap();
    assert!(status.code().is_none_or(|code| code == 137), "{status}");
    eventually("the ruleset is as it was", || {
        let now = lab.node1.sh("nft list ruleset 2>/dev/null");
        require(now == before, now)
    });
}

fn a_pod_is_found_by_its_name_and_missing_privilege_is_told(lab: &Lab<'_>) {
    lab.apply(lab.service("web", Tcp).to_endpoints([lab.a.named_endpoint(), lab.b.named_endpoint()]));
    let _proxy = lab.start(&[]);
    let probed = verdict(lab, "lab/web --probe --from a", "None", &[]);
    assert_eq!((&probed["probe"]["from"], outcomes(&probed).len()), (&json!("the pod a"), 6));
    assert!(items(&probed["frontends"]).iter().all(|it| it["ways"][0]["from"] == json!(["pod"])));
    for (pod, words) in [("lab/b", "runs on \"node2\""), ("client", "no pod lab/client is known")] {
        let (status, text) = fairlead(lab, &["explain", "lab/web", "--from", pod]);
        assert!(status == 1 && text.contains(words), "{text}");
    }
    let arguments = json!([["K8S_POD_NAMESPACE", "lab"], ["K8S_POD_NAME", "client"]]);
    let record = json!({"ifName": "eth0", "cniArgs": arguments, "result": {"ips": [{"address": "10.244.1.9/24"}]}});
    lab.node1.sh(&format!(
        "mount -t tmpfs none /var/lib; mkdir -p /var/lib/cni/results; echo '{record}' > /var/lib/cni/results/it"
    ));
    assert_eq!(verdict(lab, "lab/web --probe --from client", "None", &[])["probe"]["from"], "the pod client");

    let mut command = lab.node1.command("setpriv");
    command.args(["--bounding-set=-sys_admin", "--inh-caps=-sys_admin"]).arg(program("fairlead"));
    let (status, text) = finish(command.args(["explain", "lab/web", "--probe", "--from", "a"]));
    assert!(status == 0 && text.contains("stood in for the client") && text.contains("probeFromPods=true"), "{text}");
    let probed = verdict(lab, "lab/web --probe --from 10.244.2.22", "None", &[]);
    assert!(probed["notes"].to_string().contains("no pod of this node"), "{}", probed["notes"]);
}

fn a_node_without_backends_is_judged_for_its_pods(lab: &Lab<'_>) {
    lab.apply(lab.service("web", Tcp).in_families(&[V4]).with_node_port().to(&[&lab.b]));
    let _proxy = lab.start(&[]);
    lab.node1.sh("iptables-nft -A FORWARD -i eth0 -j DROP");
    let notes = verdict(lab, "lab/web", "None", &[])["notes"].to_string();
    assert!(notes.contains("arrive by eth0 are dropped: rule 1"), "{notes}");
    // As Docker leaves it.
    lab.node1.sh("iptables-nft -F; iptables-nft -P FORWARD DROP; iptables-nft -A FORWARD -i docker0 -j ACCEPT");
    verdict(lab, "lab/web --probe", "Firewall", &["from pods to", "the policy of chain FORWARD"]);
}

fn a_large_service_is_sampled_and_says_so(lab: &Lab<'_>) {
    let ranges = ["10.244.2.128/25", "fd00:244:2::80/121"];
    ranges.iter().for_each(|range| lab.node2.ip(&format!("route add local {range} dev lo")));
    let address =
        |family: Family, last: u8| ip(&family.pick(format!("10.244.2.{last}"), format!("fd00:244:2::{last:x}")));
    let endpoints =
        (128..255).map(|last| Endpoint { addresses: PerFamily::from_fn(|it| address(it, last)), fields: json!({}) });
    let wide = lab.service("wide", Tcp).to_endpoints(endpoints);
    lab.apply(wide.with(
        json!({"ports": [{"name": "a", "port": 80, "protocol": "TCP"}, {"name": "b", "port": 80, "protocol": "UDP"}]}),
    ));
    let _proxy = lab.start(&[]);
    let probed = verdict(lab, "lab/wide --probe", "BackendRefuses", &[]);
    let families =
        ["10.244.2.", "[fd00:244:"].map(|start| outcomes(&probed).iter().filter(|it| it.starts_with(start)).count());
    assert_eq!((families, &probed["probe"]["untried"]), ([128; 2], &json!(4 * 127 - 256)));
}

fn an_agent_that_has_lost_the_api_server_says_so(lab: &Lab<'_>) {
    lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    let _proxy = lab.start(&[]);
    lab.node1.nft(
        "table ip cut { chain out { type filter hook output priority 0; tcp dport 6443 reject with tcp reset; }; }",
    );
    lab.apply(lab.service("unseen", Tcp));
    eventually("the verdict changes", || require(fairlead(lab, &["explain", "lab/web"]).0 == 1, "not yet"));
    verdict(lab, "lab/web", "StaleAgent", &["lost the API server"]);
    verdict(lab, "lab/unseen", "StaleAgent", &[]);
}
