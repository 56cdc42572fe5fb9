//! The host itself: its addresses, its sockets, and the right to write its rules.

pub mod addresses;
pub mod allocator;
pub mod bridges;
pub mod lock;
pub mod sockets;
pub mod tuning;
pub mod tunnel;

use std::io;
use std::net::SocketAddr;

use model::{Family, Protocol};
use socket2::{Domain, Socket, Type};

/// Whether the kernel has this family switched on.
pub fn supports(family: Family) -> bool {
    family == Family::V4 || sysctl("net/ipv6/conf/all/disable_ipv6").is_ok_and(|value| value == "0")
}

/// Whether this process's root is not the machine's, as under rootless kind and k3s, or LXC.
pub fn in_user_namespace() -> bool {
    let whole_range = ["0", "0", "4294967295"];
    std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| !map.split_whitespace().eq(whole_range))
}

pub fn sysctl(name: &str) -> io::Result<String> {
    Ok(std::fs::read_to_string(format!("/proc/sys/{name}"))?.trim().to_owned())
}

pub fn set_sysctl(name: &str, value: &str) -> io::Result<()> {
    std::fs::write(format!("/proc/sys/{name}"), value)
}

pub fn forwarding_setting(family: Family) -> &'static str {
    family.pick("net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding")
}

/// The setting `nf_conntrack_NAME`, or else the kernel's `usual` seconds.
pub fn conntrack_timeout(name: &str, usual: u64) -> std::time::Duration {
    let seconds = sysctl(&format!("net/netfilter/nf_conntrack_{name}"));
    std::time::Duration::from_secs(seconds.ok().and_then(|text| text.parse().ok()).unwrap_or(usual))
}

/// Whether conntrack takes up a TCP connection whose beginning it has not seen.
pub fn picks_up_connections() -> bool {
    !sysctl("net/netfilter/nf_conntrack_tcp_loose").is_ok_and(|value| value == "0")
}

/// How many more entries conntrack can take before this share of its limit is in use.
pub fn conntrack_room(share: f64) -> Option<usize> {
    let [count, limit] = conntrack_use()?;
    Some((limit * share - count) as usize)
}

/// Conntrack entries in use, as a share of their limit.
pub fn conntrack_fill() -> Option<f64> {
    conntrack_use().map(|[count, limit]| count / limit)
}

/// The entries in use, and their limit.
pub fn conntrack_use() -> Option<[f64; 2]> {
    let read = |name| sysctl(&format!("net/netfilter/nf_conntrack_{name}")).ok()?.parse::<f64>().ok();
    Some([read("count")?, read("max").filter(|limit| *limit > 0.0)?])
}

/// The families that the kernel has switched on.
pub fn families() -> Vec<Family> {
    Family::ALL.into_iter().filter(|family| supports(*family)).collect()
}

/// The ports from which the kernel picks a socket's own.
pub fn ephemeral_ports() -> std::ops::RangeInclusive<u16> {
    let text = sysctl("net/ipv4/ip_local_port_range").unwrap_or_default();
    let mut ends = text.split_whitespace().filter_map(|end| end.parse().ok());
    ends.next().unwrap_or(32_768)..=ends.next().unwrap_or(60_999)
}

/// An unbound socket for `address`'s family alone, so that each family can have the same port.
pub fn socket_for(address: SocketAddr, protocol: Protocol) -> io::Result<Socket> {
    let kind = if protocol == Protocol::Udp { Type::DGRAM } else { Type::STREAM };
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), Some((protocol as i32).into()))?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    Ok(socket)
}

/// Held ports and relayed flows take a descriptor each, so use all that the process may have.
pub fn raise_descriptor_limit() -> u64 {
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
    let (soft, hard) = getrlimit(RLIMIT_NOFILE).unwrap_or((1024, 1024));
    if setrlimit(RLIMIT_NOFILE, hard, hard).is_ok() { hard } else { soft }
}

pub fn thread_cpu_time() -> std::time::Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Into::into).unwrap_or_default()
}
