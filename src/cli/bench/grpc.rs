//! The driver for gRPC, with unary calls or over `Pipeline`.

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use prost_types::Timestamp;
use tokio::sync::mpsc;
use tonic::Streaming;

use super::{
    Client,
    driver::{Driver, GROUP, Kind, Place, Sink, WAIT, random_due_ms},
    subscription::Subscription,
};
use crate::{
    cli::client::{MAX_BATCH, next_page},
    model::Content,
    proto::{operation::Request, operation_result::Response, *},
};

pub struct Grpc {
    client: Client,
    consumer: String,
    pipeline: Option<(mpsc::Sender<PipelineRequest>, Streaming<PipelineResponse>)>,
    subscription: Option<Subscription>,
}

impl Grpc {
    pub fn unary(client: Client) -> Self {
        let consumer = fastrand::u32(..).to_string();
        Self { client, consumer, pipeline: None, subscription: None }
    }

    pub async fn pipeline(client: Client) -> Result<Self> {
        let (requests, mut queue) = mpsc::channel(1);
        let queue = futures_util::stream::poll_fn(move |context| queue.poll_recv(context));
        let replies = client.batch().pipeline(queue).await?.into_inner();
        Ok(Self { pipeline: Some((requests, replies)), ..Self::unary(client) })
    }

    /// One round trip. Without a pipeline, several requests make a transaction.
    async fn submit(&mut self, requests: impl Iterator<Item = Request>) -> Result<()> {
        let mut operations: Vec<_> = requests.map(|it| Operation { request: Some(it) }).collect();
        let Some((requests, replies)) = &mut self.pipeline else {
            let client = &self.client;
            if operations.len() > 1 {
                client
                    .batch()
                    .transact(TransactRequest { operations, ..Default::default() })
                    .await?;
                return Ok(());
            }
            match operations.pop().and_then(|operation| operation.request) {
                Some(Request::Append(it)) => drop(client.stream().append(it).await?),
                Some(Request::Push(it)) => drop(client.list().push(it).await?),
                Some(Request::Schedule(it)) => drop(client.delay().schedule(it).await?),
                Some(Request::Publish(it)) => drop(client.pubsub().publish(it).await?),
                Some(Request::Ack(it)) => {
                    return none_stale(client.delivery().ack(it).await?.get_ref());
                }
                _ => unreachable!("no workload sends another request"),
            }
            return Ok(());
        };
        requests.send(PipelineRequest { operations }).await?;
        let reply = replies.message().await?.context("the broker ended the pipeline")?;
        reply.results.into_iter().try_for_each(|result| match result.response {
            Some(Response::Error(error)) => bail!("{} ({})", error.message, error.reason),
            Some(Response::Ack(reply)) => none_stale(&reply),
            _ => Ok(()),
        })
    }
}

fn none_stale(reply: &AckResponse) -> Result<()> {
    anyhow::ensure!(reply.stale.is_empty(), "{} receipts were stale", reply.stale.len());
    Ok(())
}

fn write(to: &Place, bodies: &[Bytes]) -> Request {
    let mut key = String::new();
    to.name(fastrand::u32(..to.keys), &mut key);
    let message = |data| Message { body: Some(message::Body::Data(data)), fields: Vec::new() };
    let messages = bodies.iter().cloned().map(message);
    match to.kind {
        Kind::Stream => Request::Append(AppendRequest {
            key,
            messages: messages.collect(),
            ..Default::default()
        }),
        Kind::List => {
            Request::Push(PushRequest { key, messages: messages.collect(), ..Default::default() })
        }
        Kind::Channel => {
            Request::Publish(PublishRequest { channel: key, messages: messages.collect() })
        }
        Kind::Delayed => {
            let items = messages.map(|message| {
                let due_ms = random_due_ms() as i64;
                let at =
                    Timestamp { seconds: due_ms / 1000, nanos: (due_ms % 1000) as i32 * 1_000_000 };
                let due = Some(schedule_item::Due::DeliverAt(at));
                ScheduleItem { id: String::new(), due, message: Some(message) }
            });
            Request::Schedule(ScheduleRequest { key, items: items.collect(), ..Default::default() })
        }
    }
}

#[tonic::async_trait(?Send)]
impl Driver for Grpc {
    async fn send(&mut self, to: &Place, bodies: &[Bytes]) -> Result<()> {
        match to.keys {
            1 => self.submit([write(to, bodies)].into_iter()).await,
            _ => self.submit(bodies.chunks(1).map(|body| write(to, body))).await,
        }
    }

    async fn create_group(&mut self, at: &Place) -> Result<()> {
        let (key, group) = (at.key.clone(), GROUP.to_owned());
        let request = CreateGroupRequest { key, group, after: String::new() };
        self.client.stream().create_group(request).await?;
        Ok(())
    }

    async fn subscribe(&mut self, to: &Place) -> Result<()> {
        self.subscription = Some(Subscription::open(&self.client, &to.key).await?);
        Ok(())
    }

    async fn take(&mut self, from: &Place, max: usize, wait: bool, sink: Sink<'_>) -> Result<()> {
        let (key, max) = (from.key.clone(), max as u32);
        let mut show = |message: Option<&Message>| sink(message.map_or(&[], Content::body));
        match from.kind {
            Kind::List => {
                let request = PopRequest { keys: vec![key], max, ..Default::default() };
                let reply = self.client.list().pop(request).await?.into_inner();
                reply.messages.iter().for_each(|message| show(Some(message)));
            }
            Kind::Delayed => {
                let request = PopDueRequest { key, max, ..Default::default() };
                let reply = self.client.delay().pop_due(request).await?.into_inner();
                reply.items.iter().for_each(|item| show(item.message.as_ref()));
            }
            Kind::Channel => {
                self.subscription.as_mut().context("not subscribed")?.read(sink).await?
            }
            Kind::Stream => {
                let request = ReceiveRequest {
                    source: Some(Source { key, group: GROUP.to_owned() }),
                    consumer: self.consumer.clone(),
                    max,
                    wait: wait.then_some(WAIT.try_into()?),
                    ..Default::default()
                };
                let deliveries =
                    self.client.delivery().receive(request).await?.into_inner().deliveries;
                deliveries.iter().for_each(|delivery| show(delivery.message.as_ref()));
                if !deliveries.is_empty() {
                    let receipts =
                        deliveries.into_iter().map(|delivery| delivery.receipt).collect();
                    self.submit([Request::Ack(AckRequest { receipts })].into_iter()).await?;
                }
            }
        }
        Ok(())
    }

    async fn length(&mut self, of: &Place) -> Result<u64> {
        let pattern = if of.keys > 1 { format!("{}:*", of.key) } else { of.key.clone() };
        let (mut length, mut next) = (0, Some(String::new()));
        while let Some(page_token) = next {
            let request = ListKeysRequest { pattern: pattern.clone(), max: MAX_BATCH, page_token };
            let reply = self.client.admin().list_keys(request).await?.into_inner();
            length += reply.keys.iter().map(|key| key.length).sum::<u64>();
            next = next_page(reply.next_page_token);
        }
        Ok(length)
    }

    async fn trim(&mut self, stream: &Place, max_length: u64) -> Result<()> {
        let keep = Some(Retention { max_length: Some(max_length), ..Default::default() });
        let request = TrimRequest { key: stream.key.clone(), keep, min_id: String::new() };
        self.client.stream().trim(request).await?;
        Ok(())
    }

    async fn delete(&mut self, key: &Place) -> Result<()> {
        self.client.admin().delete_key(DeleteKeyRequest { key: key.key.clone() }).await?;
        Ok(())
    }
}
