//! Emptying an old segment: each fact whose home it is gets put again, at the head of the log.

use super::{
    Effect, Store, Txn,
    effect::{Address, Holder},
};
use crate::{
    model::{Location, Result},
    storage::{Payload, Reserve},
};

/// The most facts restated at once.
const SLICE: usize = if cfg!(test) { 12 } else { 4_096 };

/// A fact that was found at home in an old segment.
#[derive(Clone, Debug)]
pub struct Straggler {
    address: Address,
    pub payload: Option<Location>,
}

impl Store {
    /// Up to about `max_bytes` of the facts whose home is `segment` or before it, and whether that
    /// is all of them. [`Store::sweep`] must have finished.
    pub fn stragglers(&mut self, segment: u32, max_bytes: usize) -> (Vec<Straggler>, bool) {
        let (mut found, mut bytes) = (Vec::new(), 0);
        let mut add = |address, payload: Option<Location>, other_bytes| {
            bytes += other_bytes + payload.map_or(0, |payload| payload.len as usize);
            found.push(Straggler { address, payload });
            found.len() < SLICE && bytes < max_bytes
        };
        let more = self.facts.homed_in(segment, SLICE).all(|stored| {
            add(Address::Fact(stored.fact.id()), stored.payload, stored.fact.log_bytes())
        });
        if more {
            self.sequences.homed_in(segment, |id, entry| {
                add(Address::Entry(id, entry.position), Some(entry.payload), 0)
            });
        }
        let is_all = found.len() < SLICE && bytes < max_bytes;
        (found, is_all)
    }
}

impl Txn<'_> {
    /// Puts again, with their present fields, those `stragglers` that are still where they were
    /// found. `payloads` are those of the stragglers that have one, read in the meantime.
    pub fn restate(&mut self, stragglers: &[Straggler], payloads: &[Payload]) -> Result<()> {
        let mut payloads = payloads.iter();
        let unchanged: Vec<_> = stragglers
            .iter()
            .map(|straggler| {
                (straggler, straggler.payload.zip(straggler.payload.and_then(|_| payloads.next())))
            })
            .filter_map(|(straggler, payload)| Some((self.recheck(straggler)?, payload)))
            .collect();
        let bytes = unchanged.iter().map(|(holder, payload)| {
            let own = match holder {
                Holder::Fact(fact) => fact.log_bytes(),
                Holder::Entry(.., None) => 0,
                Holder::Entry(.., Some(note)) => {
                    note.reason.len() + note.member.as_deref().map_or(0, <[u8]>::len)
                }
            };
            own + payload.map_or(0, |(at, _)| at.len as usize)
        });
        self.claim(Reserve::Reclaim, unchanged.len(), bytes.sum())?;

        let is_run = |(a, _): &(Holder, _), (b, _): &(Holder, _)| match (a, b) {
            (Holder::Entry(one, at, None), Holder::Entry(other, next, None)) => {
                one == other && at.step(1) == Some(*next)
            }
            _ => false,
        };
        for run in unchanged.chunk_by(is_run) {
            let frame = self.journal.frame();
            let copies: Vec<_> = run
                .iter()
                .filter_map(|(_, payload)| *payload)
                .map(|(at, payload)| {
                    frame.add_payload(Some(at.checksum), |out| {
                        out.extend_from_slice(payload.bytes())
                    })
                })
                .collect();
            let effect = match run[0].0.clone() {
                Holder::Fact(fact) if copies.is_empty() => Effect::Put(fact),
                Holder::Entry(sequence, first, None) => Effect::PutRun {
                    sequence,
                    first,
                    count: copies.len() as u32,
                    descending: false,
                },
                holder => Effect::PutWithPayload(holder),
            };
            self.record(effect, &copies);
        }
        Ok(())
    }

    /// The fact as it is now, unless it has gone or its address has been given to another payload.
    fn recheck(&mut self, straggler: &Straggler) -> Option<Holder> {
        let (holder, payload) = match &straggler.address {
            Address::Fact(id) => self
                .facts()
                .get(id)
                .map(|stored| (Holder::Fact(stored.fact.clone()), stored.payload))?,
            &Address::Entry(id, position) => {
                let entry = self.sequences().get(id, position)?;
                (Holder::Entry(id, position, entry.note.as_deref().cloned()), Some(entry.payload))
            }
        };
        (payload == straggler.payload).then_some(holder)
    }
}
