//! Consumers: the names that hold leases.

use super::{Nack, Origin, rows::newest_first};
use crate::{
    model::{Name, Result, Right, Source},
    state::{
        Effect, Number, Txn,
        fact::{Consumer, Fact, FactId},
    },
    storage::Reserve,
};

const UNNAMED: &str = "unnamed:";
/// A caller that gives no name gets a new one with every call, so those cannot be kept for long.
const UNNAMED_EXPIRY_MS: u64 = 5_000;

/// A name for a consumer that gave none.
pub fn unnamed_consumer() -> Name {
    Name::new(format!("{UNNAMED}{:016x}", fastrand::u64(..)))
}

fn expiry_ms(origin: &Origin, name: &[u8]) -> u64 {
    let most_ms = if name.starts_with(UNNAMED.as_bytes()) { UNNAMED_EXPIRY_MS } else { u64::MAX };
    origin.policy.consumer_expiry_ms.min(most_ms)
}

impl Txn<'_> {
    /// Notes that the consumer was seen, and whether it is being `given` messages, creating it if
    /// need be. Unless it `expires` it stays until deleted, as Redis's do.
    pub(in crate::state) fn note_consumer(
        &mut self,
        origin: &Origin,
        name: &[u8],
        expires: bool,
        given: bool,
    ) -> Number {
        let known = self.facts().consumer(origin.table, name).cloned();
        let now_ms = self.now_ms;
        let mut consumer = known.clone().unwrap_or_else(|| Consumer {
            number: self.draw(1),
            table: origin.table,
            name: Name::new(name),
            seen_ms: now_ms,
            active_ms: None,
            expires_ms: None,
        });
        consumer.seen_ms = now_ms;
        consumer.active_ms = if given { Some(now_ms) } else { consumer.active_ms };
        consumer.expires_ms = expires.then_some(now_ms + expiry_ms(origin, name));
        let number = consumer.number;
        if known.as_ref() != Some(&consumer) {
            self.emit(Effect::Put(Fact::Consumer(consumer)));
        }
        number
    }

    /// Forgets an idle consumer, unless it still holds something.
    pub(in crate::state) fn expire_consumer(&mut self, consumer: Consumer) {
        if self.facts().table(consumer.table).held(consumer.number).positions.is_empty() {
            return self.emit(Effect::Delete(FactId::Numbered(consumer.number)));
        }
        let expires_ms = self
            .origin_of(consumer.table)
            .map(|origin| self.now_ms + expiry_ms(&origin, &consumer.name));
        self.emit(Effect::Put(Fact::Consumer(Consumer { expires_ms, ..consumer })));
    }

    /// Ends the consumer's sessions and releases what it holds, uncharged. Returns how much that was.
    pub fn delete_consumer(&mut self, source: &Source, name: &[u8]) -> Result<u64> {
        let origin = self.origin(source, Right::Consume)?;
        let mut rows =
            origin.as_ref().map(|origin| self.rows_held_by(origin, name)).unwrap_or_default();
        self.claim(Reserve::Consumer, rows.len(), 0)?;
        self.end_sessions(source, name);
        let Some(origin) = origin else { return Ok(0) };
        newest_first(&mut rows);
        rows.iter().for_each(|row| self.give_back(&origin, row, Nack::Release, ""));
        if let Some(consumer) = self.facts().consumer(origin.table, name) {
            self.emit(Effect::Delete(FactId::Numbered(consumer.number)));
        }
        Ok(rows.len() as u64)
    }
}
