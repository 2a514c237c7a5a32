//! `PubSubService`.

use std::collections::VecDeque;

use tonic::{Request, Response};

use super::{
    Api, Reply,
    call::{Call, HEARTBEAT, Replies, ReplySource},
    convert,
    copies::Copies,
    operation,
};
use crate::{
    broker::pubsub::{Copy, Scope, Subscriber},
    model::{Budget, Result},
    proto::{self, pub_sub_service_server::PubSubService},
};

/// How much is taken out of the mailbox at a time.
const BATCH_BYTES: usize = 256 << 10;

fn subscriptions<'a>(channels: &'a [String], patterns: &'a [String]) -> Vec<(Scope, &'a [u8])> {
    let scoped =
        |scope, names: &'a [String]| names.iter().map(move |name| (scope, name.as_bytes()));
    scoped(Scope::Channel, channels).chain(scoped(Scope::Pattern, patterns)).collect()
}

struct Subscribe {
    subscriber: Subscriber,
    as_text: bool,
    /// Taken and not yet sent, with how many messages of the first have been.
    copies: VecDeque<Copy>,
    sent: usize,
}

impl ReplySource for Subscribe {
    type Reply = Copies;

    async fn next(&mut self, call: &Call) -> Result<Option<Self::Reply>> {
        if self.copies.is_empty() {
            tokio::select! {
                biased;
                stopped = call.broker.stopping() => return Err(stopped),
                _ = tokio::time::timeout(HEARTBEAT, self.subscriber.mailbox.filled()) => {}
            }
            call.tab().reserve(self.subscriber.mailbox.next_bytes(BATCH_BYTES)).await;
            self.copies = self.subscriber.mailbox.take(BATCH_BYTES, call.broker.now_ms())?.into();
        }
        let (mut runs, mut budget) = (Vec::new(), Budget::reply(usize::MAX));
        while let Some(copy @ Copy { publication, pattern }) = self.copies.front() {
            let route_bytes = publication.channel.len() + pattern.as_deref().map_or(0, <[u8]>::len);
            let unsent = publication.messages[self.sent..].iter();
            let fitting = unsent.take_while(|it| budget.admit(it.payload().len() + route_bytes));
            let run = self.sent..self.sent + fitting.count();
            self.sent = run.end;
            runs.push((copy.clone(), run));
            if self.sent < publication.messages.len() {
                break;
            }
            self.copies.pop_front();
            self.sent = 0;
        }
        Ok(Some(Copies { runs, as_text: self.as_text, ..Copies::default() }))
    }
}

#[tonic::async_trait]
impl PubSubService for Api {
    async fn publish(
        &self,
        request: Request<proto::PublishRequest>,
    ) -> Reply<proto::PublishResponse> {
        let (call, request) = self.begin(request)?;
        call.check_count(request.messages.len())?;
        let receivers = call.broker.pubsub.publish(
            &call.rights,
            &operation::publication(&request)?,
            call.broker.now_ms(),
        )?;
        Ok(Response::new(proto::PublishResponse { receivers }))
    }

    type SubscribeStream = Replies<proto::SubscribeResponse>;

    async fn subscribe(
        &self,
        request: Request<proto::SubscribeRequest>,
    ) -> Reply<Self::SubscribeStream> {
        let (call, request) = self.begin(request)?;
        let add = subscriptions(&request.channels, &request.patterns);
        call.check_count(add.len())?;
        let subscriber = call.broker.pubsub.subscriber(call.rights.clone());
        call.broker.pubsub.update(&call.rights, subscriber.id, &add, &[])?;
        let confirmation =
            Copies { subscription_id: format!("{:032x}", subscriber.id), ..Copies::default() };
        Ok(call.stream(
            confirmation,
            Subscribe { subscriber, as_text: request.as_text, copies: VecDeque::new(), sent: 0 },
        ))
    }

    async fn update_subscription(
        &self,
        request: Request<proto::UpdateSubscriptionRequest>,
    ) -> Reply<proto::UpdateSubscriptionResponse> {
        let (call, request) = self.begin(request)?;
        let id = u128::from_str_radix(&request.subscription_id, 16).or_else(|_| {
            convert::invalid(
                "that is not a subscription_id; send the one in Subscribe's first reply",
            )
        })?;
        let add = subscriptions(&request.add_channels, &request.add_patterns);
        let remove = subscriptions(&request.remove_channels, &request.remove_patterns);
        call.check_count(add.len() + remove.len())?;
        let counts = call.broker.pubsub.update(&call.rights, id, &add, &remove)?;
        Ok(Response::new(proto::UpdateSubscriptionResponse {
            subscriptions: counts.iter().sum::<usize>() as u64,
        }))
    }

    async fn list_channels(
        &self,
        request: Request<proto::ListChannelsRequest>,
    ) -> Reply<proto::ListChannelsResponse> {
        let (call, request) = self.begin(request)?;
        let (pubsub, max) = (&call.broker.pubsub, convert::names_per_page(request.max));
        let (pattern, after) =
            (convert::pattern(&request.pattern)?, convert::name_page(&request.page_token)?);
        let mut page =
            pubsub.channels(&call.rights, Scope::Channel, pattern, after.as_deref(), max + 1);
        let more = page.drain(max.min(page.len())..).count() > 0;
        let channels = page.iter().map(|(name, count)| proto::Channel {
            name: name.to_text(),
            subscribers: *count as u64,
        });
        Ok(Response::new(proto::ListChannelsResponse {
            channels: channels.collect(),
            patterns: pubsub.patterns() as u64,
            next_page_token: convert::next_name_token(
                page.last().filter(|_| more).map(|(name, _)| name),
            ),
        }))
    }
}
