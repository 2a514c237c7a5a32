//! The log, which is the only truth, and the index, which can be rebuilt from it.
//! This layer sees bytes and knows nothing of queues.
//!
//! Writing goes [`Tail`] (frames in memory) → [`Log`] (frames on disk). Start-up goes
//! [`Found`] (what is on disk) → its frames, read in order → a `Log` and a `Tail` again.

mod disk;
#[cfg(any(test, fuzzing))]
pub mod forge;
mod frame;
mod index;
mod log;
mod manifest;
mod os;
mod replica;
mod scan;
mod segment;
mod sled;
mod space;
mod tail;

pub use disk::{Disk, File, Records, Table};
pub use frame::{Frame, FrameId, OpenFrame, TABLE_ENTRY_BYTES};
pub use index::{Index, Stamp};
pub use log::{Log, Payload};
pub use os::OsDisk;
pub use replica::{Piece, Replica};
pub use scan::{Found, LogEnd};
pub use segment::place;
pub use space::{Reserve, SpaceConfig};
pub use tail::{Journal, Sealed, Tail};

use serde::{Serialize, de::DeserializeOwned};

/// The version of everything under `log/`, effects included.
const FORMAT_VERSION: u32 = 1;

/// Headers and frames begin on a multiple of this, so that no write touches a block
/// that holds synced bytes, and a torn write can harm nothing but itself.
const BLOCK: u32 = 4096;

/// Wraps `value` as one block: magic, version, the value, zeros, and a checksum of all that.
fn to_block(magic: &[u8; 8], value: &impl Serialize) -> Vec<u8> {
    let head = [&magic[..], &FORMAT_VERSION.to_le_bytes()].concat();
    seal_block(postcard::to_extend(value, head).expect("a Vec takes any value"))
}

fn seal_block(mut block: Vec<u8>) -> Vec<u8> {
    block.resize(BLOCK as usize - 4, 0);
    block.extend(crc32fast::hash(&block).to_le_bytes());
    block
}

/// The inverse of [`to_block`]. The error completes the sentence "its header …".
fn from_block<T: DeserializeOwned>(magic: &[u8; 8], block: &[u8]) -> Result<T, String> {
    let (version, value) = block
        .split_last_chunk()
        .filter(|(body, checksum)| crc32fast::hash(body) == u32::from_le_bytes(**checksum))
        .and_then(|(body, _)| body.strip_prefix(magic)?.split_first_chunk())
        .ok_or("fails its checksum")?;
    match u32::from_le_bytes(*version) {
        FORMAT_VERSION => postcard::from_bytes(value).map_err(|_| "cannot be decoded".into()),
        other => Err(format!("has format {other}, which needs a newer stowq")),
    }
}
