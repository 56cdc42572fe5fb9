//! Whole tables: kube-proxy's, and Fairlead's own when another mode takes over.

use model::Family;

use super::batch::Batch;
use super::{Error, KUBE_PROXY, Kernel, TABLE, gate};

impl Kernel {
    pub fn has_own_table(&mut self, family: Family) -> Result<bool, Error> {
        Ok(self.outline(family, TABLE)?.is_some())
    }

    pub fn has_kube_proxy_rules(&mut self, family: Family) -> Result<bool, Error> {
        Ok(self.chain_names(family, KUBE_PROXY)?.iter().any(|name| !gate::is_ours(name)))
    }

    /// Removes Fairlead's table and its gate, and returns whether there was a table.
    pub fn remove_own_table(&mut self, family: Family) -> Result<bool, Error> {
        let (mut own, mut shared) = (Batch::new(family, TABLE), Batch::new(family, KUBE_PROXY));
        if self.has_kube_proxy_rules(family)? {
            self.remove_gate(family)?;
            if self.has_chain(family, KUBE_PROXY, gate::MARKER) {
                shared.delete_chain(gate::MARKER);
            }
        } else if self.is_awake(family, KUBE_PROXY) {
            shared.delete_table();
        }
        if self.has_own_table(family)? {
            own.delete_table();
        }
        self.commit(shared)?;
        self.commit(own)
    }

    /// Returns whether there were any. The gate stays as it is.
    pub fn remove_kube_proxy_rules(&mut self, family: Family) -> Result<bool, Error> {
        if !self.has_kube_proxy_rules(family)? {
            return Ok(false);
        }
        let mut batch = Batch::new(family, KUBE_PROXY);
        batch.delete_table();
        if self.has_gate(family) {
            gate::add_to(&mut batch);
        } else if self.has_chain(family, TABLE, "services") {
            gate::add_marker_to(&mut batch);
        }
        self.commit(batch)
    }
}
