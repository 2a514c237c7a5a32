//! The rules of the API, told as short scripts.
//!
//! Messages are written as words (`"a b"`), deliveries as `body#attempt`, and the counts of a
//! source as the states that have any (`"ready 2, leased 1"`).

mod dead_letters;
mod delays;
mod field_reports;
mod idempotency;
mod imports;
mod leases;
mod lists;
mod sessions;
mod streams;
mod transactions;

use std::{
    fmt::Debug,
    ops::{Deref, DerefMut},
};

use super::{Rig, Waiting};
use crate::{
    broker::Visit,
    model::{Budget, End, Name, Policy, Position, Reason, Result, Retention, Source},
    state::{
        After, Counts, Delivery, Due, Kind, Nack, NewId, Receipt, Receiver, Schedule, Selection,
        SourceDetails, Txn, Window,
    },
};

const SECOND: u64 = 1_000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;
const KEY: &[u8] = b"jobs";
const ALL: Selection = Selection::Span(Position::ALL);

/// A broker with one source under [`KEY`]. A stream's group is `workers`.
struct Scene {
    rig: Rig,
    kind: Kind,
    source: Source,
    loses_index: bool,
}

/// A delivery, with its body.
#[derive(Clone, Debug)]
struct Got {
    body: String,
    attempt: u32,
    id: String,
    receipt: Receipt,
}

/// Runs `script` twice: with crashes that keep the index, and with crashes that lose it.
fn on(kind: Kind, script: impl Fn(&mut Scene)) {
    for loses_index in [false, true] {
        println!("on a {kind:?}; a crash loses the index: {loses_index}");
        script(&mut Scene::new(kind, Rig::new(), loses_index));
    }
}

fn on_every_source(script: impl Fn(&mut Scene)) {
    [Kind::List, Kind::SortedSet, Kind::Stream].into_iter().for_each(|kind| on(kind, &script));
}

fn words(text: &str) -> Vec<&[u8]> {
    text.split_whitespace().map(str::as_bytes).collect()
}

/// The words from `1` to `count`.
fn numbers(count: usize) -> String {
    (1..=count).map(|n| n.to_string()).collect::<Vec<_>>().join(" ")
}

fn shown(got: &[Got]) -> String {
    got.iter().map(|got| format!("{}#{}", got.body, got.attempt)).collect::<Vec<_>>().join(" ")
}

fn receipts(got: &[Got]) -> Vec<Receipt> {
    got.iter().map(|got| got.receipt).collect()
}

fn reason<T: Debug>(result: Result<T>) -> Reason {
    result.unwrap_err().reason
}

fn up_to(messages: usize) -> Budget {
    Budget::count(messages)
}

fn keep_length(length: u64, force: bool) -> Retention {
    Retention { max_length: Some(length), force, ..Retention::default() }
}

/// Adds messages that are ready at once to a key of any type.
fn produce(txn: &mut Txn, kind: Kind, key: &[u8], bodies: &str) -> Result<()> {
    let bodies = words(bodies);
    match kind {
        Kind::List => txn.push(key, None, &bodies).map(drop),
        Kind::Stream => txn.append(key, NewId::FromClock, &bodies).map(drop),
        Kind::SortedSet => schedule(txn, key, &bodies, Due::AfterMs(0)).map(drop),
    }
}

pub(super) fn schedule(
    txn: &mut Txn,
    key: &[u8],
    bodies: &[&[u8]],
    due: Due,
) -> Result<Vec<String>> {
    let items = bodies.iter().map(|body| Schedule { id: None, due, message: Some(body) });
    txn.schedule(key, &items.collect::<Vec<_>>(), false)
}

impl Deref for Scene {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

impl DerefMut for Scene {
    fn deref_mut(&mut self) -> &mut Rig {
        &mut self.rig
    }
}

impl Scene {
    fn new(kind: Kind, rig: Rig, loses_index: bool) -> Self {
        let mut scene = Self { rig, kind, source: Source::key(KEY), loses_index };
        scene.source = scene.open_source(KEY);
        scene
    }

    /// A source of this scene's type.
    fn open_source(&self, key: &[u8]) -> Source {
        match self.kind {
            Kind::Stream => self.create_group(key, "workers"),
            _ => Source::key(key),
        }
    }

    fn create_group(&self, key: &[u8], group: &str) -> Source {
        self.ok(|txn| txn.create_group(key, group.as_bytes(), After::Start, None));
        Source::group(key, group)
    }

    #[track_caller]
    fn ok<T>(&self, visit: impl FnOnce(&mut Visit) -> Result<T>) -> T {
        self.run(visit).unwrap()
    }

    /// Lets time pass, and with it checkpoints and reclaim.
    fn advance(&mut self, ms: u64) {
        self.upkeep();
        self.advance_ms(ms);
        self.upkeep();
    }

    fn crash(&mut self) {
        if self.loses_index { self.rig.crash_without_index() } else { self.rig.crash() }
    }

    fn policy(&self, change: impl FnOnce(&mut Policy)) -> Policy {
        self.ok(|txn| {
            txn.change_policy(&self.source, |old| {
                let mut policy = old.unwrap_or_default();
                change(&mut policy);
                Ok(Some(policy))
            })
        })
    }

    fn produce(&self, bodies: &str) {
        self.ok(|txn| produce(txn, self.kind, KEY, bodies));
    }

