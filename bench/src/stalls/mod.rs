//! Whatever could make one Service's update wait: a read-back, a restart, a wide Service, sweeps and resets.

pub mod read_back;
pub mod resets;
pub mod sweeps;
pub mod wide;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use lab::{ControlPlane, Endpoint, Lab, PerFamily, Proxy, Service, Subject, Wiring};
use serde_json::json;

use crate::cluster::{self, Size};
use crate::figures::{Row, Section, milliseconds, poll};

const LIMIT: Duration = Duration::from_secs(120);

/// A row for each subject, on a fresh node.
fn section(title: &str, subjects: &[Subject], measure: fn(&Lab<'_>, &mut Row) -> Option<()>) -> Section {
    let api = ControlPlane::start();
    let of_subject = |&subject: &Subject| {
        let mut row = Row::new(subject);
        if measure(&Lab::new(&api, subject, Wiring::Bridge), &mut row).is_none() {
            row.over_the_limit = Some(LIMIT.as_secs());
        }
        row
    };
    Section::new(title, subjects.iter().map(of_subject))
}

/// Endpoints that exist nowhere.
fn fillers(numbers: std::ops::Range<u32>) -> impl Iterator<Item = Endpoint> {
    let address = |[_, a, b, c]: [u8; 4]| PerFamily::from_fn(|_| [10, 128 + a, b, c].into());
    numbers.map(move |number| Endpoint { addresses: address(number.to_be_bytes()), fields: json!({}) })
}

fn with_ports(service: Service, count: u32) -> Service {
    let port = |index| json!({"name": format!("p{index}"), "port": 80 + index, "protocol": "TCP"});
    service.with(json!({"ports": Vec::from_iter((0..count).map(port))}))
}

/// The folders in /proc of the proxy's threads that have this name.
fn threads(proxy: &Proxy<'_>, name: &str) -> Vec<PathBuf> {
    let tasks = std::fs::read_dir(format!("/proc/{}/task", proxy.pid())).expect("the proxy runs").flatten();
    let is_named = |task: &PathBuf| std::fs::read_to_string(task.join("comm")).is_ok_and(|it| it.trim() == name);
    tasks.map(|task| task.path()).filter(is_named).collect()
}

/// Moves the first Service between two pods.
struct Bystander<'a> {
    lab: &'a Lab<'a>,
    moves: usize,
}

impl Bystander<'_> {
    /// The milliseconds from before `publish` to the new backend's first answer.
    fn move_once(&mut self, publish: impl FnOnce(Service)) -> Option<f64> {
        self.moves += 1;
        let (lab, started) = (self.lab, Instant::now());
        let backend = if self.moves % 2 == 1 { &lab.a2 } else { &lab.a };
        publish(cluster::service(1).to(&[backend]));
        let answered = poll(LIMIT, || Size { services: 2, endpoints: 1 }.answers(lab, 1, backend))?;
        Some(milliseconds(answered - started))
    }
}
