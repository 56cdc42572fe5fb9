//! What no proxy can beat: downloading the lists, seeing an event, and translating by one rule.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use lab::{ControlPlane, Family, Lab, Mode, Subject, Wiring};
use tokio::runtime::Runtime;

use crate::cluster::{self, Cluster};
use crate::connects;
use crate::figures::{Measure, Row};

const SLICES: &str = "/apis/discovery.k8s.io/v1/endpointslices";
const SELECTOR: &str = "labelSelector=!service.kubernetes.io/service-proxy-name,!service.kubernetes.io/headless";

/// A client whose thread is in the fabric's namespace.
fn connect(api: &ControlPlane) -> (Runtime, kube::Client) {
    let runtime =
        api.fabric.within(|| tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build());
    let (runtime, file) = (runtime.expect("a runtime"), kube::config::Kubeconfig::read_from(api.kubeconfig("admin")));
    let client = runtime.block_on(async {
        let config = kube::Config::from_custom_kubeconfig(file.expect("the kubeconfig"), &Default::default()).await;
        kube::Client::try_from(config.expect("the kubeconfig")).expect("a client")
    });
    (runtime, client)
}

/// Calls `arrived` for each piece of the answer, and decodes nothing.
async fn get(client: kube::Client, path: String, encoding: &'static str, mut arrived: impl FnMut()) {
    let request = http::Request::get(path).header("accept", "application/vnd.kubernetes.protobuf");
    let request = request.header("accept-encoding", encoding);
    let response = client.send(request.body(Vec::new().into()).expect("a request")).await.expect("an answer");
    assert!(response.status().is_success(), "{}", response.status());
    let mut body = response.into_body();
    while let Some(Ok(_)) = body.frame().await {
        arrived();
    }
}

pub fn measure(Cluster { api, size }: &Cluster, is_thorough: bool) -> Row {
    let mut row = Row::new("floor");
    download(api, &mut row);
    if is_thorough && !size.is_lone() {
        let lab = Lab::new(api, Subject::fairlead(Mode::Nftables), Wiring::Bridge).keeping_objects();
        let (backend, node_port) = (lab.a.addresses[Family::V4], cluster::service(1).node_port_number());
        lab.node1.nft(&format!(
            "table ip floor {{ chain in {{ type nat hook prerouting priority -100
                tcp dport {{ 80, {node_port} }} dnat to {backend}:8080; }}; }}"
        ));
        connects::measure(&lab, *size, &mut row);
    }
    row
}

/// Both lists at once, as protobuf from the server's cache.
fn download(api: &ControlPlane, row: &mut Row) {
    let (runtime, client) = connect(api);
    let once = |encoding| {
        let started = Instant::now();
        let list =
            |path| runtime.spawn(get(client.clone(), format!("{path}?resourceVersion=0&{SELECTOR}"), encoding, || {}));
        ["/api/v1/services", SLICES].map(list).into_iter().for_each(|it| runtime.block_on(it).expect("a list"));
        started.elapsed().as_secs_f64()
    };
    row.put(Measure::Start, ["gzip"; 9].map(once));
    row.put(Measure::PlainDownload, ["identity"; 9].map(once));
}

/// Notes when the events of one slice arrive.
pub struct Watcher {
    arrivals: mpsc::Receiver<Instant>,
    _runtime: Runtime,
}

impl Watcher {
    pub fn start(api: &ControlPlane, slice: &serde_json::Value) -> Self {
        let ((runtime, client), (sender, arrivals)) = (connect(api), mpsc::channel());
        let name = slice["metadata"]["name"].as_str().expect("a name");
        let path = format!("{SLICES}?watch=true&resourceVersion=0&fieldSelector=metadata.name={name}");
        runtime.spawn(get(client, path, "identity", move || _ = sender.send(Instant::now())));
        let watcher = Self { arrivals, _runtime: runtime };
        watcher.first_since(Instant::now() - Duration::from_secs(1));
        watcher
    }

    pub fn first_since(&self, time: Instant) -> Instant {
        let mut arrivals =
            std::iter::repeat_with(|| self.arrivals.recv_timeout(Duration::from_secs(60)).expect("an event"));
        arrivals.find(|arrival| *arrival > time).expect("an event")
    }
}
