//! A file through the command line: in with `--lines`, and out with `consume`.

use std::{
    fs::{self, File},
    process::Stdio,
    time::Instant,
};

use anyhow::{Result, ensure};

use crate::{
    Bench,
    report::{Goal, Sample, Unit},
    server::{Contender::Grpc, Server},
};

/// A source, the command that fills it, and what names it to `consume`.
const SOURCES: [(&str, &str, &str); 3] = [
    ("a list", "list push list", "list"),
    ("a stream", "stream append stream", "stream --group group"),
    ("a delayed set", "delay schedule delayed --in 0s", "delayed"),
];

pub async fn run(bench: &Bench) {
    let count = bench.options.entries / 10;
    bench.compare("wide/lines", &[Grpc], async |server| round_trips(server, count).await).await;
}

async fn round_trips(server: &Server, count: u64) -> Result<Vec<Sample>> {
    let (input, output) = (server.scratch().join("input"), server.scratch().join("output"));
    let mut rng = fastrand::Rng::with_seed(1);
    let line = |_| (0..rng.usize(..256)).map(|_| rng.alphanumeric()).chain(['\n']).collect();
    let text = (0..count).map(line).collect::<Vec<String>>().concat();
    fs::write(&input, &text)?;

    let time = async |row: String, command: String, stdin: Stdio| {
        let (stdout, start) = (File::create(&output)?, Instant::now());
        server.cli(command.split(' '), stdin, stdout.into()).await?;
        let rate = count as f64 / start.elapsed().as_secs_f64();
        anyhow::Ok(Sample::new(row, rate, Unit::PerSecond).goal(Goal::Bound(500_000.0)))
    };
    server.cli(["group", "create", "stream", "group"], Stdio::null(), Stdio::null()).await?;
    let mut samples = Vec::new();
    for (source, fill, name) in SOURCES {
        let (row, command) = (format!("`--lines` into {source}"), format!("{fill} --lines"));
        samples.push(time(row, command, File::open(&input)?.into()).await?);
        let row = format!("`consume` from {source}");
        samples.push(time(row, format!("consume {name} --max {count}"), Stdio::null()).await?);
        ensure!(fs::read_to_string(&output)? == text, "{source} gave other lines than it took");
    }
    Ok(samples)
}
