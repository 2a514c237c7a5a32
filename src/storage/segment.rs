//! Segment files: a header block, then frames.

use std::{io, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    BLOCK, Disk, File, Frame, FrameId,
    frame::{HEADER_BYTES, Header},
    from_block, to_block,
};
use crate::model::{Error, Reason, Result};

pub const MAGIC: &[u8; 8] = b"stowqseg";

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SegmentHeader {
    pub store: u64,
    pub number: u32,
    pub first_index: u64,
    pub salt: u64,
    /// The file's size at its creation. It may grow, so a smaller file has been cut.
    pub size: u32,
}

impl SegmentHeader {
    pub fn encode(&self) -> Vec<u8> {
        to_block(MAGIC, self)
    }
}

#[derive(Clone)]
pub struct Segment {
    pub header: SegmentHeader,
    pub file: Arc<dyn File>,
    pub size: u32,
}

pub fn name(number: u32) -> String {
    format!("{number:010}.seg")
}

pub fn number(name: &str) -> Option<u32> {
    name.strip_suffix(".seg")?.parse().ok()
}

/// How messages name a place in a segment.
pub fn place(segment: u32, offset: u32) -> String {
    format!("log/{} at offset {offset}", name(segment))
}

/// The error for damage that the broker will not start on.
pub fn corrupt(file: &str, offset: u32, what: impl std::fmt::Display) -> Error {
    Reason::Corrupt.because(format!("log/{file} at offset {offset}: {what}"))
}

impl Segment {
    /// Opens the segment `number` and verifies its header.
    pub fn open(disk: &dyn Disk, number: u32) -> Result<Self> {
        let name = name(number);
        let file = disk.open(&name).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => corrupt(&name, 0, "the file is missing"),
            _ => Error::in_file(&name)(error),
        })?;
        let size = u32::try_from(file.size()?).unwrap_or(u32::MAX);
        let mut block = vec![0; size.min(BLOCK) as usize];
        file.read_at(&mut block, 0).map_err(Error::in_file(&name))?;
        let header: SegmentHeader = from_block(MAGIC, &block)
            .map_err(|fault| corrupt(&name, 0, format_args!("its header {fault}")))?;
        if header.number != number {
            return Err(corrupt(&name, 0, format_args!("it holds segment {}", header.number)));
        }
        Ok(Self { header, file, size })
    }

    /// Opens a segment whose header is lost, if its first frame can stand in for that.
    pub fn open_without_header(disk: &dyn Disk, number: u32) -> Option<Self> {
        let file = disk.open(&name(number)).ok()?;
        let size = u32::try_from(file.size().ok()?).ok()?;
        let header = SegmentHeader { store: 0, number, first_index: 0, salt: 0, size };
        let mut segment = Self { header, file, size };
        segment.header.salt = Header::salt_for(BLOCK, &segment.read(BLOCK, HEADER_BYTES).ok()?)?;
        // The salt was made to fit the frame's header, so it is the body that confirms it.
        segment.header.first_index = segment.frame_at(BLOCK).ok()??.id.index;
        Some(segment)
    }

    pub fn name(&self) -> String {
        name(self.header.number)
    }

    /// Reads `len` bytes at `offset`, or as many as the file has.
    pub fn read(&self, offset: u32, len: u32) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len.min(self.size.saturating_sub(offset)) as usize];
        self.file
            .read_at(&mut bytes, offset.into())
            .map_err(|error| Error::in_file(self.name())(error))?;
        Ok(bytes)
    }

    pub(super) fn header_at(&self, offset: u32) -> Result<Option<(Header, u32)>> {
        Ok(Header::decode(self.header.salt, offset, &self.read(offset, HEADER_BYTES)?))
    }

    /// The frame at `offset`, if all of it but the payloads passes its checksums.
    pub fn frame_at(&self, offset: u32) -> Result<Option<Frame>> {
        let Some((header, checksum)) = self.header_at(offset)? else { return Ok(None) };
        if u64::from(offset) + header.size() > self.size.into() {
            return Ok(None);
        }
        let id = FrameId { index: header.index, segment: self.header.number, offset, checksum };
        let body_offset = offset + HEADER_BYTES + header.payload_bytes;
        let body = self.read(body_offset, header.table_bytes + header.effect_bytes)?;
        Ok(Frame::decode(id, &header, self.header.salt, &body))
    }

    /// The ordinals of the payloads in `frame` that fail their checksums.
    pub fn damaged_payloads(&self, frame: &Frame) -> Result<Vec<usize>> {
        let bytes = self.read(frame.id.offset, frame.size)?;
        let damaged = frame.payloads.iter().enumerate().filter(|(_, at)| {
            let start = (at.offset - frame.id.offset) as usize;
            crc32fast::hash(&bytes[start..][..at.len as usize]) != at.checksum
        });
        Ok(damaged.map(|(ordinal, _)| ordinal).collect())
    }

    /// The first valid frame header at or after the block boundary `from`, and its offset.
    pub(super) fn next_header(&self, from: u32) -> Result<Option<(u32, Header)>> {
        const CHUNK: u32 = 64 * BLOCK;
        for start in (from..self.size).step_by(CHUNK as usize) {
            for (n, block) in self.read(start, CHUNK)?.chunks(BLOCK as usize).enumerate() {
                let offset = start + n as u32 * BLOCK;
                if let Some((header, _)) = Header::decode(self.header.salt, offset, block) {
                    return Ok(Some((offset, header)));
                }
            }
        }
        Ok(None)
    }
}
