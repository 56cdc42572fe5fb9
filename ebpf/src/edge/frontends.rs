//! The frontends that the edge path knows, with their backends and source ranges.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use aya::maps::lpm_trie::Key;
use aya::maps::{IterableMap, LpmTrie, MapData};
use ipnet::IpNet;

use super::layout::{Door, Draw, Frontend, Slot, SlotKey, Source};
use crate::charge::{Baseline, Charge};
use crate::endpoint::mapped;
use crate::growing::Growing;
use crate::{Error, sys};

/// What the edge path does for one frontend. The default leaves its flows to the kernel, and remembers that it did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    /// Each with the priority that a packet gets if its flow has drawn this backend and is left to the kernel.
    pub backends: Vec<(SocketAddr, u32)>,
    /// Flows from other sources are left to the kernel.
    pub sources: Vec<IpNet>,
}

struct Written {
    list: u32,
    offer: Offer,
    draw: Draw,
}

impl Written {
    fn frontend(&self) -> Frontend {
        Frontend { list: self.list, count: self.offer.backends.len() as u32, draw: self.draw }
    }

    fn slot_keys(&self, door: Door) -> impl Iterator<Item = SlotKey> + use<> {
        let Frontend { list, count, .. } = self.frontend();
        (0..count).map(move |index| SlotKey { door, list, index })
    }

    fn source_keys(&self) -> impl Iterator<Item = Key<Source>> {
        self.offer.sources.iter().map(|range| {
            let host_bits = u32::from(range.max_prefix_len() - range.prefix_len());
            Key::new(
                8 * size_of::<Source>() as u32 - host_bits,
                Source { list: self.list, address: mapped(range.network()) },
            )
        })
    }
}

pub struct Frontends {
    frontends: Growing<Door, Frontend>,
    slots: Growing<SlotKey, Slot>,
    sources: LpmTrie<MapData, Source, u8>,
    written: HashMap<Door, Written>,
    last_list: u32,
    slot_count: usize,
    source_count: usize,
    /// In the order of [`Self::charges`].
    baselines: [Baseline; 3],
    audit: Option<Audit>,
}

/// An audit that is under way. Frontends may be set and removed between its steps.
struct Audit {
    charges: [Charge; 3],
    /// Where the search of each hash map for strays goes on, until it has ended.
    places: [Option<u32>; 2],
    /// The frontends that are still to be compared.
    doors: HashSet<Door>,
    /// The ranges that were there at the start, and that no frontend has accounted for yet.
    ranges: HashSet<(u32, Source)>,
    /// While those are still being listed, the last that was.
    listed_to: Option<Option<Key<Source>>>,
    /// The number of the last list that was written before it began.
    last_list: u32,
    was_intact: bool,
}

const BATCH: usize = 256;

fn parts(key: Key<Source>) -> (u32, Source) {
    (key.prefix_len(), key.data())
}

impl Frontends {
    pub(super) fn new(
        frontends: Growing<Door, Frontend>,
        slots: Growing<SlotKey, Slot>,
        sources: LpmTrie<MapData, Source, u8>,
    ) -> Self {
        let (written, baselines) = Default::default();
        Self {
            frontends,
            slots,
            sources,
            written,
            last_list: 0,
            slot_count: 0,
            source_count: 0,
            baselines,
            audit: None,
        }
    }

    /// Writes the offer under a new number, and then points the frontend at it. Returns whether it differed.
    ///
    /// After a failure the frontend is gone, and so left to the kernel.
    pub fn set(&mut self, door: Door, offer: Offer) -> Result<bool, Error> {
        self.set_with(door, offer, Draw::default())
    }

    /// The same, with a choice of how a flow finds its slot.
    pub fn set_with(&mut self, door: Door, offer: Offer, draw: Draw) -> Result<bool, Error> {
        if self.written.get(&door).is_some_and(|written| written.offer == offer && written.draw == draw) {
            return Ok(false);
        }
        self.last_list = self.last_list.wrapping_add(1);
        let new = Written { list: self.last_list, offer, draw };
        let result = self.write(door, &new);
        self.audit.iter_mut().for_each(|audit| _ = audit.doors.remove(&door));
        if let Some(old) = self.written.insert(door, new) {
            self.erase_list(door, &old);
        }
        result.map(|()| true).inspect_err(|_| self.remove(door))
    }

    pub fn remove(&mut self, door: Door) {
        if let Some(old) = self.written.remove(&door) {
            self.frontends.remove(&door);
            self.erase_list(door, &old);
        }
    }

    pub fn has(&self, door: Door) -> bool {
        self.written.contains_key(&door)
    }

    pub fn doors(&self) -> impl Iterator<Item = Door> {
        self.written.keys().copied()
    }

    /// The number of the frontend's list, and its backends as the kernel has them, each with its flows so far.
    pub fn read(&self, door: Door) -> (u32, Vec<(SocketAddr, u64)>) {
        let Ok(Frontend { list, count, .. }) = self.frontends.map.get(&door, 0) else { return (0, Vec::new()) };
        let slots = (0..count).map_while(|index| self.slots.map.get(&SlotKey { door, list, index }, 0).ok());
        (list, slots.map(|slot| (slot.backend.into(), slot.connections)).collect())
    }

    /// Whether another program may have added or deleted an entry since the last audit.
    pub fn needs_audit(&self) -> bool {
        !self.baselines.iter().zip(self.charges()).all(|(baseline, charge)| baseline.explains(charge))
    }

