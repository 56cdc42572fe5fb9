//! Looks for signs of a kube-proxy, at a cost that does not grow with the rules.

use model::{Family, PerFamily};

use crate::stages::iptables::{Commands, Variant, legacy, target_of};
use crate::stages::nftables::Kernel;

/// The jump to it is the sign. The chain itself stays after a take-over if another program leads to it.
const SERVICES: &str = "KUBE-SERVICES";

#[derive(Clone, Default)]
pub struct Sighting {
    /// Where kube-proxy has rules, if it has any.
    pub rules: Option<&'static str>,
    pub lacks_gate: PerFamily<bool>,
    pub lacks_marker: bool,
}

pub struct Lookout {
    /// Closing a netfilter socket waits for the kernel, so this one stays.
    pub kernel: Option<Kernel>,
    families: Vec<Family>,
    generation: Option<u32>,
    in_nftables: Sighting,
    legacy_hooks: PerFamily<Option<[u32; 5]>>,
    in_legacy: PerFamily<bool>,
}

impl Lookout {
    pub fn new(families: Vec<Family>) -> Self {
        let (in_nftables, legacy_hooks, in_legacy) = Default::default();
        Self { kernel: Kernel::open().ok(), families, generation: None, in_nftables, legacy_hooks, in_legacy }
    }

    /// Unless `afresh`, a place is searched only if something there has changed.
    pub async fn look(&mut self, afresh: bool) -> Sighting {
        if let Some(kernel) = &mut self.kernel {
            let generation = kernel.generation().ok();
            if std::mem::replace(&mut self.generation, generation) != generation || afresh {
                self.in_nftables = search(kernel, &self.families);
            }
        }
        for &family in &self.families {
            let commands = Commands { family, variant: Variant::Legacy };
            let hooks = commands.may_have("nat").then(|| legacy::hook_sizes(family)).flatten();
            // A listing that fails, as it does while the lock is held, is made again at the next look.
            if hooks.is_none() {
                self.in_legacy[family] = false;
            } else if (self.legacy_hooks[family] != hooks || afresh)
                && let Some(rules) = commands.list_unless_busy("nat", "PREROUTING").await
            {
                self.in_legacy[family] = match rules.is_empty() {
                    // Not even a policy was listed, so iptables is not installed.
                    true => legacy::has_chain(family, "nat", SERVICES),
                    false => rules.lines().any(|rule| target_of(rule) == Some(SERVICES)),
                };
                self.legacy_hooks[family] = hooks;
            }
        }
        let legacy = Family::ALL.iter().any(|family| self.in_legacy[*family]).then_some("iptables-legacy");
        Sighting { rules: self.in_nftables.rules.or(legacy), ..self.in_nftables.clone() }
    }
}

fn search(kernel: &mut Kernel, families: &[Family]) -> Sighting {
    let mut sighting = Sighting::default();
    for &family in families {
        let hooks = kernel.rules(family, "nat", Some("PREROUTING")).unwrap_or_default();
        if hooks.iter().any(|rule| rule.target.as_deref() == Some(SERVICES)) {
            sighting.rules = Some("iptables-nft");
        } else if kernel.has_chain(family, "kube-proxy", "services") {
            sighting.rules = Some("nftables");
        }
        // Without its table the gate has no use, and the repair of the table brings it back.
        if kernel.has_chain(family, "fairlead", "services") {
            sighting.lacks_gate[family] = !kernel.has_gate(family);
            sighting.lacks_marker |= kernel.lacks_marker(family);
        }
    }
    sighting
}
