//! What a large backlog costs: memory, time to restart, and reading it from the disk.

use std::{
    fs::{self, File},
    io,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use stowq::cli::bench::{
    driver::{Kind, Place},
    workload::{Until, drain, expect_length, fill},
};
use tokio::time::sleep;

use crate::{
    Bench,
    report::{Goal, Sample, Unit},
    server::{Contender::*, Server},
    throughput::load,
};

pub async fn run(bench: &Bench) {
    let entries = bench.options.entries;
    let peers_too = [Redis, Valkey, Grpc];
    bench.compare("scale/restart", &peers_too, async |it| restart(it, entries).await).await;
    if bench.options.huge && bench.wants("scale/huge") {
        let run = async |it: &mut Server| Ok(vec![memory(it, entries * 10, 256.0).await?]);
        bench.rounds(1, "scale/huge", &[Grpc], run).await;
    }
    for (what, kind, keys) in
        [("delayed messages", Kind::Delayed, 1), ("messages in 100000 lists", Kind::List, 100_000)]
    {
        let run = async |server: &mut Server| {
            let (place, count) = (Place { keys, ..Place::new(kind, "bench") }, entries / 10);
            fill(&server.target(), &place, load(8, 1000), Until::Count(count)).await?;
            let row = format!("resident memory with {count} {what}");
            Ok(vec![Sample::new(row, server.resident_mb()?, Unit::Megabytes)])
        };
        bench.compare(&format!("scale/memory-{keys}"), &peers_too, run).await;
    }
    bench.compare("scale/cold", &[Grpc], async |it| cold(it, entries / 2).await).await;
}

/// Writes `count` messages to a new key, as fast as it can be done.
pub async fn backlog(server: &Server, kind: Kind, key: &str, count: u64) -> Result<Place> {
    let place = Place::new(kind, key);
    fill(&server.target(), &place, load(8, 1000), Until::Count(count)).await?;
    Ok(place)
}

async fn memory(server: &Server, entries: u64, bound_mb: f64) -> Result<Sample> {
    backlog(server, Kind::Stream, "bench", entries).await?;
    let row = format!("resident memory at {entries} entries");
    Ok(Sample::new(row, server.resident_mb()?, Unit::Megabytes).goal(Goal::Bound(bound_mb)))
}

async fn restart(server: &mut Server, entries: u64) -> Result<Vec<Sample>> {
    let memory = memory(server, entries, 128.0).await?;
    if server.contender.is_peer() {
        rewrite_log(server).await?;
    }
    server.kill();
    let killed_ms = time_launch(server, entries).await?;
    // A peer has no index to lose.
    let mut rebuilt_ms = killed_ms;
    if server.contender.is_stowq() {
        server.kill();
        fs::remove_dir_all(server.data_dir().join("index"))?;
        rebuilt_ms = time_launch(server, entries).await?;
    }
    let ready =
        |when, ms| Sample::new(format!("ready {when}, {entries} entries"), ms, Unit::Milliseconds);
    Ok(vec![
        memory,
        ready("after kill -9", killed_ms).goal(Goal::TimesPeer(5.0)),
        ready("with the index deleted", rebuilt_ms).goal(Goal::TimesPeer(1.0)),
    ])
}

/// A peer starts soonest from a log that it has just rewritten, so that is what it gets.
async fn rewrite_log(server: &Server) -> Result<()> {
    let mut peer = server.resp().await?;
    rewritten(&mut peer).await?;
    // This is refused if the peer has just begun a rewrite by itself, which does as well.
    let _ = peer.call("BGREWRITEAOF").await;
    rewritten(&mut peer).await
}

async fn rewritten(peer: &mut stowq::cli::bench::resp::Resp) -> Result<()> {
    loop {
        let mut info = String::new();
        peer.command(&[b"INFO", b"persistence"]);
        peer.replies(1, |_, text| info = String::from_utf8_lossy(text).into_owned()).await?;
        if info.contains("aof_rewrite_in_progress:0") && info.contains("aof_rewrite_scheduled:0") {
            return Ok(());
        }
        sleep(Duration::from_millis(100)).await;
    }
}

/// The milliseconds from starting the process until it has counted all its entries.
async fn time_launch(server: &mut Server, entries: u64) -> Result<f64> {
    let start = Instant::now();
    server.launch().await?;
    expect_length(&server.target(), &Place::new(Kind::Stream, "bench"), entries).await?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

async fn cold(server: &mut Server, count: u64) -> Result<Vec<Sample>> {
    let place = backlog(server, Kind::List, "bench", count).await?;
    let warm = drain(&server.target(), &place, load(8, 100), count).await?;

    server.kill();
    fs::remove_dir_all(server.data_dir())?;
    server.launch().await?;
    backlog(server, Kind::List, "bench", count).await?;
    server.kill();
    let data = server.data_dir();
    each_file(&data, &mut evict)?;
    let (start, mut bytes) = (Instant::now(), 0);
    each_file(&data.join("log"), &mut |mut file| {
        bytes += io::copy(&mut io::BufReader::with_capacity(1 << 20, &mut file), &mut io::sink())?;
        Ok(())
    })?;
    let disk_rate = bytes as f64 / start.elapsed().as_secs_f64() / load(8, 100).body_bytes as f64;
    server.launch().await?;
    each_file(&data, &mut evict)?;
    let cold = drain(&server.target(), &place, load(8, 100), count).await?;

    let goal = Goal::Bound(f64::min(0.5 * warm.rate(), 0.7 * disk_rate));
    Ok(vec![
        Sample::rate(format!("pop {count} that are not in the page cache"), &cold).goal(goal),
        Sample::rate(format!("pop {count} that are in the page cache"), &warm),
        Sample::new("the disk's read rate, in bodies", disk_rate, Unit::PerSecond),
    ])
}

fn each_file(dir: &Path, visit: &mut impl FnMut(File) -> Result<()>) -> Result<()> {
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.is_dir() {
            each_file(&path, visit)?;
        } else if let Ok(file) = File::open(path) {
            visit(file)?;
        }
    }
    Ok(())
}

/// Drops a file from the page cache.
fn evict(file: File) -> Result<()> {
    file.sync_data()?;
    Ok(rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?)
}
