//! Removes what kube-proxy's ipvs mode left: its link, its virtual servers and its ipsets. Others' servers stay.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::TryStreamExt;
use model::Protocol;
use nfnetlink::{Attributes, Request, Socket};
use tracing::info;

use super::Error;
use crate::node::addresses;

const ATTEMPTS: usize = 100;
const LINK: &str = "kube-ipvs0";
/// What follows `KUBE-` or `KUBE-6-`, in part where the name has variants or is cut short.
const SETS: [&str; 7] =
    ["CLUSTER-IP", "LOOP-BACK", "EXTERNAL-IP", "LOAD-BALANCER", "NODE-PORT", "HEALTH-CHECK-NODE-PORT", "IPVS-IPS"];

/// From linux/genetlink.h and linux/ip_vs.h.
mod genl {
    pub const CONTROLLER: u16 = 0x10;
    pub const GET_FAMILY: u8 = 3;
    pub const FAMILY_ID: u16 = 1;
    pub const FAMILY_NAME: u16 = 2;
    pub const DELETE_SERVICE: u8 = 3;
    pub const GET_SERVICE: u8 = 4;
    pub const SERVICE: u16 = 1;
    pub const FAMILY: u16 = 1;
    pub const PROTOCOL: u16 = 2;
    pub const ADDRESS: u16 = 3;
    pub const PORT: u16 = 4;
}

/// From linux/netfilter/ipset/ip_set.h.
mod ipset {
    pub const SUBSYSTEM: u8 = 6;
    pub const DESTROY: u8 = 3;
    pub const LIST: u8 = 7;
    pub const PROTOCOL: u16 = 1;
    pub const VERSION: u8 = 6;
    pub const NAME: u16 = 2;
    pub const MEMBERS: u16 = 8;
    pub const PORT: u16 = 4;
}

pub fn has_ipvs() -> bool {
    nix::net::if_::if_nametoindex(LINK).is_ok()
}

/// Returns whether there was anything. The link goes last, as it is the record of which servers are kube-proxy's.
pub async fn remove_servers() -> Result<bool, Error> {
    let Ok(index) = nix::net::if_::if_nametoindex(LINK) else { return Ok(false) };
    let (connection, handle, _) = rtnetlink::new_connection().map_err(|error| Error::Link(error.to_string()))?;
    tokio::spawn(connection);
    let failed = |error: rtnetlink::Error| Error::Link(error.to_string());
    let all: Vec<_> = handle.address().get().execute().try_collect().await.map_err(failed)?;
    let on = |wanted: bool| {
        all.iter().filter(|it| (it.header.index == index) == wanted).filter_map(addresses::own_address).collect()
    };
    let (service_addresses, node_addresses) = (on(true), on(false));
    crate::off_thread(move || delete_servers(&service_addresses, &node_addresses)).await?;
    handle.link().del(index).execute().await.map_err(failed)?;
    Ok(true)
}

fn delete_servers(service_addresses: &HashSet<IpAddr>, node_addresses: &HashSet<IpAddr>) -> Result<(), Error> {
    let mut node_ports = HashSet::new();
    each_set(|name, members| {
        let protocol = Protocol::ALL.into_iter().find(|it| {
            name.ends_with(&format!("NODE-PORT-{}", it.name().to_uppercase()))
                || name.contains(&format!("NODE-PORT-{}-HASH", it.name().to_uppercase()))
        });
        let ports = members.iter().filter_map(|(_, member)| member.get(ipset::PORT)?.array::<2>());
        node_ports.extend(ports.filter_map(|port| Some((protocol? as u16, port))));
    });

    let mut socket = Socket::open_generic()?;
    let lookup = Request::generic(genl::CONTROLLER, genl::GET_FAMILY).text(genl::FAMILY_NAME, "IPVS");
    let id = match socket.ask(&lookup, |answer| answer.attributes().get(genl::FAMILY_ID)?.array()) {
        Err(error) if error.is_not_found() => return Ok(()),
        id => u16::from_ne_bytes(id?),
    };
    let deletion = |service: Attributes<'_>| {
        let number = |kind| service.get(kind)?.array().map(u16::from_ne_bytes);
        let (octets, port) = (service.get(genl::ADDRESS)?.array::<16>()?, service.get(genl::PORT)?.array::<2>()?);
        let is_ipv4 = i32::from(number(genl::FAMILY)?) == nix::libc::AF_INET;
        let address = if is_ipv4 { IpAddr::from(*octets.first_chunk::<4>()?) } else { octets.into() };
        let is_node_port = node_addresses.contains(&address) && node_ports.contains(&(number(genl::PROTOCOL)?, port));
        let key = |request: Request| {
            service
                .iter()
                .filter(|(kind, _)| *kind <= genl::PORT)
                .fold(request, |it, (kind, value)| it.attribute(kind, value.bytes()))
        };
        let server = (number(genl::PROTOCOL)?, SocketAddr::new(address, u16::from_be_bytes(port)));
        (service_addresses.contains(&address) || is_node_port)
            .then(|| (server, Request::generic(id, genl::DELETE_SERVICE).nested(genl::SERVICE, key)))
    };
    let mut deletions = HashMap::new();
    socket.dump(&Request::generic(id, genl::GET_SERVICE), |message| {
        deletions.extend(message.attributes().get(genl::SERVICE).and_then(deletion))
    })?;
    delete_keeping_connections(&mut socket, &deletions)
}

