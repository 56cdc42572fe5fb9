//! One writer per node. Until the node is free, an agent keeps its watches warm and touches nothing.

use std::io;
use std::time::Duration;

use tracing::warn;

use crate::config::Config;
use crate::handover::kube_proxy;
use crate::health::{Health, Rival};
use crate::node::lock::WriterLock;

/// It varies, so that two that have let go for each other do not meet again.
const RETRY: Duration = Duration::from_millis(100);
const SURE: u64 = 4;

pub async fn until_free(config: &Config, health: &Health) -> io::Result<WriterLock> {
    let mut in_a_row = 0_u64;
    loop {
        let rival = match WriterLock::try_take()? {
            None => Rival::Fairlead,
            // With the lock held, whatever answers on the proxy's ports is no Fairlead.
            Some(_) if kube_proxy::is_running(config).await => Rival::KubeProxy,
            Some(lock) => {
                if !lock.has_usual_name {
                    warn!(
                        "a program that is not root's holds the socket @fairlead, and is ignored; find it with ss -xap"
                    );
                }
                health.set_rival(None);
                return Ok(lock);
            }
        };
        // Beside kube-proxy, another that stands by holds the lock now and then, for a moment.
        in_a_row = if rival == Rival::Fairlead { in_a_row + 1 } else { 0 };
        if (rival == Rival::KubeProxy || in_a_row >= SURE) && health.set_rival(Some(rival)) != Some(rival) {
            warn!("{} runs on this node; standing by to take over when it ends", rival.name());
        }
        tokio::time::sleep(RETRY.mul_f32(0.5 + fastrand::f32())).await;
    }
}
