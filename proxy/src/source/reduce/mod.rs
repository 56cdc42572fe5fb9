//! Reduces API objects to the model's: applies the API's defaults, and leaves out what no packet could notice.

mod annotations;
mod flaws;
mod recent;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use ipnet::IpNet;
use model::objects::{Content, Endpoint, Node, OtherNode, Port, Service, Slice, ZoneHints};
use model::{Family, Kind, Name, Notice, Object, PerFamily, Roster, TunnelKey, parse_cidr};
use sha2::{Digest, Sha256};

use self::flaws::{Flaws, non_blank, sorted};
use super::api;

const OTHER_PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";
const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";
const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const TRIGGER_TIME_ANNOTATION: &str = "endpoints.kubernetes.io/last-change-trigger-time";
const SOURCE_RANGES_ANNOTATION: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
const DEFAULT_AFFINITY_SECONDS: i32 = 10_800;
const MAX_AFFINITY_SECONDS: i32 = 86_400;

/// An API type that the model takes in.
pub trait Readable: prost::Message + serde::de::DeserializeOwned + Default {
    const KIND: Kind;

    fn metadata(&mut self) -> &mut api::Metadata;

    /// Keeps what matters on the node named `node`.
    fn reduce(&self, node: &str) -> Object;
}

/// Lets the API server leave out objects that would be skipped anyway.
pub fn label_selector(kind: Kind) -> Option<String> {
    match kind {
        Kind::Service => Some(format!("!{OTHER_PROXY_LABEL}")),
        Kind::EndpointSlice => Some(format!("!{OTHER_PROXY_LABEL},!{HEADLESS_LABEL}")),
        Kind::Node | Kind::ServiceCidr => None,
    }
}

fn read_object(kind: Kind, metadata: &api::Metadata, read: impl FnOnce(&mut Flaws) -> Option<Content>) -> Object {
    let mut flaws = Flaws::default();
    let content = read(&mut flaws).unwrap_or(Content::Absent);
    Object {
        flaws: flaws.left_out,
        warnings: flaws.warnings,
        content,
        ..Object::deleted(kind, recent::name(metadata.full_name()))
    }
}

/// The API keeps a single-valued field beside each dual-stack list, and either may be given alone.
fn plural_or<'a>(plural: &'a [String], singular: &'a String) -> &'a [String] {
    if plural.is_empty() { std::slice::from_ref(singular) } else { plural }
}

fn first_of_each_family<T: Copy>(items: &[T], address: impl Fn(&T) -> IpAddr) -> PerFamily<Option<T>> {
    PerFamily::from_fn(|family| items.iter().find(|item| family.holds(address(item))).copied())
}

fn is_another_proxys(metadata: &api::Metadata) -> bool {
    metadata.labels.contains_key(OTHER_PROXY_LABEL)
}

impl Readable for api::Service {
    const KIND: Kind = Kind::Service;

    fn metadata(&mut self) -> &mut api::Metadata {
        &mut self.metadata
    }

    fn reduce(&self, _node: &str) -> Object {
        read_object(Self::KIND, &self.metadata, |flaws| Some(Content::Service(read_service(self, flaws)?.into())))
    }
}

fn read_service(service: &api::Service, flaws: &mut Flaws) -> Option<Service> {
    let spec = &service.spec;
    let cluster_ips = plural_or(&spec.cluster_ips, &spec.cluster_ip);
    if is_another_proxys(&service.metadata) || cluster_ips[0] == "None" || spec.service_type == "ExternalName" {
        return None;
    }
    if cluster_ips[0].is_empty() {
        flaws
            .left_out
            .push("spec.clusterIP: missing; only an API server allocates one, so set it in the manifest".into());
        return None;
    }
    let service_type = flaws.choice("spec.type", &spec.service_type, &["ClusterIP", "NodePort", "LoadBalancer"])?;
    let cluster_ips: Vec<_> = cluster_ips.iter().filter_map(|text| flaws.ip("spec.clusterIP", text)).collect();
    let external_ips = flaws.ips("spec.externalIPs", spec.external_ips.iter());
    let intercepted = service.status.load_balancer.ingress.iter().filter(|entry| entry.ip_mode != "Proxy");
    let external_local = flaws.is_local_policy("spec.externalTrafficPolicy", &spec.external_traffic_policy)?
        && (service_type != "ClusterIP" || !spec.external_ips.is_empty());
    let health_check_port = flaws.optional_port("spec.healthCheckNodePort", spec.health_check_node_port);
    let balancer_ips = flaws.ips("status.loadBalancer.ingress.ip", intercepted.map(|entry| &entry.ip));
    let (source_ranges, has_unreadable_range) = read_source_ranges(&spec.load_balancer_source_ranges, flaws);
    // As with kube-proxy, the annotation is left to the cloud's balancer.
    let annotation = service.metadata.annotations.get(SOURCE_RANGES_ANNOTATION).filter(|it| !it.trim().is_empty());
    if annotation.is_some() && spec.load_balancer_source_ranges.is_empty() && !balancer_ips.is_empty() {
        let message = format!("nodes do not enforce {SOURCE_RANGES_ANNOTATION}; set spec.loadBalancerSourceRanges");
        flaws.warnings.push((Notice::RANGES_NOT_ENFORCED, message));
    }
    Some(Service {
        uid: service.metadata.uid.as_str().into(),
        created: service.metadata.creation_timestamp.map(|time| time.seconds),
        cluster_ips: first_of_each_family(&cluster_ips, |address| *address),
        ports: recent::ports(&read_service_ports(&spec.ports, flaws)),
        external_ips,
        balancer_ips,
        source_ranges,
        has_unreadable_range,
        internal_local: flaws.is_local_policy("spec.internalTrafficPolicy", &spec.internal_traffic_policy)?,
        external_local,
        health_check_port: health_check_port.filter(|_| external_local && service_type == "LoadBalancer"),
        affinity_seconds: read_affinity(spec, flaws),
        annotations: annotations::read(&service.metadata.annotations, &mut flaws.warnings),
    })
}

