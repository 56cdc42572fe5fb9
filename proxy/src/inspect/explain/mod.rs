//! `fairlead explain`. The agent says what it has planned and what the kernel has of that. The command itself then
//! looks at what else on the node stands in the way, so that no other program's rules are ever parsed in the agent.

pub mod agent;
mod balancing;
pub mod client;
mod dead_ends;
mod direct;
mod obstacles;
mod plan;
mod witness;

use std::net::IpAddr;
use std::time::Duration;

use reports::explain::Explanation;
use reports::target::Target;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use self::client::Client;
use super::probe::{Origin, Probing};
use super::rules::Rules;
use super::{Failure, Request, admin, probe};

/// With `--probe`, the command ends within 5 s.
const PLANNED_BY: Duration = Duration::from_millis(1000);
const RULES_READ_BY: Duration = Duration::from_millis(3300);
const ENDED_BY: Duration = Duration::from_millis(4500);

#[derive(Serialize, Deserialize)]
pub struct Answer {
    #[serde(flatten)]
    explanation: Explanation,
    /// An agent of an earlier release sends none.
    settings: Option<Settings>,
}

#[derive(Serialize, Deserialize)]
struct Settings {
    masquerade_mark: u32,
    /// The Node's own first, and then the cluster's.
    pod_ranges: Vec<String>,
    /// A few of this node's, from any Service's endpoints.
    pods: Vec<IpAddr>,
}

pub(super) async fn run(
    target: Target,
    from: Option<Client>,
    from_port: Option<u16>,
    probes: bool,
) -> Result<Explanation, Failure> {
    let started = Instant::now();
    let addresses = match &from {
        Some(client) => client.addresses(&target).await?,
        None => Vec::new(),
    };
    let ask = |from: &[IpAddr], plan_only| {
        let (target, from, also_from) = (target.clone(), from.first().copied(), from.get(1).copied());
        async move { admin::ask::<Answer>(&Request::Explain { target, from, also_from, from_port, plan_only }).await }
    };
    // On a large node these two take seconds, so they go on beside a probe, which does not wait for them for long.
    let (mut whole, reading) = (tokio::spawn(ask(&addresses, false)), tokio::spawn(Rules::read()));
    let by = |limit| started + if probes { limit } else { admin::PATIENCE * 2 };
    let early = timeout_at(by(PLANNED_BY), &mut whole).await.ok().and_then(Result::ok);
    let is_whole = early.is_some();
    let mut answer = match early {
        Some(answer) => answer?,
        None => ask(&addresses, true).await?,
    };
    if probes && answer.settings.is_none() {
        return Err(Failure(reports::FAILED, "the agent is of an earlier release, and too old for --probe".into()));
    }
    let (mut notes, mut probe) = (Vec::new(), None);
    if probes && !answer.explanation.frontends.is_empty() {
        let origin = Origin::find(&addresses, from.as_ref().map(Client::to_string), &mut notes).await;
        // The node may have other ways than the client for which it stands in.
        let own = if origin.has_own_ways { Some(ask(&[], true).await?.explanation.frontends) } else { None };
        probe = Some(Probing::start(&answer.explanation, origin, own.as_deref(), started).await);
    }
    let rules = timeout_at(by(RULES_READ_BY), reading).await.ok().and_then(Result::ok).unwrap_or_else(|| Rules {
        failures: vec!["it takes longer than a probe may, so run this again without --probe".into()],
        ..Rules::default()
    });
    let probe = match probe {
        Some(probing) => Some(probing.finish(&answer.explanation, &rules, &mut notes).await),
        None => None,
    };
    if !is_whole && let Ok(Ok(late)) = timeout_at(by(ENDED_BY), whole).await {
        answer = late?;
    }

    let Answer { mut explanation, settings } = answer;
    match &settings {
        Some(settings) => obstacles::find(&mut explanation, settings, &addresses, &rules).await,
        None => notes.push("The agent is of an earlier release, so only its own rules were checked.".into()),
    }
    if !rules.failures.is_empty() {
        notes.push(format!("Some of the firewall could not be read: {}.", rules.failures.join("; ")));
    }
    if let Some(probe) = probe {
        probe::faults::add(&mut explanation, &probe.attempts);
        explanation.probe = Some(probe);
    }
    explanation.notes.extend(notes);
    explanation.conclude();
    Ok(explanation)
}
