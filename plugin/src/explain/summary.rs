//! One verdict for the cluster, and its text.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use reports::explain::{self, Action, Attempt, Cause, Explanation, Probe, Verdict, Weight};
use reports::{Report, table};
use serde::Serialize;

use super::objects::Fault;
use super::paths::OF_PASSAGE;
use super::reports;
use crate::agents::{Absent, Reply};
use crate::fold::{fold, name_nodes};

/// The JSON form has the rest.
const MAX_FAULTS_SHOWN: usize = 6;
const MAX_WEIGHTS_SHOWN: usize = 32;
/// What the objects say in better words, once they have been read.
const OF_OBJECTS: [Cause; 4] = [Cause::NoSuchService, Cause::NoEndpoints, Cause::NoSuchPortName, Cause::PodsNotReady];

#[derive(Serialize)]
pub struct Summary {
    verdict: Located,
    /// The most basic first.
    faults: Vec<Located>,
    notes: Vec<String>,
    nodes: Vec<Reply<Explanation>>,
    /// The nodes of failing backends, which were asked only to compare.
    witnesses: Vec<Reply<Explanation>>,
}

#[derive(Clone, Serialize)]
struct Located {
    #[serde(flatten)]
    verdict: Verdict,
    /// Where it was found. It is empty for a fault of the Service itself.
    nodes: Vec<String>,
}

/// Puts the nodes' names in place of "this node".
fn locate<'a>(verdicts: impl Iterator<Item = (&'a str, &'a Verdict)>, all: &[&str]) -> Vec<Located> {
    let groups = fold(verdicts.map(|(node, verdict)| (node, verdict.summary.clone(), verdict)));
    let located = groups.into_iter().map(|group| {
        let listed = name_nodes(&group.nodes, all);
        let (names, capital) = match listed.strip_prefix("all ") {
            _ if group.nodes.len() == 1 => (listed.clone(), listed.clone()),
            Some(rest) if rest.starts_with("nodes but") => {
                let rest = rest.replacen("nodes", "node", 1);
                (format!("every {rest}"), format!("Every {rest}"))
            }
            Some(rest) => (format!("each of the {rest}"), format!("Each of the {rest}")),
            None => (format!("each of {listed}"), format!("Each of {listed}")),
        };
        let mut summary = group.text.replace("This node", &capital).replace("this node", &names);
        if summary == group.text && group.nodes.len() < all.len() {
            summary = format!("{} (seen from {listed}).", summary.trim_end_matches('.'));
        }
        Located { verdict: Verdict { summary, ..group.item.clone() }, nodes: group.nodes }
    });
    located.collect()
}

impl Summary {
    pub(super) fn new(
        of_objects: Vec<Fault>,
        nodes: Vec<Reply<Explanation>>,
        witnesses: Vec<Reply<Explanation>>,
        mut notes: Vec<String>,
    ) -> Self {
        let all = Vec::from_iter(reports(&nodes).map(|(node, _)| node));
        let own = reports(&nodes).flat_map(|(node, it)| it.faults.iter().map(move |fault| (node, fault)));
        // What follows from stale rules is no fault of the Service.
        let is_stale = |node: &str| reports(&nodes).any(|it| it.0 == node && it.1.verdict.cause == Cause::StaleAgent);
        let stale = Vec::from_iter(all.iter().copied().filter(|node| is_stale(node)));
        let own = own.filter(|(node, it)| {
            !OF_OBJECTS.contains(&it.cause)
                || (of_objects.is_empty() && (stale.len() == all.len() || !stale.contains(node)))
        });
        let witnessed = reports(&witnesses).flat_map(|(node, it)| it.faults.iter().map(move |fault| (node, fault)));
        let mut faults = locate(own, &all);
        faults.extend(locate(witnessed.filter(|it| OF_PASSAGE.contains(&it.1.cause)), &[]));
        faults.sort_by_key(|it| (it.verdict.cause, std::cmp::Reverse(it.nodes.len())));
        faults.splice(..0, of_objects.into_iter().map(|(verdict, nodes)| Located { verdict, nodes }));
        let silent = Vec::from_iter(nodes.iter().filter(|it| it.has_failed()).map(|it| it.node.clone()));
        if !silent.is_empty() {
            let start = if faults.is_empty() {
                format!("No fault was found on {}, but nothing", table::counted(all.len(), "node"))
            } else {
                "Nothing".into()
            };
            let summary = format!("{start} is known of {}, where no agent answers", table::some_of(&silent));
            let verdict = Verdict::new(
                Cause::NoAnswer,
                summary,
                "Look at the node and its agent's pod, or leave it out with --node or -l",
            );
            faults.push(Located { verdict, nodes: silent });
        }
        let verdict = faults.first().cloned().unwrap_or_else(|| calm(&nodes, &all));
        let of_nodes = reports(&nodes).flat_map(|(node, it)| it.notes.iter().map(move |note| (node, note.clone(), ())));
        notes.extend(fold(of_nodes).into_iter().map(|it| format!("On {}: {}", name_nodes(&it.nodes, &all), it.text)));
        Self { verdict, faults, notes, nodes, witnesses }
    }

