//! Reading as a member of a group, the Redis way.
//!
//! Until the group has a policy, what is read is held with no lease, and only new entries are handed
//! out. With a policy, it is leased, and entries that are ready again come first.

use crate::{
    model::{Budget, End, Limits, Location, Name, Position, Result, Right, Source},
    state::{
        DAMAGED, Effect, Need, Number, Txn,
        delivery::{Offer, Origin},
        effect::{Patch, SequenceId::Messages},
        fact::{Fact, Lease, Phase, Row, Status},
    },
    storage::Reserve,
};

#[derive(Clone, Debug)]
pub struct GroupRead {
    pub group: Name,
    pub consumer: Name,
    /// Each key, with an id to read again what the consumer holds after it, or none for new entries.
    pub streams: Vec<(Name, Option<Position>)>,
    /// For each stream.
    pub budget: Budget,
    /// Whether new entries are finished as soon as they are read.
    pub no_ack: bool,
    /// Takes over pending entries that have been idle this long, before any new ones.
    pub claim_idle_ms: Option<u64>,
}

/// An entry on its way to a consumer.
#[derive(Clone, Copy, Debug)]
pub struct Handed {
    pub id: Position,
    /// Absent if it was deleted while pending.
    pub payload: Option<Location>,
    /// As they were before this delivery.
    pub idle_ms: u64,
    pub attempts: u32,
}

impl Handed {
    /// One that has not been delivered before.
    pub fn new(id: Position, payload: Location) -> Self {
        Self { id, payload: Some(payload), idle_ms: 0, attempts: 0 }
    }
}

/// Whom entries are given to.
pub(super) struct Holder {
    pub consumer: Number,
    pub lease: Option<Lease>,
    pub delivered_ms: u64,
    /// Redis clients get no receipts, so tokens only keep the order of deliveries made together.
    pub next_token: Number,
}

