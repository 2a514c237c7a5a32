//! The real engine on a simulated disk and clock, driven one step at a time.

mod disk;
mod rig;
mod scenarios;

pub use disk::SimDisk;
pub use rig::{Rig, Waiting};
