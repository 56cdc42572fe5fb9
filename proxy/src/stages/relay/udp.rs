//! Relays UDP, with one socket towards the backend for each client address and port.
//!
//! Replies leave by the listener, so conntrack gives them the address that the client dialled.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use model::{List, Protocol};
use parking_lot::Mutex;
use socket2::{SockRef, Socket};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, timeout_at};

use super::Relay;
use super::limits::Admission;
use super::picker::{Pick, Picker};

/// As in conntrack, an exchange that is over within [`STREAM_AGE`] is forgotten after this long. A later reply
/// could no longer be given the address that was dialled.
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(30);
const STREAM_AGE: Duration = Duration::from_secs(2);

thread_local! {
    /// Holds the longest datagram. One per thread, as one per session would cost 64 KiB each.
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; 65_536]);
}

struct Session {
    pick: Pick,
    socket: UdpSocket,
    opened: Instant,
    last_used: Mutex<Instant>,
    admission: Arc<Admission>,
}

/// Sessions end with this task.
pub async fn serve(socket: Socket, relay: Arc<Relay>, picker: Arc<Picker>, list: List) {
    let Ok(listener) = UdpSocket::from_std(socket.into()) else { return };
    let mut sessions =
        Sessions { listener: Arc::new(listener), relay, picker, list, open: HashMap::new(), tasks: JoinSet::new() };
    let listener = sessions.listener.clone();
    loop {
        tokio::select! {
            Some(ended) = sessions.tasks.join_next_with_id() => {
                // The client may already have a newer session.
                if let Ok((task, client)) = ended && sessions.open.get(&client).is_some_and(|(_, it)| it.id() == task) {
                    sessions.open.remove(&client);
                }
            }
            _ = listener.readable() => BUFFER.with_borrow_mut(|buffer| {
                if let Ok((length, client)) = listener.try_recv_from(buffer) {
                    sessions.forward(client, &buffer[..length]);
                }
            }),
        }
        // A flood must not keep the thread from other listeners.
        tokio::task::coop::consume_budget().await;
    }
}

struct Sessions {
    listener: Arc<UdpSocket>,
    relay: Arc<Relay>,
    picker: Arc<Picker>,
    list: List,
    open: HashMap<SocketAddr, (Arc<Session>, AbortHandle)>,
    /// Each ends with its client's address.
    tasks: JoinSet<SocketAddr>,
}

impl Sessions {
    /// Like any hop, the relay drops a datagram that it cannot send at once.
    fn forward(&mut self, client: SocketAddr, datagram: &[u8]) {
        let is_current = |(session, task): &(Arc<Session>, AbortHandle)| {
            !task.is_finished() && self.picker.keeps(session.pick.backend)
        };
        if !self.open.get(&client).is_some_and(is_current) {
            // A client that only moves keeps its place, also at the limit.
            let former = self.open.remove(&client).inspect(|(_, task)| task.abort());
            let opened = self.open_session(client, former.map(|(session, _)| session.admission.clone()));
            self.open.extend(opened.map(|session| (client, session)));
        }
        if let Some((session, _)) = self.open.get(&client) {
            *session.last_used.lock() = Instant::now();
            _ = SockRef::from(&session.socket).send(datagram);
        }
    }

    fn open_session(
        &mut self,
        client: SocketAddr,
        admission: Option<Arc<Admission>>,
    ) -> Option<(Arc<Session>, AbortHandle)> {
        let admission = admission.or_else(|| self.relay.limits.admit_flow(Protocol::Udp).map(Arc::new))?;
        let pick = self.picker.pick(self.list, client, &HashSet::new())?;
        let socket = connect(pick.backend, self.relay.mark)
            .inspect_err(|_| _ = self.relay.metrics.failed_connects.inc())
            .ok()?;
        pick.connected();
        let opened = Instant::now();
        let session = Arc::new(Session { pick, socket, opened, last_used: Mutex::new(opened), admission });
        // Weak, so that the port is free as soon as the listener's own task ends.
        let (listener, relay, picker) = (Arc::downgrade(&self.listener), self.relay.clone(), self.picker.clone());
        let shared = session.clone();
        let task = self.tasks.spawn(async move {
            pass_replies(&shared, &listener, client, &relay, &picker).await;

            client
        });
        Some((session, task))
    }
}

fn connect(backend: SocketAddr, mark: u32) -> io::Result<UdpSocket> {
    let socket = crate::node::socket_for(backend, Protocol::Udp)?;
    socket.set_mark(mark)?;
    socket.connect(&backend.into())?;
    UdpSocket::from_std(socket.into())
}

/// Ends when the session is idle, or its backend is removed or refuses. The client's next datagram picks afresh.
async fn pass_replies(
    session: &Session,
    listener: &Weak<UdpSocket>,
    client: SocketAddr,
    relay: &Relay,
    picker: &Picker,
) {
    let expiry = || {
        let last_used = *session.last_used.lock();
        let is_stream = last_used - session.opened > STREAM_AGE;
        last_used + if is_stream { relay.udp_timeout } else { relay.udp_timeout.min(EXCHANGE_TIMEOUT) }
    };
    let pass_one = || {
        BUFFER.with_borrow_mut(|buffer| {
            let length = io::Read::read(&mut &*SockRef::from(&session.socket), buffer)?;
            let listener =
                listener.upgrade().filter(|_| picker.keeps(session.pick.backend)).ok_or(io::ErrorKind::NotConnected)?;
            _ = SockRef::from(&*listener).send_to(&buffer[..length], &client.into());
            Ok(())
        })
    };
    while expiry() > Instant::now() {
        match timeout_at(expiry(), session.socket.async_io(Interest::READABLE | Interest::ERROR, pass_one)).await {
            Ok(Ok(())) => *session.last_used.lock() = Instant::now(),
            // Learning the path's MTU is reported as an error too, and is no reason to move.
            Ok(Err(error)) if error.raw_os_error() != Some(nix::libc::EMSGSIZE) => return session.pick.failed(),
            _ => {}
        }
    }
}
