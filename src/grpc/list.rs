//! `ListService`.

use std::sync::Arc;

use tonic::{Request, Response};

use super::{Api, Reply, convert, operation::Write};
use crate::{
    model::Result,
    proto::{self, list_service_server::ListService},
};

#[tonic::async_trait]
impl ListService for Api {
    async fn push(&self, request: Request<proto::PushRequest>) -> Reply<proto::PushResponse> {
        let (call, mut request) = self.begin(request)?;
        call.check_count(request.count())?;
        // The wait is no part of what an idempotency key stands for.
        let wait = request.wait.take();
        Ok(Response::new(call.wait(wait, move |txn| request.apply_once(txn)).await?.0))
    }

    async fn pop(&self, request: Request<proto::PopRequest>) -> Reply<proto::PopResponse> {
        let (call, request) = self.begin(request)?;
        call.check_count(request.keys.len())?;
        convert::key(request.keys.first().map_or("", |key| key))?;
        request.keys.iter().try_for_each(|key| convert::key(key).map(drop))?;
        let (end, budget) = (convert::end(request.end)?, call.budget(request.max, 1));
        let keys = Arc::new(request.keys);
        let asked = keys.clone();
        let (popped, payloads) =
            call.wait(request.wait, move |txn| txn.pop(&asked, end, budget)).await?;
        let Some((which, locations)) = popped else {
            return Ok(Response::new(proto::PopResponse::default()));
        };

        let key = keys[which].clone();
        let messages =
            call.broker.read_popped(key.as_bytes(), locations, payloads).await?.into_iter();
        let messages = messages.map(|message| convert::message(message, request.as_text)).collect();
        Ok(Response::new(proto::PopResponse { key, messages }))
    }

    async fn range(
        &self,
        request: Request<proto::ListServiceRangeRequest>,
    ) -> Reply<proto::ListServiceRangeResponse> {
        let (call, request) = self.begin(request)?;
        let (key, from, budget) = (
            convert::key(&request.key)?,
            convert::end(request.from)?,
            call.budget(request.max, 100),
        );
        let ((locations, length), payloads) = call
            .read(|txn| {
                Ok((txn.list_range(key, from, request.offset, budget)?, txn.list_len(key)?))
            })
            .await?;
        let messages = payloads.read(locations).await?.into_iter().zip(request.offset..).map(
            |(payload, offset)| {
                Ok(convert::message(
                    payload.message(|| format!("at offset {offset}"))?,
                    request.as_text,
                ))
            },
        );
        Ok(Response::new(proto::ListServiceRangeResponse {
            messages: messages.collect::<Result<_>>()?,
            length,
        }))
    }
}
