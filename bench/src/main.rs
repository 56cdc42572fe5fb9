//! `make bench`: Fairlead's modes beside the real kube-proxy, in one run, on one lab and one API server.
//!
//! docs/performance.md gives the method and the current figures.

mod balancing;
mod chart;
mod cluster;
mod connects;
mod contender;
mod edge;
mod features;
mod figures;
mod fleet;
mod floors;
mod manifests;
mod meter;
mod nodes;
mod page;
mod relay;
mod report;
mod stalls;
mod updates;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use lab::{ControlPlane, Mode, Subject, Variant};

use crate::cluster::{Cluster, Size};
use crate::figures::{Measure, Section};
use crate::report::Results;

const MODES: [Mode; 5] =
    [Mode::Nftables, Mode::Ebpf, Mode::Iptables(Variant::Nft), Mode::Iptables(Variant::Legacy), Mode::Userspace];
/// The slowest comes last, as the kernel may still work for it after it has been cut off.
const THEIR_MODES: [Mode; 3] = [Mode::Iptables(Variant::Legacy), Mode::Nftables, Mode::Iptables(Variant::Nft)];

const PARTS: [&str; 12] = [
    "none",
    "manifests",
    "edge",
    "fleet",
    "read-backs",
    "wide",
    "sweeps",
    "resets",
    "relay",
    "features",
    "balancing",
    "nodes",
];

#[derive(Parser)]
struct Options {
    /// Services x endpoints. The first gets every measurement, and the chart. With no value, only the parts run
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "10000x5,100x5,1000x5,5000x50,44000x2,1x5000")]
    sizes: Vec<Size>,
    /// Further parts
    #[arg(long, value_delimiter = ',', default_values = &PARTS[1..4], value_parser = PARTS)]
    parts: Vec<String>,
    /// How many agents the fleet has
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u8).range(1..=250))]
    agents: u8,
    /// How many turns each contender gets at the edge
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..=100))]
    rounds: u16,
    /// One size of 1000x5 and no further part: a few minutes
    #[arg(long, conflicts_with_all = ["sizes", "parts"])]
    quick: bool,
    /// Measure only these, such as nftables,kube-proxy-iptables-legacy [default: all]
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// Seconds after which a contender is cut off, at the first size
    #[arg(long, default_value_t = 240)]
    limit: u64,
    /// The same at the other sizes. One that needed longer at the first size is left out of larger ones
    #[arg(long, default_value_t = 30)]
    other_limit: u64,
    /// The folder for results.json, tables.md and chart.svg
    #[arg(long, default_value = "target/bench")]
    output: PathBuf,
    /// The manual's page, whose tables and chart are to be those of this run
    #[arg(long)]
    page: Option<PathBuf>,
    /// Measure nothing, and take the results that are in the folder
    #[arg(long, requires = "page")]
    last_run: bool,
}

fn main() {
    lab::enter();
    let mut options = Options::parse();
    let results = if options.last_run { Results::load(&options.output) } else { measure(&mut options) };
    let results = results.unwrap_or_else(|error| panic!("no results in {:?}: {error}", options.output));
    if let Some(page) = &options.page {
        page::write(page, &results).unwrap_or_else(|error| panic!("cannot write {page:?}: {error}"));
    }
}

fn measure(options: &mut Options) -> std::io::Result<Results> {
    if options.quick {
        (options.sizes, options.parts) = (vec![Size { services: 1000, endpoints: 5 }], Vec::new());
    }
    let subjects = MODES.map(Subject::fairlead).into_iter().chain(THEIR_MODES.map(Subject::kube_proxy));
    let subjects =
        Vec::from_iter(subjects.filter(|it| options.only.is_empty() || options.only.contains(&it.to_string())));
    let ours = Vec::from_iter(subjects.iter().copied().filter(|it| it.is_fairlead()));
    let with_tables = Vec::from_iter(ours.iter().copied().filter(|it| matches!(it.mode, Mode::Nftables | Mode::Ebpf)));
    let (mut results, mut starts) = (Results::new()?, Vec::new());
    // Saved after each section, so that a long run can be read while it goes on.
    let mut add = |section: Section| {
        print!("{}", report::table(&section));
        results.sections.push(section);
        results.save(&options.output).unwrap_or_else(|error| panic!("cannot write to {:?}: {error}", options.output));
    };
    for (index, &size) in options.sizes.iter().enumerate() {
        eprintln!("creating {size}");
        let cluster = Cluster::new(size);
        let limit = Duration::from_secs(if index == 0 { options.limit } else { options.other_limit });
        // The kernel can go on working for a contender long after it is cut off, and would spoil what follows.
        let is_hopeless = |subject: &Subject| {
            starts.iter().any(|&(it, endpoints, took)| {
                it == *subject && endpoints < size.services * size.endpoints && took > limit.as_secs_f64()
            })
        };
        let running = Vec::from_iter(subjects.iter().copied().filter(|subject| index == 0 || !is_hopeless(subject)));
        let rows = running.into_iter().map(|subject| {
            let row = contender::run(&cluster, subject, limit, index == 0);
            let took = row.figures.get(&Measure::Start).map_or(f64::INFINITY, |it| it.median);
            starts.extend((index == 0).then_some((subject, size.services * size.endpoints, took)));
            row
        });
        add(Section {
            title: size.to_string(),
            size: Some(size),
            rows: [floors::measure(&cluster, index == 0)].into_iter().chain(rows).collect(),
        });
    }
    for part in &options.parts {
        match &**part {
            "manifests" => manifests::run(&with_tables).into_iter().for_each(&mut add),
            "read-backs" => add(stalls::read_back::run(&ControlPlane::start(), &with_tables)),
            "wide" => add(stalls::wide::run(&ours)),
            "sweeps" => add(stalls::sweeps::run(&with_tables)),
            "resets" => add(stalls::resets::run(&ours)),
            "relay" => add(relay::compare(&ControlPlane::start())),
            "features" => add(features::run(&ours)),
            "balancing" => balancing::run(&subjects).into_iter().for_each(&mut add),
            "edge" => add(edge::run(options.rounds)),
            "fleet" => add(fleet::run(options.agents)),
            "nodes" => add(nodes::run()),
            _ => {}
        }
    }
    Ok(results)
}
