//! A `SubscribeResponse`, encoded straight from the publications that subscribers share.
//!
//! The generated types would cost an allocation and a reference count for every copy.

use std::ops::Range;

use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint, key_len, message};

use super::{call::Streamed, convert};
use crate::{
    broker::pubsub::Copy,
    model::{Content, Message},
};

/// Field numbers, from `pubsub.proto` and `common.proto`.
const MESSAGES: u32 = 1;
const SUBSCRIPTION_ID: u32 = 2;
const CHANNEL: u32 = 1;
const PATTERN: u32 = 2;
const MESSAGE: u32 = 3;
const DATA: u32 = 1;
const TEXT: u32 = 2;
const FIELDS: u32 = 3;

#[derive(Default)]
pub struct Copies {
    pub subscription_id: String,
    /// Which messages of each publication.
    pub runs: Vec<(Copy, Range<usize>)>,
    pub as_text: bool,
}

impl Streamed for Copies {
    fn append_to(self, out: &mut Vec<u8>) {
        let mut route = Vec::new();
        for (Copy { publication, pattern }, run) in self.runs {
            route.clear();
            put_text(&mut route, CHANNEL, &String::from_utf8_lossy(&publication.channel));
            put_text(&mut route, PATTERN, &String::from_utf8_lossy(&pattern.unwrap_or_default()));
            let messages = &publication.messages[run];
            out.reserve(messages.iter().map(|it| it.payload().len() + route.len() + 16).sum());
            messages.iter().for_each(|message| put_copy(out, &route, message, self.as_text));
        }
        put_text(out, SUBSCRIPTION_ID, &self.subscription_id);
    }
}

fn put_copy(out: &mut Vec<u8>, route: &[u8], copy: &Message, as_text: bool) {
    let (body, fields) = (copy.body(), convert::fields(copy, as_text));
    let len = size(DATA, body.len()) + message::encoded_len_repeated(FIELDS, &fields);
    open(out, MESSAGES, route.len() + size(MESSAGE, len));
    out.extend_from_slice(route);
    open(out, MESSAGE, len);
    open(out, if convert::text(body, as_text).is_some() { TEXT } else { DATA }, body.len());
    out.extend_from_slice(body);
    message::encode_repeated(FIELDS, &fields, out);
}

fn put_text(out: &mut Vec<u8>, number: u32, text: &str) {
    if !text.is_empty() {
        open(out, number, text.len());
        out.extend_from_slice(text.as_bytes());
    }
}

/// Begins a field whose `len` bytes follow.
fn open(out: &mut Vec<u8>, number: u32, len: usize) {
    encode_key(number, WireType::LengthDelimited, out);
    encode_varint(len as u64, out);
}

fn size(number: u32, len: usize) -> usize {
    key_len(number) + encoded_len_varint(len as u64) + len
}

#[test]
fn it_encodes_as_the_generated_types_do() {
    use prost::Message as _;

    use crate::{broker::pubsub::Publication, model::Name, proto};

    let field =
        proto::Field { name: "k".into(), value: Some(proto::field::Value::Text("v".into())) };
    let sent = [&b""[..], b"text", b"\xff", &[b'a'; 20_000]].map(|body| proto::Message {
        fields: vec![field.clone(); body.len() % 3],
        ..convert::body(body.to_vec().into(), false)
    });
    let publication = Publication::new(b"news", false, &sent);
    for (as_text, pattern) in [(false, None), (true, Some("n*"))] {
        let messages = publication.messages.iter().map(|message| proto::ChannelMessage {
            channel: "news".into(),
            pattern: pattern.unwrap_or_default().into(),
            message: Some(convert::message(message.clone(), as_text)),
        });
        let expected =
            proto::SubscribeResponse { messages: messages.collect(), subscription_id: "id".into() };
        let copy = Copy { publication: publication.clone(), pattern: pattern.map(Name::new) };
        let (runs, mut bytes) = (vec![(copy.clone(), 0..1), (copy, 1..4)], Vec::new());
        Copies { subscription_id: "id".into(), runs, as_text }.append_to(&mut bytes);
        assert_eq!(bytes, expected.encode_to_vec());
    }
}
