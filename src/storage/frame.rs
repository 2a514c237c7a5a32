//! Frames: the unit that is written, synced and, after a crash, kept or dropped whole.
//!
//! ```text
//! header | payloads | a length and a checksum for each payload | effects | zeros to a block's end
//! ```

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use super::{BLOCK, segment};
use crate::model::{Error, Location};

pub(super) const HEADER_BYTES: u32 = 56;
/// A payload's length and checksum.
pub const TABLE_ENTRY_BYTES: usize = 8;
const KIND_EFFECTS: u32 = 1;
/// Set in the length of a payload that was already damaged when reclaim copied it, so that it
/// does not make its new frame look torn.
const COPIED_DAMAGED: u32 = 1 << 31;

/// Names one frame, and where to find it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FrameId {
    pub index: u64,
    pub segment: u32,
    pub offset: u32,
    pub checksum: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub index: u64,
    /// The last frame that was synced before this one was written.
    pub synced: u64,
    pub time_ms: u64,
    pub payload_bytes: u32,
    pub table_bytes: u32,
    pub effect_bytes: u32,
    /// Of the table and the effects.
    pub body_checksum: u32,
}

/// Seeding with the segment's salt and the offset keeps zeros, a recycled file's old frames and
/// payloads that look like a log from ever validating.
pub(super) fn checksum(salt: u64, offset: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&salt.to_le_bytes());
    hasher.update(&offset.to_le_bytes());
    hasher.update(bytes);
    hasher.finalize()
}

impl Header {
    /// Returns the header's checksum.
    fn encode(&self, salt: u64, offset: u32, out: &mut [u8]) -> u32 {
        let (sum, fields) = out.split_at_mut(4);
        let mut out = &mut *fields;
        for word in [KIND_EFFECTS, self.payload_bytes, self.table_bytes, self.effect_bytes] {
            out.put_u32_le(word);
        }
        out.put_u32_le(self.body_checksum);
        let term = 0;
        for word in [self.index, term, self.synced, self.time_ms] {
            out.put_u64_le(word);
        }
        let checksum = checksum(salt, offset, fields);
        sum.copy_from_slice(&checksum.to_le_bytes());
        checksum
    }

    /// The header at the start of `bytes` and its checksum, if it is one that was written there.
    pub fn decode(salt: u64, offset: u32, bytes: &[u8]) -> Option<(Self, u32)> {
        let mut bytes = bytes.get(..HEADER_BYTES as usize)?;
        let stored = bytes.get_u32_le();
        if !bytes.starts_with(&KIND_EFFECTS.to_le_bytes())
            || stored != checksum(salt, offset, bytes)
        {
            return None;
        }
        let [_kind, payload_bytes, table_bytes, effect_bytes, body_checksum] =
            std::array::from_fn(|_| bytes.get_u32_le());
        let [index, _term, synced, time_ms] = std::array::from_fn(|_| bytes.get_u64_le());
        let header = Self {
            index,
            synced,
            time_ms,
            payload_bytes,
            table_bytes,
            effect_bytes,
            body_checksum,
        };
        Some((header, stored))
    }

    /// A salt under which `bytes` pass as a header, and which gives the same checksums as any other
    /// that does. A CRC is linear, so this is Gaussian elimination over the salt's low 32 bits.
    pub fn salt_for(offset: u32, bytes: &[u8]) -> Option<u64> {
        let (stored, fields) = bytes.get(..HEADER_BYTES as usize)?.split_first_chunk()?;
        let sum = |salt| checksum(salt, offset, fields);
        // Each pairs a change of the checksum with the change of the salt that makes it.
        let mut basis: Vec<(u32, u64)> = Vec::new();
        let reduce = |basis: &[(u32, u64)], start: (u32, u64)| {
            basis.iter().fold(start, |row, by| row.min((row.0 ^ by.0, row.1 ^ by.1)))
        };
        for salt in (0..32).map(|bit| 1 << bit) {
            basis.push(reduce(&basis, (sum(salt) ^ sum(0), salt)));
        }
        Some(reduce(&basis, (u32::from_le_bytes(*stored) ^ sum(0), 0)).1)
    }

    /// The size of the frame on disk, padding included.
    pub fn size(&self) -> u64 {
        let parts = [HEADER_BYTES, self.payload_bytes, self.table_bytes, self.effect_bytes];
        parts.into_iter().map(u64::from).sum::<u64>().next_multiple_of(BLOCK.into())
    }
}

/// The frame that is being filled. It knows its place from the start, so that a payload has
/// its location as soon as it is added.
#[derive(Default)]
pub struct OpenFrame {
    pub(super) id: FrameId,
    /// Room for the header, then the payloads.
    pub(super) bytes: Vec<u8>,
    table: Vec<u8>,
    pub effects: Vec<u8>,
}

