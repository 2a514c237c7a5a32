//! An engine with no threads: the test is its commit thread, its upkeep thread and its clock.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::sync::oneshot;

use super::SimDisk;
use crate::{
    broker::{Clock, Config, Engine, Next, Payload, Pending, SpaceConfig, Upkeep, Visit, WaiterId},
    model::{Content, Location, Result, Rights},
    state::Txn,
    storage::Disk,
};

/// A clock that moves only when it is set.
pub struct SimClock(AtomicU64);

impl SimClock {
    pub const START_MS: u64 = 1_700_000_000_000;

    pub fn new() -> Arc<Self> {
        Arc::new(Self(AtomicU64::new(Self::START_MS)))
    }

    pub fn set_ms(&self, now_ms: u64) {
        self.0.store(now_ms, Relaxed);
    }
}

impl Clock for SimClock {
    fn now_ms(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A call that may be parked.
pub struct Waiting<T> {
    waiter: Option<WaiterId>,
    answer: oneshot::Receiver<Pending<Result<T>>>,
}

/// Methods that return no `Result` panic if the engine halts.
pub struct Rig {
    pub engine: Engine,
    pub disk: Arc<SimDisk>,
    pub clock: Arc<SimClock>,
    /// Of the calls that follow.
    pub rights: Arc<Rights>,
    /// Of the next start.
    pub config: Config,
    upkeep: Upkeep,
    seed: u64,
}

impl Rig {
    /// The defaults, with segments of 64 KiB: 15 frames.
    pub fn config() -> Config {
        let space = SpaceConfig { segment_bytes: Some(64 << 10), ..SpaceConfig::default() };
        Config { space, ..Config::default() }
    }

    pub fn new() -> Self {
        Self::with(Self::config())
    }

    pub fn with(config: Config) -> Self {
        Self::open(SimDisk::new(0), SimClock::new(), config, 0).unwrap()
    }

    pub fn open(
        disk: Arc<SimDisk>,
        clock: Arc<SimClock>,
        config: Config,
        seed: u64,
    ) -> Result<Self> {
        let engine = Engine::open(disk.clone(), clock.clone(), config, seed)?;
        let upkeep = Upkeep::new(&engine);
        Ok(Self { engine, disk, clock, rights: Arc::new(Rights::All), config, upkeep, seed })
    }

    pub fn now_ms(&self) -> u64 {
        self.clock.now_ms()
    }

    /// Runs one transaction and makes it durable.
    pub fn run<T>(&self, visit: impl FnOnce(&mut Visit) -> T) -> T {
        self.finish(self.begin(visit))
    }

    /// Runs one transaction and leaves it in the open frame.
    pub fn begin<T>(&self, visit: impl FnOnce(&mut Visit) -> T) -> Pending<T> {
        self.engine.visit(&self.rights, visit).unwrap()
    }

    /// Like `begin`, and shows the result though it is not durable.
    pub fn peek<T>(&self, visit: impl FnOnce(&mut Visit) -> T) -> T {
        let mut result = None;
        drop(self.begin(|txn| result = Some(visit(txn))));
        result.expect("the visit ran")
    }

    /// Every fact as a line of text, with its payload's size and checksum as read, in no matter
    /// which segment.
    pub fn facts(&self) -> Vec<String> {
        self.peek(|txn| txn.facts_as_text())
    }

    /// The numbers of the segment files, and of the next if there are none.
    pub fn segments(&self) -> Vec<u32> {
        let files = self.disk.files();
        let numbers = files.iter().filter_map(|name| name.strip_suffix(".seg")?.parse().ok());
        Some(numbers.collect::<Vec<_>>()).filter(|all| !all.is_empty()).unwrap_or(vec![1])
    }

    pub fn finish<T>(&self, pending: Pending<T>) -> T {
        self.commit().unwrap();
        self.engine.release(pending).ok().expect("all is durable").0
    }

    /// Does the timed work that is due and writes every frame.
    pub fn commit(&self) -> Result<()> {
        while self.engine.commit_once()? {}
        Ok(())
    }

    pub fn read(&self, locations: &[Location]) -> Vec<Payload> {
        self.engine.read_now(locations).unwrap()
    }

    /// The bodies, as text, of messages that must be sound.
    pub fn bodies(&self, locations: impl IntoIterator<Item = Location>) -> Vec<String> {
        let payloads = self.read(&locations.into_iter().collect::<Vec<_>>()).into_iter();
        let messages = payloads.map(|payload| payload.sound().expect("the message is damaged"));
        messages.map(|message| String::from_utf8_lossy(message.body()).into_owned()).collect()
    }

    /// Runs `attempt`, and parks it if it wants something.
    pub fn wait<T: Send + 'static>(
        &self,
        attempt: impl FnMut(&mut Txn) -> Result<T> + Send + 'static,
    ) -> Waiting<T> {
        let (waiter, answer) = self.run(|visit| visit.wait(attempt));
        Waiting { waiter, answer }
    }

    /// The answer, once, if it has come.
    pub fn poll<T>(&self, waiting: &mut Waiting<T>) -> Option<Result<T>> {
        waiting.answer.try_recv().ok().map(|pending| self.finish(pending))
    }

    /// What happens when its time is up.
    pub fn give_up<T>(&self, mut waiting: Waiting<T>) -> Result<T> {
        self.run(|visit| waiting.waiter.map(|waiter| visit.give_up(waiter)));
        self.poll(&mut waiting).expect("it has been answered")
    }

    /// What happens when its client goes.
    pub fn withdraw<T>(&self, waiting: Waiting<T>) {
        self.run(|visit| waiting.waiter.map(|waiter| visit.withdraw(waiter)));
    }

    /// Lets time pass, stopping at each deadline on the way as the commit thread would.
    pub fn advance_ms(&self, ms: u64) {
        let until_ms = self.now_ms() + ms;
        self.commit().unwrap();
        while self.now_ms() < until_ms {
            self.clock.set_ms(self.engine.next_deadline_ms().clamp(self.now_ms() + 1, until_ms));
            self.commit().unwrap();
        }
    }

    fn commit_without_timers(&self) {
        while let Some(frame) = self.engine.next_frame_without_timers().unwrap() {
            self.engine.finish_commit(frame).unwrap();
        }
    }

    /// Has an empty frame vouch for the last real one.
    pub fn fall_quiet(&self) {
        self.commit().unwrap();
        self.clock.set_ms(self.now_ms() + 100);
        self.commit_without_timers();
    }

    /// Lets time pass, with no timer run, until the index has its first checkpoint.
    pub fn await_first_checkpoint(&mut self) {
        while self.disk.change_table(|rows| rows.is_empty()) {
            self.clock.set_ms(self.now_ms() + 1_000);
            if let Next::AwaitFrame(_) = self.upkeep_step().unwrap() {
                self.commit_without_timers();
            }
        }
    }

    pub fn upkeep_step(&mut self) -> Result<Next> {
        self.upkeep.step(&self.engine)
    }

    /// Does all the checkpointing and reclaiming that needs no time to pass.
    pub fn upkeep(&mut self) -> Next {
        loop {
            match self.upkeep_step().unwrap() {
                Next::Again => {}
                Next::AwaitFrame(_) => self.commit().unwrap(),
                next => return next,
            }
        }
    }

    /// Runs upkeep until it has nothing left to do, which takes a few seconds of the clock.
    pub fn rest(&mut self) {
        for _ in 0..10_000 {
            let Next::SleepMs(ms) = self.upkeep() else { return };
            self.advance_ms(ms);
        }
        panic!("upkeep never comes to rest");
    }

    /// Starts again on the disk as it is. Unless the power was cut, that is a `kill -9`.
    pub fn reopen(&mut self) -> Result<()> {
        let rig = Self::open(self.disk.clone(), self.clock.clone(), self.config, self.seed + 1);
        self.seed += 1;
        *self = Self { rights: self.rights.clone(), ..rig? };
        Ok(())
    }

    /// Cuts the power and starts again.
    pub fn crash(&mut self) {
        self.disk.cut_power();
        self.reopen().unwrap();
    }

    pub fn crash_without_index(&mut self) {
        self.disk.cut_power();
        self.disk.remove_table().unwrap();
        self.reopen().unwrap();
    }
}

#[test]
fn only_what_was_committed_outlasts_a_crash() {
    use crate::model::Budget;

    let mut rig = Rig::new();
    let mut popper = rig.wait(|txn| txn.pop(&["jobs"], None, Budget::count(1)));
    assert!(rig.poll(&mut popper).is_none());
    rig.run(|txn| txn.push(b"jobs", None, &[&b"a"[..], b"b"])).unwrap();
    assert_eq!(rig.bodies(rig.poll(&mut popper).unwrap().unwrap().unwrap().1), ["a"]);
    rig.rest();
    for crash in [Rig::crash, Rig::crash_without_index] {
        drop(rig.begin(|txn| txn.push(b"jobs", None, &[&b"c"[..]])));
        crash(&mut rig);
        let left = rig.run(|txn| txn.list_range(b"jobs", None, 0, Budget::count(9))).unwrap();
        assert_eq!(rig.bodies(left), ["b"]);
    }
}
