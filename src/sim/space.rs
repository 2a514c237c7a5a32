//! Reclaim's bounds, and life on a full disk.

use super::{Rig, SimClock, SimDisk, scenarios::schedule};
use crate::{
    broker::{Config, Next, SpaceConfig},
    model::{Budget, Name, Reason, Result, Retention, Source},
    state::{After, Due, Kind, NewId, Receiver, Schedule},
};

const SEGMENT_BYTES: u64 = 64 << 10;
const DISK_BYTES: u64 = 16 * SEGMENT_BYTES;
const BODY: &[u8] = &[7; 1_000];

/// A source named `jobs` that is filled and drained, with upkeep keeping up as its thread would.
struct Queue {
    rig: Rig,
    kind: Kind,
    receiver: Receiver,
}

impl Queue {
    fn new(kind: Kind, capacity: u64, max_bytes: Option<u64>) -> Self {
        let (disk, config) = (SimDisk::new(0), Rig::config());
        disk.set_capacity(capacity);
        let config = Config { space: SpaceConfig { max_bytes, ..config.space }, ..config };
        let (rig, mut source) =
            (Rig::open(disk, SimClock::new(), config, 0).unwrap(), Source::key("jobs"));
        if kind == Kind::Stream {
            let retention = Retention { until_finished: true, ..Retention::default() };
            rig.run(|txn| txn.create_group(b"jobs", b"workers", After::Start, None)).unwrap();
            rig.run(|txn| txn.set_retention(b"jobs", Some(retention))).unwrap();
            source = Source::group("jobs", "workers");
        }
        let (sources, consumer) = (vec![source], Name::new("w"));
        Self { rig, kind, receiver: Receiver { sources, consumer, lease_ms: None, session: None } }
    }

    /// As a front end waits for a broker that must catch up.
    fn await_turn(&mut self) {
        for _ in 0..1_000 {
            self.rig.upkeep();
            if !self.rig.engine.is_congested() {
                return;
            }
            self.rig.advance_ms(10);
        }
        panic!("callers are kept waiting for ever");
    }

    fn produce(&mut self, count: usize) -> Result<()> {
        self.await_turn();
        let bodies = vec![BODY; count];
        let item = |body| Schedule { id: None, due: Due::AtMs(0), message: Some(body) };
        self.rig.run(|txn| match self.kind {
            Kind::List => txn.push(b"jobs", None, &bodies).map(drop),
            Kind::Stream => txn.append(b"jobs", NewId::FromClock, &bodies).map(drop),
            Kind::SortedSet => {
                txn.schedule(b"jobs", &Vec::from_iter(bodies.iter().map(item)), false).map(drop)
            }
        })
    }

    /// Returns how many messages it took to be refused.
    fn fill(&mut self) -> usize {
        let batches = (0..1_000).take_while(|_| self.produce(20).is_ok()).count();
        assert_eq!(self.produce(20).unwrap_err().reason, Reason::DiskFull);
        20 * batches
    }

    /// Receives and acks up to `max`, each in a frame of its own.
    fn consume(&mut self, max: usize) -> usize {
        self.await_turn();
        let received = self.rig.run(|txn| txn.receive(&self.receiver, Budget::count(max))).unwrap();
        let receipts: Vec<_> = received.deliveries.iter().map(|it| it.receipt).collect();
        let payloads = received.deliveries.iter().map(|it| it.payload);
        assert!(self.rig.bodies(payloads).iter().all(|body| body.as_bytes() == BODY));
        self.await_turn();
        assert!(self.rig.run(|txn| txn.ack(&receipts)).unwrap().is_empty());
        receipts.len()
    }

    /// One at a time to begin with, which writes more than it frees.
    fn drain(&mut self) -> usize {
        let sizes = std::iter::repeat_n(1, 40).chain(std::iter::repeat(50));
        sizes.map(|max| self.consume(max)).take_while(|count| *count > 0).sum()
    }
}

/// nats-server issue 7654.
#[test]
fn a_full_disk_or_budget_refuses_producers_lets_consumers_drain_and_recovers_unaided() {
    for kind in [Kind::List, Kind::SortedSet, Kind::Stream] {
        for (capacity, max_bytes) in [(DISK_BYTES, None), (1 << 40, Some(DISK_BYTES))] {
            println!("a {kind:?} with a budget of {max_bytes:?}");
            let mut queue = Queue::new(kind, capacity, max_bytes);
            for restarts in [false, true] {
                let stored = queue.fill();
                assert!(stored * BODY.len() > DISK_BYTES as usize / 3, "only {stored} fit");
                assert!(queue.rig.disk.used_bytes() <= DISK_BYTES);
                if restarts {
                    queue.rig.crash_without_index();
                }
                assert_eq!(queue.drain(), stored);
                assert!(queue.rig.disk.used_bytes() <= DISK_BYTES);
            }
        }
    }
}

#[test]
fn consumers_drain_a_disk_that_another_program_keeps_full() {
    let mut queue = Queue::new(Kind::List, DISK_BYTES, None);
    (0..15).for_each(|_| queue.produce(20).unwrap());
    let mut drained = 0;
    while drained < 300 {
        queue.rig.disk.set_capacity(queue.rig.disk.used_bytes());
        if drained == 100 {
            queue.rig.crash();
        }
        drained += queue.consume(2);
    }
    queue.rig.disk.set_capacity(DISK_BYTES);
    queue.rig.advance_ms(1_000);
    queue.produce(20).unwrap();
}

