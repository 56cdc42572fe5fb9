//! The iptables mode, on either variant. A restore carries only the chains that changed.

pub mod accounting;
mod chain;
mod commands;
mod fixed;
mod hangs;
mod head_start;
mod hooks;
pub mod legacy;
mod listing;
mod pings;
mod placing;
mod read_back;
mod readers;
mod rules;
mod saved;
mod tree;
mod trees;
mod writes;

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use model::{Change, Feature, FrontendKey, Host, ServicePort, Table as ServiceTable};
use tokio::runtime::Handle;

pub use self::chain::{Chain, Table, scripts};
pub use self::commands::Commands;
use self::fixed::Guards;
pub use self::fixed::{LOOPBACK_GUARD, PORTMAP_MARK};
pub use self::hooks::BUILT_IN;
use self::hooks::{ACCEPTS, Places};
use self::legacy::entries_of_chain;
use self::placing::with_hooks;
pub use self::readers::Readers;
pub use self::saved::target_of;
use self::trees::Trees;
use self::writes::Effect;
pub use self::writes::Writes;
use super::digest::Digest;
use super::monitor::Touched;
use super::{Drift, Stage, Support};
pub use crate::config::Variant;
use crate::metrics::Metrics;
use crate::node;

/// The echo of a script up to this long fits the queue of notifications many times over.
const SMALL_SCRIPT_LEN: usize = 4096;
pub const ROUTE_LOCALNET: &str = "net/ipv4/conf/all/route_localnet";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run {program}: {source}; install iptables 1.8.8 or later, or use --proxy-mode=nftables")]
    Start { program: String, source: io::Error },
    #[error("{0} is too old; install iptables 1.8.8 or later, or use --proxy-mode=nftables")]
    TooOld(String),
    #[error("{program} failed: {message}")]
    Failed { program: String, message: String },
    #[error("{program} did not finish within {limit:?}")]
    TimedOut { program: String, limit: Duration },
    #[error(
        "{program} did nothing for {:?}, and was ended; look for what holds it up in the kernel's log",
        hangs::PATIENCE
    )]
    Hung { program: String },
    #[error(
        "cannot set net.ipv4.conf.all.route_localnet: {0}; set it to 1, or pass --iptables-localhost-nodeports=false"
    )]
    RouteLocalnet(io::Error),
    #[error(transparent)]
    Netlink(#[from] nfnetlink::Error),
    #[error(transparent)]
    Nftables(#[from] super::nftables::Error),
}

pub struct Iptables {
    commands: Commands,
    runtime: Handle,
    metrics: Arc<Metrics>,
    writes: Writes,
    readers: Readers,
    has_accounting: Option<bool>,
    host: Option<Arc<Host>>,
    trees: Trees,
    places: Places,
    /// For reading built-in chains in the nft variant. Closing a netfilter socket waits for the kernel.
    kernel: Option<super::nftables::Kernel>,
    /// Whether another proxy served the node at the start, with no accepts in this filter table.
    follows_another_kind: Option<bool>,
    /// For each table, the digest of each chain that is in the kernel.
    written: [HashMap<String, Digest>; 2],
    /// For each table, how many rules this sync has written.
    rules_written: [usize; 2],
    /// While an audit is under way, the chains that have been written since it began.
    written_meanwhile: Option<HashSet<String>>,
}

/// The rules of a node that has none yet, as `iptables-restore` reads them.
pub fn render(services: &ServiceTable) -> String {
    let (host, ports) = (&services.host, &mut Vec::from_iter(services.ports().cloned()));
    ports.sort_by(|left, right| left.id.cmp(&right.id));
    let mut trees = Trees::new(host, ports);
    let guards = Guards { loopback: host.loopback_node_ports.is_some(), invalid: true, accounting: false };
    let table = |table| {
        let script = scripts(Variant::Legacy, table, &trees.all_chains(table, host, ports, guards), &[]).concat();
        with_hooks(
            &script,
            &Vec::from_iter(hooks::of(table).map(|hook| (hook, 1 + usize::from(hook.target == ACCEPTS)))),
        )
    };
    Table::ALL.map(table).concat()
}

impl Iptables {
    pub fn new(
        commands: Commands,
        host: &Host,
        writes: Writes,
        readers: Readers,
        runtime: Handle,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            commands,
            runtime,
            metrics,
            writes,
            readers,
            has_accounting: None,
            host: None,
            trees: Trees::new(host, &[]),
            places: Places::default(),
            kernel: None,
            follows_another_kind: None,
            written: Default::default(),
            rules_written: [0; 2],
            written_meanwhile: None,
        }
    }

    /// Legacy has one script at most, so the growth is that script's.
    fn run(&mut self, scripts: &[String], effect: Effect) -> Result<(), Error> {
        scripts.iter().try_for_each(|script| {
            let effect = Effect { is_large: effect.is_large || script.len() > SMALL_SCRIPT_LEN, ..effect };
            self.writes.own(self.commands.family, effect, || self.runtime.block_on(self.commands.restore(script)))
        })
    }

    /// A flush, told from the size alone.
    fn has_lost_rules(&self) -> bool {
        Table::ALL.into_iter().any(|table| {
            let own = self.written[table as usize].values().map(|digest| entries_of_chain(digest.rules)).sum();
            self.commands.variant == Variant::Legacy
                && legacy::entries(legacy::footprint(self.commands.family, table)) < own
        })
    }

    /// The scripts that write those of `chains` that differ from the kernel's and delete `unused`. They must be run.
    fn differences(&mut self, table: Table, mut chains: Vec<Chain>, mut unused: Vec<String>) -> (Vec<String>, Effect) {
        let (written, mut growth) = (&mut self.written[table as usize], 0);
        let entries = |digest: Option<Digest>| digest.map_or(0, |digest| entries_of_chain(digest.rules));
        chains.retain(|chain| {
            let new = chain.digest();
            let old = written.insert(chain.name.clone(), new);
            growth += entries(Some(new)) - entries(old);
            old != Some(new)
        });
        unused.retain(|name| {
            let old = written.remove(name);
            growth -= entries(old);
            old.is_some()
        });
        if let Some(meanwhile) = &mut self.written_meanwhile {
            meanwhile.extend(chains.iter().map(|chain| &chain.name).chain(&unused).cloned());
        }
        self.rules_written[table as usize] += chains.iter().map(|chain| chain.rules.len()).sum::<usize>();
        // Declaring a chain deletes its rules, so a short script too may have a long echo.
        let effect = Effect { table, growth, is_large: !unused.is_empty() };
        (scripts(self.commands.variant, table, &chains, &unused), effect)
    }

    fn count_rules(&mut self) {
        for table in Table::ALL {
            let labels = [("ip_family", self.commands.family.name()), ("table", table.name())];
            let total: usize = self.written[table as usize].values().map(|digest| digest.rules).sum();
            self.metrics.iptables_rules.get_or_create(&labels).set(total as i64);
            let last = std::mem::take(&mut self.rules_written[table as usize]);
            self.metrics.iptables_last_rules.get_or_create(&labels).set(last as i64);
        }
    }

    fn write_touched(&mut self, table: Table, mut chains: Vec<Chain>, mut unused: Vec<String>) -> Result<(), Error> {
        let touched = self.trees.take_touched(table);
        chains.extend(touched.0);
        unused.extend(touched.1);
        let (scripts, effect) = self.differences(table, chains, unused);
        self.run(&scripts, effect)
    }
}

