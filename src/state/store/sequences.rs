//! The one sequence type: ordered positions, with holes, that point at payloads. It holds a list's
//! messages, a stream's entries and a source's dead letters.

use std::{collections::VecDeque, iter::Peekable, ops::Range, sync::Arc};

use foldhash::HashMap;

use super::{
    Entry,
    block::{Entries, Summary},
    pager::Pager,
    slab::Slot,
};
use crate::{
    model::{End, Position, Span},
    state::effect::SequenceId,
    storage::Index,
};

/// A directory of blocks, in order. An empty sequence has none.
#[derive(Default)]
struct Sequence {
    blocks: VecDeque<Slot>,
    len: u64,
    bytes: u64,
}

pub struct Sequences {
    pub(super) pager: Pager,
    directories: HashMap<SequenceId, Sequence>,
    /// Which block of its sequence `get` last used. A batch asks for neighbours, so it is tried first.
    recent_block: usize,
}

/// Which of `entries` are in `span`.
fn within(entries: &Entries, span: &Span) -> Range<usize> {
    let start = entries.partition_point(|entry| entry.position < *span.start());
    start..entries.partition_point(|entry| entry.position <= *span.end()).max(start)
}

fn covers(span: &Span, block: &Summary) -> bool {
    span.contains(&block.first) && span.contains(&block.last)
}

impl Sequence {
    /// How many blocks `is_before` holds for. Most work is at the ends, so they are tried first.
    fn partition_point(&self, pager: &Pager, is_before: impl Fn(&Summary) -> bool) -> usize {
        let is_before = |slot: &Slot| is_before(pager.summary(*slot));
        match (self.blocks.front(), self.blocks.back()) {
            (_, Some(last)) if is_before(last) => self.blocks.len(),
            (Some(first), _) if !is_before(first) => 0,
            _ => self.blocks.partition_point(is_before),
        }
    }

    /// Which blocks may hold positions in `span`.
    fn overlapping(&self, pager: &Pager, span: &Span) -> Range<usize> {
        let start = self.partition_point(pager, |block| block.last < *span.start());
        start..self.partition_point(pager, |block| block.first <= *span.end()).max(start)
    }

    fn change<T>(
        &mut self,
        pager: &mut Pager,
        at: usize,
        change: impl FnOnce(&mut Entries, &mut Summary) -> T,
    ) -> T {
        let slot = self.blocks[at];
        let before = *pager.summary(slot);
        let result = pager.change(slot, change);
        let after = pager.summary(slot);
        self.len = self.len + u64::from(after.len) - u64::from(before.len);
        self.bytes = self.bytes + after.bytes - before.bytes;
        result
    }

    /// The block that should take `position`. A cold block is not fetched just to be added to.
    fn block_for(&mut self, pager: &mut Pager, id: SequenceId, position: Position) -> usize {
        let at = self.partition_point(pager, |block| block.last < position);
        if self.blocks.get(at).is_some_and(|slot| pager.summary(*slot).first <= position) {
            return at;
        }
        let has_room = |at: &usize| {
            let slot = self.blocks.get(*at);
            slot.is_some_and(|&slot| {
                pager.is_in_ram(slot) && (pager.summary(slot).len as usize) < Summary::FULL
            })
        };
        [at.wrapping_sub(1), at].into_iter().find(has_room).unwrap_or_else(|| {
            self.blocks.insert(at, pager.create(id, position));
            at
        })
    }

    /// Puts the next of `new`, and as many after it as belong in the same block.
    fn put_some(
        &mut self,
        pager: &mut Pager,
        id: SequenceId,
        new: &mut Peekable<impl Iterator<Item = Entry>>,
    ) {
        let Some(next) = new.peek() else { return };
        let at = self.block_for(pager, id, next.position);
        let neighbour = |at: usize| self.blocks.get(at).map(|slot| *pager.summary(*slot));
        let (before, after) = (neighbour(at.wrapping_sub(1)), neighbour(at + 1));
        let overflow = self.change(pager, at, |entries, summary| {
            while let Some(entry) = new.next_if(|Entry { position, .. }| match entries.len() {
                ..Summary::FULL => {
                    before.is_none_or(|block| block.last < *position)
                        && after.is_none_or(|block| *position < block.first)
                }
                len => {
                    len < 2 * Summary::FULL
                        && (entries[0].position..=entries[len - 1].position).contains(position)
                }
            }) {
                put_entry(entries, summary, entry);
            }
            // Entries put between others may overfill a block, which is then halved.
            let overflow =
                (entries.len() == 2 * Summary::FULL).then(|| entries.split_off(Summary::FULL))?;
            summary.bytes -= overflow.iter().map(|entry| u64::from(entry.payload.len)).sum::<u64>();
            Some(overflow)
        });
        if let Some(overflow) = overflow {
            self.blocks.insert(at + 1, pager.create(id, overflow[0].position));
            self.change(pager, at + 1, |entries, summary| {
                overflow.into_iter().for_each(|entry| put_entry(entries, summary, entry));
            });
        }
    }
}

