//! The tunnel's two VXLAN devices, each with the rule and the route by which the rules' copies reach it.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr};

use futures_util::TryStreamExt;
use model::{Family, Tunnel, Uplink};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::AddressScope;
use netlink_packet_route::link::{
    AfSpecInet, AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InetDevConf, InfoData, InfoVxlan, LinkAttribute, LinkFlags,
    LinkInfo, LinkMessage,
};
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteMetric, RouteProtocol};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use nix::libc;
use rtnetlink::{Handle, LinkUnspec, LinkVxlan, RouteMessageBuilder};

use crate::node::addresses::own_address;
use crate::node::tunnel::{self, Device};
use crate::stages::nftables::{self, Kernel};

/// Over IPv4 the outer packet is fragmented if it must be, so the device takes any packet.
const LARGEST_PACKET: u32 = 65_000;
const LEAST_IPV6_MTU: u32 = 1280;
/// A device without an IPv4 address fails even the loose check of the reverse path.
const PLACEHOLDER: Ipv4Addr = Ipv4Addr::new(127, 70, 76, 1);
const LOOSE: i32 = 2;
/// Before the rules of VPNs and network plugins. It matches only what is bound to the device.
const RULE_PRIORITY: u32 = 8;
const LOCK_MTU: u32 = 1 << 2;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot open a netlink socket: {0}")]
    Socket(#[from] io::Error),
    #[error("the kernel refuses to {action}: {source}{}", cure(source))]
    Refused { action: &'static str, source: io::Error },
    #[error(transparent)]
    Nftables(#[from] nftables::Error),
    #[error("no interface has the Node's address {0}, which the tunnel must send from")]
    NoInterface(IpAddr),
    #[error("another device has the name {} or the index {}; remove it", .0.name(), .0.index())]
    Taken(Device),
}

fn cure(error: &io::Error) -> &'static str {
    match error.kind() {
        ErrorKind::AddrInUse => {
            "; another program has the tunnel's port, so give every node another --direct-return-port"
        }
        ErrorKind::Unsupported => "; it needs the module vxlan, and policy routing",
        ErrorKind::PermissionDenied => "; run with CAP_NET_ADMIN",
        _ => "",
    }
}

pub(super) fn cannot(action: &'static str) -> impl Fn(rtnetlink::Error) -> Error {
    move |error| match error {
        rtnetlink::Error::NetlinkError(message) => Error::Refused { action, source: message.to_io() },
        other => Error::Refused { action, source: io::Error::other(other) },
    }
}

/// Takes a refusal with this number for `None`.
pub(super) fn unless<T>(number: i32, result: Result<T, rtnetlink::Error>) -> Result<Option<T>, rtnetlink::Error> {
    match result {
        Err(rtnetlink::Error::NetlinkError(message)) if message.raw_code() == -number => Ok(None),
        other => other.map(Some),
    }
}

pub(super) fn connect() -> io::Result<Handle> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    Ok(handle)
}

async fn link(netlink: &Handle, index: u32) -> Result<Option<LinkMessage>, Error> {
    let found = std::pin::pin!(netlink.link().get().match_index(index).execute()).try_next().await;
    Ok(unless(libc::ENODEV, found).map_err(cannot("show a device"))?.flatten())
}

fn vxlan_settings(link: &LinkMessage) -> &[InfoVxlan] {
    let infos = link
        .attributes
        .iter()
        .filter_map(|it| if let LinkAttribute::LinkInfo(infos) = it { Some(infos) } else { None });
    let settings =
        infos.flatten().find_map(|it| if let LinkInfo::Data(InfoData::Vxlan(it)) = it { Some(it) } else { None });
    settings.map_or(&[], Vec::as_slice)
}

/// The index of the interface for each address.
async fn addresses(netlink: &Handle) -> Result<Vec<(IpAddr, u32)>, Error> {
    let all: Vec<_> = netlink.address().get().execute().try_collect().await.map_err(cannot("list the addresses"))?;
    Ok(all.iter().filter_map(|it| Some((own_address(it)?, it.header.index))).collect())
}

/// An address on `lo` is reached over other links, whose MTU is taken to be the usual one.
async fn uplink_at(netlink: &Handle, addresses: &[(IpAddr, u32)], address: IpAddr) -> Result<Option<Uplink>, Error> {
    let Some((_, index)) = addresses.iter().find(|it| it.0 == address) else { return Ok(None) };
    let Some(link) = link(netlink, *index).await? else { return Ok(None) };
    let mtu = link.attributes.iter().find_map(|it| if let LinkAttribute::Mtu(mtu) = it { Some(*mtu) } else { None });
    let mtu = mtu.map(|mtu| if link.header.flags.contains(LinkFlags::Loopback) { 1500 } else { mtu });
    let name =
        link.attributes.into_iter().find_map(|it| if let LinkAttribute::IfName(it) = it { Some(it) } else { None });
    Ok(name.zip(mtu).map(|(name, mtu)| Uplink { name, mtu }))
}

