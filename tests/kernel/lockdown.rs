//! A kernel in confidentiality lockdown, as under Talos with Secure Boot, lets no BPF program read its memory.

use crate::socket_path::connects;
use crate::support::*;

const LOCKDOWN: &str = "/sys/kernel/security/lockdown";

pub fn is_named_and_services_are_served(lab: &Lab<'_>) {
    std::fs::write(LOCKDOWN, "confidentiality").expect("the guest can be locked down");
    assert!(read(LOCKDOWN).contains("[confidentiality]"));
    let web = publish(lab, lab.service("web", Tcp).to(&[&lab.b]));
    let proxy = start(lab, &[]);
    proxy.logs("lockdown");

    for (client, outcome) in [(&lab.client, "lockdown"), (&lab.node1, "translated")] {
        for address in web.cluster().addresses {
            let before = connects(&proxy, outcome);
            assert_eq!(Stream::open(client, address).greeting.backend(), Some("b"), "{} to {address}", client.name);
            assert_eq!(connects(&proxy, outcome), before + 1.0, "{outcome} for {} to {address}", client.name);
        }
    }
}
