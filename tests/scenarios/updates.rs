//! Changes, non-changes, restarts and repairs.

use std::time::Duration;

use crate::support::*;

scenarios! {
    non_updates_write_nothing_and_sweep_nothing: own_feature(),
    no_connection_fails_while_endpoints_churn,
    a_restart_drops_nothing: not_relayed("a relay's connections end with its process"),
    the_rules_serve_through_an_api_outage_and_catch_up: in_one_mode(),
    a_second_instance_stands_by_and_takes_over: own_feature(),
    flushed_rules_are_repaired: differs("kube-proxy waits for a later sync"),
    the_older_service_wins_a_contested_address: differs("kube-proxy has no rule for it"),
    an_external_ip_cannot_take_a_cluster_ip: differs("kube-proxy has no rule for it"),
}

const SKIPPED: &str = "fairlead_skipped_updates_total";
const SYNCS: &str = "kubeproxy_sync_proxy_rules_duration_seconds_count";
const UDP_SWEEPS: &str = "fairlead_conntrack_sweeps_total{ip_family=\"IPv4\",protocol=\"udp\"}";

fn non_updates_write_nothing_and_sweep_nothing(lab: &Lab<'_>) {
    let mut dns = lab.apply(lab.service("dns", Udp).in_families(&[V4]).exposed().to(&[&lab.a, &lab.b]));
    let proxy = lab.start(&["-v=4"]);
    proxy.counts(UDP_SWEEPS, 1.0);
    let activity = || (nftables_generation(&lab.node1), proxy.metrics().sum(SYNCS), proxy.metrics().sum(UDP_SWEEPS));
    let before = activity();

    let edits: [fn(&mut Service); 5] = [
        |it| it.endpoints[0].fields["targetRef"] = json!({"kind": "Pod", "name": "a", "resourceVersion": "1"}),
        |it| it.endpoints[0].fields["targetRef"]["resourceVersion"] = json!("2"),
        |it| it.endpoints.reverse(),
        |it| it.object["metadata"]["labels"] = json!({"team": "blue"}),
        |it| {
            it.endpoints.push(
                Endpoint { addresses: PerFamily::from_fn(|_| ip("10.244.1.99")), ..it.endpoints[0].clone() }.unready(),
            )
        },
    ];
    for edit in edits {
        let skipped = proxy.metrics().sum(SKIPPED);
        edit(&mut dns);
        dns = lab.apply(dns);
        proxy.counts(SKIPPED, skipped + 1.0);
    }
    assert_eq!(activity(), before);

    lab.apply_endpoints(dns.to(&[&lab.a]));
    proxy.counts(SYNCS, before.1 + 1.0);
    // A relay moves its own sessions.
    if lab.subject.mode != Mode::Userspace {
        proxy.counts(UDP_SWEEPS, before.2 + 1.0);
    }
}

fn no_connection_fails_while_endpoints_churn(lab: &Lab<'_>) {
    let backends = [&lab.a, &lab.a2, &lab.b, &lab.b2, &lab.node2];
    let mut web = lab.apply(lab.service("web", Tcp).to(&backends));
    let _proxy = lab.start(&[]);
    let mut random = fastrand::Rng::with_seed(3);

    Traffic::survives(&lab.client, &web.cluster(), &backends, || {
        for _ in 0..60 {
            let count = random.usize(1..=backends.len());
            web = lab.apply_endpoints(web.clone().to(&random.choose_multiple(backends, count)));
        }
        let web = lab.apply_endpoints(web.to(&[&lab.a2, &lab.b]));
        lab.client.reaches(&web.cluster(), &[&lab.a2, &lab.b]);
    });
}

fn a_restart_drops_nothing(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a, &lab.b]));
    let proxy = lab.start(&[]);
    let stream = Stream::open(&lab.client, web.cluster().addresses[0]);

    Traffic::survives(&lab.client, &web.cluster(), &[&lab.a, &lab.b], || {
        assert!(proxy.stop().success() || !lab.subject.is_fairlead());
        drop(lab.start(&[]));
        drop(lab.start(&[]));
    });
    stream.is_alive();
}

