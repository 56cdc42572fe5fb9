use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::*;
use crate::source::documents::parse;

fn model() -> Model {
    Model::new(Settings {
        node_name: "here".into(),
        needs_node: false,
        dialect: Dialect::Nftables,
        detector: Detector::NodeCidr,
        masquerade_all: false,
        masquerade_bit: 14,
        node_port_selectors: Vec::new(),
        localhost_node_ports: true,
        node_hints: true,
        node_address: None,
    })
}

fn object(value: &Value) -> Object {
    parse(&value.to_string(), "here").unwrap().remove(0)
}

fn service(name: &str, spec: Value) -> Value {
    json!({"kind": "Service", "metadata": {"name": name}, "spec": spec})
}

fn slice(name: &str, service: &str, endpoints: Value) -> Value {
    json!({
        "kind": "EndpointSlice", "metadata": {"name": name, "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4", "ports": [{"port": 8080}, {"port": 53, "protocol": "UDP", "name": "dns"}], "endpoints": endpoints,
    })
}

fn plan(model: &Model) -> BTreeMap<PortId, Arc<ServicePort>> {
    model.ports(Family::V4).map(|port| (port.id.clone(), port.clone())).collect()
}

#[test]
fn addresses_are_read_as_kubernetes_reads_them() {
    assert_eq!(parse_ip("010.001.1.1"), Some([10, 1, 1, 1].into()));
    assert_eq!(parse_ip("::ffff:10.1.1.1"), Some([10, 1, 1, 1].into()));
    assert_eq!(parse_cidr("010.1.1.1/16"), "10.1.0.0/16".parse().ok());
    for bad in ["", "10.1.1", "10.1.1.256", "+10.1.1.1", "10.1.1.1.1"] {
        assert_eq!(parse_ip(bad), None, "{bad}");
    }
    assert_eq!(parse_ip("::FFFF:010.1.1.00001"), Some([10, 1, 1, 1].into()));
    assert_eq!(parse_ip("0fd00::00000:1"), "fd00::1".parse().ok());
    let ranges = [
        ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
        ("::ffff:a01:101/128", "10.1.1.1/32"),
        ("::ffff:10.1.1.1/96", "0.0.0.0/0"),
        ("::ffff:10.0.0.0/8", "::/8"),
        ("::ffff:10.0.0.0/95", "::fffe:0:0/95"),
        ("10.0.0.0/0008", "10.0.0.0/8"),
        ("FD00::1/064", "fd00::/64"),
    ];
    for (text, meaning) in ranges {
        assert_eq!(parse_cidr(text), Some(meaning.parse().unwrap()), "{text}");
    }
    for bad in ["10.0.0.0/33", "10.0.0.0", "10.0.0.0/", "10.0.0.0/+8", "10.0.0.0/ 8", "::/129", "fe80::%1/64", "é.0/8"]
    {
        assert_eq!(parse_cidr(bad), None, "{bad}");
    }
}

/// The sources that each family's balancer address admits, and the reasons of the notices.
fn admitted(ranges: &[&str], metadata: Value) -> (String, Vec<&'static str>) {
    let spec = json!({
        "type": "LoadBalancer", "clusterIPs": ["10.96.0.1", "fd00::1"], "ports": [{"port": 80}], "loadBalancerSourceRanges": ranges,
    });
    let status = json!({"loadBalancer": {"ingress": [{"ip": "198.51.100.1"}, {"ip": "2001:db8::1"}]}});
    let mut model = model();
    model.apply(Update::Object(object(
        &json!({"kind": "Service", "metadata": metadata, "spec": spec, "status": status}),
    )));
    let reasons = model.settle().notices.iter().map(|it| it.reason).collect();
    let of_family = |family| match &model.ports(family).next().unwrap().frontends[1].allowed_sources {
        Some(ranges) => format!("{ranges:?}"),
        None => "all".into(),
    };
    (Family::ALL.map(of_family).join(" "), reasons)
}

#[test]
fn a_source_range_that_cannot_be_read_closes() {
    let cases: [(&[&str], _, &[&str]); 6] = [
        (&[], "all all", &[]),
        (&[" ::ffff:10.0.0.0/104\t", "", "fd00::/8"], "[10.0.0.0/8] [fd00::/8]", &[]),
        (&["10.0.0.1"], "[] []", &["UnreadableSourceRange"]),
        (&[" "], "[] []", &["UnreadableSourceRange"]),
        (&["10.0.0.0/8", "fd00::/129"], "[10.0.0.0/8] []", &["UnreadableSourceRange"]),
        (&["10.0.0.0/33", "fd00::/8"], "[] [fd00::/8]", &["UnreadableSourceRange"]),
    ];
    for (ranges, sources, reasons) in cases {
        assert_eq!(admitted(ranges, json!({"name": "web"})), (sources.into(), reasons.into()), "{ranges:?}");
    }
    let annotations = json!({"service.beta.kubernetes.io/load-balancer-source-ranges": "10.0.0.0/8"});
    let annotated = admitted(&[], json!({"name": "web", "annotations": annotations}));
    assert_eq!(annotated, ("all all".into(), vec!["SourceRangesNotEnforced"]));
}

#[test]
fn a_lacking_node_is_named_and_opens_no_address() {
    let node = |name: &str, addresses: &[&str]| {
        let addresses = Vec::from_iter(addresses.iter().map(|it| json!({"type": "InternalIP", "address": it})));
        let node = json!({"metadata": {"name": name}, "status": {"addresses": addresses}});
        Update::Object(serde_json::from_value::<crate::api::Node>(node).unwrap().reduce("here"))
    };
    let relist = |model: &mut Model, nodes: Vec<Update>| {
        let local = Update::LocalAddresses(["192.0.2.1", "192.0.2.2", "fd00::1"].map(|it| it.parse().unwrap()).into());
        let updates = [local, Update::ListStarted(Kind::Node)].into_iter().chain(nodes);
        updates.chain([Update::ListFinished(Kind::Node)]).for_each(|it| model.apply(it));
        model.settle();
        let [v4, v6] = Family::ALL.map(|family| model.host(family).node_ports);
        format!("{v4:?} {v6:?} {:?}", Vec::from_iter(model.notices().map(|it| it.reason)))
    };
    let mut files = model();
    assert_eq!(relist(&mut files, vec![]), "EveryLocal EveryLocal []");
    assert_eq!(relist(&mut files, vec![node("there", &["192.0.2.1"])]), r#"Only([]) Only([]) ["NodeNotFound"]"#);

    assert_eq!(relist(&mut files, vec![node("here", &[])]), "EveryLocal EveryLocal []");

    let mut api = Model::new(Settings { needs_node: true, ..files.settings });
    assert_eq!(relist(&mut api, vec![]), r#"Only([]) Only([]) ["NodeNotFound"]"#);
    assert!(api.health_check_addresses(Family::V4).is_empty() && api.settle().notices.is_empty());
    assert_eq!(relist(&mut api, vec![node("here", &[])]), r#"Only([]) Only([]) ["NodeWithoutAddress"]"#);
    let flawed = node("here", &["192.0.2.1", "fd00::x"]);
    assert_eq!(relist(&mut api, vec![flawed]), r#"Only([192.0.2.1]) Only([]) ["InvalidObject"]"#);
    assert_eq!(relist(&mut api, vec![node("here", &["192.0.2.1", "fd00::1"])]), "Only([192.0.2.1]) Only([fd00::1]) []");
    assert_eq!(relist(&mut api, vec![]), r#"Only([192.0.2.1]) Only([fd00::1]) ["NodeNotFound"]"#);
}

#[test]
fn absent_conditions_mean_ready_and_serving() {
    let mut model = model();
    model.apply(Update::Object(object(&service("web", json!({"clusterIP": "10.96.0.1", "ports": [{"port": 80}]})))));
    let mut backends_with = |conditions: Value| {
        let endpoints = json!([{"addresses": ["10.0.0.1", "10.0.0.2"], "conditions": conditions}, {"addresses": []}]);
        model.apply(Update::Object(object(&slice("web", "web", endpoints))));
        model.settle();
        model.ports(Family::V4).flat_map(|port| port.backends()).map(|it| it.to_string()).collect::<Vec<_>>()
    };
    assert_eq!(backends_with(json!(null)), ["10.0.0.1:8080"]);
    assert_eq!(backends_with(json!({"ready": false, "terminating": true})), ["10.0.0.1:8080"]);
    assert_eq!(backends_with(json!({"ready": false})), [""; 0]);
}

#[test]
fn an_unreadable_object_keeps_its_last_good_state_through_a_relist() {
    let mut model = model();
    let web = object(&service("web", json!({"clusterIP": "10.96.0.1", "ports": [{"port": 80}]})));
    model.apply(Update::Object(web.clone()));
    model.settle();

    let unreadable = Update::Object(Object::unreadable(Kind::Service, web.name, "cannot be decoded".into()));
    [Update::ListStarted(Kind::Service), unreadable, Update::ListFinished(Kind::Service)]
        .into_iter()
        .for_each(|it| model.apply(it));
    let delta = model.settle();
    assert_eq!((delta.changes[Family::V4].len(), delta.notices.len(), plan(&model).len()), (0, 1, 1));

    [Update::ListStarted(Kind::Service), Update::ListFinished(Kind::Service)]
        .into_iter()
        .for_each(|it| model.apply(it));
    model.settle();
    assert_eq!((plan(&model).len(), model.notices().count()), (0, 0));
}

/// Few names and addresses, so that edits collide: contested frontends, moved slices, twins.
fn random_object(random: &mut fastrand::Rng) -> Value {
    let owner = format!("s{}", random.u8(..4));
    let policy = |random: &mut fastrand::Rng| if random.bool() { "Local" } else { "Cluster" };
    match random.u8(..9) {
        0 => json!({
            "kind": "Node", "metadata": {"name": "here", "labels": {"topology.kubernetes.io/zone": format!("z{}", random.u8(..2))}},
            "spec": {"podCIDR": if random.bool() { "10.0.0.0/24" } else { "" }},
        }),
        1..4 => {
            let ports = [
                json!({"port": 80, "nodePort": 30000 + random.u16(..3)}),
                json!({"port": 53, "protocol": "UDP", "name": "dns"}),
            ];
            let spec = json!({
                "type": "LoadBalancer", "clusterIP": format!("10.96.0.{}", random.u8(1..6)), "ports": ports[..random.usize(1..3)],
                "externalIPs": [format!("10.96.0.{}", random.u8(1..8))], "healthCheckNodePort": 31000,
                "externalTrafficPolicy": policy(random), "internalTrafficPolicy": policy(random),
            });
            let mut service = service(&owner, spec);
            service["metadata"]["creationTimestamp"] = json!(format!("2026-01-0{}T00:00:00Z", random.u8(1..3)));
            service
        }
        _ => {
            let endpoints = (0..random.u8(..4)).map(|_| {
                json!({
                    "addresses": [format!("10.0.0.{}", random.u8(1..5))], "nodeName": if random.bool() { "here" } else { "there" },
                    "conditions": {"ready": random.bool(), "serving": random.bool(), "terminating": random.bool()},
                    "hints": {"forZones": [{"name": format!("z{}", random.u8(..2))}]},
                })
            });
            let endpoints = endpoints.collect();
            slice(&format!("e{}", random.u8(..6)), &owner, endpoints)
        }
    }
}

#[test]
fn the_changes_always_add_up_to_a_fresh_plan() {
    let random = &mut fastrand::Rng::with_seed(11);
    let mut objects = BTreeMap::<(Kind, Name), Object>::new();
    let (mut model, mut programmed) = (self::model(), BTreeMap::new());
    for _ in 0..1500 {
        for _ in 0..random.u8(1..4) {
            let edit = object(&random_object(random));
            let (kind, key) = (edit.kind, (edit.kind, edit.name.clone()));
            let update = if kind != Kind::Node && random.u8(..4) == 0 {
                objects.remove(&key);
                Object::deleted(kind, key.1)
            } else {
                objects.insert(key, edit.clone());
                edit
            };
            // Sometimes the event is missed, and a relist makes up for it.
            if random.u8(..10) == 0 {
                model.apply(Update::ListStarted(kind));
                objects.values().filter(|it| it.kind == kind).for_each(|it| model.apply(Update::Object(it.clone())));
                model.apply(Update::ListFinished(kind));
            } else {
                model.apply(Update::Object(update));
            }
        }
        for change in &model.settle().changes[Family::V4] {
            assert_ne!(change.old, change.new);
            assert_eq!(programmed.remove(&change.id), change.old);
            programmed.extend(change.new.clone().map(|port| (change.id.clone(), port)));
        }

        let mut fresh = self::model();
        objects.values().rev().for_each(|it| fresh.apply(Update::Object(it.clone())));
        fresh.settle();
        assert_eq!(programmed, plan(&fresh));
        let notices = |model: &Model| model.notices().cloned().collect::<std::collections::BTreeSet<_>>();
        assert_eq!(notices(&model), notices(&fresh));
        let mut keys = std::collections::HashSet::new();
        assert!(programmed.values().flat_map(|port| &port.frontends).all(|frontend| keys.insert(frontend.key)));
    }
}
