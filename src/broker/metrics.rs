//! The broker at a glance, for `Status`, `/metrics` and the console alike.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Broker, Engine, pubsub};
use crate::{
    model::{Result, Right, Rights, Source},
    state::{Arrival, Counts, Entry, Traffic},
    storage::Reserve,
};

/// How many sources are named. This is what bounds the number of series.
const NAMED_SOURCES: usize = 100;
/// A survey that took longer than this is reused for ten times as long as it took.
const SLOW_SURVEY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub struct Histogram {
    /// The bound of the first bucket. Each of the others doubles it, and the last has none.
    first_bound: u64,
    counts: [u64; 17],
    pub sum: u64,
}

impl Histogram {
    fn new(first_bound: u64) -> Self {
        Self { first_bound, counts: [0; _], sum: 0 }
    }

    fn record(&mut self, value: u64) {
        let bucket = value.div_ceil(self.first_bound).next_power_of_two().ilog2() as usize;
        self.counts[bucket.min(self.counts.len() - 1)] += 1;
        self.sum += value;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub fn mean(&self) -> u64 {
        self.sum / self.count().max(1)
    }

    /// Each bound, and how many values were no greater.
    pub fn buckets(&self) -> impl Iterator<Item = (u64, u64)> {
        (0..self.counts.len() - 1).map(|n| (self.first_bound << n, self.counts[..=n].iter().sum()))
    }

    /// The least bound that 99% of the values were within, or the greatest there is.
    pub fn p99(&self) -> u64 {
        if self.count() == 0 {
            return 0;
        }
        let enough = self.buckets().find(|(_, within)| within * 100 >= self.count() * 99);
        enough.or(self.buckets().last()).map_or(0, |(bound, _)| bound)
    }
}

/// What the commit and upkeep threads count, once for each frame or segment.
#[derive(Clone, Copy, Debug)]
pub struct Meters {
    pub sync_us: Histogram,
    pub frame_bytes: Histogram,
    pub restated_bytes: u64,
    pub reclaimed_bytes: u64,
}

impl Default for Meters {
    fn default() -> Self {
        let (sync_us, frame_bytes) = (Histogram::new(125), Histogram::new(4096));
        Self { sync_us, frame_bytes, restated_bytes: 0, reclaimed_bytes: 0 }
    }
}

impl Meters {
    pub(super) fn record_sync(&mut self, bytes: usize, took: Duration) {
        self.sync_us.record(took.as_micros() as u64);
        self.frame_bytes.record(bytes as u64);
    }
}

/// The figures that cost nothing to get.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub uptime_ms: u64,
    pub keys: usize,
    pub log_bytes: u64,
    pub live_bytes: u64,
    pub index_bytes: u64,
    /// What the data directory may still grow by.
    pub free_bytes: u64,
    pub disk_full: bool,
    pub traffic: Traffic,
    pub meters: Meters,
    pub pubsub: pubsub::Status,
}

/// The figures that take a look at every key.
#[derive(Debug, Default)]
pub struct Survey {
    pub counts: Counts,
    pub stream_entries: u64,
    /// Those with the most unfinished messages, most first.
    pub sources: Vec<Backlog>,
}

#[derive(Debug)]
pub struct Backlog {
    pub source: Source,
    pub counts: Counts,
    /// For a group, how many entries it has yet to be handed.
    pub lag: u64,
    /// How long its oldest ready message has waited, or 0.
    pub oldest_ms: u64,
}

/// What one survey leaves to the next.
#[derive(Default)]
pub(super) struct Surveyor {
    reusable: Option<(Arc<Survey>, Instant)>,
    /// The next message of each named list, and when it was written. Reclaim writes a payload
    /// again, which must not make it young.
    heads: HashMap<Source, (Entry, u64)>,
}

impl Engine {
    pub fn status(&self) -> Status {
        let (meters, pubsub) = (*self.meters.lock(), self.pubsub.status());
        let (mut core, now_ms) = (self.core.lock(), self.now_ms());
        Status {
            uptime_ms: now_ms.saturating_sub(self.started_ms),
            keys: core.state.store.key_count(),
            log_bytes: core.tail.space.log_bytes,
            live_bytes: core.state.store.live_bytes(),
            index_bytes: core.tail.space.index_bytes,
            free_bytes: core.tail.space.free_bytes(),
            disk_full: !core.tail.space.holds(Reserve::Producer, now_ms),
            traffic: core.state.traffic,
            meters,
            pubsub,
        }
    }

