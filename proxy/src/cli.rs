//! From the command line to an exit status.

use std::fmt::Display;
use std::io::Write;

use clap::{Arg, Command, value_parser};
use clap_complete::Shell;
use reports::{FAILED, MISUSED};
use tracing::{error, warn};

use crate::agent;
use crate::config::{self, Config, Mode, Task};
use crate::handover;
use crate::inspect;
use crate::log;
use crate::node;

/// The kubelet shows this file's text in the pod's status.
const TERMINATION_LOG: &str = "/dev/termination-log";

fn command() -> Command {
    let agent = Command::new("fairlead")
        .about("Makes Kubernetes Services work on this node. Without a command, runs the agent.");
    let completions = Command::new("completions")
        .about("Print a completion script for a shell")
        .arg(Arg::new("SHELL").required(true).value_parser(value_parser!(Shell)));
    config::with_flags(agent)
        .args_conflicts_with_subcommands(true)
        .subcommands(inspect::commands())
        .subcommand(completions)
}

pub fn run() -> i32 {
    // With one thread gone the rest would serve stale state, whatever profile the binary was built with.
    std::panic::set_hook(Box::new(|panic| {
        leave_message(panic);
        log::finish(Some(format!("{panic}\n{}", std::backtrace::Backtrace::capture())));
        std::process::abort();
    }));
    let matches = match command().try_get_matches_from(std::env::args_os().map(config::normalise)) {
        Ok(matches) => matches,
        Err(error) if error.use_stderr() => return misuse(error.to_string().trim_end()),
        Err(help) => help.exit(),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("the runtime starts");
    let runtime = Box::leak(Box::new(runtime));
    if let Some(arguments) = matches.subcommand_matches("completions") {
        let (shell, mut script) = (*arguments.get_one::<Shell>("SHELL").expect("required"), Vec::new());
        clap_complete::generate(shell, &mut command(), "fairlead", &mut script);
        _ = std::io::stdout().write_all(&script);
        return 0;
    }
    if let Some((name, arguments)) = matches.subcommand() {
        return runtime.block_on(inspect::run(name, arguments));
    }
    if matches.get_one::<String>("version").is_some_and(|form| form != "false") {
        println!("Fairlead v{}", env!("CARGO_PKG_VERSION"));
        return 0;
    }
    let config = match Config::from_matches(&matches) {
        Ok(config) => config,
        Err(invalid) => return misuse(invalid),
    };
    if config.mode != Mode::Userspace {
        // Manifests are parsed by several threads at once.
        node::allocator::keep_small(if matches!(config.source, crate::config::Source::Manifests(_)) { 8 } else { 1 });
    }
    log::start(&config);
    config.warnings.iter().for_each(|warning| warn!("{warning}"));
    let result = match &config.task {
        Task::WriteConfig(path) => {
            let text = serde_saphyr::to_string(&config.document).map_err(std::io::Error::other);
            text.and_then(|text| std::fs::write(path, text)).map_err(agent::cannot("write the configuration"))
        }
        Task::Cleanup => runtime.block_on(handover::clean_up(&config)).map_err(Into::into),
        Task::Uninstall => runtime.block_on(handover::uninstall(&config)).map_err(Into::into),
        Task::InitOnly => runtime.block_on(agent::initialise(&config)),
        Task::Serve => runtime.block_on(agent::run(&config, move || Config::from_matches(&matches))),
    };
    if let Err(error) = &result {
        error!("{error}");
        leave_message(error);
    }
    log::finish(None);
    match result {
        Ok(()) => 0,
        Err(agent::Error::Client(_)) => MISUSED,
        Err(_) => FAILED,
    }
}

fn misuse(message: impl Display) -> i32 {
    eprintln!("{message}");
    leave_message(&message);
    MISUSED
}

fn leave_message(message: &impl Display) {
    // Outside a pod there is no such file, and none is made.
    _ = std::fs::OpenOptions::new()
        .write(true)
        .truncate(true)
        .open(TERMINATION_LOG)
        .and_then(|mut file| writeln!(file, "{message}"));
}
