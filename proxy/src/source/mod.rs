//! Where objects come from: the API server's watches, or manifest files.

mod catalogue;
pub mod client;
pub mod documents;
mod freshness;
pub mod manifests;
mod spelling;
pub mod watch;
pub mod wire;

pub use freshness::Freshness;
pub use wire::Encoding;

/// Carries updates to the sync loop. One message is applied whole, and a full channel slows the source down.
pub type Sink = tokio::sync::mpsc::Sender<Vec<crate::model::Update>>;
