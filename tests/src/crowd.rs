//! Many nodes without pods, for what their agents cost the API server.

use serde_json::json;

use crate::host::unique_number;
use crate::{ControlPlane, Host};

impl ControlPlane {
    /// At most 250, each with its Node. Each `block` of addresses serves once, as a namespace takes its time to go.
    pub fn crowd(&self, block: u8, count: u8) -> Vec<Host> {
        let gateway = format!("172.22.{block}.254");
        self.fabric.ip(&format!("address add {gateway}/24 dev fabric"));
        let node = |number: u8| {
            let (name, address) = (&*format!("crowd-{block}-{number}").leak(), format!("172.22.{block}.{number}"));
            let node = Host::start(name, [address.clone(), "::1".into()], Some(name), None);
            // The table of neighbours is the whole machine's, and IPv6 would fill it.
            node.sysctl("ipv6/conf/default/disable_ipv6", "1");
            let port = format!("port{}", unique_number());
            self.fabric.ip(&format!(
                "link add {port} type veth peer name eth0 netns {}\nlink set {port} addrgenmode none
                 link set {port} master fabric up",
                node.pid()
            ));
            node.ip(&format!(
                "link set lo up\naddress add {address}/24 dev eth0\nlink set eth0 up\nroute add default via {gateway}"
            ));
            let status = json!({"addresses": [{"type": "InternalIP", "address": address}]});
            self.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status}));
            node
        };
        (1..=count).map(node).collect()
    }
}
