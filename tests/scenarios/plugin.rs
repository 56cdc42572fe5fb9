//! `kubectl fairlead`, with a real API server, kubectl and agents. There is no kubelet here, so a script stands in for
//! `kubectl exec` and `kubectl logs`. `make test-cluster` has the real ones.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::node::*;
use crate::support::*;

scenarios! {
    equal_answers_are_folded_and_absent_nodes_are_named: own_feature().in_one_mode(),
    two_nodes_tell_a_broken_way_from_a_dead_backend: own_feature().in_one_mode(),
    weights_and_a_clients_backend_are_shown: own_feature().in_one_mode(),
    a_report_has_no_secret: own_feature().in_one_mode(),
}

const SECRET: &str = "hunter2hunter2";

/// Objects that the lab does not clear away are deleted with it.
struct Cluster<'a> {
    lab: &'a Lab<'a>,
    folder: PathBuf,
    objects: Vec<String>,
}

impl<'a> Cluster<'a> {
    fn new(lab: &'a Lab<'a>) -> Self {
        let mut cluster = Self { lab, folder: lab.folder.join("bin"), objects: Vec::new() };
        let enter = |node: &Host| {
            let command = node.command(program("fairlead"));
            let words = [command.get_program()].into_iter().chain(command.get_args());
            format!(
                "*' exec agent-{} '*) exec {} \"$@\" ;;",
                node.name,
                Vec::from_iter(words.map(|it| format!("'{}'", it.display()))).join(" ")
            )
        };
        let script = format!(
            r#"#!/bin/sh
            all=" $* "
            case $all in *' exec '*) while [ "$1" != fairlead ]; do shift; done; shift ;; esac
            case $all in
            {}
            {}
            *' exec agent-hung '*) exec sleep 60 ;;
            *' exec agent-old '*) echo "error: unrecognized subcommand" >&2; exit 2 ;;
            *' exec '*) echo 'error: exec: "fairlead": executable file not found in $PATH' >&2; exit 1 ;;
            *' logs '*) echo "cannot reach https://ann:{SECRET}@192.0.2.1" ;;
            *) exec {:?} "$@" ;;
            esac"#,
            enter(&lab.node1),
            enter(&lab.node2),
            program("kubectl")
        );
        lab.node1.sh(&format!(
            "mkdir {0:?}; cat > {0:?}/kubectl <<'END'\n{script}\nEND\nchmod +x {0:?}/kubectl",
            cluster.folder
        ));
        lab.api.apply(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": NAMESPACE}}));
        ["node1", "node2"].into_iter().for_each(|node| cluster.add_agent(node));
        cluster
    }

    fn create(&mut self, path: &str, object: Value) {
        self.lab.api.must("POST", path, &object);
        self.objects.push(format!("{path}/{}", object["metadata"]["name"].as_str().unwrap()));
    }

    fn add_pod(&mut self, name: &str, labels: Value, mut spec: Value) {
        let variables = json!([{"name": "HTTPS_PROXY_LOGIN", "value": SECRET}, {"name": "FAIRLEAD_PROXY_MODE", "value": "nftables"}]);
        spec["containers"] =
            json!([{"name": "kube-proxy", "image": "any", "env": variables, "args": [format!("--token={SECRET}")]}]);
        let metadata = json!({"name": name, "labels": labels, "annotations": {"note": SECRET}});
        self.create("/api/v1/namespaces/lab/pods", json!({"metadata": metadata, "spec": spec}));
    }

    fn add_agent(&mut self, node: &str) {
        self.add_pod(
            &format!("agent-{node}"),
            json!({"k8s-app": "kube-proxy"}),
            json!({"nodeName": node, "hostNetwork": true}),
        );
    }

    /// Requires the status, and a line for each list of words. Returns all that it printed.
    #[track_caller]
    fn says(&self, arguments: &str, status: i32, lines: &[&[&str]]) -> String {
        let mut command = self.lab.api.fabric.command("env");
        command.arg("--chdir").arg(&self.folder).arg(format!("PATH={}:/usr/sbin:/usr/bin", self.folder.display()));
        command.arg(format!("HOME={}", self.folder.display())).arg(program("kubectl-fairlead"));
        let found =
            finish(command.arg("--kubeconfig").arg(self.lab.api.kubeconfig("admin")).args(arguments.split(' ')));
        let has = |words: &&[&str]| found.1.lines().any(|line| words.iter().all(|it| line.contains(it)));
        assert!(found.0 == status && lines.iter().all(has), "{arguments}: status {}\n{}", found.0, found.1);
        found.1
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        for path in self.objects.iter().filter(|_| !std::thread::panicking()) {
            self.lab.api.must("DELETE", path, &json!({"gracePeriodSeconds": 0}));
        }
    }
}

