//! Times each call and command against keys of several shapes, to find what grows too fast.
//!
//! Every connection repeats a script that leaves the keys about as large as it found them.

mod calls;
mod commands;
mod lines;

use std::{cell::RefCell, rc::Rc, time::Instant};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use stowq::cli::bench::{
    bodies::Bodies,
    driver::{Kind, Place, Target},
    workload::{Latency, Load, Until, fill, together},
};

use crate::{
    Bench,
    report::{Goal, Sample},
    server::{Contender::*, Server},
};

#[derive(Clone, Copy)]
struct Shape {
    /// In each of a list, a delayed set and a stream.
    messages: u64,
    body_bytes: usize,
    connections: usize,
    other_keys: u32,
    other_groups: u32,
}

const BASE: Shape =
    Shape { messages: 1000, body_bytes: 16, connections: 1, other_keys: 0, other_groups: 0 };

pub async fn run(bench: &Bench) {
    let shapes = [
        ("base", BASE),
        ("long", Shape { messages: bench.options.entries, ..BASE }),
        ("1MiB", Shape { messages: 100, body_bytes: 1 << 20, ..BASE }),
        // Enough that no connection finds a key emptied by the others.
        ("connections", Shape { messages: 10_000, connections: 1000, ..BASE }),
        ("crowd", Shape { other_keys: 100_000, other_groups: 1000, ..BASE }),
    ];
    for (label, shape) in shapes {
        let name = format!("wide/{label}");
        if bench.wants(&name) {
            let run = async |server: &mut Server| sweep(bench, server, label, shape).await;
            bench.rounds(1, &name, &[Redis, Valkey, Resp, Grpc], run).await;
        }
    }
    lines::run(bench).await;
}

/// A histogram for each step, in the order that the steps first ran.
#[derive(Default)]
struct Timings(RefCell<Vec<(&'static str, Rc<Latency>)>>);

impl Timings {
    async fn time<T, E: Into<anyhow::Error>>(
        &self,
        step: &'static str,
        call: impl Future<Output = Result<T, E>>,
    ) -> Result<T> {
        let known = self.0.borrow().iter().find(|(name, _)| *name == step).map(|it| it.1.clone());
        let latency =
            known.unwrap_or_else(|| self.0.borrow_mut().push_mut((step, Rc::default())).1.clone());
        latency.time(call).await.map_err(Into::into).context(step)
    }
}

async fn sweep(bench: &Bench, server: &Server, label: &str, shape: Shape) -> Result<Vec<Sample>> {
    let target = server.target();
    let Shape { body_bytes, messages, connections, .. } = shape;
    let load = Load { clients: 8, batch: ((1 << 20) / body_bytes).min(1000), body_bytes };
    for (kind, key) in [(Kind::List, "list"), (Kind::Delayed, "delayed"), (Kind::Stream, "stream")]
    {
        fill(&target, &Place::new(kind, key), load, Until::Count(messages)).await?;
    }
    if shape.other_keys > 0 {
        let others = Place { keys: shape.other_keys, ..Place::new(Kind::List, "other") };
        fill(&target, &others, load, Until::Count(5 * u64::from(shape.other_keys))).await?;
    }
    target.connect().await?.create_group(&Place::new(Kind::Stream, "stream")).await?;

    let (timings, bodies) = (Timings::default(), Bodies::new(body_bytes));
    let repeat = async |script: &mut dyn Script| {
        let start = Instant::now();
        while start.elapsed() < bench.options.duration {
            script.pass(&timings, &bodies).await?;
        }
        Ok(())
    };
    let mut scripts = try_join_all((0..connections).map(async |number| {
        let name = format!("c{number}");
        anyhow::Ok(match server.target() {
            Target::Resp(_) => {
                Box::new(commands::Commands::new(server.resp().await?, name, messages))
                    as Box<dyn Script>
            }
            _ => Box::new(calls::Calls { client: server.grpc().await?, name, messages }),
        })
    }))
    .await?;
    for number in 0..shape.other_groups {
        scripts[0].create_group(&format!("other{number}")).await?;
    }
    together(scripts.iter_mut().map(|script| repeat(&mut **script))).await?;

    let goal = (server.contender == Resp).then_some(Goal::TimesPeer(1.0));
    let sample = |(step, latency): (&str, Rc<Latency>)| {
        Sample::quantile(format!("{label}: `{step}`"), &latency, 0.5).goal(goal)
    };
    Ok(timings.0.take().into_iter().map(sample).collect())
}

/// What one connection does.
#[tonic::async_trait(?Send)]
trait Script {
    async fn create_group(&mut self, group: &str) -> Result<()>;
    /// Takes each step once.
    async fn pass(&mut self, timings: &Timings, bodies: &Bodies) -> Result<()>;
}
