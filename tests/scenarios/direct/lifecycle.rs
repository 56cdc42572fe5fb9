//! The tunnel's devices, routes and rules: their repair, and their removal.

use super::*;
use crate::node::fairlead;

scenarios! {
    drift_in_the_tunnel_is_repaired: everywhere().without_edge(),
    nft_lists_the_rules_and_loads_that_listing: in_one_mode(),
    the_tunnel_goes_with_a_cleanup_another_mode_or_the_flag: without_edge(),
    other_nodes_cost_nothing_without_the_flag_and_no_write_with_it: in_one_mode(),
}

fn drift_in_the_tunnel_is_repaired(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let web = lab.apply(direct(lab, Tcp).to(&[&lab.a, &lab.b]));
    fleet.route_through(&[&lab.node1, &lab.node2]);
    let proxies = fleet.start(lab.subject, &[&lab.node1, &lab.node2], &[FLAG]);
    settle(&proxies, &[&web]);
    let streams = open(&fleet, &web.balancer(), 40);
    let state = || {
        lab.node1.sh(
            "{ for it in 0 1; do ip -oneline -details link show fairlead$it; ip -brief address show fairlead$it
                ip neighbour show dev fairlead$it; bridge fdb show dev fairlead$it; sysctl net.ipv4.conf.fairlead$it.rp_filter
                for v in 4 6; do ip -$v rule show oif fairlead$it; ip -$v route show table 640300$it; done
            done; nft list table netdev fairlead-tunnel; for it in ip ip6; do nft list table $it fairlead-tunnel; nft list set $it fairlead direct-nodes; nft list map $it fairlead direct-first; done
            } 2>&1 | tr , '\\n' | tr -d ' \\t{}' | sed s/elements=// | sort",
        )
    };
    let before = state();
    let damages = [
        "ip link delete fairlead0",
        "ip link set fairlead1 down mtu 1000 address 02:00:00:00:00:99; sysctl -w net.ipv4.conf.fairlead0.rp_filter=1",
        "ip address flush dev fairlead1; ip -6 rule delete oif fairlead0; ip route flush table 6403000",
        "ip rule delete oif fairlead1; ip -6 route flush table 6403001; ip neighbour flush dev fairlead0 nud permanent",
        "bridge fdb show dev fairlead0 | while read mac _; do bridge fdb replace $mac dev fairlead0 dst 192.0.2.13; done",
        "nft flush chain netdev fairlead-tunnel fairlead1",
        "nft delete table ip6 fairlead-tunnel",
        "nft 'flush map ip fairlead direct-first; add element ip6 fairlead direct-nodes { 2001:db8::100 }'",
    ];
    for damage in damages {
        let repairs = proxies[0].metrics().sum("fairlead_repairs_total");
        lab.node1.sh(damage);
        proxies[0].counts("fairlead_repairs_total", repairs + 1.0);
        eventually(&format!("{damage} is undone"), || require(state() == before, "it differs"));
    }
    all_live(&streams);
    says(&lab.node1, &["history"], &["another program changed the tunnel; repaired (the device fairlead0"]);
    let repairs = proxies[0].metrics().sum("fairlead_repairs_total");
    holds_for(Duration::from_millis(1500), "nothing more is repaired", || {
        require(proxies[0].metrics().sum("fairlead_repairs_total") == repairs, proxies[0].log())
    });
}

