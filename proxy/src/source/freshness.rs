//! How current the objects are: which watches are broken, and which manifest files cannot be used.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use model::Kind;
use parking_lot::Mutex;

#[derive(Default)]
pub struct Freshness {
    /// For each watched kind, since when it has not been followed.
    lost_since: Mutex<BTreeMap<Kind, Option<Instant>>>,
    /// Each with what is wrong with it.
    pub bad_files: Mutex<Vec<(PathBuf, String)>>,
    /// The near misses of kinds and fields in the files that are in use.
    pub misspellings: Mutex<Vec<(PathBuf, String)>>,
}

impl Freshness {
    pub fn followed(&self, kind: Kind) {
        self.lost_since.lock().insert(kind, None);
    }

    pub fn lost(&self, kind: Kind) {
        self.lost_since.lock().entry(kind).or_default().get_or_insert_with(Instant::now);
    }

    /// Zero for a kind that is followed.
    pub fn staleness(&self) -> Vec<(Kind, Duration)> {
        self.lost_since
            .lock()
            .iter()
            .map(|(kind, since)| (*kind, since.map(|it| it.elapsed()).unwrap_or_default()))
            .collect()
    }
}
