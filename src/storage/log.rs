//! The log on disk: writing frames, reading payloads, and retiring segments.

use std::{
    collections::BTreeMap,
    io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};

use super::{
    Disk, File, Found, FrameId, SpaceConfig,
    manifest::{Manifest, ManifestFile},
    scan::LogEnd,
    segment::{self, Segment, SegmentHeader},
    space::{Space, Spare},
    tail::Sealed,
};
use crate::model::{Error, Location, Message, Reason, Result};

/// Payloads this close together are fetched by one read.
const MAX_GAP_BYTES: u32 = 512;
/// More reads than this, even from the cache, keep a worker from its other connections.
const MAX_QUICK_READS: usize = 48;
/// A sync into blocks never written before must also write the file's own metadata, which
/// dominates a small frame's cost. So a small frame writes zeros ahead, for those that follow.
const SMALL_FRAME_BYTES: usize = 256 << 10;
/// It takes this many small frames in a row, since a large one would overwrite the zeros unused.
const SMALL_RUN: u32 = 8;
static ZEROS: [u8; 512 << 10] = [0; _];

/// A payload as it was read.
#[derive(Clone, Debug)]
pub enum Payload {
    Sound(Message),
    /// The bytes fail the checksum of the location.
    Damaged(Bytes, Location),
}

impl Payload {
    pub(super) fn verify(bytes: Bytes, at: Location) -> Self {
        match crc32fast::hash(&bytes) == at.checksum {
            true => Self::Sound(Message::from_payload(bytes)),
            false => Self::Damaged(bytes, at),
        }
    }

    pub fn bytes(&self) -> &Bytes {
        match self {
            Self::Sound(message) => message.payload(),
            Self::Damaged(bytes, _) => bytes,
        }
    }

    pub fn sound(self) -> Option<Message> {
        match self {
            Self::Sound(message) => Some(message),
            Self::Damaged(..) => None,
        }
    }

    /// The message, or an error that names it as `id` does and says where the damage is.
    pub fn message(self, id: impl FnOnce() -> String) -> Result<Message> {
        match self {
            Self::Sound(message) => Ok(message),
            Self::Damaged(_, at) => Err(Reason::Damaged.because(format!(
                "message {} fails its checksum in {}; delete it or read around it",
                id(),
                segment::place(at.segment, at.offset)
            ))),
        }
    }
}

pub struct Log {
    disk: Arc<dyn Disk>,
    store: u64,
    manifest: Mutex<ManifestFile>,
    /// Includes the segment that the tail is about to begin, and those retired but still pinned.
    segments: RwLock<BTreeMap<u32, Segment>>,
    /// How far the segment being written has been written before, and how many small frames have
    /// followed the last large one. Only the writer uses them.
    prewritten: AtomicU32,
    small_frames: AtomicU32,
}

impl Log {
    /// Takes over a log that has been read to its `end`, or starts the log `new_store`.
    pub fn open(
        disk: Arc<dyn Disk>,
        found: Found,
        end: LogEnd,
        config: SpaceConfig,
        new_store: u64,
    ) -> Result<(Self, Space)> {
        let mut manifest = match found.manifest {
            Some(manifest) => manifest,
            None => ManifestFile::create(&*disk, new_store)?,
        };
        // Both copies must agree before anything is done on the word of one.
        manifest.update(|manifest| manifest.reaches = end.next_index - 1)?;
        if let Some(newest) = found.segments.last().filter(|_| end.torn_bytes > 0) {
            save_torn(&*disk, newest, end);
        }
        let log_bytes = found.segments.iter().map(|segment| u64::from(segment.size)).sum();
        let former_bytes = found.segments.last().map_or(0, |segment| segment.header.size);
        let space = Space::new(disk.clone(), config, log_bytes, former_bytes, found.leftovers)?;
        let segments = found.segments.into_iter().map(|segment| (segment.header.number, segment));
        let log = Self {
            disk,
            store: manifest.get().store,
            manifest: Mutex::new(manifest),
            segments: RwLock::new(segments.collect()),
            prewritten: AtomicU32::new(0),
            small_frames: AtomicU32::new(SMALL_RUN),
        };
        Ok((log, space))
    }

    pub fn store(&self) -> u64 {
        self.store
    }

    pub fn manifest(&self) -> Manifest {
        self.manifest.lock().get()
    }

