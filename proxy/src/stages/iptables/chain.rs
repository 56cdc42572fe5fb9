//! Chains as text, and the scripts that write them.
//!
//! Rules are spelled exactly as `iptables-save` prints them, so that reading back is comparing text.

use std::fmt::Write;

use super::Variant;
use crate::stages::digest::Digest;

/// iptables-nft takes time quadratic in the size of one restore.
const NFT_PIECE_LINES: usize = 1500;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Table {
    Nat,
    Filter,
    /// Holds only other programs' hints and canaries.
    Mangle,
}

impl Table {
    /// Those that Fairlead writes to.
    pub const ALL: [Self; 2] = [Self::Nat, Self::Filter];

    pub fn name(self) -> &'static str {
        match self {
            Self::Nat => "nat",
            Self::Filter => "filter",
            Self::Mangle => "mangle",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    pub name: String,
    pub rules: Vec<String>,
}

impl Chain {
    pub fn new(name: impl Into<String>, rules: impl IntoIterator<Item = String>) -> Self {
        Self { name: name.into(), rules: rules.into_iter().collect() }
    }

    pub fn digest(&self) -> Digest {
        self.rules.iter().fold(Digest::default(), |digest, rule| digest.with(rule))
    }
}

/// Scripts that write `chains` in their order, and then delete `unused`.
///
/// Each script is atomic. If every chain comes after those that it jumps to, the rules are whole after each one.
pub fn scripts(variant: Variant, table: Table, chains: &[Chain], unused: &[String]) -> Vec<String> {
    // Legacy copies the whole table for each restore, so it gets one.
    let limit = if variant == Variant::Nft { NFT_PIECE_LINES } else { usize::MAX };
    let mut pieces = Pieces::new(table, limit);
    for chain in chains {
        pieces.add(&chain.name, chain.rules.iter().map(|rule| format!("-A {} {rule}", chain.name)));
    }
    // Unused chains may jump to each other, so all are emptied before any is deleted.
    if pieces.lines + 2 * unused.len() > limit {
        unused.iter().for_each(|name| pieces.add(name, std::iter::empty()));
        pieces.cut();
    }
    unused.iter().for_each(|name| pieces.add(name, std::iter::once(format!("-X {name}"))));
    pieces.cut();
    pieces.done
}

struct Pieces {
    table: Table,
    limit: usize,
    declarations: String,
    commands: String,
    lines: usize,
    done: Vec<String>,
}

impl Pieces {
    fn new(table: Table, limit: usize) -> Self {
        Self { table, limit, declarations: String::new(), commands: String::new(), lines: 0, done: Vec::new() }
    }

    /// Declaring a chain creates it, or empties it.
    fn add(&mut self, chain: &str, commands: impl Iterator<Item = String>) {
        if self.lines >= self.limit {
            self.cut();
        }
        _ = writeln!(self.declarations, ":{chain} - [0:0]");
        self.lines += 1 + commands.map(|command| writeln!(self.commands, "{command}")).count();
    }

    fn cut(&mut self) {
        if std::mem::take(&mut self.lines) > 0 {
            let (declarations, commands) = (std::mem::take(&mut self.declarations), std::mem::take(&mut self.commands));
            self.done.push(format!("*{}\n{declarations}{commands}COMMIT\n", self.table.name()));
        }
    }
}
