//! Who counts as the node's proxy: one that is slow, one that comes later, and a program that only says so.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::unistd::{Uid, setfsuid};

use crate::node::*;
use crate::support::*;

scenarios! {
    only_root_can_hold_the_lock_or_pass_for_kube_proxy: own_feature().in_one_mode(),
    a_slow_kube_proxy_is_not_dead: own_feature().in_one_mode(),
    a_kube_proxy_that_came_later_keeps_its_rules_until_it_ends: own_feature()
        .except(|it| it.mode != Mode::Nftables && it.mode != Mode::Iptables(Variant::Legacy), "these two cover both kinds of rules"),
    a_kube_proxy_that_stays_is_not_left_to_win: own_feature().in_one_mode(),
    a_roll_back_in_which_both_run_needs_no_step: own_feature().in_one_mode(),
    a_kube_proxy_that_leaves_the_gate_needs_one_step: own_feature().in_one_mode(),
    a_gate_that_is_removed_comes_back: own_feature().in_one_mode(),
    legacy_rules_are_noticed_without_iptables: own_feature().in_one_mode(),
    rules_that_cannot_be_removed_are_a_reason_not_to_be_ready: own_feature().in_one_mode(),
}

fn only_root_can_hold_the_lock_or_pass_for_kube_proxy(lab: &Lab<'_>) {
    // A socket belongs to the user as whom its thread would make a file.
    let (_names, port) = lab.node1.within(|| {
        setfsuid(Uid::from_raw(65_534));
        let name = |name| UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
        (["fairlead", "fairlead/0"].map(name), std::net::TcpListener::bind(localhost(10249)).unwrap())
    });
    port.set_nonblocking(true).unwrap();
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    let first = lab.spawn(&lab.node1, &[]);
    eventually("it serves", || {
        if let Ok((mut asker, _)) = port.accept() {
            _ = asker.read(&mut [0; 256]).and_then(|_| asker.write_all(br#"{"kubeproxy.config.k8s.io": {}}"#));
        }
        require(first.log().contains("the rules are in place"), first.log())
    });
    lab.client.reaches(&web.cluster(), &[&lab.a]);
    first.logs("is not root's");
    assert!(fairlead(lab, &["services"]).1.contains("lab/web"));

    let second = lab.spawn(&lab.node1, &[]);
    second.logs("another Fairlead runs on this node");
    assert!(fairlead(lab, &["--cleanup"]).1.contains("stop it first"));
    drop(first);
    second.logs("the rules are in place");
}

fn a_slow_kube_proxy_is_not_dead(lab: &Lab<'_>) {
    let subject = Subject::kube_proxy(Mode::Nftables);
    let kube_proxy = start_as(lab, subject).synced(&Family::ALL);
    let standby = lab.spawn(&lab.node1, &[]);
    standby.logs("standing by");
    kube_proxy.signal(Signal::SIGSTOP);
    let newcomer = lab.spawn(&lab.node1, &[]);
    holds_for(Duration::from_secs(4), "both wait", || {
        require(![&standby, &newcomer].iter().any(|it| it.log().contains("in place")), standby.log() + &newcomer.log())
    });
    assert!(has_rules_of(lab, subject));
    drop((newcomer, kube_proxy));
    standby.logs("the rules are in place");
}

fn start_latecomer<'a>(lab: &'a Lab<'_>, subject: Subject) -> Proxy<'a> {
    let kube_proxy = start_as(lab, subject);
    let reason = lab.node1.gets_status(localhost(10256), "/readyz", 503).1;
    assert!(reason.contains("kube-proxy has written rules"), "{reason}");
    kube_proxy
}

fn a_kube_proxy_that_came_later_keeps_its_rules_until_it_ends(lab: &Lab<'_>) {
    let mut web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    // No sync period comes to help.
    let proxy = lab.start(&["--iptables-sync-period=5m"]);
    for (latecomer, backend) in Subject::KUBE_PROXY.into_iter().zip([&lab.b, &lab.a2, &lab.b2]) {
        let kube_proxy = start_latecomer(lab, latecomer);
        let (status, text) = fairlead(lab, &["status"]);
        assert!(status == 1 && text.contains("keep it off this node"), "{text}");
        holds_for(Duration::from_secs(1), "its rules stay", || {
            std::thread::sleep(Duration::from_millis(200));
            require(has_rules_of(lab, latecomer), proxy.log())
        });
        drop(kube_proxy);
        lab.node1.gets_status(localhost(10256), "/readyz", 200);
        assert!(!has_rules_of(lab, latecomer), "{}", proxy.log());
        web = lab.apply_endpoints(web.to(&[backend]));
        lab.client.reaches(&web.cluster(), &[backend]);
    }
}

fn a_kube_proxy_that_stays_is_not_left_to_win(lab: &Lab<'_>) {
    let (proxy, latecomer) = (lab.start(&["--iptables-sync-period=1s"]), Subject::kube_proxy(Mode::Nftables));
    let _kube_proxy = start_latecomer(lab, latecomer);
    proxy.logs("removed the rules of the proxy that ran before");
}

/// Fairlead must not have put the gate back when it ends.
fn a_roll_back_in_which_both_run_needs_no_step(lab: &Lab<'_>) {
    let mut web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    for (mode, backend) in [(Mode::Iptables(Variant::Nft), &lab.b), (Mode::Nftables, &lab.a)] {
        let proxy = lab.start(&[]);
        lab.node1.gets_status(localhost(10256), "/readyz", 200);
        let _kube_proxy = start_latecomer(lab, Subject::kube_proxy(mode));
        lab.client.reaches(&web.cluster(), &[if mode == Mode::Nftables { &lab.b } else { &lab.a }]);
        drop(proxy);
        web = lab.apply_endpoints(web.to(&[backend]));
        lab.client.reaches(&web.cluster(), &[backend]);
    }
}

/// Without `nft`, kube-proxy's iptables mode cannot delete its nftables tables.
fn a_kube_proxy_that_leaves_the_gate_needs_one_step(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    drop(lab.start(&[]));
    lab.node1.sh(&format!("mount --bind /dev/null {:?}", program("nft")));
    let web = lab.apply_endpoints(web.to(&[&lab.b]));
    let _kube_proxy = start_as(lab, Subject::kube_proxy(Mode::Iptables(Variant::Nft))).synced(&Family::ALL);
    lab.client.reaches(&web.cluster(), &[&lab.a]);
    let (status, text) = fairlead(lab, &["doctor", "--proxy-mode=nftables"]);
    assert!(status == 1 && text.contains("has not removed the gate"), "{text}");

    assert_eq!(fairlead(lab, &["--cleanup"]).0, 0);
    lab.client.reaches(&web.cluster(), &[&lab.b]);
}

fn a_gate_that_is_removed_comes_back(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).exposed().to(&[&lab.a]));
    let (v4, v6) = (lab.a2.addresses[V4], lab.a2.addresses[V6]);
    let rules = format!("tcp dport 80 dnat ip to {v4}:8080; tcp dport 80 dnat ip6 to [{v6}]:8080");
    lab.node1.nft(&format!("table inet other {{ chain c {{ type nat hook prerouting priority -100; {rules}; }}; }}"));
    let proxy = lab.start(&["--iptables-sync-period=1s"]);
    lab.node1.nft("delete table ip kube-proxy; flush table ip6 kube-proxy");
    eventually("both families have a stand-in", || require(proxy.log().matches("stand-in").count() == 2, proxy.log()));
    lab.outside.reaches(&web.balancer(), &[&lab.a]);

    eventually("the stand-ins are gone", || {
        require(!lab.node1.sh("nft list tables").contains("fairlead-gate"), "not yet")
    });
    drop(proxy);
    lab.outside.reaches(&web.balancer(), &[&lab.a]);
    assert!(all_rules(lab).contains("served-by-fairlead"));
}

