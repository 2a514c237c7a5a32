//! The workloads that redis-benchmark can express.
//!
//! It times a pipelined batch until its first reply, so its latencies are below the generator's.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use stowq::cli::bench::{
    bodies::Bodies,
    driver::{Kind, Place},
    workload::Load,
};
use tokio::{io::AsyncWriteExt, process::Command};

use crate::report::{Sample, Unit};

/// Writes `count` messages, a multiple of the batch, to a stream or a list.
pub async fn write(
    row: &str,
    address: &str,
    place: &Place,
    load: Load,
    count: u64,
) -> Result<Sample> {
    let key =
        if place.keys > 1 { format!("{}:__rand_int__", place.key) } else { place.key.clone() };
    let keys = place.keys.to_string();
    let mut words = if place.keys > 1 { vec!["-x", "-r", &keys] } else { vec!["-x"] };
    match place.kind {
        Kind::List => words.extend(["LPUSH", &key]),
        _ => words.extend(["XADD", &key, "*", "body"]),
    }
    run(row, address, load, count, &words).await
}

/// Pops `count` messages, a multiple of the batch, from a list.
pub async fn pop(
    row: &str,
    address: &str,
    place: &Place,
    load: Load,
    count: u64,
) -> Result<Sample> {
    run(row, address, load, count, &["RPOP", &place.key]).await
}

async fn run(row: &str, address: &str, load: Load, count: u64, words: &[&str]) -> Result<Sample> {
    let (host, port) = address.split_once(':').context("no port")?;
    let mut process = Command::new("redis-benchmark")
        .args(["-h", host, "-p", port, "--csv", "-n", &count.to_string()])
        .args(["-c", &load.clients.to_string(), "-P", &load.batch.to_string()])
        .args(words)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .context("cannot run redis-benchmark; put it on PATH, or give --no-redis-benchmark")?;
    if words.contains(&"-x") {
        let body = &Bodies::new(load.body_bytes).take(1)[0];
        process.stdin.take().expect("piped").write_all(body).await?;
    }
    let output = process.wait_with_output().await?;
    ensure!(
        output.status.success(),
        "redis-benchmark: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    // The last line ends with the rate and the mean, least, p50, p95, p99 and greatest latency.
    let csv = String::from_utf8_lossy(&output.stdout);
    let cells = csv.trim_end().rsplit(',').take(7).map(|cell| cell.trim_matches('"').parse());
    let figures = cells.collect::<Result<Vec<f64>, _>>().ok().filter(|figures| figures.len() == 7);
    let figures = figures.with_context(|| format!("redis-benchmark printed {csv:?}"))?;
    Ok(Sample {
        latency_ms: Some([figures[3], figures[1]]),
        ..Sample::new(row, figures[6], Unit::PerSecond)
    })
}