    /// One row for each address, with who saw what.
    fn write_probe(&self, f: &mut fmt::Formatter<'_>, all: &[&str]) -> fmt::Result {
        let mut rows = BTreeMap::<_, Vec<(&str, &Attempt)>>::new();
        for (node, explanation) in reports(&self.nodes).chain(reports(&self.witnesses)) {
            for it in explanation.probe.iter().flat_map(|probe| &probe.attempts) {
                rows.entry((it.role, it.address, it.protocol)).or_default().push((node, it));
            }
        }
        if rows.is_empty() {
            return Ok(());
        }
        let rows = rows.values().map(|seen| {
            let mut groups = fold(seen.iter().map(|(node, it)| (*node, it.result(), it.has_failed())));
            groups.sort_by_key(|group| !group.item);
            let results = groups.iter().map(|it| format!("{} from {}", it.text, name_nodes(&it.nodes, all)));
            (seen[0].1, groups[0].item, Vec::from_iter(results).join("; "))
        });
        writeln!(f)?;
        Probe::write_rows(f, "RESULT", rows)
    }

    /// One row for each way of each frontend.
    fn write_ways(&self, f: &mut fmt::Formatter<'_>, all: &[&str]) -> fmt::Result {
        let ways = reports(&self.nodes).flat_map(|(node, explanation)| {
            explanation.frontends.iter().flat_map(move |finding| {
                finding.ways.iter().map(move |way| {
                    let algorithm = finding.algorithm.as_ref().filter(|it| *it != "random");
                    let by = algorithm.map(|it| format!("by {it} ")).unwrap_or_default();
                    let hashed = way.hashed_to.map(|it| format!(", and this client to {it}")).unwrap_or_default();
                    let fate = match way.action {
                        Action::Forward => format!("{by}to {}{hashed}", table::list(&way.backends)),
                        _ => format!("{} ({})", way.fate(), way.cause),
                    };
                    let fate = if !finding.kernel.differs() { fate } else { format!("{fate}, but the kernel DIFFERS") };
                    let cells =
                        [finding.entry.kind.clone(), finding.entry.place.to_string(), way.from.join(", "), fate];
                    (node, cells.join("\t"), cells)
                })
            })
        });
        let mut groups = fold(ways);
        if groups.is_empty() {
            return Ok(());
        }
        // Ways that differ only in their masquerade have one row.
        groups.dedup_by(|later, earlier| {
            let same = [0, 1, 3].iter().all(|at| later.item[*at] == earlier.item[*at]) && later.nodes == earlier.nodes;
            earlier.item[2].extend(same.then(|| format!(", {}", later.item[2])));
            same
        });
        groups.sort_by(|left, right| left.item[..2].cmp(&right.item[..2]));
        let rows = groups.into_iter().map(|group| {
            let [kind, place, from, fate] = group.item;
            [kind, place, from, name_nodes(&group.nodes, all), fate]
        });
        writeln!(f)?;
        table::write(f, ["KIND", "FRONTEND", "FROM", "NODES", "GOES"], rows)
    }

