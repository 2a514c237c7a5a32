//! The model's leases, retries, dead letters and sessions.

use std::collections::{BTreeMap, HashSet};

use super::{Body, Call, Model, Op, Outcome, Result};
use crate::{
    model::{Budget, Name, Position, Reason, Source},
    state::{Kind, MessageState, Nack, Number, Receipt, Receiver},
};

/// Rows and letters go by the place that the broker gave them, which also says which is older.
#[derive(Default)]
pub struct Table {
    pub cursor: Position,
    pub rows: BTreeMap<Position, Row>,
    pub dead: BTreeMap<Position, Letter>,
}

#[derive(Clone)]
pub struct Row {
    pub id: String,
    /// `None` while it stands for a stream's entry.
    pub body: Option<Body>,
    pub phase: Phase,
    pub attempts: u32,
    pub consumer: Name,
    delivered_ms: u64,
    receipt: Option<Receipt>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Leased(Option<Lease>),
    Waiting(u64),
    Ready,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Lease {
    length_ms: u64,
    until_ms: u64,
    session: Option<Number>,
}

pub struct Letter {
    pub id: String,
    pub body: Body,
    pub attempts: u32,
    pub damaged: bool,
}

pub struct Session {
    receiver: Receiver,
    window: usize,
    overruns: HashSet<Receipt>,
    deleted: bool,
}

/// A message that can be delivered.
enum Offer {
    Again(Position),
    Element(Body),
    Member(String, Body),
    Entry(Position),
}

impl Phase {
    pub fn state(self) -> MessageState {
        match self {
            Self::Leased(_) => MessageState::Leased,
            Self::Waiting(_) => MessageState::Waiting,
            Self::Ready => MessageState::Ready,
        }
    }
}

impl Row {
    fn new(id: String, body: Option<Body>, now_ms: u64) -> Self {
        let (phase, consumer) = (Phase::Waiting(0), Name::default());
        Self { id, body, phase, attempts: 0, consumer, delivered_ms: now_ms, receipt: None }
    }

    fn is_held_by(&self, consumer: &Name) -> bool {
        matches!(self.phase, Phase::Leased(_)) && self.consumer == *consumer
    }
}

impl Table {
    fn places(&self, wanted: impl Fn(&Row) -> bool) -> Vec<Position> {
        self.rows.iter().filter(|(_, row)| wanted(row)).map(|(place, _)| *place).collect()
    }

    /// Oldest first.
    pub fn ready(&self, kind: Kind) -> Vec<Position> {
        let mut places = self.places(|row| row.phase == Phase::Ready);
        places.sort_by_key(|place| if kind == Kind::SortedSet { place.seq } else { 0 });
        places
    }
}

/// The steps of one row.
impl Model {
    pub(super) fn exists(&mut self, source: &Source) -> Result<bool> {
        match (self.keys.get(&source.key), &source.group) {
            (Some(key), group) if (key.kind == Kind::Stream) != group.is_some() => {
                Err(Reason::WrongType)
            }
            (Some(key), group) if key.tables.contains_key(group) => Ok(true),
            (_, Some(_)) => Err(Reason::GroupNotFound),
            (_, None) => Ok(false),
        }
    }

    pub(super) fn table(&mut self, source: &Source) -> &mut Table {
        self.keys.get_mut(&source.key).unwrap().tables.get_mut(&source.group).unwrap()
    }

    fn row(&mut self, source: &Source, place: Position) -> &mut Row {
        self.table(source).rows.get_mut(&place).unwrap()
    }

    /// Every row, by source and place.
    fn rows(&self) -> impl DoubleEndedIterator<Item = (Source, Position, &Row)> {
        self.keys.iter().flat_map(|(name, key)| {
            key.tables.iter().flat_map(move |(group, table)| {
                let source = Source { key: name.clone(), group: group.clone() };
                table.rows.iter().map(move |(place, row)| (source.clone(), *place, row))
            })
        })
    }

    fn row_of(&self, receipt: Receipt) -> Option<(Source, Position)> {
        let mut rows = self.rows().filter(|(.., row)| row.receipt == Some(receipt));
        rows.next().map(|(source, place, _)| (source, place))
    }

    fn body(&mut self, source: &Source, place: Position) -> Option<Body> {
        let entry = self.keys[&source.key].stream.entries.get(&place).cloned();
        self.row(source, place).body.clone().or(entry)
    }

