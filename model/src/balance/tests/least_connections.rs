//! The plans, carried out as the rules do, on connections that are made up.

use super::*;

const FOR_EVER: f64 = f64::INFINITY;

/// A node whose connections are counted once a second.
struct Node {
    rig: Rig,
    random: fastrand::Rng,
    now: f64,
    /// Each with its backend, and when it began and ends.
    connections: Vec<(SocketAddr, f64, f64)>,
    /// The budget as the rules were given it, and what is left of it.
    budget: (u32, u32),
}

impl Node {
    fn new(seed: u64, annotations: Annotations, hosts: impl IntoIterator<Item = u16>) -> Self {
        let mut rig = Rig::new(Annotations { algorithm: Some(Algorithm::LeastConnections), ..annotations });
        rig.set(endpoints(hosts));
        Self { rig, random: fastrand::Rng::with_seed(seed), now: 0.0, connections: Vec::new(), budget: (0, 0) }
    }

    /// With 60 lasting connections on the first backend, which a second then joins.
    fn lopsided(seed: u64) -> Self {
        let mut node = Self::new(seed, Annotations::NONE, [1]);
        node.run(1, 60, |_| Some(FOR_EVER));
        node.run(seed as usize % 2, 0, |_| None);
        node.rig.set(endpoints([1, 2]));
        node
    }

    /// `lasts` says for how long a backend keeps a connection, unless it refuses. Returns how many each was sent.
    fn run(
        &mut self,
        seconds: usize,
        rate: u32,
        lasts: impl Fn(SocketAddr) -> Option<f64>,
    ) -> BTreeMap<SocketAddr, u32> {
        let mut sent = BTreeMap::from_iter(self.rig.port().pool.serving().map(|it| (it, 0)));
        for _ in 0..seconds {
            let port = self.rig.port();
            let (budget, rows) =
                port.pool.steering(List::Cluster).map_or((0, vec![]), |(it, rows)| (it, rows.collect()));
            if budget != self.budget.0 {
                self.budget = (budget, budget);
            }
            let slots = Vec::from_iter(port.pool.slots(List::Cluster).map(|(_, it)| it));
            for _ in 0..rate {
                let from = if self.budget.1 > 0 { &rows } else { &slots };
                let (backend, began) = (from[self.random.usize(..from.len())], self.now + self.random.f64());
                self.budget.1 = self.budget.1.saturating_sub(1);
                *sent.entry(backend).or_default() += 1;
                self.connections.extend(lasts(backend).map(|time| (backend, began, began + time)));
            }
            self.count(&port);
        }
        sent
    }

    fn count(&mut self, port: &ServicePort) {
        let mut tallies = BTreeMap::from_iter(port.pool.serving().map(|it| (it, Tally::default())));
        for (backend, began, ends) in &self.connections {
            let (tally, is_new, is_open) =
                (tallies.entry(*backend).or_default(), *began >= self.now, *ends > self.now + 1.0);
            tally.open += u32::from(is_open);
            tally.new += u32::from(is_new);
            tally.answered += u32::from(is_new);
            tally.new_and_open += u32::from(is_new && is_open);
        }
        self.now += 1.0;
        self.connections.retain(|(.., ends)| *ends > self.now);
        self.rig.0.apply(Update::Counted { port: port.id.clone(), family: Family::V4, tallies });
    }
}

#[test]
fn an_idle_backend_gets_most_of_what_follows() {
    for seed in 0..200 {
        let sent = Node::lopsided(seed).run(4, 10, |_| Some(FOR_EVER));
        assert!(sent[&backend(2)] >= 32, "{seed}: {sent:?}");
    }
}

#[test]
fn a_backend_is_not_blamed_for_connections_from_before_it_came() {
    let mut node = Node::new(1, Annotations::NONE, [1]);
    let without_it = node.rig.port();
    node.rig.set(endpoints([1, 2]));
    // This count was under way as it came, and so were these connections.
    node.count(&without_it);
    node.connections.extend([(backend(1), node.now, FOR_EVER); 60]);
    node.run(2, 0, |_| None);
    assert_eq!(node.run(1, 8, |_| Some(FOR_EVER))[&backend(2)], 8);
}

#[test]
fn a_burst_is_spread() {
    for seed in 0..50 {
        let mut node = Node::lopsided(seed);
        node.run(1, 5, |_| Some(FOR_EVER));
        let sent = node.run(1, 300, |_| Some(FOR_EVER));
        assert!(sent.values().all(|count| *count > 100), "{seed}: {sent:?}");
    }
}

