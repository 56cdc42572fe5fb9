//! The stages that bind the node's ports. Each lets go in `prepare`, as a port may pass to another of them in one round.

mod health_checks;
mod held_ports;

pub use self::health_checks::HealthChecks;
pub use self::held_ports::HeldPorts;
