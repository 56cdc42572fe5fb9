//! The socket on which the operator's commands reach the agent: one JSON request, one JSON answer, root only.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::Request;
use crate::node::lock::{self, WriterLock};
use crate::view::View;

const MAX_REQUEST_LEN: u64 = 4096;
pub(super) const PATIENCE: Duration = Duration::from_secs(120);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const ROOT_ONLY: &str = "the agent answers only root; use sudo, or kubectl exec";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no agent answers in this network namespace ({0}); without one, try fairlead dump or fairlead doctor")]
    NoAgent(io::Error),
    #[error("the agent holds its socket, but does not answer ({0})")]
    Silent(#[from] io::Error),
    #[error("{0}")]
    Refused(String),
}

pub async fn serve(lock: &WriterLock, view: Arc<View>) -> io::Result<()> {
    lock.socket.set_nonblocking(true)?;
    let listener = UnixListener::from_std(lock.socket.try_clone()?)?;
    loop {
        match listener.accept().await {
            // An abstract socket has no permissions of its own.
            Ok((stream, _)) if is_root(&stream) => {
                drop(tokio::spawn(timeout(PATIENCE, converse(stream, view.clone()))))
            }
            Ok(_) => {}
            Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
        }
    }
}

async fn converse(mut stream: UnixStream, view: Arc<View>) -> io::Result<()> {
    let mut request = Vec::new();
    (&mut stream).take(MAX_REQUEST_LEN).read_to_end(&mut request).await?;
    let answer = match serde_json::from_slice(&request) {
        Ok(request) => super::answer(request, &view).await,
        Err(error) => Err(format!("the agent cannot read the request ({error}); use the agent's own binary")),
    };
    stream.write_all(&serde_json::to_vec(&answer)?).await
}

pub async fn ask<T: DeserializeOwned>(request: &Request) -> Result<T, Error> {
    let stream = std::os::unix::net::UnixStream::connect_addr(&lock::address()?).map_err(Error::NoAgent)?;
    let mut stream = stream.set_nonblocking(true).and_then(|()| UnixStream::from_std(stream))?;
    if !nix::unistd::geteuid().is_root() {
        return Err(Error::Refused(ROOT_ONLY.into()));
    }
    if !is_root(&stream) {
        return Err(Error::Refused(
            "a program that is not root's holds the socket @fairlead; find it with ss -xlp".into(),
        ));
    }
    let exchange = async {
        stream.write_all(&serde_json::to_vec(request)?).await?;
        stream.shutdown().await?;
        let mut answer = Vec::new();
        stream.read_to_end(&mut answer).await?;
        io::Result::Ok(serde_json::from_slice::<Result<T, String>>(&answer)?)
    };
    timeout(PATIENCE, exchange).await.map_err(io::Error::from)??.map_err(Error::Refused)
}

fn is_root(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| crate::node::sockets::is_trusted(peer.uid()))
}
