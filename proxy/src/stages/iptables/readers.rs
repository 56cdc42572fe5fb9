//! Lets a read-back finish. `iptables-nft-save` begins again after every commit, in either family, so steady writes
//! could keep it from ever ending.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;

/// Writes go on beside a read-back until this many have, over this long.
const MAX_WRITES: u32 = 5;
const PATIENCE: Duration = Duration::from_secs(2);

/// Each family has a clone.
#[derive(Clone, Default)]
pub struct Readers {
    reading: Arc<RwLock<()>>,
    /// The first of the writes in a row that have met a read-back, and their number.
    overtaken: Option<(Instant, u32)>,
}

impl Readers {
    pub fn read<T>(&self, work: impl FnOnce() -> T) -> T {
        let _reading = self.reading.read();
        work()
    }

    /// Call before a write. It waits for the read-backs that have been overtaken for too long.
    pub fn give_way(&mut self, now: Instant) {
        let (since, writes) = self.overtaken.take().unwrap_or((now, 0));
        if writes >= MAX_WRITES && now - since >= PATIENCE {
            drop(self.reading.write());
        } else if self.reading.is_locked() {
            self.overtaken = Some((since, writes + 1));
        }
    }
}
