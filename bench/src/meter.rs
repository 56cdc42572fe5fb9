//! What a contender takes of the machine.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use lab::Host;

/// Reads a node's cgroup, which holds the proxy and its children.
pub struct Meter {
    cgroup: PathBuf,
    holder: u32,
    peak_kib: f64,
}

/// The number in this `column` of the line that begins with `name`.
pub fn field(path: impl AsRef<Path>, name: &str, column: usize) -> f64 {
    let text = fs::read_to_string(path).unwrap_or_default();
    let number = |line: &str| line.trim_start().strip_prefix(name)?.split_whitespace().nth(column)?.parse().ok();
    text.lines().find_map(number).unwrap_or_default()
}

/// User and system time so far, with that of the cgroups below it.
pub fn cpu_of(cgroup: &Path) -> Duration {
    Duration::from_micros(field(cgroup.join("cpu.stat"), "usage_usec", 0) as u64)
}

impl Meter {
    pub fn new(node: &Host) -> Self {
        Self { cgroup: format!("/proc/{}/root/sys/fs/cgroup", node.pid()).into(), holder: node.pid(), peak_kib: 0.0 }
    }

    /// User and system time so far, without that of the node's pods.
    pub fn cpu(&self) -> Duration {
        let pods = fs::read_dir(&self.cgroup).expect("the node's cgroup").flatten().map(|it| cpu_of(&it.path())).sum();
        cpu_of(&self.cgroup).saturating_sub(pods)
    }

    /// Waits until the contender has all but stopped working.
    pub fn rest(&mut self, limit: Duration) {
        crate::figures::poll(limit, || {
            let before = self.cpu();
            std::thread::sleep(Duration::from_millis(50));
            self.peak_rss_mib();
            self.cpu().saturating_sub(before) < Duration::from_millis(2)
        });
    }

    /// The highest sum of the processes' own peaks at any call. A short-lived child can be missed.
    pub fn peak_rss_mib(&mut self) -> f64 {
        let processes = fs::read_to_string(self.cgroup.join("cgroup.procs")).expect("the node's cgroup");
        let others = processes.lines().filter(|pid| *pid != self.holder.to_string());
        self.peak_kib = self.peak_kib.max(others.map(|pid| field(format!("/proc/{pid}/status"), "VmHWM:", 0)).sum());
        self.peak_kib / 1024.0
    }
}

/// The whole machine's unreclaimable kernel memory, once it has stopped falling. It is good to a few MiB.
pub fn kernel_mib() -> f64 {
    let read = || {
        ["SUnreclaim:", "VmallocUsed:", "Percpu:"].map(|name| field("/proc/meminfo", name, 0)).iter().sum::<f64>()
            / 1024.0
    };
    crate::figures::poll(Duration::from_secs(20), || {
        let before = read();
        std::thread::sleep(Duration::from_millis(300));
        before - read() < 0.3
    });
    read()
}