    /// Gives the row a phase, or with `None` ends it.
    fn set_phase(&mut self, source: &Source, place: Position, phase: Option<Phase>) {
        let (out_end, body) = (self.in_end(&source.key).other(), self.body(source, place));
        let key = self.keys.get_mut(&source.key).unwrap();
        key.list.retain(|(_, row)| *row != Some(place));
        if phase == Some(Phase::Ready) && key.kind == Kind::List {
            key.push(out_end, (body.clone().unwrap(), Some(place)));
        }
        match phase.filter(|phase| *phase != Phase::Ready || body.is_some()) {
            Some(phase) => self.row(source, place).phase = phase,
            None => drop(self.table(source).rows.remove(&place)),
        }
    }

    fn bury(&mut self, source: &Source, place: Position, damaged: bool) {
        if let Some(body) = self.body(source, place) {
            let Row { id, attempts, .. } = self.row(source, place).clone();
            self.table(source).dead.insert(place, Letter { id, body, attempts, damaged });
        }
        self.set_phase(source, place, None);
    }

    fn is_spent(&mut self, source: &Source, place: Position) -> bool {
        (1..=self.row(source, place).attempts).contains(&self.policy(source).max_attempts)
    }

    fn lease(&self, length_ms: u64, session: Option<Number>) -> Phase {
        Phase::Leased(Some(Lease { length_ms, until_ms: self.now_ms + length_ms, session }))
    }

    pub(super) fn lease_end_ms(&self, source: &Source, row: &Row) -> Option<u64> {
        let Phase::Leased(Some(lease)) = row.phase else { return None };
        let kept_ms =
            lease.session.filter(|session| self.sessions.contains_key(session)).map(|_| {
                (self.now_ms + lease.length_ms)
                    .min(row.delivered_ms + self.policy(source).max_lease_ms)
            });
        Some(lease.until_ms.max(self.started_ms + lease.length_ms)).max(kept_ms)
    }

    fn write_down_lease(&mut self, source: &Source, place: Position) {
        let row = self.row(source, place).clone();
        if let (Phase::Leased(Some(lease)), Some(until_ms)) =
            (row.phase, self.lease_end_ms(source, &row))
        {
            self.row(source, place).phase = Phase::Leased(Some(Lease { until_ms, ..lease }));
        }
    }

    fn give_back(&mut self, source: &Source, place: Position, nack: Nack, call: &Call) {
        let (policy, is_spent) = (self.policy(source), self.is_spent(source, place));
        let row = self.row(source, place);
        row.receipt = None;
        let doubled_ms = policy.backoff_ms << row.attempts.saturating_sub(1).min(30);
        let backoff_ms = doubled_ms.min(policy.max_backoff_ms);
        let delay_ms = match nack {
            Nack::Release => {
                row.attempts = row.attempts.saturating_sub(1);
                0
            }
            Nack::Dead | Nack::Damaged => return self.bury(source, place, nack == Nack::Damaged),
            _ if is_spent => return self.bury(source, place, false),
            Nack::DelayMs(delay_ms) => delay_ms,
            Nack::Backoff if backoff_ms == 0 => 0,
            Nack::Backoff => {
                let rows =
                    call.twin.peek(|txn| txn.pending(source, None, place.only(), Budget::count(1)));
                let until_ms = rows.ok().and_then(|(rows, _)| rows.first()?.until_ms);
                let taken_ms = until_ms.map_or(backoff_ms, |until_ms| until_ms - self.now_ms - 1);
                assert!(
                    taken_ms.abs_diff(backoff_ms) <= backoff_ms / 5,
                    "{taken_ms} ms of backoff"
                );
                taken_ms
            }
        };
        let phase =
            if delay_ms == 0 { Phase::Ready } else { Phase::Waiting(self.after_ms(delay_ms)) };
        self.set_phase(source, place, Some(phase));
    }

    pub(super) fn expire_rows(&mut self) {
        let rows: Vec<_> =
            self.rows().rev().map(|(source, at, row)| (source, at, row.clone())).collect();
        for (source, place, row) in rows {
            match row.phase {
                Phase::Waiting(until_ms) if until_ms <= self.now_ms => {}
                Phase::Leased(Some(lease)) if lease.until_ms <= self.now_ms => {
                    if self.lease_end_ms(&source, &row) > Some(self.now_ms) {
                        self.write_down_lease(&source, place);
                        continue;
                    }
                    if let Some(session) = lease.session.and_then(|it| self.sessions.get_mut(&it)) {
                        session.overruns.extend(row.receipt);
                    }
                    if self.is_spent(&source, place) {
                        self.bury(&source, place, false);
                        continue;
                    }
                }
                _ => continue,
            }
            self.set_phase(&source, place, Some(Phase::Ready));
        }
    }

