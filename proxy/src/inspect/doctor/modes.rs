//! Whether the kernel can serve each mode, found by running the mode in a network namespace of its own.

use std::sync::Arc;

use model::{Change, Dialect, Family, Model, Update};
use nix::sched::{CloneFlags, unshare};

use super::Finding;
use crate::config::Variant;
use crate::config::{Config, Mode};
use crate::health::Health;
use crate::metrics::Metrics;
use crate::node;
use crate::source::documents;
use crate::stages::{Builder, Purpose, Stages};

/// Uses every kind of rule.
const SAMPLE: &str = "
kind: Service
metadata: {name: sample}
spec:
  type: LoadBalancer
  clusterIP: 192.0.2.1
  ports: [{name: served, port: 1, nodePort: 1}, {name: refused, port: 2}]
  sessionAffinity: ClientIP
  externalTrafficPolicy: Local
  loadBalancerSourceRanges: [192.0.2.0/24]
status: {loadBalancer: {ingress: [{ip: 192.0.2.2}]}}
---
kind: EndpointSlice
metadata: {name: sample, labels: {kubernetes.io/service-name: sample}}
addressType: IPv4
ports: [{name: served, port: 1}]
endpoints: [{addresses: [192.0.2.3]}, {addresses: [192.0.2.4]}]
";

pub async fn check(config: &Config, chosen: Mode, is_running: bool) -> Vec<Finding> {
    let mut config = config.clone();
    if config.iptables_variant.is_none() {
        config.iptables_variant = Some(Variant::detect(&node::families()).await);
    }
    config.settings.localhost_node_ports = false;
    config.settings.defaults = model::Annotations::NONE;
    let of_mode = |mode: Mode| {
        let (check, mut config) = (format!("{} mode", mode.name()), Config { mode, ..config.clone() });
        if mode == Mode::Ebpf && node::in_user_namespace() {
            let message = "the kernel loads no BPF program from a user namespace, so only its tables can serve";
            return Finding::warning(&check, message, "use the nftables mode");
        }
        if is_running && mode == chosen {
            return Finding::ok(&check, "the agent runs in it");
        }
        config.settings.dialect = if mode == Mode::Iptables { Dialect::Iptables } else { Dialect::Nftables };
        // A namespace belongs to the thread that makes it, and to the threads which that one starts.
        match std::thread::spawn(move || unshare(CloneFlags::CLONE_NEWNET).map(|()| trial(&config))).join() {
            Ok(Ok(Ok(()))) => Finding::ok(&check, "this node can serve it"),
            Ok(Ok(Err(error))) if mode == chosen => {
                Finding::problem(&check, "this node cannot serve it", error.to_string())
            }
            Ok(Ok(Err(error))) => Finding::warning(&check, "this node could not serve it", error.to_string()),
            _ => Finding::warning(
                &check,
                "not tried, as no network namespace could be made",
                "run with CAP_SYS_ADMIN, as the debug pod does",
            ),
        }
    };
    Mode::ALL.map(of_mode).into()
}

fn trial(config: &Config) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let metrics = Arc::new(Metrics::new(config.mode));
    let builder = runtime.block_on(Builder::new(config, metrics, None))?;
    let mut model = Model::new(config.settings.clone());
    documents::parse(SAMPLE, "")?.into_iter().for_each(|object| model.apply(Update::Object(object)));
    model.settle();
    let health = Arc::new(Health::new(config.sync_period));
    let Stages { table, mut rules, beside } = runtime.block_on(async { builder.stages(Family::V4, health) });
    // Only the rules are written. The socket path has had its self-test, and must not learn of the sample.
    let (mut table, mut changes) = (table.write(), model.ports(Family::V4).cloned().map(Change::addition).collect());
    beside.iter().try_for_each(|stage| stage.lock().admit(&mut table, &mut changes))?;
    table.apply(changes);
    let findings = rules.read_back(&table, Purpose::Recovery)()?;
    Ok(rules.repair(&table, findings).map(drop)?)
}
