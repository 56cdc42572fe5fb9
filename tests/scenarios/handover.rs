//! Taking a node over, the way back, and `--cleanup`.

use crate::node::*;
use crate::support::*;

scenarios! {
    it_takes_over_from_kube_proxy: own_feature().not_relayed(RELAYED),
    it_takes_over_from_every_other_mode: slow().own_feature().not_relayed(RELAYED),
    rolling_back_needs_no_step: own_feature(),
    what_the_new_mode_lacks_is_warned_of: own_feature().in_one_mode(),
    loopback_stays_guarded_without_the_right_to_close_it: own_feature().iptables_only(),
    a_chain_that_another_program_uses_stays: own_feature().in_one_mode(),
    cleanup_is_refused_beside_the_agent_and_without_privilege: own_feature().in_one_mode(),
    localhost_node_ports_are_relayed_on_request: own_feature().except(Subject::is_iptables, "it translates them"),
}

const RELAYED: &str = "a relay shows another source address, so it is no like-for-like successor";

fn in_both_variants(lab: &Lab<'_>, arguments: &[&str]) -> String {
    lab.node1.sh(&format!("for it in iptables-nft iptables-legacy; do $it {}; done", arguments.join("; $it ")))
}

/// Gives the node rules of the kubelet's and of a CNI's, and returns a way to list them.
fn seed_foreign_rules<'a>(lab: &'a Lab<'_>) -> impl Fn() -> String + 'a {
    in_both_variants(
        lab,
        &[
            "-N KUBE-KUBELET-CANARY",
            "-N KUBE-ROUTER-FORWARD",
            "-A FORWARD -j KUBE-ROUTER-FORWARD",
            "-t nat -N KUBE-MESH-SVC-OTHER",
            "-t nat -A OUTPUT -d 203.0.113.1 -j KUBE-MESH-SVC-OTHER",
        ],
    );
    lab.node1.nft("table ip cni { chain services { }; }");
    || {
        let all = all_rules(lab);
        let is_foreign = |line: &&str| {
            ["KUBELET", "KUBE-ROUTER", "SVC-OTHER", "IPTABLES-HINT", "ip cni"].iter().any(|it| line.contains(it))
        };
        String::from_iter(all.lines().filter(is_foreign).filter(|line| !line.contains("counter")))
    }
}

fn take_over_from(lab: &Lab<'_>, predecessors: impl Iterator<Item = Subject>) {
    let foreign = seed_foreign_rules(lab);
    let before = foreign();
    let [web, dns] = [Tcp, Udp].map(|it| lab.service(it.name(), it).exposed());
    for former in predecessors {
        let [web, dns] = [&web, &dns].map(|it| lab.apply(it.clone().to(&[&lab.b])));
        let old = start_as(lab, former).synced(&Family::ALL);
        let targets = [(&lab.client, web.cluster()), (&lab.outside, web.node_port(&lab.node1))];
        targets.iter().for_each(|(client, target)| client.reaches(target, &[&lab.b]));
        let streams = Vec::from_iter(
            targets.iter().flat_map(|(client, it)| it.addresses.iter().map(|at| Stream::open(client, *at))),
        );
        let flow = PinnedUdp::open(&lab.client, &dns.cluster());
        flow.reaches(&lab.b);
        let new = Traffic::survives(targets[0].0, &targets[0].1, &[&lab.b], || {
            Traffic::survives(targets[1].0, &targets[1].1, &[&lab.b], || {
                let new = start_as(lab, lab.subject);
                new.logs("standing by");
                drop(old);
                let new = new.synced(&Family::ALL);
                if former.is_iptables() || lab.subject.is_iptables() || !former.is_fairlead() {
                    eventually(&format!("the rules of {former} are gone"), || {
                        require(!has_rules_of(lab, former), "they are there")
                    });
                }
                new
            })
        });
        streams.iter().for_each(Stream::is_alive);
        [&web, &dns].into_iter().for_each(|it| drop(lab.apply_endpoints(it.clone().to(&[&lab.a]))));
        targets.iter().for_each(|(client, target)| client.reaches(target, &[&lab.a]));
        flow.reaches(&lab.a);
        drop(new);
        assert_eq!(fairlead(lab, &["--cleanup"]).0, 0);
        let left = all_rules(lab) + &lab.node1.sh("ls /sys/fs/bpf");
        assert!(
            !["fairlead", "FL-", "kube-proxy", "KUBE-MARK", "KUBE-SERVICES"].iter().any(|it| left.contains(it)),
            "after {former}: {left}"
        );
        assert_eq!(foreign(), before, "after {former}");
    }
}

fn it_takes_over_from_kube_proxy(lab: &Lab<'_>) {
    take_over_from(lab, Subject::KUBE_PROXY.into_iter());
}

fn it_takes_over_from_every_other_mode(lab: &Lab<'_>) {
    let modes = [Mode::Nftables, Mode::Iptables(Variant::Nft), Mode::Iptables(Variant::Legacy), Mode::Ebpf];
    take_over_from(lab, modes.into_iter().map(Subject::fairlead).filter(|it| *it != lab.subject));
}

