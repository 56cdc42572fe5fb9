//! How current the objects are: which watches are broken, and which manifest files cannot be used.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use model::Kind;
use parking_lot::Mutex;

#[derive(Default)]
pub struct Freshness {
    /// For each watched kind, whether it is followed, and since when that has been so.
    watches: Mutex<BTreeMap<Kind, (bool, Instant)>>,
    /// Each with what is wrong with it.
    pub bad_files: Mutex<Vec<(PathBuf, String)>>,
    /// The near misses of kinds and fields in the files that are in use.
    pub misspellings: Mutex<Vec<(PathBuf, String)>>,
}

impl Freshness {
    pub fn followed(&self, kind: Kind) {
        self.set(kind, true);
    }

    pub fn lost(&self, kind: Kind) {
        self.set(kind, false);
    }

    /// For when a watch that seemed to resume turns out not to have.
    pub fn lost_since(&self, kind: Kind, time: Instant) {
        let watches = &mut *self.watches.lock();
        let known = watches.get(&kind).filter(|(is_followed, _)| !is_followed).map_or(time, |(_, since)| *since);
        watches.insert(kind, (false, known.min(time)));
    }

    fn set(&self, kind: Kind, is_followed: bool) {
        let watches = &mut *self.watches.lock();
        if watches.get(&kind).is_none_or(|it| it.0 != is_followed) {
            watches.insert(kind, (is_followed, Instant::now()));
        }
    }

    /// True of manifests, which have no watch.
    pub fn has_followed(&self, kind: Kind, span: Duration) -> bool {
        self.watches.lock().get(&kind).is_none_or(|(is_followed, since)| *is_followed && since.elapsed() >= span)
    }

    /// Zero for a kind that is followed.
    pub fn staleness(&self) -> Vec<(Kind, Duration)> {
        let age = |(is_followed, since): (bool, Instant)| if is_followed { Duration::ZERO } else { since.elapsed() };
        self.watches.lock().iter().map(|(kind, watch)| (*kind, age(*watch))).collect()
    }
}
