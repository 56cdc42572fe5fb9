//! The kernel, the edge path and the relay must each come to the backend that the model's pinned hash gives.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::Range;

use model::List;

use super::*;
use crate::edge_support::{flows, start};
use crate::generated::model_of;

scenarios! {
    a_flow_gets_the_same_backend_everywhere: bridged().needs_algorithms(),
    a_default_hash_takes_no_table: bridged().needs_algorithms(),
    a_client_gets_one_pod_on_every_port: bridged().needs_algorithms(),
    a_hash_goes_with_affinity_local_policies_and_terminating_pods: needs_algorithms(),
    the_largest_table_is_kept_through_a_restart_and_repaired: nftables_only(),
}

/// Ten, on both nodes.
fn replicas(lab: &Lab<'_>) -> Vec<Endpoint> {
    [lab.replicas(&lab.a, 3), lab.replicas(&lab.b, 7)].concat()
}

#[track_caller]
fn pick(client: &Host, source: SocketAddr, address: SocketAddr, protocol: Protocol) -> String {
    name_in(client.probe_with(Some(source), address, protocol, std::time::Duration::from_secs(5)))
}

/// The backend for each of `ports`, at each of the target's addresses.
#[track_caller]
fn picks(client: &Host, target: &Target, ports: Range<u16>) -> Vec<(SocketAddr, String)> {
    let flows = target.addresses.iter().flat_map(|address| ports.clone().map(move |port| (*address, port)));
    let source = |address: SocketAddr, port| SocketAddr::new(client.addresses[Family::of(address.ip())], port);
    flows
        .map(|(address, port)| (source(address, port), pick(client, source(address, port), address, target.protocol)))
        .collect()
}

#[track_caller]
fn are_the_models(lab: &Lab<'_>, flags: &[&str], service: &Service, list: List, picks: &[(SocketAddr, String)]) {
    let model = model_of(lab, flags, std::slice::from_ref(service));
    for (client, found) in picks {
        let family = Family::of(client.ip());
        let backend = model.ports(family).next().unwrap().pool.hashed(list, *client).next().unwrap();
        let endpoint = service.endpoints.iter().find(|it| it.addresses[family] == backend.ip()).unwrap();
        assert_eq!(endpoint.fields["targetRef"]["name"], **found, "for {client} to {}", service.name);
    }
}

/// From each kind of client to each frontend.
#[track_caller]
fn all_are_the_models(lab: &Lab<'_>, flags: &[&str], service: &Service) {
    for client in [&lab.client, &lab.node1, &lab.outside] {
        for (first, target) in (20_000..).step_by(100).zip(service.frontends(&lab.node1)) {
            are_the_models(lab, flags, service, List::Cluster, &picks(client, &target, first..first + 30));
        }
    }
}

