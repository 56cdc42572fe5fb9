//! What scripts, dashboards and manifests rely on. The release's own output says what it offered.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::builds::Build::{self, Current, Release};
use crate::node::finish;
use crate::support::*;

type Offers = BTreeSet<String>;

/// A value other than the default for each flag that configures the agent.
const FLAGS: &str = "
    --proxy-mode=ebpf --kubeconfig=/etc/kubeconfig --master=https://192.0.2.1:6443 --hostname-override=other
    --kube-api-content-type=application/json --kube-api-qps=7 --kube-api-burst=7 --config-sync-period=7m
    --bind-address=192.0.2.7 --healthz-bind-address=127.0.0.1:7 --metrics-bind-address=127.0.0.1:8 --bind-address-hard-fail
    --detect-local-mode=BridgeInterface --pod-bridge-interface=cni7 --pod-interface-name-prefix=veth7
    --cluster-cidr=10.7.0.0/16,fd00:7::/56 --masquerade-all --iptables-masquerade-bit=7 --nodeport-addresses=192.0.2.0/24
    --iptables-localhost-nodeports=false --iptables-sync-period=7m --iptables-min-sync-period=7s --iptables-variant=legacy
    --ipvs-sync-period=8m --ipvs-min-sync-period=8s --ipvs-scheduler=lc --ipvs-exclude-cidrs=10.8.0.0/16 --ipvs-strict-arp
    --ipvs-tcp-timeout=1m --ipvs-tcpfin-timeout=2m --ipvs-udp-timeout=3m --conntrack-max-per-core=7 --conntrack-min=8
    --conntrack-tcp-timeout-established=4m --conntrack-tcp-timeout-close-wait=5m --conntrack-tcp-be-liberal
    --conntrack-udp-timeout=6m --conntrack-udp-timeout-stream=9m --oom-score-adj=7 --profiling --v=2 --logging-format=json
    --feature-gates=PreferSameTrafficDistribution=false --hold-node-ports=false --proxy-port-range=62000+99
    --udp-timeout=7s --userspace-max-flows=7 --service-metrics --ebpf-socket-scope=node --ebpf-cgroup-root=/run/cgroup
    --ebpf-pin-dir=/run/pins --ebpf-edge-devices=eth*,tunnel --ebpf-edge-hook=clsact --ebpf-edge-udp --ebpf-edge-max-flows=7000
";

pub fn flags_and_fields_keep_their_meaning(lab: &Lab<'_>) {
    let (offered, found) = (flags(lab, Release), flags(lab, Current));
    assert!(offered.contains("--ipvs-scheduler") && offered.contains("explain --from"), "{offered:?}");
    none_lost(&offered, &found).unwrap_or_else(|lost| panic!("{lost}"));

    // The file is the one that the release wrote for those flags.
    let (given, file) = (Vec::from_iter(FLAGS.split_whitespace()), lab.folder.join("given.yaml"));
    std::fs::write(&file, configuration(lab, Release, &given).to_string()).unwrap();
    for arguments in [&[][..], &given, &["--config", file.to_str().unwrap()]] {
        let [offered, found] = [Release, Current].map(|build| {
            let mut values = Offers::new();
            walk("", &configuration(lab, build, arguments), &mut |path, value| {
                values.extend((!value.is_object()).then(|| format!("{path} = {value}")));
            });
            values
        });
        assert!(offered.len() > 40, "{offered:?}");
        none_lost(&offered, &found).unwrap_or_else(|lost| panic!("with {arguments:?}: {lost}"));
    }
}

/// Each flag after its command's name. Unlike the help, the completions have the hidden ones too.
fn flags(lab: &Lab<'_>, build: Build) -> Offers {
    let script = finish(build.command(lab).args(["completions", "fish"])).1;
    let mut flags = Offers::new();
    for line in script.lines().filter(|line| line.starts_with("complete ")) {
        let words = Vec::from_iter(line.split(" -d ").next().unwrap().split([' ', '"']));
        let after = |word: &str| words.windows(2).find(|pair| pair[0] == word).map(|pair| pair[1]);
        let command = after("__fish_fairlead_using_subcommand").map(|it| format!("{it} ")).unwrap_or_default();
        flags.extend(after("-l").map(|flag| format!("{command}--{flag}")));
        flags.extend(after("-s").map(|flag| format!("{command}-{flag}")));
    }
    flags
}

fn configuration(lab: &Lab<'_>, build: Build, arguments: &[&str]) -> Value {
    let path = lab.folder.join("written.yaml");
    let (status, text) = finish(build.command(lab).args(arguments).arg("--write-config-to").arg(&path));
    assert!(status == 0 && !text.contains("is unknown"), "{build:?} with {arguments:?}: {text}");
    serde_saphyr::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
}

