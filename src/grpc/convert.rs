//! Between the API's values and the model's.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use bytes::Bytes;
use prost_types::{Duration, Timestamp};

use crate::{
    broker::{Payload, Payloads},
    model::{
        Content, End, Glob, Limits, Location, MAX_TIME_MS, Message, Name, Position, Quoted, Reason,
        Result, Source, Span,
    },
    proto::{self, field::Value, message::Body},
    state::{After, MessageState},
};

pub fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(Reason::InvalidArgument.because(message))
}

impl Content for proto::Message {
    fn body(&self) -> &[u8] {
        match &self.body {
            Some(Body::Data(data)) => data,
            Some(Body::Text(text)) => text.as_bytes(),
            None => &[],
        }
    }

    fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.fields.iter().map(|field| {
            let value = match &field.value {
                Some(Value::Data(data)) => data,
                Some(Value::Text(text)) => text.as_bytes(),
                None => &[],
            };
            (field.name.as_bytes(), value)
        })
    }
}

/// The bytes as text, if that is asked for and they are.
pub fn text(bytes: &[u8], as_text: bool) -> Option<&str> {
    as_text.then(|| str::from_utf8(bytes))?.ok()
}

pub fn fields(message: &Message, as_text: bool) -> Vec<proto::Field> {
    let fields = message.fields().map(|(name, value)| proto::Field {
        name: String::from_utf8_lossy(name).into_owned(),
        value: Some(match text(value, as_text) {
            Some(text) => Value::Text(text.into()),
            None => Value::Data(message.payload().slice_ref(value)),
        }),
    });
    fields.collect()
}

pub fn message(message: Message, as_text: bool) -> proto::Message {
    proto::Message { fields: fields(&message, as_text), ..body(message.into_body(), as_text) }
}

pub fn body(bytes: Bytes, as_text: bool) -> proto::Message {
    proto::Message {
        body: Some(text(&bytes, as_text).map(String::from).map_or(Body::Data(bytes), Body::Text)),
        fields: Vec::new(),
    }
}

/// Pairs each of `items` with its payload.
pub async fn with_payloads<T>(
    items: Vec<T>,
    payloads: Payloads,
    location: impl Fn(&T) -> Location,
) -> Result<impl Iterator<Item = (T, Payload)>> {
    let locations = items.iter().map(location).collect();
    Ok(items.into_iter().zip(payloads.read(locations).await?))
}

/// A name that the request must give.
pub fn required<'a>(what: &str, name: &'a str) -> Result<&'a [u8]> {
    if name.is_empty() {
        return invalid(format!("the request has no {what}; give one"));
    }
    Limits::check_name(what, name.as_bytes()).map(|()| name.as_bytes())
}

pub fn key(name: &str) -> Result<&[u8]> {
    required("key", name)
}

pub fn optional(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

pub fn pattern(text: &str) -> Result<Glob<'_>> {
    Limits::check_name("pattern", text.as_bytes())?;
    Ok(Glob(optional(text).unwrap_or("*").as_bytes()))
}

pub fn source(source: Option<&proto::Source>) -> Result<Source> {
    let (name, group) = source.map_or(("", ""), |source| (&*source.key, &*source.group));
    Ok(Source {
        key: Name::new(required("source key", name)?),
        group: optional(group).map(|group| required("group", group).map(Name::new)).transpose()?,
    })
}

pub fn source_reply(source: &Source) -> Option<proto::Source> {
    let group = source.group.as_ref().map(Name::to_text).unwrap_or_default();
    Some(proto::Source { key: source.key.to_text(), group })
}

pub fn end(end: i32) -> Result<Option<End>> {
    match proto::End::try_from(end) {
        Ok(proto::End::Unspecified) => Ok(None),
        Ok(proto::End::Left) => Ok(Some(End::Left)),
        Ok(proto::End::Right) => Ok(Some(End::Right)),
        Err(_) => invalid(format!("{end} is not an end; give END_LEFT, END_RIGHT or none")),
    }
}

