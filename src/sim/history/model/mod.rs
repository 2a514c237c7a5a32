//! What each call must answer, worked out on plain collections, with no log, effects or blocks.
//!
//! Where the broker has a choice, the model takes its word and checks that it was allowed: receipts,
//! generated ids, jitter, how soon a retention acts, and whether a transaction is refused.

mod delivery;
mod stream;

use std::collections::{BTreeMap, HashSet, VecDeque};

use self::{
    delivery::{Phase, Session, Table},
    stream::Stream,
};
use super::op::{Answer, Body, Op, Outcome};
use crate::{
    model::{End, Name, Policy, Reason, Source},
    sim::Rig,
    state::{Due, Kind, MessageState, Number, Receipt},
};

type Result<T = ()> = std::result::Result<T, Reason>;

#[derive(Default)]
pub struct Model {
    keys: BTreeMap<Name, Key>,
    policies: BTreeMap<Source, Policy>,
    /// By token: the request, the reply, and when it is forgotten.
    replies: BTreeMap<u8, (u8, String, u64)>,
    sessions: BTreeMap<Number, Session>,
    /// Receipts and generated ids, none of which may come twice.
    issued: HashSet<String>,
    started_ms: u64,
    now_ms: u64,
}

struct Key {
    kind: Kind,
    in_end: End,
    /// From left to right. A message that has returned comes with its row's place.
    list: VecDeque<(Body, Option<crate::model::Position>)>,
    members: BTreeMap<String, (f64, Body)>,
    stream: Stream,
    /// By group.
    tables: BTreeMap<Option<Name>, Table>,
}

/// One call in progress.
struct Call<'a> {
    real: &'a Outcome,
    /// An engine that has just made the same call.
    twin: &'a Rig,
    lines: Vec<String>,
    /// Its limits were checked as a whole.
    is_atomic: bool,
}

impl Call<'_> {
    fn say(&mut self, line: impl std::fmt::Debug) {
        self.lines.push(format!("{line:?}"));
    }

    fn show(&mut self, line: impl std::fmt::Display, body: &Body) {
        self.lines.push(format!("{line} {:?}", Some(body)));
    }

    /// The line that the broker gave next.
    fn taken(&self) -> String {
        self.answer().lines.get(self.lines.len()).expect("the answer is too short").clone()
    }

    fn receipt(&self) -> Receipt {
        *self.answer().receipts.get(self.lines.len()).expect("a delivery is missing")
    }

    fn answer(&self) -> &Answer {
        self.real.as_ref().expect("the call should have succeeded")
    }
}

impl Key {
    fn table(&mut self) -> &mut Table {
        self.tables.entry(None).or_default()
    }

    /// Members by score, then by id.
    fn schedule(&self) -> Vec<(String, f64, Body)> {
        let members = self.members.clone().into_iter();
        let mut members: Vec<_> = members.map(|(id, (score, body))| (id, score, body)).collect();
        members.sort_by(|a, b| a.1.total_cmp(&b.1));
        members
    }

    fn push(&mut self, end: End, item: (Body, Option<crate::model::Position>)) {
        if end == End::Left { self.list.push_front(item) } else { self.list.push_back(item) }
    }

    fn pop(&mut self, end: End) -> Option<Body> {
        let (body, row) =
            if end == End::Left { self.list.pop_front() } else { self.list.pop_back() }?;
        row.map(|row| self.table().rows.remove(&row));
        Some(body)
    }

    fn list_from(&self, end: End) -> Vec<(Body, Option<crate::model::Position>)> {
        let items = self.list.iter().cloned();
        if end == End::Left { items.collect() } else { items.rev().collect() }
    }
}

impl Model {
    pub fn restart(&mut self, now_ms: u64) {
        self.sessions.clear();
        self.started_ms = now_ms;
    }

    /// The lines that `real` must have.
    pub fn apply(&mut self, op: &Op, real: &Outcome, twin: &Rig) -> Result<Vec<String>> {
        self.now_ms = twin.now_ms();
        self.started_ms = self.started_ms.min(self.now_ms);
        let mut call = Call { real, twin, lines: Vec::new(), is_atomic: false };
        self.step(op, &mut call)?;
        self.follow_retentions(twin);
        Ok(call.lines)
    }

