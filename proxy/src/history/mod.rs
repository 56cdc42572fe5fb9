//! What has changed on this node, in rings of fixed size, for `fairlead history`.

mod changes;

use std::collections::{BTreeMap, VecDeque};

use jiff::Timestamp;
use model::{FrontendKey, Name, Table};
use parking_lot::Mutex;
use reports::history::{self, Entry, Kind};
use reports::table::counted;

/// Routine changes have a ring of their own, so that no churn pushes a repair or a failure out.
const ROUTINE_ENTRIES: usize = 2048;
const RARE_ENTRIES: usize = 256;
const MAX_MESSAGE_LEN: usize = 400;

#[derive(Default)]
pub struct History(Mutex<[Ring; 2]>);

#[derive(Default)]
struct Ring {
    records: VecDeque<Record>,
    forgotten_until: Option<Timestamp>,
}

struct Record {
    /// The first and the last.
    times: [Timestamp; 2],
    count: u32,
    kind: Kind,
    service: Option<Name>,
    message: Box<str>,
}

/// Flows that were ended so that their next packet picks a backend again, by frontend.
#[derive(Default)]
pub struct MovedFlows(BTreeMap<FrontendKey, usize>);

impl MovedFlows {
    pub fn count(&mut self, frontend: FrontendKey) {
        *self.0.entry(frontend).or_default() += 1;
    }
}

impl History {
    pub fn record(&self, kind: Kind, service: Option<&Name>, message: &str) {
        let (now, message) = (Timestamp::now(), &message[..message.floor_char_boundary(MAX_MESSAGE_LEN)]);
        let is_routine = matches!(kind, Kind::Frontend | Kind::Endpoint | Kind::Flows);
        let Ring { records, forgotten_until } = &mut self.0.lock()[usize::from(is_routine)];
        // The families take turns at failing.
        let may_alternate = kind == Kind::FailedWrite && records.back().is_some_and(|it| it.kind == kind);
        let repeats = |it: &&mut Record| (it.kind, it.service.as_ref(), &*it.message) == (kind, service, message);
        if let Some(same) = records.iter_mut().rev().take(1 + usize::from(may_alternate)).find(repeats) {
            (same.times[1], same.count) = (now, same.count.saturating_add(1));
            return;
        }
        if records.len() == if is_routine { ROUTINE_ENTRIES } else { RARE_ENTRIES } {
            *forgotten_until = records.pop_front().map(|oldest| oldest.times[1]);
        }
        records.push_back(Record {
            times: [now; 2],
            count: 1,
            kind,
            service: service.cloned(),
            message: message.into(),
        });
    }

    pub fn record_flows(&self, table: &Table, MovedFlows(moved): MovedFlows) {
        for (frontend, count) in moved {
            let (flows, service) = (counted(count, "flow"), table.port(&frontend).map(|port| &port.id.service));
            let fate = if service.is_some() { "moved off what no longer serves it" } else { "ended with the frontend" };
            self.record(Kind::Flows, service, &format!("{flows} to {frontend} {fate}"));
        }
    }

    /// For one Service, its own entries and those that bear on every Service.
    pub fn report(&self, only: Option<&Name>) -> history::History {
        let rings = self.0.lock();
        let is_wanted = |it: &&Record| {
            only.is_none() || it.service.as_ref() == only || (it.service.is_none() && it.kind != Kind::Flows)
        };
        let mut entries = Vec::from_iter(rings.iter().flat_map(|it| &it.records).filter(is_wanted).map(|it| Entry {
            time: it.times[0],
            kind: it.kind,
            service: it.service.as_ref().map(Name::to_string),
            message: it.message.to_string(),
            count: it.count,
            last_time: it.times[1],
        }));
        let complete_since = rings.iter().filter_map(|ring| ring.forgotten_until).max();
        drop(rings);
        entries.sort_by_key(|entry| entry.time);
        history::History { entries, complete_since }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_that_returns_is_the_last_word() {
        let history = History::default();
        let kinds = [Kind::FailedWrite, Kind::Recovery, Kind::FailedWrite];
        kinds.into_iter().for_each(|kind| history.record(kind, None, "IPv4"));
        assert_eq!(Vec::from_iter(history.report(None).entries.iter().map(|it| it.kind)), kinds);
    }

    #[test]
    fn churn_pushes_out_only_churn_and_a_repeat_takes_no_room() {
        let (history, web) = (History::default(), Name::new("lab", "web"));
        (0..1000).for_each(|turn| history.record(Kind::FailedWrite, None, &format!("{}{}", turn % 2, "é".repeat(999))));
        assert_eq!(history.report(None).complete_since, None);
        (0..10_000).for_each(|number| history.record(Kind::Endpoint, Some(&web), &number.to_string()));

        let report = history.report(Some(&web));
        let (first, last) = (&report.entries[0], report.entries.last().unwrap());
        assert_eq!((first.kind, first.count, first.message.len()), (Kind::FailedWrite, 500, MAX_MESSAGE_LEN - 1));
        assert_eq!((report.entries.len(), &*last.message), (ROUTINE_ENTRIES + 2, "9999"));
        assert!(report.complete_since.is_some());
        assert_eq!(history.report(Some(&Name::new("lab", "other"))).entries.len(), 2);
    }
}
