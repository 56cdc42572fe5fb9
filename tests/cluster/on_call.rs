//! Breaks the cluster in one way after another. Each time, one command must name the cause and the node.

use lab::cluster::{in_checkout, pod_spec};
use lab::{Family, Host, Mode, NAMESPACE, Protocol, Service, require};
use serde_json::{Value, json};

use crate::site::{IPTABLES, Site};

const SWALLOW: &str = "table inet hole { chain in { type filter hook input priority 0; th dport 8080 drop; }; }";

struct Shift {
    site: Site,
    mode: Mode,
    /// `shop-0` is on node1, and the other two are on node2.
    pods: [Host; 3],
    shop: Service,
}

/// The iptables mode comes by a swap of the image, and the others by the chart.
pub fn one_command_names_each_cause_and_its_node(mode: Mode) {
    let site = Site::start();
    let before = site.plugin("status");
    assert!(before.0 == 3 && before.1.contains("node1 and node2: it runs kube-proxy"), "{before:?}");
    if mode == IPTABLES {
        site.swap_in();
    } else {
        site.install_chart_with(mode, ",probeFromPods=true");
    }
    let pods = [("shop-0", "node1"), ("shop-1", "node2"), ("shop-2", "node2")].map(|(name, node)| {
        site.add_pod(name, node, "shop", pod_spec(8080, &[]));
        site.cluster.enter(NAMESPACE, name)
    });
    let shop = site.add(Service::numbered("shop", 4, Protocol::Tcp).exposed().selecting("shop"), 3);
    let shift = Shift { site, mode, pods, shop };
    shift.a_healthy_service_is_calm();
    shift.faults_of_the_objects();
    shift.faults_of_the_backends();
    shift.faults_of_a_node();
    shift.an_agent_is_cut_off();
    shift.the_other_commands();
}

impl Site {
    /// Returns the exit status, and all that it printed.
    fn plugin(&self, arguments: &str) -> (i32, String) {
        let output = self.cluster.shell(&format!("kubectl fairlead {arguments}")).output().expect("a shell starts");
        (output.status.code().unwrap_or(-1), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
    }

    fn add_pod(&self, name: &str, node: &str, app: &str, mut spec: Value) {
        spec["nodeName"] = node.into();
        spec["containers"][0]["ports"] = json!([{"name": "http", "containerPort": 8080}]);
        let metadata = json!({"name": name, "namespace": NAMESPACE, "labels": {"app": app}});
        self.cluster.api.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}));
    }

    /// Waits until the controller lists this many ready pods, and the agents have them.
    fn add(&self, service: Service, ready: usize) -> Service {
        self.cluster.api.apply(&service.object);
        self.cluster.eventually("the slices are written", || {
            let path = "/apis/discovery.k8s.io/v1/endpointslices?labelSelector=kubernetes.io/service-name=";
            let slices = self.cluster.api.get(&format!("{path}{}", service.name));
            let counts =
                [r#""addressType""#, r#""ready":true"#].map(|it| slices["items"].to_string().matches(it).count());
            require(counts == [2, 2 * ready], slices)
        });
        self.follows_changes();
        service
    }
}

impl Shift {
    /// Runs the command once, and requires these words in its first line.
    #[track_caller]
    fn says(&self, arguments: &str, status: i32, words: &[&str]) -> String {
        let (found, text) = self.site.plugin(&format!("explain --probe -n {NAMESPACE} {arguments}"));
        let verdict = text.lines().next().unwrap_or_default();
        assert!(found == status && words.iter().all(|it| verdict.contains(it)), "{arguments}: status {found}\n{text}");
        if std::env::var_os("LAB_SHOW").is_some() {
            println!("$ kubectl fairlead explain --probe {arguments}\n{text}");
        }
        text
    }

    fn variant(&self, name: &str, number: u16, app: &str, target_port: Value) -> Service {
        let mut service = Service::numbered(name, number, Protocol::Tcp).selecting(app);
        service.object["spec"]["ports"] = json!([{"port": 80, "targetPort": target_port}]);
        service
    }

