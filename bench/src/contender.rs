//! One contender at one size. Every time ends with a real answer from a backend.

use std::time::{Duration, Instant};

use lab::{Family, Lab, Mode, Protocol, Proxy, Subject, Variant, Wiring};

use crate::cluster::{self, Cluster, Size};
use crate::connects;
use crate::figures::{Measure, Row, milliseconds, poll};
use crate::meter::{Meter, kernel_mib};
use crate::updates::Updates;

/// A start is repeated, each time on a new node, if it is as quick as this.
const QUICK_START: Duration = Duration::from_millis(1500);
const STARTS: usize = 3;
/// A sweep of UDP flows looks for late replies for this long.
const AFTERMATH: Duration = Duration::from_secs(3);
/// Holds one periodic comparison.
const IDLE: Duration = Duration::from_secs(31);

pub fn run(cluster: &Cluster, subject: Subject, limit: Duration, is_thorough: bool) -> Row {
    let mut row = Row::new(subject);
    if measure(cluster, subject, limit, is_thorough, &mut row).is_none() {
        row.over_the_limit = Some(limit.as_secs());
    }
    row
}

fn measure(
    Cluster { api, size }: &Cluster,
    subject: Subject,
    limit: Duration,
    is_thorough: bool,
    row: &mut Row,
) -> Option<()> {
    let mut starts = Vec::new();
    loop {
        let lab = &Lab::new(api, subject, Wiring::Bridge).keeping_objects();
        let samples = size.samples().into_iter().chain((!size.is_lone()).then_some(5));
        samples.for_each(|number| drop(lab.apply_endpoints(cluster::service(number).to(&[&lab.a]))));
        let (mut meter, kernel_before) = (Meter::new(&lab.node1), kernel_mib());
        let (proxy, took, cpu) =
            start(lab, *size, &mut meter, limit, || lab.spawn(&lab.node1, &[&Lab::cluster_cidr_flag()]))?;
        starts.push((took, cpu));
        if starts.len() < STARTS && took < QUICK_START {
            continue;
        }
        row.put(Measure::Start, starts.iter().map(|it| it.0.as_secs_f64()));
        row.put(Measure::StartCpu, starts.iter().map(|it| it.1.as_secs_f64()));
        row.put(Measure::KernelMemory, [kernel_mib() - kernel_before]);
        let mut updates = Updates::new(lab, *size, meter, limit);
        updates.at_rest(row)?;
        if !size.is_lone() {
            connects::measure(lab, *size, row);
        }
        if is_thorough && !size.is_lone() {
            updates.non_updates(row);
            updates.under_churn(row)?;
            updates.among_udp_flows(row)?;
        }
        row.put(Measure::PeakRss, [updates.meter.peak_rss_mib()]);
        if is_thorough && subject.is_fairlead() {
            lab.node1.sh("conntrack -F");
            std::thread::sleep(AFTERMATH);
            let before = updates.meter.cpu();
            std::thread::sleep(IDLE);
            row.put(Measure::IdleCpu, [100.0 * (updates.meter.cpu() - before).div_duration_f64(IDLE)]);
            repair(lab, &proxy, limit, row)?;
        }
        drop(proxy);
        return Some(());
    }
}

/// The time until the samples answer, and the CPU time until the contender is at rest.
pub fn start<'a>(
    lab: &Lab<'_>,
    size: Size,
    meter: &mut Meter,
    limit: Duration,
    spawn: impl FnOnce() -> Proxy<'a>,
) -> Option<(Proxy<'a>, Duration, Duration)> {
    let (cpu, started) = (meter.cpu(), Instant::now());
    let proxy = spawn();
    // In that mode some Services answer long before the others.
    let has_head_start = lab.subject == Subject::fairlead(Mode::Iptables(Variant::Nft));
    let is_whole = || !has_head_start || proxy.log().contains("in place family=IPv4");
    let answered = poll(limit, || {
        meter.peak_rss_mib();
        size.samples().into_iter().all(|number| size.answers(lab, number, &lab.a)) && is_whole()
    })?;
    meter.rest(limit);
    Some((proxy, answered - started, meter.cpu() - cpu))
}

fn repair(lab: &Lab<'_>, proxy: &Proxy<'_>, limit: Duration, row: &mut Row) -> Option<()> {
    let repairs = || proxy.log().matches("repaired family=IPv4").count();
    let (variant, before) = (lab.subject.variant().name(), repairs());
    lab.node1.sh(&if lab.subject.is_iptables() {
        format!("iptables-{variant} --wait -t nat -F")
    } else {
        "nft flush ruleset".into()
    });
    let (flushed, address) =
        (Instant::now(), (lab.node1.addresses[Family::V4], cluster::service(1).node_port_number()).into());
    let repaired = poll(limit, || {
        lab.outside.probe_with(None, address, Protocol::Tcp, Duration::from_millis(10)).backend().is_some()
    })?;
    row.put(Measure::Repair, [milliseconds(repaired - flushed)]);
    let whole = poll(limit, || repairs() > before)?;
    row.put(Measure::WholeRepair, [milliseconds(whole - flushed)]);
    Some(())
}
