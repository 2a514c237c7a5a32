//! Background work, in short steps: when to checkpoint, when to reclaim, and the thread for both.

use std::time::Duration;

use super::{
    checkpoint::{self, Checkpoint},
    engine::{Core, Engine, caught},
    reclaim::{Reclaim, Restatement},
};
use crate::{
    model::{Error, Result},
    storage::{FrameId, Journal, Reserve, Stamp},
};

/// Under any traffic, upkeep looks at least this often.
const LOOK_MS: u64 = 250;
/// After this long without a write, what is left is checkpointed however little it is.
const IDLE_MS: u64 = 1_000;

/// What upkeep shares with the others, behind the lock.
#[derive(Default)]
pub(super) struct UpkeepState {
    pub wanted: bool,
    /// The thread is waiting for this frame.
    awaited_frame: Option<u64>,
    /// When it last looked, and how much had then been written.
    looked: (u64, u64),
    /// The frame that the index reflects.
    pub stamp: FrameId,
    /// The tail's `written_bytes` as of that frame. It is negative if there was log to replay.
    stamped_bytes: i64,
    pub reclaim_is_behind: bool,
    pub index_lacks_space: bool,
}

impl UpkeepState {
    pub fn new(stamp: FrameId, replayed_bytes: u64) -> Self {
        Self { stamp, stamped_bytes: -(replayed_bytes as i64), ..Self::default() }
    }
}

impl Core {
    pub(super) fn upkeep_is_wanted(&self, durable: u64, now_ms: u64) -> bool {
        let (looked_ms, looked_bytes) = self.upkeep.looked;
        let written = self.tail.written_bytes - looked_bytes;
        self.upkeep.wanted
            || self.upkeep.awaited_frame.is_some_and(|frame| frame <= durable)
            || written >= u64::from(self.tail.space.segment_bytes / 8)
            || (written > 0
                && (now_ms.abs_diff(looked_ms) >= LOOK_MS
                    || self.state.store.checkpoint_pressure() > 0))
    }
}

/// What to do after a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Again,
    AwaitFrame(u64),
    SleepMs(u64),
    /// Until woken.
    Rest,
}

/// A job that was begun under the lock and is finished by a later step.
enum Job {
    Checkpoint(Checkpoint),
    Restate(Restatement),
    /// Bounds what reclaim has in flight.
    AwaitFrame(u64),
}

pub struct Upkeep {
    job: Option<Job>,
    reclaim: Reclaim,
    /// The last frame seen, and since when.
    quiet: (u64, u64),
}

impl Engine {
    pub(super) fn wake_upkeep(&self, core: &mut Core) {
        core.upkeep.wanted = true;
        self.upkeep_wanted.notify_one();
    }
}

impl Upkeep {
    pub fn new(engine: &Engine) -> Self {
        Self { job: None, reclaim: Reclaim::new(engine), quiet: (0, engine.now_ms()) }
    }

    /// The upkeep thread. It ends once the broker has stopped accepting and the index is current.
    pub(super) fn run(engine: &Engine) {
        let mut upkeep = Self::new(engine);
        while let Ok(next) = upkeep.step(engine) {
            let mut core = engine.core.lock();
            engine.relief.notify_waiters();
            let has_unsynced = core.tail.observed() > engine.durable_through();
            if core.commit_is_wanted(has_unsynced) {
                engine.commit_wanted.notify_one();
            }
            let sleep_ms = match next {
                Next::Again => continue,
                Next::AwaitFrame(frame) if frame <= engine.durable_through() => continue,
                Next::AwaitFrame(frame) => {
                    core.upkeep.awaited_frame = Some(frame);
                    LOOK_MS
                }
                _ if core.upkeep.wanted => continue,
                _ if !core.accepting => return,
                Next::SleepMs(sleep_ms) => sleep_ms,
                Next::Rest => u32::MAX.into(),
            };
            if engine.fault().is_none() {
                engine.upkeep_wanted.wait_for(&mut core, Duration::from_millis(sleep_ms));
            }
            core.upkeep.awaited_frame = None;
        }
    }

    /// Does one piece of work. Other calls, and crashes, may come between any two.
    pub fn step(&mut self, engine: &Engine) -> Result<Next> {
        if let Some(fault) = engine.fault() {
            return Err(fault.clone());
        }
        let awaited = match &self.job {
            Some(Job::Checkpoint(checkpoint)) => checkpoint.stamp.frame.index,
            Some(Job::AwaitFrame(frame)) => *frame,
            _ => 0,
        };
        if awaited > engine.durable_through() {
            return Ok(Next::AwaitFrame(awaited));
        }
        match self.job.take() {
            Some(Job::Checkpoint(checkpoint)) => {
                finish_checkpoint(engine, checkpoint).map(|()| Next::Again)
            }
            Some(Job::Restate(restatement)) => {
                self.reclaim.restate(engine, restatement).map(|frame| {
                    self.job = frame.map(Job::AwaitFrame);
                    Next::Again
                })
            }
            Some(Job::AwaitFrame(_)) | None => caught(|| self.plan(engine)).flatten(),
        }
        .map_err(|error| engine.halt(error))
    }

