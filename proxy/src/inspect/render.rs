//! `fairlead render`: a mode's rules as text. It reads the manifests and nothing of the machine.

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::Serialize;

use super::{Report, table};
use crate::config::{Config, Mode, Source};
use crate::dataplane::ebpf::{self, Terms};
use crate::dataplane::nftables::{self, Options};
use crate::dataplane::{iptables, userspace};
use crate::model::{Family, Host, List, Model, Protocol, ServicePort, Update};
use crate::source::manifests;

/// Those that bear on the rules.
pub const FLAGS: [&str; 18] = [
    "manifests",
    "config",
    "config-override",
    "proxy-mode",
    "hostname-override",
    "bind-address",
    "cluster-cidr",
    "detect-local-mode",
    "pod-bridge-interface",
    "pod-interface-name-prefix",
    "masquerade-all",
    "iptables-masquerade-bit",
    "nodeport-addresses",
    "iptables-localhost-nodeports",
    "feature-gates",
    "proxy-port-range",
    "ebpf-socket-scope",
    "service-metrics",
];
/// Without a range the kernel chooses the relay's ports, and these stand for them.
const SOME_PORTS: std::ops::RangeInclusive<u16> = 32_768..=60_999;

#[derive(Serialize)]
pub struct Rendering {
    mode: &'static str,
    families: Vec<Rules>,
    notices: Vec<String>,
}

#[derive(Serialize)]
struct Rules {
    family: &'static str,
    /// For `nft -f`, or for the family's `iptables-restore --noflush`.
    rules: String,
}

pub fn render(config: &Config) -> Result<Rendering, String> {
    let Source::Manifests(path) = &config.source else { return Err("--manifests must name a file or a folder".into()) };
    let mut model = Model::new(config.settings.clone());
    let (updates, warnings) = manifests::read_once(path, &config.settings.node_name)?;
    updates.into_iter().for_each(|update| model.apply(update));
    let addresses = model.node_addresses().chain(Family::ALL.map(Family::localhost)).collect();
    model.apply(Update::LocalAddresses(addresses));
    let mut notices = model.settle().notices;
    notices.sort();
    let of_family = |family: Family| {
        let mut ports = Vec::from_iter(model.ports(family).cloned());
        ports.sort_by(|left, right| left.id.cmp(&right.id));
        (!ports.is_empty()).then(|| Rules { family: family.name(), rules: rules(config, &model, family, &ports) })
    };
    Ok(Rendering {
        mode: config.mode.name(),
        families: Family::ALL.into_iter().filter_map(of_family).collect(),
        notices: notices
            .iter()
            .map(|it| format!("{} {}: {}", it.kind.name(), it.object, it.message))
            .chain(warnings)
            .collect(),
    })
}

fn rules(config: &Config, model: &Model, family: Family, ports: &[Arc<ServicePort>]) -> String {
    let (host, options) = (
        model.host(family),
        Options { relay: config.mode == Mode::Userspace, counts: config.service_metrics, edge_ports: None },
    );
    match config.mode {
        Mode::Iptables => iptables::render(&host, ports),
        Mode::Nftables => nftables::render(&host, ports, HashMap::new(), options),
        Mode::Ebpf => {
            let local_addresses = model.local_addresses().iter().copied().collect();
            let terms =
                Terms { scope: config.ebpf.scope, counted: false, local_addresses, routing: Default::default() };
            let offers = ports.iter().filter_map(|port| terms.offer(port)).filter(|_| terms.scope != ebpf::Scope::None);
            let lines = offers.map(|(at, it)| {
                format!("# socket path: {at} to {}: {}\n", table::list(it.backends), ebpf::describe(&it))
            });
            String::from_iter(lines) + &nftables::render(&host, ports, HashMap::new(), options)
        }
        Mode::Userspace => {
            let (lines, steered) = relay(config, &host, ports);
            let direct =
                ports.iter().zip(&steered).map(|(port, it)| (port.id.clone(), userspace::direct(port, it).into()));
            lines + &nftables::render(&host, &steered, direct.collect(), options)
        }
    }
}

/// The listeners that a first start would open, as comments, and the ports as the rules would have them.
fn relay(config: &Config, host: &Host, ports: &[Arc<ServicePort>]) -> (String, Vec<Arc<ServicePort>>) {
    let range = config.port_range.map_or(SOME_PORTS, |range| range.ports());
    let (mut tcp, mut udp, mut lines) = (range.clone(), range, String::new());
    let steer = |port: &Arc<ServicePort>| {
        let listeners = List::ALL.map(|list| {
            let number = match port.id.protocol {
                _ if port.list(list).is_empty() => None,
                Protocol::Tcp => tcp.next(),
                Protocol::Udp => udp.next(),
                Protocol::Sctp => None,
            };
            let listener = SocketAddr::new(host.own_address.unwrap_or(host.family.localhost()), number?);
            lines += &format!(
                "# relay: {listener}/{} for {} to {}\n",
                port.id.protocol,
                port.id,
                table::list(port.list(list))
            );
            Some(listener)
        });
        Arc::new(userspace::steered(port, listeners))
    };
    let steered = ports.iter().map(steer).collect();
    (lines, steered)
}

impl Report for Rendering {
    fn shows_a_problem(&self) -> bool {
        !self.notices.is_empty()
    }
}

impl fmt::Display for Rendering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.notices.iter().try_for_each(|notice| writeln!(f, "# warning: {}", table::plain(notice)))?;
        self.families.iter().try_for_each(|Rules { family, rules }| write!(f, "# {family}\n{rules}"))
    }
}
