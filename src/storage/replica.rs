//! The files of another log, which is this one as it stood at some frame.

use super::{
    FrameId, Log,
    manifest::{self, Manifest},
    segment::{self, Segment},
};
use crate::model::Result;

pub struct Replica {
    /// Each with how much of it is wanted.
    segments: Vec<(Segment, u32)>,
    manifest: Vec<u8>,
}

/// The next bytes of a file.
pub struct Piece {
    pub file: String,
    /// What the bytes leave of this size is zeros.
    pub file_size: u32,
    pub bytes: Vec<u8>,
    pub ends_file: bool,
}

impl Replica {
    /// From the segment `oldest` through the durable frame `last`. They must be pinned.
    pub fn new(log: &Log, oldest: u32, last: FrameId) -> Result<Self> {
        let segments = (oldest..=last.segment).map(|number| {
            let segment = log.segment(number).expect("it is pinned");
            let end = match number == last.segment {
                true => segment.frame_at(last.offset)?.map(|frame| last.offset + frame.size),
                false => Some(segment.size),
            };
            let damaged = || segment::corrupt(&segment.name(), last.offset, "a frame is damaged");
            let end = end.ok_or_else(damaged)?;
            Ok((segment, end))
        });
        let manifest =
            Manifest { store: log.store(), oldest, newest: last.segment, reaches: last.index };
        Ok(Self { segments: segments.collect::<Result<_>>()?, manifest: manifest.encode() })
    }

    pub fn total_bytes(&self) -> u64 {
        self.segments.iter().map(|(_, end)| u64::from(*end)).sum::<u64>()
            + self.manifest.len() as u64
    }

    /// Reads from the `n`th file. The manifest is the last, so that no broker opens a part of them.
    pub fn read(&self, n: usize, offset: u32, max_bytes: u32) -> Result<Option<Piece>> {
        let Some((segment, end)) = self.segments.get(n) else {
            return Ok((n == self.segments.len()).then(|| Piece {
                file: manifest::NAME.into(),
                file_size: self.manifest.len() as u32,
                bytes: self.manifest.clone(),
                ends_file: true,
            }));
        };
        Ok(Some(Piece {
            file: segment.name(),
            file_size: segment.header.size.max(*end),
            bytes: segment.read(offset, max_bytes.min(end - offset))?,
            ends_file: end - offset <= max_bytes,
        }))
    }
}
