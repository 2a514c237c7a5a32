//! Producers and consumers on every type of source, who carry on through restarts.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use fastrand::Rng;
use stowq::proto::*;
use tokio::{sync::watch, task::JoinSet, time};
use tonic::{Code, Status};

use super::ledger::{self, Ledger, Sighting, Told};
use crate::harness::{Broker, Client, messages, millis, source};

/// A hang fails the test after this long.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq)]
enum Lane {
    List,
    Delayed,
    Stream,
    /// A list that is left alone until the end, so that reclaim must keep moving it.
    Backlog,
}

const LANES: [Lane; 4] = [Lane::List, Lane::Delayed, Lane::Stream, Lane::Backlog];

impl Lane {
    fn source(self) -> Source {
        let (key, group) = match self {
            Self::List => ("jobs", ""),
            Self::Delayed => ("later", ""),
            Self::Stream => ("events", "workers"),
            Self::Backlog => ("backlog", ""),
        };
        source(key, group).unwrap()
    }

    async fn send(self, client: &Client, messages: Vec<Message>) -> Result<(), Status> {
        let key = self.source().key;
        match self {
            Self::List | Self::Backlog => {
                client.list().push(PushRequest { key, messages, ..Default::default() }).await?;
            }
            Self::Stream => {
                client
                    .stream()
                    .append(AppendRequest { key, messages, ..Default::default() })
                    .await?;
            }
            Self::Delayed => {
                let due = Some(schedule_item::Due::DeliverAt(Default::default()));
                let item = |it| ScheduleItem { id: String::new(), due, message: Some(it) };
                let items = messages.into_iter().map(item).collect();
                client
                    .delay()
                    .schedule(ScheduleRequest { key, items, ..Default::default() })
                    .await?;
            }
        }
        Ok(())
    }
}

struct Shared {
    client: Client,
    ledger: Mutex<Ledger>,
    replies: watch::Sender<u64>,
    stopping: AtomicBool,
}

pub struct Load {
    shared: Arc<Shared>,
    tasks: JoinSet<()>,
}

impl Shared {
    async fn told<T>(&self, result: &Result<T, Status>) -> Told {
        let Err(status) = result else {
            self.replies.send_modify(|replies| *replies += 1);
            return Told::Done;
        };
        time::sleep(Duration::from_millis(3)).await;
        if status.code() == Code::ResourceExhausted { Told::NotDone } else { Told::Nothing }
    }

    async fn produce(self: Arc<Self>, lane: Lane, producer: u32, mut rng: Rng) {
        let mut numbers = 0..0;
        while !self.stopping.load(Relaxed) {
            numbers = numbers.end..numbers.end + rng.u32(1..8);
            let bodies = numbers.clone().map(|number| ledger::body((producer, number)));
            let told = self.told(&lane.send(&self.client, messages(bodies)).await).await;
            self.ledger.lock().unwrap().batches.push((producer, numbers.clone(), told));
            if lane == Lane::Backlog {
                time::sleep(Duration::from_millis(20 + u64::from(numbers.end) / 20)).await;
            }
        }
    }

    async fn consume(self: Arc<Self>, lane: Lane, consumer: u32, mut rng: Rng) {
        while !self.stopping.load(Relaxed) {
            let (max, lease_ms) = (rng.u32(1..40), rng.u64(5..60));
            self.receive(lane, consumer, max, lease_ms, rng.u32(..20) > 0).await;
        }
    }

    async fn receive(&self, lane: Lane, consumer: u32, max: u32, lease_ms: u64, acks: bool) {
        let request = ReceiveRequest {
            source: Some(lane.source()),
            consumer: consumer.to_string(),
            max,
            wait: millis(20),
            lease: millis(lease_ms),
            ..Default::default()
        };
        let asked = Instant::now();
        let received = self.client.delivery().receive(request).await;
        let (given, lease) = (Instant::now(), Duration::from_millis(lease_ms));
        self.told(&received).await;
        let deliveries = received.map_or(Vec::new(), |reply| reply.into_inner().deliveries);
        let receipts: Vec<_> = deliveries.iter().map(|it| it.receipt.clone()).collect();
        let (mut told, mut stale) = (Told::NotDone, Vec::new());
        if acks && !receipts.is_empty() {
            let acked = self.client.delivery().ack(AckRequest { receipts }).await;
            told = self.told(&acked).await;
            stale = acked.map_or(stale, |reply| reply.into_inner().stale);
        }
        let sightings =
            deliveries.into_iter().map(|Delivery { receipt, attempt, message, .. }| {
                let ack = if stale.contains(&receipt) { Told::NotDone } else { told };
                let id = match message.and_then(|message| message.body) {
                    Some(message::Body::Data(bytes)) => ledger::id_of(&bytes),
                    _ => None,
                };
                (id, Sighting { consumer, attempt, asked, given, lease, ack })
            });
        self.ledger.lock().unwrap().sightings.extend(sightings);
    }

    async fn is_drained(&self, lane: Lane) -> bool {
        match self.client.admin().describe_key(DescribeKeyRequest { key: lane.source().key }).await
        {
            // A dead letter is left for the ledger to miss.
            Ok(reply) => reply.get_ref().sources[0]
                .counts
                .is_some_and(|it| Counts { dead: 0, ..it } == Counts::default()),
            Err(status) => status.code() == Code::NotFound,
        }
    }
}

impl Load {
    pub async fn start(broker: &Broker, rng: &mut Rng) -> Self {
        let (client, Source { key, group }) = (broker.client(), Lane::Stream.source());
        let create = CreateGroupRequest { key: key.clone(), group, ..Default::default() };
        client.stream().create_group(create).await.unwrap();
        let retention = Some(Retention { until_finished: true, ..Default::default() });
        client.stream().set_retention(SetRetentionRequest { key, retention }).await.unwrap();
        for lane in LANES {
            let policy = Some(Policy { max_attempts: Some(0), ..Default::default() });
            let request = SetPolicyRequest { source: Some(lane.source()), policy, reset: false };
            client.delivery().set_policy(request).await.unwrap();
        }

        let (ledger, replies, stopping) = Default::default();
        let (shared, mut tasks) =
            (Arc::new(Shared { client, ledger, replies, stopping }), JoinSet::new());
        for (number, lane) in (0..).zip(LANES.repeat(2)) {
            tasks.spawn(shared.clone().produce(lane, number, rng.fork()));
            if lane != Lane::Backlog {
                tasks.spawn(shared.clone().consume(lane, number, rng.fork()));
            }
        }
        Self { shared, tasks }
    }

    /// Waits until `count` more calls have succeeded.
    pub async fn await_replies(&self, count: u64) {
        let mut replies = self.shared.replies.subscribe();
        let enough = *replies.borrow() + count;
        let waited = time::timeout(PATIENCE, replies.wait_for(|replies| *replies >= enough)).await;
        assert!(waited.is_ok(), "the broker has stopped answering");
    }

    /// Stops the load and drains every source.
    pub async fn finish(self) -> Ledger {
        let Self { shared, tasks } = self;
        shared.stopping.store(true, Relaxed);
        let drain = async {
            tasks.join_all().await;
            for lane in LANES {
                while !shared.is_drained(lane).await {
                    shared.receive(lane, u32::MAX, 1_000, 1_000, true).await;
                }
            }
        };
        time::timeout(PATIENCE, drain).await.expect("the sources cannot be drained");
        std::mem::take(&mut shared.ledger.lock().unwrap())
    }
}