pub fn state(state: MessageState) -> i32 {
    let state = match state {
        MessageState::Scheduled => proto::MessageState::Scheduled,
        MessageState::Ready => proto::MessageState::Ready,
        MessageState::Leased => proto::MessageState::Leased,
        MessageState::Waiting => proto::MessageState::Waiting,
        MessageState::Dead => proto::MessageState::Dead,
    };
    state.into()
}

/// Rounded up, so that nothing comes early.
fn whole_ms(seconds: i64, nanos: i32) -> Option<u64> {
    let nanos = u64::try_from(nanos).ok().filter(|nanos| *nanos < 1_000_000_000)?;
    let ms =
        u64::try_from(seconds).ok()?.checked_mul(1000)?.checked_add(nanos.div_ceil(1_000_000))?;
    (ms <= MAX_TIME_MS).then_some(ms)
}

pub fn duration_ms(what: &str, duration: Option<Duration>) -> Result<Option<u64>> {
    let Some(Duration { seconds, nanos }) = duration else { return Ok(None) };
    match whole_ms(seconds, nanos) {
        None => {
            invalid(format!("{what} is negative or impossibly long; give a duration such as 30s"))
        }
        ms => Ok(ms),
    }
}

pub fn lease_ms(lease: Option<Duration>) -> Result<Option<u64>> {
    match duration_ms("lease", lease)? {
        Some(0) => invalid("a lease cannot be 0; leave it out for the default"),
        lease_ms => Ok(lease_ms),
    }
}

pub fn time_ms(what: &str, Timestamp { seconds, nanos }: Timestamp) -> Result<u64> {
    whole_ms(seconds, nanos).map_or_else(
        || invalid(format!("{what} is not a time from 1970 to 9999; give one that is")),
        Ok,
    )
}

pub fn duration(ms: u64) -> Option<Duration> {
    Some(Duration { seconds: (ms / 1000) as i64, nanos: (ms % 1000) as i32 * 1_000_000 })
}

pub fn timestamp(ms: u64) -> Option<Timestamp> {
    duration(ms)
        .filter(|_| ms <= MAX_TIME_MS)
        .map(|Duration { seconds, nanos }| Timestamp { seconds, nanos })
}

/// A stream id, where a bare `ms` has `default_seq`.
pub fn id(text: &str, default_seq: u64) -> Result<Position> {
    Position::parse(text, default_seq).map_or_else(
        || {
            invalid(format!(
                "{} is not a stream id; write it as ms-seq, such as 1700000000000-0",
                Quoted(text.as_bytes())
            ))
        },
        Ok,
    )
}

pub fn after(text: &str) -> Result<After> {
    match text {
        "" => Ok(After::Start),
        "$" => Ok(After::End),
        _ => id(text, 0).map(After::Id),
    }
}

pub fn bad_page_token<T>() -> Result<T> {
    invalid("that is not a page token of this call; send the last reply's next_page_token")
}

/// The positions after the one that a page token names, in the direction away from `from`.
pub fn page(token: &str, from: End) -> Result<Span> {
    match (Position::parse(token, 0), from) {
        _ if token.is_empty() => Ok(Position::ALL),
        (Some(last), End::Left) => Ok(last.above()),
        (Some(last), End::Right) => Ok(last.below()),
        (None, _) => bad_page_token(),
    }
}

pub fn next_page_token(last: Option<Position>, more: bool) -> String {
    last.filter(|_| more).map(Position::to_text).unwrap_or_default()
}

/// How many names a listing may hold, for a request's `max`.
pub fn names_per_page(max: u32) -> usize {
    if max == 0 { 100 } else { max.min(1_000) as usize }
}

/// The name that a listing goes on after. Names need not be UTF-8, so the token encodes them.
pub fn name_page(token: &str) -> Result<Option<Vec<u8>>> {
    let decode = |token: &str| {
        token.strip_prefix('n').and_then(|name| BASE64_URL_SAFE_NO_PAD.decode(name).ok())
    };
    optional(token).map(|token| decode(token).map_or_else(bad_page_token, Ok)).transpose()
}

pub fn next_name_token(last: Option<&Name>) -> String {
    last.map(|name| format!("n{}", BASE64_URL_SAFE_NO_PAD.encode(name))).unwrap_or_default()
}
