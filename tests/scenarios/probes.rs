//! The lab's own probes notice what they are there for, and its set-up can be relied on.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::support::*;

scenarios! {
    wrong_answers_are_not_waited_away: own_feature().in_one_mode(),
    a_leaked_cluster_ip_is_freed_and_a_used_one_is_not: own_feature().in_one_mode(),
}

fn wrong_answers_are_not_waited_away(lab: &Lab<'_>) {
    let [a, a2, b] = [&lab.a, &lab.a2, &lab.b].map(|it| it.addresses[V4]);
    let rules = |rules: &str| {
        let chain = format!("chain c {{ type nat hook prerouting priority dstnat; {rules}; }}");
        lab.node1.nft(&format!("flush ruleset; table ip t {{ {chain}; }}"));
    };
    let fails = |target: &Target, backend: &Host| {
        let failure = catch_unwind(AssertUnwindSafe(|| lab.client.reaches(target, &[backend])));
        *failure.expect_err("a wrong answer has passed").downcast::<String>().unwrap()
    };
    for (address, fault) in [("198.51.100.1", format!("dnat to {b}")), ("198.51.100.2", "drop".into())] {
        rules(&format!("numgen inc mod 100 99 {fault}; dnat to {a}"));
        assert!(fails(&Target::at(address, 8080, Tcp), &lab.a).contains("from then on"));
    }

    rules(&format!("numgen inc mod 100 99 dnat to {a}; drop"));
    let leak = catch_unwind(AssertUnwindSafe(|| lab.client.is_dropped(&Target::at("198.51.100.4", 8080, Tcp))));
    assert!(leak.expect_err("a leak has passed").downcast::<String>().unwrap().contains("from then on"));

    // On the way from a to a2, b is neither the old answer nor the new one.
    let target = Target::at("198.51.100.3", 8080, Tcp);
    rules(&format!("dnat to {a}"));
    lab.client.reaches(&target, &[&lab.a]);
    rules(&format!("numgen inc mod 1000 0 dnat to {b}; dnat to {a2}"));
    assert!(fails(&target, &lab.a2).contains("or still"));
}

fn a_leaked_cluster_ip_is_freed_and_a_used_one_is_not(lab: &Lab<'_>) {
    let web = lab.service("web", Tcp);
    for family in Family::ALL {
        let leaked = json!({
            "apiVersion": "networking.k8s.io/v1", "kind": "IPAddress",
            "metadata": {"name": web.cluster_ips()[family]},
            "spec": {"parentRef": {"group": "", "resource": "services", "namespace": "lab", "name": "gone"}},
        });
        let path = "/apis/networking.k8s.io/v1/ipaddresses";
        // An earlier scenario may have leaked it for real.
        let present = lab.api.get(path)["items"].as_array().unwrap().clone();
        if !present.iter().any(|it| it["metadata"]["name"] == leaked["metadata"]["name"]) {
            lab.api.must("POST", path, &leaked);
        }
    }
    let mut twin = lab.apply(web).object;
    twin["metadata"]["name"] = "twin".into();
    let refusal = catch_unwind(AssertUnwindSafe(|| lab.api.apply(&twin))).expect_err("two Services share an address");
    assert!(refusal.downcast::<String>().unwrap().contains("already allocated"));
}
