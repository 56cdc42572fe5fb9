use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::{IpAddr, SocketAddr};

use super::objects::{Content, Endpoint};
use super::*;

const CLUSTER_IP: [u8; 4] = [10, 96, 0, 1];

fn settled(objects: impl IntoIterator<Item = Object>) -> Model {
    let mut model = Model::new(samples::settings());
    model.apply(Update::LocalAddresses(vec![[192, 0, 2, 1].into()]));
    objects.into_iter().for_each(|object| model.apply(Update::Object(object)));
    model.settle();
    model
}

/// The ports by id, with the slots that are drawn at random in the order that a first start gives them.
fn contents(table: &Table) -> BTreeMap<PortId, ServicePort> {
    let afresh = |port: &ServicePort| {
        let mut port = port.clone();
        port.pool.keep_slots(&Pool::default());
        port
    };
    table.ports().map(|port| (port.id.clone(), afresh(port))).collect()
}

#[test]
fn the_changes_always_add_up_to_a_fresh_table() {
    let mut random = fastrand::Rng::with_seed(11);
    let (mut objects, mut model) = (BTreeMap::<(Kind, Name), Object>::new(), settled([]));
    let mut table = model.table(Family::V4);
    for _ in 0..1500 {
        for _ in 0..random.u8(1..4) {
            let edit = samples::random(|bound| random.u8(..bound));
            let kind = edit.kind;
            objects.insert((kind, edit.name.clone()), edit.clone());
            objects.retain(|_, object| !matches!(object.content, Content::Absent));
            // Sometimes the event is missed, and a relist makes up for it.
            if random.u8(..10) == 0 {
                model.apply(Update::ListStarted(kind));
                objects.values().filter(|it| it.kind == kind).for_each(|it| model.apply(Update::Object(it.clone())));
                model.apply(Update::ListFinished(kind));
            } else {
                model.apply(Update::Object(edit));
            }
        }
        let changes = std::mem::take(&mut model.settle().changes[Family::V4]);
        for (planned, applied) in changes.iter().zip(table.apply(changes.clone())) {
            assert_ne!(planned.old, planned.new);
            assert_eq!(planned.old, applied.old);
        }

        let fresh = settled(objects.values().rev().cloned());
        assert_eq!(contents(&table), contents(&fresh.table(Family::V4)));
        assert_eq!(BTreeSet::from_iter(model.notices()), BTreeSet::from_iter(fresh.notices()));
        let keys = Vec::from_iter(table.ports().flat_map(|port| &port.frontends).map(|frontend| frontend.key));
        assert_eq!((keys.len(), HashSet::<_>::from_iter(keys)), (table.keys().len(), table.keys().collect()));
        for port in table.ports() {
            for list in List::ALL {
                assert_eq!(BTreeSet::from_iter(port.pool.slots(list).map(|it| it.1)), port.pool.sorted(list).collect());
                assert_eq!(port.pool.count(list) > 0, port.frontends.iter().any(|it| it.routes.forwards_to(list)));
            }
        }
    }
}

#[test]
fn only_flows_that_can_move_are_forgotten() {
    let [ready, draining, gone] = [1, 2, 3].map(|host| IpAddr::from([10, 0, 0, host]));
    let endpoints =
        [samples::endpoint(ready), Endpoint { ready: false, terminating: true, ..samples::endpoint(draining) }];
    let service = samples::service("web", CLUSTER_IP.into(), 2, |it| {
        std::sync::Arc::make_mut(&mut it.ports)[1].node_port = Some(30_000)
    });
    let table = settled([service, samples::slice("web", "web", 2, endpoints)]).table(Family::V4);
    let udp = |destination: &str, server| Flow {
        protocol: Protocol::Udp,
        destination: destination.parse().unwrap(),
        server: SocketAddr::new(server, 81),
        is_unanswered: false,
        masqueraded_as: None,
    };
    let tcp = |server, is_unanswered| Flow {
        protocol: Protocol::Tcp,
        server: SocketAddr::new(server, 80),
        is_unanswered,
        ..udp("10.96.0.1:80", server)
    };
    let kept = [
        udp("10.96.0.1:81", ready),
        udp("10.96.0.1:81", draining),
        udp("192.0.2.1:30000", ready),
        udp("10.96.0.9:81", [10, 96, 0, 9].into()),
        tcp(gone, false),
        tcp(ready, true),
        Flow { masqueraded_as: Some([192, 0, 2, 1].into()), ..tcp(ready, false) },
    ];
    let forgotten = [
        udp("10.96.0.1:81", gone),
        udp("10.96.0.1:81", CLUSTER_IP.into()),
        udp("192.0.2.2:30000", ready),
        udp("10.96.0.9:81", ready),
        tcp(gone, true),
        tcp(draining, true),
        Flow { masqueraded_as: Some([192, 0, 2, 2].into()), ..tcp(ready, false) },
    ];
    for (flows, fate) in [(kept, Fate::Keep), (forgotten, Fate::Forget)] {
        flows.iter().for_each(|flow| assert_eq!(table.fate(flow), fate, "{flow:?}"));
    }
}

