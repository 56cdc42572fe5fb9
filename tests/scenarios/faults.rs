//! Drift, crashes and failed writes, under traffic.

use std::io::Write;
use std::time::Duration;

use crate::node::*;
use crate::support::*;

scenarios! {
    what_another_program_adds_is_removed: own_feature(),
    a_firewall_reload_is_repaired_with_its_flows: own_feature(),
    a_program_that_keeps_fighting_is_backed_off: slow().own_feature().except(has_edge, SAME_WITH_EDGE),
    repairs_are_counted_and_backed_off_under_churn: slow().own_feature().except(has_edge, SAME_WITH_EDGE),
    drift_is_found_when_its_notification_is_lost: own_feature().except(is_legacy, "legacy iptables has no notifications"),
    drift_during_a_write_is_not_taken_for_part_of_it: own_feature().iptables_only(),
    rules_exchanged_just_after_a_write_are_not_taken_for_it: own_feature()
        .except(Subject::is_iptables, "its rules are compared as text")
        .except(has_edge, SAME_WITH_EDGE),
    a_write_is_not_taken_for_drift: own_feature().iptables_only(),
    without_drift_nothing_is_written: own_feature(),
    a_kill_at_any_moment_loses_nothing: own_feature().not_relayed("a relay's connections end with its process"),
    failed_writes_lose_no_change_and_fail_livez: own_feature(),
    a_service_that_the_kernel_refuses_is_isolated: own_feature(),
    ipv6_that_cannot_be_translated_matters_only_once_it_is_needed: own_feature().iptables_only(),
    ipv6_that_cannot_be_translated_is_not_filtered: own_feature().iptables_only(),
}

const REPAIRS: &str = "fairlead_repairs_total";

fn iptables(lab: &Lab<'_>, arguments: &str) -> String {
    format!("iptables-{} --wait -t nat {arguments}", lab.subject.variant().name())
}

fn is_legacy(subject: Subject) -> bool {
    subject.mode == Mode::Iptables(Variant::Legacy)
}

fn flush_services(lab: &Lab<'_>) -> String {
    match lab.subject.is_iptables() {
        true => iptables(lab, "-F FL-SERVICES"),
        false => "nft flush chain ip fairlead services".into(),
    }
}

fn what_another_program_adds_is_removed(lab: &Lab<'_>) {
    let (web, ghost) = (lab.apply(lab.service("web", Tcp).to(&[&lab.a])), lab.service("ghost", Udp).exposed());
    let proxy = lab.start(&[]);
    let target = ghost.external().only(V4);
    let address = target.addresses[0].ip();
    Traffic::survives(&lab.client, &web.cluster(), &[&lab.a], || {
        lab.node1.sh(&match lab.subject.is_iptables() {
            true => {
                iptables(lab, &format!("-I FL-SERVICES -d {address} -p udp -j DNAT --to-destination 10.244.1.12:8080"))
            }
            false => format!("nft add element ip fairlead address-frontends '{{ {address} . udp . 80 : drop }}'"),
        });
        proxy.counts(REPAIRS, 1.0);
        lab.client.reaches(&target, &[lab.elsewhere]);
    });
}

fn a_firewall_reload_is_repaired_with_its_flows(lab: &Lab<'_>) {
    let dns = lab.apply(lab.service("dns", Udp).exposed().to(&[&lab.a]));
    let proxy = lab.start(&[]);
    let reload = "nft flush ruleset; for it in iptables ip6tables; do for table in nat filter; do
        $it-legacy --wait -t $table -F; $it-legacy --wait -t $table -X; done; done";
    // Conntrack goes on tracking for a firewall's sake, so a flow that begins meanwhile is pinned untranslated.
    let firewall =
        "nft 'table inet firewall { chain c { type nat hook prerouting priority 0; ct state new counter; }; }'";
    proxy.signal(nix::sys::signal::SIGSTOP);
    lab.node1.sh(&format!("{reload}; {firewall}"));
    let flow = PinnedUdp::open(&lab.client, &dns.external());
    flow.reaches(lab.elsewhere);
    proxy.signal(nix::sys::signal::SIGCONT);
    flow.reaches(&lab.a);
    proxy.counts(REPAIRS, 2.0);
}

fn a_program_that_keeps_fighting_is_backed_off(lab: &Lab<'_>) {
    fight(lab, || {});
}

