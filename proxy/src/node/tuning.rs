//! The kernel settings that kube-proxy makes. Each is written only if it differs, and none is ever restored.

use std::path::Path;
use std::{fs, io};

use tracing::{debug, warn};

use crate::config::Tuning;

const CONNTRACK: &str = "/proc/sys/net/netfilter/nf_conntrack_";
const HASH_SIZE: &str = "/sys/module/nf_conntrack/parameters/hashsize";
/// Where later kube-proxy releases cap the product of cores and entries per core.
const MAX_SCALED_ENTRIES: u64 = 1 << 20;

impl Tuning {
    /// A setting that cannot be made is a warning, as Services work without it. Returns whether all were made.
    pub fn apply(&self) -> bool {
        if let Err(error) = fs::write("/proc/self/oom_score_adj", self.oom_score.to_string()) {
            debug!(%error, "cannot adjust the OOM score");
        }
        // The settings come with the module.
        if !Path::new(&format!("{CONNTRACK}count")).exists()
            && let Err(error) = conntrack::load()
        {
            warn!(%error, "the kernel does not load conntrack; run modprobe nf_conntrack_netlink on the host");
        }
        let timeouts = self.timeouts.iter().map(|(name, timeout)| (name.replace('-', "_"), timeout.as_secs()));
        let settings =
            timeouts.chain([("tcp_be_liberal".into(), self.be_liberal.into()), ("max".into(), self.entries())]);
        let mut all_made = true;
        for (name, value) in settings.filter(|(_, value)| *value > 0) {
            let path = format!("{CONNTRACK}{name}");
            all_made &= read(&path).is_ok_and(|now| now == value) || write(&path, value);
        }
        // The hash table is the whole machine's, and only its first network namespace may set the limit.
        let owns_table = fs::OpenOptions::new().write(true).open(format!("{CONNTRACK}max")).is_ok();
        if owns_table && read(HASH_SIZE).is_ok_and(|size| size < self.entries() / 4) {
            write(HASH_SIZE, self.entries() / 4);
        }
        all_made
    }

    fn entries(&self) -> u64 {
        // The host's CPUs, whatever this container may use.
        let cores = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).ok().flatten().unwrap_or(1);
        let scaled = (u64::from(self.entries_per_core) * cores.unsigned_abs()).min(MAX_SCALED_ENTRIES);
        if scaled == 0 { 0 } else { scaled.max(self.least_entries.into()) }
    }
}

fn read(path: impl AsRef<Path>) -> io::Result<u64> {
    fs::read_to_string(path)?.trim().parse().map_err(io::Error::other)
}

fn write(path: &str, value: u64) -> bool {
    let cure = "cannot make a kernel setting; make it on the host, or set its option to 0";
    fs::write(path, value.to_string()).inspect_err(|error| warn!(path, value, %error, "{cure}")).is_ok()
}
