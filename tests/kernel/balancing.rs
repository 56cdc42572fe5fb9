//! The algorithms on older kernels, and on one that lacks their modules.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use crate::support::*;

fn asking(lab: &Lab<'_>, algorithm: &str) -> Service {
    publish(lab, lab.service(algorithm, Tcp).with_node_port().asking("algorithm", algorithm).to(&[&lab.a, &lab.b]))
}

#[track_caller]
fn explain(lab: &Lab<'_>, arguments: &str) -> String {
    lab.node1.sh(&format!("{:?} explain {arguments}", program("fairlead")))
}

pub fn hashes_and_least_connections_are_served(lab: &Lab<'_>) {
    let (hashed, least) = (asking(lab, "hash"), publish(lab, asking(lab, "least-connections").to(&[&lab.a])));
    let by_default = publish(lab, lab.service("default", Tcp).with_node_port().to(&[&lab.a, &lab.b]));
    let proxy = start(lab, &["--service-default=algorithm=source-hash"]);
    proxy.counts("fairlead_edge_ready", if lab.subject.edge.is_some() { 2.0 } else { 0.0 });
    for (service, port) in [(&hashed, 20_000), (&hashed, 20_001), (&hashed, 20_002), (&by_default, 20_003)] {
        for address in service.node_port(&lab.node1).addresses {
            let (family, name) = (Family::of(address.ip()), &service.name);
            let source = SocketAddr::new(lab.outside.addresses[family], port);
            let stream = Stream::connect(lab.outside.client_socket(Some(source), address, Tcp), address);
            let backend = if stream.greeting.backend() == Some("a") { &lab.a } else { &lab.b };
            let text = explain(lab, &format!("lab/{name} --from {} --from-port {port}", source.ip()));
            assert!(
                text.contains(&format!("hashed to {}", SocketAddr::new(backend.addresses[family], 8080))),
                "{text}"
            );
        }
    }

    let open = |count| {
        Vec::from_iter((0..count).flat_map(|_| least.cluster().addresses).map(|it| Stream::open(&lab.client, it)))
    };
    let _lasting = open(20);
    publish(lab, least.clone().to(&[&lab.a, &lab.b]));
    eventually("both families are steered", || {
        let rules =
            lab.node1.sh("for it in ip ip6; do nft list set $it fairlead address-cluster-budgets || true; done");
        require(rules.matches("elements").count() == 2, rules)
    });
    assert_eq!(BTreeSet::from_iter(open(8).iter().map(|it| it.greeting.backend())), [Some("b")].into());
    assert_eq!(
        proxy.metrics().sum("fairlead_sync_failures_total") + proxy.metrics().sum("fairlead_repairs_total"),
        0.0
    );
}

/// It must come before whatever loads the module.
pub fn a_missing_module_is_named_and_the_service_served(lab: &Lab<'_>) {
    let rules = "/etc/modprobe.d/without-algorithms.conf";
    std::fs::create_dir_all("/etc/modprobe.d").expect("a folder");
    std::fs::write(rules, "install nft_limit /bin/false\n").expect("a file");
    let services = ["least-connections", "hash"].map(|algorithm| asking(lab, algorithm));
    let proxy = start(lab, &[]);
    proxy.logs("the kernel lacks the module nft_limit");
    services.iter().for_each(|service| lab.client.reaches(&service.cluster(), &[&lab.a, &lab.b]));
    assert!(explain(lab, "lab/hash").contains("algorithm: hash"));
    std::fs::remove_file(rules).expect("the file goes");
}
