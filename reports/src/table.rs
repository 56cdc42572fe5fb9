//! Text for people.

use std::fmt::{self, Display};

/// Longer lists are cut short. The JSON form has them whole.
const MAX_LISTED: usize = 16;

pub fn write<const N: usize>(
    f: &mut fmt::Formatter<'_>,
    head: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> fmt::Result {
    let rows: Vec<_> =
        [head.map(String::from)].into_iter().chain(rows.map(|row| row.map(|cell| plain(&cell)))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    rows.iter().try_for_each(|row| {
        let cells = row[..N - 1]
            .iter()
            .zip(widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width + 2 - cell.chars().count()));
        writeln!(f, "{}", (String::from_iter(cells) + &row[N - 1]).trim_end())
    })
}

/// Text from the cluster must not reach a terminal as commands.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn list(items: &[impl Display]) -> String {
    let shown = Vec::from_iter(items.iter().take(MAX_LISTED).map(ToString::to_string)).join(" ");
    match items.len() {
        0 => "none".into(),
        1..=MAX_LISTED => shown,
        count => format!("{shown} and {} more", count - MAX_LISTED),
    }
}

/// The same within a sentence, which has room for fewer.
pub fn some_of(items: impl IntoIterator<Item = impl Display>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|it| it.to_string()));
    match &items[..] {
        [] => "none".into(),
        [only] => only.clone(),
        [first @ .., last] if first.len() < 4 => format!("{} and {last}", first.join(", ")),
        all => format!("{} and {} more", all[..3].join(", "), all.len() - 3),
    }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// At most `limit` of the items, from all over the list.
pub fn spread<T>(items: &[T], limit: usize) -> impl Iterator<Item = &T> {
    let count = items.len().min(limit);
    (0..count).map(move |turn| &items[turn * items.len() / count])
}
