//! Dual stack, and nodes with one family.

use crate::support::*;

scenarios! {
    a_single_stack_service_exists_in_its_family_only,
    the_cluster_cidrs_may_come_in_either_order,
    a_mapped_address_reaches_an_ipv4_service,
    a_node_with_ipv6_only: bridged(),
    a_node_with_ipv6_disabled,
    one_familys_failure_spares_the_other: nftables_only().own_feature(),
}

fn a_single_stack_service_exists_in_its_family_only(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    for (family, other) in [(V4, V6), (V6, V4)] {
        let both = lab.service(&family.name().to_lowercase(), Tcp).exposed().to(&[&lab.a]);
        lab.apply_endpoints(both.clone());
        lab.apply(both.clone().in_families(&[family]));

        both.externals(&lab.node1).into_iter().for_each(|target| lab.client.reaches(&target.only(family), &[&lab.a]));
        lab.client.reaches(&both.external().only(other), &[lab.elsewhere]);
        lab.client.is_refused(&both.node_port(&lab.node1).only(other));
    }
}

fn the_cluster_cidrs_may_come_in_either_order(lab: &Lab<'_>) {
    let _proxy = lab.spawn(&lab.node1, &[&format!("--cluster-cidr={},{}", CLUSTER_CIDRS[1], CLUSTER_CIDRS[0])]);
    let web = lab.apply(lab.service("web", Tcp).in_families(&[V6, V4]).to(&[&lab.b]));

    lab.client.reaches_as(&web.cluster(), &[&lab.b], kept(lab));
    lab.outside.reaches_as(&web.cluster(), &[&lab.b], Seen::Masqueraded);
}

fn a_mapped_address_reaches_an_ipv4_service(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let web = lab.apply(lab.service("web", Tcp).in_families(&[V4]).to(&[&lab.b]));
    lab.client.reaches(&Target::at(&format!("::ffff:{}", web.cluster_ips()[V4]), 80, Tcp), &[&lab.b]);
}

fn a_node_with_ipv6_only(lab: &Lab<'_>) {
    let mut node = lab.node_object(&lab.node1);
    node["status"]["addresses"] = json!([{"type": "InternalIP", "address": lab.node1.addresses[V6]}]);
    lab.api.apply(&node);
    lab.node1.sh("ip -4 address flush dev eth0; ip -4 address flush dev cni0");
    let kubeconfig = std::fs::read_to_string(lab.api.kubeconfig("proxy")).unwrap();
    let over_ipv6 = kubeconfig
        .replace("\"https://192.0.2.1:6443\"", "\"https://[2001:db8::1]:6443\",\"tls-server-name\":\"kubernetes\"");
    std::fs::write(lab.folder.join("kubeconfig"), over_ipv6).unwrap();
    let flags =
        [format!("--kubeconfig={}/kubeconfig", lab.folder.display()), format!("--cluster-cidr={}", CLUSTER_CIDRS[1])];
    let _proxy = lab.spawn(&lab.node1, &[&flags[0], &flags[1]]).synced(&[V6]);

    let web = lab.apply(lab.service("web", Tcp).in_families(&[V6]).exposed().to(&[&lab.a, &lab.b]));
    web.frontends(&lab.node1).iter().for_each(|target| lab.outside.reaches(target, &[&lab.a, &lab.b]));
    lab.outside.gets_status((lab.node1.addresses[V6], 10256).into(), "/healthz", 200);
}

fn a_node_with_ipv6_disabled(lab: &Lab<'_>) {
    // What an earlier proxy left in that family is no rival.
    lab.node1.sh("ip6tables-nft -t nat -N KUBE-SERVICES; ip6tables-nft -t nat -A PREROUTING -j KUBE-SERVICES");
    lab.node1.sysctl("ipv6/conf/all/disable_ipv6", "1");
    let web = lab.apply(lab.service("web", Tcp).exposed().external_local().to(&[&lab.a]));
    let proxy = lab.spawn(&lab.node1, &[&Lab::cluster_cidr_flag()]).synced(&[V4]);

    web.frontends(&lab.node1).into_iter().for_each(|target| lab.outside.reaches(&target.only(V4), &[&lab.a]));
    lab.outside.gets_status((lab.node1.addresses[V4], 10256).into(), "/healthz", 200);
    if lab.subject.is_fairlead() {
        holds_for(std::time::Duration::from_millis(700), "the log is calm", || {
            require(!["IPv6", "kube-proxy"].iter().any(|it| proxy.log().contains(it)), proxy.log())
        });
    }
}

fn one_familys_failure_spares_the_other(lab: &Lab<'_>) {
    // While the process that owns a table lives, the kernel refuses everyone else's writes to it.
    let script = "echo 'add table ip6 fairlead { flags owner; }'; exec sleep 60";
    let mut feed =
        std::process::Command::new("sh").args(["-c", script]).stdout(std::process::Stdio::piped()).spawn().unwrap();
    let owner = Process::start("owner", lab.node1.command("nft").arg("-i").stdin(feed.stdout.take().unwrap()));
    eventually("the table is owned", || require(lab.node1.sh("nft list tables").contains("fairlead"), "no table"));
    let proxy = lab.spawn(&lab.node1, &["--iptables-sync-period=500ms"]).synced(&[V4]);

    let web = lab.apply(lab.service("web", Tcp).exposed().external_local().to(&[&lab.a]));
    lab.client.reaches(&web.cluster().only(V4), &[&lab.a]);
    proxy.logs("cannot write the rules");
    let (_, body) = lab.node1.gets_status(localhost(10256), "/livez", 503);
    let status = &serde_json::from_str::<Value>(&body).unwrap()["status"];
    assert_eq!((&status["IPv4"]["healthy"], &status["IPv6"]["healthy"]), (&json!(true), &json!(false)));
    let (_, body) = lab.outside.gets_status((lab.node1.addresses[V4], web.health_check_port()).into(), "/", 503);
    assert!(body.contains("\"localEndpoints\": 1,\n\t\"serviceProxyHealthy\": false"), "{body}");

    drop(owner);
    feed.kill().and_then(|()| feed.wait()).unwrap();
    lab.client.reaches(&web.cluster(), &[&lab.a]);
    lab.node1.gets_status(localhost(10256), "/livez", 200);
}
