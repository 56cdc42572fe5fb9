//! The README's chart: a panel of bars for each headline measure, on a linear scale.

use std::fmt::Write;

use crate::figures::{Measure, Row, Section};
use crate::report::number;

const PANELS: [Measure; 3] = [Measure::Start, Measure::Update, Measure::PeakRss];
const LABEL_WIDTH: usize = 190;
const PANEL_WIDTH: usize = 230;
const LONGEST_BAR: f64 = 140.0;
const LINE_HEIGHT: usize = 22;
const TOP: usize = 70;

pub fn draw(section: &Section) -> String {
    let rows = Vec::from_iter(section.rows.iter().filter(|row| row.contender != "floor"));
    let (width, height) = (LABEL_WIDTH + PANEL_WIDTH * PANELS.len(), TOP + LINE_HEIGHT * rows.len());
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="#fff"/>
<text x="10" y="22" font-size="15" font-weight="bold">{}: shorter is better</text>
"##,
        section.title
    );
    let is_ours = |row: &Row| !row.contender.starts_with("kube-proxy");
    for (line, row) in rows.iter().enumerate() {
        let name = if is_ours(row) {
            format!("Fairlead {}", row.contender)
        } else {
            row.contender.replacen("proxy-", "proxy ", 1)
        };
        _ = writeln!(svg, r#"<text x="10" y="{}">{name}</text>"#, TOP + LINE_HEIGHT * line);
    }
    for (panel, measure) in PANELS.into_iter().enumerate() {
        let (x, (title, unit)) = (LABEL_WIDTH + PANEL_WIDTH * panel, measure.title_and_unit());
        let value = |row: &Row| row.figures.get(&measure).map(|it| it.median);
        let longest = rows.iter().filter_map(|row| value(row)).fold(f64::MIN_POSITIVE, f64::max);
        _ = writeln!(svg, r#"<text x="{x}" y="48" font-weight="bold">{title}</text>"#);
        for (line, row) in rows.iter().enumerate() {
            let (y, colour) = (TOP + LINE_HEIGHT * line, if is_ours(row) { "#0a7d6c" } else { "#9a9a9a" });
            let (length, label) = match (value(row), row.over_the_limit) {
                (Some(value), _) => ((LONGEST_BAR * value / longest).max(1.0), format!("{} {unit}", number(value))),
                (None, Some(limit)) if measure == Measure::Start => (LONGEST_BAR, format!("over {limit} s")),
                (None, _) => (0.0, "not reached".into()),
            };
            _ = writeln!(svg, r#"<rect x="{x}" y="{}" width="{length:.0}" height="14" fill="{colour}"/>"#, y - 11);
            _ = writeln!(svg, r#"<text x="{:.0}" y="{y}">{label}</text>"#, x as f64 + length + 5.0);
        }
    }
    svg + "</svg>\n"
}
