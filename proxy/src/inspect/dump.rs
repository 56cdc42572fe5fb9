//! `fairlead dump`: the kernel's own account, wherever a mode has left rules.

use std::fmt;
use std::net::SocketAddr;

use model::Family;
use serde::Serialize;

use crate::stages::Error;
use crate::stages::survey::{self, Surveyor};
use reports::services::Place;
use reports::{Report, table};

#[derive(Serialize)]
pub struct Dump {
    /// Where Fairlead has rules.
    rules: Vec<String>,
    frontends: Vec<Entry>,
}

#[derive(Serialize)]
struct Entry {
    rules: String,
    #[serde(flatten)]
    place: Place,
    backends: Vec<SocketAddr>,
}

pub async fn read() -> Result<Dump, Error> {
    let (mut dump, mut failures) = (Dump { rules: Vec::new(), frontends: Vec::new() }, Vec::new());
    for (surveyor, family) in Surveyor::ALL.into_iter().flat_map(|it| Family::ALL.map(|family| (it, family))) {
        match surveyor.survey(family).await {
            Ok(Some(found)) => {
                dump.rules.push(surveyor.name());
                dump.frontends.extend(found.into_iter().map(|(key, counts)| Entry {
                    rules: surveyor.name(),
                    place: Place::new(family, key),
                    backends: survey::backends(&counts),
                }));
            }
            Ok(None) => {}
            Err(error) => failures.push((surveyor.name(), error)),
        }
    }
    dump.rules.dedup();
    // A kernel without nftables may still hold legacy rules.
    let failure = failures.into_iter().find(|(place, _)| dump.rules.is_empty() || dump.rules.contains(place));
    failure.map_or(Ok(dump), |(_, error)| Err(error))
}

impl Report for Dump {
    fn shows_a_problem(&self) -> bool {
        self.rules.is_empty()
    }
}

impl fmt::Display for Dump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.rules.is_empty() {
            return writeln!(f, "Fairlead has no rules in this network namespace.");
        }
        let row = |it: &Entry| [it.rules.clone(), it.place.to_string(), table::list(&it.backends)];
        table::write(f, ["RULES", "FRONTEND", "BACKENDS"], self.frontends.iter().map(row))
    }
}
