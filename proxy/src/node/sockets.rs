//! The sockets in the node's network namespace, and who owns them. A pod cannot see the processes behind them.

use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage, NetlinkPayload, Nla};
use netlink_packet_sock_diag::constants::{AF_INET, AF_INET6, IPPROTO_TCP};
use netlink_packet_sock_diag::{SockDiagMessage, inet, unix};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use procfs::process::{FDTarget, Process};

// From linux/unix_diag.h.
const SHOW_UID: u32 = 0x40;
const UID: u16 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tcp {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub inode: u32,
}

/// Root, or the user as whom the agent has been given root's capabilities.
pub fn is_trusted(uid: u32) -> bool {
    uid == 0 || uid == nix::unistd::geteuid().as_raw()
}

pub fn roots_listeners() -> io::Result<Vec<Tcp>> {
    roots_tcp(inet::StateFlags::LISTEN)
}

pub fn roots_connections() -> io::Result<Vec<Tcp>> {
    roots_tcp(inet::StateFlags::ESTABLISHED)
}

/// The names of root's abstract stream sockets that listen.
pub fn roots_abstract_names() -> io::Result<Vec<Vec<u8>>> {
    let show_flags = unix::ShowFlags::NAME | unix::ShowFlags::from_bits_retain(SHOW_UID);
    let request = unix::UnixRequest { state_flags: unix::StateFlags::LISTEN, inode: 0, show_flags, cookie: [0; 8] };
    let mut names = Vec::new();
    dump(SockDiagMessage::UnixRequest(request), |answer| {
        let SockDiagMessage::UnixResponse(socket) = answer else { return };
        let owner = socket.nlas.iter().find(|it| it.kind() == UID && it.value_len() == 4).map(|attribute| {
            let mut uid = [0; 4];
            attribute.emit_value(&mut uid);
            u32::from_ne_bytes(uid)
        });
        if let Some(unix::nlas::UnixDiagName::Abstract(name)) = socket.name()
            && owner.is_none_or(is_trusted)
        {
            names.push(name.clone());
        }
    })?;
    Ok(names)
}

/// The inodes of this process's sockets.
pub fn own() -> HashSet<u32> {
    let descriptors = Process::myself().and_then(|process| process.fd()).into_iter().flatten().flatten();
    descriptors
        .filter_map(|it| if let FDTarget::Socket(inode) = it.target { Some(inode as u32) } else { None })
        .collect()
}

fn roots_tcp(states: inet::StateFlags) -> io::Result<Vec<Tcp>> {
    let mut found = Vec::new();
    for (family, socket_id) in [(AF_INET, inet::SocketId::new_v4()), (AF_INET6, inet::SocketId::new_v6())] {
        let (extensions, states) = (inet::ExtensionFlags::empty(), inet::StateFlags::from_bits_retain(states.bits()));
        let request = inet::InetRequest { family, protocol: IPPROTO_TCP, extensions, states, socket_id };
        dump(SockDiagMessage::InetRequest(request), |answer| {
            let SockDiagMessage::InetResponse(socket) = answer else { return };
            let (id, inode) = (&socket.header.socket_id, socket.header.inode);
            let local = SocketAddr::new(id.source_address.to_canonical(), id.source_port);
            let remote = SocketAddr::new(id.destination_address.to_canonical(), id.destination_port);
            found.extend(is_trusted(socket.header.uid).then_some(Tcp { local, remote, inode }));
        })?;
    }
    Ok(found)
}

fn dump(request: SockDiagMessage, mut visit: impl FnMut(SockDiagMessage)) -> io::Result<()> {
    let mut message = NetlinkMessage::from(request);
    message.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    let socket = Socket::new(NETLINK_SOCK_DIAG)?;
    socket.send(&bytes, 0)?;
    loop {
        let datagram = socket.recv_from_full()?.0;
        let mut rest = &datagram[..];
        while let Ok(length) = NetlinkBuffer::new_checked(rest).map(|header| header.length() as usize) {
            // Anybody can give a socket a path that does not decode, which must hide no other.
            match NetlinkMessage::deserialize(&rest[..length]).map(|message| message.payload) {
                Ok(NetlinkPayload::InnerMessage(answer)) => visit(answer),
                Ok(NetlinkPayload::Done(done)) if done.code < 0 => {
                    return Err(io::Error::from_raw_os_error(-done.code));
                }
                Ok(NetlinkPayload::Done(_)) => return Ok(()),
                Ok(NetlinkPayload::Error(error)) => return Err(error.to_io()),
                _ => {}
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
