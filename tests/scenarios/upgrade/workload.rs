//! The Services that an upgrade happens under, and the traffic that must not notice it.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use crate::support::*;

const PATIENCE: Duration = Duration::from_secs(5);
/// In each family. Below the 100 that xt_recent remembers.
const STICKY_CLIENTS: u16 = 24;
/// For each client and family. Were they drawn afresh from two backends, all would stay once in 65,536 times.
const UDP_FLOWS: usize = 8;

pub struct Workload<'a> {
    lab: &'a Lab<'a>,
    /// The backends of these two are on the other node, so that an edge path takes their flows.
    web: Service,
    dns: Service,
    sticky: Service,
    sticky_local: Service,
    local: Service,
    guarded: Service,
    empty: Service,
    /// Changes its backend during the swap.
    moving: Service,
    /// Is deleted during the swap.
    leaving: Service,
    clients: PerFamily<Vec<IpAddr>>,
}

impl<'a> Workload<'a> {
    /// Writes the Services as they are after the swap.
    pub fn apply(lab: &'a Lab<'a>) -> Self {
        let (remote, mixed) = ([&lab.b, &lab.b2], [&lab.a, &lab.a2, &lab.b]);
        let ranges = json!({"loadBalancerSourceRanges": ["192.0.2.96/28", "2001:db8::100/128"]});
        Self {
            lab,
            web: lab.apply(lab.service("web", Tcp).exposed().to(&remote)),
            dns: lab.apply(lab.service("dns", Udp).exposed().to(&remote)),
            sticky: lab.apply(lab.service("sticky", Tcp).exposed().sticky(600).to(&mixed)),
            sticky_local: lab
                .apply(lab.service("sticky-local", Udp).exposed().external_local().sticky(10_800).to(&mixed)),
            local: lab.apply(lab.service("local", Tcp).exposed().external_local().internal_local().to(&mixed)),
            guarded: lab.apply(lab.service("guarded", Tcp).exposed().with(ranges).to(&[&lab.b])),
            empty: lab.apply(lab.service("empty", Tcp)),
            moving: lab.apply(lab.service("moving", Udp).exposed().to(&[&lab.b2])),
            leaving: lab.service("leaving", Tcp).exposed().sticky(60).to(&mixed),
            clients: PerFamily::from_fn(|family| outside_clients(lab, family, STICKY_CLIENTS)),
        }
    }

    /// To the Services as the release first sees them.
    pub fn go_back(&self) {
        self.lab.apply_endpoints(self.moving.clone().to(&[&self.lab.b]));
        self.lab.apply(self.leaving.clone());
    }

    pub fn move_on(&self) {
        self.lab.apply_endpoints(self.moving.clone());
        self.leaving.objects().iter().for_each(|object| self.lab.api.delete(object));
    }

    pub fn is_served(&self) {
        let lab = self.lab;
        for service in [&self.web, &self.dns] {
            lab.client.reaches_as(&service.cluster(), &[&lab.b, &lab.b2], kept(lab));
            lab.node1.reaches(&service.cluster(), &[&lab.b, &lab.b2]);
            lab.outside.reaches_as(&service.node_port(&lab.node1), &[&lab.b, &lab.b2], Seen::Masqueraded);
        }
        lab.client.reaches(&self.local.cluster(), &[&lab.a, &lab.a2]);
        lab.outside.reaches_as(&self.local.balancer(), &[&lab.a, &lab.a2], kept(lab));
        lab.outside.gets_status((lab.node1.addresses[V4], self.local.health_check_port()).into(), "/healthz", 200);
        lab.outside.reaches(&self.guarded.balancer(), &[&lab.b]);
        lab.client.is_dropped(&self.guarded.balancer());
        lab.client.is_refused(&self.empty.cluster());
    }

    /// Ten new connections on each path add ten to the Service's count.
    pub fn is_counted(&self, proxy: &Proxy<'_>) {
        let series = format!("fairlead_service_connections_total{{namespace=\"{NAMESPACE}\",service=\"web\"");
        for (client, target) in [(&self.lab.client, self.web.cluster()), (&self.lab.outside, self.web.balancer())] {
            let before = proxy.metrics().sum(&series);
            target.addresses.iter().cycle().take(10).for_each(|address| drop(Stream::open(client, *address)));
            eventually(&format!("ten connections from {} are counted", client.name), || {
                let added = proxy.metrics().sum(&series) - before;
                require(added == 10.0, added)
            });
        }
    }

