//! Packets forwarded per CPU-second by kube-proxy, Fairlead's nftables mode and its edge path, by NAT and directly.
//!
//! Flows are opened from outside through node1 to pods on node2. Bursts of small frames of those flows, in both
//! directions, are then put into the receive ring of node1's device. The measure is the time that one CPU takes to poll
//! that ring and send the frames on, which leaves out the generator and the receiver. A burst counts only if each of
//! its frames comes out rightly translated.

mod direct;
mod frames;
mod tcp;

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use ebpf::traffic::{BURST, Frame, Traffic};
use lab::Family::V4;
use lab::{ControlPlane, Endpoint, Host, Lab, Mode, PerFamily, Protocol, Proxy, Service, Subject, Wiring};

use self::frames::{Ends, frame};
use self::tcp::Player;
use crate::figures::{Measure, Row, Section};

const BACKEND_PORT: u16 = 9000;
const FIRST_CLIENT_PORT: u16 = 20_000;
const FEED: [&str; 2] = ["feed-in", "feed-out"];
const BURSTS: u32 = 10_000;
const FEW_FLOWS: u32 = 1000;
const MANY_FLOWS: u32 = 250_000;
const NEW_CONNECTIONS: u32 = 5000;
const SUBJECTS: [Subject; 4] =
    [Subject::kube_proxy(Mode::Nftables), Subject::fairlead(Mode::Nftables), Subject::EDGE[0], Subject::EDGE[1]];

/// Nanoseconds for each packet, or for each connection.
type Costs = Vec<(Measure, f64)>;

/// The contenders take turns in each round, as a shared machine's speed drifts.
pub fn run(rounds: u16) -> Section {
    let api = &ControlPlane::start();
    api.fabric.ip(&format!("link add {0} type veth peer name {1}\nlink set {0} up\nlink set {1} up", FEED[0], FEED[1]));
    let costs = |subject| [by_nat(api, subject), direct::measure(api, subject)].concat();
    let rounds = Vec::from_iter((0..rounds).map(|_| SUBJECTS.map(costs)));
    let row = |(index, subject): (usize, Subject)| {
        let mut row = Row::new(subject);
        row.put(Measure::EdgeRate, rounds.iter().map(|round| 1e3 / round[index][0].1));
        for (place, &(measure, _)) in rounds[0][index].iter().enumerate() {
            // kube-proxy has no direct return, so that is held against its first figure.
            let theirs = |round: &[Costs; 4]| round[0].get(place).unwrap_or(&round[0][0]).1;
            row.put(measure, rounds.iter().map(|round| theirs(round) / round[index][place].1));
        }
        row
    };
    Section::new("The edge path", SUBJECTS.into_iter().enumerate().map(row))
}

fn lab_for(api: &ControlPlane, subject: Subject) -> Lab<'_> {
    eprintln!("measuring {subject}");
    let lab = Lab::new(api, subject, Wiring::Bridge);
    // A veth takes bare frames only while it polls. The receiver must poll from the start too, or XDP would not be used.
    lab.node1.sh("ethtool --features eth0 gro on");
    lab.elsewhere.sh(&format!("ethtool --features {} gro on", lab.uplink()));
    lab
}

