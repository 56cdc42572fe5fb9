//! A lab of four nodes behind a router, which spreads the Services' external addresses over them by ECMP.
//!
//! ```text
//!   customer ── router (the lab's outside) ── fabric ── node1 (a, a2), node2 (b, b2), node3 (c), node4 (d)
//! ```

use std::net::IpAddr;

use crate::network::{self, EXTERNAL_CIDRS};
use crate::{Family, Host, Lab, Proxy, Subject};

const CUSTOMER_CIDRS: [&str; 2] = ["172.20.0.0/16", "fd00:20::/64"];
/// Addresses, protocol and ports. The usual policy would take the hash that the sender's socket has given the packet.
const FIVE_TUPLE: &str = "0x37";

pub struct Fleet<'a> {
    pub lab: &'a Lab<'a>,
    ports: [String; 2],
    /// A client beyond the router. It has all of 172.20.0.0/16 and fd00:20::/64.
    pub customer: Host,
    pub c: Host,
    pub d: Host,
    pub node3: Host,
    pub node4: Host,
}

impl<'a> Fleet<'a> {
    /// Every node checks the reverse path strictly, and gets a part of the traffic.
    pub fn new(lab: &'a Lab<'a>) -> Self {
        let ((node3, port3), (node4, port4)) = (lab.node("node3"), lab.node("node4"));
        let fleet = Self {
            lab,
            ports: [port3, port4],
            customer: Host::start("customer", ["172.20.0.1", "fd00:20::1"].map(Into::into), None, None),
            c: network::pod(&node3, 3, "c", 31, lab.wiring),
            d: network::pod(&node4, 4, "d", 41, lab.wiring),
            node3,
            node4,
        };
        for (number, node) in (1..).zip(fleet.nodes()) {
            let strangers = (1..=4).filter(|peer| *peer != number && *peer != network::first_peer(number));
            strangers.for_each(|peer| network::join(node, peer, lab.wiring));
            node.sysctl("ipv4/conf/all/rp_filter", "1");
            let via = |family: Family| {
                format!("route add {} via {}\n", CUSTOMER_CIDRS[family as usize], lab.outside.addresses[family])
            };
            node.ip(&Family::ALL.map(via).concat());
        }
        fleet.connect_customer();
        fleet.route_through(&fleet.nodes());
        let added = [&fleet.c, &fleet.d, &fleet.node3, &fleet.node4, &fleet.customer];
        added.into_iter().for_each(|host| lab.furnish(host));
        lab.wait_for_links(&added[..2]);
        fleet.nodes().into_iter().for_each(|node| fleet.customer.waits_for(node));
        fleet
    }

    fn connect_customer(&self) {
        let router = self.router();
        for (version, forwarding) in [("ipv4", "ipv4/ip_forward"), ("ipv6", "ipv6/conf/all/forwarding")] {
            router.sysctl(forwarding, "1");
            router.sysctl(&format!("{version}/fib_multipath_hash_fields"), FIVE_TUPLE);
            router.sysctl(&format!("{version}/fib_multipath_hash_policy"), "3");
        }
        router.ip(&format!(
            "link add beyond type veth peer name eth0 netns {}\nlink set beyond up
             address add 172.21.0.2/24 dev beyond\naddress add fd00:21::2/64 dev beyond
             route add {} via 172.21.0.1\nroute add {} via fd00:21::1",
            self.customer.pid(),
            CUSTOMER_CIDRS[0],
            CUSTOMER_CIDRS[1],
        ));
        self.customer.ip(&format!(
            "link set lo up\nlink set eth0 up\naddress add 172.21.0.1/24 dev eth0\naddress add fd00:21::1/64 dev eth0
             address add 172.20.0.1/32 dev eth0\naddress add fd00:20::1/128 dev eth0 nodad
             route add local {} dev lo\nroute add local {} dev lo
             route add default via 172.21.0.2 src 172.20.0.1\nroute add default via fd00:21::2 src fd00:20::1",
            CUSTOMER_CIDRS[0], CUSTOMER_CIDRS[1],
        ));
    }

    pub fn router(&self) -> &'a Host {
        &self.lab.outside
    }

    pub fn nodes(&self) -> [&Host; 4] {
        [&self.lab.node1, &self.lab.node2, &self.node3, &self.node4]
    }

    /// One more of the customer's addresses.
    pub fn customer_address(family: Family, number: u16) -> IpAddr {
        let [high, low] = (number + 256).to_be_bytes();
        family.pick([172, 20, high, low].into(), [0xfd00, 0x20, 0, 0, 0, 0, 0, number + 256].into())
    }

    pub fn route_through(&self, nodes: &[&Host]) {
        let route = |family: Family| {
            let hops = String::from_iter(nodes.iter().map(|node| format!(" nexthop via {}", node.addresses[family])));
            format!("route replace {}{hops}\n", EXTERNAL_CIDRS[family as usize])
        };
        self.router().ip(&Family::ALL.map(route).concat());
    }

    /// Cuts the node off, and has the router spread the traffic over the others.
    pub fn lose(&self, node: &Host) {
        node.ip("link set eth0 down");
        self.route_through(&Vec::from_iter(self.nodes().into_iter().filter(|it| it.name != node.name)));
    }

    /// Starts `subject` on each of `nodes`, and waits for their first syncs.
    #[track_caller]
    pub fn start<'n>(&self, subject: Subject, nodes: &[&'n Host], flags: &[&str]) -> Vec<Proxy<'n>> {
        let spawn = |node: &&'n Host| {
            let mut command = subject.command(node);
            command.arg("--kubeconfig").arg(self.lab.api.kubeconfig("proxy")).arg(Lab::cluster_cidr_flag());
            Proxy::spawn(node, command.args(flags))
        };
        Vec::from_iter(nodes.iter().map(spawn)).into_iter().map(|proxy| proxy.synced(&Family::ALL)).collect()
    }
}

impl Drop for Fleet<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            network::unplug(self.lab.elsewhere, &self.ports);
        }
    }
}
