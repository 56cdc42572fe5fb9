//! Reports notices: to the log, to a metric, and as Kubernetes Events.

use std::sync::Arc;
use std::time::Duration;

use model::{Kind, Name, Notice};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;
use tracing::{debug, warn};

use crate::metrics::Metrics;

/// Events past this backlog are dropped. The log and the metric still have them.
const BACKLOG: usize = 1000;
const PAUSE: Duration = Duration::from_millis(200);
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_NOTE_LEN: usize = 1024;

#[derive(Clone)]
pub struct Reporter {
    node: String,
    metrics: Arc<Metrics>,
    events: Option<mpsc::Sender<Value>>,
}

impl Reporter {
    /// Without a client there are no Events.
    pub fn new(node: String, metrics: Arc<Metrics>, client: Option<kube::Client>) -> Self {
        let events = client.map(|client| {
            let (sender, receiver) = mpsc::channel(BACKLOG);
            tokio::spawn(post_all(client, receiver));
            sender
        });
        Self { node, metrics, events }
    }

    /// `kubectl describe` finds an object's Events by its `uid`.
    pub fn report(&self, notice: &Notice, uid: &str) {
        let Notice { kind, object, reason, message } = notice;
        warn!(kind = kind.name(), %object, reason, "{message}");
        self.metrics.notices.get_or_create(&[("reason", reason)]).inc();
        self.queue("Warning", notice, uid, "");
    }

    /// An Event about this Node. Of `Normal` ones each occurrence is kept.
    pub fn announce(&self, is_warning: bool, reason: &'static str, message: String) {
        let notice = Notice { kind: Kind::Node, object: Name::new("", &self.node), reason, message };
        // The kubelet too gives a Node's name as its uid.
        if is_warning {
            self.report(&notice, &self.node);
        } else {
            self.queue("Normal", &notice, &self.node, &jiff::Timestamp::now().to_string());
        }
    }

    /// Gives the Events that wait a moment to be written, before the process ends.
    pub async fn flush(&self) {
        if let Some(events) = &self.events {
            _ = tokio::time::timeout(PAUSE * 10, events.reserve_many(BACKLOG)).await;
            tokio::time::sleep(PAUSE).await;
        }
    }

    fn queue(&self, severity: &str, Notice { kind, object, reason, message }: &Notice, uid: &str, occasion: &str) {
        let Some(events) = &self.events else { return };

        // The same notice gets the same name on every node, so a cluster stores it once.
        let digest = Sha256::digest(format!("{uid} {reason} {message}{occasion}"));
        let suffix: String = digest[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        let name = object.name();
        let api_version = match kind {
            Kind::Service | Kind::Node => "v1",
            Kind::EndpointSlice => "discovery.k8s.io/v1",
            Kind::ServiceCidr => "networking.k8s.io/v1",
        };
        _ = events.try_send(json!({
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": {
                "name": format!("{}.{suffix}", name[..name.floor_char_boundary(200)].trim_end_matches(['-', '.'])),
                "namespace": if object.namespace().is_empty() { "default" } else { object.namespace() },
            },
            "eventTime": format!("{:.6}", jiff::Timestamp::now()),
            "type": severity,
            "action": if *kind == Kind::Node { "StartKubeProxy" } else { "Proxy" },
            "reason": reason,
            "note": message[..message.floor_char_boundary(MAX_NOTE_LEN)],
            "reportingController": "fairlead",
            "reportingInstance": self.node[..self.node.floor_char_boundary(128)],
            "regarding": {
                "apiVersion": api_version, "kind": kind.name(), "namespace": object.namespace(), "name": name, "uid": uid,
            },
        }));
    }
}

async fn post_all(client: kube::Client, mut events: mpsc::Receiver<Value>) {
    while let Some(event) = events.recv().await {
        let namespace = event["metadata"]["namespace"].as_str().unwrap_or_default();
        let post = async {
            let resource = kube::core::Request::new(format!("/apis/events.k8s.io/v1/namespaces/{namespace}/events"));
            let request =
                resource.create(&Default::default(), event.to_string().into()).map_err(kube::Error::BuildRequest)?;
            client.request_text(request).await
        };
        match tokio::time::timeout(TIMEOUT, post).await {
            Ok(Ok(_)) => {}
            Ok(Err(kube::Error::Api(status))) if status.code == 409 => debug!("the Event is already there"),
            Ok(Err(error)) => warn!(error = crate::with_causes(&error), "cannot write an Event"),
            Err(_) => warn!("cannot write an Event: the API server did not answer"),
        }
        tokio::time::sleep(PAUSE).await;
    }
}
