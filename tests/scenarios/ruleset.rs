//! The nftables table itself.

use std::time::{Duration, Instant};

use crate::support::*;

scenarios! {
    nft_lists_the_table_and_loads_that_listing: nftables_only().own_feature(),
    chains_do_not_grow_with_services: nftables_only().own_feature(),
    a_full_affinity_map_still_serves: nftables_only().own_feature(),
    a_table_of_another_layout_is_replaced: nftables_only().own_feature(),
    no_packet_is_lost_while_maps_are_declared_anew: nftables_only().own_feature(),
    no_packet_is_lost_while_a_frontend_moves_between_sets: nftables_only().own_feature(),
    other_tables_are_left_alone_and_cost_nothing: nftables_only().own_feature(),
}

fn nft_lists_the_table_and_loads_that_listing(lab: &Lab<'_>) {
    let ranges =
        json!({"loadBalancerSourceRanges": ["192.0.2.96/28", "192.0.2.1/32", "2001:db8::100/128", "fd00:20::/64"]});
    let plain =
        lab.apply(lab.service("plain", Udp).exposed().external_local().with(ranges).to(&[&lab.a, &lab.b, &lab.b2]));
    let sticky = lab.apply(lab.service("sticky", Tcp).exposed().external_local().sticky(600).to(&[&lab.a, &lab.b]));
    let empty = lab.apply(lab.service("empty", Tcp).exposed());
    for flags in [
        &[][..],
        &["--nodeport-addresses=all", "--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=cni"],
    ] {
        let proxy = lab.start(flags);
        lab.outside.reaches(&sticky.balancer(), &[&lab.a]);
        drop(proxy);

        lab.node1.sh("nft list ruleset > /run/saved; nft flush ruleset; nft -f /run/saved");
        lab.outside.reaches_as(&plain.balancer(), &[&lab.a], Seen::Client);
        lab.client.is_dropped(&plain.balancer());
        lab.client.reaches(&plain.node_port(&lab.node1), &[&lab.a, &lab.b, &lab.b2]);
        lab.outside.reaches_as(&sticky.node_port(&lab.node1), &[&lab.a], Seen::Client);
        lab.client.is_refused(&empty.cluster());
    }
}

fn chains_do_not_grow_with_services(lab: &Lab<'_>) {
    let service =
        |number| Service::numbered(&format!("s{number}"), number, Tcp).sticky(600).to(&[&lab.a, &lab.a2, &lab.b]);
    let containers = || lab.node1.sh("nft --terse list ruleset | grep -cE '^\\s(chain|set|map) '");
    let path = lab.folder.join("services.yaml");
    save(&path, &service(1).objects());
    let proxy = start_on_manifests(lab, &path);
    let with_one = containers();

    save(&path, &(1..=2000).flat_map(|number| service(number).objects()).collect::<Vec<_>>());
    programs_ports(&proxy, 4000);
    assert_eq!(containers(), with_one);
    for address in [1, 1000, 2000].into_iter().flat_map(|number| service(number).cluster().addresses) {
        let answers: Vec<_> = (0..10).map(|_| Stream::open(&lab.client, address).greeting).collect();
        assert!(answers.iter().all(|answer| *answer == answers[0]), "{answers:?}");
    }
    assert_eq!(proxy.metrics().sum("fairlead_sync_failures_total"), 0.0);
}

fn a_full_affinity_map_still_serves(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).in_families(&[V4]).sticky(600).to(&[&lab.a, &lab.b]));
    drop(lab.start(&[]));
    lab.node1.sh(
        "nft list table ip fairlead | sed 's/size 262144/size 1/' > /run/saved; nft delete table ip fairlead; nft -f /run/saved
         nft add element ip fairlead affinity '{ 0.0.0.1 . 0.0.0.1 : 0.0.0.1 }'",
    );
    lab.client.reaches_as(&web.cluster(), &[&lab.a, &lab.b], Seen::Client);
}

fn a_table_of_another_layout_is_replaced(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    lab.node1.nft("table ip fairlead { set affinity { type mark; }; chain layout-99 { }; chain old { type nat hook prerouting priority -150; drop; }; }");

    let _proxy = lab.start(&[]);
    lab.client.reaches(&web.cluster(), &[&lab.a]);
    assert!(!lab.node1.sh("nft list ruleset").contains("layout-99"));
}

