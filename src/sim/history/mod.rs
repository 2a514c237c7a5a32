//! Random histories of calls, commits, upkeep, faults and crashes, judged three ways.
//!
//! - The **model** says what each call must answer.
//! - The **twin** is an engine that makes the same calls, and never reclaims, crashes or recovers.
//!   Every answer and every fact must be the same in both.
//! - A **rebuild** from the log alone must also give the twin's facts.
//!
//! The model and the twin are told of a call only once it is known to have lasted: when its answer
//! is released, or when its frame is found after a crash.

mod generate;
mod model;
mod op;

use std::{collections::VecDeque, sync::Arc};

use fastrand::Rng;
use parking_lot::Mutex;

pub use self::generate::Generator;
use self::{
    model::Model,
    op::{Op, Outcome},
};
use super::{Fault, Rig, SimClock, SimDisk, seeds, setting};
use crate::{
    broker::{Clock, Config, Payloads, Pending, SpaceConfig},
    model::{Reason, Result},
    storage::{Disk, Sealed},
};

/// A call whose fate is not yet known.
struct Call {
    op: Op,
    now_ms: u64,
    frame: u64,
    outcome: Outcome,
    pending: Pending<()>,
    /// It was refused for lack of space or by a failed read, and so must have changed nothing.
    refused: bool,
}

/// Why a process ends.
#[derive(Debug)]
struct Crash;

pub struct History {
    rng: Rng,
    generator: Generator,
    pub rig: Rig,
    twin: Rig,
    model: Model,
    calls: VecDeque<Call>,
    /// The frame that the commit thread has in hand.
    writing: Option<Arc<Sealed>>,
    /// Out of 100 steps.
    upkeep_share: u32,
    calls_judged: u64,
}

impl History {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let segment_bytes = rng.u32(4..12) << 12;
        let (disk, clock) = (SimDisk::new(rng.u64(..)), SimClock::new());
        let tight = u64::from(segment_bytes) * rng.u64(10..20);
        let mut space = SpaceConfig { segment_bytes: Some(segment_bytes), max_bytes: None };
        match rng.u32(..6) {
            0 => space.max_bytes = Some(tight),
            1 => disk.set_capacity(tight),
            _ => {}
        }
        let config = Config { space, ..Config::default() };
        let rig = start(&mut rng, &disk, &clock, config);
        let mut model = Model::default();
        model.restart(clock.now_ms());
        let (generator, upkeep_share) = (Generator::new(rng.fork()), rng.u32(5..50));
        let (calls, writing, twin) = (VecDeque::new(), None, Rig::new());
        Self { rng, generator, rig, twin, model, calls, writing, upkeep_share, calls_judged: 0 }
    }

    /// Runs one process until it crashes, and starts the next.
    pub fn live_and_crash(&mut self) {
        let (faults, steps) = (self.rig.disk.faults(), self.rng.u32(..300));
        let fault_at = self.rng.u32(..2 * steps + 1);
        let _ = (0..steps).try_for_each(|step| {
            if step == fault_at {
                arm(&mut self.rng, &self.rig.disk, 30);
            }
            self.step()
        });
        if let Some(fault) = self.rig.engine.fault() {
            assert!(self.rig.disk.faults() > faults, "it halted on a sound disk: {fault}");
        }
        // Half of the frames that are in hand get part of the way.
        if let Some(frame) = self.writing.take().filter(|_| self.rig.engine.fault().is_none()) {
            self.rig.disk.arm(self.rng.u32(..3), Fault::Death);
            let _ = self.rig.engine.finish_commit(frame);
        }
        self.rig.disk.disarm();
        self.release(usize::MAX);
        self.recover();
    }

    fn step(&mut self) -> Result<(), Crash> {
        let engine = &self.rig.engine;
        if self.rng.u32(..100) < self.upkeep_share {
            return self.rig.upkeep_step().map(drop).map_err(|_| Crash);
        }
        match self.rng.u32(..100) {
            0..40 => {
                let op = self.generator.next(engine.now_ms());
                return self.call(op);
            }
            40..75 => match self.writing.take() {
                Some(frame) => engine.finish_commit(frame).map_err(|_| Crash)?,
                None => self.writing = engine.next_frame_without_timers().map_err(|_| Crash)?,
            },
            75..85 => {
                let most = self.rng.usize(..12);
                self.release(most);
            }
            85..92 if engine.timers_are_due() => return self.call(Op::Timers),
            92 => {
                self.rig.clock.set_ms(engine.now_ms() - self.generator.duration_ms());
                // Reclaim would otherwise notice the jump where the twin does not.
                return self.call(Op::Look);
            }
            93 if self.rng.u32(..10) == 0 => self.rig.clock.set_ms(engine.now_ms() + 300_000),
            _ => self.rig.clock.set_ms(engine.now_ms() + self.generator.duration_ms()),
        }
        Ok(())
    }

    fn call(&mut self, op: Op) -> Result<(), Crash> {
        let (engine, mut outcome) = (&self.rig.engine, Err(Reason::Io));
        let before = engine.refused_claims();
        let pending =
            engine.visit(&self.rig.rights, |txn| outcome = op.run(txn)).map_err(|_| Crash)?;
        let refused = matches!(outcome, Err(Reason::DiskFull)) && !matches!(op, Op::Timers);
        // Work that a call puts off for lack of space is done at once by the twin. The two agree
        // again if the call is lost, and its frame has not been handed to the disk.
        if engine.refused_claims() - before != u64::from(refused) {
            return Err(Crash);
        }
        let refused = refused || matches!(outcome, Err(Reason::Io));
        if let Ok(answer) = &outcome {
            self.generator.note(&op, answer);
        }
        let (now_ms, frame) = (engine.now_ms(), pending.frame());
        self.calls.push_back(Call { op, now_ms, frame, outcome, pending, refused });
        Ok(())
    }

    /// Lets out up to `most` answers, as a front end would. The others go on pinning the log.
    fn release(&mut self, most: usize) {
        for _ in 0..most {
            let Some(mut call) = self.calls.pop_front() else { break };
            let payloads: Payloads = match self.rig.engine.release(call.pending) {
                Ok(((), payloads)) => payloads,
                Err(pending) => {
                    self.calls.push_front(Call { pending, ..call });
                    break;
                }
            };
            let faults = self.rig.disk.faults();
            let read =
                call.outcome.as_mut().map(|answer| answer.read(|at| payloads.read_blocking(at)));
            let is_whole = !matches!(read, Ok(Err(_)));
            assert!(
                is_whole || self.rig.disk.faults() > faults,
                "a pinned payload is gone: {read:?}"
            );
            if !call.refused {
                self.lasted(&call.op, call.now_ms, is_whole.then_some(&call.outcome));
            }
        }
    }

    /// Makes a call on the twin and the model, and compares the answers.
    fn lasted(&mut self, op: &Op, now_ms: u64, given: Option<&Outcome>) {
        self.calls_judged += 1;
        self.twin.clock.set_ms(now_ms);
        let twins = self.twin.peek(|txn| {
            let mut answer = op.run(txn)?;
            answer.read(|at| txn.read_unwritten(at)).unwrap();
            Ok(answer)
        });
        let lines = |outcome: &Outcome| outcome.clone().map(|answer| answer.lines);
        if let Some(given) = given {
            assert_same("the twin's answer", op, lines(given), lines(&twins));
        }
        if self.generator.is_modelled {
            let models = self.model.apply(op, &twins, &self.twin);
            assert_same("the model's answer", op, lines(&twins), models);
        }
    }

    fn recover(&mut self) {
        let (disk, clock) = (self.rig.disk.clone(), self.rig.clock.clone());
        let promised = self.rig.engine.durable_through();
        self.rig = start(&mut self.rng, &disk, &clock, self.rig.config);
        let found = self.rig.engine.durable_through();
        for call in std::mem::take(&mut self.calls) {
            if call.frame <= found && !call.refused {
                self.lasted(&call.op, call.now_ms, None);
            }
        }
        self.twin.clock.set_ms(clock.now_ms());
        self.twin.peek(|txn| txn.forget_the_process());
        self.model.restart(clock.now_ms());
        self.generator.restart();

        let facts = self.twin.facts();
        assert_same("the twin's facts", "recovery", Ok(self.rig.facts()), Ok(facts.clone()));
        let rebuilt = Rig::open(disk.copy_log(), clock.clone(), self.rig.config, 0).unwrap();
        assert_same("the twin's facts", "a rebuild", Ok(rebuilt.facts()), Ok(facts));
        assert!(found >= promised, "frames {found} to {promised} were lost");
        self.lasted(&Op::Look, clock.now_ms(), None);
    }
}

