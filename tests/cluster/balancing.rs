//! The commands of docs/balancing.md, with real Deployments and the real controllers.

use std::collections::BTreeSet;

use lab::cluster::{pod_spec, workload};
use lab::{Host, Mode, NAMESPACE, Protocol, Target, require};

use crate::site::{IPTABLES, Site};
use crate::traffic::Backends;

impl Site {
    /// Pods, nodes and a client outside, each with a frontend.
    fn ways(&self) -> Vec<(&Host, Target)> {
        let web = &self.application.web;
        let outside = self.cluster.nodes().map(|node| (&self.cluster.outside, web.node_port(node)));
        self.inside().map(|client| (client, web.cluster())).chain(outside).collect()
    }

    /// Who answers so many connections by each way, in each family.
    fn answers(&self, count: usize) -> Vec<String> {
        let ways = self.ways();
        let dialled = ways.iter().flat_map(|(client, target)| target.addresses.iter().map(move |it| (client, *it)));
        let outcomes =
            dialled.flat_map(|(client, address)| (0..count).map(move |_| client.probe_once(address, Protocol::Tcp)));
        outcomes.map(|outcome| outcome.backend().unwrap_or_else(|| panic!("{outcome:?}")).to_owned()).collect()
    }

    fn percent(&self, count: usize, is_counted: impl Fn(&String) -> bool) -> f64 {
        let answers = self.answers(count);
        100.0 * answers.iter().filter(|name| is_counted(name)).count() as f64 / answers.len() as f64
    }

    /// Waits until both nodes' agents say so.
    #[track_caller]
    fn explains(&self, words: &str, is_said: bool) {
        self.cluster.eventually(&format!("both nodes say {words:?}: {is_said}"), || {
            let script = "for pod in $(kubectl -n kube-system get pods -l app.kubernetes.io/name=fairlead -o name); do
                kubectl -n kube-system exec $pod -c fairlead -- fairlead explain lab/web:tcp || true; echo ===; done";
            let text = self.cluster.run(script);
            require(
                text.split("===").filter(|it| it.contains("kernel: agrees") && it.contains(words) == is_said).count()
                    == 2,
                text,
            )
        });
    }
}

pub fn a_canary_and_a_slow_start_run(mode: Mode) {
    let site = Site::start();
    site.install_chart(mode);
    let mut canary = workload("Deployment", "web-canary", pod_spec(8080, &[("SERVES_FOR", 1), ("DRAINS_FOR", 5)]));
    for labels in ["/spec/selector/matchLabels", "/spec/template/metadata/labels"] {
        *canary.pointer_mut(labels).expect("labels") = serde_json::json!({"app": "web", "track": "canary"});
    }
    canary["spec"]["replicas"] = 3.into();
    let is_canary = |name: &String| name.starts_with("web-canary-");
    site.under_traffic(|| {
        site.annotate("fairlead/shares='web-canary-*=5'");
        site.cluster.api.apply(&canary);
        site.cluster.rolled_out(NAMESPACE, "deployment/web-canary");
        ["leads to 5 backends", "(the pods web-canary-* share 5 %)"].iter().for_each(|it| site.explains(it, true));
    });
    // Three pods of five. A point is five standard deviations of these 12,000 connections.
    let found = site.percent(1000, is_canary);
    assert!((4.0..=6.0).contains(&found), "the canary gets {found} %");
    print!("canary {found:.1} %, ");
    site.under_traffic(|| site.annotate("fairlead/shares='web-canary-*=0'"));
    assert_eq!(site.percent(100, is_canary), 0.0);
    site.meanwhile(site.traffic(Backends::Stay), || {
        site.run("kubectl -n lab delete deployment web-canary --cascade=foreground");
        site.annotate("fairlead/shares-");
    });

    site.annotate("fairlead/slow-start=");
    let old = BTreeSet::from_iter(site.answers(20));
    site.run("kubectl -n lab scale deployment web --replicas 3");
    site.explains("slow start", true);
    let early = site.percent(100, |name| !old.contains(name));
    site.cluster.eventually("the new pod is half warm", || {
        let found = site.percent(50, |name| !old.contains(name));
        require(found > 22.0, found)
    });
    site.explains("slow start", false);
    let late = site.percent(100, |name| !old.contains(name));
    assert!(
        early > 0.0 && early < 17.0 && (26.0..41.0).contains(&late),
        "the new pod gets {early} %, and then {late} %"
    );
    print!("slow start {early:.1} and {late:.1} %, ");

    site.under_traffic(|| {
        site.annotate("fairlead/min-nearby-backends=");
        site.manual("serviceDefaults.algorithm=");
        site.cluster.rolled_out("kube-system", "daemonset/fairlead");
        site.explains(if mode == IPTABLES { "gives way to random" } else { "algorithm: least-connections" }, true);
        site.annotate("fairlead/algorithm=source-hash");
    });
    site.explains(if mode == IPTABLES { "UnsupportedByMode" } else { "a table of 4093 rows" }, true);
    // The outside client's two ways lead through different nodes.
    let answers = site.answers(10);
    let (each_way, outside) = (Vec::from_iter(answers.chunks(10).map(BTreeSet::from_iter)), answers.len() / 10 - 4);
    assert_eq!(
        each_way.iter().all(|it| it.len() == 1) && each_way[outside..][..2] == each_way[outside + 2..],
        mode != IPTABLES
    );
}
