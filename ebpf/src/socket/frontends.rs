//! The frontends that the socket path knows, and their backend lists.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;

use aya::maps::IterableMap;

use super::layout::{Outcome, Page, PageKey, SLOTS};
use crate::charge::{Baseline, Charge};
use crate::endpoint::Endpoint;
use crate::growing::Growing;
use crate::{Error, sys};

const BATCH: usize = 256;

/// What the socket path does for one frontend.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Offer<'a> {
    /// May be empty only if neither kind of socket is translated.
    pub backends: &'a [SocketAddr],
    pub for_pods: Outcome,
    pub for_node: Outcome,
    /// Whether each connect's fate is reported.
    pub watched: bool,
    /// Whether connections are counted by backend.
    pub counted: bool,
}

struct Written {
    list: u32,
    pages: u32,
    digest: u64,
}

pub struct Frontends {
    pages: Growing<PageKey, Page>,
    /// By whether the frontend is IPv6.
    counts: [usize; 2],
    /// Likewise, whether an audit has found damage.
    damaged: [bool; 2],
    written: HashMap<Endpoint, Written>,
    last_list: u32,
    /// The pages of all that is written.
    entries: usize,
    baseline: Baseline,
    audit: Option<Audit>,
}

/// An audit that is under way. Frontends may be set and removed between its steps.
struct Audit {
    charge: Charge,
    /// That of the map in which `place` counts. A larger one may take over meanwhile.
    capacity: u32,
    place: u32,
    /// Of the pages that have been seen, for the frontends that have not been written since it began.
    digests: HashMap<Endpoint, u64>,
    was_intact: bool,
}

impl Frontends {
    pub(super) fn new(pages: Growing<PageKey, Page>) -> Self {
        let (counts, damaged, written, baseline) = Default::default();
        Self { pages, counts, damaged, written, last_list: 0, entries: 0, baseline, audit: None }
    }

    pub fn reserve(&mut self, more: usize) -> Result<(), Error> {
        self.written.reserve(more);
        self.pages.reserve(self.written.len() + more)
    }

    /// Writes the whole list under a new number, and then points the frontend at it. Returns whether it differed.
    pub fn set(&mut self, frontend: SocketAddr, offer: &Offer<'_>) -> Result<bool, Error> {
        let (frontend, list) = (Endpoint::from(frontend), self.last_list.checked_add(1).unwrap_or(1));
        let digest = (0..).zip(pages(offer, list)).fold(0, |digest, (index, page)| digest ^ digest_of(index, &page));
        if self.written.get(&frontend).is_some_and(|written| written.digest == digest) {
            return Ok(false);
        }
        self.last_list = list;
        self.audit.iter_mut().for_each(|audit| _ = audit.digests.remove(&frontend));
        let written = Written { list, pages: pages(offer, list).len() as u32, digest };
        for (index, page) in pages(offer, list).enumerate().rev() {
            self.pages.insert(&key(frontend, list, index as u32), &page)?;
        }
        self.entries += written.pages as usize;
        match self.written.insert(frontend, written) {
            Some(old) => {
                self.entries -= old.pages as usize;
                (1..old.pages).for_each(|index| self.pages.remove(&key(frontend, old.list, index)));
            }
            None => self.counts[usize::from(SocketAddr::from(frontend).is_ipv6())] += 1,
        }
        Ok(true)
    }

    pub fn remove(&mut self, frontend: SocketAddr) {
        if let Some(old) = self.written.remove(&frontend.into()) {
            self.entries -= old.pages as usize;
            self.counts[usize::from(frontend.ip().to_canonical().is_ipv6())] -= 1;
            (0..old.pages).for_each(|index| self.pages.remove(&key(frontend.into(), old.list, index)));
        }
    }

    pub fn count(&self, ipv6: bool) -> usize {
        self.counts[usize::from(ipv6)]
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.written.keys().map(|frontend| (*frontend).into())
    }

    /// The number of the frontend's list, and its backends as the kernel has them, each with its connections.
    pub fn read(&self, frontend: SocketAddr) -> (u32, Vec<(SocketAddr, u64)>) {
        let list = self.written.get(&frontend.into()).map_or(0, |written| written.list);
        let slots = self.read_pages(frontend.into()).flat_map(|page| page.slots);
        (
            list,
            slots
                .filter(|it| it.backend != Endpoint::default())
                .map(|it| (it.backend.into(), it.connections))
                .collect(),
        )
    }

