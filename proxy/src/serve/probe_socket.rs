//! Says whether this very process is ready. On the host's network, a port may be answered by another pod's agent.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::health::Health;

const READY: &str = "ok";
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(5);

/// Each connection gets one line.
pub fn spawn(path: &Path, health: Arc<Health>) -> io::Result<()> {
    // An earlier container of the pod has left its own.
    if path.symlink_metadata().is_ok_and(|it| std::os::unix::fs::FileTypeExt::is_socket(&it.file_type())) {
        std::fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((mut stream, _)) => {
                    _ = stream.write_all(health.why_not_fit().as_deref().unwrap_or(READY).as_bytes()).await
                }
                Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
            }
        }
    });
    Ok(())
}

/// Why the agent at `path` is not ready, if it is not.
pub async fn ask(path: &Path) -> io::Result<Option<String>> {
    let mut answer = String::new();
    let exchange = async { UnixStream::connect(path).await?.read_to_string(&mut answer).await };
    tokio::time::timeout(PATIENCE, exchange).await??;
    Ok(Some(answer).filter(|answer| answer != READY))
}
