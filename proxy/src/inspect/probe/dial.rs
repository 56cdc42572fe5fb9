//! One connection of a probe.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use model::{Family, Protocol};
use nix::errno::Errno;
use nix::sys::socket::{setsockopt, sockopt};
use reports::explain::Outcome;
use socket2::{SockRef, Socket};
use tokio::io::Interest;
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use crate::node;

/// A flow's protocol, its client and what that dialled.
pub type Flow = (Protocol, SocketAddr, SocketAddr);

pub struct Dialled {
    pub outcome: Outcome,
    /// Whether the kernel would not even send it.
    pub was_forbidden: bool,
    /// What conntrack would go on showing as an open or unanswered flow.
    pub leftover: Option<Flow>,
}

/// They belong to the network namespace of the calling thread.
pub fn sockets<const N: usize>(address: SocketAddr, protocol: Protocol) -> io::Result<[Socket; N]> {
    // Asking for a socket would load the module, which takes the protocol away from SCTP stacks in user space.
    if protocol == Protocol::Sctp && !std::path::Path::new("/proc/net/sctp").exists() {
        return Err(io::Error::other("the kernel's sctp module is not loaded, and a probe does not load it"));
    }
    let open = |_| {
        let socket = node::socket_for(address, protocol)?;
        // Otherwise a UDP socket does not hear that a host or a network is unreachable.
        match (protocol, address) {
            (Protocol::Udp, SocketAddr::V4(_)) => setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?,
            (Protocol::Udp, SocketAddr::V6(_)) => setsockopt(&socket, sockopt::Ipv6RecvErr, &true)?,
            _ => {}
        }
        Ok(socket)
    };
    Ok((0..N).map(open).collect::<io::Result<Vec<_>>>()?.try_into().expect("there are as many"))
}

/// Gives the socket a port, and returns that.
pub fn bind(socket: &Socket, family: Family) -> io::Result<u16> {
    socket.bind(&SocketAddr::new(family.unspecified(), 0).into())?;
    Ok(socket.local_addr()?.as_socket().map_or(0, |it| it.port()))
}

/// Sends nothing.
pub fn source_towards(address: SocketAddr) -> Option<IpAddr> {
    let socket = node::socket_for(address, Protocol::Udp).ok()?;
    socket.connect(&address.into()).ok()?;
    Some(socket.local_addr().ok()?.as_socket()?.ip())
}

/// Over TCP and SCTP this is a handshake and a close. Over UDP it is one empty datagram.
pub async fn dial(socket: Socket, address: SocketAddr, protocol: Protocol, patience: Duration) -> Dialled {
    let begun = match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() == Some(Errno::EINPROGRESS as i32) => Ok(()),
        result => result,
    };
    let client = socket.local_addr().ok().and_then(|it| it.as_socket());
    let exchange = async {
        begun?;
        // The socket may also hold an ICMP error, which the kernel would report only when it gives up.
        let (answered, error) = if protocol == Protocol::Udp {
            socket.send(&[])?;
            let socket = UdpSocket::from_std(socket.into())?;
            let read = || (&*SockRef::from(&socket)).read(&mut [0]).map(drop);
            (timeout(patience, socket.async_io(Interest::READABLE | Interest::ERROR, read)).await, socket.take_error()?)
        } else {
            let stream = TcpStream::from_std(socket.into())?;
            (timeout(patience, stream.writable()).await, stream.take_error()?)
        };
        error.map_or(answered.unwrap_or_else(|elapsed| Err(elapsed.into())), Err)
    };
    let result = exchange.await.map_err(|error: io::Error| error.raw_os_error().map(Errno::from_raw));
    let outcome = match result {
        // A server may accept, and reset at once.
        Ok(()) | Err(Some(Errno::ECONNRESET | Errno::EPIPE)) => Outcome::Answered,
        Err(None | Some(Errno::ETIMEDOUT)) => Outcome::Silent,
        Err(Some(Errno::ECONNREFUSED | Errno::EPERM | Errno::ENOPROTOOPT | Errno::EPROTO)) => Outcome::Refused,
        Err(Some(_)) => Outcome::Unroutable,
    };
    let stays = protocol == Protocol::Udp || outcome != Outcome::Answered;
    Dialled {
        outcome,
        was_forbidden: result == Err(Some(Errno::EPERM)),
        leftover: client.filter(|_| stays).map(|client| (protocol, client, address)),
    }
}

/// So that the next `explain` or `top` does not count the probe's flows as a client's. They would expire anyway.
pub fn forget(flows: &[Flow]) {
    let Some(mut table) = flows.first().and_then(|_| conntrack::Table::open().ok()) else { return };
    for protocol in Protocol::ALL {
        let ours = flows.iter().filter(|it| it.0 == protocol).map(|it| (it.1, it.2));
        _ = table.judge_each(protocol as u8, ours, |_| conntrack::Fate::Deleted);
    }
}
