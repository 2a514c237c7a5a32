//! Holds the facts, and changes them only as effects say. It decides nothing.

mod block;
mod facts;
mod pager;
mod ranked;
mod sequences;
mod slab;
mod snapshot;
mod sorted_set;
mod table;

use std::sync::Arc;

pub use block::Entry;
#[cfg(any(test, fuzzing))]
pub use block::{pack, unpack};
pub use facts::{Facts, Stored};
pub use sequences::Sequences;
pub use snapshot::Snapshot;
pub use sorted_set::{SortedSet, id_of};
pub use table::Table;

use super::{
    effect::{Address, Effect, Holder, Patch, SequenceId},
    fact::{Fact, FactId, Key, Shape},
};
use crate::{
    model::{End, Location, Position, Result},
    storage::{Frame, Index},
};

pub struct Store {
    pub(super) facts: Facts,
    pub(super) sequences: Sequences,
}

impl Store {
    /// An empty store, which will find its cold blocks in `index`. With none, it must never be
    /// checkpointed.
    pub fn new(index: Option<Arc<Index>>) -> Self {
        Self { facts: Facts::default(), sequences: Sequences::new(index) }
    }

    /// Applies the effects of a frame read from the log.
    pub fn replay(&mut self, frame: &Frame) -> Result<()> {
        for effect in Effect::of(frame) {
            let (effect, own) = effect?;
            self.apply(effect, own, frame.id.segment);
        }
        self.facts.sweep(usize::MAX);
        Ok(())
    }

    /// Applies an effect that lies in `segment`, with its own payloads.
    pub(super) fn apply(&mut self, effect: Effect, payloads: &[Location], segment: u32) {
        match effect {
            Effect::Put(fact) => self.facts.put(Stored { fact, payload: None, home: segment }),
            Effect::PutWithPayload(holder) => self.put(holder, payloads[0]),
            Effect::PutRun { sequence, first, descending, .. } => {
                let step = if descending { -1 } else { 1 };
                let positions = std::iter::successors(Some(first), |position| position.step(step));
                let entries = positions.zip(payloads);
                self.sequences.put(
                    sequence,
                    entries.map(|(position, &payload)| Entry { position, payload, note: None }),
                );
            }
            Effect::Patch(patch) => self.patch(patch),
            Effect::Move { from, to, keep } => {
                let Some(payload) = self.payload(&from) else { return };
                match from {
                    _ if keep => {}
                    Address::Fact(id) => self.facts.delete(&id),
                    Address::Entry(sequence, position) => {
                        self.sequences.delete(sequence, position.only())
                    }
                }
                self.put(to, payload);
            }
            Effect::Delete(id) => self.facts.delete(&id),
            Effect::DeleteSpan { sequence, first, last } => {
                self.sequences.delete(sequence, first..=last)
            }
            Effect::DeleteAll(number) => {
                self.facts.delete_all(number);
                for sequence in [SequenceId::Messages(number), SequenceId::Dead(number)] {
                    self.sequences.delete(sequence, Position::ALL);
                }
            }
        }
    }

    /// A fact with a payload has its home where the payload is.
    fn put(&mut self, holder: Holder, payload: Location) {
        match holder {
            Holder::Fact(fact) => {
                self.facts.put(Stored { fact, payload: Some(payload), home: payload.segment })
            }
            Holder::Entry(sequence, position, note) => {
                let entry = Entry { position, payload, note: note.map(Arc::new) };
                self.sequences.put(sequence, [entry].into_iter());
            }
        }
    }

    fn patch(&mut self, patch: Patch) {
        match patch {
            Patch::Tally(key, tally) => {
                if let Some(Fact::Key(Key { shape: Shape::Stream(stream), .. })) =
                    self.facts.unindexed(key)
                {
                    stream.tally = tally;
                }
            }
            Patch::Cursor(group, cursor) => {
                if let Some(Fact::Group(group)) = self.facts.unindexed(group) {
                    group.cursor = cursor;
                }
            }
            Patch::Score(key, name, score) => {
                self.facts.change(&FactId::Member(key, name), |stored| {
                    if let Fact::Member(member) = &mut stored.fact {
                        member.score = score;
                    }
                })
            }
            Patch::Status(table, position, status) => {
                self.facts.change(&FactId::Row(table, position), |stored| {
                    if let Fact::Row(row) = &mut stored.fact {
                        row.status = status;
                    }
                })
            }
        }
    }

    pub(super) fn payload(&mut self, address: &Address) -> Option<Location> {
        match address {
            Address::Entry(sequence, position) => {
                Some(self.sequences.get(*sequence, *position)?.payload)
            }
            Address::Fact(id) => self.facts.get(id)?.payload,
        }
    }

    /// Shows `each` every fact, with its payload if it has one: those in RAM, and then each
    /// sequence from left to right.
    pub(super) fn each_fact(&mut self, mut each: impl FnMut(Holder, Option<Location>)) {
        self.sweep(usize::MAX);
        for (_, stored) in self.facts.slab.iter(0) {
            each(Holder::Fact(stored.fact.clone()), stored.payload);
        }
        for id in self.sequences.ids() {
            self.sequences.scan(id, Position::ALL, End::Left, |entry| {
                let note = entry.note.as_deref().cloned();
                each(Holder::Entry(id, entry.position, note), Some(entry.payload));
                true
            });
        }
    }

    pub fn key_count(&self) -> usize {
        self.facts.key_count()
    }

    /// About how large the log would be if it held nothing but the present facts.
    pub fn live_bytes(&self) -> u64 {
        self.facts.live_bytes() + self.sequences.live_bytes()
    }

    /// Frees up to `limit` facts that a large delete left behind, and says whether none remain.
    /// Checkpoints and reclaim must wait for that.
    pub fn sweep(&mut self, limit: usize) -> bool {
        self.facts.sweep(limit)
    }
}
