//! What stays of a deleted UDP flow for a second, so that a reply which is on its way is still translated back.
//!
//! It is the same entry with its original direction in a zone that no packet is in. The client's next datagram
//! therefore begins a new flow, while the old server's replies find it.

use std::time::Duration;

use nfnetlink::Request;

use crate::adopt::{NEW, Translation, translating};
use crate::flow::{Flow, STATUS_SEEN_REPLY, cta};

const ZONE: u16 = 0xfa1e;
const LIFETIME: Duration = Duration::from_secs(1);
const STATUS_CONFIRMED: u32 = 1 << 3;
/// Replies do not prolong it.
const STATUS_FIXED_TIMEOUT: u32 = 1 << 10;

impl Flow<'_> {
    pub(crate) fn is_remnant(&self) -> bool {
        self.original_tuple.get(cta::TUPLE_ZONE).and_then(|zone| zone.array()) == Some(ZONE.to_be_bytes())
    }

    /// A flow that is in a zone already can have none.
    pub(crate) fn remnant(&self) -> Option<Request> {
        let tuples = [self.original_tuple, self.entry.get(cta::TUPLE_REPLY)?];
        if self.entry.get(cta::ZONE).is_some() || tuples.iter().any(|tuple| tuple.get(cta::TUPLE_ZONE).is_some()) {
            return None;
        }
        let request = Request::new(crate::SUBSYSTEM, NEW, self.family)
            .nested(cta::TUPLE_ORIG, |it| it.copy(self.original_tuple).attribute(cta::TUPLE_ZONE, &ZONE.to_be_bytes()))
            .attribute(cta::TIMEOUT, &(LIFETIME.as_secs() as u32).to_be_bytes());
        let request =
            self.entry.get(cta::MARK).into_iter().fold(request, |it, mark| it.attribute(cta::MARK, mark.bytes()));
        let status = STATUS_SEEN_REPLY | STATUS_CONFIRMED | STATUS_FIXED_TIMEOUT;
        Some(translating(request, &Translation::of(self), status))
    }
}
