//! A hash map with no size to tune. Programs reach it through a one-slot array, into which a larger copy is swapped.

use aya::Pod;
use aya::maps::{ArrayOfMaps, HashMap, Map, MapData, MapError};

use crate::Error;

const NO_PREALLOC: u32 = 1;
const FIRST_CAPACITY: u32 = 1024;

pub struct Growing<K: Pod, V: Pod> {
    slot: ArrayOfMaps<MapData, HashMap<MapData, K, V>>,
    pub map: HashMap<MapData, K, V>,
    pub capacity: u32,
}

impl<K: Pod, V: Pod> Growing<K, V> {
    pub fn new(slot: Map) -> Result<Self, Error> {
        let mut slot = ArrayOfMaps::try_from(slot).map_err(Error::during("open a BPF map"))?;
        let map = HashMap::create(FIRST_CAPACITY, NO_PREALLOC).map_err(Error::during("make a BPF map"))?;
        slot.set(0, &map, 0).map_err(Error::during("install a BPF map"))?;
        Ok(Self { slot, map, capacity: FIRST_CAPACITY })
    }

    pub fn insert(&mut self, key: &K, value: &V) -> Result<(), Error> {
        let mut result = self.map.insert(key, value, 0);
        if matches!(&result, Err(MapError::SyscallError(it)) if it.io_error.raw_os_error() == Some(nix::libc::E2BIG)) {
            self.reserve(self.capacity as usize * 4)?;
            result = self.map.insert(key, value, 0);
        }
        result.map_err(Error::during("write to a BPF map"))
    }

    /// A key that is not there is removed already.
    pub fn remove(&mut self, key: &K) {
        _ = self.map.remove(key);
    }

    /// A swap waits for the kernel's readers, so a caller that knows the size spares the steps on the way there.
    pub fn reserve(&mut self, entries: usize) -> Result<(), Error> {
        if entries <= self.capacity as usize {
            return Ok(());
        }
        let capacity = u32::try_from(entries.next_power_of_two()).unwrap_or(u32::MAX);
        let mut grow = || {
            let mut larger = HashMap::create(capacity, NO_PREALLOC)?;
            self.map.iter().try_for_each(|entry| entry.and_then(|(key, value)| larger.insert(key, value, 0)))?;
            self.slot.set(0, &larger, 0).map(|()| larger)
        };
        self.map = grow().map_err(Error::during("enlarge a BPF map"))?;
        self.capacity = capacity;
        Ok(())
    }
}
