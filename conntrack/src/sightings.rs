//! Tells the flows of one dump from those that have begun since.

use std::time::Instant;

use crate::Flow;

/// A timeout is given in whole seconds, so two readings of one expiry differ by less than this.
const SLACK: u32 = 2;

/// The flows of one dump, each with a note.
#[derive(Debug)]
pub struct Sightings<T> {
    began: Instant,
    /// Each with its id and, if it was closed, in which second it was to expire. Otherwise that is 0.
    flows: Vec<(u32, u32, T)>,
}

impl<T> Default for Sightings<T> {
    fn default() -> Self {
        Self { began: Instant::now(), flows: Vec::new() }
    }
}

impl<T: Copy> Sightings<T> {
    pub fn add(&mut self, flow: &Flow<'_>, note: T) {
        self.flows.push((flow.id, self.expiry_if_closed(flow), note));
    }

    /// Must come between the last [`Self::add`] and the first [`Self::note_of`].
    pub fn sort(&mut self) {
        self.flows.sort_unstable_by_key(|(id, ..)| *id);
    }

    /// `None` if the flow has begun since.
    ///
    /// A connection that takes the port of a closed one mostly gets its id too. It then is open, or expires later.
    pub fn note_of(&self, flow: &Flow<'_>) -> Option<T> {
        let (_, expiry, note) = self.flows[self.flows.binary_search_by_key(&flow.id, |it| it.0).ok()?];
        (expiry == 0 || (1..expiry + SLACK).contains(&self.expiry_if_closed(flow))).then_some(note)
    }

    fn expiry_if_closed(&self, flow: &Flow<'_>) -> u32 {
        if flow.answered && !flow.is_open() {
            1 + (self.began.elapsed() + flow.time_left()).as_secs() as u32
        } else {
            0
        }
    }
}
