//! Makes a [`Table`] trustworthy: either it holds exactly one checkpoint, or that shows.
//!
//! Each record ends in a hash of its key and value. The stamp names the frame that the checkpoint
//! reflects, and holds the XOR of all those hashes, so a record that is lost, stale or left from
//! an unfinished checkpoint is noticed.

use std::{
    io,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Disk, FrameId, Records, Table};

const STAMP_KEY: u64 = 0;
/// Raise this when records change shape: the index is then rebuilt.
const VERSION: u32 = 1;
/// A batch stops sled's readers, and is held in memory several times over.
const BATCH_RECORDS: usize = 2_000;
const BATCH_BYTES: usize = 2 << 20;

/// The point in the log that an index reflects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub store: u64,
    pub frame: FrameId,
}

pub struct Index {
    table: Box<dyn Table>,
    /// Changed only by `write`, which has one caller at a time.
    digest: AtomicU64,
}

impl Index {
    /// Opens the table. Nothing in it may be used before [`Index::load`] has succeeded.
    pub fn open(disk: &dyn Disk) -> io::Result<Self> {
        Ok(Self { table: disk.open_table()?, digest: AtomicU64::new(0) })
    }

    /// Shows every record to `each`, in key order, and returns the stamp if there is a checkpoint.
    /// After an error, what `each` saw is worthless.
    pub fn load(
        &self,
        mut each: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<Option<Stamp>> {
        let (mut stamp, mut expected, mut digest) = (None, 0, 0);
        for record in self.table.scan() {
            let (key, record) = record?;
            let (value, hash) = verify(key, &record)?;
            if key == STAMP_KEY {
                let Ok((VERSION, found, stored)) = postcard::from_bytes(value) else {
                    return Err(io::Error::other("it is of another version"));
                };
                (stamp, expected) = (Some(found), stored);
            } else {
                digest ^= hash;
                each(key, value)?;
            }
        }
        if digest != expected {
            return Err(io::Error::other("its records do not add up to its digest"));
        }
        self.digest.store(digest, Relaxed);
        self.table.set_in_doubt(false)?;
        Ok(stamp)
    }

    pub fn get(&self, key: u64) -> io::Result<Vec<u8>> {
        let mut record = self.table.get(key)?.ok_or(io::ErrorKind::NotFound)?;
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
        let mut digest = self.digest.load(Relaxed);
        let (mut batch, mut bytes) = (Records::new(), 0);
        for (key, mut value) in records {
            if let Some(old) = self.table.get(key)? {
                digest ^= verify(key, &old)?.1;
            }
            if let Some(value) = &mut value {
                digest ^= append_hash(key, value);
                bytes += value.len();
            }
            batch.push((key, value));
            if batch.len() >= BATCH_RECORDS || bytes >= BATCH_BYTES {
                self.table.write(std::mem::take(&mut batch))?;
                bytes = 0;
            }
        }
        let mut value = postcard::to_stdvec(&(VERSION, stamp, digest)).map_err(io::Error::other)?;
        append_hash(STAMP_KEY, &mut value);
        batch.push((STAMP_KEY, Some(value)));
        self.table.write(batch)?;
        self.digest.store(digest, Relaxed);
        Ok(())
    }

    pub fn size(&self) -> io::Result<u64> {
        self.table.size()
    }

    /// Makes the next start rebuild the index.
    pub fn condemn(&self) {
        if let Err(error) = self.table.set_in_doubt(true) {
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