    fn receiver(&self, consumer: &str) -> Receiver {
        let (sources, consumer) = (vec![self.source.clone()], Name::new(consumer));
        Receiver { sources, consumer, lease_ms: None, session: None }
    }

    /// What `Consume` does first.
    fn consume(&self, consumer: &str, messages: usize) -> Receiver {
        self.open_session(self.receiver(consumer), Window { messages, bytes: u64::MAX })
    }

    fn open_session(&self, receiver: Receiver, window: Window) -> Receiver {
        Receiver { session: Some(self.ok(|txn| txn.open_session(&receiver, window))), ..receiver }
    }

    fn got(&self, deliveries: Vec<Delivery>) -> Vec<Got> {
        let bodies = self.bodies(deliveries.iter().map(|delivery| delivery.payload));
        let got = |(Delivery { receipt, id, attempt, .. }, body): (Delivery, _)| Got {
            body,
            attempt,
            id: id.to_text(),
            receipt,
        };
        deliveries.into_iter().zip(bodies).map(got).collect()
    }

    fn receive(&self, consumer: &str, max: usize) -> Vec<Got> {
        self.receive_as(&self.receiver(consumer), max)
    }

    fn receive_as(&self, receiver: &Receiver, max: usize) -> Vec<Got> {
        self.got(self.ok(|txn| txn.receive(receiver, up_to(max))).deliveries)
    }

    fn await_delivery(&self, receiver: &Receiver, max: usize) -> Waiting<Vec<Delivery>> {
        let receiver = receiver.clone();
        self.wait(move |txn| Ok(txn.receive(&receiver, up_to(max))?.deliveries))
    }

    /// What the waiter was given, or nothing if it still waits.
    fn delivered(&self, waiting: &mut Waiting<Vec<Delivery>>) -> Vec<Got> {
        self.poll(waiting).map_or_else(Vec::new, |answer| {
            let got = self.got(answer.unwrap());
            assert!(!got.is_empty(), "a waiter was answered with nothing");
            got
        })
    }

    #[track_caller]
    fn ack(&self, got: &[Got]) {
        assert!(self.ok(|txn| txn.ack(&receipts(got))).is_empty(), "stale");
    }

    #[track_caller]
    fn nack(&self, got: &[Got], nack: Nack) {
        assert!(self.ok(|txn| txn.nack(&receipts(got), nack, "failed")).is_empty(), "stale");
    }

    #[track_caller]
    fn assert_stale(&self, got: &[Got]) {
        let (receipts, all) = (receipts(got), Vec::from_iter(0..got.len()));
        assert!(!got.is_empty());
        assert_eq!(self.ok(|txn| txn.extend(&receipts, None)), all);
        assert_eq!(self.ok(|txn| txn.nack(&receipts, Nack::Dead, "")), all);
        assert_eq!(self.ok(|txn| txn.ack(&receipts)), all);
    }

    /// `None` if the key does not exist.
    fn details(&self) -> Option<SourceDetails> {
        let sources = self.run(|txn| txn.describe_key(KEY)).ok()?.sources;
        sources.into_iter().find(|source| source.group == self.source.group)
    }

    fn counts(&self) -> String {
        let Counts { scheduled, ready, leased, waiting, dead } =
            self.details().map(|details| details.counts).unwrap_or_default();
        let states = ["scheduled", "ready", "leased", "waiting", "dead"];
        let counts = states.into_iter().zip([scheduled, ready, leased, waiting, dead]);
        let counts = counts.filter(|(_, count)| *count > 0);
        counts.map(|(state, count)| format!("{state} {count}")).collect::<Vec<_>>().join(", ")
    }

    fn consumer_count(&self) -> usize {
        self.details().map_or(0, |details| details.consumer_count)
    }

    /// Each as `body#attempts: reason`.
    fn dead_letters(&self) -> Vec<String> {
        let (letters, _) = self.ok(|txn| txn.list_dead(&self.source, Position::ALL, up_to(999)));
        let bodies = self.bodies(letters.iter().map(|letter| letter.payload));
        let notes = letters.iter().map(|letter| &letter.note).zip(bodies);
        notes.map(|(note, body)| format!("{body}#{}: {}", note.attempts, note.reason)).collect()
    }

    fn redrive(&self, mut selection: Selection) -> u64 {
        let mut total = 0;
        loop {
            let (count, rest) = self.ok(|txn| txn.redrive(&self.source, selection));
            total += count;
            let Some(rest) = rest else { return total };
            selection = Selection::Span(rest);
        }
    }

    fn listed(&self, key: &[u8]) -> String {
        self.bodies(self.ok(|txn| txn.list_range(key, None, 0, up_to(999)))).join(" ")
    }

    fn entries(&self, key: &[u8]) -> String {
        let (entries, _) =
            self.ok(|txn| txn.stream_range(key, Position::ALL, End::Left, up_to(999)));
        self.bodies(entries.iter().map(|entry| entry.payload)).join(" ")
    }

    fn pop_due(&self) -> String {
        let popped = self.ok(|txn| txn.pop_due(KEY, up_to(999)));
        self.bodies(popped.iter().filter_map(|item| item.payload)).join(" ")
    }

    /// Returns how many entries were removed, and how many of those were unfinished.
    fn trim(&self, keep: Retention) -> (u64, u64) {
        let trimmed = self.ok(|txn| txn.trim(KEY, keep, Position::MIN));
        (trimmed.removed, trimmed.unfinished)
    }
}
