//! The nftables mode: one table per family, written over netlink, in which a Service is only elements of maps.
//!
//! docs/modes.md describes the layout.

mod batch;
mod chains;
mod contents;
mod expressions;
mod ffi;
mod foreign;
mod gate;
mod kernel;
mod placement;
mod presence;
mod recover;
mod retype;
mod set_types;
mod sets;
mod split;
mod sticky_chains;
mod syntax;
mod tables;
pub mod tags;
mod text;
mod uses;

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::batch::{Batch, Part};
use self::chains::{KNOWN_LAYOUTS, Shared};
use self::contents::Contents;
pub use self::foreign::ForeignRule;
pub use self::kernel::Kernel;
use self::kernel::Outline;
pub(super) use self::kernel::is_about;
use self::placement::Placement;
pub use self::presence::Presence;
use self::recover::Affinities;
pub use self::recover::survey;
use self::set_types::Declaration;
use self::sets::{Element, Set};
use self::syntax::Chain;
pub use self::text::render;
use super::digest::Digest;
use super::{Dataplane, Reconciled};
use crate::model::{Change, Family, FrontendKey, Host, List, PortId, ServicePort};

const TABLE: &str = "fairlead";
const KUBE_PROXY: &str = "kube-proxy";
const ELEMENTS_PER_PIECE: usize = 2048;
/// The rest between read-backs for lost notifications, which a busy neighbour could otherwise make endless.
const DOUBT_PAUSE: Duration = Duration::from_millis(400);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Netlink(#[from] nfnetlink::Error),
    #[error("nftables refused {} ({family}): {source}{}", parts.first().map(Part::to_string).unwrap_or_default(), cure(source))]
    Refused { family: Family, parts: Vec<Part>, source: io::Error },
    #[error("another program wrote to the {0} table {TABLE} while it was being read")]
    Contended(Family),
    #[error("cannot start a thread: {0}; raise the pod's limit on processes")]
    Thread(io::Error),
}

fn cure(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::PermissionDenied if crate::node::in_user_namespace() => {
            "; this user namespace must own the network namespace, with CAP_NET_ADMIN, and no other program the table"
        }
        io::ErrorKind::PermissionDenied => "; run with CAP_NET_ADMIN, and check that no other program owns the table",
        io::ErrorKind::NotFound | io::ErrorKind::Unsupported => {
            "; if this persists, check for Linux 5.13 or later with nft_nat, nft_masq, nft_numgen, nft_fib, nft_ct and nft_reject"
        }
        _ => "",
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Whether the backends are listeners of the userspace relay, which only translated traffic may reach.
    pub relay: bool,
    pub counts: bool,
    /// The source ports of the edge path, if that is on.
    pub edge_ports: Option<ebpf::edge::Ports>,
}

pub struct Nftables {
    kernel: Arc<Mutex<Kernel>>,
    family: Family,
    /// Set while looking for what the kernel refuses.
    is_itemised: bool,
    needs_gate: bool,
    host: Option<Host>,
    contents: Contents,
    /// Each chain as it was last written, with the digest that its rules then read back as.
    written: HashMap<String, (Chain, Digest)>,
    last_reconcile: Instant,
}

impl Nftables {
    pub fn new(kernel: Arc<Mutex<Kernel>>, family: Family, options: Options) -> Self {
        Self {
            kernel,
            family,
            is_itemised: false,
            needs_gate: true,
            host: None,
            contents: Contents::new(options),
            written: HashMap::new(),
            last_reconcile: Instant::now(),
        }
    }

    /// The relay's listener for each list of each frontend, as the kernel has them now.
    pub fn programmed_listeners(&self) -> Result<HashMap<(FrontendKey, List), SocketAddr>, Error> {
        recover::listeners(&mut self.kernel.lock(), self.family)
    }

    /// What serves each port while no [`Presence`] is announced. An entry counts from the port's next write.
    pub fn direct_ports(&mut self) -> &mut HashMap<PortId, Arc<ServicePort>> {
        &mut self.contents.direct
    }

    /// From the next write on, these listeners are guarded like those that a port leads to.
    pub fn set_lingering(&mut self, listeners: Vec<FrontendKey>) {
        self.contents.set_lingering(listeners);
    }

    fn batch(&self) -> Batch {
        let mut batch = Batch::new(self.family, TABLE);
        (batch.counts, batch.is_itemised) = (self.contents.options.counts, self.is_itemised);
        batch
    }

    fn declaration(&self, set: Set) -> Declaration {
        Declaration::of(set, self.family, self.contents.options.counts)
    }

    /// Whether the table can be brought up to date in place, which keeps its affinity map.
    fn has_this_layout(&self, outline: &Outline) -> bool {
        let is_there = |set: Set| outline.sets.get(&set.name()).is_some_and(|it| it.works_like(self.declaration(set)));
        !outline.is_tampered
            && KNOWN_LAYOUTS.iter().any(|marker| outline.chains.contains_key(*marker))
            && outline.sets.len() == self.contents.sets().count()
            && self.contents.sets().all(is_there)
    }

