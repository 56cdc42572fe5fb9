//! Fairlead makes Kubernetes Services work on a node. docs/architecture.md shows the way through.
//!
//! The library exists for the binary and its tests. Its interface is not stable.

mod agent;
pub mod cli;
pub mod config;
mod events;
mod handover;
mod health;
mod history;
mod http;
mod inbox;
mod inspect;
mod log;
mod metrics;
mod node;
mod serve;
mod source;
mod stages;
mod sync;
mod view;

pub use source::client::kubeconfig;
pub use source::{Readable, api, documents, wire};

/// An error's message followed by those of its causes, for libraries whose own message is only a heading.
fn with_causes(error: &dyn std::error::Error) -> String {
    let mut message = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    message
}

/// Runs work that blocks where it cannot delay the watches or the health port.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
