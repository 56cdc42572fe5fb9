//! Networks that cannot run in the lab. These rules use their hooks, priorities, order and mark bits.

use super::*;
use crate::node::has_edge;

const PASSED_BY: &str = "the edge path passes by these rules";

scenarios! {
    beside_flannels_iptables_rules: wired(Wiring::Vxlan),
    beside_flannels_nftables_rules: wired(Wiring::Vxlan).once_per_mode(),
    beside_calicos_iptables_rules: wired(Wiring::Routed).except(has_edge, PASSED_BY),
    beside_calicos_nftables_rules: wired(Wiring::Routed).once_per_mode(),
    beside_ciliums_rules: wired(Wiring::Vxlan).except(has_edge, PASSED_BY),
    beside_the_aws_cnis_iptables_rules: wired(Wiring::Routed).once_per_mode()
        .except(|it| it == Subject::kube_proxy(Mode::Nftables), "there the CNI's rule goes first if it is added later"),
    beside_the_aws_cnis_nftables_rules: wired(Wiring::Routed).once_per_mode(),
}

/// Fills in the names of one family's ranges and addresses.
fn fill(lab: &Lab<'_>, family: Family, text: &str) -> String {
    let names = [
        ("CLUSTER", CLUSTER_CIDRS[family as usize].to_owned()),
        ("OWN_PODS", family.pick("10.244.1.0/24", "fd00:244:1::/64").into()),
        ("ROUTER", family.pick("10.244.1.1", "fd00:244:1::1").into()),
        ("FLOATING", family.pick("198.51.100.250", "2001:db8:100::250").into()),
        ("NODE1", lab.node1.addresses[family].to_string()),
        ("CLIENT", lab.client.addresses[family].to_string()),
        ("A2", lab.a2.addresses[family].to_string()),
        ("IP", family.pick("ip", "ip6").into()),
    ];
    names.iter().fold(text.into(), |text, (name, value)| text.replace(&format!("${name}"), value))
}

/// Runs each line as the arguments of the node's iptables, in both families.
fn iptables(lab: &Lab<'_>, lines: &str) {
    for family in Family::ALL {
        let program = format!("{}-{} --wait", family.pick("iptables", "ip6tables"), lab.subject.variant().name());
        lab.node1.sh(&String::from_iter(fill(lab, family, lines).lines().map(|line| format!("{program} {line}\n"))));
    }
}

fn nftables(lab: &Lab<'_>, table: &str) {
    Family::ALL.into_iter().for_each(|family| lab.node1.nft(&fill(lab, family, table)));
}

/// `check` is told whether the network's rules are newer than the proxy's.
fn in_either_order(lab: &Lab<'_>, install: impl FnOnce(), check: impl Fn(bool)) {
    let (served, proxy) = (Served::new(lab), lab.start(&[]));
    install();
    served.to_everyone(lab);
    check(true);
    doctor_is_calm(lab);
    let _proxy = start_last(lab, proxy);
    served.to_everyone(lab);
    check(false);
}

/// Pods keep their addresses within the cluster, and are masqueraded beyond it.
fn masquerade_check<'a>(lab: &'a Lab<'_>) -> impl Fn(bool) + 'a {
    let within = lab.apply(lab.service("within", Udp).to(&[&lab.a, &lab.b]));
    let beyond = lab.apply(lab.service("beyond", Tcp).to(&[&lab.outside]));
    move |_| {
        lab.client.reaches_as(&within.cluster(), &[&lab.a, &lab.b], Seen::Client);
        lab.client.reaches_as(&beyond.cluster(), &[&lab.outside], Seen::Masqueraded);
    }
}

/// Its rules are appended, and leave what has the bit 0x4000 to the proxy. Docker's policy is there too.
fn beside_flannels_iptables_rules(lab: &Lab<'_>) {
    let rules = "-t nat -N FLANNEL-POSTRTG
        -t nat -A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN
        -t nat -A FLANNEL-POSTRTG -s $OWN_PODS -d $CLUSTER -j RETURN
        -t nat -A FLANNEL-POSTRTG -d $OWN_PODS -j RETURN
        -t nat -A FLANNEL-POSTRTG -s $CLUSTER -j MASQUERADE --random-fully
        -t nat -A FLANNEL-POSTRTG -d $CLUSTER -j MASQUERADE --random-fully
        -t nat -A POSTROUTING -j FLANNEL-POSTRTG
        -A FORWARD -s $CLUSTER -j ACCEPT
        -A FORWARD -d $CLUSTER -j ACCEPT
        -P FORWARD DROP";
    in_either_order(lab, || iptables(lab, rules), masquerade_check(lab));
}

