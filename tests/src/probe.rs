//! Real connections, one at a time.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering;
use std::time::Duration;

use socket2::{Socket, Type};

use crate::wait::stretched;
use crate::{Family, Host, PerFamily, Protocol, eventually, require, sctp};

/// Silence for this long counts as a drop.
pub(crate) const SILENCE: Duration = Duration::from_millis(300);
/// For an answer that must come, from a backend that may wait for a CPU.
pub(crate) const ANSWER: Duration = Duration::from_secs(5);
/// Ends before the first retransmission, which would hide a lost SYN. A handshake waits for no process.
const HANDSHAKE: Duration = Duration::from_millis(900);

/// A port to dial, in one family or both.
#[derive(Clone, Debug)]
pub struct Target {
    pub addresses: Vec<SocketAddr>,
    pub protocol: Protocol,
}

impl Target {
    pub fn new(addresses: &PerFamily<IpAddr>, port: u16, protocol: Protocol) -> Self {
        Self { addresses: Family::ALL.map(|family| SocketAddr::new(addresses[family], port)).into(), protocol }
    }

    pub fn at(address: &str, port: u16, protocol: Protocol) -> Self {
        Self { addresses: vec![SocketAddr::new(address.parse().expect("an address"), port)], protocol }
    }

    pub fn only(mut self, family: Family) -> Self {
        self.addresses.retain(|address| family.holds(address.ip()));
        assert!(!self.addresses.is_empty(), "the target has no {family} address");
        self
    }

    pub fn port(mut self, port: u16) -> Self {
        self.addresses.iter_mut().for_each(|address| address.set_port(port));
        self
    }

    pub fn over(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Answer {
    pub backend: String,
    pub port: u16,
    /// The source address that the backend saw.
    pub source: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Answered(Answer),
    Refused,
    Silent,
    Failed(String),
}

impl Outcome {
    pub(crate) fn of(greeting: io::Result<Vec<u8>>) -> Self {
        use io::ErrorKind::*;
        let parse = |text: &str| {
            let mut words = text.lines().next()?.split(' ');
            Some(Answer {
                backend: words.next()?.into(),
                port: words.next()?.parse().ok()?,
                source: words.next()?.parse().ok()?,
            })
        };
        match greeting.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()) {
            Ok(text) => parse(&text).map_or(Self::Failed(format!("answered {text:?}")), Self::Answered),
            Err(error) if error.kind() == ConnectionRefused => Self::Refused,
            Err(error) if matches!(error.kind(), TimedOut | WouldBlock) => Self::Silent,
            Err(error) => Self::Failed(error.to_string()),
        }
    }

    pub fn backend(&self) -> Option<&str> {
        if let Self::Answered(answer) = self { Some(&answer.backend) } else { None }
    }
}

pub(crate) fn receive(mut socket: &Socket) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0; 256];
    let length = socket.read(&mut buffer)?;
    buffer.truncate(length);
    Ok(buffer)
}

/// A packet that the sender's own firewall refuses fails with EPERM. Whether it was rejected shows on the next read.
pub(crate) fn send(socket: &Socket, bytes: &[u8]) -> io::Result<()> {
    match socket.send(bytes) {
        Err(error) if error.kind() != io::ErrorKind::PermissionDenied => Err(error),
        _ => Ok(()),
    }
}

impl Host {
    /// A socket for `target`, bound to `source` if there is one, and not yet connected.
    pub fn client_socket(&self, source: Option<SocketAddr>, target: SocketAddr, protocol: Protocol) -> Socket {
        let (kind, number) = match protocol {
            Protocol::Tcp => (Type::STREAM, 0),
            Protocol::Udp => (Type::DGRAM, 0),
            Protocol::Sctp => (Type::RAW, sctp::PROTOCOL),
        };
        let socket = self.socket(Family::of(target.ip()), kind, number);
        socket.set_read_timeout(Some(stretched(SILENCE))).expect("a socket");
        if protocol == Protocol::Tcp {
            // Closing with a reset leaves nothing in TIME_WAIT, so a port can be used again at once.
            socket.set_linger(Some(Duration::ZERO)).expect("a socket");
        }
        if let Some(source) = source {
            if source.is_ipv6() { socket.set_freebind_v6(true) } else { socket.set_freebind_v4(true) }
                .expect("a socket");
            socket.bind(&source.into()).unwrap_or_else(|error| panic!("{} cannot bind {source}: {error}", self.name));
        }
        socket
    }

    /// One new connection.
    pub fn probe(&self, target: SocketAddr, protocol: Protocol) -> Outcome {
        self.probe_with(None, target, protocol, SILENCE)
    }

