//! Notices other programs' writes: by notifications in the nft variant, and by the tables' sizes in the legacy one.

use std::sync::Arc;

use model::{Family, PerFamily};
use nfnetlink::Message;
use nix::libc::NFT_MSG_DELTABLE;
use parking_lot::Mutex;

use super::chain::Table;
use super::fixed::PORTMAP_MARK;
use super::hooks::BUILT_IN;
use super::legacy::{self, Footprint};
use super::{Error, Variant};
use crate::stages::monitor::{Monitor, Touched};
use crate::stages::nftables::is_about;

#[derive(Clone)]
pub enum Writes {
    Nft(Arc<Mutex<Monitor>>),
    /// The sizes after Fairlead's last write, unless another program wrote before it or during it.
    Legacy(Box<PerFamily<Option<[Option<Footprint>; 2]>>>),
}

/// What a write is expected to do, so that another program's at the same time can be told from it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Effect {
    pub table: Table,
    /// In the entries of a legacy table.
    pub growth: isize,
    /// Whether its notifications might overflow the queue.
    pub is_large: bool,
}

fn concern(message: &Message<'_>, family: Family) -> Touched {
    let mentions = |text: &str| message.attributes().bytes().windows(text.len()).any(|part| part == text.as_bytes());
    let chain = message.attributes().get(2).and_then(|name| name.text());
    if !Table::ALL.iter().any(|table| is_about(message, family, table.name())) {
        Touched::No
    } else if i32::from(message.command()) == NFT_MSG_DELTABLE || mentions("FL-") || chain == Some(PORTMAP_MARK) {
        Touched::Yes
    } else if chain.is_some_and(|name| BUILT_IN.contains(&name)) {
        Touched::Beside
    } else {
        Touched::No
    }
}

fn footprints(family: Family) -> [Option<Footprint>; 2] {
    Table::ALL.map(|table| legacy::footprint(family, table))
}

impl Writes {
    pub fn new(variant: Variant) -> Result<Self, Error> {
        Ok(match variant {
            Variant::Nft => Self::Nft(Arc::new(Mutex::new(Monitor::open(concern)?))),
            Variant::Legacy => Self::Legacy(Box::default()),
        })
    }

    pub fn notifications(&self) -> Option<std::os::fd::OwnedFd> {
        if let Self::Nft(monitor) = self { monitor.lock().notifications() } else { None }
    }

    pub fn take_writer(&self, family: Family) -> Option<String> {
        if let Self::Nft(monitor) = self { monitor.lock().take_writer(family) } else { None }
    }

    /// Runs `write`, which returns its child's process id. That is the child's netlink port too.
    pub(super) fn own(
        &mut self,
        family: Family,
        effect: Effect,
        write: impl FnOnce() -> Result<u32, Error>,
    ) -> Result<(), Error> {
        match self {
            Self::Nft(monitor) => monitor.lock().own(effect.is_large, write),
            Self::Legacy(known) => {
                let (before, result, after) = (footprints(family), write(), footprints(family));
                let is_as_expected = |table: Table| {
                    let (before, after) = (before[table as usize], after[table as usize]);
                    match table == effect.table && result.is_ok() {
                        true => legacy::entries(after) - legacy::entries(before) == effect.growth,
                        false => after == before,
                    }
                };
                let was_alone = known[family] == Some(before) && Table::ALL.into_iter().all(is_as_expected);
                known[family] = was_alone.then_some(after);
                result.map(drop)
            }
        }
    }

    pub(super) fn touched(&mut self, family: Family) -> Touched {
        match self {
            Self::Nft(monitor) => monitor.lock().touched(family),
            Self::Legacy(known) if known[family] == Some(footprints(family)) => Touched::No,
            Self::Legacy(_) => Touched::Perhaps,
        }
    }

    /// A legacy rule can be replaced by another of the same size.
    pub(super) fn is_worth_comparing(&mut self, family: Family) -> bool {
        if let Self::Nft(monitor) = self { monitor.lock().is_worth_comparing(family) } else { true }
    }

    /// Call just before reading the family's rules back.
    pub(super) fn comparing(&mut self, family: Family) {
        match self {
            Self::Nft(monitor) => monitor.lock().comparing(family),
            Self::Legacy(known) => known[family] = Some(footprints(family)),
        }
    }
}