fn rolling_back_needs_no_step(lab: &Lab<'_>) {
    let [web, dns] = [Tcp, Udp].map(|it| lab.service(it.name(), it).exposed());
    for mode in [Mode::Nftables, Mode::Iptables(lab.subject.variant())] {
        let [web, dns] = [&web, &dns].map(|it| lab.apply(it.clone().to(&[&lab.b])));
        let fairlead_itself = lab.start(&[]);
        let flow = PinnedUdp::open(&lab.client, &dns.cluster());
        flow.reaches(&lab.b);
        eventually("kube-proxy's rules are gone", || {
            require(!has_rules_of(lab, Subject::kube_proxy(Mode::Nftables)), "they are there")
        });
        drop(fairlead_itself);
        let _kube_proxy = start_as(lab, Subject::kube_proxy(mode)).synced(&Family::ALL);
        let follows = |backend: &Host| {
            [&web, &dns].into_iter().for_each(|it| drop(lab.apply_endpoints(it.clone().to(&[backend]))));
            for client in [&lab.client, &lab.node1, &lab.outside] {
                web.frontends(&lab.node1).iter().for_each(|target| client.reaches(target, &[backend]));
            }
            lab.client.reaches(&dns.cluster(), &[backend]);
        };
        // The last round left the clients at another backend.
        for client in [&lab.client, &lab.node1, &lab.outside] {
            web.frontends(&lab.node1).iter().chain([&dns.cluster()]).for_each(|target| _ = client.forgets(target));
        }
        follows(&lab.b2);
        Traffic::survives(&lab.outside, &web.node_port(&lab.node1), &[&lab.b2], || {
            assert_eq!(fairlead(lab, &["--cleanup"]).0, 0)
        });
        assert!(!has_rules_of(lab, lab.subject) && has_rules_of(lab, Subject::kube_proxy(mode)));
        follows(&lab.a);
    }
}

fn what_the_new_mode_lacks_is_warned_of(lab: &Lab<'_>) {
    drop(start_as(lab, Subject::kube_proxy(Mode::Iptables(Variant::Nft))).synced(&Family::ALL));
    lab.node1.sh("iptables-nft -P FORWARD DROP");
    let proxy = lab.start(&[]);
    proxy.logs("NodePorts on 127.0.0.1 are served no longer");
    proxy.logs("adds no accept rules");
    proxy.logs("primary address only");
    assert!(all_rules(lab).contains("KUBE-FIREWALL") && all_rules(lab).contains("chain served-by-fairlead"));
}

fn loopback_stays_guarded_without_the_right_to_close_it(lab: &Lab<'_>) {
    let state = || {
        (
            lab.node1.sh("cat /proc/sys/net/ipv4/conf/all/route_localnet"),
            all_rules(lab).contains("-A INPUT -j KUBE-FIREWALL"),
        )
    };
    drop(lab.start(&[]));
    assert_eq!((fairlead(lab, &["--cleanup"]).0, state()), (0, ("0\n".into(), false)));
    drop(lab.start(&[]));
    lab.node1.sh("mount --bind -o ro /proc/sys /proc/sys");
    assert_eq!((fairlead(lab, &["--cleanup"]).0, state()), (0, ("1\n".into(), true)));
}

fn a_chain_that_another_program_uses_stays(lab: &Lab<'_>) {
    drop(start_as(lab, Subject::kube_proxy(Mode::Iptables(Variant::Nft))).synced(&Family::ALL));
    lab.node1.sh("iptables-nft -t nat -N CNI-HOSTPORT; iptables-nft -t nat -A CNI-HOSTPORT -j KUBE-MARK-MASQ");
    lab.start(&[]).logs("removed the rules of the proxy that ran before");
    assert_eq!(fairlead(lab, &["--cleanup"]).0, 0);
    let left = lab.node1.sh("iptables-nft-save -t nat");
    assert!(left.contains("-A KUBE-MARK-MASQ -j MARK") && !left.contains("KUBE-SERVICES"), "{left}");
}

fn cleanup_is_refused_beside_the_agent_and_without_privilege(lab: &Lab<'_>) {
    let proxy = lab.start(&[]);
    let (status, text) = fairlead(lab, &["--cleanup"]);
    assert!(status == 1 && text.contains("stop it first"), "{text}");
    drop(proxy);
    let (status, text) =
        finish(lab.node1.command("setpriv").arg("--bounding-set=-all").arg(program("fairlead")).arg("--cleanup"));
    assert!(status == 1 && text.contains("CAP_NET_ADMIN") && has_rules_of(lab, lab.subject), "{text}");
}

fn localhost_node_ports_are_relayed_on_request(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("registry", Tcp).with_node_port().to(&[&lab.a]));
    let local = Target::new(&PerFamily::from_fn(Family::localhost), web.node_port_number(), Tcp);
    let proxy = lab.start(&["--nodeport-addresses=primary"]);
    lab.node1.is_refused(&local);
    drop(proxy);
    let _proxy = lab
        .start(&["--nodeport-addresses=primary,localhost", "--feature-gates=KubeProxyNFTablesLocalhostNodePorts=true"]);
    lab.node1.reaches(&local, &[&lab.a]);
    let web = lab.apply_endpoints(web.to(&[&lab.b]));
    lab.node1.reaches(&local, &[&lab.b]);
    lab.apply_endpoints(web.to(&[]));
    // A connection that the relay has already accepted is reset.
    lab.node1.forgets(&local).is_refused(&local);
    assert_eq!(lab.node1.sh("cat /proc/sys/net/ipv4/conf/all/route_localnet"), "0\n");
}
