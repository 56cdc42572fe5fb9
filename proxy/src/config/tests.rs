use super::*;

const HEAD: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

fn with_file(text: &str, flags: &[&str]) -> Result<Config, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Config::from_flags([&["--config", file.path().to_str().unwrap()], flags].concat()).map_err(|it| it.to_string())
}

#[test]
fn flags_take_gos_syntax() {
    for verbosity in [&["-v2"][..], &["-v=2"], &["--v", "2"], &["-v", "7", "--v=2"]] {
        assert_eq!(Config::from_flags(verbosity.iter().copied()).unwrap().verbosity, 2, "{verbosity:?}");
    }
    let flags = [
        "--masquerade_all",
        "--hostname_override=A_b",
        "--oom-score-adj",
        "-5",
        "--healthz-port=0",
        "--metrics-port=9",
    ];
    let config = Config::from_flags(flags).unwrap();
    assert_eq!(
        (config.settings.masquerade_all, &*config.settings.node_name, config.tuning.oom_score),
        (true, "a_b", -5)
    );
    assert_eq!((config.listening.health, config.listening.metrics.to_string()), (None, "127.0.0.1:9".into()));
    for bad in [&["--masquerade-all", "false"][..], &["--logtostderr"], &["stray"], &["--cluster-cidr="]] {
        assert!(Config::from_flags(bad.iter().copied()).is_err(), "{bad:?}");
    }
}

#[test]
fn the_file_replaces_kube_proxys_flags_but_not_fairleads() {
    let text = format!("{HEAD}hostnameOverride: file\nportRange: 1-2\nlogging: {{verbosity: 3}}\nbindAddress: '::'");
    let flags = ["--masquerade-all", "--proxy-mode=ebpf", "--hostname-override=flag", "--hold-node-ports=false"];
    let config = with_file(&text, &flags).unwrap();
    assert_eq!((config.mode, config.settings.masquerade_all, config.hold_node_ports), (Mode::Iptables, false, false));
    assert_eq!((&*config.settings.node_name, config.verbosity, config.port_range.unwrap().ports()), ("flag", 3, 1..=2));
    assert_eq!(config.listening.metrics.to_string(), "[::1]:10249");
    assert_eq!(
        config.warnings,
        ["--config replaces these flags, so they have no effect: --proxy-mode, --masquerade-all"]
    );
}

#[test]
fn only_the_modes_own_section_counts() {
    let sections =
        "iptables: {masqueradeAll: True, syncPeriod: 1s}\nnftables: {syncPeriod: 2s}\nipvs: {syncPeriod: 3s}";
    for (mode, masquerades, seconds) in [("''", true, 1), ("nftables", false, 2), ("ebpf", false, 2), ("ipvs", true, 3)]
    {
        let config = with_file(&format!("{HEAD}mode: {mode}\n{sections}"), &[]).unwrap();
        assert_eq!((config.settings.masquerade_all, config.sync_period.as_secs()), (masquerades, seconds), "{mode}");
    }
}

#[test]
fn a_zero_is_kept_only_where_kube_proxy_keeps_it() {
    let text = format!(
        "{HEAD}oomScoreAdj: 0\nconntrack: {{maxPerCore: 0, min: null}}\niptables: {{syncPeriod: 0s, masqueradeBit: 0}}"
    );
    let Config { tuning, sync_period, settings, .. } = with_file(&text, &[]).unwrap();
    assert_eq!((tuning.oom_score, tuning.entries_per_core, tuning.least_entries), (0, 0, 131_072));
    assert_eq!((sync_period.as_secs(), settings.masquerade_bit), (30, 0));
}

#[test]
fn every_error_is_reported_by_field() {
    let text = format!(
        "{HEAD}mode: fast\nportRange: 6000-65599\niptables: {{syncPeriod: 30, masqueradeBit: 32}}\nconntrack: 1"
    );
    let message = with_file(&text, &["--udp-timeout=0"]).unwrap_err();
    let fields = [
        "mode",
        "portRange: the port range cannot be greater than 65535",
        "iptables.syncPeriod",
        "iptables.masqueradeBit",
        "conntrack",
        "--udp-timeout",
    ];
    assert!(fields.iter().all(|field| message.contains(&format!("for {field}"))), "{message}");
    assert_eq!(message.lines().count(), fields.len(), "{message}");
    for (text, cause) in [
        ("", "exactly one document"),
        ("kind: KubeProxyConfiguration", "apiVersion"),
        (&"#".repeat(2 << 20), "limit"),
        (&"[".repeat(9999), "line 1"),
    ] {
        assert!(with_file(text, &[]).unwrap_err().contains(cause), "{cause}");
    }
}

#[test]
fn files_as_people_save_them_give_the_clean_result() {
    let clean = format!("{HEAD}mode: nftables\nnodePortAddresses:\n  - primary\n");
    let wanted = with_file(&clean, &[]).unwrap().document;
    let repeated = format!("{HEAD}mode: ipvs\n{}", &clean[HEAD.len()..]);
    let others = format!("# note\n---\nkind: ClusterConfiguration\n---\n{clean}udpIdleTimeout: 250ms\nipvs:\n---\n");
    for variant in [clean.replace('\n', "\r\n"), format!("\u{feff}{clean}"), repeated, others, wanted.to_string()] {
        let config = with_file(&variant, &[]).unwrap();
        assert_eq!((&config.document, config.udp_timeout.as_secs()), (&wanted, 120), "{variant}");
    }
}

