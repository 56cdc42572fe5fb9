//! Finds near misses of kinds and fields in manifests. Names that resemble nothing pass, as a newer API may have them.

use model::Kind;
use serde_json::{Map, Value};

/// A place in an object, with lists left out of its path, and the names that the API has there.
type Place = (&'static str, &'static str);

const METADATA: Place = (
    "metadata",
    "name namespace labels annotations uid resourceVersion creationTimestamp deletionTimestamp generateName generation \
     deletionGracePeriodSeconds finalizers managedFields ownerReferences selfLink",
);
const TOP: Place = ("", "apiVersion kind metadata spec status");
const SERVICE: &[Place] = &[
    TOP,
    METADATA,
    ("metadata.labels", "service.kubernetes.io/service-proxy-name"),
    (
        "metadata.annotations",
        "fairlead/algorithm fairlead/hash-table-size fairlead/shares fairlead/slow-start fairlead/min-nearby-backends \
         fairlead/avoid-failing-backends fairlead/forwarding",
    ),
    (
        "spec",
        "type ports clusterIP clusterIPs externalIPs externalName externalTrafficPolicy internalTrafficPolicy \
         healthCheckNodePort ipFamilies ipFamilyPolicy loadBalancerClass loadBalancerIP loadBalancerSourceRanges \
         allocateLoadBalancerNodePorts publishNotReadyAddresses selector sessionAffinity sessionAffinityConfig \
         trafficDistribution",
    ),
    ("spec.ports", "name protocol port nodePort targetPort appProtocol"),
    ("spec.sessionAffinityConfig", "clientIP"),
    ("spec.sessionAffinityConfig.clientIP", "timeoutSeconds"),
    ("status", "loadBalancer conditions"),
    ("status.loadBalancer", "ingress"),
    ("status.loadBalancer.ingress", "ip ipMode hostname ports"),
];
const SLICE: &[Place] = &[
    ("", "apiVersion kind metadata addressType endpoints ports"),
    METADATA,
    ("metadata.labels", "kubernetes.io/service-name service.kubernetes.io/service-proxy-name"),
    ("endpoints", "addresses conditions hints nodeName hostname targetRef zone deprecatedTopology"),
    ("endpoints.conditions", "ready serving terminating"),
    ("endpoints.hints", "forZones forNodes"),
    ("endpoints.hints.forZones", "name"),
    ("endpoints.hints.forNodes", "name"),
    ("ports", "name protocol port appProtocol"),
];
const NODE: &[Place] = &[
    TOP,
    METADATA,
    ("metadata.labels", "topology.kubernetes.io/zone"),
    ("spec", "podCIDR podCIDRs taints providerID unschedulable configSource externalID"),
    ("spec.taints", "key value effect timeAdded"),
    (
        "status",
        "addresses allocatable capacity conditions config daemonEndpoints features images nodeInfo phase \
         runtimeHandlers volumesAttached volumesInUse",
    ),
    ("status.addresses", "type address"),
];
const SERVICE_CIDR: &[Place] = &[TOP, METADATA, ("spec", "cidrs")];
const LIST: &[Place] = &[("", "apiVersion kind metadata items")];

/// What is amiss with a kind that Fairlead does not read. Other groups reuse the names: Knative has a Service too.
pub fn of_kind(kind: &str, foreign_group: Option<&str>) -> Option<String> {
    let Some(group) = foreign_group else {
        if !kind.is_ascii() {
            return Some(format!("the kind {kind:?} is passed over; write it in ASCII letters"));
        }
        let lists = ["List", "ServiceList", "EndpointSliceList", "NodeList", "ServiceCIDRList"];
        let likely = nearest(kind, Kind::ALL.map(Kind::name).into_iter().chain(lists))?;
        return Some(format!("the kind {kind:?} is passed over; did you mean {likely}?"));
    };
    let (own, _) = super::api::resource(Kind::ALL.into_iter().find(|known| known.name() == kind)?);
    let likely = if own.is_empty() { "v1".into() } else { format!("{own}/v1") };
    // The group of a custom resource always has a dot.
    (!group.contains('.') || nearest(group, [own]).is_some())
        .then(|| format!("a {kind} of the group {group:?} is passed over; did you mean apiVersion: {likely}?"))
}

/// What is amiss with the fields of an object of this kind, or else of a list.
pub fn of_fields(kind: Option<Kind>, fields: &Map<String, Value>) -> Vec<String> {
    let places = match kind {
        Some(Kind::Service) => SERVICE,
        Some(Kind::EndpointSlice) => SLICE,
        Some(Kind::Node) => NODE,
        Some(Kind::ServiceCidr) => SERVICE_CIDR,
        None => LIST,
    };
    let mut misses = Vec::new();
    check(places, places[0], fields, &mut misses);
    misses.sort_unstable();
    misses.dedup();
    misses
}

fn check(places: &[Place], (path, names): Place, fields: &Map<String, Value>, misses: &mut Vec<String>) {
    for (key, value) in fields {
        if !names.as_bytes().split(|byte| *byte == b' ').any(|name| name == key.as_bytes()) {
            let likely = nearest(key, names.split(' ')).map(str::to_owned).or_else(|| home_of(key, path, places));
            let field = || joined(path, key);
            misses.extend(likely.map(|it| format!("the field {:?} has no effect; did you mean {it}?", field())));
        } else if (value.is_object() || value.is_array())
            && let Some(inner) = places.iter().find(|(it, _)| it.ends_with(key) && *it == joined(path, key))
        {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            items.iter().filter_map(Value::as_object).for_each(|item| check(places, *inner, item, misses));
        }
    }
}

/// Where a field that is indented wrongly belongs.
fn home_of(key: &str, path: &str, places: &[Place]) -> Option<String> {
    // Labels and annotations may have any name.
    let homes = places.iter().filter(|_| !path.starts_with("metadata."));
    let homes = homes.filter(|(_, names)| names.split(' ').any(|name| name == key));
    let shared = |home: &str| home.bytes().zip(path.bytes()).take_while(|(left, right)| left == right).count();
    let (home, _) = homes.min_by_key(|(home, _)| std::cmp::Reverse(shared(home)))?;
    Some(if home.is_empty() { format!("{key}, at the top of the object") } else { joined(home, key) })
}

fn joined(path: &str, key: &str) -> String {
    if path.is_empty() { key.into() } else { format!("{path}.{key}") }
}

/// The name that `text` is a slip or two away from, whatever its case, hyphens and underscores.
pub fn nearest<'a>(text: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let plain = |text: &str| text.to_lowercase().replace(['-', '_'], "");
    let text = plain(text);
    let distance = |name: &'a str| {
        let wanted = plain(name);
        let slips = match wanted.len() {
            0..4 => 0,
            4..7 => 1,
            _ => 2,
        };
        // Comparing the lengths first keeps a huge key cheap.
        let distance = (text.len().abs_diff(wanted.len()) <= slips).then(|| strsim::osa_distance(&text, &wanted))?;
        (distance <= slips).then_some((distance, name))
    };
    names.into_iter().filter_map(distance).min().map(|(_, name)| name)
}
