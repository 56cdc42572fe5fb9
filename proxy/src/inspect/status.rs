//! `fairlead status`.

use std::collections::HashSet;
use std::fmt;
use std::path::PathBuf;
use std::time::Instant;

use jiff::Timestamp;
use model::{Family, Notice};
use serde::{Deserialize, Serialize};

use super::{Report, table};
use crate::health::FamilyHealth;
use crate::view::View;

/// A change that has waited this long is no longer merely on its way.
const BEHIND_SECONDS: f64 = 2.0;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    version: String,
    node: String,
    pub mode: String,
    rules: String,
    healthy: bool,
    #[serde(default)]
    not_ready: Option<String>,
    watches: Vec<Watch>,
    families: Vec<FamilyStatus>,
    left_out: Vec<Remark>,
    /// An agent of an earlier release sends none.
    #[serde(default)]
    warnings: Vec<Remark>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Watch {
    kind: String,
    stale_seconds: f64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct FamilyStatus {
    family: String,
    last_sync: Option<Timestamp>,
    failure: Option<String>,
    /// For how long the kernel has lacked something that the agent has received.
    #[serde(default)]
    behind_seconds: f64,
    services: usize,
    frontends: usize,
    backends: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Remark {
    kind: String,
    name: String,
    reason: String,
    message: String,
}

impl From<&Notice> for Remark {
    fn from(Notice { kind, object, reason, message }: &Notice) -> Self {
        Self { kind: kind.name().into(), name: object.to_string(), reason: (*reason).into(), message: message.clone() }
    }
}

impl Remark {
    fn about_file(reason: &str, (path, message): &(PathBuf, String)) -> Self {
        Self { kind: "File".into(), name: path.display().to_string(), reason: reason.into(), message: message.clone() }
    }
}

pub fn gather(view: &View) -> Status {
    let remarks = |leaves_out: bool| {
        Vec::from_iter(
            view.model.read().notices().filter(|it| it.leaves_something_out() == leaves_out).map(Remark::from),
        )
    };
    let (mut left_out, mut warnings) = (remarks(true), remarks(false));
    let families = view.families.iter().map(|family| of_family(view, *family, &mut left_out)).collect();
    left_out.extend(view.freshness.bad_files.lock().iter().map(|it| Remark::about_file("BadManifest", it)));
    warnings.extend(view.freshness.misspellings.lock().iter().map(|it| Remark::about_file("Misspelling", it)));
    for remarks in [&mut left_out, &mut warnings] {
        remarks.sort();
        remarks.dedup();
    }
    let watches = view.freshness.staleness().into_iter();
    let not_ready = view.health.why_not_ready();
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        node: view.config.settings.node_name.clone(),
        mode: view.config.mode.name().into(),
        rules: view.surveyor.name(),
        healthy: view.health.is_healthy(Instant::now()) && not_ready.is_none(),
        not_ready,
        watches: watches
            .map(|(kind, stale)| Watch { kind: kind.name().into(), stale_seconds: stale.as_secs_f64() })
            .collect(),
        families,
        left_out,
        warnings,
    }
}

fn of_family(view: &View, family: Family, left_out: &mut Vec<Remark>) -> FamilyStatus {
    let (ports, mut services, mut frontends, mut backends) = (view.ports(family), HashSet::new(), 0, 0);
    for port in &ports {
        services.insert(&port.id.service);
        frontends += port.frontends.len();
        backends += port.pool.serving().count();
        if let Some(cause) = view.tables[family].read().why_left_out(port) {
            let message = format!("{} ({family}): {cause}", port.id);
            left_out.push((&Notice::about_service(&port.id.service, "NotProgrammed", message)).into());
        }
    }
    let FamilyHealth { last_sync, waiting_since, failure } = view.health.of(family);
    let behind_seconds = waiting_since.map_or(0.0, |since| since.elapsed().as_secs_f64());
    FamilyStatus {
        family: family.to_string(),
        last_sync,
        failure,
        behind_seconds,
        services: services.len(),
        frontends,
        backends,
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
