//! Hosts that differ from the lab's nodes: a user namespace, and an old `nft`.

use std::collections::BTreeSet;

use crate::support::*;

scenarios! {
    a_user_namespace_gets_every_feature: differs("that node has no API server, and kube-proxy reads no manifests").except(|it| it.mode == Mode::Ebpf, "it is the nftables mode there, which shortcuts:: shows"),
    an_old_nft_lists_the_ruleset: own_feature().except(|it| it.mode != Mode::Userspace && it.edge != Some(Hook::Tc), "these two have every kind of rule"),
}

/// A node whose root is not the machine's. The outside client reaches it by a link of its own, and it reaches the
/// backends through node1, which runs no proxy.
struct Rootless {
    holder: Process,
}

impl Rootless {
    fn new(lab: &Lab<'_>) -> Self {
        let script = "mount -t tmpfs tmpfs /run && echo ready && exec sleep 600";
        let mut unshare = lab.node1.command("unshare");
        let this = Self { holder: Process::start("rootless", unshare.args(["-Urnm", "sh", "-c", script])) };
        this.holder.logs("ready");
        let pid = this.holder.pid();
        lab.node1.ip(&format!("link add rootless type veth peer name eth0 netns {pid}\nlink set rootless up"));
        lab.node1.ip("address add 10.244.1.101/32 peer 10.244.1.102 dev rootless\naddress add fd00:244:1::101 peer fd00:244:1::102 dev rootless");
        lab.outside.ip(&format!("link add rootless type veth peer name eth1 netns {pid}\nlink set rootless up"));
        lab.outside.ip("address add 172.21.0.1/24 dev rootless\naddress add fd00:21::1/64 dev rootless");
        this.sh("sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv6.conf.eth0.accept_dad=0 net.ipv6.conf.eth1.accept_dad=0
            for it in lo eth0 eth1; do ip link set $it up; done
            ip address add 192.0.2.77/32 dev eth0; ip address add 2001:db8::77/128 dev eth0
            ip route add default via 10.244.1.101 dev eth0 onlink; ip route add default via fd00:244:1::101 dev eth0 onlink
            ip address add 172.21.0.2/24 dev eth1; ip address add fd00:21::2/64 dev eth1
            ip route add 172.20.0.0/16 via 172.21.0.1; ip route add fd00:20::/64 via fd00:21::1");
        lab.node1.ip("route add 192.0.2.77 dev rootless\nroute add 2001:db8::77 dev rootless");
        lab.outside.ip(&format!(
            "route add {} via 172.21.0.2\nroute add {} via fd00:21::2",
            SERVICE_CIDRS[0], SERVICE_CIDRS[1]
        ));
        this
    }

    fn command(&self, name: &str) -> std::process::Command {
        let mut command = std::process::Command::new(program("nsenter"));
        command.args(["--target", &self.holder.pid().to_string(), "--user", "--net", "--mount"]).arg(program(name));
        command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command
    }

    fn sh(&self, script: &str) -> String {
        let (status, text) = crate::node::finish(self.command("sh").args(["-ec", script]));
        assert_eq!(status, 0, "{script}\n{text}");
        text
    }

    fn start(&self, lab: &Lab<'_>, manifests: &std::path::Path) -> Process {
        let mut command = self.command("fairlead");
        command.args([
            lab.subject.mode_flag(),
            "--conntrack-max-per-core=0",
            "--masquerade-all",
            "--hostname-override=node1",
            "--direct-return",
        ]);
        command.arg(format!("--iptables-variant={}", lab.subject.variant().name())).arg("--manifests").arg(manifests);
        let proxy = Process::start("proxy", &mut command);
        eventually("the first sync", || {
            require(proxy.log().matches("the rules are in place").count() == 2, proxy.log())
        });
        proxy
    }
}

fn a_user_namespace_gets_every_feature(lab: &Lab<'_>) {
    let (node, path) = (Rootless::new(lab), lab.folder.join("services.yaml"));
    let plain = lab.service("plain", Udp).to(&[&lab.a, &lab.a2]);
    let plain = plain.asking("algorithm", "least-connections");
    let (sticky, empty) =
        (lab.service("sticky", Tcp).sticky(600).asking("algorithm", "source-hash"), lab.service("empty", Tcp));
    let canary = lab
        .service("canary", Tcp)
        .sticky(600)
        .asking("shares", "a=90")
        .to_endpoints([&lab.a, &lab.a2].map(Host::named_endpoint));
    let publish = |backends: &[&Host]| {
        save(
            &path,
            &[plain.objects(), sticky.clone().to(backends).objects(), empty.objects(), canary.objects()].concat(),
        )
    };
    publish(&[&lab.a, &lab.a2]);
    let mut proxy = node.start(lab, &path);
    lab.outside.reaches(&plain.cluster(), &[&lab.a, &lab.a2]);
    lab.outside.is_refused(&empty.cluster());

    let clients = Family::ALL.map(|family| outside_clients(lab, family, 40)).concat();
    let pick_of = |service: &Service, client: &std::net::IpAddr| {
        let address = service.cluster().only(Family::of(*client)).addresses[0];
        let socket = lab.outside.client_socket(Some((*client, 0).into()), address, Tcp);
        Stream::connect(socket, address).greeting.backend().unwrap().to_owned()
    };
    let of_canary = clients.iter().filter(|client| pick_of(&canary, client) == "a").count();
    assert!(of_canary >= 58, "{of_canary} of 80");
    let pick = |client: &_| pick_of(&sticky, client);
    let picks = || Vec::from_iter(clients.iter().map(pick));
    let first = picks();
    assert_eq!((BTreeSet::from_iter(&first).len(), &picks()), (2, &first));
    // A relay remembers in its own memory.
    if lab.subject.mode != Mode::Userspace {
        drop(proxy);
        proxy = node.start(lab, &path);
        assert_eq!(picks(), first, "after a restart");
    }

    publish(&[&lab.a2, &lab.client]);
    let moved = clients.iter().zip(&first).filter(|(_, it)| *it == "a").map(|(client, _)| client).next_back().unwrap();
    eventually("a client of a's moves", || require(pick(moved) != "a", proxy.log()));
    let second = picks();
    assert!(
        first.iter().zip(&second).all(|(before, after)| (before == "a") == (after != before)),
        "{first:?} {second:?}"
    );
    assert_eq!(picks(), second);

    let report = node.sh(&format!("{:?} explain lab/sticky", program("fairlead")));
    assert!(report.contains("kernel: agrees"), "{report}");
    assert!(report.contains("algorithm: source-hash") || report.contains("UnsupportedByMode"), "{report}");
    assert!(node.sh(&format!("{:?} list ruleset", program("nft-old"))).contains("table") || lab.subject.is_iptables());
}

fn an_old_nft_lists_the_ruleset(lab: &Lab<'_>) {
    let ranges = json!({"loadBalancerSourceRanges": ["192.0.2.96/28", "2001:db8::/64"]});
    lab.apply(lab.service("plain", Udp).exposed().external_local().with(ranges).to(&[&lab.a, &lab.b, &lab.b2]));
    let sticky = lab.apply(lab.service("sticky", Tcp).exposed().sticky(600).to(&[&lab.a, &lab.b]));
    lab.apply(lab.service("empty", Tcp).exposed());
    for algorithm in ["hash", "source-hash", "least-connections"] {
        lab.apply(lab.service(algorithm, Tcp).exposed().asking("algorithm", algorithm).to(&[&lab.a, &lab.b]));
    }
    for protocol in [Tcp, Udp] {
        lab.apply(crate::direct::direct(lab, protocol).to(&[&lab.a, &lab.b]));
    }
    let (old, flags) = (program("nft-old"), ["--service-metrics", crate::direct::FLAG]);
    let lists = || {
        let script = format!(
            "for it in tables sets maps chains ruleset; do {old:?} list $it; {old:?} --json list $it; done 2>&1"
        );
        let listing = lab.node1.sh(&script);
        assert!(
            listing.contains("chain nat-prerouting") && listing.contains(&sticky.cluster_ips()[V6].to_string()),
            "{listing}"
        );
    };
    let picks = || Vec::from_iter(sticky.cluster().addresses.iter().map(|at| Stream::open(&lab.outside, *at).greeting));
    let proxy = lab.start(&flags);
    picks();
    lists();

    // A later nft gives the sets other types when it loads its own listing, and the next start mends that.
    drop(proxy);
    lab.node1.sh("nft list ruleset > /run/saved; nft flush ruleset; nft -f /run/saved");
    let _proxy = lab.start(&flags);
    lists();
}
