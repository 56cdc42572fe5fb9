//! firewalld and ufw as Debian ships them: what they block, the cure that `doctor` gives, and their reloads.

use super::furnish::{attempt, daemon, furnish, run};
use super::*;

scenarios! {
    firewalld_lets_services_through_and_reloads:
        except(|it| !it.is_fairlead() && it.is_iptables(), "kube-proxy is slow to notice that its rules are gone"),
    ufw_lets_services_through_and_reloads,
    the_edge_path_passes_by_ufw_and_doctor_says_so: edge_only(),
}

/// Runs firewalld on a bus of the node's own.
fn start_firewalld(node: &Host) -> [Process; 2] {
    run(
        node,
        r#"mkdir /run/dbus
        echo '<busconfig><type>system</type><listen>unix:path=/run/dbus/system_bus_socket</listen>
            <policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
        </busconfig>' > /run/dbus/bus.conf"#,
    );
    let bus = daemon(node, &["dbus-daemon", "--nofork", "--config-file=/run/dbus/bus.conf"]);
    eventually("the bus listens", || attempt(node, "test -S /run/dbus/system_bus_socket"));
    let firewalld = daemon(node, &["firewalld", "--nofork", "--nopid", "--log-target=console"]);
    eventually("firewalld has rules", || attempt(node, "nft list chain inet firewalld filter_FWD_public"));
    eventually("firewalld runs", || attempt(node, "firewall-cmd --state").map_err(|it| it + &firewalld.log()));
    [firewalld, bus]
}

/// firewalld empties every iptables table when it starts or reloads.
fn wait_for_repair(lab: &Lab<'_>) {
    if lab.subject.is_iptables() {
        // The kubelet would put this back, and a later start chooses its variant by it.
        run(&lab.node1, "iptables -t mangle -S KUBE-IPTABLES-HINT || iptables -w -t mangle -N KUBE-IPTABLES-HINT");
        eventually("the proxy's jumps are back", || {
            let jumps = ["PREROUTING -j FL-SERVICES", "OUTPUT -j FL-SERVICES", "POSTROUTING -j FL-", "FORWARD -j FL-"];
            let saved = ["iptables-save", "ip6tables-save"].map(|save| run(&lab.node1, save));
            require(saved.iter().all(|rules| jumps.iter().all(|jump| rules.contains(jump))), "some are missing")
        });
    }
}

#[track_caller]
fn is_kept_out(client: &Host, target: &Target) {
    for address in &target.addresses {
        let socket = client.client_socket(None, *address, Tcp);
        let outcome = socket.connect_timeout(&(*address).into(), stretched(std::time::Duration::from_millis(300)));
        assert!(outcome.is_err(), "{} connects to {address}", client.name);
    }
}

#[track_caller]
fn health_check_answers(lab: &Lab<'_>, served: &Served) {
    served.health_check(lab).addresses.iter().for_each(|at| _ = lab.outside.gets_status(*at, "/healthz", 200));
}