#[test]
fn spares_keep_their_size_when_another_program_has_filled_the_disk() {
    let disk = SimDisk::new(0);
    disk.set_capacity(24 << 20);
    let mut rig = Rig::open(disk.clone(), SimClock::new(), Config::default(), 0).unwrap();
    rig.run(|txn| txn.push(b"jobs", None, &[BODY])).unwrap();
    disk.set_capacity(disk.used_bytes());
    rig.reopen().unwrap();
    let spares = disk.files().into_iter().filter(|name| name.ends_with(".spare"));
    assert_eq!(Vec::from_iter(spares.map(|name| disk.file(&name).len())), [1 << 20; 3]);
}

#[test]
fn reclaim_copies_nothing_out_of_a_segment_that_is_not_yet_written() {
    let (mut rig, large) = (Rig::new(), vec![1; 58_000]);
    drop(rig.begin(|txn| txn.push(b"idle", None, &[BODY])));
    for _ in 0..2 {
        drop(rig.begin(|txn| {
            txn.push(b"jobs", None, &[&large[..]])?;
            txn.pop(&["jobs"], None, Budget::count(1))
        }));
    }
    rig.rest();
    assert!(rig.segments()[0] > 1);
    let idle = rig.run(|txn| txn.list_range(b"idle", None, 0, Budget::count(1))).unwrap();
    assert_eq!(rig.bodies(idle)[0].as_bytes(), BODY);
}

#[test]
fn a_message_of_several_segments_can_still_be_moved_on_a_full_disk() {
    let mut queue = Queue::new(Kind::List, 2 * DISK_BYTES, None);
    let large = vec![1; 6 * SEGMENT_BYTES as usize];
    queue.rig.run(|txn| txn.push(b"idle", None, &[&large[..]])).unwrap();
    for _ in 0..2 {
        let stored = queue.fill();
        assert!(stored > 0);
        assert_eq!(queue.drain(), stored);
    }
    assert!(queue.rig.segments()[0] > 1);
}

#[test]
fn a_budget_below_the_size_of_the_present_segment_is_met_unaided() {
    let mut queue = Queue::new(Kind::List, 1 << 40, None);
    let segment_bytes = Some(2 * DISK_BYTES as u32);
    let config = Config { space: SpaceConfig { segment_bytes, max_bytes: None }, ..Rig::config() };
    queue.rig = Rig::with(config);
    queue.produce(1).unwrap();
    queue.rig.config.space = SpaceConfig { max_bytes: Some(DISK_BYTES), ..Rig::config().space };
    queue.rig.crash();
    queue.rig.rest();
    assert!(queue.rig.disk.used_bytes() <= DISK_BYTES);
    queue.produce(1).unwrap();
    assert_eq!(queue.drain(), 2);
}

/// Tiny facts are restated in frames that are mostly padding, so no lap makes this log smaller.
#[test]
fn reclaim_does_not_take_its_own_frames_for_a_reason_to_go_on() {
    let space = SpaceConfig { segment_bytes: Some(16 << 10), max_bytes: None };
    let mut rig = Rig::with(Config { space, ..Rig::config() });
    rig.run(|txn| schedule(txn, b"timers", &[&b"x"[..]; 2_400], Due::AtMs(0))).unwrap();
    for _ in 0..100 {
        rig.run(|txn| txn.push(b"jobs", None, &[BODY])).unwrap();
    }
    for _ in 0..5_000 {
        match rig.upkeep_step().unwrap() {
            Next::Again => {}
            Next::AwaitFrame(_) => rig.commit().unwrap(),
            Next::SleepMs(ms) => rig.advance_ms(ms),
            Next::Rest => return assert!(rig.segments()[0] > 1, "it never began"),
        }
    }
    panic!("reclaim goes round for ever");
}

/// With segments of 32 MiB, 16 of them are 512 MiB.
#[test]
fn the_directory_stays_under_twice_the_live_data_plus_16_segments() {
    for idle_batches in [0, 60] {
        let mut queue = Queue::new(Kind::List, 1 << 40, None);
        for _ in 0..idle_batches {
            queue.rig.run(|txn| txn.push(b"idle", None, &[BODY; 20])).unwrap();
        }
        let live_bytes = idle_batches * 20 * BODY.len() as u64;
        for _ in 0..150 {
            queue.produce(30).unwrap();
            queue.consume(30);
            let used_bytes = queue.rig.disk.used_bytes();
            assert!(used_bytes < 2 * live_bytes + 16 * SEGMENT_BYTES, "{used_bytes} bytes");
        }
        assert!(queue.rig.segments()[0] > 20, "the idle list was never moved");
        queue.rig.crash_without_index();
        let idle = queue.rig.run(|txn| txn.list_range(b"idle", None, 0, Budget::count(9_999)));
        assert_eq!(queue.rig.bodies(idle.unwrap()).len() as u64, idle_batches * 20);
    }
}
