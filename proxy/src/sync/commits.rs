//! Wakes a sync loop without updates, so that it looks for drift. A wake from idle costs more than that look.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::schedule::LOOK_PAUSE;

/// Where no commit is announced.
const TICK: Duration = Duration::from_millis(250);
/// For what is never announced: BPF links and maps, and the periodic comparison.
const IDLE_TICK: Duration = Duration::from_millis(750);

pub struct Commits {
    /// Readable when a program commits to nftables.
    notifications: Option<AsyncFd<OwnedFd>>,
    ignored_until: Instant,
}

impl Commits {
    /// Must be called within the runtime that waits.
    pub fn new(notifications: Option<OwnedFd>) -> Self {
        // SAFETY: the descriptor is owned, and nothing replaces it.
        let register = |it| unsafe { AsyncFd::register_with_interest(it, Interest::READABLE) }.ok();
        Self { notifications: notifications.and_then(register), ignored_until: Instant::now() }
    }

    /// Ends at the next tick, or else at a commit and with true.
    pub async fn next(&mut self, at_most: Duration) -> bool {
        let Some(notifications) = &self.notifications else {
            sleep(TICK.min(at_most)).await;
            return false;
        };
        let commit = async {
            if Instant::now() < self.ignored_until {
                sleep_until(self.ignored_until).await;
            }
            // An overflow of the queue shows as an error.
            notifications.ready(Interest::READABLE | Interest::ERROR).await.map(|mut ready| ready.clear_ready())
        };
        let has_committed = timeout(IDLE_TICK.min(at_most), commit).await.is_ok();
        if has_committed {
            self.ignored_until = Instant::now() + LOOK_PAUSE;
        }
        has_committed
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[tokio::test]
    async fn each_commit_wakes_once() {
        let (kernel, notifications) = UnixDatagram::pair().unwrap();
        let mut commits = Commits::new(Some(notifications.into()));
        for has_committed in [true, true, false] {
            if has_committed {
                kernel.send(b"commit").unwrap();
            }
            assert_eq!(commits.next(Duration::MAX).await, has_committed);
        }
    }
}