fn firewalld_lets_services_through_and_reloads(lab: &Lab<'_>) {
    furnish(lab, &lab.node1);
    let [near, far] = [("near", &lab.a2), ("far", &lab.b)].map(|it| lab.apply(lab.service(it.0, Udp).to(&[it.1])));
    let (served, proxy) = (Served::new(lab), lab.start(&[]));
    let _firewalld = start_firewalld(&lab.node1);
    wait_for_repair(lab);

    // It accepts what this node has translated, and nothing else.
    lab.outside.reaches(&served.tcp.balancer(), &[&lab.a, &lab.b]);
    lab.client.reaches(&far.cluster(), &[&lab.b]);
    // Neighbour discovery between the pods of a bridge is forwarded too, so over IPv6 they lose each other.
    lab.a2.ip("neighbour flush all");
    lab.client.reaches(&near.cluster().only(V4), &[&lab.a2]);
    lab.client.is_dropped(&near.cluster().only(V6));
    is_kept_out(&lab.outside, &served.health_check(lab));
    [&lab.b, &lab.node2].into_iter().for_each(|it| is_kept_out(it, &Target::new(&lab.a.addresses, 8080, Tcp)));
    let mut wanted = vec![
        ("warning: firewall", "connections from other nodes are dropped"),
        ("warning: firewall", "health checks may be dropped"),
        ("warning: firewall", "--zone=trusted --add-source=10.244.0.0/16"),
        ("warning: firewall", "--zone=trusted --add-source=NODE_RANGE"),
    ];
    if lab.subject.mode == Mode::Ebpf {
        // The socket path's connections look like any from pod to pod.
        is_kept_out(&lab.client, &served.tcp.cluster());
        wanted.push(("warning: firewall", "pods' connections are dropped"));
    }
    doctor_finds(lab, 0, &wanted);

    let ranges =
        CLUSTER_CIDRS.map(String::from).into_iter().chain(Family::ALL.map(|it| lab.node2.addresses[it].to_string()));
    let sources = String::from_iter(ranges.map(|range| format!(" --add-source={range}")));
    run(
        &lab.node1,
        &format!(
            "firewall-cmd --permanent --zone=trusted {sources}
             firewall-cmd --permanent --add-port={}/tcp
             firewall-cmd --reload",
            served.local.health_check_port()
        ),
    );
    let check = || {
        wait_for_repair(lab);
        served.to_everyone(lab);
        lab.client.reaches(&near.cluster(), &[&lab.a2]);
        health_check_answers(lab, &served);
        lab.node2.reaches(&Target::new(&lab.a.addresses, 8080, Tcp), &[&lab.a]);
        is_kept_out(&lab.outside, &Target::new(&lab.node1.addresses, 8080, Tcp));
    };
    check();
    doctor_is_calm(lab);
    let _proxy = start_last(lab, proxy);
    check();
    run(&lab.node1, "firewall-cmd --complete-reload");
    check();
}

/// The first lines are what the package does when it is installed.
fn enable_ufw(node: &Host) {
    run(
        node,
        "cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /etc/ufw
         chmod 640 /etc/ufw/*.rules
         ufw --force enable",
    );
}

fn ufw_lets_services_through_and_reloads(lab: &Lab<'_>) {
    furnish(lab, &lab.node1);
    let (served, proxy) = (Served::new(lab), lab.start(&[]));
    served.to_everyone(lab);
    enable_ufw(&lab.node1);

    lab.client.is_dropped(&served.tcp.cluster());
    lab.outside.is_dropped(&served.local.balancer());
    let cures = ["ufw route allow from 10.244.0.0/16", "ufw route allow to fd00:244::/32"];
    let mut wanted = Vec::from(cures.map(|cure| ("problem: firewall", cure)));
    if lab.subject.is_iptables() {
        // Its accept rules cover what it masquerades, and the health checks.
        lab.outside.reaches(&served.tcp.balancer(), &[&lab.a, &lab.b]);
        health_check_answers(lab, &served);
    } else {
        is_kept_out(&lab.outside, &served.health_check(lab));
        wanted.push(("problem: firewall", "healthCheckNodePort"));
    }
    doctor_finds(lab, 1, &wanted);

    for pods in CLUSTER_CIDRS {
        run(&lab.node1, &format!("ufw route allow from {pods}; ufw route allow to {pods}"));
    }
    run(&lab.node1, &format!("ufw allow {}/tcp; ufw reload", served.local.health_check_port()));
    let check = || {
        served.to_everyone(lab);
        health_check_answers(lab, &served);
        is_kept_out(&lab.outside, &Target::new(&lab.node1.addresses, 8080, Tcp));
    };
    check();
    doctor_is_calm(lab);
    let _proxy = start_last(lab, proxy);
    check();
    run(&lab.node1, "ufw reload");
    check();
}

fn the_edge_path_passes_by_ufw_and_doctor_says_so(lab: &Lab<'_>) {
    furnish(lab, &lab.node1);
    let _proxy = lab.start(&[]);
    let [near, far] =
        [("near", &lab.a), ("far", &lab.b)].map(|it| lab.apply(lab.service(it.0, Tcp).exposed().to(&[it.1])));
    lab.settle();
    enable_ufw(&lab.node1);
    lab.outside.is_dropped(&near.balancer());
    lab.outside.reaches(&far.balancer(), &[&lab.b]);
    doctor_finds(lab, 1, &[("warning: edge path", "FORWARD in table filter")]);
}