#[test]
fn a_refused_port_stays_out_through_its_changes() {
    let mut model = settled([samples::service("web", CLUSTER_IP.into(), 2, |_| {})]);
    let mut table = model.table(Family::V4);
    let port = table.ports().next().unwrap().clone();
    table.refuse(&port, "no".into());
    model.apply(Update::Object(samples::slice("web", "web", 2, [samples::endpoint([10, 0, 0, 1].into())])));
    let told = table.apply(std::mem::take(&mut model.settle().changes[Family::V4]));
    assert!(told.len() == 1 && told[0].id != port.id);
    assert!(table.served_in_part().eq([&port.id.service]));
    assert_eq!(table.why_left_out(&port), Some("no"));

    let back = table.readmit(&port.id).unwrap();
    table.apply(vec![back]);
    assert_eq!(contents(&table), contents(&model.table(Family::V4)));
    assert_eq!(table.served_in_part().count(), 0);
}

#[test]
fn a_service_past_the_limits_is_cut_down_and_named() {
    let address = |index: u32| IpAddr::from((0x0b00_0000 + index).to_be_bytes());
    let service = |addresses| {
        samples::service("huge", CLUSTER_IP.into(), 128, |it| it.external_ips = (0..addresses).map(address).collect())
    };
    let local = Endpoint { local: true, ..samples::endpoint(address(9999)) };
    let slice = |count| {
        samples::slice("huge", "huge", 128, (1..count).map(address).map(samples::endpoint).chain([local.clone()]))
    };
    for (addresses, endpoints, notices) in [(512, 15, 0), (50_000, 1000, 2)] {
        let model = settled([service(addresses), slice(endpoints)]);
        assert_eq!(model.notices().filter(|it| it.reason == "TooLarge").count(), notices);
        for port in model.ports(Family::V4) {
            assert_eq!((port.frontends.len(), port.pool.count(List::Cluster)), (513, 15));
            assert!(port.pool.serving().any(|backend| backend.ip() == local.address));
        }
    }
}

#[test]
fn planning_ahead_changes_no_first_plan() {
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..400 {
        let drawn = (0..12).map(|_| samples::random(|bound| random.u8(..bound)));
        let objects = BTreeMap::from_iter(drawn.map(|it| ((it.kind, it.name.clone()), it)));
        let (nodes, mut others): (Vec<_>, Vec<_>) = objects.into_values().partition(|it| it.kind == Kind::Node);
        random.shuffle(&mut others);
        let [ahead, at_once] = [Model::apply_and_plan_ahead, Model::apply].map(|apply| {
            let mut model = Model::new(samples::settings());
            let updates = nodes.iter().cloned().map(Update::Object).chain([Update::ListFinished(Kind::Node)]);
            let updates = updates.chain(others.iter().cloned().map(Update::Object));
            updates.chain(Kind::ALL.map(Update::ListFinished)).for_each(|update| apply(&mut model, update));
            model.settle();
            let ports = BTreeMap::from_iter(model.ports(Family::V4).map(|it| (it.id.clone(), it.clone())));
            (ports, BTreeSet::from_iter(model.notices().cloned()))
        });
        assert_eq!(ahead, at_once);
    }
}
