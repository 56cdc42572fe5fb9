//! `fairlead explain --probe`: a few real connections to a Service's frontends and backends, and to nothing else.
//!
//! Those that fail are then made once more under a trace, which shows what on this node stops them. So the rules are not
//! touched for a Service that answers.

mod blame;
mod dial;
mod faults;
mod origin;

use std::collections::{BTreeSet, HashSet};
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use model::{Class, Protocol};
use reports::explain::{Action, Attempt, Explanation, Finding, Outcome, Probe, Role};
use reports::services::Services;
use tokio::time::{Instant, sleep_until, timeout_at};

pub use self::origin::Origin;
use super::routes::Router;
use super::rules::Rules;
use super::{Request, admin};
use crate::node;

const CONNECTIONS: usize = 3;
/// Of frontends, and of backends.
const MAX_ADDRESSES: usize = 256;
/// It outlasts one retransmission.
const PATIENCE: Duration = Duration::from_millis(1500);
const TRACED_BY: Duration = Duration::from_millis(3800);
const ENDED_BY: Duration = Duration::from_millis(4500);

/// `stand_in` has the frontends for every class of client, if the explanation is for another client than `origin`.
pub async fn run(explanation: &mut Explanation, origin: &Origin, stand_in: Option<&[Finding]>, rules: &Rules) {
    let (started, mut notes) = (Instant::now(), Vec::new());
    let planned = choose(explanation, origin, stand_in, &mut notes);
    node::raise_descriptor_limit();
    let sockets = origin.within(|| Vec::from_iter(planned.iter().map(|it| dial::sockets::<CONNECTIONS>(it.1, it.2))));
    let (router, mut attempts, mut flows) = (Router::open(), Vec::new(), Vec::new());
    let dials = planned.iter().zip(sockets).map(async |(&(_, address, protocol), sockets)| {
        std::io::Result::Ok(join_all(sockets?.map(|socket| dial::dial(socket, address, protocol, PATIENCE))).await)
    });
    for (&(role, address, protocol), results) in planned.iter().zip(join_all(dials).await) {
        let results = match results {
            Ok(results) => results,
            Err(error) => {
                notes.push(format!("Not every {protocol} address was probed: {error}."));
                continue;
            }
        };
        flows.extend(results.iter().filter_map(|it| it.leftover));
        let outcomes = || results.iter().map(|it| it.outcome);
        // Over UDP, one reply or one error says more than silence.
        let telling = outcomes().filter(|it| protocol != Protocol::Udp || *it != Outcome::Silent);
        attempts.push(Attempt {
            role,
            address,
            protocol,
            names: if role == Role::Backend { explanation.names_of(address) } else { Default::default() },
            outcome: telling.max().unwrap_or(Outcome::Silent),
            tried: results.len(),
            answered: outcomes().filter(|it| *it == Outcome::Answered).count(),
            dropped_by: None,
            passed_this_node: outcomes().any(|it| it == Outcome::Answered),
            default_gateway: None,
        });
    }
    let tracing = blame::find(&mut attempts, origin, rules, &mut notes, &mut flows);
    if timeout_at(started + TRACED_BY, tracing).await.is_err() {
        notes.push("There was no time to find out whether this node drops the packets.".into());
    }
    if attempts.iter().any(Attempt::has_failed) {
        // A pod may close its port a moment before the slices say that it goes.
        sleep_until(started + PATIENCE).await;
        _ = timeout_at(started + ENDED_BY, leave_out_departed(&mut attempts, explanation, &mut notes)).await;
    }
    for attempt in attempts.iter_mut().filter(|it| it.role == Role::Backend && it.has_failed()) {
        attempt.default_gateway = router.default_gateway_for(attempt.address.ip()).await.map(|it| it.to_string());
    }
    dial::forget(&flows);
    if attempts.iter().any(|it| it.outcome == Outcome::Silent && !it.has_failed()) {
        let note = "Over UDP, silence proves neither that a server got the empty datagram nor that it is missing: most \
                    ignore one, and a firewall on the way may hide a refusal. Only a real request can tell.";
        notes.push(note.into());
    }
    notes.dedup();
    explanation.notes.extend(notes);
    faults::add(explanation, &attempts);
    explanation.probe = Some(Probe { from: origin.title.clone(), attempts });
}

/// A frontend that would not translate the origin's packets is left alone, as they could leave the cluster.
fn choose(
    explanation: &Explanation,
    origin: &Origin,
    stand_in: Option<&[Finding]>,
    notes: &mut Vec<String>,
) -> Vec<(Role, SocketAddr, Protocol)> {
    let (mut frontends, mut backends) = (BTreeSet::new(), BTreeSet::new());
    for finding in &explanation.frontends {
        let protocol = finding.entry.place.protocol;
        backends.extend(finding.ways.iter().flat_map(|way| &way.backends).map(|it| (Role::Backend, *it, protocol)));
    }
    let is_asked = |it: &&Finding| explanation.frontends.iter().any(|asked| asked.dialled == it.dialled);
    for finding in stand_in.unwrap_or(&explanation.frontends).iter().filter(is_asked).filter(|it| it.kernel.agrees) {
        let way = if origin.is_a_pod() { finding.ways.first() } else { finding.way_of(Class::Node) };
        let Some(address) = finding.dialled.filter(|_| way.is_some_and(|it| it.action == Action::Forward)) else {
            continue;
        };
        let admits = |ranges: &Vec<String>| {
            let source = origin.within(|| dial::source_towards(address));
            ranges
                .iter()
                .filter_map(|it| it.parse::<ipnet::IpNet>().ok())
                .any(|it| source.is_some_and(|own| it.contains(&own)))
        };
        if finding.allowed_sources.as_ref().is_none_or(admits) {
            frontends.insert((Role::Frontend, address, finding.entry.place.protocol));
        } else {
            notes.push(format!("{address} was not probed, as its source ranges do not admit {}.", origin.title));
        }
    }
    if frontends.len().max(backends.len()) > MAX_ADDRESSES {
        notes.push(format!("Only the first {MAX_ADDRESSES} frontends and backends were probed; name one port."));
    }
    frontends.into_iter().take(MAX_ADDRESSES).chain(backends.into_iter().take(MAX_ADDRESSES)).collect()
}

/// A backend that left during the probe has not failed, and neither has the frontend that led to it.
async fn leave_out_departed(attempts: &mut Vec<Attempt>, explanation: &Explanation, notes: &mut Vec<String>) {
    let mut now = HashSet::new();
    for service in BTreeSet::from_iter(explanation.frontends.iter().map(|it| &it.entry.service)) {
        let request = Request::Services { selection: Some(service.clone()) };
        let Ok(Services { frontends }) = admin::ask(&request).await else { return };
        now.extend(frontends.into_iter().flat_map(|it| it.backends));
    }
    let has_left = |it: &Attempt| it.role == Role::Backend && !now.contains(&it.address);
    let departed = Vec::from_iter(attempts.iter().filter(|it| has_left(it)).map(|it| it.address));
    // With nobody left to serve, the failure stands.
    if !departed.is_empty() && !now.is_empty() {
        let is_excused = |it: &Attempt| it.role == Role::Frontend && it.has_failed() && it.dropped_by.is_none();
        attempts.retain(|it| !has_left(it) && !is_excused(it));
        notes.push(format!("{} left during the probe, and did not count.", explanation.name_backends(departed)));
    }
}
