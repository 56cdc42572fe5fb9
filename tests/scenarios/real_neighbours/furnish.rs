//! Gives a lab node the neighbours' programs, and runs them there.

use crate::support::*;

/// Names the folder that scripts/unpack-neighbours.sh has filled.
pub const PROGRAMS: &str = "LAB_NEIGHBOURS";
/// Arguments of `env`. The caller's environment could name the socket of one of the machine's own daemons.
const ENVIRONMENT: [&str; 4] = ["-i", "PATH=/usr/sbin:/usr/bin", "TMPDIR=/run", "XDG_RUNTIME_DIR=/run"];

pub fn furnish(lab: &Lab<'_>, node: &Host) {
    let programs = std::fs::canonicalize(std::env::var_os(PROGRAMS).expect("a folder of programs")).unwrap();
    node.furnish(&programs, lab.subject.variant().name());
}

pub fn daemon(node: &Host, words: &[&str]) -> Process {
    Process::start("neighbour", node.command("env").args(ENVIRONMENT).args(words))
}

/// Returns what the script printed, as an error if it failed.
pub fn attempt(node: &Host, script: &str) -> Result<String, String> {
    let mut command = node.command("env");
    let (status, text) = crate::node::finish(command.args(ENVIRONMENT).args(["sh", "-ec", script]));
    if status == 0 { Ok(text) } else { Err(text) }
}

#[track_caller]
pub fn run(node: &Host, script: &str) -> String {
    match attempt(node, script) {
        Ok(text) => text,
        Err(text) => panic!("on {}: {script}\n{text}", node.name),
    }
}
