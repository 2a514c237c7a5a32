//! Disk space, held as spare segment files so that no other program can take it.

use std::{collections::VecDeque, io, sync::Arc};

use super::{BLOCK, Disk, File};

const MAX_SEGMENT_BYTES: u64 = 32 << 20;
const MIN_SEGMENT_BYTES: u64 = 256 << 10;
/// More recycled files than this are given back to the file system.
const MAX_SPARES: usize = 7;
/// Producers leave free this fraction of the log's size.
const CONSUMERS_SHARE: u64 = 16;
/// How long a full disk is left alone before it is asked again.
const RETRY_MS: u64 = 100;

/// Whose space a write draws on. Each must leave the spares of those below it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reserve {
    /// Whatever adds data.
    Producer = 4,
    /// Pops, deliveries, acks, trims and deletes, which must go on for a full disk to drain.
    Consumer = 2,
    Reclaim = 0,
}

/// How much disk the log may use, and in what pieces.
#[derive(Clone, Copy, Debug, Default)]
pub struct SpaceConfig {
    /// A budget for the log and the index together.
    pub max_bytes: Option<u64>,
    /// Default: 32 MiB, or less where the disk or the budget is small.
    pub segment_bytes: Option<u32>,
}

pub struct Spare {
    pub name: String,
    pub file: Arc<dyn File>,
    /// Its blocks have been written before, which makes syncing into them faster.
    pub recycled: bool,
}

pub struct Space {
    disk: Arc<dyn Disk>,
    max_bytes: u64,
    pub segment_bytes: u32,
    /// The size of the segments, including those retired and not yet recycled.
    pub log_bytes: u64,
    pub index_bytes: u64,
    pub largest_segment_bytes: u32,
    /// Set while consumers lack their spares and reclaim can free nothing, so waiting is no use.
    pub reclaim_is_spent: bool,
    /// Whether producers were found to have room since the last segment began.
    is_roomy: bool,
    /// Recycled ones first.
    spares: VecDeque<Spare>,
    next_spare: u64,
    failed_at_ms: Option<u64>,
}

pub fn is_spare(name: &str) -> bool {
    spare_number(name).is_some()
}

fn spare_number(name: &str) -> Option<u64> {
    name.strip_suffix(".spare")?.parse().ok()
}

impl Space {
    /// Takes over `leftovers` as spares. They were made for segments of `former_segment_bytes`.
    pub fn new(
        disk: Arc<dyn Disk>,
        config: SpaceConfig,
        log_bytes: u64,
        former_segment_bytes: u32,
        leftovers: Vec<String>,
    ) -> io::Result<Self> {
        let files: Vec<_> =
            leftovers.iter().map(|name| disk.open(name)).collect::<io::Result<_>>()?;
        let held: u64 = files.iter().map(|file| file.size()).sum::<io::Result<_>>()?;
        let max_bytes = config.max_bytes.unwrap_or(u64::MAX);
        // Spares are not shrunk because others have filled the disk: they must still hold what
        // reclaim moves out of the segments there are.
        let former = if held > 0 { 16 * u64::from(former_segment_bytes) } else { 0 };
        let capacity =
            disk.free_bytes()?.saturating_add(log_bytes + held).max(former).min(max_bytes);
        let fitting = 1 << (capacity / 16).clamp(MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES).ilog2();
        let mut space = Self {
            disk,
            max_bytes,
            segment_bytes: config
                .segment_bytes
                .unwrap_or(fitting)
                .next_multiple_of(BLOCK)
                .max(4 * BLOCK),
            log_bytes,
            index_bytes: 0,
            largest_segment_bytes: 0,
            reclaim_is_spent: false,
            is_roomy: false,
            spares: VecDeque::new(),
            next_spare: leftovers.iter().filter_map(|name| spare_number(name)).max().unwrap_or(0),
            failed_at_ms: None,
        };
        for (name, file) in leftovers.into_iter().zip(files) {
            let spare = Spare { name: space.new_name(), file, recycled: false };
            space.disk.rename(&name, &spare.name)?;
            let unwanted = match spare.file.resize(space.segment_bytes.into()) {
                Ok(()) => space.add(spare),
                Err(_) => Some(spare),
            };
            if let Some(spare) = unwanted {
                space.disk.remove(&spare.name)?;
            }
        }
        space.disk.sync_dir()?;
        Ok(space)
    }

