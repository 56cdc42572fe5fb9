//! Network plugins that translate Services themselves, where no netfilter rule shows it.

use std::path::Path;

use super::Finding;
use crate::inspect::rules::Rules;

const CHECK: &str = "balancers";
const CILIUM_PINS: &str = "/sys/fs/bpf/cilium";

pub fn has_cilium(rules: &Rules) -> bool {
    has_device("cilium_host") || rules.has_chain("CILIUM_")
}

pub fn check(rules: &Rules) -> Finding {
    let cilium_hooks = Path::new(CILIUM_PINS).join("socketlb/links/cgroup");
    let signs = [
        (
            ["cil_sock4_connect", "cil_sock6_connect"].iter().any(|name| cilium_hooks.join(name).exists()),
            "Cilium's socket load balancer",
            "turn off Cilium's kube-proxy replacement and its socket load balancer",
        ),
        (has_device("bpfin.cali"), "Calico's eBPF data plane", "use Calico's iptables or nftables data plane"),
        (has_device("kube-dummy-if"), "kube-router's service proxy", "turn off kube-router's service proxy"),
    ];
    match signs.into_iter().find(|(is_there, ..)| *is_there) {
        Some((_, name, cure)) => Finding::warning(
            CHECK,
            format!("{name} translates Services itself, so what Fairlead reports may not be what packets do"),
            format!("{cure}, or do not run Fairlead on this node"),
        ),
        None if has_cilium(rules) && !Path::new(CILIUM_PINS).exists() => Finding::warning(
            CHECK,
            "Cilium runs here, and whether it translates Services itself cannot be seen",
            "run doctor where the host's /sys/fs/bpf is mounted",
        ),
        None => Finding::ok(CHECK, "no network plugin shows signs of translating Services itself"),
    }
}

fn has_device(name: &str) -> bool {
    nix::net::if_::if_nametoindex(name).is_ok()
}
