//! How a frontend serves clients from outside by direct return.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::table;

const MAX_NODES_SHOWN: usize = 32;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DirectReturn {
    /// New flows go by NAT, and only connections that began direct are still passed on.
    pub draining: bool,
    /// Those that have an endpoint, ready or not.
    pub nodes: Vec<BackendNode>,
    /// The node that the client which was named is hashed to.
    pub hashed_to: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct BackendNode {
    pub name: String,
    /// Of new flows.
    pub percent: f64,
    pub path: NodePath,
    /// Why it is reached by NAT.
    pub cause: Option<String>,
    /// Those that get new flows.
    pub backends: Vec<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum NodePath {
    Here,
    Tunnel,
    Nat,
    /// Its first probes are on their way.
    Unknown,
}

impl DirectReturn {
    /// Whether the way to the backend is another node's business.
    pub fn hands_over(&self, backend: SocketAddr) -> bool {
        !self.draining && self.nodes.iter().any(|it| it.path == NodePath::Tunnel && it.backends.contains(&backend))
    }
}

impl fmt::Display for DirectReturn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.draining {
            return writeln!(f, "  direct return: draining; only connections that began with it still use the tunnel");
        }
        writeln!(f, "  direct return, for clients from outside:")?;
        for BackendNode { name, percent, path, cause, .. } in self.nodes.iter().take(MAX_NODES_SHOWN) {
            let path = match path {
                NodePath::Here => "on this node".into(),
                NodePath::Tunnel => "through the tunnel".into(),
                NodePath::Nat => format!("BY NAT, as the node {}", cause.as_deref().unwrap_or_default()),
                NodePath::Unknown => "until it has answered a probe".into(),
            };
            writeln!(
                f,
                "    {}: {percent:.1} %, {path}",
                table::plain(if name.is_empty() { "no node" } else { name })
            )?;
        }
        if let Some(more @ 1..) = self.nodes.len().checked_sub(MAX_NODES_SHOWN) {
            writeln!(f, "    and {more} more, which -o json lists")?;
        }
        self.hashed_to.iter().try_for_each(|node| writeln!(f, "    this client is hashed to {}", table::plain(node)))
    }
}
