//! What dashboards, alerts and probes see.

use std::collections::BTreeSet;
use std::io::Write;

use crate::node::*;
use crate::support::*;

scenarios! {
    metrics_and_configz_have_the_real_kube_proxys_shape:
        own_feature().except(|it| it.mode != Mode::Nftables && !it.is_iptables(), "kube-proxy has no such mode"),
    the_metrics_count_what_happens: own_feature(),
    slow_and_huge_requests_do_not_starve_the_health_port: own_feature().in_one_mode(),
    events_are_written_once_for_the_cluster: own_feature().in_one_mode(),
    services_and_backends_are_counted: own_feature(),
}

/// Each series without its value, and without the label values that are not part of its shape.
fn series(proxy: &Proxy<'_>) -> BTreeSet<String> {
    let text = proxy.metrics().0;
    let shared = ["kubeproxy_", "process_", "rest_client_requests_total", "rest_client_request_duration_seconds"];
    let lines = text.lines().filter(|line| shared.iter().any(|it| line.trim_start_matches("# TYPE ").starts_with(it)));
    let shape = |line: &str| {
        let name = if line.starts_with('#') { line } else { line.rsplit_once(' ').unwrap().0 };
        let (name, labels) = name.trim_end_matches('}').split_once('{').unwrap_or((name, ""));
        let label = |text: &str| match text.split_once('=') {
            Some(("le", bound)) => format!("le={:.3}", bound.trim_matches('"').parse::<f64>().unwrap()),
            Some((key @ ("code" | "host" | "method" | "verb"), _)) => key.into(),
            _ => text.into(),
        };
        format!("{name} {:?}", BTreeSet::from_iter(labels.split(',').map(label)))
    };
    lines.map(shape).collect()
}

fn paths(value: &Value, prefix: String, found: &mut BTreeSet<String>) {
    match value.as_object().filter(|_| !prefix.ends_with("Logging")) {
        Some(fields) => fields.iter().for_each(|(key, inner)| paths(inner, format!("{prefix}.{key}"), found)),
        None => _ = found.insert(prefix),
    }
}

fn metrics_and_configz_have_the_real_kube_proxys_shape(lab: &Lab<'_>) {
    let observe = |subject: Subject| {
        let proxy =
            Proxy::spawn(&lab.node1, subject.command(&lab.node1).arg("--kubeconfig").arg(lab.api.kubeconfig("proxy")));
        let proxy = proxy.synced(&Family::ALL);
        lab.settle();
        ["/healthz", "/livez"].into_iter().for_each(|path| drop(lab.node1.gets_status(localhost(10256), path, 200)));
        let get = |path| lab.node1.gets_status(localhost(10249), path, 200).1;
        let mut fields = BTreeSet::new();
        paths(&serde_json::from_str(&get("/configz")).unwrap(), String::new(), &mut fields);
        (series(&proxy), fields, [get("/proxyMode"), get("/healthz")])
    };
    let (theirs, ours) = (observe(Subject::kube_proxy(lab.subject.mode)), observe(lab.subject));
    assert!(theirs.0.len() > 100 && theirs.0.is_subset(&ours.0), "missing series: {:#?}", &theirs.0 - &ours.0);
    let missing = Vec::from_iter((&theirs.1 - &ours.1).into_iter().filter(|it| !it.ends_with("FeatureGates")));
    assert!(theirs.1.len() > 30 && missing.is_empty(), "missing fields: {missing:#?} of {:#?}", ours.1);
    assert_eq!(ours.2, theirs.2);
}

fn the_metrics_count_what_happens(lab: &Lab<'_>) {
    let proxy = lab.start(&[]);
    let web = lab.apply(lab.service("web", Tcp).in_families(&[V4]).exposed().external_local().to(&[&lab.a]));
    let mut slice = web.clone().to(&[&lab.b]).slices().remove(0);
    let now = lab.node1.sh("date -u +%Y-%m-%dT%H:%M:%S.%NZ");
    slice["metadata"]["annotations"] = json!({"endpoints.kubernetes.io/last-change-trigger-time": now.trim()});
    lab.api.apply(&slice);
    proxy.counts("kubeproxy_network_programming_duration_seconds_count{ip_family=\"IPv4\"}", 1.0);
    proxy.counts(
        "kubeproxy_sync_proxy_rules_no_local_endpoints_total{ip_family=\"IPv4\",traffic_policy=\"external\"}",
        1.0,
    );
    if lab.subject.is_iptables() {
        lab.node1.reaches(&Target::at("127.0.0.1", web.node_port_number(), Tcp), &[&lab.b]);
        proxy.counts("kubeproxy_iptables_localhost_nodeports_accepted_packets_total", 32.0);
    }
    lab.api.delete(&web.object);
    lab.settle();
    eventually("the gauges are back at zero", || {
        let names = ["no_local_endpoints_total", "service_changes_pending", "endpoint_changes_pending"];
        let values = names.map(|name| proxy.metrics().sum(&format!("kubeproxy_sync_proxy_rules_{name}")));
        require(values == [0.0; 3], values)
    });
}

