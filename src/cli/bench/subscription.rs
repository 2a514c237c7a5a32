//! A gRPC subscriber that reads replies in place, as the Redis protocol's driver does. One thread
//! here stands in for many subscribers, and building their values would be all that was measured.

use anyhow::{Context, Result};
use bytes::{Buf, Bytes};
use prost::encoding::{decode_key, decode_varint};
use tonic::{
    Request, Status, Streaming,
    codec::{Codec, DecodeBuf, Decoder},
};
use tonic_prost::ProstEncoder;

use super::{Client, driver::Sink};
use crate::proto::SubscribeRequest;

/// The field numbers that lead from a `SubscribeResponse` to each body.
const PATH_TO_BODY: [u32; 3] = [1, 3, 1];

pub struct Subscription(Streaming<Bytes>);

impl Subscription {
    /// Returns once it is confirmed.
    pub async fn open(client: &Client, channel: &str) -> Result<Self> {
        let request = SubscribeRequest { channels: vec![channel.into()], ..Default::default() };
        let (mut grpc, path) = (client.untyped(), "/stowq.v1.PubSubService/Subscribe".parse()?);
        grpc.ready().await?;
        let replies = grpc.server_streaming(Request::new(request), path, Undecoded).await?;
        let mut subscription = Self(replies.into_inner());
        subscription.read(&mut |_| {}).await.map(|()| subscription)
    }

    pub async fn read(&mut self, sink: Sink<'_>) -> Result<()> {
        let reply = self.0.message().await?.context("the broker ended the subscription")?;
        walk(&reply, &PATH_TO_BODY, sink).context("the broker sent a malformed reply")
    }
}

/// Every field on the way is length-delimited.
fn walk(mut bytes: &[u8], path: &[u32], sink: Sink) -> Option<()> {
    while !bytes.is_empty() {
        let (number, _) = decode_key(&mut bytes).ok()?;
        let len = decode_varint(&mut bytes).ok()?;
        let field = bytes.split_off(..len as usize)?;
        match path {
            [last] if number == *last => sink(field),
            [next, rest @ ..] if number == *next => walk(field, rest, sink)?,
            _ => {}
        }
    }
    Some(())
}

struct Undecoded;

impl Codec for Undecoded {
    type Encode = SubscribeRequest;
    type Decode = Bytes;
    type Encoder = ProstEncoder<SubscribeRequest>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::default()
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Decoder for Undecoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, reply: &mut DecodeBuf) -> Result<Option<Bytes>, Status> {
        Ok(Some(reply.copy_to_bytes(reply.remaining())))
    }
}
