//! `--service-metrics`: totals by Service and backend, from the counters in the rules.
//!
//! A counter starts again when its rule is rewritten, so each scrape adds what is new to totals that only grow.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::sync::Arc;

use model::{Family, Name, PortId, ServicePort};
use tracing::warn;

use crate::stages::PortStatus;
use crate::stages::survey::{Count, Outcome, Survey};
use crate::view::View;

#[derive(Default)]
pub struct Totals {
    ports: BTreeMap<(PortId, Family), PortTotals>,
    /// Rejects and drops.
    refusals: BTreeMap<Name, [u64; 2]>,
}

#[derive(Default)]
struct PortTotals {
    /// Each counter's value at the last scrape.
    seen: HashMap<u64, u64>,
    connections: u64,
    by_backend: BTreeMap<std::net::SocketAddr, u64>,
}

impl Totals {
    pub async fn scrape(&mut self, view: &Arc<View>) -> String {
        match read(view).await {
            Ok(families) => {
                let mut totals = std::mem::take(self);
                let text;
                (*self, text) = crate::off_thread(move || {
                    totals.add(families);
                    let text = totals.render();
                    (totals, text)
                })
                .await;
                text
            }
            Err(error) => {
                warn!(error, "cannot read the counters of Services");
                String::new()
            }
        }
    }

    /// What is not in `families` is forgotten.
    fn add(&mut self, families: Vec<Reading>) {
        let Self { ports: mut former_ports, refusals: former_refusals } = std::mem::take(self);
        for (family, survey, ports) in families {
            for (port, status) in ports {
                let (key, service) = ((port.id.clone(), family), &port.id.service);
                let mut totals = former_ports.remove(&key).unwrap_or_default();
                let refusals = self
                    .refusals
                    .entry(service.clone())
                    .or_insert_with(|| former_refusals.get(service).copied().unwrap_or_default());
                totals.by_backend =
                    port.backends().map(|it| (it, totals.by_backend.get(&it).copied().unwrap_or(0))).collect();

                let in_rules = port.frontends.iter().filter_map(|frontend| survey.get(&frontend.key)).flatten();
                let before = std::mem::take(&mut totals.seen);
                let counts =
                    in_rules.map(|it| (it, status.counts_all)).chain(status.counts.iter().map(|it| (it, false)));
                for (&Count { outcome, value, identity }, is_repeated) in counts {
                    let new = before.get(&identity).and_then(|last| value.checked_sub(*last)).unwrap_or(value);
                    match outcome {
                        _ if value == 0 || totals.seen.insert(identity, value).is_some() => {}
                        Outcome::Rejected => refusals[0] += new,
                        Outcome::Dropped => refusals[1] += new,
                        Outcome::Connected(_) if is_repeated => {}
                        Outcome::Connected(backend) => {
                            totals.connections += new;
                            totals.by_backend.entry(backend).and_modify(|total| *total += new);
                        }
                    }
                }
                // A survey can pass over a frontend that moves from one set to another meanwhile.
                if port.frontends.iter().any(|frontend| !survey.contains_key(&frontend.key)) {
                    before.into_iter().for_each(|(identity, value)| _ = totals.seen.entry(identity).or_insert(value));
                }
                self.ports.insert(key, totals);
            }
        }
    }

    fn render(&self) -> String {
        let mut text = String::new();
        let mut counter = |name: &str, help: &str, series: &mut dyn Iterator<Item = (String, u64)>| {
            _ = writeln!(text, "# HELP fairlead_{name}_total {help}.\n# TYPE fairlead_{name}_total counter");
            series.for_each(|(labels, value)| _ = writeln!(text, "fairlead_{name}_total{{{labels}}} {value}"));
        };
        let of_service =
            |name: &Name| format!("namespace={},service={}", quoted(name.namespace()), quoted(name.name()));
        let ports = self.ports.iter().map(|((id, family), totals)| {
            let port = format!("port={},protocol=\"{}\",ip_family=\"{family}\"", quoted(&id.name), id.protocol);
            (format!("{},{port}", of_service(&id.service)), totals)
        });
        let mut backends = ports.clone().flat_map(|(labels, totals)| {
            totals.by_backend.iter().map(move |(backend, total)| (format!("{labels},backend=\"{backend}\""), *total))
        });
        counter(
            "service_connections",
            "New connections by Service port",
            &mut ports.map(|(labels, it)| (labels, it.connections)),
        );
        counter("backend_connections", "New connections by backend", &mut backends);
        for (index, name, help) in [(0, "service_rejects", "Packets rejected"), (1, "service_drops", "Packets dropped")]
        {
            counter(
                name,
                help,
                &mut self.refusals.iter().map(|(service, totals)| (of_service(service), totals[index])),
            );
        }
        text
    }
}

type Reading = (Family, Survey, Vec<(Arc<ServicePort>, PortStatus)>);

async fn read(view: &Arc<View>) -> Result<Vec<Reading>, String> {
    let mut readings = Vec::new();
    for &family in &view.families {
        let with_status =
            move |view: &View| Vec::from_iter(view.ports(family).into_iter().map(|it| (it.clone(), view.status(&it))));
        let ports = view.ask(with_status).await;
        let survey = view.surveyor.survey(family).await.map_err(|error| error.to_string())?;
        readings.push((family, survey.unwrap_or_default(), ports));
    }
    Ok(readings)
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

#[cfg(test)]
mod tests {
    use model::{Model, Update, samples};

    use super::*;

    #[test]
    fn a_frontend_that_one_survey_misses_is_not_counted_twice() {
        let (mut model, mut totals) = (Model::new(samples::settings()), Totals::default());
        model.apply(Update::Object(samples::service("web", [10, 96, 0, 1].into(), 1, |_| {})));
        model.settle();
        let port = model.ports(Family::V4).next().unwrap();
        for value in [Some(5), None, Some(7)] {
            let count = |value| (port.frontends[0].key, vec![Count::new(Outcome::Rejected, value, "the one counter")]);
            let survey = Survey::from_iter(value.map(count));
            totals.add(vec![(Family::V4, survey, vec![(port.clone(), PortStatus::default())])]);
        }
        assert_eq!(totals.refusals[&port.id.service], [7, 0]);
    }
}