fn other_tables_are_left_alone_and_cost_nothing(lab: &Lab<'_>) {
    lab.node1.nft("table ip other { set s { type ipv4_addr; elements = { 203.0.113.1 }; }; chain services { }; }");
    let before = lab.node1.sh("nft list table ip other");
    let proxy = lab.start(&[]);
    let read_backs = || proxy.metrics().sum("fairlead_read_back_duration_seconds_count");
    let at_start = read_backs();

    lab.node1.sh("nft add chain ip other more; nft delete chain ip other more");
    holds_for(Duration::from_millis(600), "nothing is read back", || require(read_backs() == at_start, read_backs()));
    assert_eq!(lab.node1.sh("nft list table ip other"), before);
}

/// Sends datagrams to a Service without a pause while `work` runs. Each must be translated for `lab.b`.
fn every_packet_is_translated(lab: &Lab<'_>, service: &Service, work: impl FnOnce() + Send) {
    // A datagram that is dropped leaves no flow, so each one passes the rules, and the sender is nearly always in them.
    let (v4, v6, targets) = (lab.b.addresses[V4], lab.b.addresses[V6], service.cluster().addresses);
    lab.node1.nft(&format!(
        "table inet tally {{\n counter translated {{}}\n chain out {{\n type filter hook postrouting priority 0\n \
         ip daddr {v4} ct status dnat counter name translated drop\n \
         ip6 daddr {v6} ct status dnat counter name translated drop\n }}\n}}"
    ));
    let sockets = Vec::from_iter(targets.iter().map(|at| (lab.node1.client_socket(None, *at, Udp), (*at).into())));
    let (mut sent, deadline) = (0, Instant::now() + stretched(Duration::from_secs(60)));
    std::thread::scope(|scope| {
        let work = scope.spawn(work);
        while !work.is_finished() && Instant::now() < deadline {
            sockets.iter().for_each(|(socket, target)| _ = socket.send_to(b"?", target));
            sent += sockets.len();
        }
    });
    let counted = lab.node1.sh("nft list counter inet tally translated");
    assert!(counted.contains(&format!("packets {sent} ")), "{sent} were sent: {counted}");
}

fn no_packet_is_lost_while_a_frontend_moves_between_sets(lab: &Lab<'_>) {
    let (dns, path) = (lab.service("dns", Udp).to(&[&lab.b]), lab.folder.join("services.yaml"));
    // Each slice names another port of the one backend.
    let publish = |backends: u16| {
        let slices = |index: u16| Service { target_port: 9000 + index, ..dns.clone() }.slices_named(&index.to_string());
        save(&path, &Vec::from_iter((0..backends).flat_map(slices).chain([dns.object.clone()])));
    };
    let steps = [(5, "plain8"), (1, "plain1"), (129, "address"), (2, "plain2")];
    let is_in = |set: &str| {
        let (kind, address) = (if set == "address" { "map" } else { "set" }, dns.cluster_ips()[V4].to_string());
        let listing = || lab.node1.sh(&format!("nft list {kind} ip fairlead {set}-frontends || true"));
        eventually(&format!("the frontend is in {set}"), || require(listing().contains(&address), listing()));
    };
    publish(2);
    drop(start_on_manifests(lab, &path));
    every_packet_is_translated(lab, &dns, || {
        for (backends, set) in steps {
            publish(backends);
            assert!(start_on_manifests(lab, &path).stop().success());
            is_in(set);
        }
        let _proxy = start_on_manifests(lab, &path);
        for (backends, set) in steps.repeat(12) {
            publish(backends);
            is_in(set);
        }
    });
    assert!(!lab.node1.sh("nft list map ip fairlead address-frontends").contains("elements"));
}

/// Each change of `--service-metrics` does that, as an upgrade from the first layout does.
fn no_packet_is_lost_while_maps_are_declared_anew(lab: &Lab<'_>) {
    let dns = lab.apply(lab.service("dns", Udp).to(&[&lab.b]));
    drop(lab.start(&[]));
    every_packet_is_translated(lab, &dns, || {
        for flags in [&["--service-metrics"][..], &[]].into_iter().cycle().take(16) {
            assert!(lab.start(flags).stop().success());
        }
    });

    // An agent that was killed meanwhile leaves a copy, which is no reason to replace the table.
    let outline = || lab.node1.sh("nft --handle --terse list table ip fairlead | grep -E '^table|-copy'");
    let before = outline();
    lab.node1.nft("add set ip fairlead address-frontends-copy { type ipv4_addr; }");
    assert_ne!(outline(), before);
    let _proxy = lab.start(&[]);
    assert_eq!(outline(), before);
}