    fn deliver(
        &mut self,
        source: &Source,
        offer: Offer,
        consumer: &Name,
        phase: Phase,
        call: &mut Call,
    ) {
        let (receipt, now_ms) = (call.receipt(), self.now_ms);
        assert!(self.issued.insert(receipt.to_text()), "a receipt came twice");
        let (out_end, new_place) = (self.in_end(&source.key).other(), receipt.position());
        let key = self.keys.get_mut(&source.key).unwrap();
        let (place, new) = match offer {
            Offer::Again(place) => (place, None),
            Offer::Element(body) => {
                key.pop(out_end);
                assert!(self.issued.insert(new_place.seq.to_string()), "an id came twice");
                (new_place, Some((new_place.seq.to_string(), Some(body))))
            }
            Offer::Member(id, body) => {
                key.members.remove(&id);
                (new_place, Some((id, Some(body))))
            }
            Offer::Entry(id) => (id, Some((id.to_text(), None))),
        };
        self.table(source).rows.extend(new.map(|(id, body)| (place, Row::new(id, body, now_ms))));
        self.set_phase(source, place, Some(phase));
        let row = self.row(source, place);
        (row.attempts, row.receipt) = (row.attempts + 1, Some(receipt));
        (row.consumer, row.delivered_ms) = (consumer.clone(), now_ms);
        let line = format!("{} #{}", row.id, row.attempts);
        call.show(line, &self.body(source, place).unwrap());
    }
}

/// The calls.
impl Model {
    fn offers(&self, source: &Source) -> Vec<Offer> {
        let key = &self.keys[&source.key];
        let table = &key.tables[&source.group];
        if key.kind == Kind::List {
            let items = key.list_from(self.in_end(&source.key).other()).into_iter();
            return items
                .map(|(body, row)| row.map_or(Offer::Element(body), Offer::Again))
                .collect();
        }
        let due = key.schedule().into_iter().filter(|(_, score, _)| *score <= self.now_ms as f64);
        let unread = key
            .stream
            .entries
            .keys()
            .filter(|id| **id > table.cursor && !table.rows.contains_key(id));
        (table.ready(key.kind).into_iter().map(Offer::Again))
            .chain(due.map(|(id, _, body)| Offer::Member(id, body)))
            .chain(unread.copied().map(Offer::Entry))
            .collect()
    }

    fn receive(&mut self, receiver: &Receiver, mut max: usize, call: &mut Call) -> Result {
        let mut sources = Vec::new();
        for source in &receiver.sources {
            sources.extend(self.exists(source)?.then_some(source));
        }
        if let Some(session) = receiver.session.and_then(|session| self.sessions.get(&session)) {
            if session.deleted {
                return Err(Reason::ConsumerDeleted);
            }
            let held = self.rows().filter(|(source, _, row)| {
                sources.contains(&source) && row.is_held_by(&receiver.consumer)
            });
            max = max.min(session.window.saturating_sub(held.count() + session.overruns.len()));
        }
        for source in sources {
            let policy = self.policy(source);
            let phase = self.lease(receiver.lease_ms.unwrap_or(policy.lease_ms), receiver.session);
            for offer in self.offers(source).into_iter().take(max) {
                let table = self.table(source);
                let is_retry =
                    matches!(offer, Offer::Again(place) if table.rows[&place].attempts > 0);
                let pending = table.places(|row| row.phase != Phase::Ready).len() as u64;
                if !is_retry && pending >= policy.max_pending {
                    break;
                }
                self.deliver(source, offer, &receiver.consumer, phase, call);
            }
            if !call.lines.is_empty() {
                self.pass_entries_under_way(source);
                break;
            }
        }
        Ok(())
    }

    /// The cursor moves past the entries just delivered, and any that were under way already.
    fn pass_entries_under_way(&mut self, source: &Source) {
        let key = self.keys.get_mut(&source.key).unwrap();
        let table = key.tables.get_mut(&source.group).unwrap();
        let unread = key.stream.entries.keys().filter(|id| **id > table.cursor);
        let last = unread.take_while(|id| table.rows.contains_key(id)).last();
        table.cursor = *last.unwrap_or(&table.cursor);
    }

