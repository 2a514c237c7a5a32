//! Handing messages out.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{MessageId, Origin, Receipt};
use crate::{
    model::{Budget, End, Limits, Location, Name, Position, Result, Right, Source},
    state::{
        Delayed, Effect, Kind, Need, Number, Store, Txn,
        effect::{Address, Holder, Patch, SequenceId::Messages},
        fact::{Cursor, Fact, FactId, Lease, Phase, Row, Status},
        store::id_of,
    },
    storage::Reserve,
};

/// Who is asking, and from where.
#[derive(Clone, Debug)]
pub struct Receiver {
    /// In priority order.
    pub sources: Vec<Source>,
    pub consumer: Name,
    /// Default: the policy's.
    pub lease_ms: Option<u64>,
    /// Bounds what it holds and keeps its leases alive. See [`Txn::open_session`].
    pub session: Option<Number>,
}

#[derive(Clone, Debug, Default)]
pub struct Received {
    /// Which of the sources they are all from.
    pub source: usize,
    pub lease_ms: u64,
    pub deliveries: Vec<Delivery>,
}

#[derive(Clone, Debug)]
pub struct Delivery {
    pub receipt: Receipt,
    pub id: MessageId,
    pub attempt: u32,
    pub payload: Location,
}

/// A message that can be delivered.
pub(in crate::state) enum Offer {
    Again(Row, Location),
    /// Of a list or a stream.
    Entry(Position, Location),
    Member(Delayed),
}

/// What [`Txn::offers`] found.
#[derive(Default)]
pub(in crate::state) struct Offers {
    pub offers: Vec<Offer>,
    /// How many entries a group's cursor passes, and the last of them.
    pub passed: Option<(u64, Position)>,
}

/// The budget, and the policy's bound on first deliveries.
struct Room {
    budget: Budget,
    first_deliveries: u64,
}

impl Room {
    fn admit(&mut self, attempts: u32, bytes: usize) -> bool {
        let admitted = (attempts > 0 || self.first_deliveries > 0) && self.budget.admit(bytes);
        self.first_deliveries = self.first_deliveries.saturating_sub(admitted.into());
        admitted
    }
}

