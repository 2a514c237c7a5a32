//! Group commit: one frame is written and synced while the next fills.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use parking_lot::MutexGuard;

use super::engine::{Core, Engine};
use crate::{
    model::{Error, Result},
    storage::{Journal, Sealed},
};

/// After this much quiet an empty frame is written, to prove that the last real one was synced.
const QUIET_MS: u64 = 100;
/// Deadlines are on the wall clock, which may jump while the thread sleeps.
const MAX_SLEEP_MS: u64 = 1_000;
/// How long timed work is put off when the disk has no room for it.
const TIMER_RETRY_MS: u64 = 100;
/// Beside a write that is larger or slower than this, threads and syncs cost too little to spare.
const BRIEF_BYTES: usize = 64 << 10;
const BRIEF_SYNC: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct CommitState {
    /// When the last frame that no later one vouches for was begun.
    unproven_since_ms: Option<u64>,
    timers_failed_ms: Option<u64>,
    /// Set while the thread sleeps: when it will wake by itself.
    asleep_until_ms: Option<u64>,
    /// The visits that have had to wait since the last frame was begun.
    waiting_visits: usize,
    last_begun: u64,
    /// Whether the last frame was synced quickly, and for one visit.
    last_was_lone: bool,
    /// A frame is being written, by whichever thread.
    writing: bool,
    /// A [`Gathering`] holds the next frame open.
    gathering: bool,
    stopping: bool,
}

/// Keeps the open frame from the commit thread until this is dropped.
struct Gathering(Arc<Engine>);

impl Gathering {
    /// Lets this worker answer the visits of the frame `before`, and run the requests that have
    /// arrived meanwhile, so that they share one sync. It never waits for any that have not.
    async fn run(self, before: u64) {
        let engine = &self.0;
        engine.synced_through(before).await;
        tokio::task::yield_now().await;
        // A lone client is spared two thread switches, which take as long as a fast disk's sync.
        let mut core = engine.core.lock();
        let CommitState { last_was_lone, waiting_visits, writing, .. } = core.commit;
        if last_was_lone && waiting_visits == 1 && !writing && core.may_gather() {
            let _ = engine.guarded(|| engine.commit(&mut core));
        }
    }
}

impl Drop for Gathering {
    fn drop(&mut self) {
        let mut core = self.0.core.lock();
        core.commit.gathering = false;
        let has_work = core.tail.observed() > self.0.durable_through() || core.commit.stopping;
        self.0.wake_commit_if_wanted(core, has_work);
    }
}

impl Core {
    fn timers_due_ms(&self) -> Option<u64> {
        let retry_ms =
            self.commit.timers_failed_ms.map_or(0, |failed_ms| failed_ms + TIMER_RETRY_MS);
        self.state.next_deadline_ms().filter(|_| self.accepting).map(|due_ms| due_ms.max(retry_ms))
    }

    /// When the commit thread has something to do though no request comes.
    fn next_deadline_ms(&self) -> u64 {
        let mark_ms = self.commit.unproven_since_ms.map(|since_ms| since_ms + QUIET_MS);
        let alarm_ms = self.waiters.next_alarm_ms().filter(|_| self.accepting);
        [self.timers_due_ms(), alarm_ms, mark_ms].into_iter().flatten().min().unwrap_or(u64::MAX)
    }

    /// While frames are small, it is the number of syncs that costs. Stopping may block the very
    /// worker that is gathering, so it does not wait for that.
    fn may_gather(&self) -> bool {
        self.accepting && self.tail.pending_bytes() < BRIEF_BYTES
    }

    /// Whether the commit thread must leave the next frame alone.
    fn commit_is_held(&self) -> bool {
        self.commit.writing || (self.commit.gathering && self.may_gather())
    }

    /// Whether the commit thread must be woken after a visit. It is then taken to be awake.
    pub(super) fn commit_is_wanted(&mut self, has_unsynced: bool) -> bool {
        let wanted = !self.commit_is_held()
            && self
                .commit
                .asleep_until_ms
                .is_some_and(|until_ms| has_unsynced || self.next_deadline_ms() < until_ms);
        if wanted {
            self.commit.asleep_until_ms = None;
        }
        wanted
    }
}

