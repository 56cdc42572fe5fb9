//! What the stories share. An API server is slow in the guest, so Services come from manifests.

use std::fs;
use std::process::Command;

pub use lab::Protocol::{Sctp, Tcp, Udp};
pub use lab::*;
pub use serde_json::json;

pub fn publish(lab: &Lab<'_>, service: Service) -> Service {
    publish_objects(lab, &service.name, &service.objects());
    service
}

/// Writes a manifest, in one step.
pub fn publish_objects(lab: &Lab<'_>, name: &str, objects: &[serde_json::Value]) {
    let text: String = objects.iter().map(|object| format!("---\n{object}\n")).collect();
    let draft = lab.folder.join("draft");
    fs::write(&draft, text)
        .and_then(|()| fs::rename(draft, lab.folder.join(format!("{name}.yaml"))))
        .expect("a manifest is saved");
}

/// Starts the subject on node1, and waits for its first sync.
#[track_caller]
pub fn start<'a>(lab: &'a Lab<'_>, flags: &[&str]) -> Proxy<'a> {
    spawn(lab, flags).synced(&Family::ALL)
}

pub fn spawn<'a>(lab: &'a Lab<'_>, flags: &[&str]) -> Proxy<'a> {
    spawn_on(lab, &lab.node1, flags)
}

pub fn spawn_on<'a>(lab: &Lab<'_>, node: &'a Host, flags: &[&str]) -> Proxy<'a> {
    let mut command = lab.subject.command(node);
    command.arg("--manifests").arg(&lab.folder).arg(Lab::cluster_cidr_flag()).args(flags);
    Proxy::spawn(node, &mut command)
}

pub fn load_modules(names: &[&str]) {
    run("modprobe", &[&["--all"], names].concat());
}

#[track_caller]
pub fn run(name: &str, arguments: &[&str]) {
    let status = Command::new(program(name)).args(arguments).status().expect("the program starts");
    assert!(status.success(), "{name} {arguments:?} failed");
}

pub fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("cannot read {path}: {error}")).trim().into()
}
