//! Reads a log as it was left, and tells a torn tail from corruption. Nothing here changes it.

use super::{
    BLOCK, Disk, Frame, FrameId, Stamp,
    manifest::{self, ManifestFile},
    segment::{self, Segment, corrupt},
};
use crate::model::{Error, Location, Result};

/// The files of a log, with their headers verified.
#[derive(Default)]
pub struct Found {
    /// `None` in a new directory.
    pub(super) manifest: Option<ManifestFile>,
    pub(super) segments: Vec<Segment>,
    /// Spares, and segments that a crash left half made or half retired.
    pub(super) leftovers: Vec<String>,
}

impl Found {
    /// Syncs what a dead process may have left in the cache, so that nothing is served from it
    /// that a power cut could still take back.
    pub fn open(disk: &dyn Disk) -> Result<Self> {
        Self::open_past_damage(disk, Err)
    }

    /// Like `open`, but goes on with what is left for as long as `damaged` lets it.
    pub fn open_past_damage(
        disk: &dyn Disk,
        mut damaged: impl FnMut(Error) -> Result<()>,
    ) -> Result<Self> {
        disk.sync_dir()?;
        let mut names = disk.list()?;
        names.sort();
        let numbers: Vec<_> = names.iter().filter_map(|name| segment::number(name)).collect();
        let opened = match (names.iter().any(|name| name == manifest::NAME), &numbers[..]) {
            (true, _) => ManifestFile::open(disk),
            (false, []) => return Ok(Self::default()),
            (false, _) => Err(corrupt(manifest::NAME, 0, "the file is missing")),
        };
        let manifest = opened.map(Some).or_else(|error| damaged(error).map(|()| None))?;
        let (oldest, mut newest) = match manifest.as_ref().map(ManifestFile::get) {
            Some(manifest) => (manifest.oldest, manifest.newest),
            None => (*numbers.first().unwrap_or(&1), *numbers.last().unwrap_or(&0)),
        };
        for &number in &numbers[numbers.partition_point(|number| *number <= newest)..] {
            match Segment::open(disk, number).and_then(|segment| segment.header_at(BLOCK)) {
                Ok(None) => continue,
                Ok(Some(_)) => {
                    let what = "it has frames, but the manifest is older";
                    damaged(corrupt(&segment::name(number), BLOCK, what))?
                }
                Err(error) => damaged(error)?,
            }
            newest = number;
        }

        let mut found = Self { manifest, ..Self::default() };
        let mut next = Some(oldest);
        while let Some(number) = next.filter(|number| *number <= newest) {
            found.add_segment(disk, number, &mut damaged)?;
            // Of a run of missing files, the first is enough to name.
            next = match numbers.binary_search(&number) {
                Ok(_) => number.checked_add(1),
                Err(after) => numbers.get(after).copied(),
            };
        }
        if let Some(Segment { file, .. }) = found.segments.last() {
            // After a failed sync, cached pages can look clean and yet not be on the device.
            file.sync()
                .and_then(|()| file.forget_cache())
                .map_err(Error::in_file("the newest segment"))?;
        }
        names.retain(|name| match segment::number(name) {
            Some(number) => !(oldest..=newest).contains(&number),
            None => super::space::is_spare(name),
        });
        Ok(Self { leftovers: names, ..found })
    }

    fn add_segment(
        &mut self,
        disk: &dyn Disk,
        number: u32,
        mut damaged: impl FnMut(Error) -> Result<()>,
    ) -> Result<()> {
        let segment = match Segment::open(disk, number) {
            Ok(segment) => segment,
            Err(error) => {
                damaged(error)?;
                // A recycled file may begin with a frame of its former life.
                let least = self.segments.last().map_or(0, |last| last.header.first_index);
                let rescued = Segment::open_without_header(disk, number);
                self.segments.extend(rescued.filter(|it| it.header.first_index >= least));
                return Ok(());
            }
        };
        if self.store().is_some_and(|store| store != segment.header.store) {
            return damaged(corrupt(&segment.name(), 0, "it belongs to another data directory"));
        }
        if segment.size < segment.header.size {
            let cut = format_args!("the file was cut short of its {} bytes", segment.header.size);
            damaged(corrupt(&segment.name(), segment.size, cut))?;
        }
        self.segments.push(segment);
        Ok(())
    }

    pub fn has_one_manifest_copy(&self) -> bool {
        self.manifest.as_ref().is_some_and(|file| file.has_one_copy)
    }

    fn segment(&self, number: u32) -> &Segment {
        &self.segments[self.segments.partition_point(|segment| segment.header.number < number)]
    }

    /// The bytes of a payload of one of this log's frames.
    pub fn read(&self, at: Location) -> Result<Vec<u8>> {
        self.segment(at.segment).read(at.offset, at.len)
    }

    /// Those of a frame of this log that fail their checksums or cannot be read.
    pub fn damaged_payloads(&self, frame: &Frame) -> Vec<Location> {
        match self.segment(frame.id.segment).damaged_payloads(frame) {
            Ok(ordinals) => ordinals.into_iter().map(|ordinal| frame.payloads[ordinal]).collect(),
            Err(_) => {
                let checksum = |at| self.read(at).map(|bytes| crc32fast::hash(&bytes));
                frame
                    .payloads
                    .iter()
                    .copied()
                    .filter(|at| checksum(*at) != Ok(at.checksum))
                    .collect()
            }
        }
    }

