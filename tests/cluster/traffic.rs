//! Steady traffic from both pods, both nodes and outside, of which no request may fail.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use lab::Protocol::{Tcp, Udp};
use lab::cluster::{DNS_ADDRESS, HOST_PORT};
use lab::{Family, Host, Outcome, PinnedUdp, Stream, Target, require, stretched};

use crate::site::Site;

const PAUSE: Duration = Duration::from_millis(40);
/// For an answer from a pod that may wait for a CPU.
const ANSWER: Duration = Duration::from_secs(3);
const LIMIT: Duration = Duration::from_secs(900);

/// One kind of request from one client.
pub struct Check<'a> {
    name: String,
    request: Box<dyn FnMut() -> Result<(), String> + Send + 'a>,
}

impl<'a> Check<'a> {
    pub fn new(name: String, request: impl FnMut() -> Result<(), String> + Send + 'a) -> Self {
        Self { name, request: Box::new(request) }
    }
}

/// Whether the application's pods are replaced, so that UDP flows must move.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backends {
    Stay,
    Move,
}

fn is_from(outcome: &Outcome, app: &str) -> Result<(), String> {
    require(outcome.backend().is_some_and(|name| name.starts_with(app)), outcome)
}

/// Each is answered at its first SYN.
pub fn new_connections<'a>(client: &'a Host, target: Target, app: &'a str) -> Check<'a> {
    let mut addresses = target.addresses.clone().into_iter().cycle();
    Check::new(format!("new connections from {} to {:?}", client.name, target.addresses), move || {
        is_from(&client.probe_once(addresses.next().expect("an address"), Tcp), app)
    })
}

fn kept_connections(client: &Host, target: &Target) -> Check<'static> {
    // Several, so that some lead to the other node.
    let streams = Vec::from_iter(target.addresses.iter().cycle().take(8).map(|it| Stream::open(client, *it)));
    let mut turns = (0..streams.len()).cycle();
    Check::new(format!("kept connections from {} to {:?}", client.name, target.addresses), move || {
        let Stream { socket, greeting } = &streams[turns.next().expect("a stream")];
        let mut echo = [0; 4];
        let result = (&*socket).write_all(b"ping").and_then(|()| (&*socket).read_exact(&mut echo));
        require(result.is_ok() && echo == *b"ping", (greeting, result))
    })
}

/// A reply is lost if it comes in the instant in which its flow moves. That is so rare that all flows together may lose one.
fn pinned_udp(client: &Host, address: SocketAddr, backends: Backends, has_lost: Arc<AtomicBool>) -> Check<'static> {
    let flow = PinnedUdp::open(client, &Target { addresses: vec![address], protocol: Udp });
    flow.0[0].set_read_timeout(Some(stretched(ANSWER))).expect("a socket");
    let mut last = None::<Outcome>;
    Check::new(format!("pinned UDP from {} to {address}", client.name), move || {
        let mut outcome = flow.ask().remove(0);
        if outcome == Outcome::Silent && backends == Backends::Move && !has_lost.swap(true, Ordering::Relaxed) {
            outcome = flow.ask().remove(0);
            let has_moved = last.as_ref().is_some_and(|it| it.backend() != outcome.backend());
            require(has_moved, ("a reply was lost without a move", &outcome))?;
        }
        is_from(&outcome, "web-")?;
        let before = last.replace(outcome.clone());
        require(backends == Backends::Move || before.as_ref().is_none_or(|it| *it == outcome), (before, outcome))
    })
}

/// Asks the cluster's DNS once, from a port of its own, for an IPv4 address or an alias.
pub fn look_up(client: &Host, name: &str) -> Result<Vec<u8>, String> {
    // Apart from the ports of the lab's probes, and from those that the kernel gives.
    static QUERIES: AtomicU16 = AtomicU16::new(0);
    let number = QUERIES.fetch_add(1, Ordering::Relaxed);
    let (source, server) = (([0, 0, 0, 0], 61_000 + number % 4000).into(), SocketAddr::new(ip(DNS_ADDRESS), 53));
    let mut query = [number, 0x0100, 1, 0, 0, 0].map(u16::to_be_bytes).concat();
    query.extend(name.split('.').flat_map(|label| [&[label.len() as u8], label.as_bytes()].concat()));
    query.extend([0, 0, 1, 0, 1]);
    let (socket, mut answer) = (client.client_socket(Some(source), server, Udp), vec![0; 512]);
    let mut exchange = || {
        socket.set_read_timeout(Some(stretched(ANSWER)))?;
        socket.connect(&server.into()).and_then(|()| socket.send(&query))?;
        (&socket).read(&mut answer)
    };
    let length = exchange().map_err(|error| error.to_string())?;
    answer.truncate(length);
    require(answer.starts_with(&query[..2]), &answer).map(|()| answer)
}