pub fn routes_metrics_and_reports_keep_their_names(lab: &Lab<'_>) {
    // Enough to fill each list and each optional field of the reports.
    let ranges = json!({"loadBalancerSourceRanges": ["192.0.2.96/28", "2001:db8::100/128"]});
    let endpoints = [lab.a.endpoint(), lab.b.endpoint(), lab.a2.endpoint().unready()];
    let web =
        lab.apply(lab.service("web", Tcp).exposed().external_local().sticky(600).with(ranges).to_endpoints(endpoints));
    let plain = lab.apply(lab.service("plain", Tcp).exposed().to(&[&lab.b]));
    let taken = json!({"externalIPs": plain.object["spec"]["externalIPs"]});
    let rival = lab.apply(lab.service("rival", Tcp).with(taken));
    let dns = lab.apply(lab.service("dns", Udp).to(&[&lab.a]));
    save(&lab.folder.join("all.yaml"), &[web.objects(), plain.objects(), rival.objects()].concat());
    let use_services = || {
        let flow = PinnedUdp::open(&lab.client, &dns.cluster());
        for backend in [&lab.b, &lab.a] {
            lab.apply_endpoints(dns.clone().to(&[backend]));
            flow.reaches(backend);
        }
        lab.client.reaches(&plain.cluster(), &[&lab.b]);
        lab.outside.reaches(&plain.balancer(), &[&lab.b]);
        Stream::open(&lab.outside, web.balancer().addresses[0])
    };

    let old = Release.start(lab, &[super::COUNTED]);
    let _open = use_services();
    let offered = [reports(lab, Release), routes(lab, &web), series(&old)];
    let samples = ["status .leftOut[].reason", ":10256/healthz .lastUpdated", "fairlead_backend_connections_total"];
    for (offers, sample) in offered.iter().zip(samples) {
        assert!(offers.iter().any(|it| it.contains(sample)), "{sample} is not in {offers:#?}");
    }
    assert!(old.stop().success());

    let new = Current.start(lab, &[super::COUNTED]);
    let _open = use_services();
    none_lost(&offered[0], &reports(lab, Current)).unwrap_or_else(|lost| panic!("{lost}"));
    none_lost(&offered[1], &routes(lab, &web)).unwrap_or_else(|lost| panic!("{lost}"));
    // Some series appear with the first sweep.
    eventually("every series of the release is there", || none_lost(&offered[2], &series(&new)));
}

fn reports(lab: &Lab<'_>, build: Build) -> Offers {
    let (web, plain) = (format!("{NAMESPACE}/web"), format!("{NAMESPACE}/plain"));
    let manifests = format!("--manifests={}", lab.folder.join("all.yaml").display());
    let commands: [&[&str]; 8] = [
        &["status"],
        &["services"],
        &["explain", &web],
        &["explain", &plain, "--from=192.0.2.100"],
        &["explain", "192.0.2.250:1"],
        &["dump"],
        &["doctor"],
        &["render", &manifests, lab.subject.mode_flag()],
    ];
    let mut offers = Offers::new();
    for arguments in commands {
        let output = build.command(lab).args(arguments).args(["-o", "json"]).output().expect("the program starts");
        let report = serde_json::from_slice(&output.stdout);
        let report = report.unwrap_or_else(|_| panic!("{build:?} with {arguments:?}: {output:?}"));
        offers.extend(keys(&arguments.join(" "), &report));
    }
    offers
}

/// Each route's status, the names of its headers, and its keys or its text.
fn routes(lab: &Lab<'_>, local: &Service) -> Offers {
    let health = ["/healthz", "/livez", "/readyz"].map(|path| (localhost(10256), path));
    let metrics = ["/healthz", "/proxyMode", "/configz", "/metrics"].map(|path| (localhost(10249), path));
    let checks =
        Family::ALL.map(|it| (SocketAddr::new(lab.node1.addresses[it], local.health_check_port()), "/healthz"));
    let mut offers = Offers::new();
    for (address, path) in [&health[..], &metrics, &checks].concat() {
        let (route, (head, body)) = (format!("{address}{path}"), lab.node1.gets_status(address, path, 200));
        let headers = head.lines().filter_map(|line| line.split_once(':'));
        offers.extend(headers.map(|(name, _)| format!("{route} header {}", name.to_lowercase())));
        match serde_json::from_str(&body) {
            Ok(document) => offers.extend(keys(&route, &document)),
            Err(_) => offers.extend((path != "/metrics").then(|| format!("{route} says {body}"))),
        }
    }
    offers
}

/// Each metric's type, and each series with its labels.
fn series(proxy: &Proxy<'_>) -> Offers {
    let without_values = |series: &str| series.split('"').step_by(2).collect();
    let offer = |line: &str| match line.rsplit_once(' ')?.0 {
        _ if line.starts_with('#') => line.starts_with("# TYPE").then(|| line.to_owned()),
        // These labels tell of the build and of the API server.
        series if series.starts_with("fairlead_build_info") || series.starts_with("rest_") => {
            Some(without_values(series))
        }
        series => Some(series.to_owned()),
    };
    proxy.metrics().0.lines().filter_map(offer).collect()
}

/// The path of each key, and the type of each value but null.
fn keys(name: &str, document: &Value) -> Offers {
    let mut keys = Offers::new();
    walk("", document, &mut |path, value| {
        let kind = match value {
            Value::Null => None,
            Value::Bool(_) => Some("a boolean"),
            Value::Number(_) => Some("a number"),
            Value::String(_) => Some("a string"),
            Value::Array(_) => Some("a list"),
            Value::Object(_) => Some("an object"),
        };
        keys.insert(format!("{name} {path}"));
        keys.extend(kind.map(|kind| format!("{name} {path} is {kind}")));
    });
    keys
}

fn walk(path: &str, value: &Value, visit: &mut impl FnMut(&str, &Value)) {
    visit(path, value);
    match value {
        Value::Array(items) => items.iter().for_each(|item| walk(&format!("{path}[]"), item, visit)),
        Value::Object(fields) => fields.iter().for_each(|(key, field)| walk(&format!("{path}.{key}"), field, visit)),
        _ => {}
    }
}

fn none_lost(offered: &Offers, found: &Offers) -> Result<(), String> {
    let lost = Vec::from_iter(offered.difference(found));
    if lost.is_empty() { Ok(()) } else { Err(format!("the release offered these, and they are lost: {lost:#?}")) }
}
