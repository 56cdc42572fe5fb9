//! `status` and `doctor`: each node's report becomes rows, and equal rows are folded.

use std::fmt;

use reports::Report;
use reports::doctor::{Diagnosis, Level};
use reports::status::{BEHIND_SECONDS, Status};
use reports::table::{self, counted};
use serde::Serialize;

use crate::Error;
use crate::agents::{Absent, Agents, Reply};
use crate::fold::{fold, name_nodes};

#[derive(Serialize)]
pub struct Survey<T> {
    nodes: Vec<Reply<T>>,
}

pub struct Row {
    check: String,
    level: Level,
    text: String,
    cure: Option<String>,
}

pub trait Rows {
    fn rows(&self) -> Vec<Row>;
}

pub async fn status(agents: &Agents) -> Result<Survey<Status>, Error> {
    Ok(Survey { nodes: agents.ask(&agents.chosen, &["status"]).await? })
}

pub async fn doctor(agents: &Agents) -> Result<Survey<Diagnosis>, Error> {
    Ok(Survey { nodes: agents.ask(&agents.chosen, &["doctor"]).await? })
}

impl Rows for Diagnosis {
    fn rows(&self) -> Vec<Row> {
        let findings = self.findings.iter();
        findings
            .map(|it| Row { check: it.check.clone(), level: it.level, text: it.message.clone(), cure: it.cure.clone() })
            .collect()
    }
}

impl Rows for Status {
    fn rows(&self) -> Vec<Row> {
        let row = |check: &str, level, text: String| Row { check: check.into(), level, text, cure: None };
        let Self { version, mode, rules, .. } = self;
        let mut rows = vec![row("agent", Level::Ok, format!("Fairlead v{version} in {mode} mode, rules in {rules}"))];
        rows.push(match (&self.not_ready, self.healthy) {
            (Some(reason), _) => row("health", Level::Problem, format!("not ready: {reason}")),
            (None, false) => row("health", Level::Problem, "changes have waited for too long".into()),
            (None, true) => row("health", Level::Ok, "healthy".into()),
        });
        let stale = Vec::from_iter(self.watches.iter().filter(|it| it.stale_seconds > 0.0));
        rows.extend(stale.is_empty().then(|| row("watches", Level::Ok, "current".into())));
        rows.extend(
            stale.iter().map(|it| {
                row("watches", Level::Problem, format!("{} is stale for {:.0} s", it.kind, it.stale_seconds))
            }),
        );
        for it in &self.families {
            // The backends differ by node, with policies and hints.
            let counts = format!("{}, {}", counted(it.services, "Service"), counted(it.frontends, "frontend"));
            let behind = (it.behind_seconds >= BEHIND_SECONDS).then(|| format!("behind by {:.0} s", it.behind_seconds));
            let failure = it.failure.as_ref().map(|failure| format!("failing: {failure}"));
            rows.push(row(&it.family, Level::Ok, counts));
            rows.extend(behind.into_iter().chain(failure).map(|text| row(&it.family, Level::Problem, text)));
        }
        for (check, level, remarks) in
            [("left out", Level::Problem, &self.left_out), ("warning", Level::Warning, &self.warnings)]
        {
            rows.extend(
                remarks
                    .iter()
                    .map(|it| row(check, level, format!("{} {}: {}: {}", it.kind, it.name, it.reason, it.message))),
            );
        }
        rows
    }
}

impl<T: Report + Rows> Report for Survey<T> {
    fn shows_a_problem(&self) -> bool {
        self.nodes.iter().any(|reply| reply.has_failed() || reply.report().is_some_and(Report::shows_a_problem))
    }
}

impl<T: Rows> fmt::Display for Survey<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let answered = Vec::from_iter(self.nodes.iter().filter_map(|reply| Some((&*reply.node, reply.report()?))));
        let all = Vec::from_iter(answered.iter().map(|(node, _)| *node));
        let rows = answered.iter().flat_map(|(node, report)| {
            report
                .rows()
                .into_iter()
                .map(move |row| (*node, format!("{}\t{}\t{}", row.check, row.level.name(), row.text), row))
        });
        let mut groups = fold(rows);
        // A node's own row stands beside the common one.
        let checks = Vec::from_iter(groups.iter().map(|group| group.item.check.clone()));
        groups.sort_by_cached_key(|group| checks.iter().position(|check| *check == group.item.check));
        let lines = groups.iter().flat_map(|group| {
            let Row { check, level, cure, .. } = &group.item;
            let text = group.text.splitn(3, '\t').last().unwrap_or_default().to_owned();
            let cure =
                cure.as_ref().map(|cure| [String::new(), String::new(), String::new(), format!("to do: {cure}")]);
            [[check.clone(), level.name().into(), name_nodes(&group.nodes, &all), text]].into_iter().chain(cure)
        });
        table::write(f, ["CHECK", "RESULT", "NODES", "FINDING"], lines)?;
        write!(f, "{}", Absent(&self.nodes))
    }
}
