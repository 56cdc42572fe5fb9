//! `fairlead doctor`: what a node needs beside the agent, each finding with what to do.

pub mod access;
mod balancers;
mod firewall;
mod host;
mod journeys;
mod marks;
mod modes;
mod neighbours;
mod order;
mod routes;
mod rules;
pub mod traffic;

use std::fmt;

use serde::{Deserialize, Serialize};

use super::status::Status;
use super::{Report, Request, table};
use crate::config::{Config, Mode};
use crate::inspect::admin;

/// A running agent's own mode and credentials count in place of these.
pub const FLAGS: [&str; 8] = [
    "config",
    "config-override",
    "proxy-mode",
    "kubeconfig",
    "master",
    "manifests",
    "iptables-variant",
    "ebpf-cgroup-root",
];

#[derive(Serialize)]
pub struct Diagnosis {
    mode: &'static str,
    findings: Vec<Finding>,
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    check: String,
    level: Level,
    message: String,
    cure: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// May be harmless on this node.
    Warning,
    Problem,
}

impl Finding {
    fn ok(check: &str, message: impl Into<String>) -> Self {
        Self { check: check.into(), level: Level::Ok, message: message.into(), cure: None }
    }

    fn warning(check: &str, message: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { level: Level::Warning, cure: Some(cure.into()), ..Self::ok(check, message) }
    }

    fn problem(check: &str, message: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { level: Level::Problem, ..Self::warning(check, message, cure) }
    }
}

pub async fn examine(config: Config) -> Diagnosis {
    let status = admin::ask::<Status>(&Request::Status).await;
    let running = Mode::ALL.into_iter().find(|mode| status.as_ref().is_ok_and(|it| it.mode == mode.name()));
    let mode = running.unwrap_or(config.mode);
    let mut findings = vec![match &status {
        Ok(status) if status.shows_a_problem() => {
            Finding::problem("agent", "it runs, and reports trouble", "run fairlead status")
        }
        Ok(_) => Finding::ok("agent", "it runs, and is healthy"),
        Err(admin::Error::NoAgent(_)) => {
            Finding::warning("agent", "none runs here", "if one should, read its pod's termination message")
        }
        Err(error) => {
            Finding::problem("agent", error.to_string(), "if it is stuck, delete its pod; the rules keep serving")
        }
    }];
    findings.extend(modes::check(&config, mode, running.is_some()).await);
    findings.extend(host::check(&config, !matches!(status, Err(admin::Error::NoAgent(_)))).await);
    findings.extend(neighbours::check(&config, mode, running.is_some()).await);
    findings.extend(match running {
        Some(_) => admin::ask(&Request::Access).await.unwrap_or_default(),
        None => access::check(&config).await,
    });
    Diagnosis { mode: mode.name(), findings }
}

impl Report for Diagnosis {
    fn shows_a_problem(&self) -> bool {
        self.findings.iter().any(|finding| finding.level == Level::Problem)
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "For the {} mode:\n", self.mode)?;
        let rows = self.findings.iter().flat_map(|Finding { check, level, message, cure }| {
            let level = match level {
                Level::Ok => "ok",
                Level::Warning => "warning",
                Level::Problem => "PROBLEM",
            };
            let cure = cure.as_ref().map(|cure| [String::new(), String::new(), format!("to do: {cure}")]);
            [[check.clone(), level.into(), message.clone()]].into_iter().chain(cure)
        });
        table::write(f, ["CHECK", "RESULT", "FINDING"], rows)
    }
}