fn by_nat(api: &ControlPlane, subject: Subject) -> Costs {
    let lab = &lab_for(api, subject);
    let serve = |name, protocol, endpoints: Vec<Endpoint>| {
        let service = lab.service(name, protocol).in_families(&[V4]).with_node_port().to_endpoints(endpoints);
        lab.apply(Service { target_port: BACKEND_PORT, ..service }).node_port(&lab.node1).addresses[0]
    };
    let made_up = |last| Endpoint { addresses: PerFamily::from_fn(|_| [10, 244, 2, last].into()), ..lab.b.endpoint() };
    let udp = serve("udp", Protocol::Udp, vec![lab.b.endpoint()]);
    let to_one = serve("one", Protocol::Tcp, vec![made_up(99)]);
    let to_many = serve("many", Protocol::Tcp, (100..200).map(made_up).collect());
    let proxy = lab.start(&[]);
    lab.settle();
    proxy.counts("fairlead_edge_ready", if subject.edge.is_some() { 2.0 } else { 0.0 });

    let flows = open_flows(lab, udp, FEW_FLOWS as u16);
    let pairs = Vec::from_iter((0..).zip(flows).map(|(number, pair)| pair.map(|ends| frame(ends, number))));
    // After two seconds a UDP flow is a stream, to conntrack and to the edge path alike.
    std::thread::sleep(Duration::from_millis(2500));
    let of_pairs = |pairs: &[[Frame; 2]]| {
        let each_once = pairs.len() as u32 / BURST + 1;
        per_packet(lab, || Traffic::attach(pairs, FEED, lab.uplink()), [each_once, BURSTS.max(2 * each_once)])
    };
    let player = |frontend, clients| {
        let traffic = Traffic::attach_scripted(FEED, lab.uplink()).unwrap_or_else(|error| panic!("{error}"));
        Player { traffic, frontend, clients }
    };
    let established = |count: u32, clients| {
        let connections = lab.elsewhere.within(|| {
            let mut player = player(to_many, clients);
            Vec::from_iter((0..count.div_ceil(BURST)).flat_map(|_| player.open().0))
        });
        of_pairs(&Vec::from_iter((0..).step_by(2).zip(connections).flat_map(|(number, it)| it.pairs(number))))
    };
    let mut costs = vec![(Measure::EdgeUdp, of_pairs(&pairs)), (Measure::EdgeTcp, established(FEW_FLOWS, 0))];
    let short =
        lab.elsewhere.within(|| player(to_one, MANY_FLOWS).come_and_go(NEW_CONNECTIONS, Duration::from_secs(4)));
    costs.push((Measure::EdgeConnections, short.as_nanos() as f64));
    // With those, conntrack's usual limit would be reached.
    lab.node1.sh("conntrack -F");
    costs.push((Measure::EdgeManyFlows, established(MANY_FLOWS, 2 * MANY_FLOWS)));
    if let Some(hook) = subject.edge {
        require_forwarded(&proxy, hook.name(), 2 * BURSTS);
        let left = proxy.metrics().sum("fairlead_edge_new_flows_total{outcome=\"no_port\"");
        eprintln!("  {left} connections found no port");
    }
    costs
}

fn require_forwarded(proxy: &Proxy<'_>, outcome: &str, bursts: u32) {
    let forwarded = proxy.metrics().sum(&format!("fairlead_edge_packets_total{{outcome=\"{outcome}\""));
    assert!(forwarded > 0.9 * f64::from(bursts * BURST), "only {forwarded} packets were counted as {outcome}");
}

/// In nanoseconds.
fn per_packet(
    lab: &Lab<'_>,
    attach: impl FnOnce() -> Result<Traffic, ebpf::Error> + Send,
    [to_warm_up, to_count]: [u32; 2],
) -> f64 {
    let bursts = lab.elsewhere.within(|| {
        let mut traffic = attach()?;
        (0..to_warm_up).try_for_each(|_| traffic.burst().map(drop))?;
        let burst = |_| {
            let took = traffic.burst();
            // Lets the kernel finish a burst that it has put off, which would spoil the next.
            if matches!(took, Ok(None)) {
                std::thread::sleep(Duration::from_micros(200));
            }
            took
        };
        (0..to_count).map(burst).collect::<Result<Vec<_>, _>>()
    });
    let times = Vec::from_iter(bursts.unwrap_or_else(|error| panic!("{error}")).into_iter().flatten());
    assert!(times.len() as u32 > to_count / 10 * 9, "only {} of {to_count} bursts came back whole", times.len());
    times.iter().sum::<Duration>().as_nanos() as f64 / times.len() as f64 / f64::from(BURST)
}

/// For each direction of each flow, its ends as node1 receives them and as it sends them on.
fn open_flows(lab: &Lab<'_>, frontend: SocketAddr, count: u16) -> Vec<[Ends; 2]> {
    let bound = |host: &Host, port| {
        let address = SocketAddr::new(host.addresses[V4], port);
        let socket = UdpSocket::from(host.client_socket(Some(address), address, Protocol::Udp));
        socket.set_read_timeout(Some(Duration::from_secs(5))).expect("a socket");
        (socket, address)
    };
    let (server, backend) = bound(&lab.b, BACKEND_PORT);
    let open = |port| {
        let (socket, client) = bound(&lab.outside, port);
        let (_, source) = socket.send_to(b"?", frontend).and_then(|_| server.recv_from(&mut [0])).expect("a request");
        server.send_to(b"!", source).and_then(|_| socket.recv(&mut [0])).expect("an answer");
        [[[client, frontend], [source, backend]], [[backend, source], [frontend, client]]]
    };
    (FIRST_CLIENT_PORT..FIRST_CLIENT_PORT + count).flat_map(open).collect()
}