fn slow_and_huge_requests_do_not_starve_the_health_port(lab: &Lab<'_>) {
    let proxy = lab.start(&[]);
    let address = (lab.node1.addresses[V4], 10256).into();
    let open = |start: &[u8]| {
        let mut socket = lab.outside.client_socket(None, address, Tcp);
        socket
            .set_write_timeout(Some(std::time::Duration::from_secs(5)))
            .and_then(|()| socket.connect(&address.into()))
            .unwrap();
        // The server may hang up first.
        _ = socket.write_all(start);
        socket
    };
    let _slow = Vec::from_iter((0..300).map(|_| open(b"GET /healthz HTTP/1.1\r\nHost: ")));
    let _huge = open(&[b"GET /".as_slice(), &[b'a'; 4 << 20]].concat());
    assert!(lab.outside.http(address, "/healthz").unwrap().0.contains("200 OK"));
    assert!(proxy.metrics().sum("process_open_fds") < 200.0);
}

fn events_are_written_once_for_the_cluster(lab: &Lab<'_>) {
    let ranges = json!({"loadBalancerSourceRanges": ["192.0.2.0/24"]});
    let web = lab.apply(lab.service("web", Tcp).exposed().with(ranges).to(&[&lab.a]));
    let proxies = [lab.start(&[]), lab.start_on(&lab.node2, &[])];
    lab.event(&web, "UnrestrictedFamily");
    [&lab.b, &lab.a2].into_iter().for_each(|backend| drop(lab.apply_endpoints(web.clone().to(&[backend]))));
    lab.settle();
    eventually("one node finds the other's Event", || {
        require(
            proxies.iter().any(|it| it.metrics().sum("rest_client_requests_total{code=\"409\"") == 1.0),
            "no conflict",
        )
    });
    // The API server's repair controller writes Events about new Services too, when its cache lags.
    let uid = lab.api.get("/api/v1/namespaces/lab/services/web")["metadata"]["uid"].take();
    let ours = format!("reportingController=fairlead,regarding.uid={}", uid.as_str().unwrap());
    let about_web = lab.api.get(&format!("/apis/events.k8s.io/v1/namespaces/lab/events?fieldSelector={ours}"));
    assert_eq!(items(&about_web["items"]).len(), 1, "{about_web}");
    assert_eq!(proxies[0].metrics().sum("fairlead_notices_total"), 1.0);
    eventually("an Event says that node2's proxy has started", || {
        let starts = lab.api.get("/apis/events.k8s.io/v1/namespaces/default/events?fieldSelector=reason=Starting");
        require(items(&starts["items"]).iter().any(|it| it["regarding"]["name"] == "node2"), &starts)
    });
}

fn services_and_backends_are_counted(lab: &Lab<'_>) {
    let service = |name, protocol| lab.service(name, protocol).in_families(&[V4]).exposed();
    let (web, dns) =
        (lab.apply(service("web", Tcp).to(&[&lab.b])), lab.apply(service("dns", Udp).sticky(60).to(&[&lab.a])));
    let (empty, remote) =
        (lab.apply(service("empty", Tcp)), lab.apply(service("remote", Udp).external_local().to(&[&lab.b])));
    let proxy = lab.start(&["--service-metrics"]);
    let dial = |client: &Host, target: Target, times| {
        (0..times).for_each(|_| drop(client.probe_expecting(false, target.addresses[0], target.protocol)))
    };
    let count = |metric: &str, service: &str| {
        proxy.metrics().sum(&format!("fairlead_{metric}_total{{namespace=\"lab\",service=\"{service}\""))
    };
    dial(&lab.client, web.cluster(), 5);
    dial(&lab.outside, web.node_port(&lab.node1), 3);
    dial(&lab.client, dns.cluster(), 4);
    dial(&lab.client, empty.cluster(), 2);
    dial(&lab.outside, remote.balancer(), 1);
    let counts = [
        ("service_connections", "web"),
        ("backend_connections", "web"),
        ("service_connections", "dns"),
        ("service_rejects", "empty"),
        ("service_drops", "remote"),
        ("service_drops", "web"),
    ];
    assert_eq!(counts.map(|(metric, service)| count(metric, service)), [8.0, 8.0, 4.0, 2.0, 1.0, 0.0]);

    // A total outlives a rewrite of its rules, and a backend's series goes with the backend.
    let web = lab.apply_endpoints(web.to(&[&lab.b2]));
    lab.settle();
    dial(&lab.client, web.cluster(), 2);
    assert_eq!((count("service_connections", "web"), count("backend_connections", "web")), (10.0, 2.0));
    lab.api.delete(&web.object);
    eventually("the Service's series are gone", || {
        require(!proxy.metrics().0.contains("service=\"web\""), "they are there")
    });
}
