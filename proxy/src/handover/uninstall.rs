//! `--uninstall`: gives the node back to kube-proxy. Fairlead's rules serve until kube-proxy's do.

use std::time::Duration;

use model::Family;
use tracing::info;

use super::{Error, kube_proxy, remove_leftovers};
use crate::config::Config;
use crate::node::lock::WriterLock;
use crate::stages::survey::Surveyor;

const RETRY: Duration = Duration::from_millis(500);

pub async fn uninstall(config: &Config) -> Result<(), Error> {
    let mut last_wait = String::new();
    loop {
        // The lock is let go between attempts, so that an agent which is installed again can start.
        let wait = match WriterLock::try_take()? {
            None => "Fairlead's agent to end".to_owned(),
            Some(_lock) => match family_at_risk(config).await? {
                Some(family) => {
                    let address = config.listening.metrics;
                    format!("kube-proxy to report its first {family} sync at http://{address}/metrics")
                }
                None => {
                    return remove_leftovers(config, false).await.inspect(|()| info!("nothing of Fairlead is left"));
                }
            },
        };
        if wait != last_wait {
            info!("waiting for {wait}");
            last_wait = wait;
        }
        tokio::time::sleep(RETRY).await;
    }
}

/// One owners Services only Fairlead's rules serve.
async fn family_at_risk(config: &Config) -> Result<Option<Family>, Error> {
    let [_, ours] = super::find_rules().await;
    for family in Family::ALL {
        if serves(&ours, family).await? && !kube_proxy::has_synced(config, family).await {
            return Ok(Some(family));
        }
    }
    Ok(None)
}

async fn serves(places: &[Surveyor], family: Family) -> Result<bool, Error> {
    for place in places {
        if place.survey(family).await.map_err(std::io::Error::other)?.is_some_and(|frontends| !frontends.is_empty()) {
            return Ok(true);
        }
    }
    Ok(false)
}