    /// One row for each weight that some node gives a backend.
    fn write_weights(&self, f: &mut fmt::Formatter<'_>, all: &[&str]) -> fmt::Result {
        let weights = reports(&self.nodes).flat_map(|(node, explanation)| {
            let ways = explanation.frontends.iter().flat_map(|finding| &finding.ways);
            let rows = BTreeSet::from_iter(ways.flat_map(|way| &way.weights).map(Weight::cells));
            rows.into_iter().map(move |cells| (node, cells.join("\t"), ()))
        });
        let mut groups = fold(weights);
        if groups.is_empty() {
            return Ok(());
        }
        groups.sort_by(|left, right| left.text.cmp(&right.text));
        let more = groups.len().saturating_sub(MAX_WEIGHTS_SHOWN);
        let rows = groups.into_iter().take(MAX_WEIGHTS_SHOWN).map(|group| {
            let mut cells = group.text.split('\t').map(String::from);
            let [backend, share, why] = [(); 3].map(|()| cells.next().unwrap_or_default());
            [backend, share, name_nodes(&group.nodes, all), why]
        });
        writeln!(f)?;
        table::write(f, ["BACKEND", "GETS", "NODES", "WHY"], rows)?;
        if more > 0 { writeln!(f, "and {more} more, which -o json lists") } else { Ok(()) }
    }
}

/// The nodes may have different backends, and then no one sentence of theirs holds for all.
fn calm(nodes: &[Reply<Explanation>], all: &[&str]) -> Located {
    let has_probed = reports(nodes).any(|(_, it)| it.probe.is_some());
    let telling = reports(nodes).filter(|(_, it)| it.probe.is_some() == has_probed);
    let mut groups = locate(telling.map(|(node, it)| (node, &it.verdict)), all);
    let (mut first, names) = (groups.swap_remove(0), Vec::from_iter(all.iter().map(ToString::to_string)));
    if !groups.is_empty() {
        let subject = reports(nodes).find_map(|(_, it)| it.subject()).unwrap_or_default();
        first.verdict.summary = format!("No fault of {subject} was found on {}.", table::counted(all.len(), "node"));
    }
    let closed = Vec::from_iter(reports(nodes).filter(|(_, it)| it.turns_outsiders_away()).map(|(node, _)| node));
    if !closed.is_empty() {
        first.verdict.advice = format!(
            "Clients from outside must not use {}, as externalTrafficPolicy is Local and no endpoint is there.",
            table::some_of(closed)
        );
    }
    Located { nodes: names, ..first }
}

impl Report for Summary {
    fn shows_a_problem(&self) -> bool {
        !self.verdict.verdict.works
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.verdict.verdict)?;
        let others = self.faults.iter().skip(1).take(MAX_FAULTS_SHOWN - 1);
        others.into_iter().try_for_each(|fault| write!(f, "\nAlso: {}", fault.verdict))?;
        if self.faults.len() > MAX_FAULTS_SHOWN {
            writeln!(f, "\n-o json lists {} more.", self.faults.len() - MAX_FAULTS_SHOWN)?;
        }
        let all = Vec::from_iter(reports(&self.nodes).chain(reports(&self.witnesses)).map(|(node, _)| node));
        self.write_probe(f, &all)?;
        let current = reports(&self.nodes).map(|(_, it)| it).min_by_key(|it| it.verdict.cause == Cause::StaleAgent);
        if let Some(endpoints) = current.map(|it| &it.endpoints).filter(|it| !it.is_empty()) {
            writeln!(f)?;
            explain::write_endpoints(f, endpoints)?;
        }
        self.write_ways(f, &all)?;
        self.write_weights(f, &all)?;
        self.notes.iter().try_for_each(|note| writeln!(f, "\nNote: {}", table::plain(note)))?;
        write!(f, "{}", Absent(&self.nodes))
    }
}
