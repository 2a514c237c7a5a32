//! Counts what a request holds while it is still bytes. Two bytes on the wire can decode to a
//! hundred in memory, so a count made after decoding would come too late.

use std::sync::LazyLock;

use foldhash::HashMap;
use prost_reflect::MessageDescriptor;

use super::{call::too_many, convert::invalid};
use crate::{
    model::{Limits, Reason, Result},
    proto::reflect::POOL,
};

/// A call may have this many fields for each message that it may have.
const FIELDS_PER_MESSAGE: usize = 100;
/// About what a message, a field or an id takes once decoded, beside its content.
const ELEMENT_BYTES: usize = 128;

pub struct Method {
    request: Shape,
    pub streams_requests: bool,
}

impl Method {
    /// Only those of `stowq.v1` are found.
    pub fn find(path: &str) -> Option<&'static Self> {
        static METHODS: LazyLock<HashMap<String, Method>> = LazyLock::new(|| {
            let methods = POOL.services().flat_map(|service| service.methods().collect::<Vec<_>>());
            let methods = methods.map(|method| {
                let path = format!("/{}/{}", method.parent_service().full_name(), method.name());
                let streams_requests = method.is_client_streaming();
                (path, Method { request: Shape::of(&method.input()), streams_requests })
            });
            methods.collect()
        });
        METHODS.get(path)
    }
}

#[derive(Default)]
struct Shape {
    counts_as: Option<Element>,
    /// By number. It is empty unless there is something to count within.
    members: Vec<Shape>,
}

#[derive(Clone, Copy)]
enum Element {
    Item,
    Field,
}

impl Shape {
    fn of(message: &MessageDescriptor) -> Self {
        let mut members = Vec::new();
        for member in message.fields() {
            let kind = member.kind();
            let mut shape = kind.as_message().map(Self::of).unwrap_or_default();
            shape.counts_as = member.is_list().then(|| match member.name() {
                "fields" => Element::Field,
                _ => Element::Item,
            });
            if shape.counts_as.is_some() || !shape.members.is_empty() {
                let number = member.number() as usize;
                members.resize_with(members.len().max(number + 1), Self::default);
                members[number] = shape;
            }
        }
        Self { counts_as: None, members }
    }
}

/// What the varint being read is.
#[derive(Clone, Copy)]
enum Expect {
    Tag,
    Value,
    Length(Option<&'static Shape>),
}

/// A walk over one encoded request, which may come in any pieces.
pub struct Census {
    /// The messages that enclose the next byte, each with the offset of its end.
    within: Vec<(&'static Shape, u64)>,
    /// The offsets of the next byte to look at, and of the next to be fed.
    at: u64,
    fed: u64,
    expect: Expect,
    varint: (u64, u32),
    counts: [usize; 2],
}

impl Census {
    /// The first `skip` bytes that it is fed precede the request.
    pub fn new(method: &'static Method, skip: usize) -> Self {
        let (within, at) = (vec![(&method.request, u64::MAX)], skip as u64);
        Self { within, at, fed: 0, expect: Expect::Tag, varint: (0, 0), counts: [0; 2] }
    }

    pub fn feed(&mut self, bytes: &[u8], limits: &Limits) -> Result<()> {
        while let Some(&byte) = bytes.get((self.at - self.fed) as usize) {
            let (low, shift) = self.varint;
            let value =
                low | u64::from(byte & 0x7f).checked_shl(shift).map_or_else(malformed, Ok)?;
            self.at += 1;
            if byte >= 0x80 {
                self.varint = (value, shift + 7);
            } else {
                self.varint = (0, 0);
                self.expect = self.take(value)?;
            }
        }
        self.fed += bytes.len() as u64;

        // An operation and its one message count as one item, so the handler has the last word.
        let ([items, fields], limit) = (self.counts, limits.call_messages);
        if items > 2 * limit {
            return Err(too_many(format_args!("over {limit}"), limit));
        }
        if fields > FIELDS_PER_MESSAGE * limit {
            let limit = FIELDS_PER_MESSAGE * limit;
            return Err(Reason::LimitExceeded.because(format!(
                "the call's messages have over {limit} fields in all, which is the limit; split it"
            )));
        }
        Ok(())
    }

    fn take(&mut self, value: u64) -> Result<Expect> {
        match (self.expect, value & 7) {
            (Expect::Tag, 0) => return Ok(Expect::Value),
            (Expect::Tag, 1) => self.at += 8,
            (Expect::Tag, 5) => self.at += 4,
            (Expect::Tag, 2) => {
                while self.within.pop_if(|(_, end)| *end < self.at).is_some() {}
                let members = self.within.last().map_or(&[][..], |(shape, _)| &shape.members);
                return Ok(Expect::Length(members.get((value >> 3) as usize)));
            }
            (Expect::Tag, _) => return malformed(),
            (Expect::Value, _) => {}
            (Expect::Length(shape), _) => {
                let end = self.at + u64::from(u32::try_from(value).or_else(|_| malformed())?);
                if let Some(element) = shape.and_then(|shape| shape.counts_as) {
                    self.counts[element as usize] += 1;
                }
                match shape {
                    Some(shape) if !shape.members.is_empty() => self.within.push((shape, end)),
                    _ => self.at = end,
                }
            }
        }
        Ok(Expect::Tag)
    }

    /// What the elements seen so far will take once decoded.
    pub fn decoded_bytes(&self) -> usize {
        self.counts.iter().sum::<usize>() * ELEMENT_BYTES
    }
}

fn malformed<T>() -> Result<T> {
    invalid("the request is not a proto3 message; generate the client from stowq's .proto files")
}

#[test]
fn the_counts_are_the_same_however_the_request_is_cut() {
    use prost::Message as _;

    use crate::proto::{message::Body, operation::Request, *};

    // Its body looks like more messages.
    let body = Some(Body::Data([0x12, 0].repeat(100).into()));
    let message = Message { body, fields: vec![Field::default(); 3] };
    let messages = vec![message, Message::default()];
    let push = PushRequest { messages, end: 1, ..Default::default() };
    let ack = AckRequest { receipts: vec!["receipt".into(); 5] };
    let operations = [Request::Push(push), Request::Ack(ack)]
        .map(|request| Operation { request: Some(request) });
    let bytes = TransactRequest { operations: operations.into(), idempotency_key: "k".into() }
        .encode_to_vec();
    for piece in 1..=bytes.len() {
        let mut census = Census::new(Method::find("/stowq.v1.BatchService/Transact").unwrap(), 0);
        bytes.chunks(piece).for_each(|piece| census.feed(piece, &Limits::default()).unwrap());
        assert_eq!(census.counts, [2 + 2 + 5, 3]);
    }
}
