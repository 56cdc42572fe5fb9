//! What happens to any cluster, whatever its proxy.

use std::time::Duration;

use lab::{Mode, NAMESPACE, require};

use crate::site::Site;
use crate::traffic::Backends;

pub fn pods_nodes_and_the_api_server_come_and_go(mode: Mode) {
    let mut site = Site::start();
    site.install_chart(mode);
    let workloads = [(NAMESPACE, "deployment/web"), ("kube-system", "deployment/coredns")];
    let settle = |site: &Site| workloads.iter().for_each(|(namespace, name)| site.cluster.rolled_out(namespace, name));

    site.meanwhile(site.traffic(Backends::Move), || {
        for (namespace, name) in workloads {
            site.run(&format!("kubectl -n {namespace} rollout restart {name}"));
        }
        settle(&site);
        site.run(
            "kubectl -n lab create poddisruptionbudget web --selector app=web --min-available 1
             kubectl -n kube-system create poddisruptionbudget dns --selector k8s-app=kube-dns --min-available 1
             kubectl drain node2 --ignore-daemonsets",
        );
        settle(&site);
        assert!(site.cluster.pods(NAMESPACE, "app=web").iter().all(|pod| pod["spec"]["nodeName"] == "node1"));
        site.run("kubectl uncordon node2");
    });
    site.under_traffic(|| {
        *site.step.lock() = "a restart of the API server".into();
        site.cluster.api.during_outage(|| std::thread::sleep(Duration::from_secs(3)));
        site.follows_changes();
        site.nothing_has_restarted();
    });

    let before = site.clients.pop().expect("node2's pod").name;
    site.cluster.reboot_node2();
    site.cluster.eventually("the pod on node2 has started again", || {
        let pod = site.cluster.api.get(&format!("/api/v1/namespaces/{NAMESPACE}/pods/{before}"));
        let status = &pod["status"]["containerStatuses"][0];
        require(status["restartCount"] == 1 && status["ready"] == true, status)
    });
    site.clients.push(site.cluster.enter(NAMESPACE, before));
    site.follows_changes();
    // The pod has a new address, which the controller must pass on.
    let steady = site.application.steady.cluster();
    site.cluster.eventually("node2's pod is an endpoint again", || {
        let slices = site
            .cluster
            .api
            .get("/apis/discovery.k8s.io/v1/endpointslices?labelSelector=kubernetes.io/service-name=steady");
        let is_listed = |family| slices.to_string().contains(&format!("\"{}\"", site.clients[1].addresses[family]));
        require(lab::Family::ALL.into_iter().all(is_listed), "not yet")
    });
    site.follows_changes();
    site.inside().for_each(|client| client.reaches(&steady, &[&site.clients[0], &site.clients[1]]));
    site.under_traffic(|| site.follows_changes());
}
