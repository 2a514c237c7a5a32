//! The state behind its lock, and the one value that says how much of it is durable.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{SystemTime, UNIX_EPOCH},
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::Notify;

use super::{
    Payloads, Visit, commit::CommitState, metrics::Meters, pubsub::PubSub, recovery, shutting_down,
    upkeep::UpkeepState, waiters::Waiters,
};
use crate::{
    model::{Error, Limits, Reason, Result, Rights},
    state::{State, Txn},
    storage::{Disk, Index, Journal, Log, Reserve, SpaceConfig, Tail},
};

/// Writers are slowed while this much is accepted and not yet durable.
const MAX_PENDING_BYTES: usize = 16 << 20;
/// They are also slowed when changed blocks reach this many times what calls for a checkpoint.
const MAX_CHECKPOINT_PRESSURE: usize = 3;

pub trait Clock: Send + Sync {
    /// Unix time. It may jump either way.
    fn now_ms(&self) -> u64;
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn now_ms(&self) -> u64 {
        SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Config {
    pub limits: Limits,
    pub space: SpaceConfig,
}

/// The outcome of a visit, out of reach until what the visit saw is durable.
#[must_use]
pub struct Pending<T> {
    pub(super) value: T,
    pub(super) frame: u64,
    pub(super) payloads: Payloads,
}

impl<T> Pending<T> {
    /// Gives up the pin, for an outcome that needs no payloads and may wait on a slow client.
    pub fn without_payloads(self) -> Self {
        Self { payloads: Payloads::default(), ..self }
    }

    #[cfg(test)]
    pub fn frame(&self) -> u64 {
        self.frame
    }

    /// For a value that tells nothing of the state.
    pub(super) fn into_inner(self) -> T {
        self.value
    }
}

/// All that is behind the lock.
pub(super) struct Core {
    pub state: State,
    pub tail: Tail,
    pub waiters: Waiters,
    /// The pin that visits are given now.
    pub payloads: Payloads,
    pub accepting: bool,
    pub commit: CommitState,
    pub upkeep: UpkeepState,
}

pub struct Engine {
    pub(super) core: Mutex<Core>,
    pub(super) disk: Arc<dyn Disk>,
    pub(super) log: Arc<Log>,
    pub(super) index: Arc<Index>,
    clock: Arc<dyn Clock>,
    pub(super) started_ms: u64,
    pub(super) meters: Mutex<Meters>,
    pub limits: Limits,
    pub pubsub: PubSub,
    pub(super) own_rights: Arc<Rights>,
    /// Advanced only by [`Engine::finish_commit`].
    pub(super) durable: AtomicU64,
    fault: OnceLock<Error>,
    /// For those awaiting an even frame and an odd one, so that a sync wakes only its own.
    pub(super) synced: [Notify; 2],
    /// For writers that were slowed.
    pub(super) relief: Notify,
    halted: Notify,
    pub(super) commit_wanted: Condvar,
    pub(super) upkeep_wanted: Condvar,
}

impl Engine {
    /// Recovers what is on `disk`. `seed` gives the salts, and the id of a new store.
    pub fn open(
        disk: Arc<dyn Disk>,
        clock: Arc<dyn Clock>,
        config: Config,
        seed: u64,
    ) -> Result<Self> {
        let recovery::Recovered { store, index, log, tail, stamp, replayed_bytes } =
            recovery::recover(&disk, config.space, seed, clock.now_ms())?;
        let (started_ms, durable) = (clock.now_ms(), tail.observed());
        let core = Core {
            state: State::new(store, config.limits, started_ms),
            tail,
            waiters: Waiters::default(),
            payloads: Payloads::new(log.clone()),
            accepting: true,
            commit: CommitState::default(),
            upkeep: UpkeepState::new(stamp, replayed_bytes),
        };
        Ok(Self {
            core: Mutex::new(core),
            disk,
            log,
            index,
            clock,
            started_ms,
            meters: Mutex::default(),
            limits: config.limits,
            pubsub: PubSub::new(config.limits, durable),
            own_rights: Arc::new(Rights::All),
            durable: AtomicU64::new(durable),
            fault: OnceLock::new(),
            synced: Default::default(),
            relief: Notify::new(),
            halted: Notify::new(),
            commit_wanted: Condvar::new(),
            upkeep_wanted: Condvar::new(),
        })
    }

    pub fn now_ms(&self) -> u64 {
        self.clock.now_ms()
    }

    /// Runs `visit` at once, however far behind the disk is.
    pub fn visit<T>(
        &self,
        rights: &Arc<Rights>,
        visit: impl FnOnce(&mut Visit) -> T,
    ) -> Result<Pending<T>> {
        let mut core = self.enter()?;
        let pending = self.visit_core(&mut core, rights, visit)?;
        self.wake_commit_if_wanted(core, pending.frame > self.durable_through());
        Ok(pending)
    }

    fn enter(&self) -> Result<MutexGuard<'_, Core>> {
        let core = self.core.lock();
        if core.accepting && self.fault().is_none() { Ok(core) } else { Err(shutting_down()) }
    }

    /// `None` means that the disk, the index or reclaim must catch up first. `relief` tells when.
    pub(super) fn enter_unless_congested(&self) -> Result<Option<MutexGuard<'_, Core>>> {
        let mut core = self.enter()?;
        let upkeep_is_behind = core.upkeep.reclaim_is_behind
            || (core.state.store.checkpoint_pressure() >= MAX_CHECKPOINT_PRESSURE
                && !core.upkeep.index_lacks_space)
            || (!core.tail.space.has(Reserve::Consumer) && !core.tail.space.reclaim_is_spent);
        if upkeep_is_behind {
            self.wake_upkeep(&mut core);
        }
        Ok((!upkeep_is_behind && core.tail.pending_bytes() < MAX_PENDING_BYTES).then_some(core))
    }

