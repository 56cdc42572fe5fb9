//! A real etcd and kube-apiserver, in the fabric's namespace.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use futures_util::StreamExt;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::certificates::Authorities;
use crate::host::unique_number;
use crate::{Host, Process, SERVICE_CIDRS, backend, eventually_within, network, program, scratch};

/// The namespace of the scenarios' objects.
pub const NAMESPACE: &str = "lab";
const SERVER: &str = "https://192.0.2.1:6443";
const START_PATIENCE: Duration = Duration::from_secs(90);

/// The fabric, with or without an API server. It outlives labs, and serves one at a time.
pub struct ControlPlane {
    runtime: Runtime,
    api: Option<Api>,
    folder: PathBuf,
    has_kubelets: bool,
    pub authorities: Authorities,
    pub fabric: Host,
}

struct Api {
    client: kube::Client,
    server: parking_lot::Mutex<Option<Process>>,
    etcd: parking_lot::Mutex<Option<Process>>,
}

impl ControlPlane {
    /// For labs whose proxy reads manifests.
    pub fn without_api() -> Self {
        let fabric = network::fabric();
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime
            .worker_threads(1)
            .on_thread_start(fabric.namespace_entry())
            .enable_all()
            .build()
            .expect("a runtime");
        crate::Family::ALL
            .into_iter()
            .for_each(|family| backend::serve(&runtime, &fabric, fabric.name, (fabric.addresses[family], 8080).into()));
        let folder = scratch().join(format!("control-plane-{}", unique_number()));
        fs::create_dir(&folder).expect("a folder for the control plane");
        Self { runtime, api: None, folder, has_kubelets: false, authorities: Authorities::new(), fabric }
    }

    pub fn start() -> Self {
        Self::start_for(false)
    }

