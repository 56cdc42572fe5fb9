//! A legacy table as the kernel gives it, without the iptables programs. Asking for a table makes it.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;

use model::{Family, Protocol};
use nix::libc;

use super::chain::Table;

const GET_INFO: libc::c_int = 64;
const GET_ENTRIES: libc::c_int = 65;
/// Where `ipt_get_entries` has the table's size, and the entries.
const SIZE: usize = 32;
const ENTRIES: usize = 40;
const ATTEMPTS: usize = 4;

/// `struct ipt_getinfo`: the table's name, where each built-in chain begins and ends, its entries and its size.
pub type Footprint = [u8; 84];

fn ask(family: Family, table: &str, question: libc::c_int, buffer: &mut [u8]) -> io::Result<()> {
    let socket = crate::node::socket_for((family.unspecified(), 0).into(), Protocol::Udp)?;
    buffer[..table.len()].copy_from_slice(table.as_bytes());
    let (level, mut length) = (family.pick(libc::SOL_IP, libc::SOL_IPV6), buffer.len() as libc::socklen_t);
    // SAFETY: the kernel reads and writes at most `length` bytes, which is the buffer's size.
    let result =
        unsafe { libc::getsockopt(socket.as_raw_fd(), level, question, buffer.as_mut_ptr().cast(), &mut length) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The kernel tells this without copying the table.
pub fn footprint(family: Family, table: Table) -> Option<Footprint> {
    let mut info: Footprint = [0; _];
    ask(family, table.name(), GET_INFO, &mut info).ok().map(|()| info)
}

/// The table's rules, as a row of `ipt_entry` or `ip6t_entry`.
pub fn read(family: Family, table: &str) -> io::Result<Vec<u8>> {
    let attempt = || {
        let mut info: Footprint = [0; _];
        ask(family, table, GET_INFO, &mut info)?;
        let size: [u8; 4] = *info.last_chunk().expect("it is longer");
        let mut answer = vec![0; ENTRIES + u32::from_ne_bytes(size) as usize];
        answer[SIZE..][..size.len()].copy_from_slice(&size);
        ask(family, table, GET_ENTRIES, &mut answer).map(|()| answer.split_off(ENTRIES))
    };
    // The kernel asks for another try if the table was replaced between the two calls.
    let is_settled = |it: &io::Result<_>| !it.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock);
    (0..ATTEMPTS).map(|_| attempt()).find(is_settled).unwrap_or_else(attempt)
}

/// A chain that is not built in begins with the target ERROR, whose name takes 30 bytes and is followed by the chain's.
pub fn has_chain(family: Family, table: &str, chain: &str) -> bool {
    let head = format!("{:\0<30}{chain}\0", "ERROR");
    read(family, table).is_ok_and(|rules| rules.windows(head.len()).any(|it| it == head.as_bytes()))
}

/// The bytes that each built-in chain of the nat table takes, which change with its jumps and with nothing else.
pub fn hook_sizes(family: Family) -> Option<[u32; 5]> {
    let info = footprint(family, Table::Nat)?;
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
