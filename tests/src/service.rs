//! Builders for a Service and its slices. Both are dual-stack unless a scenario says otherwise.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::{Family, Host, NAMESPACE, PerFamily, Protocol, Target};

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub addresses: PerFamily<IpAddr>,
    /// Everything but the addresses.
    pub fields: Value,
}

impl From<&Host> for Endpoint {
    fn from(host: &Host) -> Self {
        Self {
            addresses: host.addresses.clone(),
            fields: json!({"nodeName": host.node, "conditions": {"ready": true}}),
        }
    }
}

impl Endpoint {
    pub fn conditions(mut self, ready: bool, serving: bool, terminating: bool) -> Self {
        self.fields["conditions"] = json!({"ready": ready, "serving": serving, "terminating": terminating});
        self
    }

    /// Not ready, but serving while it terminates.
    pub fn terminating(self) -> Self {
        self.conditions(false, true, true)
    }

    pub fn unready(self) -> Self {
        self.conditions(false, false, false)
    }

    pub fn named(mut self, pod: &str) -> Self {
        self.fields["targetRef"] = json!({"kind": "Pod", "namespace": NAMESPACE, "name": pod});
        self
    }

    pub fn for_zone(mut self, zone: &str) -> Self {
        self.fields["hints"]["forZones"] = json!([{"name": zone}]);
        self
    }

    pub fn for_node(mut self, node: &str) -> Self {
        self.fields["hints"]["forNodes"] = json!([{"name": node}]);
        self
    }
}

impl Host {
    pub fn endpoint(&self) -> Endpoint {
        self.into()
    }

    /// With its pod and its zone, as the controller gives them.
    pub fn named_endpoint(&self) -> Endpoint {
        let mut endpoint = self.endpoint().named(self.name);
        endpoint.fields["zone"] = self.node.map(|node| node.replace("node", "zone-")).into();
        endpoint
    }
}

/// Port 80 of a Service, which leads to port 8080 of its endpoints.
#[derive(Clone, Debug)]
pub struct Service {
    pub name: String,
    pub protocol: Protocol,
    pub families: Vec<Family>,
    pub endpoints: Vec<Endpoint>,
    pub target_port: u16,
    /// The Service object. Scenarios may edit it freely.
    pub object: Value,
    /// From which its addresses and NodePorts derive.
    pub number: u16,
}

