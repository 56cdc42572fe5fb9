//! Follows a packet through a table. Where a test cannot be decided, both ways are followed.

use std::collections::{BTreeMap, HashMap};

use super::{Action, Base, Packet, Rule, Table};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    Accepted,
    Refused,
    /// To an address that the rule chooses. A masquerade counts as accepted.
    Translated,
    Returned,
    /// At the iptables mode's jump to its Services.
    Ours,
}

#[derive(Clone, Default)]
pub struct Walk<'a> {
    /// Each way in which it can end, with the first chain where it does.
    ends: BTreeMap<End, &'a str>,
    /// The end if no undecided rule matches, with its chain, and its rule unless it is the policy.
    usual: Option<(End, &'a str, Option<&'a Rule>)>,
    /// A chain on the way that can turn the masquerade bit off.
    pub unmarked_in: Option<&'a str>,
}

impl<'a> Walk<'a> {
    pub fn new(table: &'a Table, base: &'a Base, packet: &Packet) -> Self {
        let mut walk = Self::through(table, &base.chain, packet, &mut HashMap::new());
        let policy = if base.drops { End::Refused } else { End::Accepted };
        if walk.ends.remove(&End::Returned).is_some() {
            walk.ends.entry(policy).or_insert(&base.chain);
        }
        walk.usual =
            walk.usual.map(|usual| if usual.0 == End::Returned { (policy, &*base.chain, None) } else { usual });
        walk
    }

    /// The chain in which it can come to this end.
    pub fn can_be(&self, end: End) -> Option<&'a str> {
        self.ends.get(&end).copied()
    }

    pub fn must_be(&self, end: End) -> bool {
        self.ends.keys().eq([&end])
    }

    pub fn is_usually(&self, end: End, chain: &str) -> bool {
        self.usual.is_some_and(|usual| (usual.0, usual.1) == (end, chain))
    }

    /// Where it is refused, if it is whatever the undecided rules do.
    pub fn sure_refusal(&self) -> Option<(&'a str, Option<&'a Rule>)> {
        self.usual.filter(|_| self.must_be(End::Refused)).map(|(_, chain, rule)| (chain, rule))
    }

    /// The packet does not change on its way, so each chain is followed once.
    fn through(table: &'a Table, chain: &'a str, packet: &Packet, seen: &mut HashMap<&'a str, Self>) -> Self {
        if let Some(walk) = seen.get(chain) {
            return walk.clone();
        }
        // Rules that were read during a change could form a loop.
        seen.insert(chain, Self::ended(End::Returned, chain, None));
        let mut walk = Self::default();
        let mut reaches_the_end = true;
        for rule in table.chains.get(chain).into_iter().flatten() {
            let is_sure = rule.tests.iter().try_fold(true, |is_sure, test| match packet.passes(test) {
                Some(holds) => holds.then_some(is_sure),
                None => Some(false),
            });
            let Some(is_sure) = is_sure else { continue };
            let mut step = match &rule.action {
                Action::End(end) => Self::ended(*end, chain, Some(rule)),
                Action::Jump(next) | Action::Goto(next) => Self::through(table, next, packet, seen),
                Action::Mark { clears, .. } => {
                    let unmarks = packet.mark.is_some_and(|(bit, is_on)| is_on && clears & bit != 0);
                    walk.unmarked_in = walk.unmarked_in.or(unmarks.then_some(chain));
                    continue;
                }
            };
            let comes_back = matches!(rule.action, Action::Jump(_)) && step.ends.remove(&End::Returned).is_some();
            step.usual = step.usual.filter(|(end, ..)| is_sure && !(comes_back && *end == End::Returned));
            walk.add(step);
            if is_sure && !comes_back {
                reaches_the_end = false;
                break;
            }
        }
        if reaches_the_end {
            walk.add(Self::ended(End::Returned, chain, None));
        }
        seen.insert(chain, walk.clone());
        walk
    }

    fn ended(end: End, chain: &'a str, rule: Option<&'a Rule>) -> Self {
        Self { ends: [(end, chain)].into(), usual: Some((end, chain, rule)), unmarked_in: None }
    }

    fn add(&mut self, later: Self) {
        later.ends.into_iter().for_each(|(end, chain)| _ = self.ends.entry(end).or_insert(chain));
        self.usual = self.usual.or(later.usual);
        self.unmarked_in = self.unmarked_in.or(later.unmarked_in);
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Interface, iptables};
    use super::*;
    use crate::config::Variant;
    use model::{Family, Protocol};

    /// How a pod's translated and marked packet to 10.244.2.21:8080 can end in a FORWARD chain that drops.
    fn ends(rules: &str) -> Vec<End> {
        let text = format!("*filter\n:FORWARD DROP [0:0]\n:one - [0:0]\n:two - [0:0]\n{rules}\nCOMMIT\n");
        let table = iptables::parse(&text, Variant::Nft, Family::V4).remove(0);
        let packet = Packet {
            protocol: Some(Protocol::Tcp),
            source: "10.244.0.0/16".parse().ok(),
            destination: "10.244.2.21".parse().ok(),
            port: Some(8080),
            from: Some(Interface { name: "cni0".into(), index: 3 }),
            is_translated: true,
            mark: Some((0x4000, true)),
            ..Packet::any(Family::V4)
        };
        Walk::new(&table, &table.bases[0], &packet).ends.into_keys().collect()
    }

    #[test]
    fn a_test_holds_or_fails_or_is_left_open() {
        let holding = [
            "-s 10.0.0.0/8 ! -d 10.244.1.0/24",
            "-d 0.0.0.5/0.0.0.15",
            "-i cni+ -p tcp -m multiport --dports 53,8000:9000",
            r#"-m comment --comment "say \" -j DROP" -m conntrack --ctstate RELATED,DNAT"#,
            "-m mark --mark 0x4000/0x4000 -m addrtype ! --dst-type LOCAL",
        ];
        let failing = [
            "-s 10.245.0.0/16",
            "-i cni",
            "-p udp -m set --match-set any src",
            "-p tcp -m tcp ! --dport 8080",
            "-m state --state RELATED,ESTABLISHED",
            "-m rpfilter --validmark --invert",
        ];
        let open = ["-s 10.244.1.9/32", "-o eth0", "-m mark --mark 0x1/0x1", "-m connmark --mark 0x4000/0x4000"];
        let cases = [
            (&holding[..], &[End::Accepted][..]),
            (&failing, &[End::Refused]),
            (&open, &[End::Accepted, End::Refused]),
        ];
        for (tests, wanted) in cases {
            tests.iter().for_each(|test| assert_eq!(ends(&format!("-A FORWARD {test} -j ACCEPT")), wanted, "{test}"));
        }
    }

    #[test]
    fn a_jump_comes_back_and_a_goto_does_not() {
        assert_eq!(ends("-A FORWARD -j one\n-A FORWARD -j ACCEPT\n-A one -j RETURN\n-A one -j DROP"), [End::Accepted]);
        assert_eq!(ends("-A FORWARD -g one\n-A FORWARD -j ACCEPT"), [End::Refused]);
        assert_eq!(ends("-A FORWARD -j one\n-A one -j two\n-A two -j one"), [End::Refused]);
    }
}
