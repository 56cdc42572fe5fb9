//! Follows the devices that the operator has named, and their addresses.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use netlink_packet_route::address::{AddressHeaderFlags, AddressMessage, AddressScope};
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkLayerType, LinkMessage};
use rtnetlink::{Handle, MulticastGroup};
use tracing::warn;

use super::Keeper;
use crate::node::addresses::own_address;
use crate::node::tunnel::Device;

/// Bounds the work while pods' interfaces come and go.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// Why the edge path cannot run on it, if it cannot.
    pub obstacle: Option<&'static str>,
    pub is_veth: bool,
    /// Those that could be a flow's source, the likeliest to stay first.
    pub addresses: Vec<IpAddr>,
}

/// Tells `keeper` of the present devices before it returns, and again whenever they change.
pub async fn follow_devices(patterns: Vec<String>, keeper: Arc<Keeper>) -> io::Result<()> {
    let groups = [MulticastGroup::Link, MulticastGroup::Ipv4Ifaddr, MulticastGroup::Ipv6Ifaddr];
    let (subscription, _, mut events) = rtnetlink::new_multicast_connection(&groups)?;
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(subscription);
    tokio::spawn(connection);
    keeper.set_links(dump(&handle, &patterns).await.map_err(io::Error::other)?);
    tokio::spawn(async move {
        while events.next().await.is_some() {
            while let Some(Some(_)) = events.next().now_or_never() {}
            match dump(&handle, &patterns).await {
                Ok(links) => keeper.set_links(links),
                Err(error) => warn!(%error, "cannot read the host's devices"),
            }
            tokio::time::sleep(PAUSE).await;
        }
    });
    Ok(())
}

async fn dump(handle: &Handle, patterns: &[String]) -> Result<Vec<Link>, rtnetlink::Error> {
    let links: Vec<LinkMessage> = handle.link().get().execute().try_collect().await?;
    let mut addresses: Vec<AddressMessage> = handle.address().get().execute().try_collect().await?;
    let unfit = AddressHeaderFlags::Secondary | AddressHeaderFlags::Tentative | AddressHeaderFlags::Deprecated;
    addresses.retain(|it| it.header.scope == AddressScope::Universe && !it.header.flags.intersects(unfit));
    // An address with no subnet is often one that moves between nodes.
    addresses.sort_by_key(|it| {
        own_address(it).map(|address| it.header.prefix_len == if address.is_ipv4() { 32 } else { 128 })
    });
    let links = links
        .iter()
        .filter(|it| Device::with_index(it.header.index).is_none())
        .map(|message| link(message, &addresses));
    Ok(links.filter(|link| patterns.iter().any(|pattern| matches(pattern, &link.name))).collect())
}

fn link(message: &LinkMessage, addresses: &[AddressMessage]) -> Link {
    let index = message.header.index;
    let mut link = Link {
        index,
        name: String::new(),
        obstacle: (message.header.link_layer_type != LinkLayerType::Ether).then_some("it has no Ethernet header"),
        is_veth: false,
        addresses: addresses.iter().filter(|it| it.header.index == index).filter_map(own_address).collect(),
    };
    for attribute in &message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name.clone(),
            LinkAttribute::Controller(_) => link.obstacle = Some("it is a port of another device"),
            LinkAttribute::LinkInfo(info) => link.is_veth = info.contains(&LinkInfo::Kind(InfoKind::Veth)),
            _ => {}
        }
    }
    link
}

/// A `*` stands for any text.
fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, more)) = pattern.split_once('*') else { return pattern == name };
    name.strip_prefix(start)
        .is_some_and(|rest| (0..=rest.len()).filter_map(|at| rest.get(at..)).any(|end| matches(more, end)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names() {
        for (pattern, name) in [("eth0", "eth0"), ("eth*", "eth"), ("en*s*", "enp3s0"), ("*.1", "flannel.1.1")] {
            assert!(matches(pattern, name), "{pattern} {name}");
        }
        for (pattern, name) in [("eth0", "eth01"), ("eth*", "veth0"), ("*.1", "flannel.10"), ("a*a", "a")] {
            assert!(!matches(pattern, name), "{pattern} {name}");
        }
    }
}
