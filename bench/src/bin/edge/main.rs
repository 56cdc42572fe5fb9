//! Packets forwarded per CPU-second by kube-proxy, Fairlead's nftables mode and its edge path, by NAT and directly.
//!
//! Real sockets open UDP flows from outside through node1 to a pod on node2. Bursts of 64-byte frames of those flows,
//! in both directions, are then put into the receive ring of node1's device. The measure is the time that one CPU
//! takes to poll that ring and send the frames on, which leaves out the generator and the receiver. A burst counts only
//! if each of its frames comes out rightly translated.

mod direct;
mod frames;

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use clap::Parser;
use ebpf::traffic::{BURST, Traffic};
use lab::Family::V4;
use lab::{ControlPlane, Host, Lab, Mode, Protocol, Proxy, Service, Subject, Wiring};

use self::frames::{Ends, frame};

const BACKEND_PORT: u16 = 9000;
const FIRST_CLIENT_PORT: u16 = 20_000;
const FEED: [&str; 2] = ["feed-in", "feed-out"];

#[derive(Parser)]
struct Options {
    /// UDP flows that the packets are spread over
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(1..=4000))]
    flows: u16,
    /// Bursts for each contender in each round
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1000..=1_000_000))]
    bursts: u32,
    /// Turns for each contender. A shared machine's speed drifts, so one turn's ratio says little
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..=100))]
    rounds: u16,
}

/// One contender's turn in a round.
struct Turn {
    title: String,
    nanoseconds_per_packet: f64,
    /// The part of its bursts that came back whole.
    counted: f64,
}

fn main() {
    lab::enter();
    let (options, api) = (Options::parse(), ControlPlane::start());
    api.fabric.ip(&format!("link add {0} type veth peer name {1}\nlink set {0} up\nlink set {1} up", FEED[0], FEED[1]));
    let own = [&[Subject::fairlead(Mode::Nftables)][..], &Subject::EDGE].concat();
    let rounds = Vec::from_iter((1..=options.rounds).map(|round| {
        eprintln!("round {round} of {}", options.rounds);
        let subjects = [Subject::kube_proxy(Mode::Nftables)].into_iter().chain(own.iter().copied());
        let by_nat = subjects.map(|subject| measure(&api, subject, &options));
        let direct = own.iter().rev().flat_map(|subject| direct::at_the_ingress(&api, *subject, &options));
        let mut turns = Vec::from_iter(by_nat.chain(direct));
        turns.push(direct::at_the_backend(&api, &options));
        turns
    }));

    println!("| Contender | Million packets per CPU-second | Against kube-proxy in the same round | Bursts counted |");
    println!("|---|--:|--:|--:|");
    for (index, Turn { title, .. }) in rounds[0].iter().enumerate() {
        let cost = |round: &[Turn]| round[index].nanoseconds_per_packet;
        let rate = spread(rounds.iter().map(|round| 1e3 / cost(round)));
        let ratio = spread(rounds.iter().map(|round| round[0].nanoseconds_per_packet / cost(round)));
        let counted = 100.0 * rounds.iter().map(|round| round[index].counted).sum::<f64>() / f64::from(options.rounds);
        println!("| {title} | {rate} | {ratio} | {counted:.1} % |");
    }
}

/// The median, with the least and the most sample after it.
fn spread(samples: impl Iterator<Item = f64>) -> String {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    format!("{:.2} ({:.2} to {:.2})", samples[samples.len() / 2], samples[0], samples[samples.len() - 1])
}

fn lab_for(api: &ControlPlane, subject: Subject) -> Lab<'_> {
    eprintln!("measuring {subject}");
    let lab = Lab::new(api, subject, Wiring::Bridge);
    // A veth takes bare frames only while it polls. The receiver must poll from the start too, or XDP would not be used.
    lab.node1.sh("ethtool --features eth0 gro on");
    lab.elsewhere.sh(&format!("ethtool --features {} gro on", lab.uplink()));
    lab
}

fn measure(api: &ControlPlane, subject: Subject, options: &Options) -> Turn {
    let lab = lab_for(api, subject);
    let service = lab.service("measured", Protocol::Udp).in_families(&[V4]).with_node_port().to(&[&lab.b]);
    let service = lab.apply(Service { target_port: BACKEND_PORT, ..service });
    let proxy = lab.start(&[]);
    lab.settle();
    proxy.counts("fairlead_edge_ready", if subject.edge.is_some() { 2.0 } else { 0.0 });

    let flows = open_flows(&lab, service.node_port(&lab.node1).addresses[0], options.flows);
    let pairs = Vec::from_iter((0..).zip(flows).map(|(number, pair)| pair.map(|ends| frame(ends, number))));
    let attach = || {
        // After two seconds a UDP flow is a stream, to conntrack and to the edge path alike.
        Traffic::attach(&pairs, FEED, lab.uplink()).inspect(|_| std::thread::sleep(Duration::from_millis(2500)))
    };
    let turn = Turn::take(&lab, subject.to_string(), attach, [pairs.len() as u32 / BURST + 1, options.bursts]);
    subject.edge.iter().for_each(|hook| require_forwarded(&proxy, hook.name(), options.bursts));
    turn
}

fn require_forwarded(proxy: &Proxy<'_>, outcome: &str, bursts: u32) {
    let forwarded = proxy.metrics().sum(&format!("fairlead_edge_packets_total{{outcome=\"{outcome}\""));
    assert!(forwarded > 0.9 * f64::from(bursts * BURST), "only {forwarded} packets were counted as {outcome}");
}

impl Turn {
    fn take(
        lab: &Lab<'_>,
        title: String,
        attach: impl FnOnce() -> Result<Traffic, ebpf::Error> + Send,
        [to_warm_up, to_count]: [u32; 2],
    ) -> Self {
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
        let times = bursts.unwrap_or_else(|error| panic!("{error}")).into_iter().flatten();
        let costs = Vec::from_iter(times.map(|time| time.as_nanos() as f64 / f64::from(BURST)));
        let counted = costs.len() as f64 / f64::from(to_count);
        assert!(counted > 0.5, "only {} bursts of {title} came back whole", costs.len());
        Self { title, nanoseconds_per_packet: costs.iter().sum::<f64>() / costs.len() as f64, counted }
    }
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
