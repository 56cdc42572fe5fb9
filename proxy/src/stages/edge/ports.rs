//! The edge path's source ports, which the kernel must never give to a socket of its own accord.

use std::ops::RangeInclusive;

use ebpf::edge::Ports;

use crate::config::PortRange;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PortsError {
    #[error("no port lies above net.ipv4.ip_local_port_range; end that lower, or give --proxy-port-range below it")]
    NoneAbove,
    #[error("--proxy-port-range overlaps net.ipv4.ip_local_port_range ({0}-{1}); move one of them")]
    Overlaps(u16, u16),
    #[error("--proxy-port-range has ports below 1024, which backends may trust; start it higher")]
    Privileged,
}

pub fn source_ports(given: Option<PortRange>, ephemeral: RangeInclusive<u16>) -> Result<Ports, PortsError> {
    let (low, high) = ephemeral.into_inner();
    let (first, last) = match given {
        Some(range) => range.ports().into_inner(),
        None => (high.checked_add(1).ok_or(PortsError::NoneAbove)?, u16::MAX),
    };
    match () {
        () if first < Ports::LOWEST => Err(PortsError::Privileged),
        () if first <= high && low <= last => Err(PortsError::Overlaps(low, high)),
        () => Ok(Ports { first, last }),
    }
}

#[cfg(test)]
mod tests {
    use super::PortsError::*;
    use super::*;

    #[test]
    fn the_range_keeps_clear_of_ephemeral_and_privileged_ports_and_leaves_room_for_masquerade() {
        let cases = [
            ("", 32_768..=60_999, Ok(((61_000, 65_535), (1024, 60_999)))),
            ("2000-29999", 32_768..=60_999, Ok(((2000, 29_999), (30_000, 65_535)))),
            ("", 1024..=65_535, Err(NoneAbove)),
            ("60999-65535", 32_768..=60_999, Err(Overlaps(32_768, 60_999))),
            ("2000-32768", 32_768..=60_999, Err(Overlaps(32_768, 60_999))),
            ("1023-2000", 32_768..=60_999, Err(Privileged)),
        ];
        for (text, ephemeral, expected) in cases {
            let ports = source_ports(PortRange::parse(text).unwrap(), ephemeral);
            assert_eq!(ports.map(|it| ((it.first, it.last), it.largest_rest())), expected, "{text:?}");
        }
    }
}
