//! From a client to a slot. The rules and the edge path compute the same, so nothing here may ever change.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

const SEED: u32 = 0x4661_6972;
/// Two backends in the smallest sparse table are missed by this many draws once in 70 times.
const SPARSE_DRAWS: u32 = 32;

/// How a list's slot follows from the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hashing {
    pub with_port: bool,
    pub rows: u32,
    /// Whether most rows are empty. They then begin at slot 1, and slot 0 takes the clients whose draws all miss.
    pub is_sparse: bool,
}

impl Hashing {
    pub fn first_slot(self) -> u32 {
        self.is_sparse.into()
    }

    /// One for each draw.
    pub fn seeds(self) -> Range<u32> {
        SEED..SEED + if self.is_sparse { SPARSE_DRAWS } else { 1 }
    }

    /// The slots to try, in their order. The first that is full counts.
    pub fn slots_of(self, client: SocketAddr) -> impl Iterator<Item = usize> {
        let [high, low] = client.port().to_be_bytes();
        let key = Key::new(client.ip(), self.with_port.then_some([high, low, 0, 0]));
        self.seeds().map(move |seed| (self.first_slot() + key.below(self.rows, seed)) as usize).chain([0])
    }
}

/// An address and perhaps one more word, as nftables has them in its registers.
#[derive(Clone, Copy)]
pub(crate) struct Key {
    words: [u32; 5],
    len: usize,
}

impl Key {
    pub fn new(address: IpAddr, more: Option<[u8; 4]>) -> Self {
        let mut key = Self { words: [0; _], len: 0 };
        let mut push = |bytes: &[u8]| {
            for word in bytes.as_chunks().0 {
                key.words[key.len] = u32::from_le_bytes(*word);
                key.len += 1;
            }
        };
        match address {
            IpAddr::V4(address) => push(&address.octets()),
            IpAddr::V6(address) => push(&address.octets()),
        }
        more.iter().for_each(|word| push(word));
        key
    }

    pub fn below(&self, bound: u32, seed: u32) -> u32 {
        jhash_below(&self.words[..self.len], seed, bound)
    }
}

/// What nftables' `jhash` gives: Bob Jenkins's lookup3 of some words, scaled to lie below `bound`.
pub fn jhash_below(mut words: &[u32], seed: u32, bound: u32) -> u32 {
    let mut state = [0xdead_beef_u32.wrapping_add(4 * words.len() as u32).wrapping_add(seed); 3];
    loop {
        state.iter_mut().zip(words).for_each(|(it, word)| *it = it.wrapping_add(*word));
        if words.len() <= 3 {
            break;
        }
        for (round, bits) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
            let (target, next, source) = (round % 3, (round + 1) % 3, (round + 2) % 3);
            state[target] = state[target].wrapping_sub(state[source]) ^ state[source].rotate_left(bits);
            state[source] = state[source].wrapping_add(state[next]);
        }
        words = &words[3..];
    }
    let last_round = |target: u32, source: u32, bits| (target ^ source).wrapping_sub(source.rotate_left(bits));
    let [mut a, mut b, mut c] = state;
    c = last_round(c, b, 14);
    a = last_round(a, c, 11);
    b = last_round(b, a, 25);
    c = last_round(c, b, 16);
    a = last_round(a, c, 4);
    b = last_round(b, a, 14);
    c = last_round(c, b, 24);
    ((u64::from(c) * u64::from(bound)) >> 32) as u32
}