pub fn resolves(client: &Host, name: &str, address: IpAddr) -> Result<(), String> {
    let (answer, IpAddr::V4(address)) = (look_up(client, name)?, address) else { panic!("{address} is not IPv4") };
    require(answer.ends_with(&address.octets()), answer)
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().expect("an address")
}

impl Site {
    pub fn new_connections(&self) -> Vec<Check<'_>> {
        let (web, outside, nodes) = (&self.application.web, &self.cluster.outside, self.cluster.nodes());
        let inside = self.inside().map(|client| (client, web.cluster()));
        let external = [web.node_port(nodes[0]), web.node_port(nodes[1]), web.balancer()].map(|it| (outside, it));
        let mut checks = Vec::from_iter(inside.chain(external).map(|(client, it)| new_connections(client, it, "web-")));
        for (node, pod) in nodes.into_iter().zip(&self.clients) {
            checks.push(new_connections(outside, Target::new(&node.addresses, HOST_PORT, Tcp), pod.name));
        }
        checks
    }

    /// New and kept connections, pinned UDP, DNS and the hostPorts.
    pub fn traffic(&self, backends: Backends) -> Vec<Check<'_>> {
        let (web, steady) = (&self.application.web, &self.application.steady);
        let (mut checks, node1) = (self.new_connections(), self.cluster.nodes()[0]);
        let has_lost = Arc::<AtomicBool>::default();
        let inside = self.inside().map(|client| (client, steady.cluster(), web.cluster()));
        for (client, kept, pinned) in inside.chain([(&self.cluster.outside, steady.balancer(), web.node_port(node1))]) {
            checks.push(kept_connections(client, &kept));
            checks.extend(
                pinned.addresses.into_iter().map(|address| pinned_udp(client, address, backends, has_lost.clone())),
            );
        }
        let address = web.cluster_ips()[Family::V4];
        checks.extend(self.inside().map(|client| {
            Check::new(format!("DNS from {}", client.name), move || {
                resolves(client, "web.lab.svc.cluster.local", address)
            })
        }));
        checks
    }

    #[track_caller]
    pub fn under_traffic(&self, work: impl FnOnce()) {
        self.meanwhile(self.traffic(Backends::Stay), work);
    }

    /// Repeats each check on a thread of its own, from before `work` begins until it has ended or the check fails.
    #[track_caller]
    pub fn meanwhile(&self, checks: Vec<Check<'_>>, work: impl FnOnce()) {
        let deadline = Instant::now() + stretched(LIMIT);
        let results = std::thread::scope(|scope| {
            // Dropping a sender ends its thread, also when `work` panics.
            let mut senders = Vec::new();
            let threads = Vec::from_iter(checks.into_iter().map(|Check { name, mut request }| {
                request().unwrap_or_else(|seen| panic!("from the start, {name}: {seen}\n{}", self.cluster.describe()));
                let (sender, end) = channel::<()>();
                senders.push(sender);
                scope.spawn(move || {
                    for count in 1_u64.. {
                        let is_last = end.recv_timeout(PAUSE) != Err(RecvTimeoutError::Timeout);
                        let step = self.step.lock().clone();
                        request().map_err(|seen| format!("{name}: {seen}\n  after: {step}"))?;
                        if is_last {
                            return Ok(count);
                        }
                        assert!(Instant::now() < deadline, "the procedure does not end");
                    }
                    unreachable!()
                })
            }));
            work();
            drop(senders);
            Vec::<Result<u64, String>>::from_iter(threads.into_iter().map(|it| it.join().expect("the traffic ends")))
        });
        let failures = Vec::from_iter(results.iter().filter_map(|result| result.clone().err()));
        assert!(failures.is_empty(), "requests failed:\n{}\n{}", failures.join("\n"), self.cluster.describe());
        print!("{} requests, ", results.iter().flatten().sum::<u64>());
    }
}
