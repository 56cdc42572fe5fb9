//! One writer per node.
//!
//! An abstract socket's name belongs to the network namespace, as the rules do, and is freed when its process dies. But
//! anybody can take such a name, so only root's count, and an agent that finds the usual one taken by another user
//! adds a random ending to it.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use super::sockets;

const NAME: &str = "fairlead";
/// What the names with a random ending begin with.
const SPARE: &str = "fairlead/";

/// The operator's commands reach the writer through the same socket.
pub struct WriterLock {
    pub socket: UnixListener,
    pub has_usual_name: bool,
}

/// Where the writer listens, if there is one.
pub fn address() -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(holders().ok().and_then(|mut names| names.pop()).unwrap_or(NAME.into()))
}

fn holders() -> io::Result<Vec<Vec<u8>>> {
    let mut names = sockets::roots_abstract_names()?;
    names.retain(|name| name == NAME.as_bytes() || name.starts_with(SPARE.as_bytes()));
    Ok(names)
}

impl WriterLock {
    /// `None` while another process of root's holds it.
    pub fn try_take() -> io::Result<Option<Self>> {
        let listen = |name: &str| UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?);
        let lock = match listen(NAME) {
            Ok(socket) => Self { socket, has_usual_name: true },
            // A kernel that does not tell who owns a socket leaves no choice but to wait.
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => match holders().is_ok_and(|it| it.is_empty()) {
                true => Self { socket: listen(&format!("{SPARE}{:x}", fastrand::u128(..)))?, has_usual_name: false },
                false => return Ok(None),
            },
            Err(error) => return Err(error),
        };
        // Each listens before it looks, so of two that come at once, at least one sees the other and lets go.
        Ok(Some(lock).filter(|_| !holders().is_ok_and(|names| names.len() > 1)))
    }
}
