//! The wide sweep's gRPC calls. A server stream is timed until it is open.

use anyhow::{Result, ensure};
use stowq::{
    cli::bench::{Client, bodies::Bodies, driver::GROUP},
    proto::{nack_request::Action, *},
};

use super::{Script, Timings};
use crate::steady::messages;

pub struct Calls {
    pub client: Client,
    pub name: String,
    pub messages: u64,
}

#[tonic::async_trait(?Send)]
impl Script for Calls {
    async fn create_group(&mut self, group: &str) -> Result<()> {
        let request =
            CreateGroupRequest { key: "stream".into(), group: group.into(), after: "".into() };
        self.client.stream().create_group(request).await?;
        Ok(())
    }

    #[rustfmt::skip]
    #[allow(clippy::needless_update)]
    async fn pass(&mut self, timings: &Timings, bodies: &Bodies) -> Result<()> {
        /// Times `service.method(Request { fields })` and gives its reply.
        macro_rules! call {
            ($service:ident.$method:ident($request:ident { $($field:ident: $value:expr),* })) => {{
                let request = $request { $($field: $value.into(),)* ..Default::default() };
                let step = concat!(stringify!($service), ".", stringify!($method));
                timings.time(step, self.client.$service().$method(request)).await?.into_inner()
            }};
        }
        let (me, one) = (self.name.as_str(), || messages(bodies, 1));
        let source = |key: &str, group: &str| Source { key: key.into(), group: group.into() };
        let shared = || source("stream", GROUP);
        let item = || vec![ScheduleItem { message: one().pop(), ..Default::default() }];
        let receipts = |deliveries: Vec<Delivery>| deliveries.into_iter().map(|it| it.receipt).collect::<Vec<_>>();

        call!(list.push(PushRequest { key: "list", messages: one() }));
        call!(list.range(ListServiceRangeRequest { key: "list", offset: self.messages / 2, max: 1u32 }));
        call!(list.pop(PopRequest { keys: ["list".to_owned()] }));

        let ids = call!(delay.schedule(ScheduleRequest { key: "delayed", items: item() })).ids;
        call!(delay.cancel(CancelRequest { key: "delayed", ids: ids }));
        call!(delay.schedule(ScheduleRequest { key: "delayed", items: item() }));
        call!(delay.range(DelayServiceRangeRequest { key: "delayed", max: 1u32 }));
        call!(delay.pop_due(PopDueRequest { key: "delayed" }));

        let ids = call!(stream.append(AppendRequest { key: "stream", messages: one() })).ids;
        call!(stream.range(StreamServiceRangeRequest { key: "stream", start: &ids[0], max: 1u32 }));
        call!(stream.read(ReadRequest { streams: [Cursor { key: "stream".into(), after: "".into() }], max: 1u32 }));
        call!(stream.tail(TailRequest { key: "stream", after: "$" }));
        call!(stream.trim(TrimRequest { key: "stream", min_id: "1" }));
        call!(stream.set_retention(SetRetentionRequest { key: "stream" }));

        let deliveries = call!(delivery.receive(ReceiveRequest { source: shared(), consumer: me })).deliveries;
        ensure!(deliveries.len() == 1, "the group had nothing to receive");
        let ids = vec![deliveries[0].id.clone()];
        call!(delivery.extend(ExtendRequest { receipts: receipts(deliveries) }));
        call!(delivery.pending(PendingRequest { source: shared(), max: 10u32 }));
        let claimed = call!(delivery.claim(ClaimRequest { source: shared(), consumer: me, ids: ids.clone() }));
        call!(delivery.ack(AckRequest { receipts: receipts(claimed.deliveries) }));
        call!(stream.delete(DeleteRequest { key: "stream", ids: ids }));

        let own = || source("stream", me);
        call!(stream.create_group(CreateGroupRequest { key: "stream", group: me }));
        call!(delivery.set_policy(SetPolicyRequest { source: own(), reset: true }));
        call!(stream.seek(SeekRequest { key: "stream", group: me, after: "0" }));
        let deliveries = call!(delivery.receive(ReceiveRequest { source: own(), consumer: me })).deliveries;
        call!(delivery.nack(NackRequest { receipts: receipts(deliveries), action: Action::Dead(true) }));
        call!(delivery.list_dead(ListDeadRequest { source: own() }));
        call!(delivery.redrive(RedriveRequest { source: own(), all: true }));
        call!(delivery.purge_dead(PurgeDeadRequest { source: own(), all: true }));
        call!(delivery.consume(ConsumeRequest { source: own(), consumer: me, max_in_flight: 1u32 }));
        call!(delivery.delete_consumer(DeleteConsumerRequest { source: own(), consumer: me }));
        call!(stream.delete_group(DeleteGroupRequest { key: "stream", group: me }));

        let mut replies = call!(pubsub.subscribe(SubscribeRequest { channels: [me.to_owned()] }));
        let id = replies.message().await?.unwrap_or_default().subscription_id;
        call!(pubsub.update_subscription(UpdateSubscriptionRequest { subscription_id: id, add_patterns: ["x*".to_owned()] }));
        call!(pubsub.publish(PublishRequest { channel: me, messages: one() }));
        call!(pubsub.list_channels(ListChannelsRequest {}));

        let push = operation::Request::Push(PushRequest { key: me.into(), messages: one(), ..Default::default() });
        let operations = vec![Operation { request: Some(push) }];
        call!(batch.transact(TransactRequest { operations: operations.clone() }));
        let requests = futures_util::stream::iter([PipelineRequest { operations }]);
        let pipeline = async { self.client.batch().pipeline(requests).await?.into_inner().message().await };
        timings.time("batch.pipeline", pipeline).await?;

        call!(admin.delete_key(DeleteKeyRequest { key: me }));
        call!(admin.list_keys(ListKeysRequest {}));
        call!(admin.describe_key(DescribeKeyRequest { key: "stream" }));
        call!(admin.status(StatusRequest {}));
        Ok(())
    }
}
