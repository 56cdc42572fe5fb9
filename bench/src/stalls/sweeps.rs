//! What the sweeps cost while UDP Services never stop changing, and how soon a flow moves all the same.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use lab::{Lab, Proxy, Subject};

use super::{LIMIT, fillers, threads};
use crate::cluster;
use crate::figures::{Measure, Row, Section, milliseconds, poll};
use crate::updates::{UDP_SERVICE, fill_conntrack};

const SERVICES: u32 = 200;
const FLOWS: u32 = 200_000;
const CHURN_INTERVAL: Duration = Duration::from_millis(20);
const SPAN: Duration = Duration::from_secs(30);

pub fn run(subjects: &[Subject]) -> Section {
    super::section("Sweeps among 200,000 flows", subjects, measure)
}

fn sweep_cpu(proxy: &Proxy<'_>) -> Duration {
    let statistics = std::fs::read_to_string(threads(proxy, "sweep")[0].join("schedstat")).expect("the thread's times");
    Duration::from_nanos(statistics.split(' ').next().and_then(|it| it.parse().ok()).expect("a number"))
}

fn measure(lab: &Lab<'_>, row: &mut Row) -> Option<()> {
    let udp = |index: u32| cluster::service(index * 10 + UDP_SERVICE);
    lab.api.create_all(
        (1..SERVICES).flat_map(|index| udp(index).to_endpoints(fillers(index..index + 1)).objects()).collect(),
    );
    lab.apply(udp(0).to(&[&lab.a]));
    let proxy = lab.start(&[]);
    let flow = fill_conntrack(lab, SERVICES, FLOWS);

    let (stop, began, cpu) = (AtomicBool::new(false), Instant::now(), sweep_cpu(&proxy));
    // Each change replaces a second endpoint, so the flows stay, and every sweep has to judge them all.
    let churn = || {
        for change in (0..).take_while(|_| !stop.load(Ordering::Relaxed) && began.elapsed() < SPAN + LIMIT) {
            let (index, second) = (1 + change % (SERVICES - 1), SERVICES + change);
            lab.apply_endpoints(udp(index).to_endpoints(fillers(index..index + 1).chain(fillers(second..second + 1))));
            std::thread::sleep((CHURN_INTERVAL * change).saturating_sub(began.elapsed()));
        }
    };
    let moves = std::thread::scope(|scope| {
        scope.spawn(churn);
        let move_to = |backend: &lab::Host| {
            std::thread::sleep(Duration::from_millis(fastrand::u64(..500)));
            let started = Instant::now();
            lab.apply_endpoints(udp(0).to(&[backend]));
            Some(milliseconds(poll(LIMIT, || flow.ask()[0].backend() == Some(backend.name))? - started))
        };
        let backends = [&lab.a2, &lab.a].into_iter().cycle().take_while(|_| began.elapsed() < SPAN);
        (backends.map(move_to).collect::<Option<Vec<_>>>(), stop.store(true, Ordering::Relaxed)).0
    });
    row.put(Measure::SweepCpu, [100.0 * (sweep_cpu(&proxy) - cpu).div_duration_f64(began.elapsed())]);
    row.put(Measure::UdpMove, moves?);
    let left: u32 = lab.node1.sh("conntrack -C").trim().parse().expect("a count");
    assert!(left > FLOWS / 100 * 99, "only {left} flows have stayed");
    Some(())
}