fn put_entry(entries: &mut Entries, summary: &mut Summary, entry: Entry) {
    summary.bytes += u64::from(entry.payload.len);
    summary.home = summary.home.min(entry.payload.segment);
    if entries.back().is_none_or(|last| last.position < entry.position) {
        entries.push_back(entry);
    } else if entry.position < entries[0].position {
        entries.push_front(entry);
    } else {
        match entries.binary_search_by_key(&entry.position, |other| other.position) {
            Ok(at) => {
                summary.bytes -= u64::from(std::mem::replace(&mut entries[at], entry).payload.len)
            }
            Err(at) => entries.insert(at, entry),
        }
    }
}

/// Changes, for `Store` alone.
impl Sequences {
    pub(super) fn new(index: Option<Arc<Index>>) -> Self {
        Self { pager: Pager::new(index), directories: HashMap::default(), recent_block: 0 }
    }

    /// Adds entries, replacing any at the same positions.
    pub(super) fn put(&mut self, id: SequenceId, new: impl Iterator<Item = Entry>) {
        let mut new = new.peekable();
        while new.peek().is_some() {
            self.directories.entry(id).or_default().put_some(&mut self.pager, id, &mut new);
        }
    }

    /// Blocks that lie wholly in `span` are unhooked without being read.
    pub(super) fn delete(&mut self, id: SequenceId, span: Span) {
        let Some(sequence) = self.directories.get_mut(&id) else { return };
        let pager = &mut self.pager;
        let mut whole = sequence.overlapping(pager, &span);
        for at in [whole.start, whole.end.wrapping_sub(1)] {
            if whole.contains(&at) && !covers(&span, pager.summary(sequence.blocks[at])) {
                sequence.change(pager, at, |entries, summary| {
                    let removed = entries.drain(within(entries, &span));
                    summary.bytes -= removed.map(|entry| u64::from(entry.payload.len)).sum::<u64>();
                });
                whole = if at == whole.start { at + 1..whole.end } else { whole.start..at };
            }
        }
        for slot in sequence.blocks.drain(whole) {
            let block = pager.remove(slot);
            sequence.len -= u64::from(block.len);
            sequence.bytes -= block.bytes;
        }
        if sequence.blocks.is_empty() {
            self.directories.remove(&id);
        }
    }

    /// Builds the directories, once a checkpoint's blocks have been restored.
    pub(super) fn restore_directories(&mut self) {
        let mut blocks: Vec<_> =
            self.pager.slab.iter(0).map(|(slot, block)| (slot, &block.summary)).collect();
        blocks.sort_unstable_by_key(|(_, block)| block.first);
        for (slot, block) in blocks {
            let sequence = self.directories.entry(block.sequence).or_default();
            sequence.blocks.push_back(slot);
            sequence.len += u64::from(block.len);
            sequence.bytes += block.bytes;
        }
    }
}

/// Reads. They take `&mut self` where they may fetch a block.
impl Sequences {
    /// Those that are not empty, in order.
    pub fn ids(&self) -> Vec<SequenceId> {
        let mut ids: Vec<_> = self.directories.keys().copied().collect();
        ids.sort_unstable();
        ids
    }

    pub fn len(&self, id: SequenceId) -> u64 {
        self.directories.get(&id).map_or(0, |sequence| sequence.len)
    }

    /// The size of the payloads.
    pub fn bytes(&self, id: SequenceId) -> u64 {
        self.directories.get(&id).map_or(0, |sequence| sequence.bytes)
    }

    pub fn live_bytes(&self) -> u64 {
        self.pager.totals.live_bytes
    }

    /// The position of the entry at `end`.
    pub fn end(&self, id: SequenceId, end: End) -> Option<Position> {
        let blocks = &self.directories.get(&id)?.blocks;
        Some(match end {
            End::Left => self.pager.summary(*blocks.front()?).first,
            End::Right => self.pager.summary(*blocks.back()?).last,
        })
    }

    pub fn get(&mut self, id: SequenceId, position: Position) -> Option<&Entry> {
        let sequence = self.directories.get(&id)?;
        let recent = sequence.blocks.get(self.recent_block).map(|slot| self.pager.summary(*slot));
        if !recent.is_some_and(|block| (block.first..=block.last).contains(&position)) {
            self.recent_block =
                sequence.partition_point(&self.pager, |block| block.last < position);
        }
        let entries = self.pager.entries(*sequence.blocks.get(self.recent_block)?);
        entries.get(entries.binary_search_by_key(&position, |entry| entry.position).ok()?)
    }

