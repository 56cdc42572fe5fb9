//! Shares, slow start and the least number of nearby backends, which every mode offers.

use super::*;
use crate::edge_support::start;

scenarios! {
    a_canary_gets_its_percentage: bridged(),
    shares_go_with_affinity_local_policies_and_terminating_pods,
    an_ejected_canary_leaves_its_share_to_the_others: except(is_not_ebpf, NOT_EBPF),
    a_new_backend_starts_slowly,
    a_slow_start_goes_with_affinity_and_the_local_policy: without_edge(),
    hints_that_leave_too_few_are_passed_over: without_edge(),
}

fn percent(counts: &Counts, prefix: &str) -> f64 {
    let of_those = counts.iter().filter(|(name, _)| name.starts_with(prefix)).map(|(_, count)| count).sum::<usize>();
    100.0 * of_those as f64 / counts.values().sum::<usize>() as f64
}

/// For each kind of client in each family, the percentage of its connections that those backends answer.
fn percents(lab: &Lab<'_>, service: &Service, prefix: &str, connections: usize) -> Vec<f64> {
    let of_client = |(client, target): (&Host, Target)| {
        Vec::from_iter(
            target.addresses.iter().map(|at| percent(&spread(client, *at, target.protocol, connections), prefix)),
        )
    };
    each_client(lab, service).into_iter().flat_map(of_client).collect()
}

/// Each may be off by five standard deviations of that many connections, and so may their mean.
#[track_caller]
fn get(lab: &Lab<'_>, service: &Service, prefix: &str, wanted: f64, connections: usize) {
    let found = percents(lab, service, prefix, connections);
    let is_near =
        |it: f64, count: usize| (it - wanted).abs() <= 5.0 * (wanted * (100.0 - wanted) / count as f64).sqrt();
    let mean = found.iter().sum::<f64>() / found.len() as f64;
    let all_are_near = found.iter().all(|it| is_near(*it, connections)) && is_near(mean, connections * found.len());
    assert!(all_are_near, "{prefix}* must get {wanted} %, and get {found:?}");
}

fn a_canary_gets_its_percentage(lab: &Lab<'_>) {
    let (stable, canaries) = (lab.replicas(&lab.a, 7), lab.replicas(&lab.b, 3));
    let web = lab.service("web", Tcp).exposed().asking("shares", "b-*=5");
    let web = lab.apply(web.to_endpoints([&stable[..1], &canaries].concat()));
    let proxy = start(lab, &["--service-metrics"]);
    // Five standard deviations of 12,000 are one point.
    get(lab, &web, "b-", 5.0, 2000);
    for scrape in 0..2 {
        assert_eq!(proxy.metrics().sum("fairlead_backend_connections_total"), 12_000.0, "scrape {scrape}");
    }
    explains(lab, &web, &["10.244.2.100:8080: 1.7 % (the pods b-* share 5 %)", "95.0 % (the other pods share 95 %)"]);

    let web = lab.apply(web.asking("shares", "b-*=40").to_endpoints([&stable, &canaries[..1]].concat()));
    lab.settle();
    get(lab, &web, "b-", 40.0, 300);
    crate::history::remembers(lab, &["lab/web"], &["the shares are now b-*=40"]);

    // A change of name alone is no non-update here.
    let web = lab.apply_endpoints(web.to_endpoints([stable[0].clone().named("b-9"), canaries[0].clone().named("a-9")]));
    lab.settle();
    get(lab, &web, "b-", 60.0, 300);
}

fn shares_go_with_affinity_local_policies_and_terminating_pods(lab: &Lab<'_>) {
    let all = [&lab.a, &lab.a2, &lab.b].map(Host::named_endpoint);
    let canary = |name| lab.service(name, Udp).exposed().asking("shares", "a2=80").to_endpoints(all.clone());
    let (local, sticky) =
        (lab.apply(canary("local").external_local().internal_local()), lab.apply(canary("sticky").sticky(600)));
    let _proxy = start(lab, &[]);
    get(lab, &local, "a2", 80.0, 100);
    lab.outside.reaches_as(&local.balancer(), &[&lab.a, &lab.a2], kept(lab));
    let local = lab.apply_endpoints(local.to_endpoints(all.map(Endpoint::terminating)));
    lab.settle();
    get(lab, &local, "a2", 80.0, 100);

    // The percentage is one of clients, who stay while their backend has any share.
    let clients = Family::ALL.map(|family| outside_clients(lab, family, 90)).concat();
    let pick = |client: &std::net::IpAddr| {
        let (source, address) = (Some((*client, 0).into()), sticky.balancer().addresses[Family::of(*client) as usize]);
        name_in(lab.outside.probe_with(source, address, Udp, std::time::Duration::from_secs(5)))
    };
    let picks = |shares| {
        lab.apply(sticky.clone().asking("shares", shares));
        lab.settle();
        Vec::from_iter(clients.iter().map(pick))
    };
    let first = picks("a2=80");
    assert!((64.0..96.0).contains(&percent(&count(first.clone()), "a2")), "{first:?}");
    assert_eq!(picks("a2=1"), first);
    assert!(first.iter().zip(picks("a2=0")).all(|(before, after)| (*before == "a2") == (*before != after)));
    explains(lab, &sticky, &["not 10.244.1.12:8080: its share is 0 %"]);
}

