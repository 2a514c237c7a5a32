//! A finite disk: the `--max-disk` budget, and reclaim over a long run.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use stowq::proto::*;
use tokio::{task::JoinSet, time};
use tonic::Code;

use super::setting;
use crate::harness::{Broker, Client, failure, message, messages, millis, source, text};

const BODY: &[u8] = &[b'x'; 4096];

fn push(count: usize) -> PushRequest {
    let messages = vec![message(BODY); count];
    PushRequest { key: "bulk".into(), messages, wait: millis(60_000), ..Default::default() }
}

/// Pushes until that is refused, and returns how many messages fit. A disk that was full a moment
/// ago is given time to be reclaimed.
pub async fn fill(broker: &Broker) -> usize {
    fill_with(broker, push(32)).await
}

async fn fill_with(broker: &Broker, batch: PushRequest) -> usize {
    let (mut list, began, mut stored) = (broker.client().list(), Instant::now(), 0);
    loop {
        match list.push(batch.clone()).await {
            Ok(_) => stored += batch.messages.len(),
            refused => {
                assert_eq!(failure(refused), (Code::ResourceExhausted, "DISK_FULL".into()));
                if stored > 0 {
                    return stored;
                }
                assert!(began.elapsed().as_secs() < 60, "writes do not resume");
                time::sleep(Duration::from_millis(20)).await;
            }
        }
    }
}

async fn receive_and_ack(client: &Client, max: usize) -> usize {
    let (source, max) = (source("bulk", ""), max as u32);
    let request = ReceiveRequest { source, max, wait: millis(60_000), ..Default::default() };
    let deliveries = client.delivery().receive(request).await.unwrap().into_inner().deliveries;
    assert!(!deliveries.is_empty(), "messages are missing");
    assert!(deliveries.iter().all(|delivery| delivery.message == Some(message(BODY))));
    let receipts: Vec<_> = deliveries.into_iter().map(|delivery| delivery.receipt).collect();
    let count = receipts.len();
    assert!(
        client.delivery().ack(AckRequest { receipts }).await.unwrap().get_ref().stale.is_empty()
    );
    count
}

pub async fn consume(broker: &Broker, mut count: usize) {
    let client = broker.client();
    while count > 0 {
        count -= receive_and_ack(&client, count.min(16)).await;
    }
}

pub async fn drain(broker: &Broker, stored: usize) {
    consume(broker, stored).await;
    let left =
        broker.client().admin().describe_key(DescribeKeyRequest { key: "bulk".into() }).await;
    assert_eq!(failure(left).0, Code::NotFound);
}

/// Files may vanish while they are counted.
fn size_of_dir(path: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => size_of_dir(&entry.path()),
        found => found.map_or(0, |found| found.len()),
    };
    fs::read_dir(path).into_iter().flatten().flatten().map(size).sum()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_spent_budget_refuses_producers_drains_and_recovers_unaided() {
    let mut broker = Broker::start_with(&["--max-disk", "8MiB"]);
    for restarts in [false, true] {
        let stored = fill(&broker).await;
        if restarts {
            broker.restart();
        } else {
            assert!(stored * BODY.len() > 3 << 20, "only {stored} messages fit");
        }
        assert!(size_of_dir(&broker.data_dir) <= 8 << 20);
        drain(&broker, stored).await;
    }
}

