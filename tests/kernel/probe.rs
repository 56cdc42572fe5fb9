//! `explain --probe`, whose trace needs Linux 5.13.

use serde_json::Value;

use crate::support::*;

pub fn explain(lab: &Lab<'_>, target: &str) -> Value {
    let output = lab.node1.command(program("fairlead")).args(["explain", target, "--probe", "-ojson"]).output();
    serde_json::from_slice(&output.expect("it starts").stdout).expect("a report")
}

pub fn names_the_rule_that_rejects(lab: &Lab<'_>) {
    publish(lab, lab.service("web", Tcp).in_families(&[Family::V4]).to(&[&lab.b]));
    let _proxy = start(lab, &[]);
    assert_eq!(explain(lab, "lab/web")["verdict"]["cause"], "None");
    // Only a real packet decides this test.
    lab.node1.sh("iptables-nft -A OUTPUT -p tcp -m tcp --dport 8080 --syn -j REJECT --reject-with tcp-reset");
    let report = explain(lab, "lab/web");
    let (summary, is_old) =
        (report["verdict"]["summary"].to_string(), read("/proc/sys/kernel/osrelease").starts_with("5.10"));
    assert!(summary.contains("of chain OUTPUT in table filter (iptables-nft: -p tcp"), "{report}");
    assert_eq!(
        [summary.contains("probably"), report["notes"].to_string().contains("Linux 5.13")],
        [is_old; 2],
        "{report}"
    );
}