    /// Whether another program may have added or deleted an entry since the last audit.
    pub fn needs_audit(&self) -> bool {
        !self.baseline.explains(self.charge())
    }

    /// Whether an audit has removed something of this family since the last call.
    pub fn take_damage(&mut self, ipv6: bool) -> bool {
        std::mem::take(&mut self.damaged[usize::from(ipv6)])
    }

    /// Removes whatever another program has added or altered. An altered frontend must be set again.
    pub fn audit(&mut self) {
        self.audit = None;
        self.begin_audit();
        while !self.continue_audit() {}
    }

    /// Begins the same in short steps. Returns false if one is under way.
    pub fn begin_audit(&mut self) -> bool {
        if self.audit.is_some() {
            return false;
        }
        let digests = self.written.keys().map(|frontend| (*frontend, 0)).collect();
        self.audit =
            Some(Audit { charge: self.charge(), capacity: self.pages.capacity, place: 0, digests, was_intact: true });
        true
    }

    /// Returns whether the audit is over.
    pub fn continue_audit(&mut self) -> bool {
        let Some(mut audit) = self.audit.take().filter(|it| it.capacity == self.pages.capacity) else { return true };
        // A failure says nothing of the entries.
        let Ok((entries, next)) = sys::read_batch(&self.pages.map, audit.place, BATCH) else { return true };
        let mut damaged = Vec::new();
        for (found, page) in entries {
            let is_known = self.written.get(&found.frontend).is_some_and(|it| {
                found.page < it.pages && found == key(found.frontend, it.list, found.page) && page.list == it.list
            });
            if !is_known {
                self.pages.remove(&found);
                damaged.push(SocketAddr::from(found.frontend));
            } else if let Some(digest) = audit.digests.get_mut(&found.frontend) {
                *digest ^= digest_of(found.page, &page);
            }
        }
        if next.is_none() {
            for (frontend, digest) in &audit.digests {
                if self.written.get(frontend).is_some_and(|written| written.digest != *digest) {
                    self.remove((*frontend).into());
                    damaged.push((*frontend).into());
                }
            }
        }
        audit.was_intact &= damaged.is_empty();
        damaged.iter().for_each(|frontend| self.damaged[usize::from(frontend.is_ipv6())] = true);
        match next {
            Some(place) => self.audit = Some(Audit { place, ..audit }),
            None => self.baseline.audited(audit.charge, audit.was_intact),
        }
        next.is_none()
    }

    fn charge(&self) -> Charge {
        Charge::of(self.pages.map.map(), self.entries)
    }

    fn read_pages(&self, frontend: Endpoint) -> impl Iterator<Item = Page> {
        let (list, pages) = self.written.get(&frontend).map_or((0, 0), |written| (written.list, written.pages));
        let page = move |index| self.pages.map.get(&key(frontend, list, index), 0).ok();
        (0..pages).filter_map(page).filter(move |page| page.list == list)
    }
}

fn key(frontend: Endpoint, list: u32, page: u32) -> PageKey {
    PageKey { frontend, list: if page == 0 { 0 } else { list }, page }
}

fn pages(offer: &Offer<'_>, list: u32) -> impl DoubleEndedIterator<Item = Page> + ExactSizeIterator {
    (0..offer.backends.len().div_ceil(SLOTS).max(1)).map(move |index| {
        let mut page = Page {
            list,
            count: offer.backends.len() as u32,
            for_pods: offer.for_pods as u8,
            for_node: offer.for_node as u8,
            watched: offer.watched.into(),
            counted: offer.counted.into(),
            ..Page::default()
        };
        page.slots.iter_mut().zip(&offer.backends[index * SLOTS..]).for_each(|(slot, it)| slot.backend = (*it).into());
        page
    })
}

/// Leaves out the list's number and the counters, which are not part of what was offered.
fn digest_of(index: u32, page: &Page) -> u64 {
    let mut hasher = DefaultHasher::new();
    (index, page.count, [page.for_pods, page.for_node, page.watched, page.counted]).hash(&mut hasher);
    page.slots.iter().take(page.count as usize).for_each(|slot| slot.backend.hash(&mut hasher));
    hasher.finish()
}
