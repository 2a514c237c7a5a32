//! The workloads, each written once for every protocol. Each fails unless what was sent arrived.

use std::{
    cell::{Cell, RefCell},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytes::{Bytes, BytesMut};
use futures_util::{TryStreamExt, stream::FuturesUnordered};
use hdrhistogram::Histogram;
use tokio::{
    sync::{Mutex, Semaphore, mpsc},
    time::timeout,
};

use super::{
    bodies::{self, Bodies, STAMP_BYTES, Tally},
    driver::{Driver, Kind, Place, Target},
};
use crate::cli::client::MAX_BATCH;

/// Consumers that make no progress for this long have lost messages.
const PATIENCE: Duration = Duration::from_secs(30);
/// At a fixed rate, messages arrive in bursts this far apart.
const TICK: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub struct Load {
    pub clients: usize,
    /// How many messages each client has in flight.
    pub batch: usize,
    pub body_bytes: usize,
}

#[derive(Clone, Copy)]
pub enum Until {
    Elapsed(Duration),
    Count(u64),
}

/// A histogram of durations that the clients on one thread share.
pub struct Latency(RefCell<Histogram<u64>>);

impl Default for Latency {
    fn default() -> Self {
        Self(RefCell::new(Histogram::new(3).expect("3 digits are allowed")))
    }
}

impl Latency {
    pub fn record(&self, duration: Duration) {
        self.0.borrow_mut().record(duration.as_nanos() as u64).expect("the histogram grows");
    }

    /// Records how long `future` takes.
    pub async fn time<T>(&self, future: impl Future<Output = T>) -> T {
        let start = Instant::now();
        let output = future.await;
        self.record(start.elapsed());
        output
    }

    pub fn ms_at(&self, quantile: f64) -> f64 {
        self.0.borrow().value_at_quantile(quantile) as f64 / 1e6
    }
}

pub struct Outcome {
    pub count: u64,
    pub elapsed: Duration,
    /// At a fixed rate, from when a message was due to be sent until it was received, so that
    /// stalls count. Otherwise, the round trip of a batch.
    pub latency: Latency,
}

impl Outcome {
    pub fn rate(&self) -> f64 {
        self.count as f64 / self.elapsed.as_secs_f64()
    }
}

/// Runs futures side by side, until all are done or one fails.
pub async fn together<F: Future<Output = Result<()>>>(
    all: impl IntoIterator<Item = F>,
) -> Result<()> {
    all.into_iter().collect::<FuturesUnordered<_>>().try_collect().await
}

/// The instants `period` apart for `duration`, each sent as it comes. A thread keeps the time,
/// since tokio's timers are no finer than a millisecond.
pub fn ticks(period: Duration, duration: Duration) -> mpsc::UnboundedReceiver<Instant> {
    let (sender, ticks) = mpsc::unbounded_channel();
    thread::spawn(move || {
        let start = Instant::now();
        let mut tick = start;
        while tick - start < duration && sender.send(tick).is_ok() {
            tick += period;
            thread::sleep(tick.saturating_duration_since(Instant::now()));
        }
    });
    ticks
}

/// Fails unless `place` holds so many messages.
pub async fn expect_length(target: &Target, place: &Place, expected: u64) -> Result<()> {
    let length = target.connect().await?.length(place).await?;
    ensure!(
        length == expected,
        "{} should hold {expected} messages, but holds {length}",
        place.key
    );
    Ok(())
}

/// Writes to an empty place as fast as the server answers.
pub async fn fill(target: &Target, place: &Place, load: Load, until: Until) -> Result<Outcome> {
    let (duration, mut limit) = match until {
        Until::Elapsed(duration) => (duration, u64::MAX),
        Until::Count(count) => (Duration::MAX, count),
    };
    if place.kind == Kind::Delayed {
        limit = limit.min(bodies::DISTINCT);
    }
    let mut drivers = target.connect_many(load.clients).await?;
    let (bodies, latency, start) =
        (Bodies::new(load.body_bytes), Latency::default(), Instant::now());
    together(drivers.iter_mut().map(|driver| async {
        while bodies.taken() < limit && start.elapsed() < duration {
            let batch = bodies.take((limit - bodies.taken()).min(load.batch as u64) as usize);
            latency.time(driver.send(place, &batch)).await?;
        }
        Ok(())
    }))
    .await?;
    let outcome = Outcome { count: bodies.taken(), elapsed: start.elapsed(), latency };
    expect_length(target, place, outcome.count).await?;
    Ok(outcome)
}

/// Takes the `count` messages that `fill` wrote.
pub async fn drain(target: &Target, place: &Place, load: Load, count: u64) -> Result<Outcome> {
    let mut drivers = target.connect_many(load.clients).await?;
    if place.kind == Kind::Stream {
        drivers[0].create_group(place).await?;
    }
    let (received, latency, start) =
        (RefCell::new(Tally::default()), Latency::default(), Instant::now());
    together(drivers.iter_mut().map(|driver| async {
        let mut more = true;
        while std::mem::take(&mut more) {
            let mut sink = |body: &[u8]| {
                received.borrow_mut().add(body);
                more = true;
            };
            latency.time(driver.take(place, load.batch, false, &mut sink)).await?;
        }
        Ok(())
    }))
    .await?;
    let outcome = Outcome { count, elapsed: start.elapsed(), latency };
    expect_tally(received.take(), Bodies::new(load.body_bytes).tally(count))?;
    Ok(outcome)
}

fn expect_tally(received: Tally, sent: Tally) -> Result<()> {
    ensure!(received.count == sent.count, "{} of {} messages arrived", received.count, sent.count);
    ensure!(received == sent, "the bodies that arrived are not those that were sent");
    Ok(())
}

/// Produces and consumes at once: through a group on a stream that is kept trimmed, or through a
/// channel, where every consumer gets a copy. Counts what is received.
///
/// Producers send `rate` messages a second, or else as many as the consumers keep up with.
pub async fn flow(
    target: &Target,
    place: &Place,
    load: Load,
    consumers: usize,
    duration: Duration,
    rate: Option<u64>,
) -> Result<Outcome> {
    let mut producers = target.connect_many(load.clients).await?;
    let mut consumers = target.connect_many(consumers).await?;
    let copies = if place.kind == Kind::Channel {
        together(consumers.iter_mut().map(|consumer| consumer.subscribe(place))).await?;
        consumers.len()
    } else {
        consumers[0].create_group(place).await?;
        1
    };
    // Less than would get a subscriber cut off.
    let backlog = ((4 << 20) / (load.body_bytes + 64)).max(load.batch);
    let flow = Flow {
        place,
        load,
        copies,
        backlog,
        room: Semaphore::new(backlog * copies),
        bodies: Bodies::new(load.body_bytes),
        received: RefCell::default(),
        trimmed_at: Cell::new(0),
        latency: Latency::default(),
        start: Instant::now(),
        duration,
        pace: rate.map(|rate| (rate, Mutex::new(ticks(TICK, duration)))),
    };
    let produce = async {
        together(producers.iter_mut().map(|producer| flow.produce(&mut **producer))).await?;
        flow.claim_room(backlog).await
    };
    tokio::select! {
        done = produce => done,
        failed = together(consumers.iter_mut().map(|consumer| flow.consume(&mut **consumer))) => failed,
    }?;
    let (elapsed, received) = (flow.start.elapsed(), flow.received.take());
    expect_tally(received, flow.bodies.tally(flow.bodies.taken()).times(copies as u64))?;
    Ok(Outcome { count: received.count, elapsed, latency: flow.latency })
}

struct Flow<'a> {
    place: &'a Place,
    load: Load,
    copies: usize,
    /// How many messages may be sent and not yet finished.
    backlog: usize,
    /// What is left of that, in copies.
    room: Semaphore,
    bodies: Bodies,
    received: RefCell<Tally>,
    /// How many messages had been sent at the last trim.
    trimmed_at: Cell<u64>,
    latency: Latency,
    start: Instant,
    duration: Duration,
    pace: Option<(u64, Mutex<mpsc::UnboundedReceiver<Instant>>)>,
}