    pub fn segment(&self, number: u32) -> Option<Segment> {
        self.segments.read().get(&number).cloned()
    }

    pub fn segment_count(&self) -> usize {
        self.segments.read().len()
    }

    /// The time of the frame that holds a payload, which must be durable and pinned.
    pub fn written_ms(&self, at: Location) -> Option<u64> {
        let segment = self.segment(at.segment)?;
        let mut blocks = (1..=at.offset / super::BLOCK).rev();
        blocks.find_map(|block| Some(segment.header_at(block * super::BLOCK).ok()??.0.time_ms))
    }

    /// The size of the log from the start of `segment` up to the frame `last`.
    pub fn bytes_from(&self, segment: u32, last: FrameId) -> u64 {
        let segments = self.segments.read();
        let whole =
            segments.range(segment..last.segment).map(|(_, segment)| u64::from(segment.size));
        whole.sum::<u64>() + u64::from(last.offset)
    }

    pub fn largest_segment_bytes(&self) -> u32 {
        self.segments.read().values().map(|segment| segment.size).max().unwrap_or(0)
    }

    pub(super) fn newest(&self) -> Option<Segment> {
        self.segments.read().values().next_back().cloned()
    }

    /// Lets `spare` stand for a segment that its first frame will create.
    pub(super) fn adopt(
        &self,
        spare: &Spare,
        number: u32,
        first_index: u64,
        salt: u64,
        size: u32,
    ) -> Segment {
        let header = SegmentHeader { store: self.store, number, first_index, salt, size };
        let segment = Segment { header, file: spare.file.clone(), size };
        self.segments.write().insert(number, segment.clone());
        segment
    }

    pub(super) fn note_size(&self, number: u32, size: u32) {
        self.segments.write().entry(number).and_modify(|segment| segment.size = size);
    }

    /// Makes `frame` durable. After an error nothing is known of it, and the log must not be used.
    pub fn write(&self, frame: &Sealed) -> io::Result<()> {
        if let Some((header, spare)) = &frame.begins {
            self.begin_segment(header, spare)?;
        }
        let Segment { file, header, .. } =
            self.segment(frame.id.segment).expect("the tail adopted it");
        file.write_at(&frame.bytes, frame.id.offset.into())?;
        let end = frame.id.offset + frame.bytes.len() as u32;
        let is_small = frame.bytes.len() < SMALL_FRAME_BYTES;
        let run = if is_small { SMALL_RUN.min(self.small_frames.load(Relaxed) + 1) } else { 0 };
        self.small_frames.store(run, Relaxed);
        if run == SMALL_RUN && end >= self.prewritten.load(Relaxed) {
            let ahead = header.size.saturating_sub(end).min(ZEROS.len() as u32);
            file.write_at(&ZEROS[..ahead as usize], end.into())?;
            self.prewritten.store(end + ahead, Relaxed);
        }
        file.sync()
    }

    /// The header and the name are durable before the manifest requires them, and the manifest
    /// before any frame, so a file that the manifest does not name never holds anything.
    fn begin_segment(&self, header: &SegmentHeader, spare: &Spare) -> io::Result<()> {
        spare.file.write_at(&header.encode(), 0)?;
        spare.file.sync()?;
        self.disk.rename(&spare.name, &segment::name(header.number))?;
        self.disk.sync_dir()?;
        self.prewritten.store(if spare.recycled { header.size } else { 0 }, Relaxed);
        self.manifest.lock().update(|manifest| {
            manifest.newest = header.number;
            manifest.reaches = header.first_index - 1;
        })
    }

    /// Records that the log reaches the durable frame `reaches` and begins no earlier than the
    /// segment `oldest`. Those before it stay readable until they are recycled.
    pub fn advance(&self, oldest: u32, reaches: u64) -> io::Result<()> {
        self.manifest.lock().update(|manifest| {
            manifest.oldest = manifest.oldest.max(oldest);
            manifest.reaches = manifest.reaches.max(reaches);
        })
    }

