//! Address families, protocols, and addresses as Kubernetes spells them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::{Index, IndexMut};

use ipnet::IpNet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn holds(self, address: IpAddr) -> bool {
        Self::of(address) == self
    }

    pub fn name(self) -> &'static str {
        self.pick("IPv4", "IPv6")
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }

    pub fn unspecified(self) -> IpAddr {
        self.pick(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into())
    }

    pub fn localhost(self) -> IpAddr {
        self.pick(Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into())
    }

    pub fn loopback(self) -> IpNet {
        self.pick(IpNet::new_assert([127, 0, 0, 0].into(), 8), IpNet::new_assert(Ipv6Addr::LOCALHOST.into(), 128))
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// One value for each address family.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PerFamily<T>([T; 2]);

impl<T> PerFamily<T> {
    pub fn from_fn(make: impl FnMut(Family) -> T) -> Self {
        Self(Family::ALL.map(make))
    }
}

impl<T> Index<Family> for PerFamily<T> {
    type Output = T;

    fn index(&self, family: Family) -> &T {
        &self.0[family as usize]
    }
}

impl<T> IndexMut<Family> for PerFamily<T> {
    fn index_mut(&mut self, family: Family) -> &mut T {
        &mut self.0[family as usize]
    }
}

/// The discriminant is the IP protocol number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|protocol| *protocol as u8 == number)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Parses as Kubernetes does: leading zeros are decimal in IPv4 and unlimited in IPv6, and an IPv4-mapped address is IPv4.
pub fn parse_ip(text: &str) -> Option<IpAddr> {
    parse_as_written(text).map(|address| address.to_canonical())
}

/// Parses like [`parse_ip`], and clears the host bits. The length counts in the family that the address is written in,
/// so `::ffff:10.0.0.0/104` is 10.0.0.0/8, and `::ffff:10.0.0.0/8` is the IPv6 range ::/8.
pub fn parse_cidr(text: &str) -> Option<IpNet> {
    let (address, length) = text.split_once('/')?;
    let length = length.bytes().all(|byte| byte.is_ascii_digit()).then(|| length.parse().ok())??;
    let written = IpNet::new(parse_as_written(address)?, length).ok()?.trunc();
    match written.addr().to_canonical() {
        mapped if mapped != written.addr() => IpNet::new(mapped, length - 96).ok(),
        _ => Some(written),
    }
}

fn parse_as_written(text: &str) -> Option<IpAddr> {
    let without_zeros = |piece| {
        let digits = str::trim_end_matches(piece, ['.', ':']);
        let zeros = digits.len() - digits.trim_start_matches('0').len();
        &piece[zeros.min(digits.len().saturating_sub(1))..]
    };
    text.parse().or_else(|_| String::from_iter(text.split_inclusive(['.', ':']).map(without_zeros)).parse()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_kubernetes_reads_them() {
        assert_eq!(parse_ip("010.001.1.1"), Some([10, 1, 1, 1].into()));
        assert_eq!(parse_ip("::ffff:10.1.1.1"), Some([10, 1, 1, 1].into()));
        assert_eq!(parse_cidr("010.1.1.1/16"), "10.1.0.0/16".parse().ok());
        for bad in ["", "10.1.1", "10.1.1.256", "+10.1.1.1", "10.1.1.1.1"] {
            assert_eq!(parse_ip(bad), None, "{bad}");
        }
        assert_eq!(parse_ip("::FFFF:010.1.1.00001"), Some([10, 1, 1, 1].into()));
        assert_eq!(parse_ip("0fd00::00000:1"), "fd00::1".parse().ok());
        let ranges = [
            ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
            ("::ffff:a01:101/128", "10.1.1.1/32"),
            ("::ffff:10.1.1.1/96", "0.0.0.0/0"),
            ("::ffff:10.0.0.0/8", "::/8"),
            ("::ffff:10.0.0.0/95", "::fffe:0:0/95"),
            ("10.0.0.0/0008", "10.0.0.0/8"),
            ("FD00::1/064", "fd00::/64"),
        ];
        for (text, meaning) in ranges {
            assert_eq!(parse_cidr(text), Some(meaning.parse().unwrap()), "{text}");
        }
        for bad in
            ["10.0.0.0/33", "10.0.0.0", "10.0.0.0/", "10.0.0.0/+8", "10.0.0.0/ 8", "::/129", "fe80::%1/64", "é.0/8"]
        {
            assert_eq!(parse_cidr(bad), None, "{bad}");
        }
    }
}
