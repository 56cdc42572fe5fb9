//! An API server that fails in each of the ways that real ones do.

use std::time::Duration;

use crate::front::{Fault, Front};
use crate::node::*;
use crate::support::*;

scenarios! {
    deletions_missed_before_a_410_are_applied: own_feature().except(has_edge, SAME_WITH_EDGE),
    nothing_is_pruned_until_every_kind_is_listed:
        own_feature().not_relayed("a relay's listeners end with its process").except(has_edge, SAME_WITH_EDGE),
    a_429_is_waited_out: own_feature().in_one_mode(),
    broken_watches_resume_and_leak_nothing: own_feature().in_one_mode(),
    after_an_outage_the_watch_goes_first_and_one_list_follows: own_feature().in_one_mode(),
    a_start_takes_one_connection_and_compressed_lists: own_feature().in_one_mode(),
    a_silent_connection_is_noticed: own_feature().in_one_mode(),
    a_list_that_never_ends_is_begun_again: own_feature().in_one_mode(),
    a_rotated_token_is_read_again: own_feature().in_one_mode(),
    an_object_that_does_not_decode_stalls_no_other: own_feature().in_one_mode(),
}

const STALE: &str = "fairlead_watch_stale_seconds";

fn is_current(proxy: &Proxy<'_>, limit: u64) {
    eventually_within(Duration::from_secs(limit), "every watch is current", || {
        let stale = proxy.metrics().sum(STALE);
        require(stale == 0.0, stale)
    });
}

fn deletions_missed_before_a_410_are_applied(lab: &Lab<'_>) {
    let [kept, moved, gone] =
        ["kept", "moved", "gone"].map(|name| lab.apply(lab.service(name, Tcp).exposed().to(&[&lab.a])));
    let front = Front::start(lab);
    let proxy = front.spawn(lab).synced(&Family::ALL);
    Traffic::survives(&lab.client, &kept.cluster(), &[&lab.a], || {
        front.fail("/", Fault::Status(503, ""));
        front.cut();
        proxy.counts(STALE, 0.001);
        gone.objects().iter().for_each(|object| lab.api.delete(object));
        lab.apply_endpoints(moved.clone().to(&[&lab.b]));
        // A server that has restarted no longer has the events since the proxy's version.
        lab.api.during_outage(|| {});
        front.mend();
        is_current(&proxy, 40);
        lab.client.reaches(&gone.external(), &[lab.elsewhere]);
        lab.client.reaches(&moved.cluster(), &[&lab.b]);
    });
    let lists = front.requests("services", false);
    assert!(
        lists.len() > 1
            && lists
                .iter()
                .all(|line| line.contains("resourceVersionMatch=NotOlderThan") || line.contains("resourceVersion=0")),
        "{lists:#?}"
    );
}

fn nothing_is_pruned_until_every_kind_is_listed(lab: &Lab<'_>) {
    let [web, dns] = [Tcp, Udp].map(|it| lab.apply(lab.service(it.name(), it).to(&[&lab.a, &lab.b])));
    let front = Front::start(lab);
    drop(front.spawn(lab).synced(&Family::ALL));
    let flow = PinnedUdp::open(&lab.client, &dns.cluster());
    flow.sees("an answer", |it| it.backend().is_some());
    let flows = flow_ids(&lab.node1, &dns.cluster());
    Traffic::survives(&lab.client, &web.cluster(), &[&lab.a, &lab.b], || {
        for (path, fault) in
            [("/services?", Fault::Stall), ("/endpointslices?", Fault::Stall), ("/", Fault::Status(403, ""))]
        {
            front.fail(path, fault);
            let proxy = front.spawn(lab);
            holds_for(Duration::from_millis(700), "the proxy waits", || {
                require(!proxy.log().contains("in place"), proxy.log())
            });
            lab.node1.gets_status(localhost(10256), "/readyz", 503);
            front.mend();
            front.cut();
            lab.node1.gets_status(localhost(10256), "/readyz", 200);
        }
    });
    assert_eq!(flow_ids(&lab.node1, &dns.cluster()), flows);
}

