//! From samples to medians, ratios and verdicts, as a Markdown table.

use std::{collections::BTreeMap, fmt, fmt::Write};

use stowq::cli::bench::workload::{Latency, Outcome};

use crate::server::Contender;

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    /// The one unit where more is better.
    PerSecond,
    Milliseconds,
    Megabytes,
    Percent,
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        match self {
            Self::PerSecond if value >= 1e6 => format!("{:.2}M/s", value / 1e6),
            Self::PerSecond if value >= 1e5 => format!("{:.0}k/s", value / 1e3),
            Self::PerSecond => format!("{:.1}k/s", value / 1e3),
            Self::Milliseconds if value >= 100.0 => format!("{value:.0} ms"),
            Self::Milliseconds => format!("{value:.2} ms"),
            Self::Megabytes => format!("{value:.0} MB"),
            Self::Percent => format!("{value:.3}%"),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Goal {
    /// So many times as good as the better peer.
    TimesPeer(f64),
    /// This share of the bare server's figure, over the same kind of call.
    OfBare(f64),
    /// This figure, or a better one.
    Bound(f64),
}

/// One figure from one run.
#[derive(Clone)]
pub struct Sample {
    pub row: String,
    pub value: f64,
    pub unit: Unit,
    /// p50 and p99.
    pub latency_ms: Option<[f64; 2]>,
    /// Counts only for stowq.
    pub goal: Option<Goal>,
}

impl Sample {
    pub fn new(row: impl Into<String>, value: f64, unit: Unit) -> Self {
        Self { row: row.into(), value, unit, latency_ms: None, goal: None }
    }

    pub fn rate(row: impl Into<String>, outcome: &Outcome) -> Self {
        Self::new(row, outcome.rate(), Unit::PerSecond).with_latency(&outcome.latency)
    }

    pub fn quantile(row: impl Into<String>, latency: &Latency, quantile: f64) -> Self {
        Self::new(row, latency.ms_at(quantile), Unit::Milliseconds).with_latency(latency)
    }

    pub fn with_latency(self, latency: &Latency) -> Self {
        Self { latency_ms: Some([latency.ms_at(0.5), latency.ms_at(0.99)]), ..self }
    }

    pub fn goal(self, goal: impl Into<Option<Goal>>) -> Self {
        Self { goal: goal.into(), ..self }
    }

    /// How many times as good this is as `other`.
    fn over(&self, other: f64) -> f64 {
        if self.unit == Unit::PerSecond { self.value / other } else { other / self.value }
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.unit.show(self.value))
    }
}

/// Each contender's median run.
pub struct Row<'a> {
    pub name: &'a str,
    pub medians: BTreeMap<Contender, &'a Sample>,
}

impl Row<'_> {
    /// How many times as good `sample` is as the better peer.
    pub fn ratio(&self, sample: &Sample) -> Option<f64> {
        let peers = self.medians.iter().filter(|(contender, _)| contender.is_peer());
        peers.map(|(_, peer)| sample.over(peer.value)).min_by(f64::total_cmp)
    }

    /// The goal in words, and whether it is met if what it refers to was measured.
    fn verdict(&self, contender: Contender, sample: &Sample) -> Option<(String, Option<bool>)> {
        Some(match sample.goal.filter(|_| contender.is_stowq())? {
            Goal::TimesPeer(times) => {
                (format!("{times}×"), self.ratio(sample).map(|it| it >= times))
            }
            Goal::OfBare(goal) => {
                let unary = contender == Contender::Grpc;
                let bare = if unary { Contender::BareGrpc } else { Contender::BarePipeline };
                let share = self.medians.get(&bare).map(|bare| sample.over(bare.value));
                let found = share.map_or(String::new(), |it| format!(" (is {:.0}%)", it * 100.0));
                (format!("{:.0}% of bare{found}", goal * 100.0), share.map(|it| it >= goal))
            }
            Goal::Bound(bound) => {
                let sign = if sample.unit == Unit::PerSecond { '≥' } else { '≤' };
                (format!("{sign} {}", sample.unit.show(bound)), Some(sample.over(bound) >= 1.0))
            }
        })
    }
}

#[derive(Default)]
pub struct Report {
    runs: Vec<(Contender, Sample)>,
    pub failures: Vec<String>,
}

impl Report {
    pub fn add(&mut self, contender: Contender, samples: Vec<Sample>) {
        self.runs.extend(samples.into_iter().map(|sample| (contender, sample)));
    }

    /// In the order that they were first measured.
    pub fn rows(&self) -> Vec<Row<'_>> {
        let mut rows: Vec<Row> = Vec::new();
        for (_, Sample { row: name, .. }) in &self.runs {
            if rows.iter().any(|row| row.name == name) {
                continue;
            }
            let mut runs = BTreeMap::<_, Vec<_>>::new();
            for (contender, sample) in self.runs.iter().filter(|(_, sample)| sample.row == *name) {
                runs.entry(*contender).or_default().push(sample);
            }
            let medians = runs.into_iter().map(|(contender, mut samples)| {
                samples.sort_by(|a, b| a.value.total_cmp(&b.value));
                (contender, samples[samples.len() / 2])
            });
            rows.push(Row { name, medians: medians.collect() });
        }
        rows
    }

    pub fn markdown(&self) -> String {
        let mut text = String::from(
            "| Workload | Server | Result | p50 | p99 | Against the better peer | Target | Met |\n\
             |---|---|--:|--:|--:|--:|---|---|\n",
        );
        for row in self.rows() {
            let mut name = row.name;
            for (&contender, sample) in &row.medians {
                let latency = sample.latency_ms.map(|ms| ms.map(|ms| Unit::Milliseconds.show(ms)));
                let [p50, p99] = latency.unwrap_or_default();
                let ratio = row.ratio(sample).filter(|_| !contender.is_peer());
                let ratio = ratio.map_or(String::new(), |ratio| format!("{ratio:.2}×"));
                let (goal, met) = match row.verdict(contender, sample) {
                    Some((goal, Some(met))) => (goal, if met { "yes" } else { "**no**" }),
                    Some((goal, None)) => (goal, "not compared"),
                    None => (String::new(), ""),
                };
                let name = std::mem::take(&mut name);
                let _ = writeln!(
                    text,
                    "| {name} | {contender} | {sample} | {p50} | {p99} | {ratio} | {goal} | {met} |"
                );
            }
        }
        for failure in &self.failures {
            let _ = writeln!(text, "\nFailed: {failure}");
        }
        text
    }
}