/// Here the whole mark is compared.
fn beside_flannels_nftables_rules(lab: &Lab<'_>) {
    let table = "table $IP flannel { chain postrtg {
        type nat hook postrouting priority srcnat
        meta mark 0x4000 return
        $IP daddr $CLUSTER return
        $IP saddr $CLUSTER masquerade fully-random
    }; }";
    in_either_order(lab, || nftables(lab, table), masquerade_check(lab));
}

/// A policy keeps the client and outsiders from a2, which also has a floating address.
fn beside_calico(lab: &Lab<'_>, install: impl FnOnce(), keep_first: impl Fn()) {
    let guarded = lab.apply(lab.service("guarded", Tcp).with_node_port().to(&[&lab.a2]));
    let floating = Target::new(&PerFamily::from_fn(|family| ip(&fill(lab, family, "$FLOATING"))), 8080, Tcp);
    let masquerades = masquerade_check(lab);
    in_either_order(lab, install, |is_newer| {
        keep_first();
        masquerades(is_newer);
        lab.a.reaches(&guarded.cluster(), &[&lab.a2]);
        lab.a.reaches(&floating, &[&lab.a2]);
        lab.client.is_dropped(&guarded.cluster());
        lab.outside.is_dropped(&guarded.node_port(&lab.node1));
    });
}

/// Its jumps are inserted, apart from the last accept and the masquerade. Its marks are the upper 16 bits.
fn beside_calicos_iptables_rules(lab: &Lab<'_>) {
    let rules = "-N cali-FORWARD
        -N cali-policy
        -A cali-policy -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
        -A cali-policy -j MARK --set-xmark 0x10000/0x10000
        -A cali-policy -s $CLIENT -d $A2 -j MARK --set-xmark 0/0x10000
        -A cali-policy ! -s $CLUSTER -d $A2 -j MARK --set-xmark 0/0x10000
        -A cali-policy -m mark --mark 0x10000/0x10000 -j RETURN
        -A cali-policy -j DROP
        -A cali-FORWARD -j MARK --set-xmark 0/0xffe00000
        -A cali-FORWARD -i pod-+ -j cali-policy
        -A cali-FORWARD -o pod-+ -j cali-policy
        -I FORWARD -j cali-FORWARD
        -A FORWARD -m mark --mark 0x10000/0x10000 -j ACCEPT
        -t nat -N cali-PREROUTING
        -t nat -A cali-PREROUTING -d $FLOATING -j DNAT --to-destination $A2
        -t nat -I PREROUTING -j cali-PREROUTING
        -t nat -I OUTPUT -j cali-PREROUTING
        -t nat -A POSTROUTING -s $CLUSTER ! -d $CLUSTER -j MASQUERADE --random-fully";
    // Calico puts its jump back on top when another program has inserted one.
    let keep_first = || iptables(lab, "-D FORWARD -j cali-FORWARD\n-I FORWARD -j cali-FORWARD");
    beside_calico(lab, || iptables(lab, rules), keep_first);
}

/// It translates at the usual priority in prerouting, and at 110 in output and postrouting.
fn beside_calicos_nftables_rules(lab: &Lab<'_>) {
    let table = r#"table $IP calico {
        chain judge {
            ct state related,established accept
            meta mark set meta mark | 0x10000
            $IP saddr $CLIENT $IP daddr $A2 meta mark set meta mark & 0xfffeffff
            $IP saddr != $CLUSTER $IP daddr $A2 meta mark set meta mark & 0xfffeffff
            meta mark & 0x10000 == 0x10000 return
            drop
        }
        chain filter-FORWARD {
            type filter hook forward priority filter
            meta mark set meta mark & 0x001fffff
            iifname "pod-*" jump judge
            oifname "pod-*" jump judge
        }
        chain nat-PREROUTING { type nat hook prerouting priority dstnat; $IP daddr $FLOATING dnat to $A2; }
        chain nat-OUTPUT { type nat hook output priority 110; $IP daddr $FLOATING dnat to $A2; }
        chain nat-POSTROUTING {
            type nat hook postrouting priority 110
            $IP saddr $CLUSTER $IP daddr != $CLUSTER masquerade fully-random
        }
    }"#;
    beside_calico(lab, || nftables(lab, table), || ());
}

