//! The lookups of one delivery table, which serves a list, a sorted set or a group alike.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::slab::Slot;
use crate::{
    model::{Name, Position},
    state::fact::{Number, Phase, Row},
};

#[derive(Default)]
pub struct Table {
    pub(super) rows: BTreeMap<Position, Slot>,
    /// By where they stand among the ready.
    pub(super) ready: BTreeMap<Position, Slot>,
    pub(super) consumers: BTreeMap<Name, Slot>,
    /// The leased rows, least recently delivered first. Few tables need it, so it is kept only from
    /// when it is first asked for.
    pub(super) by_age: Option<BTreeMap<Age, Slot>>,
    waiting: usize,
    held: HashMap<Number, Held>,
}

/// Tokens order the deliveries of one millisecond.
type Age = (u64, u64, Position);

pub(super) fn age(row: &Row) -> Age {
    (row.status.delivered_ms, row.status.token, row.position)
}

/// The rows leased to one consumer.
#[derive(Default)]
pub struct Held {
    pub positions: BTreeSet<Position>,
    pub bytes: u64,
}

impl Table {
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    pub fn ready(&self) -> usize {
        self.ready.len()
    }

    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn leased(&self) -> usize {
        self.rows() - self.ready() - self.waiting
    }

    pub fn consumers(&self) -> usize {
        self.consumers.len()
    }

    /// The consumers that hold a row, in no order.
    pub fn holders(&self) -> impl Iterator<Item = Number> {
        self.held.keys().copied()
    }

    pub fn held(&self, consumer: Number) -> &Held {
        static NOTHING: Held = Held { positions: BTreeSet::new(), bytes: 0 };
        self.held.get(&consumer).unwrap_or(&NOTHING)
    }

    pub(super) fn link(&mut self, row: &Row, slot: Slot) {
        self.rows.insert(row.position, slot);
        match row.status.phase {
            Phase::Ready { at } => drop(self.ready.insert(at, slot)),
            Phase::Waiting { .. } => self.waiting += 1,
            Phase::Leased(_) => {
                let held = self.held.entry(row.status.consumer).or_default();
                self.by_age.as_mut().map(|by_age| by_age.insert(age(row), slot));
                held.positions.insert(row.position);
                held.bytes += u64::from(row.size);
            }
        }
    }

    pub(super) fn unlink(&mut self, row: &Row) {
        self.rows.remove(&row.position);
        match row.status.phase {
            Phase::Ready { at } => drop(self.ready.remove(&at)),
            Phase::Waiting { .. } => self.waiting -= 1,
            Phase::Leased(_) => {
                let held = self.held.entry(row.status.consumer).or_default();
                self.by_age.as_mut().map(|by_age| by_age.remove(&age(row)));
                held.positions.remove(&row.position);
                held.bytes -= u64::from(row.size);
                if held.positions.is_empty() {
                    self.held.remove(&row.status.consumer);
                }
            }
        }
    }

    pub(super) fn into_slots(self) -> impl Iterator<Item = Slot> + Send {
        self.rows.into_values()
    }
}