fn repairs_are_counted_and_backed_off_under_churn(lab: &Lab<'_>) {
    let (busy, mut turn) = (lab.apply(lab.service("busy", Tcp).in_families(&[V4]).to(&[&lab.a])), 0);
    fight(lab, || {
        turn += 1;
        lab.apply_endpoints(busy.clone().to(&[[&lab.a, &lab.b][turn % 2]]));
    });
}

fn fight(lab: &Lab<'_>, mut meanwhile: impl FnMut()) {
    let web = lab.apply(lab.service("web", Tcp).in_families(&[V4]).exposed().to(&[&lab.a]));
    let proxy = lab.start(&["--iptables-sync-period=10s"]);
    let fight = format!("for round in $(seq 2000); do {}; sleep 0.05; done", flush_services(lab));
    let fighter = Process::start("fighter", lab.node1.command("sh").args(["-c", &fight]));
    let mut repairs = || {
        meanwhile();
        proxy.metrics().sum(REPAIRS)
    };
    eventually_within(Duration::from_secs(60), "many repairs", || require(repairs() >= 15.0, "fewer"));
    holds_for(Duration::from_secs(2), "repairs come seldom", || require(repairs() <= 17.0, proxy.log()));
    // A read-back that is not counted as a repair is not backed off either.
    let read_backs = proxy.metrics().sum("fairlead_read_back_duration_seconds_count{ip_family=\"IPv4\"}");
    assert!(read_backs <= proxy.metrics().sum(REPAIRS) * 2.0, "{read_backs} read-backs: {}", proxy.log());
    drop(fighter);
    lab.outside.reaches(&web.balancer(), &[&lab.a]);
}

fn drift_is_found_when_its_notification_is_lost(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).exposed().to(&[&lab.a]));
    let proxy = lab.start(&["--iptables-sync-period=5m"]);
    proxy.signal(nix::sys::signal::SIGSTOP);
    lab.node1.sh("echo \"table ip other { set large { type mark; elements = { $(seq -s, 100000) }; }; }\" | nft -f -");
    lab.node1.sh(&flush_services(lab));
    let lost = lab.node1.sh("awk 'NR > 1 { lost += $9 } END { print lost }' /proc/net/netlink");
    proxy.signal(nix::sys::signal::SIGCONT);
    assert_ne!(lost.trim(), "0");
    proxy.counts(REPAIRS, 1.0);
    lab.outside.reaches(&web.balancer(), &[&lab.a]);
}

fn drift_during_a_write_is_not_taken_for_part_of_it(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).in_families(&[V4]).to(&[&lab.a]));
    let (proxy, _) = start_choosy(lab, &["--iptables-sync-period=5m"]);
    for (repairs, damage, backend) in [
        (1.0, "-F FL-SERVICES", &lab.b),
        (2.0, "-I FL-SERVICES -j RETURN", &lab.a),
        (3.0, "-D PREROUTING -j FL-SERVICES", &lab.b),
    ] {
        during_the_next_restore(lab, &iptables(lab, damage));
        lab.apply_endpoints(web.clone().to(&[backend]));
        proxy.counts(REPAIRS, repairs);
        lab.client.reaches(&web.cluster(), &[backend]);
    }
}

fn rules_exchanged_just_after_a_write_are_not_taken_for_it(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).in_families(&[V4]).exposed().to(&[&lab.a]));
    let proxy = lab.start(&["--iptables-sync-period=1s"]);
    let rules = lab.node1.sh("nft --json list chain ip fairlead services").matches(r#"{"rule":"#).count();
    let exchange =
        "flush chain ip fairlead services".to_owned() + &"; add rule ip fairlead services return".repeat(rules);
    let (reader, mut writer) = std::io::pipe().unwrap();
    let fighter = Process::start("fighter", lab.node1.command("nft").arg("--interactive").stdin(reader));
    std::thread::scope(|scope| {
        // Without a pause, so that its commit waits right behind the proxy's.
        scope.spawn(move || (0..100_000).try_for_each(|_| writeln!(writer, "{exchange}")));
        let _fighter = fighter;
        proxy.counts(REPAIRS, 8.0);
    });
    lab.outside.reaches(&web.balancer(), &[&lab.a]);
}

