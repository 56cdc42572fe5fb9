//! What came of real connections to a Service.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use model::Protocol;
use serde::{Deserialize, Serialize};

use super::Names;
use crate::table;

/// Of the attempts that went well, the text lists no more than this.
const MAX_GOOD_SHOWN: usize = 24;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Probe {
    /// `this node`, or a pod.
    pub from: String,
    /// Whether the node dialled in place of the client that was named.
    pub stands_in: bool,
    /// How many addresses were left out, for a limit or for want of a socket.
    pub untried: usize,
    pub attempts: Vec<Attempt>,
}

/// A few connections to one address.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    pub role: Role,
    pub address: SocketAddr,
    #[serde(with = "crate::protocol")]
    pub protocol: Protocol,
    #[serde(flatten)]
    pub names: Names,
    /// The worst of them.
    pub outcome: Outcome,
    pub tried: usize,
    pub answered: usize,
    /// What on this node dropped or rejected a packet.
    pub dropped_by: Option<String>,
    /// Whether the packets were seen to leave this node, or to reach its own sockets.
    pub passed_this_node: bool,
    /// Of the node's route to a backend.
    pub gateway: Option<IpAddr>,
    pub by_default_route: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Role {
    Backend,
    Frontend,
}

/// From the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    Answered,
    Silent,
    Unroutable,
    Refused,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Answered => "answered",
            Self::Silent => "silent",
            Self::Unroutable => "unroutable",
            Self::Refused => "refused",
        }
    }
}

impl Attempt {
    /// A UDP server owes no reply, so its silence is a failure only if the datagram was seen to be dropped.
    pub fn has_failed(&self) -> bool {
        match self.outcome {
            Outcome::Answered => false,
            Outcome::Silent => self.protocol != Protocol::Udp || self.dropped_by.is_some(),
            Outcome::Unroutable | Outcome::Refused => true,
        }
    }

    pub fn result(&self) -> String {
        let name = if self.has_failed() { self.outcome.name().to_uppercase() } else { self.outcome.name().into() };
        match &self.dropped_by {
            Some(culprit) => format!("{name}, by {culprit}"),
            None if self.has_failed() && self.answered > 0 => format!("{name} at times"),
            None => name,
        }
    }

    /// Its role, address, pod, node and zone.
    pub fn cells(&self) -> [String; 5] {
        let ([pod, node, zone], role) =
            (self.names.cells(), if self.role == Role::Frontend { "frontend" } else { "backend" });
        [role.into(), format!("{}/{}", self.address, self.protocol), pod, node, zone]
    }
}

impl Probe {
    /// Writes the rows of the attempts that failed, and of the first others.
    pub fn write_rows<'a>(
        f: &mut fmt::Formatter<'_>,
        result_heading: &str,
        rows: impl Iterator<Item = (&'a Attempt, bool, String)>,
    ) -> fmt::Result {
        let mut good = 0;
        let shown = rows.filter(|(_, has_failed, _)| {
            good += usize::from(!has_failed);
            *has_failed || good <= MAX_GOOD_SHOWN
        });
        let cells = shown.map(|(attempt, _, result)| {
            let [role, address, pod, node, zone] = attempt.cells();
            [role, address, pod, node, zone, result]
        });
        table::write(f, ["PROBED", "ADDRESS", "POD", "NODE", "ZONE", result_heading], cells)?;
        match good.saturating_sub(MAX_GOOD_SHOWN) {
            0 => Ok(()),
            more => writeln!(f, "and {more} more that did not fail, which -o json lists"),
        }
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.attempts.iter().map(|it| (it, it.has_failed(), it.result()));
        Self::write_rows(f, &format!("RESULT from {}", table::plain(&self.from)), rows)
    }
}
