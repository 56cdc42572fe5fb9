//! The wiring. Every address is from a private or documentation range, in namespaces linked to nothing outside.
//!
//! ```text
//!   client  a  a2          b  b2
//!       \   |  /            \ /
//!        node1 ─────┬───── node2        outside, which routes Service addresses through node1
//!                 fabric ─────────────────┘
//!       (a bridge, the control plane, and "elsewhere")
//! ```

use crate::host::unique_number;
use crate::{Family, Host};

pub const CLUSTER_CIDRS: [&str; 2] = ["10.244.0.0/16", "fd00:244::/32"];
pub const SERVICE_CIDRS: [&str; 2] = ["10.96.0.0/12", "fd00:96::/108"];
/// External and load balancer addresses. If no node takes a packet for one, the fabric answers as "elsewhere".
pub(crate) const EXTERNAL_CIDRS: [&str; 2] = ["198.51.100.0/24", "2001:db8:100::/64"];

/// How pods are attached to their node, and how nodes carry pod traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wiring {
    /// A bridge `cni0` per node, and plain routes between nodes.
    Bridge,
    /// A route per pod, over an interface `pod-NAME` that has no address.
    Routed,
    /// Bridges, joined by a tunnel.
    Vxlan,
}

impl Wiring {
    pub const ALL: [Self; 3] = [Self::Bridge, Self::Routed, Self::Vxlan];
}

pub(crate) fn pod_cidrs(node: u8) -> [String; 2] {
    [format!("10.244.{node}.0/24"), format!("fd00:244:{node}::/64")]
}

fn on_fabric(number: u8) -> [String; 2] {
    [format!("192.0.2.{number}"), format!("2001:db8::{number}")]
}

fn in_pod_range(node: u8, number: u8) -> [String; 2] {
    [format!("10.244.{node}.{number}"), format!("fd00:244:{node}::{number}")]
}

fn node_addresses(node: u8) -> [String; 2] {
    on_fabric(10 + node)
}

fn addresses_on(device: &str, [v4, v6]: &[String; 2]) -> String {
    format!("address add {v4}/24 dev {device}\naddress add {v6}/64 dev {device}\nlink set {device} up\n")
}

fn routes(to: &[impl AsRef<str>; 2], via: &[String; 2]) -> String {
    format!("route add {} via {}\nroute add {} via {}\n", to[0].as_ref(), via[0], to[1].as_ref(), via[1])
}

const DEFAULT: [&str; 2] = ["0.0.0.0/0", "::/0"];

pub(crate) fn fabric() -> Host {
    let fabric = Host::start("elsewhere", on_fabric(1), None, None);
    let [v4, v6] = on_fabric(1);
    let mut commands =
        "link set lo up\nlink add fabric address 02:00:00:00:00:01 type bridge mcast_snooping 0\n".to_owned();
    commands += &addresses_on("fabric", &on_fabric(1));
    commands.extend([1, 2, 3, 4].map(|node| routes(&pod_cidrs(node), &node_addresses(node))));
    // Replies to the outside client go back the way they came, so that node1 sees both directions.
    commands += &routes(&on_fabric(100), &node_addresses(1));
    fabric.ip(&commands);
    bridge_netfilter(&fabric, false);
    fabric.nft(&format!(
        "table inet elsewhere {{
            chain catch {{
                type nat hook prerouting priority dstnat
                meta l4proto {{ tcp, udp }} ip daddr {{ {}, {} }} dnat ip to {v4}:8080
                meta l4proto {{ tcp, udp }} ip6 daddr {{ {}, {} }} dnat ip6 to [{v6}]:8080
            }}
        }}",
        SERVICE_CIDRS[0], EXTERNAL_CIDRS[0], SERVICE_CIDRS[1], EXTERNAL_CIDRS[1],
    ));
    fabric
}

pub(crate) fn bridge_netfilter(host: &Host, on: bool) {
    for family in Family::ALL {
        host.sysctl(
            family.pick("bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables"),
            if on { "1" } else { "0" },
        );
    }
}

/// Returns the name of the fabric's end. The MAC address is fixed, so the fabric's neighbour table never goes stale.
fn plug(fabric: &Host, host: &Host, number: u8) -> String {
    let port = format!("port{}", unique_number());
    fabric.ip(&format!(
        "link add {port} type veth peer name eth0 address 02:00:00:00:01:{number:02x} netns {}\nlink set {port} master fabric up",
        host.pid()
    ));
    port
}

