//! What only the iptables mode does.

use std::time::Duration;

use crate::support::*;

scenarios! {
    a_default_deny_firewall_lets_services_through: iptables_only(),
    localhost_node_ports_do_not_expose_loopback: iptables_only(),
    localhost_node_ports_can_be_switched_off: iptables_only(),
    invalid_packets_are_dropped_unless_conntrack_is_liberal: iptables_only(),
    the_kubelets_hint_or_the_flag_chooses_the_variant: iptables_only().own_feature(),
    iptables_is_the_default_mode: iptables_only(),
    an_iptables_that_would_mangle_the_rules_is_refused: own_feature().in_one_mode(),
    what_is_written_reads_back_unchanged: iptables_only().own_feature(),
    no_connection_fails_during_a_large_update: iptables_only().own_feature(),
    a_held_lock_delays_but_loses_nothing:
        own_feature().except(|it| it.mode != Mode::Iptables(Variant::Legacy), "only iptables-legacy takes the lock"),
}

/// Runs a command with both iptables and ip6tables.
fn both(lab: &Lab<'_>, arguments: &str) -> String {
    let variant = lab.subject.variant().name();
    lab.node1.sh(&format!("iptables-{variant}{arguments}; ip6tables-{variant}{arguments}"))
}

fn a_default_deny_firewall_lets_services_through(lab: &Lab<'_>) {
    both(lab, " -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT");
    both(lab, " -A INPUT -i lo -j ACCEPT");
    both(lab, " -A INPUT -p tcp -j DROP");
    both(lab, " -P FORWARD DROP");
    both(lab, " -A FORWARD -p ipv6-icmp -j ACCEPT");
    let _proxy = lab.start(&[]);
    let web = lab.apply(lab.service("web", Tcp).exposed().to(&[&lab.a, &lab.b]));
    let checked = lab.apply(lab.service("checked", Tcp).exposed().external_local().to(&[&lab.a]));

    lab.outside.reaches(&web.node_port(&lab.node1), &[&lab.a, &lab.b]);
    lab.a.reaches(&checked.cluster(), &[&lab.a]);
    lab.outside.gets_status((lab.node1.addresses[V4], checked.health_check_port()).into(), "/", 200);
    lab.outside.is_dropped(&Target::new(&lab.a.addresses, 8080, Tcp));
    lab.outside.is_dropped(&Target::new(&lab.node1.addresses, 8080, Tcp));
}

fn localhost_node_ports_do_not_expose_loopback(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).with_node_port().to(&[&lab.a, &lab.b]));
    let _proxy = lab.start(&[]);
    lab.node1.reaches(&Target::at("127.0.0.1", web.node_port_number(), Tcp), &[&lab.a, &lab.b]);

    // The outside host sends to a loopback address by way of the node.
    let private = Target::at("127.0.0.9", 8080, Tcp);
    lab.serve(&lab.node1, private.addresses[0]);
    lab.outside.sysctl("ipv4/conf/all/route_localnet", "1");
    lab.outside.ip("address delete 127.0.0.1/8 dev lo");
    lab.outside.is_dropped(&private);

    // It is the guard that stops it.
    lab.node1.sh(&format!("iptables-{} -I INPUT -j ACCEPT", lab.subject.variant().name()));
    lab.outside.reaches(&private, &[&lab.node1]);
}

fn localhost_node_ports_can_be_switched_off(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).with_node_port().to(&[&lab.a]));
    let _proxy = lab.start(&["--iptables-localhost-nodeports=false"]);

    lab.node1.reaches(&web.node_port(&lab.node1), &[&lab.a]);
    lab.node1.is_refused(&Target::at("127.0.0.1", web.node_port_number(), Tcp));
    assert_eq!(lab.node1.sh("cat /proc/sys/net/ipv4/conf/all/route_localnet"), "0\n");
}

fn invalid_packets_are_dropped_unless_conntrack_is_liberal(lab: &Lab<'_>) {
    // node1 forwards only the client's direction of this flow, and so finds its later packets invalid.
    let asymmetric = Target::new(&lab.b.addresses, 8080, Tcp);
    let proxy = lab.start(&[]);
    lab.outside.is_dropped(&asymmetric);

    drop(proxy);
    lab.node1.sysctl("netfilter/nf_conntrack_tcp_be_liberal", "1");
    let _proxy = lab.start(&[]);
    lab.outside.reaches(&asymmetric, &[&lab.b]);
}

fn the_kubelets_hint_or_the_flag_chooses_the_variant(lab: &Lab<'_>) {
    let hinted = lab.subject.variant().name();
    let other = if hinted == "nft" { "legacy" } else { "nft" };
    let has_rules =
        |variant| lab.node1.sh(&format!("iptables-{variant}-save; ip6tables-{variant}-save")).contains("FL-SERVICES");

    drop(lab.start(&[]));
    assert!(has_rules(hinted) && !has_rules(other));
    drop(lab.start(&[&format!("--iptables-variant={other}")]));
    assert!(has_rules(other));
}

