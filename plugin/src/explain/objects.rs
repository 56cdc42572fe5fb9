//! The Service, its pods and their NetworkPolicies, which an agent may not read, and what is wrong with them.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{ContainerPort, Pod, Service, ServicePort, ServiceSpec};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use reports::explain::{Cause, Verdict};
use reports::table::{counted, some_of};
use reports::target::Target;

use super::{Replies, reports};
use crate::kubectl::{self, Kubectl};

const OTHER_PROXY: &str = "service.kubernetes.io/service-proxy-name";

type Labels = BTreeMap<String, String>;
/// With the nodes that it is about.
pub type Fault = (Verdict, Vec<String>);

#[derive(Default)]
pub struct Objects {
    pub namespace: String,
    pub name: String,
    service: Option<Service>,
    /// Those that the selector matches, or if it matches none, all of the namespace. `None` if they cannot be read.
    pods: Option<Vec<Pod>>,
    policies: Vec<NetworkPolicy>,
}

fn pairs(labels: &Labels) -> String {
    Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}"))).join(",")
}

fn label<'a>(pod: &'a Pod, key: &str) -> Option<&'a String> {
    pod.metadata.labels.as_ref()?.get(key)
}

fn node_of(pod: &Pod) -> Option<String> {
    pod.spec.as_ref()?.node_name.clone()
}

fn container_ports(pod: &Pod) -> impl Iterator<Item = &ContainerPort> {
    // A sidecar is an init container.
    let containers = pod.spec.iter().flat_map(|it| it.containers.iter().chain(it.init_containers.iter().flatten()));
    containers.flat_map(|it| it.ports.iter().flatten())
}

fn protocol(given: &Option<String>) -> &str {
    given.as_deref().unwrap_or("TCP")
}

fn selects(selector: &LabelSelector, pod: &Pod) -> bool {
    selector.match_labels.iter().flatten().all(|(key, value)| label(pod, key) == Some(value))
        && selector.match_expressions.iter().flatten().all(|it| {
            let (value, values) = (label(pod, &it.key), it.values.as_deref().unwrap_or_default());
            match &*it.operator {
                "In" => value.is_some_and(|it| values.contains(it)),
                "NotIn" => value.is_none_or(|it| !values.contains(it)),
                "Exists" => value.is_some(),
                _ => value.is_none(),
            }
        })
}

impl Objects {
    /// `None` if the target is no Service's, or the Service cannot be read.
    pub async fn read(kubectl: &Kubectl, target: &Target, replies: &Replies, notes: &mut Vec<String>) -> Option<Self> {
        let (namespace, name) = match target {
            Target::Service { namespace, name, .. } => (&**namespace, &**name),
            Target::Address { .. } => {
                reports(replies).find_map(|(_, it)| it.frontends.first())?.entry.service.split_once('/')?
            }
        };
        let mut note = |what: &str, error: kubectl::Error| {
            notes.push(format!("{what} could not be read, and so were not checked: {error}"))
        };
        let service =
            kubectl.get("service", namespace, name).await.map_err(|it| note("The Service and its pods", it)).ok()?;
        let mut objects = Self { namespace: namespace.into(), name: name.into(), service, ..Self::default() };
        let Some(selector) = objects.selector().map(|it| format!("--selector={}", pairs(it))) else {
            return Some(objects);
        };
        let live = ["--namespace", namespace, "--field-selector=status.phase!=Succeeded,status.phase!=Failed"];
        let pods = async {
            let pods = kubectl.list("pods", &[&live[..], &[&selector]].concat()).await?;
            if pods.is_empty() { kubectl.list("pods", &live).await } else { Ok(pods) }
        };
        let (pods, policies) = tokio::join!(pods, kubectl.list("networkpolicies", &live[..2]));
        objects.pods = pods.map_err(|it| note("Pods", it)).ok();
        objects.policies = policies.map_err(|it| note("NetworkPolicies", it)).unwrap_or_default();
        Some(objects)
    }

    pub fn of_service(service: Option<Service>) -> Self {
        Self { service, ..Self::default() }
    }

    pub fn spec(&self) -> Option<&ServiceSpec> {
        self.service.as_ref()?.spec.as_ref()
    }

    fn selector(&self) -> Option<&Labels> {
        self.spec()?.selector.as_ref().filter(|it| !it.is_empty())
    }

    fn selected(&self) -> Vec<&Pod> {
        let matches =
            |pod: &&Pod| self.selector().is_some_and(|it| it.iter().all(|(key, value)| label(pod, key) == Some(value)));
        self.pods.iter().flatten().filter(matches).collect()
    }

