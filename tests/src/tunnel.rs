//! Packets for direct return's tunnel, made as a stranger would make them who has read a node's device.

use std::net::{IpAddr, SocketAddr};

use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep};
use serde_json::Value;

use crate::{Family, Fleet, Host};

#[derive(Clone, Copy)]
pub struct Entrance {
    pub vni: u32,
    pub mac: [u8; 6],
}

impl Entrance {
    pub const PORT: u16 = 6403;

    pub fn of(node: &Host, device: &str) -> Self {
        let link: Value =
            serde_json::from_str(&node.sh(&format!("ip -json -details link show {device}"))).expect("a VXLAN device");
        let mac = link[0]["address"]
            .as_str()
            .expect("a VXLAN device")
            .split(':')
            .map(|it| u8::from_str_radix(it, 16).expect("a VXLAN device"));
        Self {
            vni: link[0]["linkinfo"]["info_data"]["id"].as_u64().expect("a VXLAN device") as u32,
            mac: Vec::from_iter(mac).try_into().expect("a packet"),
        }
    }

    pub fn header(self) -> Vec<u8> {
        [0x0800_0000, self.vni << 8].map(u32::to_be_bytes).concat()
    }

    fn start(self, from: IpAddr, to: IpAddr) -> (Vec<u8>, PacketBuilderStep<IpHeaders>) {
        let frame = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 9], self.mac);
        let packet = match (from, to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => frame.ipv4(from.octets(), to.octets(), 64),
            (IpAddr::V6(from), IpAddr::V6(to)) => frame.ipv6(from.octets(), to.octets(), 64),
            _ => panic!("{from} and {to} are of different families"),
        };
        (self.header(), packet)
    }

    /// An empty datagram from the customer, which a backend counts and does not answer.
    pub fn datagram(self, to: SocketAddr) -> Vec<u8> {
        let (mut bytes, packet) = self.start(Fleet::customer_address(Family::of(to.ip()), 1), to.ip());
        packet.udp(fastrand::u16(10_000..), to.port()).write(&mut bytes, &[]).expect("a packet");
        bytes
    }

    /// A segment of a connection that no node knows.
    pub fn stray(self, to: SocketAddr) -> Vec<u8> {
        let (mut bytes, packet) = self.start(Fleet::customer_address(Family::of(to.ip()), 1), to.ip());
        packet.tcp(fastrand::u16(10_000..), to.port(), 1, 1000).ack(1).write(&mut bytes, &[]).expect("a packet");
        bytes
    }
}
