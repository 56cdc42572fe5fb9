//! One Service that is ten times the usual in one or two ways, and how long it holds another up.

use std::time::{Duration, Instant};

use lab::{Lab, Service, Subject};
use serde_json::{Value, json};

use super::{Bystander, LIMIT, fillers, with_ports};
use crate::cluster;
use crate::figures::{Measure, Row, Section};
use crate::meter::Meter;

const SPAN: Duration = Duration::from_secs(15);
/// Each with its usual size. Affinity is off, or else on.
const DIMENSIONS: [(&str, u32); 6] =
    [("ports", 4), ("endpoints", 100), ("slices", 10), ("addresses", 2), ("ranges", 100), ("affinity", 0)];

pub fn run(subjects: &[Subject]) -> Section {
    super::section("One wide Service", subjects, measure)
}

/// The Service without endpoints, and its slices.
fn shape(enlarged: [usize; 2]) -> (Service, Vec<Value>) {
    let size = |index: usize| DIMENSIONS[index].1 * if enlarged.contains(&index) { 10 } else { 1 };
    let [ports, endpoints, slices, addresses, ranges] = std::array::from_fn(size);
    let ranges = Vec::from_iter((0..ranges).map(|it| format!("172.{}.{}.0/24", 16 + it / 128, it % 128 * 2)));
    let mut service = with_ports(cluster::service(2), ports)
        .with(json!({"type": "LoadBalancer", "loadBalancerSourceRanges": ranges}));
    let ingress = Vec::from_iter((1..=addresses).map(|host| json!({"ip": format!("198.51.100.{host}")})));
    service.object["status"] = json!({"loadBalancer": {"ingress": ingress}});
    let service = if enlarged.contains(&5) { service.sticky(600) } else { service };
    let each = endpoints / slices;
    let slice = |index: u32| {
        service.clone().to_endpoints(fillers(index * each..(index + 1) * each)).slices_named(&index.to_string())
    };
    let slices = (0..slices).flat_map(slice).collect();
    (service, slices)
}

fn measure(lab: &Lab<'_>, row: &mut Row) -> Option<()> {
    lab.apply(cluster::service(1).to(&[&lab.a]));
    let (proxy, mut meter, mut bystander) = (lab.start(&[]), Meter::new(&lab.node1), Bystander { lab, moves: 0 });
    let mut worst_during = |change: &dyn Fn()| {
        meter.rest(LIMIT);
        change();
        let (mut times, began) = (Vec::new(), Instant::now());
        // A slow child answers before it ends, so the last move itself may always count as pending.
        let is_pending = || proxy.metrics().sum("kubeproxy_sync_proxy_rules_endpoint_changes_pending") > 0.0;
        while times.len() < 3 || (began.elapsed() < SPAN && is_pending()) {
            times.push(bystander.move_once(|service| drop(lab.apply_endpoints(service)))?);
        }
        times.into_iter().reduce(f64::max)
    };
    let mut all = Vec::new();
    for enlarged in (0..DIMENSIONS.len()).flat_map(|first| (first..DIMENSIONS.len()).map(move |second| [first, second]))
    {
        let (service, mut slices) = shape(enlarged);
        lab.api.create_all(slices.clone());
        let creation = worst_during(&|| lab.api.apply(&service.object))?;
        slices[0]["endpoints"][0]["addresses"][0] = "10.200.0.1".into();
        let update = worst_during(&|| lab.api.apply(&slices[0]))?;
        let deletion = worst_during(&|| lab.api.delete(&service.object))?;
        slices.iter().for_each(|slice| lab.api.delete(slice));

        let (names, worst) = (enlarged.map(|index| DIMENSIONS[index].0), creation.max(update).max(deletion));
        eprintln!(
            "  {names:?}: {creation:.0} ms beside its creation, {update:.0} an update, {deletion:.0} its deletion"
        );
        row.put(Measure::BesideRanges, (names == ["ports", "ranges"]).then_some(worst));
        all.push(worst);
    }
    row.put(Measure::BesideWide, all);
    Some(())
}
