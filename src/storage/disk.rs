//! All that storage asks of the machine, so that a simulation can stand in for it.

use std::{io, sync::Arc};

/// A data directory: the flat directory of the log, and the table behind the index.
pub trait Disk: Send + Sync {
    fn list(&self) -> io::Result<Vec<String>>;
    /// Creates an empty file, replacing any of that name.
    fn create(&self, name: &str) -> io::Result<Arc<dyn File>>;
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes every create, rename and remove so far durable.
    fn sync_dir(&self) -> io::Result<()>;
    fn free_bytes(&self) -> io::Result<u64>;

    /// Opens the table, or creates an empty one. It is then in doubt until told otherwise, and a
    /// table left in doubt does not open again.
    fn open_table(&self) -> io::Result<Box<dyn Table>>;
    fn remove_table(&self) -> io::Result<()>;
}

/// A file of the log.
pub trait File: Send + Sync {
    /// Fills `buffer` or fails.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    /// Fills `buffer` and returns true, if that takes no wait for the device.
    fn read_cached_at(&self, buffer: &mut [u8], offset: u64) -> bool;
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    /// Makes the contents and the size durable.
    fn sync(&self) -> io::Result<()>;
    /// Drops cached pages, so that the next read shows what the device holds.
    fn forget_cache(&self) -> io::Result<()>;
    fn size(&self) -> io::Result<u64>;
    /// Sets the size, and claims the space for all of it.
    fn resize(&self, size: u64) -> io::Result<()>;
}

/// Records to set, or with `None` to remove.
pub type Records = Vec<(u64, Option<Vec<u8>>)>;

/// A map from numbers to bytes. Nothing is assumed of it after a crash.
pub trait Table: Send + Sync {
    fn get(&self, key: u64) -> io::Result<Option<Vec<u8>>>;
    /// Every record, in key order.
    fn scan(&self) -> Box<dyn Iterator<Item = io::Result<(u64, Vec<u8>)>> + '_>;
    fn write(&self, batch: Records) -> io::Result<()>;
    fn size(&self) -> io::Result<u64>;
    fn set_in_doubt(&self, in_doubt: bool) -> io::Result<()>;
}
