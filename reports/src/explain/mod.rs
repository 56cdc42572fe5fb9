//! `fairlead explain`.

mod direct;
mod frontend;
mod probe;
mod verdict;

use std::collections::HashSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

pub use self::direct::{BackendNode, DirectReturn, NodePath};
pub use self::frontend::{Action, Excluded, Finding, Flow, Flows, Kernel, Shortcut, Way, Weight};
pub use self::probe::{Attempt, Outcome, Probe, Role};
pub use self::verdict::{Cause, Verdict};
use crate::{Report, table};

/// A longer table of endpoints is cut short. The JSON form has it whole.
const MAX_ENDPOINTS_SHOWN: usize = 32;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Explanation {
    /// The first of the faults, or else that all is well.
    pub verdict: Verdict,
    /// The most basic first.
    pub faults: Vec<Verdict>,
    pub node: String,
    pub frontends: Vec<Finding>,
    /// Those of the frontends' Services, as the slices list them.
    pub endpoints: Vec<Endpoint>,
    pub probe: Option<Probe>,
    /// What could not be checked, and why.
    pub notes: Vec<String>,
    pub problems: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Endpoint {
    pub service: String,
    pub address: IpAddr,
    /// Those of its slice.
    pub ports: Vec<u16>,
    pub ready: bool,
    pub terminating: bool,
    #[serde(flatten)]
    pub names: Names,
}

/// As far as the slice gives them.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Names {
    pub pod: Option<String>,
    pub node: Option<String>,
    pub zone: Option<String>,
}

impl From<model::Names> for Names {
    fn from(names: model::Names) -> Self {
        let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        Self { pod: given(&names.pod), node: given(&names.node), zone: given(&names.zone) }
    }
}

impl Names {
    /// For a sentence: `web-1 (10.0.0.1:80) on node1`.
    pub fn title(&self, address: impl fmt::Display) -> String {
        let who = self.pod.as_ref().map_or(address.to_string(), |pod| format!("{pod} ({address})"));
        self.node.as_ref().map_or(who.clone(), |node| format!("{who} on {node}"))
    }

    pub fn cells(&self) -> [String; 3] {
        [&self.pod, &self.node, &self.zone].map(|name| name.clone().unwrap_or("-".into()))
    }
}

impl Explanation {
    pub fn names_of(&self, backend: SocketAddr) -> Names {
        // Of two that share an address, the one that lives on counts.
        let twins = self.endpoints.iter().filter(|it| it.address == backend.ip());
        twins.min_by_key(|it| (it.terminating, !it.ready)).map(|it| it.names.clone()).unwrap_or_default()
    }

    /// For a sentence. A pod is named once, with the first of its addresses.
    pub fn name_backends(&self, backends: impl IntoIterator<Item = SocketAddr>) -> String {
        let mut seen = HashSet::new();
        let named = backends.into_iter().map(|backend| (backend.ip(), self.names_of(backend)));
        let distinct = Vec::from_iter(
            named.filter(|(address, names)| seen.insert(names.pod.clone().unwrap_or(address.to_string()))),
        );
        match distinct.first().and_then(|(_, names)| names.node.clone()) {
            Some(node) if distinct.iter().all(|(_, names)| names.node.as_ref() == Some(&node)) => {
                let titles = distinct.into_iter().map(|(address, names)| Names { node: None, ..names }.title(address));
                format!("{} on {node}", table::some_of(titles))
            }
            _ => table::some_of(distinct.iter().map(|(address, names)| names.title(address))),
        }
    }

    /// Under `externalTrafficPolicy: Local`, while it serves others.
    pub fn turns_outsiders_away(&self) -> bool {
        let has = |finding: &Finding, action| finding.ways.iter().any(|way| way.action == action);
        self.frontends.iter().any(|it| has(it, Action::Drop) && has(it, Action::Forward))
    }

    /// The Service's name, or its port's if that is the only one.
    pub fn subject(&self) -> Option<String> {
        let first = &self.frontends.first()?.entry;
        let is_one_port = self.frontends.iter().all(|it| it.entry.title() == first.title());
        Some(if is_one_port { first.title() } else { first.service.clone() })
    }

    /// Adds a fault that `problems` does not have in other words.
    pub fn add(&mut self, fault: Verdict) {
        if !self.faults.contains(&fault) {
            self.problems.push(fault.summary.clone());
            self.faults.push(fault);
        }
    }

    /// Gives the verdict on the faults that were found.
    pub fn conclude(&mut self) {
        if let Some(problem) = self.problems.first().filter(|_| self.faults.is_empty()) {
            let advice = "Upgrade this node's agent, which is too old to say more";
            self.faults.push(Verdict::new(Cause::Other, format!("The agent reports that {problem}"), advice));
        }
        self.faults.sort_by_key(|fault| fault.cause);
        self.faults.dedup();
        self.verdict = self.faults.first().cloned().unwrap_or_else(|| Verdict::calm(self));
    }
}

impl Report for Explanation {
    fn shows_a_problem(&self) -> bool {
        !self.verdict.works
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.verdict)?;
        self.faults.iter().skip(1).try_for_each(|fault| write!(f, "\nAlso: {fault}"))?;
        self.probe.iter().filter(|probe| !probe.attempts.is_empty()).try_for_each(|probe| write!(f, "\n{probe}"))?;
        if !self.endpoints.is_empty() {
            writeln!(f)?;
            write_endpoints(f, &self.endpoints)?;
        }
        self.frontends.iter().try_for_each(|finding| write!(f, "\n{finding}"))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "\nNote: {}", table::plain(note)))
    }
}

pub fn write_endpoints(f: &mut fmt::Formatter<'_>, endpoints: &[Endpoint]) -> fmt::Result {
    let row = |it: &Endpoint| {
        let ([pod, node, zone], ready) = (it.names.cells(), if it.ready { "ready" } else { "not ready" });
        [it.address.to_string(), pod, node, zone, if it.terminating { "terminating" } else { ready }.into()]
    };
    let rows = endpoints.iter().take(MAX_ENDPOINTS_SHOWN).map(row);
    table::write(f, ["ENDPOINT", "POD", "NODE", "ZONE", "STATE"], rows)?;
    match endpoints.len().saturating_sub(MAX_ENDPOINTS_SHOWN) {
        0 => Ok(()),
        more => writeln!(f, "and {more} more, which -o json lists"),
    }
}
