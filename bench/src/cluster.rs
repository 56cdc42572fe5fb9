//! The Services on the API server.

use std::fmt;
use std::str::FromStr;

use lab::{ControlPlane, Endpoint, Family, Host, Lab, PerFamily, Protocol, Service};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// As the EndpointSlice controller packs them.
const ENDPOINTS_PER_SLICE: usize = 100;
/// With fewer, the client would run out of ports for its UDP flows. A lone Service is measured without them.
const FEWEST_SERVICES: u32 = 100;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Size {
    pub services: u32,
    pub endpoints: u32,
}

pub struct Cluster {
    pub api: ControlPlane,
    pub size: Size,
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let size = text
            .split_once('x')
            .and_then(|(left, right)| Some(Self { services: left.parse().ok()?, endpoints: right.parse().ok()? }));
        size.filter(|it| (it.is_lone() || it.services >= FEWEST_SERVICES) && it.endpoints > 0)
            .ok_or_else(|| format!("must be such as 1000x5, with one Service or at least {FEWEST_SERVICES}"))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {} (Services x endpoints)", self.services, self.endpoints)
    }
}

/// An IPv4 Service, without endpoints. Every tenth is UDP.
pub fn service(number: u32) -> Service {
    let protocol = if number % 10 == 5 { Protocol::Udp } else { Protocol::Tcp };
    let address = address_of(number).ip();
    let service =
        Service::numbered(&format!("service-{number:06}"), number as u16, protocol).in_families(&[Family::V4]);
    let service = service.with(json!({"clusterIP": address, "clusterIPs": [address]}));
    if number == 1 { service.with_node_port() } else { service }
}

pub fn address_of(number: u32) -> std::net::SocketAddr {
    let [_, a, b, c] = number.to_be_bytes();
    ([10, 97 + a, b, c], 80).into()
}

impl Size {
    /// The numbers of the first, the middle and the last TCP Service. A contender has started when all three answer.
    pub fn samples(self) -> [u32; 3] {
        [1, self.services / 20 * 10 + 1, (self.services / 10 * 10).max(1)]
    }

    /// A Service whose endpoints exist nowhere, but have the fields that the real controller writes.
    pub fn filler(self, number: u32) -> Service {
        let endpoint = |index: u32| {
            let [_, a, b, c] = (number * self.endpoints + index).to_be_bytes();
            // As with generated names, those of one Service differ from the suffix's first letter.
            let suffix = (index + 1).wrapping_mul(0x9e37_79b1) % (1 << 20);
            let fields = json!({
                "nodeName": format!("worker-{c}"), "zone": "zone-2",
                "conditions": {"ready": true, "serving": true, "terminating": false},
                "targetRef": {
                    "kind": "Pod", "namespace": lab::NAMESPACE, "name": format!("service-{number:06}-6d4cf56db6-{suffix:05x}"),
                    "uid": format!("{number:08x}-0000-4000-8000-{index:012x}"),
                },
            });
            Endpoint { addresses: PerFamily::from_fn(|_| [10, 128 + a, b, c].into()), fields }
        };
        service(number).to_endpoints((0..self.endpoints).map(endpoint))
    }

    /// A lone Service keeps all its endpoints. It is probed from outside, which reaches only the one on the node.
    pub fn is_lone(self) -> bool {
        self.services == 1
    }

    fn objects(self, number: u32) -> Vec<Value> {
        let filler = self.filler(number);
        if !self.is_lone() {
            return filler.objects();
        }
        let pieces = filler.endpoints.chunks(ENDPOINTS_PER_SLICE).enumerate();
        let slices = pieces
            .flat_map(|(index, piece)| service(number).to_endpoints(piece.to_vec()).slices_named(&index.to_string()));
        slices.chain([filler.clone().with(json!({"externalTrafficPolicy": "Local"})).object]).collect()
    }

    /// Whether a new connection to the Service is answered by `backend`.
    pub fn answers(self, lab: &Lab<'_>, number: u32, backend: &Host) -> bool {
        let (client, address) = match self.is_lone() {
            true => (&lab.outside, service(1).node_port(&lab.node1).addresses[0]),
            false => (&lab.client, address_of(number)),
        };
        client.probe_with(None, address, Protocol::Tcp, std::time::Duration::from_millis(10)).backend()
            == Some(backend.name)
    }
}

impl Cluster {
    pub fn new(size: Size) -> Self {
        let api = ControlPlane::start();
        for numbers in Vec::from_iter(1..=size.services).chunks(1000) {
            api.create_all(numbers.iter().flat_map(|number| size.objects(*number)).collect());
        }
        Self { api, size }
    }
}

#[test]
fn a_size_that_cannot_be_measured_is_refused() {
    let accepted = ["1x5000", "100x5", "99x5", "2x1", "0x5", "100x0", "100"].map(|text| text.parse::<Size>().is_ok());
    assert_eq!(accepted, [true, true, false, false, false, false, false]);
}
