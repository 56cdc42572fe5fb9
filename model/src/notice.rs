//! What an operator should know about an object.

use crate::{Kind, Name};

/// It becomes a log line, an Event and a metric.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Notice {
    pub kind: Kind,
    pub object: Name,
    pub reason: &'static str,
    pub message: String,
}

impl Notice {
    pub const UNRESTRICTED_FAMILY: &str = "UnrestrictedFamily";
    pub const RANGES_NOT_ENFORCED: &str = "SourceRangesNotEnforced";
    pub const NODE_NOT_FOUND: &str = "NodeNotFound";
    pub const NODE_WITHOUT_ADDRESS: &str = "NodeWithoutAddress";

    pub fn leaves_something_out(&self) -> bool {
        ![Self::UNRESTRICTED_FAMILY, Self::RANGES_NOT_ENFORCED, Self::NODE_NOT_FOUND, Self::NODE_WITHOUT_ADDRESS]
            .contains(&self.reason)
    }

    pub fn about_service(service: &Name, reason: &'static str, message: String) -> Self {
        Self { kind: Kind::Service, object: service.clone(), reason, message }
    }
}
