//! Fills the holes in replies with stored messages, once they are durable.

use std::sync::Arc;

use super::reply::{Hole, Origin, Out, Shape};
use crate::{
    broker::{Broker, Payload, Payloads},
    model::{Content, Message, Quoted, Result, Rights},
    state::Handed,
};

/// The field that holds a message's body, in a stream entry.
pub const BODY: &[u8] = b"body";

/// The replies as they are sent. A damaged message that was taken goes to the dead letters and is
/// left out of its array. Anywhere else, an error stands in its place.
pub async fn fill(broker: &Broker, out: Out, payloads: Payloads) -> Result<Vec<u8>> {
    if out.holes.is_empty() {
        return Ok(out.text);
    }
    let bytes = out.locations.iter().map(|at| at.len as usize + 16).sum::<usize>();
    let read = payloads.read(out.locations).await?;
    drop(payloads);
    let mut filled = Out::default();
    filled.text.reserve(out.text.len() + bytes + 48 * out.entries.len());
    let (mut read, mut entries, mut copied) = (&read[..], &out.entries[..], 0);
    for hole in &out.holes {
        let of_stream = matches!(hole.shape, Shape::Entry | Shape::Entries | Shape::Deliveries);
        let entries =
            entries.split_off(..if of_stream { hole.count } else { 0 }).expect("it has them");
        let deleted = entries.iter().filter(|entry| entry.payload.is_none()).count();
        let payloads = read.split_off(..hole.count - deleted).expect("they were read");
        let damaged =
            payloads.iter().filter(|payload| matches!(payload, Payload::Damaged(..))).count();
        if damaged > 0 {
            Box::pin(bury(broker, &hole.origin, entries, payloads)).await;
        }

        filled.text.extend_from_slice(&out.text[copied..hole.at]);
        (copied, filled.resp3) = (hole.at, hole.resp3);
        let is_array = matches!(hole.shape, Shape::Bodies | Shape::Entries | Shape::Deliveries);
        let omits = is_array && !matches!(hole.origin, Origin::Read);
        if is_array {
            filled.array(hole.count - if omits { damaged } else { 0 });
        }
        let mut payloads = payloads.iter();
        for entry in (0..hole.count).map(|at| entries.get(at)) {
            match entry
                .is_none_or(|entry| entry.payload.is_some())
                .then(|| payloads.next())
                .flatten()
            {
                Some(Payload::Sound(message)) => write(&mut filled, hole, entry, Some(message)),
                None => write(&mut filled, hole, entry, None),
                Some(_) if omits => {}
                Some(damaged) => {
                    let id = || entry.map_or("of this list".into(), |entry| entry.id.to_text());
                    filled.error(damaged.clone().message(id).expect_err("it is damaged").into());
                }
            }
        }
    }
    filled.text.extend_from_slice(&out.text[copied..]);
    Ok(filled.text)
}

/// Only a pending entry that was deleted has no `message`.
fn write(out: &mut Out, hole: &Hole, entry: Option<&Handed>, message: Option<&Message>) {
    let Some(entry) = entry else {
        if let (Shape::KeyAndBody, Origin::Popped(key)) = (hole.shape, &hole.origin) {
            out.array(2);
            out.bulk(key);
        }
        return out.maybe(message.map(Message::body), Out::bulk);
    };
    out.array(if hole.shape == Shape::Deliveries { 4 } else { 2 });
    out.id(entry.id);
    match message {
        Some(message) => write_fields(out, message),
        None => out.null_array(),
    }
    if hole.shape == Shape::Deliveries {
        out.int(entry.idle_ms);
        out.attempts(entry.attempts);
    }
}

fn write_fields(out: &mut Out, message: &Message) {
    let (body, fields) = (message.body(), message.fields().count());
    let body = (!body.is_empty() || fields == 0).then_some((BODY, body));
    out.array(2 * (fields + usize::from(body.is_some())));
    for (name, value) in body.into_iter().chain(message.fields()) {
        out.bulk(name);
        out.bulk(value);
    }
}

impl Out {
    /// `XNACK` sets the count to its highest value and steps back from there. Redis's is wider.
    pub fn attempts(&mut self, attempts: u32) {
        let below_highest = u16::try_from(u32::MAX - attempts);
        self.int(below_highest.map_or(attempts.into(), |below| i64::MAX - i64::from(below)));
    }
}

/// Puts the damaged among `payloads` with the dead letters of their source, if they were taken.
async fn bury(broker: &Broker, origin: &Origin, entries: &[Handed], payloads: &[Payload]) {
    let own_rights = Arc::new(Rights::All);
    let mut ids = entries.iter().filter(|entry| entry.payload.is_some()).map(|entry| entry.id);
    for payload in payloads {
        match (origin, payload, ids.next()) {
            (Origin::Popped(key), Payload::Damaged(..), _) => {
                broker.bury_damaged(key, None, payload).await
            }
            (Origin::Moved(key, moved), Payload::Damaged(..), _) => {
                if let Ok((true, _)) =
                    broker.run(&own_rights, |visit| visit.take_back(**moved)).await
                {
                    broker.bury_damaged(key, None, payload).await;
                }
            }
            (Origin::Group(source), Payload::Damaged(..), Some(id)) => {
                let buried = broker.run(&own_rights, |visit| visit.bury_handed(source, id)).await;
                let error = buried.err().map(tracing::field::display);
                tracing::error!(key = %Quoted(&source.key), ?id, error, "a delivered entry is damaged");
            }
            _ => {}
        }
    }
}
