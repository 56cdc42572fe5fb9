//! The image on a node, run by runc from the manifests' own pods. `make test-image` builds it and runs these.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::catalogue::Scenario;
use crate::chart::*;
use crate::support::*;

scenarios! {
    the_charts_pod_serves_with_capabilities_alone: needs_image(),
    kubeadms_pod_serves_with_only_its_image_changed: needs_image(),
    a_canary_shares_the_config_map_and_takes_over_from_kube_proxy: needs_image(),
    the_debug_pod_reads_a_node_that_has_no_agent: needs_image(),
    a_fatal_error_is_the_termination_message: needs_image().in_one_mode(),
}

impl Scenario {
    fn needs_image(self) -> Self {
        self.own_feature().except(|_| std::env::var_os("LAB_IMAGE").is_none(), "it belongs to make test-image")
    }
}

/// What kubeadm installs, with `mode` in the ConfigMap.
fn kubeadm<'a>(lab: &'a Lab<'a>, mode: &str) -> Installed<'a> {
    let run = || lab.api.fabric.command(program("kubeadm"));
    let (version, api) = (printed_by(run().args(["version", "--output=short"])), "kubeadm.k8s.io/v1beta4");
    let configuration = [
        json!({"apiVersion": api, "kind": "InitConfiguration", "localAPIEndpoint": {"advertiseAddress": lab.api.fabric.addresses[V4]}}),
        json!({
            "apiVersion": api, "kind": "ClusterConfiguration", "kubernetesVersion": version.trim(),
            "networking": {"podSubnet": "10.244.0.0/16,fd00:244::/56"},
        }),
        // The conntrack limit is machine-wide.
        json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
            "mode": mode, "clusterCIDR": CLUSTER_CIDRS.join(","), "conntrack": {"maxPerCore": 0},
        }),
    ];
    let path = lab.folder.join("kubeadm.yaml");
    save(&path, &configuration);
    let phase = ["init", "phase", "addon", "kube-proxy", "--print-manifest", "--config"];
    Installed::new(lab, parse(&printed_by(run().args(phase).arg(path))))
}

#[track_caller]
fn serves(lab: &Lab<'_>, agent: &Container<'_>) {
    let metrics = localhost(10249);
    assert_eq!(lab.node1.gets_status(metrics, "/proxyMode", 200).1, mode_of(lab.subject));
    for protocol in [Tcp, Udp] {
        let web = lab.apply(lab.service(protocol.name(), protocol).with_node_port().to(&[&lab.a, &lab.b]));
        lab.client.reaches_as(&web.cluster(), &[&lab.a, &lab.b], kept(lab));
        lab.outside.reaches_as(&web.node_port(&lab.node1), &[&lab.a, &lab.b], Seen::Masqueraded);
        lab.client.reaches(&lab.apply_endpoints(web.to(&[&lab.a2])).cluster(), &[&lab.a2]);
    }
    // The tables beneath would serve these too, so only the counter shows that the hooks reach the pods.
    let metrics = Metrics(lab.node1.gets_status(metrics, "/metrics", 200).1);
    let translated = metrics.sum("fairlead_socket_connects_total{outcome=\"translated\"");
    assert_eq!(translated > 0.0, lab.subject.mode == Mode::Ebpf);
    printed_by(&mut agent.exec(&["/bin/sh", "-ec", "fairlead status; kube-proxy --version"]));
}

#[track_caller]
fn has_tuned_the_kernel(lab: &Lab<'_>) {
    let read = |name| lab.node1.sh(&format!("cat /proc/sys/net/{name}"));
    assert_eq!(read("netfilter/nf_conntrack_tcp_timeout_close_wait"), "3600\n");
    assert_eq!(read("ipv4/conf/all/route_localnet") == "1\n", lab.subject.is_iptables());
}

#[track_caller]
fn stops_promptly(agent: Container<'_>) {
    let first_process = printed_by(&mut agent.exec(&["/bin/sh", "-c", "read name < /proc/1/comm; echo $name"]));
    assert!(["fairlead", "kube-proxy"].contains(&first_process.trim()), "PID 1 is {first_process}");
    let asked = Instant::now();
    agent.process.signal(Signal::SIGTERM);
    let log = agent.succeeds();
    assert!(asked.elapsed() < Duration::from_secs(5), "it took {:?}", asked.elapsed());
    assert!(!log.contains("cannot") && !log.contains("ERROR"), "{log}");
}

fn probe(lab: &Lab<'_>, pod: &Pod<'_>, name: &str, status: u16) {
    let request = &pod.spec["containers"][0][name]["httpGet"];
    let address = (lab.node1.addresses[V4], request["port"].as_u64().unwrap() as u16).into();
    lab.node1.gets_status(address, request["path"].as_str().unwrap(), status);
}

