//! The two sentences with which an explanation begins.

use std::collections::HashSet;
use std::fmt;

use model::Protocol;
use serde::{Deserialize, Serialize};

use super::{Action, Explanation, Outcome, Role};
use crate::table::{self, counted};

/// The order decides the verdict: a cause comes before those that it can bring about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub enum Cause {
    StaleAgent,
    NoSuchService,
    NoPodSelected,
    NoSuchPortName,
    PodsNotReady,
    WritesFail,
    AgentNotReady,
    NoSuchFrontend,
    LeftOut,
    RulesDiffer,
    NoEndpoints,
    NoLocalEndpoint,
    ConntrackFull,
    ForwardingOff,
    Firewall,
    NoRoute,
    BridgeNetfilterOff,
    DroppedOnNode,
    NetworkPolicy,
    BackendRefuses,
    PathBroken,
    BackendUnreachable,
    BackendSilent,
    FrontendFails,
    OutsideSourceRanges,
    NodePortNotServed,
    NoAnswer,
    #[default]
    None,
    /// Of an agent of another release.
    #[serde(other)]
    Other,
}

/// A sentence says "this node" and never the node's name, so that equal verdicts of many nodes can be folded.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub works: bool,
    pub cause: Cause,
    pub summary: String,
    pub advice: String,
}

impl Verdict {
    /// Takes the sentences without their full stops.
    pub fn new(cause: Cause, summary: impl fmt::Display, advice: impl fmt::Display) -> Self {
        Self { works: cause == Cause::None, cause, summary: format!("{summary}."), advice: format!("{advice}.") }
    }

    /// It claims no more than was checked.
    pub(super) fn calm(explanation: &Explanation) -> Self {
        let subject = explanation.subject().unwrap_or_default();
        let ways = || explanation.frontends.iter().flat_map(|it| &it.ways);
        let attempts = explanation.probe.iter().flat_map(|it| &it.attempts).filter(|it| it.role == Role::Backend);
        let (answered, silent): (Vec<_>, Vec<_>) = attempts.partition(|it| it.outcome == Outcome::Answered);
        let summary = if !answered.is_empty() {
            let protocol = if silent.iter().any(|it| it.protocol == Protocol::Udp) { " over TCP" } else { "" };
            format!("{subject} works: its backends answer{protocol}")
        } else if !silent.is_empty() {
            format!("Nothing refuses or drops datagrams to {subject}, though silence cannot prove that they arrive")
        } else {
            // A pod is one backend, in however many families and on however many ports it serves.
            let pods = HashSet::<_>::from_iter(explanation.endpoints.iter().map(|it| it.address));
            let used = HashSet::<_>::from_iter(ways().flat_map(|way| &way.backends).map(|it| it.ip()));
            let of_family = |is_ipv4| used.intersection(&pods).filter(|it| it.is_ipv4() == is_ipv4).count();
            match of_family(true).max(of_family(false)) {
                0 => format!("Nothing on this node stands in the way of {subject}"),
                count => format!(
                    "Nothing on this node stands in the way of {subject}, which leads to {}",
                    counted(count, "backend")
                ),
            }
        };
        let ranges = explanation.frontends.iter().find_map(|it| it.allowed_sources.as_ref());
        let advice = match ranges {
            _ if ways().any(|way| way.action == Action::Drop) => {
                "Clients from outside must use another node, as externalTrafficPolicy is Local and this one has no endpoint"
            }
            Some(_) => "Its load balancer admits only some sources; if a client fails, give its address with --from",
            None if explanation.probe.is_none() => "If a client fails all the same, add --probe to try the backends",
            None => "If one client fails all the same, name it with --from",
        };
        Self::new(Cause::None, summary, advice)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n{}", table::plain(&self.summary), table::plain(&self.advice))
    }
}