/// IPVS deletes a server's conntrack entries a moment after the server. Each open TCP connection then gets a new entry,
/// by which NAT carries it on; one that sends a packet in between is lost. UDP flows start afresh under our rules.
fn delete_keeping_connections(
    socket: &mut Socket,
    deletions: &HashMap<(u16, SocketAddr), Request>,
) -> Result<(), Error> {
    let (mut table, mut open) = (conntrack::Table::open()?, HashMap::<_, Vec<_>>::new());
    for ipv6 in [false, true] {
        let filter = conntrack::Filter { ipv6, protocol: Protocol::Tcp as u8, ..Default::default() };
        table.for_each(&filter, |flow| {
            let server = (u16::from(flow.protocol), flow.destination);
            if deletions.contains_key(&server) {
                open.entry(server).or_default().extend(flow.successor());
            }
        })?;
    }
    let (found, mut lost) = (open.values().map(Vec::len).sum::<usize>(), 0);
    for (server, deletion) in deletions {
        socket.tell(deletion, 0)?;
        let mut waiting = open.remove(server).unwrap_or_default();
        persist(Duration::from_millis(1), || {
            waiting.retain(|successor| !table.add(successor));
            waiting.is_empty()
        });
        lost += waiting.len();
    }
    info!(
        servers = deletions.len(),
        connections_kept = found - lost,
        connections_lost = lost,
        "removed kube-proxy's virtual servers"
    );
    Ok(())
}

/// Repeats `attempt` until it succeeds or [`ATTEMPTS`] are spent.
fn persist(pause: Duration, mut attempt: impl FnMut() -> bool) {
    for _ in 0..ATTEMPTS {
        if attempt() {
            return;
        }
        std::thread::sleep(pause);
    }
}

/// Call once no rule refers to them. One that another program still uses is refused, and stays.
pub fn remove_sets() {
    let mut names = HashSet::new();
    each_set(|name, _| _ = names.insert(name.to_owned()));
    let Ok(mut socket) = Socket::open() else { return };
    // The kernel frees deleted nftables rules in the background, and until then they hold their sets.
    persist(Duration::from_millis(10), || {
        names.retain(|name| socket.tell(&set_request(ipset::DESTROY).text(ipset::NAME, name), 0).is_err());
        names.is_empty()
    });
}

/// Visits each of kube-proxy's sets, a large one more than once. A kernel without ipset has none.
fn each_set(mut visit: impl FnMut(&str, Attributes<'_>)) {
    let is_kube_proxys = |name: &&str| {
        let rest = name.strip_prefix("KUBE-6-").or_else(|| name.strip_prefix("KUBE-"));
        rest.is_some_and(|rest| SETS.iter().any(|start| rest.starts_with(start)))
    };
    _ = Socket::open().and_then(|mut socket| {
        socket.dump(&set_request(ipset::LIST), |message| {
            let attributes = message.attributes();
            if let Some(name) = attributes.get(ipset::NAME).and_then(Attributes::text).filter(is_kube_proxys) {
                visit(name, attributes.get(ipset::MEMBERS).unwrap_or_default());
            }
        })
    });
}

fn set_request(command: u8) -> Request {
    Request::new(ipset::SUBSYSTEM, command, nix::libc::AF_INET as u8).attribute(ipset::PROTOCOL, &[ipset::VERSION])
}
