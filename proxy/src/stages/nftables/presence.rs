//! Tells the rules whether the userspace relay listens.
//!
//! While it does, a small table puts a token on each new flow for the time that the nat chains take. That table belongs
//! to a socket, so the kernel removes it however the agent ends, and the rules then translate straight to the backends.

use std::io::ErrorKind;

use model::Family;

use super::batch::Batch;
use super::syntax::Statement::{self, ClearPriority, IsFirst, PriorityIs, SetPriority};
use super::syntax::{Chain, HookPoint};
use super::{Error, Kernel};

pub(super) const TABLE: &str = "fairlead-relay";
/// Bits of the packet's priority, beside the gate's. A packet that has some of them already passes the relay by.
const TOKEN: u32 = 0x5a00_0000;
pub(super) const HAS_TOKEN: Statement = PriorityIs(TOKEN, TOKEN);
/// Where a list's listener lies among its backends. No draw comes near it, and `nft` reads it as a positive number.
pub(super) const LISTENER_SLOT: u32 = 1_000_000_000;

pub(super) fn chains() -> [Chain; 4] {
    let put_on = || vec![vec![IsFirst, PriorityIs(TOKEN, 0), SetPriority(TOKEN)]];
    let take_off = || vec![vec![IsFirst, HAS_TOKEN, ClearPriority(TOKEN)]];
    // All nat chains run together at -100.
    [
        Chain::hooked("before-nat-prerouting", false, HookPoint::Prerouting, -101, put_on()),
        Chain::hooked("after-nat-prerouting", false, HookPoint::Prerouting, -99, take_off()),
        Chain::hooked("before-nat-output", false, HookPoint::Output, -101, put_on()),
        Chain::hooked("after-nat-output", false, HookPoint::Output, -99, take_off()),
    ]
}

pub(super) fn is_announced(kernel: &mut Kernel, family: Family) -> bool {
    kernel.has_chain(family, TABLE, &chains()[0].name)
}

/// Dropping it withdraws the token.
pub struct Presence {
    owner: Kernel,
    family: Family,
}

impl Presence {
    /// Makes the table, which gives no token yet. `None` before Linux 5.13, where no table ends with its socket.
    pub fn claim(family: Family) -> Result<Option<Self>, Error> {
        let (mut owner, mut batch) = (Kernel::open()?, Batch::new(family, TABLE));
        // A saved ruleset may have brought back one that has no owner.
        if owner.outline(family, TABLE)?.is_some() {
            batch.delete_table();
        }
        batch.add_owned_table();
        match owner.commit(batch) {
            Err(Error::Refused { source, .. })
                if matches!(source.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) =>
            {
                Ok(None)
            }
            result => result.map(|_| Some(Self { owner, family })),
        }
    }

    pub fn announce(&mut self) -> Result<(), Error> {
        let mut batch = Batch::new(self.family, TABLE);
        if !is_announced(&mut self.owner, self.family) {
            chains().iter().for_each(|chain| batch.add_chain(chain));
        }
        self.owner.commit(batch).map(drop)
    }
}
