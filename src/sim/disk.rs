//! A disk that keeps every promise of the [`Disk`] trait, and no other.
//!
//! At a power cut each unsynced sector lands, vanishes or is garbled, each unsynced change of the
//! directory lands or vanishes, and anything may become of the table. A failed sync does what
//! Linux does: the cache goes on showing bytes that the device never got.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{Arc, Weak},
};

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};

use crate::storage::{Disk, File, Records, Table};

const SECTOR: usize = 512;

/// How a call goes wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// That call fails with EIO. If it is a write, a part of it is made.
    Io,
    /// The same, with ENOSPC.
    Full,
    /// That call and all later ones fail, as they would for a process that died there.
    Death,
}

#[derive(Clone, Default)]
struct Contents {
    cache: Vec<u8>,
    device: Vec<u8>,
    dirty: BTreeSet<usize>,
}

type Inode = Arc<Mutex<Contents>>;
type Rows = BTreeMap<u64, Vec<u8>>;

/// One change of the directory: a name that goes, and a name that comes.
type Relink = (Option<String>, Option<(String, Inode)>);

struct Machine {
    rng: Rng,
    capacity: u64,
    names: BTreeMap<String, Inode>,
    synced_names: BTreeMap<String, Inode>,
    relinks: Vec<Relink>,
    table: Rows,
    /// What the table held before its last batch.
    older_table: Rows,
    table_in_doubt: bool,
    /// All that was written to the table, which reports that as its size and never shrinks.
    table_written_bytes: u64,
    /// How many calls succeed before the fault.
    armed: Option<(u32, Fault)>,
    faults: u64,
}

pub struct SimDisk {
    machine: Mutex<Machine>,
    me: Weak<Self>,
}

impl Contents {
    fn sector(&self, sector: usize) -> std::ops::Range<usize> {
        let len = self.cache.len().min(self.device.len());
        (sector * SECTOR).min(len)..((sector + 1) * SECTOR).min(len)
    }

    fn sync(&mut self) {
        self.device.resize(self.cache.len(), 0);
        for sector in std::mem::take(&mut self.dirty) {
            let range = self.sector(sector);
            self.device[range.clone()].copy_from_slice(&self.cache[range]);
        }
    }

    /// Some files get all of their sectors, some none, and some a mixture.
    fn sync_partly(&mut self, rng: &mut Rng) {
        if rng.bool() {
            self.device.resize(self.cache.len(), 0);
        }
        let landing_percent = [0, 50, 90, 100][rng.usize(..4)];
        for sector in std::mem::take(&mut self.dirty) {
            let range = self.sector(sector);
            if rng.u32(..100) < landing_percent {
                self.device[range.clone()].copy_from_slice(&self.cache[range]);
            } else if landing_percent > 0 && rng.bool() {
                rng.fill(&mut self.device[range]);
            }
        }
    }
}

impl Machine {
    fn fault(&mut self) -> io::Result<()> {
        let Some((calls, fault)) = &mut self.armed else { return Ok(()) };
        if *calls > 0 {
            *calls -= 1;
            return Ok(());
        }
        let fault = *fault;
        self.armed.take_if(|_| fault != Fault::Death);
        self.faults += 1;
        Err(match fault {
            Fault::Full => io::ErrorKind::StorageFull.into(),
            Fault::Io | Fault::Death => io::Error::other("simulated failure"),
        })
    }

    fn table_bytes(&self) -> u64 {
        self.table.values().map(|value| value.len() as u64 + 8).sum()
    }

    fn used_bytes(&self) -> u64 {
        let files = self.names.values().map(|inode| inode.lock().cache.len() as u64);
        files.sum::<u64>() + self.table_bytes()
    }

    fn claim(&self, bytes: usize) -> io::Result<()> {
        match bytes == 0 || self.used_bytes() + bytes as u64 <= self.capacity {
            true => Ok(()),
            false => Err(io::ErrorKind::StorageFull.into()),
        }
    }

    fn relink(&mut self, relink: Relink) {
        apply(&mut self.names, relink.clone());
        self.relinks.push(relink);
    }

    fn inode(&self, name: &str) -> io::Result<Inode> {
        Ok(self.names.get(name).ok_or(io::ErrorKind::NotFound)?.clone())
    }
}

fn apply(names: &mut BTreeMap<String, Inode>, (gone, come): Relink) {
    gone.map(|name| names.remove(&name));
    names.extend(come);
}

