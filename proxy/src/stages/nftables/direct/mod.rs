//! Direct return's part of the table. It is there only on a node with `--direct-return`.

mod fragments;
mod hooks;
mod ingress;
mod port;
mod readings;
mod sets;

pub use self::fragments::Gathering;
pub use self::hooks::{hooked_chains, keep_token_for_probes};
pub use self::port::{Steering, elements};
pub use self::readings::Answer;
pub use self::sets::DirectSet;

#[derive(Clone, Copy, Debug, Default)]
pub struct DirectOptions {
    /// Whether `nf_conntrack_tcp_loose` is off, so that any packet of an unknown connection is invalid.
    pub is_strict: bool,
}
