//! The real engine on a simulated disk and clock, driven one step at a time.

mod damage;
mod disk;
mod fixture;
pub mod history;
mod rig;
mod scenarios;
mod seeds;
mod space;

pub use disk::{Fault, SimDisk};
pub use rig::{Rig, SimClock, Waiting};
pub use seeds::{seeds, setting};
