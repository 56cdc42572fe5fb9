//! Compares the kernel's chains with those that were written, and puts them right.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use model::{Family, PortId, ServicePort, Table as ServiceTable};
use reports::table::some_of;

use super::chain::{Chain, Table, scripts};
use super::fixed::Guards;
use super::hooks::{self, REFUSE};
use super::legacy::entries_of_chain;
use super::placing::{self, with_hooks};
use super::saved::{Saved, without_target};
use super::trees::Trees;
use super::writes::Effect;
use super::{
    Commands, Error, Iptables, ROUTE_LOCALNET, Variant, accounting, allow_loopback_node_ports, head_start, is_on,
    rules, tree,
};
use crate::stages::digest::Digest;
use crate::stages::{Purpose, ReadBack, Repair, Rules};

struct Findings {
    saved: [Saved; 2],
    /// At a start, whether another proxy served the node with no accepts in this filter table.
    follows_another_kind: bool,
}

async fn read(commands: Commands, is_start: bool) -> Result<Findings, Error> {
    let texts = [commands.save(Table::Nat).await?, commands.save(Table::Filter).await?];
    let mut saved = texts.map(|text| Saved::parse(&text));
    for hook in hooks::HOOKS.iter().filter(|_| commands.variant == Variant::Nft) {
        if let Some(rules) = saved[hook.table as usize].built_in.get_mut(hook.chain) {
            *rules = commands.built_in(hook.table, hook.chain).await?;
        }
    }
    let is_new = is_start && !saved[Table::Filter as usize].is_hooked(Table::Filter);
    Ok(Findings { saved, follows_another_kind: is_new && placing::is_served_from_elsewhere(commands).await })
}

impl Rules for Iptables {
    fn read_back(&mut self, _: &ServiceTable, purpose: Purpose) -> ReadBack {
        self.writes.comparing(self.commands.family);
        self.written_meanwhile = (purpose == Purpose::Audit).then(HashSet::new);
        let (commands, runtime, is_start) = (self.commands, self.runtime.clone(), self.follows_another_kind.is_none());
        let readers = self.readers.clone();
        Box::new(move || Ok(Box::new(readers.read(|| runtime.block_on(read(commands, is_start)))?)))
    }

    fn repair(
        &mut self,
        table: &ServiceTable,
        findings: crate::stages::Findings,
    ) -> Result<Repair, crate::stages::Error> {
        let Findings { mut saved, follows_another_kind } = *findings.downcast().expect("they are this stage's");
        self.follows_another_kind.get_or_insert(follows_another_kind);
        if let Some(meanwhile) = self.written_meanwhile.take() {
            // The read-back may show either version of these.
            for (saved, written) in saved.iter_mut().zip(&self.written) {
                meanwhile.iter().for_each(|name| _ = saved.chains.remove(name));
                saved.chains.extend(meanwhile.iter().filter_map(|name| Some((name.clone(), *written.get(name)?))));
            }
            if is_as_written(&saved, &self.written) {
                Table::ALL.into_iter().for_each(|table| self.learn_places(table, &saved[table as usize]));
                return Ok(Repair::default());
            }
        }
        let damage = describe(&saved, &self.written);
        self.written = saved.each_mut().map(|saved| std::mem::take(&mut saved.chains));
        let wrote = self.mend_both(table, &saved)?;
        let [nat, _] = saved;
        let writer = self.writes.take_writer(self.commands.family);
        Ok(Repair { wrote, departed: nat.frontends.into_iter().filter(|_| wrote).collect(), damage, writer })
    }

    /// A kernel refuses a rule for a match that it lacks, so one port is tried for each set of matches.
    fn culprits(&mut self, table: &ServiceTable, ports: &[Arc<ServicePort>]) -> HashSet<PortId> {
        if !self.accepts(&[]) {
            return ports.iter().map(|port| port.id.clone()).filter(|id| table.is_refused(id)).collect();
        }
        let mut verdicts = HashMap::<BTreeSet<String>, bool>::new();
        let mut is_refused = |port: &ServicePort| {
            let of_frontends =
                port.frontends.iter().flat_map(|it| [rules::translations(port, it), rules::refusals(port, it)]);
            let all = rules::chains(&table.host, port).into_iter().map(|chain| chain.rules).chain(of_frontends);
            let rules = Vec::from_iter(all.flatten().map(|rule| format!("{}-j RETURN", without_target(&rule))));
            let matches = rules.iter().flat_map(|rule| rule.split("-m ").skip(1).filter_map(|it| it.split(' ').next()));
            *verdicts.entry(matches.map(str::to_owned).collect()).or_insert_with(|| match table.is_refused(&port.id) {
                true => !self.accepts(&rules),
                false => self.refuses(&rules),
            })
        };
        ports.iter().filter(|port| is_refused(port)).map(|port| port.id.clone()).collect()
    }

    fn largest_write(&self) -> usize {
        // Legacy copies the whole table for each restore, so more rounds would only make everybody wait longer.
        if self.commands.variant == Variant::Nft { 4096 } else { usize::MAX }
    }
}

fn is_as_written(saved: &[Saved; 2], written: &[HashMap<String, Digest>; 2]) -> bool {
    hooks::HOOKS.iter().all(|hook| hook.count_in(saved[hook.table as usize].built_in(hook.chain)) == 1)
        && saved.iter().zip(written).all(|(saved, written)| saved.chains == *written)
}

