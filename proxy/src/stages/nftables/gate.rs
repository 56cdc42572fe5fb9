//! Lets Services go before other programs' nat rules, but never before a kube-proxy that comes back.
//!
//! Fairlead's table translates at two priorities, one on each side of everybody else's -100. The earlier hook acts only
//! on a packet that carries a token, which the gate puts on. The gate lies in kube-proxy's own table, under names
//! that kube-proxy takes for stale chains of its own, so from 1.29 on its start removes the gate.

use model::Family;

use super::batch::Batch;
use super::syntax::Statement::{ClearPriority, PriorityIs, SetPriority};
use super::syntax::{Chain, HookPoint, Rule};
use super::{Error, KUBE_PROXY, Kernel};

/// Bits of the packet's priority, as the mark's belong to others. The edge path's tags and the usual traffic classes
/// leave them clear. A packet that has some of them already gets no token, and is translated by the later hook.
pub(super) const TOKEN: u32 = 0x05e0_0000;
const PRIORITY: i32 = -102;
/// kube-proxy's nftables mode removes unknown chains only if they have a slash in their name.
const NAMES: [(&str, HookPoint); 2] =
    [("fairlead/gate-prerouting", HookPoint::Prerouting), ("fairlead/gate-output", HookPoint::Output)];
/// Calico's `nftablesMode: Auto` takes any chain in kube-proxy's IPv4 table to mean that Services use nftables.
pub(super) const MARKER: &str = "served-by-fairlead";
const STAND_IN: &str = "fairlead-gate";

pub(super) fn chains() -> [Chain; 2] {
    let rule = || vec![PriorityIs(TOKEN, 0), SetPriority(TOKEN)];
    NAMES.map(|(name, point)| Chain::hooked(name, true, point, PRIORITY, vec![rule()]))
}

/// The start of a rule that goes on only with the token, and takes it off.
pub(super) fn take_token() -> Rule {
    vec![PriorityIs(TOKEN, TOKEN), ClearPriority(TOKEN)]
}

/// Whether a chain in kube-proxy's table is Fairlead's.
pub(super) fn is_ours(chain: &str) -> bool {
    chain == MARKER || NAMES.iter().any(|(name, _)| *name == chain)
}

pub(super) fn add_to(batch: &mut Batch) {
    batch.add_table();
    chains().iter().for_each(|chain| batch.add_chain(chain));
    add_marker_to(batch);
}

pub(super) fn add_marker_to(batch: &mut Batch) {
    if batch.family == Family::V4 {
        batch.add_table();
        batch.add_chain(&Chain::plain(MARKER, Vec::new()));
    }
}

impl Kernel {
    pub fn has_gate(&mut self, family: Family) -> bool {
        self.is_awake(family, KUBE_PROXY)
            && NAMES.iter().all(|(name, _)| {
                matches!(self.rules(family, KUBE_PROXY, Some(name)).as_deref(), Ok([only]) if only.is_signed)
            })
    }

    /// Returns whether it was missing.
    pub fn ensure_gate(&mut self, family: Family) -> Result<bool, Error> {
        if self.has_gate(family) {
            return Ok(false);
        }
        self.remove_gate(family)?;
        let mut batch = Batch::new(family, KUBE_PROXY);
        add_to(&mut batch);
        self.commit(batch)
    }

    pub fn remove_gate(&mut self, family: Family) -> Result<(), Error> {
        let mut batch = Batch::new(family, KUBE_PROXY);
        for name in NAMES.map(|(name, _)| name) {
            if self.has_chain(family, KUBE_PROXY, name) {
                batch.delete_chain(name);
            }
        }
        self.commit(batch).map(drop)
    }

    pub fn lacks_marker(&mut self, family: Family) -> bool {
        family == Family::V4 && !self.has_chain(family, KUBE_PROXY, MARKER)
    }

    pub fn ensure_marker(&mut self, family: Family) -> Result<(), Error> {
        let mut batch = Batch::new(family, KUBE_PROXY);
        add_marker_to(&mut batch);
        self.commit(batch).map(drop)
    }

    /// Adds a gate that ends with this socket, and so cannot outlive the agent.
    pub fn add_stand_in_gate(&mut self, family: Family) -> Result<(), Error> {
        let mut batch = Batch::new(family, STAND_IN);
        batch.add_owned_table();
        chains().iter().for_each(|chain| batch.add_chain(chain));
        self.commit(batch).map(drop)
    }

    pub fn remove_stand_in_gate(&mut self, family: Family) -> Result<(), Error> {
        let mut batch = Batch::new(family, STAND_IN);
        batch.delete_table();
        self.commit(batch).map(drop)
    }
}
