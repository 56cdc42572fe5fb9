//! The operator's commands. Each makes a report, which is printed for people or as JSON.

pub mod admin;
mod doctor;
mod dump;
mod explain;
mod history;
mod probe;
mod render;
mod routes;
mod rules;
mod services;
mod status;
mod top;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use reports::history::History;
use reports::services::Services;
use reports::status::Status;
use reports::target::{self, Target};
use reports::top::{Top, screen};
use reports::{FAILED, MISUSED, NO_AGENT, Report, STATUSES};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::{self, Config};
use crate::serve::probe_socket;
use crate::view::View;

/// What a command asks of the running agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Status,
    Services {
        selection: Option<String>,
    },
    Explain {
        target: Target,
        from: Option<IpAddr>,
        /// The same client in the other family.
        also_from: Option<IpAddr>,
        from_port: Option<u16>,
        /// Leaves the kernel unread.
        #[serde(default)]
        plan_only: bool,
    },
    Pod {
        namespace: String,
        name: String,
    },
    History {
        target: Option<Target>,
    },
    Top {
        selection: Option<String>,
    },
    Access,
    Traffic,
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

pub fn commands() -> [Command; 9] {
    let reporting = |name, about| {
        let output = Arg::new("output").short('o').long("output").value_parser(["table", "json"]);
        Command::new(name)
            .about(about)
            .after_help(STATUSES)
            .arg(output.default_value("table").help("The form of the report"))
    };
    let target =
        Arg::new("TARGET").value_parser(target::parse).help("namespace/name[:port] or address:port[/protocol]");
    let selection = Arg::new("selection").value_name("NAMESPACE[/NAME]");
    let from = Arg::new("from").long("from").value_name("CLIENT").value_parser(explain::client::parse);
    let from_port =
        Arg::new("from-port").long("from-port").value_name("PORT").value_parser(value_parser!(u16).range(1..));
    let probe = Arg::new("probe").long("probe").action(ArgAction::SetTrue);
    let render = reporting("render", "Print what a mode would program for some manifests. Needs no privilege");
    [
        reporting("status", "Show the agent's mode, watches, last sync, counts, and what it has left out"),
        reporting("services", "List frontends and their backends").arg(selection.clone()),
        reporting("explain", "Say whether a Service can work from here, and if not, why")
            .arg(target.clone().required(true))
            .arg(
                from.help(
                    "The client's address, or a pod of this node as [namespace/]name [default: each kind of client]",
                ),
            )
            .arg(from_port.requires("from").help("The client's port, which a hash by flow goes by"))
            .arg(probe.help("Try the frontends and each backend with a few real connections")),
        reporting("history", "Show what has changed on this node, and when").arg(target),
        reporting("top", "Show connections by Service and backend: live on a terminal, and otherwise once")
            .arg(selection),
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
        "status" => ask::<Status>(Request::Status, arguments).await,
        "services" => {
            ask::<Services>(Request::Services { selection: arguments.get_one("selection").cloned() }, arguments).await
        }
        "explain" => {
            let (target, from) =
                (arguments.get_one("TARGET").cloned().expect("required"), arguments.get_one("from").cloned());
            let from_port = arguments.get_one("from-port").copied();
            Ok(show(&explain::run(target, from, from_port, arguments.get_flag("probe")).await?, arguments))
        }
        "history" => ask::<History>(Request::History { target: arguments.get_one("TARGET").cloned() }, arguments).await,
        "top" => watch(Request::Top { selection: arguments.get_one("selection").cloned() }, arguments).await,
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

async fn watch(request: Request, arguments: &ArgMatches) -> Result<i32, Failure> {
    let first: Top = admin::ask(&request).await?;
    if wants_json(arguments) || !screen::is_available() {
        return Ok(show(&first, arguments));
    }
    let runtime = tokio::runtime::Handle::current();
    let fetch = move || runtime.block_on(admin::ask(&request)).map_err(|error| error.to_string());
    let shown = crate::off_thread(|| screen::show(first, fetch)).await;
    shown.map(|()| 0).map_err(|error| Failure(FAILED, format!("cannot use the terminal: {error}")))
}

fn wants_json(arguments: &ArgMatches) -> bool {
    arguments.get_one::<String>("output").is_some_and(|form| form == "json")
}

fn show(report: &impl Report, arguments: &ArgMatches) -> i32 {
    report.print(wants_json(arguments))
}

/// The agent's side.
pub async fn answer(request: Request, view: &Arc<View>) -> Result<Value, String> {
    let answer = match request {
        Request::Status => serde_json::to_value(view.ask(status::gather).await),
        Request::Services { selection } => {
            serde_json::to_value(view.ask(|view| services::gather(view, selection)).await?)
        }
        Request::Explain { target, from, also_from, from_port, plan_only } => {
            let from = from.into_iter().chain(also_from).collect();
            serde_json::to_value(explain::agent::gather(view, target, from, from_port, plan_only).await?)
        }
        Request::Pod { namespace, name } => {
            serde_json::to_value(view.ask(move |view| explain::client::in_slices(view, &namespace, &name)).await?)
        }
        Request::History { target } => serde_json::to_value(view.ask(|view| history::gather(view, target)).await?),
        Request::Top { selection } => serde_json::to_value(view.ask(|view| top::gather(view, selection)).await?),
        Request::Access => serde_json::to_value(doctor::access::check(&view.config).await),
        Request::Traffic => serde_json::to_value(view.ask(doctor::traffic::Traffic::gather).await),
    };
    answer.map_err(|error| error.to_string())
}