/// A namespace takes its time to go, and the next lab has the same addresses.
pub(crate) fn unplug(fabric: &Host, ports: &[String]) {
    fabric.ip(&String::from_iter(ports.iter().map(|port| format!("link set {port} nomaster\n"))));
}

/// Makes the fabric's end of a link act like a wire to XDP at the other: checksums arrive finished, and frames that XDP
/// sends are received, which a veth does only while it polls.
pub(crate) fn fit_for_xdp(fabric: &Host, port: &str) {
    fabric.sh(&format!("ethtool --features {port} tx off gro on"));
}

pub(crate) fn outside(fabric: &Host) -> (Host, String) {
    let outside = Host::start("outside", on_fabric(100), None, None);
    let port = plug(fabric, &outside, 100);
    outside.ip(&format!(
        "link set lo up\n{}{}",
        addresses_on("eth0", &on_fabric(100)),
        routes(&DEFAULT, &node_addresses(1))
    ));
    (outside, port)
}

pub(crate) fn node(fabric: &Host, name: &'static str, number: u8, wiring: Wiring) -> (Host, String) {
    let node = Host::start(name, node_addresses(number), Some(name), None);
    let (port, peer) = (plug(fabric, &node, number), first_peer(number));
    node.sysctl("ipv4/ip_forward", "1");
    node.sysctl("ipv6/conf/all/forwarding", "1");
    let mut commands =
        format!("link set lo up\n{}{}", addresses_on("eth0", &node_addresses(number)), routes(&DEFAULT, &on_fabric(1)));
    if wiring != Wiring::Routed {
        commands += &format!("link add cni0 address 02:00:00:00:02:{number:02x} type bridge mcast_snooping 0\n");
        commands += &addresses_on("cni0", &in_pod_range(number, 1));
    }
    if wiring == Wiring::Vxlan {
        let ([local, _], [remote, _]) = (node_addresses(number), node_addresses(peer));
        commands += &format!("link add tunnel type vxlan id 1 local {local} remote {remote} dstport 4789 dev eth0\n");
        commands += &addresses_on("tunnel", &in_pod_range(0, number));
    }
    node.ip(&(commands + &routes_to_pods(peer, wiring)));
    bridge_netfilter(&node, true);
    (node, port)
}

/// The node whose pods a node reaches from its start.
pub(crate) fn first_peer(node: u8) -> u8 {
    if node == 1 { 2 } else { 1 }
}

/// Lets it reach one more node's pods.
pub(crate) fn join(node: &Host, peer: u8, wiring: Wiring) {
    if wiring == Wiring::Vxlan {
        node.sh(&format!("bridge fdb append 00:00:00:00:00:00 dev tunnel dst {}", node_addresses(peer)[0]));
    }
    node.ip(&routes_to_pods(peer, wiring));
}

fn routes_to_pods(peer: u8, wiring: Wiring) -> String {
    routes(&pod_cidrs(peer), &if wiring == Wiring::Vxlan { in_pod_range(0, peer) } else { node_addresses(peer) })
}

pub(crate) fn pod(node: &Host, node_number: u8, name: &'static str, number: u8, wiring: Wiring) -> Host {
    let addresses = in_pod_range(node_number, number);
    let pod = Host::start(name, addresses.clone(), node.node, Some(node));
    let ([v4, v6], port) = (&addresses, format!("pod-{name}"));
    let mtu = if wiring == Wiring::Vxlan { 1450 } else { 1500 };
    let veth =
        format!("link add {port} mtu {mtu} type veth peer name eth0 mtu {mtu} netns {}\nlink set {port} up", pod.pid());
    if wiring == Wiring::Routed {
        node.ip(&format!(
            "{veth}\naddress add fe80::1/64 dev {port}\nroute add {v4} dev {port}\nroute add {v6} dev {port}"
        ));
        pod.ip(&format!(
            "link set lo up\nlink set eth0 up\naddress add {v4} dev eth0\naddress add {v6} dev eth0
             route add 0.0.0.0/0 via inet6 fe80::1 dev eth0\nroute add ::/0 via fe80::1 dev eth0"
        ));
    } else {
        node.ip(&format!("{veth}\nlink set {port} master cni0\nlink set {port} type bridge_slave hairpin on"));
        pod.ip(&format!(
            "link set lo up\n{}{}",
            addresses_on("eth0", &addresses),
            routes(&DEFAULT, &in_pod_range(node_number, 1))
        ));
    }
    pod
}
