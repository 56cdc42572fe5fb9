//! The entries that lead from a next hop to a peer: a neighbour for each family, and one in the forwarding database.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use futures_util::TryStreamExt;
use model::{Family, Peer};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use nix::libc;
use rtnetlink::Handle;

use super::devices::{Error, cannot, unless};
use crate::node::tunnel::{self, Device};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Entry {
    device: u32,
    /// The next hop, or in the forwarding database the peer's own address.
    address: IpAddr,
    mac: Vec<u8>,
    /// Only the forwarding database has one.
    vni: Option<u32>,
}

impl Entry {
    fn all_of(peer: Peer, families: &[Family]) -> impl Iterator<Item = Self> {
        Device::ALL.into_iter().flat_map(move |device| {
            let entry =
                move |address, vni| Self { device: device.index(), address, mac: tunnel::mac(peer).into(), vni };
            let gateways = families.iter().map(move |it| tunnel::gateway(peer.address, *it));
            [entry(peer.address, Some(device.vni(peer)))].into_iter().chain(gateways.map(move |it| entry(it, None)))
        })
    }

    fn parse(message: &NeighbourMessage) -> Option<Self> {
        let (mut address, mut mac) = (None, Vec::new());
        let mut vni = (message.header.family == AddressFamily::Bridge).then_some(0);
        for attribute in &message.attributes {
            match attribute {
                NeighbourAttribute::Destination(NeighbourAddress::Inet(it)) => address = Some((*it).into()),
                NeighbourAttribute::Destination(NeighbourAddress::Inet6(it)) => address = Some((*it).into()),
                NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) => {
                    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
                    address = v4.or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok();
                }
                NeighbourAttribute::LinkLayerAddress(bytes) => mac.clone_from(bytes),
                NeighbourAttribute::Vni(number) => vni = Some(*number),
                _ => {}
            }
        }
        Some(Self { device: message.header.ifindex, address: address?, mac, vni })
    }

    async fn add(&self, netlink: &Handle) -> Result<(), rtnetlink::Error> {
        let Some(vni) = self.vni else {
            return netlink
                .neighbours()
                .add(self.device, self.address)
                .link_layer_address(&self.mac)
                .replace()
                .execute()
                .await;
        };
        let mut request = netlink
            .neighbours()
            .add_bridge(self.device, &self.mac)
            .flags(NeighbourFlags::Own)
            .destination(self.address);
        request.message_mut().attributes.push(NeighbourAttribute::Vni(vni));
        request.replace().execute().await
    }
}

async fn present(netlink: &Handle) -> Result<Vec<(Entry, NeighbourMessage)>, Error> {
    let mut found = Vec::new();
    for family in [AddressFamily::Unspec, AddressFamily::Bridge] {
        let all = netlink.neighbours().get().set_address_family(family).execute();
        let all: Vec<_> = all.try_collect().await.map_err(cannot("list the neighbours"))?;
        let is_ours = |it: &NeighbourMessage| {
            Device::with_index(it.header.ifindex).is_some()
                && (family == AddressFamily::Bridge || it.header.state == NeighbourState::Permanent)
        };
        found.extend(all.into_iter().filter(is_ours).filter_map(|it| Some((Entry::parse(&it)?, it))));
    }
    Ok(found)
}

/// Those of the peers that the tunnel leads to now.
pub(super) async fn addresses(netlink: &Handle) -> Result<HashSet<IpAddr>, Error> {
    Ok(present(netlink).await?.into_iter().filter(|(it, _)| it.vni.is_some()).map(|(it, _)| it.address).collect())
}

/// Leaves the entries of `wanted`, and no others. Returns the peers that lacked some.
pub(super) async fn ensure(
    netlink: &Handle,
    wanted: &BTreeMap<IpAddr, Peer>,
    families: &[Family],
) -> Result<Vec<Peer>, Error> {
    let entries = HashSet::<_>::from_iter(wanted.values().flat_map(|peer| Entry::all_of(*peer, families)));
    let mut found = HashSet::new();
    for (entry, message) in present(netlink).await? {
        if !entries.contains(&entry) {
            unless(libc::ENOENT, netlink.neighbours().del(message).execute().await).map_err(cannot("forget a peer"))?;
        }
        found.insert(entry);
    }
    let mut mended = Vec::new();
    for peer in wanted.values().filter(|peer| Entry::all_of(**peer, families).any(|it| !found.contains(&it))) {
        for entry in Entry::all_of(*peer, families) {
            entry.add(netlink).await.map_err(cannot("lead the tunnel to a peer"))?;
        }
        mended.push(*peer);
    }
    Ok(mended)
}