impl Txn<'_> {
    /// Leases messages from the first source that has any.
    pub fn receive(&mut self, receiver: &Receiver, budget: Budget) -> Result<Received> {
        Limits::check_name("consumer", &receiver.consumer)?;
        let origins = receiver.sources.iter().map(|source| self.origin(source, Right::Consume));
        let origins = origins.collect::<Result<Vec<_>>>()?;
        let Some(budget) = self.within_window(receiver, &origins, budget)? else {
            self.want_window(receiver, &origins);
            return Ok(Received::default());
        };

        for (source, origin) in origins.iter().enumerate() {
            let Some(origin) = origin else { continue };
            let offers = self.offers(origin, budget);
            if !offers.offers.is_empty() {
                let lease_ms = receiver.lease_ms.unwrap_or(origin.policy.lease_ms);
                let lease = self.new_lease(lease_ms, receiver.session);
                let deliveries = self.deliver(origin, offers, &receiver.consumer, Some(lease))?;
                return Ok(Received { source, lease_ms, deliveries });
            }
        }
        for (source, origin) in receiver.sources.iter().zip(origins) {
            let need = Need::Delivery(source.group.clone());
            match origin {
                Some(origin) => self.want_from(&origin, need, self.next_due_ms(origin.key)),
                None => self.want(&source.key, need, None),
            }
        }
        self.want_session(receiver);
        Ok(Received::default())
    }

    pub(in crate::state) fn new_lease(&self, length_ms: u64, session: Option<Number>) -> Lease {
        Lease { length_ms, until_ms: self.now_ms + length_ms, session: session.unwrap_or(0) }
    }

    /// What `origin` would deliver next: messages that are ready again, then new ones.
    pub(in crate::state) fn offers(&mut self, origin: &Origin, budget: Budget) -> Offers {
        let table = self.facts().table(origin.table);
        let pending = (table.leased() + table.waiting()) as u64;
        let mut room =
            Room { budget, first_deliveries: origin.policy.max_pending.saturating_sub(pending) };
        let mut found = Offers::default();
        if origin.kind != Kind::List {
            let ready = self.facts().ready_rows(origin.table, Position::ALL);
            let ready: Vec<_> = ready
                .take_while(|row| room.admit(row.status.attempts, row.reply_bytes()))
                .cloned()
                .collect();
            for row in ready {
                found.offers.extend(
                    self.message_of(origin, &row).map(|(_, payload)| Offer::Again(row, payload)),
                );
            }
        }
        match origin.kind {
            Kind::List => self.offer_from_list(origin, &mut room, &mut found),
            Kind::Stream => self.offer_from_stream(origin, &mut room, &mut found),
            Kind::SortedSet => {
                let due = self
                    .due_count(origin.key)
                    .min(room.first_deliveries.try_into().unwrap_or(usize::MAX));
                found.offers.extend(
                    self.delayed(origin.key, 0..due, &mut room.budget)
                        .into_iter()
                        .map(Offer::Member),
                );
            }
        }
        found
    }

    /// A list's ready rows stand among its messages, wherever they returned to.
    fn offer_from_list(&mut self, origin: &Origin, room: &mut Room, found: &mut Offers) {
        let out_end = self.in_end(origin.key).other();
        let Store { facts, sequences } = &mut self.state.store;
        let any_ready = facts.table(origin.table).ready() > 0;
        sequences.scan(Messages(origin.key), Position::ALL, out_end, |entry| {
            let row = any_ready
                .then(|| facts.ready_rows(origin.table, entry.position.only()).next())
                .flatten();
            let admitted =
                room.admit(row.map_or(0, |row| row.status.attempts), entry.payload.len as usize);
            found.offers.extend(admitted.then(|| match row {
                Some(row) => Offer::Again(row.clone(), entry.payload),
                None => Offer::Entry(entry.position, entry.payload),
            }));
            admitted
        });
    }

    /// After a seek back, the cursor passes over entries that are already under way.
    fn offer_from_stream(&mut self, origin: &Origin, room: &mut Room, found: &mut Offers) {
        let unread = self.cursor(origin.table).after.above();
        let Store { facts, sequences } = &mut self.state.store;
        let any_under_way = facts.rows(origin.table, unread.clone()).next().is_some();
        sequences.scan(Messages(origin.key), unread, End::Left, |entry| {
            if !any_under_way || facts.row(origin.table, entry.position).is_none() {
                if !room.admit(0, entry.payload.len as usize) {
                    return false;
                }
                found.offers.push(Offer::Entry(entry.position, entry.payload));
            }
            found.passed = Some((found.passed.map_or(1, |(count, _)| count + 1), entry.position));
            true
        });
    }

    /// Leases `offers` to `consumer`, each as a new attempt.
    pub(in crate::state) fn deliver(
        &mut self,
        origin: &Origin,
        Offers { offers, passed }: Offers,
        consumer: &[u8],
        lease: Option<Lease>,
    ) -> Result<Vec<Delivery>> {
        let names = offers
            .iter()
            .map(|offer| if let Offer::Member(due) = offer { 3 * due.member.len() } else { 0 });
        self.claim(Reserve::Consumer, offers.len(), names.sum())?;
        let consumer = self.note_consumer(origin, consumer, lease.is_some(), true);
        let first_number = self.draw(offers.len());
        self.state.traffic.delivered += offers.len() as u64;
        let mut left_list: Option<(Position, Position)> = None;
        let mut deliveries = Vec::with_capacity(offers.len());

        for (number, offer) in (first_number..).zip(offers) {
            // Mixing in the time keeps a receipt from a data directory that has since been
            // replaced, or restored from a backup, from working on another delivery.
            let token = xxh3_64_with_seed(&number.to_le_bytes(), self.now_ms) | 1;
            let status = Status {
                phase: Phase::Leased(lease),
                attempts: 1,
                consumer,
                delivered_ms: self.now_ms,
                token,
            };
            let row = |position, member, size| {
                Fact::Row(Row { table: origin.table, position, member, size, status })
            };
            let (position, member, attempt, payload) = match offer {
                Offer::Again(row, payload) => {
                    let attempts = row.status.attempts.saturating_add(1);
                    self.set_status(origin, &row, Status { attempts, ..status });
                    (row.position, row.member, attempts, payload)
                }
                Offer::Entry(id, payload) if origin.kind == Kind::Stream => {
                    self.emit(Effect::Put(row(id, None, payload.len)));
                    (id, None, 1, payload)
                }
                Offer::Entry(at, payload) => {
                    let position = Position::new(0, number);
                    let (from, to) = (
                        Address::Entry(Messages(origin.key), at),
                        Holder::Fact(row(position, None, payload.len)),
                    );
                    self.emit(Effect::Move { from, to, keep: true });
                    left_list =
                        Some(left_list.map_or((at, at), |(low, high)| (low.min(at), high.max(at))));
                    (position, None, 1, payload)
                }
                Offer::Member(Delayed { member, payload, .. }) => {
                    let position = Position {
                        seq: number,
                        ..*MessageId::span_of_member(&id_of(&member)).start()
                    };
                    let size = payload.map_or(member.len() as u32, |payload| payload.len);
                    let to = Holder::Fact(row(position, Some(member.clone()), size));
                    let payload = self.move_member(origin.key, &member, payload, to);
                    (position, Some(member), 1, payload)
                }
            };
            let id = MessageId::new(origin.kind, position, member.as_ref());
            deliveries.push(Delivery {
                receipt: Receipt { table: origin.table, position, token },
                id,
                attempt,
                payload,
            });
        }

        if let Some((low, high)) = left_list {
            self.delete_span(Messages(origin.key), low..=high);
        }
        if let Some((count, after)) = passed {
            let entries_read = self.cursor(origin.table).entries_read.map(|read| read + count);
            self.emit(Effect::Patch(Patch::Cursor(origin.table, Cursor { after, entries_read })));
        }
        Ok(deliveries)
    }

    /// Turns a member into a row. One that was its own body gets a payload now.
    fn move_member(
        &mut self,
        set: Number,
        member: &Name,
        payload: Option<Location>,
        to: Holder,
    ) -> Location {
        let id = FactId::Member(set, member.clone());
        let Some(payload) = payload else {
            self.emit(Effect::Delete(id));
            return self.put_with_payload(to, &&**member);
        };
        self.emit(Effect::Move { from: Address::Fact(id), to, keep: false });
        payload
    }

    /// Takes over pending messages last delivered `min_idle_ms` ago or more: those of `ids`, or
    /// with none given any that are leased.
    pub fn claim_pending(
        &mut self,
        receiver: &Receiver,
        ids: &[impl AsRef<str>],
        min_idle_ms: u64,
        mut budget: Budget,
    ) -> Result<Vec<Delivery>> {
        Limits::check_name("consumer", &receiver.consumer)?;
        let Some(origin) = self.origin(&receiver.sources[0], Right::Consume)? else {
            return Ok(Vec::new());
        };
        let mut named = Vec::new();
        for id in ids.iter().map(AsRef::as_ref) {
            named.extend(self.rows_with_id(origin.table, MessageId::span(origin.kind, id)?, id));
        }
        let is_idle =
            |row: &&Row| self.now_ms.saturating_sub(row.status.delivered_ms) >= min_idle_ms;
        let mut rows: Vec<_> = named.iter().filter(is_idle).collect();
        // By holder, so that the rows that are ready or waiting to retry are never walked.
        for holder in self.facts().table(origin.table).holders().filter(|_| ids.is_empty()) {
            let held = self.facts().held_rows(origin.table, holder, Position::ALL);
            rows.extend(held.filter(is_idle).take(budget.messages));
        }
        rows.sort_unstable_by_key(|row| row.position);
        rows.dedup_by_key(|row| row.position);
        let rows: Vec<_> =
            rows.into_iter().take_while(|row| budget.admit(row.reply_bytes())).cloned().collect();
        self.claim(Reserve::Consumer, rows.len(), 0)?;
        let (mut found, mut gone) = (Offers::default(), Vec::new());
        for row in rows {
            match self.message_of(&origin, &row) {
                Some((_, payload)) => found.offers.push(Offer::Again(row, payload)),
                None => gone.push(row),
            }
        }
        let lease = self.new_lease(receiver.lease_ms.unwrap_or(origin.policy.lease_ms), None);
        let deliveries = match found.offers.is_empty() {
            true => Vec::new(),
            false => self.deliver(&origin, found, &receiver.consumer, Some(lease))?,
        };
        // Only now, since delivering can still be refused.
        gone.iter().for_each(|row| self.finish(&origin, row));
        Ok(deliveries)
    }
}
