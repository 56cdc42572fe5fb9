//! Random Services, slices and flags. Real probes must agree with the model's own answer, for every subject.
//!
//! `LAB_SEEDS=A..B` tries more than the few that run by default.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use fairlead::config::Config;
use fastrand::Rng;
use model::{Model, Packet, Update, Verdict};

use crate::support::*;

scenarios! {
    packets_go_where_the_model_says: bridged(),
}

const SERVICES: usize = 6;
const BRIDGE: [&str; 2] = ["10.244.1.1", "fd00:244:1::1"];

fn packets_go_where_the_model_says(lab: &Lab<'_>) {
    // Replies to an outsider that was not masqueraded must pass node1 again.
    let back = |family| format!("route add {} via {}\n", lab.outside.addresses[family], lab.node1.addresses[family]);
    lab.node2.ip(&Family::ALL.map(back).concat());
    let seeds = std::env::var("LAB_SEEDS").unwrap_or("1..4".into());
    let (first, end) =
        seeds.split_once("..").and_then(|(a, b)| a.parse().ok().zip(b.parse().ok())).expect("LAB_SEEDS is A..B");

    let blanks: Vec<_> =
        (0..SERVICES).map(|index| lab.service(&format!("s{index}"), [Tcp, Tcp, Udp][index % 3])).collect();
    for seed in first..end {
        let random = &mut Rng::with_seed(seed);
        let flags = random_flags(random);
        let flags: Vec<_> = flags.iter().map(String::as_str).collect();
        let _proxy = lab.spawn(&lab.node1, &flags).synced(&Family::ALL);
        let mut services: Vec<_> =
            blanks.iter().map(|blank| lab.apply(random_service(lab, blank.clone(), random))).collect();
        check(lab, seed, &flags, &services);

        services = services
            .into_iter()
            .map(|it| lab.apply_endpoints(it.to_endpoints(random_endpoints(lab, random))))
            .collect();
        check(lab, seed, &flags, &services);
        services.iter().flat_map(Service::objects).for_each(|object| lab.api.delete(&object));
    }
}

fn random_flags(random: &mut Rng) -> Vec<String> {
    let cidrs = Lab::cluster_cidr_flag();
    let detectors = [
        &*cidrs,
        "",
        "--cluster-cidr=10.244.0.0/16",
        "--detect-local-mode=NodeCIDR",
        "--detect-local-mode=BridgeInterface --pod-bridge-interface=cni0",
        "--detect-local-mode=InterfaceNamePrefix --pod-interface-name-prefix=cn",
    ];
    let addresses = [
        "",
        "--nodeport-addresses=primary",
        "--nodeport-addresses=10.244.0.0/16",
        "--nodeport-addresses=0.0.0.0/0,::/0",
    ];
    let choices = [&detectors[..], &addresses, &["", "", "--masquerade-all"]];
    choices
        .into_iter()
        .filter_map(|options| random.choice(options))
        .flat_map(|it| it.split_whitespace())
        .map(str::to_owned)
        .collect()
}

fn random_service(lab: &Lab<'_>, blank: Service, random: &mut Rng) -> Service {
    let mut service = blank.in_families(random.choice([&[V4, V6][..], &[V6, V4], &[V4], &[V6]]).unwrap());
    if random.u8(..4) > 0 {
        service = service.exposed();
        service = if random.bool() { service.external_local() } else { service };
        let ranges = ["192.0.2.96/28", "192.0.2.0/28", "10.244.1.9/32", "2001:db8::100/128", "fd00:244::/32"];
        let count = random.usize(..6).saturating_sub(2);
        service = service.with(json!({"loadBalancerSourceRanges": random.choose_multiple(ranges, count)}));
    }
    service = if random.u8(..3) == 0 { service.internal_local() } else { service };
    service = if random.u8(..4) == 0 { service.sticky(600) } else { service };
    Service { target_port: 8080 + random.u16(..2), ..service.to_endpoints(random_endpoints(lab, random)) }
}

fn random_endpoints(lab: &Lab<'_>, random: &mut Rng) -> Vec<Endpoint> {
    let (zones, nodes, count) = (random.u8(..3) == 0, random.u8(..5) == 0, random.usize(..=4));
    let hosts = random.choose_multiple([&lab.a, &lab.a2, &lab.b, &lab.b2], count);
    let endpoint = |host: &Host| {
        let mut endpoint = host.endpoint().conditions(random.u8(..3) > 0, random.u8(..4) > 0, random.bool());
        if zones && random.u8(..8) > 0 {
            endpoint = endpoint.for_zone(random.choice(["zone-1", "zone-2"]).unwrap());
        }
        if nodes { endpoint.for_node(random.choice(["node1", "node2"]).unwrap()) } else { endpoint }
    };
    hosts.into_iter().map(endpoint).collect()
}

