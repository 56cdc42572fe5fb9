//! Chooses the Services that answer first while iptables-nft fills a large table, which takes it seconds.
//!
//! They are few, as each later commit makes the kernel validate all that is hooked.

use std::collections::HashSet;
use std::sync::Arc;

use model::{Host, ServicePort};

/// A table of fewer ports is written soon enough.
const LARGE_TABLE: usize = 1000;
/// In rules.
const ROOM: usize = 1500;

/// The cluster's own Services, such as its DNS and its API, and then those that are reached from outside.
pub fn choose(host: &Host, ports: &[Arc<ServicePort>]) -> Vec<Arc<ServicePort>> {
    if ports.len() < LARGE_TABLE {
        return Vec::new();
    }
    // A NodePort or a range would take the packets of a frontend that goes before it and is not there yet.
    let keys = ports.iter().flat_map(|port| &port.frontends).map(|frontend| frontend.key);
    let on_node = keys.filter(|key| key.address.is_some_and(|it| host.has_node_ports_on(it)));
    let on_node = HashSet::<_>::from_iter(on_node.map(|key| key.port));
    let stands_alone =
        |port: &ServicePort| !port.is_range() && port.node_port().is_none_or(|it| !on_node.contains(&it.key.port));
    let mut chosen = Vec::from_iter(ports.iter().filter(|port| stands_alone(port)).cloned());
    chosen.sort_by_cached_key(|port| {
        let service = &port.id.service;
        let is_of_cluster =
            matches!((service.namespace(), service.name()), ("kube-system", _) | ("default", "kubernetes"));
        (!is_of_cluster, port.external_frontends().next().is_none())
    });
    let mut room = ROOM;
    chosen.retain(|port| {
        let rules = 2 * port.frontends.len() + port.pool.serving().count();
        room.checked_sub(rules).inspect(|left| room = *left).is_some()
    });
    chosen
}
