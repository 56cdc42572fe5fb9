//! The agent's side of `explain`: its plan for a target, beside what the kernel says.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use model::{Class, Family, PerFamily, PodMatch, ServicePort};
use reports::explain::{Action, Cause, Explanation, Verdict};
use reports::target::Target;

use super::plan::{Match, plan};
use super::{Answer, Settings, dead_ends, witness};
use crate::node::addresses;
use crate::view::View;

/// The kernel differs from the plan while a change is on its way, so a difference must be seen twice for one plan.
const MAX_COMPARISONS: usize = 5;
const WRITE_TIME: Duration = Duration::from_millis(200);
const SAMPLE_PODS: usize = 3;

/// `from` has at most one address of each family.
pub async fn gather(
    view: &Arc<View>,
    target: Target,
    from: Vec<IpAddr>,
    from_port: Option<u16>,
    plan_only: bool,
) -> Result<Answer, String> {
    let mut clients = Vec::new();
    for address in from.iter().map(IpAddr::to_canonical) {
        clients.push((address, addresses::interface_towards(address).await, from_port));
    }
    let make_plan = || {
        let (target, clients) = (target.clone(), clients.clone());
        view.ask(move |view| plan(view, &target, &clients))
    };
    let (mut matches, mut explanation) = if plan_only { make_plan().await } else { compare(view, make_plan).await? };
    if !plan_only {
        let local = Family::ALL.map(|family| view.tables[family].read().host.local_addresses.clone()).concat();
        matches = crate::off_thread(move || witness::add_flows(&mut matches, &local).map(|()| matches)).await?;
    }
    for Match { frontend, finding, port, .. } in &matches {
        let place = &finding.entry.place;
        if finding.kernel.differs() {
            explanation.problems.push(format!("{place}: the kernel differs from the plan"));
            explanation.faults.push(Verdict::new(
                Cause::RulesDiffer,
                format!("The rules for {} on this node are not those that the agent wrote", finding.entry.service),
                "See in fairlead history and fairlead status what changes them, or why they are not repaired",
            ));
        }
        // A client in the cluster that is given a Service's name dials its cluster IP.
        let is_aside = matches!(target, Target::Service { .. })
            && frontend.allowed_sources.is_some()
            && finding.ways[0].from != [Class::Outside.name()]
            && !clients.is_empty();
        if finding.ways.iter().all(|way| way.action != Action::Forward) && !is_aside {
            let client = clients.iter().find(|it| Family::of(it.0) == Family::of(port.cluster_ip));
            explanation.problems.push(format!("{place} forwards nothing: {}", finding.ways[0].cause));
            explanation.faults.push(dead_ends::of_frontend(frontend, finding, client, &explanation.endpoints));
        }
    }
    if matches.iter().any(|it| it.finding.kernel.undecided) {
        let reason = if plan_only { "that takes longer than a probe may" } else { "changes were being written" };
        explanation.notes.push(format!("The plan was not compared with the kernel's rules, as {reason}."));
    }
    dead_ends::of_agent(view).into_iter().for_each(|fault| explanation.add(fault));
    explanation.frontends = matches.into_iter().map(|it| it.finding).collect();
    Ok(Answer { explanation, settings: Some(view.ask(settings).await) })
}

async fn compare<F: Future<Output = (Vec<Match>, Explanation)>>(
    view: &View,
    make_plan: impl Fn() -> F,
) -> Result<(Vec<Match>, Explanation), String> {
    let (started, mut suspects, mut comparisons) = (Instant::now(), Vec::<Arc<ServicePort>>::new(), 1);
    loop {
        let is_written = |family| {
            let health = view.health.of(family);
            health.failure.is_some() || health.waiting_since.is_none_or(|since| since > started)
        };
        let was_written = PerFamily::from_fn(is_written);
        let (mut matches, explanation) = make_plan().await;
        witness::add_kernel(view.surveyor, &mut matches).await?;
        for Match { port, frontend, finding, .. } in &mut matches {
            let family = Family::of(port.cluster_ip);
            let is_current = view.tables[family].read().port(&frontend.key).is_none_or(|now| now == port);
            let is_lasting = is_current && was_written[family] && suspects.contains(port);
            finding.kernel.undecided = !finding.kernel.agrees && !is_lasting;
        }
        if comparisons == MAX_COMPARISONS || matches.iter().all(|it| !it.finding.kernel.undecided) {
            return Ok((matches, explanation));
        }
        suspects = matches.into_iter().filter(|it| !it.finding.kernel.agrees).map(|it| it.port).collect();
        comparisons += 1;
        tokio::time::sleep(WRITE_TIME).await;
    }
}

fn settings(view: &View) -> Settings {
    let hosts = Family::ALL.map(|family| view.tables[family].read().host.clone());
    let slices = Vec::from_iter(view.model.read().slices().cloned());
    let local = slices.iter().flat_map(|slice| &slice.endpoints).filter(|it| it.local && it.ready);
    let local = BTreeSet::from_iter(local.map(|it| it.address));
    let mut settings = Settings { masquerade_mark: hosts[0].masquerade_mark, pod_ranges: Vec::new(), pods: Vec::new() };
    for host in &hosts {
        let of_cluster = if let Some(PodMatch::Source(range)) = host.pods { Some(range) } else { None };
        let ranges = view.model.read().pod_cidr(host.family).into_iter().chain(of_cluster);
        settings.pod_ranges.extend(ranges.map(|range| range.to_string()));
        settings
            .pods
            .extend(local.iter().filter(|it| host.family.holds(**it) && !host.is_local(**it)).take(SAMPLE_PODS));
    }
    settings
}
