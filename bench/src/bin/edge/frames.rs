//! The frames that the generator sends.

use std::net::SocketAddr;

use ebpf::traffic::{FRAME_LENGTH, Frame};

/// node1's, and the fabric's.
const MACS: [u8; 12] = [2, 0, 0, 0, 1, 1, 2, 0, 0, 0, 0, 1];
const HEADERS: usize = 42;
pub const VXLAN_LENGTH: usize = HEADERS + 8;

/// A packet's source and destination.
pub type Ends = [SocketAddr; 2];

/// Those of a frame of this length, with no UDP checksum.
pub fn headers(ends: Ends, length: usize) -> Vec<u8> {
    let octets = |end: SocketAddr| if let SocketAddr::V4(end) = end { end.ip().octets() } else { unreachable!("IPv4") };
    let (addresses, ports) = (ends.map(octets).concat(), ends.map(|end| end.port().to_be_bytes()).concat());
    let mut ip = [&[0x45, 0, 0, length as u8 - 14, 0, 0, 0x40, 0, 64, 17, 0, 0], &addresses[..]].concat();
    let sum = checksum(&ip);
    ip[10..12].copy_from_slice(&sum);
    [&MACS[..], &[0x08, 0], &ip, &ports, &[0, length as u8 - 34, 0, 0]].concat()
}

pub fn frame(ends: Ends, number: u64) -> Frame {
    let mut frame = [&headers(ends, FRAME_LENGTH)[..], &[0; 14], &number.to_ne_bytes()].concat();
    let sum = checksum(&[&frame[26..34], &[0, 17], &frame[38..40], &frame[34..]].concat());
    frame[HEADERS - 2..HEADERS].copy_from_slice(&sum);
    frame.try_into().expect("the parts make a frame")
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let sum: u32 = bytes.chunks(2).map(|word| u32::from(u16::from_be_bytes([word[0], word[1]]))).sum();
    (!((sum % 0xffff) as u16)).to_be_bytes()
}
