//! The algorithms beside random draws and kube-proxy: what they do to traffic, and what they cost.

mod costs;
mod slow_backend;
mod spread;

use lab::{ControlPlane, Endpoint, Family, Lab, Mode, Protocol, Service, Subject, Wiring};

use crate::cluster::Size;
use crate::figures::{Row, Section};
use crate::manifests;

/// How a Service comes by its algorithm.
#[derive(Clone, Copy, PartialEq)]
enum Asked {
    Nothing,
    Own(&'static str),
    DefaultHash,
}

const LEAST_CONNECTIONS: Asked = Asked::Own("least-connections");

/// One contender with one algorithm.
struct Trial<'a> {
    lab: &'a Lab<'a>,
    asked: Asked,
    /// On the client's node.
    replicas: Vec<Endpoint>,
}

impl Asked {
    fn name(self) -> &'static str {
        match self {
            Self::Nothing => "random",
            Self::Own(algorithm) => algorithm,
            Self::DefaultHash => "default hash",
        }
    }

    fn flags(self) -> &'static [&'static str] {
        if self == Self::DefaultHash { &["--service-default=algorithm=hash"] } else { &[] }
    }

    fn hashes_flows(self) -> bool {
        [Self::Own("hash"), Self::DefaultHash].contains(&self)
    }
}

impl Trial<'_> {
    /// With every kind of frontend. It is not applied yet.
    fn service(&self, name: &str, backends: usize) -> Service {
        let service = self.lab.service(name, Protocol::Tcp).in_families(&[Family::V4]).exposed();
        let service = service.to_endpoints(self.replicas[..backends].to_vec());
        if let Asked::Own(algorithm) = self.asked { service.asking("algorithm", algorithm) } else { service }
    }

    fn served(&self, service: Service) -> Service {
        let service = self.lab.apply(service);
        self.lab.settle();
        service
    }
}

/// A section for each mode that has algorithms, and one for their cost as the default of many Services.
pub fn run(subjects: &[Subject]) -> Vec<Section> {
    let api = ControlPlane::start();
    let all = [Asked::Nothing, Asked::Own("hash"), Asked::Own("source-hash"), Asked::DefaultHash, LEAST_CONNECTIONS];
    let of_subject = |subject: &Subject| {
        let peer = subjects.iter().filter(|it| !it.is_fairlead() && it.mode == subject.mode);
        let trials = all.map(|asked| (*subject, asked)).into_iter().chain(peer.map(|it| (*it, Asked::Nothing)));
        let rows = trials.map(|(subject, asked)| measure(&Lab::new(&api, subject, Wiring::Bridge), asked));
        Section::new(format!("Balancing in the {subject} mode"), rows)
    };
    let mut sections =
        Vec::from_iter(subjects.iter().filter(|it| it.is_fairlead() && !it.is_iptables()).map(of_subject));
    drop(api);

    let (size, nftables) = (Size { services: 10_000, endpoints: 5 }, Subject::fairlead(Mode::Nftables));
    let (api, folder) = (ControlPlane::without_api(), manifests::fillers(size));
    let with_default = |algorithm| {
        let flag = format!("--service-default=algorithm={algorithm}");
        manifests::row(algorithm, &Lab::new(&api, nftables, Wiring::Bridge), size, folder.path(), &[&flag])
    };
    let rows = || ["random", "hash", "least-connections"].map(with_default);
    sections.extend(subjects.contains(&nftables).then(|| Section::new(format!("A default for {size}"), rows())));
    sections
}

fn measure(lab: &Lab<'_>, asked: Asked) -> Row {
    let mut row = Row::new(if lab.subject.is_fairlead() { asked.name().into() } else { lab.subject.to_string() });
    let trial = Trial { lab, asked, replicas: lab.replicas(&lab.a2, 101) };
    let _proxy = lab.start(asked.flags());
    if asked != Asked::Nothing {
        costs::of_a_connect(&trial, &mut row);
    }
    if asked.hashes_flows() {
        costs::of_an_update(&trial, &mut row);
        spread::flows_moved(&trial, &mut row);
    }
    // All connections come from one address.
    if asked != Asked::Own("source-hash") {
        spread::busiest_backend(&trial, &mut row);
    }
    if [Asked::Nothing, LEAST_CONNECTIONS].contains(&asked) {
        slow_backend::measure(&trial, &mut row);
    }
    row
}
