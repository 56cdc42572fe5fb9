//! SCTP between the kernel's own sockets.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use nix::libc::IPPROTO_SCTP;
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::{Ipv4RecvErr, Ipv6RecvErr};
use socket2::{Socket, Type};

use crate::support::*;

const PATIENCE: Duration = Duration::from_secs(2);
/// More than a packet holds.
const MESSAGE: [u8; 4000] = [7; 4000];

pub fn associations_are_carried(lab: &Lab<'_>) {
    load_modules(&["sctp"]);
    let backends = [&lab.a, &lab.b];
    let open = publish(lab, lab.service("open", Sctp).with_node_port().to(&backends));
    let sticky = publish(lab, lab.service("sticky", Sctp).sticky(3600).to(&backends));
    let empty = publish(lab, lab.service("empty", Sctp));
    let proxy = start(lab, &[]);

    for family in Family::ALL {
        let servers = backends.map(|host| Server::start(host, family));
        let address = |target: Target| target.only(family).addresses[0];
        let round = |client, target| {
            BTreeSet::from_iter((0..24).map(|_| exchange(client, address(Target::clone(target)), &servers)))
        };
        let both_see = |source: &Host| BTreeSet::from(backends.map(|it| (it.name, source.addresses[family])));
        let (inner, outer, pinned) = (open.cluster(), open.node_port(&lab.node1), sticky.cluster());
        assert_eq!(round(&lab.client, &inner), both_see(&lab.client));
        let masqueraded = round(&lab.outside, &outer);
        assert!(masqueraded.len() == 2 && masqueraded.is_disjoint(&both_see(&lab.outside)), "{masqueraded:?}");
        assert_eq!(round(&lab.client, &pinned).len(), 1, "backends under affinity");
        let refusal = associate(&lab.client, address(empty.cluster())).map(drop).map_err(|error| error.kind());
        assert_eq!(refusal, Err(io::ErrorKind::ConnectionRefused), "{family} without endpoints");
        let probed = crate::probe::explain(lab, &address(open.cluster()).to_string());
        let outcomes = probed["probe"]["attempts"].as_array().expect("attempts").iter().map(|it| &it["outcome"]);
        assert_eq!(Vec::from_iter(outcomes), ["answered"; 3], "{probed}");
    }

    let take_node_port = |family: Family| {
        let address = SocketAddr::new(lab.node1.addresses[family], open.node_port_number());
        bound(&lab.node1, address).map(drop).map_err(|error| error.kind())
    };
    eventually("the NodePort is held", || {
        let attempts = Family::ALL.map(take_node_port);
        require(attempts == [Err(io::ErrorKind::AddrInUse); 2], attempts)
    });
    assert!(proxy.stop().success());
    assert_eq!(Family::ALL.map(take_node_port), [Ok(()); 2], "the NodePort once the proxy has gone");
}

struct Server {
    name: &'static str,
    listener: Socket,
}

impl Server {
    fn start(host: &Host, family: Family) -> Self {
        let listener = bound(host, (host.addresses[family], 8080).into()).expect("the port is free");
        listener.listen(8).and(listener.set_nonblocking(true)).expect("a listener");
        Self { name: host.name, listener }
    }
}

/// With a single address, an end names none inside its packets, where NAT would not reach it.
fn bound(host: &Host, address: SocketAddr) -> io::Result<Socket> {
    let socket = host.socket(Family::of(address.ip()), Type::STREAM, IPPROTO_SCTP);
    socket.set_read_timeout(Some(stretched(PATIENCE)))?;
    socket.bind(&address.into())?;
    Ok(socket)
}

fn associate(client: &Host, target: SocketAddr) -> io::Result<Socket> {
    let socket = bound(client, (client.addresses[Family::of(target.ip())], 0).into())?;
    // Without this, Linux's SCTP takes "port unreachable" for a passing fault, and keeps trying.
    if target.is_ipv6() { setsockopt(&socket, Ipv6RecvErr, &true) } else { setsockopt(&socket, Ipv4RecvErr, &true) }?;
    socket.connect_timeout(&target.into(), stretched(PATIENCE))?;
    Ok(socket)
}

/// Sends a message each way over a new association. Returns the backend, and the source that it saw.
fn exchange(client: &Host, target: SocketAddr, servers: &[Server]) -> (&'static str, std::net::IpAddr) {
    let near = associate(client, target).unwrap_or_else(|error| panic!("{} to {target}: {error}", client.name));
    let (name, (far, source)) = eventually("a backend has the association", || {
        servers.iter().find_map(|it| Some((it.name, it.listener.accept().ok()?))).ok_or("none".into())
    });
    for (mut from, mut to) in [(&near, &far), (&far, &near)] {
        let mut received = [0; MESSAGE.len()];
        let result = from.write_all(&MESSAGE).and_then(|()| to.read_exact(&mut received));
        assert!(result.is_ok() && received == MESSAGE, "between {} and {name} at {target}: {result:?}", client.name);
    }
    (name, source.as_socket().expect("an IP address").ip())
}
