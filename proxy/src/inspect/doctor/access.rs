//! Whether the API server answers, and grants what the agent needs.

use std::sync::Arc;
use std::time::Duration;

use model::Kind;
use serde_json::{Value, json};

use super::Finding;
use crate::config::{Config, Source};
use crate::metrics::Metrics;
use crate::source::{api, client};

const PATIENCE: Duration = Duration::from_secs(5);
const REACH: &str =
    "check the address and the credentials. It must be the server's own, not a cluster IP, which needs Fairlead";
const GRANT: &str = "bind the account to the ClusterRole system:node-proxier, or to the chart's";

pub async fn check(config: &Config) -> Vec<Finding> {
    let Source::Api { kubeconfig, master, .. } = &config.source else {
        return vec![Finding::ok("API server", "not used, as the objects come from manifests")];
    };
    let client =
        match client::connect(kubeconfig.as_deref(), master.as_ref(), Arc::new(Metrics::new(config.mode))).await {
            Ok(client) => client,
            Err(error @ client::Error::InCluster(_)) => {
                return vec![Finding::warning("API server", "not tried", error.to_string())];
            }
            Err(error) => return vec![Finding::problem("API server", "not tried", error.to_string())],
        };
    let reads = Kind::ALL
        .into_iter()
        .flat_map(|kind| ["list", "watch"].map(|verb| (verb, api::resource(kind), kind != Kind::ServiceCidr)));
    let (mut needed, mut useful) = (Vec::new(), Vec::new());
    for (verb, (group, resource), is_needed) in reads.chain([("create", ("events.k8s.io", "events"), false)]) {
        match is_allowed(&client, json!({"verb": verb, "group": group, "resource": resource})).await {
            Ok(true) => {}
            Ok(false) => if is_needed { &mut needed } else { &mut useful }.push(format!("{verb} {resource}")),
            Err(error) => return vec![Finding::problem("API server", error, REACH)],
        }
    }
    let denied = format!("the account may not {}", [&needed[..], &useful].concat().join(", "));
    let rights = match (needed.is_empty(), useful.is_empty()) {
        (true, true) => Finding::ok("RBAC", "the account has every right that the agent uses"),
        (true, false) => Finding::warning("RBAC", denied, GRANT),
        (false, _) => Finding::problem("RBAC", denied, GRANT),
    };
    vec![Finding::ok("API server", "it answers"), rights]
}

async fn is_allowed(client: &kube::Client, attributes: Value) -> Result<bool, String> {
    let review = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "spec": {"resourceAttributes": attributes}});
    let resource = kube::core::Request::new("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews");
    let request = resource.create(&Default::default(), review.to_string().into()).map_err(|error| error.to_string())?;
    let answer = tokio::time::timeout(PATIENCE, client.request::<Value>(request)).await;
    let answer =
        answer.map_err(|_| format!("no answer within {PATIENCE:?}"))?.map_err(|error| crate::with_causes(&error))?;
    Ok(answer["status"]["allowed"] == true)
}
