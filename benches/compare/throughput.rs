//! Messages a second at full load. The latencies beside them are round trips of a batch.

use std::time::Duration;

use anyhow::Result;
use stowq::cli::bench::{
    driver::{Kind, Place, Target},
    workload::{Load, Until, drain, expect_length, fill, flow},
};

use crate::{
    Bench, redis_benchmark,
    report::{Goal, Goal::*, Sample},
    server::{Contender, Contender::*, Server},
};

pub const fn load(clients: usize, batch: usize) -> Load {
    Load { clients, batch, body_bytes: 128 }
}

#[derive(Clone, Copy)]
enum Work {
    /// Write to so many keys.
    Write(Kind, u32),
    /// Take what was written beforehand.
    Take(Kind),
    Sustain,
    /// Publish to so many subscribers.
    Publish(usize),
}

/// The name to select it by, its row, what it does, and its goals for the Redis protocol, unary
/// gRPC and `Pipeline`.
type Experiment = (&'static str, &'static str, Work, Load, [Goal; 3]);

const APPEND: Work = Work::Write(Kind::Stream, 1);
const DOUBLE: [Goal; 3] = [TimesPeer(2.0); 3];
const SINGLE: [Goal; 3] = [TimesPeer(1.3), OfBare(0.9), OfBare(0.9)];
const FAN_OUT: [Goal; 3] = [TimesPeer(1.5); 3];

const fn times(resp: f64, unary: f64, pipeline: f64) -> [Goal; 3] {
    [TimesPeer(resp), TimesPeer(unary), TimesPeer(pipeline)]
}

#[rustfmt::skip]
const EXPERIMENTS: &[Experiment] = &[
    ("throughput/append-8x100", "append, 8 clients × 100 in flight", APPEND, load(8, 100), times(3.0, 2.0, 3.0)),
    ("throughput/append-deep", "append, 8 × 1,000", APPEND, load(8, 1000), times(4.0, 6.0, 6.0)),
    ("throughput/append-4k", "append 4 KiB, 8 × 16", APPEND, Load { body_bytes: 4096, ..load(8, 16) }, DOUBLE),
    ("throughput/list-push", "list push, 8 × 100", Work::Write(Kind::List, 1), load(8, 100), DOUBLE),
    ("throughput/list-pop", "list pop, 8 × 100", Work::Take(Kind::List), load(8, 100), DOUBLE),
    ("throughput/delay-schedule", "schedule at random times, 8 × 100", Work::Write(Kind::Delayed, 1), load(8, 100), DOUBLE),
    ("throughput/delay-take", "take what is due, 8 × 100", Work::Take(Kind::Delayed), load(8, 100), DOUBLE),
    ("throughput/group", "group read of 100, then ack, 8 clients", Work::Take(Kind::Stream), load(8, 100), times(3.0, 2.0, 2.0)),
    ("throughput/sustained", "8 producers and 8 acking consumers, with trims", Work::Sustain, load(8, 100), DOUBLE),
    ("throughput/single-50", "one message at a time, 50 clients", APPEND, load(50, 1), SINGLE),
    ("throughput/single-1", "one message at a time, 1 client", APPEND, load(1, 1), SINGLE),
    ("throughput/pubsub-one", "pub/sub copies, 1 subscriber", Work::Publish(1), load(8, 100), FAN_OUT),
    ("throughput/pubsub-ten", "pub/sub copies, 10 subscribers", Work::Publish(10), load(8, 100), FAN_OUT),
    ("throughput/pubsub-hundred", "pub/sub copies, 100 subscribers", Work::Publish(100), load(8, 100), FAN_OUT),
    ("steady/many-keys", "append to 100,000 streams at random, 8 × 100", Work::Write(Kind::Stream, 100_000), load(8, 100), times(1.0, 1.0, 1.0)),
];

pub async fn run(bench: &Bench) {
    for &(name, row, work, load, [resp, unary, pipeline]) in EXPERIMENTS {
        let contenders: &[Contender] = match work {
            Work::Write(Kind::Stream, 1) => {
                &[Redis, Valkey, Resp, Grpc, Pipeline, BareGrpc, BarePipeline]
            }
            Work::Write(..) => &[Redis, Valkey, Resp, Grpc, Pipeline],
            _ => &[Redis, Valkey, Resp, Grpc],
        };
        let rounds = if matches!(work, Work::Sustain) { 1 } else { bench.options.rounds };
        let run = async |server: &mut Server| {
            let goal = match server.contender {
                Resp => resp,
                Pipeline => pipeline,
                _ => unary,
            };
            Ok(vec![measure(bench, &server.target(), row, work, load).await?.goal(goal)])
        };
        if bench.wants(name) {
            bench.rounds(rounds, name, contenders, run).await;
        }
    }
}

async fn measure(
    bench: &Bench,
    target: &Target,
    row: &str,
    work: Work,
    load: Load,
) -> Result<Sample> {
    let duration = bench.options.duration;
    let outside = match target {
        Target::Resp(address) if !bench.options.no_redis_benchmark => Some(address),
        _ => None,
    };
    let outcome = match work {
        Work::Write(kind, keys) => {
            let warm_up = Until::Elapsed(duration / 10);
            let warm = fill(target, &Place::new(kind, "warm"), load, warm_up).await?;
            let place = Place { keys, ..Place::new(kind, "bench") };
            // redis-benchmark cannot make the distinct members that a delayed set needs.
            if let Some(address) = outside.filter(|_| kind != Kind::Delayed) {
                let count = whole_batches(warm.rate(), duration, load);
                let sample = redis_benchmark::write(row, address, &place, load, count).await?;
                return expect_length(target, &place, count).await.map(|()| sample);
            }
            fill(target, &place, load, Until::Elapsed(duration)).await?
        }
        Work::Take(kind) => {
            let place = Place::new(kind, "bench");
            let count = fill(target, &place, load, Until::Elapsed(duration)).await?.count;
            if let Some(address) = outside.filter(|_| kind == Kind::List) {
                let sample = redis_benchmark::pop(row, address, &place, load, count).await?;
                return expect_length(target, &place, 0).await.map(|()| sample);
            }
            drain(target, &place, load, count).await?
        }
        Work::Sustain => {
            let (place, duration) = (Place::new(Kind::Stream, "bench"), bench.options.sustain);
            let outcome = flow(target, &place, load, load.clients, duration, None).await?;
            return Ok(Sample::rate(format!("{row}, for {duration:?}"), &outcome));
        }
        Work::Publish(subscribers) => {
            flow(target, &Place::new(Kind::Channel, "bench"), load, subscribers, duration, None)
                .await?
        }
    };
    Ok(Sample::rate(row, &outcome))
}

fn whole_batches(rate: f64, duration: Duration, load: Load) -> u64 {
    ((rate * duration.as_secs_f64()) as u64).next_multiple_of((load.clients * load.batch) as u64)
}