    /// Why no Service proxy of this kind serves it, if none does.
    pub fn why_not_proxied(&self) -> Option<(String, &'static str)> {
        let Some((service, spec)) = self.service.as_ref().zip(self.spec()) else {
            return Some(("does not exist".into(), "Check its name, and give its namespace with -n"));
        };
        if let Some(proxy) = service.metadata.labels.as_ref().and_then(|it| it.get(OTHER_PROXY)) {
            return Some((
                format!("is left to the proxy {proxy:?}"),
                "Ask that proxy, or remove the label service-proxy-name",
            ));
        }
        let kind = match () {
            () if spec.type_.as_deref() == Some("ExternalName") => "an ExternalName",
            () if spec.cluster_ip.as_deref() == Some("None") => "headless",
            () => return None,
        };
        Some((
            format!("is {kind}, so no Service proxy carries its connections"),
            "Check what DNS answers for its name, and dial that",
        ))
    }

    /// Those that limit who may connect to this pod.
    pub fn policies_isolating(&self, pod: &str) -> Vec<&str> {
        let Some(pod) = self.pods.iter().flatten().find(|it| it.metadata.name.as_deref() == Some(pod)) else {
            return Vec::new();
        };
        let specs = self.policies.iter().filter_map(|it| Some((it.metadata.name.as_deref()?, it.spec.as_ref()?)));
        let for_ingress =
            specs.filter(|(_, it)| it.policy_types.as_ref().is_none_or(|all| all.iter().any(|it| it == "Ingress")));
        let applying =
            Vec::from_iter(for_ingress.filter(|(_, spec)| spec.pod_selector.iter().all(|it| selects(it, pod))));
        // Policies add up, so one open rule opens the pod.
        let mut rules = applying.iter().flat_map(|(_, spec)| spec.ingress.iter().flatten());
        let is_open =
            rules.any(|it| it.from.as_ref().is_none_or(Vec::is_empty) && it.ports.as_ref().is_none_or(Vec::is_empty));
        applying.into_iter().filter(|_| !is_open).map(|(name, _)| name).collect()
    }

    /// As `8080/TCP (http)`.
    pub fn declared_ports(&self) -> BTreeSet<String> {
        let title = |it: &ContainerPort| {
            format!(
                "{}/{}{}",
                it.container_port,
                protocol(&it.protocol),
                it.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default()
            )
        };
        self.selected().into_iter().flat_map(container_ports).map(title).collect()
    }

    /// The objects explain an agent's finding. They change while they are read, so alone they prove no fault.
    pub fn faults(&self, target: &Target, replies: &Replies) -> Vec<Fault> {
        let service = format!("{}/{}", self.namespace, self.name);
        if let Some((reason, advice)) = self.why_not_proxied() {
            return vec![(
                Verdict::new(Cause::NoSuchService, format!("The Service {service} {reason}"), advice),
                Vec::new(),
            )];
        }
        let found =
            |causes: &[Cause]| reports(replies).flat_map(|(_, it)| &it.faults).any(|it| causes.contains(&it.cause));
        if !found(&[Cause::NoEndpoints, Cause::PodsNotReady, Cause::NoSuchPortName]) {
            return Vec::new();
        }
        let (Some(selector), pods) = (self.selector(), self.selected()) else {
            let advice =
                "Give it a selector, or keep an EndpointSlice for it with the label kubernetes.io/service-name";
            let verdict = Verdict::new(
                Cause::NoPodSelected,
                format!("{service} has no selector, and nobody has given it endpoints"),
                advice,
            );
            let has_none = reports(replies).all(|(_, it)| it.endpoints.is_empty());
            return Vec::from_iter(has_none.then_some((verdict, Vec::new())));
        };
        match &self.pods {
            None => Vec::new(),
            Some(all) if pods.is_empty() => vec![(self.no_pod(&service, selector, all), Vec::new())],
            Some(_) => {
                let wanted = if let Target::Service { port: Some(port), .. } = target { Some(port) } else { None };
                let is_wanted = |it: &&ServicePort| {
                    wanted.is_none_or(|port| it.name.as_ref() == Some(port) || it.port.to_string() == *port)
                };
                let ports = self.spec().and_then(|it| it.ports.as_ref()).into_iter().flatten().filter(is_wanted);
                let unnamed = ports
                    .filter(|_| found(&[Cause::NoSuchPortName]))
                    .filter_map(|port| self.no_port(&service, port, &pods));
                unnamed.chain(not_ready(&service, &pods)).collect()
            }
        }
    }

