//! The sources that a load balancer's address admits.

use std::hash::{Hash, Hasher};
use std::net::IpAddr;

use ipnet::IpNet;
use sha2::{Digest, Sha256};

/// Every port of a Service shares one, and it is compared by its digest, so its length is paid for once.
#[derive(Debug, Eq)]
pub struct SourceRanges {
    ranges: Box<[IpNet]>,
    digest: [u8; 16],
}

impl SourceRanges {
    pub fn new(ranges: Vec<IpNet>) -> Self {
        let (ranges, mut hasher) = (IpNet::aggregate(&ranges), Sha256::new());
        ranges.iter().for_each(|range| hasher.update(format!("{range},")));
        Self { ranges: ranges.into(), digest: *hasher.finalize().first_chunk().expect("SHA-256 is longer") }
    }

    /// Sorted and disjoint.
    pub fn ranges(&self) -> &[IpNet] {
        &self.ranges
    }

    /// Chains on the node are named after it, so the hashed text is part of their layout.
    pub fn digest(&self) -> u128 {
        u128::from_be_bytes(self.digest)
    }

    pub fn contains(&self, source: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(&source))
    }
}

impl PartialEq for SourceRanges {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Hash for SourceRanges {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.digest.hash(hasher);
    }
}
