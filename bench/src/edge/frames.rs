//! The frames that the generator sends.

use std::net::SocketAddr;

use ebpf::traffic::{FRAME_LENGTH, Frame};

/// node1's, and the fabric's.
const MACS: [u8; 12] = [2, 0, 0, 0, 1, 1, 2, 0, 0, 0, 0, 1];
const HEADERS: usize = 42;
pub const VXLAN_LENGTH: usize = HEADERS + 8;

pub const FIN: u8 = 1;
pub const SYN: u8 = 2;
pub const PUSH: u8 = 8;
pub const ACK: u8 = 16;

/// A packet's source and destination.
pub type Ends = [SocketAddr; 2];

/// Those of a frame of this length, with no UDP checksum.
pub fn headers(ends: Ends, length: usize) -> Vec<u8> {
    [&up_to_ports(ends, 17, 0, length)[..], &[0, length as u8 - 34, 0, 0]].concat()
}

fn up_to_ports(ends: Ends, protocol: u8, id: u16, length: usize) -> Vec<u8> {
    let octets = |end: SocketAddr| if let SocketAddr::V4(end) = end { end.ip().octets() } else { unreachable!("IPv4") };
    let (addresses, ports) = (ends.map(octets).concat(), ends.map(|end| end.port().to_be_bytes()).concat());
    let start = [0x45, 0, 0, length as u8 - 14];
    let mut ip = [&start[..], &id.to_be_bytes(), &[0x40, 0, 64, protocol, 0, 0], &addresses].concat();
    let sum = checksum(&ip);
    ip[10..12].copy_from_slice(&sum);
    [&MACS[..], &[0x08, 0], &ip, &ports].concat()
}

#[derive(Clone, Copy)]
pub struct Segment {
    pub ends: Ends,
    pub sequence: u32,
    pub acknowledged: u32,
    pub flags: u8,
    pub timestamp: u32,
}

impl Segment {
    /// The payload must fill the frame. Without one, options do: Linux's own on a SYN, and then padding.
    pub fn frame<const N: usize>(&self, id: u16, payload: Option<&[u8]>) -> [u8; N] {
        let options = match payload {
            None if self.flags & SYN != 0 => {
                [&[2, 4, 5, 180, 4, 2, 8, 10][..], &self.timestamp.to_be_bytes(), &[0; 4], &[1, 3, 3, 7], &[1; 4]]
                    .concat()
            }
            None => vec![1; 24],
            Some(_) => Vec::new(),
        };
        let (rest, words) = (payload.unwrap_or(&options), 5 + options.len() as u8 / 4);
        let numbers = [self.sequence, self.acknowledged].map(u32::to_be_bytes).concat();
        let header = [&numbers[..], &[words << 4, self.flags, 0xff, 0xff, 0, 0, 0, 0]].concat();
        let mut frame = [&up_to_ports(self.ends, 6, id, 54 + rest.len()), &header, rest].concat();
        let sum = checksum(&[&frame[26..34], &[0, 6, 0, frame.len() as u8 - 34], &frame[34..]].concat());
        frame[50..52].copy_from_slice(&sum);
        frame.resize(N, 0);
        frame.try_into().expect("it has that length")
    }

    pub fn ends_of(frame: &[u8]) -> Ends {
        let address = |at: usize| <[u8; 4]>::try_from(&frame[at..at + 4]).expect("four bytes");
        [0, 1].map(|end| (address(26 + 4 * end), u16::from_be_bytes([frame[34 + 2 * end], frame[35 + 2 * end]])).into())
    }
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
