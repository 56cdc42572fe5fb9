//! Builds each family's data plane for the chosen mode.

use std::sync::Arc;

use ebpf::socket::{Outcome, SocketPath};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tracing::{info, warn};

use super::{Error, cannot};
use crate::config::{Config, Mode};
use crate::dataplane::ebpf::edge::{self, Edge, Keeper};
use crate::dataplane::ebpf::{Ebpf, Scope, Terms, node_rules, watchdog};
use crate::dataplane::iptables::{Commands, Drift, Iptables, Variant, accounting};
use crate::dataplane::isolate::Isolating;
use crate::dataplane::nftables::{Kernel, Nftables, Options};
use crate::dataplane::survey::Surveyor;
use crate::dataplane::sweep::{Sweeper, Swept};
use crate::dataplane::userspace::{Limits, Loopback, Relay, Userspace};
use crate::dataplane::{self, Dataplane};
use crate::metrics::{self, Metrics};
use crate::model::Family;
use crate::node::{self, held_ports::HeldPorts};
use crate::source::Sink;
use crate::sync::{Lane, Shared};

/// What a mode's families share. Making it checks the mode's needs, and writes nothing.
pub struct Builder<'a> {
    config: &'a Config,
    sweeper: Sweeper,
    metrics: Arc<Metrics>,
    rules: Rules,
    sockets: Option<(Arc<Mutex<SocketPath>>, node_rules::Followed)>,
    edge: Option<Arc<Keeper>>,
    relay: Option<Arc<Relay>>,
    /// Held ports may use an eighth of the descriptors in each family, and the relay five eighths.
    eighth: usize,
}

enum Rules {
    Iptables(Variant, Drift),
    Nftables(Arc<Mutex<Kernel>>),
}

impl<'a> Builder<'a> {
    /// Failing backends are reported to `sink`.
    pub async fn new(
        config: &'a Config,
        sweeper: Sweeper,
        metrics: Arc<Metrics>,
        sink: Option<Sink>,
    ) -> Result<Self, Error> {
        let rules = match config.mode {
            Mode::Iptables => iptables(config, &metrics).await.map_err(dataplane::Error::from)?,
            _ => Rules::Nftables(Arc::new(Mutex::new(Kernel::open_monitored().map_err(dataplane::Error::from)?))),
        };
        let has_bpf = config.mode == Mode::Ebpf && may_load_programs(config, &metrics);
        let sockets = if has_bpf && config.ebpf.scope != Scope::None {
            let path = sockets(config, &metrics, sink).await.map_err(dataplane::Error::from)?;
            Some((path, node_rules::follow().await.map_err(cannot("follow the node's routing rules"))?))
        } else {
            None
        };
        let edge = if has_bpf { keeper(config, &metrics).await? } else { None };
        let eighth = node::raise_descriptor_limit() as usize / 8;
        let has_relay = config.mode == Mode::Userspace || relays_loopback(config);
        let relay = has_relay.then(|| relay(config, &metrics, 5 * eighth)).transpose()?;
        Ok(Self { config, sweeper, metrics, rules, sockets, edge, relay, eighth })
    }

    pub fn surveyor(&self) -> Surveyor {
        if let Rules::Iptables(variant, _) = self.rules { Surveyor::Iptables(variant) } else { Surveyor::Nftables }
    }

    /// What tells of other programs' writes to the rules. Legacy iptables has nothing that does.
    pub fn bell(&self) -> Option<std::os::fd::OwnedFd> {
        match &self.rules {
            Rules::Iptables(_, drift) => drift.bell(),
            Rules::Nftables(kernel) => kernel.lock().bell(),
        }
    }

    /// The relay, if it is the mode's own.
    pub fn relay(&self) -> Option<Arc<Relay>> {
        self.relay.clone().filter(|_| self.config.mode == Mode::Userspace)
    }

    pub fn lanes(&self, shared: &Shared) -> Vec<Lane> {
        let lane = |family| {
            let held =
                self.config.hold_node_ports.then(|| HeldPorts::new(family, self.eighth, relays_loopback(self.config)));
            Lane::new(family, shared.clone(), Box::new(Isolating::new(self.dataplane(family))), held)
        };
        node::families().into_iter().map(lane).collect()
    }

    pub fn dataplane(&self, family: Family) -> Box<dyn Dataplane> {
        let (config, sweeper) = (self.config, self.sweeper.clone());
        let kernel = match &self.rules {
            Rules::Nftables(kernel) => kernel.clone(),
            Rules::Iptables(variant, drift) => {
                let commands = Commands { family, variant: *variant };
                let inner = Iptables::new(commands, drift.clone(), Handle::current(), self.metrics.clone());
                return Box::new(Swept { inner, sweeper, family });
            }
        };
        let options = Options {
            relay: config.mode == Mode::Userspace,
            counts: config.service_metrics,
            edge_ports: self.edge.as_ref().map(|keeper| keeper.settings.ports),
        };
        let tables = Swept { inner: Nftables::new(kernel, family, options), sweeper, family };
        let mut dataplane: Box<dyn Dataplane> = match self.relay() {
            Some(relay) => Box::new(Userspace::new(tables, relay, config.port_range)),
            None => Box::new(tables),
        };
        if let Some((path, rules)) = &self.sockets {
            let terms = Terms {
                scope: config.ebpf.scope,
                counted: config.service_metrics,
                local_addresses: Default::default(),
                routing: Default::default(),
            };
            dataplane =
                Box::new(Ebpf::new(dataplane, path.clone(), family, terms, rules.clone(), self.metrics.clone()));
        }
        if let Some(keeper) = &self.edge {
            dataplane = Box::new(Edge::new(dataplane, keeper.clone(), family));
        }
        match self.relay.clone().filter(|_| relays_loopback(config)) {
            Some(relay) => Box::new(Loopback::new(dataplane, relay)),
            None => dataplane,
        }
    }
}