fn a_write_is_not_taken_for_drift(lab: &Lab<'_>) {
    let name = format!("iptables-{}-save", lab.subject.variant().name());
    let (real, wrapper, saves) = (program(&name), lab.folder.join(name), lab.folder.join("saves"));
    let script = format!("#!/bin/sh\necho \"$@\" >> {saves:?}; exec {real:?} \"$@\"");
    lab.node1.sh(&format!("cat > {wrapper:?} <<'END'\n{script}\nEND\nchmod +x {wrapper:?}"));
    let mut command = lab.subject.command(&lab.node1);
    command.arg("--kubeconfig").arg(lab.api.kubeconfig("proxy")).arg("--iptables-sync-period=5m");
    command.env("PATH", format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", lab.folder.display()));
    let _proxy = Proxy::spawn(&lab.node1, &mut command).synced(&Family::ALL);

    let web = lab.apply(lab.service("web", Tcp).exposed().sticky(60));
    lab.client.is_refused(&web.cluster());
    let web = lab.apply_endpoints(web.to(&[&lab.a, &lab.b]));
    lab.client.forgets(&web.cluster());
    lab.client.reaches(&lab.apply_endpoints(web.clone().to(&[&lab.b])).cluster(), &[&lab.b]);
    lab.api.delete(&web.object);
    lab.client.reaches(&web.external(), &[lab.elsewhere]);
    holds_for(Duration::from_secs(1), "the nat table is read back at the start only", || {
        let saves = std::fs::read_to_string(&saves).unwrap();
        require(saves.matches("nat").count() == 1, saves)
    });
}

fn without_drift_nothing_is_written(lab: &Lab<'_>) {
    lab.apply(lab.service("web", Tcp).exposed().sticky(60).to(&[&lab.a, &lab.b]));
    lab.apply(lab.service("plain", Tcp).to(&[&lab.a, &lab.b]));
    let proxy = lab.start(&["--iptables-sync-period=100ms", "--service-metrics"]);
    // Another program's commit makes the next comparison a whole one.
    lab.node1.nft("table ip other { }");
    let before = nftables_generation(&lab.node1);
    holds_for(Duration::from_secs(1), "no write", || {
        require(nftables_generation(&lab.node1) == before && proxy.metrics().sum(REPAIRS) == 0.0, proxy.log())
    });
    assert!(!proxy.log().contains("WARN"), "{}", proxy.log());
}

fn a_kill_at_any_moment_loses_nothing(lab: &Lab<'_>) {
    let backends = [&lab.a, &lab.a2, &lab.b, &lab.b2];
    let mut web = lab.apply(lab.service("web", Tcp).exposed().to(&backends));
    let dns = lab.apply(lab.service("dns", Udp).to(&backends));
    drop(lab.start(&[]));
    let stream = Stream::open(&lab.client, web.cluster().addresses[0]);
    let flow = PinnedUdp::open(&lab.client, &dns.cluster());
    flow.sees("an answer", |it| it.backend().is_some());
    let (flows, mut random) = (flow_ids(&lab.node1, &dns.cluster()), fastrand::Rng::with_seed(5));
    Traffic::survives(&lab.outside, &web.balancer(), &backends, || {
        Traffic::survives(&lab.client, &web.cluster(), &backends, || {
            for round in 0..if crate::endurance::is_soak() { 100 } else { 12 } {
                let proxy = lab.spawn(&lab.node1, &[&Lab::cluster_cidr_flag()]);
                // Half of the kills fall in the start, and half in an update.
                let proxy = if round % 2 == 0 { proxy.synced(&Family::ALL) } else { proxy };
                let count = random.usize(1..=backends.len());
                web = lab.apply_endpoints(web.clone().to(&random.choose_multiple(backends, count)));
                std::thread::sleep(Duration::from_micros(random.u64(..if round % 2 == 0 { 8_000 } else { 300_000 })));
                drop(proxy);
                flow.tell();
            }
        });
    });
    let _proxy = lab.start(&[]);
    lab.client.reaches(&lab.apply_endpoints(web.to(&[&lab.b])).cluster(), &[&lab.b]);
    stream.is_alive();
    assert_eq!(flow_ids(&lab.node1, &dns.cluster()), flows);
}

fn start_choosy<'a>(lab: &'a Lab<'_>, flags: &[&str]) -> (Proxy<'a>, std::path::PathBuf) {
    let mut command = lab.subject.command(&lab.node1);
    let patterns = with_choosy_restore(lab, command.arg("--kubeconfig").arg(lab.api.kubeconfig("proxy")).args(flags));
    (Proxy::spawn(&lab.node1, &mut command).synced(&Family::ALL), patterns)
}

