//! Random calls on a few names, so that they keep meeting each other.

mod unmodelled;

use fastrand::Rng;

use super::op::{Answer, Body, Op};
use crate::{
    model::{Content, End, Name, Policy, Position, Retention, Source},
    sim::Rig,
    state::{After, Due, Nack, NewId, Receipt, Receiver},
};

const LISTS: &[&str] = &["list", "list", "list2"];
const SETS: &[&str] = &["set", "set", "set2"];
const STREAMS: &[&str] = &["stream", "stream", "stream2"];
const MEMBERS: &[&str] = &["a", "b", "c", "d", "e", "f"];

type Maker = fn(&mut Generator) -> Op;

/// How to make each kind of call, and how common it is.
const MAKERS: &[(usize, Maker)] = &[
    (8, Generator::push),
    (5, |g| Op::Pop(g.several(2, |g| g.key(LISTS)), g.end(), g.rng.usize(1..9))),
    (5, Generator::schedule),
    (1, Generator::cancel),
    (2, |g| Op::PopDue(g.key(SETS), g.rng.usize(1..5))),
    (6, Generator::append),
    (1, |g| Op::DeleteEntries(g.key(STREAMS), g.several(3, Generator::entry_id))),
    (2, |g| {
        Op::Trim(g.key(STREAMS), g.retention(), g.maybe(Generator::entry_id).unwrap_or_default())
    }),
    (1, |g| Op::SetRetention(g.key(STREAMS), g.maybe(Generator::retention))),
    (2, |g| Op::CreateGroup(g.key(STREAMS), g.group(), g.after())),
    (1, |g| Op::Seek(g.key(STREAMS), g.group(), g.after())),
    (1, |g| match g.rng.bool() {
        true => Op::DeleteGroup(g.key(STREAMS), g.group()),
        false => Op::DeleteKey(g.source().key),
    }),
    (10, |g| Op::Receive(g.receiver(), g.rng.usize(1..6))),
    (1, |g| Op::Claim {
        receiver: g.receiver(),
        ids: g.ids(),
        min_idle_ms: g.duration_ms(),
        max: g.rng.usize(1..6),
    }),
    (4, Generator::ack),
    (6, Generator::nack),
    (1, Generator::extend),
    (1, |g| Op::DeleteConsumer(g.source(), g.consumer())),
    (2, Generator::set_policy),
    (2, |g| Op::Redrive(g.source(), g.ids())),
    (1, |g| Op::Purge(g.source(), g.ids())),
    (1, |g| match g.maybe(|g| Name::new(g.pick(MEMBERS))) {
        None => Op::BuryPopped(g.key(LISTS), None, g.body()),
        member => Op::BuryPopped(g.key(SETS), member, g.body()),
    }),
    (1, |g| Op::OpenSession(Receiver { session: None, ..g.receiver() }, g.rng.usize(1..6))),
    (1, |g| Op::CloseSession(g.session().and_then(|receiver| receiver.session).unwrap_or(0))),
    (3, Generator::atomically),
    (2, |g| {
        let op = g.pick(&[Generator::push as Maker, Generator::append, Generator::atomically])(g);
        Op::Once { token: g.rng.u8(..6), request: g.rng.u8(..8) / 7, op: Box::new(op) }
    }),
    (1, |_| Op::Look),
];

pub struct Generator {
    rng: Rng,
    /// Each history leaves some calls out, which lets the others reach states that they would undo.
    makers: Vec<Maker>,
    pub is_modelled: bool,
    max_body_bytes: usize,
    now_ms: u64,
    /// Of recent answers, whether or not those outlasted a crash.
    receipts: Vec<Receipt>,
    ids: Vec<String>,
    entry_ids: Vec<Position>,
    sessions: Vec<Receiver>,
}

struct Random(Vec<u8>, Option<[u8; 2]>);

impl Content for Random {
    fn body(&self) -> &[u8] {
        &self.0
    }

    fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.1.iter().map(|field| field.split_at(1))
    }
}

