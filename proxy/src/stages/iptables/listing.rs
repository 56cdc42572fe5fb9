//! Reads tables that hold rules which iptables-nft cannot print, such as those written with `nft` itself.
//!
//! One such rule makes `iptables-save` refuse the whole table. So the chains whose text matters are listed by name,
//! and every other rule is read from the kernel, and stands as a digest with its jump.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Write;

use super::chain::Table;
use super::rules::is_ours;
use super::{Commands, Error, Variant};
use crate::stages::nftables::{self, ForeignRule, Kernel};

pub(super) fn text_of(rule: &ForeignRule) -> String {
    let digest = rule.digest.map(|digest| format!("--digest {digest:x}"));
    Vec::from_iter(digest.into_iter().chain(rule.target.iter().map(|it| format!("-j {it}")))).join(" ")
}

/// From a line of `--list-rules` to one of `iptables-save`, which has the counters first.
fn as_saved(line: &str) -> String {
    let counted = line.rsplit_once(" -c ").and_then(|(before, rest)| {
        let mut words = rest.splitn(3, ' ');
        let (packets, bytes) = (words.next()?.parse::<u64>().ok()?, words.next()?);
        Some(format!("[{packets}:{bytes}] {before} {}", words.next().unwrap_or_default()))
    });
    counted.unwrap_or(line.into()).trim_end().to_owned() + "\n"
}

impl Commands {
    /// What `iptables-save` would print, or as near as it matters. For the nft variant.
    pub(super) async fn save_by_chain(self, table: Table, with_counters: bool) -> Result<String, Error> {
        let (names, rules, drops) = crate::off_thread(move || {
            let (mut kernel, table) = (Kernel::open()?, table.name());
            let drops = ["INPUT", "FORWARD"].map(|it| kernel.drops_by_default(self.family, table, it).then_some(it));
            Ok::<_, nftables::Error>((
                kernel.chain_names(self.family, table)?,
                kernel.rules(self.family, table, None)?,
                drops,
            ))
        })
        .await?;
        // A dump passes over one chain for each that goes meanwhile. The rules name those too.
        let in_rules = rules.iter().flat_map(|rule| rule.target.iter().chain([&rule.chain])).cloned();
        let names = BTreeSet::from_iter(names.into_iter().chain(in_rules));
        let mut listed = HashSet::<_>::from_iter(names.iter().filter(|name| is_ours(name) || *name == "KUBE-SERVICES"));
        let verbose = if with_counters { " --verbose" } else { "" };
        let script = String::from_iter(listed.iter().map(|name| format!("--list-rules {name}{verbose}\n")));
        let listing = match self.restore_printing(&format!("*{}\n{script}COMMIT\n", table.name())).await {
            // Such a rule is in one of these chains too. As digests they differ from what is wanted, and are written anew.
            Err(Error::Failed { message, .. }) if !message.contains("No chain") => {
                listed.clear();
                String::new()
            }
            listing => listing?,
        };
        let mut text = String::new();
        for name in &names {
            _ = writeln!(text, ":{name} {}", if drops.contains(&Some(name)) { "DROP" } else { "-" });
        }
        text.extend(listing.lines().filter(|line| line.starts_with("-A ")).map(as_saved));
        for rule in rules.iter().filter(|rule| !listed.contains(&rule.chain)) {
            _ = writeln!(text, "-A {} {}", rule.chain, text_of(rule));
        }
        Ok(text)
    }

    /// The rules of a built-in chain. In the nft variant they are always digests, so that they can be compared.
    pub(super) async fn built_in(self, table: Table, chain: &'static str) -> Result<Vec<String>, Error> {
        if self.variant == Variant::Legacy {
            let (text, prefix) = (self.try_list(table.name(), chain).await?, format!("-A {chain} "));
            return Ok(text.lines().filter_map(|line| line.strip_prefix(&prefix)).map(str::to_owned).collect());
        }
        let rules = crate::off_thread(move || Kernel::open()?.rules(self.family, table.name(), Some(chain))).await?;
        Ok(rules.iter().map(text_of).collect())
    }

    /// Deletes those rules of `chains` that `choose` leaves in the list. For the nft variant, whose own way to delete
    /// a rule needs to decode all of its chain.
    pub async fn delete_by_handle(
        self,
        table: Table,
        chains: Vec<&'static str>,
        choose: impl FnOnce(&mut Vec<ForeignRule>) + Send + 'static,
    ) -> Result<(), Error> {
        let delete = move || {
            let (mut kernel, mut rules) = (Kernel::open()?, Vec::new());
            for chain in chains {
                rules.extend(kernel.rules(self.family, table.name(), Some(chain))?);
            }
            choose(&mut rules);
            kernel.delete_rules(self.family, table.name(), &rules)
        };
        Ok(crate::off_thread(delete).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_move_to_the_front() {
        assert_eq!(as_saved("-A FL-A -p tcp -c 3 180 -j FL-B"), "[3:180] -A FL-A -p tcp -j FL-B\n");
        assert_eq!(as_saved("-A FL-A -p tcp -c 3 180"), "[3:180] -A FL-A -p tcp\n");
        assert_eq!(as_saved("-A FL-A -j FL-B"), "-A FL-A -j FL-B\n");
    }
}