impl Engine {
    /// Does a slice of the timed work that is due, and returns the next frame to write, if any.
    pub(super) fn begin_commit(&self, core: &mut Core) -> Result<Option<Arc<Sealed>>> {
        if let Some(fault) = self.fault() {
            return Err(fault.clone());
        }
        let now_ms = self.now_ms();
        // A clock that was set back must not put these off.
        for since_ms in [&mut core.commit.timers_failed_ms, &mut core.commit.unproven_since_ms]
            .into_iter()
            .flatten()
        {
            *since_ms = now_ms.min(*since_ms);
        }
        if core.timers_due_ms().is_some_and(|due_ms| due_ms <= now_ms) {
            let ran =
                self.visit_core(core, &self.own_rights, |visit| visit.run_timers())?.into_inner();
            core.commit.timers_failed_ms = ran.is_err().then_some(now_ms);
        }
        if core.accepting && core.waiters.next_alarm_ms().is_some_and(|alarm_ms| alarm_ms <= now_ms)
        {
            self.visit_core(core, &self.own_rights, |visit| visit.ring_alarms())?.into_inner();
        }

        let mut frame = core.tail.next_to_write(self.durable_through(), now_ms);
        let is_quiet = |since_ms| core.commit.stopping || now_ms >= since_ms + QUIET_MS;
        if frame.is_some() {
            core.commit.unproven_since_ms = Some(now_ms);
        } else if core.commit.unproven_since_ms.is_some_and(is_quiet) {
            core.commit.unproven_since_ms = None;
            core.tail.mark(now_ms);
            frame = core.tail.next_to_write(self.durable_through(), now_ms);
            core.upkeep.wanted = true;
        }
        if core.upkeep_is_wanted(self.durable_through(), now_ms) {
            self.wake_upkeep(core);
        }
        self.relief.notify_waiters();
        Ok(frame)
    }

    /// Writes and syncs `frame`, and only then lets out what waited for it.
    pub fn finish_commit(&self, frame: Arc<Sealed>) -> Result<()> {
        let began = Instant::now();
        self.log
            .write(&frame)
            .map_err(|error| self.halt(Error::in_file("writing the log")(error)))?;
        let index = frame.id.index;
        self.pubsub.release_through(index, self.now_ms());
        self.durable.store(index, Ordering::SeqCst);
        self.synced[index as usize % 2].notify_waiters();
        self.meters.lock().record_sync(frame.bytes.len(), began.elapsed());
        Ok(())
    }

    /// Writes the next frame, without the lock meanwhile. Says whether there was one.
    fn commit(&self, core: &mut MutexGuard<Core>) -> Result<bool> {
        let Some(frame) = self.begin_commit(core)? else { return Ok(false) };
        let (visits, began) = (std::mem::take(&mut core.commit.waiting_visits), Instant::now());
        core.commit.writing = true;
        core.commit.last_begun = frame.id.index;
        MutexGuard::unlocked(core, || self.finish_commit(frame))?;
        core.commit.writing = false;
        core.commit.last_was_lone =
            visits <= 1 && core.commit.waiting_visits == 0 && began.elapsed() < BRIEF_SYNC;
        Ok(true)
    }

    /// Gets a sync for a visit that must wait. The first to a frame has its worker gather the rest.
    pub(super) fn request_commit(self: &Arc<Self>, mut core: MutexGuard<Core>) {
        core.commit.waiting_visits += 1;
        let CommitState { waiting_visits, gathering, last_begun, .. } = core.commit;
        if waiting_visits > 1 || gathering || !core.may_gather() {
            return self.wake_commit_if_wanted(core, true);
        }
        core.commit.gathering = true;
        // A runtime that is shutting down drops a new task at once.
        drop(core);
        tokio::spawn(Gathering(self.clone()).run(last_begun));
    }

    pub(super) fn wake_commit_if_wanted(&self, mut core: MutexGuard<Core>, has_unsynced: bool) {
        if core.commit_is_wanted(has_unsynced) {
            drop(core);
            self.commit_wanted.notify_one();
        }
    }

