//! Direct return. Its flows need no opening, so the generator makes them up as it goes.

use std::net::SocketAddr;
use std::time::Duration;

use ebpf::traffic::{BURST, FRAME_LENGTH, Frame, Traffic};
use lab::Family::V4;
use lab::{ControlPlane, Endpoint, Entrance, Lab, Mode, Protocol, Service, Subject};

use super::frames::{VXLAN_LENGTH, frame, headers};
use super::{BACKEND_PORT, BURSTS, Costs, FEED, FEW_FLOWS, lab_for, per_packet, require_forwarded};
use crate::figures::Measure;

const FLAG: &str = "--direct-return";
const FLOWS: u32 = 1_000_000;

pub fn measure(api: &ControlPlane, subject: Subject) -> Costs {
    let mut costs =
        Vec::from_iter(subject.is_fairlead().then(|| (Measure::DirectIngress, at_the_ingress(api, subject))));
    let has_tables_alone = subject == Subject::fairlead(Mode::Nftables);
    costs.extend(has_tables_alone.then(|| (Measure::DirectBackend, at_the_backend(api))));
    costs
}

/// Returns a client's frame to its load balancer address.
fn serve(lab: &Lab<'_>, endpoint: Endpoint) -> Frame {
    let service = lab.service("measured", Protocol::Udp).in_families(&[V4]).exposed().asking("forwarding", "direct");
    let service = lab.apply(Service { target_port: BACKEND_PORT, ..service.to_endpoints([endpoint]) });
    frame([([172, 20, 0, 0], 0).into(), service.balancer().addresses[0]], 0)
}

/// The start of a frame of this length to `destination`.
fn going_to(destination: SocketAddr, length: usize) -> Frame {
    let headers = headers([destination; 2], length);
    std::array::from_fn(|at| headers.get(at).copied().unwrap_or(0))
}

/// node1 wraps each frame for node2. Every flow has one frame.
fn at_the_ingress(api: &ControlPlane, subject: Subject) -> f64 {
    let lab = lab_for(api, subject);
    let sent = serve(&lab, lab.b.endpoint());
    let [proxy, _peer] = [&lab.node1, &lab.node2].map(|node| lab.start_on(node, &[FLAG]));
    proxy.counts("fairlead_direct_return_peers{way=\"direct\"", 1.0);
    proxy.counts("fairlead_edge_ready", if subject.edge.is_some() { 2.0 } else { 0.0 });
    // For the edge path to find that the rows have no translated flows.
    std::thread::sleep(Duration::from_millis(500));

    let wrapped = going_to((lab.node2.addresses[V4], Entrance::PORT).into(), VXLAN_LENGTH + FRAME_LENGTH);
    let attach = || Traffic::attach_flows([sent, wrapped], FLOWS, None, FEED, lab.uplink());
    let cost = per_packet(&lab, attach, [100, FLOWS.div_ceil(BURST)]);
    subject.edge.iter().for_each(|hook| require_forwarded(&proxy, &format!("direct_{}", hook.name()), FLOWS / BURST));
    cost
}

/// node1 unwraps and translates each frame. Its backend lies beyond its link, so that the frames can be timed.
fn at_the_backend(api: &ControlPlane) -> f64 {
    let lab = lab_for(api, Subject::fairlead(Mode::Nftables));
    let mut sent = serve(&lab, Endpoint { addresses: lab.b.addresses.clone(), ..lab.a.endpoint() });
    let proxy = lab.start(&[FLAG]);
    proxy.counts("fairlead_direct_return_ready", 1.0);

    let entrance = Entrance::of(&lab.node1, "fairlead0");
    sent[..6].copy_from_slice(&entrance.mac);
    let ends = [&lab.node2, &lab.node1].map(|node| SocketAddr::new(node.addresses[V4], Entrance::PORT));
    let vxlan = [headers(ends, VXLAN_LENGTH + FRAME_LENGTH), entrance.header()].concat().try_into().ok();
    let translated = going_to((lab.b.addresses[V4], BACKEND_PORT).into(), FRAME_LENGTH);
    let attach = || Traffic::attach_flows([sent, translated], FEW_FLOWS, vxlan, FEED, lab.uplink());
    per_packet(&lab, attach, [100, BURSTS])
}
