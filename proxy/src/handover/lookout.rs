//! Looks for signs of a kube-proxy, at a cost that does not grow with the rules.

use crate::dataplane::iptables::{Commands, Variant, hook_sizes, target_of};
use crate::dataplane::nftables::Kernel;
use crate::model::{Family, PerFamily};

/// The jump to it is the sign. The chain itself stays after a take-over if another program leads to it.
const SERVICES: &str = "KUBE-SERVICES";

#[derive(Clone, Default)]
pub struct Sighting {
    /// Where kube-proxy has rules, if it has any.
    pub rules: Option<&'static str>,
    pub lacks_gate: PerFamily<bool>,
}

pub struct Lookout {
    /// Closing a netfilter socket waits for the kernel, so this one stays.
    pub kernel: Option<Kernel>,
    generation: Option<u32>,
    in_nftables: Sighting,
    legacy_hooks: PerFamily<Option<[u32; 5]>>,
    in_legacy: PerFamily<bool>,
}

impl Lookout {
    pub fn new() -> Self {
        let (in_nftables, legacy_hooks, in_legacy) = Default::default();
        Self { kernel: Kernel::open().ok(), generation: None, in_nftables, legacy_hooks, in_legacy }
    }

    /// Unless `afresh`, a place is searched only if something there has changed.
    pub async fn look(&mut self, afresh: bool) -> Sighting {
        if let Some(kernel) = &mut self.kernel {
            let generation = kernel.generation().ok();
            if std::mem::replace(&mut self.generation, generation) != generation || afresh {
                self.in_nftables = search(kernel);
            }
        }
        for family in Family::ALL {
            let commands = Commands { family, variant: Variant::Legacy };
            let hooks = commands.may_have("nat").then(|| hook_sizes(family)).flatten();
            if std::mem::replace(&mut self.legacy_hooks[family], hooks) != hooks || afresh {
                let rules = commands.list("nat", "PREROUTING").await.unwrap_or_default();
                self.in_legacy[family] = rules.lines().any(|rule| target_of(rule) == Some(SERVICES));
            }
        }
        let legacy = Family::ALL.iter().any(|family| self.in_legacy[*family]).then_some("iptables-legacy");
        Sighting { rules: self.in_nftables.rules.or(legacy), ..self.in_nftables.clone() }
    }
}

fn search(kernel: &mut Kernel) -> Sighting {
    let mut sighting = Sighting::default();
    for family in Family::ALL {
        let hooks = kernel.rules(family, "nat", Some("PREROUTING")).unwrap_or_default();
        if hooks.iter().any(|rule| rule.target.as_deref() == Some(SERVICES)) {
            sighting.rules = Some("iptables-nft");
        } else if kernel.has_chain(family, "kube-proxy", "services") {
            sighting.rules = Some("nftables");
        }
        // Without its table the gate has no use, and the repair of the table brings it back.
        sighting.lacks_gate[family] = kernel.has_chain(family, "fairlead", "services") && !kernel.has_gate(family);
    }
    sighting
}