impl SimDisk {
    pub fn new(seed: u64) -> Arc<Self> {
        let machine = Machine {
            rng: Rng::with_seed(seed),
            capacity: 1 << 40,
            names: BTreeMap::new(),
            synced_names: BTreeMap::new(),
            relinks: Vec::new(),
            table: Rows::new(),
            older_table: Rows::new(),
            table_in_doubt: false,
            table_written_bytes: 0,
            armed: None,
            faults: 0,
        };
        Arc::new_cyclic(|me| Self { machine: Mutex::new(machine), me: me.clone() })
    }

    /// Another disk with the files that this one shows now, all synced, and no table.
    pub fn copy_log(&self) -> Arc<Self> {
        let copy = Self::new(0);
        for name in self.files() {
            copy.set_file(&name, Some(self.file(&name)));
        }
        copy
    }

    /// Like `copy_log`, with the table.
    pub fn copy(&self) -> Arc<Self> {
        let copy = self.copy_log();
        copy.machine.lock().table = self.machine.lock().table.clone();
        copy
    }

    pub fn set_capacity(&self, bytes: u64) {
        self.machine.lock().capacity = bytes;
    }

    pub fn used_bytes(&self) -> u64 {
        self.machine.lock().used_bytes()
    }

    /// Lets `calls` more calls succeed, and then has `fault` happen.
    pub fn arm(&self, calls: u32, fault: Fault) {
        self.machine.lock().armed = Some((calls, fault));
    }

    pub fn disarm(&self) {
        self.machine.lock().armed = None;
    }

    /// How many calls have been made to fail.
    pub fn faults(&self) -> u64 {
        self.machine.lock().faults
    }

    pub fn cut_power(&self) {
        let machine = &mut *self.machine.lock();
        let rng = &mut machine.rng;
        for relink in machine.relinks.drain(..).filter(|_| rng.bool()) {
            apply(&mut machine.synced_names, relink);
        }
        machine.names = machine.synced_names.clone();
        for inode in machine.names.values() {
            let mut contents = inode.lock();
            contents.sync_partly(rng);
            contents.cache = contents.device.clone();
        }
        let victim = rng.choice(machine.table.keys().copied());
        match (rng.u32(..8), victim) {
            (0, _) => machine.table = machine.older_table.clone(),
            (1, Some(key)) => drop(machine.table.remove(&key)),
            (2, Some(key)) => machine.table.entry(key).or_default().fill(0),
            (3, Some(key)) => {
                machine.table.extend(machine.older_table.get(&key).map(|old| (key, old.clone())));
            }
            (4, _) => machine.table_in_doubt = !machine.table_in_doubt,
            _ => {}
        }
    }

    pub fn files(&self) -> Vec<String> {
        self.machine.lock().names.keys().cloned().collect()
    }

    pub fn file(&self, name: &str) -> Vec<u8> {
        self.machine.lock().names[name].lock().cache.clone()
    }

    /// Replaces or deletes a file for good, behind the back of whoever has it open.
    pub fn set_file(&self, name: &str, bytes: Option<Vec<u8>>) {
        let machine = &mut *self.machine.lock();
        let inode = machine.names.get(name).cloned().unwrap_or_default();
        let come = bytes.map(|bytes| {
            *inode.lock() = Contents { cache: bytes.clone(), device: bytes, ..Contents::default() };
            (name.to_owned(), inode)
        });
        for names in [&mut machine.names, &mut machine.synced_names] {
            apply(names, (Some(name.to_owned()), come.clone()));
        }
    }

    pub fn change_table<T>(&self, change: impl FnOnce(&mut Rows) -> T) -> T {
        change(&mut self.machine.lock().table)
    }

    /// Begins a call that may be the one to fail.
    fn call(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let mut machine = self.machine.lock();
        machine.fault().map(|()| machine)
    }

    fn shared(&self) -> Arc<Self> {
        self.me.upgrade().expect("it is in use")
    }
}

impl Disk for SimDisk {
    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.call()?.names.keys().cloned().collect())
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let inode = Inode::default();
        self.call()?.relink((None, Some((name.into(), inode.clone()))));
        Ok(Arc::new(SimFile { disk: self.shared(), inode }))
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(SimFile { disk: self.shared(), inode: self.call()?.inode(name)? }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut machine = self.call()?;
        let inode = machine.inode(from)?;
        machine.relink((Some(from.into()), Some((to.into(), inode))));
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut machine = self.call()?;
        machine.inode(name)?;
        machine.relink((Some(name.into()), None));
        Ok(())
    }

    fn sync_dir(&self) -> io::Result<()> {
        let mut machine = self.call()?;
        machine.relinks.clear();
        machine.synced_names = machine.names.clone();
        Ok(())
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let machine = self.call()?;
        Ok(machine.capacity.saturating_sub(machine.used_bytes()))
    }

    fn open_table(&self) -> io::Result<Box<dyn Table>> {
        match std::mem::replace(&mut self.call()?.table_in_doubt, true) {
            true => Err(io::Error::other("its last use ended in doubt")),
            false => Ok(Box::new(SimTable(self.shared()))),
        }
    }

    fn remove_table(&self) -> io::Result<()> {
        let mut machine = self.call()?;
        machine.older_table = std::mem::take(&mut machine.table);
        (machine.table_in_doubt, machine.table_written_bytes) = (false, 0);
        Ok(())
    }
}