pub(super) async fn inherited_uplink(netlink: &Handle) -> Result<Option<Uplink>, Error> {
    let device = link(netlink, Device::First.index()).await?;
    let local = device.iter().flat_map(vxlan_settings).find_map(|setting| match setting {
        InfoVxlan::Local(address) => Some(IpAddr::from(*address)),
        InfoVxlan::Local6(address) => Some(IpAddr::from(*address)),
        _ => None,
    });
    let Some(local) = local else { return Ok(None) };
    uplink_at(netlink, &addresses(netlink).await?, local).await
}

/// Brings both devices in line with `tunnel`. Returns the interface beneath them, and notes in `done` what it had to do.
pub(super) async fn ensure(
    netlink: &Handle,
    tunnel: &Tunnel,
    families: &[Family],
    done: &mut Vec<String>,
) -> Result<Uplink, Error> {
    let (addresses, own) = (addresses(netlink).await?, tunnel.own.address);
    let uplink = uplink_at(netlink, &addresses, own).await?.ok_or(Error::NoInterface(own))?;
    let tunnel = Tunnel { mtu: uplink.mtu, ..*tunnel };
    let mtu = if own.is_ipv4() { LARGEST_PACKET } else { tunnel.inner_mtu().max(LEAST_IPV6_MTU) };
    for device in Device::ALL {
        let is_new = make(netlink, &tunnel, device).await?;
        let was_unset = set_up(netlink, &tunnel, device, mtu).await?;
        let lacks_address = is_new || !addresses.contains(&(PLACEHOLDER.into(), device.index()));
        if lacks_address {
            let mut request = netlink.address().add(device.index(), PLACEHOLDER.into(), 32).replace();
            // Otherwise the kernel would pick it as a source.
            request.message_mut().header.scope = AddressScope::Host;
            request.execute().await.map_err(cannot("give the tunnel an address"))?;
        }
        done.extend((is_new || was_unset || lacks_address).then(|| format!("the device {}", device.name())));
        for &family in families.iter().filter(|it| own.is_ipv4() || **it == Family::V6) {
            if route(netlink, device, family, mtu).await? {
                done.push(format!("the {family} rule or route of {}", device.name()));
            }
        }
    }
    Ok(uplink)
}

/// Returns whether it had to. What a device is made with cannot be changed later.
async fn make(netlink: &Handle, tunnel: &Tunnel, device: Device) -> Result<bool, Error> {
    let mut settings =
        vec![InfoVxlan::Id(device.vni(tunnel.own)), InfoVxlan::Port(tunnel.port), InfoVxlan::Learning(false)];
    settings.extend(match tunnel.own.address {
        IpAddr::V4(address) => vec![InfoVxlan::Local(address)],
        // XDP sends without a checksum.
        IpAddr::V6(address) => vec![InfoVxlan::Local6(address), InfoVxlan::UDPZeroCsumRX(true)],
    });
    if let Some(found) = link(netlink, device.index()).await? {
        if vxlan_settings(&found).is_empty() {
            return Err(Error::Taken(device));
        }
        let has_name = found.attributes.contains(&LinkAttribute::IfName(device.name()));
        if has_name && settings.iter().all(|it| vxlan_settings(&found).contains(it)) {
            return Ok(false);
        }
        netlink.link().del(device.index()).execute().await.map_err(cannot("replace the tunnel's device"))?;
    }
    // With an address from the start, udev gives it no other.
    let message = LinkVxlan::new(&device.name(), 0).index(device.index()).address(tunnel::mac(tunnel.own).into());
    let made = netlink.link().add(message.set_info_data(InfoData::Vxlan(settings)).down().build()).execute().await;
    unless(libc::EEXIST, made).map_err(cannot("make the tunnel's device"))?.ok_or(Error::Taken(device))?;
    Ok(true)
}