fn failed_writes_lose_no_change_and_fail_livez(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).exposed().external_local().to(&[&lab.a]));
    let gone = lab.apply(lab.service("gone", Tcp).exposed().to(&[&lab.a]));
    let (proxy, _) = start_choosy(lab, &["--iptables-sync-period=500ms"]);
    let check = (lab.node1.addresses[V4], web.health_check_port()).into();
    lab.outside.gets_status(check, "/", 200);
    let jam = Jam::new(lab);
    let web = lab.apply_endpoints(web.to(&[&lab.a2]));
    lab.api.delete(&gone.object);
    lab.client.reaches(&web.cluster().only(V6), &[&lab.a2]);
    lab.node1.gets_status(localhost(10256), "/livez", 503);
    lab.outside.gets_status(check, "/", 503);
    proxy.counts("fairlead_sync_failures_total{ip_family=\"IPv4\"}", 2.0);
    for (command, wanted) in [(&["status"][..], "FAILING"), (&["explain", "lab/web"], "kernel: DIFFERS")] {
        let (status, text) = fairlead(lab, command);
        assert!(status == 1 && text.contains(wanted), "{text}");
    }
    drop(jam);
    lab.node1.gets_status(localhost(10256), "/livez", 200);
    crate::history::remembers(lab, &["lab/web"], &["FailedWrite", "IPv4: cannot write the rules"]);
    lab.client.reaches(&web.cluster(), &[&lab.a2]);
    lab.client.reaches(&gone.external(), &[lab.elsewhere]);
}

fn a_service_that_the_kernel_refuses_is_isolated(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    if !lab.subject.is_iptables() {
        drop(lab.start(&[]));
        lab.node1.sh("nft list table ip fairlead | sed '/map sticky-address-ids/a size 1' > /run/saved; nft delete table ip fairlead; nft -f /run/saved");
    }
    let (_proxy, patterns) = start_choosy(lab, &[]);
    // As on a kernel without xt_recent.
    std::fs::write(patterns, "m recent\n").unwrap();
    let greedy = lab.apply(lab.service("greedy", Tcp).in_families(&[V4]).exposed().sticky(60).to(&[&lab.a]));
    assert!(lab.event(&greedy, "RefusedByKernel").contains("left out"));
    let web = lab.apply_endpoints(web.to(&[&lab.b]));
    lab.client.reaches(&web.cluster(), &[&lab.b]);
    lab.node1.gets_status(localhost(10256), "/livez", 200);
    let (status, text) = fairlead(lab, &["status"]);
    assert!(status == 1 && text.contains("lab/greedy") && text.contains("NotProgrammed"), "{text}");
    let modest = json!({"sessionAffinity": "None", "sessionAffinityConfig": null});
    lab.outside.reaches(&lab.apply(greedy.with(modest)).balancer(), &[&lab.a]);
}

fn ipv6_that_cannot_be_translated_matters_only_once_it_is_needed(lab: &Lab<'_>) {
    for command in ["save", "restore"] {
        let broken = lab.folder.join(format!("ip6tables-{}-{command}", lab.subject.variant().name()));
        std::os::unix::fs::symlink(program("false"), broken).unwrap();
    }
    let mut command = lab.subject.command(&lab.node1);
    command.arg("--kubeconfig").arg(lab.api.kubeconfig("proxy")).arg("--iptables-sync-period=200ms");
    let proxy = Proxy::spawn(
        &lab.node1,
        command.env("PATH", format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", lab.folder.display())),
    );
    proxy.logs("no Service needs them yet");
    lab.node1.gets_status(localhost(10256), "/readyz", 200);
    assert_eq!(proxy.metrics().sum("fairlead_sync_failures_total"), 0.0);
    lab.node1.gets_status(localhost(10256), "/livez", 200);
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    lab.client.reaches(&web.cluster().only(V4), &[&lab.a]);
    lab.node1.gets_status(localhost(10256), "/livez", 503);
}

fn ipv6_that_cannot_be_translated_is_not_filtered(lab: &Lab<'_>) {
    let mut command = lab.subject.command(&lab.node1);
    let patterns = with_choosy_restore(lab, command.arg("--kubeconfig").arg(lab.api.kubeconfig("proxy")));
    std::fs::write(patterns, "MASQUERADE\n").unwrap();
    let [v4, v6] = ["iptables", "ip6tables"].map(|it| format!("{it}-{}-restore", lab.subject.variant().name()));
    lab.node1.sh(&format!("cd {:?}/bin; sed -i s/{v4}/{v6}/ {v4}; mv {v4} {v6}", lab.folder));
    let proxy = Proxy::spawn(&lab.node1, &mut command);
    proxy.logs("no Service needs them yet");
    let rules = lab.node1.sh(&format!("ip6tables-{}-save", lab.subject.variant().name()));
    assert!(!rules.contains("-j FL-FORWARD"), "{rules}");
}