fn a_flow_gets_the_same_backend_everywhere(lab: &Lab<'_>) {
    let all = replicas(lab);
    let hashed = |protocol: Protocol| lab.service(protocol.name(), protocol).exposed().asking("algorithm", "hash");
    let (udp, tcp) = (lab.apply(hashed(Udp).to_endpoints(all.clone())), lab.apply(hashed(Tcp)));
    let mut proxy = start(lab, &[]);
    // This node sees them come one by one and backwards, and the other all at once.
    for first in (0..all.len()).rev() {
        lab.apply_endpoints(tcp.clone().to_endpoints(all[first..].to_vec()));
    }
    let (tcp, _other) = (tcp.to_endpoints(all.clone()), lab.start_on(&lab.node2, &[]));
    lab.settle();
    [&tcp, &udp].into_iter().for_each(|service| all_are_the_models(lab, &[], service));
    assert!(lab.subject.edge.is_none() || flows(&proxy, "taken") > 150.0, "{}", crate::edge_support::counters(&proxy));

    let through = |node| picks(&lab.outside, &tcp.node_port(node), 30_000..30_200);
    let before = through(&lab.node1);
    assert_eq!(through(&lab.node2), before);
    for (client, name) in before.iter().step_by(130) {
        let from = [format!("--from={}", client.ip()), format!("--from-port={}", client.port())];
        let way = &report(lab, &["explain", "lab/tcp", &from[0], &from[1]]).1["frontends"][0]["ways"][0];
        let endpoint = all.iter().find(|it| it.fields["targetRef"]["name"] == **name).unwrap();
        assert_eq!(way["hashedTo"], SocketAddr::new(endpoint.addresses[Family::of(client.ip())], 8080).to_string());
    }
    explains(lab, &tcp, &["algorithm: hash; a table of 1021 rows", "10.244.2.100:8080: 10.0 %"]);
    drop(proxy);
    proxy = start(lab, &[]);
    assert_eq!(through(&lab.node1), before, "after a restart");

    lab.apply_endpoints(tcp.clone().to_endpoints(all[1..].to_vec()));
    lab.settle();
    let pairs = Vec::from_iter(before.iter().zip(through(&lab.node1)).filter(|(before, _)| before.1 != "a-0"));
    let moved = pairs.iter().filter(|(before, after)| before.1 != after.1).count();
    assert!(pairs.len() > 320 && 20 * moved < pairs.len(), "{moved} of {} moved", pairs.len());
    assert_eq!(proxy.metrics().sum("fairlead_repairs_total"), 0.0);
}

fn a_default_hash_takes_no_table(lab: &Lab<'_>) {
    let (all, flags) = (replicas(lab), ["--service-default=algorithm=hash"]);
    // With two backends, some clients miss every draw.
    let [many, few] = [("many", Tcp, 0..10), ("few", Udp, 3..5)].map(|(name, protocol, range)| {
        lab.apply(lab.service(name, protocol).exposed().to_endpoints(all[range].to_vec()))
    });
    let own = lab.apply(lab.service("own", Tcp).asking("algorithm", "random").to(&[&lab.a, &lab.b]));
    let proxy = start(lab, &flags);
    [&many, &few].into_iter().for_each(|service| all_are_the_models(lab, &flags, service));
    assert!(lab.subject.edge.is_none() || flows(&proxy, "taken") > 150.0);
    explains(lab, &many, &["algorithm: hash; as the node's default"]);
    explains(lab, &own, &["algorithm: random\n"]);
    let elements = lab.node1.sh("nft list map ip fairlead address-cluster-backends");
    assert!(elements.matches(&format!("{} . ", many.cluster_ips()[V4])).count() <= 12, "{elements}");

    // A listing must carry the seeds.
    drop(proxy);
    lab.node1.sh(&format!("{:?} list ruleset", program("nft-old")));
    lab.node1.sh("nft list ruleset > /run/saved; nft flush ruleset; nft -f /run/saved");
    are_the_models(lab, &flags, &many, List::Cluster, &picks(&lab.client, &many.cluster(), 25_000..25_050));
}