    fn a_healthy_service_is_calm(&self) {
        let text = self.says("shop", 0, &["lab/shop works"]);
        assert!(
            text.lines().any(|it| ["shop-1", "node2", "zone2", "answered from all 2 nodes"]
                .iter()
                .all(|word| it.contains(word))),
            "{text}"
        );
        let text = self.says(&format!("shop --from {}", self.site.clients[0].name), 0, &["lab/shop"]);
        // kubeadm's pod does not have the node's /run/netns.
        let wanted = if self.mode == IPTABLES {
            ["stood in for the client", "probeFromPods=true"]
        } else {
            ["works from the pod client-", "answered from node1"]
        };
        assert!(wanted.iter().all(|it| text.contains(it)), "{text}");

        self.site.run("kubectl -n lab rollout restart deployment/web");
        std::thread::scope(|scope| {
            let rolling = scope.spawn(|| self.site.cluster.rolled_out(NAMESPACE, "deployment/web"));
            let mut runs = 0;
            while runs < 100 && !rolling.is_finished() {
                self.says("web:tcp", 0, &["lab/web:tcp"]);
                runs += 1;
            }
            assert!(runs >= 3, "{runs}");
        });
    }

    fn faults_of_the_objects(&self) {
        let site = &self.site;
        site.add(self.variant("typo", 5, "shpo", json!(8080)), 0);
        let text = self.says("typo", 1, &["selector app=shpo", "matches no pod", "every node"]);
        assert!(text.contains("the nearest pods have app=shop"), "{text}");

        let mut spec = pod_spec(8080, &[]);
        spec["containers"][0]["readinessProbe"]["tcpSocket"]["port"] = 1.into();
        site.add_pod("sick", "node2", "sick", spec);
        site.cluster.enter(NAMESPACE, "sick");
        site.add(self.variant("sick", 6, "sick", json!(8080)), 0);
        self.says("sick", 1, &["none is ready", "sick on node2 fails its readiness probe"]);

        site.add(self.variant("misnamed", 7, "shop", json!("htpp")), 3);
        let text = self.says("misnamed", 1, &["targetPort \"htpp\"", "names no TCP port", "every node"]);
        assert!(text.contains("the containers declare 8080/TCP (http)"), "{text}");

        site.add_pod("lone", "node2", "lone", pod_spec(8080, &[]));
        site.add(self.variant("lone", 8, "lone", json!("http")).internal_local(), 1);
        self.says("lone", 1, &["node1 drops", "internalTrafficPolicy is Local"]);

        let ranges = json!({"loadBalancerSourceRanges": ["192.0.2.96/28", "2001:db8::100/128"]});
        site.add(Service::numbered("guarded", 9, Protocol::Tcp).exposed().selecting("shop").with(ranges), 3);
        self.says("guarded:tcp --from 192.0.2.100", 0, &["stood in"]);
        self.says(
            "guarded --from 192.0.2.200",
            1,
            &["Each of the 2 nodes drops 192.0.2.200", "outside the source ranges"],
        );
    }

    fn faults_of_the_backends(&self) {
        self.site.add(self.variant("deaf", 10, "shop", json!(9090)), 3);
        let text = self.says("deaf", 1, &["Nothing listens on port 9090/tcp", "shop-0", "on node1", "on node2"]);
        assert!(text.contains("the containers declare 8080/TCP (http)"), "{text}");

        self.pods[2].nft(SWALLOW);
        let text = self.says("shop", 1, &["hang when they go to shop-2", "on node2, where"]);
        assert!(!text.contains("Also:"), "{text}");
        // The README shows this verdict. The pod's address may differ.
        let without_digits = |text: &str| text.replace(|it: char| it.is_ascii_digit(), "");
        let readme = without_digits(&std::fs::read_to_string(in_checkout("README.md")).expect("the README"));
        assert!(text.lines().take(2).all(|line| readme.contains(&without_digits(line))), "{text}");
        self.pods[2].nft("delete table inet hole");
    }