impl Flow<'_> {
    async fn produce(&self, driver: &mut dyn Driver) -> Result<()> {
        while let Some(batch) = self.next_batch().await {
            for batch in batch.chunks(self.backlog.min(MAX_BATCH as usize)) {
                self.claim_room(batch.len()).await?;
                let sending = driver.send(self.place, batch);
                if self.pace.is_some() { sending.await } else { self.latency.time(sending).await }?;
            }
            let keep = 2 * self.backlog as u64;
            if self.place.kind == Kind::Stream
                && self.bodies.taken() >= self.trimmed_at.get() + keep
            {
                self.trimmed_at.set(self.bodies.taken());
                driver.trim(self.place, keep).await?;
            }
        }
        Ok(())
    }

    /// At a fixed rate, all the messages that have come due, each stamped with when it did.
    async fn next_batch(&self) -> Option<Vec<Bytes>> {
        let Some((rate, ticks)) = &self.pace else {
            return (self.start.elapsed() < self.duration)
                .then(|| self.bodies.take(self.load.batch));
        };
        let (mut due, mut batch) = (Vec::new(), Vec::new());
        ticks.lock().await.recv_many(&mut due, 64).await;
        for tick in &due {
            let since_start = *tick - self.start;
            let total = ((since_start + TICK).as_secs_f64() * *rate as f64) as u64;
            let bodies = self.bodies.take(total.saturating_sub(self.bodies.taken()) as usize);
            let mut stamped = BytesMut::with_capacity(bodies.len() * self.load.body_bytes);
            for body in bodies {
                stamped.extend_from_slice(&(since_start.as_nanos() as u64).to_le_bytes());
                stamped.extend_from_slice(&body[STAMP_BYTES..]);
                batch.push(stamped.split().freeze());
            }
        }
        (!due.is_empty()).then_some(batch)
    }

    async fn claim_room(&self, messages: usize) -> Result<()> {
        let room = timeout(PATIENCE, self.room.acquire_many((messages * self.copies) as u32)).await;
        room.context("messages were sent that never arrived")??.forget();
        Ok(())
    }

    /// Returns only with a failure.
    async fn consume(&self, driver: &mut dyn Driver) -> Result<()> {
        let max = if self.pace.is_some() { MAX_BATCH as usize } else { self.load.batch };
        loop {
            let mut count = 0;
            let mut sink = |body: &[u8]| {
                count += 1;
                self.received.borrow_mut().add(body);
                if let (Some(_), Some(stamp)) = (&self.pace, body.first_chunk()) {
                    let due = Duration::from_nanos(u64::from_le_bytes(*stamp));
                    self.latency.record(self.start.elapsed().saturating_sub(due));
                }
            };
            driver.take(self.place, max, true, &mut sink).await?;
            self.room.add_permits(count);
        }
    }
}
