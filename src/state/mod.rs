//! Every rule of lists, delayed sets, streams and deliveries.
//!
//! An operation is a method of [`Txn`]. It checks, then emits [`Effect`]s, which go into the open
//! frame and through the one [`Store::apply`] that recovery also uses. Nothing here reads a clock,
//! waits, or holds a payload.

mod delay;
mod delivery;
mod effect;
mod export;
mod fact;
mod group;
mod idempotency;
mod import;
mod keys;
mod list;
mod redis;
mod restate;
mod salvage;
mod store;
mod stream;
mod survey;
#[cfg(test)]
mod testing;
mod timers;
mod transact;
mod trim;
mod txn;

pub use delay::{Delayed, Due, Schedule};
pub use delivery::{
    Counts, DAMAGED, Delivery, MessageId, MessageState, Nack, Receipt, Receiver, Selection,
    SourceDetails, Window, unnamed_consumer,
};
pub use effect::Effect;
pub use export::Export;
pub use fact::{Kind, Number};
pub use idempotency::Idempotent;
pub use import::{Draft, Head, Item};
pub use keys::KeySummary;
pub use redis::{
    Claim, Cut, Deletion, Failure, GroupRead, GroupView, Handed, Moved, Ranks, References, Release,
    ScoreBound, ScoreRule, Search, Threshold, Watched,
};
pub use restate::Straggler;
pub use store::{Entry, Snapshot, Store};
#[cfg(any(test, fuzzing))]
pub use store::{pack, unpack};
pub use stream::{After, Batch, NewId};
pub use survey::{Arrival, Traffic};
pub use trim::Trimmed;
pub use txn::{Need, Topic, Txn, Want};

use crate::model::Limits;

/// What the log says, and the little that lasts only as long as the process.
pub struct State {
    pub store: Store,
    pub traffic: Traffic,
    limits: Limits,
    /// When this process began to serve.
    started_ms: u64,
    sessions: delivery::Sessions,
    sweeps: trim::Sweeps,
    watches: redis::Watches,
}

impl State {
    /// `store` must have been replayed to the log's end.
    pub fn new(store: Store, limits: Limits, now_ms: u64) -> Self {
        let sweeps = trim::Sweeps::of_all(&store);
        Self {
            store,
            traffic: Traffic::default(),
            limits,
            started_ms: now_ms,
            sessions: Default::default(),
            sweeps,
            watches: Default::default(),
        }
    }
}
