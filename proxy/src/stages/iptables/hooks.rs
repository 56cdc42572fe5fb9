//! The jumps from built-in chains to Fairlead's, and their places among other programs' rules.

use std::collections::{HashMap, HashSet};

use super::chain::Table;
use super::saved::target_of;

pub const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Hook {
    pub table: Table,
    pub chain: &'static str,
    pub target: &'static str,
    /// It takes the place of the first jump to one of these, which are kube-proxy's or of an earlier layout.
    replaces: &'static [&'static str],
}

const REFUSALS: &[&str] = &["KUBE-PROXY-FIREWALL", "KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES", "KUBE-FORWARD", ACCEPTS];
/// The one chain whose verdicts could let pass to a backend what a policy blocks.
pub const ACCEPTS: &str = "FL-FORWARD";
pub const REFUSE: &str = "FL-REFUSE";

/// Within the nat table, masquerading is in place before anything asks for it.
pub static HOOKS: [Hook; 7] = [
    Hook { table: Table::Nat, chain: "POSTROUTING", target: "FL-POSTROUTING", replaces: &["KUBE-POSTROUTING"] },
    Hook { table: Table::Filter, chain: "INPUT", target: "FL-INPUT", replaces: &["KUBE-NODEPORTS", "KUBE-NODE-PORT"] },
    Hook { table: Table::Filter, chain: "FORWARD", target: REFUSE, replaces: REFUSALS },
    Hook { table: Table::Filter, chain: "FORWARD", target: ACCEPTS, replaces: &["KUBE-FORWARD"] },
    Hook { table: Table::Filter, chain: "OUTPUT", target: "FL-OUTPUT", replaces: REFUSALS },
    Hook { table: Table::Nat, chain: "PREROUTING", target: "FL-SERVICES", replaces: &["KUBE-SERVICES"] },
    Hook { table: Table::Nat, chain: "OUTPUT", target: "FL-SERVICES", replaces: &["KUBE-SERVICES"] },
];

pub fn of(table: Table) -> impl Iterator<Item = &'static Hook> {
    HOOKS.iter().filter(move |hook| hook.table == table)
}

impl Hook {
    pub fn rule(&self) -> String {
        format!("-j {}", self.target)
    }

    pub fn count_in(&self, rules: &[String]) -> usize {
        rules.iter().filter(|rule| rule.strip_prefix("-j ") == Some(self.target)).count()
    }
}

/// The rules that stood on each side of each hook when it was last seen.
#[derive(Debug, Default)]
pub struct Places(HashMap<&'static Hook, [HashSet<String>; 2]>);

impl Places {
    /// `rules` are those of the hook's built-in chain.
    pub fn learn(&mut self, hook: &'static Hook, rules: &[String]) {
        let own = hook.rule();
        if let Some(index) = rules.iter().rposition(|rule| *rule == own) {
            self.0.insert(hook, [&rules[..index], &rules[index + 1..]].map(|side| side.iter().cloned().collect()));
        }
    }

    /// The index at which a missing hook goes. With nothing to go by that is the head, as for kube-proxy.
    ///
    /// If `others_were_first`, no accept of a Service proxy has stood before the rules that are unknown. Then none will.
    pub fn index(&self, hook: &'static Hook, rules: &[String], others_were_first: bool) -> usize {
        let find = |wanted: &String| rules.iter().position(|rule| rule == wanted);
        let sides = self.0.get(hook);
        let replaced = rules.iter().position(|rule| target_of(rule).is_some_and(|it| hook.replaces.contains(&it)));
        if let Some(index) = replaced.filter(|_| sides.is_none()) {
            return index;
        }
        let ahead = sides.into_iter().flat_map(|[ahead, _]| ahead).filter_map(find);
        let refusals = find(&format!("-j {REFUSE}")).filter(|_| hook.target == ACCEPTS);
        let first = ahead.chain(refusals).max().map_or(0, |last| last + 1);
        if hook.target == ACCEPTS && others_were_first {
            let was_behind = |rule| sides.is_some_and(|[_, behind]| behind.contains(rule));
            return rules[first..].iter().position(was_behind).map_or(rules.len(), |offset| first + offset);
        }
        first
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// FORWARD once both hooks are in, where each word is a jump. `seen` is how it last looked.
    fn forward(seen: &str, now: &str, others_were_first: bool) -> String {
        let rules = |words: &str| Vec::from_iter(words.split_whitespace().map(|word| format!("-j {word}")));
        let (mut places, mut now) = (Places::default(), rules(now));
        for hook in of(Table::Filter).filter(|hook| hook.chain == "FORWARD") {
            places.learn(hook, &rules(seen));
            if hook.count_in(&now) == 0 {
                now.insert(places.index(hook, &now, others_were_first), hook.rule());
            }
        }
        now.join(" ").replace("-j ", "").replace(REFUSE, "refuse").replace(ACCEPTS, "accept")
    }

    #[test]
    fn a_start_goes_where_the_last_proxy_stood() {
        assert_eq!(forward("", "DROP", false), "refuse accept DROP");
        assert_eq!(
            forward("", "cni KUBE-PROXY-FIREWALL policy KUBE-FORWARD DROP", true),
            "cni refuse KUBE-PROXY-FIREWALL policy accept KUBE-FORWARD DROP"
        );
        assert_eq!(forward("", "policy FL-FORWARD DROP", true), "policy refuse accept DROP");
        assert_eq!(forward("", "policy cni", true), "refuse policy cni accept");
    }

    #[test]
    fn a_repair_keeps_the_place() {
        let seen = "policy FL-REFUSE FL-FORWARD DROP";
        assert_eq!(forward(seen, "policy DROP", false), "policy refuse accept DROP");
        assert_eq!(forward(seen, "DROP", false), "refuse accept DROP");
        assert_eq!(forward(seen, "policy new DROP", false), "policy refuse accept new DROP");
        assert_eq!(forward(seen, "policy new DROP", true), "policy refuse new accept DROP");
    }
}
