//! Large tables, from manifests: a start, a restart over them, and updates while they are read back.

use std::path::Path;
use std::time::{Duration, Instant};

use lab::{ControlPlane, Family, Lab, Proxy, Subject, Wiring};

use super::{Bystander, LIMIT, fillers, threads, with_ports};
use crate::cluster;
use crate::figures::{Measure, Row, Section, poll, quantile};
use crate::manifests::save;
use crate::meter::Meter;

const PORTS: u32 = 10;
const ENDPOINTS: u32 = 50;
const UPDATES: usize = 300;

pub fn run(api: &ControlPlane, subjects: &[Subject]) -> Section {
    let mut rows = Vec::new();
    for services in [205, 513, 1027, 2000] {
        let folder = tempfile::tempdir_in(lab::scratch()).expect("a folder");
        let filler = |number: u32| {
            with_ports(cluster::service(number), PORTS)
                .to_endpoints(fillers(number * ENDPOINTS..(number + 1) * ENDPOINTS))
        };
        save(folder.path(), "fillers", (2..services + 2).map(filler));
        for &subject in subjects {
            // A frontend and its slots for each port, and a cluster IP for each Service.
            let mut row = Row::new(format!("{subject}, {} elements", services * (PORTS * (1 + ENDPOINTS) + 1)));
            if measure(&Lab::new(api, subject, Wiring::Bridge), folder.path(), &mut row).is_none() {
                row.over_the_limit = Some(LIMIT.as_secs());
            }
            rows.push(row);
        }
    }
    Section::new("Read-backs", rows)
}

fn measure(lab: &Lab<'_>, folder: &Path, row: &mut Row) -> Option<()> {
    save(folder, "bystander", [cluster::service(1).to(&[&lab.a])].into_iter());
    let mut meter = Meter::new(&lab.node1);
    let start = || {
        let (cpu, mut command) = (meter.cpu(), lab.subject.command(&lab.node1));
        command.args([&Lab::cluster_cidr_flag(), "--iptables-sync-period=2s", "--manifests"]).arg(folder);
        let proxy = Proxy::spawn(&lab.node1, &mut command);
        poll(LIMIT, || proxy.log().matches("the rules are in place").count() == Family::ALL.len())?;
        Some((proxy, (meter.cpu() - cpu).as_secs_f64()))
    };
    let cold = start()?.1;
    let (proxy, warm) = start()?;
    row.put(Measure::StartCpu, [cold]);
    row.put(Measure::RestartCpu, [warm]);
    row.put(Measure::RestartOverStart, [warm / cold]);

    let (mut bystander, mut times, began) = (Bystander { lab, moves: 0 }, Vec::new(), Instant::now());
    let is_reading = || !threads(&proxy, "read-back").is_empty();
    while times.len() < UPDATES {
        // Any commit by another program has the table compared in the next sync period.
        lab.node1.sh("nft add table inet other; nft delete table inet other");
        poll(LIMIT.checked_sub(began.elapsed())?, || {
            std::thread::sleep(Duration::from_millis(2));
            is_reading()
        })?;
        while is_reading() {
            times.push(bystander.move_once(|service| save(folder, "bystander", [service].into_iter()))?);
            std::thread::sleep(Duration::from_millis(3));
        }
    }
    row.put(Measure::UpdateInReadBack, [quantile(times, 0.99)]);
    row.put(Measure::PeakRss, [meter.peak_rss_mib()]);
    Some(())
}