    fn no_pod(&self, service: &str, selector: &Labels, pods: &[Pod]) -> Verdict {
        let shared = |pod: &Pod| {
            Labels::from_iter(selector.keys().filter_map(|key| Some((key.clone(), label(pod, key)?.clone()))))
        };
        let mut near = Vec::from_iter(BTreeSet::from_iter(pods.iter().map(shared).filter(|it| !it.is_empty())));
        let (wanted, likeness) = (pairs(selector), |it: &Labels| strsim::jaro_winkler(&pairs(it), &pairs(selector)));
        near.sort_by(|left, right| likeness(right).total_cmp(&likeness(left)));
        let advice = match near.first() {
            Some(labels) => {
                format!("Correct the selector or the pods' labels; the nearest pods have {}", pairs(labels))
            }
            None => "Start the workload, or correct the selector; no pod there has any of those labels".into(),
        };
        let summary = format!(
            "The selector {wanted} of {service} matches no pod in the namespace {}, so every node refuses its connections",
            self.namespace
        );
        Verdict::new(Cause::NoPodSelected, summary, advice)
    }

    fn no_port(&self, service: &str, port: &ServicePort, pods: &[&Pod]) -> Option<Fault> {
        let Some(IntOrString::String(name)) = &port.target_port else { return None };
        let is_it =
            |it: &ContainerPort| it.name.as_ref() == Some(name) && protocol(&it.protocol) == protocol(&port.protocol);
        let summary = format!(
            "The targetPort {name:?} of {service} names no {} port of its pods' containers, so every node refuses its connections",
            protocol(&port.protocol)
        );
        let advice = format!(
            "Correct targetPort, or name the container's port so; the containers declare {}",
            some_of(self.declared_ports())
        );
        (!pods.iter().any(|pod| container_ports(pod).any(is_it)))
            .then(|| (Verdict::new(Cause::NoSuchPortName, summary, advice), Vec::new()))
    }
}

fn not_ready(service: &str, pods: &[&Pod]) -> Option<Fault> {
    let why = |pod: &&Pod| {
        let status = pod.status.as_ref()?;
        let condition = |kind: &str| status.conditions.iter().flatten().find(|it| it.type_ == kind);
        let containers = || status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
        let waiting = containers().find_map(|it| it.state.as_ref()?.waiting.as_ref()?.reason.clone());
        let reason = match waiting {
            _ if pod.metadata.deletion_timestamp.is_some() => "is terminating".into(),
            _ if condition("Ready").is_some_and(|it| it.status == "True") => return None,
            _ if node_of(pod).is_none() => "is not scheduled".into(),
            Some(reason) => format!("is in {reason}"),
            None if containers().any(|it| !it.ready) => "fails its readiness probe".into(),
            None => "is not ready".to_owned(),
        };
        let place = node_of(pod).map(|node| format!(" on {node}")).unwrap_or_default();
        Some(format!("{}{place} {reason}", pod.metadata.name.as_ref()?))
    };
    let reasons = pods.iter().map(why).collect::<Option<Vec<_>>>()?;
    let summary = format!("{service} has {}, and none is ready: {}", counted(pods.len(), "pod"), some_of(reasons));
    let nodes = Vec::from_iter(BTreeSet::from_iter(pods.iter().filter_map(|pod| node_of(pod))));
    Some((Verdict::new(Cause::PodsNotReady, summary, "Find out why with kubectl describe pod and kubectl logs"), nodes))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn a_policy_isolates_the_pods_that_it_selects_unless_it_admits_all() {
        let isolates = |spec: Value| {
            let pod = from_value(json!({"metadata": {"name": "web", "labels": {"app": "web"}}})).unwrap();
            let policy = from_value(json!({"metadata": {"name": "guard"}, "spec": spec})).unwrap();
            let objects = Objects { pods: Some(vec![pod]), policies: vec![policy], ..Objects::default() };
            objects.policies_isolating("web") == ["guard"]
        };
        let by = |operator| json!({"podSelector": {"matchExpressions": [{"key": "app", "operator": operator, "values": ["web"]}]}});
        assert!(isolates(json!({"podSelector": {}})) && isolates(by("In")) && isolates(by("Exists")));
        assert!(isolates(json!({"podSelector": {}, "ingress": [{"ports": [{"port": 1}]}]})));
        assert!(!isolates(by("NotIn")) && !isolates(by("DoesNotExist")));
        assert!(!isolates(json!({"podSelector": {"matchLabels": {"app": "other"}}})));
        assert!(!isolates(json!({"podSelector": {}, "ingress": [{}]})));
        assert!(!isolates(json!({"podSelector": {}, "policyTypes": ["Egress"]})));
    }
}
