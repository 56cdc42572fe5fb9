//! `top`: the nodes' counts, added up.

use std::collections::BTreeSet;

use reports::target::Target;
use reports::top::{Top, screen};
use reports::{FAILED, Report};

use crate::Error;
use crate::agents::{Absent, Agents, Answer, Reply};

/// Returns the exit status.
pub async fn run(
    mut agents: Agents,
    target: Option<Target>,
    namespace: Option<String>,
    as_json: bool,
) -> Result<i32, Error> {
    let selection = match target {
        Some(Target::Service { namespace, name, port: None }) => Some(format!("{namespace}/{name}")),
        Some(_) => return Err(Error::Usage("top takes a Service's name, without a port".into())),
        None if namespace.as_deref().is_some_and(|it| !crate::cli::is_name(it)) => {
            return Err(Error::Usage("-n must be the name of a namespace".into()));
        }
        None => namespace,
    };
    let (first, is_whole) = sample(&agents, selection.as_deref()).await?;
    if as_json || !screen::is_available() {
        return Ok(first.print(as_json).max(if is_whole { 0 } else { FAILED }));
    }
    agents.shows_progress = false;
    let runtime = tokio::runtime::Handle::current();
    let fetch =
        move || runtime.block_on(sample(&agents, selection.as_deref())).map(|it| it.0).map_err(|it| it.to_string());
    let shown = tokio::task::spawn_blocking(|| screen::show(first, fetch)).await.unwrap_or_else(|it| Err(it.into()));
    shown.map(|()| 0).map_err(|error| Error::System("use the terminal".into(), error))
}

/// Also tells whether every node answered.
async fn sample(agents: &Agents, selection: Option<&str>) -> Result<(Top, bool), Error> {
    let command = Vec::from_iter(["top"].into_iter().chain(selection));
    let replies = agents.ask::<Top>(&agents.chosen, &command).await?;
    let (mut notes, is_whole) = (Absent(&replies).lines(), !replies.iter().any(Reply::has_failed));
    notes.extend(BTreeSet::from_iter(replies.iter().filter_map(Reply::report).flat_map(|it| it.notes.clone())));
    let services =
        replies.into_iter().flat_map(|it| if let Answer::Report(top) = it.answer { top.services } else { Vec::new() });
    Ok((Top::sum(services, notes), is_whole))
}
