//! Guards the node after the take-over, against a kube-proxy that starts later and so cannot stand by.
//!
//! Such a kube-proxy is a mistake, or a roll-back in which both run for a while. Its rules stay while it runs, and the
//! gate, which would outvote it once Fairlead has gone, is left out until the node has been calm.

use std::time::{Duration, Instant};

use model::{Family, PerFamily};
use tracing::warn;

use super::latecomer::Before;
use super::lookout::{Lookout, Sighting};
use super::take_over::TakeOver;
use crate::health::Obstacle;
use crate::stages::nftables::{Error, Kernel};
use crate::stages::survey::Surveyor;

const TICK: Duration = Duration::from_millis(500);
const BUSY_TICK: Duration = Duration::from_millis(200);
/// Longer than a kube-proxy usually takes from its connection to its first rules.
const MEMORY: Duration = Duration::from_secs(30);

pub struct Sentry {
    take_over: TakeOver,
    lookout: Lookout,
    /// In each family owners gate is missing, since when the node has been calm.
    calm_since: PerFamily<Option<Instant>>,
    has_stand_in: PerFamily<bool>,
}

impl Sentry {
    pub async fn run(take_over: TakeOver) {
        let lookout = Lookout::new(take_over.view.families.clone());
        let mut before = Before::now().await;
        take_over.take_all().await;
        let (calm_since, has_stand_in) = Default::default();
        let mut sentry = Self { take_over, lookout, calm_since, has_stand_in };
        let mut remembered = Instant::now();
        loop {
            tokio::time::sleep(TICK).await;
            let afresh = remembered.elapsed() >= MEMORY;
            let sighting = sentry.lookout.look(afresh).await;
            sentry.keep_gates(&sighting);
            if let Some(place) = sighting.rules {
                sentry.outlast(place, &before).await;
            } else if afresh {
                before.advance().await;
                remembered = Instant::now();
            }
        }
    }

    /// How long a kube-proxy may keep its rules, and how long the node must be without one to count as calm.
    fn patience(&self) -> Duration {
        self.take_over.view.config.sync_period.saturating_mul(2)
    }

    /// The patience is limited, as the connection that is taken for kube-proxy's may be another program's.
    async fn outlast(&mut self, place: &str, before: &Before) {
        let (latecomer, since) = (before.latecomer().await, Instant::now());
        let message = format!(
            "kube-proxy has written rules to {place} since Fairlead started, which may outvote Fairlead's; they are removed when it ends, so keep it off this node"
        );
        self.take_over.view.health.set_obstacle(Obstacle::OtherProxy, Some(message.clone()));
        self.take_over.reporter.announce(true, "AnotherProxy", message);
        while since.elapsed() < self.patience() && !latecomer.has_ended().await {
            tokio::time::sleep(BUSY_TICK).await;
        }
        self.take_over.take_all().await;
        self.lookout.look(true).await;
        self.calm_since = PerFamily::from_fn(|family| self.calm_since[family].map(|_| Instant::now()));
    }

    fn keep_gates(&mut self, sighting: &Sighting) {
        let Some(mut kernel) = self.lookout.kernel.take_if(|_| self.take_over.view.surveyor == Surveyor::Nftables)
        else {
            return;
        };
        let mut failure = None;
        for family in self.take_over.view.families.clone() {
            if let Err(error) = self.keep_gate(&mut kernel, family, sighting) {
                failure = Some(format!(
                    "other programs' nat rules go before {family} Services, as the gate is missing: {error}"
                ));
            }
        }
        self.take_over.view.health.set_obstacle(Obstacle::NoGate, failure);
        self.lookout.kernel = Some(kernel);
    }

    fn keep_gate(&mut self, kernel: &mut Kernel, family: Family, sighting: &Sighting) -> Result<(), Error> {
        if family == Family::V4 && sighting.lacks_marker && sighting.rules.is_none() {
            kernel.ensure_marker(family)?;
        }
        if !sighting.lacks_gate[family] && sighting.rules.is_none() {
            self.calm_since[family] = None;
            if self.has_stand_in[family] {
                kernel.remove_stand_in_gate(family)?;
                self.has_stand_in[family] = false;
            }
            return Ok(());
        }
        let calm_since = *self.calm_since[family].get_or_insert_with(Instant::now);
        if sighting.rules.is_none() && calm_since.elapsed() >= self.patience() {
            return kernel.ensure_gate(family).map(drop);
        }
        let stand_in = if self.has_stand_in[family] { Ok(()) } else { self.add_stand_in(kernel, family) };
        if sighting.rules.is_some() {
            kernel.remove_gate(family)?;
        }
        stand_in
    }

    fn add_stand_in(&mut self, kernel: &mut Kernel, family: Family) -> Result<(), Error> {
        kernel.add_stand_in_gate(family)?;
        self.has_stand_in[family] = true;
        warn!(%family, "kube-proxy or another program has touched the gate; a stand-in serves until the node is calm");
        self.take_over.sweeper.sweep_everything();
        Ok(())
    }
}
