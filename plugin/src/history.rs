//! `history`: one line for a change that several nodes saw.

use std::collections::HashMap;
use std::fmt;

use jiff::SignedDuration;
use reports::history::{Entry, History};
use reports::target::Target;
use reports::{Report, table};
use serde::Serialize;

use crate::Error;
use crate::agents::{Absent, Agents, Answer, Reply};
use crate::fold::name_nodes;

/// For the nodes' clocks and watches to differ by.
const SAME_TIME: SignedDuration = SignedDuration::from_secs(5);

#[derive(Serialize)]
pub struct Histories {
    nodes: Vec<Reply<History>>,
}

/// Without a target, a `namespace` leaves out the Services of the others.
pub async fn gather(agents: &Agents, target: Option<Target>, namespace: Option<String>) -> Result<Histories, Error> {
    let target = target.map(|it| it.to_string());
    let command = Vec::from_iter(["history"].into_iter().chain(target.as_deref()));
    let mut nodes = agents.ask::<History>(&agents.chosen, &command).await?;
    if let (None, Some(prefix)) = (target, namespace.map(|it| it + "/")) {
        for reply in &mut nodes {
            if let Answer::Report(history) = &mut reply.answer {
                history.entries.retain(|it| it.service.as_ref().is_none_or(|service| service.starts_with(&prefix)));
            }
        }
    }
    Ok(Histories { nodes })
}

fn merge<'a>(entries: impl Iterator<Item = (&'a str, &'a Entry)>) -> Vec<(&'a Entry, Vec<String>)> {
    let (mut entries, mut merged) = (Vec::from_iter(entries), Vec::<(&Entry, Vec<String>)>::new());
    entries.sort_by_key(|(_, entry)| entry.time);
    let (mut latest, mut joined) = (HashMap::new(), HashMap::new());
    for (node, entry) in entries {
        let key = (entry.kind, &entry.service, &entry.message, entry.count);
        let is_same = |at: &usize| {
            joined.get(&(key, node)) != Some(at) && entry.time.duration_since(merged[*at].0.time) <= SAME_TIME
        };
        let at = latest.get(&key).copied().filter(is_same).unwrap_or(merged.len());
        merged.extend((at == merged.len()).then(|| (entry, Vec::new())));
        merged[at].1.push(node.into());
        latest.insert(key, at);
        joined.insert((key, node), at);
    }
    merged.iter_mut().for_each(|(_, nodes)| nodes.sort());
    merged
}

impl Report for Histories {
    fn shows_a_problem(&self) -> bool {
        self.nodes.iter().any(Reply::has_failed)
    }
}

impl fmt::Display for Histories {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let answered = Vec::from_iter(self.nodes.iter().filter_map(|reply| Some((&*reply.node, reply.report()?))));
        let all = Vec::from_iter(answered.iter().map(|(node, _)| *node));
        if let Some(time) = answered.iter().filter_map(|(_, history)| history.complete_since).max() {
            writeln!(f, "Some entries up to {time:.0} have been forgotten.\n")?;
        }
        let entries = answered.iter().flat_map(|(node, history)| history.entries.iter().map(move |it| (*node, it)));
        let rows = merge(entries).into_iter().map(|(entry, nodes)| {
            let [time, kind, service, message] = entry.cells();
            [time, name_nodes(&nodes, &all), kind, service, message]
        });
        table::write(f, ["TIME", "NODES", "KIND", "SERVICE", "WHAT"], rows)?;
        write!(f, "{}", Absent(&self.nodes))
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use reports::history::Kind;

    use super::*;

    #[test]
    fn one_change_is_one_line_and_its_repeat_another() {
        let at = |second| {
            let time = Timestamp::from_second(second).unwrap();
            Entry { time, kind: Kind::Endpoint, service: None, message: "came".into(), count: 1, last_time: time }
        };
        let entries = [("a", at(0)), ("a", at(2)), ("b", at(1)), ("b", at(3)), ("c", at(60))];
        let merged = merge(entries.iter().map(|(node, entry)| (*node, entry)));
        let found = Vec::from_iter(merged.iter().map(|(entry, nodes)| (entry.time.as_second(), nodes.join(" "))));
        assert_eq!(found, [(0, "a b".into()), (2, "a b".into()), (60, "c".into())]);
    }
}