    /// Opens connections and flows, and has the sticky Services remember clients.
    pub fn hold(&'a self) -> Held<'a> {
        let lab = self.lab;
        let dialled = [
            (&lab.client, self.web.cluster()),
            (&lab.node1, self.web.cluster()),
            (&lab.outside, self.web.balancer()),
            (&lab.outside, self.web.node_port(&lab.node1)),
            (&lab.client, self.sticky.cluster()),
            (&lab.outside, self.local.external()),
            (&lab.outside, self.guarded.balancer()),
        ];
        let streams =
            dialled.iter().flat_map(|(client, to)| to.addresses.iter().map(|at| (*at, Stream::open(client, *at))));
        let streams = streams.collect();
        let (flows, moving) = (self.pin(&self.dns, UDP_FLOWS), self.pin(&self.moving, 1));
        let answers = flows.ask();
        assert!(answers.iter().all(|it| matches!(it.backend(), Some("b" | "b2"))), "{answers:?}");
        flows.0.iter().for_each(|socket| socket.set_read_timeout(Some(stretched(PATIENCE))).expect("a socket"));
        moving.reaches(&lab.b);

        let picks = self.picks();
        assert!(picks.iter().all(|it| BTreeSet::from_iter(it).len() > 1), "clients are spread: {picks:?}");
        let tracked = self.tracked(&flows);
        let from_outside = if lab.subject.edge.is_some() { 0 } else { 2 * UDP_FLOWS };
        assert_eq!(flow_ids(&lab.node1, &self.dns.balancer()).len(), from_outside, "an edge path takes its flows");
        Held { workload: self, streams, flows, answers, tracked, moving, picks }
    }

    fn pin(&self, service: &Service, count: usize) -> PinnedUdp {
        let ways = [(&self.lab.client, service.cluster()), (&self.lab.outside, service.balancer())];
        PinnedUdp(ways.iter().cycle().take(2 * count).flat_map(|(client, to)| PinnedUdp::open(client, to).0).collect())
    }

    /// The ids of the conntrack entries of these flows to `dns`.
    fn tracked(&self, flows: &PinnedUdp) -> BTreeSet<u32> {
        let sources = Vec::from_iter(flows.0.iter().filter_map(|socket| socket.local_addr().ok()?.as_socket()));
        let mut table = self.lab.node1.within(::conntrack::Table::open).expect("the conntrack table");
        let mut ids = BTreeSet::new();
        for ipv6 in [false, true] {
            let filter = ::conntrack::Filter { ipv6, protocol: Udp as u8, ..Default::default() };
            let keep = |flow: &::conntrack::Flow<'_>| ids.extend(sources.contains(&flow.client).then_some(flow.id));
            table.for_each(&filter, keep).expect("a dump");
        }
        ids
    }

    /// The backend of each client, for each sticky Service and family.
    fn picks(&self) -> Vec<Vec<String>> {
        let addresses = [&self.sticky, &self.sticky_local].map(|it| (it.balancer().addresses, it.protocol));
        let of_address = |at: SocketAddr, protocol| {
            Vec::from_iter(self.clients[Family::of(at.ip())].iter().map(|client| self.pick(*client, at, protocol)))
        };
        addresses.iter().flat_map(|(all, protocol)| all.iter().map(|at| of_address(*at, *protocol))).collect()
    }

    fn pick(&self, client: IpAddr, at: SocketAddr, protocol: Protocol) -> String {
        let outcome = self.lab.outside.probe_with(Some(SocketAddr::new(client, 0)), at, protocol, PATIENCE);
        outcome.backend().unwrap_or_else(|| panic!("{client} to {at}/{protocol}: {outcome:?}")).into()
    }
}

/// What clients have when the swap begins.
pub struct Held<'a> {
    workload: &'a Workload<'a>,
    streams: Vec<(SocketAddr, Stream)>,
    flows: PinnedUdp,
    answers: Vec<Outcome>,
    tracked: BTreeSet<u32>,
    moving: PinnedUdp,
    picks: Vec<Vec<String>>,
}

