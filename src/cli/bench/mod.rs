//! `stowq bench`, and the load generator that it shares with `cargo bench`.
//!
//! The generator often shares its cores with the server, so it runs on one thread and allocates
//! by the batch, never by the message.

pub mod bodies;
pub mod driver;
mod grpc;
pub mod resp;
mod subscription;
pub mod workload;

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use self::{
    driver::{Kind, Place, Target},
    workload::{Load, Outcome, Until},
};
pub use super::client::{Client, Options, explain};
use super::{args, client::MAX_BATCH, feed::Stop, output::Output};
pub use crate::model::Content;

#[derive(clap::Args)]
#[command(after_help = "It writes to a key of its own, checks what arrives, and deletes that key.")]
pub struct Args {
    #[arg(default_value = "append")]
    workload: Workload,
    /// How many connections send, and how many receive
    #[arg(short, long, value_name = "N", default_value_t = 8)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000))]
    clients: u32,
    /// Messages in flight on each connection
    #[arg(short, long, value_name = "N", default_value_t = 100)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_BATCH)))]
    batch: u32,
    /// The size of a body
    #[arg(short, long, default_value = "128", value_parser = args::size)]
    size: u64,
    /// How long to send for
    #[arg(short, long, default_value = "3s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// For flow and pubsub: send this many messages a second, and time each until it is received
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    rate: Option<u64>,
    /// Write through BatchService/Pipeline
    #[arg(long)]
    pipeline: bool,
    /// Speak the Redis protocol to this address instead
    #[arg(long, value_name = "ADDR", conflicts_with = "pipeline")]
    redis: Option<String>,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Workload {
    /// Append to a stream
    Append,
    /// Push to a list, then pop it all
    List,
    /// Schedule at random times in the past, then take it all
    Delay,
    /// Append to a stream, then receive and ack it all in a group
    Group,
    /// Append, receive, ack and trim at the same time
    Flow,
    /// Publish to subscribers
    Pubsub,
}

impl Args {
    pub(super) fn run(self, options: Options, mut out: Output) -> Result<()> {
        ensure!(
            bodies::SIZES.contains(&(self.size as usize)),
            "--size must be from 16 B to 16 MiB"
        );
        let concurrent = matches!(self.workload, Workload::Flow | Workload::Pubsub);
        ensure!(
            concurrent || self.rate.is_none(),
            "--rate goes with the flow and pubsub workloads"
        );
        let target = match (&self.redis, self.pipeline) {
            (Some(address), _) => Target::Resp(address.clone()),
            (None, true) => Target::Pipeline(options),
            (None, false) => Target::Unary(options),
        };
        let kind = match self.workload {
            Workload::Append | Workload::Group | Workload::Flow => Kind::Stream,
            Workload::List => Kind::List,
            Workload::Delay => Kind::Delayed,
            Workload::Pubsub => Kind::Channel,
        };
        let place = Place::new(kind, format!("stowq-bench-{:016x}", fastrand::u64(..)));
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let (stop, mut driver) = (Stop::on_signals()?, target.connect().await?);
            let measuring = self.measure(&target, &place, &mut out);
            let measured = stop.drain.run_until_cancelled(measuring).await;
            let deleted = driver.delete(&place).await;
            measured.unwrap_or_else(|| Err(anyhow::anyhow!("interrupted"))).and(deleted)
        })
    }

    async fn measure(&self, target: &Target, place: &Place, out: &mut Output) -> Result<()> {
        let (clients, batch) = (self.clients as usize, self.batch as usize);
        let load = Load { clients, batch, body_bytes: self.size as usize };
        let (write, read) = match self.workload {
            Workload::Append => ("append", None),
            Workload::List => ("push", Some("pop")),
            Workload::Delay => ("schedule", Some("take")),
            Workload::Group => ("append", Some("receive and ack")),
            Workload::Flow | Workload::Pubsub => {
                let flow = workload::flow(target, place, load, clients, self.duration, self.rate);
                return print(out, "deliver", &flow.await?);
            }
        };
        let filled = workload::fill(target, place, load, Until::Elapsed(self.duration)).await?;
        print(out, write, &filled)?;
        match read {
            Some(read) => {
                print(out, read, &workload::drain(target, place, load, filled.count).await?)
            }
            None => Ok(()),
        }
    }
}

fn print(out: &mut Output, step: &str, outcome: &Outcome) -> Result<()> {
    let (count, rate) = (outcome.count, outcome.rate().round() as u64);
    let [p50_ms, p99_ms] = [0.5, 0.99].map(|quantile| outcome.latency.ms_at(quantile));
    if out.is_json() {
        return out.line(json!({
            "step": step, "messages": count, "per_second": rate, "p50_ms": p50_ms, "p99_ms": p99_ms,
        }));
    }
    out.line(format_args!(
        "{step}: {count} messages, {rate}/s, p50 {p50_ms:.2} ms, p99 {p99_ms:.2} ms"
    ))
}
