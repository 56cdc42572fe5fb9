//! Counts the connections of least-connections ports in conntrack, for the model. Without such a port it has no thread.

mod counter;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use model::{Algorithm, Change, Family, FrontendKey, Notice, PortId, ServicePort, Table};
use parking_lot::{Condvar, Mutex};

use self::counter::Counter;
use super::survey::{Count, Outcome};
use super::{Error, PortStatus, Stage, Tables};
use crate::inbox::Sink;

/// Shared by both families.
#[derive(Clone)]
pub struct Recount {
    state: Arc<Mutex<State>>,
    changed: Arc<Condvar>,
    tables: Tables,
}

#[derive(Default)]
struct State {
    ports: HashMap<(Family, PortId), Counted>,
    /// Whether a port's backends have changed since the last count.
    is_outdated: bool,
    /// Taken by the thread.
    sink: Option<Sink>,
    notices: Vec<Notice>,
}

struct Counted {
    port: Arc<ServicePort>,
    /// Whether the last count found any connection. `None` before the first, to which none is new.
    was_busy: Option<bool>,
    /// All the new connections that the counts have shown, for `--service-metrics`.
    totals: HashMap<SocketAddr, u64>,
}

impl Recount {
    pub fn new(tables: Tables, sink: Option<Sink>) -> Self {
        Self { state: Arc::new(Mutex::new(State { sink, ..State::default() })), changed: Arc::default(), tables }
    }

    fn start(&self, state: &mut State) -> Result<(), Error> {
        let Some(sink) = state.sink.clone().filter(|_| !state.ports.is_empty()) else { return Ok(()) };
        let counter = Counter::new(self.clone(), conntrack::Table::open()?, sink);
        std::thread::Builder::new().name("recount".into()).spawn(|| counter.run()).map_err(Error::Thread)?;
        state.sink = None;
        Ok(())
    }
}

fn counted(port: &Option<Arc<ServicePort>>) -> Option<&Arc<ServicePort>> {
    port.as_ref().filter(|it| it.pool.algorithm() == Algorithm::LeastConnections)
}

impl Stage for Recount {
    fn prepare(&mut self, table: &Table, changes: &[Change]) -> Result<(), Error> {
        let mut state = self.state.lock();
        for Change { id, new, .. } in changes.iter().filter(|it| counted(&it.old).or(counted(&it.new)).is_some()) {
            let key = (table.host.family, id.clone());
            let before = state.ports.remove(&key);
            let Some(port) = counted(new).cloned() else { continue };
            state.is_outdated |= before.as_ref().is_none_or(|it| it.port.pool.serving().ne(port.pool.serving()));
            let (was_busy, mut totals) = before.map(|it| (it.was_busy, it.totals)).unwrap_or_default();
            totals.retain(|backend, _| port.keeps(*backend));
            state.ports.insert(key, Counted { port, was_busy, totals });
        }
        if state.is_outdated {
            self.changed.notify_all();
        }
        self.start(&mut state)
    }

    fn write(&mut self, _: &Table, _: &[Change]) -> Result<(), Error> {
        Ok(())
    }

    fn rewrite(&mut self, _: &Table, _: &[FrontendKey]) -> Result<(), Error> {
        self.start(&mut self.state.lock())
    }

    fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.state.lock().notices)
    }

    fn status(&self, port: &ServicePort, status: &mut PortStatus) {
        if let Some(counted) = self.state.lock().ports.get(&(Family::of(port.cluster_ip), port.id.clone())) {
            let count =
                |(backend, total): (&SocketAddr, &u64)| Count::new(Outcome::Connected(*backend), *total, &port.id);
            status.counts.extend(counted.totals.iter().map(count));
            status.counts_all = true;
        }
    }
}
