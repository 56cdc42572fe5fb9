//! Every Kubernetes rule, decided once. Pure: no I/O and no clock.
//!
//! Objects go in as [`Update`]s. Out come [`ServicePort`]s with backends, masquerade and drop or reject already
//! resolved, and a [`Host`] for what does not depend on any Service.

mod backends;
mod claims;
mod frontends;
mod host;
mod net;
mod objects;
mod own_node;
mod plan;
mod reasons;
mod state;
mod verdict;

pub use host::{Detector, Dialect, Host, NodePortAddresses, NodePortSelector, PodMatch, Settings};
pub use net::{Family, PerFamily, Protocol, parse_cidr, parse_ip};
pub use objects::{Kind, Name, Object, Readable};
pub use plan::{
    Change, Class, Frontend, FrontendKey, FrontendKind, HealthCheck, List, Notice, PortId, Route, Routes, ServicePort,
};
pub use state::{Delta, Model, Update};
pub use verdict::{Packet, Verdict};

#[cfg(test)]
pub(crate) mod tests;
