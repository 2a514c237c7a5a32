//! The facts in RAM: one slab that holds them all, and lookups derived from it.
//!
//! A lookup never needs another fact to exist, since a replay may meet them in any order.

use std::{
    collections::{BTreeMap, BTreeSet},
    hint::black_box,
    ops::{Bound, Range},
};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{
    SortedSet, Table, id_of,
    slab::{Homed, Slab, Slot},
    table::age,
};
use crate::{
    model::{Location, Name, Policy, Position, Span},
    state::fact::{Consumer, Fact, FactId, Group, Key, Member, Number, Phase, Reply, Row},
};

/// More members than this would push each other out of the processor's cache.
const PREFETCHED: Range<usize> = 2..2_000;
/// About what a remembered reply takes in RAM, beside its bytes.
const REPLY_OVERHEAD_BYTES: usize = 240;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stored {
    pub fact: Fact,
    pub payload: Option<Location>,
    /// The segment that holds its last whole record.
    pub home: u32,
}

impl Homed for Stored {
    fn home(&self) -> u32 {
        self.home
    }

    fn record_bytes(&self) -> usize {
        self.fact.log_bytes() + size_of::<Location>()
    }
}

impl Stored {
    fn log_bytes(&self) -> u64 {
        self.fact.log_bytes() as u64 + self.payload.map_or(0, |payload| u64::from(payload.len))
    }
}

#[derive(Default)]
pub struct Facts {
    pub(super) slab: Slab<Stored, 256>,
    lookups: Lookups,
    /// The slots of members and rows whose owner was deleted, still to be freed.
    orphans: Vec<Box<dyn Iterator<Item = Slot> + Send>>,
}

#[derive(Default)]
struct Lookups {
    counter: Option<Slot>,
    numbered: HashMap<Number, Slot>,
    keys: BTreeMap<Name, Slot>,
    key_numbers: BTreeSet<Number>,
    /// By key, then by name.
    groups: HashMap<Number, BTreeMap<Name, Slot>>,
    policies: HashMap<Name, BTreeMap<Option<Name>, Slot>>,
    sets: HashMap<Number, SortedSet>,
    tables: HashMap<Number, Table>,
    replies: BTreeMap<[u8; 16], Slot>,
    reply_bytes: usize,
    deadlines: BTreeSet<(u64, Slot)>,
    live_bytes: u64,
}

impl Lookups {
    fn link(&mut self, stored: &Stored, slot: Slot) {
        self.live_bytes += stored.log_bytes();
        if let Some(deadline_ms) = stored.fact.deadline_ms() {
            self.deadlines.insert((deadline_ms, slot));
        }
        match &stored.fact {
            Fact::Counter(_) => self.counter = Some(slot),
            Fact::Key(key) => {
                self.numbered.insert(key.number, slot);
                self.key_numbers.insert(key.number);
                self.keys.insert(key.name.clone(), slot);
            }
            Fact::Group(group) => {
                self.numbered.insert(group.number, slot);
                self.groups.entry(group.key).or_default().insert(group.name.clone(), slot);
            }
            Fact::Consumer(consumer) => {
                self.numbered.insert(consumer.number, slot);
                self.tables
                    .entry(consumer.table)
                    .or_default()
                    .consumers
                    .insert(consumer.name.clone(), slot);
            }
            Fact::Policy(source, _) => {
                self.policies
                    .entry(source.key.clone())
                    .or_default()
                    .insert(source.group.clone(), slot);
            }
            Fact::Member(member) => self.sets.entry(member.key).or_default().link(member, slot),
            Fact::Row(row) => self.tables.entry(row.table).or_default().link(row, slot),
            Fact::Reply(reply) => {
                self.replies.insert(reply.id, slot);
                self.reply_bytes += REPLY_OVERHEAD_BYTES + reply.bytes.len();
            }
        }
    }

