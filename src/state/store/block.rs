//! Blocks: the pieces in which a sequence is held in RAM and in the index.

use std::{collections::VecDeque, sync::Arc};

use serde::{Deserialize, Serialize};

use super::slab::Homed;
use crate::{
    model::{Location, Position},
    state::{effect::SequenceId, fact::Note},
};

/// Where a message stands, and where its payload is.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub position: Position,
    pub payload: Location,
    /// Set for a dead letter.
    pub note: Option<Arc<Note>>,
}

/// In order of position.
pub type Entries = VecDeque<Entry>;

/// What is always in RAM of a block.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub sequence: SequenceId,
    pub first: Position,
    pub last: Position,
    pub len: u32,
    /// Of the payloads.
    pub bytes: u64,
    /// No later than any entry's home.
    pub home: u32,
}

/// How a block stands to its own record in the index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// It has none. A small block stays in RAM and is saved among its neighbours' summaries, so
    /// that many short keys do not mean many writes.
    None,
    Stale,
    /// A checkpoint is writing it.
    Saving,
    /// Only now may its entries leave RAM.
    Saved,
}

#[derive(Clone)]
pub struct Block {
    pub summary: Summary,
    pub entries: Option<Arc<Entries>>,
    pub record: Record,
}

impl Homed for Block {
    fn home(&self) -> u32 {
        self.summary.home
    }
}

impl Summary {
    pub fn is_small(&self) -> bool {
        self.len <= if cfg!(test) { 2 } else { 32 }
    }

    /// A block this long takes no more at its ends. Whatever its cache's size, sled keeps some
    /// thousands of records in RAM, so they must be small. Tests keep blocks tiny, so that
    /// splitting, saving and evicting them is routine.
    pub const FULL: usize = if cfg!(test) { 8 } else { 512 };

    /// About what its entries take in RAM.
    pub fn ram_bytes(&self) -> usize {
        self.len as usize * (size_of::<Entry>() + self.note_bytes())
    }

    /// About what its entries take in the log.
    pub fn log_bytes(&self) -> u64 {
        self.bytes.saturating_add(u64::from(self.len) * (8 + self.note_bytes() as u64))
    }

    fn note_bytes(&self) -> usize {
        if let SequenceId::Dead(_) = self.sequence { 160 } else { 0 }
    }
}

/// Entries as the index holds them. Most follow the one before, in the sequence and in the log,
/// and take 7 bytes.
#[derive(Serialize, Deserialize)]
enum Packed {
    /// An entry whose payload begins where the last one ended.
    After {
        len: u32,
        checksum: [u8; 4],
    },
    /// An entry whose payload ends where the last one began.
    Before {
        len: u32,
        checksum: [u8; 4],
    },
    At(Location),
    /// These two describe the next entry.
    Position(Position),
    Note(Arc<Note>),
}

pub fn pack(entries: &Entries) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(entries.len() * 8);
    let mut put = |packed: Packed| {
        bytes = postcard::to_extend(&packed, std::mem::take(&mut bytes))
            .expect("a Vec takes any value");
    };
    let (mut expected, mut last) = (None, Location::default());
    for Entry { position, payload, note } in entries {
        if expected != Some(*position) {
            put(Packed::Position(*position));
        }
        if let Some(note) = note {
            put(Packed::Note(note.clone()));
        }
        let (len, checksum) = (payload.len, payload.checksum.to_le_bytes());
        put(match payload.segment == last.segment {
            true if payload.offset == last.end() => Packed::After { len, checksum },
            true if payload.end() == last.offset => Packed::Before { len, checksum },
            _ => Packed::At(*payload),
        });
        (expected, last) = (position.step(1), *payload);
    }
    bytes
}

pub fn unpack(mut bytes: &[u8]) -> Option<Entries> {
    let mut entries = Entries::with_capacity(bytes.len() / 7);
    let (mut position, mut note, mut last) = (None, None, Location::default());
    while !bytes.is_empty() {
        let packed;
        (packed, bytes) = postcard::take_from_bytes(bytes).ok()?;
        let (offset, len, checksum) = match packed {
            Packed::After { len, checksum } => (last.end(), len, checksum),
            Packed::Before { len, checksum } => (last.offset.checked_sub(len)?, len, checksum),
            Packed::At(at) => {
                last.segment = at.segment;
                (at.offset, at.len, at.checksum.to_le_bytes())
            }
            Packed::Position(next) => {
                position = Some(next);
                continue;
            }
            Packed::Note(next) => {
                note = Some(next);
                continue;
            }
        };
        offset.checked_add(len)?;
        last = Location { offset, len, checksum: u32::from_le_bytes(checksum), ..last };
        entries.push_back(Entry { position: position?, payload: last, note: note.take() });
        position = position?.step(1);
    }
    Some(entries)
}