/// Returns whether anything differed.
async fn set_up(netlink: &Handle, tunnel: &Tunnel, device: Device, mtu: u32) -> Result<bool, Error> {
    let (mac, found) = (tunnel::mac(tunnel.own).to_vec(), link(netlink, device.index()).await?.unwrap_or_default());
    let is_loose = |it: &AfSpecInet| matches!(it, AfSpecInet::DevConf(it) if it.rp_filter == LOOSE);
    let has_loose_check = found.attributes.iter().any(|it| match it {
        LinkAttribute::AfSpecUnspec(all) => {
            all.iter().any(|it| matches!(it, AfSpecUnspec::Inet(it) if it.iter().any(is_loose)))
        }
        _ => false,
    });
    if has_loose_check
        && found.header.flags.contains(LinkFlags::Up | LinkFlags::Noarp)
        && [LinkAttribute::Mtu(mtu), LinkAttribute::Address(mac.clone())].iter().all(|it| found.attributes.contains(it))
    {
        return Ok(false);
    }
    // The client's address is not reached through the tunnel, so a strict check would drop everything.
    let mut settings = InetDevConf::default();
    settings.rp_filter = LOOSE;
    let mut by_family = vec![AfSpecUnspec::Inet(vec![AfSpecInet::DevConfRequest(settings)])];
    let no_link_local = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
    by_family.extend(crate::node::supports(Family::V6).then_some(no_link_local));
    let change = || LinkUnspec::new_with_index(device.index());
    let steps = [
        change().mtu(mtu).address(mac).arp(false),
        change().append_extra_attribute(LinkAttribute::AfSpecUnspec(by_family)),
        change().up(),
    ];
    for step in steps {
        netlink.link().set(step.build()).execute().await.map_err(cannot("set the tunnel's device up"))?;
    }
    Ok(true)
}

/// Each device has a table of its own, which has its index for a number.
fn rule(device: Device, family: Family) -> RuleMessage {
    let mut rule = RuleMessage::default();
    (rule.header.family, rule.header.action) =
        (family.pick(AddressFamily::Inet, AddressFamily::Inet6), RuleAction::ToTable);
    rule.attributes = vec![
        RuleAttribute::Priority(RULE_PRIORITY),
        RuleAttribute::Oifname(device.name()),
        RuleAttribute::Table(device.index()),
        // systemd-networkd removes other programs' rules, but not the kernel's.
        RuleAttribute::Protocol(RouteProtocol::Kernel),
    ];
    rule
}

/// Returns whether the rule or the route was missing. The MTU is locked, or the kernel would answer clients with ICMP.
async fn route(netlink: &Handle, device: Device, family: Family, mtu: u32) -> Result<bool, Error> {
    let to = |address: IpAddr, length| {
        let route =
            RouteMessageBuilder::<IpAddr>::new().destination_prefix(address, length).expect("it is the first address");
        route.output_interface(device.index())
    };
    let anybody = tunnel::gateway([198, 51, 100, 255].into(), family);
    let mut question = to(anybody, family.pick(32, 128)).build();
    question.header.flags = family.pick(RouteFlags::LookupTable, RouteFlags::empty());
    let found =
        std::pin::pin!(netlink.route().get(question).execute()).try_next().await.ok().flatten().unwrap_or_default();
    let metrics = [RouteMetric::Lock(LOCK_MTU), RouteMetric::Mtu(mtu)];
    let has_metrics =
        |it: &RouteAttribute| matches!(it, RouteAttribute::Metrics(all) if metrics.iter().all(|it| all.contains(it)));
    if found.attributes.contains(&RouteAttribute::Table(device.index())) && found.attributes.iter().any(has_metrics) {
        return Ok(false);
    }
    let mut default = to(family.unspecified(), 0).table_id(device.index()).build();
    default.attributes.push(RouteAttribute::Metrics(metrics.into()));
    netlink.route().add(default).replace().execute().await.map_err(cannot("add the tunnel's route"))?;
    let mut request = netlink.rule().add();
    *request.message_mut() = rule(device, family);
    unless(libc::EEXIST, request.execute().await).map_err(cannot("add the tunnel's routing rule"))?;
    Ok(true)
}

/// Removes the devices, and with them their routes and neighbours, the rules and their table. Returns whether there was any.
pub async fn remove() -> Result<bool, Error> {
    let (netlink, mut found) = (connect()?, false);
    for device in Device::ALL {
        if link(&netlink, device.index()).await?.is_some_and(|it| !vxlan_settings(&it).is_empty()) {
            netlink.link().del(device.index()).execute().await.map_err(cannot("remove the tunnel's device"))?;
            found = true;
        }
        for family in Family::ALL {
            // A kernel without the family, or without policy routing, has no such rule either.
            found |= netlink.rule().del(rule(device, family)).execute().await.is_ok();
        }
    }
    Ok(crate::off_thread(|| Kernel::open()?.remove_tunnel_tables()).await? || found)
}
