//! What the edge path's stories share.

use std::collections::BTreeSet;

pub use crate::support::*;

/// Starts the subject on node1, and waits until its edge path takes flows.
#[track_caller]
pub fn start<'a>(lab: &'a Lab<'_>, flags: &[&str]) -> Proxy<'a> {
    start_as(lab, lab.subject, flags)
}

#[track_caller]
pub fn start_as<'a>(lab: &'a Lab<'_>, subject: Subject, flags: &[&str]) -> Proxy<'a> {
    let mut command = subject.command(&lab.node1);
    command.arg("--kubeconfig").arg(lab.api.kubeconfig("proxy")).arg(Lab::cluster_cidr_flag()).args(flags);
    let proxy = Proxy::spawn(&lab.node1, &mut command).synced(&Family::ALL);
    proxy.counts("fairlead_edge_ready", if subject.edge.is_some() { 2.0 } else { 0.0 });
    proxy
}

pub fn flows(proxy: &Proxy<'_>, outcome: &str) -> f64 {
    proxy.metrics().sum(&format!("fairlead_edge_new_flows_total{{outcome=\"{outcome}\""))
}

pub fn packets(proxy: &Proxy<'_>, outcome: &str) -> f64 {
    proxy.metrics().sum(&format!("fairlead_edge_packets_total{{outcome=\"{outcome}\""))
}

/// Where the packets of an established flow are forwarded. XDP cannot send into a tunnel.
pub fn busy_hook(lab: &Lab<'_>) -> &'static str {
    if lab.subject.edge == Some(Hook::Xdp) && lab.wiring != Wiring::Vxlan { "xdp" } else { "tc" }
}

/// What a failure shows.
pub fn counters(proxy: &Proxy<'_>) -> String {
    let metrics = proxy.metrics().0;
    Vec::from_iter(metrics.lines().filter(|it| it.starts_with("fairlead_edge") && !it.ends_with(" 0"))).join("\n")
}

#[track_caller]
pub fn carries(proxy: &Proxy<'_>, count: usize) {
    eventually(&format!("the edge path carries {count} flows"), || {
        let found = proxy.metrics().sum("fairlead_edge_flows ");
        require(found == count as f64, found)
    });
}

/// An exposed Service whose one backend is on the other node.
pub fn remote(lab: &Lab<'_>, protocol: Protocol) -> Service {
    lab.apply(lab.service(protocol.name(), protocol).exposed().to(&[&lab.b]))
}

/// A connection from outside to each of the target's addresses.
#[track_caller]
pub fn streams(lab: &Lab<'_>, target: &Target) -> Vec<Stream> {
    target.addresses.iter().map(|address| Stream::open(&lab.outside, *address)).collect()
}

/// The source ports of the backend's open connections.
pub fn source_ports(backend: &Host) -> BTreeSet<u16> {
    let listing = backend.sh("ss --no-header --numeric --tcp state established sport = :8080");
    listing.lines().filter_map(|line| line.trim().rsplit(':').next()?.parse().ok()).collect()
}

pub fn set_timeout(lab: &Lab<'_>, name: &str, seconds: u32) {
    lab.node1.sysctl(&format!("netfilter/nf_conntrack_{name}"), &seconds.to_string());
}

pub fn has_pins(lab: &Lab<'_>) -> bool {
    pins(&lab.node1).contains("edge-")
}

/// The sum of some of the host's network counters.
pub fn statistic(host: &Host, pattern: &str) -> u64 {
    let listing = host.sh(&format!("nstat --ignore --noupdate --zeros '{pattern}'"));
    listing.lines().filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum()
}
