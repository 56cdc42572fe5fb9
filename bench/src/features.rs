//! What `--service-metrics` adds to a connect, and how soon a silent backend is ejected.

use std::time::{Duration, Instant};

use lab::{ControlPlane, Family, Lab, Mode, Protocol, Subject, Wiring};

use crate::connects;
use crate::figures::{Measure, Row, Section, poll};

const LIMIT: Duration = Duration::from_secs(20);

pub fn run(subjects: &[Subject]) -> Section {
    let api = ControlPlane::start();
    let of_subject = |subject: &Subject| {
        let (mut row, lab) = (Row::new(subject), Lab::new(&api, *subject, Wiring::Bridge));
        row.put(Measure::MetricsCost, metrics_cost(&lab));
        if subject.mode == Mode::Ebpf {
            let times: Option<Vec<_>> = (0..3).map(|round| ejection(&lab, round)).collect();
            row.over_the_limit = times.is_none().then_some(LIMIT.as_secs());
            row.put(Measure::Ejection, times.into_iter().flatten());
        }
        row
    };
    Section::new("Optional features", subjects.iter().map(of_subject))
}

/// One node counts and the other does not. Then they swap, which cancels what else differs between them.
fn metrics_cost(lab: &Lab<'_>) -> Vec<f64> {
    let [first, second] = [&lab.a, &lab.b]
        .map(|pod| lab.apply(lab.service(pod.name, Protocol::Tcp).in_families(&[Family::V4]).to(&[pod])));
    let ways = [(&lab.client, first.cluster().addresses[0]), (&lab.b2, second.cluster().addresses[0])];
    let ratio = |[counting, plain]: [&lab::Host; 2]| {
        let _proxies = (lab.start_on(counting, &["--service-metrics"]), lab.start_on(plain, &[]));
        let [on_node1, on_node2] = connects::medians(ways);
        on_node1 / on_node2
    };
    (0..5).map(|_| (ratio([&lab.node1, &lab.node2]) / ratio([&lab.node2, &lab.node1])).sqrt()).collect()
}

/// A client begins about twenty connects a second, and waits as clients do.
fn ejection(lab: &Lab<'_>, round: u32) -> Option<f64> {
    let web = lab.service(&format!("watched-{round}"), Protocol::Tcp).in_families(&[Family::V4]);
    let web = web.asking("avoid-failing-backends", "true").to(&[&lab.a, &lab.b]);
    let (address, proxy) = (lab.apply(web.clone()).cluster().addresses[0], lab.start(&[]));
    lab.client.reaches(&web.cluster(), &[&lab.a, &lab.b]);
    lab.b.nft("table ip fault { chain in { type filter hook input priority 0; tcp dport 8080 drop; }; }");
    let (failed, mut sockets) = (Instant::now(), Vec::new());
    let ejected = poll(LIMIT, || {
        let socket = lab.client.client_socket(None, address, Protocol::Tcp);
        _ = socket.set_nonblocking(true).and_then(|()| socket.connect(&address.into()));
        sockets.push(socket);
        std::thread::sleep(Duration::from_millis(30));
        proxy.metrics().sum("fairlead_ejected_backends") > 0.0
    });
    lab.b.sh("nft delete table ip fault");
    Some((ejected? - failed).as_secs_f64())
}
