//! Least connections, by counts in conntrack or in the relay.

use std::time::{Duration, Instant};

use super::*;
use crate::edge_support::start;

scenarios! {
    an_idle_backend_catches_up: needs_algorithms(),
    counts_survive_a_restart: needs_algorithms().not_relayed("a relay's connections end with it").without_edge(),
    a_burst_is_spread_with_or_without_the_agent: needs_algorithms().not_relayed("a relay counts each connection at once").without_edge(),
    a_backend_that_refuses_attracts_nothing: needs_algorithms().without_edge(),
    it_goes_with_udp_affinity_and_the_local_policy: needs_algorithms().without_edge(),
    terminating_pods_are_levelled_until_one_is_ready: needs_algorithms().without_edge(),
    a_port_that_is_used_again_is_a_new_connection: nftables_only(),
    budgets_are_listed_loaded_and_repaired: nftables_only(),
}

/// One client, with 60 lasting connections to the backend `a` of a Service of its own.
struct Lopsided<'a> {
    service: Service,
    client: &'a Host,
    address: SocketAddr,
    streams: Vec<Stream>,
}

fn least(lab: &Lab<'_>, name: &str, protocol: Protocol) -> Service {
    lab.service(name, protocol).exposed().asking("algorithm", "least-connections").to(&[&lab.a])
}

impl<'a> Lopsided<'a> {
    /// For each kind of client, in each family.
    fn all(lab: &'a Lab<'_>) -> Vec<Self> {
        let one = |(kind, family): (usize, Family)| {
            let service = lab.apply(least(lab, &format!("web-{kind}-{}", family as usize), Tcp));
            let (client, target) = each_client(lab, &service)[kind].clone();
            client.reaches(&target, &[&lab.a]);
            let address = target.addresses[family as usize];
            Self { streams: (0..60).map(|_| Stream::open(client, address)).collect(), service, client, address }
        };
        (0..3).flat_map(|kind| Family::ALL.map(|family| (kind, family))).map(one).collect()
    }

    fn add_backend(all: &[Self], lab: &Lab<'_>) {
        all.iter().for_each(|it| drop(lab.apply_endpoints(it.service.clone().to(&[&lab.a, &lab.b]))));
        lab.settle();
    }

    /// Waits until the rules have a plan.
    fn are_counted(all: &[Self], lab: &Lab<'_>) {
        if lab.subject.mode != Mode::Userspace {
            all.iter().for_each(|it| {
                explains(lab, &it.service, &["8080: 0.0 % (60 open from this node)", "8080: 100.0 % (0 open"])
            });
        }
    }