    fn find(&mut self, name: &Name, kind: Kind) -> Result<Option<&mut Key>> {
        match self.keys.get_mut(name) {
            Some(key) if key.kind != kind => Err(Reason::WrongType),
            key => Ok(key),
        }
    }

    fn open(&mut self, name: &Name, kind: Kind, end: Option<End>) -> Result<&mut Key> {
        self.find(name, kind)?;
        let in_end = end.or(self.policy(&Source::key(name)).in_end).unwrap_or(End::Left);
        let (list, members, stream) = Default::default();
        let tables = (kind != Kind::Stream).then(Default::default).into_iter().collect();
        Ok(self.keys.entry(name.clone()).or_insert(Key {
            kind,
            in_end,
            list,
            members,
            stream,
            tables,
        }))
    }

    fn policy(&self, source: &Source) -> Policy {
        self.policies.get(source).copied().unwrap_or_default()
    }

    fn in_end(&self, name: &Name) -> End {
        let of_key = self.keys.get(name).map_or(End::Left, |key| key.in_end);
        self.policy(&Source::key(name)).in_end.unwrap_or(of_key)
    }

    fn after_ms(&self, delay_ms: u64) -> u64 {
        self.now_ms + delay_ms + delay_ms.min(1)
    }

    fn step(&mut self, op: &Op, call: &mut Call) -> Result {
        let now = self.now_ms as f64;
        match op {
            Op::Push(name, end, bodies) => {
                let length =
                    self.find(name, Kind::List)?.map_or(0, |key| key.list.len()) + bodies.len();
                match self.policy(&Source::key(name)).max_length as usize {
                    max if max == 0 || length <= max || call.is_atomic => call.say(length),
                    max if bodies.len() > max => return Err(Reason::LimitExceeded),
                    _ => return Err(Reason::ListFull),
                }
                self.open(name, Kind::List, *end)?;
                let end = end.unwrap_or(self.in_end(name));
                let key = self.open(name, Kind::List, None)?;
                bodies.iter().for_each(|body| key.push(end, (body.clone(), None)));
            }
            Op::Pop(names, end, max) => {
                for name in names {
                    let end = end.unwrap_or(self.in_end(name).other());
                    if let Some(key) =
                        self.find(name, Kind::List)?.filter(|key| !key.list.is_empty())
                    {
                        (0..*max)
                            .map_while(|_| key.pop(end))
                            .for_each(|body| call.show(name.to_text(), &body));
                        break;
                    }
                }
            }
            Op::Schedule { key: name, items, keep } => {
                self.find(name, Kind::SortedSet)?;
                let members = self.keys.get(name).into_iter().flat_map(|key| key.members.keys());
                let mut scheduled: HashSet<_> = members.collect();
                for (id, _, body) in items {
                    match (id, body) {
                        (None, None) => return Err(Reason::InvalidArgument),
                        (Some(id), None) if !scheduled.contains(id) => {
                            return Err(Reason::NotScheduled);
                        }
                        _ => scheduled.extend(id),
                    }
                }
                for (id, due, body) in items {
                    let score = match *due {
                        Due::AfterMs(delay_ms) => self.after_ms(delay_ms),
                        Due::AtMs(at_ms) => at_ms,
                    };
                    assert!(id.is_some() || self.issued.insert(call.taken()), "an id came twice");
                    let id = id.clone().unwrap_or_else(|| call.taken());
                    let members = &mut self.open(name, Kind::SortedSet, None)?.members;
                    let old = members.get(&id).map(|(_, body)| body.clone());
                    if old.is_none() || !keep {
                        let body = body.clone().or(old).unwrap();
                        members.insert(id.clone(), (score as f64, body));
                    }
                    call.lines.push(id);
                }
            }
            Op::Cancel(name, ids) => {
                let (key, mut found) = (self.open(name, Kind::SortedSet, None)?, Vec::new());
                for (which, id) in ids.iter().enumerate() {
                    found.extend(key.members.remove(id).map(|_| (which, MessageState::Scheduled)));
                    let Table { rows, dead, .. } = key.table();
                    let rows = rows.extract_if(.., |_, row| row.id == *id);
                    found.extend(rows.map(|(_, row)| (which, row.phase.state())));
                    let dead = dead.extract_if(.., |_, letter| letter.id == *id);
                    found.extend(dead.map(|_| (which, MessageState::Dead)));
                }
                call.say(found);
            }
            Op::PopDue(name, max) => {
                let key = self.open(name, Kind::SortedSet, None)?;
                for place in key.table().ready(Kind::SortedSet).into_iter().take(*max) {
                    let row = key.table().rows.remove(&place).unwrap();
                    call.show(format!("{} -inf", row.id), &row.body.unwrap());
                }
                let due = key.schedule().into_iter().filter(|(_, score, _)| *score <= now);
                for (id, score, body) in due.take(max - call.lines.len()) {
                    key.members.remove(&id);
                    call.show(format!("{id} {score}"), &body);
                }
            }
            Op::DeleteKey(name) => call.say(self.keys.remove(name).is_some()),
            Op::Atomically(ops) => {
                let is_stale = self.rehearse_receipts(ops, call.real);
                assert!(!is_stale || call.real.is_err(), "a stale receipt was let through");
                call.real.as_ref().map_err(|reason| *reason)?;
                call.is_atomic = true;
                ops.iter().try_for_each(|op| self.step(op, call))?;
            }
            Op::Once { token, request, op } => {
                match self.replies.get(token).filter(|(.., until_ms)| *until_ms > self.now_ms) {
                    Some((first, reply, _)) if first == request => call.lines.push(reply.clone()),
                    Some(_) => return Err(Reason::IdempotencyMismatch),
                    None => {
                        self.step(op, call)?;
                        let reply = (*request, call.lines.join(","), self.now_ms + 300_000);
                        self.replies.insert(*token, reply);
                    }
                }
            }
            Op::Timers => {
                self.replies.retain(|_, (.., until_ms)| *until_ms > self.now_ms);
                self.expire_rows();
            }
            Op::Look => self.keys.keys().for_each(|name| self.look_at(name, call)),
            Op::Append(..)
            | Op::DeleteEntries(..)
            | Op::Trim(..)
            | Op::SetRetention(..)
            | Op::CreateGroup(..)
            | Op::Seek(..)
            | Op::DeleteGroup(..) => self.stream_step(op, call)?,
            _ => self.delivery_step(op, call)?,
        }
        self.keys.retain(|_, key| {
            key.kind == Kind::Stream
                || key.list.len()
                    + key.members.len()
                    + key.table().rows.len()
                    + key.table().dead.len()
                    > 0
        });
        Ok(())
    }

