//! The running agent, as those who answer for it see it. Nothing here passes through the sync loop.

use std::sync::Arc;

use model::{Family, Model, PerFamily, ServicePort};
use parking_lot::RwLock;

use crate::config::Config;
use crate::health::Health;
use crate::history::History;
use crate::metrics::Metrics;
use crate::source::Freshness;
use crate::stages::edge::Keeper;
use crate::stages::survey::Surveyor;
use crate::stages::{PortStatus, SharedStage, Tables};

/// Whoever holds the model's or a table's lock holds the loop up. So copy what is needed, and let go.
pub struct View {
    pub config: Config,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
    pub freshness: Arc<Freshness>,
    pub model: Arc<RwLock<Model>>,
    /// Those that have a lane.
    pub families: Vec<Family>,
    pub tables: Tables,
    /// Those beside the rules.
    pub stages: PerFamily<Vec<SharedStage>>,
    pub surveyor: Surveyor,
    pub edge: Option<Arc<Keeper>>,
    pub history: Arc<History>,
}

impl View {
    /// Served or not.
    pub fn ports(&self, family: Family) -> Vec<Arc<ServicePort>> {
        self.tables[family].read().all_ports().cloned().collect()
    }

    /// Blocks while a stage writes. Call it with no lock held.
    pub fn status(&self, port: &ServicePort) -> PortStatus {
        let mut status = PortStatus::default();
        self.stages[Family::of(port.cluster_ip)].iter().for_each(|stage| stage.lock().status(port, &mut status));
        status
    }

    /// Runs `question` where it cannot delay the watches or the health port.
    pub async fn ask<T: Send + 'static>(self: &Arc<Self>, question: impl FnOnce(&Self) -> T + Send + 'static) -> T {
        let view = self.clone();
        crate::off_thread(move || question(&view)).await
    }
}
