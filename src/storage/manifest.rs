//! The manifest says which segments make up the log. That is how a lost file is noticed.
//!
//! The file holds two copies, overwritten and synced one after the other. So a change is atomic,
//! needs no free space on a full disk, and survives damage to either copy.

use std::{io, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{BLOCK, Disk, File, from_block, segment::corrupt, to_block};
use crate::model::{Error, Result};

pub const NAME: &str = "manifest";
pub const MAGIC: &[u8; 8] = b"stowqman";

/// Every field but `store` only rises, so of two copies the greater is the newer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Manifest {
    pub store: u64,
    pub oldest: u32,
    /// 0 until the first segment exists.
    pub newest: u32,
    /// A frame that was synced, so the log must reach it.
    pub reaches: u64,
}

impl Manifest {
    /// The whole file.
    pub fn encode(&self) -> Vec<u8> {
        to_block(MAGIC, self).repeat(2)
    }
}

pub struct ManifestFile {
    file: Arc<dyn File>,
    current: Manifest,
    /// The copy that may be stale or damaged, and so is overwritten first.
    weaker: u64,
    /// As it was opened.
    pub has_one_copy: bool,
}

impl ManifestFile {
    pub fn create(disk: &dyn Disk, store: u64) -> io::Result<Self> {
        let current = Manifest { store, oldest: 1, newest: 0, reaches: 0 };
        let file = disk.create("manifest.new")?;
        file.write_at(&current.encode(), 0)?;
        file.sync()?;
        disk.rename("manifest.new", NAME)?;
        disk.sync_dir()?;
        Ok(Self { file, current, weaker: 0, has_one_copy: false })
    }

    pub fn open(disk: &dyn Disk) -> Result<Self> {
        let read = || {
            let file = disk.open(NAME)?;
            file.sync()?;
            file.forget_cache()?;
            let mut bytes = vec![0; file.size()?.min(2 * u64::from(BLOCK)) as usize];
            file.read_at(&mut bytes, 0)?;
            Ok((file, bytes))
        };
        let (file, bytes) = read().map_err(Error::in_file(NAME))?;
        let (first, second) = bytes.split_at(bytes.len().min(BLOCK as usize));
        let copies = (from_block::<Manifest>(MAGIC, first), from_block(MAGIC, second));
        let has_one_copy = copies.0.is_err() || copies.1.is_err();
        let (current, weaker) = match copies {
            (Ok(first), Ok(second)) if second > first => (second, 0),
            (Ok(first), _) => (first, 1),
            (_, Ok(second)) => (second, 0),
            (Err(fault), _) => {
                return Err(corrupt(NAME, 0, format_args!("the manifest {fault}")));
            }
        };
        Ok(Self { file, current, weaker, has_one_copy })
    }

    pub fn get(&self) -> Manifest {
        self.current
    }

    pub fn update(&mut self, change: impl FnOnce(&mut Manifest)) -> io::Result<()> {
        change(&mut self.current);
        let block = to_block(MAGIC, &self.current);
        for copy in [self.weaker, 1 - self.weaker] {
            self.file.write_at(&block, copy * u64::from(BLOCK))?;
            self.file.sync()?;
        }
        Ok(())
    }
}