    /// Gives up on silence quickly only if silence is what should come. A connect can miss the ICMP error that answers
    /// its first SYN, and then learns of it a second later.
    pub fn probe_expecting(&self, silence: bool, target: SocketAddr, protocol: Protocol) -> Outcome {
        self.probe_with(
            None,
            target,
            protocol,
            if silence || protocol != Protocol::Tcp { SILENCE } else { 5 * SILENCE },
        )
    }

    pub fn probe_from(&self, source: IpAddr, target: SocketAddr, protocol: Protocol) -> Outcome {
        self.probe_with(Some(SocketAddr::new(source, 0)), target, protocol, SILENCE)
    }

    pub fn probe_with(
        &self,
        source: Option<SocketAddr>,
        target: SocketAddr,
        protocol: Protocol,
        patience: Duration,
    ) -> Outcome {
        self.exchange(source, target, protocol, [patience; 2])
    }

    /// One new connection, which must be answered at its first attempt.
    pub fn probe_once(&self, target: SocketAddr, protocol: Protocol) -> Outcome {
        self.exchange(None, target, protocol, [HANDSHAKE, ANSWER])
    }

    fn exchange(
        &self,
        source: Option<SocketAddr>,
        target: SocketAddr,
        protocol: Protocol,
        patience: [Duration; 2],
    ) -> Outcome {
        // A datagram from a port that was used lately would join the old flow, so each probe gets its own.
        let fresh_port = 1024 + (self.memory.probes.fetch_add(1, Ordering::Relaxed) % 28_000) as u16;
        let family = Family::of(target.ip());
        let source = match source.unwrap_or(SocketAddr::new(family.unspecified(), 0)) {
            any if protocol == Protocol::Udp && any.port() == 0 => Some(SocketAddr::new(any.ip(), unused(fresh_port))),
            _ => source,
        };
        let (socket, [to_connect, to_answer]) = (self.client_socket(source, target, protocol), patience.map(stretched));
        let exchange = || {
            socket.set_read_timeout(Some(to_answer))?;
            match protocol {
                Protocol::Tcp => socket.connect_timeout(&target.into(), to_connect)?,
                Protocol::Udp => socket.connect(&target.into()).and_then(|()| send(&socket, b"?"))?,
                Protocol::Sctp => {
                    socket.connect(&SocketAddr::new(target.ip(), 0).into())?;
                    send(&socket, &sctp::init(fresh_port, target.port()))?;
                    loop {
                        if let Some(text) = sctp::greeting(family, &receive(&socket)?, (fresh_port, target.port())) {
                            return Ok(text.to_vec());
                        }
                    }
                }
            }
            receive(&socket)
        };
        Outcome::of(exchange())
    }

    /// A new link takes a moment to pass packets, which a scenario must not mistake for a drop.
    pub(crate) fn waits_for(&self, host: &Host) {
        for family in Family::ALL {
            eventually(&format!("{} reaches {} over {family}", self.name, host.name), || {
                let outcome = self.probe((host.addresses[family], 8080).into(), Protocol::Tcp);
                require(outcome.backend() == Some(host.name), &outcome)
            });
        }
    }

    /// The head and the body of the answer to a GET.
    pub fn http(&self, address: SocketAddr, path: &str) -> Result<(String, String), String> {
        let mut socket = self.client_socket(None, address, Protocol::Tcp);
        let mut text = String::new();
        let mut exchange = || {
            socket.connect_timeout(&address.into(), stretched(SILENCE))?;
            socket.set_read_timeout(Some(stretched(Duration::from_secs(10))))?;
            socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
            socket.read_to_string(&mut text)
        };
        exchange().map_err(|error| error.to_string())?;
        text.split_once("\r\n\r\n").map(|(head, body)| (head.to_owned(), body.to_owned())).ok_or(text)
    }

    /// Waits until a GET gives this status, and returns the head and the body.
    #[track_caller]
    pub fn gets_status(&self, address: SocketAddr, path: &str, status: u16) -> (String, String) {
        eventually(&format!("{} gets {status} from {address}{path}", self.name), || {
            let answer = self.http(address, path)?;
            require(answer.0.split(' ').nth(1) == Some(&status.to_string()), &answer).map(|()| answer)
        })
    }
}

/// Steps over the ports on which hosts of the lab listen.
fn unused(port: u16) -> u16 {
    [4789, 6403, 8080, 8081].iter().position(|taken| *taken == port).map_or(port, |index| 1023 - index as u16)
}
