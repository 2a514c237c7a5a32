//! Start-up: the index if it is beyond doubt, and then the rest of the log.

use std::{io, sync::Arc};

use super::{
    checkpoint::{self, Checkpoint},
    engine::caught,
};
use crate::{
    model::{Error, Reason, Result},
    state::Store,
    storage::{Disk, Found, FrameId, Index, Log, LogEnd, Reserve, SpaceConfig, Stamp, Tail},
};

pub struct Recovered {
    pub store: Store,
    pub index: Arc<Index>,
    pub log: Arc<Log>,
    pub tail: Tail,
    /// The frame that the index reflects, and how much log follows it.
    pub stamp: FrameId,
    pub replayed_bytes: u64,
}

/// A store as of some frame, with the index that reflects it.
struct Base {
    store: Store,
    index: Arc<Index>,
    stamp: Option<Stamp>,
    replayed_bytes: u64,
}

pub fn recover(
    disk: &Arc<dyn Disk>,
    space: SpaceConfig,
    seed: u64,
    now_ms: u64,
) -> Result<Recovered> {
    let mut found = Found::open(&**disk).map_err(advise)?;
    if disk.free_bytes()? < checkpoint::HEADROOM_BYTES {
        found.surrender_spare(&**disk)?;
    }
    let (base, end) = replay(&**disk, &found).map_err(advise)?;

    let mut seeds = fastrand::Rng::with_seed(seed);
    let (log, space) = Log::open(disk.clone(), found, end, space, seeds.u64(..))?;
    let log = Arc::new(log);
    let mut tail = Tail::new(log.clone(), space, end, seeds.u64(..), now_ms)?;
    tail.space.index_bytes = base.index.size()?;
    tail.space.holds(Reserve::Producer, now_ms);
    let stamp = base.stamp.map(|stamp| stamp.frame).unwrap_or_default();
    Ok(Recovered {
        store: base.store,
        index: base.index,
        log,
        tail,
        stamp,
        replayed_bytes: base.replayed_bytes,
    })
}

fn advise(mut error: Error) -> Error {
    if error.reason == Reason::Corrupt {
        error.message += "; restore a backup, or see what `stowq check` can salvage";
    }
    error
}

fn replay(disk: &dyn Disk, found: &Found) -> Result<(Base, LogEnd)> {
    let mut base = trusted_index(disk, found)?.or_else(|doubt| {
        tracing::warn!(%doubt, "rebuilding the index from the log");
        disk.remove_table().and_then(|()| load_index(disk)).map_err(Error::in_file("index"))
    })?;
    let resumed = base.stamp.map(|stamp| found.frames_after(stamp)).transpose()?.flatten();
    let mut frames = resumed.unwrap_or_else(|| found.frames(0));
    while let Some(frame) = frames.read()? {
        caught(|| base.store.replay(&frame))?.map_err(|error| frame.corrupt(error))?;
        base.replayed_bytes += u64::from(frame.size);
        // A checkpoint of a half-replayed store is sound, and lets its blocks leave RAM.
        if base.store.checkpoint_pressure() > 0
            && checkpoint::has_room(disk, base.store.checkpoint_bytes())
        {
            let stamp = Stamp {
                store: found.store().expect("a log with frames has an id"),
                frame: frame.id,
            };
            let saved = Checkpoint::take(&mut base.store, stamp).write(&base.index)?;
            base.store.saved(&saved);
            (base.stamp, base.replayed_bytes) = (Some(stamp), 0);
        }
    }
    Ok((base, frames.end()))
}

/// The index, or the reason to doubt it. It is an error if the index shows that log was lost.
fn trusted_index(disk: &dyn Disk, found: &Found) -> Result<Result<Base, String>> {
    let base = match caught(|| load_index(disk)) {
        Ok(Ok(base)) => base,
        Ok(Err(error)) => return Ok(Err(error.to_string())),
        Err(_) => return Ok(Err("reading it panicked".into())),
    };
    let Some(stamp) = base.stamp else { return Ok(Ok(base)) };
    let Some(store) = found.store() else {
        return Err(Reason::Corrupt.because(format!(
            "log/ is missing or empty, but index/ shows that it held {} frames (delete index/ to \
             start with no data)",
            stamp.frame.index
        )));
    };
    if store != stamp.store {
        return Ok(Err("it belongs to another data directory".into()));
    }
    if found.frames_after(stamp)?.is_some() {
        return Ok(Ok(base));
    }
    if found.segments().first().is_some_and(|oldest| stamp.frame.segment < oldest.header.number) {
        return Ok(Err("it is older than the oldest segment".into()));
    }
    // The index is the only witness that the log reached this far, so it is kept until the log
    // has been seen to.
    let mut frames = found.frames(stamp.frame.index);
    while frames.read()?.is_some() {}
    Ok(Err("its stamp names a frame that the log does not have".into()))
}

fn load_index(disk: &dyn Disk) -> io::Result<Base> {
    let index = Arc::new(Index::open(disk)?);
    let mut store = Store::new(Some(index.clone()));
    let stamp = index.load(|key, record| store.restore(key, record))?;
    store.restored();
    Ok(Base { store, index, stamp, replayed_bytes: 0 })
}
