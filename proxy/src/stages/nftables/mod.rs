//! The nftables mode: one table per family, written over netlink, in which a Service is only elements of maps.
//!
//! docs/modes.md describes the layout.

mod batch;
mod chains;
mod contents;
mod crawl;
mod direct;
mod draw;
mod edits;
mod elements;
mod entry;
mod expressions;
mod ffi;
mod foreign;
mod gate;
mod kernel;
mod keys;
mod pings;
mod placement;
mod plain;
mod presence;
mod ranges;
mod read_back;
mod repair;
mod retype;
mod set_types;
mod sets;
mod sources;
mod split;
mod sticky_chains;
mod survey;
mod syntax;
mod tables;
pub mod tags;
mod text;
mod trace;
mod trials;

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use model::{Change, Family, Feature, PortId, ServicePort, Table};
use parking_lot::Mutex;

use self::contents::Contents;
use self::direct::DirectSet;
pub use self::direct::{Answer, DirectOptions, TunnelTable, UNTRACKED};
use self::edits::{Edits, Journal};
pub use self::foreign::ForeignRule;
pub use self::kernel::Kernel;
pub(super) use self::kernel::is_about;
pub use self::presence::Presence;
use self::read_back::{Findings, Found, Snapshot};
use self::sets::Set;
pub use self::survey::{relay_listeners, survey};
pub use self::text::render;
pub use self::trace::{Sighting, Traced, Tracer};
pub use self::trials::{ModuleCheck, WITH_STICKY_CHAINS};
use super::{Drift, Purpose, ReadBack, Repair, Rules, Stage, Support};
use crate::config::{Config, Mode};

const TABLE: &str = "fairlead";
const KUBE_PROXY: &str = "kube-proxy";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Netlink(#[from] nfnetlink::Error),
    #[error("nftables refused {part} ({family}): {source}{}", cure(source))]
    Refused { family: Family, part: String, source: io::Error },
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

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Whether the backends are listeners of the userspace relay, which only translated traffic may reach.
    pub relay: bool,
    pub counts: bool,
    /// The source ports of the edge path, if that is on.
    pub edge_ports: Option<ebpf::edge::Ports>,
    /// Whether the kernel forbids the rules by which all ports share one affinity map.
    pub has_sticky_chains: bool,
    pub direct: Option<DirectOptions>,
}

impl Options {
    /// What follows from the configuration alone.
    pub fn of(config: &Config) -> Self {
        let direct = config.settings.tunnel_port.ok().map(|_| DirectOptions::default());
        Self { relay: config.mode == Mode::Userspace, counts: config.service_metrics, direct, ..Self::default() }
    }

    /// Those that the table always has.
    fn sets(self) -> impl Iterator<Item = Set> {
        Set::all()
            .chain(self.has_sticky_chains.then_some(Set::Clients))
            .chain(DirectSet::all().filter(move |_| self.direct.is_some()))
    }
}

pub struct Nftables {
    family: Family,
    options: Options,
    kernel: Arc<Mutex<Kernel>>,
    /// For the next read-back. Closing a netfilter socket makes every writer wait.
    reader: Arc<Mutex<Option<Kernel>>>,
    /// `None` before the first repair.
    contents: Option<Contents>,
    needs_gate: bool,
    /// Kept while an audit is under way.
    journal: Option<Journal>,
    /// What the last repair set out from, if it failed.
    unrepaired: Option<Found>,
    /// Whether another program had surely written to the table when the last read-back began.
    was_touched: bool,
    /// As in [`Snapshot`].
    overfull: Vec<Set>,
    stop: Arc<AtomicBool>,
}

impl Nftables {
    pub fn new(kernel: Arc<Mutex<Kernel>>, family: Family, options: Options) -> Self {
        Self {
            family,
            options,
            kernel,
            reader: Arc::default(),
            contents: None,
            needs_gate: true,
            journal: None,
            unrepaired: None,
            was_touched: false,
            overfull: Vec::new(),
            stop: Arc::default(),
        }
    }
}

impl Stage for Nftables {
    fn support(&self, feature: Feature) -> Support {
        Support::of_rules(feature)
    }

    fn write(&mut self, table: &Table, changes: &[Change]) -> Result<(), super::Error> {
        let Some(contents) = &mut self.contents else { return Ok(()) };
        let mut edits = Edits { journal: self.journal.take(), ..Edits::new(contents) };
        if contents.host != table.host {
            contents.set_host(&table.host, &mut edits);
        }
        contents.set_nodes(&table.nodes, &mut edits);
        contents.change(changes, &table.relay, &mut edits);
        self.journal = edits.journal.take();
        Ok(edits.commit(&mut self.kernel.lock()).map(drop)?)
    }

