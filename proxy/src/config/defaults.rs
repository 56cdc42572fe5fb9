//! What Services get unless they say otherwise: `--service-default`, and the scheduler of an ipvs configuration.

use model::{Algorithm, Annotations, Lack};

use super::given::Given;
use super::{Mode, annotations};

pub fn lacks(mode: Mode) -> Vec<Lack> {
    let lack = Lack {
        algorithms: &[Algorithm::Hash, Algorithm::SourceHash, Algorithm::LeastConnections],
        only_with_affinity: false,
        why: "the iptables mode offers only weights; use the nftables or the ebpf mode",
    };
    Vec::from_iter((mode == Mode::Iptables).then_some(lack))
}

/// With what has become of the scheduler, if there is one.
pub fn read(given: &mut Given, mode: Mode) -> (Annotations, Option<String>) {
    let mut defaults = Annotations::NONE;
    for pair in &given.service_defaults {
        let result = match pair.split_once('=') {
            Some((key, text)) => {
                let key = key.trim().trim_start_matches(annotations::PREFIX);
                annotations::set(&mut defaults, key, text).map_err(|error| error.to_string())
            }
            None => Err("must be KEY=VALUE, such as algorithm=hash".into()),
        };
        given.errors.extend(result.err().map(|cause| format!("invalid value {pair:?} for --service-default: {cause}")));
    }
    let has_socket_path = mode == Mode::Ebpf && given.text("ebpf-socket-scope") != "none";
    if defaults.avoid_failing_backends.take_if(|it| *it && !has_socket_path).is_some() {
        given
            .warnings
            .push("the default avoid-failing-backends has no effect without the ebpf mode's socket path".into());
    }
    let scheduler = given.text("ipvs-scheduler").to_owned();
    let outcome = match defaults.algorithm {
        _ if scheduler.is_empty() => None,
        _ if !given.names_ipvs => {
            given.warnings.push("ipvs.scheduler has no effect unless the mode is ipvs; use --service-default".into());
            None
        }
        Some(own) => {
            Some(format!("the scheduler {scheduler:?} gives way to --service-default algorithm={}", own.name()))
        }
        None => {
            let nearest = *defaults.algorithm.insert(annotations::nearest_to_scheduler(&scheduler));
            Some(format!("the scheduler {scheduler:?} becomes the default algorithm {}", nearest.name()))
        }
    };
    given.warnings.extend(in_vain(&defaults).map(String::from));
    (defaults, outcome)
}

fn in_vain(defaults: &Annotations) -> impl Iterator<Item = &'static str> {
    let algorithm = defaults.algorithm.unwrap_or_default();
    let cases = [
        (
            algorithm.is_hash() && defaults.hash_table_size.is_some(),
            "the default hash-table-size holds only for Services that ask for a hash themselves, as the others get no table",
        ),
        (
            algorithm.is_hash() && defaults.slow_start.is_some_and(|it| !it.is_zero()),
            "the default slow-start has no effect on Services with the default algorithm, which is a hash",
        ),
        (
            algorithm != Algorithm::Random && defaults.avoid_failing_backends == Some(true),
            "the default avoid-failing-backends has no effect on Services with the default algorithm, which is not random",
        ),
    ];
    cases.into_iter().filter_map(|(holds, warning)| holds.then_some(warning))
}
