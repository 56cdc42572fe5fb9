//! Finds backends that fail for every client, from the fate of real connects, and tells the model.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use ebpf::socket::{Report, Reports};
use model::Update;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout};

use crate::inbox::Sink;

/// Bounds the work under heavy traffic. What overflows the ring meanwhile is only a smaller sample.
const PAUSE: Duration = Duration::from_millis(50);
const MAX_REPORTS_PER_TURN: usize = 4096;
/// Outlasts one retransmission. Any client's answered connect within this time also clears a suspect.
const PROBE_TIMEOUT: Duration = Duration::from_millis(1200);
/// The pauses between probes of an ejected backend, in seconds. A policy may block the node's probes, so after the
/// last one real connects judge again.
const PAUSES: [u64; 10] = [1, 1, 2, 4, 8, 15, 15, 15, 30, 30];
const CLIENT_MEMORY: Duration = Duration::from_secs(300);
const RECENT_ANSWER: Duration = Duration::from_secs(60);
const MAX_CLIENTS: usize = 65_536;
const MAX_SUSPECTS: usize = 1024;

/// A frontend, and one of its backends.
type Pair = (SocketAddr, SocketAddr);

#[derive(Default)]
struct History {
    /// The clients that a frontend has answered lately. One that a policy shuts out is never among them.
    served_clients: HashMap<(SocketAddr, u64), Instant>,
    records: HashMap<Pair, Record>,
    /// Suspected and ejected backends.
    suspects: HashSet<Pair>,
}

#[derive(Default)]
struct Record {
    /// The last two clients that the backend answered, the later first.
    answered: [Option<(u64, Instant)>; 2],
    failed: Failed,
}

/// Who has failed to connect since the last answer.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Failed {
    #[default]
    Nobody,
    OneClient(u64),
    SeveralClients,
}

impl Record {
    /// One client's word is not enough against a backend that has served another lately.
    fn is_failing(&self) -> bool {
        let Failed::OneClient(failed) = self.failed else { return self.failed == Failed::SeveralClients };
        !self.answered.iter().flatten().any(|(client, at)| *client != failed && at.elapsed() < RECENT_ANSWER)
    }
}

impl History {
    /// Returns whether the report makes a backend a suspect.
    fn take(&mut self, Report { frontend, backend, client, answered }: Report) -> bool {
        let (pair, served) = ((frontend, backend), (frontend, client));
        let was_served = self.served_clients.contains_key(&served);
        if !(answered || was_served) || (self.records.len() >= MAX_CLIENTS && !self.records.contains_key(&pair)) {
            return false;
        }
        let record = self.records.entry(pair).or_default();
        if !answered {
            let is_alone = [Failed::Nobody, Failed::OneClient(client)].contains(&record.failed);
            record.failed = if is_alone { Failed::OneClient(client) } else { Failed::SeveralClients };
            return self.suspects.len() < MAX_SUSPECTS && self.suspects.insert(pair);
        }
        let other = record.answered.into_iter().flatten().find(|(other, _)| *other != client);
        *record = Record { answered: [Some((client, Instant::now())), other], failed: Failed::Nobody };
        if was_served || self.served_clients.len() < MAX_CLIENTS {
            self.served_clients.insert(served, Instant::now());
        }
        false
    }

    fn forget_the_old(&mut self) {
        self.served_clients.retain(|_, seen| seen.elapsed() < CLIENT_MEMORY);
        self.records.retain(|pair, it| {
            self.suspects.contains(pair) || it.answered[0].is_some_and(|(_, at)| at.elapsed() < RECENT_ANSWER)
        });
    }
}

pub fn spawn(mut reports: Reports, sink: Sink) {
    let (runtime, history) = (Handle::current(), Arc::<Mutex<History>>::default());
    let mut last_purge = Instant::now();
    std::thread::spawn(move || {
        loop {
            _ = poll(&mut [PollFd::new(reports.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
            if last_purge.elapsed() > CLIENT_MEMORY / 10 {
                history.lock().forget_the_old();
                last_purge = Instant::now();
            }
            for report in reports.by_ref().take(MAX_REPORTS_PER_TURN).filter(|report| history.lock().take(*report)) {
                runtime.spawn(check((report.frontend, report.backend), history.clone(), sink.clone()));
            }
            std::thread::sleep(PAUSE);
        }
    });
}

async fn check(pair @ (frontend, backend): Pair, history: Arc<Mutex<History>>, sink: Sink) {
    let probe = async || matches!(timeout(PROBE_TIMEOUT, TcpStream::connect(backend)).await, Ok(Ok(_)));
    let tell = async |fails| sink.send(vec![Update::Failing { frontend, backend, fails }]).await;
    let (answers, ()) = tokio::join!(probe(), sleep(PROBE_TIMEOUT));
    if !answers && history.lock().records.get(&pair).is_some_and(Record::is_failing) {
        tell(true).await;
        for seconds in PAUSES {
            sleep(Duration::from_secs(seconds)).await;
            if probe().await {
                break;
            }
        }
        tell(false).await;
    }
    history.lock().suspects.remove(&pair);
}
