//! The `healthCheckNodePort`s of one family, by which a load balancer finds the nodes that have local endpoints.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use model::{Change, HealthCheck, Name, Notice, ServicePort, Table};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use crate::health::Health;
use crate::http::{self, Response};
use crate::stages::{Drift, Error, Stage};

pub struct HealthChecks {
    runtime: Handle,
    health: Arc<Health>,
    /// A copy of the table's, as the thread that answers must never wait for that.
    served_in_part: Arc<Mutex<HashSet<Name>>>,
    addresses: Vec<IpAddr>,
    checks: HashMap<u16, Check>,
    notices: Vec<Notice>,
}

struct Check {
    /// The Service and its number of ready local endpoints.
    answer: Arc<Mutex<(Name, usize)>>,
    listeners: HashMap<IpAddr, JoinHandle<()>>,
    reported: bool,
}

impl HealthChecks {
    pub fn new(runtime: Handle, health: Arc<Health>) -> Self {
        let (served_in_part, addresses, checks, notices) = Default::default();
        Self { runtime, health, served_in_part, addresses, checks, notices }
    }

    fn open_missing(&mut self) {
        Vec::from_iter(self.checks.keys().copied()).into_iter().for_each(|port| self.listen(port));
    }

    fn listen(&mut self, port: u16) {
        let Some(check) = self.checks.get_mut(&port) else { return };
        let _context = self.runtime.enter();
        for address in self.addresses.iter().map(|address| SocketAddr::new(*address, port)) {
            if check.listeners.contains_key(&address.ip()) {
                continue;
            }
            match http::listen(address, false) {
                Ok(listener) => {
                    let (answer, health, in_part) =
                        (check.answer.clone(), self.health.clone(), self.served_in_part.clone());
                    let handle = Arc::new(move |_| {
                        let answer = answer.lock().clone();
                        let serves_all = !in_part.lock().contains(&answer.0);
                        std::future::ready(respond(&answer, serves_all && health.is_healthy(Instant::now())))
                    });
                    check.listeners.insert(address.ip(), tokio::spawn(http::serve(listener, handle)));
                }
                Err(error) if !std::mem::replace(&mut check.reported, true) => {
                    let message = format!("cannot serve the health check on {address}: {error}");
                    self.notices.push(Notice::about_service(
                        &check.answer.lock().0,
                        "FailedToStartServiceHealthcheck",
                        message,
                    ));
                }
                Err(_) => {}
            }
        }
    }

    /// Waits until the port is free, as its next user may be in the same sync.
    fn close(&self, listener: JoinHandle<()>) {
        listener.abort();
        _ = self.runtime.block_on(listener);
    }
}

impl Stage for HealthChecks {
    fn prepare(&mut self, _: &Table, changes: &[Change]) -> Result<(), Error> {
        let wanted = HashSet::<_>::from_iter(changes.iter().filter_map(|it| Some(check_of(&it.new)?.0.port)));
        for (old, _) in changes.iter().filter_map(|change| check_of(&change.old)) {
            if !wanted.contains(&old.port)
                && let Some(check) = self.checks.remove(&old.port)
            {
                check.listeners.into_values().for_each(|listener| self.close(listener));
            }
        }
        Ok(())
    }

    fn write(&mut self, table: &Table, changes: &[Change]) -> Result<(), Error> {
        *self.served_in_part.lock() = table.served_in_part().cloned().collect();
        let addresses = &table.host.health_check_addresses;
        if self.addresses != *addresses {
            let listeners = self.checks.values_mut().map(|check| &mut check.listeners);
            let retired: Vec<_> = listeners.flat_map(|it| it.extract_if(|at, _| !addresses.contains(at))).collect();
            retired.into_iter().for_each(|(_, listener)| self.close(listener));
            self.addresses = addresses.clone();
            self.open_missing();
        }
        for (check, service) in changes.iter().filter_map(|change| check_of(&change.new)) {
            let answer = (service.clone(), check.local_endpoints);
            let new =
                || Check { answer: Arc::new(Mutex::new(answer.clone())), listeners: HashMap::new(), reported: false };
            *self.checks.entry(check.port).or_insert_with(new).answer.lock() = answer.clone();
            self.listen(check.port);
        }
        Ok(())
    }

    fn look(&mut self, _: &Table, thorough: bool) -> Drift {
        if thorough {
            self.open_missing();
        }
        Drift::None
    }

    fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }
}

fn check_of(port: &Option<Arc<ServicePort>>) -> Option<(HealthCheck, &Name)> {
    let port = port.as_ref()?;
    Some((port.health_check?, &port.id.service))
}

/// The layout is kube-proxy's to the byte.
fn respond((service, count): &(Name, usize), healthy: bool) -> Response {
    let (namespace, name) = (Value::from(service.namespace()), Value::from(service.name()));
    let body = format!(
        "{{\n\t\"service\": {{\n\t\t\"namespace\": {namespace},\n\t\t\"name\": {name}\n\t}},\n\
         \t\"localEndpoints\": {count},\n\t\"serviceProxyHealthy\": {healthy}\n}}"
    );
    let mut response = http::verdict(*count > 0 && healthy, body);
    response.headers_mut().insert("x-load-balancing-endpoint-weight", (*count).into());
    response
}
