mod hashes;
mod least_connections;
mod weights;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::objects::{Endpoint, Service};
use crate::*;

/// A model with the one Service `web`, which has a TCP and a UDP port.
struct Rig(Model);

fn address(host: u16) -> IpAddr {
    let [high, low] = host.to_be_bytes();
    [10, 0, high, low].into()
}

fn backend(host: u16) -> SocketAddr {
    SocketAddr::new(address(host), 80)
}

fn endpoints(hosts: impl IntoIterator<Item = u16>) -> Vec<Endpoint> {
    hosts.into_iter().map(address).map(samples::endpoint).collect()
}

fn with(algorithm: Algorithm) -> Annotations {
    Annotations { algorithm: Some(algorithm), ..Annotations::NONE }
}

fn shares(groups: &[(&str, u8)]) -> Option<Shares> {
    Some(Shares(groups.iter().map(|(pattern, percent)| Share::new(pattern, *percent)).collect()))
}

impl Rig {
    fn new(annotations: Annotations) -> Self {
        Self::of(samples::settings(), |it| it.annotations = Some(annotations.into()))
    }

    fn of(settings: Settings, edit: impl FnOnce(&mut Service)) -> Self {
        let mut model = Model::new(settings);
        model.apply(Update::Object(samples::service("web", [10, 96, 0, 1].into(), 2, edit)));
        Self(model)
    }

    /// Returns the TCP port's pool.
    fn set(&mut self, endpoints: Vec<Endpoint>) -> Pool {
        self.0.apply(Update::Object(samples::slice("web", "web", 2, endpoints)));
        self.port().pool.clone()
    }

    fn ports(&mut self) -> Vec<Arc<ServicePort>> {
        self.0.settle();
        Family::ALL.into_iter().flat_map(|family| self.0.ports(family)).cloned().collect()
    }

    fn port(&mut self) -> Arc<ServicePort> {
        self.ports().swap_remove(0)
    }

    fn shares(&mut self) -> BTreeMap<SocketAddr, f64> {
        self.port().pool.shares(List::Cluster).collect()
    }

    fn reasons(&self) -> Vec<&'static str> {
        self.0.notices().map(|it| it.reason).collect()
    }
}

#[test]
fn a_service_that_asks_for_nothing_has_a_plain_pool() {
    let asks = Annotations { shares: shares(&[]), slow_start: Some(Default::default()), ..with(Algorithm::Random) };
    let pool = Rig::new(asks).set(endpoints(1..=3));
    assert_eq!(pool, Pool::new(pool.all()));
}

#[test]
fn what_the_node_lacks_is_said_once_for_a_default_and_else_for_the_service() {
    let lack = |only_with_affinity| Lack { algorithms: &Algorithm::HASHES, only_with_affinity, why: "no" };
    let outcome = |defaults, own: Annotations, lack, affinity| {
        let settings = Settings { defaults, lacks: vec![lack], ..samples::settings() };
        let mut rig = Rig::of(settings, |it| (it.annotations, it.affinity_seconds) = (Some(own.into()), affinity));
        (rig.set(endpoints(1..=3)).algorithm(), Vec::from_iter(rig.0.notices().map(|it| it.kind)))
    };
    let (hash, none) = (|| with(Algorithm::Hash), || Annotations::NONE);
    assert_eq!(outcome(hash(), none(), lack(false), None), (Algorithm::Random, vec![Kind::Node]));
    assert_eq!(outcome(none(), hash(), lack(false), None), (Algorithm::Random, vec![Kind::Service]));
    assert_eq!(outcome(none(), hash(), lack(true), None), (Algorithm::Hash, vec![]));
    assert_eq!(outcome(none(), hash(), lack(true), Some(9)), (Algorithm::Random, vec![Kind::Service]));
}

#[test]
fn annotations_that_cannot_go_together_are_named() {
    let (slow_start, avoid_failing_backends) = (Some(std::time::Duration::from_secs(9)), Some(true));
    let conflicts = [
        Annotations { slow_start, ..with(Algorithm::Hash) },
        Annotations { avoid_failing_backends, ..with(Algorithm::SourceHash) },
        Annotations { avoid_failing_backends, ..with(Algorithm::LeastConnections) },
        Annotations { hash_table_size: Some(31), ..Annotations::NONE },
    ];
    for annotations in conflicts {
        let mut rig = Rig::new(annotations);
        rig.set(endpoints(1..=3));
        assert!(!rig.port().avoids_failing);
        assert_eq!(rig.reasons(), [Notice::INEFFECTIVE_ANNOTATION]);
    }
}

#[test]
fn hints_are_passed_over_while_they_leave_too_few() {
    let mut all = endpoints(1..=6);
    for (at, endpoint) in all.iter_mut().enumerate() {
        (endpoint.hinted_here, endpoint.zone_hints) =
            (Some(at == 0), objects::ZoneHints::new([if at < 3 { "here" } else { "there" }.into()].into()));
    }
    let in_a_zone = |annotations| {
        let mut rig = Rig::new(annotations);
        let node = objects::Content::Node(objects::Node { zone: Some("here".into()), ..Default::default() }.into());
        rig.0.apply(Update::Object(Object { content: node, ..Object::deleted(Kind::Node, Name::new("", "here")) }));
        rig
    };
    for (least, chosen) in [(1, 1), (2, 3), (3, 3), (4, 6), (9, 6)] {
        let mut rig = in_a_zone(Annotations { min_nearby_backends: Some(least), ..Annotations::NONE });
        assert!(rig.set(all.clone()).sorted(List::Cluster).eq((1..=chosen).map(backend)), "{least}");
        let port = rig.port();
        assert_eq!(rig.0.passes_over_hints(&port), least > 1);
    }
    // Pods without a share are none to count.
    for (least, last) in [(1, 3), (2, 6)] {
        let (shares, min_nearby_backends) = (shares(&[("*.1", 0), ("*.2", 0)]), Some(least));
        let pool = in_a_zone(Annotations { shares, min_nearby_backends, ..Annotations::NONE }).set(all.clone());
        assert!(pool.sorted(List::Cluster).eq((3..=last).map(backend)), "{least}");
    }
}
