//! The real binary's answer to bad flags.

use crate::support::*;

scenarios! {
    a_bad_port_range_ends_it_before_anything_is_touched: own_feature(),
    every_form_of_port_range_is_accepted: own_feature(),
    all_bad_values_are_reported_together: differs("kube-proxy exits with status 1").in_one_mode(),
}

/// Requires exit status 2, and returns what was printed.
fn refusal(lab: &Lab<'_>, flags: &[&str]) -> String {
    let mut proxy = lab.spawn(&lab.node1, flags);
    assert_eq!(proxy.exit_status().code(), Some(2), "{flags:?}");
    proxy.log()
}

fn a_bad_port_range_ends_it_before_anything_is_touched(lab: &Lab<'_>) {
    let state = || (nftables_generation(&lab.node1), lab.node1.sh("iptables-legacy-save | grep -v '^#' || true"));
    let before = state();
    let too_high = "the port range cannot be greater than 65535";
    let cases = [
        ("65536-65599", too_high),
        ("6000-65599", too_high),
        ("200-100", "end port cannot be less than start port"),
        ("0-5000", "cannot start at 0"),
        ("-100", "without signs"),
        ("100 - 200", "inner spaces"),
        ("junk", "N, A-B or A+N"),
    ];
    for (range, cause) in cases {
        let message = refusal(lab, &["--proxy-port-range", range]);
        assert!(message.contains(range) && message.contains(cause), "{message}");
    }
    assert_eq!(state(), before);
}

fn every_form_of_port_range_is_accepted(lab: &Lab<'_>) {
    for range in ["", "0", "0-0", "61000", "61000-61010", "61000+10"] {
        assert!(lab.start(&["--proxy-port-range", range]).stop().success(), "{range:?}");
    }
}

fn all_bad_values_are_reported_together(lab: &Lab<'_>) {
    let flags = [
        "--proxy-mode=fast",
        "--cluster-cidr=10.0.0.0/8,11.0.0.0/8",
        "--iptables-masquerade-bit=32",
        "--nodeport-addresses=192.0.2.11",
        "--iptables-sync-period=30",
        "--udp-timeout=5000000000000000h",
        "--masquerade-all=yes",
        "--metrics-bind-address=:10249",
    ];
    let message = refusal(lab, &flags);
    for (flag, value) in flags.iter().filter_map(|flag| flag.split_once('=')) {
        assert!(message.contains(&format!("{value:?} for {flag}")), "{message}");
    }
    assert!(refusal(lab, &["--detect-local-mode=BridgeInterface"]).contains("--pod-bridge-interface"));
    assert!(refusal(lab, &["--kubeconfig=/nowhere/kubeconfig"]).contains("/nowhere/kubeconfig"));
}
