//! `make cluster`: keeps a cluster running until the file `wanted` leaves the folder that it is given.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use lab::cluster::{Application, Cluster};

fn main() {
    lab::enter();
    let state = PathBuf::from(std::env::args_os().nth(1).expect("scripts/cluster.sh names a folder"));
    let cluster = Cluster::start("");
    cluster.run(
        r#"kubectl -n kube-system patch daemonset kube-proxy -p '{"spec": {"template": {"spec": {"nodeSelector": {"parked": "true"}}}}}'
           helm install fairlead deploy/chart -n kube-system --set existingConfigMap=kube-proxy"#,
    );
    cluster.rolled_out("kube-system", "daemonset/fairlead");
    Application::install(&cluster);

    let save = |name: &str, bytes: &[u8]| fs::write(state.join(name), bytes).expect("the folder is writable");
    save("kubeconfig", cluster.run("kubectl config view --raw --flatten").as_bytes());
    let [node1, node2] = cluster.nodes();
    for (name, host) in
        [("control-plane", &cluster.api.fabric), ("node1", node1), ("node2", node2), ("outside", &cluster.outside)]
    {
        save(&format!("{name}.host"), host.cgroup.as_os_str().as_encoded_bytes());
    }
    save("ready", b"");
    while state.join("wanted").exists() {
        std::thread::sleep(Duration::from_millis(500));
    }
}
