//! What other programs on the node do to Service traffic.

use std::collections::BTreeSet;

use model::Family;

use super::journeys::Journeys;
use super::traffic::Traffic;
use super::{Finding, balancers, direct, firewall, marks, order};
use crate::config::Variant;
use crate::config::{Config, Mode};
use crate::inspect::Request;
use crate::inspect::admin;
use crate::inspect::rules::Rules;
use crate::node;

const MAX_NAMED: usize = 4;

pub async fn check(config: &Config, mode: Mode, is_running: bool) -> Vec<Finding> {
    let (rules, mut findings) = (Rules::read().await, Vec::new());
    if !rules.failures.is_empty() {
        findings.push(Finding::warning("firewall", "some rules cannot be read", rules.failures.join("; ")));
    }
    let served = if is_running { Some(admin::ask::<Traffic>(&Request::Traffic).await) } else { None };
    if let Some(Err(error)) = &served {
        let message = format!("not checked, as the agent does not say what it serves: {error}");
        findings.push(Finding::warning("nat order", message, "run the doctor of the agent's own version"));
    }
    let served = served.and_then(Result::ok);
    let is_known = served.is_some();
    let traffic = served.unwrap_or_else(|| Traffic::configured(config));

    let local = node::addresses::present().await.unwrap_or_default();
    let mut families = Vec::new();
    for family in Family::ALL.into_iter().filter(|family| local.iter().any(|it| family.holds(*it) && !it.is_loopback()))
    {
        families.push(Journeys::new(&traffic, family).await);
    }
    if traffic.connections.is_empty() {
        families.iter_mut().for_each(Journeys::assume_some);
    }
    let future_rules = match mode == Mode::Iptables && traffic.connections.is_empty() {
        true => Some(Variant::detect(&node::families()).await),
        false => None,
    };
    findings
        .push(firewall::check(&rules, &traffic, &families, |it| it.variant.is_some() && it.variant == future_rules));
    findings.extend(firewall::check_policies(&rules));
    findings.extend(firewall::check_edge(&rules, &families));
    findings.extend(is_known.then(|| order::check(&rules, &traffic, &families, mode, &local)));
    findings.push(marks::check(&rules, &traffic, &families, balancers::has_cilium(&rules)));
    findings.push(balancers::check(&rules));
    if let Some(used) = &traffic.direct_return {
        findings.extend(direct::check(used, &rules).await);
    }
    findings
}

/// The first few, sorted and each once.
pub fn some_of(names: impl IntoIterator<Item = String>) -> String {
    let names = Vec::from_iter(BTreeSet::from_iter(names));
    match names.split_at_checked(MAX_NAMED) {
        Some((named, rest @ [_, ..])) => format!("{} and {} more", named.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
