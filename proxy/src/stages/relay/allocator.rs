//! Chooses and binds the ports on which the relay listens, for one family.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use model::Protocol;
use socket2::Socket;

use crate::config::PortRange;

const BACKLOG: i32 = 4096;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no {0} port is free in {1}; widen --proxy-port-range")]
    Full(Protocol, PortRange),
    #[error("the node has no address of this family")]
    NoAddress,
    #[error("the limit on open files is reached; raise it")]
    NoDescriptor,
    #[error("cannot listen: {0}")]
    Bind(#[from] io::Error),
}

pub struct Allocator {
    /// With none, the kernel chooses.
    range: Option<PortRange>,
    used: HashSet<(Protocol, u16)>,
    avoided: HashSet<(Protocol, u16)>,
    /// The search goes on from the last port given, so a freed port rests for as long as possible.
    last: HashMap<Protocol, u16>,
    /// Spares each further Service a search of the whole range.
    full: HashSet<Protocol>,
}

impl Allocator {
    pub fn new(range: Option<PortRange>) -> Self {
        Self { range, used: HashSet::new(), avoided: HashSet::new(), last: HashMap::new(), full: HashSet::new() }
    }

    /// Binds `number` if one is given and the range allows it, or else any free port.
    pub fn bind(&mut self, address: IpAddr, protocol: Protocol, number: Option<u16>) -> Result<(Socket, u16), Error> {
        let (socket, port) = match (self.range, number) {
            (Some(range), Some(number)) if !range.ports().contains(&number) => {
                return Err(Error::Full(protocol, range));
            }
            (Some(range), None) => self.search(address, protocol, range)?,
            _ => listen(SocketAddr::new(address, number.unwrap_or(0)), protocol)?,
        };
        self.used.insert((protocol, port));
        Ok((socket, port))
    }

    pub fn release(&mut self, protocol: Protocol, port: u16) {
        self.used.remove(&(protocol, port));
    }

    /// Keeps searches away from these ports, in place of those avoided so far.
    pub fn avoid(&mut self, ports: impl Iterator<Item = (Protocol, u16)>) {
        self.avoided = ports.collect();
    }

    pub fn avoids_any(&self) -> bool {
        !self.avoided.is_empty()
    }

    /// Forgets that the range was full.
    pub fn look_again(&mut self) {
        self.full.clear();
    }

    fn search(&mut self, address: IpAddr, protocol: Protocol, range: PortRange) -> Result<(Socket, u16), Error> {
        let (first, end) = range.ports().into_inner();
        let last = self.last.get(&protocol).copied().unwrap_or(end);
        let candidates = (last..=end).skip(1).chain(first..=last).take_while(|_| !self.full.contains(&protocol));
        for port in
            candidates.filter(|it| !self.used.contains(&(protocol, *it)) && !self.avoided.contains(&(protocol, *it)))
        {
            match listen(SocketAddr::new(address, port), protocol) {
                // Another program has it.
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                result => {
                    self.last.insert(protocol, port);
                    return Ok(result?);
                }
            }
        }
        self.full.insert(protocol);
        Err(Error::Full(protocol, range))
    }
}

fn listen(address: SocketAddr, protocol: Protocol) -> io::Result<(Socket, u16)> {
    let socket = crate::node::socket_for(address, protocol)?;
    if address.is_ipv6() {
        socket.set_freebind_v6(true)?;
    }
    // For TCP this only passes over the last run's closed connections. For UDP it would share the port.
    // Set before a bind to any port, it would narrow the kernel's search to a quarter of the range, which soon fills.
    socket.set_reuse_address(protocol == Protocol::Tcp && address.port() != 0)?;
    socket.bind(&address.into())?;
    if protocol == Protocol::Tcp {
        socket.set_reuse_address(true)?;
        super::tcp::tune(&socket)?;
        socket.listen(BACKLOG)?;
    }
    let port = socket.local_addr()?.as_socket().map_or(0, |bound| bound.port());
    Ok((socket, port))
}
