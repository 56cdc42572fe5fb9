//! Long runs of changes. `LAB_SOAK=1` makes them much longer.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use crate::front::{Fault, Front};
use crate::node::*;
use crate::support::*;

scenarios! {
    incremental_equals_fresh:
        own_feature().not_relayed("its listeners' ports depend on history").except(has_edge, SAME_WITH_EDGE),
    services_that_come_and_go_leave_nothing: slow().own_feature().except(has_edge, SAME_WITH_EDGE),
}

const SERVICES: u16 = 12;

pub fn is_soak() -> bool {
    std::env::var_os("LAB_SOAK").is_some()
}

fn incremental_equals_fresh(lab: &Lab<'_>) {
    let front = Front::start(lab);
    let start = || {
        let mut command = front.command(lab);
        with_choosy_restore(lab, command.arg("--iptables-sync-period=5m"));
        Proxy::spawn(&lab.node1, &mut command)
    };
    let steady = lab.apply(lab.service("steady", Tcp).to(&[&lab.a]));
    let mut proxy = start().synced(&Family::ALL);
    let empty = kernel_state(lab, &proxy);
    let (random, mut objects) = (&mut Rng::with_seed(11), BTreeMap::new());
    let (rounds, steps, faulty) = if is_soak() { (10, 2000, 1700) } else { (1, 500, 400) };
    for _ in 0..rounds {
        for step in 0..steps {
            // The last stretch has no fault, as the recovery from one reads the kernel back and would hide a slip.
            match if step < faulty { random.u16(..steps / 5) } else { u16::MAX } {
                0 => proxy = (drop(proxy), start()).1,
                1 => {
                    let _jam = Jam::new(lab);
                    (0..8).for_each(|_| edit(lab, &mut objects, random));
                }
                2 => {
                    front.fail("watch=true", Fault::Status(410, ""));
                    front.cut();
                    (0..40).for_each(|_| edit(lab, &mut objects, random));
                    front.mend();
                }
                _ => edit(lab, &mut objects, random),
            }
            if step == faulty {
                catch_up(lab, &steady);
            }
        }
        catch_up(lab, &steady);
        let incremental = kernel_state(lab, &proxy);
        assert!(incremental.len() > empty.len() + 10);
        drop(proxy);
        assert_eq!(fairlead(lab, &["--cleanup"]).0, 0);
        lab.node1.sh(&format!("iptables-{} -t mangle -N KUBE-IPTABLES-HINT || true", lab.subject.variant().name()));
        proxy = start().synced(&Family::ALL);
        assert_same(&incremental, &kernel_state(lab, &proxy));
    }
    objects.values().for_each(|object| lab.api.delete(object));
    catch_up(lab, &steady);
    assert_same(&kernel_state(lab, &proxy), &empty);
}

#[track_caller]
fn assert_same(found: &std::collections::BTreeSet<String>, wanted: &std::collections::BTreeSet<String>) {
    assert!(found == wanted, "left over: {:#?}\nmissing: {:#?}", found - wanted, wanted - found);
}

/// Moves a Service away and back, by both of its kinds of object. Each watch keeps its order.
fn catch_up(lab: &Lab<'_>, steady: &Service) {
    for (port, backend) in [(81, &lab.a2), (80, &lab.a)] {
        let mut service = steady.clone().to(&[backend]);
        service.object["spec"]["ports"][0]["port"] = json!(port);
        let target = lab.apply(service).cluster().port(port);
        for address in target.addresses {
            eventually_within(Duration::from_secs(90), "the proxy catches up", || {
                let outcome = lab.client.probe(address, Tcp);
                require(outcome.backend() == Some(backend.name), &outcome)
            });
        }
    }
    // The agent answers between two syncs, so the last one is over.
    fairlead(lab, &["status"]);
}

