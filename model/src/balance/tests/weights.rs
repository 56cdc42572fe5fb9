use std::time::{Duration, Instant};

use super::*;

/// The canaries are the hosts from 256 to 511.
fn with_canaries(percent: u8) -> Annotations {
    Annotations { shares: shares(&[("pod-10.0.1.*", percent)]), ..Annotations::NONE }
}

fn of_canaries(shares: &BTreeMap<SocketAddr, f64>) -> f64 {
    100.0 * shares.range(backend(256)..backend(512)).map(|(_, share)| share).sum::<f64>()
}

#[test]
fn a_canary_gets_its_percentage_whatever_the_replicas() {
    let mut random = fastrand::Rng::with_seed(5);
    for turn in 0..300 {
        let (percent, canaries) = (random.u8(1..100), random.u16(1..20));
        let others = if turn % 30 == 0 { random.u16(1000..5000) } else { random.u16(1..60) };
        let algorithm = Some(if turn % 2 == 0 { Algorithm::Random } else { Algorithm::Hash });
        let mut rig = Rig::new(Annotations { algorithm, ..with_canaries(percent) });
        let pool = rig.set(endpoints((256..256 + canaries).chain(512..512 + others)));
        let got = of_canaries(&rig.shares());
        assert!((got - f64::from(percent)).abs() <= 0.21, "{got} for {percent} %, {canaries} and {others}");
        assert!(pool.count(List::Cluster) <= 4096.max(2 * usize::from(canaries + others)));
    }
}

#[test]
fn a_share_of_nothing_leaves_the_list_unless_nobody_else_is_there() {
    let of = |groups: &[(&str, u8)], hosts: &[u16]| {
        let mut rig = Rig::new(Annotations { shares: shares(groups), ..Annotations::NONE });
        rig.set(endpoints(hosts.iter().copied()));
        let (shares, udp) = (rig.shares(), rig.ports().swap_remove(1));
        assert!(hosts.iter().all(|host| udp.keeps(SocketAddr::new(address(*host), 81))), "UDP flows stay");
        Vec::from_iter(hosts.iter().map(|host| (100.0 * shares.get(&backend(*host)).unwrap_or(&0.0)).round() as u8))
    };
    assert_eq!(of(&[("*.1", 0)], &[1, 2, 3]), [0, 50, 50]);
    assert_eq!(of(&[("*.1", 100)], &[1, 2, 3]), [100, 0, 0]);
    assert_eq!(of(&[("*.1", 100)], &[2, 3]), [50, 50]);
    assert_eq!(of(&[("*.1", 0), ("*.2", 0)], &[1, 2]), [50, 50]);
    assert_eq!(of(&[("*.1", 10), ("*.2", 30)], &[1, 2]), [25, 75]);
    assert_eq!(of(&[("*.1", 10), ("*.2", 30)], &[1, 3]), [10, 90]);
    assert_eq!(of(&[("*.1", 10), ("*", 30)], &[1, 2]), [25, 75], "the first pattern that matches counts");
}

#[test]
fn shares_hold_among_those_that_a_list_has() {
    let mut rig = Rig::of(samples::settings(), |it| {
        (it.annotations, it.external_local) =
            (Some(Annotations { avoid_failing_backends: Some(true), ..with_canaries(10) }.into()), true);
        std::sync::Arc::make_mut(&mut it.ports)[0].node_port = Some(30_000);
    });
    let mut all = endpoints([1, 2, 3, 256]);
    (all[0].local, all[3].local) = (true, true);
    let pool = rig.set(all.clone());
    assert!(pool.weights(List::Cluster).map(|it| it.1).eq([3, 3, 3, 1]));
    assert!(pool.weights(List::Local).map(|it| it.1).eq([9, 1]));

    let failing = |fails| Update::Failing { frontend: "10.96.0.1:80".parse().unwrap(), backend: backend(256), fails };
    rig.0.apply(failing(true));
    assert!(rig.port().pool.weights(List::Cluster).map(|it| it.1).eq([1, 1, 1]));
    rig.0.apply(failing(false));
    all.iter_mut().for_each(|it| (it.ready, it.terminating) = (false, true));
    assert!(rig.set(all).weights(List::Cluster).map(|it| it.1).eq([3, 3, 3, 1]));
}

#[test]
fn a_change_of_name_alone_counts_only_with_shares() {
    for (annotations, changes) in [(with_canaries(10), 2), (Annotations::NONE, 0)] {
        let mut rig = Rig::new(annotations);
        rig.set(endpoints([1, 256]));
        let mut renamed = samples::slice("web", "web", 2, endpoints([1, 256]));
        let objects::Content::Slice(slice) = &mut renamed.content else { unreachable!() };
        Arc::get_mut(slice).unwrap().roster = Roster::new([["a", "", ""], ["b", "", ""]].into_iter());
        rig.0.apply(Update::Object(renamed));
        assert_eq!(rig.0.settle().changes[Family::V4].len(), changes);
    }
}

#[test]
fn a_new_backend_rises_to_its_weight_and_those_at_the_start_have_it() {
    let (start, period) = (Instant::now(), Duration::from_secs(30));
    let mut rig = Rig::new(Annotations { slow_start: Some(period), ..Annotations::NONE });
    rig.0.set_time(start);
    assert_eq!((rig.set(endpoints(1..=3)).count(List::Cluster), rig.0.due_at()), (3, None));

    rig.set(endpoints(1..=4));
    let mut weights = vec![];
    while let Some(now) = rig.0.due_at() {
        let shares = rig.shares();
        weights.push(10.0 * shares[&backend(4)] / shares[&backend(1)]);
        assert!(now <= start + period);
        rig.0.set_time(now);
        rig.0.settle();
    }
    let wanted = [1, 1, 2, 3, 4, 5, 6, 7, 8, 9].map(f64::from);
    assert!(
        weights.len() == 10 && weights.iter().zip(wanted).all(|(got, it)| (got / it - 1.0).abs() < 0.08),
        "{weights:?}"
    );
    assert_eq!(rig.port().pool.count(List::Cluster), 4);

    // One that has been unready starts again.
    let mut all = endpoints(1..=4);
    all[0].ready = false;
    rig.set(all);
    assert!(rig.set(endpoints(1..=4)).weights(List::Cluster).map(|it| it.1).eq([1, 10, 10, 10]));
    rig.0.apply(Update::Object(Object::deleted(Kind::Service, Name::new("lab", "web"))));
    rig.0.settle();
    assert_eq!(rig.0.due_at(), None);
}

#[test]
fn a_slow_start_keeps_each_groups_percentage() {
    let mut rig = Rig::new(Annotations { slow_start: Some(Duration::from_secs(30)), ..with_canaries(20) });
    rig.0.set_time(Instant::now());
    rig.set(endpoints([1]));
    rig.set(endpoints([1, 2, 256]));
    let shares = rig.shares();
    assert!((of_canaries(&shares) - 20.0).abs() <= 0.2 && shares[&backend(2)] < 0.08, "{shares:?}");
}
