//! The iptables mode, on either variant. A restore carries only the chains that changed.

pub mod accounting;
mod chain;
mod commands;
mod drift;
mod fixed;
mod hooks;
pub mod legacy;
mod listing;
mod placing;
mod rules;
mod saved;
mod tree;
mod trees;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::task::JoinHandle;

pub use self::chain::{Chain, Table, scripts};
pub use self::commands::{Commands, Variant};
pub use self::drift::Drift;
use self::drift::Effect;
use self::fixed::Guards;
pub use self::fixed::{LOOPBACK_GUARD, PORTMAP_MARK};
pub use self::hooks::BUILT_IN;
use self::hooks::{ACCEPTS, Places, REFUSE};
use self::legacy::entries_of_chain;
use self::placing::with_hooks;
use self::saved::Saved;
pub use self::saved::target_of;
use self::trees::Trees;
use super::digest::Digest;
use super::monitor::Touched;
use super::{Dataplane, Reconciled};
use crate::metrics::Metrics;
use crate::model::{Change, Family, FrontendKey, Host, PortId, ServicePort};
use crate::node;

/// The echo of a script up to this long fits the queue of notifications many times over.
const SMALL_SCRIPT_LEN: usize = 4096;
/// Comparisons that other programs' writes prompt take at most one part in this many of the time.
const AUDIT_SHARE: u32 = 20;
/// Comparisons this short need no rest after them.
const CHEAP_AUDIT: Duration = Duration::from_millis(200);
/// Nor do those of tables this small: if one is slow, it has waited for the lock or for a CPU.
const CHEAP_AUDIT_LINES: usize = 5000;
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
    drift: Drift,
    has_accounting: Option<bool>,
    host: Option<Host>,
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
    audit: Option<Audit>,
    next_audit: Instant,
}

/// A read-back that runs beside the sync loop, as a large table takes seconds to save.
struct Audit {
    saving: JoinHandle<(Result<[Saved; 2], Error>, Duration)>,
    /// Chains written since it began, of which it may show either version.
    unsettled: HashSet<String>,
    is_periodic: bool,
}

