//! The commands for channels.

use anyhow::{Context, Result};

use super::{
    args::Limit,
    client::{Client, next_page, pages},
    input::Input,
    output::{Output, note},
};
use crate::proto::{
    ListChannelsRequest, PublishRequest, SubscribeRequest, UpdateSubscriptionRequest,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Send messages to a channel's present subscribers, and print how many copies were made
    Publish {
        channel: String,
        #[command(flatten)]
        input: Input,
    },
    /// Print what is published to channels from now on
    Subscribe {
        #[arg(value_name = "CHANNEL", required_unless_present = "patterns")]
        channels: Vec<String>,
        /// Also every channel that matches this glob
        #[arg(short, long = "pattern", value_name = "GLOB")]
        patterns: Vec<String>,
        /// Stop after this many messages
        #[arg(short = 'n', long, value_name = "N")]
        max: Option<usize>,
    },
    /// Change what a running subscriber receives, and print how many subscriptions it has
    Resubscribe {
        /// The id that `subscribe` named as it began
        id: String,
        #[arg(long = "add", value_name = "CHANNEL")]
        add_channels: Vec<String>,
        #[arg(long = "remove", value_name = "CHANNEL")]
        remove_channels: Vec<String>,
        #[arg(long = "add-pattern", value_name = "GLOB")]
        add_patterns: Vec<String>,
        #[arg(long = "remove-pattern", value_name = "GLOB")]
        remove_patterns: Vec<String>,
    },
    /// Print the channels that have subscribers
    Channels {
        /// A glob [default: all]
        pattern: Option<String>,
        #[command(flatten)]
        limit: Limit,
    },
}

impl Command {
    pub async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let (mut pubsub, as_text) = (client.pubsub(), out.is_json());
        match self {
            Self::Publish { channel, input } => {
                let publish = async |messages| {
                    pubsub.publish(PublishRequest { channel: channel.clone(), messages }).await
                };
                input.send(out, publish, |reply| reply.receivers.to_string()).await
            }
            Self::Subscribe { channels, patterns, max } => {
                let request = SubscribeRequest { channels, patterns, as_text };
                let mut replies = pubsub.subscribe(request).await?.into_inner();
                let mut left = max.unwrap_or(usize::MAX);
                while left > 0 {
                    let mut reply =
                        replies.message().await?.context("the broker ended the stream")?;
                    if !reply.subscription_id.is_empty() {
                        note(format_args!("subscribed as {}", reply.subscription_id));
                    }
                    reply.messages.truncate(left);
                    left -= reply.messages.len();
                    out.messages(&reply.messages)?;
                }
                Ok(())
            }
            Self::Resubscribe {
                id,
                add_channels,
                remove_channels,
                add_patterns,
                remove_patterns,
            } => {
                let request = UpdateSubscriptionRequest {
                    subscription_id: id,
                    add_channels,
                    remove_channels,
                    add_patterns,
                    remove_patterns,
                };
                let reply = pubsub.update_subscription(request).await?.into_inner();
                out.result(&reply, reply.subscriptions)
            }
            Self::Channels { pattern, limit } => {
                let pattern = pattern.unwrap_or_default();
                pages(limit.max, async |max, page_token| {
                    let request = ListChannelsRequest { pattern: pattern.clone(), max, page_token };
                    let reply = pubsub.list_channels(request).await?.into_inner();
                    out.table(&reply.channels)?;
                    Ok((reply.channels.len(), next_page(reply.next_page_token)))
                })
                .await
            }
        }
    }
}
