//! `fairlead doctor`: what a node needs beside the agent, each finding with what to do.

pub mod access;
mod balancers;
mod direct;
mod firewall;
mod host;
mod journeys;
mod marks;
mod modes;
mod neighbours;
mod order;
pub mod traffic;

use reports::Report;
use reports::doctor::{Diagnosis, Finding};
use reports::status::Status;

use super::Request;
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
    Diagnosis { mode: mode.name().into(), findings }
}