    fn look_at(&self, name: &Name, call: &mut Call) {
        let key = &self.keys[name];
        let Stream { entries, last_id, retention } = &key.stream;
        call.say((name, key.kind, key.list.len() + key.members.len() + entries.len()));
        if key.kind == Kind::Stream {
            call.say(Some((last_id, retention)));
        }
        for (body, _) in key.list_from(self.in_end(name).other()) {
            call.show("", &body);
        }
        key.schedule()
            .iter()
            .for_each(|(id, score, body)| call.show(format!("{id} {score}"), body));
        entries.iter().for_each(|(id, body)| call.show(id.to_text(), body));
        for (group, table) in &key.tables {
            let source = Source { key: name.clone(), group: group.clone() };
            let lag = entries.keys().filter(|id| **id > table.cursor).count();
            call.say((group, group.as_ref().map(|_| (table.cursor, lag)), self.policy(&source)));
            for row in table.rows.values() {
                let (holder, until_ms) = match row.phase {
                    Phase::Leased(_) => (
                        Some(&row.consumer).filter(|name| !name.is_empty()),
                        self.lease_end_ms(&source, row),
                    ),
                    Phase::Waiting(until_ms) => (None, Some(until_ms)),
                    Phase::Ready => (None, None),
                };
                call.say((&row.id, row.phase.state(), holder, row.attempts, until_ms));
            }
            for letter in table.dead.values() {
                let line = format!("dead {} #{} {}", letter.id, letter.attempts, letter.damaged);
                call.show(line, &letter.body);
            }
        }
    }
}
