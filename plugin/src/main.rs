//! `kubectl fairlead`: the agents' commands for a whole cluster.
//!
//! It reaches the cluster only by running kubectl, so it has the operator's credentials, proxies and plugins, and the
//! nodes open no port for it.

mod agents;
mod archive;
mod cli;
mod explain;
mod fold;
mod history;
mod kubectl;
mod redact;
mod survey;
mod top;

use clap::Parser;
use reports::{FAILED, MISUSED, NO_AGENT, Report};

use crate::agents::Agents;
use crate::cli::{Cli, Command};
use crate::kubectl::Kubectl;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Kubectl(#[from] kubectl::Error),
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    NoAgent(String),
    #[error("{0}")]
    Refused(String),
    #[error("cannot {0}: {1}")]
    System(String, std::io::Error),
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let status = run(Cli::parse()).await.unwrap_or_else(|error| {
        error.to_string().lines().for_each(|line| eprintln!("{}", reports::table::plain(line)));
        match error {
            Error::Usage(_) => MISUSED,
            Error::NoAgent(_) => NO_AGENT,
            Error::Kubectl(_) | Error::Refused(_) | Error::System(..) => FAILED,
        }
    });
    std::process::exit(status);
}

async fn run(Cli { options, command }: Cli) -> Result<i32, Error> {
    let (kubectl, as_json) = (Kubectl::new(&options), options.wants_json());
    let target = match command.target() {
        Some(text) => Some(cli::target(text, &kubectl.namespace().await?)?),
        None => None,
    };
    let agents = Agents::find(kubectl, &options).await?;
    Ok(match command {
        Command::Status => survey::status(&agents).await?.print(as_json),
        Command::Doctor => survey::doctor(&agents).await?.print(as_json),
        Command::Explain { from, from_port, probe, .. } => {
            explain::run(&agents, &target.expect("required"), from.as_deref(), from_port, probe).await?.print(as_json)
        }
        Command::History { .. } => history::gather(&agents, target, options.namespace).await?.print(as_json),
        Command::Top { .. } => top::run(agents, target, options.namespace, as_json).await?,
        Command::Report { file, .. } => archive::write(&agents, target, file).await?.print(as_json),
    })
}
