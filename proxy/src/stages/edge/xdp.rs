//! Asks the kernel what XDP can do on a device.

use ebpf::edge::XdpAbilities;
use nfnetlink::{Request, Socket};

use super::devices::Link;

// From linux/genetlink.h and linux/netdev.h.
const CONTROLLER: u16 = 0x10;
const GET_FAMILY: u8 = 3;
const FAMILY_ID: u16 = 1;
const FAMILY_NAME: u16 = 2;
const GET_DEVICE: u8 = 1;
const DEVICE_INDEX: u16 = 1;
const XDP_FEATURES: u16 = 3;
const REDIRECTS: u64 = 1 << 1;
const RECEIVES: u64 = 1 << 2;

/// For a device that has the program in its driver. Before Linux 6.3 the kernel tells nothing.
pub fn abilities(link: &Link) -> XdpAbilities {
    let features = features(link.index).unwrap_or(0);
    let (redirects, receives) = (features & REDIRECTS != 0, features & RECEIVES != 0);
    // A veth loses the frames that it sends unless its peer polls for them, and only then says that it receives any.
    XdpAbilities { turns: receives || !link.is_veth, redirects, receives }
}

fn features(index: u32) -> Option<u64> {
    let mut socket = Socket::open_generic().ok()?;
    let lookup = Request::generic(CONTROLLER, GET_FAMILY).text(FAMILY_NAME, "netdev");
    let family = socket.ask(&lookup, |answer| answer.attributes().get(FAMILY_ID)?.array()).ok()?;
    let request =
        Request::generic(u16::from_ne_bytes(family), GET_DEVICE).attribute(DEVICE_INDEX, &index.to_ne_bytes());
    socket.ask(&request, |answer| answer.attributes().get(XDP_FEATURES)?.array()).ok().map(u64::from_ne_bytes)
}
