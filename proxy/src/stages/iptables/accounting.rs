//! The two nfacct counters that kube-proxy's iptables mode exports. They go by its names, so their values carry on.

use nfnetlink::{Request, Socket};

pub const INVALID_DROPS: &str = "ct_state_invalid_dropped_pkts";
pub const LOCALHOST_NODE_PORTS: &str = "localhost_nps_accepted_pkts";

const SUBSYSTEM: u8 = 7;
const NEW: u8 = 0;
const GET: u8 = 1;
const NAME: u16 = 1;
const PACKETS: u16 = 2;

/// Makes both counters, and returns whether they are there.
pub fn prepare() -> bool {
    let Ok(mut socket) = Socket::open() else { return false };
    [INVALID_DROPS, LOCALHOST_NODE_PORTS].into_iter().all(|name| {
        // One that exists is refused, and keeps its value.
        _ = socket.tell(&Request::new(SUBSYSTEM, NEW, 0).text(NAME, name), nix::libc::NLM_F_CREATE as u16);
        packets(&mut socket, name).is_some()
    })
}

pub fn packets(socket: &mut Socket, name: &str) -> Option<u64> {
    let request = Request::new(SUBSYSTEM, GET, 0).text(NAME, name);
    socket.ask(&request, |answer| answer.attributes().get(PACKETS)?.array()).ok().map(u64::from_be_bytes)
}

/// The match that counts, spelled as it is saved.
pub fn test(name: &str) -> String {
    format!("-m nfacct --nfacct-name  {name}")
}
