//! Runs transactions, and lets nothing that they saw leave the process before it is durable.
//!
//! [`Engine`] does all the work in synchronous steps and owns no thread, so a simulation can drive
//! it. [`Broker`] gives those steps their two threads and the front ends their `async` calls.

mod backup;
pub mod check;
mod checkpoint;
mod commit;
mod engine;
pub mod gate;
pub mod metrics;
mod payloads;
pub mod pubsub;
mod reclaim;
mod recovery;
mod upkeep;
mod visit;
mod waiters;

use std::{ops::Deref, path::Path, sync::Arc, thread, time::Duration};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::engine::SystemClock;
pub use self::{
    backup::Backup,
    engine::{Config, Engine, Pending},
    payloads::Payloads,
    upkeep::Upkeep,
    visit::Visit,
    waiters::WaiterId,
};
#[cfg(test)]
pub use self::{engine::Clock, upkeep::Next};
pub use crate::storage::{Payload, SpaceConfig};
use crate::{
    model::{Error, Location, Message, Name, Quoted, Reason, Result, Rights, Source},
    state::{Selection, Txn},
    storage::{Disk, OsDisk},
};

/// Puts something between a broker and its disk.
pub type WrapDisk = fn(Arc<dyn Disk>) -> Arc<dyn Disk>;

/// A running broker.
pub struct Broker {
    engine: Arc<Engine>,
    /// Cancelled when waits and streams must end.
    closing: CancellationToken,
    /// The upkeep thread, then the commit thread: the order in which they stop.
    threads: Mutex<Option<[thread::JoinHandle<()>; 2]>>,
    surveyor: tokio::sync::Mutex<metrics::Surveyor>,
}

impl Deref for Broker {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.engine
    }
}

pub fn shutting_down() -> Error {
    Reason::ShuttingDown.because("the broker is stopping; retry when it is back")
}

/// Runs `work` where it holds up no connection.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Reason::Io.because(error.to_string()))?
}

impl Broker {
    /// Recovers the data in `dir`, which may take a while, and starts serving it.
    pub fn open(dir: &Path, wrap: WrapDisk, config: Config) -> Result<Self> {
        let disk = wrap(Arc::new(OsDisk::open(dir)?));
        let engine =
            Arc::new(Engine::open(disk, Arc::new(SystemClock), config, fastrand::u64(..))?);
        let spawn = |name: &str, run: fn(&Engine)| {
            let engine = engine.clone();
            thread::Builder::new()
                .name(name.into())
                .spawn(move || drop(engine.guarded(|| run(&engine))))
        };
        let threads = [spawn("upkeep", Upkeep::run)?, spawn("commit", Engine::run_commits)?];
        Ok(Self {
            engine,
            closing: CancellationToken::new(),
            threads: Mutex::new(Some(threads)),
            surveyor: Default::default(),
        })
    }

    /// Runs `visit` now, or once the broker has caught up with its writers. Use this rather than
    /// [`Broker::run`] to start more work before this is durable.
    pub async fn submit<T>(
        &self,
        rights: &Arc<Rights>,
        visit: impl FnOnce(&mut Visit) -> T,
    ) -> Result<Pending<T>> {
        loop {
            let relief = self.relief.notified();
            if let Some(mut core) = self.enter_unless_congested()? {
                let pending = self.visit_core(&mut core, rights, visit)?;
                match pending.frame > self.durable_through() {
                    true => self.engine.request_commit(core),
                    false => self.wake_commit_if_wanted(core, false),
                }
                return Ok(pending);
            }
            relief.await;
        }
    }

    /// Runs `visit` and waits until what it saw is durable, even if it failed.
    pub async fn run<T>(
        &self,
        rights: &Arc<Rights>,
        visit: impl FnOnce(&mut Visit) -> Result<T>,
    ) -> Result<(T, Payloads)> {
        let (result, payloads) = self.durable(self.submit(rights, visit).await?).await?;
        Ok((result?, payloads))
    }

