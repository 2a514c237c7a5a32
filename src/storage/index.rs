//! Makes a [`Table`] trustworthy: either it holds exactly one checkpoint, or that shows.
//!
//! Each record ends in a hash of its key and value. The stamp names the frame that the checkpoint
//! reflects, and holds the XOR of all those hashes, so a record that is lost, stale or left from
//! an unfinished checkpoint is noticed.

use std::{
    io,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Disk, FrameId, Records, Table};

const STAMP_KEY: u64 = 0;
/// Raise this when records change shape: the index is then rebuilt.
const VERSION: u32 = 1;
/// A batch stops sled's readers, and is held in memory several times over.
const BATCH_RECORDS: usize = 2_000;
const BATCH_BYTES: usize = 2 << 20;
/// Compacting holds every record in RAM, and keeps readers waiting.
const MAX_COMPACTED_BYTES: u64 = 16 << 20;
/// About the size of a table with nothing in it.
const EMPTY_BYTES: u64 = if cfg!(test) { 0 } else { 1 << 20 };

/// The point in the log that an index reflects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub store: u64,
    pub frame: FrameId,
}

pub struct Index {
    /// `None` after a compaction has failed.
    table: RwLock<Option<Box<dyn Table>>>,
    /// These two are changed only by `write`, which has one caller at a time.
    digest: AtomicU64,
    record_bytes: AtomicU64,
}

impl Index {
    /// Opens the table. Nothing in it may be used before [`Index::load`] has succeeded.
    pub fn open(disk: &dyn Disk) -> io::Result<Self> {
        let (table, (digest, record_bytes)) = (Some(disk.open_table()?), Default::default());
        Ok(Self { table: RwLock::new(table), digest, record_bytes })
    }

    fn table(&self) -> io::Result<MappedRwLockReadGuard<'_, dyn Table + 'static>> {
        RwLockReadGuard::try_map(self.table.read(), |table| table.as_deref())
            .map_err(|_| io::Error::other("its compaction failed"))
    }

    /// Shows every record to `each`, in key order, and returns the stamp if there is a checkpoint.
    /// After an error, what `each` saw is worthless.
    pub fn load(
        &self,
        mut each: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<Option<Stamp>> {
        let (mut stamp, mut expected, mut digest) = (None, 0, 0);
        let table = self.table()?;
        for record in table.scan() {
            let (key, record) = record?;
            let (value, hash) = verify(key, &record)?;
            if key == STAMP_KEY {
                let Ok((VERSION, found, stored)) = postcard::from_bytes(value) else {
                    return Err(io::Error::other("it is of another version"));
                };
                (stamp, expected) = (Some(found), stored);
            } else {
                digest ^= hash;
                self.record_bytes.fetch_add(record.len() as u64, Relaxed);
                each(key, value)?;
            }
        }
        if digest != expected {
            return Err(io::Error::other("its records do not add up to its digest"));
        }
        self.digest.store(digest, Relaxed);
        table.set_in_doubt(false)?;
        Ok(stamp)
    }

    pub fn get(&self, key: u64) -> io::Result<Vec<u8>> {
        let mut record = self.table()?.get(key)?.ok_or(io::ErrorKind::NotFound)?;
        let len = verify(key, &record)?.0.len();
        record.truncate(len);
        Ok(record)
    }

    /// Writes one checkpoint. Keys must be distinct, and not 0.
    pub fn write(
        &self,
        records: impl Iterator<Item = (u64, Option<Vec<u8>>)>,
        stamp: Stamp,
    ) -> io::Result<()> {
        let (table, mut digest) = (self.table()?, self.digest.load(Relaxed));
        let (mut batch, mut bytes) = (Records::new(), 0);
        for (key, mut value) in records {
            if let Some(old) = table.get(key)? {
                digest ^= verify(key, &old)?.1;
                self.record_bytes.fetch_sub(old.len() as u64, Relaxed);
            }
            if let Some(value) = &mut value {
                digest ^= append_hash(key, value);
                bytes += value.len();
                self.record_bytes.fetch_add(value.len() as u64, Relaxed);
            }
            batch.push((key, value));
            if batch.len() >= BATCH_RECORDS || bytes >= BATCH_BYTES {
                table.write(std::mem::take(&mut batch))?;
                bytes = 0;
            }
        }
        let mut value = postcard::to_stdvec(&(VERSION, stamp, digest)).map_err(io::Error::other)?;
        append_hash(STAMP_KEY, &mut value);
        batch.push((STAMP_KEY, Some(value)));
        table.write(batch)?;
        self.digest.store(digest, Relaxed);
        Ok(())
    }

    pub fn size(&self) -> io::Result<u64> {
        self.table()?.size()
    }

    /// Writes a small index anew if it is mostly garbage, which sled gives back only slowly, and
    /// only while it is written to. A crash meanwhile costs a rebuild.
    pub fn compact(&self, disk: &dyn Disk) -> io::Result<()> {
        let record_bytes = self.record_bytes.load(Relaxed);
        if record_bytes > MAX_COMPACTED_BYTES || self.size()? <= 4 * record_bytes + EMPTY_BYTES {
            return Ok(());
        }
        let copy = |record: io::Result<_>| record.map(|(key, value)| (key, Some(value)));
        let records: Records = self.table()?.scan().map(copy).collect::<io::Result<_>>()?;
        let mut table = self.table.write();
        *table = None;
        disk.remove_table()?;
        let new = disk.open_table()?;
        records.chunks(BATCH_RECORDS / 10).try_for_each(|batch| new.write(batch.to_vec()))?;
        new.set_in_doubt(false)?;
        *table = Some(new);
        Ok(())
    }

    /// Makes the next start rebuild the index.
    pub fn condemn(&self) {
        if let Err(error) = self.table().and_then(|table| table.set_in_doubt(true)) {
            tracing::warn!(%error, "cannot mark the index as damaged; delete index/ by hand");
        }
    }
}

fn append_hash(key: u64, value: &mut Vec<u8>) -> u64 {
    let hash = xxh3_64_with_seed(value, key);
    value.extend(hash.to_le_bytes());
    hash
}

/// Splits a record into its value and its hash.
fn verify(key: u64, record: &[u8]) -> io::Result<(&[u8], u64)> {
    record
        .split_last_chunk()
        .map(|(value, hash)| (value, u64::from_le_bytes(*hash)))
        .filter(|(value, hash)| xxh3_64_with_seed(value, key) == *hash)
        .ok_or_else(|| io::Error::other(format!("record {key:#x} fails its checksum")))
}
