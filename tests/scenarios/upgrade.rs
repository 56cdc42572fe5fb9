//! The last release runs under traffic, and the current build takes its place. `make test-upgrade` builds the release
//! and runs these. They know no layout by name, so that a change of layout needs no change here.

mod builds;
mod footprint;
mod interface;
mod workload;

use std::time::Duration;

use self::builds::Build::{Current, Release};
use self::footprint::Footprint;
use self::interface::{flags_and_fields_keep_their_meaning, routes_metrics_and_reports_keep_their_names};
use self::workload::Workload;
use crate::catalogue::Scenario;
use crate::direct;
use crate::node::finish;
use crate::support::*;

scenarios! {
    a_stop_and_a_start_lose_nothing: needs_release(),
    a_kill_and_a_start_lose_nothing: needs_release(),
    a_successor_that_stood_by_loses_nothing: needs_release(),
    the_release_serves_what_asks_for_an_algorithm: needs_release(),
    the_release_is_sent_nothing_through_the_tunnel: needs_release().except(|it| !matches!(it.mode, Mode::Nftables | Mode::Ebpf), "the mode has no direct return"),
    routes_metrics_and_reports_keep_their_names: needs_release(),
    flags_and_fields_keep_their_meaning: needs_release().in_one_mode(),
}

impl Scenario {
    fn needs_release(self) -> Self {
        self.own_feature().except(|_| builds::release().is_none(), "it belongs to make test-upgrade")
    }
}

/// The kernel is compared with the plan this often, so that a difference that stays would show as repairs.
const OFTEN: &str = "--iptables-sync-period=1s";
const COUNTED: &str = "--service-metrics";

fn a_stop_and_a_start_lose_nothing(lab: &Lab<'_>) {
    upgrade(lab, &[OFTEN, COUNTED], |old, flags, change_services| {
        assert!(old.stop().success());
        change_services();
        Current.start(lab, flags)
    });
}

/// Without counters, which give the rules another form.
fn a_kill_and_a_start_lose_nothing(lab: &Lab<'_>) {
    upgrade(lab, &[OFTEN], |old, flags, change_services| {
        drop(old);
        change_services();
        Current.start(lab, flags)
    });
}

fn a_successor_that_stood_by_loses_nothing(lab: &Lab<'_>) {
    upgrade(lab, &[OFTEN, COUNTED], |old, flags, change_services| {
        let before = Footprint::without_frontends(lab);
        let new = Current.spawn(lab, flags);
        new.logs("standing by");
        holds_for(Duration::from_secs(1), "the successor leaves the release's rules alone", || {
            Footprint::without_frontends(lab).keeps(&before)
        });
        change_services();
        assert!(old.stop().success());
        builds::ready(lab, new)
    });
}

/// As a node does that is not upgraded yet, and one that is rolled back.
fn the_release_serves_what_asks_for_an_algorithm(lab: &Lab<'_>) {
    let backends = [&lab.a, &lab.b];
    let asking =
        |algorithm| lab.service(algorithm, Tcp).exposed().asking("algorithm", algorithm).asking("shares", "b=0");
    let services =
        ["hash", "least-connections"].map(|it| lab.apply(asking(it).to_endpoints(backends.map(Host::named_endpoint))));
    let reach =
        |node, backends: &[&Host]| services.iter().for_each(|it| lab.outside.reaches(&it.node_port(node), backends));
    let _newer = lab.start_on(&lab.node2, &[]);
    for (build, backends) in [(Release, &backends[..]), (Current, &backends[..1]), (Release, &backends[..])] {
        // Without a range, the release's relay would take the backends' port for its own.
        let proxy = build.start(lab, &["--proxy-port-range=61000-64999"]);
        reach(&lab.node1, backends);
        reach(&lab.node2, &[&lab.a]);
        assert!(proxy.stop().success());
    }
}

/// node1 has the backend, and is upgraded and rolled back. node2 is the ingress.
fn the_release_is_sent_nothing_through_the_tunnel(lab: &Lab<'_>) {
    let web = lab.apply(direct::direct(lab, Tcp).to(&[&lab.a]));
    let route =
        |it: &std::net::SocketAddr| format!("route add {} via {}\n", it.ip(), lab.node2.addresses[Family::of(it.ip())]);
    lab.outside.ip(&String::from_iter(web.balancer().addresses.iter().map(route)));
    let ingress = lab.start_on(&lab.node2, &[direct::FLAG]);
    let by_nat = (Release, &[][..], [0, 2], Seen::Masqueraded);
    for (build, flags, peers, seen) in [by_nat, (Current, &[direct::FLAG], [2, 0], Seen::Client), by_nat] {
        let proxy = build.start(lab, flags);
        direct::has_peers(&ingress, peers);
        lab.outside.forgets(&web.balancer()).reaches_as(&web.balancer(), &[&lab.a], seen);
        assert!(proxy.stop().success());
    }
}

/// `swap` gets the running release, the flags, and a change of Services to make on the way.
fn upgrade<'a>(lab: &'a Lab<'a>, flags: &[&str], swap: impl FnOnce(Proxy<'a>, &[&str], &dyn Fn()) -> Proxy<'a>) {
    let workload = Workload::apply(lab);
    // Taken first, so that a leftover shows even if --cleanup would overlook it too.
    let fresh = footprint_of_a_fresh_start(lab, flags, &workload);

    workload.go_back();
    let old = Release.start(lab, flags);
    workload.is_served();
    let held = workload.hold();

    let new = held.lasts_through(|| {
        let new = swap(old, flags, &|| workload.move_on());
        eventually("the node holds what a fresh start writes, and no more", || Footprint::of(lab).equals(&fresh));
        new
    });
    let held = held.was_kept();
    workload.is_served();
    is_at_rest(lab, &new);
    if flags.contains(&COUNTED) {
        workload.is_counted(&new);
    }
    held.follows_changes();
    assert_eq!(new.metrics().sum("fairlead_sync_failures_total"), 0.0);
}

/// Leaves the node without rules again.
fn footprint_of_a_fresh_start(lab: &Lab<'_>, flags: &[&str], workload: &Workload<'_>) -> Footprint {
    let proxy = Current.start(lab, flags);
    workload.is_served();
    let footprint = Footprint::of(lab);
    assert!(proxy.stop().success());
    let (status, text) = finish(Current.command(lab).arg("--cleanup"));
    assert_eq!(status, 0, "{text}");
    footprint
}

fn is_at_rest(lab: &Lab<'_>, proxy: &Proxy<'_>) {
    let writes = || (proxy.metrics().sum("fairlead_repairs_total"), nftables_generation(&lab.node1));
    let before = writes();
    holds_for(Duration::from_millis(2500), "nothing is repaired or written", || {
        std::thread::sleep(Duration::from_millis(500));
        let now = writes();
        require(now == before, (before, now))
    });
}
