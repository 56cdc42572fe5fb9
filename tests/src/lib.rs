//! The lab: two nodes, their pods, an outside client and a real control plane, all in private namespaces.
//!
//! A program that uses it calls [`enter`] first. Failures are panics, which say what was expected and what was seen.

mod backend;
pub mod certificates;
pub mod cluster;
mod control_plane;
mod crowd;
mod expect;
mod fleet;
mod flows;
mod furnish;
mod host;
mod isolation;
mod kubelet;
mod network;
mod ping;
mod probe;
mod programs;
mod sctp;
mod service;
mod subject;
mod tunnel;
mod wait;
mod world;

pub use control_plane::{ControlPlane, NAMESPACE};
pub use expect::Seen;
pub use fleet::Fleet;
pub use flows::{PinnedUdp, Stream, Traffic};
pub use host::{Host, Process};
pub use isolation::{enter, scratch};
pub use kubelet::{Container, Pod};
pub use model::{Family, PerFamily, Protocol};
pub use network::{CLUSTER_CIDRS, SERVICE_CIDRS, Wiring};
pub use ping::{Echo, Ping};
pub use probe::{Answer, Outcome, Target};
pub use programs::program;
pub use service::{Endpoint, Service};
pub use subject::{Hook, Metrics, Mode, Program, Proxy, Subject, Variant};
pub use tunnel::Entrance;
pub use wait::{eventually, eventually_within, holds_for, require, stretched};
pub use world::Lab;
