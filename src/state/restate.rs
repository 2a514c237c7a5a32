//! Emptying an old segment: each fact whose home it is gets put again, at the head of the log.

use super::{
    Effect, Store, Txn,
    effect::{Address, Holder},
    fact::Note,
};
use crate::{
    model::{Location, Result},
    storage::{Payload, Reserve, TABLE_ENTRY_BYTES},
};

/// The most facts restated at once.
const SLICE: usize = if cfg!(test) { 12 } else { 4_096 };
/// About what the effect for a run of entries takes.
const RUN_BYTES: usize = 24;

/// A fact that was found at home in an old segment.
#[derive(Clone, Debug)]
pub struct Straggler {
    address: Address,
    pub payload: Option<Location>,
}

impl Store {
    /// The facts whose home is `segment` or before it, as many as a frame holds in about
    /// `max_bytes`, and at least one. If that is all of them, also their size.
    /// [`Store::sweep`] must have finished.
    pub fn stragglers(
        &mut self,
        segment: u32,
        max_bytes: usize,
    ) -> (Vec<Straggler>, Option<usize>) {
        let (mut found, mut bytes, mut is_all) = (Vec::new(), 0, true);
        let mut add = |address, payload: Option<Location>, other_bytes| {
            bytes += other_bytes + payload.map_or(0, |at| at.len as usize + TABLE_ENTRY_BYTES);
            is_all = found.is_empty() || (found.len() < SLICE && bytes <= max_bytes);
            found.extend(is_all.then_some(Straggler { address, payload }));
            is_all
        };
        let more = self.facts.homed_in(segment, SLICE + 1).all(|stored| {
            add(Address::Fact(stored.fact.id()), stored.payload, stored.fact.log_bytes())
        });
        if more {
            let mut next = None;
            self.sequences.homed_in(segment, |id, entry| {
                let run_bytes = if next == Some((id, entry.position)) { 0 } else { RUN_BYTES };
                next = entry.position.step(1).map(|position| (id, position));
                let effect_bytes = entry.note.as_deref().map_or(run_bytes, Note::log_bytes);
                add(Address::Entry(id, entry.position), Some(entry.payload), effect_bytes)
            });
        }
        (found, is_all.then_some(bytes))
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
        let is_run = |(a, _): &(Holder, _), (b, _): &(Holder, _)| match (a, b) {
            (Holder::Entry(one, at, None), Holder::Entry(other, next, None)) => {
                one == other && at.step(1) == Some(*next)
            }
            _ => false,
        };
        let effect = |run: &[(Holder, Option<_>)]| match run[0].clone() {
            (Holder::Fact(fact), None) => Effect::Put(fact),
            (Holder::Entry(sequence, first, None), _) => {
                Effect::PutRun { sequence, first, count: run.len() as u32, descending: false }
            }
            (holder, _) => Effect::PutWithPayload(holder),
        };
        let runs: Vec<_> = unchanged.chunk_by(is_run).map(|run| (effect(run), run)).collect();
        // The claim is exact, since a generous one would grow files on a disk that is full.
        let mut encoded = Vec::new();
        runs.iter().for_each(|(effect, _)| effect.encode(&mut encoded));
        let copied = unchanged.iter().filter_map(|(_, payload)| *payload);
        let copied_bytes: usize = copied.map(|(at, _)| at.len as usize + TABLE_ENTRY_BYTES).sum();
        self.journal.claim(Reserve::Reclaim, encoded.len() + copied_bytes, self.now_ms)?;

        for (effect, run) in runs {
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
