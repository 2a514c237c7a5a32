//! The steps of a delivery, one command each.

use anyhow::{Result, ensure};
use prost_types::Duration;

use super::{
    args::{self, Limit, Receiver, Source},
    client::{Client, next_page, pages},
    output::Output,
};
use crate::proto::{
    AckRequest, ClaimRequest, DeleteConsumerRequest, ExtendRequest, NackRequest, PendingRequest,
    ReceiveRequest, nack_request::Action,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Lease messages, and print each after its receipt
    Receive {
        #[command(flatten)]
        receiver: Receiver,
        /// Lease up to this many
        #[arg(short = 'n', long, value_name = "N", default_value = "1")]
        max: std::num::NonZeroU32,
        /// Wait this long for the first message
        #[arg(short, long, value_name = "DURATION", value_parser = args::duration)]
        wait: Option<Duration>,
    },
    /// Finish leased messages
    Ack(Receipts),
    /// Give leased messages back, to be retried after the policy's backoff
    Nack {
        #[command(flatten)]
        receipts: Receipts,
        /// Retry after this long instead
        #[arg(long, group = "action", value_name = "DURATION", value_parser = args::duration)]
        delay: Option<Duration>,
        /// Make them ready at once, with no attempt charged
        #[arg(long, group = "action")]
        release: bool,
        /// Send them straight to the dead letters
        #[arg(long, group = "action")]
        dead: bool,
        /// Kept with a dead letter
        #[arg(long)]
        reason: Option<String>,
    },
    /// Renew leases
    Extend {
        #[command(flatten)]
        receipts: Receipts,
        /// From now [default: the length that each had]
        #[arg(long, value_name = "DURATION", value_parser = args::duration)]
        lease: Option<Duration>,
    },
    /// Print the messages that were delivered and are not finished
    Pending {
        #[command(flatten)]
        source: Source,
        /// Only what this consumer holds
        #[arg(long, value_name = "NAME")]
        consumer: Option<String>,
        #[command(flatten)]
        limit: Limit,
    },
    /// Take leased messages over, and print each after its new receipt
    Claim {
        #[command(flatten)]
        source: Source,
        /// [default: any leased message]
        #[arg(value_name = "ID")]
        ids: Vec<String>,
        /// Their new holder [default: a unique name]
        #[arg(long, value_name = "NAME")]
        consumer: Option<String>,
        /// Only those last delivered at least this long ago
        #[arg(long, value_name = "DURATION", value_parser = args::duration)]
        min_idle: Option<Duration>,
        /// Claim up to this many [default: the number of ids, or 1]
        #[arg(short = 'n', long, value_name = "N")]
        max: Option<std::num::NonZeroU32>,
        /// How long the new leases last [default: the policy's]
        #[arg(long, value_name = "DURATION", value_parser = args::duration)]
        lease: Option<Duration>,
    },
    /// End a consumer's streams, release its leases uncharged, and print how many
    DeleteConsumer {
        #[command(flatten)]
        source: Source,
        consumer: String,
    },
}

#[derive(clap::Args)]
pub struct Receipts {
    #[arg(required = true, value_name = "RECEIPT")]
    receipts: Vec<String>,
}

impl Command {
    pub async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let (mut deliveries, as_text) = (client.delivery(), out.is_json());
        match self {
            Self::Receive { receiver, max, wait } => {
                let request = ReceiveRequest {
                    source: receiver.source.field(),
                    fallbacks: receiver.fallbacks(),
                    consumer: receiver.consumer.unwrap_or_default(),
                    lease: receiver.lease,
                    max: max.get(),
                    wait,
                    as_text,
                };
                out.deliveries(&deliveries.receive(request).await?.get_ref().deliveries)
            }
            Self::Ack(Receipts { receipts }) => {
                none_stale(&deliveries.ack(AckRequest { receipts }).await?.get_ref().stale)
            }
            Self::Nack { receipts: Receipts { receipts }, delay, release, dead, reason } => {
                let action = (delay.map(Action::Delay))
                    .or(release.then_some(Action::Release(true)))
                    .or(dead.then_some(Action::Dead(true)));
                let request = NackRequest { receipts, action, reason: reason.unwrap_or_default() };
                none_stale(&deliveries.nack(request).await?.get_ref().stale)
            }
            Self::Extend { receipts: Receipts { receipts }, lease } => {
                let request = ExtendRequest { receipts, lease };
                none_stale(&deliveries.extend(request).await?.get_ref().stale)
            }
            Self::Pending { source, consumer, limit } => {
                pages(limit.max, async |max, page_token| {
                    let consumer = consumer.clone().unwrap_or_default();
                    let request =
                        PendingRequest { source: source.field(), consumer, max, page_token };
                    let reply = deliveries.pending(request).await?.into_inner();
                    out.table(&reply.messages)?;
                    Ok((reply.messages.len(), next_page(reply.next_page_token)))
                })
                .await
            }
            Self::Claim { source, ids, consumer, min_idle, max, lease } => {
                let (source, consumer) = (source.field(), consumer.unwrap_or_default());
                let max = max.map_or(0, u32::from);
                let request = ClaimRequest { source, consumer, ids, min_idle, max, lease, as_text };
                out.deliveries(&deliveries.claim(request).await?.get_ref().deliveries)
            }
            Self::DeleteConsumer { source, consumer } => {
                let request = DeleteConsumerRequest { source: source.field(), consumer };
                let reply = deliveries.delete_consumer(request).await?.into_inner();
                out.result(&reply, reply.released)
            }
        }
    }
}

fn none_stale(stale: &[String]) -> Result<()> {
    ensure!(
        stale.is_empty(),
        "these receipts are stale (any others took effect): {}",
        stale.join(" ")
    );
    Ok(())
}
