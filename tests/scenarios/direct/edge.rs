//! Direct return on the edge path.

use super::*;
use crate::edge_support::{counters, packets};

scenarios! {
    the_edge_path_wraps_for_the_node_that_the_rules_choose: edge_only(),
    the_edge_path_leaves_translated_flows_their_rows: edge_only(),
    the_edge_path_leaves_the_local_policys_flows_their_rows: edge_only(),
}

const TWIN_PORT: u16 = u16::from_be(80_u16.to_be() + 17 - 6);

/// Waits until the program has this many of the 1,024 rows of each direct frontend.
#[track_caller]
fn has_rows(node: &Host, service: &Service, is_right: impl Fn(usize) -> bool) {
    eventually("the edge path has its rows", || {
        let text = command(node, &["explain", &format!("lab/{}", service.name)]).1;
        let counts = text.split("wraps the packets of ").skip(1).filter_map(|it| it.split(' ').next()?.parse().ok());
        let counts = Vec::<usize>::from_iter(counts);
        require(counts.len() == 4 && counts.iter().all(|it| is_right(*it)), counts)
    });
}

fn the_edge_path_wraps_for_the_node_that_the_rules_choose(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let backends = [&lab.a, &lab.b, &fleet.c];
    let [web, dns] = [Tcp, Udp].map(|protocol| lab.apply(direct(lab, protocol).to(&backends)));
    let sticky =
        lab.apply(lab.service("sticky", Udp).exposed().asking("forwarding", "direct").sticky(600).to(&backends));
    // Its address, port and protocol add up to the same shortcut as those of `dns`, so one of the two has none.
    let mut twin = lab.service("twin", Tcp).exposed().asking("forwarding", "direct").to(&[&fleet.c]);
    (twin.object["status"], twin.object["spec"]["ports"][0]["port"]) = (dns.object["status"].clone(), TWIN_PORT.into());
    let twin = lab.apply(twin);
    let mut proxies = start(&fleet, &[&web, &dns, &sticky, &twin]);
    [&web, &dns, &sticky, &twin].into_iter().for_each(|service| has_rows(&fleet.node4, service, |rows| rows == 1024));
    fleet.route_through(&[&fleet.node4]);
    let by_rules = Counter::new(&fleet.node4, "rules", "postrouting", INTO_TUNNEL);
    let ask_all = || {
        let places = [&web, &dns, &sticky]
            .into_iter()
            .flat_map(|it| it.balancer().addresses.into_iter().map(|at| (at, it.protocol)));
        let ask = |((address, protocol), number): ((SocketAddr, _), u16)| {
            let source = (Fleet::customer_address(Family::of(address.ip()), number), 3000 + number).into();
            answer(&fleet, source, address, protocol)
        };
        Vec::from_iter(places.flat_map(|place| (0..100).map(move |number| (place, number))).map(ask))
    };
    let wrapped = ask_all();
    fleet.customer.reaches_as(&dns.balancer().port(TWIN_PORT).over(Tcp), &[&fleet.c], Seen::Client);
    open(&fleet, &web.balancer(), 4).into_iter().for_each(|stream| stream.echoes(1 << 20));
    let (proxy, hook) = (proxies.pop().unwrap(), lab.subject.edge.unwrap().name());
    assert!(packets(&proxy, &format!("direct_{hook}")) > 600.0, "{}", counters(&proxy));
    assert_eq!((by_rules.packets(), proxy.metrics().sum("fairlead_edge_flows ")), (0, 0.0));

    // Within a second of the agent's end the rules take over.
    let streams = open(&fleet, &web.balancer(), 40);
    drop(proxy);
    in_use(&streams, || eventually("the rules send", || require(by_rules.packets() > 0, "not yet")));
    let before = by_rules.packets();
    assert_eq!(ask_all(), wrapped);
    assert!(by_rules.packets() >= before + 600);
}

fn the_edge_path_leaves_the_local_policys_flows_their_rows(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let dns = direct(lab, Udp).to(&[&lab.b, &fleet.c, &fleet.d]);
    lab.apply(dns.clone().external_local());
    fleet.route_through(&[&fleet.node4]);
    let _proxies = start(&fleet, &[]);
    let ask_all = || {
        let ask = |(number, address): (u16, &SocketAddr)| {
            let source = (Fleet::customer_address(Family::of(address.ip()), number), 3000).into();
            answer(&fleet, source, *address, Udp).0
        };
        assert!((0..40).zip(dns.balancer().addresses.iter().cycle()).map(ask).all(|it| it == "d"));
    };
    ask_all();
    lab.apply(dns.clone().with(json!({"externalTrafficPolicy": "Cluster"})));
    has_rows(&fleet.node4, &dns, |rows| (600..690).contains(&rows));
    ask_all();
}

fn the_edge_path_leaves_translated_flows_their_rows(lab: &Lab<'_>) {
    let fleet = Fleet::new(lab);
    let web = lab.apply(direct(lab, Tcp).asking("forwarding", "nat").to(&[&lab.b, &fleet.c]));
    fleet.route_through(&[&fleet.node4]);
    // Some are conntrack's, and some the edge path's own.
    let rules = fleet.start(Subject::fairlead(Mode::Nftables), &[&fleet.node4], &[]);
    let mut streams = open(&fleet, &web.balancer(), 20);
    drop(rules);
    let proxies = start(&fleet, &[]);
    proxies[3].counts("fairlead_edge_ready", 2.0);
    streams.extend(open(&fleet, &web.balancer(), 20));
    proxies[3].counts("fairlead_edge_flows ", 10.0);

    in_use(&streams, || {
        lab.apply(web.clone().asking("forwarding", "direct"));
        has_rows(&fleet.node4, &web, |rows| (1024 - 20..1024 - 10).contains(&rows));
    });
    drop(streams);
    has_rows(&fleet.node4, &web, |rows| rows == 1024);
}