fn an_ejected_canary_leaves_its_share_to_the_others(lab: &Lab<'_>) {
    let web =
        lab.service("web", Tcp).in_families(&[V4]).asking("shares", "b=50").asking("avoid-failing-backends", "true");
    let web = lab.apply(web.to_endpoints([&lab.a, &lab.a2, &lab.b].map(Host::named_endpoint)));
    let proxy = lab.start(&[]);
    lab.client.reaches(&web.cluster(), &[&lab.a, &lab.a2, &lab.b]);
    crate::ejection::fail(&lab.b, "reject with tcp reset");
    crate::ejection::connect_until(&proxy, &lab.client, &web, 1.0);
    lab.client.reaches(&web.cluster(), &[&lab.a, &lab.a2]);
    explains(lab, &web, &["10.244.1.11:8080: 50.0 % (the other pods share 100 %)", "10.244.2.21:8080: ejected"]);
}

fn a_new_backend_starts_slowly(lab: &Lab<'_>) {
    let slow = |name, time| lab.apply(lab.service(name, Tcp).exposed().asking("slow-start", time).to(&[&lab.a]));
    let (long, short) = (slow("long", "1h"), slow("short", "3s"));
    let proxy = start(lab, &[]);
    let [long, short] = [long, short].map(|it| lab.apply_endpoints(it.to(&[&lab.a, &lab.b])));
    explains(lab, &long, &["10.244.2.21:8080: 9.1 % (slow start, at 10 % of its weight)"]);
    get(lab, &long, "b", 100.0 / 11.0, 300);

    // Nothing but the time has changed.
    explains(lab, &short, &["    to 10.244.1.11:8080 10.244.2.21:8080\n"]);
    get(lab, &short, "b", 50.0, 200);
    drop(proxy);
    let _proxy = start(lab, &[]);
    get(lab, &long, "b", 50.0, 200);
}

fn a_slow_start_goes_with_affinity_and_the_local_policy(lab: &Lab<'_>) {
    let web = lab.service("web", Tcp).exposed().external_local().sticky(600).asking("slow-start", "1h");
    let (web, _proxy) = (lab.apply(web.to(&[&lab.a, &lab.b])), start(lab, &[]));
    lab.apply_endpoints(web.clone().to(&[&lab.a, &lab.a2, &lab.b]));
    lab.settle();
    let clients = Family::ALL.map(|family| outside_clients(lab, family, 90)).concat();
    let pick = |client: &std::net::IpAddr| {
        let address = web.balancer().addresses[Family::of(*client) as usize];
        name_in(Stream::connect(lab.outside.client_socket(Some((*client, 0).into()), address, Tcp), address).greeting)
    };
    let first = Vec::from_iter(clients.iter().map(pick));
    let counts = count(first.clone());
    assert!((0.5..20.0).contains(&percent(&counts, "a2")) && percent(&counts, "b") == 0.0, "{counts:?}");

    // Its full weight takes no client from another.
    lab.apply(web.clone().to(&[&lab.a, &lab.a2, &lab.b]).asking("slow-start", "0s"));
    lab.settle();
    assert_eq!(Vec::from_iter(clients.iter().map(pick)), first);
}

fn hints_that_leave_too_few_are_passed_over(lab: &Lab<'_>) {
    let hinted = |hosts: &[&Host]| {
        Vec::from_iter(hosts.iter().map(|host| host.endpoint().for_zone(&host.node.unwrap().replace("node", "zone-"))))
    };
    let web = lab.apply(
        lab.service("web", Tcp).exposed().asking("min-nearby-backends", "2").to_endpoints(hinted(&[&lab.a, &lab.b])),
    );
    let _proxy = start(lab, &[]);
    each_client(lab, &web).iter().for_each(|(client, target)| client.reaches(target, &[&lab.a, &lab.b]));
    explains(lab, &web, &["hints are passed over"]);
    lab.apply_endpoints(web.clone().to_endpoints(hinted(&[&lab.a, &lab.a2, &lab.b])));
    each_client(lab, &web).iter().for_each(|(client, target)| client.reaches(target, &[&lab.a, &lab.a2]));

    // It does not widen a Local policy.
    let local = lab.service("local", Tcp).internal_local().asking("min-nearby-backends", "2");
    let local = lab.apply(local.to_endpoints(hinted(&[&lab.a, &lab.b])));
    lab.client.reaches(&local.cluster(), &[&lab.a]);
}