    fn look(&mut self, _: &Table, thorough: bool) -> Drift {
        let drift = self.kernel.lock().monitor.as_mut().map_or(Drift::None, |it| it.drift(self.family, thorough));
        if drift == Drift::Damaged {
            self.stop.store(true, Ordering::Relaxed);
        }
        let is_dump_due = !self.overfull.is_empty() && self.journal.is_none();
        drift.max(if is_dump_due { Drift::Suspected } else { Drift::None })
    }
}

impl Rules for Nftables {
    fn read_back(&mut self, table: &Table, purpose: Purpose) -> ReadBack {
        self.was_touched = self.look(table, false) == Drift::Damaged;
        let kernel = &mut *self.kernel.lock();
        kernel.monitor.iter_mut().for_each(|monitor| monitor.comparing(self.family));
        std::mem::take(&mut self.stop).store(true, Ordering::Relaxed);
        (self.journal, self.unrepaired) = ((purpose == Purpose::Audit).then(Journal::default), None);
        // What packets can reach is put right first.
        let has_time = purpose == Purpose::Audit && !self.was_touched;
        let snapshot = Snapshot {
            options: self.options,
            host: table.host.clone(),
            relay: table.relay.clone(),
            nodes: table.nodes.clone(),
            ports: table.ports().cloned().collect(),
            stickies: self.contents.as_ref().map(|contents| contents.stickies.clone()),
            overfull: if has_time { self.overfull.clone() } else { Vec::new() },
            stop: self.stop.clone(),
        };
        let reader = self.reader.clone();
        Box::new(move || {
            let spare = reader.lock().take();
            let mut kernel = spare.map_or_else(Kernel::open, Ok)?;
            // After a failure the socket may hold the rest of an answer, so it is not put back.
            let findings = snapshot.compare(&mut kernel)?;
            *reader.lock() = Some(kernel);
            Ok(Box::new(findings))
        })
    }

    fn repair(&mut self, table: &Table, findings: super::Findings) -> Result<Repair, super::Error> {
        let Findings { contents, table: mut found } = *findings.downcast().expect("they are this stage's");
        let (kernel, journal) = (&mut *self.kernel.lock_arc(), self.journal.take());
        // An audit's copy is older than the writes that went on beside it.
        let contents = self.contents.take().filter(|_| journal.is_some()).unwrap_or(contents);
        let journal = journal.unwrap_or_default();
        // Otherwise a kube-proxy that is starting may have removed the gate, which is for the take-over to judge.
        self.needs_gate |= matches!(found, Found::Nothing);
        let result = match &mut found {
            Found::Usable(found) => {
                found.missing.retain(|element| !journal.keys.contains(&(element.set, element.key)));
                found.unwanted.retain(|key| !journal.keys.contains(key));
                self.mend(kernel, &contents, table, found, &journal)
            }
            found => self.replace(kernel, &contents, table, matches!(found, Found::Unusable)),
        };
        self.contents = Some(contents);
        let mut repair = result.inspect_err(|_| self.unrepaired = Some(found))?;
        if self.needs_gate {
            repair.wrote |= kernel.ensure_gate(self.family)?;
            self.needs_gate = false;
        }
        repair.writer = kernel.monitor.as_mut().filter(|_| repair.wrote).and_then(|it| it.take_writer(self.family));
        Ok(repair)
    }

    fn culprits(&mut self, table: &Table, ports: &[Arc<ServicePort>]) -> HashSet<PortId> {
        let is_outdated = self.unrepaired.is_some() && self.look(table, false) == Drift::Damaged;
        let Some(mut contents) = self.contents.take() else { return HashSet::new() };
        let culprits = match self.unrepaired.take() {
            // Whatever another program has taken away since the read-back would be held against the ports.
            Some(_) if is_outdated => HashSet::new(),
            Some(found) => self.culprits_of_repair(&contents, table, &found).unwrap_or_default(),
            None if ports.iter().all(|port| table.is_refused(&port.id)) => {
                self.culprits_among(&mut contents, table, ports)
            }
            None => HashSet::new(),
        };
        self.contents = Some(contents);
        culprits
    }

    fn largest_write(&self) -> usize {
        32_768
    }
}