impl Txn<'_> {
    /// Whether the group exists, once the caller is known to have `right` on its stream.
    pub fn has_group(&self, key: &[u8], group: &[u8], right: Right) -> Result<bool> {
        let (stream, _) = self.stream(key, right)?;
        Ok(stream.is_some_and(|stream| self.facts().group(stream, group).is_some()))
    }

    pub(super) fn consumed_group(&self, key: &[u8], group: &[u8]) -> Result<Origin> {
        let number = self.group(key, group, Right::Consume)?.number;
        Ok(self.origin_of(number).expect("a group has a stream"))
    }

    pub(super) fn has_policy(&self, origin: &Origin) -> bool {
        self.facts().policy(&origin.source.key, &origin.source.group).is_some()
    }

    /// Notes the consumer, and prepares to give it `count` entries.
    pub(super) fn holder(&mut self, origin: &Origin, consumer: &[u8], count: usize) -> Holder {
        let lease = self.has_policy(origin).then(|| self.new_lease(origin.policy.lease_ms, None));
        Holder {
            consumer: self.note_consumer(origin, consumer, lease.is_some(), count > 0),
            lease,
            delivered_ms: self.now_ms,
            next_token: if count > 0 { self.draw(count) } else { 0 },
        }
    }

    /// Makes the entry pending with `holder`, whoever had it.
    pub(super) fn hold(
        &mut self,
        origin: &Origin,
        holder: &mut Holder,
        (id, size): (Position, u32),
        attempts: u32,
    ) {
        let Holder { consumer, lease, delivered_ms, next_token: token } = *holder;
        holder.next_token += 1;
        let status =
            Status { phase: Phase::Leased(lease), attempts, consumer, delivered_ms, token };
        match self.facts().row(origin.table, id).cloned() {
            Some(row) => self.set_status(origin, &row, status),
            None => {
                let row = Row { table: origin.table, position: id, member: None, size, status };
                self.emit(Effect::Put(Fact::Row(row)));
            }
        }
    }

    /// Gives `holder` each of `entries` that still exists, as a further attempt.
    fn hold_all(&mut self, origin: &Origin, mut holder: Holder, entries: &[Handed]) {
        for Handed { id, payload, attempts, .. } in entries {
            if let Some(payload) = payload {
                self.hold(origin, &mut holder, (*id, payload.len), attempts.saturating_add(1));
            }
        }
    }

    pub(super) fn handed(&self, row: &Row, payload: Option<Location>) -> Handed {
        let idle_ms = self.now_ms.saturating_sub(row.status.delivered_ms);
        Handed { id: row.position, payload, idle_ms, attempts: row.status.attempts }
    }

    /// Returns the entries of each stream. If the disk fills midway, it returns those it has taken.
    pub fn read_group(&mut self, read: &GroupRead) -> Result<Vec<Vec<Handed>>> {
        Limits::check_name("consumer", &read.consumer)?;
        let origins = read.streams.iter().map(|(key, _)| self.consumed_group(key, &read.group));
        let origins = origins.collect::<Result<Vec<_>>>()?;
        let mut batches = vec![Vec::new(); origins.len()];
        let mut streams = origins.iter().zip(&read.streams).zip(&mut batches);
        let outcome = streams.try_for_each(|((origin, (_, after)), batch)| {
            if let Some(after) = after {
                return self.read_held(origin, read, *after).map(|held| *batch = held);
            }
            let mut budget = read.budget;
            if let Some(idle_ms) = read.claim_idle_ms {
                *batch = self.read_idle(origin, read, idle_ms, &mut budget)?;
            }
            self.read_new(origin, read, budget).map(|new| batch.extend(new))
        });
        if let delivered @ 1.. = batches.iter().map(Vec::len).sum::<usize>() {
            self.state.traffic.delivered += delivered as u64;
            return Ok(batches);
        }
        outcome?;
        if read.streams.iter().all(|(_, after)| after.is_none()) {
            origins.iter().for_each(|origin| self.want_entries(origin, read));
        }
        Ok(batches)
    }

    fn want_entries(&mut self, origin: &Origin, read: &GroupRead) {
        let Some(idle_ms) = read.claim_idle_ms else {
            return self.want_from(origin, Need::Unread(read.group.clone()), None);
        };
        let rows = self.facts().rows_by_age(origin.table);
        let mut times_ms = rows.map(|row| row.status.delivered_ms.saturating_add(idle_ms));
        let at_ms = times_ms.find(|at_ms| *at_ms > self.now_ms);
        drop(times_ms);
        self.want_from(origin, Need::Own, at_ms);
    }

    fn read_held(
        &mut self,
        origin: &Origin,
        read: &GroupRead,
        after: Position,
    ) -> Result<Vec<Handed>> {
        let facts = self.facts();
        let consumer = facts.consumer(origin.table, &read.consumer);
        let rows = consumer.map(|known| facts.held_rows(origin.table, known.number, after.above()));
        let (rows, mut budget) = (rows.into_iter().flatten(), read.budget);
        let rows: Vec<_> =
            rows.take_while(|row| budget.admit(row.reply_bytes())).cloned().collect();
        let with_payload = |row| {
            let payload = self.message_of(origin, row).map(|(_, payload)| payload);
            self.handed(row, payload)
        };
        let held: Vec<_> = rows.iter().map(with_payload).collect();
        self.claim(Reserve::Consumer, held.len(), 0)?;
        // Reading again does not count as being given something.
        let holder = self.holder(origin, &read.consumer, 0);
        let next_token = if held.is_empty() { 0 } else { self.draw(held.len()) };
        self.hold_all(origin, Holder { next_token, ..holder }, &held);
        Ok(held)
    }

    fn read_idle(
        &mut self,
        origin: &Origin,
        read: &GroupRead,
        idle_ms: u64,
        budget: &mut Budget,
    ) -> Result<Vec<Handed>> {
        self.state.store.facts.index_by_age(origin.table);
        let (now_ms, store) = (self.now_ms, &mut self.state.store);
        let (facts, sequences) = (&store.facts, &mut store.sequences);
        let rows = facts.rows_by_age(origin.table).take_while(|row| row.is_idle(idle_ms, now_ms));
        let mut entry = |id| Some(sequences.get(Messages(origin.key), id)?.payload);
        let found = rows.filter_map(|row| {
            Some((row.clone(), facts.row_payload(row).or_else(|| entry(row.position))?))
        });
        let found: Vec<_> = found.take_while(|(row, _)| budget.admit(row.reply_bytes())).collect();
        let idle: Vec<_> =
            found.iter().map(|(row, payload)| self.handed(row, Some(*payload))).collect();
        if !idle.is_empty() {
            self.claim(Reserve::Consumer, idle.len(), 0)?;
            let holder = self.holder(origin, &read.consumer, idle.len());
            self.hold_all(origin, holder, &idle);
        }
        Ok(idle)
    }

    fn read_new(
        &mut self,
        origin: &Origin,
        read: &GroupRead,
        mut budget: Budget,
    ) -> Result<Vec<Handed>> {
        let mut new = Vec::new();
        let passed;
        let cursor = self.cursor(origin.table);
        if self.has_policy(origin) {
            let offers = self.offers(origin, budget);
            passed = offers.passed.map(|(_, last)| last);
            new.extend(offers.offers.into_iter().filter_map(|offer| match offer {
                Offer::Again(row, payload) => Some(self.handed(&row, Some(payload))),
                Offer::Entry(id, payload) => Some(Handed::new(id, payload)),
                Offer::Member(_) => None,
            }));
        } else {
            self.sequences().scan(Messages(origin.key), cursor.after.above(), End::Left, |entry| {
                let admitted = budget.admit(entry.payload.len as usize);
                new.extend(admitted.then(|| Handed::new(entry.position, entry.payload)));
                admitted
            });
            passed = new.last().map(|entry| entry.id);
        }
        // A waiter that finds nothing must emit nothing, or it would wake itself.
        if new.is_empty() && self.woken {
            return Ok(new);
        }
        self.claim(Reserve::Consumer, new.len(), 0)?;
        let holder = self.holder(origin, &read.consumer, if read.no_ack { 0 } else { new.len() });
        if !read.no_ack {
            self.hold_all(origin, holder, &new);
        } else if holder.lease.is_some() {
            new.iter().for_each(|entry| self.delete_row(origin.table, entry.id));
        }
        if let Some(last) = passed {
            let mut ids = Vec::with_capacity(new.len());
            let span = *cursor.after.above().start()..=last;
            self.sequences().scan(Messages(origin.key), span, End::Left, |entry| {
                ids.push(entry.position);
                true
            });
            let cursor = self.stream_view_of(origin.key).advance(cursor, ids.into_iter());
            self.emit(Effect::Patch(Patch::Cursor(origin.table, cursor)));
        }
        Ok(new)
    }

    /// Finishes pending entries, whoever holds them. Returns how many there were.
    pub fn ack_ids(&mut self, key: &[u8], group: &[u8], ids: &[Position]) -> Result<usize> {
        let table = self.group(key, group, Right::Consume)?.number;
        self.claim(Reserve::Consumer, ids.len(), 0)?;
        let before = self.facts().table(table).rows();
        ids.iter().for_each(|id| self.delete_row(table, *id));
        let acked = before - self.facts().table(table).rows();
        self.state.traffic.acked += acked as u64;
        Ok(acked)
    }

    /// Returns whether the consumer is new.
    pub fn create_consumer(&mut self, key: &[u8], group: &[u8], name: &[u8]) -> Result<bool> {
        let origin = self.consumed_group(key, group)?;
        Limits::check_name("consumer", name)?;
        let is_new = self.facts().consumer(origin.table, name).is_none();
        if is_new {
            self.claim(Reserve::Consumer, 0, name.len())?;
            self.holder(&origin, name, 0);
        }
        Ok(is_new)
    }

    /// Like [`Txn::delete_consumer`], but what it held with no lease is dropped, not released.
    pub fn drop_consumer(&mut self, key: &[u8], group: &[u8], name: &[u8]) -> Result<u64> {
        let (origin, facts) = (self.consumed_group(key, group)?, self.facts());
        let Some(consumer) = facts.consumer(origin.table, name) else { return Ok(0) };
        let held = facts.held_rows(origin.table, consumer.number, Position::ALL);
        let unleased = held.filter(|row| row.is_held_without_lease()).map(|row| row.position);
        let unleased: Vec<_> = unleased.collect();
        let held = self.delete_consumer(&origin.source, name)?;
        unleased.into_iter().for_each(|id| self.delete_row(origin.table, id));
        Ok(held)
    }

    /// Puts an entry that was handed out, and then found damaged, among the group's dead letters.
    pub fn bury_handed(&mut self, source: &Source, id: Position) -> Result<()> {
        let Some(origin) = self.origin(source, Right::Consume)? else { return Ok(()) };
        self.claim(Reserve::Consumer, 3, 0)?;
        // One that was read with no ack has no row.
        if self.facts().row(origin.table, id).is_none() {
            self.hold(&origin, &mut Holder::nobody(0), (id, 0), 1);
        }
        let row = self.facts().row(origin.table, id).cloned().expect("it is pending");
        self.bury(&origin, &row, DAMAGED, true);
        Ok(())
    }
}

impl Holder {
    /// What nobody holds is older than all else, and stays pending until it is claimed.
    pub fn nobody(next_token: Number) -> Self {
        Self { consumer: 0, lease: None, delivered_ms: 0, next_token }
    }
}

impl Row {
    pub(super) fn is_idle(&self, idle_ms: u64, now_ms: u64) -> bool {
        self.status.consumer == 0 || now_ms.saturating_sub(self.status.delivered_ms) >= idle_ms
    }
}