    pub fn new_name(&mut self) -> String {
        self.next_spare += 1;
        format!("{:010}.spare", self.next_spare)
    }

    /// What the data directory may still grow by.
    pub fn free_bytes(&self) -> u64 {
        let spares = self.spares.len() as u64 * u64::from(self.segment_bytes);
        let budget = self.max_bytes.saturating_sub(self.log_bytes + spares + self.index_bytes);
        budget.min(self.disk.free_bytes().unwrap_or(0))
    }

    /// What is left to the index, and to reclaim for moving a segment that a large frame has grown.
    fn headroom_bytes(&self, largest_segment_bytes: u32) -> u64 {
        u64::from(largest_segment_bytes.max(self.segment_bytes)) + self.index_bytes / 4
    }

    /// Whether producers may take `bytes` more, in a segment of `segment_bytes`.
    ///
    /// They leave a share of the log's size as well. What consumers write on a full disk can be
    /// freed only by moving all that lies before it, so a fixed reserve would have a large log
    /// copied again and again, and could be used up by the padding of the copies.
    pub fn has_room_to_produce(&self, bytes: u64, segment_bytes: u32) -> bool {
        let surplus = self.spares.len().saturating_sub(Reserve::Producer as usize) as u64;
        let headroom = self.headroom_bytes(self.largest_segment_bytes.max(segment_bytes));
        self.free_bytes() + surplus * u64::from(self.segment_bytes)
            >= bytes + headroom + self.log_bytes / CONSUMERS_SHARE
    }

    /// Whether what `reserve` must leave is there.
    pub fn has(&self, reserve: Reserve) -> bool {
        self.spares.len() >= reserve as usize && (reserve != Reserve::Producer || self.is_roomy)
    }

    /// Like `has`, after making any spares that are missing.
    pub fn holds(&mut self, reserve: Reserve, now_ms: u64) -> bool {
        while self.spares.len() < reserve as usize {
            if self.failed_at_ms.is_some_and(|failed| failed.abs_diff(now_ms) < RETRY_MS) {
                return false;
            }
            self.failed_at_ms = self.make_spare().is_err().then_some(now_ms);
        }
        if reserve == Reserve::Producer && !self.is_roomy {
            self.is_roomy = self.has_room_to_produce(0, 0);
        }
        self.has(reserve)
    }

    /// Whether a write may draw on `reserve`. When reclaim can free nothing, only consuming will
    /// give it something to free, so consumers then go on with a spare fewer.
    pub fn admits(&mut self, reserve: Reserve, now_ms: u64) -> bool {
        self.holds(reserve, now_ms)
            || (reserve == Reserve::Consumer && self.reclaim_is_spent && !self.spares.is_empty())
    }

    /// The directory is synced when the spare becomes a segment; until then its loss is harmless.
    fn make_spare(&mut self) -> io::Result<()> {
        let headroom = self.headroom_bytes(self.largest_segment_bytes);
        if self.free_bytes() < u64::from(self.segment_bytes) + headroom {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let name = self.new_name();
        let file = self.disk.create(&name)?;
        if let Err(error) = file.resize(self.segment_bytes.into()) {
            self.disk.remove(&name)?;
            return Err(error);
        }
        self.spares.push_back(Spare { name, file, recycled: false });
        Ok(())
    }

    /// A file for the next segment.
    pub fn take(&mut self, now_ms: u64) -> Option<Spare> {
        if self.spares.is_empty() {
            self.holds(Reserve::Consumer, now_ms);
        }
        let spare = self.spares.pop_front()?;
        self.log_bytes += u64::from(self.segment_bytes);
        (self.is_roomy, self.reclaim_is_spent) = (false, false);
        Some(spare)
    }

    /// Adds a spare, and returns one to delete if there are now too many.
    pub fn add(&mut self, spare: Spare) -> Option<Spare> {
        self.spares.push_front(spare);
        self.failed_at_ms = None;
        if self.spares.len() > MAX_SPARES { self.spares.pop_back() } else { None }
    }

    /// Gives up a spare, to be deleted for its space, if that leaves those that `reserve` must.
    pub fn surrender(&mut self, reserve: Reserve) -> Option<Spare> {
        if self.spares.len() > reserve as usize { self.spares.pop_back() } else { None }
    }
}