    /// The commit thread. It never waits on a timer for more work.
    pub(super) fn run_commits(&self) {
        let mut core = self.core.lock();
        while self.fault().is_none() {
            let until_ms = if core.commit_is_held() {
                u64::MAX
            } else {
                match self.commit(&mut core) {
                    Ok(true) => continue,
                    Ok(false) if !core.commit.stopping => core.next_deadline_ms(),
                    _ => return,
                }
            };
            core.commit.asleep_until_ms = Some(until_ms);
            match until_ms.saturating_sub(self.now_ms()) {
                0 => MutexGuard::bump(&mut core),
                _ if until_ms == u64::MAX => self.commit_wanted.wait(&mut core),
                sleep_ms => drop(
                    self.commit_wanted
                        .wait_for(&mut core, Duration::from_millis(sleep_ms.min(MAX_SLEEP_MS))),
                ),
            }
            core.commit.asleep_until_ms = None;
        }
    }

    pub(super) fn stop_commits(&self) {
        self.core.lock().commit.stopping = true;
        self.commit_wanted.notify_one();
    }
}

/// For a test that stands in for the commit thread.
#[cfg(test)]
impl Engine {
    /// One turn of the thread's loop. Says whether there is more to do at this instant.
    pub fn commit_once(&self) -> Result<bool> {
        match self.next_frame()? {
            Some(frame) => self.finish_commit(frame).map(|()| true),
            None => Ok(self.next_deadline_ms() <= self.now_ms()),
        }
    }

    pub fn next_frame(&self) -> Result<Option<Arc<Sealed>>> {
        self.begin_commit(&mut self.core.lock())
    }

    /// For a test that runs the timers itself.
    pub fn next_frame_without_timers(&self) -> Result<Option<Arc<Sealed>>> {
        self.core.lock().commit.timers_failed_ms = Some(self.now_ms());
        self.next_frame()
    }

    pub fn timers_are_due(&self) -> bool {
        self.core.lock().state.next_deadline_ms().is_some_and(|due_ms| due_ms <= self.now_ms())
    }

    pub fn is_congested(&self) -> bool {
        self.enter_unless_congested().is_ok_and(|core| core.is_none())
    }

    pub fn refused_claims(&self) -> u64 {
        self.core.lock().tail.refused_claims
    }

    pub fn next_deadline_ms(&self) -> u64 {
        self.core.lock().next_deadline_ms()
    }

    /// Reads durable payloads with no pin.
    pub fn read_now(&self, locations: &[crate::model::Location]) -> Result<Vec<super::Payload>> {
        self.log.read(locations)
    }
}

#[cfg(test)]
mod tests {
    use tokio::runtime::{Builder, Runtime};

    use crate::{
        broker::{Broker, Config, Pending},
        model::Result,
    };

    fn runtime() -> Runtime {
        Builder::new_current_thread().build().unwrap()
    }

    /// Leaves a push in a frame that `worker` will gather, if it ever runs again.
    fn gathered_push(worker: &Runtime) -> (tempfile::TempDir, Broker, Pending<Result<u64>>) {
        let dir = tempfile::tempdir().unwrap();
        let broker = Broker::open(dir.path(), |disk| disk, Config::default()).unwrap();
        let push = broker.submit(&broker.own_rights, |visit| visit.push(b"k", None, &[&b"m"[..]]));
        let pending = worker.block_on(push).unwrap();
        assert!(broker.core.lock().commit.gathering);
        (dir, broker, pending)
    }

    #[test]
    fn a_frame_is_written_when_the_worker_gathering_it_ends() {
        let worker = runtime();
        let (_dir, broker, pending) = gathered_push(&worker);
        drop(worker);
        assert_eq!(runtime().block_on(broker.durable(pending)).unwrap().0.unwrap(), 1);
    }

    #[test]
    fn stopping_does_not_wait_for_the_worker_gathering_a_frame() {
        let worker = runtime();
        let (_dir, broker, pending) = gathered_push(&worker);
        broker.stop().unwrap();
        assert!(broker.release(pending).is_ok());
    }
}
