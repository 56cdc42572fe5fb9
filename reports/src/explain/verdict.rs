//! The two sentences with which an explanation begins.

use std::collections::HashSet;
use std::fmt;

use model::Protocol;
use serde::{Deserialize, Serialize};

use super::{Action, Explanation, Outcome, Probe, Role};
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
        let (subject, probe) = (explanation.subject().unwrap_or_default(), explanation.probe.as_ref());
        let ways = || explanation.frontends.iter().flat_map(|it| &it.ways);
        let summary = probe.and_then(|probe| what_answered(probe, &subject)).unwrap_or_else(|| {
            // A pod is one backend, in however many families and on however many ports it serves.
            let used = HashSet::<_>::from_iter(ways().flat_map(|way| &way.backends).map(|it| it.ip()));
            let count = |is_ipv4| used.iter().filter(|it| it.is_ipv4() == is_ipv4).count();
            format!(
                "{subject} looks sound on this node, and leads to {}",
                counted(count(true).max(count(false)), "backend")
            )
        });
        let advice = match probe {
            _ if explanation.frontends.iter().any(|it| it.ways.iter().all(|way| way.action == Action::Drop)) => {
                "The client must dial the cluster IP, as the load balancer's source ranges do not admit it"
            }
            _ if explanation.turns_outsiders_away() => {
                "Clients from outside must use another node, as externalTrafficPolicy is Local and this one has no endpoint"
            }
            Some(probe) if probe.stands_in => "The client's own way is untested; the note below says why",
            Some(probe) if probe.untried > 0 => "Not every address was probed; the note below says why",
            _ if explanation.frontends.iter().any(|it| it.allowed_sources.is_some()) => {
                "Its load balancer admits only some sources; if a client fails, give its address with --from"
            }
            None => "If a client fails all the same, add --probe to try the backends",
            Some(probe) if probe.from == "this node" => "If one client fails all the same, name it with --from",
            Some(_) => "If that client fails all the same, look at its DNS and at the application",
        };
        Self::new(Cause::None, summary, advice)
    }
}

/// `None` if no backend was dialled.
fn what_answered(Probe { from, stands_in, untried, attempts }: &Probe, subject: &str) -> Option<String> {
    let backends = attempts.iter().filter(|it| it.role == Role::Backend);
    let (answered, silent): (Vec<_>, Vec<_>) = backends.partition(|it| it.outcome == Outcome::Answered);
    let which = if *untried > 0 { "the backends that were tried" } else { "its backends" };
    let doubt = match silent.iter().all(|it| it.passed_this_node) {
        true => "silence over UDP cannot prove that the datagrams arrive",
        false => "silence over UDP proves nothing, and not every datagram was seen to leave",
    };
    Some(match (answered.is_empty(), silent.is_empty()) {
        (true, true) => return None,
        (true, false) => format!("Nothing refuses {subject} from {from}, but {doubt}"),
        (false, _) if *stands_in => format!("{subject} answers {from}, which stood in for the client"),
        (false, true) => format!("{subject} works from {from}: {which} answer"),
        (false, false) if answered.iter().all(|it| it.protocol != Protocol::Udp) => {
            format!("{subject} works from {from} apart from UDP: {which} answer, but {doubt}")
        }
        (false, false) => {
            format!("Only some backends of {subject} answer {from} over UDP, where silence is no proof of a fault")
        }
    })
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n{}", table::plain(&self.summary), table::plain(&self.advice))
    }
}
