//! A real dockerd on the node, with a container that publishes a port.

use super::furnish::{attempt, daemon, furnish, run};
use super::*;

scenarios! {
    docker_and_services_share_a_node,
}

const DOCKER: &str = "docker --host unix:///run/docker.sock --config /run/docker-client";
const PUBLISHED: u16 = 8000;

/// Docker makes FORWARD drop only where it finds forwarding off, as it does at boot.
fn start_docker(node: &Host) -> Process {
    node.sysctl("ipv4/ip_forward", "0");
    node.sysctl("ipv6/conf/all/forwarding", "0");
    let settings = json!({
        "hosts": ["unix:///run/docker.sock"], "data-root": "/run/docker-data", "storage-driver": "vfs",
        "exec-opts": ["native.cgroupdriver=cgroupfs"], "bip": "172.17.0.1/16",
        "experimental": true, "ipv6": true, "ip6tables": true, "fixed-cidr-v6": "fd00:17::/64",
    });
    run(node, &format!("echo '{settings}' > /run/docker.json"));
    let dockerd = daemon(node, &["dockerd", "--config-file=/run/docker.json"]);
    eventually("dockerd answers", || attempt(node, &format!("{DOCKER} version")).map_err(|it| it + &dockerd.log()));
    // It greets as the lab's backends do.
    run(
        node,
        &format!(
            "tar -C /usr/bin -c busybox | {DOCKER} import - local/busybox
             {DOCKER} run --detach --pull never --name web --publish {PUBLISHED}:8080 local/busybox \
                 /busybox nc -ll -p 8080 -e /busybox sh -c 'echo container 8080 0.0.0.0; read line'"
        ),
    );
    dockerd
}

fn docker_and_services_share_a_node(lab: &Lab<'_>) {
    furnish(lab, &lab.node1);
    let (served, proxy) = (Served::new(lab), lab.start(&[]));
    let _dockerd = start_docker(&lab.node1);
    let published = Target::new(&lab.node1.addresses, PUBLISHED, Tcp);
    eventually("the container listens", || {
        let outcome = lab.node1.probe(published.addresses[0], Tcp);
        require(outcome.backend().is_some(), outcome)
    });

    lab.client.is_dropped(&served.tcp.cluster().only(V4));
    if lab.subject.is_iptables() {
        lab.outside.reaches(&served.tcp.balancer(), &[&lab.a, &lab.b]);
    } else {
        lab.outside.is_dropped(&served.local.balancer().only(V4));
    }
    doctor_finds(lab, 1, &[("problem: firewall", "accept packets from 10.244.0.0/16")]);

    for (iptables, pods) in ["iptables", "ip6tables"].into_iter().zip(CLUSTER_CIDRS) {
        run(
            &lab.node1,
            &format!("{iptables} -A FORWARD -s {pods} -j ACCEPT; {iptables} -A FORWARD -d {pods} -j ACCEPT"),
        );
    }
    let check = || {
        served.to_everyone(lab);
        for (client, address) in [&lab.outside, &lab.client, &lab.node1]
            .into_iter()
            .flat_map(|it| published.addresses.iter().map(move |at| (it, at)))
        {
            let outcome = client.probe_expecting(false, *address, Tcp);
            assert_eq!(outcome.backend(), Some("container"), "{} got {outcome:?} from {address}", client.name);
        }
        for address in served.tcp.cluster().addresses {
            let greeting = run(&lab.node1, &format!("{DOCKER} exec web /busybox nc -w 5 {} 80", address.ip()));
            assert!(greeting.starts_with("a 8080") || greeting.starts_with("b 8080"), "{greeting}");
        }
    };
    check();
    doctor_is_calm(lab);
    let _proxy = start_last(lab, proxy);
    check();
}