impl OpenFrame {
    /// Starts the frame `id` in `buffer`.
    pub(super) fn start(&mut self, id: FrameId, mut buffer: Vec<u8>) {
        buffer.clear();
        buffer.resize(HEADER_BYTES as usize, 0);
        (self.id, self.bytes) = (id, buffer);
    }

    pub fn segment(&self) -> u32 {
        self.id.segment
    }

    pub fn is_empty(&self) -> bool {
        self.effects.is_empty()
    }

    pub fn len(&self) -> usize {
        self.bytes.len() + self.table.len() + self.effects.len()
    }

    /// Adds the payload that `write` appends. A copy of a stored payload passes its `checksum`,
    /// so that damage is never laundered.
    pub fn add_payload(
        &mut self,
        checksum: Option<u32>,
        write: impl FnOnce(&mut Vec<u8>),
    ) -> Location {
        let start = self.bytes.len();
        write(&mut self.bytes);
        let len = (self.bytes.len() - start) as u32;
        let actual = crc32fast::hash(&self.bytes[start..]);
        let checksum = checksum.unwrap_or(actual);
        let flag = if checksum == actual { 0 } else { COPIED_DAMAGED };
        self.table
            .extend_from_slice(&(u64::from(checksum) << 32 | u64::from(len | flag)).to_le_bytes());
        Location { segment: self.id.segment, offset: self.id.offset + start as u32, len, checksum }
    }

    /// Finishes the frame and gives up its bytes.
    pub(super) fn seal(&mut self, salt: u64, time_ms: u64) -> (FrameId, Vec<u8>) {
        let mut bytes = std::mem::take(&mut self.bytes);
        let body = bytes.len();
        let (table_bytes, effect_bytes) = (self.table.len() as u32, self.effects.len() as u32);
        for part in [&mut self.table, &mut self.effects] {
            bytes.append(part);
            part.shrink_to(1 << 20);
        }
        let header = Header {
            index: self.id.index,
            // Frames are written one at a time, each after the one before is synced.
            synced: self.id.index - 1,
            time_ms,
            payload_bytes: body as u32 - HEADER_BYTES,
            table_bytes,
            effect_bytes,
            body_checksum: checksum(salt, self.id.offset, &bytes[body..]),
        };
        let checksum = header.encode(salt, self.id.offset, &mut bytes[..HEADER_BYTES as usize]);
        bytes.resize(header.size() as usize, 0);
        (FrameId { checksum, ..self.id }, bytes)
    }
}

/// A frame read back from the log, without its payloads' bytes.
#[derive(Debug)]
pub struct Frame {
    pub id: FrameId,
    pub time_ms: u64,
    /// In the order in which the effects use them.
    pub payloads: Vec<Location>,
    pub effects: Vec<u8>,
    /// On disk, padding included.
    pub size: u32,
    /// Which of `payloads` are known to fail their checksum.
    copied_damaged: Vec<usize>,
}

impl Frame {
    /// `body` is the table and the effects. `header` describes a frame within its file.
    pub(super) fn decode(id: FrameId, header: &Header, salt: u64, body: &[u8]) -> Option<Self> {
        if checksum(salt, id.offset, body) != header.body_checksum {
            return None;
        }
        let (table, effects) = body.split_at_checked(header.table_bytes as usize)?;
        let (mut payloads, mut copied_damaged) =
            (Vec::with_capacity(table.len() / TABLE_ENTRY_BYTES), Vec::new());
        let first = id.offset.checked_add(HEADER_BYTES)?;
        let mut offset = first;
        for mut entry in table.chunks_exact(TABLE_ENTRY_BYTES) {
            let (len, checksum) = (entry.get_u32_le(), entry.get_u32_le());
            if len & COPIED_DAMAGED != 0 {
                copied_damaged.push(payloads.len());
            }
            let len = len & !COPIED_DAMAGED;
            payloads.push(Location { segment: id.segment, offset, len, checksum });
            offset = offset.checked_add(len)?;
        }
        let (time_ms, size) = (header.time_ms, header.size() as u32);
        (offset - first == header.payload_bytes).then(|| Self {
            id,
            time_ms,
            payloads,
            effects: effects.to_vec(),
            size,
            copied_damaged,
        })
    }

    /// The error for a fault in this frame's effects.
    pub fn corrupt(&self, fault: impl std::fmt::Display) -> Error {
        segment::corrupt(&segment::name(self.id.segment), self.id.offset, fault)
    }

    /// Whether the `ordinal`th payload was sound when this frame was written.
    pub(super) fn was_sound(&self, ordinal: usize) -> bool {
        self.copied_damaged.binary_search(&ordinal).is_err()
    }
}