    fn plan(&mut self, engine: &Engine) -> Result<Next> {
        if self.reclaim.release_segments(engine).map_err(Error::in_file("recycling a segment"))? {
            return Ok(Next::Again);
        }
        let (mut core, now_ms) = (engine.core.lock(), engine.now_ms());
        let core = &mut *core;
        (core.upkeep.wanted, core.upkeep.looked) = (false, (now_ms, core.tail.written_bytes));
        if !core.tail.space.holds(Reserve::Producer, now_ms) && core.tail.is_between_segments() {
            // Only then can the segment before it be reclaimed.
            core.tail.mark(now_ms);
        }
        if !core.state.store.sweep(8_000) {
            return Ok(Next::Again);
        }
        if core.tail.observed() != self.quiet.0 || now_ms < self.quiet.1 {
            self.quiet = (core.tail.observed(), now_ms);
        }
        let is_idle = now_ms >= self.quiet.1 + IDLE_MS || !core.accepting;

        if self.checkpoint_is_due(core, is_idle) && make_room_for_checkpoint(engine, core)? {
            core.tail.seal(now_ms);
            core.upkeep.stamped_bytes = core.tail.written_bytes as i64;
            let stamp = Stamp { store: engine.log.store(), frame: core.tail.last_sealed() };
            self.job = Some(Job::Checkpoint(Checkpoint::take(&mut core.state.store, stamp)));
            return Ok(Next::Again);
        }
        let (mut next, restatement) = match core.accepting {
            true => self.reclaim.plan(engine, core, now_ms),
            false => (Next::Rest, None),
        };
        self.job = restatement.map(Job::Restate);
        let space = &mut core.tail.space;
        space.reclaim_is_spent = next == Next::Rest && !space.has(Reserve::Consumer);
        if next == Next::Rest && (!is_idle || space.reclaim_is_spent) {
            next = Next::SleepMs(IDLE_MS);
        }
        Ok(next)
    }

    /// Checkpoints bound the RAM of changed blocks and the log that a start must replay, and let
    /// cleared segments go. A costly one waits for more log, so that the index stays a small part
    /// of all writing.
    fn checkpoint_is_due(&self, core: &Core, is_idle: bool) -> bool {
        let (store, space) = (&core.state.store, &core.tail.space);
        let unstamped = (core.tail.written_bytes as i64 - core.upkeep.stamped_bytes) as u64;
        let segment_bytes = u64::from(space.segment_bytes);
        let waiting_segments = u64::from(self.reclaim.awaiting_checkpoint(core.upkeep.stamp));
        core.tail.observed() > core.upkeep.stamp.index
            && (is_idle
                || store.checkpoint_pressure() > 0
                || unstamped >= (2 * segment_bytes).max(4 * store.checkpoint_bytes())
                || waiting_segments * segment_bytes
                    > store.checkpoint_bytes().max(2 * segment_bytes)
                || (waiting_segments > 0 && !space.has(Reserve::Producer)))
    }
}

/// Gives the index a spare's space if it needs that. Says whether it now has enough.
fn make_room_for_checkpoint(engine: &Engine, core: &mut Core) -> Result<bool> {
    let has_room =
        |core: &Core| checkpoint::has_room(&*engine.disk, core.state.store.checkpoint_bytes());
    if !has_room(core)
        && let Some(spare) = core.tail.space.surrender(Reserve::Consumer)
    {
        engine.log.delete(spare)?;
    }
    core.upkeep.index_lacks_space = !has_room(core);
    Ok(!core.upkeep.index_lacks_space)
}

fn finish_checkpoint(engine: &Engine, checkpoint: Checkpoint) -> Result<()> {
    let frame = checkpoint.stamp.frame;
    let saved = checkpoint.write(&engine.index)?;
    // The manifest is the witness to how far the log reached when the index is not there to be.
    engine.log.advance(0, frame.index).map_err(Error::in_file("writing the manifest"))?;
    let free_bytes = engine.core.lock().tail.space.free_bytes();
    if engine.index.size()? > free_bytes / 8 {
        engine.index.compact(&*engine.disk).map_err(Error::in_file("compacting the index"))?;
    }
    let index_bytes = engine.index.size()?;
    let mut core = engine.core.lock();
    core.state.store.saved(&saved);
    (core.upkeep.stamp, core.tail.space.index_bytes) = (frame, index_bytes);
    Ok(())
}
