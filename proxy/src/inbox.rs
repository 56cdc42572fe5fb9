//! Carries updates from the sources to the sync loop. Each counts as waiting from the moment that it is sent.

use std::sync::Arc;
use std::time::Instant;

use model::Update;
use tokio::sync::{mpsc, watch};

use crate::health::Health;

/// It also bounds one round, so that a source that never pauses cannot keep changes from the kernel.
const QUEUED_MESSAGES: usize = 256;
/// Of a list.
pub const OBJECTS_PER_MESSAGE: usize = 256;

/// One message is applied whole, and a full inbox slows the source down.
#[derive(Clone)]
pub struct Sink(mpsc::Sender<Vec<Update>>, Arc<Health>, watch::Receiver<bool>);

pub struct Inbox {
    receiver: mpsc::Receiver<Vec<Update>>,
    health: Arc<Health>,
    /// Messages that have been received, and that no lane answers for yet.
    unplanned: usize,
    wants_all_nodes: watch::Sender<bool>,
}

pub fn new(health: Arc<Health>) -> (Sink, Inbox) {
    let (sender, receiver) = mpsc::channel(QUEUED_MESSAGES);
    let (wants_all_nodes, wanted) = watch::channel(false);
    (Sink(sender, health.clone(), wanted), Inbox { receiver, health, unplanned: 0, wants_all_nodes })
}

// The receiver goes only when the process is ending.
impl Sink {
    pub async fn send(&self, updates: Vec<Update>) {
        let stamp = Stamp::new(&self.1);
        _ = self.0.send(updates).await;
        std::mem::forget(stamp);
    }

    pub async fn all_nodes_wanted(&self) {
        if self.2.clone().wait_for(|is_wanted| *is_wanted).await.is_err() {
            std::future::pending().await
        }
    }

    pub fn blocking_send(&self, updates: Vec<Update>) {
        self.1.received(Instant::now());
        _ = self.0.blocking_send(updates);
    }
}

/// Takes a receipt back if its sender gives up, as a list does at its time limit.
struct Stamp<'a>(&'a Health);

impl<'a> Stamp<'a> {
    fn new(health: &'a Health) -> Self {
        health.received(Instant::now());
        Self(health)
    }
}

impl Drop for Stamp<'_> {
    fn drop(&mut self) {
        self.0.take_receipt_back();
    }
}

impl Inbox {
    /// All that has gathered.
    pub async fn receive(&mut self) -> Option<Vec<Vec<Update>>> {
        let mut messages = Vec::new();
        self.unplanned += self.receiver.recv_many(&mut messages, QUEUED_MESSAGES).await;
        Some(messages).filter(|it| !it.is_empty())
    }

    pub fn ask_for_all_nodes(&self) {
        self.wants_all_nodes.send_if_modified(|is_wanted| !std::mem::replace(is_wanted, true));
    }

    pub fn oldest_unplanned(&self) -> Option<Instant> {
        self.health.oldest_receipt().filter(|_| self.unplanned > 0)
    }

    /// The lanes now answer for whatever of the received messages has to be written.
    pub fn planned(&mut self) {
        self.health.forget_receipts(std::mem::take(&mut self.unplanned));
    }
}
