//! Backends that fail before the API knows.

use std::time::Duration;

use crate::node::*;
use crate::support::*;

scenarios! {
    a_failing_backend_is_taken_out_and_put_back: except(is_not_ebpf, NOT_EBPF),
    a_client_that_a_policy_blocks_ejects_nothing: except(is_not_ebpf, NOT_EBPF),
    at_most_half_of_the_backends_are_out: except(is_not_ebpf, NOT_EBPF),
}

const EJECTED: &str = "fairlead_ejected_backends";

fn watched(lab: &Lab<'_>, backends: &[&Host]) -> Service {
    lab.apply(
        lab.service("web", Tcp).in_families(&[V4]).exposed().asking("avoid-failing-backends", "true").to(backends),
    )
}

pub fn fail(backend: &Host, verdict: &str) {
    backend.nft(&format!(
        "table ip fault {{ chain in {{ type filter hook input priority 0; tcp dport 8080 {verdict}; }}; }}"
    ));
}

/// Keeps connecting until this many backends are out.
#[track_caller]
pub fn connect_until(proxy: &Proxy<'_>, client: &Host, service: &Service, ejected: f64) {
    eventually(&format!("{ejected} backends are out"), || {
        client.probe(service.cluster().addresses[0], Tcp);
        require(proxy.metrics().sum(EJECTED) == ejected, proxy.log())
    });
}

fn a_failing_backend_is_taken_out_and_put_back(lab: &Lab<'_>) {
    let (web, plain) = (watched(lab, &[&lab.a, &lab.b]), lab.apply(lab.service("plain", Tcp).to(&[&lab.a, &lab.b])));
    let proxy = lab.start(&[]);
    for (round, verdict) in [(1.0, "drop"), (2.0, "reject with tcp reset")] {
        lab.client.reaches(&web.cluster(), &[&lab.a, &lab.b]);
        fail(&lab.b, verdict);
        connect_until(&proxy, &lab.client, &web, 1.0);
        lab.client.reaches(&web.cluster(), &[&lab.a]);
        lab.outside.reaches(&web.node_port(&lab.node1), &[&lab.a]);
        assert_eq!(proxy.metrics().sum("fairlead_backend_ejections_total"), round);
        assert!(fairlead(lab, &["explain", "lab/web"]).1.contains("not 10.244.2.21:8080: ejected"));
        crate::history::remembers(lab, &["lab/web"], &["Ejection", "10.244.2.21:8080 on node2 was ejected"]);
        assert!(fairlead(lab, &["services", "lab/plain"]).1.contains("10.244.2.21:8080"));
        lab.b.sh("nft delete table ip fault");
        lab.client.reaches(&web.cluster(), &[&lab.a, &lab.b]);
    }
    lab.client.reaches(&plain.cluster(), &[&lab.a, &lab.b]);
    proxy.logs("the backend fails");
    proxy.logs("gets connections again");
}

fn a_client_that_a_policy_blocks_ejects_nothing(lab: &Lab<'_>) {
    let web = watched(lab, &[&lab.a, &lab.b]);
    let proxy = lab.start(&[]);
    lab.client.reaches(&web.cluster(), &[&lab.a, &lab.b]);
    // The policy shuts out the node's probes too.
    fail(&lab.b, &format!("ip saddr != {} drop", lab.a2.addresses[V4]));
    lab.a2.reaches(&web.cluster(), &[&lab.a, &lab.b]);
    holds_for(Duration::from_secs(4), "nothing is ejected", || {
        lab.client.probe(web.cluster().addresses[0], Tcp);
        require(proxy.metrics().sum("fairlead_backend_ejections_total") == 0.0, proxy.log())
    });
    // Once it fails for the other client too, it goes.
    fail(&lab.b, "drop");
    connect_until(&proxy, &lab.a2, &web, 1.0);
}

fn at_most_half_of_the_backends_are_out(lab: &Lab<'_>) {
    let backends = [&lab.a, &lab.a2, &lab.b, &lab.b2];
    let web = watched(lab, &backends);
    let proxy = lab.start(&[]);
    lab.client.reaches(&web.cluster(), &backends);
    backends.iter().for_each(|backend| fail(backend, "reject with tcp reset"));
    connect_until(&proxy, &lab.client, &web, 2.0);
    holds_for(Duration::from_secs(2), "no more are ejected", || {
        lab.client.probe(web.cluster().addresses[0], Tcp);
        require(proxy.metrics().sum(EJECTED) == 2.0, proxy.log())
    });
}
