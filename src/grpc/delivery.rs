//! `DeliveryService`.

use std::{collections::HashSet, sync::Arc};

use tonic::{Request, Response};

use super::{
    Api, Reply,
    call::{Call, HEARTBEAT, Replies, ReplySource},
    convert, dead, policy,
};
use crate::{
    broker::{Broker, Payloads},
    model::{End, Name, Reason, Result},
    proto::{self, delivery_service_server::DeliveryService},
    state::{DAMAGED, Delivery, Nack, Receiver, Window, unnamed_consumer},
};

const DEFAULT_WINDOW: Window = Window { messages: 100, bytes: 16 << 20 };

fn receiver(
    call: &Call,
    source: Option<&proto::Source>,
    fallbacks: &[proto::Source],
    consumer: &str,
    lease: Option<prost_types::Duration>,
) -> Result<Receiver> {
    call.check_count(fallbacks.len())?;
    let sources = [source].into_iter().chain(fallbacks.iter().map(Some)).map(convert::source);
    let (mut sources, mut seen) = (sources.collect::<Result<Vec<_>>>()?, HashSet::new());
    // What is held from a source that is named twice must not fill the window twice.
    if !fallbacks.is_empty() {
        sources.retain(|source| seen.insert(source.clone()));
    }
    Ok(Receiver {
        sources,
        consumer: convert::optional(consumer).map_or_else(unnamed_consumer, Name::new),
        lease_ms: convert::lease_ms(lease)?,
        session: None,
    })
}

/// Reads the messages. A damaged one is not delivered, but put among the dead letters.
async fn deliveries(
    call: &Call,
    leased: Vec<Delivery>,
    payloads: Payloads,
    as_text: bool,
) -> Result<Vec<proto::Delivery>> {
    let (mut deliveries, mut damaged) = (Vec::with_capacity(leased.len()), Vec::new());
    for (delivery, payload) in
        convert::with_payloads(leased, payloads, |delivery| delivery.payload).await?
    {
        match payload.message(|| delivery.id.to_text()) {
            Ok(message) => deliveries.push(proto::Delivery {
                receipt: delivery.receipt.to_text(),
                id: delivery.id.to_text(),
                attempt: delivery.attempt,
                message: Some(convert::message(message, as_text)),
            }),
            Err(error) => {
                tracing::error!(error = ?error.message, "a leased message is damaged");
                damaged.push(delivery.receipt);
            }
        }
    }
    // If this fails, the leases run out and it is tried again. The sound ones go out either way.
    if !damaged.is_empty() {
        let _ = call.run(|txn| txn.nack(&damaged, Nack::Damaged, DAMAGED)).await;
    }
    Ok(deliveries)
}

/// Closes its session when dropped.
struct Consume {
    broker: Arc<Broker>,
    receiver: Arc<Receiver>,
    as_text: bool,
}

impl Consume {
    fn reply(&self, source: usize, deliveries: Vec<proto::Delivery>) -> proto::ConsumeResponse {
        let (source, consumer) = (
            convert::source_reply(&self.receiver.sources[source]),
            self.receiver.consumer.to_text(),
        );
        proto::ConsumeResponse { deliveries, source, consumer }
    }
}

impl ReplySource for Consume {
    type Reply = proto::ConsumeResponse;

    async fn next(&mut self, call: &Call) -> Result<Option<Self::Reply>> {
        let (receiver, budget) = (self.receiver.clone(), call.budget(0, 1_000));
        let (received, payloads) =
            match call.wait_for(HEARTBEAT, move |txn| txn.receive(&receiver, budget)).await {
                Err(error) if error.reason == Reason::ConsumerDeleted => return Ok(None),
                other => other?,
            };
        Ok(Some(self.reply(
            received.source,
            deliveries(call, received.deliveries, payloads, self.as_text).await?,
        )))
    }
}

impl Drop for Consume {
    fn drop(&mut self) {
        if let Some(session) = self.receiver.session {
            self.broker.tidy(|txn| txn.close_session(session));
        }
    }
}

#[tonic::async_trait]
impl DeliveryService for Api {
    async fn receive(
        &self,
        request: Request<proto::ReceiveRequest>,
    ) -> Reply<proto::ReceiveResponse> {
        let (call, request) = self.begin(request)?;
        let receiver = Arc::new(receiver(
            &call,
            request.source.as_ref(),
            &request.fallbacks,
            &request.consumer,
            request.lease,
        )?);
        let (asking, budget) = (receiver.clone(), call.budget(request.max, 1));
        let (received, payloads) =
            call.wait(request.wait, move |txn| txn.receive(&asking, budget)).await?;
        Ok(Response::new(proto::ReceiveResponse {
            lease: convert::duration(received.lease_ms).filter(|_| !received.deliveries.is_empty()),
            source: convert::source_reply(&receiver.sources[received.source]),
            consumer: receiver.consumer.to_text(),
            deliveries: deliveries(&call, received.deliveries, payloads, request.as_text).await?,
        }))
    }

    type ConsumeStream = Replies<proto::ConsumeResponse>;