fn nft_lists_the_rules_and_loads_that_listing(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let afar = Endpoint { fields: json!({"conditions": {"ready": true}}), ..fleet.d.endpoint() };
    let web = lab.apply(direct(lab, Tcp).to(&[&lab.a, &lab.b, &fleet.c]));
    let dns = lab.apply(direct(lab, Udp).sticky(600).to_endpoints([lab.b.endpoint(), afar]));
    let mut proxies = start(&fleet, &[&web, &dns]);
    let streams = open(&fleet, &web.balancer(), 40);
    drop(proxies.remove(1));
    // A firewall service loads its saved rules at boot, before there is a device.
    lab.node2.sh("nft list ruleset > /run/saved; unshare --net nft -f /run/saved; (echo flush ruleset; cat /run/saved) | nft -f -");
    fleet.route_through(&[&lab.node2]);
    all_live(&streams);
    spreads(&fleet, &dns.balancer(), &[("b", true, 50), ("d", false, 50)]);
    fleet.router().ip("route change 172.20.0.0/16 via 172.21.0.1 mtu lock 1280\nroute change fd00:20::/64 via fd00:21::1 mtu lock 1280");
    streams.into_iter().for_each(|stream| stream.echoes(20_000));

    let path = lab.folder.join("services.yaml");
    save(&path, &[web.objects(), dns.objects(), fleet.nodes().map(|it| lab.node_object(it)).into()].concat());
    let flags = format!("--proxy-mode=nftables {FLAG} --hostname-override=node2 --manifests {path:?}");
    let rendered = lab.node2.sh(&format!(
        "{:?} render {flags} > /run/rendered || true; unshare --net sh -ec 'nft -f /run/rendered; nft list ruleset'",
        program("fairlead")
    ));
    assert!(rendered.contains("dup to") && rendered.contains("192.0.2.13"), "{rendered}");
}

fn traces(node: &Host) -> Vec<String> {
    let all =
        node.sh("ip link; for v in 4 6; do ip -$v rule; ip -$v route show table all; done; nft --terse list ruleset");
    all.lines()
        .filter(|it| {
            ["fairlead0", "fairlead1", "640300", "direct-", "fairlead-tunnel"].iter().any(|word| it.contains(word))
        })
        .map(Into::into)
        .collect()
}

fn the_tunnel_goes_with_a_cleanup_another_mode_or_the_flag(lab: &Lab<'_>) {
    let web = lab.apply(direct(lab, Tcp).sticky(600).to(&[&lab.a, &lab.a2]));
    let leave_one = || {
        lab.start(&[FLAG]).counts("fairlead_direct_return_ready", 1.0);
        assert!(traces(&lab.node1).iter().any(|it| it.contains("lookup 6403001")));
    };
    let is_gone =
        || eventually("nothing of the tunnel is left", || require(traces(&lab.node1).is_empty(), traces(&lab.node1)));
    leave_one();
    let remembered = || lab.node1.sh("nft list map ip fairlead affinity").contains("192.0.2.100");
    Stream::open(&lab.outside, web.balancer().addresses[0]);
    for flags in [&[][..], &[FLAG, "--proxy-mode=iptables"]] {
        let proxy = lab.start(flags);
        is_gone();
        assert!(!flags.is_empty() || remembered(), "the table is changed in place");
        assert_eq!(proxy.metrics().sum("fairlead_sync_failures_total"), 0.0);
        drop(proxy);
        leave_one();
    }
    assert_eq!(fairlead(lab, &["--cleanup"]).0, 0);
    is_gone();
}

fn other_nodes_cost_nothing_without_the_flag_and_no_write_with_it(lab: &Lab<'_>) {
    lab.apply(direct(lab, Tcp).to(&[&lab.a]));
    for (flags, seen) in [(&[][..], 0.0), (&[FLAG], 20.0)] {
        let proxy = lab.start(flags);
        proxy.counts("fairlead_direct_return_ready", flags.len() as f64);
        let skipped = || proxy.metrics().sum("fairlead_skipped_updates_total");
        let (before, commits) = (skipped(), nftables_generation(&lab.node1));
        for (node, round) in (0..20).map(|round| (&lab.node2, round)).chain([(&lab.node1, 0)]) {
            let mut object = lab.node_object(node);
            object["status"]["nodeInfo"] = json!({"bootID": format!("{seen} {round}")});
            lab.api.apply(&object);
        }
        // The node's own came last, in the same watch. The lab writes each in up to two steps.
        proxy.counts("fairlead_skipped_updates_total", before + seen + 1.0);
        assert!(skipped() <= before + 2.0 * (seen + 1.0), "{} updates", skipped() - before);
        assert_eq!(nftables_generation(&lab.node1), commits);
    }
}
