//! Tells the edge path of the flows that conntrack carries, so that it takes neither them nor their source ports.

use std::collections::HashSet;
use std::net::SocketAddr;

use conntrack::{Filter, Table};
use ebpf::edge::{Flows, Ports};
use model::{Family, FrontendKey, Protocol};

#[derive(Default)]
pub struct Seed {
    /// The client and the destination of each translated UDP flow. A TCP flow needs none, as only a SYN starts one.
    udp_flows: Vec<(SocketAddr, SocketAddr)>,
    /// The source and the backend of flows that were masqueraded into the range before the rules kept out of it.
    reservations: HashSet<(u8, SocketAddr, SocketAddr)>,
}

impl Seed {
    pub fn read(table: &mut Table, family: Family, ports: Ports, with_udp: bool) -> Result<Self, conntrack::Error> {
        let mut seed = Self::default();
        for protocol in [Protocol::Tcp].into_iter().chain(with_udp.then_some(Protocol::Udp)) {
            let filter = Filter { ipv6: family == Family::V6, protocol: protocol as u8, ..Filter::default() };
            table.for_each(&filter, |flow| {
                if protocol == Protocol::Udp && flow.is_translated() {
                    seed.udp_flows.push((flow.client, flow.destination));
                }
                if flow.is_translated() && flow.seen_client != flow.client && ports.contains(flow.seen_client.port()) {
                    seed.reservations.insert((flow.protocol, flow.seen_client, flow.server));
                }
            })?;
        }
        Ok(seed)
    }

    pub fn write(&self, flows: &mut Flows, table: &model::Table) -> Result<(), ebpf::Error> {
        let is_exposed = |at: SocketAddr| {
            let port = table.port_at(at, Protocol::Udp);
            port.is_some_and(|port| {
                port.cluster_frontend().is_none_or(|it| it.key != FrontendKey::at(at, Protocol::Udp))
            })
        };
        for &(client, destination) in self.udp_flows.iter().filter(|(_, destination)| is_exposed(*destination)) {
            flows.leave_to_kernel(Protocol::Udp as u8, client, destination)?;
        }
        self.reservations.iter().try_for_each(|&(protocol, source, backend)| flows.reserve(protocol, source, backend))
    }

    pub fn into_reservations(self) -> HashSet<(u8, SocketAddr, SocketAddr)> {
        self.reservations
    }
}