    /// How many segments there are, each an open file.
    pub fn segments(&self) -> usize {
        self.log.segment_count()
    }
}

impl Broker {
    pub async fn report(&self, rights: &Rights) -> Result<(Status, Arc<Survey>)> {
        rights.check_everywhere(Right::Read)?;
        let status = self.status();
        let mut surveyor = self.surveyor.lock().await;
        let survey = match &surveyor.reusable {
            Some((survey, until)) if Instant::now() < *until => survey.clone(),
            _ => self.survey(&mut surveyor).await?,
        };
        self.durable(self.visit(&self.own_rights, |_| ())?).await?;
        Ok((status, survey))
    }

    /// It does not wait behind slowed writers, since that is when it is needed most.
    async fn survey(&self, surveyor: &mut Surveyor) -> Result<Arc<Survey>> {
        let (began, mut survey, mut next) = (Instant::now(), Survey::default(), Some(0));
        let mut busiest = BinaryHeap::new();
        while let Some(from) = next {
            let note = |source, counts: Counts, lag| {
                survey.counts += counts;
                let unfinished = counts.ready + counts.leased + counts.waiting + counts.dead;
                busiest.push((Reverse(unfinished), source, counts, lag));
                if busiest.len() > NAMED_SOURCES {
                    busiest.pop();
                }
            };
            let slice =
                self.visit(&self.own_rights, |visit| visit.survey(from, note))?.into_inner();
            (survey.stream_entries, next) = (survey.stream_entries + slice.0, slice.1);
            tokio::task::yield_now().await;
        }

        let busiest = busiest.into_sorted_vec();
        let arrivals = self.visit(&self.own_rights, |visit| -> Vec<_> {
            let named = busiest.into_iter();
            named
                .map(|(_, source, counts, lag)| (visit.oldest_ready(&source), source, counts, lag))
                .collect()
        })?;
        let took = began.elapsed();
        let (arrivals, pin) = self.durable(arrivals).await?;
        let (log, now_ms, known) = (self.log.clone(), self.now_ms(), surveyor.heads.clone());
        let dated = super::blocking(move || {
            let (_pin, mut heads, oldest) = (pin, HashMap::new(), log.manifest().oldest);
            let sources = arrivals.into_iter().map(|(arrival, source, counts, lag)| {
                let since_ms = arrival.and_then(|arrival| match arrival {
                    Arrival::AtMs(at_ms) => Some(at_ms),
                    Arrival::Written(head) => {
                        let known =
                            known.get(&source).filter(|(was, _)| is_same(was, &head, oldest));
                        let known_ms = known.map(|(_, at_ms)| *at_ms);
                        let at_ms = known_ms.or_else(|| log.written_ms(head.payload))?;
                        heads.insert(source.clone(), (head, at_ms));
                        Some(at_ms)
                    }
                });
                let oldest_ms = since_ms.map_or(0, |since_ms| now_ms.saturating_sub(since_ms));
                Backlog { source, counts, lag, oldest_ms }
            });
            Ok((sources.collect(), heads))
        });
        (survey.sources, surveyor.heads) = dated.await?;

        let survey = Arc::new(survey);
        surveyor.reusable = (took > SLOW_SURVEY).then(|| (survey.clone(), began + 10 * took));
        Ok(survey)
    }
}

/// Whether a list's next message is the one that it was, though reclaim may have moved it since.
/// Only the `oldest` segment and those before it have had messages moved out.
fn is_same(was: &Entry, is: &Entry, oldest: u32) -> bool {
    let (old, new) = (was.payload, is.payload);
    let was_moved = old.segment <= oldest && old.segment < new.segment;
    old == new || (was_moved && was.position == is.position && old.checksum == new.checksum)
}

#[test]
fn a_value_on_a_bound_falls_within_it() {
    let mut histogram = Histogram::new(10);
    [0, 10, 11, 20, 21, 1 << 40].into_iter().for_each(|value| histogram.record(value));
    assert_eq!(histogram.buckets().take(3).collect::<Vec<_>>(), [(10, 2), (20, 4), (40, 5)]);
    assert_eq!((histogram.buckets().last(), histogram.count()), (Some((10 << 15, 5)), 6));
}
