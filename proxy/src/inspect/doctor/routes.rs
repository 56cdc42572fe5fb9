//! How this node routes an address. Only the routing table is asked, and nothing is sent.

use std::net::IpAddr;

use futures_util::TryStreamExt;
use ipnet::IpNet;
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkInfo};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteType};
use rtnetlink::{Handle, RouteMessageBuilder};

use super::rules::Interface;

#[derive(Clone)]
pub struct Way {
    pub interface: Interface,
    pub gateway: Option<IpAddr>,
    pub is_local: bool,
    /// Whether the address is directly behind a bridge or a veth, as a pod of this node is.
    pub is_attached: bool,
}

pub struct Router(Option<Handle>);

impl Router {
    pub fn open() -> Self {
        Self(rtnetlink::new_connection().ok().map(|(connection, handle, _)| {
            tokio::spawn(connection);
            handle
        }))
    }

    pub async fn way_to(&self, address: IpAddr) -> Option<Way> {
        let handle = self.0.as_ref()?;
        let query = RouteMessageBuilder::<IpAddr>::new().destination_prefix(address, IpNet::from(address).prefix_len());
        let route = std::pin::pin!(handle.route().get(query.ok()?.build()).execute()).try_next().await.ok()??;
        let (mut index, mut gateway) = (None, None);
        for attribute in &route.attributes {
            match attribute {
                RouteAttribute::Oif(found) => index = Some(*found),
                RouteAttribute::Gateway(RouteAddress::Inet(found)) => gateway = Some(IpAddr::V4(*found)),
                RouteAttribute::Gateway(RouteAddress::Inet6(found)) => gateway = Some(IpAddr::V6(*found)),
                _ => {}
            }
        }
        let link = std::pin::pin!(handle.link().get().match_index(index?).execute()).try_next().await.ok()??;
        let (mut name, mut leads_to_pods) = (None, false);
        for attribute in link.attributes {
            match attribute {
                LinkAttribute::IfName(found) => name = Some(found),
                LinkAttribute::LinkInfo(details) => {
                    leads_to_pods =
                        details.iter().any(|it| matches!(it, LinkInfo::Kind(InfoKind::Bridge | InfoKind::Veth)));
                }
                _ => {}
            }
        }
        Some(Way {
            interface: Interface { name: name?, index: index? },
            gateway,
            is_local: route.header.kind == RouteType::Local,
            is_attached: leads_to_pods && gateway.is_none(),
        })
    }
}
