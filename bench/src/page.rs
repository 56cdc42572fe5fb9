//! Writes one run's tables into the manual's page. Each replaces what stands between its two marks.

use std::path::Path;
use std::{fs, io};

use crate::figures::Measure::{self, *};
use crate::figures::{Row, Section};
use crate::report::{Results, line, median};

const COMPARED: [Measure; 15] = [
    Start,
    PlainDownload,
    Update,
    Lag,
    LagBesideUdp,
    NonUpdateCpu,
    UdpMove,
    Repair,
    WholeRepair,
    PeakRss,
    Connect,
    RoundTrip,
    OtherConnect,
    OtherRoundTrip,
    OutsideConnect,
];
/// A title, how the contenders' names begin, and a measure. Of several contenders the best counts.
const BY_SIZE: [(&str, &str, Measure); 11] = [
    ("Download, s", "floor", Start),
    ("nftables: start, s", "nftables", Start),
    ("nftables: update, ms", "nftables", Update),
    ("nftables: new Service, ms", "nftables", Add),
    ("nftables: RSS, MiB", "nftables", PeakRss),
    ("ebpf: start, s", "ebpf", Start),
    ("ebpf: update, ms", "ebpf", Update),
    ("ebpf: RSS, MiB", "ebpf", PeakRss),
    ("kube-proxy: start, s", "kube-proxy", Start),
    ("kube-proxy: update, ms", "kube-proxy", Update),
    ("kube-proxy: RSS, MiB", "kube-proxy", PeakRss),
];

/// The chart goes beside the page.
pub fn write(page: &Path, results: &Results) -> io::Result<()> {
    let Results { machine, sections } = results;
    let with = |measure| sections.iter().find(|it| it.rows.iter().any(|row| row.figures.contains_key(&measure)));
    let whole = |section: &Section| crate::report::medians(section, |_| true);
    let blocks = [
        ("machine", Some(format!("{machine}\n"))),
        ("compared", Some(crate::report::medians(&sections[0], |it| COMPARED.contains(&it)))),
        ("sizes", Some(sizes(sections))),
        ("fleet", with(RestartLists).map(whole)),
        ("edge", with(EdgeRate).map(whole)),
    ];
    let mut text = fs::read_to_string(page)?;
    for (name, block) in blocks {
        let block = block.ok_or_else(|| io::Error::other(format!("the run lacks the part {name}")))?;
        text =
            replaced(&text, name, &block).ok_or_else(|| io::Error::other(format!("it lacks the marks of {name}")))?;
    }
    fs::write(page, text)?;
    fs::write(page.with_file_name("chart.svg"), crate::chart::draw(&sections[0]))
}

fn replaced(text: &str, name: &str, block: &str) -> Option<String> {
    let (open, close) = (format!("<!-- {name}: written by make bench -->\n"), "<!-- end -->");
    let (before, rest) = text.split_once(&open)?;
    Some([before, &open, "\n", block, "\n", close, rest.split_once(close)?.1].concat())
}

fn sizes(sections: &[Section]) -> String {
    let mut text =
        line("Services × endpoints", BY_SIZE.map(|it| it.0.into())) + &line("---", BY_SIZE.map(|_| "--:".into()));
    let mut sized = Vec::from_iter(sections.iter().filter_map(|it| Some((it.size?, it))));
    sized.sort_by_key(|(size, section)| (section.is_from_manifests(), size.is_lone(), size.services));
    for (size, section) in sized {
        let best = |(_, name, measure): (_, &str, Measure)| {
            // From manifests, an update begins with a file.
            let measure = if measure == Update && section.is_from_manifests() { Replace } else { measure };
            let rows = section.rows.iter().filter(|row| row.contender.starts_with(name));
            let value = |row: &Row| row.figures.get(&measure).map(|it| it.median);
            let best = rows.filter_map(|row| Some((value(row)?, row))).min_by(|left, right| left.0.total_cmp(&right.0));
            best.map(|(_, row)| median(row, measure)).unwrap_or_default()
        };
        let source = if section.is_from_manifests() { ", from manifests" } else { "" };
        text += &line(&format!("{} × {}{source}", size.services, size.endpoints), BY_SIZE.map(best));
    }
    text
}

#[test]
fn only_what_stands_between_the_marks_is_replaced() {
    let page = |block| format!("a\n<!-- x: written by make bench -->\n\n{block}\n<!-- end -->\nb\n<!-- end -->\n");
    assert_eq!(replaced(&page("old\n"), "x", "new\n"), Some(page("new\n")));
    assert_eq!(replaced(&page("old\n"), "y", "new\n"), None);
}