    pub(super) fn visit_core<T>(
        &self,
        Core { state, tail, waiters, payloads, .. }: &mut Core,
        rights: &Arc<Rights>,
        visit: impl FnOnce(&mut Visit) -> T,
    ) -> Result<Pending<T>> {
        self.guarded(|| {
            let txn = Txn::new(state, tail, rights.clone(), self.now_ms());
            let mut visiting = Visit::new(txn, waiters, &self.pubsub, payloads);
            let value = visit(&mut visiting);
            visiting.commit();
            visiting.pending(value)
        })
    }

    /// A panic may leave an effect half applied, so it halts the broker before more is written.
    pub(super) fn guarded<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        caught(work).map_err(|fault| {
            self.halt(fault);
            outcome_unknown()
        })
    }

    pub fn durable_through(&self) -> u64 {
        self.durable.load(Ordering::SeqCst)
    }

    /// The outcome, if it may leave the process now.
    pub fn release<T>(&self, pending: Pending<T>) -> Result<(T, Payloads), Pending<T>> {
        if pending.frame <= self.durable_through() {
            Ok((pending.value, pending.payloads))
        } else {
            Err(pending)
        }
    }

    /// Waits until the outcome may leave the process.
    pub async fn durable<T>(&self, pending: Pending<T>) -> Result<(T, Payloads)> {
        self.synced_through(pending.frame).await;
        self.release(pending).map_err(|_| outcome_unknown())
    }

    /// Completes once `frame` is durable, or never will be.
    pub(super) async fn synced_through(&self, frame: u64) {
        loop {
            let synced = self.synced[frame as usize % 2].notified();
            if frame <= self.durable_through() || self.fault().is_some() {
                return;
            }
            synced.await;
        }
    }

    /// Stops for good: nothing more is accepted or written. A failed write or sync is never
    /// retried, since the kernel may by then have forgotten what it failed to write.
    pub(super) fn halt(&self, fault: Error) -> Error {
        if self.fault.set(fault.clone()).is_ok() {
            tracing::error!(%fault, "halting");
        }
        self.synced.iter().chain([&self.relief, &self.halted]).for_each(Notify::notify_waiters);
        self.commit_wanted.notify_one();
        self.upkeep_wanted.notify_one();
        fault
    }

    pub fn fault(&self) -> Option<&Error> {
        self.fault.get()
    }

    /// Completes when a fault has halted the broker.
    pub async fn halted(&self) {
        let halted = self.halted.notified();
        if self.fault().is_none() {
            halted.await;
        }
    }

    pub(super) fn stop_accepting(&self) {
        let mut core = self.core.lock();
        core.accepting = false;
        self.wake_upkeep(&mut core);
        self.relief.notify_waiters();
    }
}

/// Turns unwinding into the error that it carries, if it carries one.
pub(super) fn caught<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| match panic.downcast() {
        Ok(error) => *error,
        Err(_) => Reason::Io.because("the broker met an internal fault; start it again"),
    })
}

fn outcome_unknown() -> Error {
    Reason::OutcomeUnknown.because(
        "the broker failed before this call was on disk, so it may or may not have taken effect; \
         retry with an idempotency key",
    )
}
