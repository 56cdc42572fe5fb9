//! What `--direct-return` costs an agent for following 5,000 other Nodes, which renew their status.

use std::time::Duration;

use lab::{ControlPlane, Lab, Mode, Protocol, Subject, Wiring};
use serde_json::{Value, json};

use crate::figures::{Measure, Row, Section, milliseconds};
use crate::meter::Meter;

const NODES: u32 = 5000;
const RENEWALS: u32 = 300;
const ADDITIONS: u32 = 20;
const LIMIT: Duration = Duration::from_secs(30);

/// Most of a kubelet's report is its list of 50 images.
fn node(number: u32, heartbeat: u32) -> Value {
    let [.., high, low] = number.to_be_bytes();
    let image = |index: u32| {
        let name = format!("registry.example/team/application-{index}");
        json!({"names": [format!("{name}@sha256:{index:064x}"), format!("{name}:1.{index}.0")], "sizeBytes": 100_000_000})
    };
    let time = format!("2026-01-01T00:00:{heartbeat:02}Z");
    let condition =
        |kind| json!({"type": kind, "status": "False", "lastHeartbeatTime": time, "lastTransitionTime": time});
    json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": format!("worker-{number}")},
        "status": {
            "addresses": [{"type": "InternalIP", "address": format!("172.30.{high}.{low}")}],
            "conditions": (["MemoryPressure", "DiskPressure", "PIDPressure", "Ready"].map(condition)),
            "images": Vec::from_iter((0..50).map(image)),
        },
    })
}

pub fn run() -> Section {
    let api = ControlPlane::start();
    let lab = Lab::new(&api, Subject::fairlead(Mode::Nftables), Wiring::Bridge);
    lab.apply(lab.service("web", Protocol::Tcp).exposed().asking("forwarding", "direct").to(&[&lab.a]));
    api.create_all((0..NODES).map(|number| node(number, 0)).collect());
    let measure = |(turn, flags): (u32, &[&str])| {
        let (mut row, mut meter) = (Row::new([&["nftables"], flags].concat().join(" ")), Meter::new(&lab.node1));
        let cpu_of = |meter: &mut Meter, work: &mut dyn FnMut()| {
            let before = meter.cpu();
            work();
            meter.rest(LIMIT);
            meter.cpu() - before
        };
        let mut proxy = None;
        row.put(Measure::StartCpu, [cpu_of(&mut meter, &mut || proxy = Some(lab.start(flags))).as_secs_f64()]);
        // Kubelets report every five minutes, which makes one in 60 ms.
        let report = |number| {
            api.apply(&node(number, turn));
            std::thread::sleep(Duration::from_millis(60));
        };
        let renewals = cpu_of(&mut meter, &mut || (0..RENEWALS).for_each(report));
        row.put(Measure::RenewalCpu, [milliseconds(renewals / RENEWALS)]);
        let additions =
            cpu_of(&mut meter, &mut || (NODES + turn * ADDITIONS..).take(ADDITIONS as usize).for_each(report));
        row.put(Measure::NewNodeCpu, [milliseconds(additions / ADDITIONS)]);
        row.put(Measure::PeakRss, [meter.peak_rss_mib()]);
        row
    };
    Section::new(format!("{NODES} Nodes"), [(1, &[][..]), (2, &["--direct-return"])].map(measure))
}
