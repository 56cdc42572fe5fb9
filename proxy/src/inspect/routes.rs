//! How this node routes an address. Only the routing table is asked, and nothing is sent.

use std::net::IpAddr;

use futures_util::TryStreamExt;
use ipnet::IpNet;
use model::Family;
use netlink_packet_route::link::{InfoBridge, InfoData, InfoKind, LinkAttribute, LinkInfo};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteType};
use nix::errno::Errno;
use rtnetlink::{Handle, RouteMessageBuilder};

use super::rules::Interface;
use crate::node;

#[derive(Clone)]
pub struct Way {
    pub interface: Interface,
    pub gateway: Option<IpAddr>,
    pub is_local: bool,
    /// Whether the address is directly behind a bridge or a veth, as a pod of this node is.
    pub is_attached: bool,
    /// If it is directly behind one.
    pub bridge: Option<Bridge>,
}

/// Its own options, which beat the node's settings: for IPv4 and for IPv6.
#[derive(Clone, Copy, Default)]
pub struct Bridge([bool; 2]);

pub enum NoWay {
    Unroutable(&'static str),
    /// The kernel could not be asked.
    Unknown,
}

/// An address for documentation, which no rule or route should single out.
pub fn stranger(family: Family) -> IpAddr {
    family.pick([203, 0, 113, 113].into(), [0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 0x113].into())
}

impl Bridge {
    pub fn calls_netfilter(self, family: Family) -> bool {
        // Without the module there is no such setting, and the bridge's own option does nothing.
        node::bridges::calls_netfilter(family).is_some_and(|is_on| is_on || self.0[family as usize])
    }
}

impl Way {
    /// Whether the node forwards what arrives by this interface.
    pub fn forwards(&self, family: Family) -> bool {
        let is_on = |name: String| node::sysctl(&name).map(|value| value != "0");
        let own =
            |setting| is_on(format!("net/{}/conf/{}/{setting}", family.pick("ipv4", "ipv6"), self.interface.name));
        is_on(node::forwarding_setting(family).replace('.', "/")).unwrap_or(true)
            || own(family.pick("forwarding", "force_forwarding")).unwrap_or(false)
    }
}

pub struct Router(pub Option<Handle>);

impl Router {
    pub fn open() -> Self {
        Self(rtnetlink::new_connection().ok().map(|(connection, handle, _)| {
            tokio::spawn(connection);
            handle
        }))
    }

    pub async fn way_to(&self, address: IpAddr) -> Option<Way> {
        self.look_up(address).await.ok()
    }

    pub async fn look_up(&self, address: IpAddr) -> Result<Way, NoWay> {
        self.way_of(self.route(address, RouteFlags::empty()).await?).await.ok_or(NoWay::Unknown)
    }

    /// Whether no route but the default one covers the address.
    pub async fn is_by_default(&self, address: IpAddr) -> bool {
        self.route(address, RouteFlags::FibMatch).await.is_ok_and(|it| it.header.destination_prefix_length == 0)
    }

    async fn route(&self, address: IpAddr, flags: RouteFlags) -> Result<RouteMessage, NoWay> {
        let query = RouteMessageBuilder::<IpAddr>::new().destination_prefix(address, IpNet::from(address).prefix_len());
        let (handle, mut query) = (self.0.as_ref().ok_or(NoWay::Unknown)?, query.map_err(|_| NoWay::Unknown)?.build());
        query.header.flags |= flags;
        match std::pin::pin!(handle.route().get(query).execute()).try_next().await {
            Ok(route) => route.ok_or(NoWay::Unknown),
            Err(rtnetlink::Error::NetlinkError(error)) => Err(match Errno::from_raw(-error.raw_code()) {
                Errno::ENETUNREACH => NoWay::Unroutable("no route covers the address"),
                Errno::EHOSTUNREACH => NoWay::Unroutable("the route is of the type unreachable"),
                Errno::EACCES => NoWay::Unroutable("the route is of the type prohibit"),
                Errno::EINVAL => NoWay::Unroutable("the route is a blackhole"),
                _ => NoWay::Unknown,
            }),
            Err(_) => Err(NoWay::Unknown),
        }
    }

    async fn way_of(&self, route: RouteMessage) -> Option<Way> {
        let (mut index, mut gateway) = (None, None);
        for attribute in &route.attributes {
            match attribute {
                RouteAttribute::Oif(found) => index = Some(*found),
                RouteAttribute::Gateway(RouteAddress::Inet(found)) => gateway = Some(IpAddr::V4(*found)),
                RouteAttribute::Gateway(RouteAddress::Inet6(found)) => gateway = Some(IpAddr::V6(*found)),
                _ => {}
            }
        }
        let link =
            std::pin::pin!(self.0.as_ref()?.link().get().match_index(index?).execute()).try_next().await.ok()??;
        let (mut name, mut leads_to_pods, mut bridge) = (None, false, None);
        for attribute in link.attributes {
            match attribute {
                LinkAttribute::IfName(found) => name = Some(found),
                LinkAttribute::LinkInfo(details) => {
                    leads_to_pods =
                        details.iter().any(|it| matches!(it, LinkInfo::Kind(InfoKind::Bridge | InfoKind::Veth)));
                    bridge = details.iter().find_map(|it| match it {
                        LinkInfo::Data(InfoData::Bridge(options)) => Some(Bridge(
                            [InfoBridge::NfCallIpTables(true), InfoBridge::NfCallIp6Tables(true)]
                                .map(|it| options.contains(&it)),
                        )),
                        _ => None,
                    });
                }
                _ => {}
            }
        }
        Some(Way {
            interface: Interface { name: name?, index: index? },
            gateway,
            is_local: route.header.kind == RouteType::Local,
            is_attached: leads_to_pods && gateway.is_none(),
            bridge: bridge.filter(|_| gateway.is_none()),
        })
    }
}
