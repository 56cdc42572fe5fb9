//! A probe: a packet from a frontend to this node, wrapped for a peer's tunnel. The peer's rules send it back.

use std::net::SocketAddr;

use etherparse::PacketBuilder;
use model::{Peer, Protocol, Tunnel};

use crate::node::tunnel::{self, Device, VXLAN_FLAGS};

const TTL: u8 = 64;

/// The payload of a UDP datagram to the peer's tunnel port.
pub fn build(
    tunnel: &Tunnel,
    peer: Peer,
    (frontend, protocol): (SocketAddr, Protocol),
    number: u32,
) -> Option<Vec<u8>> {
    use std::net::IpAddr::{V4, V6};
    let frame = PacketBuilder::ethernet2(tunnel::mac(tunnel.own), tunnel::mac(peer));
    let packet = match (frontend.ip(), tunnel.address) {
        (V4(from), V4(to)) => frame.ipv4(from.octets(), to.octets(), TTL),
        (V6(from), V6(to)) => frame.ipv6(from.octets(), to.octets(), TTL),
        _ => return None,
    };
    let payload = [[protocol as u8, 0, 0, 0], tunnel::cookie(tunnel.own).to_be_bytes(), number.to_be_bytes()];
    let mut bytes = [VXLAN_FLAGS, Device::First.vni(peer) << 8].map(u32::to_be_bytes).concat();
    packet.udp(frontend.port(), tunnel.port).write(&mut bytes, payload.as_flattened()).ok()?;
    Some(bytes)
}
