//! Direct return's tunnel on the wire. The rules, the edge path and other nodes, of any release, must agree on it.

use std::net::IpAddr;

use model::{Family, Peer};

/// What both devices' names begin with.
pub const DEVICE_PREFIX: &str = "fairlead";
/// The first word of a VXLAN header.
pub const VXLAN_FLAGS: u32 = 0x0800_0000;

/// Where the parts of a probe lie, counted from its UDP header: the frontend's protocol, the prober's cookie, and a
/// number for this one probe.
pub const PROBE_PROTOCOL_AT: u32 = 8;
pub const PROBE_COOKIE_AT: u32 = 12;
pub const PROBE_NUMBER_AT: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Device {
    /// Carries a packet to the node that its row names.
    First,
    /// Carries one that is passed on: in search of its connection, or as a fragment to be put together.
    Onward,
}

impl Device {
    pub const ALL: [Self; 2] = [Self::First, Self::Onward];

    pub fn name(self) -> String {
        format!("{DEVICE_PREFIX}{}", self as u8)
    }

    /// It is fixed, as the rules name it, and are written before there is a device.
    pub fn index(self) -> u32 {
        6_403_000 + self as u32
    }

    pub fn with_index(index: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.index() == index)
    }

    /// That of the receiver.
    pub fn vni(self, Peer { key, .. }: Peer) -> u32 {
        u32::from_be_bytes([0, key[0], key[1], key[2] & !1 | self as u8])
    }
}

pub fn mac(Peer { key, .. }: Peer) -> [u8; 6] {
    [2, key[3], key[4], key[5], key[6], key[7]]
}

/// Tells the answers to a node's probes from a stranger's packets.
pub fn cookie(Peer { key, .. }: Peer) -> u32 {
    u32::from_be_bytes([key[8], key[9], key[10], key[11]])
}

/// The next hop that stands for the peer, on either device.
pub fn gateway(address: IpAddr, family: Family) -> IpAddr {
    match address {
        IpAddr::V4(address) if family == Family::V6 => address.to_ipv6_mapped().into(),
        _ => address,
    }
}
