//! The log. A thread of its own writes it, so that a reader who stops costs lines, which are counted, and no time.

use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use tracing::Level;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::config::Config;

/// Enough for the burst of a start among many flawed objects.
const QUEUED_LINES: usize = 4096;
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

static LOST: OnceLock<ErrorCounter> = OnceLock::new();
static WRITER: Mutex<Option<WorkerGuard>> = Mutex::new(None);

pub fn start(config: &Config) {
    let builder = NonBlockingBuilder::default().lossy(true).buffered_lines_limit(QUEUED_LINES).thread_name("log");
    let (writer, guard) = builder.finish(std::io::stderr());
    _ = LOST.set(writer.error_counter());
    *WRITER.lock() = Some(guard);
    let level = if config.verbosity >= 4 { Level::DEBUG } else { Level::INFO };
    let text = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false).log_internal_errors(false);
    let layer = if config.json_logs { text.json().flatten_event(true).boxed() } else { text.boxed() };
    tracing_subscriber::registry().with(layer.with_filter(Targets::new().with_target("fairlead", level))).init();
}

pub fn lost_lines() -> u64 {
    LOST.get().map_or(0, |counter| counter.dropped_lines() as u64)
}

/// Writes the lines that wait, and then `last_words`, unless nobody reads. Call it as the process ends.
pub fn finish(last_words: Option<String>) {
    let (guard, (done, waiter)) = (WRITER.lock().take(), std::sync::mpsc::channel());
    _ = std::thread::Builder::new().spawn(move || {
        drop(guard);
        last_words.iter().for_each(|words| eprintln!("{words}"));
        _ = done.send(());
    });
    _ = waiter.recv_timeout(FLUSH_PATIENCE);
}
