//! Direct return. Its flows need no opening, so the generator makes them up as it goes.

use std::net::SocketAddr;
use std::time::Duration;

use ebpf::traffic::{BURST, FRAME_LENGTH, Frame, Traffic};
use lab::Family::V4;
use lab::{ControlPlane, Endpoint, Entrance, Lab, Mode, Protocol, Service, Subject};

use super::frames::{VXLAN_LENGTH, frame, headers};
use super::{BACKEND_PORT, FEED, Options, Turn, lab_for, require_forwarded};

const FLAG: &str = "--direct-return";
const FLOWS: [u32; 2] = [1000, 1_000_000];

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

/// node1 wraps each frame for node2. It takes a turn for each number of flows, in which every flow has a frame.
pub fn at_the_ingress(api: &ControlPlane, subject: Subject, options: &Options) -> [Turn; 2] {
    let lab = lab_for(api, subject);
    let sent = serve(&lab, lab.b.endpoint());
    let [proxy, _peer] = [&lab.node1, &lab.node2].map(|node| lab.start_on(node, &[FLAG]));
    proxy.counts("fairlead_direct_return_peers{way=\"direct\"", 1.0);
    proxy.counts("fairlead_edge_ready", if subject.edge.is_some() { 2.0 } else { 0.0 });
    // For the edge path to find that the rows have no translated flows.
    std::thread::sleep(Duration::from_millis(500));

    let wrapped = going_to((lab.node2.addresses[V4], Entrance::PORT).into(), VXLAN_LENGTH + FRAME_LENGTH);
    let bursts = FLOWS.map(|flows| options.bursts.max(flows.div_ceil(BURST)));
    let turns = [0, 1].map(|turn| {
        let attach = || Traffic::attach_flows([sent, wrapped], FLOWS[turn], None, FEED, lab.uplink());
        Turn::take(&lab, format!("{subject}, direct, {} flows", FLOWS[turn]), attach, [100, bursts[turn]])
    });
    subject
        .edge
        .iter()
        .for_each(|hook| require_forwarded(&proxy, &format!("direct_{}", hook.name()), bursts.iter().sum()));
    turns
}

/// node1 unwraps and translates each frame. Its backend lies beyond its link, so that the frames can be timed.
pub fn at_the_backend(api: &ControlPlane, options: &Options) -> Turn {
    let lab = lab_for(api, Subject::fairlead(Mode::Nftables));
    let mut sent = serve(&lab, Endpoint { addresses: lab.b.addresses.clone(), ..lab.a.endpoint() });
    let proxy = lab.start(&[FLAG]);
    proxy.counts("fairlead_direct_return_ready", 1.0);

    let entrance = Entrance::of(&lab.node1, "fairlead0");
    sent[..6].copy_from_slice(&entrance.mac);
    let ends = [&lab.node2, &lab.node1].map(|node| SocketAddr::new(node.addresses[V4], Entrance::PORT));
    let vxlan = [headers(ends, VXLAN_LENGTH + FRAME_LENGTH), entrance.header()].concat().try_into().ok();
    let translated = going_to((lab.b.addresses[V4], BACKEND_PORT).into(), FRAME_LENGTH);
    let attach = || Traffic::attach_flows([sent, translated], FLOWS[0], vxlan, FEED, lab.uplink());
    Turn::take(&lab, "nftables, direct, at the backend's node".into(), attach, [100, options.bursts])
}
