//! Measures stowq beside Redis and Valkey at the same durability: `cargo bench -- --help`.
//!
//! Every run gets a fresh server, alone on the machine, and fails unless what it sent arrived.
//! Memory and CPU figures come from /proc, so those rows need Linux.

mod bare;
mod chart;
mod redis_benchmark;
mod report;
mod scale;
mod server;
mod slow_disk;
mod steady;
mod throughput;
mod wide;

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::Parser;
use stowq::cli::bench::explain;

use crate::{
    report::{Report, Sample},
    server::{Contender, Server},
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Prints a Markdown table, and writes it with a chart to --out.
#[derive(Parser)]
#[command(bin_name = "cargo bench --")]
struct Options {
    /// Run the experiments whose names contain any of these. The groups are throughput/, scale/,
    /// steady/ and wide/
    #[arg(default_value = "throughput/")]
    filters: Vec<String>,
    /// Print the names of the experiments instead
    #[arg(long)]
    list: bool,
    /// Only these contenders [default: all]
    #[arg(long, value_delimiter = ',')]
    targets: Vec<Contender>,
    /// One round, with a short sustained run
    #[arg(long, conflicts_with_all = ["rounds", "sustain"])]
    quick: bool,
    /// Report the median of this many runs. The sustained run and the sweeps run once
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The length of a run
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// The length of each contender's sustained run. The target is set for 60s
    #[arg(long, default_value = "15s", value_parser = humantime::parse_duration)]
    sustain: Duration,
    /// The size of a large key. Experiments that are set for 1M take a tenth of it
    #[arg(long, default_value_t = 10_000_000, value_parser = clap::value_parser!(u64).range(10_000..))]
    entries: u64,
    /// Also measure memory at ten times --entries, which takes about 15 GB of disk
    #[arg(long)]
    huge: bool,
    /// Use the built-in generator even where redis-benchmark can express the workload
    #[arg(long)]
    no_redis_benchmark: bool,
    /// Where servers keep their data, and results go
    #[arg(long, value_name = "DIR", default_value = env!("CARGO_TARGET_TMPDIR"))]
    out: PathBuf,
    /// Be the bare server, with its file in this directory
    #[arg(long, hide = true)]
    serve_bare: Option<PathBuf>,
    /// Be stowq on a slow disk, with its data in this directory
    #[arg(long, hide = true)]
    serve_slowly: Option<PathBuf>,
    /// `cargo bench` passes this, and `cargo test --all-targets` does not
    #[arg(long, hide = true)]
    bench: bool,
}

struct Bench {
    options: Options,
    report: std::cell::RefCell<Report>,
}

impl Bench {
    /// Whether the experiment `name` is to run.
    fn wants(&self, name: &str) -> bool {
        if self.options.list {
            println!("{name}");
            return false;
        }
        self.options.filters.iter().any(|filter| name.contains(filter))
    }

    /// Those of `contenders` that were asked for.
    fn chosen(&self, contenders: &[Contender]) -> Vec<Contender> {
        let targets = &self.options.targets;
        contenders.iter().copied().filter(|it| targets.is_empty() || targets.contains(it)).collect()
    }

    /// Runs an experiment on each contender in turn, round after round.
    async fn compare(
        &self,
        name: &str,
        contenders: &[Contender],
        run: impl AsyncFn(&mut Server) -> Result<Vec<Sample>>,
    ) {
        if self.wants(name) {
            self.rounds(self.options.rounds, name, contenders, run).await;
        }
    }

    async fn rounds(
        &self,
        rounds: u32,
        name: &str,
        contenders: &[Contender],
        run: impl AsyncFn(&mut Server) -> Result<Vec<Sample>>,
    ) {
        let contenders = self.chosen(contenders);
        for &contender in contenders.iter().cycle().take(contenders.len() * rounds as usize) {
            let samples =
                async { run(&mut Server::start(contender, &self.options.out).await?).await };
            match samples.await {
                Ok(samples) => {
                    eprintln!("{name}, {contender}: {}", samples[0]);
                    self.report.borrow_mut().add(contender, samples);
                }
                Err(error) => self.fail(format!("{name}, {contender}: {}", explain(&error))),
            }
        }
    }

    fn fail(&self, failure: String) {
        eprintln!("FAILED {failure}");
        self.report.borrow_mut().failures.push(failure);
    }
}

fn main() -> Result<()> {
    let mut options = Options::parse();
    if let Some(dir) = &options.serve_bare {
        return bare::serve(dir);
    }
    if let Some(dir) = &options.serve_slowly {
        return slow_disk::serve(dir);
    }
    if !options.bench {
        eprintln!("not measuring: run `cargo bench`, or give --bench");
        return Ok(());
    }
    if options.quick {
        (options.rounds, options.sustain) = (1, options.duration);
    }
    fs::create_dir_all(&options.out)?;
    let bench = Bench { options, report: Default::default() };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        throughput::run(&bench).await;
        scale::run(&bench).await;
        steady::run(&bench).await;
        slow_disk::run(&bench).await;
        wide::run(&bench).await;
    });
    let (options, report) = (bench.options, bench.report.into_inner());
    if options.list {
        return Ok(());
    }
    let (rows, failures) = (report.rows(), report.failures.len());
    ensure!(!rows.is_empty() || failures > 0, "no experiment matches; --list names them");
    let table = report.markdown();
    print!("{table}");
    fs::write(options.out.join("results.md"), table)?;
    fs::write(options.out.join("results.svg"), chart::draw(&rows))?;
    eprintln!("wrote results.md and results.svg to {}", options.out.display());
    ensure!(failures == 0, "{failures} runs failed");
    Ok(())
}