#[test]
fn a_backend_that_refuses_attracts_nothing_and_comes_back() {
    let (refuses, mut in_all) = (|it| (it != backend(2)).then_some(FOR_EVER), 0);
    for seed in 0..50 {
        let mut node = Node::lopsided(seed);
        in_all += node.run(4, 10, refuses)[&backend(2)];
        let later = node.run(10, 10, refuses);
        assert!(later[&backend(2)] <= 20, "{seed}: {later:?}");
        let mended = node.run(30, 10, |_| Some(FOR_EVER));
        assert!(mended[&backend(2)] > 150, "{seed}: {mended:?}");
    }
    assert!(in_all <= 50 * 20, "it got {in_all} of 2,000");
}

#[test]
fn a_backend_that_crashes_attracts_few() {
    for (seed, rate) in (0..40).zip([1, 50].into_iter().cycle()) {
        let mut node = Node::new(seed, Annotations::NONE, 1..=10);
        node.run(10, 100, |_| Some(FOR_EVER));
        node.run(seed as usize % 3, 0, |_| None);
        node.connections.retain(|(it, ..)| *it != backend(1));
        node.run(1, 0, |_| None);
        let sent = node.run(100 / rate as usize, rate, |it| (it != backend(1)).then_some(FOR_EVER));
        assert!(sent[&backend(1)] <= 32, "{seed}: {sent:?}");
    }
}

#[test]
fn short_connections_do_not_open_the_way_for_a_burst_or_flood_a_cold_backend() {
    let mut node =
        Node::new(1, Annotations { slow_start: Some(std::time::Duration::from_secs(600)), ..Annotations::NONE }, 1..=4);
    node.rig.0.set_time(std::time::Instant::now());
    node.rig.set(endpoints(1..=4).into_iter().rev().collect());
    node.run(2, 120, |_| Some(FOR_EVER));
    node.rig.set(endpoints(1..=5));
    let cold = node.run(10, 500, |_| Some(0.005))[&backend(5)];
    assert!((80..=170).contains(&cold), "a 41st of 5,000, and not {cold}");

    node.rig.0.set_time(std::time::Instant::now() + std::time::Duration::from_secs(600));
    node.run(3, 500, |_| Some(0.005));
    let burst = node.run(1, 800, |_| Some(FOR_EVER));
    assert!((300..=550).contains(&burst[&backend(5)]), "{burst:?}");
}

#[test]
fn backends_without_a_slot_do_not_end_the_steering() {
    let mut node = Node::new(
        1,
        Annotations { shares: shares(&[("pod-10.0.1.*", 1)]), ..Annotations::NONE },
        (1..=60).chain(256..316),
    );
    node.run(3, 100, |_| Some(FOR_EVER));
    let pool = &node.rig.port().pool;
    assert!(pool.serving().count() < 120 && pool.steering(List::Cluster).is_some());
}

#[test]
fn lasting_connections_end_up_level_and_ties_are_shared() {
    for seed in 0..20 {
        let sent = Node::new(seed, Annotations::NONE, 1..=10).run(50, 20, |_| Some(FOR_EVER));
        assert!(sent.values().all(|count| (94..=106).contains(count)), "{seed}: {sent:?}");
        let sent = Node::new(seed, Annotations::NONE, 1..=10).run(20, 500, |_| Some(0.005));
        assert!(sent.values().all(|count| (600..=1400).contains(count)), "{seed}: {sent:?}");
    }
}

#[test]
fn single_connections_go_to_the_idlest() {
    for seed in 0..20 {
        let mut node = Node::new(seed, Annotations::NONE, 1..=3);
        let sent = node.run(30, 1, |_| Some(FOR_EVER));
        assert!(sent.values().all(|count| (9..=11).contains(count)), "{seed}: {sent:?}");
    }
}

#[test]
fn a_slow_backend_gets_fewer() {
    for seed in 0..20 {
        let (mut node, lasts) =
            (Node::new(seed, Annotations::NONE, 1..=5), |it| Some(if it == backend(1) { 0.2 } else { 0.02 }));
        node.run(5, 500, lasts);
        let sent = node.run(10, 500, lasts);
        assert!(sent[&backend(1)] < 300, "{seed}: {sent:?}");
    }
}

#[test]
fn groups_keep_their_percentage() {
    let mut node = Node::new(1, Annotations { shares: shares(&[("*.1", 10)]), ..Annotations::NONE }, 1..=4);
    let sent = node.run(100, 200, |it| Some(if it == backend(1) { 0.01 } else { 20.0 }));
    assert!((1800..=2200).contains(&sent[&backend(1)]), "{sent:?}");
}

#[test]
fn a_quiet_port_is_not_written() {
    let mut node = Node::lopsided(0);
    node.run(2, 0, |_| None);
    let port = node.rig.port();
    node.count(&port);
    assert!(port.pool.steering(List::Cluster).is_some() && node.rig.0.settle().changes[Family::V4].is_empty());
}