    /// Deletes the elements that should not be there, adds the missing ones, and returns the frontends it deletes.
    fn diff_elements(&self, kernel: &mut Kernel, host: &Host, batch: &mut Batch) -> Result<Vec<FrontendKey>, Error> {
        // Hashes stand in for the elements, which would take ten times the memory.
        let hasher = RandomState::new();
        let mut present = HashMap::new();
        let wanted =
            |element: &Element| hasher.hash_one((element, self.contents.options.counts && element.set.counts()));
        self.contents.each_element(host, |element| _ = present.insert(wanted(&element), false));
        let mut departed = Vec::new();
        for set in Set::all().filter(|set| !set.is_dynamic()) {
            kernel.elements(self.family, set, |element, packets| {
                // A hash table that is being resized can show an element twice, so the unwanted are noted too.
                if present.insert(hasher.hash_one((&element, packets.is_some())), true).is_none() {
                    batch.delete(&element);
                    if let Set::Frontends(door) = set {
                        departed.extend(element.key.read(self.family).frontend(door));
                    }
                }
            })?;
        }
        self.contents.each_element(host, |element| {
            if !present[&wanted(&element)] {
                batch.add(&element);
            }
        });
        Ok(departed)
    }

    fn mend(
        &mut self,
        kernel: &mut Kernel,
        host: &Host,
        chains: &[Chain],
        outline: &Outline,
    ) -> Result<Reconciled, Error> {
        let (mut first, mut main, mut last) = (self.batch(), self.batch(), self.batch());
        let digest_of = kernel.rule_digests(self.family)?;
        let mut before = std::mem::take(&mut self.written);
        for chain in chains {
            let is_intact =
                |(written, digest): &(Chain, _)| written == chain && Some(*digest) == digest_of(&chain.name);
            if !outline.chains.contains_key(&chain.name) {
                if chain.hook.is_some() { &mut main } else { &mut first }.add_chain(chain);
            } else if let Some(intact) = before.remove(&chain.name).filter(is_intact) {
                self.written.insert(chain.name.clone(), intact);
            } else {
                main.replace_rules(chain);
            }
        }
        let wanted: HashSet<_> = chains.iter().map(|chain| &chain.name).collect();
        outline.chains.keys().filter(|name| !wanted.contains(name)).for_each(|name| last.delete_chain(name));
        let departed = self.diff_elements(kernel, host, &mut main)?;
        let wrote = commit_in_turn(kernel, [first, main, last])? | self.retype(kernel, host, chains, outline)?;
        Ok(Reconciled { wrote, departed })
    }

