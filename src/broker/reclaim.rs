//! Reclaiming segments, oldest first. The retained segments alone always rebuild the whole state.
//!
//! A segment is *cleared* when no fact has its home there, *retired* when the manifest no longer
//! names it, and *recycled* when no reader pins it.

use std::{collections::VecDeque, io};

use super::{
    Payloads,
    engine::{Core, Engine},
    upkeep::Next,
};
use crate::{
    model::Result,
    state::Straggler,
    storage::{FrameId, Journal, Reserve},
};

/// Bulk copying may run at this many times the rate of new writes.
const PACE: u64 = 4;
/// Each slice ends in a block's padding, which must stay far below the share that producers leave.
const MIN_SLICE_BYTES: usize = 128 << 10;
/// Beyond that it copies one slice this often, so that it also finishes on a quiet broker.
const TRICKLE_MS: u64 = 10;
/// Bulk copying waits for this many dead segments more than the live bytes alone call for. Much of
/// what it would move sooner is about to be consumed.
const SLACK_SEGMENTS: u64 = 6;
/// Writers are slowed when dead bytes exceed live ones by this many segments.
const MAX_EXCESS_SEGMENTS: u64 = 10;
const RETRY_MS: u64 = 1_000;

/// Facts found under the lock, whose payloads are then read without it.
pub struct Restatement(Vec<Straggler>);

pub struct Reclaim {
    /// The first segment not retired.
    oldest: u32,
    /// The last segment cleared, and the frame that must be durable for that to hold.
    cleared: u32,
    cleared_at: u64,
    /// Segments with the pin that was current as they were retired, oldest first.
    retired: VecDeque<(std::ops::Range<u32>, Payloads)>,
    /// How much of the log's growth is reclaim's own.
    copied_bytes: u64,
    lap: Option<Lap>,
    last_slice_ms: u64,
    failed_ms: Option<u64>,
}

/// One pass of bulk copying over the segments there were when it began.
#[derive(Clone, Copy)]
struct Lap {
    last_segment: u32,
    /// As it began.
    new_bytes: u64,
    copied_bytes: u64,
    live_bytes: u64,
}

impl Reclaim {
    pub fn new(engine: &Engine) -> Self {
        let oldest = engine.log.manifest().oldest;
        Self {
            oldest,
            cleared: oldest - 1,
            cleared_at: 0,
            retired: VecDeque::new(),
            copied_bytes: 0,
            lap: None,
            last_slice_ms: 0,
            failed_ms: None,
        }
    }

    /// How many cleared segments only a checkpoint holds back.
    pub fn awaiting_checkpoint(&self, stamp: FrameId) -> u32 {
        (self.cleared + 1).saturating_sub(stamp.segment.max(self.oldest))
    }

    /// Clears the next segment, or finds what must be restated first.
    pub(super) fn plan(
        &mut self,
        engine: &Engine,
        core: &mut Core,
        now_ms: u64,
    ) -> (Next, Option<Restatement>) {
        let segment = self.cleared + 1;
        let otherwise = if self.cleared_at > engine.durable_through() {
            Next::AwaitFrame(self.cleared_at)
        } else if self.retired.is_empty() && self.retirable(core) <= self.oldest {
            Next::Rest
        } else {
            Next::SleepMs(TRICKLE_MS)
        };
        core.upkeep.reclaim_is_behind = false;
        if segment >= core.tail.last_sealed().segment
            || self.failed_ms.is_some_and(|at_ms| at_ms.abs_diff(now_ms) < RETRY_MS)
        {
            return (otherwise, None);
        }

        // Payloads are read from the file, which a sealed frame may not have reached yet.
        let successor = engine.log.segment(segment + 1).expect("it has a sealed frame");
        if successor.header.first_index - 1 > engine.durable_through() {
            return (Next::AwaitFrame(successor.header.first_index - 1), None);
        }

        let few_bytes = (core.tail.space.segment_bytes / 32) as usize;
        let slice_bytes = few_bytes.max(MIN_SLICE_BYTES).min(core.tail.room_bytes());
        let (stragglers, total_bytes) = core.state.store.stragglers(segment, slice_bytes);
        if stragglers.is_empty() {
            (self.cleared, self.cleared_at) = (segment, core.tail.observed());
            return (Next::Again, None);
        }
        // A few stragglers are always worth a segment.
        let are_few = total_bytes.is_some_and(|bytes| bytes <= few_bytes);
        match if are_few { Some(0) } else { self.bulk_delay_ms(engine, core, segment, now_ms) } {
            Some(0) => {
                self.last_slice_ms = now_ms;
                (Next::Again, Some(Restatement(stragglers)))
            }
            Some(delay_ms) => (Next::SleepMs(delay_ms), None),
            None => (otherwise, None),
        }
    }

