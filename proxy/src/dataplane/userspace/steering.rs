//! What the nftables rules hold for a Service port that is relayed.

use std::net::SocketAddr;

use crate::model::{List, Route, ServicePort};

/// The port with a listener in place of each list.
pub fn steered(port: &ServicePort, listeners: [Option<SocketAddr>; 2]) -> ServicePort {
    let listener = |list: List| listeners[list as usize].filter(|_| !port.list(list).is_empty());
    let mut frontends = port.frontends.clone();
    for frontend in &mut frontends {
        frontend.routes = frontend.routes.map(|route| match route.list() {
            Some(list) if listener(list).is_some() => Route::Forward { list, masquerade: false },
            Some(_) => Route::Reject,
            None => route,
        });
    }
    ServicePort {
        id: port.id.clone(),
        cluster_ip: port.cluster_ip,
        frontends,
        lists: List::ALL.map(|list| listener(list).into_iter().collect()),
        // A flow that began while no relay listened keeps its backend for as long as that serves.
        draining: std::collections::BTreeSet::from_iter(port.backends()).into_iter().collect(),
        affinity_seconds: None,
        avoids_failing: false,
        ejected: Box::default(),
        health_check: None,
    }
}

/// The port as plain NAT serves it while no relay listens. What the relay refuses stays refused.
pub fn direct(port: &ServicePort, steered: &ServicePort) -> ServicePort {
    let is_served = |list: List| !steered.list(list).is_empty();
    let mut direct = port.clone();
    for frontend in &mut direct.frontends {
        frontend.routes = frontend.routes.map(|route| match route.list() {
            Some(list) if !is_served(list) => Route::Reject,
            _ => route,
        });
    }
    List::ALL.into_iter().filter(|list| !is_served(*list)).for_each(|list| direct.lists[list as usize] = [].into());
    direct
}
