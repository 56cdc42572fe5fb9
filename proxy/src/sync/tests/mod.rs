//! A lane on fake stages, with a clock that the test moves.

mod fakes;

use std::sync::Arc;
use std::time::{Duration, Instant};

use model::{Family, Model, Name, Object, Update, samples};
use parking_lot::{Mutex, RwLock};

use self::fakes::{FakeRules, FakeShortcut, Node, frontends};
use super::lane::{Job, Lane};
use super::progress::Progress;
use crate::config::Mode;
use crate::health::Health;
use crate::metrics::Metrics;
use crate::stages::Stages;

const V4: Family = Family::V4;
const PERIOD: Duration = Duration::from_secs(5);
/// The loop's longest sleep.
const TICK: Duration = Duration::from_millis(750);

struct Rig {
    now: Instant,
    model: Model,
    lane: Lane,
    node: Arc<Mutex<Node>>,
    health: Arc<Health>,
    /// The read-backs that are under way.
    jobs: Vec<Job>,
    /// What the operator's commands can reach.
    shared: (Arc<RwLock<model::Table>>, crate::stages::SharedStage),
}

impl Rig {
    fn new(seed: u64, failure_rate: u8) -> Self {
        let (now, model, node) = (Instant::now(), Model::new(samples::settings()), Node::new(seed, failure_rate));
        let stages = Stages {
            table: Arc::new(RwLock::new(model.table(V4))),
            rules: Box::new(FakeRules { node: node.clone(), is_mending: false }),
            beside: vec![Arc::new(Mutex::new(FakeShortcut(node.clone())))],
        };
        let health = Arc::new(Health::new(PERIOD));
        let progress = Progress::new(V4, health.clone(), Arc::new(Metrics::new(Mode::Nftables)), Arc::default());
        let shared = (stages.table.clone(), stages.beside[0].clone());
        Self { now, model, lane: Lane::new(stages, progress, PERIOD, now), node, health, jobs: Vec::new(), shared }
    }

    /// One turn of the loop.
    fn turn(&mut self, updates: impl IntoIterator<Item = Update>) {
        updates.into_iter().for_each(|update| self.model.apply(update));
        let changes = std::mem::take(&mut self.model.settle().changes[V4]);
        self.lane.enqueue(self.model.host(V4), changes, self.now);
        self.jobs.extend(self.lane.step(self.now));
    }

    fn set(&mut self, objects: impl IntoIterator<Item = Object>) {
        self.turn(objects.into_iter().map(Update::Object));
    }

    fn end_read_back(&mut self, index: usize) {
        let Job { number, work } = self.jobs.remove(index);
        self.lane.read_back_ended(number, work(), self.now);
    }

    /// Wakes only when the real loop would.
    fn idle(&mut self, span: Duration) {
        let end = self.now + span;
        for _ in 0..10_000 {
            while !self.jobs.is_empty() {
                self.end_read_back(0);
            }
            self.turn([]);
            if self.jobs.is_empty() {
                if self.now == end {
                    return;
                }
                self.now = self.lane.due_at().unwrap_or(end).clamp(self.now, end.min(self.now + TICK));
            }
        }
        panic!("the lane never rests");
    }

    /// Whether both stages hold what a first start would write, slots and all.
    fn is_right(&self) -> bool {
        let (fresh, node) = (self.model.table(V4), self.node.lock());
        [&node.rules, &node.shortcut]
            .iter()
            .all(|it| it.frontends == frontends(&fresh) && it.host == Some(fresh.host.clone()))
    }

    fn claims_to_be_current(&self) -> bool {
        let health = self.health.of(V4);
        health.waiting_since.is_none() && health.failure.is_none() && health.last_sync.is_some()
    }

    fn has_backend(&self, service: &str, host: u8) -> bool {
        let node = self.node.lock();
        let mut ports = node.rules.frontends.values().filter(|port| port.id.service.name() == service);
        ports.any(|port| port.backends().any(|backend| backend.ip() == std::net::IpAddr::from([10, 0, 0, host])))
    }

