//! Where the connections to ten backends go.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use lab::{Family, Lab, Protocol, Service, Stream};

use super::Trial;
use crate::figures::{Measure, Row};

const BACKENDS: usize = 10;
const SHORT_CONNECTIONS: u16 = 10_000;
const LASTING_CONNECTIONS: usize = 300;
const LASTING_INTERVAL: Duration = Duration::from_millis(20);
const WATCHED_FLOWS: u16 = 2000;

/// The backend that the client gets from this port of its own.
pub fn backend_of(lab: &Lab<'_>, service: &Service, port: u16) -> String {
    let source = Some(SocketAddr::new(lab.client.addresses[Family::V4], port));
    let outcome = lab.client.probe_with(source, service.cluster().addresses[0], Protocol::Tcp, Duration::from_secs(5));
    outcome.backend().unwrap_or_else(|| panic!("from port {port}: {outcome:?}")).into()
}

fn over_the_mean(backends: impl Iterator<Item = String>) -> f64 {
    let mut counts = HashMap::<_, u32>::new();
    backends.for_each(|name| *counts.entry(name).or_default() += 1);
    f64::from(counts.values().copied().fold(0, u32::max)) * BACKENDS as f64 / f64::from(counts.values().sum::<u32>())
}

pub fn busiest_backend(trial: &Trial<'_>, row: &mut Row) {
    let (lab, short) = (trial.lab, trial.served(trial.service("short", BACKENDS)));
    let backends = (10_000..10_000 + SHORT_CONNECTIONS).map(|port| backend_of(lab, &short, port));
    row.put(Measure::BusiestOfShort, [over_the_mean(backends)]);

    let round = |round| {
        let address = trial.served(trial.service(&format!("lasting-{round}"), BACKENDS)).cluster().addresses[0];
        let open = |_| (Stream::open(&lab.client, address), std::thread::sleep(LASTING_INTERVAL)).0;
        let streams = Vec::from_iter((0..LASTING_CONNECTIONS).map(open));
        over_the_mean(streams.iter().filter_map(|it| it.greeting.backend()).map(String::from))
    };
    row.put(Measure::BusiestOfLasting, (0..3).map(round));
}

/// Each backend is removed in turn.
pub fn flows_moved(trial: &Trial<'_>, row: &mut Row) {
    let service = trial.served(trial.service("moved", BACKENDS));
    let picks = || Vec::from_iter((21_000..21_000 + WATCHED_FLOWS).map(|port| backend_of(trial.lab, &service, port)));
    let before = picks();
    let without = |index: usize| {
        let mut fewer = service.clone();
        let removed = fewer.endpoints.remove(index);
        trial.served(fewer);
        let others = before.iter().zip(picks()).filter(|(before, _)| removed.fields["targetRef"]["name"] != **before);
        let have_moved = Vec::from_iter(others.map(|(before, after)| *before != after));
        100.0 * have_moved.iter().filter(|it| **it).count() as f64 / have_moved.len() as f64
    };
    row.put(Measure::FlowsMoved, (0..BACKENDS).map(without));
}
