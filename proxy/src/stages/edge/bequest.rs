//! Hands the flows of an earlier agent's edge path to conntrack, so that they outlive its removal.

use std::path::Path;
use std::time::Duration;

use conntrack::{Successor, Table, Translation};
use ebpf::edge::{Entry, Kind, Phase, each_pinned_flow};
use tracing::info;

use super::expiry::Timeouts;
use crate::node;

const MOST_FILL: f64 = 0.75;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}; the pod needs CAP_BPF for it, which the chart gives while ebpf.edgeDevices is set")]
    Unreadable(#[from] ebpf::Error),
    #[error(transparent)]
    Conntrack(#[from] conntrack::Error),
    #[error("conntrack has no room for {0} of them, or has them already; see nf_conntrack_max")]
    Refused(usize),
}

/// Blocks until the edge path takes no more flows. Call it only with the node's lock.
pub fn hand_flows_to_conntrack(pin_root: &Path) -> Result<(), Error> {
    let (mut table, timeouts, mut kept, mut lost) = (Table::open()?, Timeouts::of_conntrack(), 0, 0);
    // The edge path's table may be the larger, and a full conntrack would drop the node's new connections.
    let room = node::conntrack_room(MOST_FILL).unwrap_or(usize::MAX);
    each_pinned_flow(pin_root, |entry| match translation(entry, &timeouts) {
        Some(translation) if kept < room && table.add(&Successor::of(&translation)) => kept += 1,
        Some(_) => lost += 1,
        None => {}
    })?;
    if kept > 0 {
        info!(flows = kept, "conntrack carries the edge path's flows from now on");
    }
    if lost == 0 { Ok(()) } else { Err(Error::Refused(lost)) }
}

/// A flow that nobody has answered starts afresh by itself.
fn translation(entry: &Entry, timeouts: &Timeouts) -> Option<Translation> {
    let Kind::Flow { destination, source, backend } = entry.kind() else { return None };
    matches!(entry.phase(), Phase::Answered | Phase::Established | Phase::HalfClosed).then(|| Translation {
        protocol: entry.protocol(),
        client: entry.sender(),
        destination,
        seen_client: source,
        server: backend,
        // The other direction may be the busy one, and needs a moment to show it.
        timeout: timeouts.of_phase(entry).saturating_sub(entry.idle()).max(Duration::from_secs(10)),
    })
}
