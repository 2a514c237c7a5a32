//! Effects: the only way that state changes, and all that the log holds.
//!
//! An effect is absolute. A *put* sets one whole fact and its home, even under a key not yet
//! known. A *patch* or a *move* keeps the home, and does nothing if its fact is unknown. A *delete*
//! removes what is there now, and leaves no mark. So a replay that begins at any segment always
//! holds a subset of the true facts, and holds all of them at the log's end.

use serde::{Deserialize, Serialize};

use super::fact::{Cursor, Fact, FactId, Note, Number, Status, StreamTally};
use crate::{
    model::{Location, Name, Position, Reason, Result},
    storage::Frame,
};

/// One sequence of entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum SequenceId {
    /// Of a list or a stream.
    Messages(Number),
    /// Of a list, a sorted set or a group.
    Dead(Number),
}

impl SequenceId {
    pub fn owner(self) -> Number {
        let (Self::Messages(owner) | Self::Dead(owner)) = self;
        owner
    }
}

/// Where a fact is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Address {
    Entry(SequenceId, Position),
    Fact(FactId),
}

/// A whole fact, but for its payload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Holder {
    Entry(SequenceId, Position, Option<Note>),
    Fact(Fact),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Patch {
    Tally(Number, StreamTally),
    Cursor(Number, Cursor),
    Score(Number, Name, f64),
    Status(Number, Position, Status),
}

/// Effects take their payloads from their frame, in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    /// Puts a fact that has no payload.
    Put(Fact),
    /// Puts a fact with the next payload.
    PutWithPayload(Holder),
    /// Puts the next `count` payloads at consecutive positions.
    PutRun {
        sequence: SequenceId,
        first: Position,
        count: u32,
        descending: bool,
    },
    Patch(Patch),
    /// Gives the payload at `from` to `to`, whose address must be free.
    Move {
        from: Address,
        to: Holder,
        keep: bool,
    },
    Delete(FactId),
    DeleteSpan {
        sequence: SequenceId,
        first: Position,
        last: Position,
    },
    /// Deletes a key or a group with all that bears its number.
    DeleteAll(Number),
}

impl Effect {
    pub fn encode(&self, out: &mut Vec<u8>) {
        *out = postcard::to_extend(self, std::mem::take(out)).expect("a Vec takes any value");
    }

    /// The effects of a frame, each with its payloads.
    pub fn of(frame: &Frame) -> impl Iterator<Item = Result<(Self, &[Location])>> {
        let mut payloads = &frame.payloads[..];
        Self::decode(&frame.effects).map(move |effect| {
            let effect = effect?;
            let own = payloads.split_off(..effect.payloads());
            Ok((effect, own.ok_or_else(|| Reason::Corrupt.because("an effect lacks its payload"))?))
        })
    }

    pub fn decode(mut bytes: &[u8]) -> impl Iterator<Item = Result<Self>> {
        std::iter::from_fn(move || {
            let decoded = postcard::take_from_bytes(
                Some(std::mem::take(&mut bytes)).filter(|b| !b.is_empty())?,
            );
            Some(match decoded {
                Ok((effect, rest)) => {
                    bytes = rest;
                    Ok(effect)
                }
                Err(error) => {
                    Err(Reason::Corrupt.because(format!("an effect cannot be decoded: {error}")))
                }
            })
        })
    }

    /// How many payloads it takes.
    pub fn payloads(&self) -> usize {
        match self {
            Self::PutWithPayload(_) => 1,
            Self::PutRun { count, .. } => *count as usize,
            _ => 0,
        }
    }

    /// The key or the group whose messages it changes.
    pub fn owner(&self) -> Option<Number> {
        let of_fact = |fact: &Fact| match fact {
            Fact::Key(key) => Some(key.number),
            Fact::Group(group) => Some(group.key),
            Fact::Member(member) => Some(member.key),
            Fact::Row(row) => Some(row.table),
            _ => None,
        };
        match self {
            Self::Put(fact)
            | Self::PutWithPayload(Holder::Fact(fact))
            | Self::Move { to: Holder::Fact(fact), .. } => of_fact(fact),
            Self::PutWithPayload(Holder::Entry(sequence, ..))
            | Self::Move { to: Holder::Entry(sequence, ..), .. }
            | Self::PutRun { sequence, .. }
            | Self::DeleteSpan { sequence, .. } => Some(sequence.owner()),
            Self::Patch(
                Patch::Tally(owner, _)
                | Patch::Cursor(owner, _)
                | Patch::Score(owner, ..)
                | Patch::Status(owner, ..),
            )
            | Self::Delete(FactId::Member(owner, _) | FactId::Row(owner, _))
            | Self::DeleteAll(owner) => Some(*owner),
            Self::Delete(_) => None,
        }
    }
}