/// Its jumps are inserted. Whatever enters the tunnel from beyond the node's pods gets the router's address, and a
/// pod's packets carry its identity, which here the table `identities` gives and checks in place of BPF.
fn beside_ciliums_rules(lab: &Lab<'_>) {
    let rules = "-t nat -N CILIUM_POST_nat
        -t nat -A CILIUM_POST_nat -s $OWN_PODS ! -d $OWN_PODS ! -o tunnel -j MASQUERADE
        -t nat -A CILIUM_POST_nat ! -s $OWN_PODS ! -d $OWN_PODS -o tunnel -j SNAT --to-source $ROUTER
        -t nat -I POSTROUTING -j CILIUM_POST_nat
        -I OUTPUT -m mark ! --mark 0xf00/0xf00 -j MARK --set-xmark 0xc00/0xf00";
    let identities = "table $IP identities {
        chain give { type filter hook prerouting priority -400; $IP saddr $CLIENT meta mark set 0xabcd0f12; }
        chain check {
            type filter hook postrouting priority 400
            ct direction original ct original $IP saddr $CLIENT meta mark & 0xffff0fff != 0xabcd0f12 drop
        }
    }";
    let install = || {
        lab.node1.sh("mkdir /sys/fs/bpf/cilium");
        iptables(lab, rules);
        nftables(lab, identities);
    };
    let (far, masquerades) = (lab.apply(lab.service("far", Tcp).with_node_port().to(&[&lab.b])), masquerade_check(lab));
    in_either_order(lab, install, |is_newer| {
        masquerades(is_newer);
        lab.outside.reaches(&far.node_port(&lab.node1), &[&lab.b]);
        // Among iptables' jumps, and beside kube-proxy's table, the newer goes first.
        let goes_first = is_newer || (lab.subject.is_fairlead() && !lab.subject.is_iptables());
        let source = if goes_first { ["10.244.1.1", "fd00:244:1::1"] } else { ["10.244.0.1", "fd00:244::1"] };
        assert_eq!(seen_from(&lab.outside, &far.node_port(&lab.node1)), source.map(ip));
    });
}

/// A pod's connection that leaves the network gets the mark 0x80, and with it another route. A Service's must not,
/// so here that route leads nowhere.
fn beside_the_aws_cni(lab: &Lab<'_>, install: impl FnOnce()) {
    let install = || {
        install();
        iptables(
            lab,
            "-t nat -A POSTROUTING ! -d $CLUSTER -m addrtype ! --dst-type LOCAL -s $CLUSTER -j SNAT --to-source $NODE1",
        );
        lab.node1.sh("for family in -4 -6; do ip $family rule add fwmark 0x80/0x80 blackhole; done");
    };
    in_either_order(lab, install, |_| {
        for address in Target::new(&lab.outside.addresses, 8080, Tcp).addresses {
            assert_eq!(lab.client.probe(address, Tcp), Outcome::Silent);
        }
    });
}

fn beside_the_aws_cnis_iptables_rules(lab: &Lab<'_>) {
    let rules = "-t nat -A PREROUTING -i pod-+ ! -d $CLUSTER -j CONNMARK --set-xmark 0x80/0x80
        -t nat -A PREROUTING -j CONNMARK --restore-mark --mask 0x80";
    beside_the_aws_cni(lab, || iptables(lab, rules));
}

/// At -90, so as to come after the proxy.
fn beside_the_aws_cnis_nftables_rules(lab: &Lab<'_>) {
    let table = r#"table $IP aws-cni { chain nat-prerouting {
        type nat hook prerouting priority -90
        fib daddr type local return
        iifname "pod-*" $IP daddr != $CLUSTER ct mark set ct mark | 0x80
        meta mark set ct mark & 0x80
    }; }"#;
    beside_the_aws_cni(lab, || nftables(lab, table));
}
