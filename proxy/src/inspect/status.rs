//! `fairlead status`.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Instant;

use model::{Family, Notice};
use reports::status::{FamilyStatus, Remark, Status, Watch};

use crate::health::FamilyHealth;
use crate::view::View;

pub fn gather(view: &View) -> Status {
    let remarks = |leaves_out: bool| {
        Vec::from_iter(
            view.model.read().notices().filter(|it| it.leaves_something_out() == leaves_out).map(Remark::from),
        )
    };
    let (mut left_out, mut warnings) = (remarks(true), remarks(false));
    let families = view.families.iter().map(|family| of_family(view, *family, &mut left_out)).collect();
    left_out.extend(view.freshness.bad_files.lock().iter().map(|it| about_file("BadManifest", it)));
    warnings.extend(view.freshness.misspellings.lock().iter().map(|it| about_file("Misspelling", it)));
    for remarks in [&mut left_out, &mut warnings] {
        remarks.sort();
        remarks.dedup();
    }
    let watches = view.freshness.staleness().into_iter();
    let not_ready = view.health.why_not_ready();
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        node: view.config.settings.node_name.clone(),
        mode: view.config.mode.name().into(),
        rules: view.surveyor.name(),
        healthy: view.health.is_healthy(Instant::now()) && not_ready.is_none(),
        not_ready,
        watches: watches
            .map(|(kind, stale)| Watch { kind: kind.name().into(), stale_seconds: stale.as_secs_f64() })
            .collect(),
        families,
        left_out,
        warnings,
    }
}

fn of_family(view: &View, family: Family, left_out: &mut Vec<Remark>) -> FamilyStatus {
    let (ports, mut services, mut frontends, mut backends) = (view.ports(family), HashSet::new(), 0, 0);
    for port in &ports {
        services.insert(&port.id.service);
        frontends += port.frontends.len();
        backends += port.pool.serving().count();
        if let Some(cause) = view.tables[family].read().why_left_out(port) {
            let message = format!("{} ({family}): {cause}", port.id);
            left_out.push((&Notice::about_service(&port.id.service, "NotProgrammed", message)).into());
        }
    }
    let FamilyHealth { last_sync, waiting_since, failure } = view.health.of(family);
    let behind_seconds = waiting_since.map_or(0.0, |since| since.elapsed().as_secs_f64());
    FamilyStatus {
        family: family.to_string(),
        last_sync,
        failure,
        behind_seconds,
        services: services.len(),
        frontends,
        backends,
    }
}

fn about_file(reason: &str, (path, message): &(PathBuf, String)) -> Remark {
    Remark { kind: "File".into(), name: path.display().to_string(), reason: reason.into(), message: message.clone() }
}
