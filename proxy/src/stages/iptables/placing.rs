//! Puts missing hooks in their places, and takes out doubled ones.

use std::collections::HashMap;

use super::chain::Table;
use super::hooks::{self, Hook};
use super::listing::text_of;
use super::saved::Saved;
use super::writes::Effect;
use super::{Commands, Error, Iptables, Variant};
use crate::stages::nftables::Kernel;

/// A hook, and the number that it is to have in its chain.
pub(super) type Insertion = (&'static Hook, usize);

/// `script`, which also makes the insertions.
pub(super) fn with_hooks(script: &str, insertions: &[Insertion]) -> String {
    let line = |(hook, number): &Insertion| match number {
        1 => format!("-I {} {}\n", hook.chain, hook.rule()),
        _ => format!("-I {} {number} {}\n", hook.chain, hook.rule()),
    };
    format!("{}{}COMMIT\n", script.trim_end_matches("COMMIT\n"), String::from_iter(insertions.iter().map(line)))
}

/// Whether a proxy serves the node from nftables or from the other variant, and so without accepts in this one.
pub(super) async fn is_served_from_elsewhere(Commands { family, variant }: Commands) -> bool {
    let other = Commands { family, variant: if variant == Variant::Nft { Variant::Legacy } else { Variant::Nft } };
    let in_nftables = move || {
        Kernel::open()
            .is_ok_and(|mut it| ["kube-proxy", "fairlead"].iter().any(|table| it.has_chain(family, table, "services")))
    };
    crate::off_thread(in_nftables).await
        || other.has_chain("nat", "KUBE-SERVICES").await
        || other.has_chain("nat", "FL-SERVICES").await
}

impl Iptables {
    pub(super) fn learn_places(&mut self, table: Table, saved: &Saved) {
        hooks::of(table).for_each(|hook| self.places.learn(hook, saved.built_in(hook.chain)));
    }

    /// After another program has changed a built-in chain of the nft variant. A chain that cannot be read keeps its last places.
    pub(super) fn learn_places_afresh(&mut self) {
        self.kernel = self.kernel.take().or_else(|| Kernel::open().ok());
        let Some(kernel) = &mut self.kernel else { return };
        for hook in &hooks::HOOKS {
            if let Ok(rules) = kernel.rules(self.commands.family, hook.table.name(), Some(hook.chain)) {
                self.places.learn(hook, &Vec::from_iter(rules.iter().map(text_of)));
            }
        }
    }

    /// For the hooks that `saved` lacks. A rule's number goes stale, so the chains are read once more.
    pub(super) fn insertions(
        &mut self,
        table: Table,
        saved: &Saved,
        others_were_first: bool,
    ) -> Result<Vec<Insertion>, Error> {
        let (mut insertions, mut chains) = (Vec::new(), HashMap::new());
        for hook in hooks::of(table).filter(|hook| hook.count_in(saved.built_in(hook.chain)) == 0) {
            if !chains.contains_key(hook.chain) && !saved.built_in(hook.chain).is_empty() {
                chains.insert(hook.chain, self.runtime.block_on(self.commands.built_in(table, hook.chain))?);
            }
            let rules = chains.entry(hook.chain).or_default();
            let index = self.places.index(hook, rules, others_were_first);
            rules.insert(index, hook.rule());
            insertions.push((hook, index + 1));
        }
        insertions.iter().for_each(|(hook, _)| self.places.learn(hook, &chains[hook.chain]));
        Ok(insertions)
    }

    pub(super) fn insert(&mut self, (hook, number): Insertion) -> Result<(), Error> {
        let change = || self.runtime.block_on(self.commands.hook(hook, Some(number))).map(|()| 0);
        // The crate does not say which process wrote, as a small commit must.
        self.writes.own(self.commands.family, Effect { table: hook.table, growth: 1, is_large: true }, change)
    }

    /// The last of each stays. Returns whether there were any others.
    pub(super) fn delete_doubles(&mut self, table: Table, saved: &Saved) -> Result<bool, Error> {
        let doubles =
            hooks::of(table).flat_map(|hook| (1..hook.count_in(saved.built_in(hook.chain))).map(move |_| hook));
        let doubles = Vec::from_iter(doubles);
        for &hook in &doubles {
            let change = || self.runtime.block_on(self.commands.hook(hook, None)).map(|()| 0);
            self.writes.own(self.commands.family, Effect { table, growth: -1, is_large: true }, change)?;
        }
        Ok(!doubles.is_empty())
    }
}