fn a_429_is_waited_out(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    let front = Front::start(lab);
    front.fail("/services?", Fault::Status(429, "Retry-After: 4\r\n"));
    let proxy = front.spawn(lab);
    proxy.logs("answered 429");
    front.mend();
    holds_for(Duration::from_secs(1), "no second request", || {
        require(front.requests("services", false).len() == 1, "one came")
    });
    lab.client.reaches(&web.cluster(), &[&lab.a]);
}

fn broken_watches_resume_and_leak_nothing(lab: &Lab<'_>) {
    let front = Front::start(lab);
    let proxy = front.spawn(lab).synced(&Family::ALL);
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", proxy.pid())).unwrap().count();
    is_current(&proxy, 20);
    let before = descriptors();
    let mut web = lab.apply(lab.service("web", Tcp));
    for backend in [&lab.a, &lab.b, &lab.a2, &lab.b2] {
        front.cut();
        web = lab.apply_endpoints(web.to(&[backend]));
        lab.client.reaches(&web.cluster(), &[backend]);
        is_current(&proxy, 20);
    }
    eventually("no socket is left over", || require(descriptors() <= before, (descriptors(), before)));
    assert!(front.requests("endpointslices", true).len() >= 5);
    let lists = front.requests("endpointslices", false);
    assert!(lists.len() == 1 && lists[0].contains("resourceVersion=0"), "{lists:?}");
}

fn after_an_outage_the_watch_goes_first_and_one_list_follows(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    // Their list is spread over six seconds.
    lab.api.create_all((0..600).flat_map(|it| web.clone().to(&[]).slices_named(&it.to_string()).pop()).collect());
    let front = Front::start(lab);
    let proxy = front.spawn(lab).synced(&Family::ALL);
    front.fail("/", Fault::Status(503, ""));
    front.cut();
    let web = lab.apply_endpoints(web.to(&[&lab.b]));
    let lists = || front.requests("endpointslices", false).len();
    holds_for(Duration::from_secs(5), "no list", || require(lists() == 1, lists()));
    front.mend();
    eventually_within(Duration::from_secs(40), "a list as a precaution", || require(lists() == 2, lists()));
    lab.client.reaches(&web.cluster(), &[&lab.b]);
    is_current(&proxy, 20);
    holds_for(Duration::from_secs(1), "no further list", || require(lists() == 2, lists()));
    // Only one that is due at once has no watch before it.
    let seconds = |line: &String| line.split(['=', '&']).skip_while(|it| *it != "timeoutSeconds").nth(1)?.parse().ok();
    let watches: Vec<u32> = front.requests("endpointslices", true).iter().filter_map(seconds).collect();
    assert!(matches!(watches[..], [180..300, 180..300] | [180..300, 1..=6, 180..300]), "{watches:?}");
}

fn a_start_takes_one_connection_and_compressed_lists(lab: &Lab<'_>) {
    let mut web = lab.service("web", Tcp).to(&[&lab.a]);
    web.object["metadata"]["annotations"] = json!({"note": "the same again ".repeat(15_000)});
    let web = lab.apply(web);
    let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(lab.api.kubeconfig("proxy")).unwrap()).unwrap();
    for (is_disabled, expected) in [(false, 0..100_000), (true, 225_000..u64::MAX)] {
        kubeconfig["clusters"][0]["cluster"]["disable-compression"] = is_disabled.into();
        let path = lab.folder.join("kubeconfig");
        std::fs::write(&path, kubeconfig.to_string()).unwrap();
        lab.node1.nft(
            "table ip tally\ndelete table ip tally\ntable ip tally { chain in { type filter hook input priority 0
                tcp sport 6443 tcp flags syn counter; tcp sport 6443 counter; }; }",
        );
        let mut command = lab.subject.command(&lab.node1);
        let _proxy = Proxy::spawn(&lab.node1, command.arg("--kubeconfig").arg(&path)).synced(&Family::ALL);
        lab.node1.reaches(&web.cluster(), &[&lab.a]);
        let listing = lab.node1.sh("nft list table ip tally | grep -o 'packets.*'");
        let counts: Vec<u64> = listing.split_whitespace().filter_map(|word| word.parse().ok()).collect();
        assert!(counts[0] == 1 && expected.contains(&counts[3]), "{listing}");
    }
}

