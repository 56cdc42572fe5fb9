//! `fairlead status`.

use std::fmt;

use jiff::Timestamp;
use model::Notice;
use serde::{Deserialize, Serialize};

use crate::{Report, table};

/// A change that has waited this long is no longer merely on its way.
pub const BEHIND_SECONDS: f64 = 2.0;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    pub node: String,
    pub mode: String,
    pub rules: String,
    pub healthy: bool,
    #[serde(default)]
    pub not_ready: Option<String>,
    pub watches: Vec<Watch>,
    pub families: Vec<FamilyStatus>,
    pub left_out: Vec<Remark>,
    /// An agent of an earlier release sends none.
    #[serde(default)]
    pub warnings: Vec<Remark>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Watch {
    pub kind: String,
    pub stale_seconds: f64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FamilyStatus {
    pub family: String,
    pub last_sync: Option<Timestamp>,
    pub failure: Option<String>,
    /// For how long the kernel has lacked something that the agent has received.
    #[serde(default)]
    pub behind_seconds: f64,
    pub services: usize,
    pub frontends: usize,
    pub backends: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Remark {
    pub kind: String,
    pub name: String,
    pub reason: String,
    pub message: String,
}

impl From<&Notice> for Remark {
    fn from(Notice { kind, object, reason, message }: &Notice) -> Self {
        Self { kind: kind.name().into(), name: object.to_string(), reason: (*reason).into(), message: message.clone() }
    }
}

impl Report for Status {
    fn shows_a_problem(&self) -> bool {
        !self.healthy
            || !self.left_out.is_empty()
            || !self.warnings.is_empty()
            || self.watches.iter().any(|watch| watch.stale_seconds > 0.0)
            || self.families.iter().any(|family| family.failure.is_some() || family.behind_seconds >= BEHIND_SECONDS)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { version, node, mode, rules, .. } = self;
        let health = match (self.healthy, self.warnings.is_empty()) {
            (true, true) => "healthy",
            (true, false) => "running with WARNINGS",
            (false, _) => "NOT healthy",
        };
        writeln!(f, "Fairlead v{version} on {node}: {mode} mode, rules in {rules}, {health}\n")?;
        if let Some(reason) = &self.not_ready {
            table::write(f, ["NOT READY"], [[reason.clone()]].into_iter())?;
            writeln!(f)?;
        }
        if !self.watches.is_empty() {
            let state =
                |seconds: f64| if seconds > 0.0 { format!("STALE for {seconds:.0} s") } else { "current".into() };
            table::write(
                f,
                ["WATCH", "STATE"],
                self.watches.iter().map(|it| [it.kind.clone(), state(it.stale_seconds)]),
            )?;
            writeln!(f)?;
        }
        let family = |it: &FamilyStatus| {
            let age = it
                .last_sync
                .map_or("never".into(), |time| format!("{} s ago", Timestamp::now().duration_since(time).as_secs()));
            let is_behind = it.behind_seconds >= BEHIND_SECONDS;
            let age = if is_behind { format!("{age}; BEHIND by {:.0} s", it.behind_seconds) } else { age };
            let sync = it.failure.as_ref().map_or(age.clone(), |failure| format!("{age}; FAILING: {failure}"));
            [it.family.clone(), it.services.to_string(), it.frontends.to_string(), it.backends.to_string(), sync]
        };
        table::write(
            f,
            ["FAMILY", "SERVICES", "FRONTENDS", "BACKENDS", "LAST SYNC"],
            self.families.iter().map(family),
        )?;
        let lists = [("LEFT OUT", &self.left_out), ("WARNING", &self.warnings)];
        for (heading, remarks) in lists.into_iter().filter(|(_, remarks)| !remarks.is_empty()) {
            writeln!(f)?;
            let row = |it: &Remark| [format!("{} {}", it.kind, it.name), it.reason.clone(), it.message.clone()];
            table::write(f, [heading, "REASON", "MESSAGE"], remarks.iter().map(row))?;
        }
        Ok(())
    }
}
