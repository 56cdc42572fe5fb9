//! `history` and `top`.

use std::io::{Read, Write};
use std::os::fd::AsFd;

use crate::node::*;
use crate::support::*;

scenarios! {
    endpoints_flows_and_repairs_are_remembered: own_feature(),
    top_counts_each_backends_connections: own_feature(),
    top_is_live_on_a_terminal_and_gives_it_back: own_feature().in_one_mode(),
}

/// Waits for a line with all of these words.
#[track_caller]
pub fn remembers(lab: &Lab<'_>, target: &[&str], words: &[&str]) {
    eventually(&format!("the history has {words:?}"), || {
        let text = fairlead(lab, &[&["history"], target].concat()).1;
        require(text.lines().any(|line| words.iter().all(|it| line.contains(it))), format_args!("{text}"))
    });
}

fn endpoints_flows_and_repairs_are_remembered(lab: &Lab<'_>) {
    let dns = lab.apply(lab.service("dns", Udp).in_families(&[V4]).exposed().to_endpoints([lab.b.named_endpoint()]));
    let _proxy = lab.start(&[]);
    remembers(lab, &[], &["Start", "IPv4 rules are in place"]);
    let flow = PinnedUdp::open(&lab.outside, &dns.balancer());
    flow.reaches(&lab.b);
    lab.apply_endpoints(dns.clone().to_endpoints([lab.a2.named_endpoint(), lab.b2.named_endpoint()]));
    remembers(lab, &["lab/dns"], &["Endpoint", "b (10.244.2.21:8080) on node2 went: it left the slices"]);
    remembers(lab, &["10.97.0.1:80"], &["Endpoint", "a2 (10.244.1.12:8080) on node1 came"]);
    // A relay moves its own sockets, and conntrack's entry stays.
    if lab.subject.mode != Mode::Userspace {
        remembers(lab, &["lab/dns"], &["Flows", "1 flow to 198.51.100.129:80/udp moved"]);
    }
    lab.apply_endpoints(dns.clone().to_endpoints([lab.a2.named_endpoint().unready(), lab.b2.named_endpoint()]));
    remembers(lab, &["lab/dns"], &["a2 (10.244.1.12:8080) on node1 went: it is not ready"]);

    let variant = lab.subject.variant().name();
    let (harm, words) = match lab.subject.is_iptables() {
        true => (format!("iptables-{variant} -t nat -F PREROUTING"), "FL-SERVICES in nat PREROUTING"),
        false => (format!("nft flush {}", home_of_one_backend(lab).join(" ip fairlead ")), "10.97.0.1:80/udp"),
    };
    lab.node1.sh(&harm);
    let writer = match lab.subject.mode {
        Mode::Iptables(Variant::Legacy) => "another program",
        Mode::Iptables(Variant::Nft) => "\"iptables-nft\"",
        _ => "\"nft\"",
    };
    remembers(lab, &["lab/dns"], &["Repair", writer, words]);

    lab.api.delete(&dns.object);
    remembers(lab, &["lab/dns"], &["Frontend", "10.97.0.1:80/udp", "went"]);
    let others = report(lab, &["history", "lab/other"]).1;
    assert!(items(&others["entries"]).iter().all(|it| it["service"].is_null()), "{others}");
}

fn top_counts_each_backends_connections(lab: &Lab<'_>) {
    lab.node1.nft("table inet load { chain it { type filter hook forward priority 0; ct state invalid counter; }; }");
    lab.node1.sysctl("netfilter/nf_conntrack_acct", "1");
    let web = lab.apply(lab.service("web", Tcp).exposed().to_endpoints([lab.b.named_endpoint()]));
    let dead = lab.apply(lab.service("dead", Udp).to(&[&lab.b2]));
    lab.apply(lab.service("idle", Tcp).to(&[&lab.a]));
    let proxy = lab.start(&[]);
    if lab.subject.edge.is_some() {
        proxy.counts("fairlead_edge_ready", 2.0);
    }
    lab.b2.nft("table inet hole { chain in { type filter hook input priority 0; udp dport 8080 drop; }; }");
    let targets = [(&lab.client, web.cluster()), (&lab.outside, web.balancer())];
    let streams =
        Vec::from_iter(targets.iter().flat_map(|(client, it)| it.addresses.iter().map(|it| Stream::open(client, *it))));
    lab.client.probe(dead.cluster().addresses[0], Udp);
    // One that has been closed is not open.
    lab.client.probe(web.cluster().addresses[0], Tcp);

    let (status, top) = report(lab, &["top"]);
    let row = |it: &Value, title: &str| {
        format!("{} {} {} {}", it[title].as_str().unwrap(), it["newPerSecond"], it["open"], it["unanswered"])
    };
    let rows = items(&top["services"]).iter().flat_map(|it| {
        [row(it, "service")].into_iter().chain(items(&it["backends"]).iter().map(|it| row(it, "address")))
    });
    let wanted = [
        "lab/web 0.0 4 0",
        "10.244.2.21:8080 0.0 2 0",
        "[fd00:244:2::21]:8080 0.0 2 0",
        "lab/dead 0.0 0 1",
        "10.244.2.22:8080 0.0 0 1",
    ];
    assert_eq!((status, Vec::from_iter(rows)), (0, wanted.map(String::from).into()));
    assert_eq!(top["services"][0]["backends"][0]["pod"], "b");

    let busy = std::thread::scope(|scope| {
        let top = scope.spawn(|| report(lab, &["top", "lab/web"]).1);
        for _ in (0..2000).take_while(|_| !top.is_finished()) {
            lab.client.probe(web.cluster().addresses[0], Tcp);
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        top.join().unwrap()
    });
    let rates =
        ["newPerSecond", "bytesInPerSecond", "bytesOutPerSecond"].map(|key| busy["services"][0][key].as_f64().unwrap());
    assert!(rates[0] > 0.0 && rates[0] < 60.0 && rates[1] > 100.0 * rates[0] && rates[2] > 100.0 * rates[0], "{busy}");
    let text = fairlead(lab, &["top", "lab/idle"]).1;
    assert!(text.starts_with("SERVICE") && text.contains("10.244.1.11:8080") && !text.contains('\x1b'), "{text}");
    drop(streams);
}

fn top_is_live_on_a_terminal_and_gives_it_back(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    let _proxy = lab.start(&[]);
    let terminal = nix::pty::openpty(None, None).unwrap();
    let settings = || nix::sys::termios::tcgetattr(terminal.slave.as_fd()).unwrap().local_flags;
    let (before, end) = (settings(), || terminal.slave.try_clone().unwrap());
    let mut top =
        lab.node1.command("setsid").arg(program("fairlead")).arg("top").stdin(end()).stdout(end()).spawn().unwrap();
    nix::fcntl::fcntl(&terminal.master, nix::fcntl::FcntlArg::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK)).unwrap();
    let (screen, mut shown) = (std::fs::File::from(terminal.master.try_clone().unwrap()), Vec::new());
    let mut shows = |text: &str| {
        eventually(&format!("the screen has {text:?}"), || {
            _ = (&screen).read_to_end(&mut shown);
            require(String::from_utf8_lossy(&shown).contains(text), String::from_utf8_lossy(&shown))
        });
    };
    shows("q quits");
    let _stream = Stream::open(&lab.client, web.cluster().addresses[0]);
    shows("lab/web:main tcp");
    (&screen).write_all(b"nq").unwrap();
    // The way back from the alternate screen.
    shows("\x1b[?1049l");
    assert!(top.wait().unwrap().success() && settings() == before);
}
