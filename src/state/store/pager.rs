//! Keeps blocks in RAM while they are changed or hot, and fetches the rest from the index.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

use super::{
    block::{self, Block, Entries, Record, Summary},
    slab::{Slab, Slot},
    snapshot::RecordKind,
};
use crate::{
    model::{Position, Reason},
    state::effect::SequenceId,
    storage::Index,
};

/// Saved blocks stay in RAM up to this.
const CACHE_BYTES: usize = if cfg!(test) { 1 << 10 } else { 4 << 20 };

pub struct Pager {
    pub slab: Slab<Block, 64>,
    index: Option<Arc<Index>>,
    /// Slots whose records the next checkpoint must write or remove.
    stale: BTreeSet<Slot>,
    /// Saved blocks in RAM with their sizes, longest there first. A slot may since have changed.
    cached: VecDeque<(Slot, usize)>,
    cached_bytes: usize,
    pub totals: Totals,
}

#[derive(Default)]
pub struct Totals {
    /// In RAM, of blocks that must be saved before they can leave it.
    pub stale_bytes: usize,
    /// In RAM, of blocks that have no record.
    pub small_bytes: usize,
    pub live_bytes: u64,
}

impl Totals {
    /// Adds a block with a `sign` of 1, and takes it away with -1.
    fn count(&mut self, block: &Block, sign: isize) {
        self.live_bytes = self
            .live_bytes
            .wrapping_add_signed((block.summary.log_bytes() as i64).wrapping_mul(sign as i64));
        let total = match block.record {
            Record::Stale => &mut self.stale_bytes,
            Record::None => &mut self.small_bytes,
            Record::Saving | Record::Saved => return,
        };
        *total = total.wrapping_add_signed(sign * block.summary.ram_bytes() as isize);
    }
}

impl Pager {
    pub fn new(index: Option<Arc<Index>>) -> Self {
        let (slab, stale, cached, totals) = Default::default();
        Self { slab, index, stale, cached, cached_bytes: 0, totals }
    }

    pub fn summary(&self, slot: Slot) -> &Summary {
        &self.slab[slot].summary
    }

    pub fn is_in_ram(&self, slot: Slot) -> bool {
        self.slab[slot].entries.is_some()
    }

    /// If the index has lost the block this unwinds with an [`Error`](crate::model::Error), since
    /// an effect may be half applied. The broker then stops, and rebuilds the index as it starts.
    pub fn entries(&mut self, slot: Slot) -> &Entries {
        if !self.is_in_ram(slot) {
            let summary = *self.summary(slot);
            let index = self.index.as_ref().expect("only a checkpoint lets a block leave RAM");
            let record = index.get(RecordKind::Block.key(slot));
            let entries = record.as_deref().ok().and_then(block::unpack);
            let Some(entries) = entries.filter(|entries| entries.len() == summary.len as usize)
            else {
                index.condemn();
                let cause =
                    record.err().map_or("it is malformed".into(), |error| error.to_string());
                let what = format!("reading block {slot} of the index: {cause}; start again");
                std::panic::resume_unwind(Box::new(Reason::Io.because(what)));
            };
            self.cache(slot);
            self.slab.change_quietly(slot).entries = Some(Arc::new(entries));
        }
        self.slab[slot].entries.as_ref().expect("it was just loaded")
    }

    fn cache(&mut self, slot: Slot) {
        while self.cached_bytes > CACHE_BYTES
            && let Some((oldest, bytes)) = self.cached.pop_front()
        {
            self.cached_bytes -= bytes;
            if self.slab.get(oldest).is_some_and(|block| block.record == Record::Saved) {
                self.slab.change_quietly(oldest).entries = None;
            }
        }
        let bytes = self.summary(slot).ram_bytes();
        self.cached.push_back((slot, bytes));
        self.cached_bytes += bytes;
    }

    /// A block with no entries yet, which `change` must fill.
    pub fn create(&mut self, sequence: SequenceId, at: Position) -> Slot {
        let summary = Summary { sequence, first: at, last: at, len: 0, bytes: 0, home: u32::MAX };
        self.slab.insert(Block { summary, entries: Some(Arc::default()), record: Record::None })
    }

    /// Lets `change` alter a block's entries, leaving at least one. It keeps the summary's `bytes`
    /// and `home` true; the rest is done here.
    pub fn change<T>(
        &mut self,
        slot: Slot,
        change: impl FnOnce(&mut Entries, &mut Summary) -> T,
    ) -> T {
        self.entries(slot);
        let block = self.slab.change(slot);
        self.totals.count(block, -1);
        let entries = Arc::make_mut(block.entries.as_mut().expect("it was just loaded"));
        let result = change(entries, &mut block.summary);
        if entries.capacity() > 4 * entries.len() + 64 {
            entries.shrink_to_fit();
        }
        let (first, last) = (entries[0].position, entries[entries.len() - 1].position);
        block.summary = Summary { first, last, len: entries.len() as u32, ..block.summary };
        if block.record != Record::Stale
            && (block.record != Record::None || !block.summary.is_small())
        {
            block.record = Record::Stale;
            self.stale.insert(slot);
        }
        self.totals.count(block, 1);
        self.slab.note_home(slot);
        result
    }

    pub fn remove(&mut self, slot: Slot) -> Summary {
        let block = self.slab.remove(slot);
        self.totals.count(&block, -1);
        if block.record != Record::None {
            self.stale.insert(slot);
        }
        block.summary
    }

    /// The records that a checkpoint must write, or with `None` remove.
    pub fn take_stale(&mut self) -> Vec<(Slot, Option<Arc<Entries>>)> {
        let take = |slot| {
            if self.slab.get(slot).is_none_or(|block| block.record != Record::Stale) {
                return (slot, None);
            }
            let block = self.slab.change_quietly(slot);
            self.totals.count(block, -1);
            block.record = if block.summary.is_small() { Record::None } else { Record::Saving };
            self.totals.count(block, 1);
            (slot, block.entries.clone().filter(|_| block.record == Record::Saving))
        };
        std::mem::take(&mut self.stale).into_iter().map(take).collect()
    }

    /// Says that the index now has the record that `take_stale` gave for `slot`.
    pub fn saved(&mut self, slot: Slot) {
        if self.slab.get(slot).is_some_and(|block| block.record == Record::Saving) {
            self.cache(slot);
            self.slab.change_quietly(slot).record = Record::Saved;
        }
    }

    /// Restores a page of blocks from a checkpoint.
    pub fn restore(&mut self, page: u32, blocks: Vec<Option<Block>>) -> std::io::Result<()> {
        blocks.iter().flatten().for_each(|block| self.totals.count(block, 1));
        self.slab.restore(page, blocks).map(drop)
    }
}
