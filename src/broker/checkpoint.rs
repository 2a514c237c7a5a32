//! Checkpoints: bringing the index up to a durable frame.

use crate::{
    model::{Error, Result},
    state::{Snapshot, Store},
    storage::{Disk, Index, Stamp},
};

/// What sled may need beyond the records themselves.
pub const HEADROOM_BYTES: u64 = if cfg!(test) { 4 << 10 } else { 2 << 20 };

/// A failed write would leave the index in doubt and halt the broker, so none is tried on a disk
/// that might not hold it.
pub fn has_room(disk: &dyn Disk, checkpoint_bytes: u64) -> bool {
    disk.free_bytes().is_ok_and(|free| free >= 2 * checkpoint_bytes + HEADROOM_BYTES)
}

pub struct Checkpoint {
    snapshot: Snapshot,
    pub stamp: Stamp,
}

impl Checkpoint {
    /// `store` must be exactly as the stamp's frame left it.
    pub fn take(store: &mut Store, stamp: Stamp) -> Self {
        Self { snapshot: store.snapshot(), stamp }
    }

    /// The stamp's frame must be durable. Returns what to tell [`Store::saved`].
    pub fn write(self, index: &Index) -> Result<Vec<u32>> {
        let slots = self.snapshot.slots();
        index.write(self.snapshot.into_records(), self.stamp).map_err(|error| {
            index.condemn();
            Error::in_file("writing the index")(error)
        })?;
        Ok(slots)
    }
}
