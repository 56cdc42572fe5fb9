//! The thread that dumps and deletes.

use std::time::{Duration, Instant};

use conntrack::Fate;
use parking_lot::MutexGuard;
use tracing::{debug, warn};

use super::Shared;
use super::late_replies::{BusyFlows, LateReplies};
use super::ledger::Due;
use crate::metrics::Metrics;
use crate::model::{Family, Protocol};

/// An unanswered connect is cleared after one to two of these: later than a live backend would answer, and before
/// the client's first retransmission at one second. It also bounds how often TCP churn walks the table.
const TCP_PERIOD: Duration = Duration::from_millis(400);
const RETRY_DELAY: Duration = Duration::from_secs(1);

pub fn run(shared: &Shared, mut table: conntrack::Table, metrics: &Metrics) {
    let mut next_tcp_turn = Instant::now();
    let mut late = LateReplies::default();
    let mut state = shared.state.lock();
    loop {
        if late.is_due() {
            MutexGuard::unlocked(&mut state, || late.look(&mut table));
        }
        let mut jobs = Vec::from(Family::ALL.map(|family| (family, Protocol::Udp, state.ledgers[family].take_udp())));
        let tcp_waits = Family::ALL.iter().any(|family| state.ledgers[*family].has_tcp_due());
        if tcp_waits && Instant::now() >= next_tcp_turn {
            jobs.extend(Family::ALL.map(|family| (family, Protocol::Tcp, state.ledgers[family].take_tcp())));
            next_tcp_turn = Instant::now() + TCP_PERIOD;
        }
        jobs.retain(|(.., due)| !due.is_empty());
        if jobs.is_empty() {
            match late.next_look.into_iter().chain(tcp_waits.then_some(next_tcp_turn)).min() {
                Some(time) => _ = shared.changed.wait_until(&mut state, time),
                None => shared.changed.wait(&mut state),
            }
            continue;
        }

        state.sweeping = true;
        MutexGuard::unlocked(&mut state, || {
            for (family, protocol, due) in jobs {
                if let Err(error) = sweep(shared, &mut table, &mut late, metrics, family, protocol, &due) {
                    warn!(%family, %protocol, %error, "cannot clear stale conntrack entries; trying again");
                    shared.state.lock().ledgers[family].retry(due);
                    std::thread::sleep(RETRY_DELAY);
                }
            }
        });
        state.sweeping = false;
        shared.changed.notify_all();
    }
}

fn sweep(
    shared: &Shared,
    table: &mut conntrack::Table,
    late: &mut LateReplies,
    metrics: &Metrics,
    family: Family,
    protocol: Protocol,
    due: &Due,
) -> Result<(), conntrack::Error> {
    let started = Instant::now();
    let (mut deleted, mut busy) = (0, BusyFlows::default());
    for filter in due.filters(family, protocol) {
        deleted += table.judge(&filter, |flow| {
            // Each flow is judged by the rules as they are now, which may be newer than this sweep.
            if !shared.state.lock().ledgers[family].is_stale(due, protocol, flow.destination, flow.server) {
                return Fate::Stays;
            }
            late.deleting(flow);
            if busy.admits(flow) { Fate::DeletedButAnswered } else { Fate::Deleted }
        })?;
    }
    metrics.swept(family, protocol, deleted, started.elapsed());
    debug!(%family, %protocol, deleted, "swept conntrack");
    Ok(())
}
