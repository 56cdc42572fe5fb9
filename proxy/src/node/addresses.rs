//! Follows the addresses on the host's interfaces.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use model::Update;
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::route::RouteAttribute;
use rtnetlink::{Handle, MulticastGroup};
use tracing::warn;

use super::tunnel::Device;
use crate::inbox::Sink;

/// Bounds the work when addresses change in a storm, as each pod's interface brings a link-local one.
const PAUSE: Duration = Duration::from_millis(50);

/// Sends the present addresses before it returns, and again whenever they change.
pub async fn follow(sink: Sink) -> io::Result<()> {
    // Subscribe first, then dump. Every event, a lost one included, is only a cue to dump again.
    let groups = [MulticastGroup::Ipv4Ifaddr, MulticastGroup::Ipv6Ifaddr];
    let (subscription, _, mut events) = rtnetlink::new_multicast_connection(&groups)?;
    // A socket of its own, so that a flood of events cannot cost the dump its answer.
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(subscription);
    tokio::spawn(connection);
    let mut known = dump(&handle).await.map_err(io::Error::other)?;
    sink.send(vec![Update::LocalAddresses(known.clone())]).await;
    tokio::spawn(async move {
        while events.next().await.is_some() {
            while let Some(Some(_)) = events.next().now_or_never() {}
            match dump(&handle).await {
                Ok(addresses) if addresses == known => {}
                Ok(addresses) => {
                    known = addresses;
                    sink.send(vec![Update::LocalAddresses(known.clone())]).await;
                }
                Err(error) => warn!(%error, "cannot read the host's addresses"),
            }
            tokio::time::sleep(PAUSE).await;
        }
    });
    Ok(())
}

pub async fn present() -> io::Result<Vec<IpAddr>> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    dump(&handle).await.map_err(io::Error::other)
}

/// The interface by which the host would reach `address`, and so by which its packets should arrive.
pub async fn interface_towards(address: IpAddr) -> Option<String> {
    let (connection, handle, _) = rtnetlink::new_connection().ok()?;
    tokio::spawn(connection);
    let query = rtnetlink::RouteMessageBuilder::<IpAddr>::new()
        .destination_prefix(address, if address.is_ipv4() { 32 } else { 128 });
    let route = std::pin::pin!(handle.route().get(query.ok()?.build()).execute()).try_next().await.ok()??;
    let index =
        route.attributes.iter().find_map(|it| if let RouteAttribute::Oif(index) = it { Some(*index) } else { None })?;
    nix::net::if_::if_indextoname(index).ok()?.into_string().ok()
}

async fn dump(handle: &Handle) -> Result<Vec<IpAddr>, rtnetlink::Error> {
    handle
        .address()
        .get()
        .execute()
        .try_filter_map(|message| async move {
            Ok(own_address(&message).filter(|_| Device::with_index(message.header.index).is_none()))
        })
        .try_collect()
        .await
}

pub fn own_address(message: &AddressMessage) -> Option<IpAddr> {
    let (mut local, mut address) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(found) => local = Some(*found),
            // On a point-to-point link this one is the peer's.
            AddressAttribute::Address(found) => address = Some(*found),
            _ => {}
        }
    }
    local.or(address).filter(|address| !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()))
}