    fn unlink(&mut self, stored: &Stored, slot: Slot) {
        self.live_bytes -= stored.log_bytes();
        if let Some(deadline_ms) = stored.fact.deadline_ms() {
            self.deadlines.remove(&(deadline_ms, slot));
        }
        match &stored.fact {
            Fact::Counter(_) => self.counter = None,
            Fact::Key(key) => {
                self.numbered.remove(&key.number);
                self.key_numbers.remove(&key.number);
                self.keys.remove(&key.name);
            }
            Fact::Group(group) => {
                self.numbered.remove(&group.number);
                self.groups.get_mut(&group.key).map(|groups| groups.remove(&group.name));
            }
            Fact::Consumer(consumer) => {
                self.numbered.remove(&consumer.number);
                self.tables
                    .get_mut(&consumer.table)
                    .map(|table| table.consumers.remove(&consumer.name));
            }
            Fact::Policy(source, _) => {
                if let Some(policies) = self.policies.get_mut(&source.key)
                    && policies.remove(&source.group).is_some()
                    && policies.is_empty()
                {
                    self.policies.remove(&source.key);
                }
            }
            Fact::Member(member) => {
                if let Some(set) = self.sets.get_mut(&member.key) {
                    set.unlink(member, slot);
                }
            }
            Fact::Row(row) => {
                if let Some(table) = self.tables.get_mut(&row.table) {
                    table.unlink(row);
                }
            }
            Fact::Reply(reply) => {
                self.replies.remove(&reply.id);
                self.reply_bytes -= REPLY_OVERHEAD_BYTES + reply.bytes.len();
            }
        }
    }
}

/// The fact in a slot that a lookup of its kind gave.
macro_rules! fact {
    ($facts:expr, $slot:expr, $variant:ident) => {
        match &$facts.slab[$slot].fact {
            Fact::$variant(fact) => fact,
            other => unreachable!("a lookup led to {other:?}"),
        }
    };
}

/// Changes, for `Store::apply` alone.
impl Facts {
    pub(super) fn put(&mut self, stored: Stored) {
        match self.slot(&stored.fact.id()) {
            // A fact that is only restated keeps its place in every lookup.
            Some(slot) if self.slab[slot].fact == stored.fact => {
                let old = self.slab.change(slot);
                self.lookups.live_bytes =
                    self.lookups.live_bytes - old.log_bytes() + stored.log_bytes();
                (old.payload, old.home) = (stored.payload, stored.home);
                self.slab.note_home(slot);
            }
            Some(slot) => self.change_slot(slot, |old| *old = stored),
            None => {
                let slot = self.slab.insert(stored);
                self.link(slot);
            }
        }
    }

    pub(super) fn link(&mut self, slot: Slot) {
        self.lookups.link(&self.slab[slot], slot);
    }

    pub(super) fn change(&mut self, id: &FactId, change: impl FnOnce(&mut Stored)) {
        if let Some(slot) = self.slot(id) {
            self.change_slot(slot, change);
        }
    }

    fn change_slot(&mut self, slot: Slot, change: impl FnOnce(&mut Stored)) {
        let stored = self.slab.change(slot);
        self.lookups.unlink(stored, slot);
        change(stored);
        self.lookups.link(stored, slot);
        self.slab.note_home(slot);
    }

    /// A numbered fact, for changing fields that no lookup depends on.
    pub(super) fn unindexed(&mut self, number: Number) -> Option<&mut Fact> {
        Some(&mut self.slab.change(*self.lookups.numbered.get(&number)?).fact)
    }

    pub(super) fn delete(&mut self, id: &FactId) {
        if let Some(slot) = self.slot(id) {
            self.free(slot);
        }
    }

    fn free(&mut self, slot: Slot) {
        let stored = self.slab.remove(slot);
        self.lookups.unlink(&stored, slot);
    }

    /// Members and rows vanish at once, but if they are many, `sweep` frees them later.
    pub(super) fn delete_all(&mut self, number: Number) {
        self.delete(&FactId::Numbered(number));
        self.lookups.groups.remove(&number);
        if let Some(set) = self.lookups.sets.remove(&number) {
            self.orphans.push(Box::new(set.into_slots()));
        }
        if let Some(mut table) = self.lookups.tables.remove(&number) {
            std::mem::take(&mut table.consumers).into_values().for_each(|slot| self.free(slot));
            self.orphans.push(Box::new(table.into_slots()));
        }
        self.sweep(256);
    }

    pub(in crate::state) fn sweep(&mut self, mut limit: usize) -> bool {
        while limit > 0
            && let Some(slots) = self.orphans.last_mut()
        {
            match slots.next() {
                Some(slot) => self.free(slot),
                None => drop(self.orphans.pop()),
            }
            limit -= 1;
        }
        self.orphans.is_empty()
    }

    /// Up to about `enough` facts whose home is `segment` or before it.
    pub(in crate::state) fn homed_in(
        &mut self,
        segment: u32,
        enough: usize,
    ) -> impl Iterator<Item = &Stored> {
        self.slab.homed_in(segment, enough).into_iter().map(|slot| &self.slab[slot])
    }
}