impl Service {
    pub fn numbered(name: &str, number: u16, protocol: Protocol) -> Self {
        let object = json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"name": name, "namespace": NAMESPACE},
            "spec": {"ports": [{"name": "main", "port": 80, "protocol": protocol.name().to_uppercase()}]},
        });
        Self { name: name.into(), protocol, families: vec![], endpoints: vec![], target_port: 8080, object, number }
            .in_families(&Family::ALL)
    }

    pub fn in_families(mut self, families: &[Family]) -> Self {
        self.families = families.into();
        let names: Vec<_> = families.iter().map(|family| family.name()).collect();
        let policy = if families.len() == 2 { "RequireDualStack" } else { "SingleStack" };
        let addresses: Vec<_> = families.iter().map(|family| self.cluster_ips()[*family]).collect();
        self.with(
            json!({"ipFamilies": names, "ipFamilyPolicy": policy, "clusterIP": addresses[0], "clusterIPs": addresses}),
        )
    }

    /// Sets fields of the spec.
    pub fn with(mut self, fields: Value) -> Self {
        for (field, value) in fields.as_object().expect("fields of a spec") {
            self.object["spec"][field] = value.clone();
        }
        self
    }

    /// Sets the annotation `fairlead/KEY`.
    pub fn asking(mut self, key: &str, value: &str) -> Self {
        self.object["metadata"]["annotations"][format!("fairlead/{key}")] = value.into();
        self
    }

    pub fn to(self, backends: &[&Host]) -> Self {
        self.to_endpoints(backends.iter().map(|backend| backend.endpoint()))
    }

    pub fn to_endpoints(self, endpoints: impl IntoIterator<Item = Endpoint>) -> Self {
        Self { endpoints: endpoints.into_iter().collect(), ..self }
    }

    pub fn with_node_port(mut self) -> Self {
        self.object["spec"]["ports"][0]["nodePort"] = self.node_port_number().into();
        self.with(json!({"type": "NodePort"}))
    }

    /// Gives it every kind of frontend: a NodePort, an external IP and a load balancer's address.
    pub fn exposed(mut self) -> Self {
        let ingress: Vec<_> = self.balancer().addresses.iter().map(|address| json!({"ip": address.ip()})).collect();
        self.object["status"] = json!({"loadBalancer": {"ingress": ingress}});
        let external: Vec<_> = self.external().addresses.iter().map(|address| address.ip()).collect();
        self.with_node_port().with(json!({"type": "LoadBalancer", "externalIPs": external}))
    }

    /// externalTrafficPolicy Local, for a Service that is [`Self::exposed`].
    pub fn external_local(self) -> Self {
        let port = self.health_check_port();
        self.with(json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": port}))
    }

    pub fn internal_local(self) -> Self {
        self.with(json!({"internalTrafficPolicy": "Local"}))
    }

    pub fn sticky(self, seconds: u32) -> Self {
        self.with(
            json!({"sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": seconds}}}),
        )
    }

    pub fn cluster_ips(&self) -> PerFamily<IpAddr> {
        let [high, low] = self.number.to_be_bytes();
        PerFamily::from_fn(|family| {
            family.pick([10, 97, high, low].into(), [0xfd00, 0x96, 0, 0, 0, 0, 1, self.number].into())
        })
    }

    pub fn node_port_number(&self) -> u16 {
        30_000 + self.number
    }

    pub fn health_check_port(&self) -> u16 {
        31_000 + self.number
    }

    pub fn cluster(&self) -> Target {
        self.target(&self.cluster_ips(), 80)
    }

    pub fn node_port(&self, node: &Host) -> Target {
        self.target(&node.addresses, self.node_port_number())
    }

    pub fn external(&self) -> Target {
        self.public(self.number)
    }

    pub fn balancer(&self) -> Target {
        self.public(self.number + 128)
    }

    /// The NodePort on `node`, the external IP and the load balancer's address.
    pub fn externals(&self, node: &Host) -> [Target; 3] {
        [self.node_port(node), self.external(), self.balancer()]
    }

    pub fn frontends(&self, node: &Host) -> [Target; 4] {
        [self.cluster(), self.node_port(node), self.external(), self.balancer()]
    }

    /// One slice per family, with the same port names as the Service.
    pub fn slices(&self) -> Vec<Value> {
        self.slices_named("main")
    }

    /// The slices under other names, to give a Service several.
    pub fn slices_named(&self, suffix: &str) -> Vec<Value> {
        let ports = self.object["spec"]["ports"].as_array().expect("ports").iter();
        let ports: Vec<_> =
            ports.map(|it| json!({"name": it["name"], "protocol": it["protocol"], "port": self.target_port})).collect();
        let slice = |family: &Family| {
            let endpoint = |endpoint: &Endpoint| {
                let mut fields = endpoint.fields.clone();
                fields["addresses"] = json!([endpoint.addresses[*family]]);
                fields
            };
            json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
                "metadata": {
                    "name": format!("{}-{suffix}-{}", self.name, family.pick(4, 6)), "namespace": NAMESPACE,
                    "labels": {"kubernetes.io/service-name": self.name},
                },
                "addressType": family.name(), "ports": ports,
                "endpoints": self.endpoints.iter().map(endpoint).collect::<Vec<_>>(),
            })
        };
        self.families.iter().map(slice).collect()
    }

    /// The slices, and then the Service.
    pub fn objects(&self) -> Vec<Value> {
        [self.slices(), vec![self.object.clone()]].concat()
    }

    fn public(&self, last: u16) -> Target {
        let v4 = [198, 51, 100, u8::try_from(last).expect("at most 127 exposed Services")];
        self.target(
            &PerFamily::from_fn(|family| family.pick(v4.into(), [0x2001, 0xdb8, 0x100, 0, 0, 0, 0, last].into())),
            80,
        )
    }

    fn target(&self, addresses: &PerFamily<IpAddr>, port: u16) -> Target {
        Target {
            addresses: self.families.iter().map(|family| (addresses[*family], port).into()).collect(),
            protocol: self.protocol,
        }
    }
}
