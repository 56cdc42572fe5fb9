use model::{Model, Settings, Update, samples};
use serde_json::{Value, json};

use super::*;
use crate::source::documents::parse;

fn model() -> Model {
    Model::new(samples::settings())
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
        Some(ranges) => format!("{:?}", ranges.ranges()),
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
        Update::Object(serde_json::from_value::<api::Node>(node).unwrap().reduce("here"))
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

    let mut api = Model::new(Settings { needs_node: true, ..samples::settings() });
    assert_eq!(relist(&mut api, vec![]), r#"Only([]) Only([]) ["NodeNotFound"]"#);
    assert!(api.host(Family::V4).health_check_addresses.is_empty() && api.settle().notices.is_empty());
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
    assert_eq!((delta.changes[Family::V4].len(), delta.notices.len(), model.ports(Family::V4).count()), (0, 1, 1));

    [Update::ListStarted(Kind::Service), Update::ListFinished(Kind::Service)]
        .into_iter()
        .for_each(|it| model.apply(it));
    model.settle();
    assert_eq!((model.ports(Family::V4).count(), model.notices().count()), (0, 0));
}

#[test]
fn a_change_of_names_alone_is_kept_and_is_no_update() {
    let (mut model, web) = (model(), Name::new("default", "web"));
    model.apply(Update::Object(object(&service("web", json!({"clusterIP": "10.96.0.1", "ports": [{"port": 80}]})))));
    let mut set = |pod: &str, node: &str, zone: Value| {
        let named = json!({"addresses": ["10.0.0.2"], "targetRef": {"name": pod}, "nodeName": node, "zone": zone});
        let other = json!({"addresses": ["10.0.0.1"], "targetRef": {"name": "web-0"}});
        model.apply(Update::Object(object(&slice("web-1", "web", json!([named, other])))));
        let delta = model.settle();
        let names = model.slices_of(&web).flat_map(|it| it.named_endpoints());
        let line = |(it, names): (&Endpoint, model::Names)| {
            format!("{} {} {} {}", it.address, names.pod, names.node, names.zone)
        };
        (delta.changes[Family::V4].len(), delta.skipped, Vec::from_iter(names.map(line)).join(","))
    };
    assert_eq!(set("web-a", "far", json!("east")), (1, 0, "10.0.0.1 web-0  ,10.0.0.2 web-a far east".into()));
    assert_eq!(set("web-b", "farther", json!("west")), (0, 1, "10.0.0.1 web-0  ,10.0.0.2 web-b farther west".into()));
    assert_eq!(set("web-b", "farther", json!(1)), (0, 1, "10.0.0.1 web-0  ,10.0.0.2 web-b farther ".into()));
}

#[test]
fn wrong_annotations_are_few_short_warnings_and_the_right_ones_count() {
    let mut web = service("web", json!({"clusterIP": "10.96.0.1", "ports": [{"port": 80}]}));
    web["metadata"]["annotations"] = json!({
        "fairlead/algorithm": "hash", "fairlead/shares": "é".repeat(9000), "fairlead.io/shares": "a=1",
        "fairleader.example/x": "", "other/algorithm": "none",
    });
    (0..100).for_each(|it| web["metadata"]["annotations"][format!("fairlead/x{it}")] = "".into());
    let Object { flaws, warnings, content: Content::Service(read), .. } = object(&web) else { panic!("it is served") };
    assert_eq!(read.annotations.as_ref().unwrap().algorithm, Some(model::Algorithm::Hash));
    assert!(flaws.is_empty() && warnings.len() == 9 && warnings.iter().all(|(_, it)| it.len() < 250), "{warnings:?}");
    assert!(warnings[0].1.ends_with("did you mean fairlead/shares?") && warnings[1].0 == Notice::INVALID_ANNOTATION);
}

#[test]
fn the_tunnel_key_is_the_same_in_every_release_and_takes_the_machine_id() {
    let key = |machine: &str| {
        let node = json!({"metadata": {"name": "a", "uid": "u"}, "status": {"nodeInfo": {"machineID": machine}}});
        tunnel_key(&serde_json::from_value(node).unwrap())
    };
    // The start of `printf fairlead-tunnel-1/a/u/m | sha256sum`.
    assert_eq!(key("m"), [0x12, 0xc8, 0x18, 0x8e, 0x3a, 0x0c, 0x92, 0x27, 0x36, 0x13, 0xc1, 0x6c]);
    assert_ne!(key("n"), key("m"));
}