/// Reads.
impl Facts {
    fn slot(&self, id: &FactId) -> Option<Slot> {
        let lookups = &self.lookups;
        match id {
            FactId::Counter => lookups.counter,
            FactId::Numbered(number) => lookups.numbered.get(number).copied(),
            FactId::Policy(source) => {
                lookups.policies.get(&source.key)?.get(&source.group).copied()
            }
            FactId::Member(key, name) => self.member_slot(*key, name),
            FactId::Row(table, position) => lookups.tables.get(table)?.rows.get(position).copied(),
            FactId::Reply(id) => lookups.replies.get(id).copied(),
        }
    }

    pub fn get(&self, id: &FactId) -> Option<&Stored> {
        Some(&self.slab[self.slot(id)?])
    }

    pub fn numbered(&self, number: Number) -> Option<&Fact> {
        Some(&self.get(&FactId::Numbered(number))?.fact)
    }

    pub fn counter(&self) -> Number {
        self.lookups.counter.map_or(0, |slot| *fact!(self, slot, Counter))
    }

    pub fn key(&self, name: &[u8]) -> Option<&Key> {
        Some(fact!(self, *self.lookups.keys.get(name)?, Key))
    }

    /// The key of this number, or of the group of this number.
    pub fn key_of(&self, owner: Number) -> Option<&Key> {
        let fact = match self.numbered(owner)? {
            Fact::Group(group) => self.numbered(group.key)?,
            other => other,
        };
        if let Fact::Key(key) = fact { Some(key) } else { None }
    }

    pub fn key_count(&self) -> usize {
        self.lookups.keys.len()
    }

    pub fn keys_by_name(&self, from: Bound<&[u8]>) -> impl Iterator<Item = &Key> {
        self.lookups
            .keys
            .range::<[u8], _>((from, Bound::Unbounded))
            .map(|(_, slot)| fact!(self, *slot, Key))
    }

    pub fn keys_by_number(&self, from: Number) -> impl Iterator<Item = &Key> {
        self.lookups.key_numbers.range(from..).filter_map(|number| self.key_of(*number))
    }

    pub fn group(&self, key: Number, name: &[u8]) -> Option<&Group> {
        Some(fact!(self, *self.lookups.groups.get(&key)?.get(name)?, Group))
    }

    /// By name.
    pub fn groups(&self, key: Number) -> impl Iterator<Item = &Group> {
        let slots = self.lookups.groups.get(&key).into_iter().flat_map(BTreeMap::values);
        slots.map(|slot| fact!(self, *slot, Group))
    }

    pub fn policy(&self, key: &[u8], group: &Option<Name>) -> Option<Policy> {
        match &self.slab[*self.lookups.policies.get(key)?.get(group)?].fact {
            Fact::Policy(_, policy) => Some(**policy),
            _ => None,
        }
    }

    pub fn set(&self, key: Number) -> Option<&SortedSet> {
        self.lookups.sets.get(&key)
    }

    fn member_slot(&self, key: Number, name: &[u8]) -> Option<Slot> {
        self.set(key)?.find(name, |slot| *fact!(self, slot, Member).name == *name)
    }

    /// The inverse of [`id_of`].
    pub fn member_named<'a>(&'a self, key: Number, id: &'a str) -> &'a [u8] {
        let name = |slot| &*fact!(self, slot, Member).name;
        let digested =
            self.set(key).and_then(|set| set.find_digest(id, |slot| id_of(name(slot)) == id));
        digested.map_or(id.as_bytes(), name)
    }

    pub fn member(&self, key: Number, name: &[u8]) -> Option<&Member> {
        Some(fact!(self, self.member_slot(key, name)?, Member))
    }

    pub fn members(
        &self,
        key: Number,
        ranks: Range<usize>,
    ) -> impl DoubleEndedIterator<Item = (&Member, Option<Location>)> {
        let slots = self.set(key).map(|set| set.slots(ranks)).into_iter().flatten();
        slots.map(|slot| (fact!(self, slot, Member), self.slab[slot].payload))
    }

    /// Draws members that are about to be taken into the processor's cache. They lie scattered, and
    /// in a loop that does nothing else the waits for memory overlap.
    pub fn prefetch_members(&self, key: Number, ranks: Range<usize>) {
        let Some(set) = self.set(key).filter(|_| PREFETCHED.contains(&ranks.len())) else { return };
        for stored in set.slots(ranks.clone()).map(|slot| &self.slab[slot]) {
            black_box((stored.home, stored.fact.log_bytes()));
        }
        set.prefetch(ranks);
    }