    /// Turns a retired segment that no reader needs into the spare `name`, of `size` bytes.
    /// Also returns the size that it had.
    pub fn recycle(
        &self,
        number: u32,
        name: String,
        size: u32,
    ) -> io::Result<(u32, Option<Spare>)> {
        let segment = self.segments.write().remove(&number).expect("a retired segment is open");
        self.disk.rename(&segment.name(), &name)?;
        self.disk.sync_dir()?;
        let spare = Spare { name, file: segment.file, recycled: segment.size >= size };
        if segment.size == size || spare.file.resize(size.into()).is_ok() {
            return Ok((segment.size, Some(spare)));
        }
        self.delete(spare).map(|()| (segment.size, None))
    }

    pub fn delete(&self, spare: Spare) -> io::Result<()> {
        self.disk.remove(&spare.name)?;
        self.disk.sync_dir()
    }

    /// Reads payloads that are durable and pinned, neighbours together.
    pub fn read(&self, locations: &[Location]) -> Result<Vec<Payload>> {
        self.read_with(locations, |file, buffer, offset| file.read_at(buffer, offset))
    }

    /// Like `read`, but gives up rather than wait for the device or make many reads.
    pub fn read_cached(&self, locations: &[Location]) -> Option<Vec<Payload>> {
        if runs(locations).nth(MAX_QUICK_READS).is_some() {
            return None;
        }
        let read = |file: &dyn File, buffer: &mut [u8], offset| match file
            .read_cached_at(buffer, offset)
        {
            true => Ok(()),
            false => Err(io::ErrorKind::WouldBlock.into()),
        };
        self.read_with(locations, read).ok()
    }

    fn read_with(
        &self,
        locations: &[Location],
        read: impl Fn(&dyn File, &mut [u8], u64) -> io::Result<()>,
    ) -> Result<Vec<Payload>> {
        let runs: Vec<_> = runs(locations).collect();
        let files: Vec<_> = {
            let segments = self.segments.read();
            let file =
                |(_, run): &(_, &[Location])| Some(segments.get(&run[0].segment)?.file.clone());
            runs.iter().map(file).collect()
        };
        let mut buffer = vec![0; runs.iter().map(|(bytes, _)| bytes.len()).sum()];
        let mut unread = &mut buffer[..];
        for ((bytes, run), file) in runs.iter().zip(files) {
            let part = unread.split_off_mut(..bytes.len()).expect("the buffer holds every run");
            file.ok_or_else(|| io::ErrorKind::NotFound.into())
                .and_then(|file| read(&*file, part, bytes.start.into()))
                .map_err(|error| Error::in_file(segment::name(run[0].segment))(error))?;
        }
        let (buffer, mut start) = (Bytes::from(buffer), 0);
        let mut payloads = Vec::with_capacity(locations.len());
        for (bytes, run) in runs {
            payloads.extend(run.iter().map(|at| {
                let from = start + (at.offset - bytes.start) as usize;
                Payload::verify(buffer.slice(from..from + at.len as usize), *at)
            }));
            start += bytes.len();
        }
        Ok(payloads)
    }
}

/// Splits `locations` into runs of neighbours, each with the bytes of its segment that hold it.
fn runs(mut locations: &[Location]) -> impl Iterator<Item = (Range<u32>, &[Location])> {
    std::iter::from_fn(move || {
        let first = *locations.first()?;
        let mut bytes = first.offset..first.end();
        let together = locations.iter().take_while(|at| {
            let near = at.segment == first.segment
                && at.offset <= bytes.end + MAX_GAP_BYTES
                && bytes.start <= at.end() + MAX_GAP_BYTES;
            if near {
                bytes = bytes.start.min(at.offset)..bytes.end.max(at.end());
            }
            near
        });
        let run = locations.split_off(..together.count())?;
        Some((bytes, run))
    })
}

/// Keeps a torn frame's bytes for whoever wants to look. No reply ever depended on them, so a
/// failure here, as on a full disk, does not stop the broker.
fn save_torn(disk: &dyn Disk, segment: &Segment, end: LogEnd) {
    let name = format!("frame-{}.torn", end.next_index);
    let save = || -> Result<()> {
        let file = disk.create(&name)?;
        file.write_at(&segment.read(end.offset, end.torn_bytes)?, 0)?;
        Ok(file.sync().and_then(|()| disk.sync_dir())?)
    };
    let (file, offset) = (segment.name(), end.offset);
    match save() {
        Ok(()) => tracing::warn!(file, offset, saved_as = name, "dropped a torn frame"),
        Err(error) => {
            tracing::warn!(file, offset, %error, "dropped a torn frame and could not save it")
        }
    }
}