fn the_charts_pod_serves_with_capabilities_alone(lab: &Lab<'_>) {
    let chart = Installed::new(lab, render(lab, json!({"portRange": "20000-20100"})));
    let pod = chart.pod();
    // As the ebpf mode leaves it.
    lab.node1.sh("mkdir -p /sys/fs/bpf/fairlead/socket-1");
    let agent = pod.start();
    probe(lab, &pod, "readinessProbe", 200);
    probe(lab, &pod, "livenessProbe", 200);

    serves(lab, &agent);
    has_tuned_the_kernel(lab);
    printed_by(&mut agent.exec(&["/bin/sh", "-c", "! test -w /proc/sys/net/ipv4/ip_forward"]));
    if let Mode::Iptables(variant) = lab.subject.mode {
        lab.node1.sh(&format!("iptables-{} -t nat -S FL-SERVICES", variant.name()));
    }
    eventually("only the ebpf mode has pins", || {
        let pins = pins(&lab.node1);
        require(
            if lab.subject.mode == Mode::Ebpf { pins.contains("getpeername4") } else { !pins.contains("fairlead") },
            pins,
        )
    });
    stops_promptly(agent);
}

fn kubeadms_pod_serves_with_only_its_image_changed(lab: &Lab<'_>) {
    // An empty mode is what kubeadm writes unless told.
    let installed = kubeadm(lab, if lab.subject.is_iptables() { "" } else { mode_of(lab.subject) });
    let agent = installed.pod().start();

    serves(lab, &agent);
    has_tuned_the_kernel(lab);
    stops_promptly(agent);
}

fn a_canary_shares_the_config_map_and_takes_over_from_kube_proxy(lab: &Lab<'_>) {
    let _kubeadm = kubeadm(lab, "");
    let old = lab.apply(lab.service("old", Tcp).to(&[&lab.a]));
    // The legacy variant asks the most of a container that removes its rules.
    let variant = if lab.subject.is_iptables() { lab.subject.variant() } else { Variant::Legacy };
    let mut command = Subject::kube_proxy(Mode::Iptables(variant)).command(&lab.node1);
    let kube_proxy = Proxy::spawn(&lab.node1, command.arg("--kubeconfig").arg(lab.api.kubeconfig("proxy")));
    lab.client.reaches(&old.cluster(), &[&lab.a]);

    let values = json!({"canary": {"enabled": true}, "existingConfigMap": "kube-proxy"});
    let chart = Installed::new(lab, render(lab, values));
    let pod = chart.pod();
    let agent = pod.start();
    agent.process.logs("standing by");
    // kube-proxy answers the probes meanwhile: the pod is not ready, and is not restarted.
    probe(lab, &pod, "livenessProbe", 200);
    probe(lab, &pod, "readinessProbe", 404);

    drop(kube_proxy);
    probe(lab, &pod, "readinessProbe", 200);
    lab.client.reaches(&lab.apply_endpoints(old.to(&[&lab.b])).cluster(), &[&lab.b]);
    serves(lab, &agent);
    eventually("kube-proxy's rules are gone", || {
        let rules = lab.node1.sh(&format!("iptables-{0}-save; ip6tables-{0}-save", variant.name()));
        require(!rules.contains("KUBE-SERVICES"), rules)
    });
    stops_promptly(agent);
}

fn the_debug_pod_reads_a_node_that_has_no_agent(lab: &Lab<'_>) {
    let chart = Installed::new(lab, render(lab, json!({"debug": {"nodeName": "node1"}})));
    let agent = chart.pod().start();
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.b]));
    lab.client.reaches(&web.cluster(), &[&lab.b]);
    drop(agent);

    let debug = chart.pod_from(of_kind(&chart.objects, "Pod"));
    let [doctor, dump] = [0, 1].map(|index| debug.run(&debug.spec["containers"][index]).succeeds());
    assert!(dump.contains(&web.cluster().addresses[0].to_string()), "{dump}");
    // The userspace mode's rules lead to the relay's listeners.
    assert!(lab.subject.mode == Mode::Userspace || dump.contains(&lab.b.addresses[V4].to_string()), "{dump}");
    assert_eq!(doctor.matches("this node can serve it").count(), 4, "{doctor}");
    assert!(doctor.contains("none runs here") && doctor.contains("has every right"), "{doctor}");

    // The kubelet makes this chain. With it, route_localnet may stay on, which this container could not change.
    lab.node1.sh(&format!("iptables-{} -N KUBE-FIREWALL", lab.subject.variant().name()));
    let mut cleanup = debug.spec["containers"][0].clone();
    cleanup["command"] = json!(["fairlead", "--cleanup"]);
    debug.run(&cleanup).succeeds();
    lab.client.reaches(&web.cluster(), &[lab.elsewhere]);
}

fn a_fatal_error_is_the_termination_message(lab: &Lab<'_>) {
    let health = "0.0.0.0:10256".parse().unwrap();
    let squatter = lab.node1.client_socket(Some(health), health, Tcp);
    squatter.listen(1).unwrap();
    let cases = [
        ("--iptables-masquerade-bit=40", 2, "invalid value \"40\""),
        ("--bind-address-hard-fail", 1, "cannot listen on"),
    ];
    for (flag, status, message) in cases {
        let chart = Installed::new(lab, render(lab, json!({"extraArgs": [flag], "tuneKernel": false})));
        let mut agent = chart.pod().start();

        assert_eq!(agent.process.exit_status().code(), Some(status), "{}", agent.process.log());
        assert!(agent.termination_message().contains(message), "{}", agent.termination_message());
    }
}
