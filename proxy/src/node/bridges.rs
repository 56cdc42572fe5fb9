//! Warns of a bridge that hides pods' replies from the rules.

use futures_util::TryStreamExt;
use model::Family;
use netlink_packet_route::link::{InfoKind, InfoPortKind, LinkAttribute, LinkInfo, LinkMessage};
use rtnetlink::Handle;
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
    let off = super::families().into_iter().filter(|family| calls_netfilter(*family) != Some(true));
    let settings = Vec::from_iter(off.map(|family| format!("net.bridge.{}=1", setting(family))));
    (!settings.is_empty() && has_bridged_pods().await?)
        .then(|| format!("load br_netfilter and set {}", settings.join(" and ")))
}

pub fn setting(family: Family) -> &'static str {
    family.pick("bridge-nf-call-iptables", "bridge-nf-call-ip6tables")
}

/// `None` unless br_netfilter is loaded.
pub fn calls_netfilter(family: Family) -> Option<bool> {
    super::sysctl(&format!("net/bridge/{}", setting(family))).ok().map(|value| value == "1")
}

async fn has_bridged_pods() -> Option<bool> {
    let (connection, handle, _) = rtnetlink::new_connection().ok()?;
    tokio::spawn(connection);
    has_pods(&handle, None).await
}

/// Of the bridge with this index, or else of any.
pub async fn has_pods(handle: &Handle, bridge: Option<u32>) -> Option<bool> {
    let is_on_it =
        |link: &LinkMessage| bridge.is_none_or(|it| link.attributes.contains(&LinkAttribute::Controller(it)));
    let links: Vec<_> = handle.link().get().execute().try_collect().await.ok()?;
    Some(links.iter().any(|link| is_bridged_veth(link) && is_on_it(link)))
}

fn is_bridged_veth(link: &LinkMessage) -> bool {
    link.attributes.iter().any(|attribute| {
        matches!(attribute, LinkAttribute::LinkInfo(info)
            if info.contains(&LinkInfo::Kind(InfoKind::Veth)) && info.contains(&LinkInfo::PortKind(InfoPortKind::Bridge)))
    })
}