/// Writes or deletes one Service or one slice. Slices come and go without regard to their Service.
fn edit(lab: &Lab<'_>, objects: &mut BTreeMap<String, Value>, random: &mut Rng) {
    let number = 10 + random.u16(..SERVICES);
    let mut service = Service::numbered(&format!("s{number}"), number, [Tcp, Udp, Tcp, Sctp][usize::from(number % 4)]);
    let object = if random.u8(..3) == 0 {
        if random.bool() {
            let ranges =
                random.choose_multiple(["10.0.0.0/8", "10.1.0.0/16", "192.0.2.0/28", "fd00::/16"], number as usize % 3);
            service = service.exposed().with(json!({"loadBalancerSourceRanges": ranges}));
            service = if random.bool() { service.external_local() } else { service };
        }
        service = if random.u8(..4) == 0 { service.with(json!({"externalIPs": ["198.51.100.250"]})) } else { service };
        service = if random.u8(..4) == 0 { service.internal_local() } else { service };
        let wishes = [
            ("algorithm", ["hash", "source-hash", "least-connections"]),
            ("hash-table-size", ["7", "31", "31"]),
            ("shares", ["*1=0", "*2=30", "*=100"]),
        ];
        for (key, values) in wishes {
            service = if random.bool() { service.asking(key, values[random.usize(..3)]) } else { service };
        }
        if random.u8(..4) == 0 { service.sticky(60 * random.u32(1..3)) } else { service }.object
    } else {
        let endpoint = |random: &mut Rng| {
            let last = random.u8(100..130);
            let fields = json!({"nodeName": random.choice(["node1", "node2"])});
            let addresses =
                PerFamily::from_fn(|it| ip(&it.pick(format!("10.244.1.{last}"), format!("fd00:244:1::{last}"))));
            Endpoint { addresses, fields }.named(&format!("pod-{}", random.u8(..4))).conditions(
                random.u8(..4) > 0,
                random.bool(),
                random.bool(),
            )
        };
        service.endpoints = (0..random.choice([0, 1, 2, 3, 5, 20]).unwrap()).map(|_| endpoint(random)).collect();
        service.target_port = 8080 + random.u16(..2);
        service.slices_named(random.choice(["one", "two"]).unwrap()).swap_remove(random.usize(..2))
    };
    let name = object["metadata"]["name"].to_string();
    match objects.remove(&name) {
        Some(old) if random.u8(..5) == 0 => lab.api.delete(&old),
        _ => {
            lab.api.apply(&object);
            objects.insert(name, object);
        }
    }
}

fn services_that_come_and_go_leave_nothing(lab: &Lab<'_>) {
    const ALIVE: u32 = 100;
    let (warm_up, rounds) = if is_soak() { (50, 2000) } else { (8, 24) };
    let path = lab.folder.join("services.yaml");
    save(&path, &[]);
    let proxy = Proxy::spawn(&lab.node1, manifests_command(lab, &path).arg("--service-metrics")).synced(&Family::ALL);
    let turn = |round: u32| {
        let service = |index: u32| {
            let (unique, protocol) = (round * ALIVE + index, if index.is_multiple_of(4) { Udp } else { Tcp });
            let mut service =
                Service::numbered(&format!("s{unique}"), (unique % 60_000) as u16 + 1, protocol).in_families(&[V4]);
            if index % 10 == 1 {
                service.object["spec"]["ports"][0]["nodePort"] = json!(30_000 + unique % 2000);
                service = service.sticky(60 + unique % 5000).with(json!({"type": "NodePort"}));
            }
            service.to(&[&lab.a, &lab.b])
        };
        save(&path, &Vec::from_iter((0..ALIVE).flat_map(|index| service(index).objects())));
        let last = service(ALIVE - 1).cluster().addresses[0];
        eventually("the new Services answer", || {
            let outcome = lab.client.probe_with(None, last, Tcp, Duration::from_millis(30));
            require(matches!(outcome.backend(), Some("a" | "b")), &outcome)
        });
    };
    let usage = || {
        let metrics = proxy.metrics();
        let (memory, descriptors) = (metrics.sum("process_resident_memory_bytes"), metrics.sum("process_open_fds"));
        [memory, descriptors, metrics.0.lines().count() as f64, kernel_state(lab, &proxy).len() as f64]
    };
    for round in 0..warm_up {
        turn(round);
        // The rules answer before the NodePorts are held again, so a count taken in between lacks their descriptors.
        eventually("the whole change is written", || {
            let pending = proxy.metrics().sum("kubeproxy_sync_proxy_rules_service_changes_pending");
            require(pending == 0.0, pending)
        });
    }
    let warm = usage();
    (warm_up..warm_up + rounds).for_each(turn);
    eventually("memory, descriptors, series and kernel objects are within 10 %", || {
        let now = usage();
        require(now.iter().zip(warm).all(|(now, warm)| *now <= warm * 1.1), (warm, now))
    });
    eprintln!("{}: memory, descriptors, series and kernel objects went from {warm:?} to {:?}", lab.subject, usage());
}