#[test]
fn an_override_beats_the_file_and_the_flags() {
    let text = format!(
        "{HEAD}clusterCIDR: 10.0.0.0/8\nnodePortAddresses: [10.0.0.0/8]\niptables: {{syncPeriod: 5s}}
featureGates: {{PreferSameTrafficDistribution: false}}"
    );
    let overrides = [
        "--proxy-port-range=1-2",
        "--config-override={nodePortAddresses: [all], mode: nftables, portRange: 3-4, clusterCIDR: ''}",
        "--config-override=\u{feff}# why\r\n---\r\nfeatureGates:\r\n  KubeProxyNFTablesLocalhostNodePorts: true\r\n---\r\n",
        r#"--config-override={"iptables": {"masqueradeAll": true, "masqueradeBit": 1}, "nftables.masqueradeBit": 2}"#,
        "--config-override",
        "---\nfeatureGates: {}",
        "--config-override=",
    ];
    let Config { mode, settings, sync_period, configz, warnings, .. } = with_file(&text, &overrides).unwrap();
    assert_eq!((mode, sync_period.as_secs(), warnings), (Mode::Nftables, 5, vec![]));
    assert_eq!((settings.localhost_node_ports, settings.node_hints), (true, false));
    assert_eq!((settings.masquerade_all, settings.masquerade_bit), (true, 2));
    let shown = &configz["kubeproxy.config.k8s.io"];
    let shown = [&shown["NodePortAddresses"], &shown["PortRange"], &shown["DetectLocal"]["ClusterCIDRs"]];
    assert_eq!(serde_json::json!(shown), serde_json::json!([["all"], "3-4", []]));
}

#[test]
fn every_field_of_the_file_can_be_overridden() {
    let flags = ["--proxy-mode=nftables", "--cluster-cidr=10.0.0.0/8", "--conntrack-min=7", "-v=3", "--masquerade-all"];
    let wanted = Config::from_flags(flags).unwrap();
    let all_fields = format!("--config-override={}", wanted.document);
    let config = with_file(&format!("{HEAD}portRange: 1-2\nbindAddress: 10.0.0.1"), &[&all_fields]).unwrap();
    assert_eq!((config.document, config.configz), (wanted.document, wanted.configz));
}

#[test]
fn the_environment_beats_an_overriding_flag() {
    let command = with_flags(clap::Command::new("fairlead"));
    let matches = command.get_matches_from(["fairlead", "--config-override={conntrack.min: 1, oomScoreAdj: 1}"]);
    let given = Given::gather(&matches, |name| {
        Some(if name == given::MODE_VARIABLE { "ebpf" } else { "{mode: userspace, conntrack: {min: 2}}" }.into())
    });
    assert_eq!(["proxy-mode", "conntrack-min", "oom-score-adj"].map(|flag| given.text(flag)), ["ebpf", "2", "1"]);
}

#[test]
fn a_bad_override_is_refused_with_its_cause() {
    for (fields, cause) in [
        ("nodePortAdresses: [all]", "--config-override: the field \"nodePortAdresses\" is unknown"),
        ("nodePortAddresses=all", "must be fields in YAML or JSON"),
        ("nodePortAddresses: all", "must be a list of strings"),
        ("nodePortAddresses: [some]", "for nodePortAddresses in --config-override"),
        ("{mode: ebpf, mode: nftables}", "duplicate"),
        ("{mode: ", "line 1"),
    ] {
        let message = Config::from_flags([&*format!("--config-override={fields}")]).unwrap_err().to_string();
        assert!(message.contains(cause), "{fields}: {message}");
    }
}

#[test]
fn a_scheduler_counts_under_ipvs_and_gives_way_to_a_default() {
    use model::Algorithm::*;
    let read = |mode: &str, scheduler: &str, flags: &[&str]| {
        let config = with_file(&format!("{HEAD}mode: {mode}\nipvs: {{scheduler: '{scheduler}'}}"), flags).unwrap();
        (config.settings.defaults.algorithm, config.ipvs_scheduler.is_some(), config.warnings.len())
    };
    let nearest = [("lc wlc sed nq", LeastConnections), ("sh", SourceHash), ("mh", Hash), ("rr wrr dh", Random)];
    for (scheduler, algorithm) in nearest.into_iter().flat_map(|(all, it)| all.split(' ').map(move |one| (one, it))) {
        assert_eq!(read("ipvs", scheduler, &[]), (Some(algorithm), true, 0), "{scheduler}");
    }
    assert_eq!(read("ipvs", "", &[]), (None, false, 0));
    assert_eq!(read("nftables", "lc", &[]), (None, false, 1));
    assert_eq!(read("ipvs", "lc", &["--config-override=mode: ebpf"]), (Some(LeastConnections), true, 0));
    assert_eq!(read("ipvs", "lc", &["--service-default=algorithm=hash"]), (Some(Hash), true, 0));
}

#[test]
fn defaults_are_checked_like_annotations() {
    let read = |pairs: &[&str]| Config::from_flags(pairs.iter().flat_map(|it| ["--service-default", it]));
    let config = read(&["shares=a=1,b=2", "fairlead/algorithm=random", "algorithm=hash", "slow-start=9s"]).unwrap();
    let Annotations { algorithm, shares, .. } = config.settings.defaults;
    assert_eq!((algorithm.unwrap().name(), &*shares.unwrap().to_string()), ("hash", "a=1,b=2"));
    assert!(config.warnings.len() == 1 && config.warnings[0].contains("slow-start has no effect"));
    let errors = read(&["hash", "algorithm=rr", "weight=1"]).unwrap_err().to_string();
    let causes = ["must be KEY=VALUE", "must be one of random", "the key must be one of"];
    assert!(errors.lines().count() == 3 && errors.lines().zip(causes).all(|(line, it)| line.contains(it)), "{errors}");
}
