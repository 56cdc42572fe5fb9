//! Warns of a bridge that hides pods' replies from the rules.

use futures_util::TryStreamExt;
use model::Family;
use netlink_packet_route::link::{InfoKind, InfoPortKind, LinkAttribute, LinkInfo, LinkMessage};
use tracing::warn;

const INTERVAL: std::time::Duration = std::time::Duration::from_secs(30);

/// On a new node the first pod comes after the proxy, so this looks until it has something to say.
pub async fn watch() {
    loop {
        if let Some(cure) = missing_settings().await {
            return warn!("pods on a bridge cannot reach a Service's endpoints on the same bridge; {cure}");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// A reply between two pods on one bridge is switched, and is translated back only if the bridge calls netfilter.
pub async fn missing_settings() -> Option<String> {
    let setting = |family: Family| family.pick("bridge-nf-call-iptables", "bridge-nf-call-ip6tables");
    let is_off = |name: &&str| !super::sysctl(&format!("net/bridge/{name}")).is_ok_and(|value| value == "1");
    let off = Family::ALL.into_iter().filter(|family| super::supports(*family)).map(setting).filter(is_off);
    let settings: Vec<_> = off.map(|name| format!("net.bridge.{name}=1")).collect();
    (!settings.is_empty() && has_bridged_pods().await?)
        .then(|| format!("load br_netfilter and set {}", settings.join(" and ")))
}

async fn has_bridged_pods() -> Option<bool> {
    let (connection, handle, _) = rtnetlink::new_connection().ok()?;
    tokio::spawn(connection);
    handle.link().get().execute().try_any(|link| std::future::ready(is_bridged_veth(&link))).await.ok()
}

fn is_bridged_veth(link: &LinkMessage) -> bool {
    link.attributes.iter().any(|attribute| {
        matches!(attribute, LinkAttribute::LinkInfo(info)
            if info.contains(&LinkInfo::Kind(InfoKind::Veth)) && info.contains(&LinkInfo::PortKind(InfoPortKind::Bridge)))
    })
}