fn legacy_rules_are_noticed_without_iptables(lab: &Lab<'_>) {
    let start = || {
        let mut command = lab.subject.command(&lab.node1);
        command.arg("--kubeconfig").arg(lab.api.kubeconfig("proxy")).env("PATH", &lab.folder);
        Proxy::spawn(&lab.node1, &mut command).synced(&Family::ALL)
    };
    lab.node1.sh("iptables-legacy --wait -t nat -N NEIGHBOUR");
    let proxy = start();
    lab.node1.gets_status(localhost(10256), "/readyz", 200);
    let is_told = |proxy: Proxy<'_>| {
        proxy.logs("cannot remove");
        let reason = lab.node1.gets_status(localhost(10256), "/readyz", 503).1;
        assert!(reason.contains("install iptables"), "{reason}");
    };
    drop(start_latecomer(lab, Subject::kube_proxy(Mode::Iptables(Variant::Legacy))));
    is_told(proxy);
    is_told(start());
}

fn rules_that_cannot_be_removed_are_a_reason_not_to_be_ready(lab: &Lab<'_>) {
    drop(start_as(lab, Subject::kube_proxy(Mode::Iptables(Variant::Nft))).synced(&Family::ALL));
    let mut command = lab.subject.command(&lab.node1);
    command.arg("--kubeconfig").arg(lab.api.kubeconfig("proxy")).arg("--iptables-sync-period=1s");
    let patterns = with_choosy_restore(lab, &mut command);
    std::fs::write(&patterns, "KUBE-\n").unwrap();
    let proxy = Proxy::spawn(&lab.node1, &mut command).synced(&Family::ALL);
    proxy.logs("cannot remove");
    let reason = lab.node1.gets_status(localhost(10256), "/readyz", 503).1;
    let (status, text) = fairlead(lab, &["status"]);
    assert!(reason.contains("cannot be removed") && status == 1 && text.contains(&reason), "{reason}\n{text}");

    std::fs::write(&patterns, "").unwrap();
    lab.node1.gets_status(localhost(10256), "/readyz", 200);
}