/// Those frontends of `ports` that refuse somebody, with their rules.
fn refusals<'a>(ports: impl Iterator<Item = &'a ServicePort>) -> HashMap<FrontendKey, Vec<String>> {
    let all = ports.flat_map(|port| port.frontends.iter().map(move |it| (it.key, rules::refusals(port, it))));
    all.filter(|(_, rules)| !rules.is_empty()).collect()
}

pub fn allow_loopback_node_ports(host: &Host) -> Result<(), Error> {
    let is_needed = host.loopback_node_ports.is_some() && !is_on(ROUTE_LOCALNET);
    if is_needed { node::set_sysctl(ROUTE_LOCALNET, "1").map_err(Error::RouteLocalnet) } else { Ok(()) }
}

fn is_on(sysctl: &str) -> bool {
    node::sysctl(sysctl).is_ok_and(|value| value != "0")
}

impl Iptables {
    /// Writes the chains that depend on the host.
    fn follow_host(&mut self, services: &ServiceTable, before: &Host) -> Result<(), Error> {
        let (host, guards) = (&services.host, self.guards(&services.host));
        for table in [Table::Filter, Table::Nat] {
            let ports = services.ports().filter(|_| table == Table::Nat && before.pods != host.pods);
            let mut chains = fixed::below_trees(host, table);
            chains.extend(ports.flat_map(|port| rules::chains(host, port)));
            chains.extend(fixed::above_trees(host, table, guards));
            self.write_touched(table, chains, Vec::new())?;
        }
        if before.loopback_node_ports != host.loopback_node_ports {
            _ = allow_loopback_node_ports(host).inspect_err(|error| tracing::warn!("{error}"));
        }
        Ok(())
    }

