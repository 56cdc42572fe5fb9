//! Made-up objects, for the tests of the table and of what reads it.

use std::net::IpAddr;
use std::sync::Arc;

use crate::objects::{Content, Endpoint, Node, Port, Service, Slice, ZoneHints};
use crate::{
    Algorithm, Annotations, Detector, Dialect, Family, Kind, Name, Object, PerFamily, PortRanges, Protocol, Roster,
    Settings, Share, Shares,
};

pub fn settings() -> Settings {
    Settings {
        node_name: "here".into(),
        needs_node: false,
        dialect: Dialect::Nftables,
        detector: Detector::NodeCidr,
        masquerade_all: false,
        masquerade_bit: 14,
        node_port_selectors: Vec::new(),
        localhost_node_ports: true,
        node_hints: true,
        node_address: None,
        defaults: Annotations::NONE,
        lacks: Vec::new(),
        tunnel_port: Err("it is off"),
        answers_pings: false,
    }
}

fn object(kind: Kind, name: &str, content: Content) -> Object {
    Object { content, ..Object::deleted(kind, Name::new("lab", name)) }
}

/// Port 0 is TCP's 80, port 1 is UDP's 81, and so on by turns.
fn ports(count: u16) -> Arc<[Port]> {
    let port = |index: u16| Port {
        name: format!("p{index:05}").into(),
        protocol: if index.is_multiple_of(2) { Protocol::Tcp } else { Protocol::Udp },
        number: 80 + index,
        node_port: None,
    };
    (0..count).map(port).collect()
}

pub fn endpoint(address: IpAddr) -> Endpoint {
    let zone_hints = ZoneHints::default();
    Endpoint { address, ready: true, serving: true, terminating: false, local: false, hinted_here: None, zone_hints }
}

pub fn service(name: &str, cluster_ip: IpAddr, port_count: u16, edit: impl FnOnce(&mut Service)) -> Object {
    let cluster_ips = PerFamily::from_fn(|family| family.holds(cluster_ip).then_some(cluster_ip));
    let mut service = Service { cluster_ips, ports: ports(port_count), ..Service::default() };
    edit(&mut service);
    object(Kind::Service, name, Content::Service(Arc::new(service)))
}

/// Each pod is named after its address: `pod-10.0.0.1`.
pub fn slice(name: &str, service: &str, port_count: u16, endpoints: impl IntoIterator<Item = Endpoint>) -> Object {
    let (service, endpoints) = (Name::new("lab", service), Box::from_iter(endpoints));
    let pods = Vec::from_iter(endpoints.iter().map(|it| format!("pod-{}", it.address)));
    let family = endpoints.first().map_or(Family::V4, |it| Family::of(it.address));
    let roster = Roster::new(pods.iter().map(|pod| [pod, "", ""]));
    let slice = Slice { service, family, ports: ports(port_count), endpoints, roster };
    object(Kind::EndpointSlice, name, Content::Slice(Arc::new(slice)))
}

/// Few names and addresses, so that edits collide: contested frontends, moved slices, twins.
///
/// `below` draws a number below its argument.
pub fn random(mut below: impl FnMut(u8) -> u8) -> Object {
    let owner = format!("s{}", below(4));
    match below(11) {
        0 => {
            let mut node = Node { zone: Some(format!("z{}", below(2))), ..Node::default() };
            node.pod_cidrs[Family::V4] = "10.0.0.0/24".parse().ok().filter(|_| below(2) == 0);
            object(Kind::Node, "here", Content::Node(Arc::new(node)))
        }
        1 => object(Kind::Service, &owner, Content::Absent),
        2 => object(Kind::EndpointSlice, &format!("e{}", below(6)), Content::Absent),
        3..6 => service(&owner, [10, 96, 0, 1 + below(5)].into(), 1 + u16::from(below(2)), |service| {
            service.created = Some(below(2).into());
            Arc::make_mut(&mut service.ports)[0].node_port = Some(30_000 + u16::from(below(3)));
            service.external_ips = [[10, 96, 0, 1 + below(7)].into()].into();
            service.balancer_ips = [[198, 51, 100, below(3)].into()].into();
            let range = |index| ipnet::IpNet::new_assert([192, 0, 2 * index, 0].into(), 24 + index);
            service.source_ranges = (0..below(3)).map(range).collect();
            (service.internal_local, service.external_local) = (below(2) == 0, below(2) == 0);
            service.health_check_port = Some(31_000).filter(|_| service.external_local);
            service.affinity_seconds = Some(60).filter(|_| below(3) == 0);
            let annotations = Annotations {
                algorithm: Algorithm::ALL.get(usize::from(below(6))).copied(),
                hash_table_size: Some([3, 31][usize::from(below(2))]),
                shares: Some(Shares([Share::new("*.1", 25 * below(5))].into())).filter(|_| below(2) == 0),
                port_ranges: Some(PortRanges::new(Vec::from_iter((0..below(3)).map(|_| {
                    let first = 76 + u16::from(below(8));
                    (Protocol::ALL[usize::from(below(2))], first..=first + 2 + u16::from(below(4)))
                })))),
                min_nearby_backends: Some(1 + u32::from(below(2))),
                ..Annotations::NONE
            };
            service.annotations = Some(annotations.into()).filter(|_| below(2) == 0);
        }),
        _ => {
            let endpoints = Vec::from_iter((0..below(5)).map(|_| Endpoint {
                ready: below(3) != 0,
                serving: below(2) == 0,
                terminating: below(2) == 0,
                local: below(2) == 0,
                zone_hints: ZoneHints::new([format!("z{}", below(2)).into()].into()),
                ..endpoint([10, 0, 0, 1 + below(6)].into())
            }));
            slice(&format!("e{}", below(6)), &owner, 2, endpoints)
        }
    }
}
