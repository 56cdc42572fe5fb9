//! The node's settings, and other proxies' rules.

use model::Family;

use super::Finding;
use crate::config::Config;
use crate::handover;
use crate::node;
use crate::stages::nftables::Kernel;

/// Bursts fill what is left of the table.
const CROWDED: f64 = 0.8;

pub async fn check(config: &Config, has_agent: bool) -> Vec<Finding> {
    let mut findings = forwarding().await;
    findings.push(match node::bridges::missing_settings().await {
        Some(cure) => Finding::problem("bridge", "replies between pods on one bridge are not translated back", cure),
        None => Finding::ok("bridge", "no bridge hides pods' replies from the rules"),
    });
    findings.push(conntrack());
    findings.push(other_proxies(config, has_agent).await);
    findings
}

async fn forwarding() -> Vec<Finding> {
    let addresses = node::addresses::present().await.unwrap_or_default();
    let is_used = |family: &Family| addresses.iter().any(|it| family.holds(*it) && !it.is_loopback());
    let check = |family: Family| {
        let name = node::forwarding_setting(family);
        // A node with an IPv6 address may still have no IPv6 pod.
        let fault = if family == Family::V6 && is_used(&Family::V4) { Finding::warning } else { Finding::problem };
        match node::sysctl(&name.replace('.', "/")).is_ok_and(|value| value != "0") {
            true => Finding::ok("forwarding", format!("{family} is forwarded")),
            false => fault("forwarding", format!("{family} is not forwarded to or from pods"), format!("set {name}=1")),
        }
    };
    Family::ALL.into_iter().filter(is_used).map(check).collect()
}

fn conntrack() -> Finding {
    let Some(fill) = node::conntrack_fill() else {
        return Finding::warning(
            "conntrack",
            "it is not loaded",
            "load nf_conntrack, or let the agent's first rule load it",
        );
    };
    let message = format!("its table is {:.0} % full", fill * 100.0);
    let cure = "a full table drops new connections; raise --conntrack-max-per-core, or net.netfilter.nf_conntrack_max";
    if fill < CROWDED { Finding::ok("conntrack", message) } else { Finding::problem("conntrack", message, cure) }
}

async fn other_proxies(config: &Config, has_agent: bool) -> Finding {
    const CHECK: &str = "other proxies";
    let [theirs, ours] =
        handover::find_rules().await.map(|places| Vec::from_iter(places.into_iter().map(|it| it.name())));
    let theirs = [theirs, Vec::from_iter(handover::has_ipvs().then(|| "ipvs".into()))].concat();
    let message = format!("kube-proxy has rules in {}, which outvote Fairlead's", theirs.join(" and "));
    let has_kube_proxy = !has_agent && handover::kube_proxy::is_running(config).await;
    let has_gate = || Kernel::open().is_ok_and(|mut kernel| Family::ALL.iter().any(|it| kernel.has_gate(*it)));
    if has_kube_proxy && !theirs.is_empty() && has_gate() {
        Finding::problem(
            CHECK,
            "kube-proxy is running, but has not removed the gate, so the rules that Fairlead left outvote it",
            "run fairlead --cleanup",
        )
    } else if has_kube_proxy {
        Finding::warning(
            CHECK,
            "kube-proxy is running",
            "Fairlead stands by until it ends; take this node out of its DaemonSet",
        )
    } else if !theirs.is_empty() && has_agent {
        Finding::problem(
            CHECK,
            message,
            "stop kube-proxy, and the agent removes them; fairlead status says if it cannot",
        )
    } else if !theirs.is_empty() {
        Finding::warning(CHECK, message, "start the agent, which removes them, or run fairlead --cleanup")
    } else if ours.len() > 1 {
        Finding::problem(
            CHECK,
            format!("Fairlead has rules in {}", ours.join(" and ")),
            "restart the agent, which keeps only its own mode's",
        )
    } else {
        Finding::ok(CHECK, "none has rules here")
    }
}
