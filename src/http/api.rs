//! The console's calls. They are calls of the gRPC API in JSON, so they have no rules of their own.

use std::sync::Arc;

use axum::{
    body::{Body, to_bytes},
    http::{Request, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use prost::Message;
use prost_reflect::DynamicMessage;
use tonic::Status;

use crate::{
    broker::gate::{Grant, Peer, SMALL_BYTES, Tab},
    proto::reflect::{JSON_STYLE, POOL},
};

const JSON: &str = "application/json";

/// Makes the unary gRPC call at a path, with an encoded request.
pub type Api = Box<
    dyn Fn(String, Vec<u8>, Arc<Grant>, Arc<Tab>) -> BoxFuture<'static, Result<Bytes, Status>>
        + Send
        + Sync,
>;

pub async fn call(
    api: &Api,
    request: Request<Body>,
    grant: Arc<Grant>,
    peer: &Arc<Peer>,
) -> Result<Response, Status> {
    // No form can send this type, and no other site's script without first asking leave.
    if !request
        .headers()
        .get(CONTENT_TYPE)
        .is_some_and(|it| it.as_ref().starts_with(JSON.as_bytes()))
    {
        return Err(Status::invalid_argument("send the request as application/json"));
    }
    let name = request.uri().path().replace("/api/", "stowq.v1.");
    let method = name.split_once('/').and_then(|(service, method)| {
        POOL.get_service_by_name(service)?.methods().find(|found| found.name() == method)
    });
    let method = method.expect("every route names a method");

    let json = tokio::time::timeout(super::PATIENCE, to_bytes(request.into_body(), SMALL_BYTES));
    let json = json.await.ok().and_then(Result::ok).ok_or_else(|| {
        Status::invalid_argument("the request did not arrive whole, or is over 16 KiB")
    })?;
    let mut json = serde_json::Deserializer::from_slice(&json);
    let request = DynamicMessage::deserialize(method.input(), &mut json)
        .map_err(|error| Status::invalid_argument(error.to_string()))?;

    let tab = Tab::new(peer.clone());
    let reply = api(format!("/{name}"), request.encode_to_vec(), grant, tab.clone()).await?;
    let reply = DynamicMessage::decode(method.output(), reply).expect("the broker encoded it");
    let mut json = serde_json::Serializer::new(Vec::new());
    reply
        .serialize_with_options(&mut json, &JSON_STYLE)
        .map_err(|error| Status::internal(error.to_string()))?;
    Ok(([(CONTENT_TYPE, JSON)], tab.send(json.into_inner().into()).0).into_response())
}
