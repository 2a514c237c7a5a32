//! The life cycle that lists, delayed sets and groups share.
//!
//! ```text
//! ready --receive--> leased --ack--> done
//!   ^                  | nack, or the lease runs out
//!   +---- waiting <----+
//!   +-redrive- dead <--+ after the last attempt, or nack(dead)
//! ```
//!
//! From its first delivery until it is done or dead, a message is a row of its source's table.
//! The sources differ only in where first deliveries come from (`receive`), and in that a list
//! also shows a ready row at its out end (`rows`).

mod consumer;
mod dead;
mod ids;
mod inspect;
mod policy;
mod receive;
mod rows;
mod session;
mod settle;

pub use consumer::unnamed_consumer;
pub use dead::{DAMAGED, Selection};
pub use ids::{MessageId, Receipt};
pub use inspect::{Counts, MessageState, SourceDetails};
pub(super) use receive::Offer;
pub use receive::{Delivery, Receiver};
pub(super) use session::Sessions;
pub use session::Window;
pub use settle::Nack;

use super::{
    Txn,
    fact::{Fact, Kind, Number},
};
use crate::model::{Limits, Policy, Quoted, Reason, Result, Right, Source};

/// A source that exists.
#[derive(Clone, Debug)]
pub(super) struct Origin {
    pub source: Source,
    pub kind: Kind,
    pub key: Number,
    /// The key's number, or the group's.
    pub table: Number,
    pub policy: Policy,
}

impl Txn<'_> {
    /// Finds a source, once the caller is known to have `right`. A list or a delayed set may
    /// simply not be there yet, but a group must exist.
    pub(super) fn origin(&self, source: &Source, right: Right) -> Result<Option<Origin>> {
        if let Some(group) = &source.group {
            return Ok(self.origin_of(self.group(&source.key, group, right)?.number));
        }
        self.rights.check(right, &source.key)?;
        Limits::check_name("key", &source.key)?;
        match self.facts().key(&source.key) {
            Some(key) if key.kind() == Kind::Stream => Err(Reason::WrongType.because(format!(
                "the key {} is a stream; name one of its groups",
                Quoted(&key.name)
            ))),
            key => Ok(key.and_then(|key| self.origin_of(key.number))),
        }
    }

    pub(super) fn origin_of(&self, table: Number) -> Option<Origin> {
        let key = self.facts().key_of(table)?;
        let group = match self.facts().numbered(table)? {
            Fact::Group(group) => Some(group.name.clone()),
            _ => None,
        };
        let policy = self.facts().policy(&key.name, &group).unwrap_or_default();
        Some(Origin {
            source: Source { key: key.name.clone(), group },
            kind: key.kind(),
            key: key.number,
            table,
            policy,
        })
    }
}
