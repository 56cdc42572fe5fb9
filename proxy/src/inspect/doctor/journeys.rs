//! The packets that stand for this node's Service traffic, with the interfaces by which they come and go.

use std::net::SocketAddr;

use model::{Family, Protocol};

use super::traffic::{Connection, Origin, Traffic};
use crate::inspect::routes::{self, Router, Way};
use crate::inspect::rules::{Hook, Packet};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    FromPods,
    FromOutside,
    /// Translated by another node, for a backend on this one.
    FromOtherNodes,
    HealthCheck,
    /// Stands in where no Service is known.
    Any,
}

pub struct Journey {
    pub kind: Kind,
    pub packet: Packet,
    /// The frontend, if the edge path takes the connection.
    pub edge_frontend: Option<SocketAddr>,
}

/// One family's traffic.
pub struct Journeys {
    pub family: Family,
    /// A client's packet, with no destination yet.
    pub of_pod: Packet,
    pub of_stranger: Packet,
    pub all: Vec<Journey>,
}

impl Journey {
    pub fn hook(&self) -> Hook {
        if self.packet.is_for_node { Hook::Input } else { Hook::Forward }
    }
}

impl Journeys {
    pub async fn new(traffic: &Traffic, family: Family) -> Self {
        let (router, pods) = (Router::open(), traffic.pod_range(family));
        let stranger = routes::stranger(family);
        let uplink = router.way_to(stranger).await;
        let mut routed: Vec<(&Connection, Option<Way>)> = Vec::new();
        for connection in traffic.connections.iter().filter(|it| family.holds(it.destination.ip())) {
            routed.push((connection, router.way_to(connection.destination.ip()).await));
        }
        let may_be_pod = |it: &Connection| pods.is_none_or(|range| range.contains(&it.destination.ip()));
        let is_here = |way: &Way| way.is_attached && uplink.as_ref().is_none_or(|it| it.interface != way.interface);
        let to_pods = || routed.iter().filter(|it| may_be_pod(it.0)).filter_map(|(it, way)| Some((*it, way.as_ref()?)));
        let from = |way: Option<&Way>| Packet { from: way.map(|it| it.interface.clone()), ..Packet::any(family) };

        let of_pod = Packet { source: pods, ..from(to_pods().map(|(_, way)| way).find(|way| is_here(way))) };
        let of_stranger = Packet { source: Some(stranger.into()), ..from(uplink.as_ref()) };
        let sent = |client: &Packet, connection: &Connection, way: Option<&Way>| Packet {
            protocol: Some(connection.protocol),
            destination: Some(connection.destination.ip()),
            port: Some(connection.destination.port()),
            to: way.map(|way| way.interface.clone()),
            is_for_node: way.is_some_and(|way| way.is_local),
            is_translated: connection.is_translated,
            mark: Some((traffic.masquerade_mark, connection.is_masqueraded)),
            ..client.clone()
        };
        let mut all = Vec::from_iter(routed.iter().map(|(connection, way)| {
            let (kind, client) = match connection.origin {
                Origin::Pod => (Kind::FromPods, &of_pod),
                Origin::Outside => (Kind::FromOutside, &of_stranger),
                Origin::HealthCheck => (Kind::HealthCheck, &of_stranger),
            };
            let is_elsewhere = way.as_ref().is_some_and(|way| !way.is_local && !is_here(way));
            let edge_frontend = connection.edge_frontend.filter(|_| is_elsewhere);
            Journey { kind, packet: sent(client, connection, way.as_ref()), edge_frontend }
        }));

        // The next hop towards another node's pods is the address behind which that node masquerades.
        let afar = to_pods().map(|(_, way)| way).find(|way| !way.is_local && !is_here(way));
        let mut peer =
            afar.and_then(|way| way.gateway).filter(|it| Some(*it) != uplink.as_ref().and_then(|it| it.gateway));
        if let Some(gateway) = peer {
            peer = router.way_to(gateway).await.filter(|way| !way.is_local).and(peer);
        }
        for (connection, way) in to_pods().filter(|(_, way)| afar.is_some() && is_here(way)) {
            let source = if connection.is_masqueraded { peer.map(Into::into) } else { pods };
            if source.is_some() && (connection.is_masqueraded || connection.origin == Origin::Pod) {
                let arrived = Connection { is_translated: false, is_masqueraded: false, ..*connection };
                let packet = sent(&Packet { source, ..from(afar) }, &arrived, Some(way));
                all.push(Journey { kind: Kind::FromOtherNodes, packet, edge_frontend: None });
            }
        }
        Self { family, of_pod, of_stranger, all }
    }

    /// For a node whose Services are not known: a forwarded connection, and one to a backend on the node itself.
    pub fn assume_some(&mut self) {
        self.all.extend([false, true].map(|is_for_node| {
            let packet =
                Packet { protocol: Some(Protocol::Tcp), is_for_node, is_translated: true, ..self.of_pod.clone() };
            Journey { kind: Kind::Any, packet, edge_frontend: None }
        }));
    }
}
