//! Tells a child that hangs from one that has a large table to work through.

use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Process;

/// Twice the wait for the xtables lock.
pub const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_secs(1);

/// Kills the processes that `find` gives, and returns, once they have used no CPU time for [`PATIENCE`].
pub async fn end_when_stuck(find: impl Fn() -> Vec<i32>) {
    let (mut used, mut idle) = (None, Duration::ZERO);
    loop {
        tokio::time::sleep(PAUSE).await;
        let processes = with_descendants(find());
        let ticks = processes.iter().map(|(_, ticks)| ticks).sum::<u64>();
        idle = if used.replace(ticks) == Some(ticks) && !processes.is_empty() { idle + PAUSE } else { Duration::ZERO };
        if idle >= PATIENCE {
            return processes.into_iter().for_each(|(id, _)| _ = kill(Pid::from_raw(id), Signal::SIGKILL));
        }
    }
}

pub fn children_of(process: i32, thread: i32) -> Vec<i32> {
    let children = Process::new(process).and_then(|it| it.task_from_tid(thread)?.children());
    children.unwrap_or_default().into_iter().map(|id| id as i32).collect()
}

/// Each with its CPU time. A wrapper script leaves the work to its own child.
fn with_descendants(children: Vec<i32>) -> Vec<(i32, u64)> {
    let own = std::process::id() as i32;
    // In the /proc of another PID namespace, these numbers are strangers'.
    if !Process::myself().is_ok_and(|it| it.pid == own) {
        return Vec::new();
    }
    let (mut waiting, mut found) = (children, Vec::new());
    while let Some(id) = waiting.pop() {
        found.extend(Process::new(id).and_then(|it| it.stat()).map(|stat| (id, stat.utime + stat.stime)));
        waiting.extend(children_of(id, id));
    }
    found
}