    /// Like [`Broker::run`], but while `attempt` comes back wanting something, it is run again
    /// whenever that may have come, and a last time after `timeout`. If this future is dropped
    /// first, `attempt` is never run again.
    pub async fn wait<T: Send + 'static>(
        &self,
        rights: &Arc<Rights>,
        timeout: Duration,
        mut attempt: impl FnMut(&mut Txn) -> Result<T> + Send + 'static,
    ) -> Result<(T, Payloads)> {
        if timeout.is_zero() {
            return self.run(rights, |visit| attempt(visit)).await;
        }
        // A stream that always has something to send would otherwise never end.
        if self.closing.is_cancelled() {
            return Err(shutting_down());
        }
        let (waiter, mut answer) =
            self.submit(rights, |visit| visit.wait(attempt)).await?.into_inner();
        let mut parked = Parked { broker: self, waiter };
        // The waiter may be served at any moment until it is removed under the lock, so only
        // after that does the lack of an answer mean that it did nothing.
        let pending = tokio::select! {
            biased;
            pending = &mut answer => pending.ok(),
            _ = self.stopping() => {
                parked.leave(|visit, waiter| visit.withdraw(waiter));
                answer.try_recv().ok()
            }
            () = tokio::time::sleep(timeout) => {
                parked.leave(|visit, waiter| visit.give_up(waiter));
                answer.try_recv().ok()
            }
        };
        parked.waiter = None;
        let (result, payloads) = self.durable(pending.ok_or_else(shutting_down)?).await?;
        Ok((result?, payloads))
    }

    /// Runs `visit` for its effects alone, without waiting for anything. For use in a `Drop`.
    pub fn tidy(&self, visit: impl FnOnce(&mut Visit)) {
        let _ = self.visit(&self.own_rights, visit);
    }

    /// Redrives dead letters a slice at a time, so that others are served meanwhile.
    pub async fn redrive(
        &self,
        rights: &Arc<Rights>,
        source: &Source,
        mut selection: Selection<'_>,
    ) -> Result<u64> {
        let mut total = 0;
        loop {
            let ((redriven, rest), _) =
                self.run(rights, |visit| visit.redrive(source, selection)).await?;
            total += redriven;
            let Some(rest) = rest else { return Ok(total) };
            selection = Selection::Span(rest);
        }
    }

    /// Keeps a message just popped from `key` as a dead letter if it is damaged, so that its
    /// loss shows. `member` is set if the key is a sorted set.
    pub async fn bury_damaged(&self, key: &[u8], member: Option<&Name>, payload: &Payload) {
        let Payload::Damaged(bytes, at) = payload else { return };
        let buried = self.run(&self.own_rights, |visit| {
            visit.bury_popped(key, member.cloned(), bytes, at.checksum)
        });
        let error = buried.await.err().map(tracing::field::display);
        tracing::error!(key = %Quoted(key), at.segment, at.offset, error, "a popped message is damaged");
    }

    /// Reads messages just popped from the list `key`, and returns those that are sound.
    pub async fn read_popped(
        &self,
        key: &[u8],
        locations: Vec<Location>,
        payloads: Payloads,
    ) -> Result<Vec<Message>> {
        let mut messages = Vec::with_capacity(locations.len());
        for payload in payloads.read(locations).await? {
            match payload {
                Payload::Sound(message) => messages.push(message),
                damaged => self.bury_damaged(key, None, &damaged).await,
            }
        }
        Ok(messages)
    }

    /// Completes, with the error to end a wait or a stream with, once the broker is closing.
    pub async fn stopping(&self) -> Error {
        self.closing.cancelled().await;
        shutting_down()
    }

    /// Ends waits and streams. Other calls go on working until [`Broker::stop`].
    pub fn close(&self) {
        self.closing.cancel();
    }

    /// Makes everything accepted durable, writes a checkpoint, and ends the threads. It blocks.
    /// Returns the fault that halted the broker, if one did.
    pub fn stop(&self) -> Result<()> {
        self.close();
        if let Some([upkeep, commit]) = self.threads.lock().take() {
            self.stop_accepting();
            let _ = upkeep.join();
            self.stop_commits();
            let _ = commit.join();
        }
        self.fault().map_or(Ok(()), |fault| Err(fault.clone()))
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

/// Withdraws a waiter whose caller has gone.
struct Parked<'a> {
    broker: &'a Broker,
    waiter: Option<WaiterId>,
}

impl Parked<'_> {
    fn leave(&mut self, how: impl FnOnce(&mut Visit, WaiterId)) {
        if let Some(waiter) = self.waiter.take() {
            self.broker.tidy(|visit| how(visit, waiter));
        }
    }
}

impl Drop for Parked<'_> {
    fn drop(&mut self) {
        self.leave(|visit, waiter| visit.withdraw(waiter));
    }
}
