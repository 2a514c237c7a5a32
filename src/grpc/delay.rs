//! `DelayService`.

use bytes::Bytes;
use tonic::{Request, Response};

use super::{Api, Reply, convert};
use crate::{
    broker::Payload,
    model::{Name, Quoted, Result},
    proto::{self, delay_service_server::DelayService},
    state::Delayed,
};

fn delayed_message(
    item: &Delayed,
    payload: Option<Payload>,
    as_text: bool,
) -> Result<proto::DelayedMessage> {
    let message = match payload {
        Some(payload) => {
            convert::message(payload.message(|| Quoted(item.id().as_bytes()).to_string())?, as_text)
        }
        None => convert::body(Bytes::copy_from_slice(&item.member), as_text),
    };
    let deliver_at = convert::timestamp(item.score.ceil() as u64).filter(|_| item.score >= 0.0);
    Ok(proto::DelayedMessage { id: item.id(), deliver_at, message: Some(message) })
}

#[tonic::async_trait]
impl DelayService for Api {
    async fn schedule(
        &self,
        request: Request<proto::ScheduleRequest>,
    ) -> Reply<proto::ScheduleResponse> {
        self.write(request).await
    }

    async fn cancel(&self, request: Request<proto::CancelRequest>) -> Reply<proto::CancelResponse> {
        self.write(request).await
    }

    async fn range(
        &self,
        request: Request<proto::DelayServiceRangeRequest>,
    ) -> Reply<proto::DelayServiceRangeResponse> {
        let (call, request) = self.begin(request)?;
        let (key, budget) = (convert::key(&request.key)?, call.budget(request.max, 100));
        let bound = |what, time: Option<_>, none| {
            time.map_or(Ok(none), |time| convert::time_ms(what, time).map(|ms| ms as f64))
        };
        let scores = (
            bound("from", request.from, f64::NEG_INFINITY)?,
            bound("to", request.to, f64::INFINITY)?,
        );
        let after = convert::optional(&request.page_token).map(|token| {
            let after =
                token.split_once(' ').and_then(|(score, id)| Some((score.parse().ok()?, id)));
            after.map_or_else(convert::bad_page_token, Ok)
        });
        let after = after.transpose()?;

        let ((page, more), payloads) =
            call.read(|txn| txn.delayed_range(key, scores, after, budget)).await?;
        let payloads = payloads.read_some(page.iter().map(|item| item.payload).collect()).await?;
        let items = page
            .iter()
            .zip(payloads)
            .map(|(item, payload)| delayed_message(item, payload, request.as_text));
        Ok(Response::new(proto::DelayServiceRangeResponse {
            items: items.collect::<Result<_>>()?,
            next_page_token: page
                .last()
                .filter(|_| more)
                .map(|last| format!("{:?} {}", last.score, last.id()))
                .unwrap_or_default(),
        }))
    }

    async fn pop_due(
        &self,
        request: Request<proto::PopDueRequest>,
    ) -> Reply<proto::PopDueResponse> {
        let (call, request) = self.begin(request)?;
        let (key, budget) = (Name::new(convert::key(&request.key)?), call.budget(request.max, 1));
        let (popped, payloads) =
            call.wait(request.wait, move |txn| txn.pop_due(&key, budget)).await?;
        let payloads = payloads.read_some(popped.iter().map(|item| item.payload).collect()).await?;
        let mut items = Vec::with_capacity(popped.len());
        for (item, payload) in popped.iter().zip(payloads) {
            match payload {
                Some(damaged @ Payload::Damaged(..)) => {
                    call.broker
                        .bury_damaged(request.key.as_bytes(), Some(&item.member), &damaged)
                        .await
                }
                sound => items.push(delayed_message(item, sound, request.as_text)?),
            }
        }
        Ok(Response::new(proto::PopDueResponse { items }))
    }
}