fn weights_and_a_clients_backend_are_shown(lab: &Lab<'_>) {
    let web = lab.service("web", Tcp).in_families(&[V4]).exposed().asking("algorithm", "hash").asking("shares", "b=30");
    let web = lab.apply(web.to_endpoints([&lab.a, &lab.b].map(Host::named_endpoint)));
    let (cluster, _proxies) = (Cluster::new(lab), [lab.start(&[]), lab.start_on(&lab.node2, &[])]);
    cluster.says("explain lab/web", 0, &[&["10.244.2.21:8080", "30.0 %", "all 2 nodes", "the pods b share 30 %"]]);
    for port in 20_000..20_004 {
        let (source, address) = ((lab.outside.addresses[V4], port).into(), web.balancer().addresses[0]);
        let stream = Stream::connect(lab.outside.client_socket(Some(source), address, Tcp), address);
        let backend = if stream.greeting.backend() == Some("a") { &lab.a } else { &lab.b };
        let wanted = format!("and this client to {}:8080", backend.addresses[V4]);
        cluster.says(
            &format!("explain lab/web --from {} --from-port {port}", source.ip()),
            0,
            &[&["all 2 nodes", "by hash", &wanted]],
        );
    }
}

fn equal_answers_are_folded_and_absent_nodes_are_named(lab: &Lab<'_>) {
    let mut cluster = Cluster::new(lab);
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    cluster.says("status", 3, &[&["No agent answers"]]);
    let _proxies = [lab.start(&[]), lab.start_on(&lab.node2, &[])];
    cluster.says("status", 0, &[&["all 2 nodes", "nftables mode"], &["IPv6", "all 2 nodes", "Service"]]);
    lab.apply_endpoints(web.clone().to_endpoints([lab.b.named_endpoint()]));
    let _streams = [&lab.client, &lab.b2].map(|client| {
        client.forgets(&web.cluster()).reaches(&web.cluster(), &[&lab.b]);
        Stream::open(client, web.cluster().addresses[0])
    });
    cluster.says("history -n lab web", 0, &[&["all 2 nodes", "b (10.244.2.21:8080) on node2 came"]]);
    let top: Value = serde_json::from_str(&cluster.says("top svc/web -n lab -o json", 0, &[])).unwrap();
    assert_eq!(top["services"][0]["open"], 2, "{top}");
    lab.node2.sh("iptables-nft -P FORWARD DROP");
    cluster.says(
        "doctor",
        1,
        &[&["firewall", "ok", "node1"], &["firewall", "PROBLEM", "node2"], &["bridge", "all 2 nodes"]],
    );
    lab.node2.sh("iptables-nft -P FORWARD ACCEPT");

    for node in ["hung", "old", "theirs", "bare"] {
        cluster.create("/api/v1/nodes", json!({"metadata": {"name": node, "labels": {"odd": node}}}));
        // A pod without the node's network is nobody's agent.
        match node {
            "bare" => cluster.add_pod("impostor", json!({"k8s-app": "kube-proxy"}), json!({"nodeName": node})),
            _ => cluster.add_agent(node),
        }
    }
    let absent: [&[&str]; 5] = [
        &["all 2 nodes", "nftables mode"],
        &["NO ANSWER from hung", "within 8s"],
        &["NO ANSWER from old", "too old"],
        &["NO ANSWER from bare", "no pod with the label"],
        &["Left out: theirs", "runs kube-proxy"],
    ];
    cluster.says("status --request-timeout 8s", 1, &absent);
    cluster.says("explain lab/web --node node1,theirs", 0, &[&["looks sound on node1"], absent[4]]);
    cluster.says(
        "explain lab/web -l odd!=hung",
        1,
        &[&["No fault was found on 2 nodes, but nothing is known of bare and old"]],
    );
    cluster.says("explain lab/wep -l !odd", 1, &[&["The Service lab/wep does not exist."]]);
    cluster.says("status --node nowhere", 2, &[&["no Linux node \"nowhere\""]]);
    cluster.says("status --as nobody", 1, &[&["Forbidden"]]);
    cluster.says("status --context nowhere", 1, &[&["nowhere"]]);
}

