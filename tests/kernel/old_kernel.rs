//! What is particular to Linux 5.10: the relay serves there, and the ebpf mode cannot.

use crate::support::*;

pub fn the_relay_serves(lab: &Lab<'_>) {
    let backends = [&lab.a, &lab.b];
    let services = [Tcp, Udp].map(|it| publish(lab, lab.service(it.name(), it).with_node_port().to(&backends)));
    let proxy = start(lab, &[]);
    for service in &services {
        lab.client.reaches(&service.cluster(), &backends);
        lab.outside.reaches(&service.node_port(&lab.node1), &backends);
    }
    assert!(proxy.stop().success());
}

pub fn what_it_lacks_is_named(lab: &Lab<'_>) {
    publish(lab, lab.service("web", Tcp).to(&[&lab.b]));
    let mut proxy = spawn(lab, &[]);
    assert_eq!(proxy.exit_status().code(), Some(1));
    let log = proxy.log();
    assert!(log.contains("cookie") && log.contains("5.14") && !log.contains("CAP_"), "{log}");
    assert_eq!(lab.node1.sh("nft list tables; ls /sys/fs/bpf"), "", "it leaves nothing behind");
}
