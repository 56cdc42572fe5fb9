//! `fairlead explain`. The agent says what it has planned and what the kernel has of that. The command itself then
//! looks at what else on the node stands in the way, so that no other program's rules are ever parsed in the agent.

pub mod client;
mod dead_ends;
mod obstacles;
pub mod plan;
mod witness;

use std::net::IpAddr;

use reports::explain::Explanation;
use reports::target::Target;
use serde::{Deserialize, Serialize};

use self::client::Client;
use super::rules::Rules;
use super::{Failure, Request, admin, probe};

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
    pod_ranges: Vec<String>,
}

pub(super) async fn run(target: Target, from: Option<Client>, probes: bool) -> Result<Explanation, Failure> {
    let addresses = match &from {
        Some(client) => client.addresses(&target).await?,
        None => Vec::new(),
    };
    let ask = async |from: &[IpAddr]| {
        let request =
            Request::Explain { target: target.clone(), from: from.first().copied(), also_from: from.get(1).copied() };
        admin::ask::<Answer>(&request).await
    };
    let (Answer { mut explanation, settings }, rules) =
        tokio::try_join!(ask(&addresses), async { Ok(Rules::read().await) })?;
    let Some(settings) = settings else {
        if probes {
            return Err(Failure(reports::FAILED, "the agent is of an earlier release, and too old for --probe".into()));
        }
        explanation.notes.push("The agent is of an earlier release, so only its own rules were checked.".into());
        explanation.conclude();
        return Ok(explanation);
    };
    if !rules.failures.is_empty() {
        explanation.notes.push(format!("Some of the firewall could not be read: {}.", rules.failures.join("; ")));
    }
    obstacles::find(&mut explanation, &settings, &addresses, &rules).await;
    if probes && !explanation.frontends.is_empty() {
        let place = probe::Origin::find(&addresses, from.as_ref().map(Client::to_string), &mut explanation.notes).await;
        // The node may have other ways than the client for which it stands in.
        let stand_in = if place.is_stand_in { Some(ask(&[]).await?.explanation.frontends) } else { None };
        probe::run(&mut explanation, &place, stand_in.as_deref(), &rules).await;
    }
    explanation.conclude();
    Ok(explanation)
}