fn iptables_is_the_default_mode(lab: &Lab<'_>) {
    let _proxy = lab.start(&["--proxy-mode="]);
    assert_eq!(lab.node1.gets_status(localhost(10249), "/proxyMode", 200).1, "iptables");
    if lab.subject.is_fairlead() {
        assert!(lab.node1.sh(&format!("{:?} --help", program("fairlead"))).contains("[default: iptables]"));
    }
}

fn what_is_written_reads_back_unchanged(lab: &Lab<'_>) {
    let ranges = json!({"loadBalancerSourceRanges": ["192.0.2.96/28", "192.0.2.1/32", "fd00:20::/64"]});
    let backends = [&lab.a, &lab.a2, &lab.b, &lab.b2, &lab.node2];
    lab.apply(lab.service("plain", Udp).exposed().with(ranges).to(&backends));
    lab.apply(lab.service("sticky", Tcp).exposed().external_local().sticky(600).to(&backends));
    lab.apply(lab.service("remote", Sctp).exposed().external_local().internal_local().to(&[&lab.b]));
    lab.apply(lab.service("empty", Tcp).exposed());
    let others = [
        "--detect-local-mode=InterfaceNamePrefix",
        "--pod-interface-name-prefix=cni",
        "--nodeport-addresses=primary,localhost",
    ];

    for flags in [&[][..], &others] {
        let proxy = lab.start(&[flags, &["--iptables-sync-period=100ms"]].concat());
        holds_for(Duration::from_millis(1500), "the periodic comparison finds no difference", || {
            let read_backs = proxy.metrics().sum("kubeproxy_sync_full_proxy_rules_duration_seconds_count");
            require(read_backs == 2.0, read_backs)
        });
    }
}

fn no_connection_fails_during_a_large_update(lab: &Lab<'_>) {
    let service = |number| Service::numbered(&format!("s{number}"), number, Tcp).in_families(&[V4]);
    let path = lab.folder.join("services.yaml");
    let publish = |count, change: &dyn Fn(Service) -> Service| {
        save(&path, &(1..=count).flat_map(|number| change(service(number)).objects()).collect::<Vec<_>>());
    };
    publish(600, &|it| it.to(&[&lab.a, &lab.b]));
    let proxy = Proxy::spawn(&lab.node1, &mut manifests_command(lab, &path));
    programs_ports(&proxy, 600);
    let sample = Target {
        addresses: (1..=300).step_by(7).flat_map(|it| service(it).cluster().addresses).collect(),
        protocol: Tcp,
    };

    // Every Service moves to a new chain, and half of them go.
    Traffic::survives(&lab.client, &sample, &[&lab.a, &lab.a2, &lab.b], || {
        publish(300, &|it| it.internal_local().to(&[&lab.a2, &lab.b]));
        lab.client.reaches(&service(600).cluster(), &[lab.elsewhere]);
        eventually("the old chains are gone", || {
            require(!both(lab, "-save -t nat").contains("FL-SVC-"), "they are there")
        });
        lab.client.reaches(&service(300).cluster(), &[&lab.a2]);
    });
}

fn a_held_lock_delays_but_loses_nothing(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).in_families(&[V4]).to(&[&lab.a]));
    let proxy = lab.start(&[]);
    let holder =
        Process::start("lock", lab.node1.command("flock").args(["--no-fork", "/run/xtables.lock", "sleep", "60"]));
    eventually("the lock is held", || {
        require(lab.node1.sh("flock -n /run/xtables.lock echo free || true").is_empty(), "free")
    });

    let web = lab.apply_endpoints(web.to(&[&lab.b]));
    proxy.logs("holding the xtables lock");
    lab.client.reaches(&web.cluster(), &[&lab.a]);
    drop(holder);
    lab.client.reaches(&web.cluster(), &[&lab.b]);
}

fn an_iptables_that_would_mangle_the_rules_is_refused(lab: &Lab<'_>) {
    let old = lab.folder.join("iptables-nft");
    lab.node1.sh(&format!("printf '#!/bin/sh\\necho \"iptables v1.8.7 (nf_tables)\"' > {old:?}; chmod +x {old:?}"));
    let mut command = manifests_command(lab, &lab.folder);
    command.args(["--proxy-mode=iptables", "--iptables-variant=nft"]).env("PATH", &lab.folder);
    let mut proxy = Proxy::spawn(&lab.node1, &mut command);
    assert_eq!(proxy.exit_status().code(), Some(1));
    proxy.logs("v1.8.7 (nf_tables) is too old");
}
