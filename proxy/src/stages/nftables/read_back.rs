//! Compares the kernel's table with what it should hold. This runs beside the sync loop, which may write meanwhile.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use model::{FrontendKey, Host, Relay, ServicePort};
use reports::table::{counted, some_of};

use super::chains::{self, KNOWN_LAYOUTS};
use super::contents::{Contents, Stickies};
use super::crawl::Crawl;
use super::kernel::Outline;
use super::set_types::Declaration;
use super::sets::{Element, Packed, Set, SetNames};
use super::survey::Affinities;
use super::{Error, Kernel, Options, TABLE, sources};

/// The table as it was when the read-back began.
pub struct Snapshot {
    pub options: Options,
    pub host: Arc<Host>,
    pub relay: Relay,
    pub nodes: Arc<Vec<IpAddr>>,
    pub ports: Vec<Arc<ServicePort>>,
    /// `None` at a start, when they are what an earlier run has left in the kernel.
    pub stickies: Option<Stickies>,
    /// Sets that hold more than the last read-back saw, and so must be dumped.
    pub overfull: Vec<Set>,
    /// Ends those dumps.
    pub stop: Arc<AtomicBool>,
}

pub struct Findings {
    /// What the kernel was compared with.
    pub contents: Contents,
    pub table: Found,
}

pub enum Found {
    Nothing,
    /// Of an unknown layout, or changed in a way that cannot be undone in place.
    Unusable,
    Usable(Box<Differences>),
}

#[derive(Default)]
pub struct Differences {
    pub outline: Outline,
    /// Those that are missing, altered or unwanted.
    pub chains: Vec<String>,
    pub missing: Vec<Element>,
    pub unwanted: Vec<(Set, Packed)>,
    /// How many elements the sets should have.
    pub sizes: HashMap<Set, usize>,
    pub undumped: Vec<Set>,
}

impl Differences {
    pub fn departed(&self, host: &Host) -> Vec<FrontendKey> {
        self.unwanted.iter().filter_map(|(set, key)| frontend(host, *set, key)).collect()
    }

    pub fn describe(&self, host: &Host) -> Vec<String> {
        let (altered, gone): (Vec<_>, Vec<_>) =
            self.chains.iter().partition(|it| self.outline.chains.contains_key(*it));
        let lost = Vec::from_iter(self.missing.iter().filter_map(|it| frontend(host, it.set, &it.key)));
        let elements = |sets: Vec<Set>| {
            let names = BTreeSet::from_iter(&sets).into_iter().map(|set| set.name());
            (sets.len(), format!("{} in {}", counted(sets.len(), "element"), some_of(names)))
        };
        let parts = [
            ("chains gone", (gone.len(), some_of(&gone))),
            ("chains altered or added", (altered.len(), some_of(&altered))),
            ("frontends gone or altered", (lost.len(), some_of(&lost))),
            ("missing", elements(self.missing.iter().map(|it| it.set).collect())),
            ("unwanted", elements(self.unwanted.iter().map(|it| it.0).collect())),
        ];
        parts
            .into_iter()
            .filter(|(_, (count, _))| *count > 0)
            .map(|(what, (_, list))| format!("{what}: {list}"))
            .collect()
    }
}

fn frontend(host: &Host, set: Set, key: &Packed) -> Option<FrontendKey> {
    key.read(host.family).frontend(set.frontends()?)
}

impl Snapshot {
    pub fn compare(self, kernel: &mut Kernel) -> Result<Findings, Error> {
        let outline = kernel.outline(self.host.family, TABLE)?;
        let is_usable = outline.as_ref().is_some_and(|outline| self.can_use(kernel, outline));
        let has_affinity = || self.ports.iter().any(|port| port.affinity_seconds.is_some());
        let left = match &outline {
            Some(outline) if is_usable && self.stickies.is_none() && has_affinity() => {
                Affinities::read(kernel, self.host.family, outline)?
            }
            _ => Affinities::default(),
        };
        let before = |port: &ServicePort| match &self.stickies {
            Some(stickies) => stickies.get(&port.id).map(Arc::as_ref),
            None => left.of(port),
        };
        let contents =
            Contents::new(self.options, self.host.clone(), self.relay.clone(), self.nodes.clone(), &self.ports, before);
        let table = match outline {
            Some(outline) if is_usable => Found::Usable(self.differences(kernel, &contents, outline)?.into()),
            Some(_) => Found::Unusable,
            None => Found::Nothing,
        };
        Ok(Findings { contents, table })
    }