fn a_silent_connection_is_noticed(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    let proxy = lab.start(&[]);
    let sockets = lab.node1.sh("ss -Htn state established dport = 6443");
    let ports: Vec<_> = sockets.lines().filter_map(|line| line.split_whitespace().nth(2)?.rsplit(':').next()).collect();
    lab.node1.nft(&format!(
        "table ip hole {{ chain in {{ type filter hook input priority 0; tcp dport {{ {} }} drop; }}; }}",
        ports.join(",")
    ));
    let web = lab.apply_endpoints(web.to(&[&lab.b]));
    lab.client.reaches(&web.cluster(), &[&lab.a]);
    eventually_within(Duration::from_secs(30), "the silence is noticed", || {
        require(proxy.log().contains("cannot follow"), "no line")
    });
    lab.client.reaches(&web.cluster(), &[&lab.b]);
}

fn a_list_that_never_ends_is_begun_again(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    let front = Front::start(lab);
    // The limit on a list that keeps sending is five minutes.
    front.fail("/endpointslices?", if crate::endurance::is_soak() { Fault::Trickle } else { Fault::Stall });
    let proxy = front.spawn(lab);
    eventually("the list is asked for", || require(!front.requests("endpointslices", false).is_empty(), "not yet"));
    front.mend();
    proxy.counts(&format!("{STALE}{{kind=\"EndpointSlice\"}}"), 1.0);
    is_current(&proxy, 330);
    lab.client.reaches(&web.cluster(), &[&lab.a]);
}

fn a_rotated_token_is_read_again(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).to(&[&lab.a]));
    let (token, kubeconfig) = (lab.folder.join("token"), lab.folder.join("kubeconfig"));
    let mut settings: Value = serde_json::from_slice(&std::fs::read(lab.api.kubeconfig("proxy")).unwrap()).unwrap();
    settings["users"][0]["user"] = json!({"tokenFile": token});
    std::fs::write(&token, "expired").and_then(|()| std::fs::write(&kubeconfig, settings.to_string())).unwrap();
    let proxy = lab.spawn(&lab.node1, &["--kubeconfig", kubeconfig.to_str().unwrap()]);
    proxy.logs("answered 401");
    std::fs::write(&token, "proxy").unwrap();
    is_current(&proxy, 20);
    lab.client.reaches(&web.cluster(), &[&lab.a]);
}

fn an_object_that_does_not_decode_stalls_no_other(lab: &Lab<'_>) {
    let [bad, good] = ["bad", "good"].map(|name| lab.apply(lab.service(name, Tcp).to(&[&lab.a])));
    let mut list = lab.api.get("/api/v1/namespaces/lab/services");
    list["items"][0]["spec"]["ports"][0]["port"] = json!("eighty\n\u{1b}[2Jforged");
    let front = Front::start(lab);
    front.fail("/services?&labelSelector", Fault::Json(list.to_string()));
    let proxy = front.spawn(lab).synced(&Family::ALL);
    lab.client.reaches(&good.cluster(), &[&lab.a]);
    assert!(lab.event(&bad, "InvalidObject").contains("cannot be decoded"));
    let (status, text) = fairlead(lab, &["status"]);
    assert!(status == 1 && text.contains("Service lab/bad"), "{text}");
    assert!(
        !(proxy.log() + &text).contains('\u{1b}') && proxy.log().lines().all(|line| line.starts_with("20")),
        "{}",
        proxy.log()
    );
}
