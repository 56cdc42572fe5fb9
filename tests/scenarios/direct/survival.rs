//! Open connections, while nodes come and go.

use super::*;

scenarios! {
    connections_outlive_their_ingress: everywhere(),
    kube_proxy_loses_connections_with_their_ingress: in_one_mode(),
    connections_outlive_nodes_that_join_and_drain: everywhere(),
    connections_outlive_restarts: everywhere(),
    connections_outlive_a_lost_ingress_and_a_new_node_at_once: everywhere(),
    a_connection_whose_backend_is_gone_is_reset: everywhere(),
    a_node_that_is_cut_off_for_a_moment_keeps_its_connections: in_one_mode(),
}

const MANY: usize = 1000;

fn connections_outlive_their_ingress(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let web = lab.apply(direct(lab, Tcp).to(&[&lab.a, &lab.b, &fleet.c]));
    let _proxies = start(&fleet, &[&web]);
    let streams = open(&fleet, &web.balancer(), MANY);
    fleet.lose(&fleet.node4);
    all_live(&streams);

    // A FIN is the first packet that the next ingress sees, and conntrack makes nothing of it.
    fleet.route_through(&[&lab.node2]);
    streams.iter().for_each(|it| it.socket.shutdown(std::net::Shutdown::Write).unwrap());
    streams.iter().for_each(|it| assert_eq!((&it.socket).read(&mut [0]).ok(), Some(0), "{:?}", it.greeting));
}

/// The count to set beside the last story's. The router hashes anew, so flows of the other nodes move too.
fn kube_proxy_loses_connections_with_their_ingress(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let web = lab.apply(direct(lab, Tcp).to(&[&lab.a, &lab.b, &fleet.c]));
    let _proxies = fleet.start(Subject::kube_proxy(Mode::Nftables), &fleet.nodes(), &[]);
    fleet.customer.reaches_as(&web.balancer(), &[&lab.a, &lab.b, &fleet.c], Seen::Masqueraded);
    let streams = open(&fleet, &web.balancer(), MANY);
    all_live(&streams);
    fleet.lose(&fleet.node4);
    let fates = fates(&streams, Duration::from_secs(3));
    println!("kube-proxy, of {MANY} connections: {fates:?}");
    assert!(fates.reset + fates.silent > MANY / 5, "{fates:?}");
}

fn connections_outlive_nodes_that_join_and_drain(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let web = lab.apply(direct(lab, Tcp).to(&[&lab.a, &lab.b]));
    let proxies = start(&fleet, &[&web]);
    let mut streams = open(&fleet, &web.balancer(), 200);
    let web = in_use(&streams, || {
        let web = lab.apply_endpoints(web.to(&[&lab.a, &lab.b, &fleet.c, &fleet.d]));
        settle(&proxies, &[&web]);
        web
    });
    streams.extend(open(&fleet, &web.balancer(), 200));
    let web = in_use(&streams, || {
        let leaving = [&lab.a, &lab.b, &fleet.c].map(|it| it.endpoint().terminating());
        let web = lab.apply_endpoints(web.to_endpoints(leaving.into_iter().chain([fleet.d.endpoint()])));
        everywhere_says(&fleet, "node4: 100.0 %");
        web
    });
    fleet.customer.reaches_as(&web.balancer(), &[&fleet.d], Seen::Client);

    // The controller may move an endpoint from one slice to another, and delete it first.
    in_use(&streams, || {
        let [before, after] = [web.clone().to(&[&fleet.d]).slices(), web.slices_named("other")];
        before
            .iter()
            .zip(&after)
            .for_each(|(before, after)| [before, after].into_iter().for_each(|it| lab.api.apply(it)));
        std::thread::sleep(Duration::from_secs(1));
    });
}

fn connections_outlive_restarts(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let web = lab.apply(direct(lab, Tcp).to(&[&lab.a, &lab.b]));
    let proxies = start(&fleet, &[&web]);
    let streams = open(&fleet, &web.balancer(), 200);
    // Now a third of them need the search.
    let web = lab.apply_endpoints(web.to(&[&lab.a, &lab.b, &fleet.c]));
    settle(&proxies, &[&web]);
    let commits = fleet.nodes().map(nftables_generation);
    in_use(&streams, || {
        drop(proxies);
        fleet.customer.reaches_as(&web.balancer(), &[&lab.a, &lab.b, &fleet.c], Seen::Client);
        let proxies = start(&fleet, &[&web]);
        assert!(proxies.iter().all(|it| it.metrics().sum("fairlead_repairs_total") == 0.0));
    });
    assert_eq!(fleet.nodes().map(nftables_generation), commits, "a restart writes nothing");
}

fn connections_outlive_a_lost_ingress_and_a_new_node_at_once(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let web = lab.apply(direct(lab, Tcp).to(&[&lab.a, &lab.b]));
    fleet.route_through(&[&fleet.node4]);
    let proxies = fleet.start(lab.subject, &[&lab.node1, &lab.node2, &fleet.node4], &[FLAG]);
    settle(&proxies, &[&web]);
    let streams = open(&fleet, &web.balancer(), 400);
    let added = in_use(&streams, || {
        let added = fleet.start(lab.subject, &[&fleet.node3], &[FLAG]);
        let web = lab.apply_endpoints(web.clone().to(&[&lab.a, &lab.b, &fleet.c]));
        fleet.lose(&fleet.node4);
        [&proxies[..2], &added].into_iter().for_each(|it| settle(it, &[&web]));
        added
    });
    fleet.customer.reaches_as(&web.balancer(), &[&lab.a, &lab.b, &fleet.c], Seen::Client);
    drop(added);
}

fn a_connection_whose_backend_is_gone_is_reset(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let web = lab.apply(direct(lab, Tcp).to(&[&lab.a, &lab.b, &lab.b2, &fleet.c]));
    let proxies = start(&fleet, &[&web]);
    let streams = open(&fleet, &web.balancer(), 200);
    // One node keeps a backend, and another loses its last. Neither pod has time to say so.
    [&lab.b2, &fleet.c].iter().for_each(|pod| pod.ip("link set eth0 down"));
    let web = lab.apply_endpoints(web.to(&[&lab.a, &lab.b]));
    settle(&proxies, &[&web]);
    let (gone, kept): (Vec<_>, Vec<_>) =
        streams.into_iter().partition(|it| matches!(it.greeting.backend(), Some("b2" | "c")));
    // A client takes a reset only from the address that it dialled.
    assert_eq!(fates(&gone, Duration::from_secs(5)), Fates { reset: gone.len(), ..Fates::default() });
    all_live(&kept);
}

fn a_node_that_is_cut_off_for_a_moment_keeps_its_connections(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let web = lab.apply(direct(lab, Tcp).to(&[&lab.a, &lab.b, &fleet.c]));
    let proxies = start(&fleet, &[&web]);
    let streams = open(&fleet, &web.balancer(), 200);
    fleet.route_through(&[&fleet.node4]);
    // Only node4 loses sight of it, so the others have no doubt of their own.
    fleet.node3.nft(
        "table ip cut { chain in { type filter hook input priority 0; ip saddr 192.0.2.14 udp dport 6403 drop; }; }",
    );
    has_peers(&proxies[3], [4, 2]);
    assert_eq!(fates(&streams, Duration::from_secs(1)).reset, 0);
    fleet.node3.sh("nft delete table ip cut");
    settle(&proxies, &[&web]);
    all_live(&streams);
}