fn the_rules_serve_through_an_api_outage_and_catch_up(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).exposed().to(&[&lab.a]));
    let (_first, second) = (lab.start(&[]), lab.start_on(&lab.node2, &[]));

    // node1's proxy lives through the outage. node2's starts in it, and must not prune against an empty view.
    let _second = lab.api.during_outage(|| {
        drop(second);
        let second = lab.spawn(&lab.node2, &[&Lab::cluster_cidr_flag()]);
        holds_for(Duration::from_secs(1), "the old rules serve", || {
            [&lab.client, &lab.b].iter().for_each(|client| client.reaches(&web.cluster(), &[&lab.a]));
            Ok(())
        });
        second
    });

    let web = lab.apply_endpoints(web.to(&[&lab.a2]));
    for client in [&lab.client, &lab.b] {
        eventually_within(Duration::from_secs(90), "the proxy catches up", || {
            let outcome = client.probe(web.cluster().addresses[0], Tcp);
            require(outcome.backend() == Some("a2"), &outcome)
        });
    }
}

fn a_second_instance_stands_by_and_takes_over(lab: &Lab<'_>) {
    let first = lab.start(&[]);
    let second = lab.spawn(&lab.node1, &["--masquerade-all"]);
    second.logs("standing by");
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    lab.client.reaches_as(&web.cluster(), &[&lab.a], kept(lab));
    assert!(!second.log().contains("the rules are in place"));

    drop(first);
    second.logs("the rules are in place");
    lab.client.reaches_as(&web.cluster(), &[&lab.a], Seen::Masqueraded);
}

fn flushed_rules_are_repaired(lab: &Lab<'_>) {
    let dns = lab.apply(lab.service("dns", Udp).exposed().to(&[&lab.a]));
    // No periodic comparison comes to help.
    let proxy = lab.start(&["--iptables-sync-period=5m"]);
    let flow = PinnedUdp::open(&lab.client, &dns.external());
    let cluster_ip = dns.cluster_ips()[V4];
    let damage = match lab.subject.mode {
        Mode::Iptables(variant) => {
            ["-F", "-D PREROUTING 1", "-F FL-SERVICES"].map(|it| format!("iptables-{} -t nat {it}", variant.name()))
        }
        _ => [
            "nft flush ruleset".into(),
            format!("nft delete element ip fairlead {} '{{ {cluster_ip} . udp . 80 }}'", home_of_one_backend(lab)[1]),
            "nft flush chain ip fairlead services".into(),
        ],
    };
    for (repairs, damage) in (1..).zip(damage) {
        lab.node1.sh(&format!("{damage}; conntrack -F"));
        flow.tell();
        proxy.counts("fairlead_repairs_total{ip_family=\"IPv4\"}", repairs.into());
        lab.client.reaches(&dns.cluster(), &[&lab.a]);
        flow.reaches(&lab.a);
    }
}

fn the_older_service_wins_a_contested_address(lab: &Lab<'_>) {
    let older = lab.apply(lab.service("z-older", Tcp).exposed().to(&[&lab.a]));
    // Creation times count in whole seconds.
    std::thread::sleep(Duration::from_millis(1100));
    let claim = json!({"externalIPs": older.object["spec"]["externalIPs"]});
    let newer = lab.apply(lab.service("a-newer", Tcp).with(claim).to(&[&lab.b]));
    let _proxies = (lab.start(&[]), lab.start_on(&lab.node2, &[]));

    for client in [&lab.client, &lab.b2] {
        client.reaches(&older.external(), &[&lab.a]);
        client.reaches(&newer.cluster(), &[&lab.b]);
    }
    assert!(lab.event(&newer, "AddressConflict").contains("lab/z-older"));

    lab.api.delete(&older.object);
    lab.client.reaches(&older.external(), &[&lab.b]);
}

fn an_external_ip_cannot_take_a_cluster_ip(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let owner = lab.service("owner", Tcp).to(&[&lab.a]);
    let claim = json!({"externalIPs": owner.object["spec"]["clusterIPs"]});
    let squatter = lab.apply(lab.service("early-squatter", Tcp).with(claim).to(&[&lab.b]));
    lab.client.reaches(&owner.cluster(), &[&lab.b]);

    let owner = lab.apply(owner);
    lab.client.reaches(&owner.cluster(), &[&lab.a]);
    assert!(lab.event(&squatter, "AddressConflict").contains("lab/owner"));
}