/// Also tells whether any was unreadable. That is no flaw, which would keep a manifest's last and perhaps open state.
fn read_source_ranges(texts: &[String], flaws: &mut Flaws) -> (Box<[IpNet]>, bool) {
    let ranges = sorted(non_blank(texts.iter()).filter_map(parse_cidr));
    let unreadable = non_blank(texts.iter()).find(|text| parse_cidr(text).is_none());
    // Blanks alone are what a template leaves of a variable that was not set.
    let unreadable = unreadable.or(texts.first().filter(|_| ranges.is_empty()).map(String::as_str));
    if let Some(text) = unreadable {
        let message = format!(
            "spec.loadBalancerSourceRanges: {text:?} is not a CIDR, so the load balancer admits only the ranges that are"
        );
        flaws.warnings.push(("UnreadableSourceRange", message));
    }
    (ranges, unreadable.is_some())
}

fn read_service_ports(ports: &[api::ServicePort], flaws: &mut Flaws) -> Box<[Port]> {
    if ports.is_empty() {
        flaws.left_out.push("spec.ports: a Service needs at least one port".into());
    }
    let mut ports = sorted(ports.iter().filter_map(|port| {
        Some(Port {
            name: port.name.as_str().into(),
            protocol: flaws.protocol("spec.ports.protocol", &port.protocol)?,
            number: flaws.port("spec.ports.port", port.port)?,
            node_port: flaws.optional_port("spec.ports.nodePort", port.node_port),
        })
    }))
    .into_vec();
    ports.dedup_by(|port, earlier| {
        let repeated = (&port.name, port.protocol) == (&earlier.name, earlier.protocol);
        flaws.check((!repeated).then_some(()), "spec.ports.name", &port.name, "unique").is_none()
    });
    ports.into()
}

fn read_affinity(spec: &api::ServiceSpec, flaws: &mut Flaws) -> Option<u32> {
    if flaws.choice("spec.sessionAffinity", &spec.session_affinity, &["None", "ClientIP"])? == "None" {
        return None;
    }
    let seconds = spec.session_affinity_config.client_ip.timeout_seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS);
    let valid = (1..=MAX_AFFINITY_SECONDS).contains(&seconds).then_some(seconds.unsigned_abs());
    flaws.check(valid, "spec.sessionAffinityConfig.clientIP.timeoutSeconds", seconds, "from 1 to 86400")
}

impl Readable for api::EndpointSlice {
    const KIND: Kind = Kind::EndpointSlice;

    fn metadata(&mut self) -> &mut api::Metadata {
        &mut self.metadata
    }

    fn reduce(&self, node: &str) -> Object {
        let read = |flaws: &mut _| Some(Content::Slice(read_slice(self, node, flaws)?.into()));
        let mut object = read_object(Self::KIND, &self.metadata, read);
        if let Content::Slice(slice) = &object.content {
            let time = self.metadata.annotations.get(TRIGGER_TIME_ANNOTATION).and_then(|text| text.parse().ok());
            object.triggered = time.map(|time: jiff::Timestamp| (slice.family, time.into()));
        }
        object
    }
}

