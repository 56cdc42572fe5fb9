//! The memory that the kernel charges for a map, as a cheap sign that another program has added or deleted an entry.
//!
//! The charge rises by the same amount with each entry. Before Linux 6.4 that amount is zero, and there is no sign.

use std::os::fd::{AsFd, AsRawFd};

use aya::maps::MapData;

#[derive(Clone, Copy, Debug)]
pub struct Charge {
    bytes: i64,
    /// Those that this process has written.
    entries: i64,
}

impl Charge {
    pub fn of(map: &MapData, entries: usize) -> Self {
        let path = format!("/proc/self/fdinfo/{}", map.fd().as_fd().as_raw_fd());
        let description = std::fs::read_to_string(path).unwrap_or_default();
        let bytes = description.lines().find_map(|line| line.strip_prefix("memlock:")?.trim().parse().ok());
        Self { bytes: bytes.unwrap_or(0), entries: entries as i64 }
    }
}

/// What audits have shown of the charge. Only an intact map teaches anything, so damage never passes for normal.
#[derive(Debug, Default)]
pub struct Baseline {
    intact: Option<Charge>,
    bytes_per_entry: Option<i64>,
}

impl Baseline {
    /// Whether this process's own writes account for the change since the last audit.
    pub fn explains(&self, now: Charge) -> bool {
        self.intact.is_some_and(|then| match now.entries - then.entries {
            0 => now.bytes == then.bytes,
            added => self.bytes_per_entry.is_some_and(|each| now.bytes - then.bytes == added * each),
        })
    }

    /// `charge` is from just before the audit.
    pub fn audited(&mut self, charge: Charge, was_intact: bool) {
        let before = std::mem::replace(&mut self.intact, was_intact.then_some(charge));
        if let Some(then) = before.filter(|then| was_intact && then.entries != charge.entries) {
            self.bytes_per_entry = Some((charge.bytes - then.bytes) / (charge.entries - then.entries));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn charge(written: i64, present: i64) -> Charge {
        Charge { bytes: 5000 + 300 * present, entries: written }
    }

    #[test]
    fn own_writes_hide_no_other() {
        let mut baseline = Baseline::default();
        assert!(!baseline.explains(charge(0, 0)));
        baseline.audited(charge(2, 2), true);
        assert!(baseline.explains(charge(2, 2)) && !baseline.explains(charge(3, 2)));
        baseline.audited(charge(3, 3), true);
        for (written, present) in (0..6).flat_map(|written| (0..6).map(move |present| (written, present))) {
            assert_eq!(baseline.explains(charge(written, present)), written == present);
        }
    }

    #[test]
    fn damage_teaches_nothing() {
        let mut baseline = Baseline::default();
        baseline.audited(charge(2, 2), true);
        baseline.audited(charge(3, 2), false);
        assert!(!baseline.explains(charge(3, 2)));
        baseline.audited(charge(3, 3), true);
        assert!(!baseline.explains(charge(4, 3)));
    }

    #[test]
    fn a_larger_map_is_learned_again() {
        let larger = |entries| Charge { bytes: charge(entries, entries).bytes + 65_536, entries };
        let mut baseline = Baseline::default();
        baseline.audited(charge(2, 2), true);
        for entries in [2000, 2001] {
            assert!(!baseline.explains(larger(entries)));
            baseline.audited(larger(entries), true);
        }
        assert!(baseline.explains(larger(1500)));
    }
}
