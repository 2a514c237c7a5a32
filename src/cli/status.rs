//! `stowq status`.

use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use indicatif::HumanCount;

use super::{client::Client, output::Output};
use crate::proto::{StatusRequest, StatusResponse};

/// How many of the fullest sources are shown. The JSON has more.
const SOURCES: usize = 10;

pub async fn run(client: &Client, out: &mut Output) -> Result<()> {
    let status = client.admin().status(StatusRequest {}).await?.into_inner();
    if out.is_json() {
        return out.json_line(&status);
    }
    out.line(summary(&status))?;
    if !status.sources.is_empty() {
        out.line("")?;
    }
    out.table(&status.sources[..status.sources.len().min(SOURCES)])
}

fn counted(counts: &[(u64, &str)]) -> String {
    let counts = counts.iter().map(|(count, what)| format!("{} {what}", HumanCount(*count)));
    counts.collect::<Vec<_>>().join(", ")
}

fn sized(sizes: &[(u64, &str)]) -> String {
    let sizes = sizes.iter().map(|(bytes, what)| format!("{} {what}", ByteSize(*bytes)));
    sizes.collect::<Vec<_>>().join(", ")
}

fn summary(status: &StatusResponse) -> String {
    let time = |time: Option<prost_types::Duration>| {
        Duration::try_from(time.unwrap_or_default()).unwrap_or_default()
    };
    let (now, flow) = (status.counts.unwrap_or_default(), status.traffic.unwrap_or_default());
    let (log, clients) = (status.log.unwrap_or_default(), status.clients.unwrap_or_default());
    let state = if status.disk_full { "DISK FULL: refusing producers" } else { "serving" };
    let uptime = humantime::format_duration(time(status.uptime));
    let lines = [
        ("stowq", format!("{}, up {uptime}, {state}", status.version)),
        ("holds", counted(&[(status.keys, "keys"), (status.stream_entries, "stream entries")])),
        (
            "messages",
            counted(&[
                (now.scheduled, "scheduled"),
                (now.ready, "ready"),
                (now.leased, "leased"),
                (now.waiting, "waiting"),
                (now.dead, "dead"),
            ]),
        ),
        (
            "traffic",
            counted(&[
                (flow.produced, "produced"),
                (flow.delivered, "delivered"),
                (flow.acked, "acked"),
                (flow.nacked, "nacked"),
                (flow.expired, "expired"),
                (flow.published, "published"),
            ]),
        ),
        (
            "disk",
            sized(&[
                (status.log_bytes, "of log"),
                (status.live_bytes, "live"),
                (status.index_bytes, "of index"),
                (status.free_bytes, "free"),
                (log.reclaimed_bytes, "reclaimed"),
            ]),
        ),
        (
            "syncs",
            format!(
                "{}, on average {} in {:?}, 99% within {:?}",
                HumanCount(log.syncs),
                ByteSize(log.mean_batch_bytes),
                time(log.mean_sync),
                time(log.p99_sync)
            ),
        ),
        (
            "clients",
            counted(&[(clients.connections, "connections"), (clients.subscribers, "subscribers")]),
        ),
        ("memory", sized(&[(clients.held_bytes, "in flight"), (clients.budget_bytes, "allowed")])),
        (
            "refused",
            counted(&[
                (clients.connections_refused, "connections"),
                (clients.calls_refused, "calls"),
                (clients.authentication_failures, "tokens"),
            ]),
        ),
        (
            "cut off",
            counted(&[
                (clients.connections_cut, "connections"),
                (clients.subscribers_dropped, "subscribers"),
            ]),
        ),
    ];
    lines.map(|(name, text)| format!("{name:10}{text}")).join("\n")
}
