//! The store as records of the index: pages of facts, pages of block summaries, and blocks.

use std::{io, sync::Arc};

use super::{
    Store, Stored,
    block::{self, Block, Entries, Record, Summary},
    slab::{Slot, Values},
};

/// A checkpoint is due once this much could leave RAM by it.
const STALE_BYTES: usize = if cfg!(test) { 4 << 10 } else { 6 << 20 };

#[derive(Clone, Copy)]
pub enum RecordKind {
    Facts = 1,
    Summaries = 2,
    Block = 3,
}

impl RecordKind {
    pub fn key(self, number: u32) -> u64 {
        (self as u64) << 32 | u64::from(number)
    }
}

/// A block's summary, with its entries if it is small.
type Listing = (Summary, Vec<u8>);

/// What has changed since the last checkpoint. It shares the store's memory, so taking it is quick
/// and encoding it needs no lock.
pub struct Snapshot {
    facts: Vec<(u32, Values<Stored>)>,
    summaries: Vec<(u32, Values<Block>)>,
    blocks: Vec<(Slot, Option<Arc<Entries>>)>,
}

impl Snapshot {
    /// What to tell [`Store::saved`] once the records are written.
    pub fn slots(&self) -> Vec<Slot> {
        self.blocks.iter().map(|(slot, _)| *slot).collect()
    }

    pub fn into_records(self) -> impl Iterator<Item = (u64, Option<Vec<u8>>)> {
        fn page<T: serde::Serialize>(values: &[Option<T>]) -> Option<Vec<u8>> {
            (!values.is_empty())
                .then(|| postcard::to_stdvec(values).expect("a Vec takes any value"))
        }
        let list = |block: &Block| -> Listing {
            let entries = block.entries.as_deref().filter(|_| block.record == Record::None);
            (block.summary, entries.map(block::pack).unwrap_or_default())
        };
        let facts =
            self.facts.into_iter().map(|(n, facts)| (RecordKind::Facts.key(n), page(&facts)));
        let summaries = self.summaries.into_iter().map(move |(n, blocks)| {
            let listings: Vec<_> = blocks.iter().map(|block| block.as_ref().map(list)).collect();
            (RecordKind::Summaries.key(n), page(&listings))
        });
        let blocks = self.blocks.into_iter();
        let blocks = blocks.map(|(slot, entries)| {
            (RecordKind::Block.key(slot), entries.as_deref().map(block::pack))
        });
        facts.chain(summaries).chain(blocks)
    }
}

impl Store {
    /// How many times over the changed blocks fill the RAM meant for them. From 1 a checkpoint is
    /// due. Where many small blocks make every checkpoint costly, more is meant for them.
    pub fn checkpoint_pressure(&self) -> usize {
        let totals = &self.sequences.pager.totals;
        totals.stale_bytes / STALE_BYTES.max(totals.small_bytes / 2)
    }

    /// About how much a checkpoint would write now, at most.
    pub fn checkpoint_bytes(&self) -> u64 {
        let pager = &self.sequences.pager;
        let page_bytes = self.facts.slab.changed_bytes() + pager.slab.changed_bytes();
        (page_bytes + pager.totals.stale_bytes / 4) as u64
    }

    /// [`Store::sweep`] must have finished.
    pub fn snapshot(&mut self) -> Snapshot {
        assert!(!self.facts.has_orphans(), "a checkpoint would bring deleted facts back");
        let pager = &mut self.sequences.pager;
        let blocks = pager.take_stale();
        Snapshot {
            facts: self.facts.slab.take_changed(),
            summaries: pager.slab.take_changed(),
            blocks,
        }
    }

    /// Lets the blocks of the last snapshot leave RAM.
    pub fn saved(&mut self, slots: &[Slot]) {
        slots.iter().for_each(|slot| self.sequences.pager.saved(*slot));
    }

    /// Takes one record of a checkpoint. They come in key order, and then [`Store::restored`].
    pub fn restore(&mut self, key: u64, record: &[u8]) -> io::Result<()> {
        let number = key as u32;
        if key == RecordKind::Facts.key(number) {
            let facts = postcard::from_bytes(record).map_err(io::Error::other)?;
            for slot in self.facts.slab.restore(number, facts)? {
                self.facts.link(slot);
            }
        } else if key == RecordKind::Summaries.key(number) {
            let listings: Vec<Option<Listing>> =
                postcard::from_bytes(record).map_err(io::Error::other)?;
            let restore = |(summary, packed): Listing| match packed.is_empty() {
                true => Ok(Block { summary, entries: None, record: Record::Saved }),
                false => block::unpack(&packed)
                    .map(|entries| Block {
                        summary,
                        entries: Some(Arc::new(entries)),
                        record: Record::None,
                    })
                    .ok_or_else(|| io::Error::other("a block cannot be decoded")),
            };
            let blocks = listings.into_iter().map(|listing| listing.map(restore).transpose());
            self.sequences.pager.restore(number, blocks.collect::<io::Result<_>>()?)?;
        }
        Ok(())
    }

    pub fn restored(&mut self) {
        self.sequences.restore_directories();
    }
}

#[test]
fn a_checkpoint_of_long_members_is_no_larger_than_foretold() {
    use crate::{
        model::Name,
        state::{
            Effect,
            fact::{Fact, Member},
        },
    };

    let mut store = Store::new(None);
    for number in 0..600_u32 {
        let name = Name::new(number.to_le_bytes().repeat(250));
        store.apply(Effect::Put(Fact::Member(Member { key: 1, name, score: 0.0 })), &[], 1);
    }
    let foretold = store.checkpoint_bytes() as usize;
    let records = store.snapshot().into_records();
    let written: usize = records.filter_map(|(_, record)| Some(record?.len())).sum();
    assert!((written..written * 11 / 10).contains(&foretold), "{foretold} for {written}");
}
