//! Direct return's maps: for each frontend, the peer that each row of clients is sent to. It mirrors bpf/edge/direct.h.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use aya::maps::{self, Array, MapData};
use ipnet::IpNet;
use nix::libc::IPPROTO_UDP;

use super::layout::{Door, Tuple};
use crate::Error;
use crate::endpoint::mapped;

/// A client's row is the top ten bits of its hash.
pub const ROWS: usize = 1024;
/// Further frontends and peers are left to the kernel.
pub(super) const MAX_FRONTENDS: u32 = 16_384;
pub(super) const MAX_PEERS: u32 = 8192;
pub(super) const SHORTCUTS: u32 = 256;

/// Where a wrapped packet goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Vxlan {
    pub source: IpAddr,
    pub destination: SocketAddr,
    pub vni: u32,
    /// The inner frame's destination and source.
    pub macs: [[u8; 6]; 2],
}

/// What is done with one frontend's packets.
#[derive(Clone, Debug)]
pub struct Steering {
    /// For the same hash as [`super::Draw::hashed`].
    pub seed: u32,
    pub with_port: bool,
    /// Packets from this range are left to the kernel, as are those of a row without a peer.
    pub except: Option<IpNet>,
    pub rows: Box<[Option<Vxlan>; ROWS]>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Rows {
    except: [[u8; 16]; 2],
    seed: u32,
    with_port: u32,
    peers: [u16; ROWS],
    door: Door,
    zero: u32,
}

impl Rows {
    fn none() -> Self {
        Self { except: [[0; 16]; 2], seed: 0, with_port: 0, peers: [0; ROWS], door: Door::default(), zero: 0 }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Peer {
    tunnel: Tuple,
    vni: [u8; 4],
    macs: [[u8; 6]; 2],
    for_the_program: [u64; 7],
}

const _: () = assert!(size_of::<Rows>() == 2112 && size_of::<Peer>() == 112);
crate::sys::plain_data!(Rows, Peer);

impl From<Vxlan> for Peer {
    fn from(Vxlan { source, destination, vni, macs }: Vxlan) -> Self {
        let tunnel = Tuple::new(IPPROTO_UDP as u8, (source, 0).into(), destination);
        Self { tunnel, vni: (vni << 8).to_be_bytes(), macs, ..Self::default() }
    }
}

pub struct Steerings {
    frontends: maps::HashMap<MapData, Door, Rows>,
    shortcuts: Array<MapData, Rows>,
    /// Each shortcut is the first frontend's that asked for it.
    owners: HashMap<u8, Door>,
    peers: Array<MapData, Peer>,
    written: HashMap<Door, Box<Rows>>,
    places: HashMap<Vxlan, u16>,
    /// The longest unused first.
    free: std::collections::VecDeque<u16>,
}

impl Steerings {
    pub(super) fn new(
        frontends: maps::HashMap<MapData, Door, Rows>,
        shortcuts: Array<MapData, Rows>,
        peers: Array<MapData, Peer>,
    ) -> Self {
        let free = (1..peers.len() as u16).collect();
        Self {
            frontends,
            shortcuts,
            owners: HashMap::new(),
            peers,
            written: HashMap::new(),
            places: HashMap::new(),
            free,
        }
    }

    /// After a failure the frontend is gone, and so left to the kernel.
    pub fn set(&mut self, door: Door, steering: &Steering) -> Result<(), Error> {
        self.write(door, steering).inspect_err(|_| self.remove(door))
    }

    fn write(&mut self, door: Door, Steering { seed, with_port, except, rows }: &Steering) -> Result<(), Error> {
        if self.free.len() < ROWS {
            let used = HashSet::<_>::from_iter(self.written.values().flat_map(|it| it.peers));
            self.free.extend(self.places.extract_if(|_, place| !used.contains(place)).map(|(_, place)| place));
        }
        // No address has a bit that the empty mask lets through.
        let except = except.map_or([[0xff; 16], [0; 16]], |it| [mapped(it.network()), mapped(it.netmask())]);
        let mut new = Box::new(Rows { except, seed: *seed, with_port: (*with_port).into(), door, ..Rows::none() });
        for (place, peer) in new.peers.iter_mut().zip(rows.iter()) {
            *place = peer.map_or(Ok(0), |peer| self.place_of(peer))?;
        }
        let has_room = self.written.contains_key(&door) || self.written.len() < MAX_FRONTENDS as usize;
        if has_room && self.written.get(&door) != Some(&new) {
            self.frontends.insert(door, *new, 0).map_err(Error::during("write to a BPF map"))?;
            if *self.owners.entry(door.shortcut()).or_insert(door) == door {
                self.shortcuts.set(door.shortcut().into(), *new, 0).map_err(Error::during("write to a BPF map"))?;
            }
            self.written.insert(door, new);
        }
        Ok(())
    }

    fn place_of(&mut self, peer: Vxlan) -> Result<u16, Error> {
        if let Some(place) = self.places.get(&peer) {
            return Ok(*place);
        }
        let Some(&place) = self.free.front() else { return Ok(0) };
        self.peers.set(place.into(), Peer::from(peer), 0).map_err(Error::during("write to a BPF map"))?;
        self.places.extend(self.free.pop_front().map(|place| (peer, place)));
        Ok(place)
    }

    pub fn remove(&mut self, door: Door) {
        self.written.remove(&door);
        _ = self.frontends.remove(&door);
        if self.owners.get(&door.shortcut()) == Some(&door) {
            self.owners.remove(&door.shortcut());
            _ = self.shortcuts.set(door.shortcut().into(), Rows::none(), 0);
        }
    }

    /// How many of the frontend's rows have a peer, as the kernel has them.
    pub fn steered_rows(&self, door: Door) -> usize {
        self.frontends.get(&door, 0).map_or(0, |rows| rows.peers.iter().filter(|it| **it != 0).count())
    }

    /// Undoes whatever another program has done to the maps. Returns whether it had done anything.
    pub fn audit(&mut self) -> bool {
        let strays = Vec::from_iter(self.frontends.keys().flatten().filter(|door| !self.written.contains_key(door)));
        strays.iter().for_each(|door| _ = self.frontends.remove(door));
        let mut was_damaged = !strays.is_empty();
        for (peer, place) in self.places.iter().map(|(peer, place)| (Peer::from(*peer), u32::from(*place))) {
            if !self.peers.get(&place, 0).is_ok_and(|it| Peer { for_the_program: [0; _], ..it } == peer) {
                was_damaged |= self.peers.set(place, peer, 0).is_ok();
            }
        }
        for (door, rows) in &self.written {
            if !self.frontends.get(door, 0).is_ok_and(|it| it == **rows) {
                was_damaged |= self.frontends.insert(door, **rows, 0).is_ok();
            }
        }
        for place in 0..=u8::MAX {
            let rows = self.owners.get(&place).and_then(|door| self.written.get(door)).map_or(Rows::none(), |it| **it);
            if self.shortcuts.get(&place.into(), 0).is_ok_and(|it| it != rows) {
                was_damaged |= self.shortcuts.set(place.into(), rows, 0).is_ok();
            }
        }
        was_damaged
    }
}
