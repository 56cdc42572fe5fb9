//! The cost of a connect and of a round trip. The kinds that are compared take turns, so that noise falls on all.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use lab::{Family, Host, Lab, Protocol};
use socket2::Socket;

use crate::cluster::{self, Size};
use crate::figures::{Measure, Row, quantile};

const BATCHES: usize = 9;
const TURNS: usize = 600;
/// What any CNI has on a node, with a proxy or without.
const CONNTRACK: &str =
    "table ip cni { chain forward { type filter hook forward priority 0; ct state invalid drop; }; }";
/// Most have this too.
const MASQUERADE: &str = "table ip cni { chain leave { type nat hook postrouting priority 100;
    ip saddr 10.244.0.0/16 ip daddr != { 10.244.0.0/16, 192.0.2.0/24 } masquerade; }; }";

/// A client, and the address that it dials.
pub type Way<'a> = (&'a Host, SocketAddr);

/// node2 runs no proxy, and is the floor.
pub fn measure(lab: &Lab<'_>, size: Size, row: &mut Row) {
    let direct = |host: &Host| SocketAddr::new(host.addresses[Family::V4], 8080);
    let on_both = |ruleset| [&lab.node1, &lab.node2].map(|node| node.nft(ruleset));
    lab.outside.ip(&format!("route add {} via {}", lab.b.addresses[Family::V4], lab.node2.addresses[Family::V4]));
    let ways = [
        (&lab.b2, direct(&lab.b)),
        (&lab.client, cluster::address_of(size.samples()[2])),
        (&lab.client, direct(&lab.a)),
        (&lab.outside, direct(&lab.b)),
        (&lab.outside, cluster::service(1).node_port(&lab.node1).addresses[0]),
    ];
    let mut compare = |batch: &dyn Fn() -> [f64; 5], measures: &[(Measure, usize, usize)]| {
        let batches = Vec::from_iter((0..BATCHES).map(|_| batch()));
        for &(measure, over, under) in measures {
            row.put(measure, batches.iter().map(|times| times[over] / times[under]));
        }
    };
    on_both(CONNTRACK);
    compare(
        &|| medians(ways),
        &[(Measure::Connect, 1, 0), (Measure::OtherConnect, 2, 0), (Measure::OutsideConnect, 4, 3)],
    );
    compare(&|| round_trips(ways), &[(Measure::RoundTrip, 1, 0), (Measure::OtherRoundTrip, 2, 0)]);
    on_both(MASQUERADE);
    compare(&|| medians(ways), &[(Measure::ConnectBesideNat, 1, 0), (Measure::OtherConnectBesideNat, 2, 0)]);
    on_both("delete table ip cni");
}

/// Of a handshake and a greeting.
pub fn medians<const N: usize>(ways: [Way<'_>; N]) -> [f64; N] {
    in_turns(|index| connect(ways[index]).1)
}

fn round_trips<const N: usize>(ways: [Way<'_>; N]) -> [f64; N] {
    let sockets = ways.map(|way| connect(way).0);
    in_turns(|index| {
        let (mut socket, started) = (&sockets[index], Instant::now());
        socket.write_all(b"?").and_then(|()| socket.read_exact(&mut [0])).expect("an echo");
        started.elapsed()
    })
}

/// The order is shuffled, as each turn warms the caches for the next.
fn in_turns<const N: usize>(time: impl Fn(usize) -> Duration) -> [f64; N] {
    let (mut times, mut order): ([Vec<f64>; N], [usize; N]) =
        (std::array::from_fn(|_| Vec::new()), std::array::from_fn(|it| it));
    for _ in 0..TURNS {
        fastrand::shuffle(&mut order);
        order.iter().for_each(|index| times[*index].push(time(*index).as_secs_f64()));
    }
    times.map(|samples| quantile(samples, 0.5))
}

fn connect((client, address): Way<'_>) -> (Socket, Duration) {
    let mut socket = client.client_socket(None, address, Protocol::Tcp);
    socket.set_read_timeout(Some(Duration::from_secs(5))).expect("a socket");
    let started = Instant::now();
    let greeted = socket.connect(&address.into()).and_then(|()| socket.read(&mut [0; 64]));
    let took = started.elapsed();
    assert!(matches!(greeted, Ok(1..)), "connecting to {address}: {greeted:?}");
    (socket, took)
}