    fn faults_of_a_node(&self) {
        let (cluster, [node1, node2]) = (&self.site.cluster, self.site.cluster.nodes());
        node2.sh("iptables-nft -I FORWARD -d 10.244.2.0/24 -j DROP");
        self.says(
            "shop",
            1,
            &["A firewall on node2", "rule 1 of chain FORWARD in table filter", "-d 10.244.2.0/24 -j DROP"],
        );
        node2.sh("iptables-nft -D FORWARD -d 10.244.2.0/24 -j DROP");

        // The limit is the whole machine's, so the agent's container is shown another.
        let in_agent = |script: &str| {
            node1.sh(&format!("nsenter --target {} --mount --net /bin/sh -ec '{script}'", self.agent_on(node1)))
        };
        let limit = "/proc/sys/net/netfilter/nf_conntrack_max";
        in_agent(&format!("echo 5 > /dev/shm/limit; /bin/mount --bind /dev/shm/limit {limit}"));
        self.says("shop", 1, &["conntrack table of node1 is full"]);
        in_agent("echo 1000000 > /dev/shm/limit");

        node1.ip("route replace unreachable 10.244.2.0/24");
        self.says("shop", 1, &["node1 has no route to", "on node2"]);
        // The default route takes the packets now, and leads nowhere.
        node1.ip("route delete 10.244.2.0/24");
        cluster.api.fabric.ip("route delete 10.244.2.0/24");
        self.says("shop", 1, &["node1 has no route of its own to", "on node2"]);
        [node1, &cluster.api.fabric].iter().for_each(|host| host.ip("route add 10.244.2.0/24 via 192.0.2.12"));

        node1.sysctl("bridge/bridge-nf-call-iptables", "0");
        self.says("shop", 1, &["br_netfilter is off on node1", "shop-0"]);
        node1.sysctl("bridge/bridge-nf-call-iptables", "1");
        self.says("shop", 0, &["works"]);
    }

    /// Its process id.
    fn agent_on(&self, node: &Host) -> u32 {
        let pods = self.site.cluster.pods("kube-system", "k8s-app=kube-proxy");
        self.site
            .cluster
            .pid_of(pods.iter().find(|pod| pod["spec"]["nodeName"] == node.name).expect("an agent"))
            .expect("it runs")
    }

    /// Its packets vanish, so for a while it does not know. The kubelet keeps its connection.
    fn an_agent_is_cut_off(&self) {
        let node2 = self.site.cluster.nodes()[1];
        let sockets = node2.sh("ss -Htnp dport = 6443");
        let ports = sockets.lines().filter(|it| it.contains(&format!("pid={},", self.agent_on(node2))));
        let ports = Vec::from_iter(ports.filter_map(|it| it.split_whitespace().nth(3)?.rsplit(':').next()));
        assert!(!ports.is_empty(), "{sockets}");
        node2.nft(&format!(
            "table inet cut {{ chain in {{ type filter hook input priority 0
                tcp sport 6443 tcp dport {{ {} }} drop; tcp sport 6443 tcp flags & syn == syn drop; }}; }}",
            ports.join(", ")
        ));
        self.site.run("kubectl -n lab delete pod shop-0");
        self.site.follows_changes_on(&[0]);
        let gone = self.pods[0].addresses[Family::V4];
        let text =
            self.says("shop", 1, &["The agent on node2", "are stale", &format!("still has the endpoint {gone}:8080")]);
        assert!(!text.contains("The agent on node1"), "{text}");
        node2.nft("delete table inet cut");
        self.site.follows_changes();
        self.site.clients[1]
            .forgets(&self.shop.cluster())
            .reaches(&self.shop.cluster(), &[&self.pods[1], &self.pods[2]]);
    }

    fn the_other_commands(&self) {
        let _stream = lab::Stream::open(&self.site.clients[0], self.shop.cluster().addresses[0]);
        let commands: [(_, &[&str]); _] = [
            ("status", &["all 2 nodes", "current"]),
            ("doctor -l kubernetes.io/hostname=node1", &["ok", "node1", "conntrack"]),
            ("history -n lab shop", &["shop-0", "went"]),
            ("top lab/shop", &["shop-1", "node2", "zone2"]),
            ("report lab/shop --file report.tar.gz", &["Wrote report.tar.gz, for 2 nodes"]),
        ];
        for (arguments, words) in commands {
            let (status, text) = self.site.plugin(arguments);
            assert!(
                status == 0 && text.lines().any(|line| words.iter().all(|it| line.contains(it))),
                "{arguments}: {status}\n{text}"
            );
            if std::env::var_os("LAB_SHOW").is_some() {
                println!("$ kubectl fairlead {arguments}\n{text}");
            }
        }
        let typo = self.site.plugin("top lab/shpo");
        assert!(typo.0 == 1 && typo.1.contains("no such Service"), "{typo:?}");
        let packed = self.site.run("tar -xzOf report.tar.gz");
        assert!(packed.contains("the rules are in place") && !packed.contains("Not available"), "{packed}");
    }
}
