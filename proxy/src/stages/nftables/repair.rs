//! Writes what a read-back has found to differ, and finds the ports whose rules the kernel refuses.

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::sync::Arc;

use model::{Change, PortId, ServicePort, Table};

use super::batch::{Batch, Part};
use super::contents::Contents;
use super::direct::DirectSet;
use super::edits::{Edits, Journal};
use super::keys::KeyForm;
use super::read_back::{Differences, Found};
use super::sets::{Element, Set, SetNames};
use super::{Error, Kernel, Nftables, TABLE, sources};
use crate::stages::Repair;

const ELEMENTS_PER_PIECE: usize = 2048;

impl Nftables {
    /// `journal` has what was written while the kernel was read.
    pub(super) fn mend(
        &mut self,
        kernel: &mut Kernel,
        contents: &Contents,
        table: &Table,
        found: &Differences,
        journal: &Journal,
    ) -> Result<Repair, Error> {
        let mut edits = Edits::new(contents);
        self.edit(kernel, contents, found, &mut edits)?;
        let wrote = edits.commit(kernel)? | self.retype(kernel, contents, table, &found.outline)?;
        // A crawl sees only what packets can reach, and a write can make a dump pass over an element.
        let may_hide = |set: &Set| found.undumped.contains(set) || journal.growth.contains_key(set);
        let is_overfull = |set: &Set| match kernel.set_size(self.family, &set.name()) {
            Some(size) => {
                let expected = found.sizes.get(set).copied().unwrap_or(0);
                Some(size) != expected.checked_add_signed(journal.growth.get(set).copied().unwrap_or(0))
            }
            // Where the kernel does not count, only a write that was seen gives cause to look for more.
            None => self.was_touched || (self.overfull.contains(set) && found.undumped.contains(set)),
        };
        self.overfull = contents.sets().filter(may_hide).filter(is_overfull).collect();
        Ok(Repair {
            wrote,
            departed: found.departed(&contents.host),
            damage: found.describe(&contents.host),
            writer: None,
        })
    }

    fn edit(
        &self,
        kernel: &mut Kernel,
        contents: &Contents,
        found: &Differences,
        edits: &mut Edits,
    ) -> Result<(), Error> {
        let (family, outline) = (self.family, &found.outline);
        let wanted = if found.chains.is_empty() { Vec::new() } else { contents.chains() };
        let (wanted, mut scratch) =
            (HashMap::<_, _>::from_iter(wanted.iter().map(|it| (&it.name, it))), contents.batch());
        // The findings may be older than a write, so whatever they say against a chain or a set is asked again.
        for name in &found.chains {
            match (wanted.get(name), kernel.has_chain(family, TABLE, name)) {
                (None, true) => edits.delete_chain(name),
                (Some(chain), false) => edits.add_chain(chain),
                (Some(chain), true) if kernel.signatures(family, name)? != scratch.signatures(chain) => {
                    edits.replace_chain(chain);
                }
                _ => {}
            }
        }
        let is_missing = |set: &Set| !outline.sets.contains_key(&set.name()) && !kernel.has_set(family, &set.name());
        contents.sets().filter(is_missing).for_each(|set| edits.add_set(set));
        let switched_off = DirectSet::all().filter(|_| self.options.direct.is_none()).map(Set::name);
        let stand_ins = Set::all().chain(Set::optional()).map(SetNames::stand_in);
        let unused = sources::former_sets().into_iter().chain(switched_off).chain(stand_ins);
        unused.filter(|name| outline.sets.contains_key(name)).for_each(|name| edits.delete_set(&name));
        let ranges = HashSet::<_>::from_iter(found.missing.iter().filter(|it| it.set == Set::AllowedSources));
        let at_address = |element: &&Element| element.set.frontends() == Some(KeyForm::Address);
        let homes = HashMap::<_, _>::from_iter(found.missing.iter().filter(at_address).map(|it| (it.key, it.set)));
        for element in found.unwanted.iter().map(|(set, key)| Element::member(*set, *key)) {
            match homes.get(&element.key).filter(|_| at_address(&&element)) {
                Some(home) if *home != element.set => edits.delete_last(&element),
                _ if ranges.contains(&element) => edits.make_room_for(&element),
                _ => edits.delete(&element),
            }
        }
        found.missing.iter().for_each(|element| edits.add(element));
        Ok(())
    }

