//! How messages and deliveries are named to users.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    model::{Name, Position, Quoted, Reason, Result, Span},
    state::{Kind, Number, fact::Row, store::id_of},
};

/// A message's id, which is the same on every attempt. It also gives the position of the message's
/// row and of its dead letter, so either is found by id with no index of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MessageId {
    /// A list's message gets a number at its first delivery. Its position is `0-number`.
    Number(Number),
    /// A member can be scheduled again once it is delivered, so its position is `hash-number`.
    Member(Name),
    /// An entry's position is its id.
    Entry(Position),
}

impl MessageId {
    pub(in crate::state) fn new(kind: Kind, position: Position, member: Option<&Name>) -> Self {
        match (kind, member) {
            (_, Some(member)) => Self::Member(member.clone()),
            (Kind::Stream, None) => Self::Entry(position),
            (_, None) => Self::Number(position.seq),
        }
    }

    pub fn to_text(&self) -> String {
        match self {
            Self::Number(number) => itoa::Buffer::new().format(*number).to_owned(),
            Self::Member(member) => id_of(member).into_owned(),
            Self::Entry(id) => id.to_text(),
        }
    }

    /// Where the message of this `id` would be, in a source of this `kind`.
    pub(in crate::state) fn span(kind: Kind, id: &str) -> Result<Span> {
        let position = match kind {
            Kind::SortedSet => return Ok(Self::span_of_member(id)),
            Kind::List => id.parse().ok().map(|number| Position::new(0, number)),
            Kind::Stream => Position::parse(id, 0),
        };
        position.map(Position::only).ok_or_else(|| {
            let id = Quoted(id.as_bytes());
            Reason::InvalidArgument
                .because(format!("{id} is not an id of this source; use one as it was listed"))
        })
    }

    /// A generated id is its own hash, which keeps such messages in the order they were made.
    pub(in crate::state) fn span_of_member(id: &str) -> Span {
        let generated = (id.len() == 16).then(|| u64::from_str_radix(id, 16).ok()).flatten();
        let hash = generated.unwrap_or_else(|| xxh3_64(id.as_bytes()));
        Position::new(hash, 0)..=Position::new(hash, u64::MAX)
    }
}

/// Names one delivery of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Receipt {
    pub(in crate::state) table: Number,
    pub(in crate::state) position: Position,
    #[serde(with = "postcard::fixint::le")]
    pub(in crate::state) token: u64,
}

/// Three numbers of up to 10 bytes, and the token.
const MAX_RECEIPT_BYTES: usize = 38;

impl Receipt {
    /// Of the row's last delivery.
    pub(in crate::state) fn of(row: &Row) -> Self {
        Self { table: row.table, position: row.position, token: row.status.token }
    }

    /// Letters, digits, `-` and `_`, beginning with a letter so that it never looks like an option.
    pub fn to_text(self) -> String {
        let mut bytes = [0; MAX_RECEIPT_BYTES];
        let bytes = postcard::to_slice(&self, &mut bytes).expect("a receipt has a greatest size");
        let mut text = [b'r'; 2 * MAX_RECEIPT_BYTES];
        let len =
            BASE64_URL_SAFE_NO_PAD.encode_slice(bytes, &mut text[1..]).expect("there is room");
        String::from_utf8_lossy(&text[..=len]).into_owned()
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut bytes = [0; MAX_RECEIPT_BYTES + 2];
        let parse = |bytes: &mut [u8]| {
            let len = BASE64_URL_SAFE_NO_PAD.decode_slice(text.strip_prefix('r')?, bytes).ok()?;
            postcard::take_from_bytes(&bytes[..len])
                .ok()
                .filter(|(_, rest)| rest.is_empty())
                .map(|(receipt, _)| receipt)
        };
        parse(&mut bytes).ok_or_else(|| {
            let text = Quoted(text.as_bytes());
            Reason::InvalidArgument
                .because(format!("{text} is not a receipt; send one exactly as it was delivered"))
        })
    }
}
