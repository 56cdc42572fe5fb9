//! Picks a backend from the table's pool, for one Service port.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use model::{Algorithm, List, ServicePort};
use parking_lot::Mutex;

use crate::stages::survey::{Count, Outcome};

/// How many clients' affinities one Service port remembers. Further clients are served without affinity.
const MAX_CLIENTS: usize = 65_536;
const PURGE_INTERVAL: Duration = Duration::from_secs(10);
const SHUNNED_FOR: Duration = Duration::from_secs(1);

pub struct Picker(Mutex<State>);

struct State {
    port: Arc<ServicePort>,
    /// Whose list each listener draws from. One that the port no longer needs serves on until no rule leads to it.
    sources: [Arc<ServicePort>; 2],
    /// Each client's backend, and when that is forgotten.
    clients: HashMap<IpAddr, (SocketAddr, Instant)>,
    next_purge: Instant,
    connections: HashMap<SocketAddr, u64>,
    loads: HashMap<SocketAddr, Load>,
}

#[derive(Clone, Copy, Default)]
struct Load {
    open: u32,
    shunned_until: Option<Instant>,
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
            loads: HashMap::new(),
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
        state.loads.retain(|backend, load| load.open > 0 || port.keeps(*backend));
        state.port = port;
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

    /// The client's own backend if it has one, or else the algorithm's, but none of those that have `failed`.
    pub fn pick(self: &Arc<Self>, list: List, client: SocketAddr, failed: &HashSet<SocketAddr>) -> Option<Pick> {
        let (state, now) = (&mut *self.0.lock(), Instant::now());
        let backend = match state.port.affinity_seconds {
            Some(seconds) => state.recall(list, client, failed, now, Duration::from_secs(seconds.into())),
            None => state.draw(list, client, failed, now),
        }?;
        state.loads.entry(backend).or_default().open += 1;
        Some(Pick { backend, picker: self.clone() })
    }
}

impl State {
    fn recall(
        &mut self,
        list: List,
        client: SocketAddr,
        failed: &HashSet<SocketAddr>,
        now: Instant,
        memory: Duration,
    ) -> Option<SocketAddr> {
        if now >= self.next_purge {
            self.clients.retain(|_, (_, until)| *until > now);
            self.next_purge = now + PURGE_INTERVAL;
        }
        let known = self.clients.get(&client.ip());
        let is_usable = |(backend, until): &&(SocketAddr, Instant)| {
            *until > now && !failed.contains(backend) && self.sources[list as usize].pool.has(list, *backend)
        };
        let backend =
            known.filter(is_usable).map(|(backend, _)| *backend).or_else(|| self.draw(list, client, failed, now))?;
        if known.is_some() || self.clients.len() < MAX_CLIENTS {
            self.clients.insert(client.ip(), (backend, now + memory));
        }
        Some(backend)
    }

    fn draw(&self, list: List, client: SocketAddr, failed: &HashSet<SocketAddr>, now: Instant) -> Option<SocketAddr> {
        let (pool, is_left) = (&self.sources[list as usize].pool, |backend: &SocketAddr| !failed.contains(backend));
        if pool.algorithm().is_hash() {
            return pool.hashed(list, client).find(is_left);
        }
        let drawn = pool.in_slot(list, fastrand::usize(..pool.count(list).max(1))).filter(is_left);
        let drawn =
            drawn.or_else(|| fastrand::choice(Vec::from_iter(pool.slots(list).map(|it| it.1).filter(is_left))))?;
        if pool.algorithm() != Algorithm::LeastConnections {
            return Some(drawn);
        }
        // The draw has chosen a group, so that each keeps its percentage.
        let load = |(backend, weight): (SocketAddr, u32)| {
            let Load { open, shunned_until } = self.loads.get(&backend).copied().unwrap_or_default();
            let busy = (u64::from(open) << 16) / u64::from(weight);
            (shunned_until.is_some_and(|until| until > now), busy, fastrand::u32(..) / weight, backend)
        };
        let peers =
            Vec::from_iter(pool.weights(list).filter(|(it, _)| is_left(it) && pool.group(*it) == pool.group(drawn)));
        // One that is still warming up gets no more than the draw gives it.
        let warm = peers.iter().map(|(_, weight)| *weight).max()?;
        peers
            .into_iter()
            .filter(|(backend, weight)| *weight == warm || *backend == drawn)
            .map(load)
            .min()
            .map(|(.., backend)| backend)
    }
}

/// A backend, which has one more open connection for as long as this lives.
pub struct Pick {
    pub backend: SocketAddr,
    picker: Arc<Picker>,
}

impl Pick {
    pub fn connected(&self) {
        *self.picker.0.lock().connections.entry(self.backend).or_default() += 1;
    }

    /// A backend that refuses has the fewest connections, and would otherwise be tried first every time.
    pub fn failed(&self) {
        self.picker.0.lock().loads.entry(self.backend).or_default().shunned_until = Some(Instant::now() + SHUNNED_FOR);
    }
}

impl Drop for Pick {
    fn drop(&mut self) {
        self.picker.0.lock().loads.entry(self.backend).and_modify(|load| load.open -= 1);
    }
}
