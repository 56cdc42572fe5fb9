//! The proxy under test: Fairlead, or anything that takes kube-proxy's flags.

use std::fmt;
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::Command;

pub use ebpf::edge::Hook;
use nix::sys::signal::Signal;

use crate::{Family, Host, Process, eventually, program, require, scratch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Fairlead,
    KubeProxy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    Nft,
    Legacy,
}

impl Variant {
    pub fn name(self) -> &'static str {
        if self == Self::Nft { "nft" } else { "legacy" }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Nftables,
    Iptables(Variant),
    Ebpf,
    Userspace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subject {
    pub program: Program,
    pub mode: Mode,
    /// Where the ebpf mode's edge path runs, if that is on.
    pub edge: Option<Hook>,
}

impl Subject {
    pub const FAIRLEAD: [Self; 5] = [
        Self::fairlead(Mode::Nftables),
        Self::fairlead(Mode::Iptables(Variant::Nft)),
        Self::fairlead(Mode::Iptables(Variant::Legacy)),
        Self::fairlead(Mode::Ebpf),
        Self::fairlead(Mode::Userspace),
    ];
    pub const EDGE: [Self; 2] = [Self::edge(Hook::Tc), Self::edge(Hook::Xdp)];
    pub const KUBE_PROXY: [Self; 3] = [
        Self::kube_proxy(Mode::Nftables),
        Self::kube_proxy(Mode::Iptables(Variant::Nft)),
        Self::kube_proxy(Mode::Iptables(Variant::Legacy)),
    ];

    pub const fn fairlead(mode: Mode) -> Self {
        Self { program: Program::Fairlead, mode, edge: None }
    }

    pub const fn kube_proxy(mode: Mode) -> Self {
        Self { program: Program::KubeProxy, mode, edge: None }
    }

    pub const fn edge(hook: Hook) -> Self {
        Self { edge: Some(hook), ..Self::fairlead(Mode::Ebpf) }
    }

    pub fn is_fairlead(self) -> bool {
        self.program == Program::Fairlead
    }

    pub fn is_iptables(self) -> bool {
        matches!(self.mode, Mode::Iptables(_))
    }

    /// The iptables variant that the node uses.
    pub fn variant(self) -> Variant {
        if let Mode::Iptables(variant) = self.mode { variant } else { Variant::Nft }
    }

    pub fn mode_flag(self) -> &'static str {
        match self.mode {
            Mode::Nftables => "--proxy-mode=nftables",
            Mode::Iptables(_) => "--proxy-mode=iptables",
            Mode::Ebpf => "--proxy-mode=ebpf",
            Mode::Userspace => "--proxy-mode=userspace",
        }
    }

    /// The program on `node`, with its mode and the node's name.
    pub fn command(self, node: &Host) -> Command {
        self.command_of(&program(if self.is_fairlead() { "fairlead" } else { "kube-proxy" }), node)
    }

    /// The same for another build of the program.
    pub fn command_of(self, binary: &Path, node: &Host) -> Command {
        let mut command = node.command(binary);
        command.arg(self.mode_flag()).arg(format!("--hostname-override={}", node.name));
        // The conntrack limit is machine-wide.
        command.args(["--conntrack-max-per-core=0", "--oom-score-adj=0"]);
        if let Some(hook) = self.edge {
            command.args(["--ebpf-edge-devices=eth*,tunnel", "--ebpf-edge-udp"]);
            command.arg(format!("--ebpf-edge-hook={}", hook.name()));
        }
        if !self.is_fairlead() {
            // Its fastest setting.
            command.arg("--iptables-min-sync-period=1ms");
            command.env("PATH", format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", self.iptables_folder().display()));
        }
        command
    }

    /// kube-proxy runs whichever `iptables` is first on its path.
    fn iptables_folder(self) -> PathBuf {
        let variant = self.variant().name();
        let folder = scratch().join(format!("iptables-{variant}"));
        std::fs::create_dir_all(&folder).expect("a folder");
        for name in
            ["iptables", "ip6tables"].iter().flat_map(|it| ["", "-save", "-restore"].map(|end| format!("{it}{end}")))
        {
            // Another scenario may have made it already.
            _ = std::os::unix::fs::symlink(program(&format!("xtables-{variant}-multi")), folder.join(name));
        }
        folder
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_fairlead() { "" } else { "kube-proxy-" })?;
        f.write_str(self.mode_flag().trim_start_matches("--proxy-mode="))?;
        self.edge.iter().try_for_each(|hook| write!(f, "-{}", hook.name()))?;
        if self.is_iptables() { write!(f, "-{}", self.variant().name()) } else { Ok(()) }
    }
}

/// A running proxy.
pub struct Proxy<'a> {
    pub node: &'a Host,
    process: Process,
}

impl<'a> Proxy<'a> {
    pub fn spawn(node: &'a Host, command: &mut Command) -> Self {
        let mut process = Process::start("proxy", command);
        process.log_lines = 12;
        Self { node, process }
    }

    /// Waits for the first sync in each of `families`.
    #[track_caller]
    pub fn synced(self, families: &[Family]) -> Self {
        eventually("the proxy's first sync", || {
            let metrics = self.try_metrics()?;
            let synced = |it: &Family| {
                metrics.sum(&format!("kubeproxy_sync_proxy_rules_last_timestamp_seconds{{ip_family=\"{it}\"")) > 0.0
            };
            require(families.iter().all(synced), "none yet")
        });
        self
    }

    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        eventually("the proxy's metrics", || self.try_metrics())
    }

    /// Waits until the sum of the series that begin with `prefix` is at least `value`.
    #[track_caller]
    pub fn counts(&self, prefix: &str, value: f64) {
        eventually(&format!("{prefix} reaches {value}"), || {
            let sum = self.try_metrics()?.sum(prefix);
            require(sum >= value, sum)
        });
    }

    /// Ends it as the kubelet would. Dropping it kills it instead.
    #[track_caller]
    pub fn stop(mut self) -> std::process::ExitStatus {
        self.process.signal(Signal::SIGTERM);
        self.process.exit_status()
    }

    fn try_metrics(&self) -> Result<Metrics, String> {
        Ok(Metrics(self.node.http(SocketAddr::from(([127, 0, 0, 1], 10249)), "/metrics")?.1))
    }
}

impl Deref for Proxy<'_> {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Proxy<'_> {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

pub struct Metrics(pub String);

impl Metrics {
    /// The sum of the series that begin with `prefix`.
    pub fn sum(&self, prefix: &str) -> f64 {
        let series = self.0.lines().filter(|line| line.starts_with(prefix));
        series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
    }
}
