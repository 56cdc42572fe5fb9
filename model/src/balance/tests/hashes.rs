use super::*;

fn pick(pool: &Pool, client: SocketAddr) -> SocketAddr {
    pool.hashed(List::Cluster, client).next().unwrap()
}

fn as_default(algorithm: Algorithm) -> Rig {
    Rig::of(Settings { defaults: with(algorithm), ..samples::settings() }, |_| {})
}

fn clients(count: u32) -> impl Iterator<Item = SocketAddr> {
    (0..count).map(|it| SocketAddr::new([172, 16, 0, (it % 200) as u8].into(), 32_768 + (it / 200) as u16))
}

/// Nodes of different releases must agree, so a change of these numbers is a fault.
#[test]
fn the_picks_are_those_of_every_release() {
    let picks = |mut rig: Rig, is_v6: bool| {
        let place = |host: u16| if is_v6 { IpAddr::from([0xfd00, 0, 0, 0, 0, 0, 0, host]) } else { address(host) };
        if is_v6 {
            let (service, _) = rig.0.objects_of(&Name::new("lab", "web"));
            let annotations = service.unwrap().annotations.clone();
            rig.0.apply(Update::Object(samples::service("web", place(999), 2, |it| it.annotations = annotations)));
        }
        let pool = rig.set((1..=10).map(place).map(samples::endpoint).collect());
        let host = |backend: SocketAddr| (1..=10).find(|host| place(*host) == backend.ip()).unwrap();
        [0, 1, 2, 3, 4, 5, 6, 7].map(|it| host(pick(&pool, SocketAddr::new(place(100 + it), 40_000 + it))))
    };
    let with_shares =
        Annotations { shares: shares(&[("*1", 40)]), hash_table_size: Some(251), ..with(Algorithm::Hash) };
    let found = [false, true].map(|is_v6| {
        let own = [with(Algorithm::Hash), with(Algorithm::SourceHash), with_shares.clone()].map(Rig::new);
        Vec::from_iter(own.into_iter().chain(Algorithm::HASHES.map(as_default)).map(|rig| picks(rig, is_v6)))
    });
    let v4 = [
        [4, 9, 10, 7, 1, 10, 5, 3],
        [1, 7, 5, 7, 1, 7, 2, 8],
        [2, 5, 1, 1, 3, 6, 5, 1],
        [7, 3, 8, 8, 10, 10, 1, 8],
        [8, 6, 1, 4, 3, 10, 8, 1],
    ];
    let v6 = [
        [4, 1, 5, 2, 6, 5, 3, 9],
        [3, 7, 2, 10, 5, 5, 8, 5],
        [1, 1, 5, 10, 2, 5, 5, 1],
        [6, 10, 3, 10, 8, 9, 2, 7],
        [9, 3, 8, 8, 1, 2, 6, 7],
    ];
    assert_eq!(found, [v4, v6]);
}

#[test]
fn removing_one_of_ten_moves_few_of_the_others_rows() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..100 {
        let hosts = random.choose_multiple(1..2000, 10);
        let mut rig = Rig::new(with(Algorithm::Hash));
        let (before, after) = (rig.set(endpoints(hosts.clone())), rig.set(endpoints(hosts[1..].to_vec())));
        let others = || before.slots(List::Cluster).filter(|(_, it)| *it != backend(hosts[0]));
        let moved = others().filter(|(slot, it)| after.in_slot(List::Cluster, *slot) != Some(*it)).count();
        assert!(moved * 20 < others().count(), "{moved} rows moved for {hosts:?}");
        assert!(before.weights(List::Cluster).all(|(_, rows)| rows == 102 || rows == 103));
    }
}

#[test]
fn a_default_hash_has_one_slot_for_each_backend_and_spreads_evenly() {
    for count in [1, 2, 5, 8, 9, 40] {
        let pool = as_default(Algorithm::Hash).set(endpoints(1..=count));
        assert!(pool.slots(List::Cluster).count() <= usize::from(count) + 1);
        let mut got = BTreeMap::<_, u32>::new();
        clients(1000 * u32::from(count)).for_each(|client| *got.entry(pick(&pool, client)).or_default() += 1);
        assert!(got.len() == count.into() && got.values().all(|it| (880..1120).contains(it)), "{got:?}");
    }
}

#[test]
fn a_source_hash_gives_a_client_one_pod_on_every_port() {
    for mut rig in [Rig::new(with(Algorithm::SourceHash)), as_default(Algorithm::SourceHash)] {
        rig.set(endpoints(1..=7));
        let ports = rig.ports();
        for client in clients(600) {
            let on_udp = pick(&ports[1].pool, SocketAddr::new(client.ip(), 5060));
            assert_eq!((pick(&ports[0].pool, client).ip(), on_udp.port()), (on_udp.ip(), 81));
        }
    }
}

#[test]
fn a_table_that_is_too_small_or_too_large_is_named_and_serves() {
    let sized = |rows| Annotations { hash_table_size: Some(rows), ..with(Algorithm::Hash) };
    for (rows, backends, is_too_small) in
        [(31, 3, false), (31, 4, true), (2, 5, true), (1021, 102, false), (1021, 103, true)]
    {
        let mut rig = Rig::new(sized(rows));
        let pool = rig.set(endpoints(1..=backends));
        assert_eq!(rig.reasons(), Vec::from_iter(is_too_small.then_some(Notice::HASH_TABLE_TOO_SMALL)));
        assert_eq!(pool.sorted(List::Cluster).count(), rows.min(backends.into()) as usize);
    }
    let mut rig = Rig::new(Annotations { shares: shares(&[("*.1", 5)]), ..sized(31) });
    rig.set(endpoints(1..=2));
    assert_eq!(rig.reasons(), [Notice::HASH_TABLE_TOO_SMALL]);

    let mut rig = Rig::of(samples::settings(), |it| {
        (it.annotations, it.external_ips) = (Some(sized(65_537).into()), (100..355).map(address).collect());
    });
    assert_eq!(rig.set(endpoints(1..=2)).count(List::Cluster), 2048);
    assert_eq!(rig.reasons(), [Notice::HASH_TABLE_TOO_LARGE]);
}