    /// The places that `ids` name, or all.
    fn named<'a>(
        &self,
        source: &Source,
        ids: &[String],
        all: impl Iterator<Item = (&'a Position, &'a String)>,
    ) -> Result<Vec<Position>> {
        let canonical = ids.iter().map(|id| match self.keys[&source.key].kind {
            Kind::List => id.parse::<u64>().ok().map(|number| number.to_string()),
            Kind::SortedSet => Some(id.clone()),
            Kind::Stream => Position::parse(id, 0).map(Position::to_text),
        });
        let ids = canonical.collect::<Option<Vec<_>>>().ok_or(Reason::InvalidArgument)?;
        Ok(all
            .filter(|(_, id)| ids.is_empty() || ids.contains(id))
            .map(|(place, _)| *place)
            .collect())
    }

    fn letters(&mut self, source: &Source, ids: &[String]) -> Result<Vec<Position>> {
        if !self.exists(source)? {
            return Ok(Vec::new());
        }
        let dead = &self.keys[&source.key].tables[&source.group].dead;
        self.named(source, ids, dead.iter().map(|(place, letter)| (place, &letter.id)))
    }

    fn forget_overrun(&mut self, receipt: &Receipt) {
        self.sessions.values_mut().for_each(|session| session.overruns.retain(|it| it != receipt));
    }

    /// Whether a transaction has a receipt that is stale, or that it would itself have used up.
    pub(super) fn rehearse_receipts(&mut self, ops: &[Op], real: &Outcome) -> bool {
        let mut used = HashSet::<Receipt>::new();
        for op in ops {
            if let Op::Cancel(key, ids) = op {
                let rows =
                    self.rows().filter(|(it, _, row)| it.key == *key && ids.contains(&row.id));
                used.extend(rows.filter_map(|(.., row)| row.receipt));
            }
            let (Op::Ack(receipts) | Op::Nack(receipts, _) | Op::Extend(receipts, _)) = op else {
                continue;
            };
            for receipt in receipts {
                if self.row_of(*receipt).is_none() || used.contains(receipt) {
                    if matches!(real, Err(Reason::StaleReceipt)) {
                        self.forget_overrun(receipt);
                    }
                    return true;
                }
                used.extend((!matches!(op, Op::Extend(..))).then_some(receipt));
            }
        }
        assert!(!matches!(real, Err(Reason::StaleReceipt)), "no receipt was stale");
        false
    }