fn a_client_gets_one_pod_on_every_port(lab: &Lab<'_>) {
    let all = replicas(lab);
    let port = |name, port, protocol| json!({"name": name, "port": port, "protocol": protocol});
    let ports = json!({"ports": [port("main", 80, "TCP"), port("data", 81, "TCP"), port("media", 82, "UDP")]});
    let sip = |name| lab.service(name, Tcp).with(ports.clone()).exposed().to_endpoints(all.clone());
    let (own, by_default) = (lab.apply(sip("own").asking("algorithm", "source-hash")), lab.apply(sip("default")));
    let flags = ["--service-default=algorithm=source-hash"];
    let _proxy = start(lab, &flags);
    let outsiders = Family::ALL.map(|family| outside_clients(lab, family, 40)).concat();
    let insiders = [&lab.client, &lab.node1].map(|host| Family::ALL.map(|family| (host, host.addresses[family])));
    let clients = Vec::from_iter(outsiders.iter().map(|address| (&lab.outside, *address)).chain(insiders.concat()));
    for service in [&own, &by_default] {
        let targets = [
            service.cluster(),
            service.node_port(&lab.node1),
            service.balancer().port(81),
            service.external().port(82).over(Udp),
        ];
        let only_pod = |(client, address): &(&Host, IpAddr)| {
            let (source, at) =
                (SocketAddr::new(*address, 0), |it: &Target| it.addresses[Family::of(*address) as usize]);
            let mut pods = BTreeSet::from_iter(targets.iter().map(|it| pick(client, source, at(it), it.protocol)));
            assert_eq!(pods.len(), 1, "{address} gets {pods:?}");
            (source, pods.pop_first().unwrap())
        };
        let found = Vec::from_iter(clients.iter().map(only_pod));
        are_the_models(lab, &flags, service, List::Cluster, &found);
        assert!(count(found.into_iter().map(|it| it.1)).len() >= 9);
    }
    let text = fairlead(lab, &["explain", "lab/own:main", "--from=10.244.1.9"]).1;
    assert!(text.contains("algorithm: source-hash") && text.contains("this client is hashed to 10.244."), "{text}");
}

fn a_hash_goes_with_affinity_local_policies_and_terminating_pods(lab: &Lab<'_>) {
    let all = [&lab.a, &lab.a2, &lab.b, &lab.b2].map(Host::named_endpoint);
    let hashed = |name| lab.service(name, Tcp).exposed().asking("algorithm", "hash").to_endpoints(all.clone());
    let (local, sticky) = (lab.apply(hashed("local").external_local()), lab.apply(hashed("sticky").sticky(600)));
    let _proxy = start(lab, &[]);
    are_the_models(lab, &[], &local, List::Local, &picks(&lab.outside, &local.balancer(), 20_000..20_040));
    are_the_models(lab, &[], &local, List::Cluster, &picks(&lab.client, &local.balancer(), 20_000..20_040));
    lab.outside.reaches_as(&local.balancer(), &[&lab.a, &lab.a2], kept(lab));

    // The hash chooses for a client's first connection, and affinity for the rest.
    for client in [&lab.client, &lab.node1, &lab.outside] {
        for of_family in picks(client, &sticky.balancer(), 21_000..21_020).chunks(20) {
            are_the_models(lab, &[], &sticky, List::Cluster, &of_family[..1]);
            assert!(of_family.iter().all(|it| it.1 == of_family[0].1), "{of_family:?}");
        }
    }

    let leaving = lab.apply_endpoints(local.to_endpoints(all.map(Endpoint::terminating)));
    lab.settle();
    are_the_models(lab, &[], &leaving, List::Local, &picks(&lab.outside, &leaving.balancer(), 22_000..22_040));
}

/// It is too large to dump, so it is read by its keys.
fn the_largest_table_is_kept_through_a_restart_and_repaired(lab: &Lab<'_>) {
    let web = lab.service("web", Tcp).in_families(&[V4]).asking("algorithm", "hash").asking("hash-table-size", "65537");
    let web = lab.apply(web.to_endpoints([&lab.a, &lab.b].map(Host::named_endpoint)));
    drop(lab.start(&[]));
    let generation = nftables_generation(&lab.node1);
    let proxy = lab.start(&[]);
    are_the_models(lab, &[], &web, List::Cluster, &picks(&lab.client, &web.cluster(), 20_000..20_050));
    assert_eq!(nftables_generation(&lab.node1), generation);

    let row =
        format!("element ip fairlead address-cluster-backends '{{ {} . tcp . 80 . 65536 }}'", web.cluster_ips()[V4]);
    lab.node1.sh(&format!("nft delete {row}"));
    proxy.counts("fairlead_repairs_total", 1.0);
    lab.node1.sh(&format!("nft get {row}"));
}
