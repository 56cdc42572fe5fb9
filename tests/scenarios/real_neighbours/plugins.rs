//! Pods that the reference CNI plugins have attached.

use super::furnish::{furnish, run};
use super::*;

scenarios! {
    pods_of_the_bridge_plugin_are_served,
    pods_of_the_ptp_plugin_are_served: once_per_mode(),
    a_pod_with_a_macvlan_is_served: once_per_mode(),
    a_host_port_leaves_a_balancers_address_to_its_service: once_per_mode()
        .except(|it| it == Subject::kube_proxy(Mode::Nftables), "there the hostPort wins if it is added later"),
    portmap_can_use_the_proxys_masquerade_chain: iptables_only(),
}

/// Runs a plugin for `pod` as a runtime would, and returns its result.
fn add(lab: &Lab<'_>, pod: &Host, interface: &str, mut settings: Value) -> Value {
    (settings["cniVersion"], settings["name"]) = (json!("1.0.0"), json!("lab"));
    let (plugin, name, pid) = (settings["type"].as_str().unwrap(), pod.name, pod.pid());
    let result = run(
        &lab.node1,
        &format!(
            "echo '{settings}' | CNI_COMMAND=ADD CNI_CONTAINERID={name} CNI_NETNS=/proc/{pid}/ns/net \
             CNI_IFNAME={interface} CNI_PATH=/usr/lib/cni /usr/lib/cni/{plugin}"
        ),
    );
    serde_json::from_str(&result).unwrap_or_else(|_| panic!("{plugin} printed {result}"))
}

/// Takes the lab's own wiring off node1's pods, and has `plugin` give them the same addresses. Returns a2's result.
fn attach_pods(lab: &Lab<'_>, plugin: &Value) -> Value {
    lab.node1.ip("link delete cni0\nlink delete pod-client\nlink delete pod-a\nlink delete pod-a2");
    let [.., last] = [&lab.client, &lab.a, &lab.a2].map(|pod| {
        let addresses = json!([
            {"address": format!("{}/24", pod.addresses[V4]), "gateway": "10.244.1.1"},
            {"address": format!("{}/64", pod.addresses[V6]), "gateway": "fd00:244:1::1"},
        ]);
        let mut settings = plugin.clone();
        settings["ipam"] =
            json!({"type": "static", "addresses": addresses, "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]});
        let result = add(lab, pod, "eth0", settings);
        for address in Target::new(&lab.b.addresses, 8080, Tcp).addresses {
            eventually("the new link passes packets", || require(pod.probe(address, Tcp).backend().is_some(), address));
        }
        result
    });
    last
}

fn bridge() -> Value {
    json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true, "ipMasq": true})
}

/// Gives a2 a hostPort.
fn map_port(lab: &Lab<'_>, attached: Value, port: u16, mut settings: Value) -> Target {
    (settings["type"], settings["prevResult"]) = (json!("portmap"), attached);
    settings["runtimeConfig"] = json!({"portMappings": [{"hostPort": port, "containerPort": 8080, "protocol": "tcp"}]});
    add(lab, &lab.a2, "eth0", settings);
    Target::new(&lab.node1.addresses, port, Tcp)
}

#[track_caller]
fn host_port_answers(lab: &Lab<'_>, host_port: &Target) {
    lab.outside.reaches_as(host_port, &[&lab.a2], Seen::Client);
    [&lab.client, &lab.a2, &lab.node1].into_iter().for_each(|client| client.reaches(host_port, &[&lab.a2]));
}

fn pods_are_served(lab: &Lab<'_>, plugin: &Value) {
    furnish(lab, &lab.node1);
    let served = Served::new(lab);
    let (proxy, near) = (lab.start(&[]), lab.apply(lab.service("near", Udp).to(&[&lab.a])));
    let host_port = map_port(lab, attach_pods(lab, plugin), 8000, json!({}));
    let check = || {
        served.to_everyone(lab);
        host_port_answers(lab, &host_port);
        lab.client.reaches_as(&near.cluster(), &[&lab.a], Seen::Client);
        // This is the plugin's own masquerade.
        lab.client.reaches_as(&Target::new(&lab.outside.addresses, 8080, Tcp), &[&lab.outside], Seen::Masqueraded);
    };
    check();
    doctor_is_calm(lab);
    let _proxy = start_last(lab, proxy);
    check();
}

fn pods_of_the_bridge_plugin_are_served(lab: &Lab<'_>) {
    pods_are_served(lab, &bridge());
}

fn pods_of_the_ptp_plugin_are_served(lab: &Lab<'_>) {
    pods_are_served(lab, &json!({"type": "ptp", "ipMasq": true}));
}

/// The pod's second interface is on the nodes' network, by which it cannot reach its own node.
fn a_pod_with_a_macvlan_is_served(lab: &Lab<'_>) {
    furnish(lab, &lab.node1);
    let (served, proxy) = (Served::new(lab), lab.start(&[]));
    let on_nodes = lab.apply(lab.service("on-nodes", Tcp).to(&[&lab.node1, &lab.node2]));
    let ipam = json!({"type": "static", "addresses": [{"address": "192.0.2.60/24"}, {"address": "2001:db8::60/64"}]});
    add(lab, &lab.client, "net1", json!({"type": "macvlan", "master": "eth0", "ipam": ipam}));
    let check = || {
        lab.client.reaches_as(&on_nodes.cluster(), &[&lab.node1, &lab.node2], Seen::Client);
        lab.node1.reaches(&on_nodes.cluster(), &[&lab.node1, &lab.node2]);
        lab.client.reaches(&served.udp.cluster(), &[&lab.a, &lab.b]);
        lab.client.reaches(&served.tcp.cluster(), &[&lab.a, &lab.b]);
        lab.outside.reaches(&served.tcp.node_port(&lab.node1), &[&lab.a, &lab.b]);
    };
    check();
    assert_eq!(seen_from(&lab.client, &Target::new(&lab.outside.addresses, 8080, Tcp))[0], ip("192.0.2.60"));
    doctor_is_calm(lab);
    let _proxy = start_last(lab, proxy);
    check();
}

/// portmap takes its port on every address of the node, and so on one that a load balancer has put there.
fn a_host_port_leaves_a_balancers_address_to_its_service(lab: &Lab<'_>) {
    furnish(lab, &lab.node1);
    let (served, proxy) = (Served::new(lab), lab.start(&[]));
    let host_port = map_port(lab, attach_pods(lab, &bridge()), 80, json!({}));
    for address in served.tcp.balancer().addresses {
        lab.node1.ip(&format!("address add {} dev lo", address.ip()));
    }
    let check = || {
        for client in [&lab.outside, &lab.client, &lab.node1] {
            client.reaches(&served.tcp.balancer(), &[&lab.a, &lab.b]);
        }
        host_port_answers(lab, &host_port);
    };
    check();
    doctor_is_calm(lab);
    let _proxy = start_last(lab, proxy);
    check();
}

fn portmap_can_use_the_proxys_masquerade_chain(lab: &Lab<'_>) {
    furnish(lab, &lab.node1);
    let _proxy = lab.start(&[]);
    let settings = json!({"externalSetMarkChain": "KUBE-MARK-MASQ"});
    let host_port = map_port(lab, attach_pods(lab, &bridge()), 8000, settings);
    host_port_answers(lab, &host_port);
    lab.a2.reaches_as(&host_port, &[&lab.a2], Seen::Masqueraded);
    doctor_is_calm(lab);
}
