//! The end of the log that is still in memory: the open frame, and sealed frames not yet synced.

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;

use super::{
    BLOCK, FrameId, Log, OpenFrame, Payload, Reserve,
    scan::LogEnd,
    segment::{Segment, SegmentHeader},
    space::{Space, Spare},
};
use crate::model::{Location, Reason, Result};

/// No frame may take a segment past this, so that offsets fit in 32 bits.
const MAX_SEGMENT_BYTES: u64 = 2 << 30;
/// A frame buffer is kept for reuse up to this size.
const KEPT_BUFFER_BYTES: usize = 4 << 20;

/// What a transaction needs of the log.
pub trait Journal {
    /// Claims room for about `bytes` more in the open frame, before anything is added to it.
    fn claim(&mut self, reserve: Reserve, bytes: usize, now_ms: u64) -> Result<()>;
    fn frame(&mut self) -> &mut OpenFrame;
    /// The last frame that holds anything.
    fn observed(&self) -> u64;
    /// Reads a payload, whether or not it has been written yet.
    fn read(&self, at: Location) -> Result<Payload>;
    /// Says that a transaction has ended, so the next may go into another frame.
    fn end_transaction(&mut self, now_ms: u64);
}

/// A finished frame on its way to the disk.
pub struct Sealed {
    pub id: FrameId,
    pub bytes: Vec<u8>,
    /// The segment that must be made first, and the spare to make it from.
    pub(super) begins: Option<(SegmentHeader, Spare)>,
}

pub struct Tail {
    log: Arc<Log>,
    pub space: Space,
    salts: fastrand::Rng,
    segment: Segment,
    /// Set until the first frame of `segment` is sealed.
    unborn: Option<Spare>,
    open: OpenFrame,
    unsynced: VecDeque<Arc<Sealed>>,
    unsynced_bytes: usize,
    spare_buffer: Vec<u8>,
    last_sealed: FrameId,
    /// How far the log has advanced since it was opened.
    pub written_bytes: u64,
    pub refused_claims: u64,
}

impl Tail {
    /// Continues `log` from `end`, in a new segment if it has none, ends in a torn frame, or
    /// was written with larger segments, which would take long to fill and be reclaimed.
    pub fn new(
        log: Arc<Log>,
        mut space: Space,
        end: LogEnd,
        seed: u64,
        now_ms: u64,
    ) -> Result<Self> {
        space.largest_segment_bytes = log.largest_segment_bytes();
        let mut salts = fastrand::Rng::with_seed(seed);
        let (segment, unborn, offset) = match log.newest() {
            Some(segment) => (segment, None, end.offset),
            None => {
                let spare = space.take(now_ms).ok_or_else(disk_full)?;
                (
                    log.adopt(&spare, 1, end.next_index, salts.u64(..), space.segment_bytes),
                    Some(spare),
                    BLOCK,
                )
            }
        };
        let mut open = OpenFrame::default();
        let id =
            FrameId { index: end.next_index, segment: segment.header.number, offset, checksum: 0 };
        open.start(id, Vec::new());
        let mut tail = Self {
            log,
            space,
            salts,
            segment,
            unborn,
            open,
            unsynced: VecDeque::new(),
            unsynced_bytes: 0,
            spare_buffer: Vec::new(),
            last_sealed: end.last,
            written_bytes: 0,
            refused_claims: 0,
        };
        if end.torn_bytes > 0 || tail.segment.header.size > tail.space.segment_bytes {
            tail.roll(now_ms);
        }
        tail.end_transaction(now_ms);
        Ok(tail)
    }

    pub fn last_sealed(&self) -> FrameId {
        self.last_sealed
    }

    /// What has been accepted and is not yet durable.
    pub fn pending_bytes(&self) -> usize {
        self.unsynced_bytes + self.open.len()
    }

    /// `written_bytes` with the open frame. While that is empty, even its header is owed to nobody.
    pub fn accepted_bytes(&self) -> u64 {
        self.written_bytes + if self.open.is_empty() { 0 } else { self.open.len() as u64 }
    }

    /// How much the open frame can take before its file must grow.
    pub fn room_bytes(&self) -> usize {
        u64::from(self.segment.size).saturating_sub(self.end_offset()) as usize
    }

    /// Whether the log has moved on to a segment that no frame has begun yet.
    pub fn is_between_segments(&self) -> bool {
        self.unborn.is_some()
    }

    /// Closes the open frame, if it holds anything.
    pub fn seal(&mut self, now_ms: u64) {
        if !self.open.is_empty() {
            self.seal_even_if_empty(now_ms);
            self.end_transaction(now_ms);
        }
    }

    /// Adds a frame, empty if need be. Its being on disk proves that those before it were synced.
    pub fn mark(&mut self, now_ms: u64) {
        if self.claim(Reserve::Reclaim, 0, now_ms).is_ok() {
            self.seal_even_if_empty(now_ms);
            self.end_transaction(now_ms);
        }
    }

