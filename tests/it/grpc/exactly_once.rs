//! Three stages built on `Transact` move messages from a list, through a delayed set and a stream's
//! group, to a last stream, while workers and the broker are killed at random.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use serde_json::json;
use stowq::proto::{operation::Request as Op, *};
use tokio::time::sleep;
use tonic::Status;

use super::{Kind, start};
use crate::harness::{Client, messages, millis, source, text};

const KILLS: usize = 45;

/// The write that hands `messages` to the stage after `stage`.
fn forward(stage: Kind, messages: Vec<Message>) -> Op {
    let append =
        |key: &str, messages| AppendRequest { key: key.into(), messages, ..Default::default() };
    match stage {
        Kind::List => {
            let item = |message| ScheduleItem { message: Some(message), ..Default::default() };
            let items = messages.into_iter().map(item).collect();
            Op::Schedule(ScheduleRequest { key: "delay".into(), items, ..Default::default() })
        }
        Kind::Delay => Op::Append(append("stream", messages)),
        Kind::Stream => Op::Append(append("last", messages)),
    }
}

#[derive(Default)]
struct Progress {
    moved: AtomicUsize,
    redelivered: AtomicUsize,
}

/// Moves one batch.
async fn step(client: &Client, stage: Kind, max: u32, progress: &Progress) -> Result<(), Status> {
    let source = source(&stage.key(), stage.source()["group"].as_str().unwrap());
    let receive = ReceiveRequest { source, max, wait: millis(1_000), ..Default::default() };
    let deliveries = client.delivery().receive(receive).await?.into_inner().deliveries;
    let count = deliveries.len();
    progress.redelivered.fetch_add(deliveries.iter().filter(|it| it.attempt > 1).count(), Relaxed);
    let (receipts, messages) =
        deliveries.into_iter().map(|it| (it.receipt, it.message.unwrap())).unzip();
    let operations = [Op::Ack(AckRequest { receipts }), forward(stage, messages)];
    let operations = operations.map(|request| Operation { request: Some(request) }).into();
    // Now and then a worker stalls past its lease, so that two hold the same messages.
    if fastrand::u8(..200) == 0 {
        sleep(Duration::from_millis(800)).await;
    }
    client.batch().transact(TransactRequest { operations, ..Default::default() }).await?;
    progress.moved.fetch_add(count, Relaxed);
    Ok(())
}

/// After any failure it simply goes on: what it held comes again, unless it was moved.
async fn work(client: Client, stage: Kind, max: u32, progress: Arc<Progress>) {
    loop {
        if step(&client, stage, max, &progress).await.is_err() {
            sleep(Duration::from_millis(10)).await;
        }
    }
}

async fn produce(client: Client, total: usize, batch: usize) {
    for first in (0..total).step_by(batch) {
        let push = PushRequest {
            key: "list".into(),
            messages: messages((first..first + batch).map(|n| n.to_string())),
            idempotency_key: first.to_string(),
            ..Default::default()
        };
        while client.list().push(push.clone()).await.is_err() {
            sleep(Duration::from_millis(10)).await;
        }
    }
}

async fn move_through_kills(total: usize) {
    let (mut broker, client) = start();
    for stage in Kind::ALL {
        let policy = json!({"lease": "0.5s", "max_attempts": 0});
        let source = stage.create(&client).await;
        client.ok("Delivery/SetPolicy", json!({"source": source, "policy": policy})).await;
    }
    // Each worker has a connection of its own, which dies with it.
    let (progress, batch) = (Arc::new(Progress::default()), total / 200);
    let spawn = |n: usize, client| {
        tokio::spawn(work(client, Kind::ALL[n % 3], batch as u32, progress.clone()))
    };
    let mut workers: Vec<_> = (0..6).map(|n| spawn(n, broker.client())).collect();
    let producer = tokio::spawn(produce(broker.client(), total, 2 * batch));

    // The kills are spread over the first two thirds of the work, however fast that goes.
    let (mut rng, began) = (fastrand::Rng::with_seed(1), Instant::now());
    let wait = || {
        assert!(began.elapsed() < Duration::from_secs(240), "the messages have stopped moving");
        sleep(Duration::from_millis(2))
    };
    for kill in 0..KILLS {
        let at = 2 * (kill * total + rng.usize(..total)) / KILLS;
        while progress.moved.load(Relaxed) < at {
            wait().await;
        }
        if kill % 3 == 0 {
            broker.restart();
        } else {
            let n = rng.usize(..workers.len());
            std::mem::replace(&mut workers[n], spawn(n, broker.client())).abort();
        }
    }
    producer.await.unwrap();
    let client = broker.client();
    for stage in Kind::ALL {
        while stage.counts(&client).await != [0; 4] {
            wait().await;
        }
    }

    let (mut arrived, mut range) = (Vec::new(), StreamServiceRangeRequest::default());
    (range.key, range.max) = ("last".into(), 10_000);
    loop {
        let page = client.stream().range(range.clone()).await.unwrap().into_inner();
        let numbers = page.entries.iter().map(|entry| text(entry.message.as_ref().unwrap()));
        arrived.extend(numbers.map(|number| number.parse::<usize>().unwrap()));
        range.page_token = page.next_page_token;
        if range.page_token.is_empty() {
            break;
        }
    }
    let redelivered = progress.redelivered.load(Relaxed);
    println!(
        "{total} messages, {KILLS} kills, {redelivered} redeliveries, {:.1?}",
        began.elapsed()
    );
    assert!(redelivered > 0, "no kill made a message come again");
    arrived.sort_unstable();
    assert!(arrived.iter().copied().eq(0..total), "{} of {total} arrived", arrived.len());
}

#[tokio::test(flavor = "multi_thread")]
async fn each_of_4_000_messages_arrives_once() {
    move_through_kills(4_000).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes 30 s; .ci/run runs it"]
async fn each_of_100_000_messages_arrives_once() {
    move_through_kills(100_000).await;
}
