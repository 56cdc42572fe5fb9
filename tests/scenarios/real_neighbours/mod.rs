//! Beside the programs that share a real node. `make test-neighbours` unpacks them and runs these.

mod docker;
mod firewalls;
mod furnish;
mod keepalived;
mod plugins;
mod stand_ins;

use crate::catalogue::Scenario;
use crate::doctor;
use crate::support::*;

pub fn all() -> Vec<Scenario> {
    let all = [docker::all(), firewalls::all(), keepalived::all(), plugins::all(), stand_ins::all()];
    let restrict = |scenario: Scenario| {
        scenario
            .bridged()
            .except(|_| std::env::var_os(furnish::PROGRAMS).is_none(), "it belongs to make test-neighbours")
            .not_relayed("relayed traffic is not forwarded")
            .except(|subject| subject.edge == Some(Hook::Xdp), "it does not depend on the hook")
    };
    all.into_iter().flatten().map(restrict).collect()
}

impl Scenario {
    /// For a variation on a scenario that runs against every subject.
    fn once_per_mode(self) -> Self {
        let is_variation = |it: Subject| it.edge.is_some() || it.variant() == Variant::Legacy;
        self.except(is_variation, "a scenario like it covers this subject")
    }
}

/// Services with every kind of frontend, and a backend on each node.
struct Served {
    tcp: Service,
    udp: Service,
    /// Under the Local policy.
    local: Service,
}

impl Served {
    fn new(lab: &Lab<'_>) -> Self {
        let service = |name, protocol| lab.service(name, protocol).exposed().to(&[&lab.a, &lab.b]);
        let local = lab.apply(service("local", Tcp).external_local());
        Self { tcp: lab.apply(service("tcp", Tcp)), udp: lab.apply(service("udp", Udp)), local }
    }

    #[track_caller]
    fn to_everyone(&self, lab: &Lab<'_>) {
        for service in [&self.tcp, &self.udp] {
            for client in [&lab.client, &lab.a, &lab.node1] {
                client.reaches(&service.cluster(), &[&lab.a, &lab.b]);
            }
            for target in [service.node_port(&lab.node1), service.balancer()] {
                lab.outside.reaches_as(&target, &[&lab.a, &lab.b], Seen::Masqueraded);
            }
        }
        lab.client.reaches(&self.tcp.node_port(&lab.node1), &[&lab.a, &lab.b]);
        lab.outside.reaches_as(&self.local.balancer(), &[&lab.a], Seen::Client);
    }

    fn health_check(&self, lab: &Lab<'_>) -> Target {
        Target::new(&lab.node1.addresses, self.local.health_check_port(), Tcp)
    }
}

/// Starts the proxy anew on a node without its rules, so that the neighbour is now the one who came first.
#[track_caller]
fn start_last<'a>(lab: &'a Lab<'_>, proxy: Proxy<'_>) -> Proxy<'a> {
    proxy.stop();
    let output = lab.subject.command(&lab.node1).arg("--cleanup").output().expect("the program starts");
    let rules = crate::node::all_rules(lab);
    let is_left =
        ["-j FL-", "-j KUBE-SERVICES", "table ip fairlead", "table ip kube-proxy"].map(|it| rules.contains(it));
    assert_eq!(is_left, [false; 4], "{}", String::from_utf8_lossy(&output.stderr));
    lab.start(&[])
}

/// kube-proxy has no doctor.
#[track_caller]
fn doctor_is_calm(lab: &Lab<'_>) {
    if lab.subject.is_fairlead() {
        doctor::finds_nothing(lab);
    }
}

#[track_caller]
fn doctor_finds(lab: &Lab<'_>, status: i32, wanted: &[(&str, &str)]) {
    if lab.subject.is_fairlead() {
        doctor::finds(lab, &[], status, wanted);
    }
}

/// The source address that a backend sees in each family.
#[track_caller]
fn seen_from(client: &Host, target: &Target) -> Vec<std::net::IpAddr> {
    let source = |address: &_| match client.probe_expecting(false, *address, target.protocol) {
        Outcome::Answered(answer) => answer.source,
        other => panic!("{} got {other:?} from {address}", client.name),
    };
    target.addresses.iter().map(source).collect()
}