impl Generator {
    pub fn new(mut rng: Rng) -> Self {
        let mut makers = vec![MAKERS[0].1];
        let is_modelled = rng.u32(..3) > 0;
        let others = if is_modelled { &[] } else { unmodelled::MAKERS };
        for (weight, maker) in MAKERS.iter().chain(others) {
            makers.extend(std::iter::repeat_n(maker, weight * [0, 1, 1, 1, 3][rng.usize(..5)]));
        }
        let max_body_bytes = [8, 100, 100, 1_000, 20_000][rng.usize(..5)];
        let (receipts, ids, entry_ids, sessions) = Default::default();
        Self {
            rng,
            makers,
            is_modelled,
            max_body_bytes,
            now_ms: 0,
            receipts,
            ids,
            entry_ids,
            sessions,
        }
    }

    pub fn next(&mut self, now_ms: u64) -> Op {
        self.now_ms = now_ms;
        self.makers[self.rng.usize(..self.makers.len())](self)
    }

    /// Makes `count` calls, each in its own frame, and judges only that the engine stays up.
    pub fn exercise(&mut self, rig: &mut Rig, count: usize) {
        rig.commit().unwrap();
        for _ in 0..count {
            let op = self.next(rig.now_ms());
            if let Ok(answer) = rig.run(|txn| op.run(txn)) {
                self.note(&op, &answer);
            }
        }
        rig.run(|txn| Op::Look.run(txn)).unwrap();
    }

    /// Learns receipts, ids and sessions for later calls to use.
    pub fn note(&mut self, op: &Op, answer: &Answer) {
        self.receipts.extend(&answer.receipts);
        match op {
            Op::Receive(..) => {
                let ids = answer.lines.iter().filter_map(|line| line.split(' ').next());
                self.ids.extend(ids.map(String::from));
            }
            Op::Append(..) => self.entry_ids.extend(Position::parse(&answer.lines[0], 0)),
            Op::OpenSession(receiver, _) => self
                .sessions
                .push(Receiver { session: answer.lines[0].parse().ok(), ..receiver.clone() }),
            _ => {}
        }
    }

    /// Sessions end with their process, and a lost one's number may be given out again.
    pub fn restart(&mut self) {
        self.sessions.clear();
    }

    pub fn duration_ms(&mut self) -> u64 {
        let most_ms = self.pick(&[0, 10, 200, 200, 2_000, 40_000]);
        self.rng.u64(..=most_ms)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        (self.rng.u32(..3) == 0).then(|| make(self))
    }

    fn several<T>(&mut self, most: usize, make: impl Fn(&mut Self) -> T) -> Vec<T> {
        (0..self.rng.usize(1..=most)).map(|_| make(self)).collect()
    }

    /// Now and then, one that is meant for another type, or one that is otherwise left to grow old.
    fn key(&mut self, names: &[&str]) -> Name {
        match self.rng.u32(..40) {
            0 | 1 => Name::new(self.pick(&["list2", "set2", "stream2"])),
            2 => Name::new(format!("old {}", names[0])),
            _ => Name::new(self.pick(names)),
        }
    }

    fn group(&mut self) -> Name {
        Name::new(self.pick(&["g", "g", "h"]))
    }

    fn consumer(&mut self) -> Name {
        Name::new(self.pick(&["ann", "bob"]))
    }

    fn source(&mut self) -> Source {
        let names = self.pick(&[LISTS, SETS, STREAMS]);
        Source { key: self.key(names), group: (names == STREAMS).then(|| self.group()) }
    }

    fn end(&mut self) -> Option<End> {
        self.maybe(|g| g.pick(&[End::Left, End::Right]))
    }

    fn body(&mut self) -> Body {
        let most = self.pick(&[1, 1, 1, 30]) * self.max_body_bytes / 30;
        let mut bytes = vec![0; self.rng.usize(..=most.max(4))];
        self.rng.fill(&mut bytes);
        Body::of(Random(bytes, (self.rng.u32(..20) == 0).then(|| [b'k', self.rng.u8(..)])))
    }

    fn bodies(&mut self) -> Vec<Body> {
        let most = self.pick(&[1, 4, 20]);
        self.several(most, Self::body)
    }

    fn recent<T: Clone>(rng: &mut Rng, items: &[T]) -> Option<T> {
        rng.choice(&items[items.len().saturating_sub(10)..]).cloned()
    }

    fn receipts(&mut self) -> Vec<Receipt> {
        (0..self.rng.usize(1..4))
            .filter_map(|_| Self::recent(&mut self.rng, &self.receipts))
            .collect()
    }

