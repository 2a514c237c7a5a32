//! `stowq delay`.

use anyhow::{Result, ensure};
use prost_types::{Duration, Timestamp};

use super::{
    args::{self, Limit, Take},
    client::{Client, next_page, pages},
    input::{Idempotency, Input},
    output::Output,
};
use crate::proto::{
    CancelRequest, DelayServiceRangeRequest, PopDueRequest, ScheduleItem, ScheduleRequest,
    schedule_item,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Schedule messages, and print their ids
    Schedule {
        key: String,
        #[command(flatten)]
        input: Input,
        #[command(flatten)]
        due: Due,
        /// The message's id. One that is still undelivered is rescheduled, with this body [default: a new id]
        #[arg(long, conflicts_with = "lines")]
        id: Option<String>,
        /// Leave an id that is already scheduled as it is
        #[arg(long, requires = "id")]
        keep_existing: bool,
        #[command(flatten)]
        idempotency: Idempotency,
    },
    /// Remove messages by id, and print the state that each was in
    Cancel {
        key: String,
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
    /// Print undelivered messages in order of time, without taking them
    Range {
        key: String,
        /// Only those due at or after this time
        #[arg(long, value_name = "TIME", value_parser = args::timestamp)]
        from: Option<Timestamp>,
        /// Only those due at or before this time
        #[arg(long, value_name = "TIME", value_parser = args::timestamp)]
        to: Option<Timestamp>,
        #[command(flatten)]
        limit: Limit,
    },
    /// Remove messages that are due and print them, at most once
    Pop {
        key: String,
        #[command(flatten)]
        take: Take,
    },
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Due {
    /// Due after this long
    #[arg(long = "in", visible_alias = "delay", value_name = "DURATION")]
    #[arg(value_parser = args::duration)]
    delay: Option<Duration>,
    /// Due at this time, such as 2030-01-31T09:00:00Z
    #[arg(long, value_name = "TIME", value_parser = args::timestamp)]
    at: Option<Timestamp>,
}

impl Due {
    fn field(&self) -> Option<schedule_item::Due> {
        self.delay.map(schedule_item::Due::Delay).or(self.at.map(schedule_item::Due::DeliverAt))
    }
}

impl Command {
    pub async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let (mut delays, as_text) = (client.delay(), out.is_json());
        match self {
            Self::Schedule { key, input, due, id, keep_existing, idempotency } => {
                ensure!(
                    id.is_none() || input.bodies.len() < 2,
                    "--id names one message; give one body"
                );
                let (id, due) = (id.unwrap_or_default(), due.field());
                let schedule = async |messages: Vec<_>| {
                    let item =
                        |message| ScheduleItem { id: id.clone(), due, message: Some(message) };
                    let items = messages.into_iter().map(item).collect();
                    let (key, idempotency_key) = (key.clone(), idempotency.field());
                    delays
                        .schedule(ScheduleRequest { key, items, keep_existing, idempotency_key })
                        .await
                };
                input.send(out, schedule, |reply| reply.ids.join("\n")).await
            }
            Self::Cancel { key, ids } => {
                out.table(&delays.cancel(CancelRequest { key, ids }).await?.get_ref().cancelled)
            }
            Self::Range { key, from, to, limit } => {
                pages(limit.max, async |max, page_token| {
                    let key = key.clone();
                    let request =
                        DelayServiceRangeRequest { key, from, to, max, page_token, as_text };
                    let reply = delays.range(request).await?.into_inner();
                    out.messages(&reply.items)?;
                    Ok((reply.items.len(), next_page(reply.next_page_token)))
                })
                .await
            }
            Self::Pop { key, take } => {
                take.run(async |max, wait| {
                    let request = PopDueRequest { key: key.clone(), max, wait, as_text };
                    let items = delays.pop_due(request).await?.into_inner().items;
                    out.messages(&items)?;
                    Ok(items.len())
                })
                .await
            }
        }
    }
}
