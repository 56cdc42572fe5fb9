//! Filtered conntrack dumps and exact deletes, over netlink.
//!
//! To the kernel, a delete without a tuple means "flush the table". Here the only way to delete is to pick a
//! [`Flow`] out of a dump, and its own tuple, zone and id name the entry.

mod adopt;
mod filter;
mod flow;
mod remnant;

pub use adopt::{Successor, Translation};
pub use filter::Filter;
pub use flow::Flow;
pub use nfnetlink::Error;
use nfnetlink::{Request, Socket};

const SUBSYSTEM: u8 = 1;
const GET: u8 = 1;
const DELETE: u8 = 2;
const GET_STATISTICS: u8 = 5;

/// Deletes are sent whenever this many bytes of them have gathered, which bounds memory.
const DELETE_BATCH_LEN: usize = 16 * 1024;
/// The sequence number of the requests among them that may fail.
const OPTIONAL: u32 = 1;

/// What becomes of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Stays,
    Deleted,
    /// Deleted, while its server's replies are translated for one more second. For UDP.
    DeletedButAnswered,
}

/// Has the kernel load conntrack, where that is a module. Opening a socket loads nothing, but any request does.
pub fn load() -> Result<(), Error> {
    Socket::open()?.ask(&Request::new(SUBSYSTEM, GET_STATISTICS, 0), |_| Some(()))
}

/// The conntrack table of the network namespace in which it was opened.
#[derive(Debug)]
pub struct Table {
    reader: Socket,
    /// A socket in the middle of a dump cannot also carry the answers to deletes.
    deleter: Socket,
}

impl Table {
    pub fn open() -> Result<Self, Error> {
        Ok(Self { reader: Socket::open()?, deleter: Socket::open()? })
    }

    /// Calls `visit` with each flow that passes `filter`.
    pub fn for_each(&mut self, filter: &Filter, visit: impl FnMut(&Flow<'_>)) -> Result<(), Error> {
        dump(&mut self.reader, filter, visit)
    }

    /// Deletes the flows that pass `filter` and that `is_stale` picks, and returns how many went.
    pub fn delete_where(&mut self, filter: &Filter, mut is_stale: impl FnMut(&Flow<'_>) -> bool) -> Result<u64, Error> {
        self.judge(filter, |flow| if is_stale(flow) { Fate::Deleted } else { Fate::Stays })
    }

    /// The same, with a choice of how each flow goes.
    pub fn judge(&mut self, filter: &Filter, mut fate: impl FnMut(&Flow<'_>) -> Fate) -> Result<u64, Error> {
        let mut deletes = Deletes { socket: &mut self.deleter, queued: Vec::new(), count: 0, failure: None };
        dump(&mut self.reader, filter, |flow| match fate(flow) {
            Fate::Stays => {}
            Fate::Deleted => deletes.push(flow, None),
            Fate::DeletedButAnswered => deletes.push(flow, flow.remnant()),
        })?;
        deletes.send();
        deletes.failure.map_or(Ok(deletes.count), Err)
    }

    /// Adds the entry. Returns false if the kernel refuses, as it does while the old one is there.
    pub fn add(&mut self, successor: &Successor) -> bool {
        self.deleter.tell(&successor.0, adopt::CREATE_FLAGS).is_ok()
    }
}

fn dump(socket: &mut Socket, filter: &Filter, mut visit: impl FnMut(&Flow<'_>)) -> Result<(), Error> {
    socket.dump(&filter.request(), |message| {
        // A kernel ignores the parts of a filter that it does not know, so check again.
        if let Some(flow) = Flow::parse(message).filter(|flow| filter.passes(flow) && !flow.is_remnant()) {
            visit(&flow);
        }
    })?;
    Ok(())
}

struct Deletes<'a> {
    socket: &'a mut Socket,
    queued: Vec<u8>,
    count: u64,
    failure: Option<Error>,
}

impl Deletes<'_> {
    fn push(&mut self, flow: &Flow<'_>, remnant: Option<Request>) {
        flow.delete_request().append_to(&mut self.queued, 0);
        remnant.inspect(|it| it.append_numbered(&mut self.queued, adopt::CREATE_FLAGS, OPTIONAL));
        self.count += 1;
        if self.queued.len() >= DELETE_BATCH_LEN {
            self.send();
        }
    }

    fn send(&mut self) {
        if self.queued.is_empty() {
            return;
        }
        match self.socket.submit(&self.queued) {
            Ok(mut refusals) => {
                refusals.retain(|refusal| refusal.sequence != OPTIONAL);
                self.count -= refusals.len() as u64;
                // A flow that expired since the dump is gone all the same.
                let real = refusals.into_iter().find(|refusal| refusal.error.kind() != std::io::ErrorKind::NotFound);
                if let Some(refusal) = real {
                    self.failure = Some(Error::during("delete a flow")(refusal.error));
                }
            }
            Err(error) => self.failure = Some(error),
        }
        self.queued.clear();
    }
}