    /// Each opens so many more at the same time, with a pause after each. Returns how many of them `a` did not answer.
    fn open(all: &mut [Self], count: usize, pause: Duration) -> Vec<usize> {
        let open = |it: &mut Self| {
            let (started, before) = (Instant::now(), it.of_a());
            for turn in 1..=count as u32 {
                it.streams.extend(try_to_open(it.client, it.address));
                std::thread::sleep(started + pause * turn - Instant::now());
            }
            count - (it.of_a() - before)
        };
        std::thread::scope(|scope| {
            let threads = Vec::from_iter(all.iter_mut().map(|it| scope.spawn(move || open(it))));
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    fn of_a(&self) -> usize {
        self.streams.iter().filter(|it| it.greeting.backend() == Some("a")).count()
    }
}

const TEN_A_SECOND: Duration = Duration::from_millis(100);

/// `None` if it is refused.
fn try_to_open(client: &Host, address: SocketAddr) -> Option<Stream> {
    let socket = client.client_socket(None, address, Tcp);
    match socket.connect_timeout(&address.into(), stretched(Duration::from_secs(5))) {
        Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => None,
        connected => Some(Stream::greeted(socket, address, connected)),
    }
}

fn an_idle_backend_catches_up(lab: &Lab<'_>) {
    let proxy = start(lab, &["--service-metrics"]);
    let mut all = Lopsided::all(lab);
    Lopsided::add_backend(&all, lab);
    let of_b = Lopsided::open(&mut all, 40, TEN_A_SECOND);
    assert!(of_b.iter().all(|count| *count >= 30), "{of_b:?}");

    let series = "fairlead_backend_connections_total{namespace=\"lab\",service=\"web-0-0\",port=\"main\",protocol=\"tcp\",\
                  ip_family=\"IPv4\",backend=\"10.244.2.21:8080\"";
    eventually("its connections are counted", || {
        let counted = proxy.metrics().sum(series);
        require(counted == of_b[0] as f64, (counted, &of_b))
    });
    assert_eq!(
        proxy.metrics().sum("fairlead_sync_failures_total") + proxy.metrics().sum("fairlead_repairs_total"),
        0.0
    );
}

fn counts_survive_a_restart(lab: &Lab<'_>) {
    let proxy = start(lab, &[]);
    let mut all = Lopsided::all(lab);
    drop(proxy);
    all.iter().for_each(|it| drop(lab.apply_endpoints(it.service.clone().to(&[&lab.a, &lab.b]))));
    let _proxy = start(lab, &[]);
    Lopsided::are_counted(&all, lab);
    let of_b = Lopsided::open(&mut all, 40, TEN_A_SECOND);
    assert!(of_b.iter().all(|count| *count >= 30), "{of_b:?}");
}

fn a_burst_is_spread_with_or_without_the_agent(lab: &Lab<'_>) {
    let proxy = start(lab, &[]);
    let mut all = Lopsided::all(lab);
    Lopsided::add_backend(&all, lab);
    Lopsided::are_counted(&all, lab);
    let (with_agent, without) = all.split_at_mut(3);
    let mut of_b = Lopsided::open(with_agent, 120, Duration::ZERO);
    drop(proxy);
    of_b.extend(Lopsided::open(without, 120, Duration::ZERO));
    assert!(of_b.iter().all(|count| (35..=100).contains(count)), "{of_b:?}");
}

fn a_backend_that_refuses_attracts_nothing(lab: &Lab<'_>) {
    let _proxy = start(lab, &[]);
    let mut all = Lopsided::all(lab);
    // Conntrack forgets a connection that is reset, and keeps one that gets an ICMP error.
    lab.b.nft(
        "table inet fault { chain in { type filter hook input priority 0;
            meta nfproto ipv4 tcp dport 8080 reject with tcp reset; tcp dport 8080 reject; }; }",
    );
    Lopsided::add_backend(&all, lab);
    Lopsided::are_counted(&all, lab);
    // At random it would get 30 of each client's 60.
    let refused = Lopsided::open(&mut all, 60, TEN_A_SECOND);
    assert!(refused.iter().all(|count| *count <= 30) && refused.iter().sum::<usize>() < 6 * 22, "{refused:?}");
    if lab.subject.mode != Mode::Userspace {
        explains(lab, &all[0].service, &["it has answered no new one of late"]);
    }

    lab.b.sh("nft delete table inet fault");
    eventually_within(Duration::from_secs(60), "it is favoured again", || {
        let of_b = Lopsided::open(&mut all[..1], 20, TEN_A_SECOND / 2);
        require(of_b[0] >= 18, of_b)
    });
}

fn it_goes_with_udp_affinity_and_the_local_policy(lab: &Lab<'_>) {
    let dns = lab.apply(least(lab, "dns", Udp).in_families(&[V6]));
    let web = lab.apply(least(lab, "web", Tcp).in_families(&[V4]).external_local().sticky(600));
    let _proxy = start(lab, &[]);
    let (clients, address) = (outside_clients(lab, V4, 60), web.balancer().addresses[0]);
    let open = |client: &std::net::IpAddr| {
        Stream::connect(lab.outside.client_socket(Some((*client, 0).into()), address, Tcp), address)
    };
    let mut streams = Vec::from_iter(clients[..40].iter().map(open));
    assert_eq!(spread(&lab.client, dns.cluster().addresses[0], Udp, 40)["a"], 40);

    let [dns, web] = [dns.to(&[&lab.a, &lab.b]), web.to(&[&lab.a, &lab.a2, &lab.b])].map(|it| lab.apply_endpoints(it));
    lab.settle();
    let mut found = Vec::new();
    for client in &clients[40..] {
        streams.push(open(client));
        found.push(name_in(streams[streams.len() - 1].greeting.clone()));
        found.push(name_in(lab.client.probe_once(dns.cluster().addresses[0], Udp)));
        std::thread::sleep(2 * TEN_A_SECOND);
    }
    let found = count(found);
    assert!(found["a2"] >= 16 && found["b"] >= 16 && found["b"] <= 20, "{found:?}");
    assert!(
        clients[..40].iter().all(|client| open(client).greeting.backend() == Some("a")),
        "they stay where they are"
    );
    explains(lab, &web, &["algorithm: least-connections"]);
}

fn terminating_pods_are_levelled_until_one_is_ready(lab: &Lab<'_>) {
    let _proxy = start(lab, &[]);
    let mut all = Lopsided::all(lab);
    let leaving = [&lab.a, &lab.b].map(|it| it.endpoint().terminating());
    all.iter().for_each(|it| drop(lab.apply_endpoints(it.service.clone().to_endpoints(leaving.clone()))));
    lab.settle();
    Lopsided::are_counted(&all, lab);
    assert_eq!(Lopsided::open(&mut all, 8, Duration::ZERO), [8; 6]);

    // The busiest is now the only one that is ready.
    let ready = [lab.a.endpoint(), leaving[1].clone()];
    all.iter().for_each(|it| drop(lab.apply_endpoints(it.service.clone().to_endpoints(ready.clone()))));
    lab.settle();
    assert_eq!(Lopsided::open(&mut all, 8, Duration::ZERO), [0; 6]);
    all.iter().flat_map(|it| &it.streams).for_each(Stream::is_alive);
}

/// A busy client comes round to the same port while conntrack still has its closed connection.
fn a_port_that_is_used_again_is_a_new_connection(lab: &Lab<'_>) {
    let web = lab.apply(least(lab, "web", Tcp).in_families(&[V4]));
    let proxy = start(lab, &["--service-metrics"]);
    explains(lab, &web, &[]);
    let source = |port| Some(SocketAddr::new(lab.client.addresses[V4], port));
    let open = |port| {
        Stream::connect(
            lab.client.client_socket(source(port), web.cluster().addresses[0], Tcp),
            web.cluster().addresses[0],
        )
    };
    let _first = open(19_999);
    explains(lab, &web, &["1 open from this node"]);
    let (series, mut lasting) = ("fairlead_service_connections_total", Vec::new());
    let before = proxy.metrics().sum(series);
    for round in 1..=3 {
        lasting.extend((20_000..20_020).map(open).filter(|_| round == 3));
        proxy.counts(series, before + 20.0 * f64::from(round));
        holds_for(Duration::from_secs(if round == 1 { 3 } else { 0 }), "none is counted twice", || {
            require(proxy.metrics().sum(series) == before + 20.0, proxy.metrics().sum(series))
        });
    }
}

fn budgets_are_listed_loaded_and_repaired(lab: &Lab<'_>) {
    let mut proxy = start(lab, &["--service-metrics"]);
    let hashed =
        lab.apply(lab.service("hashed", Udp).exposed().asking("algorithm", "hash").sticky(600).to(&[&lab.a, &lab.b]));
    let mut all = Lopsided::all(lab);
    Lopsided::add_backend(&all, lab);
    Lopsided::are_counted(&all, lab);
    let budgets =
        || lab.node1.sh("nft list set ip fairlead address-cluster-budgets").matches("limit rate 1/hour").count();
    let with_all = budgets();
    assert!(with_all > 1 && lab.node1.sh(&format!("{:?} list ruleset", program("nft-old"))).contains("1/hour"));
    lab.node1.sh("nft flush set ip fairlead address-cluster-budgets");
    proxy.counts("fairlead_repairs_total", 1.0);
    assert_eq!(budgets(), with_all);

    drop(proxy);
    lab.node1.sh("nft list ruleset > /run/saved; nft flush ruleset; nft -f /run/saved");
    assert_eq!(Lopsided::open(&mut all, 8, Duration::ZERO), [8; 6]);
    assert_eq!(spread(&lab.client, hashed.cluster().addresses[1], Udp, 20).len(), 1);

    proxy = start(lab, &[]);
    all.iter().for_each(|it| drop(lab.apply(it.service.clone().asking("algorithm", "random"))));
    lab.settle();
    assert_eq!((budgets(), proxy.metrics().sum("fairlead_sync_failures_total")), (1, 0.0));
}