    /// Real pods need service accounts, and a way to the API server.
    pub(crate) fn start_for(has_kubelets: bool) -> Self {
        let mut this = Self { has_kubelets, ..Self::without_api() };
        let at = this.folder.display();
        // The proxy has the built-in role that kube-proxy has, and no more.
        let nodes =
            ["node1", "node2"].map(|name| format!("{name},system:node:{name},{name},system:masters\n")).concat();
        fs::write(
            this.folder.join("tokens"),
            format!("admin,admin,1,system:masters\nproxy,system:kube-proxy,2\n{nodes}"),
        )
        .expect("a file");
        this.fabric.sh(&format!("openssl ecparam -name prime256v1 -genkey -noout -out {at}/accounts.key"));
        for user in ["admin", "proxy", "node1", "node2"] {
            let kubeconfig = json!({
                "apiVersion": "v1", "kind": "Config", "current-context": "lab",
                "clusters": [{"name": "lab", "cluster": {"server": SERVER, "certificate-authority": format!("{at}/apiserver.crt")}}],
                "users": [{"name": user, "user": {"token": user}}],
                "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user}}],
            });
            fs::write(this.kubeconfig(user), kubeconfig.to_string()).expect("a file");
        }
        let etcd = this.start_etcd();
        let server = this.start_server();
        let client = eventually_within(START_PATIENCE, "the API server writes its certificate", || {
            let file = kube::config::Kubeconfig::read_from(this.kubeconfig("admin")).expect("the kubeconfig");
            this.runtime.block_on(async {
                let config = kube::Config::from_custom_kubeconfig(file, &Default::default())
                    .await
                    .map_err(|it| it.to_string())?;
                crate::require(config.root_cert.as_ref().is_some_and(|chain| chain.len() == 2), "half of it")?;
                kube::Client::try_from(config).map_err(|error| error.to_string())
            })
        });
        this.api = Some(Api { client, server: Some(server).into(), etcd: Some(etcd).into() });
        this.wait_until_ready();
        this.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}));
        this
    }

    pub fn has_api(&self) -> bool {
        self.api.is_some()
    }

    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        self.folder.join(format!("{user}.kubeconfig"))
    }

    /// The certificate of the API server and its issuer.
    pub fn certificate(&self) -> PathBuf {
        self.folder.join("apiserver.crt")
    }

    /// Kills the API server, runs `work`, and starts it again.
    pub fn during_outage<T>(&self, work: impl FnOnce() -> T) -> T {
        drop(self.api().server.lock().take());
        let result = work();
        *self.api().server.lock() = Some(self.start_server());
        self.wait_until_ready();
        result
    }

    /// Takes a copy of etcd's data, runs `work`, and then goes back to that copy with the API server down.
    pub fn and_then_restore<T>(&self, work: impl FnOnce() -> T) -> T {
        let (at, etcd) = (self.folder.display(), &mut *self.api().etcd.lock());
        let signal = |signal| etcd.as_ref().expect("etcd runs").signal(signal);
        signal(Signal::SIGSTOP);
        self.fabric.sh(&format!("cp -a --sparse=always {at}/etcd {at}/copy"));
        signal(Signal::SIGCONT);
        let result = work();
        self.during_outage(|| {
            drop(etcd.take());
            self.fabric.sh(&format!("rm -r {at}/etcd; mv {at}/copy {at}/etcd"));
            *etcd = Some(self.start_etcd());
        });
        result
    }

    fn start_etcd(&self) -> Process {
        Process::start("etcd", self.fabric.command(program("etcd")).arg("--data-dir").arg(self.folder.join("etcd")))
    }

    /// The real controllers that write EndpointSlices for Services with selectors.
    pub fn start_controllers(&self) -> Process {
        let mut command = self.fabric.command(program("kube-controller-manager"));
        command.args(["--controllers=endpointslice-controller", "--leader-elect=false", "--secure-port=0"]);
        Process::start("controllers", command.arg("--kubeconfig").arg(self.kubeconfig("admin")))
    }

    /// Every controller, and the scheduler.
    pub(crate) fn start_managers(&self) -> [Process; 2] {
        let at = self.folder.display();
        let for_controllers = [
            format!("--root-ca-file={at}/apiserver.crt"),
            format!("--service-account-private-key-file={at}/accounts.key"),
            format!("--flex-volume-plugin-dir={at}/plugins"),
            "--kube-api-qps=200".into(),
        ];
        [("kube-controller-manager", &for_controllers[..]), ("kube-scheduler", &[])].map(|(name, flags)| {
            let mut command = self.fabric.command(program(name));
            command.args(["--leader-elect=false", "--secure-port=0", "--kubeconfig"]).arg(self.kubeconfig("admin"));
            Process::start(name, command.args(flags))
        })
    }

    /// kubectl, as the administrator.
    pub fn kubectl(&self) -> Command {
        let mut command = self.fabric.command(program("kubectl"));
        command.arg("--kubeconfig").arg(self.kubeconfig("admin")).arg("--cache-dir").arg(self.folder.join("kubectl"));
        command
    }

    /// A real token of a service account in kube-system.
    pub fn token(&self, account: &str) -> String {
        let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}});
        let answer =
            self.must("POST", &format!("/api/v1/namespaces/kube-system/serviceaccounts/{account}/token"), &request);
        serde_json::from_str::<Value>(&answer).expect("JSON")["status"]["token"].as_str().expect("a token").into()
    }

    /// Creates or updates an object, and then its status if it has one.
    #[track_caller]
    pub fn apply(&self, object: &Value) {
        let path = path_of(object);
        while let Err(error) = self.write(&path, object) {
            assert!(self.free_leaked_address(&error), "writing {path}: {error}");
        }
        if object.get("status").is_some() {
            self.must("PUT", &format!("{path}/status"), object);
        }
    }

    #[track_caller]
    pub fn delete(&self, object: &Value) {
        self.must("DELETE", &path_of(object), &json!({"gracePeriodSeconds": 0}));
    }

    /// Creates many objects, several at a time.
    pub fn create_all(&self, objects: Vec<Value>) {
        let client = self.api().client.clone();
        let create = move |object: Value| send(client.clone(), "POST", collection_of(&object), object);
        let results = self.runtime.spawn(
            futures_util::stream::iter(objects)
                .map(create)
                .buffer_unordered(16)
                .filter_map(async |it| it.err())
                .collect::<Vec<_>>(),
        );
        let failures = self.runtime.block_on(results).expect("the requests end");
        assert!(failures.is_empty(), "{} objects were refused: {}", failures.len(), failures[0]);
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        serde_json::from_str(&self.must("GET", path, &Value::Null)).expect("JSON")
    }

    #[track_caller]
    pub fn must(&self, method: &'static str, path: &str, body: &Value) -> String {
        self.request(method, path, body).unwrap_or_else(|error| panic!("{method} {path}: {error}"))
    }

    /// Frees what a scenario made, with its addresses and NodePorts.
    pub(crate) fn clear(&self) {
        let namespaced = [
            ("api/v1", "services"),
            ("api/v1", "pods"),
            ("api/v1", "events"),
            ("apis/discovery.k8s.io/v1", "endpointslices"),
        ];
        let namespaced = namespaced.map(|(group, kind)| format!("/{group}/namespaces/{NAMESPACE}/{kind}"));
        let of_nodes = ["/api/v1/nodes", "/api/v1/namespaces/default/events"];
        for path in namespaced.iter().map(String::as_str).chain(of_nodes) {
            self.must("DELETE", path, &json!({"gracePeriodSeconds": 0}));
        }
    }

    fn api(&self) -> &Api {
        self.api.as_ref().expect("this lab has no API server")
    }

    fn request(&self, method: &'static str, path: &str, body: &Value) -> Result<String, String> {
        // The request runs on the runtime's own thread, which is in the fabric's namespace.
        let request = self.runtime.spawn(send(self.api().client.clone(), method, path.to_owned(), body.clone()));
        self.runtime.block_on(request).expect("the request ends")
    }

    fn write(&self, path: &str, object: &Value) -> Result<String, String> {
        let replaced = match object["kind"].as_str() {
            Some("Service") => self.replace_current(path, object),
            _ => self.request("PUT", path, object),
        };
        match replaced {
            Err(error) if error.contains("NotFound") => self.request("POST", &collection_of(object), object),
            other => other,
        }
    }

    /// The server's repair loop works from a cache. It may allocate the cluster IP of a Service that was just deleted,
    /// and then holds it for a minute. Frees the address if `refusal` is about such a one.
    fn free_leaked_address(&self, refusal: &str) -> bool {
        let before = refusal.split_once(": provided IP is already allocated").map(|(before, _)| before);
        let Some((_, address)) = before.and_then(|text| text.rsplit_once(' ')) else { return false };
        let services = self.get("/api/v1/services");
        let mut held = services["items"].as_array().expect("a list").iter().map(|it| &it["spec"]["clusterIPs"]);
        let path = format!("/apis/networking.k8s.io/v1/ipaddresses/{address}");
        !held.any(|ips| ips[0] == address || ips[1] == address) && self.request("DELETE", &path, &Value::Null).is_ok()
    }

    /// Without a version, the server may try an update on its stale cache first. That attempt keeps the NodePorts that
    /// it allocates, and the next one finds them taken.
    fn replace_current(&self, path: &str, object: &Value) -> Result<String, String> {
        let current: Value = serde_json::from_str(&self.request("GET", path, &Value::Null)?).expect("JSON");
        let mut object = object.clone();
        object["metadata"]["resourceVersion"] = current["metadata"]["resourceVersion"].clone();
        self.request("PUT", path, &object)
    }

    fn wait_until_ready(&self) {
        eventually_within(START_PATIENCE, "the API server is ready", || self.request("GET", "/readyz", &Value::Null));
    }

    fn start_server(&self) -> Process {
        let at = self.folder.display();
        let flags = [
            "--etcd-servers=http://127.0.0.1:2379",
            "--advertise-address=192.0.2.1",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=https://lab.invalid",
            &format!("--service-cluster-ip-range={}", SERVICE_CIDRS.join(",")),
            &format!("--cert-dir={at}"),
            &format!("--token-auth-file={at}/tokens"),
            &format!("--service-account-key-file={at}/accounts.key"),
            &format!("--service-account-signing-key-file={at}/accounts.key"),
        ];
        let mut command = self.fabric.command(program("kube-apiserver"));
        if !self.has_kubelets {
            command.args(["--endpoint-reconciler-type=none", "--disable-admission-plugins=ServiceAccount"]);
        }
        Process::start("kube-apiserver", command.args(flags).args(self.authorities.install(&self.folder)))
    }
}

async fn send(client: kube::Client, method: &'static str, path: String, body: Value) -> Result<String, String> {
    let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
    let request =
        http::Request::builder().method(method).uri(path).header("content-type", "application/json").body(body);
    let answer = tokio::time::timeout(START_PATIENCE, client.request_text(request.expect("a request"))).await;
    answer.map_err(|error| error.to_string())?.map_err(|error| error.to_string())
}

fn collection_of(object: &Value) -> String {
    let text = |value: &Value| value.as_str().expect("an object with apiVersion and kind").to_owned();
    let version = text(&object["apiVersion"]);
    let root = if version.contains('/') { "apis" } else { "api" };
    let namespace =
        object["metadata"]["namespace"].as_str().map(|name| format!("namespaces/{name}/")).unwrap_or_default();
    format!("/{root}/{version}/{namespace}{}s", text(&object["kind"]).to_lowercase())
}

fn path_of(object: &Value) -> String {
    format!("{}/{}", collection_of(object), object["metadata"]["name"].as_str().expect("an object with a name"))
}