fn read_slice(slice: &api::EndpointSlice, node: &str, flaws: &mut Flaws) -> Option<Slice> {
    let is_headless = slice.metadata.labels.contains_key(HEADLESS_LABEL);
    if is_headless || is_another_proxys(&slice.metadata) || slice.address_type == "FQDN" {
        return None;
    }
    let family = Family::ALL.into_iter().find(|family| family.name() == slice.address_type);
    let family = flaws.check(family, "addressType", &slice.address_type, "one of IPv4, IPv6, FQDN")?;
    let service = slice.metadata.labels.get(SERVICE_NAME_LABEL).filter(|name| !name.is_empty())?;
    let ports = sorted(slice.ports.iter().filter_map(|port| {
        Some(Port {
            name: port.name.as_str().into(),
            protocol: flaws.protocol("ports.protocol", &port.protocol)?,
            number: flaws.optional_port("ports.port", port.port)?,
            node_port: None,
        })
    }));
    let mut endpoints = Vec::from_iter(slice.endpoints.iter().filter_map(|endpoint| {
        let (text, hints) = (endpoint.addresses.first()?, &endpoint.hints);
        let address = flaws.ip("endpoints.addresses", text)?;
        flaws.check(family.holds(address).then_some(()), "endpoints.addresses", text, family.name())?;
        let reduced = Endpoint {
            address,
            ready: endpoint.conditions.ready.unwrap_or(true),
            serving: endpoint.conditions.serving.unwrap_or(true),
            terminating: endpoint.conditions.terminating.unwrap_or(false),
            local: endpoint.node_name == node,
            hinted_here: (!hints.for_nodes.is_empty()).then(|| hints.for_nodes.iter().any(|hint| hint.name == node)),
            zone_hints: ZoneHints::new(sorted(hints.for_zones.iter().map(|hint| hint.name.as_str().into()))),
        };
        Some((reduced, endpoint))
    }));
    endpoints.sort_unstable_by(|left, right| left.0.cmp(&right.0));
    endpoints.dedup_by(|left, right| left.0 == right.0);
    let names = endpoints.iter().map(|(_, it)| [&*it.target_ref.name, &it.node_name, &it.zone]);
    let (roster, endpoints) = (Roster::new(names), endpoints.into_iter().map(|(reduced, _)| reduced));
    // Collected in place, the list would keep the room of the pairs.
    let mut exact = Vec::with_capacity(endpoints.len());
    exact.extend(endpoints);
    Some(Slice {
        service: recent::name(Name::new(&slice.metadata.namespace, service)),
        family,
        ports: recent::ports(&ports),
        endpoints: exact.into(),
        roster,
    })
}

impl Readable for api::Node {
    const KIND: Kind = Kind::Node;

    fn metadata(&mut self) -> &mut api::Metadata {
        &mut self.metadata
    }

    fn reduce(&self, node: &str) -> Object {
        read_object(Self::KIND, &self.metadata, |flaws| {
            Some(if self.metadata.name == node {
                Content::Node(read_node(self, flaws).into())
            } else {
                // Its own agent reports its flaws.
                let Node { addresses, all_addresses, tunnel_key, .. } = read_node(self, &mut Flaws::default());
                Content::OtherNode(OtherNode { addresses, all_addresses, tunnel_key }.into())
            })
        })
    }
}

fn read_node(node: &api::Node, flaws: &mut Flaws) -> Node {
    let of_type = |wanted| node.status.addresses.iter().filter(move |entry| entry.address_type == wanted);
    let entries = || of_type("InternalIP").chain(of_type("ExternalIP"));
    let addresses: Vec<_> = entries().filter_map(|entry| flaws.ip("status.addresses", &entry.address)).collect();
    let pod_cidrs = flaws.cidrs("spec.podCIDRs", plural_or(&node.spec.pod_cidrs, &node.spec.pod_cidr));
    Node {
        addresses: first_of_each_family(&addresses, |address| *address),
        all_addresses: sorted(addresses.iter().copied()),
        has_unreadable_address: addresses.len() < entries().count(),
        pod_cidrs: first_of_each_family(&pod_cidrs, IpNet::addr),
        zone: node.metadata.labels.get(ZONE_LABEL).cloned(),
        eligible: node.metadata.deletion_timestamp.is_none()
            && !node.spec.taints.iter().any(|taint| taint.key == AUTOSCALER_TAINT),
        tunnel_key: tunnel_key(node),
        provider: node.spec.provider_id.split_once("://").map(|(provider, _)| provider.into()),
    }
}

/// Nodes of different releases must come to the same. One that changed the tunnel would hash another text.
/// A pod's token has its own Node's name and UID, but not the machine's id.
fn tunnel_key(node: &api::Node) -> TunnelKey {
    let (api::Metadata { name, uid, .. }, machine) = (&node.metadata, &node.status.node_info.machine_id);
    Sha256::digest(format!("fairlead-tunnel-1/{name}/{uid}/{machine}")).first_chunk().copied().unwrap_or_default()
}

impl Readable for api::ServiceCidr {
    const KIND: Kind = Kind::ServiceCidr;

    fn metadata(&mut self) -> &mut api::Metadata {
        &mut self.metadata
    }

    fn reduce(&self, _node: &str) -> Object {
        let read = |flaws: &mut Flaws| Some(Content::ServiceCidr(flaws.cidrs("spec.cidrs", &self.spec.cidrs)));
        read_object(Self::KIND, &self.metadata, read)
    }
}