impl Held<'_> {
    /// Every answer counts while `swap` runs. A relay serves nothing between its two processes, but lets no stranger in.
    pub fn lasts_through<T>(&self, swap: impl FnOnce() -> T) -> T {
        let Workload { lab, web, dns, sticky, local, guarded, clients, .. } = self.workload;
        let stranger_is_dropped = || {
            for address in guarded.balancer().addresses {
                assert_eq!(lab.client.probe_with(None, address, Tcp, Duration::from_millis(20)), Outcome::Silent);
            }
        };
        if self.is_relayed() {
            return meanwhile(&[&stranger_is_dropped], swap);
        }
        let open_flows_go_on = || {
            self.streams.iter().for_each(|(_, stream)| stream.is_alive());
            assert_eq!(self.flows.ask(), self.answers, "the pinned UDP flows");
        };
        let ways = [
            (&lab.client, web.cluster(), [&lab.b, &lab.b2]),
            (&lab.outside, web.external(), [&lab.b, &lab.b2]),
            (&lab.node1, dns.cluster(), [&lab.b, &lab.b2]),
            (&lab.outside, local.node_port(&lab.node1), [&lab.a, &lab.a2]),
        ];
        let new_flows_are_served = || {
            for (client, target, backends) in &ways {
                for address in &target.addresses {
                    let outcome = client.probe_with(None, *address, target.protocol, PATIENCE);
                    let is_right = backends.iter().any(|backend| outcome.backend() == Some(backend.name));
                    assert!(is_right, "{} to {address}/{}: {outcome:?}", client.name, target.protocol);
                }
            }
        };
        // Only a few, so that the others are remembered with no packet to help.
        let busy_clients_stay = || {
            for (address, picks) in sticky.balancer().addresses.into_iter().zip(&self.picks) {
                for (client, pick) in clients[Family::of(address.ip())].iter().zip(picks).take(3) {
                    assert_eq!(self.workload.pick(*client, address, Tcp), *pick, "the affinity of {client}");
                }
            }
        };
        meanwhile(&[&stranger_is_dropped, &open_flows_go_on, &new_flows_are_served, &busy_clients_stay], swap)
    }

    /// After the swap. A relay's connections and its memory of clients have ended with its process.
    pub fn was_kept(mut self) -> Self {
        let Workload { lab, leaving, .. } = self.workload;
        if self.is_relayed() {
            for (address, stream) in self.streams.drain(..) {
                let end = (&stream.socket).read(&mut [0]).map_err(|error| error.kind());
                assert!(matches!(end, Ok(0) | Err(ErrorKind::ConnectionReset)), "{address}: {end:?}");
            }
            self.flows.sees("an answer", |outcome| matches!(outcome.backend(), Some("b" | "b2")));
            (self.answers, self.picks) = (self.flows.ask(), self.workload.picks());
        } else {
            assert_eq!(self.workload.tracked(&self.flows), self.tracked, "the flows' conntrack entries");
        }
        for (address, stream) in &self.streams {
            stream.is_alive();
            assert_eq!(stream.socket.peer_addr().expect("a peer").as_socket(), Some(*address));
        }
        assert_eq!(self.flows.ask(), self.answers, "the pinned UDP flows");
        assert_eq!(self.workload.picks(), self.picks, "affinity");
        let twice = "nft list ruleset | sed -n '/ expires /{s/.*{//; s/^\\s*//; s/ timeout .*//; p}' | sort | uniq -d";
        assert_eq!(lab.node1.sh(twice), "", "clients that are remembered twice");

        self.moving.reaches(&lab.b2);
        for address in leaving.cluster().addresses {
            let outcome = lab.client.probe_expecting(false, address, Tcp);
            assert!(!matches!(outcome.backend(), Some("a" | "a2" | "b")), "a deleted Service answers: {outcome:?}");
        }
        self
    }

    /// The new build can move what the release had placed, and moves nothing else.
    pub fn follows_changes(self) {
        let Workload { lab, web, dns, sticky, .. } = self.workload;
        lab.apply_endpoints(sticky.clone().to(&[&lab.a2, &lab.b, &lab.b2, &lab.node2]));
        for service in [web, dns] {
            lab.apply_endpoints(service.clone().to(&[&lab.b2]));
        }
        lab.settle();
        self.flows.reaches(&lab.b2);
        lab.client.reaches(&web.cluster(), &[&lab.b2]);
        lab.outside.reaches(&web.balancer(), &[&lab.b2]);
        self.streams.iter().for_each(|(_, stream)| stream.is_alive());

        let picks = self.workload.picks();
        let (changed, untouched) = picks.split_at(Family::ALL.len());
        for (before, after) in self.picks.iter().flatten().zip(changed.iter().flatten()) {
            assert!(if before == "a" { after != before } else { after == before }, "{before} became {after}");
        }
        assert_eq!(untouched, &self.picks[changed.len()..]);
        assert_eq!(self.workload.picks(), picks, "the moved clients stay too");
    }

    fn is_relayed(&self) -> bool {
        self.workload.lab.subject.mode == Mode::Userspace
    }
}

/// Repeats each check on a thread of its own, from before `work` begins until it has ended.
fn meanwhile<T>(checks: &[&(dyn Fn() + Sync)], work: impl FnOnce() -> T) -> T {
    let deadline = Instant::now() + stretched(Duration::from_secs(120));
    std::thread::scope(|scope| {
        // Dropping a sender ends its thread, also when `work` panics.
        let mut senders = Vec::new();
        let threads = Vec::from_iter(checks.iter().map(|check| {
            check();
            let (sender, end) = channel::<()>();
            senders.push(sender);
            scope.spawn(move || {
                while end.recv_timeout(Duration::from_millis(2)) == Err(RecvTimeoutError::Timeout) {
                    assert!(Instant::now() < deadline, "the swap does not end");
                    check();
                }
            })
        }));
        let result = work();
        drop(senders);
        threads.into_iter().for_each(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        result
    })
}