    /// Shows `each` the entries in `span`, beginning at the end `from`, until it returns false.
    pub fn scan(
        &mut self,
        id: SequenceId,
        span: Span,
        from: End,
        mut each: impl FnMut(&Entry) -> bool,
    ) {
        let Some(sequence) = self.directories.get(&id) else { return };
        let mut slots = sequence.blocks.range(sequence.overlapping(&self.pager, &span));
        while let Some(slot) = if from == End::Left { slots.next() } else { slots.next_back() } {
            let entries = self.pager.entries(*slot);
            let mut entries = entries.range(within(entries, &span));
            if !(if from == End::Left {
                entries.all(&mut each)
            } else {
                entries.rev().all(&mut each)
            }) {
                return;
            }
        }
    }

    /// The entries in `span`, beginning at the end `from`, for as long as `admit` takes them.
    pub fn take_while(
        &mut self,
        id: SequenceId,
        span: Span,
        from: End,
        mut admit: impl FnMut(&Entry) -> bool,
    ) -> Vec<Entry> {
        let mut taken = Vec::new();
        self.scan(id, span, from, |entry| {
            let admitted = admit(entry);
            taken.extend(admitted.then(|| entry.clone()));
            admitted
        });
        taken
    }

    /// How many entries are in `span`.
    pub fn count(&mut self, id: SequenceId, span: Span) -> u64 {
        let Some(sequence) = self.directories.get(&id) else { return 0 };
        let blocks = sequence.overlapping(&self.pager, &span);
        // Walk whichever is shorter: the blocks that overlap, or the others.
        let sum = |blocks: Range<usize>| -> u64 {
            sequence.blocks.range(blocks).map(|slot| u64::from(self.pager.summary(*slot).len)).sum()
        };
        let mut count = match blocks.len() < sequence.blocks.len() / 2 {
            true => sum(blocks.clone()),
            false => sequence.len - sum(0..blocks.start) - sum(blocks.end..sequence.blocks.len()),
        };
        let mut slots = sequence.blocks.range(blocks);
        for &slot in [slots.next(), slots.next_back()].into_iter().flatten() {
            if !covers(&span, self.pager.summary(slot)) {
                let entries = self.pager.entries(slot);
                count -= (entries.len() - within(entries, &span).len()) as u64;
            }
        }
        count
    }

    /// The position of the entry that has `rank` others between it and the end `from`.
    pub fn nth(&mut self, id: SequenceId, from: End, rank: u64) -> Option<Position> {
        let sequence = self.directories.get(&id)?;
        let opposite = sequence.len.checked_sub(rank)?.checked_sub(1)?;
        let (from, mut rank) =
            if opposite < rank { (from.other(), opposite) } else { (from, rank) };
        let mut slots = sequence.blocks.iter();
        loop {
            let slot = *if from == End::Left { slots.next() } else { slots.next_back() }?;
            let len = u64::from(self.pager.summary(slot).len);
            if rank < len {
                let at = if from == End::Left { rank } else { len - 1 - rank };
                return Some(self.pager.entries(slot)[at as usize].position);
            }
            rank -= len;
        }
    }

    /// The position of the entry with which the payloads, from the left, first reach `bytes`.
    pub fn reaching(&mut self, id: SequenceId, mut bytes: u64) -> Option<Position> {
        let mut reached = |size: u64| {
            let reached = size >= bytes;
            bytes -= if reached { 0 } else { size };
            reached
        };
        let slot = *self
            .directories
            .get(&id)?
            .blocks
            .iter()
            .find(|slot| reached(self.pager.summary(**slot).bytes))?;
        Some(
            self.pager
                .entries(slot)
                .iter()
                .find(|entry| reached(entry.payload.len.into()))?
                .position,
        )
    }

    /// Shows `each` the entries whose home is `segment` or before it, until it returns false.
    pub fn homed_in(&mut self, segment: u32, mut each: impl FnMut(SequenceId, &Entry) -> bool) {
        for slot in self.pager.slab.homed_in(segment, usize::MAX) {
            let id = self.pager.summary(slot).sequence;
            let entries = self.pager.entries(slot);
            let home = entries.iter().map(|entry| entry.payload.segment).min().unwrap_or(u32::MAX);
            let more = entries
                .iter()
                .filter(|entry| entry.payload.segment <= segment)
                .all(|entry| each(id, entry));
            self.pager.slab.change_quietly(slot).summary.home = home;
            if !more {
                return;
            }
        }
    }
}
