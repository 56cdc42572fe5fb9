//! A machine on which nothing has used conntrack yet. Only its first network namespace can set the limit, so Fairlead
//! runs in the guest's own.

use std::path::Path;
use std::process::Command;

use crate::support::*;

/// Above what the kernel chooses for the guest's memory.
const LIMIT: u32 = 600_000;

pub fn is_loaded_by_asking() {
    let manifests = tempfile::tempdir().expect("a folder");
    let fairlead = || {
        assert!(!Path::new("/sys/module/nf_conntrack").exists(), "conntrack is loaded already");
        let mut command = Command::new(program("fairlead"));
        command
            .args(["--hostname-override=guest", &format!("--conntrack-min={LIMIT}")])
            .arg("--manifests")
            .arg(manifests.path());
        command
    };
    run("ip", &["link", "set", "lo", "up"]);

    assert!(fairlead().arg("--init-only").status().expect("the program starts").success());
    is_tuned().expect("--init-only has made the settings");

    // This takes conntrack itself along, and its settings.
    run("modprobe", &["--remove", "nf_conntrack_netlink"]);
    let mut agent = fairlead().spawn().expect("the program starts");
    eventually("the agent makes the settings", is_tuned);
    agent.kill().and_then(|()| agent.wait()).expect("the agent ends");
}

fn is_tuned() -> Result<(), String> {
    let [limit, buckets, idle] = ["max", "buckets", "tcp_timeout_established"].map(|name| {
        let text = std::fs::read_to_string(format!("/proc/sys/net/netfilter/nf_conntrack_{name}"));
        text.ok().and_then(|text| text.trim().parse::<u32>().ok())
    });
    require(limit == Some(LIMIT) && buckets >= Some(LIMIT / 4) && idle == Some(86_400), (limit, buckets, idle))
}
