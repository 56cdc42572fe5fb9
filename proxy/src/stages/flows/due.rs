//! Which frontends need a sweep, and the dumps that cover them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use conntrack::Filter;
use model::{Change, Family, FrontendKey, Protocol, RangeKeys, Table};

use super::Mark;

/// The kernel walks its whole table for each dump, so past this many one wider dump is cheaper.
const MAX_DUMPS: usize = 3;

/// One family's sweeps that have not begun.
#[derive(Debug, Default)]
pub struct Agenda {
    pub udp: Due,
    /// Connects are given a moment to complete: they wait here, then in `tcp_ripe`.
    tcp_fresh: Due,
    tcp_ripe: Due,
    /// The addresses whose pings are answered for other clients than before.
    pub pings: HashSet<IpAddr>,
}

/// The frontends whose flows are to be examined.
#[derive(Clone, Debug, Default)]
pub struct Due {
    keys: HashSet<FrontendKey>,
    ranges: RangeKeys,
    removed_backends: HashSet<SocketAddr>,
    /// Whether flows to other than the removed backends may be stale.
    wide: bool,
}

impl Due {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// The one that a flow to `destination` has or had, if that is among them.
    pub fn key_at(&self, table: &Table, destination: SocketAddr, protocol: Protocol) -> Option<FrontendKey> {
        let key = table.keys_at(destination, protocol).find(|key| self.keys.contains(key));
        key.or_else(|| self.ranges.at(destination, protocol).next())
    }

    /// The narrowest few dumps that cover every flow that may be stale.
    pub fn filters(&self, family: Family, protocol: Protocol) -> BTreeSet<Filter> {
        let base = widest(family, protocol);
        let by_backend = self.removed_backends.iter().map(|it| Filter { server_address: Some(it.ip()), ..base });
        let by_port =
            |key: &FrontendKey| Filter { destination_port: Some(key.port).filter(|_| !key.is_range()), ..base };
        let by_frontend = |key: &FrontendKey| Filter { destination_address: key.address, ..by_port(key) };
        let choices = [
            few(by_backend.filter(|_| !self.wide && family == Family::V4)),
            few(self.keys.iter().map(by_frontend)),
            few(self.keys.iter().map(by_port)).filter(|filters| !filters.contains(&base)),
        ];
        // Unanswered connects are few, so they need no narrower filter.
        let narrow = choices.into_iter().flatten().filter(|_| protocol == Protocol::Udp);
        narrow.min_by_key(BTreeSet::len).unwrap_or([base].into())
    }
}

/// Every flow that could move.
pub fn widest(family: Family, protocol: Protocol) -> Filter {
    let unanswered_only = protocol == Protocol::Tcp;
    Filter { ipv6: family == Family::V6, protocol: protocol as u8, unanswered_only, ..Filter::default() }
}

/// The distinct filters, if there are some and not too many.
fn few(mut filters: impl Iterator<Item = Filter>) -> Option<BTreeSet<Filter>> {
    let mut distinct = BTreeSet::new();
    let fits = filters.all(|filter| !distinct.insert(filter) || distinct.len() <= MAX_DUMPS);
    (fits && !distinct.is_empty()).then_some(distinct)
}

impl Agenda {
    pub fn mark(&mut self, key: FrontendKey, removed_backend: Option<SocketAddr>) {
        let due = match key.protocol {
            Protocol::Udp => &mut self.udp,
            Protocol::Tcp => &mut self.tcp_fresh,
            Protocol::Sctp => return,
        };
        due.keys.insert(key);
        due.ranges.insert(key);
        due.removed_backends.extend(removed_backend);
        due.wide |= removed_backend.is_none();
    }

    pub fn has_udp(&self) -> bool {
        !self.udp.is_empty()
    }

    pub fn has_tcp(&self) -> bool {
        !self.tcp_fresh.is_empty() || !self.tcp_ripe.is_empty()
    }

    pub fn take_udp(&mut self) -> Due {
        std::mem::take(&mut self.udp)
    }

    /// Returns what was already due at the call before this one.
    pub fn take_tcp(&mut self) -> Due {
        std::mem::replace(&mut self.tcp_ripe, std::mem::take(&mut self.tcp_fresh))
    }

    /// Puts back a sweep that failed.
    pub fn retry(&mut self, due: Due) {
        due.keys.into_iter().for_each(|key| self.mark(key, None));
    }

    /// Whether a connect must wait for a later sweep, as its server has only just been removed.
    pub fn puts_off(&mut self, key: FrontendKey, server: SocketAddr) -> bool {
        let server = if key.is_range() { SocketAddr::new(server.ip(), 0) } else { server };
        let is_recent = [&self.tcp_fresh, &self.tcp_ripe].iter().any(|it| it.removed_backends.contains(&server));
        if is_recent {
            // That removal may be another Service's, whose sweep would pass this flow by.
            self.mark(key, None);
        }
        is_recent
    }
}

/// `table` has the changes already.
pub fn stranded_by(table: &Table, changes: &[Change]) -> Vec<Mark> {
    let (mut marks, mut had_backends) = (Vec::new(), HashMap::new());
    for old in changes.iter().flat_map(|change| &change.old) {
        // Nearly always, all of a port's keys stay with one port.
        let mut last: Option<(_, Vec<_>)> = None;
        for key in old.frontends.iter().map(|frontend| frontend.key) {
            had_backends.insert(key, old.pool.used_lists().next().is_some());
            let Some(new) = table.port(&key) else {
                marks.push((key, None));
                continue;
            };
            last.take_if(|(id, _)| *id != &new.id);
            let (_, gone) = last.get_or_insert_with(|| (&new.id, old.servers_lost(new).collect()));
            marks.extend(gone.iter().map(|server| (key, Some(*server))));
        }
    }
    // Flows that started before there was a backend bypass the rules.
    let keys = changes.iter().flat_map(|change| &change.new).flat_map(|port| &port.frontends).map(|it| it.key);
    // So do those that came while an older kernel replaced a range's interval.
    marks.extend(keys.filter(|key| key.is_range() || had_backends.get(key) != Some(&true)).map(|key| (key, None)));
    marks
}