    /// The id that ties a data directory's files together.
    pub fn store(&self) -> Option<u64> {
        self.manifest.as_ref().map(|file| file.get().store)
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// Deletes a spare, if there is one, for its space.
    pub fn surrender_spare(&mut self, disk: &dyn Disk) -> std::io::Result<()> {
        self.leftovers
            .pop()
            .map_or(Ok(()), |name| disk.remove(&name).and_then(|()| disk.sync_dir()))
    }

    /// Every frame. The log is corrupt unless it gets as far as the frame `reaches`.
    pub fn frames(&self, reaches: u64) -> Frames<'_> {
        let manifest = self.manifest.as_ref().map_or(0, |file| file.get().reaches);
        Frames {
            segments: &self.segments,
            offset: BLOCK,
            index: self.segments.first().map_or(1, |segment| segment.header.first_index),
            reaches: reaches.max(manifest),
            last: FrameId::default(),
            torn_bytes: 0,
        }
    }

    /// The frames after `stamp`, if this log has the very frame that it names.
    pub fn frames_after(&self, stamp: Stamp) -> Result<Option<Frames<'_>>> {
        let FrameId { segment, offset, .. } = stamp.frame;
        let Some(at) = self.segments.iter().position(|s| s.header.number == segment) else {
            return Ok(None);
        };
        let frame = self.segments[at].frame_at(offset)?.filter(|frame| frame.id == stamp.frame);
        Ok(frame.map(|frame| Frames {
            segments: &self.segments[at..],
            offset: offset + frame.size,
            index: frame.id.index + 1,
            last: frame.id,
            ..self.frames(0)
        }))
    }
}

/// A reader of frames, in order.
pub struct Frames<'a> {
    /// Those not yet finished.
    segments: &'a [Segment],
    offset: u32,
    index: u64,
    reaches: u64,
    last: FrameId,
    torn_bytes: u32,
}

/// Where a log ends.
#[derive(Clone, Copy, Debug)]
pub struct LogEnd {
    pub last: FrameId,
    pub(super) next_index: u64,
    /// In the newest segment.
    pub offset: u32,
    /// The size of the torn frame that lies there, or 0.
    pub torn_bytes: u32,
}

impl Frames<'_> {
    /// The next frame, or `None` at the log's end.
    pub fn read(&mut self) -> Result<Option<Frame>> {
        while let [_, next, ..] = self.segments
            && next.header.first_index == self.index
        {
            (self.segments, self.offset) = (&self.segments[1..], BLOCK);
        }
        let Some(segment) = self.segments.first() else {
            return match self.index <= self.reaches {
                true => Err(corrupt(manifest::NAME, 0, self.missing())),
                false => Ok(None),
            };
        };
        let known_synced = self.segments.len() > 1 || self.index <= self.reaches;

        if let Some(frame) =
            segment.frame_at(self.offset)?.filter(|frame| frame.id.index == self.index)
        {
            let after = self.offset + frame.size;
            // A payload that fails in a synced frame is that message's damage, found when it is
            // read. In a frame that may never have been synced, it means the write was torn.
            if known_synced
                || segment.header_at(after)?.is_some_and(|(next, _)| next.synced >= self.index)
                || !segment.damaged_payloads(&frame)?.into_iter().any(|n| frame.was_sound(n))
            {
                (self.offset, self.index, self.last) =
                    (after, self.index.saturating_add(1), frame.id);
                return Ok(Some(frame));
            }
        }

        let mut from = self.offset;
        while let Some((offset, header)) = segment.next_header(from)? {
            if header.synced >= self.index {
                let what = format_args!("frame {} is damaged, and was synced", self.index);
                return Err(corrupt(&segment.name(), self.offset, what));
            }
            if offset == self.offset {
                self.torn_bytes = header.size().min(u32::MAX.into()) as u32;
            }
            from = offset + BLOCK;
        }
        match known_synced {
            true => Err(corrupt(&segment.name(), self.offset, self.missing())),
            false => Ok(None),
        }
    }

    /// Like `read`, but after an error it goes on from the next frame that has a sound header.
    pub fn read_past_damage(&mut self) -> Option<Result<Frame>> {
        let frame = self.read().transpose()?;
        if frame.is_err() {
            self.skip();
        }
        Some(frame)
    }

    fn skip(&mut self) {
        self.torn_bytes = 0;
        if let [segment, later @ ..] = self.segments {
            let next_index = later.first().map(|next| next.header.first_index);
            let indexes = self.index.saturating_add(1)..next_index.unwrap_or(u64::MAX);
            let found = (self.offset..segment.size).step_by(BLOCK as usize).find_map(|offset| {
                let (header, _) = segment.header_at(offset).ok()??;
                indexes.contains(&header.index).then_some((offset, header.index))
            });
            match found {
                Some(frame) => (self.offset, self.index) = frame,
                None => {
                    (self.segments, self.offset) = (later, BLOCK);
                    self.index = next_index.unwrap_or(self.index);
                }
            }
        }
        if self.segments.is_empty() {
            (self.index, self.reaches) = (self.index.max(1), 0);
        }
    }

    /// Of the files, which may end in unused space.
    pub fn bytes_left(&self) -> u64 {
        let sizes = self.segments.iter().map(|segment| u64::from(segment.size));
        sizes.sum::<u64>().saturating_sub(self.offset.into())
    }

    fn missing(&self) -> String {
        let next_segment =
            self.segments.get(1).map(|next| next.header.first_index.saturating_sub(1));
        let last = next_segment.unwrap_or(self.reaches);
        format!("frames {} to {last} were synced, and are missing or damaged", self.index)
    }

    /// Meaningful once `read` has returned `None`.
    pub fn end(&self) -> LogEnd {
        let Self { last, index: next_index, offset, torn_bytes, .. } = *self;
        LogEnd { last, next_index, offset, torn_bytes }
    }
}
