//! The real disk.

use std::{
    fs::{self, DirBuilder, OpenOptions, TryLockError},
    io::{self, IoSliceMut},
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::{
    fs::{Advice, FallocateFlags},
    io::ReadWriteFlags,
};

use super::{Disk, File, Table, sled::SledTable};
use crate::model::{Error, Reason, Result};

/// A data directory, locked against other processes for as long as this lives.
pub struct OsDisk {
    log: PathBuf,
    index: PathBuf,
    /// Kept open, so that syncing it cannot fail for want of a descriptor.
    log_dir: fs::File,
    _lock: Option<fs::File>,
    writable: bool,
}

impl OsDisk {
    /// Opens `root`, creating it, private to its owner, if needed.
    pub fn open(root: &Path) -> Result<Self> {
        let in_root = || Error::in_file(root.display());
        let log = root.join("log");
        create_durably(&std::path::absolute(&log)?).map_err(in_root())?;
        let lock = options().create(true).open(root.join("lock")).map_err(in_root())?;
        lock.try_lock().map_err(|error| lock_error(root, error))?;
        let (log_dir, index) = (fs::File::open(&log).map_err(in_root())?, root.join("index"));
        // A copy, or a restore, may have opened them to others.
        for dir in [&log, &index] {
            if fs::metadata(dir).is_ok_and(|found| found.permissions().mode() & 0o077 != 0) {
                fs::set_permissions(dir, fs::Permissions::from_mode(0o700))
                    .map_err(Error::in_file(format_args!("making {} private", dir.display())))?;
            }
        }
        Ok(Self { log, index, log_dir, _lock: Some(lock), writable: true })
    }

    /// Opens `root` without changing it, so that it may be a backup on a read-only medium.
    pub fn open_to_read(root: &Path) -> Result<Self> {
        let (log, index) = (root.join("log"), root.join("index"));
        let not_data = format!("{} is not a data directory: log/", root.display());
        let log_dir = fs::File::open(&log).map_err(Error::in_file(not_data))?;
        let lock = fs::File::open(root.join("lock")).ok();
        if let Some(lock) = &lock {
            lock.try_lock_shared().map_err(|error| lock_error(root, error))?;
        }
        Ok(Self { log, index, log_dir, _lock: lock, writable: false })
    }
}

fn lock_error(root: &Path, error: TryLockError) -> Error {
    match error {
        TryLockError::WouldBlock => Reason::Io.because(format!(
            "{} is in use by another stowq; stop that one or choose another directory",
            root.display()
        )),
        TryLockError::Error(error) => Error::in_file(root.display())(error),
    }
}

/// Creates `dir` and its missing parents, syncing the directory that names each.
fn create_durably(dir: &Path) -> io::Result<()> {
    let Some(parent) = dir.parent().filter(|_| !dir.is_dir()) else { return Ok(()) };
    create_durably(parent)?;
    DirBuilder::new().mode(0o700).recursive(true).create(dir)?;
    fs::File::open(parent)?.sync_all()
}

fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    options
}

impl Disk for OsDisk {
    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.log)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(options().create(true).truncate(true).open(self.log.join(name))?))
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(options().write(self.writable).open(self.log.join(name))?))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.log.join(from), self.log.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.log.join(name))
    }

    fn sync_dir(&self) -> io::Result<()> {
        self.log_dir.sync_all()
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let stats = rustix::fs::fstatvfs(&self.log_dir)?;
        Ok(stats.f_bavail * stats.f_frsize)
    }

    fn open_table(&self) -> io::Result<Box<dyn Table>> {
        DirBuilder::new().mode(0o700).recursive(true).create(&self.index)?;
        Ok(Box::new(SledTable::open(&self.index)?))
    }

    fn remove_table(&self) -> io::Result<()> {
        if self.index.exists() { fs::remove_dir_all(&self.index) } else { Ok(()) }
    }
}

impl File for fs::File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn read_cached_at(&self, buffer: &mut [u8], offset: u64) -> bool {
        let wanted = buffer.len();
        rustix::io::preadv2(self, &mut [IoSliceMut::new(buffer)], offset, ReadWriteFlags::NOWAIT)
            == Ok(wanted)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn forget_cache(&self) -> io::Result<()> {
        Ok(rustix::fs::fadvise(self, 0, None, Advice::DontNeed)?)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        match rustix::fs::fallocate(self, FallocateFlags::empty(), 0, size) {
            // A file system that cannot claim space ahead still holds a log.
            Ok(()) | Err(rustix::io::Errno::OPNOTSUPP) => self.set_len(size),
            Err(error) => Err(error.into()),
        }
    }
}
