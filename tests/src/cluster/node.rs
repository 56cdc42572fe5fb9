//! A node of the cluster: a lab node with containerd, the CNI plugins and a kubelet.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use super::{DNS_ADDRESS, in_checkout};
use crate::{ControlPlane, Host, Process, Wiring, eventually, network, program, require};

pub(super) struct Node {
    _daemons: [Process; 2],
    pub host: Host,
    /// The fabric's end of its link.
    pub port: String,
}

impl Node {
    /// What a node keeps across a reboot lies in `disk`.
    pub fn boot(api: &ControlPlane, number: u8, disk: &Path) -> Self {
        let name = ["node1", "node2"][usize::from(number) - 1];
        let (host, port) = network::node(&api.fabric, name, number, Wiring::Routed);
        let is_new = !disk.exists();
        furnish(&host, disk);
        let save = |name: &str, text: String| fs::write(disk.join(name), text).expect("a file");
        save("containerd.toml", containerd(disk));
        save("cni/lab.conflist", cni(number));
        save("kubelet.json", kubelet());

        let daemon = |command: &mut Command| {
            let mut process = Process::start(name, command);
            process.log_lines = 8;
            process
        };
        let containerd = daemon(clean(&host).args(["containerd", "--config"]).arg(disk.join("containerd.toml")));
        eventually("containerd listens", || {
            let socket = format!("/proc/{}/root/run/containerd/containerd.sock", host.pid());
            require(Path::new(&socket).exists(), containerd.log())
        });
        if is_new {
            let images = PathBuf::from(std::env::var_os("LAB_IMAGE").expect("make sets LAB_IMAGE")).join("images.tar");
            let output = clean(&host).args(["ctr", "--namespace=k8s.io", "images", "import"]).arg(images).output();
            assert!(output.as_ref().is_ok_and(|it| it.status.success()), "importing the images: {output:?}");
        }
        let [v4, v6] = crate::Family::ALL.map(|family| host.addresses[family]);
        let mut command = clean(&host);
        command.arg(program("kubelet")).arg("--config").arg(disk.join("kubelet.json"));
        command.arg("--kubeconfig").arg(api.kubeconfig(name)).arg(format!("--hostname-override={name}"));
        command
            .args([format!("--node-ip={v4},{v6}"), format!("--node-labels=topology.kubernetes.io/zone=zone{number}")]);
        Self { _daemons: [daemon(&mut command), containerd], host, port }
    }

    /// The first process of a container.
    pub fn pid_of(&self, container: &str) -> Option<u32> {
        let tasks = format!("/proc/{}/root/run/containerd/io.containerd.runtime.v2.task/k8s.io", self.host.pid());
        fs::read_to_string(format!("{tasks}/{container}/init.pid")).ok()?.parse().ok()
    }
}

/// The caller's environment could name a proxy, or the socket of one of the machine's own daemons.
fn clean(host: &Host) -> Command {
    let mut command = host.command("env");
    command.args(["-i", "PATH=/usr/sbin:/usr/bin", "TMPDIR=/run", "XDG_RUNTIME_DIR=/run"]);
    command
}

fn furnish(host: &Host, disk: &Path) {
    for folder in ["lib", "log", "cni"] {
        fs::create_dir_all(disk.join(folder)).expect("a folder");
    }
    host.furnish(&in_checkout(".lab/neighbours"), "nft");
    host.sh(&format!(
        "mount --bind {disk:?}/lib /var/lib; mount --bind {disk:?}/log /var/log
         mkdir -p /usr/lib/modules; touch /run/resolv.conf
         # The kubelet insists on writing these, which are the whole machine's.
         for name in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \\
             kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
             file=$(mktemp -p /run); cat /proc/sys/$name > $file; mount --bind $file /proc/sys/$name
         done
         mount --make-rshared /"
    ));
}

fn containerd(disk: &Path) -> String {
    let (runc, cni) = (program("confined-runc"), disk.join("cni"));
    format!(
        r#"version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "registry.example/pause:1"
        restrict_oom_score_adj = true
        disable_apparmor = true
        cni = {{bin_dir = "/usr/lib/cni", conf_dir = {cni:?}}}
        containerd.runtimes.runc = {{runtime_type = "io.containerd.runc.v2", options = {{BinaryName = {runc:?}}}}}
        "#
    )
}

/// node1 attaches its pods to a bridge, and node2 by a route each.
fn cni(number: u8) -> String {
    let mut main = match number {
        1 => json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true}),
        _ => json!({"type": "ptp"}),
    };
    main["ipam"] = json!({
        "type": "host-local", "dataDir": "/run/cni-addresses",
        "ranges": network::pod_cidrs(number).map(|subnet| json!([{"subnet": subnet}])),
        "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
    });
    let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    json!({"cniVersion": "1.0.0", "name": "lab", "plugins": [main, portmap]}).to_string()
}

fn kubelet() -> String {
    let (_, open_files) = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE).expect("a limit");
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "clusterDNS": [DNS_ADDRESS], "clusterDomain": "cluster.local", "resolvConf": "/run/resolv.conf",
        // Only the lab can reach it.
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        // A node has no cgroup controllers, and can change no setting of the machine's.
        "cgroupDriver": "cgroupfs", "cgroupsPerQOS": false, "enforceNodeAllocatable": [], "failSwapOn": false,
        "featureGates": {"KubeletInUserNamespace": true}, "oomScoreAdj": 0, "maxOpenFiles": open_files,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "imageGCHighThresholdPercent": 100, "evictionHard": {"nodefs.available": "0%"},
        "localStorageCapacityIsolation": false, "nodeStatusUpdateFrequency": "4s",
    })
    .to_string()
}
