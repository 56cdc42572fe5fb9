//! The two builds of an upgrade.

use std::path::PathBuf;
use std::process::Command;

use crate::support::*;

#[derive(Clone, Copy, Debug)]
pub enum Build {
    Release,
    Current,
}

pub fn release() -> Option<PathBuf> {
    std::env::var_os("LAB_RELEASE").map(PathBuf::from)
}

impl Build {
    fn binary(self) -> PathBuf {
        match self {
            Self::Release => release().expect("LAB_RELEASE names the release's binary"),
            Self::Current => program("fairlead"),
        }
    }

    /// The program on node1, with no argument.
    pub fn command(self, lab: &Lab<'_>) -> Command {
        lab.node1.command(self.binary())
    }

    pub fn spawn<'a>(self, lab: &'a Lab<'_>, flags: &[&str]) -> Proxy<'a> {
        let mut command = lab.subject.command_of(&self.binary(), &lab.node1);
        command.arg("--kubeconfig").arg(lab.api.kubeconfig("proxy")).arg(Lab::cluster_cidr_flag()).args(flags);
        Proxy::spawn(&lab.node1, &mut command)
    }

    #[track_caller]
    pub fn start<'a>(self, lab: &'a Lab<'_>, flags: &[&str]) -> Proxy<'a> {
        ready(lab, self.spawn(lab, flags))
    }
}

/// Waits until every path of the subject takes new flows.
#[track_caller]
pub fn ready<'a>(lab: &Lab<'_>, proxy: Proxy<'a>) -> Proxy<'a> {
    let proxy = proxy.synced(&Family::ALL);
    proxy.counts("fairlead_edge_ready", if lab.subject.edge.is_some() { 2.0 } else { 0.0 });
    proxy
}
