//! loadBalancerSourceRanges.

use crate::support::*;

scenarios! {
    a_long_list_is_shared_and_goes_with_its_last_service: own_feature(),
    only_allowed_sources_reach_the_balancers_addresses,
    overlapping_ranges_are_merged: differs("kube-proxy's nftables mode can fail its whole sync on them"),
    sloppy_ranges_mean_what_they_do_in_kubernetes: in_one_mode(),
    a_range_that_cannot_be_read_closes: differs("kube-proxy passes over it, and has no manifests to bring one"),
    a_family_without_ranges_is_open,
    an_open_family_is_reported: own_feature().in_one_mode(),
    a_node_that_holds_the_address_may_use_it,
    without_endpoints_a_stranger_follows_the_mode,
}

fn restricted(lab: &Lab<'_>, service: Service, ranges: &[&str]) -> Service {
    lab.apply(service.with(json!({"loadBalancerSourceRanges": ranges})))
}

fn only_allowed_sources_reach_the_balancers_addresses(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    for protocol in [Tcp, Udp] {
        let mut web = lab.service(protocol.name(), protocol).exposed().to(&[&lab.a]);
        web.object["status"]["loadBalancer"]["ingress"].as_array_mut().unwrap().push(json!({"ip": "198.51.100.250"}));
        let mut both = web.balancer();
        both.addresses.extend(Target::at("198.51.100.250", 80, protocol).addresses);

        let web = restricted(lab, web, &[" 192.0.2.96/28 ", "2001:db8::100/128"]);
        lab.outside.reaches(&both, &[&lab.a]);
        lab.client.is_dropped(&both);
        lab.node1.is_dropped(&both);
        for open in [web.cluster(), web.external(), web.node_port(&lab.node1)] {
            lab.client.reaches(&open, &[&lab.a]);
        }

        let web = restricted(lab, web, &["10.244.1.0/24", "fd00:244:1::/64", "192.0.2.11/32", "2001:db8::11/128"]);
        lab.client.reaches(&both, &[&lab.a]);
        lab.node1.reaches(&both, &[&lab.a]);
        lab.outside.is_dropped(&both);
        lab.api.delete(&web.object);
    }
}

