//! The results as Markdown tables and as JSON.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::figures::{Measure, Row, Section};

#[derive(Serialize, Deserialize)]
pub struct Results {
    /// The hardware and the programs, as a sentence.
    pub machine: String,
    pub sections: Vec<Section>,
}

impl Results {
    pub fn new() -> io::Result<Self> {
        let version = |name: &str| {
            let output = Command::new(lab::program(name)).arg("--version").output()?;
            let text = String::from_utf8_lossy(&output.stdout).into_owned();
            io::Result::Ok(text.split_whitespace().nth(1).unwrap_or_default().trim_start_matches('v').to_owned())
        };
        let processors = fs::read_to_string("/proc/cpuinfo")?;
        let model = processors.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
        let machine = format!(
            "The machine had {} cores ({}) and Linux {}, with kube-proxy {}, nft {} and iptables {}.",
            std::thread::available_parallelism()?,
            model.unwrap_or("of an unknown kind"),
            fs::read_to_string("/proc/sys/kernel/osrelease")?.split(['-', '\n']).next().unwrap_or_default(),
            version("kube-proxy")?,
            version("nft")?,
            version("iptables-nft")?,
        );
        Ok(Self { machine, sections: Vec::new() })
    }

    pub fn load(folder: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(folder.join("results.json"))?)?)
    }

    pub fn save(&self, folder: &Path) -> io::Result<()> {
        fs::create_dir_all(folder)?;
        fs::write(folder.join("results.json"), serde_json::to_string_pretty(self)? + "\n")?;
        fs::write(folder.join("tables.md"), String::from_iter(self.sections.iter().map(table)))?;
        fs::write(folder.join("chart.svg"), crate::chart::draw(&self.sections[0]))
    }
}

/// A figure is the median, with the least and the most sample after it.
pub fn table(section: &Section) -> String {
    let with_spread = |row: &Row, measure| match row.figures.get(&measure).filter(|it| it.samples > 1) {
        Some(it) => format!("{} ({} to {})", median(row, measure), figure(it.least, measure), figure(it.most, measure)),
        None => median(row, measure),
    };
    format!("\n### {}\n\n{}", section.title, columns(section, |_| true, with_spread))
}

pub fn medians(section: &Section, is_wanted: impl Fn(Measure) -> bool) -> String {
    columns(section, is_wanted, median)
}

/// A column for each contender.
fn columns(
    Section { rows, .. }: &Section,
    is_wanted: impl Fn(Measure) -> bool,
    cell: impl Fn(&Row, Measure) -> String,
) -> String {
    let measures = BTreeSet::from_iter(rows.iter().flat_map(|row| row.figures.keys().copied()));
    let mut text =
        line("", rows.iter().map(|row| row.contender.clone())) + &line("---", rows.iter().map(|_| "--:".into()));
    for measure in measures.into_iter().filter(|it| is_wanted(*it)) {
        let (name, unit) = measure.title_and_unit();
        text += &line(&format!("{name}, {unit}"), rows.iter().map(|row| cell(row, measure)));
    }
    if rows.iter().any(|row| row.over_the_limit.is_some()) {
        text += &line(
            "Cut off after, s",
            rows.iter().map(|row| row.over_the_limit.map(|it| it.to_string()).unwrap_or_default()),
        );
    }
    text
}

pub fn line(head: &str, cells: impl IntoIterator<Item = String>) -> String {
    format!("| {head} | {} |\n", Vec::from_iter(cells).join(" | "))
}

pub fn median(row: &Row, measure: Measure) -> String {
    row.figures.get(&measure).map(|it| figure(it.median, measure)).unwrap_or_default()
}

fn figure(value: f64, measure: Measure) -> String {
    // These ratios are judged to within a few per cent.
    let is_fine =
        (Measure::Connect..=Measure::OtherConnectBesideNat).contains(&measure) || measure == Measure::AlgorithmCost;
    if is_fine { format!("{value:.3}") } else { number(value) }
}

pub fn number(value: f64) -> String {
    let decimals =
        [(0.1, 3), (3.0, 2), (20.0, 1)].into_iter().find(|(below, _)| value.abs() < *below).map_or(0, |it| it.1);
    format!("{value:.decimals$}")
}
