//! The edge path on kernels with stricter verifiers, with tcx and without.

use crate::support::*;

pub fn forwards_and_survives_a_restart(lab: &Lab<'_>) {
    let web = publish(lab, lab.service("web", Tcp).with_node_port().to(&[&lab.b]));
    let ready = || {
        let proxy = start(lab, &[]);
        proxy.counts("fairlead_edge_ready", 2.0);
        proxy
    };
    let proxy = ready();
    let hook = lab.subject.edge.expect("the subject has an edge path").name();
    proxy.counts(&format!("fairlead_edge_devices{{hook=\"{hook}\""), 1.0);
    let streams = Vec::from_iter(web.node_port(&lab.node1).addresses.iter().map(|it| Stream::open(&lab.outside, *it)));
    proxy.counts("fairlead_edge_new_flows_total{outcome=\"taken\"", 2.0);

    drop(proxy);
    let proxy = ready();
    let filters = lab.node1.sh("tc filter show dev eth0 ingress");
    // Linux 6.1 has no tcx, and does not tell whether a veth can send from XDP, so there clsact forwards all.
    let is_old = read("/proc/sys/kernel/osrelease").starts_with("6.1.");
    let forwarded = format!("fairlead_edge_packets_total{{outcome=\"{}\"", if is_old { "tc" } else { hook });
    assert_eq!(filters.matches("handle 0xfa1e").count(), usize::from(is_old), "{filters}");
    // The errors that this draws are made from buffers with an unfinished checksum.
    let narrow = |it| format!("route add {} via {} mtu lock 1280\n", lab.b.addresses[it], lab.node2.addresses[it]);
    lab.node1.ip(&Family::ALL.map(narrow).concat());
    eventually("the narrow route is found", || {
        // In bursts, as a guest rests long between attempts.
        streams.iter().cycle().take(40).for_each(Stream::is_alive);
        let metrics = proxy.metrics();
        let counters = Vec::from_iter(metrics.0.lines().filter(|line| line.starts_with("fairlead_edge_packets")));
        require(metrics.sum(&forwarded) > 200.0, counters)
    });
    streams.into_iter().for_each(|stream| stream.echoes(1 << 20));
    proxy.counts("fairlead_edge_packets_total{outcome=\"too_big\"", 2.0);
}