fn a_long_list_is_shared_and_goes_with_its_last_service(lab: &Lab<'_>) {
    let proxy = lab.start(&[]);
    let before = crate::node::kernel_state(lab, &proxy);
    // Ranges of many lengths. Some begin where the clients' wider networks do, and must not pass for those.
    let others = (0..70)
        .flat_map(|index| [format!("172.{index}.0.0/{}", 10 + index % 23), format!("fd99:{index}::/{}", 33 + index)]);
    let others = Vec::from_iter(others.chain(["192.0.0.0/32", "10.244.0.0/24", "2001::/64"].map(String::from)));
    let and = |more: [&'static str; 2]| Vec::from_iter(others.iter().map(String::as_str).chain(more));
    let (outsider, pods) = (and(["192.0.2.96/28", "2001:db8::100/128"]), and(["10.244.1.0/24", "fd00:244:1::/64"]));
    let [first, second] =
        [Tcp, Udp].map(|it| restricted(lab, lab.service(it.name(), it).exposed().to(&[&lab.a]), &outsider));
    lab.outside.reaches(&second.balancer(), &[&lab.a]);
    lab.client.is_dropped(&first.balancer());

    let first = restricted(lab, first, &pods);
    lab.client.reaches(&first.balancer(), &[&lab.a]);
    lab.outside.is_dropped(&first.balancer());
    lab.outside.reaches(&second.balancer(), &[&lab.a]);
    assert_eq!(crate::node::report(lab, &["explain", "lab/tcp"]).0, 0);

    [first, second].iter().for_each(|service| lab.api.delete(&service.object));
    eventually("nothing is left", || {
        let now = crate::node::kernel_state(lab, &proxy);
        require(now == before, now.symmetric_difference(&before))
    });
    assert_eq!(
        proxy.metrics().sum("fairlead_repairs_total") + proxy.metrics().sum("fairlead_sync_failures_total"),
        0.0
    );
}

fn overlapping_ranges_are_merged(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let web = lab.service("web", Tcp).in_families(&[V4]).exposed().to(&[&lab.a]);
    let web = restricted(lab, web, &["192.0.2.96/28", "192.0.2.100/32", "192.0.2.64/26", "192.0.2.64/26"]);
    lab.outside.reaches(&web.balancer(), &[&lab.a]);
    lab.client.is_dropped(&web.balancer());

    // The new range lies inside the one that it replaces.
    let web = restricted(lab, web, &["192.0.2.64/28"]);
    lab.outside.is_dropped(&web.balancer());
    let web = restricted(lab, web, &["0.0.0.0/0", "192.0.2.64/28"]);
    lab.client.reaches(&web.balancer(), &[&lab.a]);
}

fn sloppy_ranges_mean_what_they_do_in_kubernetes(lab: &Lab<'_>) {
    let web = lab.service("web", Tcp).exposed().to(&[&lab.a]);
    let web = restricted(lab, web, &["::ffff:192.0.2.96/124", "010.244.002.1/024", "2001:0DB8::100/128"]);
    // The annotation is for the cloud's balancer alone.
    let mut annotated = lab.service("annotated", Tcp).exposed().to(&[&lab.a]);
    annotated.object["metadata"]["annotations"] =
        json!({"service.beta.kubernetes.io/load-balancer-source-ranges": "203.0.113.0/24"});
    let (annotated, _proxy) = (lab.apply(annotated), lab.start(&[]));

    lab.outside.reaches(&web.balancer(), &[&lab.a]);
    lab.client.is_dropped(&web.balancer());
    lab.outside.reaches(&annotated.balancer(), &[&lab.a]);
}

fn a_range_that_cannot_be_read_closes(lab: &Lab<'_>) {
    let (web, path) = (lab.service("web", Tcp).exposed().to(&[&lab.a]), lab.folder.join("web.yaml"));
    save(&path, &web.objects());
    let proxy = start_on_manifests(lab, &path);
    lab.outside.reaches(&web.balancer(), &[&lab.a]);

    save(&path, &web.clone().with(json!({"loadBalancerSourceRanges": ["192.0.2.100"]})).objects());
    proxy.logs("\"192.0.2.100\" is not a CIDR");
    lab.outside.is_dropped(&web.balancer());
    lab.outside.reaches(&web.node_port(&lab.node1), &[&lab.a]);
}

fn a_family_without_ranges_is_open(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let web = restricted(lab, lab.service("web", Tcp).exposed().to(&[&lab.a]), &["203.0.113.0/24"]);

    lab.outside.reaches(&web.balancer().only(V6), &[&lab.a]);
    lab.outside.is_dropped(&web.balancer().only(V4));
}

fn an_open_family_is_reported(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let web = restricted(lab, lab.service("web", Tcp).exposed().to(&[&lab.a]), &["203.0.113.0/24"]);
    assert!(lab.event(&web, "UnrestrictedFamily").contains("no IPv6 range"));
    let (status, text) = crate::node::fairlead(lab, &["status"]);
    assert!(status == 1 && text.contains("WARNINGS") && text.contains("no IPv6 range"), "{text}");
}

fn a_node_that_holds_the_address_may_use_it(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let web = lab.service("web", Tcp).in_families(&[V4]).exposed().to(&[&lab.a]);
    lab.node1.ip(&format!("address add {} dev lo", web.balancer().addresses[0].ip()));

    let web = restricted(lab, web, &["192.0.2.0/28"]);
    lab.node1.reaches(&web.balancer(), &[&lab.a]);
    let web = restricted(lab, web, &["192.0.2.96/28"]);
    lab.node1.is_dropped(&web.balancer());
}

fn without_endpoints_a_stranger_follows_the_mode(lab: &Lab<'_>) {
    let _proxy = lab.start(&[]);
    let web = restricted(lab, lab.service("web", Tcp).exposed(), &["192.0.2.96/28", "2001:db8::100/128"]);

    lab.outside.is_refused(&web.balancer());
    if lab.subject.is_iptables() {
        lab.client.is_refused(&web.balancer())
    } else {
        lab.client.is_dropped(&web.balancer())
    }
}