fn relays_loopback(config: &Config) -> bool {
    config.mode != Mode::Iptables && config.settings.localhost_node_ports
}

async fn iptables(config: &Config, metrics: &Metrics) -> Result<Rules, dataplane::iptables::Error> {
    let variant = match config.iptables_variant {
        Some(variant) => variant,
        None => Variant::detect(&node::families()).await,
    };
    info!(variant = variant.name(), "using iptables");
    Commands { family: Family::V4, variant }.check_installed().await?;
    let mut socket = nfnetlink::Socket::open()?;
    metrics.on_scrape(move |metrics| {
        let counters = [
            (&metrics.invalid_drops, accounting::INVALID_DROPS),
            (&metrics.localhost_node_ports, accounting::LOCALHOST_NODE_PORTS),
        ];
        for (counter, name) in counters {
            metrics::set(counter, accounting::packets(&mut socket, name).unwrap_or_default());
        }
    });
    Ok(Rules::Iptables(variant, Drift::new(variant)?))
}

fn withhold(metrics: &Metrics, reason: &'static str, message: &str) {
    metrics.withheld.get_or_create(&[("reason", reason)]).set(1);
    warn!("{message}");
}

/// The kernel asks for capabilities in the host's user namespace, so those held in another count for nothing.
fn may_load_programs(config: &Config, metrics: &Metrics) -> bool {
    let is_confined = node::in_user_namespace();
    if is_confined && (config.ebpf.scope != Scope::None || config.ebpf.edge.is_some()) {
        let message = "the kernel loads no BPF program from a user namespace, so the socket path and the edge path are off \
                       and the nftables tables serve everything; use --proxy-mode=nftables here";
        withhold(metrics, "user_namespace", message);
    }
    !is_confined
}

async fn sockets(
    config: &Config,
    metrics: &Metrics,
    sink: Option<Sink>,
) -> Result<Arc<Mutex<SocketPath>>, ebpf::Error> {
    // A mere check leaves no pin behind.
    let (root, pin_dir) = (config.ebpf.cgroup_root.clone(), sink.is_some().then(|| config.ebpf.pin_dir.clone()));
    let (path, outcomes, reports) = crate::off_thread(move || SocketPath::load(&root, pin_dir.as_deref())).await?;
    if path.is_locked_down() && config.ebpf.scope == Scope::All {
        let message = "kernel lockdown at the level confidentiality forbids reading a pod's routes, so the tables serve pods' \
                       connects; boot with lockdown=integrity, or set --ebpf-socket-scope=node";
        withhold(metrics, "lockdown", message);
    }
    if sink.is_some() && !path.is_pinned() {
        let message = "--ebpf-pin-dir is not in a writable BPF file system, so getpeername will show the backends of open \
                       connections once the agent ends; mount the host's /sys/fs/bpf";
        withhold(metrics, "no_pins", message);
    }
    metrics.on_scrape(move |metrics| {
        for (outcome, name) in Outcome::NAMES {
            metrics::set(&metrics.socket_connects.get_or_create(&[("outcome", name)]), outcomes.count(outcome));
        }
    });
    if let Some(sink) = sink {
        watchdog::spawn(reports, sink);
    }
    Ok(Arc::new(Mutex::new(path)))
}

async fn keeper(config: &Config, metrics: &Arc<Metrics>) -> Result<Option<Arc<Keeper>>, Error> {
    let Some(wanted) = &config.ebpf.edge else { return Ok(None) };
    let ports = edge::source_ports(config.port_range, node::ephemeral_ports());
    let settings = ebpf::edge::Settings {
        ports: ports.map_err(std::io::Error::other).map_err(cannot("choose the edge path's source ports"))?,
        hook: wanted.hook,
        max_flows: wanted.max_flows,
        pin_root: config.ebpf.pin_dir.clone(),
    };
    ebpf::edge::check(&settings).map_err(dataplane::Error::from)?;
    let keeper = Keeper::new(settings, wanted.udp, metrics.clone());
    edge::follow_devices(wanted.devices.clone(), keeper.clone()).await.map_err(cannot("follow the host's devices"))?;
    Ok(Some(keeper))
}

fn relay(config: &Config, metrics: &Arc<Metrics>, descriptors: usize) -> Result<Arc<Relay>, Error> {
    // The relay has threads of its own, so that traffic cannot starve the watches or the health port.
    let runtime = tokio::runtime::Runtime::new().map_err(cannot("start the relay's threads"))?;
    Ok(Arc::new(Relay {
        runtime: Box::leak(Box::new(runtime)).handle().clone(),
        limits: Limits::new(descriptors, config.max_flows as usize, metrics.clone()),
        udp_timeout: config.udp_timeout,
        mark: 1 << config.settings.masquerade_bit,
        metrics: metrics.clone(),
    }))
}
