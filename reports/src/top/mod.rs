//! `fairlead top`.

pub mod screen;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use model::Protocol;
use serde::{Deserialize, Serialize};

use crate::explain::Names;
use crate::{Report, table};

#[derive(Default, Serialize, Deserialize)]
pub struct Top {
    pub services: Vec<Service>,
    /// What the counts leave out.
    pub notes: Vec<String>,
}

/// One port of a Service, in both families.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Service {
    pub service: String,
    pub port_name: String,
    #[serde(with = "crate::protocol")]
    pub protocol: Protocol,
    #[serde(flatten)]
    pub counts: Counts,
    pub backends: Vec<Backend>,
}

#[derive(Serialize, Deserialize)]
pub struct Backend {
    pub address: SocketAddr,
    #[serde(flatten)]
    pub names: Names,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Counts {
    pub new_per_second: f64,
    pub open: u64,
    pub unanswered: u64,
    /// From the clients and to them, if the kernel counts bytes.
    pub bytes_in_per_second: Option<f64>,
    pub bytes_out_per_second: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    Open,
    New,
    Unanswered,
    Bytes,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        let sum = |left: Option<f64>, right| left.into_iter().chain(right).reduce(|left, right| left + right);
        self.new_per_second += other.new_per_second;
        self.open += other.open;
        self.unanswered += other.unanswered;
        self.bytes_in_per_second = sum(self.bytes_in_per_second, other.bytes_in_per_second);
        self.bytes_out_per_second = sum(self.bytes_out_per_second, other.bytes_out_per_second);
    }
}

impl Counts {
    /// As for a connection that was closed a while ago.
    pub fn is_idle(&self) -> bool {
        self.open + self.unanswered == 0 && self.rank(Order::Bytes).0 == [0; 2]
    }

    fn rank(&self, order: Order) -> Reverse<[u64; 2]> {
        let first = match order {
            Order::Open => self.open,
            Order::New => self.new_per_second.ceil() as u64,
            Order::Unanswered => self.unanswered,
            Order::Bytes => (self.bytes_in_per_second.unwrap_or(0.0) + self.bytes_out_per_second.unwrap_or(0.0)) as u64,
        };
        Reverse([first, self.new_per_second.ceil() as u64])
    }

    fn row(&self, title: String, names: [String; 3]) -> [String; 9] {
        let bytes = |rate: Option<f64>| rate.map_or("-".into(), short);
        let ([pod, node, zone], [open, unanswered]) = (names, [self.open, self.unanswered].map(|it| it.to_string()));
        let (inward, outward) = (bytes(self.bytes_in_per_second), bytes(self.bytes_out_per_second));
        [title, short(self.new_per_second), open, unanswered, inward, outward, pod, node, zone]
    }
}

fn short(number: f64) -> String {
    match [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter().find(|(unit, _)| number >= *unit) {
        Some((unit, letter)) => format!("{:.1}{letter}", number / unit),
        None => format!("{number:.0}"),
    }
}

impl Top {
    /// Adds up the rows of one port, and of one backend.
    pub fn sum(parts: impl IntoIterator<Item = Service>, notes: Vec<String>) -> Self {
        let mut ports = BTreeMap::<_, (Counts, BTreeMap<SocketAddr, Backend>)>::new();
        for Service { service, port_name, protocol, counts, backends } in parts {
            let (total, known) = ports.entry((service, port_name, protocol)).or_default();
            *total += counts;
            for backend in backends {
                let counts = backend.counts;
                known.entry(backend.address).and_modify(|it| it.counts += counts).or_insert(backend);
            }
        }
        let services = ports.into_iter().map(|((service, port_name, protocol), (counts, backends))| Service {
            service,
            port_name,
            protocol,
            counts,
            backends: backends.into_values().collect(),
        });
        let mut top = Self { services: services.collect(), notes };
        top.sort(Order::default());
        top
    }

    /// The busiest first.
    pub fn sort(&mut self, order: Order) {
        self.services.sort_by_key(|it| it.counts.rank(order));
        self.services.iter_mut().for_each(|it| it.backends.sort_by_key(|it| it.counts.rank(order)));
    }
}

impl Report for Top {
    fn shows_a_problem(&self) -> bool {
        false
    }
}

impl fmt::Display for Top {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.services.iter().flat_map(|Service { service, port_name, protocol, counts, backends }| {
            let title = format!("{service}{}{port_name} {protocol}", if port_name.is_empty() { "" } else { ":" });
            let backends = backends.iter().map(|it| it.counts.row(format!("  {}", it.address), it.names.cells()));
            [counts.row(title, Default::default())].into_iter().chain(backends)
        });
        let head = ["SERVICE", "NEW/s", "OPEN", "UNANSWERED", "IN B/s", "OUT B/s", "POD", "NODE", "ZONE"];
        table::write(f, head, rows)?;
        self.notes.iter().try_for_each(|note| writeln!(f, "\nNote: {}", table::plain(note)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(service: &str, backend: &str, open: u64, bytes: Option<f64>) -> Service {
        let counts = Counts { open, new_per_second: 1.5, bytes_in_per_second: bytes, ..Counts::default() };
        let backends = vec![Backend { address: backend.parse().unwrap(), names: Names::default(), counts }];
        Service { service: service.into(), port_name: "http".into(), protocol: Protocol::Tcp, counts, backends }
    }

    #[test]
    fn the_rows_of_several_nodes_add_up_and_the_busiest_come_first() {
        let parts = [
            port("a/quiet", "10.0.0.9:80", 4, None),
            port("a/web", "10.0.0.1:80", 1, None),
            port("a/web", "10.0.0.2:80", 2, Some(1500.0)),
            port("a/web", "10.0.0.2:80", 3, Some(1000.0)),
        ];
        let text = Top::sum(parts, Vec::new()).to_string();
        let rows = Vec::from_iter(text.lines().skip(1).map(|it| Vec::from_iter(it.split_whitespace()).join(" ")));
        let wanted = [
            "a/web:http tcp 4 6 0 2.5k -",
            "10.0.0.2:80 3 5 0 2.5k - - - -",
            "10.0.0.1:80 2 1 0 - - - - -",
            "a/quiet:http tcp 2 4 0 - -",
            "10.0.0.9:80 2 4 0 - - - - -",
        ];
        assert_eq!(rows, wanted);
    }
}
