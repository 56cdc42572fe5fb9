//! The rules of iptables-legacy that give a helper. Only the raw table can hold them.

use std::ffi::CStr;
use std::io;

use model::Family;

use super::{Reach, ports_of_match, target_names_a_helper, u16_at};
use crate::stages::iptables::legacy;

const TABLE: &str = "raw";
/// A match or a target begins with its size, its name and its revision.
const EXTENSION_HEADER: usize = 32;
const INVERTED_PROTOCOL: u8 = 0x40;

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
    parse(family, &legacy::read(family, TABLE)?).ok_or(io::ErrorKind::InvalidData.into())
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
