//! Removes other proxies' rules once Fairlead's own serve, and says what the node has lost with them.

use std::sync::Arc;
use std::time::Duration;

use model::{Family, Host, NodePortAddresses};
use tracing::{info, warn};

use super::iptables::Removed;
use super::{Error, close_loopback, find_rules, ipvs, is_route_localnet_on, keep_edge_flows, remove_rules};
use crate::config::Mode;
use crate::events::Reporter;
use crate::health::Obstacle;
use crate::metrics;
use crate::stages::flows::Sweeper;
use crate::view::View;

const FIRST_RETRY: Duration = Duration::from_millis(160);
/// kube-proxy refuses to start with these values, and may share the file.
const WHERE: &str = "in the configuration override and not in kube-proxy's ConfigMap";

pub struct TakeOver {
    pub view: Arc<View>,
    pub sweeper: Sweeper,
    pub reporter: Reporter,
}

impl TakeOver {
    /// Until they are removed, the rules that a start finds keep the agent from being ready.
    pub async fn note_leftovers(&self) {
        let [theirs, ours] = find_rules().await;
        let others = theirs.into_iter().chain(ours.into_iter().filter(|place| *place != self.view.surveyor));
        let place = others.map(|it| it.name()).chain(ipvs::has_ipvs().then(|| "IPVS".into())).next();
        let message =
            place.map(|place| format!("an earlier proxy's rules are still in {place}, and may outvote Fairlead's"));
        self.view.health.set_obstacle(Obstacle::OtherProxy, message);
    }

    /// A family that never syncs keeps the old rules.
    pub(super) async fn take_all(&self) {
        let (mut retry, mut waiting, mut had_ipvs) = (Duration::ZERO, self.view.families.clone(), false);
        while !waiting.is_empty() {
            tokio::time::sleep(retry).await;
            for family in self.view.health.first_sync(&waiting).await {
                // IPVS's link and servers are of both families.
                match self.take(family, (waiting.len() == 1).then_some(&mut had_ipvs)).await {
                    Ok(found_some) => {
                        waiting.retain(|it| *it != family);
                        // An attempt that failed may have removed them.
                        if found_some || !retry.is_zero() {
                            info!(%family, "removed the rules of the proxy that ran before");
                            self.sweeper.sweep_everything();
                        }
                    }
                    Err(error) => {
                        retry = (retry * 8).max(FIRST_RETRY).min(self.view.config.sync_period);
                        self.view.metrics.nftables_cleanup_failures.get_or_create(&metrics::of(family)).inc();
                        warn!(%family, error = error.to_string(), retry_in = ?retry, "cannot remove an earlier proxy's rules, which may outvote ours");
                        let message = format!(
                            "an earlier proxy's {family} rules may outvote Fairlead's, and cannot be removed: {error}"
                        );
                        self.view.health.set_obstacle(Obstacle::OtherProxy, Some(message));
                    }
                }
            }
        }
        self.view.health.set_obstacle(Obstacle::OtherProxy, None);
    }

    async fn take(&self, family: Family, had_ipvs: Option<&mut bool>) -> Result<bool, Error> {
        let config = &self.view.config;
        let had_ipvs = match had_ipvs {
            Some(had) => {
                *had |= ipvs::remove_servers().await?;
                *had
            }
            None => false,
        };
        let (had_tables, removed) = remove_rules(family, true, Some(self.view.surveyor)).await?;
        if had_ipvs {
            crate::off_thread(ipvs::remove_sets).await;
        }
        let host = self.view.tables[family].read().host.clone();
        self.warn_of_losses(&host, &removed, had_ipvs);
        if let Some(variant) =
            removed.served_localhost.filter(|_| config.mode != Mode::Iptables && is_route_localnet_on(family))
        {
            close_loopback(variant).await?;
        }
        let had_edge = config.ebpf.edge.is_none() && config.ebpf.pin_dir.join(ebpf::edge::PINS).exists();
        if had_edge && let Some(loss) = keep_edge_flows(config).await {
            self.reporter.announce(true, "EdgeFlowsLost", loss);
        }
        if config.mode != Mode::Ebpf {
            ebpf::remove_pins(&config.ebpf.pin_dir)?;
        } else if config.ebpf.edge.is_none() {
            ebpf::edge::remove(&config.ebpf.pin_dir)?;
        }
        Ok(had_ipvs || had_edge || had_tables || removed.chains > 0)
    }

    fn warn_of_losses(&self, host: &Host, removed: &Removed, had_ipvs: bool) {
        let (family, config) = (host.family, &self.view.config);
        let serves_loopback = host.loopback_node_ports.is_some() || host.relayed_node_ports.is_some();
        if removed.served_localhost.is_some() && is_route_localnet_on(family) && !serves_loopback {
            let cure = "put localhost in nodePortAddresses, and turn on the gate KubeProxyNFTablesLocalhostNodePorts";
            self.reporter.announce(
                true,
                "LocalhostNodePortsLost",
                format!("NodePorts on 127.0.0.1 are served no longer; to keep TCP ones, {cure}, {WHERE}"),
            );
        }
        let is_narrowed =
            host.node_ports != NodePortAddresses::EveryLocal && config.settings.node_port_selectors.is_empty();
        if (removed.served_every_address || had_ipvs) && is_narrowed {
            let message = format!(
                "{family} NodePorts are now served on the node's primary address only; to keep the others, set nodePortAddresses to all, {WHERE}"
            );
            self.reporter.announce(true, "NodePortAddressesLost", message);
        }
        if removed.opened_firewall && config.mode != Mode::Iptables {
            let cure = "accept the pods' range, ct status dnat, and the health check ports";
            let message = format!("the {family} firewall drops by default, and this mode adds no accept rules; {cure}");
            self.reporter.announce(true, "FirewallRulesLost", message);
        }
    }
}
