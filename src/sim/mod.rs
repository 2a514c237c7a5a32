//! The real engine on a simulated disk and clock, driven one step at a time.

mod disk;
mod history;
mod rig;
mod scenarios;
mod seeds;

pub use disk::{Fault, SimDisk};
pub use rig::{Rig, SimClock, Waiting};
pub use seeds::{seeds, setting};
