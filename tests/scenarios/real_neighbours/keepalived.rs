//! An address that keepalived moves between the nodes, as a load balancer's and for NodePorts.

use nix::sys::signal::Signal;

use super::furnish::{attempt, daemon, furnish};
use super::*;

scenarios! {
    a_balancers_address_moves_with_keepalived: once_per_mode(),
    node_ports_move_with_keepalived: differs("kube-proxy notices a new address only at its next full sync"),
}

const FLOATING: [&str; 2] = ["192.0.2.50", "2001:db8::50"];
/// An address with `no_accept`, for which keepalived keeps an nftables table of its own.
const GUARDED: &str = "192.0.2.51";

fn start_keepalived(lab: &Lab<'_>, node: &Host, priority: u8) -> Process {
    let mut settings = "global_defs {\n vrrp_version 3\n nftables\n}\n".to_owned();
    for (id, address, acceptance) in [(1, FLOATING[0], "accept"), (2, FLOATING[1], "accept"), (3, GUARDED, "no_accept")]
    {
        settings += &format!(
            "vrrp_instance lab{id} {{\n interface eth0\n virtual_router_id {id}\n priority {priority}\n advert_int 0.5\n \
             {acceptance}\n virtual_ipaddress {{\n {address}\n }}\n}}\n"
        );
    }
    let path = lab.folder.join(format!("keepalived-{}.conf", node.name));
    std::fs::write(&path, settings).unwrap();
    daemon(node, &["keepalived", "--vrrp", "--dont-fork", "--log-console", "--no-syslog", "-f", path.to_str().unwrap()])
}

/// Waits until `holder` alone has both addresses, and the outside client has heard so.
#[track_caller]
fn is_held_by(lab: &Lab<'_>, holder: &Host, keepalived: &Process) {
    eventually(&format!("{} has the address", holder.name), || {
        let mac = holder.sh("cat /sys/class/net/eth0/address");
        for address in FLOATING {
            for node in [&lab.node1, &lab.node2] {
                let has_it = !node.sh(&format!("ip address show to {address}")).is_empty();
                require(has_it == (node.name == holder.name), keepalived.log())?;
            }
            let known = lab.outside.sh(&format!("ip neighbour show {address}"));
            require(known.is_empty() || known.contains(mac.trim()), known)?;
        }
        Ok(())
    });
}

/// Under the Local policy, the backend shows which node served. `target` gives the Services' frontend at the address.
fn follows_the_address(lab: &Lab<'_>, flags: &[&str], served: &Served, target: impl Fn(&Service) -> Target) {
    [&lab.node1, &lab.node2].into_iter().for_each(|node| furnish(lab, node));
    let check = |local: &Host| {
        // NodePorts are refused on an address that has just come, until the proxy has heard of it.
        for (client, service) in [&lab.outside, &lab.client, &lab.node1]
            .into_iter()
            .flat_map(|client| [&served.local, &served.tcp, &served.udp].map(|it| (client, it)))
        {
            client.forgets(&target(service));
        }
        lab.outside.reaches_as(&target(&served.local), &[local], Seen::Client);
        for service in [&served.tcp, &served.udp] {
            lab.outside.reaches(&target(service), &[&lab.a, &lab.b]);
            [&lab.client, &lab.node1].into_iter().for_each(|it| it.reaches(&target(service), &[&lab.a, &lab.b]));
        }
    };
    // node1's proxy starts after its keepalived, and node2's before.
    let mut first = start_keepalived(lab, &lab.node1, 200);
    let _other_proxy = lab.start_on(&lab.node2, flags);
    is_held_by(lab, &lab.node1, &first);
    let second = start_keepalived(lab, &lab.node2, 100);
    let own_table = || attempt(&lab.node1, "nft list table ip keepalived");
    let before = eventually("keepalived guards its address", || {
        own_table().and_then(|it| require(it.contains(GUARDED), &it).map(|()| it))
    });
    let _proxy = lab.start(flags);
    check(&lab.a);
    assert_eq!(own_table(), Ok(before));
    doctor_is_calm(lab);

    first.signal(Signal::SIGTERM);
    first.exit_status();
    is_held_by(lab, &lab.node2, &second);
    check(&lab.b);

    let first = start_keepalived(lab, &lab.node1, 200);
    is_held_by(lab, &lab.node1, &first);
    check(&lab.a);
}

fn floating(port: u16, protocol: Protocol) -> Target {
    Target::new(&PerFamily::from_fn(|family| ip(FLOATING[family as usize])), port, protocol)
}

fn a_balancers_address_moves_with_keepalived(lab: &Lab<'_>) {
    let Served { tcp, udp, local } = Served::new(lab);
    let [tcp, udp, local] = [tcp, udp, local].map(|mut service| {
        service.object["spec"]["ports"][0]["port"] = (80 + service.number).into();
        service.object["status"]["loadBalancer"]["ingress"] = json!(FLOATING.map(|ip| json!({"ip": ip})));
        lab.apply(service)
    });
    follows_the_address(lab, &[], &Served { tcp, udp, local }, |it| floating(80 + it.number, it.protocol));
}

fn node_ports_move_with_keepalived(lab: &Lab<'_>) {
    let flags = ["--nodeport-addresses=192.0.2.0/24,2001:db8::/64"];
    follows_the_address(lab, &flags, &Served::new(lab), |it| floating(it.node_port_number(), it.protocol));
}