    fn write_changes(&mut self, host: &Host, changes: &[Change]) -> Result<(), Error> {
        let old = || changes.iter().filter_map(|change| change.old.as_deref());
        let new = || changes.iter().filter_map(|change| change.new.as_deref());
        let frontends = |port: &ServicePort| port.frontends.iter().map(|frontend| frontend.key).collect::<Vec<_>>();

        // Refusals are added before translations go and removed after they come, so no packet finds neither.
        for key in old().flat_map(frontends) {
            self.trees.translations.set(key, Vec::new());
            self.trees.translations.set_silent(key, false);
        }
        old().filter_map(rules::health_check).for_each(|(key, _)| self.trees.health_checks.set(key, Vec::new()));
        old().flat_map(rules::shared_lists).for_each(|list| self.trees.lists.count(list, -1));
        new().for_each(|port| self.trees.add(port));
        self.trees.pings.iter_mut().for_each(|pings| pings.change(self.host.as_deref(), host, changes));
        let (new_lists, old_lists) = self.trees.lists.settle();
        let list_chains = |table| Vec::from_iter(new_lists.iter().map(|list| rules::sources_chain(list, table)));
        let unused_lists = || old_lists.iter().map(|list| rules::sources_chain_name(list));
        let (before, mut after) = (refusals(old()), refusals(new()));
        for (key, rules) in &before {
            self.trees.refusals.set(*key, rules::refusals_between(rules, after.entry(*key).or_default()));
        }
        self.write_touched(Table::Filter, list_chains(Table::Filter), Vec::new())?;

        let mut chains = list_chains(Table::Nat);
        chains.extend(new().flat_map(|port| rules::chains(host, port)));
        let wanted: HashSet<_> = chains.iter().map(|chain| &chain.name).collect();
        let unused = old().flat_map(rules::chain_names).filter(|name| !wanted.contains(name));
        let unused = unused.chain(unused_lists()).collect();
        self.write_touched(Table::Nat, chains, unused)?;

        after.into_iter().for_each(|(key, rules)| self.trees.refusals.set(key, rules));
        self.write_touched(Table::Filter, Vec::new(), unused_lists().collect())
    }
}

impl Stage for Iptables {
    fn support(&self, feature: Feature) -> Support {
        Support::of_rules(feature)
    }

    fn write(&mut self, services: &ServiceTable, changes: &[Change]) -> Result<(), super::Error> {
        if self.commands.variant == Variant::Nft {
            self.readers.give_way(Instant::now());
        }
        self.write_changes(&services.host, changes)?;
        if let Some(before) = self.host.replace(services.host.clone()).filter(|before| *before != services.host) {
            self.follow_host(services, &before)?;
        }
        self.count_rules();
        Ok(())
    }

    fn look(&mut self, _: &ServiceTable, thorough: bool) -> Drift {
        let touched = self.writes.touched(self.commands.family);
        if touched == Touched::Beside {
            self.learn_places_afresh();
        }
        match touched {
            Touched::Yes => Drift::Damaged,
            Touched::Perhaps if self.has_lost_rules() => Drift::Damaged,
            Touched::Perhaps => Drift::Suspected,
            _ if thorough && self.writes.is_worth_comparing(self.commands.family) => Drift::Suspected,
            _ => Drift::None,
        }
    }
}