    /// Up to `count` of a set's members from the slot `from` on, and the slot to go on from, or 0 at
    /// the end. A member keeps its slot for life.
    pub fn members_by_slot(&self, key: Number, from: u64, count: usize) -> (Vec<&Member>, u64) {
        let mut slots = self.slab.iter(from.try_into().unwrap_or(Slot::MAX));
        let looked_at = slots.by_ref().take(count.saturating_mul(1024));
        let members = looked_at.filter_map(|(_, stored)| match &stored.fact {
            Fact::Member(member) if member.key == key => Some(member),
            _ => None,
        });
        (members.take(count).collect(), slots.next().map_or(0, |(slot, _)| slot.into()))
    }

    pub fn table(&self, table: Number) -> &Table {
        static EMPTY: std::sync::LazyLock<Table> = std::sync::LazyLock::new(Table::default);
        self.lookups.tables.get(&table).unwrap_or_else(|| &EMPTY)
    }

    pub fn row(&self, table: Number, position: Position) -> Option<&Row> {
        Some(fact!(self, *self.table(table).rows.get(&position)?, Row))
    }

    /// The row's own payload, if it has one.
    pub fn row_payload(&self, row: &Row) -> Option<Location> {
        self.get(&FactId::Row(row.table, row.position))?.payload
    }

    /// The rows whose positions are in `span`.
    pub fn rows(&self, table: Number, span: Span) -> impl DoubleEndedIterator<Item = &Row> {
        self.rows_in(&self.table(table).rows, span)
    }

    /// The ready rows that stand at places in `span`.
    pub fn ready_rows(&self, table: Number, span: Span) -> impl DoubleEndedIterator<Item = &Row> {
        self.rows_in(&self.table(table).ready, span)
    }

    fn rows_in<'a>(
        &'a self,
        slots: &'a BTreeMap<Position, Slot>,
        span: Span,
    ) -> impl DoubleEndedIterator<Item = &'a Row> {
        let slots = (!span.is_empty()).then(|| slots.range(span)).into_iter().flatten();
        slots.map(|(_, slot)| fact!(self, *slot, Row))
    }

    /// The rows leased to `consumer` whose positions are in `span`.
    pub fn held_rows(
        &self,
        table: Number,
        consumer: Number,
        span: Span,
    ) -> impl DoubleEndedIterator<Item = &Row> {
        let held = &self.table(table).held(consumer).positions;
        let positions = (!span.is_empty()).then(|| held.range(span)).into_iter().flatten();
        positions.filter_map(move |position| self.row(table, *position))
    }

    /// Makes [`Facts::rows_by_age`] work for a table that has had a row or a consumer.
    pub fn index_by_age(&mut self, table: Number) {
        if let Some(Table { rows, by_age: by_age @ None, .. }) = self.lookups.tables.get_mut(&table)
        {
            let rows = rows.values().map(|slot| (fact!(self, *slot, Row), *slot));
            let leased = rows.filter(|(row, _)| matches!(row.status.phase, Phase::Leased(_)));
            *by_age = Some(leased.map(|(row, slot)| (age(row), slot)).collect());
        }
    }

    /// The leased rows, least recently delivered first.
    pub fn rows_by_age(&self, table: Number) -> impl Iterator<Item = &Row> {
        self.table(table).by_age.iter().flatten().map(|(_, slot)| fact!(self, *slot, Row))
    }

    pub fn consumer(&self, table: Number, name: &[u8]) -> Option<&Consumer> {
        Some(fact!(self, *self.table(table).consumers.get(name)?, Consumer))
    }

    pub fn consumer_name(&self, number: Number) -> Option<&Name> {
        Some(&fact!(self, *self.lookups.numbered.get(&number)?, Consumer).name)
    }

    /// By name.
    pub fn consumers(&self, table: Number) -> impl Iterator<Item = &Consumer> {
        self.table(table).consumers.values().map(|slot| fact!(self, *slot, Consumer))
    }

    pub fn reply(&self, id: [u8; 16]) -> Option<&Reply> {
        Some(fact!(self, self.slot(&FactId::Reply(id))?, Reply))
    }

    pub fn reply_bytes(&self) -> usize {
        self.lookups.reply_bytes
    }

    /// The facts that have a deadline, earliest first. Orphans are among them until swept.
    pub fn by_deadline(&self) -> impl Iterator<Item = (u64, &Fact)> {
        self.lookups
            .deadlines
            .iter()
            .map(|(deadline_ms, slot)| (*deadline_ms, &self.slab[*slot].fact))
    }

    pub fn has_orphans(&self) -> bool {
        !self.orphans.is_empty()
    }

    pub fn live_bytes(&self) -> u64 {
        self.lookups.live_bytes
    }
}
