//! The parts of the Kubernetes objects that Fairlead reads, in both of the API's encodings.
//!
//! Fields that are not declared here are passed over while decoding and never allocated. The tags are those of
//! the API's `generated.proto` files.

use std::collections::BTreeMap;

use model::{Kind, Name};
use prost::Message;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

/// Go writes an empty list or map as `null`.
pub(crate) fn nullable<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// Declares messages whose fields are `tag: kind name [as "jsonName"]: Type`.
macro_rules! messages {
    ($($name:ident { $($tag:literal: [$($kind:tt)*] $field:ident $(as $json:literal)?: $type:ty,)* })*) => {$(
        #[derive(Clone, PartialEq, Message, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name {$(
            #[prost($($kind)*, tag = $tag)]
            #[serde(deserialize_with = "nullable" $(, rename = $json)?)]
            pub $field: $type,
        )*}
    )*};
}

messages! {
    Metadata {
        1: [string] name: String,
        3: [string] namespace: String,
        5: [string] uid: String,
        6: [string] resource_version: String,
        8: [message, optional] creation_timestamp: Option<Time>,
        9: [message, optional] deletion_timestamp: Option<Time>,
        11: [btree_map = "string, string"] labels: BTreeMap<String, String>,
        12: [btree_map = "string, string"] annotations: BTreeMap<String, String>,
    }
    AnyObject {
        1: [message, required] metadata: Metadata,
    }
    Status {
        3: [string] message: String,
        6: [int32] code: i32,
    }
    ListMetadata {
        2: [string] resource_version: String,
    }

    Service {
        1: [message, required] metadata: Metadata,
        2: [message, required] spec: ServiceSpec,
        3: [message, required] status: ServiceStatus,
    }
    ServiceSpec {
        1: [message, repeated] ports: Vec<ServicePort>,
        3: [string] cluster_ip as "clusterIP": String,
        4: [string] service_type as "type": String,
        5: [string, repeated] external_ips as "externalIPs": Vec<String>,
        7: [string] session_affinity: String,
        9: [string, repeated] load_balancer_source_ranges: Vec<String>,
        11: [string] external_traffic_policy: String,
        12: [int32] health_check_node_port: i32,
        14: [message, required] session_affinity_config: SessionAffinityConfig,
        18: [string, repeated] cluster_ips as "clusterIPs": Vec<String>,
        22: [string] internal_traffic_policy: String,
    }
    ServicePort {
        1: [string] name: String,
        2: [string] protocol: String,
        3: [int32] port: i32,
        5: [int32] node_port: i32,
    }
    SessionAffinityConfig {
        1: [message, required] client_ip as "clientIP": ClientIpConfig,
    }
    ClientIpConfig {
        1: [int32, optional] timeout_seconds: Option<i32>,
    }
    ServiceStatus {
        1: [message, required] load_balancer: LoadBalancerStatus,
    }
    LoadBalancerStatus {
        1: [message, repeated] ingress: Vec<Ingress>,
    }
    Ingress {
        1: [string] ip: String,
        3: [string] ip_mode: String,
    }

    EndpointSlice {
        1: [message, required] metadata: Metadata,
        2: [message, repeated] endpoints: Vec<Endpoint>,
        3: [message, repeated] ports: Vec<EndpointPort>,
        4: [string] address_type: String,
    }
    Reference {
        3: [string] name: String,
    }
    Conditions {
        1: [bool, optional] ready: Option<bool>,
        2: [bool, optional] serving: Option<bool>,
        3: [bool, optional] terminating: Option<bool>,
    }
    Hints {
        1: [message, repeated] for_zones: Vec<Named>,
        2: [message, repeated] for_nodes: Vec<Named>,
    }
    Named {
        1: [string] name: String,
    }
    EndpointPort {
        1: [string] name: String,
        2: [string] protocol: String,
        3: [int32] port: i32,
    }

    Node {
        1: [message, required] metadata: Metadata,
        2: [message, required] spec: NodeSpec,
        3: [message, required] status: NodeStatus,
    }
    NodeSpec {
        1: [string] pod_cidr as "podCIDR": String,
        3: [string] provider_id as "providerID": String,
        5: [message, repeated] taints: Vec<Taint>,
        7: [string, repeated] pod_cidrs as "podCIDRs": Vec<String>,
    }
    Taint {
        1: [string] key: String,
    }
    NodeStatus {
        5: [message, repeated] addresses: Vec<NodeAddress>,
        7: [message, required] node_info as "nodeInfo": NodeInfo,
    }
    NodeInfo {
        1: [string] machine_id as "machineID": String,
    }
    NodeAddress {
        1: [string] address_type as "type": String,
        2: [string] address: String,
    }

    ServiceCidr {
        1: [message, required] metadata: Metadata,
        2: [message, required] spec: ServiceCidrSpec,
    }
    ServiceCidrSpec {
        1: [string, repeated] cidrs: Vec<String>,
    }
}

#[derive(Clone, PartialEq, Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Endpoint {
    #[prost(string, repeated, tag = 1)]
    #[serde(deserialize_with = "nullable")]
    pub addresses: Vec<String>,
    #[prost(message, required, tag = 2)]
    #[serde(deserialize_with = "nullable")]
    pub conditions: Conditions,
    #[prost(message, required, tag = 4)]
    #[serde(deserialize_with = "if_readable")]
    pub target_ref: Reference,
    #[prost(string, tag = 6)]
    #[serde(deserialize_with = "nullable")]
    pub node_name: String,
    #[prost(string, tag = 7)]
    #[serde(deserialize_with = "if_readable")]
    pub zone: String,
    #[prost(message, required, tag = 8)]
    #[serde(deserialize_with = "nullable")]
    pub hints: Hints,
}

/// For what is only shown. A manifest's `zone: 1` must not cost a Service its endpoints.
fn if_readable<'de, D: Deserializer<'de>, T: Default + DeserializeOwned>(deserializer: D) -> Result<T, D::Error> {
    Ok(T::deserialize(serde_json::Value::deserialize(deserializer)?).unwrap_or_default())
}

impl Metadata {
    pub fn full_name(&self) -> Name {
        Name::new(&self.namespace, &self.name)
    }
}

/// The API group and the resource's name.
pub fn resource(kind: Kind) -> (&'static str, &'static str) {
    match kind {
        Kind::Service => ("", "services"),
        Kind::EndpointSlice => ("discovery.k8s.io", "endpointslices"),
        Kind::Node => ("", "nodes"),
        Kind::ServiceCidr => ("networking.k8s.io", "servicecidrs"),
    }
}

#[derive(Clone, Copy, PartialEq, Message, Deserialize)]
#[serde(from = "jiff::Timestamp")]
pub struct Time {
    #[prost(int64, tag = 1)]
    pub seconds: i64,
}

impl From<jiff::Timestamp> for Time {
    fn from(time: jiff::Timestamp) -> Self {
        Self { seconds: time.as_second() }
    }
}