/// The rules of a node that has none yet, as `iptables-restore` reads them.
pub fn render(host: &Host, ports: &[Arc<ServicePort>]) -> String {
    let mut trees = Trees::new(host.family, ports);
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
    pub fn new(commands: Commands, drift: Drift, runtime: Handle, metrics: Arc<Metrics>) -> Self {
        Self {
            commands,
            runtime,
            metrics,
            drift,
            has_accounting: None,
            host: None,
            trees: Trees::new(commands.family, &[]),
            places: Places::default(),
            kernel: None,
            follows_another_kind: None,
            written: Default::default(),
            rules_written: [0; 2],
            audit: None,
            next_audit: Instant::now(),
        }
    }

    /// Legacy has one script at most, so the growth is that script's.
    fn run(&mut self, scripts: &[String], effect: Effect) -> Result<(), Error> {
        scripts.iter().try_for_each(|script| {
            let effect = Effect { is_large: effect.is_large || script.len() > SMALL_SCRIPT_LEN, ..effect };
            self.drift.own(self.commands.family, effect, || self.runtime.block_on(self.commands.restore(script)))
        })
    }

    /// Whether the kernel takes these rules, in a chain that nothing leads to.
    fn accepts(&mut self, rules: &[String]) -> bool {
        let (variant, table, growth) = (self.commands.variant, Table::Nat, entries_of_chain(rules.len()));
        let trial = Chain::new("FL-TRIAL", rules.iter().cloned());
        let addition = scripts(variant, table, std::slice::from_ref(&trial), &[]);
        let accepted = self.run(&addition, Effect { table, growth, is_large: false }).is_ok();
        if accepted {
            let removal = scripts(variant, table, &[], &[trial.name]);
            // The next reconcile removes one that stays.
            _ = self.run(&removal, Effect { table, growth: -growth, is_large: true });
        }
        accepted
    }

    /// A held lock or a lack of memory fails a trial too. So a refusal must come twice, around a trial that passes.
    fn refuses(&mut self, rules: &[String]) -> bool {
        !self.accepts(rules) && self.accepts(&[]) && !self.accepts(rules) && self.accepts(&[])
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
        if let Some(audit) = &mut self.audit {
            audit.unsettled.extend(chains.iter().map(|chain| &chain.name).chain(&unused).cloned());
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

    /// Brings a whole table up to date, and says whether it did anything.
    fn mend(&mut self, table: Table, chains: Vec<Chain>, saved: &Saved) -> Result<bool, Error> {
        let wanted: HashSet<_> = chains.iter().map(|chain| &chain.name).collect();
        let unused = self.written[table as usize].keys().filter(|name| !wanted.contains(name)).cloned().collect();
        // Beside its neighbour, a missing hook was picked out, and not lost in a reload after which kube-proxy would
        // go first.
        let was_picked_out = saved.built_in("FORWARD").contains(&format!("-j {REFUSE}"));
        let others_were_first = was_picked_out || self.follows_another_kind == Some(true);
        let (mut scripts, mut effect) = self.differences(table, chains, unused);
        let last = scripts.pop();
        self.run(&scripts, effect)?;
        self.learn_places(table, saved);
        let insertions = self.insertions(table, saved, others_were_first)?;
        match &last {
            // Each further command would copy or validate the whole table again.
            Some(script) => {
                effect.growth += insertions.len() as isize;
                self.run(&[with_hooks(script, &insertions)], effect)?;
            }
            None => insertions.iter().try_for_each(|insertion| self.insert(*insertion))?,
        }
        Ok(self.delete_doubles(table, saved)? || last.is_some() || !insertions.is_empty())
    }

    fn agrees_with(&self, saved: &[Saved; 2], unsettled: &HashSet<String>) -> bool {
        let within = |some: &HashMap<String, Digest>, all: &HashMap<String, Digest>| {
            some.iter().all(|(name, digest)| all.get(name) == Some(digest) || unsettled.contains(name))
        };
        hooks::HOOKS.iter().all(|hook| hook.count_in(saved[hook.table as usize].built_in(hook.chain)) == 1)
            && saved
                .iter()
                .zip(&self.written)
                .all(|(saved, written)| within(&saved.chains, written) && within(written, &saved.chains))
    }
}

async fn save(commands: Commands) -> Result<[Saved; 2], Error> {
    let texts = [commands.save(Table::Nat).await?, commands.save(Table::Filter).await?];
    let mut saved = crate::off_thread(move || texts.map(|text| Saved::parse(&text))).await;
    for hook in hooks::HOOKS.iter().filter(|_| commands.variant == Variant::Nft) {
        if let Some(rules) = saved[hook.table as usize].built_in.get_mut(hook.chain) {
            *rules = commands.built_in(hook.table, hook.chain).await?;
        }
    }
    Ok(saved)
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

impl Dataplane for Iptables {
    fn reconcile(&mut self, host: &Host, ports: &[Arc<ServicePort>]) -> Result<Reconciled, super::Error> {
        self.audit.take().inspect(|audit| audit.saving.abort());
        self.drift.comparing(host.family);
        let mut saved = self.runtime.block_on(save(self.commands))?;
        self.written = saved.each_mut().map(|saved| std::mem::take(&mut saved.chains));
        self.host = Some(host.clone());
        self.trees = Trees::new(host.family, ports);
        if self.has_accounting.is_none() {
            let is_in_use = saved.iter().any(|saved| saved.has_accounting);
            self.has_accounting = Some(
                is_in_use || accounting::prepare() && self.accepts(&[accounting::test(accounting::INVALID_DROPS)]),
            );
        }
        let guards = Guards {
            // The setting outlives the option that asked for it, and so must its guard.
            loopback: host.loopback_node_ports.is_some() || (host.family == Family::V4 && is_on(ROUTE_LOCALNET)),
            invalid: !is_on("net/netfilter/nf_conntrack_tcp_be_liberal"),
            accounting: self.has_accounting == Some(true),
        };

        if self.follows_another_kind.is_none() {
            let is_new = !saved[Table::Filter as usize].is_hooked(Table::Filter);
            self.follows_another_kind =
                Some(is_new && self.runtime.block_on(placing::is_served_from_elsewhere(self.commands)));
        }

        let mut wrote = false;
        // Translations come before the refusals that they replace go. Without any, the filter's accepts must be there first.
        let is_translating = saved[Table::Nat as usize].is_hooked(Table::Nat);
        // Where IPv6 cannot be translated, that must fail before the filter is hooked.
        let is_untried = host.family == Family::V6 && self.written[Table::Nat as usize].is_empty();
        let nat_first = is_translating || (is_untried && !self.accepts(&["-j MASQUERADE".into()]));
        for table in if nat_first { [Table::Nat, Table::Filter] } else { [Table::Filter, Table::Nat] } {
            let chains = self.trees.all_chains(table, host, ports, guards);
            wrote |= self.mend(table, chains, &saved[table as usize])?;
        }
        self.follows_another_kind = Some(false);
        _ = allow_loopback_node_ports(host).inspect_err(|error| tracing::warn!("{error}"));
        self.count_rules();
        let [nat, _] = saved;
        Ok(Reconciled { wrote, departed: nat.frontends.into_iter().filter(|_| wrote).collect() })
    }

    fn update(&mut self, changes: &[Change]) -> Result<(), super::Error> {
        let Some(host) = self.host.clone() else { return Ok(()) };
        let old = || changes.iter().filter_map(|change| change.old.as_deref());
        let new = || changes.iter().filter_map(|change| change.new.as_deref());
        let frontends = |port: &ServicePort| port.frontends.iter().map(|frontend| frontend.key).collect::<Vec<_>>();

        // Refusals are added before translations go and removed after they come, so no packet finds neither.
        old().flat_map(frontends).for_each(|key| self.trees.translations.set(key, Vec::new()));
        old().filter_map(rules::health_check).for_each(|(key, _)| self.trees.health_checks.set(key, Vec::new()));
        new().for_each(|port| self.trees.add(port));
        let (before, mut after) = (refusals(old()), refusals(new()));
        for (key, rules) in &before {
            self.trees.refusals.set(*key, rules::refusals_between(rules, after.entry(*key).or_default()));
        }
        self.write_touched(Table::Filter, Vec::new(), Vec::new())?;

        let chains: Vec<_> = new().flat_map(|port| rules::chains(&host, port)).collect();
        let wanted: HashSet<_> = chains.iter().map(|chain| &chain.name).collect();
        let unused = old().flat_map(|port| rules::chains(&host, port)).map(|chain| chain.name);
        let unused = unused.filter(|name| !wanted.contains(name)).collect();
        self.write_touched(Table::Nat, chains, unused)?;

        after.into_iter().for_each(|(key, rules)| self.trees.refusals.set(key, rules));
        self.write_touched(Table::Filter, Vec::new(), Vec::new())?;
        self.count_rules();
        Ok(())
    }

    fn needs_reconcile(&mut self, thorough: bool) -> bool {
        let (family, commands) = (self.commands.family, self.commands);
        let touched = self.drift.touched(family);
        if touched == Touched::Beside {
            self.learn_places_afresh();
        }
        let is_due = match touched {
            Touched::Yes => return true,
            Touched::Perhaps if self.has_lost_rules() => return true,
            Touched::Perhaps if Instant::now() >= self.next_audit => true,
            _ => thorough && self.drift.is_worth_comparing(family),
        };
        if is_due && self.audit.is_none() {
            self.drift.comparing(family);
            let started = Instant::now();
            let saving = self.runtime.spawn(async move { (save(commands).await, started.elapsed()) });
            self.audit = Some(Audit { saving, unsettled: HashSet::new(), is_periodic: thorough });
        }
        let Some(audit) = self.audit.take_if(|audit| audit.saving.is_finished()) else { return false };
        let Ok((Ok(saved), took)) = self.runtime.block_on(audit.saving) else { return true };
        if !audit.is_periodic && saved.iter().map(|saved| saved.lines).sum::<usize>() > CHEAP_AUDIT_LINES {
            self.next_audit = Instant::now() + took.saturating_sub(CHEAP_AUDIT) * AUDIT_SHARE;
        }
        Table::ALL.into_iter().for_each(|table| self.learn_places(table, &saved[table as usize]));
        !self.agrees_with(&saved, &audit.unsettled)
    }

    /// A kernel refuses a rule for a match that it lacks, so one port is tried for each set of matches.
    fn culprits(&mut self, ports: &[Arc<ServicePort>]) -> Vec<PortId> {
        let Some(host) = self.host.clone().filter(|_| self.accepts(&[])) else { return Vec::new() };
        let mut verdicts = HashMap::<BTreeSet<String>, bool>::new();
        let mut is_accepted = |port: &ServicePort| {
            let of_frontends =
                port.frontends.iter().flat_map(|it| [rules::translations(port, it), rules::refusals(port, it)]);
            let all = rules::chains(&host, port).into_iter().map(|chain| chain.rules).chain(of_frontends).flatten();
            let alone =
                |rule: String| rule.rsplit_once("-j ").map_or(rule.clone(), |(tests, _)| format!("{tests}-j RETURN"));
            let rules: Vec<_> = all.map(alone).collect();
            let matches = rules.iter().flat_map(|rule| rule.split("-m ").skip(1).filter_map(|it| it.split(' ').next()));
            *verdicts.entry(matches.map(str::to_owned).collect()).or_insert_with(|| !self.refuses(&rules))
        };
        ports.iter().filter(|port| !is_accepted(port)).map(|port| port.id.clone()).collect()
    }
}
