//! Going from one algorithm or weight to another, under traffic.

use super::*;
use crate::edge_support::start;

scenarios! {
    no_change_breaks_a_connection,
}

fn no_change_breaks_a_connection(lab: &Lab<'_>) {
    let backends = [&lab.a, &lab.b, &lab.b2];
    let [tcp, udp] = [Tcp, Udp]
        .map(|it| lab.apply(lab.service(it.name(), it).exposed().to_endpoints(backends.map(Host::named_endpoint))));
    let proxy = start(lab, &[]);
    let (mut streams, mut flows) = (Vec::new(), Vec::new());
    let steps = [
        ("algorithm", "hash"),
        ("hash-table-size", "2"),
        ("hash-table-size", "251"),
        ("algorithm", "source-hash"),
        ("shares", "b*=0"),
        ("algorithm", "least-connections"),
        ("shares", "b=90"),
        ("slow-start", "1s"),
        ("algorithm", "random"),
        ("shares", "none"),
    ];
    let mut services = [tcp.clone(), udp.clone()];
    let change = || {
        for (key, value) in steps {
            for ((client, tcp), (_, udp)) in each_client(lab, &tcp).into_iter().zip(each_client(lab, &udp)) {
                streams.extend(tcp.addresses.iter().map(|address| Stream::open(client, *address)));
                let flow = PinnedUdp::open(client, &udp);
                flows.push((flow.ask_patiently(), flow));
            }
            services = services.clone().map(|it| lab.apply(it.asking(key, value)));
            lab.settle();
            streams.iter().for_each(Stream::is_alive);
            flows.iter().for_each(|(first, flow)| assert_eq!(flow.ask_patiently(), *first, "after {key}: {value}"));
        }
    };
    Traffic::survives(&lab.client, &tcp.cluster(), &backends, || {
        Traffic::survives(&lab.outside, &udp.balancer(), &backends, change)
    });
    assert!(flows.iter().flat_map(|(first, _)| first).all(|it| it.backend().is_some()));
    assert_eq!(
        proxy.metrics().sum("fairlead_sync_failures_total") + proxy.metrics().sum("fairlead_repairs_total"),
        0.0
    );
    if !lab.subject.is_iptables() {
        crate::history::remembers(lab, &["lab/tcp"], &["the algorithm is now source-hash"]);
    }
}