    fn seal_even_if_empty(&mut self, now_ms: u64) {
        let (id, bytes) = self.open.seal(self.segment.header.salt, now_ms);
        let next = FrameId { index: id.index + 1, offset: id.offset + bytes.len() as u32, ..id };
        self.open.start(next, std::mem::take(&mut self.spare_buffer));
        // Effects that were larger than their claim grow the file as they are written.
        self.note_size(next.offset);
        self.last_sealed = id;
        self.unsynced_bytes += bytes.len();
        self.written_bytes += bytes.len() as u64;
        let begins = self.unborn.take().map(|spare| (self.segment.header, spare));
        self.unsynced.push_back(Arc::new(Sealed { id, bytes, begins }));
    }

    /// The frame to write next, now that those through `durable` are on disk.
    pub fn next_to_write(&mut self, durable: u64, now_ms: u64) -> Option<Arc<Sealed>> {
        while let Some(frame) = self.unsynced.pop_front_if(|frame| frame.id.index <= durable) {
            self.unsynced_bytes -= frame.bytes.len();
            if let Some(frame) = Arc::into_inner(frame)
                && frame.bytes.capacity() <= KEPT_BUFFER_BYTES
            {
                self.spare_buffer = frame.bytes;
            }
        }
        if self.unsynced.is_empty() {
            self.seal(now_ms);
        }
        self.unsynced.front().cloned()
    }

    /// Moves on to a new segment. With no spare, the present one goes on for as long as it can.
    fn roll(&mut self, now_ms: u64) -> bool {
        let Some(spare) = self.space.take(now_ms) else { return false };
        if !self.open.is_empty() {
            self.seal_even_if_empty(now_ms);
        }
        let (number, index) = (self.segment.header.number + 1, self.open.id.index);
        self.segment =
            self.log.adopt(&spare, number, index, self.salts.u64(..), self.space.segment_bytes);
        self.unborn = Some(spare);
        self.open.id = FrameId { index, segment: number, offset: BLOCK, checksum: 0 };
        true
    }

    fn note_size(&mut self, size: u32) {
        if size > self.segment.size {
            self.space.log_bytes += u64::from(size - self.segment.size);
            self.space.largest_segment_bytes = self.space.largest_segment_bytes.max(size);
            self.segment.size = size;
            self.log.note_size(self.segment.header.number, size);
        }
    }

    fn end_offset(&self) -> u64 {
        u64::from(self.open.id.offset) + self.open.len() as u64
    }
}

fn disk_full() -> crate::model::Error {
    Reason::DiskFull
        .because("the disk is full; consume, trim or delete messages, or add space, and retry")
}

impl Journal for Tail {
    fn claim(&mut self, reserve: Reserve, bytes: usize, now_ms: u64) -> Result<()> {
        if !self.space.admits(reserve, now_ms) {
            self.refused_claims += 1;
            return Err(disk_full());
        }
        let needed = (self.end_offset() + bytes as u64).next_multiple_of(BLOCK.into());
        let Some(growth @ 1..) = needed.checked_sub(self.segment.size.into()) else {
            return Ok(());
        };
        if needed > MAX_SEGMENT_BYTES {
            return Err(
                Reason::LimitExceeded.because("one transaction cannot write over 2 GiB; split it")
            );
        }
        // A frame never spans segments, so a large one grows its file. On a full disk, those who
        // may use the reserve pay for that with a spare.
        let mut grown = (reserve != Reserve::Producer
            || self.space.has_room_to_produce(growth, needed as u32))
            && self.segment.file.resize(needed).is_ok();
        let fits_a_new_segment = bytes + 2 * BLOCK as usize <= self.space.segment_bytes as usize;
        // Reclaim claims only between transactions, so it can move on instead, and lose no spare.
        if !grown && reserve == Reserve::Reclaim && fits_a_new_segment && self.roll(now_ms) {
            return Ok(());
        }
        if !grown
            && reserve != Reserve::Producer
            && let Some(spare) = self.space.surrender(reserve)
        {
            grown = self.log.delete(spare).is_ok() && self.segment.file.resize(needed).is_ok();
        }
        if !grown {
            self.refused_claims += 1;
            return Err(disk_full());
        }
        self.note_size(needed as u32);
        Ok(())
    }

    fn frame(&mut self) -> &mut OpenFrame {
        &mut self.open
    }

    fn observed(&self) -> u64 {
        self.open.id.index - u64::from(self.open.is_empty())
    }

    fn read(&self, at: Location) -> Result<Payload> {
        let sealed = self.unsynced.iter().map(|frame| (frame.id, &frame.bytes));
        let in_memory = sealed.chain([(self.open.id, &self.open.bytes)]).find_map(|(id, bytes)| {
            let start = at.offset.checked_sub(id.offset).filter(|_| at.segment == id.segment)?;
            bytes.get(start as usize..(start + at.len) as usize)
        });
        match in_memory {
            Some(bytes) => Ok(Payload::verify(Bytes::copy_from_slice(bytes), at)),
            None => Ok(self.log.read(&[at])?.remove(0)),
        }
    }

    fn end_transaction(&mut self, now_ms: u64) {
        // Leaving a margin unused lets most transactions fit without growing the file.
        let size = self.segment.header.size;
        if self.end_offset() > u64::from(size - (size / 64).max(BLOCK)) {
            self.roll(now_ms);
        }
    }
}