    /// Removes whatever another program has added or altered. Returns whether there was any.
    pub fn audit(&mut self) -> bool {
        self.audit = None;
        self.begin_audit();
        std::iter::repeat_with(|| self.continue_audit()).flatten().next() == Some(true)
    }

    /// Begins the same in short steps. Returns false if one is under way.
    pub fn begin_audit(&mut self) -> bool {
        if self.audit.is_some() {
            return false;
        }
        self.audit = Some(Audit {
            charges: self.charges(),
            places: [Some(0); 2],
            doors: self.doors().collect(),
            ranges: HashSet::new(),
            listed_to: Some(None),
            last_list: self.last_list,
            was_intact: true,
        });
        true
    }

    /// `None` until the audit is over, and then whether it found anything.
    pub fn continue_audit(&mut self) -> Option<bool> {
        let Some(mut audit) = self.audit.take() else { return Some(false) };
        for _ in 0..BATCH {
            let Some(last) = audit.listed_to else { break };
            let next = sys::next_key(&self.sources, last.as_ref());
            let is_newer = |key: &Key<Source>| {
                (1..=self.last_list.wrapping_sub(audit.last_list))
                    .contains(&key.data().list.wrapping_sub(audit.last_list))
            };
            audit.ranges.extend(next.filter(|key| !is_newer(key)).map(parts));
            audit.listed_to = next.map(Some);
        }
        if audit.listed_to.is_some() {
            self.audit = Some(audit);
            return None;
        }
        audit.was_intact &= !self.remove_strays(&mut audit.places);
        let mut budget = BATCH;
        let within_budget = |door: &Door| {
            let has_room = budget > 0;
            budget = budget.saturating_sub(1 + self.written.get(door).map_or(0, |it| it.offer.backends.len()));
            has_room
        };
        for door in Vec::from_iter(audit.doors.iter().copied().take_while(within_budget)) {
            audit.doors.remove(&door);
            let Some(written) = self.written.get(&door) else { continue };
            let slots = written.slot_keys(door).filter_map(|key| self.slots.map.get(&key, 0).ok());
            let is_intact = written.source_keys().filter(|key| !audit.ranges.remove(&parts(*key))).count() == 0
                && self.frontends.map.get(&door, 0).ok() == Some(written.frontend())
                && slots.map(|slot| (slot.backend.into(), slot.tag)).eq(written.offer.backends.iter().copied());
            if !is_intact {
                self.remove(door);
                audit.was_intact = false;
            }
        }
        if audit.places != [None; 2] || !audit.doors.is_empty() {
            self.audit = Some(audit);
            return None;
        }
        audit.ranges.iter().for_each(|(length, source)| _ = self.sources.remove(&Key::new(*length, *source)));
        let was_intact = audit.was_intact && audit.ranges.is_empty();
        self.baselines.iter_mut().zip(audit.charges).for_each(|(it, charge)| it.audited(charge, was_intact));
        Some(!was_intact)
    }

    /// Searches the next part of each hash map. Returns whether it had any.
    fn remove_strays(&mut self, [of_frontends, of_slots]: &mut [Option<u32>; 2]) -> bool {
        fn search<K: aya::Pod, V: aya::Pod>(
            map: &mut Growing<K, V>,
            place: &mut Option<u32>,
            is_known: impl Fn(&K) -> bool,
        ) -> bool {
            let Some(Ok((mut entries, next))) = place.take().map(|from| sys::read_batch(&map.map, from, BATCH)) else {
                return false;
            };
            *place = next;
            entries.retain(|(key, _)| !is_known(key));
            entries.iter().for_each(|(key, _)| map.remove(key));
            !entries.is_empty()
        }
        let is_known = |key: &SlotKey| {
            let frontend = self.written.get(&key.door).map(Written::frontend);
            frontend.is_some_and(|frontend| key.list == frontend.list && key.index < frontend.count)
        };
        search(&mut self.frontends, of_frontends, |door| self.written.contains_key(door))
            | search(&mut self.slots, of_slots, is_known)
    }

    fn charges(&self) -> [Charge; 3] {
        [
            Charge::of(self.frontends.map.map(), self.written.len()),
            Charge::of(self.slots.map.map(), self.slot_count),
            Charge::of(self.sources.map(), self.source_count),
        ]
    }

    fn write(&mut self, door: Door, new: &Written) -> Result<(), Error> {
        self.slot_count += new.offer.backends.len();
        self.source_count += new.offer.sources.len();
        for (key, &(backend, tag)) in new.slot_keys(door).zip(&new.offer.backends) {
            self.slots.insert(&key, &Slot { backend: backend.into(), tag, connections: 0 })?;
        }
        for key in new.source_keys() {
            self.sources.insert(&key, 1, 0).map_err(Error::during("write to a BPF map"))?;
        }
        self.frontends.insert(&door, &new.frontend())
    }

    fn erase_list(&mut self, door: Door, old: &Written) {
        self.slot_count -= old.offer.backends.len();
        self.source_count -= old.offer.sources.len();
        old.slot_keys(door).for_each(|key| self.slots.remove(&key));
        for key in old.source_keys() {
            _ = self.sources.remove(&key);
            self.audit.iter_mut().for_each(|audit| _ = audit.ranges.remove(&parts(key)));
        }
    }
}
