//! The size of a legacy table, which the kernel tells without copying the table.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;

use nix::libc;

use super::chain::Table;
use crate::model::{Family, Protocol};

const GET_INFO: libc::c_int = 64;

/// `struct ipt_getinfo`: the table's name, where each built-in chain begins and ends, its entries and its size.
pub type Footprint = [u8; 84];

pub fn of(family: Family, table: Table) -> Option<Footprint> {
    let socket = crate::node::socket_for((family.unspecified(), 0).into(), Protocol::Udp).ok()?;
    let mut info: Footprint = [0; _];
    info[..table.name().len()].copy_from_slice(table.name().as_bytes());
    let (level, mut length) = (family.pick(libc::SOL_IP, libc::SOL_IPV6), info.len() as libc::socklen_t);
    // SAFETY: the kernel reads and writes at most `length` bytes, which is the buffer's size.
    let result =
        unsafe { libc::getsockopt(socket.as_raw_fd(), level, GET_INFO, info.as_mut_ptr().cast(), &mut length) };
    (result == 0).then_some(info)
}

/// The bytes that each built-in chain of the nat table takes, which change with its jumps and with nothing else.
pub fn hook_sizes(family: Family) -> Option<[u32; 5]> {
    let info = of(family, Table::Nat)?;
    let word = |at: usize| u32::from_ne_bytes([info[at], info[at + 1], info[at + 2], info[at + 3]]);
    Some(std::array::from_fn(|hook| word(56 + 4 * hook).wrapping_sub(word(36 + 4 * hook))))
}

pub fn entries(footprint: Option<Footprint>) -> isize {
    footprint.and_then(|info| info[76..].first_chunk().copied()).map_or(0, |bytes| u32::from_ne_bytes(bytes) as isize)
}

/// A chain takes an entry for each rule, one for its head and one for its end.
pub fn entries_of_chain(rules: usize) -> isize {
    rules as isize + 2
}