    pub(super) fn replace(
        &mut self,
        kernel: &mut Kernel,
        contents: &Contents,
        table: &Table,
        exists: bool,
    ) -> Result<Repair, Error> {
        self.overfull.clear();
        // The kernel takes one piece while the next is encoded. After a failure it gets no more, and so no hooks.
        let (pieces, encoded) = std::sync::mpsc::sync_channel(0);
        std::thread::scope(|scope| {
            let write = || encoded.into_iter().try_for_each(|piece| kernel.submit(piece));
            let writer = std::thread::Builder::new().spawn_scoped(scope, write).map_err(Error::Thread)?;
            let mut batch = contents.batch();
            // A new table serves nothing until it has hooks, so it can be filled in pieces, which bounds memory.
            fill(&mut batch, contents, table, exists, |batch| {
                if !exists {
                    _ = pieces.send(std::mem::replace(batch, contents.batch()).finish());
                }
            });
            _ = pieces.send(batch.finish());
            drop(pieces);
            writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
        let damage = format!("the table {TABLE} was {}", if exists { "altered beyond mending" } else { "gone" });
        Ok(Repair { wrote: true, damage: vec![damage], ..Repair::default() })
    }

    /// After the repair of `found` has failed.
    pub(super) fn culprits_of_repair(
        &self,
        contents: &Contents,
        table: &Table,
        found: &Found,
    ) -> Option<HashSet<PortId>> {
        let (kernel, mut edits) = (&mut *self.kernel.lock(), Edits::for_trial(contents));
        match found {
            // The first of its commits may have gone through.
            Found::Usable(found) => self.edit(kernel, contents, found, &mut edits).ok()?,
            _ => fill(&mut edits.batches[0], contents, table, kernel.has_own_table(self.family).ok()?, |_| {}),
        }
        blame(kernel, contents, edits, table.ports())
    }

    /// For ports that are left out.
    pub(super) fn culprits_among(
        &self,
        contents: &mut Contents,
        table: &Table,
        ports: &[Arc<ServicePort>],
    ) -> HashSet<PortId> {
        let mut changes = Vec::from_iter(ports.iter().cloned().map(Change::addition));
        let mut edits = Edits::for_trial(contents);
        contents.change(&changes, &table.relay, &mut edits);
        let culprits = blame(&mut self.kernel.lock(), contents, edits, ports.iter());
        changes.iter_mut().for_each(|change| std::mem::swap(&mut change.old, &mut change.new));
        contents.change(&changes, &table.relay, &mut Edits::new(contents));
        culprits.unwrap_or_else(|| ports.iter().map(|port| port.id.clone()).collect())
    }
}

/// Puts a whole new table in `batch`, and calls `piece_is_full` now and then.
fn fill(
    batch: &mut Batch,
    contents: &Contents,
    table: &Table,
    exists: bool,
    mut piece_is_full: impl FnMut(&mut Batch),
) {
    if exists {
        batch.delete_table();
    }
    batch.add_table();
    contents.sets().for_each(|set| batch.add_set(set));
    let (hooked, plain): (Vec<_>, Vec<_>) = contents.chains().into_iter().partition(|chain| chain.hook.is_some());
    plain.iter().for_each(|chain| batch.add_chain(chain));
    let mut count = 0;
    contents.each_element(table.ports(), |element| {
        batch.add(&element);
        count += 1;
        if count % ELEMENTS_PER_PIECE == 0 {
            piece_is_full(batch);
        }
    });
    hooked.iter().for_each(|chain| batch.add_chain(chain));
}

/// `None` if the trial says nothing of any port.
fn blame<'a>(
    kernel: &mut Kernel,
    contents: &Contents,
    mut trial: Edits,
    ports: impl Iterator<Item = &'a Arc<ServicePort>>,
) -> Option<HashSet<PortId>> {
    let (mut chains, mut elements) = (HashSet::new(), HashSet::new());
    for (part, error) in kernel.try_out(trial.batches.pop()?).ok()? {
        match part {
            // These pass, and are no Service's fault.
            _ if matches!(
                error.kind(),
                ErrorKind::OutOfMemory | ErrorKind::AlreadyExists | ErrorKind::ResourceBusy
            ) =>
            {
                return None;
            }
            Part::Chain(name) => _ = chains.insert(name),
            Part::Elements(_, only) => elements.extend(only.map(|element| *element)),
            // The chains that name it are refused too.
            Part::Set(Set::Budgets(..)) => {}
            // Everything after a table or a set that is refused fails with it.
            Part::Set(_) | Part::Other(_) => return None,
        }
    }
    Some(ports.filter(|port| contents.needs_any(port, &chains, &elements)).map(|port| port.id.clone()).collect())
}
