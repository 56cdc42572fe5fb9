//! What an algorithm adds to a connect and to an update.

use std::time::{Duration, Instant};

use super::Trial;
use super::spread::backend_of;
use crate::connects;
use crate::figures::{Measure, Row, milliseconds, poll};

const LIMIT: Duration = Duration::from_secs(20);

/// Both Services have the same five backends, on the same node.
pub fn of_a_connect(trial: &Trial<'_>, row: &mut Row) {
    let services = [trial.service("asking", 5), trial.service("random", 5).asking("algorithm", "random")];
    let ways = services.map(|it| (&trial.lab.client, trial.served(it).cluster().addresses[0]));
    row.put(Measure::AlgorithmCost, (0..9).map(|_| connects::medians(ways)).map(|[asking, random]| asking / random));
}

/// The last of 100 backends is replaced by another, and back.
pub fn of_an_update(trial: &Trial<'_>, row: &mut Row) {
    let (lab, service) = (trial.lab, trial.service("updated", 100));
    let versions = [99, 100].map(|last| {
        let mut version = service.clone();
        version.endpoints[99] = trial.replicas[last].clone();
        let (version, name) = (trial.served(version), format!("{}-{last}", lab.a2.name));
        let port = (5000..8000).find(|port| backend_of(lab, &version, *port) == name).expect("some flow leads there");
        (version, port, name)
    });
    let time = |(version, port, name): &(lab::Service, u16, String)| {
        std::thread::sleep(Duration::from_millis(100));
        let (slice, started) = (version.slices().remove(0), Instant::now());
        let answered = std::thread::scope(|scope| {
            scope.spawn(|| lab.api.apply(&slice));
            poll(LIMIT, || backend_of(lab, version, *port) == *name)
        });
        milliseconds(answered.expect("the update arrives") - started)
    };
    row.put(Measure::HashedUpdate, versions.iter().cycle().take(40).map(time));
}
