//! `fairlead history`.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Report, table};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct History {
    /// The oldest first.
    pub entries: Vec<Entry>,
    /// If entries have been pushed out of the ring, the time of the last of them.
    pub complete_since: Option<Timestamp>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub time: Timestamp,
    pub kind: Kind,
    /// Without one, it concerns the whole node.
    pub service: Option<String>,
    pub message: String,
    /// How often it happened in a row, the last time at `last_time`.
    pub count: u32,
    pub last_time: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Kind {
    Start,
    Frontend,
    Endpoint,
    Ejection,
    Flows,
    Repair,
    FailedWrite,
    Recovery,
    /// Of an agent of a later release.
    #[serde(other)]
    Other,
}

impl Entry {
    /// Its time, kind, Service and message.
    pub fn cells(&self) -> [String; 4] {
        let clock = |time: Timestamp| format!("{time:.3}");
        let message = match self.count {
            1 => self.message.clone(),
            count => format!("{} ({count} times, until {})", self.message, clock(self.last_time)),
        };
        [clock(self.time), format!("{:?}", self.kind), self.service.clone().unwrap_or("-".into()), message]
    }
}

impl Report for History {
    fn shows_a_problem(&self) -> bool {
        false
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.complete_since
            .iter()
            .try_for_each(|it| writeln!(f, "Some entries up to {it:.0} have been forgotten.\n"))?;
        table::write(f, ["TIME", "KIND", "SERVICE", "WHAT"], self.entries.iter().map(Entry::cells))
    }
}