    fn ids(&mut self) -> Vec<String> {
        (0..self.rng.usize(..3)).filter_map(|_| Self::recent(&mut self.rng, &self.ids)).collect()
    }

    fn entry_id(&mut self) -> Position {
        let first = Self::recent(&mut self.rng, &self.entry_ids).unwrap_or_default();
        Position { seq: first.seq + self.rng.u64(..3), ..first }
    }

    fn after(&mut self) -> After {
        let id = After::Id(self.entry_id());
        self.pick(&[After::Start, After::End, id])
    }

    fn session(&mut self) -> Option<Receiver> {
        Self::recent(&mut self.rng, &self.sessions[self.sessions.len().saturating_sub(3)..])
    }

    fn receiver(&mut self) -> Receiver {
        self.maybe(Self::session).flatten().unwrap_or_else(|| {
            let mut sources = self.several(2, Self::source);
            sources.dedup();
            let lease_ms = self.maybe(|g| 1 + g.duration_ms());
            Receiver { sources, consumer: self.consumer(), lease_ms, session: None }
        })
    }

    fn retention(&mut self) -> Retention {
        Retention {
            max_age_ms: self.maybe(Self::duration_ms),
            max_length: self.maybe(|g| g.rng.u64(..30)),
            max_bytes: self.maybe(|g| g.rng.u64(..4 * g.max_body_bytes as u64)),
            until_finished: self.rng.u32(..3) == 0,
            force: self.rng.u32(..3) == 0,
        }
    }

    fn push(&mut self) -> Op {
        Op::Push(self.key(LISTS), self.end(), self.bodies())
    }

    fn append(&mut self) -> Op {
        let ms = self.now_ms + self.rng.u64(..3);
        let id = self.maybe(|g| g.pick(&[NewId::InMs(ms), NewId::Exactly(Position::new(ms, 7))]));
        Op::Append(self.key(STREAMS), id.unwrap_or(NewId::FromClock), self.bodies())
    }

    fn schedule(&mut self) -> Op {
        let items = self.several(4, |g| {
            let delay_ms = g.duration_ms();
            let due = g.pick(&[Due::AfterMs(delay_ms), Due::AtMs(g.now_ms + delay_ms - 50)]);
            let id = g.rng.bool().then(|| g.pick(MEMBERS).into());
            (id, due, (g.rng.u32(..10) > 0).then(|| g.body()))
        });
        Op::Schedule { key: self.key(SETS), items, keep: self.rng.u32(..4) == 0 }
    }

    fn cancel(&mut self) -> Op {
        Op::Cancel(self.key(SETS), [vec![self.pick(MEMBERS).into()], self.ids()].concat())
    }

    fn ack(&mut self) -> Op {
        Op::Ack(self.receipts())
    }

    fn nack(&mut self) -> Op {
        let delay = Nack::DelayMs(self.duration_ms());
        let nacks = [Nack::Backoff, delay, delay, Nack::Release, Nack::Dead, Nack::Damaged];
        Op::Nack(self.receipts(), self.pick(&nacks))
    }

    fn extend(&mut self) -> Op {
        Op::Extend(self.receipts(), self.maybe(|g| 1 + g.duration_ms()))
    }

    fn atomically(&mut self) -> Op {
        let makers: [Maker; _] = [
            Self::push,
            Self::append,
            Self::schedule,
            Self::cancel,
            Self::ack,
            Self::nack,
            Self::extend,
        ];
        Op::Atomically(self.several(4, |g| g.pick(&makers)(g)))
    }

    fn set_policy(&mut self) -> Op {
        let source = self.source();
        let of_list = source.group.is_none();
        let policy = Policy {
            lease_ms: 1 + self.duration_ms(),
            max_lease_ms: 1 + self.duration_ms(),
            backoff_ms: self.duration_ms(),
            max_backoff_ms: self.duration_ms(),
            max_attempts: self.rng.u32(..4),
            max_pending: self.pick(&[1, 5, 1_000]),
            consumer_expiry_ms: 1 + self.duration_ms(),
            max_length: self.maybe(|g| g.rng.u64(..40)).filter(|_| of_list).unwrap_or(0),
            in_end: self.end().filter(|_| of_list),
        };
        Op::SetPolicy(source, (self.rng.u32(..5) > 0).then_some(policy))
    }
}
