//! What could hold the sync loop up, and tables that are too large to dump.

use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use crate::node::*;
use crate::support::*;

scenarios! {
    a_log_that_nobody_reads_stalls_nothing: own_feature().in_one_mode(),
    a_child_that_hangs_is_ended_and_shows_in_health: own_feature()
        .except(|it| it.mode != Mode::Iptables(Variant::Nft), "one variant's children are like the other's"),
    steady_writes_let_a_read_back_finish: own_feature()
        .except(|it| it.mode != Mode::Iptables(Variant::Nft), "only iptables-nft-save begins again after a commit"),
    the_clusters_own_services_answer_before_a_large_table_is_whole: own_feature()
        .except(|it| it.mode != Mode::Iptables(Variant::Nft), "only iptables-nft takes seconds to fill a table"),
    flows_move_while_the_sweeps_rest: own_feature().in_one_mode(),
    a_restored_etcd_is_noticed: own_feature().in_one_mode(),
    a_large_table_is_taken_over_and_repaired: own_feature().nftables_only(),
    a_large_map_is_repaired_in_steps: own_feature().except(is_not_ebpf, NOT_EBPF),
}

fn script(path: &Path, text: &str) {
    // A file that this process had open for writing could not be run while a child of it starts.
    let mut writer = std::process::Command::new("tee")
        .arg(path)
        .stdin(std::process::Stdio::piped())
        .stdout(std::process::Stdio::null())
        .spawn()
        .unwrap();
    writer.stdin.take().unwrap().write_all(format!("#!/bin/sh\n{text}\n").as_bytes()).unwrap();
    assert!(writer.wait().unwrap().success());
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
}

fn with_ports(service: Service, count: u16) -> Service {
    let port = |index| json!({"name": format!("p{index}"), "port": 80 + index, "protocol": "TCP"});
    service.in_families(&[V4]).with(json!({"ports": Vec::from_iter((0..count).map(port))}))
}

fn a_log_that_nobody_reads_stalls_nothing(lab: &Lab<'_>) {
    let (pipe, wrapper, path) = (lab.folder.join("pipe"), lab.folder.join("wrapper"), lab.folder.join("services.yaml"));
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let _reader = std::fs::File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(&pipe).unwrap();
    script(&wrapper, &format!("exec {:?} \"$@\" 2> {pipe:?}", program("fairlead")));
    // Each address and port that the second loses is a line.
    let addresses = json!({"externalIPs": Vec::from_iter((1..=100).map(|host| format!("203.0.113.{host}")))});
    let rivals = ["first", "second"].map(|name| with_ports(lab.service(name, Tcp), 60).with(addresses.clone()).object);
    let web = lab.service("web", Tcp).to(&[&lab.a]);
    save(&path, &[&rivals[..], &web.objects()].concat());
    let mut command = lab.subject.command_of(&wrapper, &lab.node1);
    let proxy = Proxy::spawn(&lab.node1, command.arg("--manifests").arg(&path)).synced(&Family::ALL);

    proxy.counts("fairlead_lost_log_lines_total", 1.0);
    save(&path, &web.clone().to(&[&lab.b]).objects());
    lab.client.reaches(&web.cluster(), &[&lab.b]);
    assert!(proxy.stop().success());
}

