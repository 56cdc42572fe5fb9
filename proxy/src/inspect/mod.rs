//! The operator's commands. Each makes a report, which is printed for people or as JSON.

pub mod admin;
mod doctor;
mod dump;
mod explain;
mod protocol;
mod render;
mod services;
mod status;
mod table;
mod target;

use std::fmt::Display;
use std::io::Write;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use clap::{Arg, ArgMatches, Command, value_parser};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::target::Target;
use crate::config::{self, Config};
use crate::serve::probe_socket;
use crate::view::View;

pub const FAILED: i32 = 1;
pub const MISUSED: i32 = 2;
const NO_AGENT: i32 = 3;
const STATUSES: &str = "Exit status: 0 all is well, 1 a problem was found, 2 bad usage, 3 no agent answers.";

/// What a command asks of the running agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Status,
    Services { selection: Option<String> },
    Explain { target: Target, from: Option<IpAddr> },
    Access,
    Traffic,
}

trait Report: Display + Serialize {
    fn shows_a_problem(&self) -> bool;
}

/// An exit status, and what to say.
struct Failure(i32, String);

impl From<admin::Error> for Failure {
    fn from(error: admin::Error) -> Self {
        Self(if matches!(error, admin::Error::NoAgent(_)) { NO_AGENT } else { FAILED }, error.to_string())
    }
}

impl From<config::Invalid> for Failure {
    fn from(invalid: config::Invalid) -> Self {
        Self(MISUSED, invalid.to_string())
    }
}

pub fn commands() -> [Command; 7] {
    let reporting = |name, about| {
        let output = Arg::new("output").short('o').long("output").value_parser(["table", "json"]);
        Command::new(name)
            .about(about)
            .after_help(STATUSES)
            .arg(output.default_value("table").help("The form of the report"))
    };
    let target = Arg::new("TARGET").required(true).value_parser(target::parse);
    let from = Arg::new("from").long("from").value_name("ADDRESS").value_parser(value_parser!(IpAddr));
    let render = reporting("render", "Print what a mode would program for some manifests. Needs no privilege");
    [
        reporting("status", "Show the agent's mode, watches, last sync, counts, and what it has left out"),
        reporting("services", "List frontends and their backends")
            .arg(Arg::new("selection").value_name("NAMESPACE[/NAME]")),
        reporting("explain", "Show where a connection goes, and why")
            .arg(target.help("namespace/name[:port] or address:port[/protocol]"))
            .arg(from.help("The client's address [default: each kind of client]")),
        reporting("dump", "List the frontends and backends in the kernel. Needs no agent"),
        config::with_some_flags(reporting("doctor", "Check this node, with or without an agent"), &doctor::FLAGS),
        config::with_some_flags(render, &render::FLAGS).mut_arg("manifests", |it| it.required(true)),
        Command::new("ready")
            .about("Ask one agent whether it serves, or could take over from another Fairlead. For a readiness probe")
            .after_help(STATUSES)
            .arg(Arg::new("SOCKET").required(true).value_parser(value_parser!(PathBuf)).help("Its --probe-socket")),
    ]
}

/// Returns the exit status.
pub async fn run(name: &str, arguments: &ArgMatches) -> i32 {
    dispatch(name, arguments).await.unwrap_or_else(|Failure(status, message)| {
        eprintln!("{message}");
        status
    })
}

async fn dispatch(name: &str, arguments: &ArgMatches) -> Result<i32, Failure> {
    match name {
        "status" => ask::<status::Status>(Request::Status, arguments).await,
        "services" => {
            ask::<services::Services>(
                Request::Services { selection: arguments.get_one("selection").cloned() },
                arguments,
            )
            .await
        }
        "explain" => {
            let (target, from) =
                (arguments.get_one("TARGET").cloned().expect("required"), arguments.get_one("from").copied());
            ask::<explain::Explanation>(Request::Explain { target, from }, arguments).await
        }
        "dump" => Ok(show(&dump::read().await.map_err(|error| Failure(FAILED, error.to_string()))?, arguments)),
        "doctor" => Ok(show(&doctor::examine(Config::from_matches(arguments)?).await, arguments)),
        "render" => {
            let rendering = render::render(&Config::from_matches(arguments)?);
            Ok(show(&rendering.map_err(|message| Failure(FAILED, message))?, arguments))
        }
        _ => {
            let path = arguments.get_one::<PathBuf>("SOCKET").expect("required");
            match probe_socket::ask(path).await {
                Ok(None) => Ok(0),
                Ok(Some(reason)) => Err(Failure(FAILED, format!("not ready: {reason}"))),
                Err(error) => Err(Failure(NO_AGENT, format!("no agent answers at {path:?}: {error}"))),
            }
        }
    }
}

async fn ask<T: Report + DeserializeOwned>(request: Request, arguments: &ArgMatches) -> Result<i32, Failure> {
    Ok(show(&admin::ask::<T>(&request).await?, arguments))
}

fn show(report: &impl Report, arguments: &ArgMatches) -> i32 {
    let text = match arguments.get_one::<String>("output").is_some_and(|form| form == "json") {
        true => serde_json::to_string_pretty(report).unwrap_or_default() + "\n",
        false => report.to_string(),
    };
    // A reader such as `head` may close the pipe early.
    _ = std::io::stdout().write_all(text.as_bytes());
    if report.shows_a_problem() { FAILED } else { 0 }
}

/// The agent's side.
pub async fn answer(request: Request, view: &Arc<View>) -> Result<Value, String> {
    let answer = match request {
        Request::Status => serde_json::to_value(view.ask(status::gather).await),
        Request::Services { selection } => {
            serde_json::to_value(view.ask(|view| services::gather(view, selection)).await?)
        }
        Request::Explain { target, from } => serde_json::to_value(explain::gather(view, target, from).await?),
        Request::Access => serde_json::to_value(doctor::access::check(&view.config).await),
        Request::Traffic => serde_json::to_value(view.ask(doctor::traffic::Traffic::gather).await),
    };
    answer.map_err(|error| error.to_string())
}
