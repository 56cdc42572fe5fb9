//! TCP NodePorts on loopback, for the modes that do not turn on `route_localnet`. A relay serves them.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use model::{Change, List, Notice, Protocol, ServicePort, Table};
use tokio::task::JoinHandle;

use super::picker::Picker;
use super::{Relay, tcp};
use crate::stages::{Error, Stage};

pub struct Loopback {
    relay: Arc<Relay>,
    address: Option<IpAddr>,
    listeners: HashMap<(u16, List), (Arc<Picker>, JoinHandle<()>)>,
    notices: Vec<Notice>,
}

/// A NodePort without backends gets no listener, and so is refused.
fn wanted(port: &ServicePort) -> Option<(u16, List)> {
    let frontend = port.node_port().filter(|it| it.key.protocol == Protocol::Tcp)?;
    Some((frontend.key.port, frontend.routes.node.list()?))
}

impl Loopback {
    pub fn new(relay: Arc<Relay>) -> Self {
        Self { relay, address: None, listeners: HashMap::new(), notices: Vec::new() }
    }

    fn serve(&mut self, port: &Arc<ServicePort>) {
        let Some((key @ (number, list), address)) = wanted(port).zip(self.address) else { return };
        if let Some((picker, _)) = self.listeners.get(&key) {
            return picker.set_port(port.clone());
        }
        match listen(SocketAddr::new(address, number)) {
            Ok(socket) => {
                let picker = Arc::new(Picker::new(port.clone()));
                let task = self.relay.runtime.spawn(tcp::serve(socket, self.relay.clone(), picker.clone(), list));
                self.listeners.insert(key, (picker, task));
            }
            Err(error) => {
                let message = format!("cannot serve NodePort {number} on loopback: {error}");
                self.notices.push(Notice::about_service(&port.id.service, "LocalhostNodePortFailed", message));
            }
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<socket2::Socket> {
    let socket = crate::node::socket_for(address, Protocol::Tcp)?;
    // The socket that holds the NodePort has this too, and never listens.
    socket.set_reuse_port(true)?;
    tcp::tune(&socket)?;
    socket.bind(&address.into())?;
    socket.listen(1024).map(|()| socket)
}

impl Stage for Loopback {
    fn prepare(&mut self, table: &Table, changes: &[Change]) -> Result<(), Error> {
        let heir = |number| table.port(&model::FrontendKey::node_port(number, Protocol::Tcp)).and_then(|it| wanted(it));
        let unwanted =
            changes.iter().filter_map(|it| wanted(it.old.as_deref()?)).filter(|key| heir(key.0) != Some(*key));
        unwanted.filter_map(|key| self.listeners.remove(&key)).for_each(|(_, task)| task.abort());
        Ok(())
    }

    fn write(&mut self, table: &Table, changes: &[Change]) -> Result<(), Error> {
        if std::mem::replace(&mut self.address, table.host.relayed_node_ports) == self.address {
            changes.iter().flat_map(|change| &change.new).for_each(|port| self.serve(port));
        } else {
            self.listeners.drain().for_each(|(_, (_, task))| task.abort());
            table.ports().for_each(|port| self.serve(port));
        }
        Ok(())
    }

    fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }
}
