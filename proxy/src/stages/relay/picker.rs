//! Picks a backend from the table's pool, for one Service port.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use model::{List, ServicePort};
use parking_lot::Mutex;

use crate::stages::survey::{Count, Outcome};

/// How many clients' affinities one Service port remembers. Further clients are served without affinity.
const MAX_CLIENTS: usize = 65_536;
const PURGE_INTERVAL: Duration = Duration::from_secs(10);

pub struct Picker(Mutex<State>);

struct State {
    port: Arc<ServicePort>,
    /// Whose list each listener draws from. One that the port no longer needs serves on until no rule leads to it.
    sources: [Arc<ServicePort>; 2],
    /// Each client's backend, and when that is forgotten.
    clients: HashMap<IpAddr, (SocketAddr, Instant)>,
    next_purge: Instant,
    connections: HashMap<SocketAddr, u64>,
}

impl Picker {
    pub fn new(port: Arc<ServicePort>) -> Self {
        let sources = [port.clone(), port.clone()];
        Self(Mutex::new(State {
            port,
            sources,
            clients: HashMap::new(),
            next_purge: Instant::now(),
            connections: HashMap::new(),
        }))
    }

    pub fn port(&self) -> Arc<ServicePort> {
        self.0.lock().port.clone()
    }

    pub fn set_port(&self, port: Arc<ServicePort>) {
        let mut state = self.0.lock();
        if port.affinity_seconds.is_none() {
            state.clients = HashMap::new();
        }
        for list in List::ALL {
            if port.pool.count(list) > 0 || port.pool.used_lists().next().is_none() {
                state.sources[list as usize] = port.clone();
            }
        }
        state.connections.retain(|backend, _| port.keeps(*backend));
        state.port = port;
    }

    pub fn connected(&self, backend: SocketAddr) {
        *self.0.lock().connections.entry(backend).or_default() += 1;
    }

    pub fn counts(&self) -> Vec<Count> {
        let State { port, connections, .. } = &*self.0.lock();
        connections.iter().map(|(backend, value)| Count::new(Outcome::Connected(*backend), *value, &port.id)).collect()
    }

    pub fn is_sticky(&self) -> bool {
        self.0.lock().port.affinity_seconds.is_some()
    }

    pub fn keeps(&self, backend: SocketAddr) -> bool {
        self.0.lock().port.keeps(backend)
    }

    /// The client's own backend if it has one, or else any, but none of those that have `failed`.
    pub fn pick(&self, list: List, client: IpAddr, failed: &HashSet<SocketAddr>) -> Option<SocketAddr> {
        let State { port, sources, clients, next_purge, .. } = &mut *self.0.lock();
        let pool = &sources[list as usize].pool;
        let any = || {
            let draw = pool.in_slot(list, fastrand::usize(..pool.count(list).max(1))).filter(|it| !failed.contains(it));
            draw.or_else(|| fastrand::choice(Vec::from_iter(pool.slots(list).filter(|it| !failed.contains(it)))))
        };
        let Some(seconds) = port.affinity_seconds else { return any() };

        let now = Instant::now();
        if now >= *next_purge {
            clients.retain(|_, (_, until)| *until > now);
            *next_purge = now + PURGE_INTERVAL;
        }
        let known = clients.get(&client);
        let is_usable = |(backend, until): &&(SocketAddr, Instant)| {
            *until > now && !failed.contains(backend) && pool.has(list, *backend)
        };
        let backend = known.filter(is_usable).map(|(backend, _)| *backend).or_else(any)?;
        if known.is_some() || clients.len() < MAX_CLIENTS {
            clients.insert(client, (backend, now + Duration::from_secs(seconds.into())));
        }
        Some(backend)
    }
}
