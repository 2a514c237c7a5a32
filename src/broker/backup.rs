//! Backup: the log's files as of one durable frame, read while the broker goes on.

use std::sync::Arc;

use super::{Broker, Payloads, Pending};
use crate::{
    model::{Reason, Result, Right, Rights},
    storage::{Piece, Replica, Reserve},
};

/// A backup under way. No segment is recycled while it lives.
pub struct Backup {
    replica: Arc<Replica>,
    oldest: u32,
    pin: Payloads,
    /// The file and the offset to read next.
    next: (usize, u32),
}

impl Broker {
    /// The backup holds every write that was acknowledged before this call.
    pub async fn backup(&self, rights: &Rights) -> Result<Backup> {
        rights.check_everywhere(Right::Admin)?;
        // The order matters. The pin keeps all that the manifest names from here on, and a frame
        // chosen after the manifest has whatever reclaim moved out of the segments before those.
        let pin = self.visit(&self.own_rights, |_| ())?.payloads;
        let oldest = self.log.manifest().oldest;
        let last = self.core.lock().tail.last_sealed();
        let (last, pin) =
            self.durable(Pending { value: last, frame: last.index, payloads: pin }).await?;
        let replica = Arc::new(Replica::new(&self.log, oldest, last)?);
        Ok(Backup { replica, oldest, pin, next: (0, 0) })
    }
}

impl Backup {
    pub fn total_bytes(&self) -> u64 {
        self.replica.total_bytes()
    }

    /// Up to `max_bytes` more, or `None` at the end.
    pub async fn read(&mut self, broker: &Broker, max_bytes: u32) -> Result<Option<Piece>> {
        if broker.log.manifest().oldest > self.oldest
            && !broker.core.lock().tail.space.has(Reserve::Consumer)
        {
            return Err(Reason::DiskFull.because(
                "the backup was given up, since consumers need the space that it kept from being \
                 reclaimed; add space, and retry",
            ));
        }
        let (replica, pin, (file, offset)) = (self.replica.clone(), self.pin.clone(), self.next);
        let piece = super::blocking(move || {
            let _pin = pin;
            replica.read(file, offset, max_bytes)
        });
        let piece = piece.await?;
        self.next = match &piece {
            Some(piece) if !piece.ends_file => (file, offset + piece.bytes.len() as u32),
            _ => (file + 1, 0),
        };
        Ok(piece)
    }
}
