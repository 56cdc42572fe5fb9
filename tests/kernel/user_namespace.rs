//! A node whose root is not the machine's, as under rootless kind and k3s. It hangs off node2, which is its client.

use std::collections::BTreeSet;

use crate::support::*;

const OUTER: [&str; 2] = ["203.0.113.1", "2001:db8:113::1"];
const INNER: [&str; 2] = ["203.0.113.2", "2001:db8:113::2"];

pub fn is_served(lab: &Lab<'_>) {
    let backends = [&lab.b, &lab.b2];
    let open = [Tcp, Udp].map(|it| publish(lab, lab.service(it.name(), it).with_node_port().to(&backends)));
    let sticky = publish(lab, lab.service("sticky", Tcp).sticky(600).to(&backends));
    let empty = publish(lab, lab.service("empty", Tcp));

    let mut unshare = lab.node2.command("unshare");
    unshare.args(["--user", "--map-root-user", "--net", "sh", "-c", "echo made; exec sleep 1800"]);
    let node = Process::start("rootless", &mut unshare);
    node.logs("made");
    let enter = format!("--target {} --user --net", node.pid());
    plug(lab, node.pid(), &enter);

    let mut command = lab.node2.command("nsenter");
    command.args(enter.split(' ')).arg(program("fairlead")).arg("--manifests").arg(&lab.folder);
    command.args([
        lab.subject.mode_flag(),
        &Lab::cluster_cidr_flag(),
        "--nodeport-addresses=all",
        "--hostname-override=rootless",
    ]);
    let proxy = Proxy::spawn(&lab.node2, &mut command);
    Family::ALL.into_iter().for_each(|family| proxy.logs(&format!("the rules are in place family={family}")));

    let addresses = PerFamily::from_fn(|family| INNER[family as usize].parse().expect("an address"));
    for service in &open {
        lab.node2.reaches(&service.cluster(), &backends);
        lab.node2.reaches(&Target::new(&addresses, service.node_port_number(), service.protocol), &backends);
    }
    for address in sticky.cluster().addresses {
        let outcomes = BTreeSet::from_iter((0..16).map(|_| Stream::open(&lab.node2, address).greeting));
        assert!(
            outcomes.len() == 1 && matches!(outcomes.first().and_then(Outcome::backend), Some("b" | "b2")),
            "{outcomes:?}"
        );
    }
    lab.node2.is_refused(&empty.cluster());

    publish(lab, open[0].clone().to(&[&lab.b2]));
    lab.node2.reaches(&open[0].cluster(), &[&lab.b2]);
    assert!(proxy.stop().success());
}

/// Links the namespace to node2, which routes Service addresses there.
fn plug(lab: &Lab<'_>, pid: u32, enter: &str) {
    let end = |device: &str, [v4, v6]: [&str; 2]| {
        format!("address add {v4}/24 dev {device}\naddress add {v6}/64 dev {device}\nlink set {device} up\n")
    };
    let routes =
        |to: [&str; 2], via: [&str; 2]| [0, 1].map(|it| format!("route add {} via {}\n", to[it], via[it])).concat();
    lab.node2.sh(&format!(
        "nsenter {enter} sh -ec 'cd /proc/sys/net
         echo 1 > ipv4/ip_forward; echo 1 > ipv6/conf/all/forwarding
         for it in all default; do echo 0 > ipv6/conf/$it/accept_dad; echo 0 > ipv4/conf/$it/send_redirects; done'"
    ));
    let outer = end("rootless", OUTER) + &routes(SERVICE_CIDRS, INNER);
    lab.node2.ip(&format!("link add rootless type veth peer name eth0 netns {pid}\n{outer}"));
    let inner = end("eth0", INNER) + &routes(["0.0.0.0/0", "::/0"], OUTER);
    lab.node2.sh(&format!("nsenter {enter} ip -batch - <<'END'\nlink set lo up\n{inner}END"));
}
