//! Removes an earlier proxy's iptables chains, by their exact names, and the hooks that lead to them.

use std::collections::{BTreeSet, HashSet};

use super::Owners;
use crate::stages::iptables::{BUILT_IN, Chain, Commands, Error, PORTMAP_MARK, Table, Variant, scripts, target_of};
use crate::stages::nftables::{ForeignRule, Kernel};

/// What kube-proxy's iptables, ipvs and former userspace modes name after `KUBE-`. The kubelet's are not among them.
const FIXED: [&str; 17] = [
    "SERVICES",
    "NODEPORTS",
    "POSTROUTING",
    "EXTERNAL-SERVICES",
    "FORWARD",
    "PROXY-FIREWALL",
    "PROXY-CANARY",
    "NODE-PORT",
    "LOAD-BALANCER",
    "SOURCE-RANGES-FIREWALL",
    "IPVS-FILTER",
    "IPVS-OUT-FILTER",
    "PORTALS-CONTAINER",
    "PORTALS-HOST",
    "NODEPORT-CONTAINER",
    "NODEPORT-HOST",
    "NODEPORT-NON-LOCAL",
];
/// These are followed by sixteen characters of base32.
const HASHED: [&str; 6] = ["SVC-", "SVL-", "EXT-", "FW-", "SEP-", "XLB-"];
/// The filter table goes first: without the nat table's rules, its guards would refuse what they used to translate.
const TABLES: [Table; 3] = [Table::Filter, Table::Nat, Table::Mangle];

/// What was removed.
#[derive(Debug, Default)]
pub struct Removed {
    pub chains: usize,
    /// The variant that served NodePorts on loopback, if one did.
    pub served_localhost: Option<Variant>,
    pub served_every_address: bool,
    /// Whether its accept rules stood before a policy that drops.
    pub opened_firewall: bool,
}

fn is_kube_proxys(chain: &str) -> bool {
    let is_hash = |text: &str| text.len() == 16 && text.bytes().all(|it| matches!(it, b'A'..=b'Z' | b'2'..=b'7'));
    chain
        .strip_prefix("KUBE-")
        .is_some_and(|name| FIXED.contains(&name) || HASHED.iter().any(|it| name.strip_prefix(it).is_some_and(is_hash)))
}

impl Owners {
    fn owns(self, chain: &str) -> bool {
        (self.kube_proxy && is_kube_proxys(chain))
            || (self.fairlead && chain.starts_with("FL-"))
            || (self.portmap && chain == PORTMAP_MARK)
    }
}

/// Looks without saving a table, which takes long and fails on rules that a newer tool wrote.
pub async fn may_hold(commands: Commands, table: Table, owners: Owners) -> bool {
    if commands.variant == Variant::Legacy {
        let marker = |(applies, chain): (bool, &'static str)| applies.then_some(chain);
        let names = [(owners.fairlead, "FL-MASQ"), (owners.fairlead, "FL-REJECT"), (owners.portmap, PORTMAP_MARK)];
        let theirs = ["KUBE-SERVICES", "KUBE-FORWARD", "KUBE-PROXY-CANARY", "KUBE-PORTALS-HOST"]
            .map(|it| (owners.kube_proxy, it));
        for chain in names.into_iter().chain(theirs).filter_map(marker) {
            if commands.list_unless_busy(table.name(), chain).await.is_none_or(|rules| !rules.is_empty()) {
                return true;
            }
        }
        return false;
    }
    let names = crate::off_thread(move || Kernel::open()?.chain_names(commands.family, table.name())).await;
    names.is_ok_and(|names| names.iter().any(|name| owners.owns(name)))
}

pub async fn remove(commands: Commands, owners: Owners, removed: &mut Removed) -> Result<(), Error> {
    for table in TABLES {
        if may_hold(commands, table, owners).await {
            let saved = commands.save(table).await?;
            let (hooks, scripts, found) =
                crate::off_thread(move || plan(&saved, commands.variant, table, owners)).await;
            unhook(commands, table, hooks).await?;
            for script in scripts {
                commands.restore(&script).await?;
            }
            removed.chains += found.chains;
            removed.served_localhost = removed.served_localhost.or(found.served_localhost);
            removed.served_every_address |= found.served_every_address;
            removed.opened_firewall |= found.opened_firewall;
        }
    }
    Ok(())
}

/// Deletes these rules of built-in chains, each of which begins with its chain.
async fn unhook(commands: Commands, table: Table, hooks: Vec<String>) -> Result<(), Error> {
    if hooks.is_empty() {
        return Ok(());
    }
    if commands.variant == Variant::Legacy {
        let deletions = String::from_iter(hooks.iter().map(|rule| format!("-D {rule}\n")));
        return commands.restore(&format!("*{}\n{deletions}COMMIT\n", table.name())).await.map(drop);
    }
    let is_hook = move |rule: &ForeignRule| hooks.iter().any(|hook| target_of(hook) == rule.target.as_deref());
    commands.delete_by_handle(table, BUILT_IN.into(), move |rules| rules.retain(is_hook)).await
}

/// The hooks to delete, the scripts to run after that, and what goes with them.
fn plan(saved: &str, variant: Variant, table: Table, owners: Owners) -> (Vec<String>, Vec<String>, Removed) {
    let names = saved.lines().filter_map(|line| line.strip_prefix(':')?.split(' ').next());
    let mut doomed: BTreeSet<_> = names.filter(|name| owners.owns(name)).collect();
    let (mut hooks, mut in_use, mut has_rules) = (Vec::new(), BTreeSet::new(), HashSet::new());
    let mut found = Removed::default();
    for rule in saved.lines().filter_map(|line| line.strip_prefix("-A ")) {
        let chain = rule.split(' ').next().unwrap_or_default();
        has_rules.insert(chain);
        let Some(target) = target_of(rule).filter(|target| doomed.contains(target)) else { continue };
        if doomed.contains(chain) {
            found.served_every_address |= target.ends_with("-NODEPORTS") && rule.contains("--dst-type LOCAL");
            let serves_localhost = target.ends_with("-NODEPORTS")
                && table == Table::Nat
                && !rule.contains("! -d")
                && (rule.contains("-d 127.") || !rule.contains("-d "));
            found.served_localhost = found.served_localhost.or(serves_localhost.then_some(variant));
        } else if BUILT_IN.contains(&chain) && target != PORTMAP_MARK {
            hooks.push(rule.to_owned());
            found.opened_firewall |=
                table == Table::Filter && chain != "OUTPUT" && saved.contains(&format!(":{chain} DROP"));
        } else {
            in_use.insert(target);
        }
    }
    doomed.retain(|name| !in_use.contains(name));
    // A chain that another program leads to must stay, but its stale rules must not.
    let emptied = in_use.iter().filter(|name| **name != PORTMAP_MARK && has_rules.contains(*name));
    let emptied: Vec<_> = emptied.map(|name| Chain::new(*name, [])).collect();
    found.chains = doomed.len() + emptied.len();

    let doomed: Vec<_> = doomed.into_iter().map(String::from).collect();
    (hooks, scripts(variant, table, &emptied, &doomed), found)
}