/// The index of these is nearly as large as their log, and sled's files grow as they are popped.
pub async fn fill_and_drain_tiny_messages(broker: &Broker) {
    let batch = PushRequest { messages: vec![message("x"); 5_000], ..push(0) };
    let (mut left, mut list) = (fill_with(broker, batch).await, broker.client().list());
    while left > 0 {
        let pop = PopRequest { keys: vec!["bulk".into()], max: 5_000, ..Default::default() };
        let popped = list.pop(pop).await.unwrap().into_inner().messages.len();
        assert!(popped > 0, "{left} messages are missing");
        left -= popped;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_index_gives_its_share_of_a_budget_back() {
    let broker = Broker::start_with(&["--max-disk", "8MiB"]);
    fill_and_drain_tiny_messages(&broker).await;
    let began = Instant::now();
    while size_of_dir(&broker.data_dir.join("index")) > 2 << 20 {
        assert!(began.elapsed().as_secs() < 60, "the index stays large");
        time::sleep(Duration::from_millis(20)).await;
    }
    fill(&broker).await;
}

fn resident_bytes(broker: &Broker) -> u64 {
    let pages = fs::read_to_string(format!("/proc/{}/statm", broker.pid())).unwrap();
    pages.split(' ').nth(1).unwrap().parse::<u64>().unwrap() * 4096
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "writes 20 GB"]
async fn soak_a_queue_that_keeps_up_needs_little_disk_and_no_more_memory_as_it_goes() {
    const BATCH: usize = 256;
    let batches_each =
        setting("STOWQ_SOAK_GB", 20) as usize * 1_000_000_000 / (2 * BATCH * BODY.len()) + 1;
    let (mut broker, began) = (Broker::start(), Instant::now());
    let client = broker.client();
    let idle =
        PushRequest { key: "idle".into(), messages: messages(["old"]), ..Default::default() };
    client.list().push(idle).await.unwrap();
    let due = millis(365 * 86_400_000).map(schedule_item::Due::Delay);
    let items = vec![ScheduleItem { id: "t".into(), due, message: Some(message("next year")) }];
    let timer = ScheduleRequest { key: "timer".into(), items, ..Default::default() };
    client.delay().schedule(timer).await.unwrap();
    let policy = Some(Policy { max_length: Some(16 * BATCH as u64), ..Default::default() });
    let bound = SetPolicyRequest { source: source("bulk", ""), policy, reset: false };
    client.delivery().set_policy(bound).await.unwrap();

    let mut tasks = JoinSet::new();
    for _ in 0..2 {
        let (mut list, client) = (broker.client().list(), broker.client());
        tasks.spawn(async move {
            for _ in 0..batches_each {
                list.push(push(BATCH)).await.unwrap();
            }
        });
        tasks.spawn(async move {
            let mut left = batches_each * BATCH;
            while left > 0 {
                left -= receive_and_ack(&client, left.min(BATCH)).await;
            }
        });
    }
    let (mut most_disk, mut memory, mut all) = (0, Vec::new(), Box::pin(tasks.join_all()));
    while time::timeout(Duration::from_millis(100), &mut all).await.is_err() {
        most_disk = most_disk.max(size_of_dir(&broker.data_dir));
        memory.push(resident_bytes(&broker));
    }
    let mean = |samples: &[u64]| ByteSize(samples.iter().sum::<u64>() / samples.len() as u64);
    let quarters: Vec<_> = memory.chunks(memory.len().div_ceil(4)).map(mean).collect();
    println!(
        "{} in {:.0?}: at most {} on disk; mean resident memory by quarter {quarters:?}",
        ByteSize((2 * batches_each * BATCH * BODY.len()) as u64).display().si(),
        began.elapsed(),
        ByteSize(most_disk),
    );
    assert!(most_disk < 512 << 20);
    assert!(quarters[3] < quarters[1] + ByteSize::mib(16));

    for loses_index in [false, true] {
        if loses_index {
            broker.kill();
            fs::remove_dir_all(broker.data_dir.join("index")).unwrap();
            broker.restart();
        }
        let client = broker.client();
        let idle = ListServiceRangeRequest { key: "idle".into(), ..Default::default() };
        assert_eq!(client.list().range(idle).await.unwrap().get_ref().messages, messages(["old"]));
        let timer = DelayServiceRangeRequest { key: "timer".into(), ..Default::default() };
        let timers = client.delay().range(timer).await.unwrap().into_inner().items;
        assert_eq!(text(timers[0].message.as_ref().unwrap()), "next year");
    }
}
