//! Algorithms and weights, by annotation and by the node's default.

mod annotations;
mod changes;
mod hashes;
mod least_connections;
mod weights;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use crate::catalogue::Scenario;
use crate::node::*;
use crate::support::*;

pub fn all() -> Vec<Scenario> {
    let all = [annotations::all(), changes::all(), hashes::all(), least_connections::all(), weights::all()];
    all.into_iter().flatten().map(Scenario::own_feature).collect()
}

impl Scenario {
    fn needs_algorithms(self) -> Self {
        self.except(Subject::is_iptables, "the iptables mode offers only weights")
    }
}

/// How many connections each backend has answered.
type Counts = BTreeMap<String, usize>;

/// A pod, the node and a client outside, each with a frontend that it would dial.
fn each_client<'a>(lab: &'a Lab<'_>, service: &Service) -> [(&'a Host, Target); 3] {
    [(&lab.client, service.cluster()), (&lab.node1, service.cluster()), (&lab.outside, service.node_port(&lab.node1))]
}

#[track_caller]
fn name_in(outcome: Outcome) -> String {
    outcome.backend().unwrap_or_else(|| panic!("a backend answers, and not {outcome:?}")).into()
}

fn count(names: impl IntoIterator<Item = String>) -> Counts {
    let mut counts = Counts::new();
    names.into_iter().for_each(|name| *counts.entry(name).or_default() += 1);
    counts
}

/// Makes so many connections, which must all be answered.
#[track_caller]
fn spread(client: &Host, address: SocketAddr, protocol: Protocol, connections: usize) -> Counts {
    count((0..connections).map(|_| name_in(client.probe_once(address, protocol))))
}

/// Waits until `explain` says all of `words`, and the kernel has what it says.
#[track_caller]
fn explains(lab: &Lab<'_>, service: &Service, words: &[&str]) {
    eventually(&format!("explain says {words:?}"), || {
        let text = fairlead(lab, &["explain", &format!("lab/{}", service.name)]).1;
        let frontends = text.matches("\n  kernel: ").count();
        let agrees = frontends > 0 && text.matches("kernel: agrees").count() == frontends;
        require(agrees && words.iter().all(|it| text.contains(it)), format_args!("{text}"))
    });
}
