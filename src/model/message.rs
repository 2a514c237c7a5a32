//! Messages, and the bytes that they are stored as.
//!
//! A payload is a series of parts, each a little-endian `u32` length and that many bytes:
//! the body, then a name and a value for each field.

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

const PREFIX: usize = size_of::<u32>();

/// A message as a front end holds it, so that storing it takes one copy.
pub trait Content {
    fn body(&self) -> &[u8];

    fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        std::iter::empty()
    }

    /// The size that limits apply to: the body, plus each field's name, value and 8 bytes.
    fn size(&self) -> usize {
        let fields = self.fields().map(|(name, value)| 2 * PREFIX + name.len() + value.len());
        self.body().len() + fields.sum::<usize>()
    }

    fn encode_payload(&self, out: &mut Vec<u8>) {
        let mut put = |part: &[u8]| {
            out.extend_from_slice(&(part.len() as u32).to_le_bytes());
            out.extend_from_slice(part);
        };
        put(self.body());
        for (name, value) in self.fields() {
            put(name);
            put(value);
        }
    }
}

impl Content for &[u8] {
    fn body(&self) -> &[u8] {
        self
    }
}

impl Content for Bytes {
    fn body(&self) -> &[u8] {
        self
    }
}

/// A message in its stored form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message(Bytes);

impl Message {
    /// Copies `contents` into one buffer, which the messages share.
    pub fn all(contents: &[impl Content]) -> Vec<Self> {
        let mut buffer =
            Vec::with_capacity(contents.iter().map(|content| PREFIX + content.size()).sum());
        contents.iter().for_each(|content| content.encode_payload(&mut buffer));
        let mut buffer = Bytes::from(buffer);
        contents.iter().map(|content| Self(buffer.split_to(PREFIX + content.size()))).collect()
    }

    pub fn from_payload(payload: Bytes) -> Self {
        Self(payload)
    }

    pub fn payload(&self) -> &Bytes {
        &self.0
    }

    /// The body alone, sharing the payload's buffer.
    pub fn into_body(mut self) -> Bytes {
        let len = self.body().len();
        let prefix = PREFIX.min(self.0.len());
        self.0.advance(prefix);
        self.0.truncate(len);
        self.0
    }

    fn parts(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let (len, after) = rest.split_first_chunk::<PREFIX>()?;
            let (part, after) = after.split_at_checked(u32::from_le_bytes(*len) as usize)?;
            rest = after;
            Some(part)
        })
    }
}

impl Content for Message {
    fn body(&self) -> &[u8] {
        self.parts().next().unwrap_or_default()
    }

    fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut parts = self.parts().skip(1);
        std::iter::from_fn(move || Some((parts.next()?, parts.next()?)))
    }
}

/// Where a payload lies in the log, and the checksum that it must have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub segment: u32,
    pub offset: u32,
    pub len: u32,
    #[serde(with = "postcard::fixint::le")]
    pub checksum: u32,
}

impl Location {
    pub fn end(&self) -> u32 {
        self.offset + self.len
    }
}
