//! Keeps each NodePort bound, so that no other program takes one unawares.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::path::Path;

use model::{Change, Family, FrontendKey, Notice, Protocol, ServicePort, Table};
use socket2::Socket;

use crate::stages::{Drift, Error, Stage};

pub struct HeldPorts {
    family: Family,
    /// Ports past this many go unheld, so that they never use up the process's descriptors.
    limit: usize,
    /// Whether a listener on loopback may share a TCP port.
    is_shared: bool,
    held: HashMap<FrontendKey, Socket>,
    /// Ports that could not be bound, to be tried again.
    missed: HashSet<FrontendKey>,
    notices: Vec<Notice>,
}

impl HeldPorts {
    pub fn new(family: Family, limit: usize, is_shared: bool) -> Self {
        Self { family, limit, is_shared, held: HashMap::new(), missed: HashSet::new(), notices: Vec::new() }
    }

    fn hold(&mut self, key: FrontendKey) -> io::Result<()> {
        // Opening an SCTP socket would load the kernel's module, which breaks SCTP stacks in user space. Without
        // the module no program can bind the port either.
        if key.protocol == Protocol::Sctp && !Path::new("/proc/net/sctp").exists() {
            return Ok(());
        }
        if self.held.len() >= self.limit {
            return Err(io::Error::other("too many NodePorts for the limit on open files"));
        }
        // No SO_REUSEADDR, or others could share the port. No listen, so connects that miss the rules are refused.
        let address = SocketAddr::new(self.family.unspecified(), key.port);
        let socket = crate::node::socket_for(address, key.protocol)?;
        socket.set_recv_buffer_size(0)?;
        socket.set_reuse_port(self.is_shared && key.protocol == Protocol::Tcp)?;
        socket.bind(&address.into())?;
        self.held.insert(key, socket);
        self.missed.remove(&key);
        Ok(())
    }
}

impl Stage for HeldPorts {
    /// Before its rules go, or the socket that holds a port would swallow datagrams that should be refused.
    fn prepare(&mut self, table: &Table, changes: &[Change]) -> Result<(), Error> {
        for key in changes.iter().filter_map(|it| node_port(it.old.as_deref()?)).filter(|key| table.port(key).is_none())
        {
            self.held.remove(&key);
            self.missed.remove(&key);
        }
        Ok(())
    }

    fn write(&mut self, _: &Table, changes: &[Change]) -> Result<(), Error> {
        for (key, id) in changes.iter().filter_map(|change| Some((node_port(change.new.as_deref()?)?, &change.id))) {
            if !self.held.contains_key(&key)
                && let Err(error) = self.hold(key)
                && self.missed.insert(key)
            {
                let message =
                    format!("cannot hold {key} ({}): {error}; the Service gets its traffic all the same", self.family);
                self.notices.push(Notice::about_service(&id.service, "NodePortNotHeld", message));
            }
        }
        Ok(())
    }

    fn look(&mut self, _: &Table, thorough: bool) -> Drift {
        if thorough {
            self.missed.clone().into_iter().for_each(|key| _ = self.hold(key));
        }
        Drift::None
    }

    fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }
}

fn node_port(port: &ServicePort) -> Option<FrontendKey> {
    Some(port.node_port()?.key)
}