    fn random_turn(&mut self, dice: &mut fastrand::Rng) {
        let mut updates =
            Vec::from_iter((0..dice.u8(..3)).map(|_| Update::Object(samples::random(|it| dice.u8(..it)))));
        updates.extend((dice.u8(..20) == 0).then(|| Update::LocalAddresses(vec![[192, 0, 2, dice.u8(..3)].into()])));
        if !self.jobs.is_empty() && dice.u8(..3) == 0 {
            self.end_read_back(dice.usize(..self.jobs.len()));
        }
        self.now += Duration::from_millis(dice.u64(..200));
        self.turn(updates);
    }
}

fn service(name: &str, number: u8, ports: u16) -> Object {
    samples::service(name, [10, 96, 1, number].into(), ports, |_| {})
}

fn slice(service: &str, ports: u16, host: u8) -> Object {
    samples::slice(service, service, ports, [samples::endpoint([10, 0, 0, host].into())])
}

#[test]
fn every_failure_converges_and_none_passes_for_current() {
    for seed in 0..40 {
        let (mut rig, mut dice, mut claims) = (Rig::new(seed, 10), fastrand::Rng::with_seed(!seed), 0);
        for _ in 0..300 {
            rig.random_turn(&mut dice);
            claims += usize::from(rig.claims_to_be_current());
            assert!(rig.is_right() || !rig.claims_to_be_current(), "seed {seed}");
        }
        rig.idle(PERIOD * 3);
        rig.node.lock().failure_rate = 0;
        rig.idle(PERIOD);
        assert!(rig.is_right() && rig.claims_to_be_current() && claims > 30, "seed {seed}: {claims} claims");
        assert_eq!(rig.node.lock().prepared, frontends(&rig.model.table(V4)));
    }
}

#[test]
fn damage_and_refusals_among_failures_converge_too() {
    for seed in 0..40 {
        let (mut rig, mut dice) = (Rig::new(seed, 10), fastrand::Rng::with_seed(!seed));
        for _ in 0..300 {
            rig.random_turn(&mut dice);
            let node = &mut *rig.node.lock();
            match dice.u8(..40) {
                0 => (node.rules.frontends, node.rules.is_damaged) = (Default::default(), true),
                1 => (node.shortcut.frontends, node.shortcut.is_damaged) = (Default::default(), true),
                2 => node.refused_service = dice.bool().then(|| Name::new("lab", &format!("s{}", dice.u8(..4)))),
                _ => {}
            }
        }
        (rig.node.lock().failure_rate, rig.node.lock().refused_service) = (0, None);
        rig.idle(PERIOD * 3);
        assert!(rig.is_right() && rig.claims_to_be_current(), "seed {seed}");
    }
}

#[test]
fn an_update_does_not_wait_for_an_audit() {
    let mut rig = Rig::new(0, 0);
    rig.set([service("web", 1, 1), slice("web", 1, 1)]);
    rig.idle(TICK);
    rig.now += PERIOD;
    rig.turn([]);
    assert_eq!(rig.jobs.len(), 1);
    rig.now += PERIOD * 10;
    rig.set([slice("web", 1, 2)]);
    assert!(rig.has_backend("web", 2) && rig.health.is_healthy(rig.now) && rig.jobs.len() == 1);
}

#[test]
fn a_read_back_that_hangs_on_damage_fails_the_liveness_probe() {
    let mut rig = Rig::new(0, 0);
    rig.set([service("web", 1, 1)]);
    rig.idle(TICK);
    rig.node.lock().rules.is_damaged = true;
    rig.now += TICK;
    rig.turn([]);
    assert!(rig.health.is_healthy(rig.now + PERIOD) && !rig.health.is_healthy(rig.now + PERIOD * 2));
    rig.end_read_back(0);
    assert!(rig.health.is_healthy(rig.now + PERIOD * 2));
}

