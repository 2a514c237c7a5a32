//! Whether the broker stays prompt: latency at a fixed rate, stalls, timers, retries and rest.

use std::{
    cell::Cell,
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use stowq::{
    cli::bench::{
        Client,
        bodies::Bodies,
        driver::{Kind, Place},
        workload::{Latency, expect_length, flow, ticks},
    },
    proto::{nack_request::Action, schedule_item::Due, *},
};
use tokio::time::sleep;

use crate::{
    Bench,
    report::{Goal, Sample, Unit},
    scale::backlog,
    server::{Contender::*, Server},
    throughput::load,
};

const DAY: prost_types::Duration = prost_types::Duration { seconds: 86_400, nanos: 0 };

pub async fn run(bench: &Bench) {
    let (duration, entries) = (bench.options.duration, bench.options.entries);
    if bench.wants("steady/latency") {
        latency(bench, "steady/latency").await;
    }
    // Before the stalls: deleting their gigabytes can slow the disk's syncs for seconds afterwards.
    bench
        .compare("steady/lateness", &[Grpc], async |it| lateness(it, entries / 10, duration).await)
        .await;
    let reclaim = async |it: &mut Server| stall_in_reclaim(it, bench.options.sustain).await;
    bench.compare("steady/stall-reclaim", &[Grpc], reclaim).await;
    bench
        .compare("steady/stall-delete", &[Grpc], async |it| stall_in_delete(it, entries).await)
        .await;
    bench
        .compare("steady/stall-backup", &[Grpc], async |it| stall_in_backup(it, entries).await)
        .await;
    bench.compare("steady/retries", &[Grpc], async |it| retries(it, entries / 10).await).await;
    bench
        .compare("steady/idle", &[Redis, Valkey, Grpc], async |it| idle(it, 3 * duration).await)
        .await;
}

async fn latency(bench: &Bench, name: &str) {
    let (place, duration) = (Place::new(Kind::Stream, "bench"), bench.options.duration);
    let top_rate = Cell::new(0);
    let full_load = async |server: &mut Server| {
        let outcome = flow(&server.target(), &place, load(8, 100), 8, duration, None).await?;
        top_rate.set(top_rate.get().max(outcome.rate() as u64));
        Ok(vec![Sample::rate("the peers' top rate from producers to consumers", &outcome)])
    };
    bench.rounds(1, name, &[Redis, Valkey], full_load).await;
    let rate = top_rate.get() / 2;
    if rate == 0 {
        return bench.fail(format!("{name}: it takes its rate from a peer, and none ran"));
    }
    let row = format!("p99 from append to a waiting consumer, at {rate} a second");
    let paced = async |server: &mut Server| {
        let outcome =
            flow(&server.target(), &place, load(8, 100), 8, 3 * duration, Some(rate)).await?;
        Ok(vec![Sample::quantile(&row, &outcome.latency, 0.99).goal(Goal::TimesPeer(1.0))])
    };
    bench.rounds(bench.options.rounds, name, &[Redis, Valkey, Resp, Grpc], paced).await;
}

async fn stall_in_reclaim(server: &Server, duration: Duration) -> Result<Vec<Sample>> {
    let (target, place) = (server.target(), Place::new(Kind::Stream, "bench"));
    let traffic = async { flow(&target, &place, load(8, 100), 8, duration, None).await.map(drop) };
    stall(server, "checkpoints and reclaim", traffic).await
}

async fn stall_in_delete(server: &Server, entries: u64) -> Result<Vec<Sample>> {
    let place = backlog(server, Kind::Stream, "bench", entries).await?;
    let delete = async {
        server.target().connect().await?.delete(&place).await?;
        // Giving the space back is part of the delete.
        sleep(Duration::from_secs(3)).await;
        Ok(())
    };
    stall(server, &format!("a delete of {entries} entries"), delete).await
}

async fn stall_in_backup(server: &Server, entries: u64) -> Result<Vec<Sample>> {
    backlog(server, Kind::Stream, "bench", entries).await?;
    stall(server, &format!("a backup of {entries} entries"), server.back_up()).await
}

/// The longest that a small append takes while `work` runs, beside the longest that the disk
/// takes over a sync of its own in the same time.
async fn stall(
    server: &Server,
    during: &str,
    work: impl Future<Output = Result<()>>,
) -> Result<Vec<Sample>> {
    let (mut driver, place) = (server.target().connect().await?, Place::new(Kind::Stream, "probe"));
    let (bodies, latency) = (Bodies::new(128), Latency::default());
    let done = Arc::new(AtomicBool::new(false));
    let (dir, stop) = (server.data_dir(), done.clone());
    let disk = thread::spawn(move || longest_sync(&dir, &stop));
    let probe = async {
        let mut ticks = ticks(Duration::from_millis(10), Duration::MAX);
        while let Some(due) = ticks.recv().await.filter(|_| !done.load(Relaxed)) {
            driver.send(&place, &bodies.take(1)).await?;
            latency.record(due.elapsed());
        }
        anyhow::Ok(())
    };
    let work = async {
        let outcome = work.await;
        done.store(true, Relaxed);
        outcome
    };
    let (probed, worked) = tokio::join!(probe, work);
    probed.and(worked)?;
    expect_length(&server.target(), &place, bodies.taken()).await?;
    let sync_ms = disk.join().expect("it does not panic")?.as_secs_f64() * 1e3;
    let longest = Sample::quantile(format!("longest small append during {during}"), &latency, 1.0);
    Ok(vec![
        longest.goal(Goal::Bound(50.0 + sync_ms)),
        Sample::new(
            format!("the disk's longest sync during {during}"),
            sync_ms,
            Unit::Milliseconds,
        ),
    ])
}

fn longest_sync(dir: &Path, done: &AtomicBool) -> Result<Duration> {
    let (file, mut longest) = (tempfile::tempfile_in(dir)?, Duration::ZERO);
    file.write_all_at(&[0; 4096], 0)?;
    file.sync_all()?;
    while !done.load(Relaxed) {
        let start = Instant::now();
        file.write_all_at(&[1; 4096], 0)?;
        file.sync_data()?;
        longest = longest.max(start.elapsed());
        thread::sleep(Duration::from_millis(10));
    }
    Ok(longest)
}

pub fn messages(bodies: &Bodies, count: usize) -> Vec<Message> {
    let message = |data| Message { body: Some(message::Body::Data(data)), fields: Vec::new() };
    bodies.take(count).into_iter().map(message).collect()
}

async fn schedule(client: &Client, times: impl Iterator<Item = SystemTime>) -> Result<()> {
    let (times, bodies) = (times.collect::<Vec<_>>(), Bodies::new(128));
    for times in times.chunks(10_000) {
        let items =
            times.iter().zip(messages(&bodies, times.len())).map(|(&at, message)| ScheduleItem {
                id: String::new(),
                due: Some(Due::DeliverAt(at.into())),
                message: Some(message),
            });
        let request =
            ScheduleRequest { key: "bench".into(), items: items.collect(), ..Default::default() };
        client.delay().schedule(request).await?;
    }
    Ok(())
}

async fn lateness(server: &Server, others: u64, duration: Duration) -> Result<Vec<Sample>> {
    let client = server.grpc().await?;
    let after = |ms: u64| SystemTime::now() + Duration::from_millis(ms);
    schedule(&client, (0..others).map(|_| after(fastrand::u64(86_400_000..2 * 86_400_000))))
        .await?;
    let count = duration.as_millis() as u64;
    schedule(&client, (0..count).map(|index| after(200 + 3 * index))).await?;

    let (latency, mut taken) = (Latency::default(), 0);
    while taken < count {
        let wait = Duration::from_secs(5).try_into().ok();
        let request = PopDueRequest { key: "bench".into(), max: 1000, wait, as_text: false };
        let items = client.delay().pop_due(request).await?.into_inner().items;
        let now = SystemTime::now();
        ensure!(!items.is_empty(), "{taken} of {count} messages came due");
        for item in items {
            let due = SystemTime::try_from(item.deliver_at.context("no due time")?)?;
            latency.record(now.duration_since(due).context("a message came early")?);
            taken += 1;
        }
    }
    let row = format!("p99 lateness of a due message, with {others} others scheduled");
    Ok(vec![Sample::quantile(row, &latency, 0.99).goal(Goal::Bound(5.0))])
}

/// Calls on a list with many messages waiting to retry and as many dead, against one with none.
async fn retries(server: &Server, count: u64) -> Result<Vec<Sample>> {
    const CALLS: u64 = 2000;
    let client = server.grpc().await?;
    let receive = async |key: &str, max: u64| {
        let source = Some(Source { key: key.into(), group: String::new() });
        let request = ReceiveRequest {
            source,
            consumer: "bench".into(),
            max: max as u32,
            ..Default::default()
        };
        let deliveries = client.delivery().receive(request).await?.into_inner().deliveries;
        ensure!(!deliveries.is_empty(), "{key} had nothing to receive");
        Ok(deliveries.into_iter().map(|delivery| delivery.receipt).collect::<Vec<_>>())
    };
    let describe =
        async |key: &str| client.admin().describe_key(DescribeKeyRequest { key: key.into() }).await;
    let time_calls = async |key: &str| {
        let latencies: [Latency; 3] = Default::default();
        for _ in 0..CALLS {
            let receipts = latencies[0].time(receive(key, 1)).await?;
            latencies[1].time(client.delivery().ack(AckRequest { receipts })).await?;
            latencies[2].time(describe(key)).await?;
        }
        anyhow::Ok(latencies)
    };
    backlog(server, Kind::List, "clean", CALLS + 1).await?;
    let clean = time_calls("clean").await?;

    let source = Some(Source { key: "bench".into(), group: String::new() });
    let policy = Some(Policy { max_pending: Some(2 * count), ..Default::default() });
    client.delivery().set_policy(SetPolicyRequest { source, policy, reset: false }).await?;
    backlog(server, Kind::List, "bench", 2 * count + CALLS).await?;
    for action in [Action::Dead(true), Action::Delay(DAY)] {
        let mut left = count;
        while left > 0 {
            let receipts = receive("bench", left.min(10_000)).await?;
            left -= receipts.len() as u64;
            let request = NackRequest { receipts, action: Some(action), reason: "failed".into() };
            client.delivery().nack(request).await?;
        }
    }
    let burdened = time_calls("bench").await?;
    let counts = describe("bench").await?.into_inner().sources.pop().and_then(|it| it.counts);
    let expected = Counts { waiting: count, dead: count, ..Default::default() };
    ensure!(counts == Some(expected), "the list ended with {counts:?}");

    let calls = ["Receive", "Ack", "DescribeKey"].into_iter().zip(clean.iter().zip(&burdened));
    let samples = calls.flat_map(|(call, (clean, burdened))| {
        let row = format!("{call} with {count} waiting and {count} dead");
        [
            Sample::quantile(row, burdened, 0.5).goal(Goal::Bound(1.5 * clean.ms_at(0.5))),
            Sample::quantile(format!("{call} with none"), clean, 0.5),
        ]
    });
    let row = format!("resident memory with {count} waiting and {count} dead");
    Ok(samples.chain([Sample::new(row, server.resident_mb()?, Unit::Megabytes)]).collect())
}

async fn idle(server: &Server, duration: Duration) -> Result<Vec<Sample>> {
    backlog(server, Kind::Stream, "bench", 1).await?;
    sleep(Duration::from_secs(2)).await;
    let before = server.cpu()?;
    sleep(duration).await;
    let percent = 100.0 * server.cpu()?.saturating_sub(before).div_duration_f64(duration);
    Ok(vec![
        Sample::new("idle: resident memory", server.resident_mb()?, Unit::Megabytes)
            .goal(Goal::Bound(30.0)),
        Sample::new("idle: share of one core", percent, Unit::Percent).goal(Goal::Bound(0.1)),
    ])
}
