//! Other users of the bit of the packet mark that asks for masquerade.

use super::Finding;
use super::journeys::Journeys;
use super::neighbours::some_of;
use super::traffic::Traffic;
use crate::inspect::rules::{Action, DNAT_PRIORITY, Hook, Rules, Walk};

const CHECK: &str = "masquerade bit";
/// These set the bit in order to ask for masquerade, or clear it to do so.
const MEANT: [&str; 2] = ["KUBE-MARK-MASQ", "KUBE-POSTROUTING"];
/// Cilium's BPF programs keep an identity and its kind in these bits, and no rule shows that.
const CILIUM_BITS: u32 = 0xffff_0fff;

pub fn check(rules: &Rules, traffic: &Traffic, families: &[Journeys], has_cilium: bool) -> Finding {
    let (mark, bit) = (traffic.masquerade_mark, traffic.masquerade_mark.trailing_zeros());
    let (mut taken, mut users) = (0, Vec::new());
    if has_cilium {
        taken |= CILIUM_BITS;
        users.extend((CILIUM_BITS & mark != 0).then(|| "Cilium, for its identities".to_owned()));
    }
    for table in &rules.tables {
        for (chain, rules) in table.chains.iter().filter(|(chain, _)| !MEANT.contains(&chain.as_str())) {
            for rule in rules {
                if let Action::Mark { sets, .. } = rule.action {
                    taken |= sets;
                    users.extend((sets & mark != 0).then(|| table.title(chain)));
                }
            }
        }
    }
    let mut clearers = Vec::new();
    for journey in families.iter().flat_map(|it| &it.all).filter(|it| it.hook() == Hook::Forward) {
        // From the translation to the masquerade.
        for (hook, priorities) in [
            (Hook::Prerouting, DNAT_PRIORITY..=i32::MAX),
            (Hook::Forward, i32::MIN..=i32::MAX),
            (Hook::Postrouting, i32::MIN..=99),
        ] {
            let between = rules.at(journey.packet.family, hook).filter(|it| priorities.contains(&it.1.priority));
            for (table, base) in between.filter(|(_, base)| !base.is_nat) {
                clearers.extend(Walk::new(table, base, &journey.packet).unmarked_in.map(|chain| table.title(chain)));
            }
        }
    }
    let free = [14, 12, 15].into_iter().chain(0..32).find(|bit| (taken | mark) & 1 << bit == 0);
    let example = free.map(|bit| format!(", such as {bit}")).unwrap_or_default();
    let another = format!("choose a bit that nothing else uses with --iptables-masquerade-bit{example}");
    if !clearers.is_empty() {
        let message = format!("bit {bit} can be cleared in {}, so replies would miss this node", some_of(clearers));
        Finding::warning(CHECK, message, "give that rule a mask, so that it changes only its own bits")
    } else if !users.is_empty() {
        Finding::warning(CHECK, format!("bit {bit} is also set by {}", some_of(users)), another)
    } else {
        Finding::ok(CHECK, format!("no other program's rule sets bit {bit}"))
    }
}
