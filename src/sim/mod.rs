//! The real engine on a simulated disk and clock, driven one step at a time.

mod disk;
mod rig;

pub use disk::SimDisk;
#[allow(unused_imports)]
pub use rig::{Rig, Waiting};
