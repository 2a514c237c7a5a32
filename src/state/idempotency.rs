//! Idempotency keys: a repeated write stores nothing and gets the first reply.

use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::{
    Effect, Txn,
    fact::{Fact, Reply},
};
use crate::{
    model::{Limits, Name, Quoted, Reason, Result, Right},
    storage::Reserve,
};

const REMEMBER_MS: u64 = 5 * 60 * 1000;

/// A write that must happen once.
#[derive(Clone, Debug)]
pub struct Idempotent {
    /// The key that it writes to. Each key, and transactions together, have their own tokens.
    key: Option<Name>,
    token: Name,
    id: [u8; 16],
    request: [u8; 16],
}

impl Idempotent {
    /// `request` is whatever must be the same for a write to count as a repeat.
    pub fn new(key: Option<&[u8]>, token: &[u8], request: &[u8]) -> Result<Self> {
        Limits::check_name("idempotency key", token)?;
        let mut id = Xxh3::new();
        id.update(&key.map_or(u64::MAX, |key| key.len() as u64).to_le_bytes());
        id.update(key.unwrap_or_default());
        id.update(token);
        let (id, request) = (id.digest128().to_le_bytes(), xxh3_128(request).to_le_bytes());
        Ok(Self { key: key.map(Name::new), token: Name::new(token), id, request })
    }
}

impl Txn<'_> {
    /// The first reply, if `write` is a repeat. If not, make it and [`Txn::remember`] its reply.
    pub fn recall(&mut self, write: &Idempotent) -> Result<Option<Name>> {
        if let Some(key) = &write.key {
            self.rights.check(Right::Produce, key)?;
        }
        match self.facts().reply(write.id).filter(|reply| reply.expires_ms > self.now_ms) {
            Some(reply) if reply.request == write.request => Ok(Some(reply.bytes.clone())),
            Some(_) => Err(Reason::IdempotencyMismatch.because(format!(
                "the idempotency key {} was used for another request; give each request its own",
                Quoted(&write.token)
            ))),
            None if self.facts().reply_bytes() >= self.limits().idempotency_bytes => {
                Err(Reason::IdempotencyFull.because(
                    "the memory for idempotency keys is full; retry later or raise --idempotency-memory",
                ))
            }
            None => self.claim(Reserve::Consumer, 0, 0).map(|()| None),
        }
    }

    pub fn remember(&mut self, write: &Idempotent, reply: &[u8]) {
        let (id, request, expires_ms) = (write.id, write.request, self.now_ms + REMEMBER_MS);
        self.emit(Effect::Put(Fact::Reply(Reply {
            id,
            request,
            expires_ms,
            bytes: Name::new(reply),
        })));
    }
}
