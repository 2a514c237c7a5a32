//! `stowq list`.

use anyhow::Result;
use prost_types::Duration;

use super::{
    args::{self, End, Limit, Take},
    client::{Client, pages},
    input::{Idempotency, Input},
    output::Output,
};
use crate::proto::{ListServiceRangeRequest, PopRequest, PushRequest};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add messages, and print the list's length
    Push {
        key: String,
        #[command(flatten)]
        input: Input,
        /// [default: the list's in end]
        #[arg(long)]
        end: Option<End>,
        /// Wait this long for room in a full list
        #[arg(short, long, value_name = "DURATION", value_parser = args::duration)]
        wait: Option<Duration>,
        #[command(flatten)]
        idempotency: Idempotency,
    },
    /// Remove messages and print them, at most once
    Pop {
        /// In priority order
        #[arg(required = true, value_name = "KEY")]
        keys: Vec<String>,
        #[command(flatten)]
        take: Take,
        /// [default: the list's out end]
        #[arg(long)]
        end: Option<End>,
    },
    /// Print messages without taking them
    Range {
        key: String,
        /// Skip this many
        #[arg(long, value_name = "N", default_value_t = 0)]
        offset: u64,
        #[command(flatten)]
        limit: Limit,
        /// The end to count from [default: the list's out end]
        #[arg(long, value_name = "END")]
        from: Option<End>,
    },
}

impl Command {
    pub async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let (mut lists, as_text) = (client.list(), out.is_json());
        match self {
            Self::Push { key, input, end, wait, idempotency } => {
                let push = async |messages| {
                    let (key, end, idempotency_key) =
                        (key.clone(), End::field(end), idempotency.field());
                    lists.push(PushRequest { key, messages, end, wait, idempotency_key }).await
                };
                input.send(out, push, |reply| reply.length.to_string()).await
            }
            Self::Pop { keys, take, end } => {
                take.run(async |max, wait| {
                    let (keys, end) = (keys.clone(), End::field(end));
                    let reply = lists.pop(PopRequest { keys, max, wait, end, as_text }).await?;
                    out.messages(&reply.get_ref().messages)?;
                    Ok(reply.get_ref().messages.len())
                })
                .await
            }
            Self::Range { key, mut offset, limit, from } => {
                pages(limit.max, async |max, ()| {
                    let (key, from) = (key.clone(), End::field(from));
                    let request = ListServiceRangeRequest { key, offset, max, from, as_text };
                    let reply = lists.range(request).await?.into_inner();
                    out.messages(&reply.messages)?;
                    offset += reply.messages.len() as u64;
                    Ok((reply.messages.len(), (offset < reply.length).then_some(())))
                })
                .await
            }
        }
    }
}
