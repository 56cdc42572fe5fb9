//! One frontend in an explanation: where it leads, and what the kernel says of it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use model::{Class, FrontendKind};
use serde::{Deserialize, Serialize};

use super::DirectReturn;
use crate::services::Entry;
use crate::table;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    #[serde(flatten)]
    pub entry: Entry,
    /// What a client dials. A NodePort has none if no address serves it.
    #[serde(default)]
    pub dialled: Option<SocketAddr>,
    pub allowed_sources: Option<Vec<String>>,
    pub affinity_seconds: Option<u32>,
    /// An agent of an earlier release names none.
    #[serde(default)]
    pub algorithm: Option<String>,
    /// What else bears on the choice of a backend, in words.
    #[serde(default)]
    pub balancing: Vec<String>,
    pub ways: Vec<Way>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub direct_return: Option<DirectReturn>,
    /// In the order in which a connection meets them.
    pub paths: Vec<String>,
    #[serde(default)]
    pub shortcut: Option<Shortcut>,
    pub flows: Flows,
    pub kernel: Kernel,
}

/// What takes connections in place of the rules' translation, where it can.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Shortcut {
    Socket,
    Edge,
    Relay,
}

/// What becomes of a connection from these classes of client.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Way {
    pub from: Vec<String>,
    pub action: Action,
    pub masquerade: bool,
    pub cause: String,
    pub backends: Vec<SocketAddr>,
    pub excluded: Vec<Excluded>,
    /// Empty where the backends are equals, and drawn at random.
    #[serde(default)]
    pub weights: Vec<Weight>,
    /// The backend that a hash gives the client that was named.
    #[serde(default)]
    pub hashed_to: Option<SocketAddr>,
}

#[derive(Serialize, Deserialize)]
pub struct Weight {
    pub backend: SocketAddr,
    /// Of new connections.
    pub percent: f64,
    pub reasons: Vec<String>,
}

impl Weight {
    pub fn cells(&self) -> [String; 3] {
        let why = if self.reasons.is_empty() { "an even part".into() } else { self.reasons.join("; ") };
        [self.backend.to_string(), format!("{:.1} %", self.percent), why]
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Action {
    Forward,
    Drop,
    Reject,
    Untouched,
}

#[derive(Serialize, Deserialize)]
pub struct Excluded {
    pub address: IpAddr,
    pub port: Option<u16>,
    pub reason: String,
}

/// As conntrack has them. It never sees the frontend of a connection that BPF translated.
#[derive(Default, Serialize, Deserialize)]
pub struct Flows {
    pub count: u64,
    pub unanswered: u64,
    pub sample: Vec<Flow>,
}

#[derive(Serialize, Deserialize)]
pub struct Flow {
    pub client: SocketAddr,
    pub backend: SocketAddr,
    pub answered: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Kernel {
    pub agrees: bool,
    /// Whether it was not read, or changes were on their way. It then neither agrees nor differs.
    #[serde(default)]
    pub undecided: bool,
    /// `None` if the frontend is not there.
    pub backends: Option<Vec<SocketAddr>>,
}

impl Kernel {
    pub fn differs(&self) -> bool {
        !self.agrees && !self.undecided
    }
}

impl Finding {
    /// The way of this class of client. Where pods cannot be told apart, they count as outside.
    pub fn way_of(&self, class: Class) -> Option<&Way> {
        let of = |class: Class| self.ways.iter().find(|way| way.from.iter().any(|it| it == class.name()));
        of(class).or_else(|| of(Class::Outside).filter(|_| class == Class::Pod))
    }

    pub fn is_internal(&self) -> bool {
        self.entry.kind == FrontendKind::ClusterIp.name()
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { entry, flows, .. } = self;
        writeln!(f, "{}  {}  {}", entry.title(), entry.kind, entry.place)?;
        self.allowed_sources.iter().try_for_each(|it| writeln!(f, "  allowed sources: {}", table::list(it)))?;
        self.affinity_seconds.iter().try_for_each(|it| writeln!(f, "  affinity: by client address, for {it} s"))?;
        let balancing = Vec::from_iter(self.algorithm.iter().chain(&self.balancing).map(String::as_str)).join("; ");
        self.algorithm.iter().try_for_each(|_| writeln!(f, "  algorithm: {balancing}"))?;
        self.ways.iter().try_for_each(|way| write!(f, "{way}"))?;
        self.direct_return.iter().try_for_each(|direct| write!(f, "{direct}"))?;
        writeln!(f, "  path: {}", self.paths.join("\n    then "))?;
        writeln!(f, "  flows in conntrack: {}, of which {} unanswered", flows.count, flows.unanswered)?;
        for Flow { client, backend, answered } in &flows.sample {
            writeln!(f, "    {client} to {backend}{}", if *answered { "" } else { ", unanswered" })?;
        }
        match &self.kernel {
            Kernel { agrees: true, .. } => writeln!(f, "  kernel: agrees"),
            Kernel { undecided: true, .. } => writeln!(f, "  kernel: not compared"),
            Kernel { backends: Some(backends), .. } => {
                writeln!(f, "  kernel: DIFFERS; its rules lead to {}", table::list(backends))
            }
            Kernel { backends: None, .. } => writeln!(f, "  kernel: DIFFERS; it lacks this frontend"),
        }
    }
}

impl Way {
    pub fn fate(&self) -> &'static str {
        match self.action {
            Action::Forward if self.masquerade => "forwarded and masqueraded",
            Action::Forward => "forwarded",
            Action::Drop => "DROPPED",
            Action::Reject => "REJECTED",
            Action::Untouched => "left alone",
        }
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  from {}: {} ({})", self.from.join(", "), self.fate(), self.cause)?;
        if self.action == Action::Forward && self.weights.is_empty() {
            writeln!(f, "    to {}", table::list(&self.backends))?;
        }
        for [backend, share, why] in self.weights.iter().map(Weight::cells) {
            writeln!(f, "    to {backend}: {share} ({why})")?;
        }
        self.hashed_to.iter().try_for_each(|backend| writeln!(f, "    this client is hashed to {backend}"))?;
        self.excluded.iter().try_for_each(|Excluded { address, port, reason }| match port {
            Some(port) => writeln!(f, "    not {}: {reason}", SocketAddr::new(*address, *port)),
            None => writeln!(f, "    not {address}: {reason}"),
        })
    }
}