fn two_nodes_tell_a_broken_way_from_a_dead_backend(lab: &Lab<'_>) {
    let mut cluster = Cluster::new(lab);
    cluster.add_pod("b", json!({"app": "web"}), json!({"nodeName": "node2"}));
    let service = lab.service("web", Tcp).in_families(&[V4]).with(json!({"selector": {"app": "web"}}));
    lab.apply(service.to_endpoints([lab.b.named_endpoint()]));
    let _proxies = [lab.start(&[]), lab.start_on(&lab.node2, &[])];
    let explain = "explain lab/web --probe";
    cluster.says(explain, 0, &[&["lab/web:main works"], &["10.244.2.21:8080/tcp", "answered from all 2 nodes"]]);

    lab.node2.nft("table inet engine { chain it { type filter hook forward priority 0; iifname eth0 ip saddr 192.0.2.0/24 drop; }; }");
    let way: &[&str] = &["The way from node1 to b (10.244.2.21) on node2 is broken"];
    cluster.says(explain, 1, &[way, &["SILENT from node1; answered from node2"]]);
    let policy = json!({"metadata": {"name": "closed"}, "spec": {"podSelector": {}}});
    cluster.create("/apis/networking.k8s.io/v1/namespaces/lab/networkpolicies", policy);
    // node2 is asked as a witness.
    cluster.says(&format!("{explain} --node node1"), 1, &[&["The NetworkPolicy closed probably keeps node1 from b"]]);

    lab.b.nft("table inet hole { chain in { type filter hook input priority 0; tcp dport 8080 drop; }; }");
    cluster.says(explain, 1, &[&["hang when they go to b (10.244.2.21) on node2"], &["SILENT from all 2 nodes"]]);
}

fn a_report_has_no_secret(lab: &Lab<'_>) {
    let cluster = Cluster::new(lab);
    lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    let _proxy = lab.start(&[]);
    cluster.says("report lab/web --file it.tar.gz", 1, &[&["Wrote it.tar.gz"], &["NO ANSWER from node2"]]);
    let archive = cluster.folder.join("it.tar.gz");
    let (names, text) =
        (lab.node1.sh(&format!("tar -tzf {archive:?}")), lab.node1.sh(&format!("tar -xzOf {archive:?}")));
    for name in ["explain.txt", "versions.txt", "node1/doctor.json", "node1/history.json", "node2/agent-node2.log"] {
        assert!(names.contains(name), "{names}");
    }
    assert!(!text.contains(SECRET) && !text.contains("Not available"), "{text}");
    assert!(
        ["HTTPS_PROXY_LOGIN", "FAIRLEAD_PROXY_MODE=nftables", "https://REDACTED@"].iter().all(|it| text.contains(it))
    );
    assert_eq!(archive.metadata().unwrap().permissions().mode() & 0o077, 0);
    cluster.says("report --file it.tar.gz", 1, &[&["it exists"]]);
}
