//! The rules that only Redis commands need. They work on the same facts as every other operation.

mod claim;
mod group;
mod inspect;
mod keys;
mod list;
mod sorted_set;
mod stream;

use std::ops::Range;

pub use claim::{Claim, Failure, Release};
pub use group::{GroupRead, Handed};
pub use inspect::GroupView;
pub(super) use inspect::PendingEntry;
pub use keys::Watched;
pub(super) use keys::Watches;
pub use list::{Moved, Search};
pub use sorted_set::{Ranks, ScoreBound, ScoreRule};
pub use stream::{Cut, Deletion, References, Threshold};

/// Which of `len` items lie from `start` through `stop`, where -1 stands for the last.
fn ranks_between(start: i64, stop: i64, len: u64) -> Range<u64> {
    let from_left = |index: i64| if index < 0 { index + len as i64 } else { index };
    let end = from_left(stop).saturating_add(1).clamp(0, len as i64);
    from_left(start).clamp(0, end) as u64..end as u64
}