    pub(super) fn delivery_step(&mut self, op: &Op, call: &mut Call) -> Result {
        match op {
            Op::Receive(receiver, max) => self.receive(receiver, *max, call)?,
            Op::Claim { receiver, ids, min_idle_ms, max } => {
                let source = &receiver.sources[0];
                if !self.exists(source)? {
                    return Ok(());
                }
                let rows = self.keys[&source.key].tables[&source.group].rows.iter();
                let idle = rows.filter(|(_, row)| {
                    self.now_ms.saturating_sub(row.delivered_ms) >= *min_idle_ms
                        && (!ids.is_empty() || matches!(row.phase, Phase::Leased(_)))
                });
                let phase =
                    self.lease(receiver.lease_ms.unwrap_or(self.policy(source).lease_ms), None);
                for place in self
                    .named(source, ids, idle.map(|(at, row)| (at, &row.id)))?
                    .into_iter()
                    .take(*max)
                {
                    match self.body(source, place) {
                        Some(_) => self.deliver(
                            source,
                            Offer::Again(place),
                            &receiver.consumer,
                            phase,
                            call,
                        ),
                        None => self.set_phase(source, place, None),
                    }
                }
            }
            Op::Ack(receipts) | Op::Nack(receipts, _) | Op::Extend(receipts, _) => {
                let mut stale = Vec::new();
                for (which, receipt) in receipts.iter().enumerate().rev() {
                    if !matches!(op, Op::Extend(..)) {
                        self.forget_overrun(receipt);
                    }
                    match (self.row_of(*receipt), op) {
                        (None, _) => stale.insert(0, which),
                        (Some((source, place)), Op::Nack(_, nack)) => {
                            self.give_back(&source, place, *nack, call)
                        }
                        (Some((source, place)), Op::Extend(_, length_ms)) => {
                            let (old_ms, session) = match self.row(&source, place).phase {
                                Phase::Leased(Some(old)) => (old.length_ms, old.session),
                                _ => (self.policy(&source).lease_ms, None),
                            };
                            // One that had run out may have outlived its consumer.
                            let (rows, _) = call
                                .twin
                                .peek(|txn| {
                                    txn.pending(&source, None, place.only(), Budget::count(1))
                                })
                                .unwrap_or_default();
                            let row = self.row(&source, place);
                            if row.phase == Phase::Ready
                                && rows.first().is_some_and(|it| {
                                    it.state == MessageState::Leased && it.consumer.is_none()
                                })
                            {
                                row.consumer = Name::default();
                            }
                            let phase = self.lease(length_ms.unwrap_or(old_ms), session);
                            self.set_phase(&source, place, Some(phase));
                        }
                        (Some((source, place)), _) => self.set_phase(&source, place, None),
                    }
                }
                call.say(stale);
            }
            Op::DeleteConsumer(source, name) => {
                let held = match self.exists(source)? {
                    true => self.table(source).places(|row| row.is_held_by(name)),
                    false => Vec::new(),
                };
                held.iter()
                    .rev()
                    .for_each(|place| self.give_back(source, *place, Nack::Release, call));
                for Session { receiver, deleted, .. } in self.sessions.values_mut() {
                    *deleted |= receiver.consumer == *name && receiver.sources.contains(source);
                }
                call.say(held.len());
            }
            Op::SetPolicy(source, policy) => {
                if self.exists(source) == Err(Reason::WrongType) {
                    return Err(Reason::WrongType);
                }
                self.policies.remove(source);
                self.policies.extend(policy.map(|policy| (source.clone(), policy)));
            }
            Op::Redrive(source, ids) => {
                let mut places = self.letters(source, ids)?;
                places.retain(|place| !self.table(source).dead[place].damaged);
                // Of all, it does a slice of the newest.
                let count =
                    if ids.is_empty() { call.taken().parse().unwrap() } else { places.len() };
                for place in (0..count).map(|_| places.pop().expect("too many were redriven")) {
                    let Letter { id, body, .. } = self.table(source).dead.remove(&place).unwrap();
                    let row = Row::new(id, Some(body), self.now_ms);
                    self.table(source).rows.insert(place, row);
                    self.set_phase(source, place, Some(Phase::Ready));
                }
                call.say(count);
            }
            Op::Purge(source, ids) => {
                let places = self.letters(source, ids)?;
                places.iter().for_each(|place| drop(self.table(source).dead.remove(place)));
                call.say(places.len());
            }
            Op::BuryPopped(name, member, body) => {
                self.open(name, if member.is_some() { Kind::SortedSet } else { Kind::List }, None)?;
                let source = Source::key(name);
                let letters = call
                    .twin
                    .peek(|txn| txn.list_dead(&source, Position::ALL, Budget::count(usize::MAX)));
                let places = letters.unwrap().0.into_iter().map(|letter| letter.position);
                let place = places.max_by_key(|place| place.seq).expect("no letter was made");
                let id = member.as_ref().map_or(place.seq.to_string(), Name::to_text);
                let letter = Letter { id, body: body.clone(), attempts: 1, damaged: true };
                self.table(&source).dead.insert(place, letter);
            }
            Op::OpenSession(receiver, window) => {
                receiver.sources.iter().try_for_each(|source| self.exists(source).map(drop))?;
                let (receiver, window) = (receiver.clone(), *window);
                let session =
                    Session { receiver, window, overruns: HashSet::new(), deleted: false };
                assert!(self.issued.insert(call.taken()), "a session's number came twice");
                self.sessions.insert(call.taken().parse().unwrap(), session);
                call.lines.push(call.taken());
            }
            Op::CloseSession(session) => {
                let its = self.rows().filter(|(.., row)| {
                    matches!(row.phase, Phase::Leased(Some(lease)) if lease.session == Some(*session))
                });
                let its: Vec<_> = its.map(|(source, place, _)| (source, place)).collect();
                if self.sessions.contains_key(session) {
                    its.iter().for_each(|(source, place)| self.write_down_lease(source, *place));
                }
                self.sessions.remove(session);
            }
            other => unreachable!("{other:?}"),
        }
        Ok(())
    }
}
