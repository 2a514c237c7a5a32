//! `/metrics`, in Prometheus's text format.

use std::{
    collections::HashSet,
    fmt::{Display, Write},
    sync::atomic::Ordering::Relaxed,
};

use crate::{
    broker::{
        Broker,
        gate::Gate,
        metrics::{Backlog, Histogram, Status, Survey},
    },
    model::{Name, Result, Right, Rights},
};

pub const MEDIA_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// With no `broker`, which is while it recovers, there is only `stowq_ready`.
pub async fn render(broker: Option<&Broker>, gate: &Gate, rights: &Rights) -> Result<String> {
    rights.check_everywhere(Right::Read)?;
    let mut page = Page::default();
    page.one("ready", "1 while serving, 0 while recovering.", u8::from(broker.is_some()));
    if let Some(broker) = broker {
        let (status, survey) = broker.report(rights).await?;
        page.family("build_info", "The version.");
        page.sample(concat!("{version=\"", env!("CARGO_PKG_VERSION"), "\"}"), 1);
        page.one("uptime_seconds", "Time spent serving.", seconds(status.uptime_ms));
        page.messages(&status, &survey);
        page.sources(&survey.sources);
        page.disk(&status);
        page.clients(&status, gate);
    }
    Ok(page.text)
}

fn seconds(ms: u64) -> f64 {
    ms as f64 / 1e3
}

fn label(name: &Name) -> String {
    name.to_text().replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n")
}

#[derive(Default)]
struct Page {
    text: String,
    /// Of the family being written.
    name: &'static str,
}

impl Page {
    fn typed_family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.name = name;
        let _ = writeln!(self.text, "# HELP stowq_{name} {help}\n# TYPE stowq_{name} {kind}");
    }

    fn family(&mut self, name: &'static str, help: &str) {
        self.typed_family(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
    }

    /// `rest` is what follows the family's name: a suffix, labels, or nothing.
    fn sample(&mut self, rest: impl Display, value: impl Display) {
        let _ = writeln!(self.text, "stowq_{}{rest} {value}", self.name);
    }

    fn one(&mut self, name: &'static str, help: &str, value: impl Display) {
        self.family(name, help);
        self.sample("", value);
    }

    fn histogram(&mut self, name: &'static str, help: &str, histogram: &Histogram, per_unit: f64) {
        self.typed_family(name, "histogram", help);
        for (bound, count) in histogram.buckets() {
            self.sample(format_args!("_bucket{{le=\"{}\"}}", bound as f64 / per_unit), count);
        }
        self.sample("_bucket{le=\"+Inf\"}", histogram.count());
        self.sample("_sum", histogram.sum as f64 / per_unit);
        self.sample("_count", histogram.count());
    }

    fn messages(&mut self, Status { keys, traffic, pubsub, .. }: &Status, survey: &Survey) {
        self.one("keys", "Lists, delayed sets and streams.", keys);
        self.one("stream_entries", "Entries of all streams.", survey.stream_entries);
        self.family("messages", "Messages of all sources, by state.");
        for (state, count) in survey.counts.by_state() {
            self.sample(format_args!("{{state=\"{state}\"}}"), count);
        }
        self.one("produced_total", "Messages pushed, scheduled or appended.", traffic.produced);
        self.one("delivered_total", "Messages popped or leased.", traffic.delivered);
        self.one("acked_total", "Messages acked.", traffic.acked);
        self.one("nacked_total", "Messages nacked.", traffic.nacked);
        self.one("expired_total", "Leases that ran out.", traffic.expired);
        self.one("died_total", "Messages that became dead letters.", traffic.died);
        self.one("published_total", "Messages published to channels.", pubsub.published);
    }

    fn sources(&mut self, sources: &[Backlog]) {
        let labelled = sources.iter().map(|backlog| {
            let group = backlog.source.group.as_ref().map(label).unwrap_or_default();
            (format!("key=\"{}\",group=\"{group}\"", label(&backlog.source.key)), backlog)
        });
        // Names that are not UTF-8 can come out alike, and a series must not repeat.
        let mut seen = HashSet::new();
        let sources: Vec<_> = labelled.filter(|(labels, _)| seen.insert(labels.clone())).collect();

        self.family("source_messages", "Messages of the fullest sources, by state.");
        for (labels, backlog) in &sources {
            for (state, count) in backlog.counts.by_state() {
                self.sample(format_args!("{{{labels},state=\"{state}\"}}"), count);
            }
        }
        self.family("source_oldest_seconds", "How long the oldest ready message has waited.");
        for (labels, backlog) in &sources {
            self.sample(format_args!("{{{labels}}}"), seconds(backlog.oldest_ms));
        }
        self.family("source_lag", "Entries that a group has yet to be handed.");
        for (labels, backlog) in sources.iter().filter(|(_, it)| it.source.group.is_some()) {
            self.sample(format_args!("{{{labels}}}"), backlog.lag);
        }
    }

    fn disk(&mut self, status: &Status) {
        let meters = &status.meters;
        self.one("log_bytes", "The size of the log's segments.", status.log_bytes);
        self.one("live_bytes", "How much of the log is still needed.", status.live_bytes);
        self.one("index_bytes", "The size of the index.", status.index_bytes);
        self.one("free_bytes", "What the data directory may still grow by.", status.free_bytes);
        self.one("disk_full", "1 while producers are refused.", u8::from(status.disk_full));
        self.one("reclaimed_bytes_total", "Space that reclaim freed.", meters.reclaimed_bytes);
        self.one("restated_bytes_total", "What reclaim copied to do so.", meters.restated_bytes);
        self.histogram("sync_seconds", "Time to write and sync a batch.", &meters.sync_us, 1e6);
        self.histogram("batch_bytes", "What one sync made durable.", &meters.frame_bytes, 1.0);
    }

    fn clients(&mut self, Status { pubsub, .. }: &Status, gate: &Gate) {
        let (counters, held_bytes) = (&gate.counters, gate.held_bytes() + pubsub.held_bytes);
        self.one("held_bytes", "Memory in requests, replies and backlogs.", held_bytes);
        self.one("budget_bytes", "The limit on that memory.", gate.config.memory_bytes);
        self.one("subscribers", "Subscribers to channels.", pubsub.subscribers);
        self.one("subscribers_dropped_total", "Subscribers cut off as slow.", pubsub.cut_off);
        for (name, help, counter) in [
            ("connections", "Open gRPC and Redis connections.", &counters.connections),
            (
                "connections_refused_total",
                "Connections past the limit.",
                &counters.connections_refused,
            ),
            ("connections_cut_total", "Closed to free memory or files.", &counters.connections_cut),
            ("calls_refused_total", "Calls refused as OVERLOADED.", &counters.calls_refused),
            (
                "authentication_failures_total",
                "Missing or unknown tokens.",
                &counters.authentication_failures,
            ),
        ] {
            self.one(name, help, counter.load(Relaxed));
        }
    }
}