fn a_child_that_hangs_is_ended_and_shows_in_health(lab: &Lab<'_>) {
    let hung = |name: &str| lab.folder.join(format!("{name}.pid"));
    for name in ["save", "restore"] {
        let (real, marker) = (program(&format!("iptables-nft-{name}")), hung(name));
        let text = format!("if [ -e {marker:?} -a ! -s {marker:?} ]; then echo $$ > {marker:?}; exec sleep 100; fi");
        script(&lab.folder.join(real.file_name().unwrap()), &format!("{text}\nexec {real:?} \"$@\""));
    }
    let hang = |name, cue: &dyn Fn()| {
        std::fs::write(hung(name), "").unwrap();
        cue();
        eventually("the child hangs", || {
            std::fs::read_to_string(hung(name)).unwrap().trim().parse::<u32>().map_err(|it| it.to_string())
        })
    };
    let web = lab.apply(lab.service("web", Tcp).in_families(&[V4]).to(&[&lab.a]));
    let mut command = lab.subject.command(&lab.node1);
    command.arg("--kubeconfig").arg(lab.api.kubeconfig("proxy")).arg("--iptables-sync-period=1s");
    command.env("PATH", format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", lab.folder.display()));
    let proxy = Proxy::spawn(&lab.node1, &mut command).synced(&Family::ALL);

    let reader = hang("save", &|| drop(lab.node1.sh("iptables-nft -t nat -N FL-STRAY")));
    let web = lab.apply_endpoints(web.to(&[&lab.b]));
    lab.client.reaches(&web.cluster(), &[&lab.b]);
    let writer = hang("restore", &|| drop(lab.apply_endpoints(web.clone().to(&[&lab.a2]))));
    lab.node1.gets_status(localhost(10256), "/livez", 503);
    eventually("status says so", || {
        let (status, text) = fairlead(lab, &["status"]);
        require(status == 1 && text.contains("BEHIND"), text)
    });

    eventually_within(Duration::from_secs(30), "both are ended", || {
        require([reader, writer].iter().all(|id| !Path::new(&format!("/proc/{id}/cwd")).exists()), "one runs")
    });
    proxy.logs("iptables-nft-restore did nothing for 10s");
    lab.client.reaches(&web.cluster(), &[&lab.a2]);
    lab.node1.gets_status(localhost(10256), "/livez", 200);
    assert!(!lab.node1.sh("iptables-nft-save").contains("FL-STRAY"));
}

fn steady_writes_let_a_read_back_finish(lab: &Lab<'_>) {
    // As over a large table, it needs a second in which neither family is written.
    let (real, written) = (program("iptables-nft-save"), lab.folder.join("written"));
    let wait = format!("for try in $(seq 100); do rm -f {written:?}; sleep 1; [ -e {written:?} ] || break; done");
    script(&lab.folder.join("iptables-nft-save"), &format!("{wait}\nexec {real:?} \"$@\""));
    let real = program("ip6tables-nft-restore");
    script(&lab.folder.join("ip6tables-nft-restore"), &format!(": > {written:?}\nexec {real:?} \"$@\""));
    let web = lab.apply(lab.service("web", Tcp).in_families(&[V4]).to(&[&lab.a]));
    let busy = lab.apply(lab.service("busy", Tcp).in_families(&[V6]).to(&[&lab.a]));
    let mut command = lab.subject.command(&lab.node1);
    command.arg("--kubeconfig").arg(lab.api.kubeconfig("proxy"));
    command.env("PATH", format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", lab.folder.display()));
    let proxy = Proxy::spawn(&lab.node1, &mut command).synced(&Family::ALL);

    lab.node1.sh("iptables-nft -t nat -F FL-SERVICES");
    let mut hosts = 0..;
    eventually("the repair", || {
        let host = hosts.next().unwrap();
        lab.apply_endpoints(busy.clone().to_endpoints(fillers(host..host + 1)));
        require(proxy.metrics().sum("fairlead_repairs_total") > 0.0, "none")
    });
    lab.client.reaches(&web.cluster(), &[&lab.a]);
    assert_eq!(proxy.metrics().sum("fairlead_sync_failures_total"), 0.0);
}

fn flows_move_while_the_sweeps_rest(lab: &Lab<'_>) {
    let ports = (80..88).map(|port| json!({"name": format!("p{port}"), "port": port, "protocol": "UDP"}));
    let busy = lab.service("busy", Udp).in_families(&[V4]).with(json!({"ports": Vec::from_iter(ports)}));
    let (busy, dns) = (lab.apply(busy), lab.apply(lab.service("dns", Udp).to(&[&lab.a])));
    lab.apply_endpoints(busy.clone().to_endpoints(fillers(0..4)));
    let proxy = lab.start(&["-v=4"]);
    lab.node1.sysctl("netfilter/nf_conntrack_udp_timeout", "600");
    let target = busy.cluster().addresses[0];
    for source in 10_000..20_000 {
        let socket = lab.client.client_socket(Some((V4.unspecified(), source).into()), target, Udp);
        (80..88).for_each(|port| _ = socket.send_to(b"", &std::net::SocketAddr::new(target.ip(), port).into()));
    }
    let flow = PinnedUdp::open(&lab.client, &dns.cluster().only(V4));
    flow.reaches(&lab.a);
    let entries = || lab.node1.sh("conntrack -C").trim().parse::<u32>().unwrap();
    let before = entries();

    // The second of these finds a flow that is younger than the last dump.
    let mut rounds = (1..).zip([&lab.a2, &lab.a].into_iter().cycle());
    eventually_within(Duration::from_secs(60), "two flows move between dumps", || {
        let (round, backend) = rounds.next().unwrap();
        lab.apply_endpoints(busy.clone().to_endpoints(fillers(0..4).chain(fillers(round * 4..round * 4 + 4))));
        lab.apply_endpoints(dns.clone().to(&[backend]));
        flow.reaches(backend);
        let log = proxy.log();
        require(log.split("swept conntrack").any(|rest| rest.matches("swept known flows").count() >= 2), log)
    });
    let after = entries();
    assert!(before >= 80_000 && after >= 80_000, "{before} flows, and then {after}");
}

fn a_restored_etcd_is_noticed(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    let proxy = lab.start(&[]);
    let later = lab.api.and_then_restore(|| {
        let later = lab.apply(lab.service("later", Tcp).exposed().to(&[&lab.a]));
        // Enough for the restarted server's own writes not to catch up.
        for backend in [&lab.a2, &lab.b].repeat(25) {
            lab.apply_endpoints(web.clone().to(&[backend]));
        }
        lab.client.reaches(&web.cluster(), &[&lab.b]);
        later
    });
    eventually_within(Duration::from_secs(30), "the proxy has listed again", || {
        let (status, text) = fairlead(lab, &["status"]);
        require(status == 0 && proxy.log().matches("wound back").count() >= 2, text)
    });
    lab.client.reaches(&web.cluster(), &[&lab.a]);
    lab.client.reaches(&later.external(), &[lab.elsewhere]);
}

/// Endpoints that exist nowhere.
fn fillers(hosts: std::ops::Range<u16>) -> impl Iterator<Item = Endpoint> {
    let address = |host: u16, family: Family| {
        family.pick([10, 200, (host >> 8) as u8, host as u8].into(), [0xfd00, 0x200, 0, 0, 0, 0, 1, host].into())
    };
    hosts.map(move |host| Endpoint { addresses: PerFamily::from_fn(|it| address(host, it)), fields: json!({}) })
}

fn the_clusters_own_services_answer_before_a_large_table_is_whole(lab: &Lab<'_>) {
    let path = lab.folder.join("services.yaml");
    let [dns, many, late] = ["dns", "many", "late"].map(|name| lab.service(name, Tcp).in_families(&[V4]).to(&[&lab.a]));
    let late = late.asking("port-ranges", "8080-8081");
    let mut objects = dns.objects();
    objects.iter_mut().for_each(|object| object["metadata"]["namespace"] = "kube-system".into());
    save(&path, &[objects, with_ports(many.clone(), 1200).objects(), late.objects()].concat());
    let mut command = manifests_command(lab, &path);
    let refused = with_choosy_restore(lab, &mut command);
    std::fs::write(&refused, "--to-destination 10.244.1.11$\n").unwrap();
    let proxy = Proxy::spawn(&lab.node1, &mut command);
    proxy.logs("cannot write the rules");
    lab.client.reaches(&dns.cluster(), &[&lab.a]);
    lab.node1.gets_status(localhost(10256), "/readyz", 503);

    std::fs::write(&refused, "").unwrap();
    lab.node1.gets_status(localhost(10256), "/readyz", 200);
    let rules = || lab.node1.sh("iptables-nft-save -t nat | grep '^-A' | sort");
    let whole = rules();
    lab.node1.sh("iptables-nft -t nat -F");
    proxy.counts("fairlead_repairs_total", 1.0);
    assert_eq!(rules(), whole);
    for target in [dns.cluster(), many.cluster().port(1279), late.cluster().port(8081)] {
        lab.client.reaches(&target, &[&lab.a]);
    }
}

fn a_large_table_is_taken_over_and_repaired(lab: &Lab<'_>) {
    let path = lab.folder.join("services.yaml");
    let [plain, sticky, gone] = ["plain", "sticky", "gone"].map(|name| with_ports(lab.service(name, Tcp), 20));
    let (sticky, web) =
        (sticky.sticky(600), lab.service("web", Tcp).sticky(600).to(&[&lab.a, &lab.a2, &lab.b, &lab.b2]));
    let publish = |hosts: std::ops::Range<u16>, more: &[Value]| {
        let large = [&plain, &sticky].map(|it| it.clone().to_endpoints(fillers(hosts.clone())).objects()).concat();
        save(&path, &[&large, &web.objects(), more].concat());
    };
    let backends_of_web =
        || [&lab.client, &lab.node1, &lab.a, &lab.a2].map(|it| Stream::open(it, web.cluster().addresses[0]).greeting);
    publish(0..1030, &gone.to(&[&lab.a]).objects());
    drop(start_on_manifests(lab, &path));
    let tokens = || lab.node1.sh("nft list map ip fairlead affinity").matches(" : ").count();
    let (chosen, remembered) = (backends_of_web(), tokens());

    let handles = || lab.node1.sh("nft --handle list chain ip fairlead services");
    let rules = handles();
    // Nothing then leads to its slots, some of which it is about to give up.
    let frontend = format!("ip fairlead address-frontends '{{ {} . tcp . 87 }}'", plain.cluster_ips()[V4]);
    lab.node1.sh(&format!("nft delete element {frontend}"));
    publish(5..905, &[]);
    let proxy = start_on_manifests(lab, &path);
    assert_eq!(handles(), rules);
    let sizes = || {
        ["address-cluster-backends", "sticky-cluster-slots", "sticky-backends"]
            .map(|map| lab.node1.sh(&format!("nft list map ip fairlead {map}")).matches(',').count() + 1)
    };
    // No packet can draw the slots past the next power of two, so a later read-back removes them.
    eventually_within(Duration::from_secs(60), "the maps hold nothing more", || {
        let sizes = sizes();
        require(sizes == [18_000, 18_004, 18_004], format!("{sizes:?}"))
    });
    assert_eq!((backends_of_web(), tokens()), (chosen, remembered));
    assert_eq!(report(lab, &["explain", "lab/plain:p7"]).0, 0);

    // A hole, a slot that a packet can draw, and one that it could once the list has grown.
    let key =
        |slot| format!("ip fairlead address-cluster-backends '{{ {} . tcp . 87 . {slot}", plain.cluster_ips()[V4]);
    let has = |slot| lab.node1.sh(&format!("nft get element {} }}' 2>&1 || true", key(slot))).contains("elements");
    for (verb, slot) in [("delete", 3), ("add", 1000), ("add", 5000)] {
        let (was_there, repairs) = (has(slot), proxy.metrics().sum("fairlead_repairs_total"));
        lab.node1.sh(&format!("nft {verb} element {} : 10.244.1.11 . 8080 }}'", key(slot)));
        proxy.counts("fairlead_repairs_total", repairs + 1.0);
        assert_eq!((has(slot), was_there), (verb == "delete", verb == "delete"));
    }
    assert_eq!(proxy.metrics().sum("fairlead_sync_failures_total"), 0.0);
}

fn a_large_map_is_repaired_in_steps(lab: &Lab<'_>) {
    let path = lab.folder.join("services.yaml");
    let large = with_ports(lab.service("large", Tcp), 100).to_endpoints(fillers(0..300));
    save(&path, &large.objects());
    let mut command = manifests_command(lab, &path);
    let proxy = Proxy::spawn(&lab.node1, command.arg("--iptables-sync-period=1s")).synced(&Family::ALL);
    let count = || socket_pages(&proxy).keys().count();
    let (pages, key) = (count(), socket_pages(&proxy).keys().last().unwrap().unwrap());
    assert!(pages > 3000, "{pages}");

    socket_pages(&proxy).remove(&key).unwrap();
    proxy.counts("fairlead_repairs_total", 1.0);
    assert_eq!(count(), pages);
}
