//! The only module that knows sled.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use super::{Records, Table};

/// State keeps its own hot blocks, so sled needs little more than its inner nodes.
const CACHE_BYTES: u64 = 2 << 20;

pub struct SledTable {
    db: sled::Db,
    /// Exists while the table is in doubt. Damaged files can make sled abort the process as it
    /// opens them, and this is how the next start knows not to try again.
    doubt: PathBuf,
}

impl SledTable {
    pub fn open(dir: &Path) -> io::Result<Self> {
        let doubt = dir.join("in-doubt");
        fs::File::create_new(&doubt).map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => io::Error::other("its last use ended in doubt"),
            _ => error,
        })?;
        let config = sled::Config::new().path(dir).cache_capacity(CACHE_BYTES).flush_every_ms(None);
        Ok(Self { db: config.open()?, doubt })
    }
}

impl Table for SledTable {
    fn get(&self, key: u64) -> io::Result<Option<Vec<u8>>> {
        Ok(self.db.get(key.to_be_bytes())?.map(|value| value.to_vec()))
    }

    fn scan(&self) -> Box<dyn Iterator<Item = io::Result<(u64, Vec<u8>)>> + '_> {
        Box::new(self.db.iter().map(|record| {
            let (key, value) = record?;
            let key = key.as_ref().try_into().map_err(io::Error::other)?;
            Ok((u64::from_be_bytes(key), value.to_vec()))
        }))
    }

    fn write(&self, records: Records) -> io::Result<()> {
        let mut batch = sled::Batch::default();
        for (key, value) in records {
            match value {
                Some(value) => batch.insert(&key.to_be_bytes(), value),
                None => batch.remove(&key.to_be_bytes()),
            }
        }
        self.db.apply_batch(batch)?;
        self.db.flush()?;
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.db.size_on_disk()?)
    }

    fn set_in_doubt(&self, in_doubt: bool) -> io::Result<()> {
        if in_doubt { fs::write(&self.doubt, []) } else { fs::remove_file(&self.doubt) }
    }
}