    async fn consume(&self, request: Request<proto::ConsumeRequest>) -> Reply<Self::ConsumeStream> {
        let (call, request) = self.begin(request)?;
        let mut receiver = receiver(
            &call,
            request.source.as_ref(),
            &request.fallbacks,
            &request.consumer,
            request.lease,
        )?;
        let window = Window {
            messages: if request.max_in_flight == 0 {
                DEFAULT_WINDOW.messages
            } else {
                request.max_in_flight as usize
            },
            bytes: if request.max_in_flight_bytes == 0 {
                DEFAULT_WINDOW.bytes
            } else {
                request.max_in_flight_bytes
            },
        };
        // Made within the visit, so that the session is closed even if this call is cancelled.
        let consume = call.run(|txn| {
            receiver.session = Some(txn.open_session(&receiver, window)?);
            Ok(Consume {
                broker: call.broker.clone(),
                receiver: Arc::new(receiver),
                as_text: request.as_text,
            })
        });
        let consume = consume.await?;
        Ok(call.stream(consume.reply(0, Vec::new()), consume))
    }

    async fn ack(&self, request: Request<proto::AckRequest>) -> Reply<proto::AckResponse> {
        self.write(request).await
    }

    async fn nack(&self, request: Request<proto::NackRequest>) -> Reply<proto::NackResponse> {
        self.write(request).await
    }

    async fn extend(&self, request: Request<proto::ExtendRequest>) -> Reply<proto::ExtendResponse> {
        self.write(request).await
    }

    async fn pending(
        &self,
        request: Request<proto::PendingRequest>,
    ) -> Reply<proto::PendingResponse> {
        let (call, request) = self.begin(request)?;
        let (source, budget) =
            (convert::source(request.source.as_ref())?, call.budget(request.max, 100));
        let (consumer, span) = (
            convert::optional(&request.consumer).map(str::as_bytes),
            convert::page(&request.page_token, End::Left)?,
        );
        let (page, more) = call.run(|txn| txn.pending(&source, consumer, span, budget)).await?;
        let messages = page.iter().map(|pending| proto::PendingMessage {
            id: pending.id.to_text(),
            state: convert::state(pending.state),
            consumer: pending.consumer.as_ref().map(Name::to_text).unwrap_or_default(),
            attempts: pending.attempts,
            delivered_at: convert::timestamp(pending.delivered_ms),
            until: pending.until_ms.and_then(convert::timestamp),
        });
        let next_page_token =
            convert::next_page_token(page.last().map(|pending| pending.position), more);
        Ok(Response::new(proto::PendingResponse { messages: messages.collect(), next_page_token }))
    }

    async fn claim(&self, request: Request<proto::ClaimRequest>) -> Reply<proto::ClaimResponse> {
        let (call, request) = self.begin(request)?;
        call.check_count(request.ids.len())?;
        let receiver =
            receiver(&call, request.source.as_ref(), &[], &request.consumer, request.lease)?;
        let min_idle_ms = convert::duration_ms("min_idle", request.min_idle)?.unwrap_or(0);
        let budget = call.budget(request.max, request.ids.len().max(1));
        let (claimed, payloads) = call
            .read(|txn| txn.claim_pending(&receiver, &request.ids, min_idle_ms, budget))
            .await?;
        Ok(Response::new(proto::ClaimResponse {
            deliveries: deliveries(&call, claimed, payloads, request.as_text).await?,
        }))
    }

    async fn delete_consumer(
        &self,
        request: Request<proto::DeleteConsumerRequest>,
    ) -> Reply<proto::DeleteConsumerResponse> {
        let (call, request) = self.begin(request)?;
        let (source, consumer) = (
            convert::source(request.source.as_ref())?,
            convert::required("consumer", &request.consumer)?,
        );
        Ok(Response::new(proto::DeleteConsumerResponse {
            released: call.run(|txn| txn.delete_consumer(&source, consumer)).await?,
        }))
    }

    async fn set_policy(
        &self,
        request: Request<proto::SetPolicyRequest>,
    ) -> Reply<proto::SetPolicyResponse> {
        let (call, request) = self.begin(request)?;
        let source = convert::source(request.source.as_ref())?;
        let change = |old: Option<_>| {
            let base = old.filter(|_| !request.reset);
            request.policy.map_or(Ok(base), |changes| {
                policy::merge(base.unwrap_or_default(), &changes).map(Some)
            })
        };
        let policy = call.run(|txn| txn.change_policy(&source, change)).await?;
        Ok(Response::new(proto::SetPolicyResponse { policy: Some(policy.into()) }))
    }

    async fn list_dead(
        &self,
        request: Request<proto::ListDeadRequest>,
    ) -> Reply<proto::ListDeadResponse> {
        let (call, request) = self.begin(request)?;
        Ok(Response::new(dead::list(call, request).await?))
    }

    async fn redrive(
        &self,
        request: Request<proto::RedriveRequest>,
    ) -> Reply<proto::RedriveResponse> {
        let (call, request) = self.begin(request)?;
        Ok(Response::new(dead::redrive(call, request).await?))
    }

    async fn purge_dead(
        &self,
        request: Request<proto::PurgeDeadRequest>,
    ) -> Reply<proto::PurgeDeadResponse> {
        let (call, request) = self.begin(request)?;
        Ok(Response::new(dead::purge(call, request).await?))
    }
}
