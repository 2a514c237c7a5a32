//! One stay under the lock: a series of transactions, with waiters served between them.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use tokio::sync::oneshot;

use super::{
    Payloads, Pending,
    pubsub::{PubSub, Publication},
    waiters::{Attempt, Waiter, WaiterId, Waiters},
};
use crate::{
    model::Result,
    state::{Need, Topic, Txn, Want},
};

pub struct Visit<'a> {
    txn: Txn<'a>,
    waiters: &'a mut Waiters,
    pubsub: &'a PubSub,
    payloads: &'a Payloads,
    /// Of the present transaction.
    publications: Vec<Arc<Publication>>,
    touched: Vec<Topic>,
}

impl<'a> Deref for Visit<'a> {
    type Target = Txn<'a>;

    fn deref(&self) -> &Txn<'a> {
        &self.txn
    }
}

impl<'a> DerefMut for Visit<'a> {
    fn deref_mut(&mut self) -> &mut Txn<'a> {
        &mut self.txn
    }
}

impl<'a> AsMut<Txn<'a>> for Visit<'a> {
    fn as_mut(&mut self) -> &mut Txn<'a> {
        &mut self.txn
    }
}

/// A waiter's closure, and where its answer goes.
struct Waiting<T, F> {
    attempt: F,
    result: Option<Result<T>>,
    answer: oneshot::Sender<Pending<Result<T>>>,
}

impl<T: Send, F: FnMut(&mut Txn) -> Result<T> + Send> Attempt for Waiting<T, F> {
    fn run(&mut self, txn: &mut Txn) {
        self.result = Some((self.attempt)(txn));
    }

    fn answer(self: Box<Self>, frame: u64, payloads: Payloads) {
        let value = self.result.expect("it has been run");
        let _ = self.answer.send(Pending { value, frame, payloads });
    }
}

impl<'a> Visit<'a> {
    pub(super) fn new(
        txn: Txn<'a>,
        waiters: &'a mut Waiters,
        pubsub: &'a PubSub,
        payloads: &'a Payloads,
    ) -> Self {
        Self { txn, waiters, pubsub, payloads, publications: Vec::new(), touched: Vec::new() }
    }

    pub(super) fn pending<T>(&self, value: T) -> Pending<T> {
        Pending { value, frame: self.txn.observed(), payloads: self.payloads.clone() }
    }

    /// Publishes once this transaction is durable. Returns how many copies that would make now.
    pub fn publish(&mut self, publication: Arc<Publication>) -> Result<u64> {
        self.pubsub.check(&self.txn.rights, &publication)?;
        let receivers = self.pubsub.receivers(&publication);
        self.publications.extend((!self.txn.is_rehearsal()).then_some(publication));
        Ok(receivers)
    }

    /// Ends the present transaction, and serves the waiters that it has given something to,
    /// longest waiter first. A visit's last transaction is ended for it.
    pub fn commit(&mut self) {
        self.end_transaction();
        while let Some(topic) = self.waiters.next_woken() {
            self.serve(&topic);
        }
    }

    fn end_transaction(&mut self) {
        self.txn.commit(&mut self.touched);
        self.touched.drain(..).for_each(|topic| self.waiters.wake(topic));
        if !self.publications.is_empty() {
            self.pubsub.publish_after(
                self.txn.observed(),
                self.publications.drain(..),
                self.txn.now_ms(),
            );
        }
    }

    fn serve(&mut self, topic: &Topic) {
        let mut next: BinaryHeap<_> = self.waiters.longest_by_need(topic).map(Reverse).collect();
        while let Some(Reverse((id, need))) = next.pop() {
            let wants = self.run_waiter(id, true);
            let still_lacks = wants.iter().any(|want| want.need == need && want.topic == *topic);
            if need == Need::Own || !still_lacks {
                next.extend(self.waiters.after(topic, &need, id).map(|id| Reverse((id, need))));
            }
        }
    }

    /// Runs a waiter as its own transaction. Answers it, or returns what it still wants.
    fn run_waiter(&mut self, id: WaiterId, may_wait: bool) -> Vec<Want> {
        let Some(Waiter { attempt, rights, .. }) = self.waiters.get_mut(id) else {
            return Vec::new();
        };
        std::mem::swap(&mut self.txn.rights, rights);
        (self.txn.wants, self.txn.woken) = (may_wait.then(Vec::new), true);
        attempt.run(&mut self.txn);
        std::mem::swap(&mut self.txn.rights, rights);
        self.txn.woken = false;
        let wants = self.txn.wants.take().unwrap_or_default();
        self.end_transaction();
        if !wants.is_empty() {
            self.waiters.set_wants(id, &wants);
        } else if let Some(waiter) = self.waiters.remove(id) {
            waiter.attempt.answer(self.txn.observed(), self.payloads.clone());
        }
        wants
    }

    /// Runs `attempt`, and keeps it as a waiter if it wants something. Its answer comes either way.
    pub fn wait<T: Send + 'static>(
        &mut self,
        mut attempt: impl FnMut(&mut Txn) -> Result<T> + Send + 'static,
    ) -> (Option<WaiterId>, oneshot::Receiver<Pending<Result<T>>>) {
        let (answer, answered) = oneshot::channel();
        self.txn.wants = Some(Vec::new());
        let result = attempt(&mut self.txn);
        let wants = self.txn.wants.take().unwrap_or_default();
        if wants.is_empty() {
            self.commit();
            let _ = answer.send(self.pending(result));
            return (None, answered);
        }
        let attempt = Box::new(Waiting { attempt, result: None, answer });
        let id = self.waiters.add(attempt, self.txn.rights.clone());
        self.waiters.set_wants(id, &wants);
        (Some(id), answered)
    }

    /// Answers a waiter with whatever it can have now.
    pub fn give_up(&mut self, id: WaiterId) {
        self.waiters.wake_those_behind(id);
        self.run_waiter(id, false);
    }

    /// Drops a waiter unanswered.
    pub fn withdraw(&mut self, id: WaiterId) {
        self.waiters.wake_those_behind(id);
        self.waiters.remove(id);
    }

    pub(super) fn ring_alarms(&mut self) {
        self.waiters.ring_alarms(self.txn.now_ms());
    }
}