pub fn model_of(lab: &Lab<'_>, flags: &[&str], services: &[Service]) -> Model {
    let arguments = [&[lab.subject.mode_flag(), "--hostname-override=node1"], flags].concat();
    let mut model = Model::new(Config::from_flags(arguments).unwrap().settings);
    let ranges = json!({"kind": "ServiceCIDR", "metadata": {"name": "kubernetes"}, "spec": {"cidrs": SERVICE_CIDRS}});
    let objects: Vec<_> =
        services.iter().flat_map(Service::objects).chain([lab.node_object(&lab.node1), ranges]).collect();
    fairlead::documents::parse(&documents(&objects), "node1")
        .unwrap()
        .into_iter()
        .for_each(|it| model.apply(Update::Object(it)));
    let local =
        [ip("127.0.0.1"), ip("::1"), lab.node1.addresses[V4], lab.node1.addresses[V6], ip(BRIDGE[0]), ip(BRIDGE[1])];
    model.apply(Update::LocalAddresses(local.into()));
    model.settle();
    model
}

fn check(lab: &Lab<'_>, seed: u64, flags: &[&str], services: &[Service]) {
    let model = model_of(lab, flags, services);
    let tables = &PerFamily::from_fn(|family| model.table(family));
    lab.settle();
    let has_socket_path = lab.subject.mode == Mode::Ebpf && !flags.contains(&"--masquerade-all");
    let clients =
        [(&lab.client, Some("cni0")), (&lab.a, Some("cni0")), (&lab.node1, None), (&lab.outside, Some("eth0"))];
    for service in services {
        let on_bridge = Target::new(
            &PerFamily::from_fn(|it| ip(BRIDGE[it as usize])),
            service.node_port_number(),
            service.protocol,
        );
        let targets = service.frontends(&lab.node1).into_iter().chain([on_bridge, service.cluster().port(81)]);
        // A drop takes time to observe, so a Service's probes run together.
        std::thread::scope(|scope| {
            for destination in targets.flat_map(|target| target.addresses) {
                for (client, interface) in clients {
                    let own = client.addresses[Family::of(destination.ip())];
                    let source =
                        if interface.is_none() && is_on_node1(lab, destination.ip()) { destination.ip() } else { own };
                    let packet = Packet { source, interface, destination, protocol: service.protocol };
                    scope.spawn(move || {
                        let verdict = tables[Family::of(destination.ip())].verdict(&packet);
                        let what = format!(
                            "seed {seed}, {flags:?}: {packet:?} gets {verdict:?}\n{}",
                            json!(service.objects())
                        );
                        eventually(&what, || agrees(lab, client, &packet, &verdict, service, has_socket_path));
                    });
                }
            }
        });
    }
}

fn is_on_node1(lab: &Lab<'_>, address: IpAddr) -> bool {
    let family = Family::of(address);
    address == lab.node1.addresses[family] || address == ip(BRIDGE[family as usize])
}

fn agrees(
    lab: &Lab<'_>,
    client: &Host,
    packet: &Packet<'_>,
    verdict: &Verdict,
    service: &Service,
    has_socket_path: bool,
) -> Result<(), String> {
    let probe = || client.probe_expecting(*verdict == Verdict::Drop, packet.destination, packet.protocol);
    let Verdict::Forward(choices) = verdict else {
        let outcome = probe();
        let is_right = match verdict {
            Verdict::Drop => outcome == Outcome::Silent,
            Verdict::Reject => outcome == Outcome::Refused,
            _ if !is_on_node1(lab, packet.destination.ip()) => outcome.backend() == Some("elsewhere"),
            // The socket that holds a UDP NodePort swallows what reaches it.
            _ => {
                outcome == Outcome::Refused
                    || (outcome == Outcome::Silent && packet.protocol == Udp && lab.subject.is_fairlead())
            }
        };
        return require(is_right, outcome);
    };

    let is_sticky = service.object["spec"]["sessionAffinity"] == "ClientIP";
    let at_socket = has_socket_path
        && packet.protocol == Tcp
        && !is_sticky
        && client.node.is_some()
        && service.cluster().addresses.contains(&packet.destination);
    let answer = |&(backend, masqueraded): &(SocketAddr, bool)| {
        // The node picks its source by the route to the backend, as masquerading does.
        answer_of(lab, packet, backend, if at_socket { packet.interface.is_none() } else { masqueraded })
    };
    let wanted: BTreeSet<_> = choices.iter().map(answer).collect();
    let mut seen = BTreeSet::new();
    for _ in 0..8 * wanted.len() {
        let outcome = probe();
        require(wanted.contains(&outcome), &outcome)?;
        seen.insert(outcome);
    }
    require(seen == wanted || is_sticky, seen)
}

fn answer_of(lab: &Lab<'_>, packet: &Packet<'_>, backend: SocketAddr, masqueraded: bool) -> Outcome {
    let family = Family::of(backend.ip());
    let host = lab.hosts().into_iter().find(|host| host.addresses[family] == backend.ip()).unwrap();
    let source = match host.node {
        _ if !masqueraded && lab.subject.mode != Mode::Userspace => packet.source,
        Some("node1") => ip(BRIDGE[family as usize]),
        _ => lab.node1.addresses[family],
    };
    Outcome::Answered(Answer { backend: host.name.into(), port: backend.port(), source })
}
