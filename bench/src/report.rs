//! The results as Markdown tables and as JSON.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::{fs, io};

use crate::figures::{Measure, Row, Section};

pub fn save(folder: &Path, sections: &[Section]) -> io::Result<()> {
    let version = |name: &str| {
        let output = Command::new(lab::program(name)).arg("--version").output();
        output.map(|it| String::from_utf8_lossy(&it.stdout).trim().to_owned())
    };
    let machine = serde_json::json!({
        "kernel": fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
        "cpu": fs::read_to_string("/proc/cpuinfo")?.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1)),
        "cores": std::thread::available_parallelism()?,
        "programs": [version("fairlead")?, version("kube-proxy")?, version("nft")?, version("iptables-nft")?],
    });
    fs::create_dir_all(folder)?;
    fs::write(
        folder.join("results.json"),
        format!("{:#}\n", serde_json::json!({"machine": machine, "sections": sections})),
    )?;
    fs::write(folder.join("tables.md"), String::from_iter(sections.iter().map(table)))?;
    fs::write(folder.join("chart.svg"), crate::chart::draw(&sections[0]))
}

/// A column for each contender. A figure is the median, with the least and the most sample after it.
pub fn table(Section { title, rows }: &Section) -> String {
    let is_cut_off = rows.iter().any(|row| row.over_the_limit.is_some());
    let measures = BTreeSet::from_iter(rows.iter().flat_map(|row| row.figures.keys().copied()));
    let line = |head: &str, cell: &dyn Fn(&Row) -> String| {
        format!("| {head} | {} |\n", Vec::from_iter(rows.iter().map(cell)).join(" | "))
    };
    let mut text =
        format!("\n### {title}\n\n") + &line("", &|row| row.contender.clone()) + &line("---", &|_| "--:".into());
    for measure in measures {
        let (name, unit) = measure.title_and_unit();
        text += &line(&format!("{name}, {unit}"), &|row| cell(row, measure));
    }
    if is_cut_off {
        text += &line("Cut off", &|row| {
            row.over_the_limit.map(|it| format!("over the limit of {it} s")).unwrap_or_default()
        });
    }
    text
}

fn cell(row: &Row, measure: Measure) -> String {
    // These ratios are judged to within a few per cent.
    let is_fine =
        (Measure::Connect..=Measure::OtherConnectBesideNat).contains(&measure) || measure == Measure::AlgorithmCost;
    let number = |value: f64| if is_fine { format!("{value:.3}") } else { number(value) };
    match row.figures.get(&measure) {
        None => String::new(),
        Some(it) if it.samples == 1 => number(it.median),
        Some(it) => format!("{} ({} to {})", number(it.median), number(it.least), number(it.most)),
    }
}

pub fn number(value: f64) -> String {
    let decimals =
        [(0.1, 3), (2.0, 2), (20.0, 1)].into_iter().find(|(below, _)| value.abs() < *below).map_or(0, |it| it.1);
    format!("{value:.decimals$}")
}
