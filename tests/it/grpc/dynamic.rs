//! A client that speaks JSON, so that a test reads like the calls in the docs.

use std::{sync::LazyLock, time::Duration};

use bytes::{Buf, BufMut};
use futures_util::{Stream, StreamExt, stream};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor, SerializeOptions};
use serde_json::Value;
use tonic::{
    Request, Status, Streaming,
    client::Grpc,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};

use crate::harness::Client;

pub static API: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(stowq::proto::DESCRIPTORS).unwrap());

/// A method is named as `List/Push`, and replies have every field, under its name in the API.
impl Client {
    pub async fn send(
        &self,
        method: &str,
        requests: Request<impl Stream<Item = Value> + Send + 'static>,
    ) -> Result<Replies, Status> {
        let (service, name) = method.split_once('/').unwrap();
        let service = API.get_service_by_name(&format!("stowq.v1.{service}Service")).unwrap();
        let codec = Json(service.methods().find(|method| method.name() == name).unwrap());
        let path = format!("/{}/{name}", service.full_name()).try_into().unwrap();
        let mut grpc = Grpc::new(self.0.clone());
        grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
        Ok(Replies(grpc.streaming(requests, path, codec).await?.into_inner()))
    }

    pub async fn call(&self, method: &str, request: Value) -> Result<Value, Status> {
        let mut replies = self.send(method, Request::new(stream::iter([request]))).await?;
        replies.0.next().await.expect("there is a reply or an error")
    }

    pub async fn ok(&self, method: &str, request: Value) -> Value {
        self.call(method, request).await.unwrap_or_else(|status| panic!("{method}: {status}"))
    }

    /// Opens a stream of replies, and returns it with its confirmation.
    pub async fn open(&self, method: &str, request: Value) -> (Replies, Value) {
        let mut replies = self.send(method, Request::new(stream::iter([request]))).await.unwrap();
        let confirmation = replies.next().await;
        (replies, confirmation)
    }
}

pub struct Replies(pub Streaming<Value>);

impl Replies {
    /// Gives up after 30 s of silence, as a proxy would.
    pub async fn try_next(&mut self) -> Result<Option<Value>, Status> {
        tokio::time::timeout(Duration::from_secs(30), self.0.message()).await.expect("silence")
    }

    pub async fn next(&mut self) -> Value {
        self.try_next().await.unwrap().expect("the stream is open")
    }

    /// Skips the replies that are left.
    pub async fn end(&mut self) -> Result<(), Status> {
        while self.try_next().await?.is_some() {}
        Ok(())
    }
}

/// What `pointer` names in each of `items`.
pub fn each(items: &Value, pointer: &str) -> Vec<Value> {
    let items = items.as_array().unwrap().iter();
    items.map(|item| item.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[derive(Clone)]
struct Json(MethodDescriptor);

impl Codec for Json {
    type Encode = Value;
    type Decode = Value;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        self.clone()
    }

    fn decoder(&mut self) -> Self {
        self.clone()
    }
}

impl Encoder for Json {
    type Item = Value;
    type Error = Status;

    fn encode(&mut self, request: Value, out: &mut EncodeBuf) -> Result<(), Status> {
        out.put_slice(
            &DynamicMessage::deserialize(self.0.input(), request).unwrap().encode_to_vec(),
        );
        Ok(())
    }
}

impl Decoder for Json {
    type Item = Value;
    type Error = Status;

    fn decode(&mut self, bytes: &mut DecodeBuf) -> Result<Option<Value>, Status> {
        let style = SerializeOptions::new().use_proto_field_name(true).skip_default_fields(false);
        let style = style.stringify_64_bit_integers(false);
        let reply = DynamicMessage::decode(self.0.output(), bytes.copy_to_bytes(bytes.remaining()));
        Ok(reply.unwrap().serialize_with_options(serde_json::value::Serializer, &style).ok())
    }
}
