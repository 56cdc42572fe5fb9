//! Small helpers that several stories share.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

pub use lab::Family::{V4, V6};
pub use lab::Protocol::{Sctp, Tcp, Udp};
pub use lab::*;
pub use serde_json::{Value, json};

/// Where a kernel mode keeps the client's address. A relay always shows its own.
pub fn kept(lab: &Lab<'_>) -> Seen {
    if lab.subject.mode == Mode::Userspace { Seen::Anything } else { Seen::Client }
}

/// Where a TCP connection to a cluster IP would be masqueraded. The socket path never needs that.
pub fn masqueraded_unless_at_the_socket(lab: &Lab<'_>) -> Seen {
    if lab.subject.mode == Mode::Ebpf { Seen::Client } else { Seen::Masqueraded }
}

/// The kind and the name of what holds a cluster IP with one backend, in the nftables table.
pub fn home_of_one_backend(lab: &Lab<'_>) -> [&'static str; 2] {
    if lab.subject.mode == Mode::Userspace { ["map", "address-frontends"] } else { ["set", "plain1-frontends"] }
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().expect("an address")
}

pub fn localhost(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

/// The ids of the host's conntrack entries to `target`. An entry that was deleted and made again has a new one.
pub fn flow_ids(host: &Host, target: &Target) -> std::collections::BTreeSet<u32> {
    of_flows(host, target, |flow| flow.id)
}

/// What `read` finds in each of those entries.
pub fn of_flows<T: Ord>(
    host: &Host,
    target: &Target,
    read: impl Fn(&::conntrack::Flow<'_>) -> T,
) -> std::collections::BTreeSet<T> {
    let mut found = std::collections::BTreeSet::new();
    let mut table = host.within(::conntrack::Table::open).expect("the conntrack table");
    for address in &target.addresses {
        let filter = ::conntrack::Filter {
            ipv6: address.is_ipv6(),
            protocol: target.protocol as u8,
            destination_address: Some(address.ip()),
            destination_port: Some(address.port()),
            ..Default::default()
        };
        table.for_each(&filter, |flow| _ = found.insert(read(flow))).expect("a dump");
    }
    found
}

/// Counts every commit to nftables on the host, by any program.
pub fn nftables_generation(host: &Host) -> u32 {
    use nix::libc::{NFNL_SUBSYS_NFTABLES, NFT_MSG_GETGEN};
    let request = nfnetlink::Request::new(NFNL_SUBSYS_NFTABLES as u8, NFT_MSG_GETGEN as u8, 0);
    let mut socket = host.within(nfnetlink::Socket::open).expect("a netfilter socket");
    socket.ask(&request, |answer| answer.attributes().get(1)?.be_u32()).expect("the generation")
}

/// Saves objects as YAML documents, in one step.
pub fn save(path: &Path, objects: &[Value]) {
    let draft = path.with_extension("draft");
    std::fs::write(&draft, documents(objects))
        .and_then(|()| std::fs::rename(draft, path))
        .expect("a manifest is saved");
}

pub fn documents(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n{object}\n")).collect()
}

pub fn manifests_command(lab: &Lab<'_>, path: &Path) -> Command {
    let mut command = lab.subject.command(&lab.node1);
    command.arg("--manifests").arg(path).arg(Lab::cluster_cidr_flag());
    command
}

/// Waits for a large manifest to be programmed, which takes a debug build seconds of CPU on a machine that it shares.
#[track_caller]
pub fn programs_ports(proxy: &Proxy<'_>, count: u16) {
    eventually_within(Duration::from_secs(120), &format!("{count} Service ports are programmed"), || {
        let ports = proxy.metrics().sum("fairlead_service_ports");
        require(ports == f64::from(count), ports)
    });
}

#[track_caller]
pub fn start_on_manifests<'a>(lab: &'a Lab<'_>, path: &Path) -> Proxy<'a> {
    Proxy::spawn(&lab.node1, &mut manifests_command(lab, path)).synced(&Family::ALL)
}

/// Gives the outside client more addresses, for which node1 routes to it.
pub fn outside_clients(lab: &Lab<'_>, family: Family, count: u16) -> Vec<IpAddr> {
    let range = family.pick("172.20.0.0/16", "fd00:20::/64");
    lab.outside.ip(&format!("route replace local {range} dev lo"));
    lab.node1.ip(&format!("route replace {range} via {}", lab.outside.addresses[family]));
    let address = |number: u16| {
        let [high, low] = number.to_be_bytes();
        family.pick([172, 20, high, low].into(), [0xfd00, 0x20, 0, 0, 0, 0, 0, number].into())
    };
    (1..=count).map(address).collect()
}

/// The names in a node's BPF file system, a line each. `find` would fail on a folder that goes while it looks.
pub fn pins(node: &Host) -> String {
    let (mut names, mut folders) = (String::new(), vec![format!("/proc/{}/root/sys/fs/bpf", node.pid()).into()]);
    while let Some(folder) = folders.pop() {
        for entry in std::fs::read_dir::<std::path::PathBuf>(folder).into_iter().flatten().flatten() {
            names += &format!("{}\n", entry.file_name().display());
            folders.push(entry.path());
        }
    }
    names
}