    /// Whether the table can be brought up to date in place, which keeps its affinity map.
    fn can_use(&self, kernel: &mut Kernel, outline: &Outline) -> bool {
        let family = self.host.family;
        let fits = |set: Set| match outline.sets.get(&set.name()) {
            Some(found) => found.works_like(Declaration::of(set, family, self.options.counts)),
            None => set == Set::AllowedSources || Set::optional().any(|it| it == set),
        };
        let sets = || Set::all().chain(Set::optional());
        let known =
            Vec::from_iter(sets().flat_map(|set| [set.name(), SetNames::stand_in(set)]).chain(sources::former_sets()));
        // A hook cannot be changed in place.
        let fixed = chains::fixed(&self.host, self.options, &[]);
        let hook = |name: &String| {
            fixed.iter().find(|it| it.name == *name).map(|it| it.hook.map(|it| (it.point as u32, it.priority)))
        };
        !outline.is_tampered
            && KNOWN_LAYOUTS.iter().any(|marker| kernel.has_chain(family, TABLE, marker))
            && sets().all(fits)
            && outline.sets.keys().all(|name| known.contains(name))
            && outline.chains.iter().all(|(name, found)| hook(name).is_none_or(|wanted| wanted == *found))
    }

    fn differences(&self, kernel: &mut Kernel, contents: &Contents, outline: Outline) -> Result<Differences, Error> {
        let (family, mut scratch) = (self.host.family, contents.batch());
        let mut chains = BTreeSet::from_iter(outline.chains.keys().cloned());
        for chain in contents.chains() {
            if !chains.remove(&chain.name) || kernel.signatures(family, &chain.name)? != scratch.signatures(&chain) {
                chains.insert(chain.name);
            }
        }

        // Hashes stand in for the elements, which would take ten times the memory.
        let (hasher, mut sizes) = (RandomState::new(), HashMap::new());
        let wanted = |element: &Element| hasher.hash_one((element, self.options.counts && element.set.counts()));
        let (mut roots, mut hashes) = (Vec::new(), Vec::new());
        contents.each_element(self.ports.iter(), |element| {
            *sizes.entry(element.set).or_default() += 1;
            hashes.push((wanted(&element), false));
            let is_root = matches!(element.set, Set::StickyPorts(_) | Set::Budgets(..));
            roots.extend((is_root || element.set.frontends().is_some()).then_some(element));
        });
        let is_present = HashMap::from_iter(hashes);
        let mut tally = Tally { unseen: is_present.len(), is_present, unwanted: Vec::new() };
        let note = |tally: &mut Tally, element: Element, packets: Option<u64>| {
            tally.found(hasher.hash_one((&element, packets.is_some())), &element);
        };
        let crawl = Crawl { kernel, family, outline: &outline, expected: &sizes, roots: &roots };
        let mut large = crawl.run(|_| true, |element, packets| note(&mut tally, element, packets))?;
        for &set in &self.overfull {
            if Kernel::open()?.dump_set_until(&self.stop, family, set, |it, packets| note(&mut tally, it, packets))? {
                large.retain(|other| *other != set);
            }
        }

        // A dump can pass over an element, and a crawl misses what lies under a missing one.
        let mut missing = Vec::new();
        if tally.unseen > 0 {
            contents
                .each_element(self.ports.iter(), |it| missing.extend((!tally.is_present[&wanted(&it)]).then_some(it)));
        }
        for set in contents.sets().filter(|set| outline.sets.contains_key(&set.name())) {
            let keys = missing.iter().filter(|it| it.set == set).map(|it| it.key);
            kernel.look_up(family, set, None, keys, |element, packets| note(&mut tally, element, packets))?;
        }
        missing.retain(|element| !tally.is_present[&wanted(element)]);
        Ok(Differences {
            outline,
            chains: Vec::from_iter(chains),
            missing,
            unwanted: tally.unwanted,
            sizes,
            undumped: large,
        })
    }
}

struct Tally {
    /// By the hash of each element that is wanted or has been found.
    is_present: HashMap<u64, bool>,
    unseen: usize,
    unwanted: Vec<(Set, Packed)>,
}

impl Tally {
    /// An element may be found twice.
    fn found(&mut self, hash: u64, element: &Element) {
        match self.is_present.insert(hash, true) {
            None => self.unwanted.push((element.set, element.key)),
            Some(false) => self.unseen -= 1,
            Some(true) => {}
        }
    }
}
