//! The rules of iptables-legacy that give a helper. Only the raw table can hold them.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::os::fd::AsRawFd;

use nix::libc;

use super::{Reach, ports_of_match, target_names_a_helper, u16_at};
use crate::model::{Family, Protocol};

const TABLE: &str = "raw";
const GET_INFO: libc::c_int = 64;
const GET_ENTRIES: libc::c_int = 65;
/// The size of `ipt_getinfo`, which ends with the table's size.
const INFO: usize = 84;
/// Where `ipt_get_entries` has the table's size, and the entries.
const SIZE: usize = 32;
const ENTRIES: usize = 40;
/// A match or a target begins with its size, its name and its revision.
const EXTENSION_HEADER: usize = 32;
const INVERTED_PROTOCOL: u8 = 0x40;
const ATTEMPTS: usize = 4;

/// Offsets in `ipt_entry` and `ip6t_entry`.
struct Layout {
    protocol: usize,
    inversions: usize,
    /// The offset of the entry's target, which that of the next entry follows.
    target: usize,
    matches: usize,
}

const V4: Layout = Layout { protocol: 80, inversions: 83, target: 88, matches: 112 };
const V6: Layout = Layout { protocol: 128, inversions: 132, target: 140, matches: 168 };

pub(super) fn find(family: Family) -> io::Result<Vec<Reach>> {
    // Asking for a table would make it.
    let tables = format!("/proc/thread-self/net/{}_tables_names", family.pick("ip", "ip6"));
    match std::fs::read_to_string(tables) {
        Ok(names) if names.lines().any(|name| name == TABLE) => {}
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => return Ok(Vec::new()),
    }
    // The kernel asks for another try if the table was replaced between the two calls.
    let is_settled = |it: &io::Result<_>| !it.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock);
    let table = (0..ATTEMPTS).map(|_| read(family)).find(is_settled).unwrap_or_else(|| read(family))?;
    parse(family, &table[ENTRIES..]).ok_or(io::ErrorKind::InvalidData.into())
}

fn read(family: Family) -> io::Result<Vec<u8>> {
    let socket = crate::node::socket_for((family.unspecified(), 0).into(), Protocol::Udp)?;
    let ask = |question, buffer: &mut [u8]| {
        buffer[..TABLE.len()].copy_from_slice(TABLE.as_bytes());
        let (level, mut length) = (family.pick(libc::SOL_IP, libc::SOL_IPV6), buffer.len() as libc::socklen_t);
        // SAFETY: the kernel reads and writes at most `length` bytes, which is the buffer's size.
        let result =
            unsafe { libc::getsockopt(socket.as_raw_fd(), level, question, buffer.as_mut_ptr().cast(), &mut length) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    let mut info = [0; INFO];
    ask(GET_INFO, &mut info)?;
    let size: [u8; 4] = *info.last_chunk().expect("it is longer");
    let mut table = vec![0; ENTRIES + u32::from_ne_bytes(size) as usize];
    table[SIZE..][..size.len()].copy_from_slice(&size);
    ask(GET_ENTRIES, &mut table).map(|()| table)
}

fn parse(family: Family, mut entries: &[u8]) -> Option<Vec<Reach>> {
    let (layout, mut found) = (family.pick(V4, V6), Vec::new());
    while !entries.is_empty() {
        let entry;
        (entry, entries) = entries.split_at_checked(u16_at(entries, layout.target + 2)?.into())?;
        let (head, mut target) = entry.split_at_checked(u16_at(entry, layout.target)?.into())?;
        let (name, _, data) = take_extension(&mut target)?;
        if !target_names_a_helper(name, data) {
            continue;
        }
        let (mut matches, mut ports) = (head.get(layout.matches..)?, None);
        while !matches.is_empty() {
            let (name, revision, data) = take_extension(&mut matches)?;
            ports = ports.or(ports_of_match(name, revision, data));
        }
        let protocol = u16_at(head, layout.protocol)? as u8;
        let is_named = protocol != 0 && head[layout.inversions] & INVERTED_PROTOCOL == 0;
        found.push(Reach { family: Some(family), protocol: is_named.then_some(protocol), ports });
    }
    Some(found)
}

/// The name, the revision and the data of the first match or target.
fn take_extension<'a>(bytes: &mut &'a [u8]) -> Option<(&'a str, u32, &'a [u8])> {
    let extension = bytes.split_off(..usize::from(u16_at(bytes, 0)?))?;
    let (header, data) = extension.split_at_checked(EXTENSION_HEADER)?;
    let name = CStr::from_bytes_until_nul(&header[2..]).ok()?.to_str().ok()?;
    Some((name, header[EXTENSION_HEADER - 1].into(), data))
}