    fn replace(&self, kernel: &mut Kernel, host: &Host, chains: &[Chain], exists: bool) -> Result<Reconciled, Error> {
        let mut batch = self.batch();
        if exists {
            batch.delete_table();
        }
        batch.add_table();
        self.contents.sets().for_each(|set| batch.add_set(set));
        // A new table serves nothing until it has hooks, so it can be filled in pieces, which bounds memory.
        let in_pieces = !exists && !self.is_itemised;
        let (hooked, plain): (Vec<_>, Vec<_>) = chains.iter().partition(|chain| chain.hook.is_some());
        plain.into_iter().for_each(|chain| batch.add_chain(chain));
        // The kernel takes one piece while the next is encoded. After a failure it gets no more, and so no hooks.
        let (pieces, encoded) = std::sync::mpsc::sync_channel(0);
        std::thread::scope(|scope| {
            let write = || encoded.into_iter().try_for_each(|piece| kernel.submit(piece));
            let writer = std::thread::Builder::new().spawn_scoped(scope, write).map_err(Error::Thread)?;
            let mut count = 0;
            self.contents.each_element(host, |element| {
                batch.add(&element);
                count += 1;
                if in_pieces && count % ELEMENTS_PER_PIECE == 0 {
                    _ = pieces.send(std::mem::replace(&mut batch, self.batch()).finish());
                }
            });
            hooked.into_iter().for_each(|chain| batch.add_chain(chain));
            _ = pieces.send(batch.finish());
            drop(pieces);
            writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
        Ok(Reconciled { wrote: true, departed: Vec::new() })
    }

    /// A chain that another program has edited already is not noted, so the next reconcile writes it again.
    fn note_written(&mut self, kernel: &mut Kernel, mut chains: Vec<Chain>) -> Result<(), Error> {
        chains.retain(|chain| !self.written.contains_key(&chain.name));
        if !chains.is_empty() {
            let digest_of = kernel.rule_digests(self.family)?;
            for chain in chains {
                if let Some(digest) = digest_of(&chain.name).filter(|digest| digest.rules == chain.rules.len()) {
                    self.written.insert(chain.name.clone(), (chain, digest));
                }
            }
        }
        Ok(())
    }
}

/// New chains go first and unused ones last, each in a commit of their own. A packet reads its rules from the
/// generation in which it started but its elements from the current one, and must never be led to an empty chain.
fn commit_in_turn(kernel: &mut Kernel, batches: [Batch; 3]) -> Result<bool, Error> {
    batches.into_iter().try_fold(false, |wrote, batch| Ok(kernel.commit(batch)? | wrote))
}

impl Dataplane for Nftables {
    fn reconcile(&mut self, host: &Host, ports: &[Arc<ServicePort>]) -> Result<Reconciled, super::Error> {
        let kernel = &mut *self.kernel.lock_arc();
        if self.host.is_none() {
            self.contents.has_sticky_chains =
                crate::node::in_user_namespace() && kernel.forbids_writing_packets(self.family);
        }
        let outline = kernel.outline(self.family, TABLE)?;
        // Otherwise a kube-proxy that is starting may have removed the gate, which is for the take-over to judge.
        self.needs_gate |= outline.is_none();
        let usable = outline.as_ref().filter(|outline| self.has_this_layout(outline));
        let left = match usable {
            Some(_) if self.host.is_none() => Affinities::read(kernel, self.family)?,
            _ => Affinities::default(),
        };
        self.contents.place_all(ports, &left);
        self.host = Some(host.clone());

        let chains = self.contents.chains(host);
        // A hook cannot be changed in place.
        let hooks_agree = |outline: &&Outline| {
            let hook = |chain: &Chain| chain.hook.map(|hook| (hook.point as u32, hook.priority));
            chains.iter().all(|chain| outline.chains.get(&chain.name).is_none_or(|found| *found == hook(chain)))
        };
        let mut reconciled = match usable.filter(hooks_agree) {
            Some(outline) => self.mend(kernel, host, &chains, outline)?,
            None => {
                self.written.clear();
                self.replace(kernel, host, &chains, outline.is_some())?
            }
        };
        self.note_written(kernel, chains)?;
        if self.needs_gate {
            reconciled.wrote |= kernel.ensure_gate(self.family)?;
            self.needs_gate = false;
        }
        self.last_reconcile = Instant::now();
        Ok(reconciled)
    }

    fn update(&mut self, changes: &[Change]) -> Result<(), super::Error> {
        let (mut first, mut main, mut last) = (self.batch(), self.batch(), self.batch());
        let (added, removed) = self.contents.change(changes, &mut main);
        let added: Vec<_> =
            self.host.iter().flat_map(|host| added.iter().map(|it| it.chain(host, self.contents.options))).collect();
        added.iter().for_each(|chain| first.add_chain(chain));
        for name in removed.iter().map(Shared::name) {
            last.delete_chain(&name);
            self.written.remove(&name);
        }

        let kernel = &mut *self.kernel.lock_arc();
        commit_in_turn(kernel, [first, main, last])?;
        Ok(self.note_written(kernel, added)?)
    }

    fn needs_reconcile(&mut self, thorough: bool) -> bool {
        let mut kernel = self.kernel.lock();
        kernel.was_touched(self.family, thorough)
            && (thorough || self.last_reconcile.elapsed() >= DOUBT_PAUSE || kernel.was_surely_touched(self.family))
    }

    fn slots(&mut self, port: &PortId, list: crate::model::List) -> Vec<std::net::SocketAddr> {
        self.contents.placements.get(port).into_iter().flat_map(|it| it.in_slots(list)).collect()
    }

    fn culprits(&mut self, _: &[Arc<ServicePort>]) -> Vec<PortId> {
        let Some(host) = self.host.clone() else { return Vec::new() };
        let ports: Vec<_> = self.contents.placements.values().map(|placement| placement.given().clone()).collect();
        self.is_itemised = true;
        let result = self.reconcile(&host, &ports);
        self.is_itemised = false;
        let Err(super::Error::Nftables(Error::Refused { parts, source, .. })) = result else { return Vec::new() };
        // These pass, and are no Service's fault.
        if matches!(
            source.kind(),
            io::ErrorKind::OutOfMemory | io::ErrorKind::AlreadyExists | io::ErrorKind::ResourceBusy
        ) {
            return Vec::new();
        }

        let (mut chains, mut elements) = (HashSet::new(), HashSet::new());
        for part in parts {
            match part {
                Part::Chain(name) => _ = chains.insert(name),
                Part::Elements(_, only) => elements.extend(only.map(|element| *element)),
                // Everything after a table or a set that is refused fails with it.
                Part::Other(_) => return Vec::new(),
            }
        }
        let is_culprit = |placement: &&Placement| {
            let mut found = !chains.is_empty() && placement.chains().any(|chain| chains.contains(&chain.name()));
            placement.elements(self.contents.options, &mut |element| found |= elements.contains(&element));
            found
        };
        self.contents.placements.values().filter(is_culprit).map(|placement| placement.port.id.clone()).collect()
    }
}
