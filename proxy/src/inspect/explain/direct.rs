//! Direct return, in the terms of the report.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use model::{Direct, First, Place, Reach};
use reports::explain::{Action, BackendNode, DirectReturn, NodePath, Way};

/// `client` is what is known of the one in question.
pub fn report(direct: &Direct, client: Option<(IpAddr, Option<u16>)>) -> DirectReturn {
    let mut rows = HashMap::<&str, u32>::new();
    (0..Direct::ROWS).filter_map(|row| direct.node(row)).for_each(|node| *rows.entry(&node.name).or_default() += 1);
    let nodes = direct.nodes.iter().map(|node| BackendNode {
        name: node.name.to_string(),
        percent: (f64::from(rows.get(&*node.name).copied().unwrap_or(0)) * 1e5 / Direct::ROWS as f64).round() / 1e3,
        path: match node.place {
            Place::Here => NodePath::Here,
            Place::Peer(_, Reach::Direct) => NodePath::Tunnel,
            Place::Peer(_, Reach::Unknown) => NodePath::Unknown,
            _ => NodePath::Nat,
        },
        cause: node.place.why_not_direct().map(Into::into),
        backends: node.backends.to_vec(),
    });
    let hashed_to = row_of(direct, client).and_then(|row| direct.node(row)).map(|node| node.name.to_string());
    DirectReturn { draining: direct.is_draining, nodes: nodes.collect(), hashed_to }
}

fn row_of(direct: &Direct, client: Option<(IpAddr, Option<u16>)>) -> Option<usize> {
    let (address, port) = client.filter(|_| !direct.is_draining)?;
    Some(direct.row_of(SocketAddr::new(address, if direct.with_port { port? } else { 0 })))
}

/// Turns the way that the routes give a client from outside into the one that it takes.
pub fn overrule(way: &mut Way, direct: &Direct, client: Option<(IpAddr, Option<u16>)>) {
    if direct.is_draining || way.action != Action::Forward {
        return;
    }
    let rows = row_of(direct, client).map_or(0..Direct::ROWS, |row| row..row + 1);
    let by_nat = |row| !matches!(direct.first(row), Some(First::Here | First::Peer(_)));
    way.masquerade = rows.clone().all(by_nat);
    way.cause = match rows.clone().any(by_nat) {
        true => "fairlead/forwarding is direct, but a node that the tunnel does not reach is served by NAT".into(),
        false => "fairlead/forwarding is direct".into(),
    };
    way.backends = direct.nodes.iter().flat_map(|node| &node.backends).copied().collect();
    way.backends.sort_unstable();
    let serves =
        |address, port: Option<u16>| port.is_some_and(|it| way.backends.binary_search(&(address, it).into()).is_ok());
    way.excluded.retain(|it| !serves(it.address, it.port));
    (way.weights, way.hashed_to) = (Vec::new(), None);
}
