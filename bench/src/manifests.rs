//! Fairlead alone, from manifest files, at sizes that an API server on this machine could not hold.

use std::path::Path;
use std::time::{Duration, Instant};

use lab::{ControlPlane, Lab, Proxy, Service, Subject, Wiring};

use crate::cluster::{self, Size};
use crate::contender;
use crate::figures::{Measure, Row, Section, milliseconds, poll};
use crate::meter::{Meter, kernel_mib};

const SERVICES_PER_FILE: usize = 1000;
const LIMIT: Duration = Duration::from_secs(120);

pub fn save(folder: &Path, name: &str, services: impl Iterator<Item = Service>) {
    let text = String::from_iter(services.flat_map(|it| it.objects()).map(|object| format!("---\n{object}\n")));
    let draft = folder.join("draft");
    std::fs::write(&draft, text)
        .and_then(|()| std::fs::rename(draft, folder.join(format!("{name}.yaml"))))
        .expect("a file");
}

pub fn run(subjects: &[Subject]) -> [Section; 3] {
    let api = ControlPlane::without_api();
    [1000, 10_000, 100_000].map(|services| Size { services, endpoints: 5 }).map(|size| {
        let folder = fillers(size);
        let row = |it: &Subject| row(&it.to_string(), &Lab::new(&api, *it, Wiring::Bridge), size, folder.path(), &[]);
        Section { size: Some(size), ..Section::new(format!("{size}, from manifests"), subjects.iter().map(row)) }
    })
}

/// A folder with all the Services but the samples.
pub fn fillers(size: Size) -> tempfile::TempDir {
    let folder = tempfile::tempdir_in(lab::scratch()).expect("a folder");
    let fillers = Vec::from_iter((1..=size.services).filter(|number| !size.samples().contains(number)));
    for numbers in fillers.chunks(SERVICES_PER_FILE) {
        save(folder.path(), &numbers[0].to_string(), numbers.iter().map(|number| size.filler(*number)));
    }
    folder
}

pub fn row(name: &str, lab: &Lab<'_>, size: Size, folder: &Path, flags: &[&str]) -> Row {
    let mut row = Row::new(name);
    row.over_the_limit = measure(lab, size, folder, flags, &mut row).is_none().then_some(LIMIT.as_secs());
    row
}

fn measure(lab: &Lab<'_>, size: Size, folder: &Path, flags: &[&str], row: &mut Row) -> Option<()> {
    let publish =
        |name: &str, number, backend| save(folder, name, [cluster::service(number).to(&[backend])].into_iter());
    size.samples().into_iter().for_each(|number| publish(&format!("sample-{number}"), number, &lab.a));
    let (mut meter, kernel_before) = (Meter::new(&lab.node1), kernel_mib());
    let spawn = || {
        Proxy::spawn(
            &lab.node1,
            lab.subject.command(&lab.node1).arg(Lab::cluster_cidr_flag()).arg("--manifests").arg(folder).args(flags),
        )
    };
    let (_proxy, took, cpu) = contender::start(lab, size, &mut meter, LIMIT, spawn)?;
    row.put(Measure::Start, [took.as_secs_f64()]);
    row.put(Measure::StartCpu, [cpu.as_secs_f64()]);
    row.put(Measure::KernelMemory, [kernel_mib() - kernel_before]);
    let mut time = |name: &str, number, backend| {
        meter.rest(LIMIT);
        let started = Instant::now();
        publish(name, number, backend);
        Some(milliseconds(poll(LIMIT, || size.answers(lab, number, backend))? - started))
    };
    let replace = [&lab.a2, &lab.a].into_iter().cycle().take(20).map(|backend| time("sample-1", 1, backend));
    row.put(Measure::Replace, replace.collect::<Option<Vec<_>>>()?);
    let add = (1..=20).map(|index| time("added", size.services + 10 * index, &lab.a));
    row.put(Measure::Add, add.collect::<Option<Vec<_>>>()?);
    row.put(Measure::PeakRss, [meter.peak_rss_mib()]);
    Some(())
}