fn describe(saved: &[Saved; 2], written: &[HashMap<String, Digest>; 2]) -> Vec<String> {
    let (mut gone, mut altered) = (BTreeSet::new(), BTreeSet::new());
    for (saved, written) in saved.iter().zip(written) {
        gone.extend(written.keys().filter(|name| !saved.chains.contains_key(*name)));
        altered.extend(saved.chains.iter().filter(|(name, digest)| written.get(*name) != Some(digest)).map(|it| it.0));
    }
    let hooks = hooks::HOOKS.iter().filter(|hook| hook.count_in(saved[hook.table as usize].built_in(hook.chain)) != 1);
    let hooks = Vec::from_iter(hooks.map(|hook| format!("{} in {} {}", hook.target, hook.table.name(), hook.chain)));
    let parts = [
        ("jumps gone or doubled", hooks.len(), some_of(hooks)),
        ("chains gone", gone.len(), some_of(gone)),
        ("chains altered or added", altered.len(), some_of(altered)),
    ];
    parts.into_iter().filter(|(_, count, _)| *count > 0).map(|(what, _, list)| format!("{what}: {list}")).collect()
}

impl Iptables {
    /// Returns whether it did anything.
    fn mend_both(&mut self, services: &ServiceTable, saved: &[Saved; 2]) -> Result<bool, Error> {
        let (host, mut ports) = (&services.host, Vec::from_iter(services.ports().cloned()));
        // The kernel validates every rule at each commit, and sooner if they lie in memory in that order.
        ports.sort_by_cached_key(|port| tree::place_of(&port.frontends[0].key));
        (self.host, self.trees) = (Some(host.clone()), Trees::new(host, &ports));
        if self.has_accounting.is_none() {
            let is_in_use = saved.iter().any(|saved| saved.has_accounting);
            self.has_accounting = Some(
                is_in_use || accounting::prepare() && self.accepts(&[accounting::test(accounting::INVALID_DROPS)]),
            );
        }
        // Translations come before the refusals that they replace go. Without any, the filter's accepts must be there first.
        let is_translating = saved[Table::Nat as usize].is_hooked(Table::Nat);
        // Where IPv6 cannot be translated, that must fail before the filter is hooked.
        let is_untried = host.family == Family::V6 && self.written[Table::Nat as usize].is_empty();
        let nat_first = is_translating || (is_untried && !self.accepts(&["-j MASQUERADE".into()]));
        let (guards, mut wrote) = (self.guards(host), false);
        for table in if nat_first { [Table::Nat, Table::Filter] } else { [Table::Filter, Table::Nat] } {
            let (saved, rules) = (&saved[table as usize], self.written[table as usize].values().map(|it| it.rules));
            let is_bare = table == Table::Nat && !is_translating && rules.sum::<usize>() < ports.len();
            let first = if is_bare && self.commands.variant == Variant::Nft {
                head_start::choose(host, &ports)
            } else {
                vec![]
            };
            if !first.is_empty() {
                self.mend(table, Trees::new(host, &first).all_chains(table, host, &first, guards), Vec::new(), saved)?;
            }
            let chains = self.trees.all_chains(table, host, &ports, guards);
            let wanted: HashSet<_> = chains.iter().map(|chain| &chain.name).collect();
            let unused = self.written[table as usize].keys().filter(|name| !wanted.contains(name)).cloned().collect();
            wrote |= if first.is_empty() {
                self.mend(table, chains, unused, saved)?
            } else {
                let (scripts, effect) = self.differences(table, chains, unused);
                self.run(&scripts, effect).map(|()| true)?
            };
        }
        self.follows_another_kind = Some(false);
        _ = allow_loopback_node_ports(host).inspect_err(|error| tracing::warn!("{error}"));
        self.count_rules();
        Ok(wrote)
    }

    pub(super) fn guards(&self, host: &model::Host) -> Guards {
        Guards {
            // The setting outlives the option that asked for it, and so must its guard.
            loopback: host.loopback_node_ports.is_some() || (host.family == Family::V4 && is_on(ROUTE_LOCALNET)),
            invalid: !is_on("net/netfilter/nf_conntrack_tcp_be_liberal"),
            accounting: self.has_accounting == Some(true),
        }
    }

    /// Brings a table's chains and hooks up to date, and says whether it did anything.
    fn mend(&mut self, table: Table, chains: Vec<Chain>, unused: Vec<String>, saved: &Saved) -> Result<bool, Error> {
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

    /// Whether the kernel takes these rules, in a chain that nothing leads to.
    fn accepts(&mut self, rules: &[String]) -> bool {
        let (variant, table, growth) = (self.commands.variant, Table::Nat, entries_of_chain(rules.len()));
        let trial = Chain::new("FL-TRIAL", rules.iter().cloned());
        let addition = scripts(variant, table, std::slice::from_ref(&trial), &[]);
        let accepted = self.run(&addition, Effect { table, growth, is_large: false }).is_ok();
        if accepted {
            let removal = scripts(variant, table, &[], &[trial.name]);
            // The next repair removes one that stays.
            _ = self.run(&removal, Effect { table, growth: -growth, is_large: true });
        }
        accepted
    }

    /// A held lock or a lack of memory fails a trial too. So a refusal must come twice, around a trial that passes.
    fn refuses(&mut self, rules: &[String]) -> bool {
        !self.accepts(rules) && self.accepts(&[]) && !self.accepts(rules) && self.accepts(&[])
    }
}