struct SimFile {
    disk: Arc<SimDisk>,
    inode: Inode,
}

impl File for SimFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        drop(self.disk.call()?);
        let contents = self.inode.lock();
        let bytes = contents.cache.get(offset as usize..offset as usize + buffer.len());
        match bytes {
            Some(bytes) => buffer.copy_from_slice(bytes),
            None if buffer.is_empty() => {}
            None => return Err(io::ErrorKind::UnexpectedEof.into()),
        }
        Ok(())
    }

    fn read_cached_at(&self, buffer: &mut [u8], offset: u64) -> bool {
        self.read_at(buffer, offset).is_ok()
    }

    fn write_at(&self, mut bytes: &[u8], offset: u64) -> io::Result<()> {
        let (mut machine, start) = (self.disk.machine.lock(), offset as usize);
        let len = self.inode.lock().cache.len();
        machine.claim((start + bytes.len()).saturating_sub(len))?;
        let outcome = machine.fault();
        if outcome.is_err() {
            bytes = &bytes[..machine.rng.usize(..=bytes.len())];
        }
        if !bytes.is_empty() {
            let (mut contents, end) = (self.inode.lock(), start + bytes.len());
            contents.cache.resize(len.max(end), 0);
            contents.cache[start..end].copy_from_slice(bytes);
            contents.dirty.extend(start / SECTOR..end.div_ceil(SECTOR));
        }
        outcome
    }

    fn sync(&self) -> io::Result<()> {
        let mut machine = self.disk.machine.lock();
        let outcome = machine.fault();
        match outcome {
            Ok(()) => self.inode.lock().sync(),
            // The process died before it got to ask.
            Err(_) if machine.armed.is_some() => {}
            Err(_) => self.inode.lock().sync_partly(&mut machine.rng),
        }
        outcome
    }

    fn forget_cache(&self) -> io::Result<()> {
        drop(self.disk.call()?);
        let contents = &mut *self.inode.lock();
        let mut fresh = contents.device.clone();
        fresh.resize(contents.cache.len(), 0);
        for sector in &contents.dirty {
            let range =
                (sector * SECTOR).min(fresh.len())..((sector + 1) * SECTOR).min(fresh.len());
            fresh[range.clone()].copy_from_slice(&contents.cache[range]);
        }
        contents.cache = fresh;
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        drop(self.disk.call()?);
        Ok(self.inode.lock().cache.len() as u64)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        let (machine, size) = (self.disk.call()?, size as usize);
        let len = self.inode.lock().cache.len();
        machine.claim(size.saturating_sub(len))?;
        self.inode.lock().cache.resize(size, 0);
        Ok(())
    }
}

struct SimTable(Arc<SimDisk>);

impl Table for SimTable {
    fn get(&self, key: u64) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.call()?.table.get(&key).cloned())
    }

    fn scan(&self) -> Box<dyn Iterator<Item = io::Result<(u64, Vec<u8>)>> + '_> {
        match self.0.call() {
            Ok(machine) => Box::new(machine.table.clone().into_iter().map(Ok)),
            Err(error) => Box::new(std::iter::once(Err(error))),
        }
    }

    fn write(&self, batch: Records) -> io::Result<()> {
        let mut machine = self.0.call()?;
        let bytes: usize = batch.iter().filter_map(|(_, value)| value.as_ref()).map(Vec::len).sum();
        machine.claim(bytes)?;
        machine.table_written_bytes += bytes as u64;
        machine.older_table = machine.table.clone();
        for (key, value) in batch {
            match value {
                Some(value) => machine.table.insert(key, value),
                None => machine.table.remove(&key),
            };
        }
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        let machine = self.0.call()?;
        Ok(machine.table_written_bytes.max(machine.table_bytes()))
    }

    fn set_in_doubt(&self, in_doubt: bool) -> io::Result<()> {
        self.0.call()?.table_in_doubt = in_doubt;
        Ok(())
    }
}
