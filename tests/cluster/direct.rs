//! The commands of docs/direct-return.md, with the chart's agents and real pods.

use lab::{Family, Metrics, Mode, NAMESPACE, Outcome, Protocol, Stream, require};

use crate::site::Site;

impl Site {
    /// Waits until both nodes send so many of the Service's ports, counted in each family, to the other directly.
    #[track_caller]
    fn sends_directly(&self, count: f64) {
        for node in self.cluster.nodes() {
            self.cluster.eventually(&format!("{} has {count} direct peers", node.name), || {
                let metrics = Metrics(node.http(([127, 0, 0, 1], 10_249).into(), "/metrics")?.1);
                let seen = ["", "{way=\"direct\""].map(|it| metrics.sum(&format!("fairlead_direct_return_peers{it}")));
                require(seen == [count; 2], seen)
            });
        }
    }

    fn enters_by(&self, node: usize) {
        let (addresses, node) = (self.application.web.balancer().addresses, self.cluster.nodes()[node]);
        let route = |it: &std::net::SocketAddr| {
            format!("route replace {} via {}\n", it.ip(), node.addresses[Family::of(it.ip())])
        };
        self.cluster.outside.ip(&String::from_iter(addresses.iter().map(route)));
    }

    /// Requires that both pods answer, over both protocols, and whether they see the client.
    #[track_caller]
    fn pods_see_the_client(&self, is_seen: bool) {
        let outside = &self.cluster.outside;
        for address in self.application.web.balancer().addresses {
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                let ask = |_| match outside.probe_once(address, protocol) {
                    Outcome::Answered(it) => (it.backend, it.source == outside.addresses[Family::of(address.ip())]),
                    other => panic!("{address}/{protocol}: {other:?}"),
                };
                let seen = std::collections::BTreeSet::from_iter((0..60).map(ask));
                assert!(seen.len() == 2 && seen.iter().all(|it| it.1 == is_seen), "{address}/{protocol}: {seen:?}");
            }
        }
    }
}

pub fn pods_see_their_clients_and_keep_them(mode: Mode) {
    let site = Site::start();
    let (outside, balancer) = (&site.cluster.outside, site.application.web.balancer());
    site.install_chart(mode);
    site.under_traffic(|| {
        site.manual("directReturn.enabled=true");
        site.cluster.rolled_out("kube-system", "daemonset/fairlead");
        site.annotate("fairlead/forwarding=direct");
        site.sends_directly(4.0);
    });
    site.pods_see_the_client(true);
    let explained = site.manual("explain lab/web");
    assert!(explained.contains("direct return") && !explained.contains("BY NAT"), "{explained}");

    let streams = Vec::from_iter(balancer.addresses.iter().cycle().take(40).map(|it| Stream::open(outside, *it)));
    site.enters_by(1);
    streams.iter().for_each(Stream::is_alive);
    site.run("kubectl -n kube-system rollout restart daemonset/fairlead");
    site.cluster.rolled_out("kube-system", "daemonset/fairlead");
    streams.iter().for_each(Stream::is_alive);

    site.annotate("fairlead/forwarding-");
    site.pods_see_the_client(false);
    site.enters_by(0);
    streams.into_iter().for_each(|stream| stream.echoes(1 << 18));
    site.sends_directly(0.0);

    site.annotate("fairlead/forwarding=direct");
    site.sends_directly(4.0);
    site.meanwhile(site.new_connections(), || {
        site.run(&format!("kubectl -n {NAMESPACE} rollout restart deployment/web"));
        site.cluster.rolled_out(NAMESPACE, "deployment/web");
    });
    site.annotate("fairlead/forwarding-");
    site.sends_directly(0.0);
    site.under_traffic(|| {
        site.manual("directReturn.enabled=false");
        site.cluster.rolled_out("kube-system", "daemonset/fairlead");
    });
    site.cluster.nodes().iter().for_each(|node| assert!(!node.sh("ip link; ip rule").contains("fairlead")));
}