fn arm(rng: &mut Rng, disk: &SimDisk, within_calls: u32) {
    let fault = [Fault::Io, Fault::Full, Fault::Death][rng.usize(..3)];
    disk.arm(rng.u32(..within_calls), fault);
}

/// Starts an engine after a kill or a power cut. Recovery may itself be cut short, many times over.
fn start(rng: &mut Rng, disk: &Arc<SimDisk>, clock: &Arc<SimClock>, config: Config) -> Rig {
    loop {
        if rng.u32(..4) > 0 {
            disk.cut_power();
        }
        if rng.u32(..10) == 0 {
            disk.remove_table().unwrap();
        }
        if rng.u32(..3) == 0 {
            arm(rng, disk, 150);
        }
        let faults = disk.faults();
        let started = Rig::open(disk.clone(), clock.clone(), config, rng.u64(..));
        let is_alive = disk.free_bytes().or_else(|_| disk.free_bytes()).is_ok();
        disk.disarm();
        match started {
            Ok(rig) if is_alive => return rig,
            Ok(_) => {}
            Err(error) => assert!(
                disk.faults() > faults && error.reason != Reason::Corrupt,
                "it refuses to start: {error}"
            ),
        }
    }
}

#[track_caller]
fn assert_same(
    what: &str,
    after: impl std::fmt::Debug,
    got: Result<Vec<String>, Reason>,
    expected: Result<Vec<String>, Reason>,
) {
    if let (Ok(got), Ok(expected)) = (&got, &expected)
        && got != expected
    {
        let same = got.iter().zip(expected).take_while(|(a, b)| a == b).count();
        let [got, expected] = [got, expected].map(|lines| &lines[same..lines.len().min(same + 3)]);
        panic!("{after:?} differs from {what} at line {same}: {got:#?} should be {expected:#?}");
    }
    assert_eq!(got, expected, "{after:?} differs from {what}");
}

#[test]
fn no_crash_loses_what_was_acknowledged_or_brings_back_what_was_removed() {
    const CRASHES_EACH: u64 = 10;
    let histories = setting("STOWQ_CRASHES").unwrap_or(400).div_ceil(CRASHES_EACH);
    let totals = Mutex::new((0, 0, 0));
    seeds(histories, |seed| {
        let mut history = History::new(seed);
        (0..CRASHES_EACH).for_each(|_| history.live_and_crash());
        let (calls, faults, reclaimed) = &mut *totals.lock();
        *calls += history.calls_judged;
        *faults += history.rig.disk.faults();
        *reclaimed += history.rig.segments()[0] - 1;
    });
    let (crashes, (calls, faults, reclaimed)) = (histories * CRASHES_EACH, totals.into_inner());
    println!(
        "{crashes} crashes, {calls} calls, {faults} disk faults, {reclaimed} segments reclaimed"
    );
}
