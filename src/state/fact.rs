//! The facts that live in RAM. Those that live in sequences are [`Entry`](super::Entry)s.
//!
//! These types are written to the log as they are declared, so the order of their fields and
//! variants is part of the format.

use serde::{Deserialize, Serialize};

use crate::model::{End, Name, Policy, Position, Retention, Source};

/// Names a key, a group, a consumer or a message, and is never given out again.
pub type Number = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fact {
    /// The last number given out.
    Counter(Number),
    Key(Key),
    Group(Group),
    Consumer(Consumer),
    Policy(Source, Box<Policy>),
    Member(Member),
    Row(Row),
    Reply(Reply),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FactId {
    Counter,
    /// A key, a group or a consumer.
    Numbered(Number),
    Policy(Source),
    Member(Number, Name),
    Row(Number, Position),
    Reply([u8; 16]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    List,
    SortedSet,
    Stream,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    pub number: Number,
    pub name: Name,
    pub shape: Shape,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Shape {
    List(List),
    SortedSet,
    Stream(Box<Stream>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct List {
    /// The end of the push that created it.
    pub in_end: End,
    /// Whether a message may have fields, in which case its checksum says nothing of its body.
    pub has_fields: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stream {
    pub tally: StreamTally,
    pub retention: Option<Retention>,
}

/// What a stream remembers of entries that may be gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StreamTally {
    pub last_id: Position,
    pub entries_added: u64,
    /// The highest id removed by a delete.
    pub max_deleted: Position,
    /// The highest id removed by a trim.
    pub max_trimmed: Position,
    pub unfinished_removed: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub number: Number,
    pub key: Number,
    pub name: Name,
    pub cursor: Cursor,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// The last id handed out.
    pub after: Position,
    /// How many entries the stream had been given up to that id, where that is known.
    pub entries_read: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Consumer {
    pub number: Number,
    pub table: Number,
    pub name: Name,
    pub seen_ms: u64,
    /// When it was last given a message.
    pub active_ms: Option<u64>,
    pub expires_ms: Option<u64>,
}

/// A member of a sorted set. With no payload, it is its own body.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub key: Number,
    pub name: Name,
    /// Never NaN.
    pub score: f64,
}

/// A message that has been delivered and is not finished. A group's row has no payload while it
/// stands for the stream's entry; every other row has its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// The number of the list, the sorted set or the group.
    pub table: Number,
    /// See [`MessageId`](super::MessageId).
    pub position: Position,
    pub member: Option<Name>,
    pub size: u32,
    pub status: Status,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub phase: Phase,
    pub attempts: u32,
    /// Who had it last, and since when.
    pub consumer: Number,
    pub delivered_ms: u64,
    /// What a receipt must hold to work, or 0 if none does.
    pub token: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    /// With no lease, it is held until claimed, as Redis holds a pending entry.
    Leased(Option<Lease>),
    Waiting {
        until_ms: u64,
    },
    /// `at` orders the ready rows. In a list it is also where the message has returned to.
    Ready {
        at: Position,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    pub length_ms: u64,
    pub until_ms: u64,
    /// The session that keeps it alive, or 0.
    pub session: Number,
}

/// The first reply to a write with an idempotency key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    /// Digests of the key with its scope, and of the request.
    pub id: [u8; 16],
    pub request: [u8; 16],
    pub expires_ms: u64,
    pub bytes: Name,
}

/// What a dead letter holds beside its payload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub member: Option<Name>,
    pub attempts: u32,
    pub reason: String,
    pub died_ms: u64,
    pub damaged: bool,
}

impl Note {
    /// About how much of the log its letter takes, without the payload.
    pub fn log_bytes(&self) -> usize {
        32 + self.reason.len() + self.member.as_deref().map_or(0, <[u8]>::len)
    }
}

impl Key {
    pub fn kind(&self) -> Kind {
        match self.shape {
            Shape::List(_) => Kind::List,
            Shape::SortedSet => Kind::SortedSet,
            Shape::Stream(_) => Kind::Stream,
        }
    }
}

impl Row {
    /// What it takes of a reply.
    pub fn reply_bytes(&self) -> usize {
        self.size as usize + self.member.as_deref().map_or(0, <[u8]>::len)
    }

    pub fn is_held_without_lease(&self) -> bool {
        self.status.phase == Phase::Leased(None)
    }
}

impl Fact {
    pub fn id(&self) -> FactId {
        match self {
            Self::Counter(_) => FactId::Counter,
            Self::Key(Key { number, .. })
            | Self::Group(Group { number, .. })
            | Self::Consumer(Consumer { number, .. }) => FactId::Numbered(*number),
            Self::Policy(source, _) => FactId::Policy(source.clone()),
            Self::Member(member) => FactId::Member(member.key, member.name.clone()),
            Self::Row(row) => FactId::Row(row.table, row.position),
            Self::Reply(reply) => FactId::Reply(reply.id),
        }
    }

    /// When this fact needs looking at again.
    pub fn deadline_ms(&self) -> Option<u64> {
        match self {
            Self::Consumer(consumer) => consumer.expires_ms,
            Self::Reply(reply) => Some(reply.expires_ms),
            Self::Row(row) => match row.status.phase {
                Phase::Leased(lease) => lease.map(|lease| lease.until_ms),
                Phase::Waiting { until_ms } => Some(until_ms),
                Phase::Ready { .. } => None,
            },
            _ => None,
        }
    }

    /// About how much of the log it takes, without its payload.
    pub fn log_bytes(&self) -> usize {
        let len = |name: &Option<Name>| name.as_deref().map_or(0, <[u8]>::len);
        match self {
            Self::Counter(_) => 8,
            Self::Key(Key { name, .. })
            | Self::Group(Group { name, .. })
            | Self::Consumer(Consumer { name, .. })
            | Self::Member(Member { name, .. }) => 24 + name.len(),
            Self::Policy(source, _) => 32 + source.key.len() + len(&source.group),
            Self::Row(row) => 64 + len(&row.member),
            Self::Reply(reply) => 48 + reply.bytes.len(),
        }
    }
}
