//! When a sync loop without updates wakes. A wake from idle costs more than the look for drift that follows it.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, sleep, sleep_until, timeout};

/// However fast commits and updates come, drift is looked for no more often than this.
pub const DRIFT_PAUSE: Duration = Duration::from_millis(100);
/// While alert, and where no commit is announced.
const TICK: Duration = Duration::from_millis(250);
/// For what is never announced: BPF links and maps, and the periodic comparison.
const IDLE_TICK: Duration = Duration::from_millis(750);
/// Long enough to see a comparison end that a commit has set off.
const ALERTNESS: Duration = Duration::from_secs(2);

pub struct Alarm {
    /// Readable when a program commits to nftables.
    bell: Option<AsyncFd<OwnedFd>>,
    deaf_until: Instant,
    alert_until: Instant,
}

impl Alarm {
    /// Must be called within the runtime that waits.
    pub fn new(bell: Option<OwnedFd>) -> Self {
        // SAFETY: the descriptor is owned, and nothing replaces it.
        let bell = bell.and_then(|it| unsafe { AsyncFd::register_with_interest(it, Interest::READABLE) }.ok());
        Self { bell, deaf_until: Instant::now(), alert_until: Instant::now() }
    }

    pub fn stay_alert(&mut self) {
        self.alert_until = Instant::now() + ALERTNESS;
    }

    /// Ends at a commit, or at the next tick.
    pub async fn ring(&mut self, at_most: Duration) {
        let Some(bell) = &self.bell else { return sleep(TICK.min(at_most)).await };
        let tick = if Instant::now() < self.alert_until { TICK } else { IDLE_TICK };
        let commit = async {
            if Instant::now() < self.deaf_until {
                sleep_until(self.deaf_until).await;
            }
            // An overflow of the queue shows as an error.
            bell.ready(Interest::READABLE | Interest::ERROR).await.map(|mut ready| ready.clear_ready())
        };
        if timeout(tick.min(at_most), commit).await.is_ok() {
            self.deaf_until = Instant::now() + DRIFT_PAUSE;
            self.stay_alert();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[tokio::test]
    async fn each_commit_rings_once() {
        let (kernel, bell) = UnixDatagram::pair().unwrap();
        let mut alarm = Alarm::new(Some(bell.into()));
        for commits in [true, true, false] {
            let before = alarm.deaf_until;
            if commits {
                kernel.send(b"commit").unwrap();
            }
            alarm.ring(Duration::MAX).await;
            assert_eq!(alarm.deaf_until > before, commits);
        }
    }
}