#[test]
fn a_large_service_takes_turns_with_the_others_and_is_not_starved() {
    let mut rig = Rig::new(0, 0);
    rig.set([service("large", 1, 40), service("small", 2, 1)]);
    rig.idle(TICK);
    for host in 1..=200 {
        rig.set([slice("large", 40, host), slice("small", 1, host)]);
        assert!(rig.has_backend("small", host) && !rig.is_right() && rig.lane.due_at().unwrap() <= rig.now);
        rig.now += PERIOD / 20;
        assert!(rig.health.is_healthy(rig.now));
    }
    assert!((1..=170).all(|host| !rig.has_backend("large", host)));
    rig.idle(Duration::from_millis(1));
    assert!(rig.is_right());
}

#[test]
fn a_health_check_passes_only_once_every_port_is_written() {
    let mut rig = Rig::new(0, 0);
    let checked = |service: &mut model::objects::Service| service.health_check_port = Some(31_000);
    rig.set([samples::service("large", [10, 96, 1, 1].into(), 40, checked)]);
    rig.idle(TICK);
    let local = model::objects::Endpoint { local: true, ..samples::endpoint([10, 0, 0, 1].into()) };
    rig.set([samples::slice("large", "large", 40, [local])]);
    let passes = |rig: &Rig| {
        rig.node.lock().rules.frontends.values().any(|port| port.health_check.is_some_and(|it| it.local_endpoints > 0))
    };
    assert!(rig.lane.has_more_to_write());
    while rig.lane.has_more_to_write() {
        assert!(!passes(&rig));
        rig.turn([]);
    }
    assert!(passes(&rig) && rig.is_right());
}

#[test]
fn the_table_is_not_locked_while_the_lane_waits_for_a_stage() {
    let mut rig = Rig::new(0, 0);
    rig.idle(TICK);
    let (table, stage) = rig.shared.clone();
    let command = stage.lock();
    std::thread::scope(|scope| {
        scope.spawn(|| rig.set([service("web", 1, 1)]));
        let until = Instant::now() + Duration::from_millis(200);
        let was_locked =
            std::iter::repeat_with(|| table.is_locked_exclusive()).take_while(|_| Instant::now() < until).any(|it| it);
        drop(command);
        assert!(!was_locked);
    });
}

#[test]
fn a_refused_service_is_named_once_stalls_no_other_and_comes_back() {
    let mut rig = Rig::new(0, 0);
    rig.node.lock().refused_service = Some(Name::new("lab", "odd"));
    rig.set([service("odd", 1, 1), slice("odd", 1, 1), service("web", 2, 1)]);
    rig.idle(PERIOD * 3);
    rig.set([slice("odd", 1, 2), slice("web", 1, 2)]);
    assert!(rig.has_backend("web", 2) && !rig.has_backend("odd", 2) && rig.claims_to_be_current());
    assert_eq!(Vec::from_iter(rig.lane.take_notices().iter().map(|it| it.reason)), ["RefusedByKernel"]);
    rig.idle(TICK);
    rig.node.lock().refused_service = None;
    rig.idle(PERIOD + TICK);
    assert!(rig.is_right());
}

#[test]
fn what_no_stage_offers_is_named_once() {
    let mut rig = Rig::new(0, 0);
    rig.set([samples::service("web", [10, 96, 1, 1].into(), 1, |it| {
        it.annotations = Some(model::Annotations { avoid_failing_backends: Some(true), ..Default::default() }.into());
    })]);
    rig.idle(TICK);
    rig.set([slice("web", 1, 1)]);
    assert_eq!(Vec::from_iter(rig.lane.take_notices().iter().map(|it| it.reason)), ["UnsupportedByMode"]);
}

#[tokio::test]
async fn an_update_waits_from_when_it_is_sent() {
    let health = Arc::new(Health::new(PERIOD));
    let (sink, mut inbox) = crate::inbox::new(health.clone());
    let is_late = || !health.is_healthy(Instant::now() + PERIOD * 2);
    while futures_util::FutureExt::now_or_never(sink.send(Vec::new())).is_some() {
        assert!(is_late());
    }
    // The last sender found the inbox full, and gave up.
    inbox.receive().await.unwrap();
    assert!(is_late());
    inbox.planned();
    assert!(!is_late());
}