    /// How long to wait before copying a slice of `segment`, if bulk copying is called for at all.
    fn bulk_delay_ms(
        &mut self,
        engine: &Engine,
        core: &mut Core,
        segment: u32,
        now_ms: u64,
    ) -> Option<u64> {
        let (space, live_bytes) = (&core.tail.space, core.state.store.live_bytes());
        let segment_bytes = u64::from(space.segment_bytes);
        let dead_bytes =
            engine.log.bytes_from(segment, core.tail.last_sealed()).saturating_sub(live_bytes);
        let is_starved = !space.has(Reserve::Consumer);
        let tolerated = match is_starved {
            true => segment_bytes / 2,
            false => (live_bytes / 4 * 3 + SLACK_SEGMENTS * segment_bytes)
                .min(space.free_bytes())
                .max(2 * segment_bytes),
        };
        if dead_bytes <= tolerated {
            return None;
        }

        // What is dead is an estimate. If a whole lap has not brought it down, another is of no use
        // until something has changed.
        let new_bytes = core.tail.written_bytes.saturating_sub(self.copied_bytes);
        let change = |lap: Lap| {
            new_bytes.saturating_sub(lap.new_bytes) + lap.live_bytes.saturating_sub(live_bytes)
        };
        let lap = match self.lap {
            Some(lap) if segment <= lap.last_segment => lap,
            Some(lap) if change(lap) < segment_bytes / 2 => return None,
            _ => Lap {
                last_segment: core.tail.last_sealed().segment,
                new_bytes,
                copied_bytes: self.copied_bytes,
                live_bytes,
            },
        };
        self.lap = Some(lap);

        core.upkeep.reclaim_is_behind =
            dead_bytes > live_bytes + MAX_EXCESS_SEGMENTS * segment_bytes;
        let is_owed =
            self.copied_bytes - lap.copied_bytes < PACE * new_bytes.saturating_sub(lap.new_bytes);
        let is_urgent = is_starved || core.upkeep.reclaim_is_behind;
        Some(if is_owed || is_urgent {
            0
        } else {
            TRICKLE_MS.saturating_sub(now_ms.abs_diff(self.last_slice_ms))
        })
    }

    /// Reads the payloads and restates the facts. Returns the frame that holds them. A failure to
    /// read or to claim space changes nothing, and is tried again later.
    pub(super) fn restate(
        &mut self,
        engine: &Engine,
        Restatement(stragglers): Restatement,
    ) -> Result<Option<u64>> {
        let locations: Vec<_> =
            stragglers.iter().filter_map(|straggler| straggler.payload).collect();
        let payloads = engine.log.read(&locations);
        let mut core = engine.core.lock();
        let before = core.tail.accepted_bytes();
        let restated = engine.visit_core(&mut core, &engine.own_rights, |visit| {
            visit.restate(&stragglers, &payloads?)
        })?;
        if let Err(error) = restated.into_inner() {
            tracing::warn!(%error, "reclaim cannot go on for now");
            self.failed_ms = Some(engine.now_ms());
            return Ok(None);
        }
        core.tail.seal(engine.now_ms());
        self.copied_bytes += core.tail.written_bytes.saturating_sub(before);
        engine.meters.lock().restated_bytes = self.copied_bytes;
        Ok(Some(core.tail.observed()))
    }

    /// Retires or recycles what can be. Says whether there was any.
    pub(super) fn release_segments(&mut self, engine: &Engine) -> io::Result<bool> {
        if let Some((segments, _)) = self.retired.pop_front_if(|(_, pin)| !pin.is_held_by_others())
        {
            return segments
                .into_iter()
                .try_for_each(|segment| recycle(engine, segment))
                .map(|()| true);
        }
        let keep_from = self.retirable(&engine.core.lock());
        if keep_from <= self.oldest || self.cleared_at > engine.durable_through() {
            return Ok(false);
        }
        engine.log.advance(keep_from, self.cleared_at)?;
        let pin =
            std::mem::replace(&mut engine.core.lock().payloads, Payloads::new(engine.log.clone()));
        self.retired.push_back((std::mem::replace(&mut self.oldest, keep_from)..keep_from, pin));
        Ok(true)
    }

    /// The segment below which all may be retired. Going past the checkpoint is safe, but costs
    /// a rebuild at the next start, so only a full disk does it.
    fn retirable(&self, core: &Core) -> u32 {
        let checkpointed =
            if core.upkeep.index_lacks_space { u32::MAX } else { core.upkeep.stamp.segment };
        checkpointed.min(self.cleared + 1)
    }
}

fn recycle(engine: &Engine, segment: u32) -> io::Result<()> {
    let (name, size) = {
        let space = &mut engine.core.lock().tail.space;
        (space.new_name(), space.segment_bytes)
    };
    let (freed_bytes, spare) = engine.log.recycle(segment, name, size)?;
    engine.meters.lock().reclaimed_bytes += u64::from(freed_bytes);
    let surplus = {
        let space = &mut engine.core.lock().tail.space;
        space.log_bytes -= u64::from(freed_bytes);
        space.largest_segment_bytes = engine.log.largest_segment_bytes();
        spare.and_then(|spare| space.add(spare))
    };
    surplus.map_or(Ok(()), |spare| engine.log.delete(spare))
}
