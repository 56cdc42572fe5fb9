//! Declares sets anew whose keys have types that an old `nft` cannot list. The first layout has such sets, and so does
//! a table that was loaded from a listing. A change of `--service-metrics` is made the same way.

use model::Table;

use super::contents::Contents;
use super::kernel::Outline;
use super::set_types::Declaration;
use super::sets::{Set, SetNames};
use super::syntax::{Chain, Statement};
use super::{Error, Kernel, Nftables};

impl Nftables {
    /// The kernel must hold `contents`. Returns whether anything was written.
    pub(super) fn retype(
        &self,
        kernel: &mut Kernel,
        contents: &Contents,
        table: &Table,
        outline: &Outline,
    ) -> Result<bool, Error> {
        let wanted = |set| Declaration::of(set, self.family, self.options.counts);
        let is_mistyped = |set: &Set| outline.sets.get(&set.name()).is_some_and(|found| *found != wanted(*set));
        let (dynamic, planned): (Vec<_>, Vec<_>) = contents.sets().filter(is_mistyped).partition(|it| it.is_dynamic());
        let mut wrote = false;
        // A client that is new while a dynamic set is copied is forgotten, so that takes commits of its own.
        for sets in [planned, dynamic].into_iter().filter(|sets| !sets.is_empty()) {
            // A packet on its way would find a set empty that went in the same commit as the rules which name it.
            let mut switch = |sets, to_stand_ins| self.switch(kernel, contents, table, sets, to_stand_ins);
            let has_stand_ins = switch(&sets, true)?;
            if !has_stand_ins || !switch(&sets, false)? {
                tracing::warn!(family = %self.family, "an old nft cannot list the table; raise net.core.wmem_max and restart");
                if !has_stand_ins {
                    continue;
                }
                // Later writes go to the sets themselves. The kernel deletes no stand-in that a rule still names.
                switch(&[], false)?;
            }
            let mut batch = contents.batch();
            sets.iter().for_each(|set| batch.delete_set_at_the_end(&SetNames::stand_in(*set)));
            wrote |= kernel.commit(batch)?;
        }
        Ok(wrote)
    }

    /// Makes `sets` or their stand-ins, and has all rules name those. Returns whether that fitted in one commit.
    fn switch(
        &self,
        kernel: &mut Kernel,
        contents: &Contents,
        table: &Table,
        sets: &[Set],
        to_stand_ins: bool,
    ) -> Result<bool, Error> {
        let (mut batch, mut afterwards) = (contents.batch(), contents.batch());
        if to_stand_ins {
            (batch.names, afterwards.names) = (SetNames(sets.into()), SetNames(sets.into()));
        }
        batch.flush_table();
        // During the commit an update does not find the copied element, and would add a second with the same key.
        let must_wait = |chain: &Chain| match chain.rules.concat().as_slice() {
            [Statement::Update(key, ..)] => sets.contains(&key.1),
            _ => false,
        };
        for chain in &contents.chains() {
            if must_wait(chain) { &mut afterwards } else { &mut batch }.append_rules(chain);
        }
        for &set in sets {
            if !to_stand_ins {
                batch.delete_set(set);
            }
            batch.add_set(set);
        }
        contents.each_element(table.ports(), |element| {
            if sets.contains(&element.set) {
                batch.add(&element);
            }
        });
        for &set in sets.iter().filter(|set| set.is_dynamic()) {
            kernel.dump_set(self.family, set, |element, _| batch.add(&element))?;
        }
        let is_done = kernel.commit_whole(batch)?;
        if is_done {
            kernel.commit(afterwards)?;
        }
        Ok(is_done)
    }
}
