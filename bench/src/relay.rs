//! The userspace mode beside HAProxy, each relaying from one pod to another on the same node.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use lab::{ControlPlane, Family, Host, Lab, Mode, Process, Protocol, Stream, Subject, Target, Wiring};

use crate::figures::{Measure, Row, Section};

const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_secs(1);
const CLIENTS: usize = 4;

pub fn compare(api: &ControlPlane) -> Section {
    let lab = Lab::new(api, Subject::fairlead(Mode::Userspace), Wiring::Bridge);
    let service = lab.apply(lab.service("relayed", Protocol::Tcp).in_families(&[Family::V4]).to(&[&lab.a]));
    let _proxy = lab.start(&[]);

    let (front, backend) = (SocketAddr::new(lab.node1.addresses[Family::V4], 9000), lab.a.addresses[Family::V4]);
    let settings = lab.folder.join("haproxy.cfg");
    let text = format!(
        "global\n maxconn 1000\nlisten relay\n mode tcp\n bind {front}\n option splice-request\n option splice-response\n \
         timeout connect 5s\n timeout client 1m\n timeout server 1m\n server a {backend}:8080\n"
    );
    std::fs::write(&settings, text).expect("a file");
    let _haproxy = Process::start("haproxy", lab.node1.command(lab::program("haproxy")).arg("-f").arg(settings));
    lab.client.reaches(&Target { addresses: vec![front], protocol: Protocol::Tcp }, &[&lab.a]);

    // The rounds alternate, so that noise falls on both.
    let contenders = [("userspace", service.cluster().addresses[0]), ("haproxy", front)];
    let round =
        |_| contenders.map(|(_, address)| (throughput(&lab.client, address), connection_rate(&lab.client, address)));
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    let row = |(index, (contender, _)): (usize, (&'static str, _))| {
        let mut row = Row::new(contender);
        row.put(Measure::Throughput, rounds.iter().map(|round| round[index].0));
        row.put(Measure::ConnectionRate, rounds.iter().map(|round| round[index].1));
        row
    };
    Section::new("The relay beside HAProxy", contenders.into_iter().enumerate().map(row))
}

/// One stream, echoed. Counts the bytes that come back.
fn throughput(client: &Host, address: SocketAddr) -> f64 {
    let socket = &Stream::open(client, address).socket;
    let started = Instant::now();
    let bytes = std::thread::scope(|scope| {
        scope.spawn(|| {
            let block = vec![0; 1 << 18];
            while started.elapsed() < ROUND {
                (&*socket).write_all(&block).expect("the stream lives");
            }
            socket.shutdown(std::net::Shutdown::Write).expect("the stream lives");
        });
        let mut block = vec![0; 1 << 18];
        std::iter::from_fn(|| Some((&*socket).read(&mut block).expect("the stream lives")).filter(|length| *length > 0))
            .sum::<usize>()
    });
    bytes as f64 * 8e-9 / started.elapsed().as_secs_f64()
}

fn connection_rate(client: &Host, address: SocketAddr) -> f64 {
    let started = Instant::now();
    let dial = || std::iter::from_fn(|| (started.elapsed() < ROUND).then(|| Stream::open(client, address))).count();
    let connections: usize = std::thread::scope(|scope| {
        let clients: Vec<_> = (0..CLIENTS).map(|_| scope.spawn(dial)).collect();
        clients.into_iter().map(|client| client.join().expect("a client ends")).sum()
    });
    connections as f64 / started.elapsed().as_secs_f64()
}
