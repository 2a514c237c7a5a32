//! `stowq stream`.

use anyhow::{Result, bail, ensure};
use prost_types::Duration;

use super::{
    args::{self, Confirm, Limit},
    client::{Client, next_page, pages},
    input::{Idempotency, Input},
    output::{Output, note},
};
use crate::proto::{
    AppendRequest, Cursor, DeleteRequest, ReadRequest, Retention, SetRetentionRequest, StreamBatch,
    StreamServiceRangeRequest, TailRequest, TrimRequest,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add entries, and print their ids
    Append {
        key: String,
        #[command(flatten)]
        input: Input,
        /// The first entry's id, above every id so far [default: from the clock]
        #[arg(long, conflicts_with = "lines")]
        id: Option<String>,
        #[command(flatten)]
        idempotency: Idempotency,
    },
    /// Print the entries between two ids
    Range {
        key: String,
        /// The lowest id, as MS-SEQ or MS
        #[arg(long, value_name = "ID")]
        start: Option<String>,
        /// The highest id
        #[arg(long, value_name = "ID")]
        end: Option<String>,
        /// Newest first
        #[arg(short, long)]
        reverse: bool,
        #[command(flatten)]
        limit: Limit,
    },
    /// Print one batch of the entries after an id
    Read {
        #[arg(required = true, value_name = "KEY")]
        keys: Vec<String>,
        /// An id, or $ for the present end [default: the beginning]
        #[arg(long, value_name = "ID")]
        after: Option<String>,
        /// At most this many from each stream
        #[arg(short = 'n', long, value_name = "N", default_value_t = 100)]
        max: u32,
        /// Wait this long for the first entry
        #[arg(short, long, value_name = "DURATION", value_parser = args::duration)]
        wait: Option<Duration>,
    },
    /// Print entries as they are appended
    Tail {
        key: String,
        /// An id, 0 for the beginning, or $ for the present end
        #[arg(long, value_name = "ID", default_value = "$")]
        after: String,
    },
    /// Remove entries by id, and print how many there were
    Delete {
        key: String,
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
        #[command(flatten)]
        confirm: Confirm,
    },
    /// Remove the oldest entries once, and print how many
    Trim {
        key: String,
        #[command(flatten)]
        keep: Keep,
        /// Keep nothing below this id
        #[arg(long, value_name = "ID")]
        min_id: Option<String>,
        #[command(flatten)]
        confirm: Confirm,
    },
    /// Keep removing the oldest entries. Replaces the stream's retention
    Retention {
        key: String,
        #[command(flatten)]
        keep: Keep,
        /// Keep everything
        #[arg(long, conflicts_with = "Keep")]
        none: bool,
        #[command(flatten)]
        confirm: Confirm,
    },
}

#[derive(clap::Args)]
pub struct Keep {
    /// Keep nothing older
    #[arg(long, value_name = "DURATION", value_parser = args::duration)]
    max_age: Option<Duration>,
    /// Keep at most this many entries
    #[arg(long, value_name = "N")]
    max_length: Option<u64>,
    /// Keep at most this much
    #[arg(long, value_name = "SIZE", value_parser = args::size)]
    max_bytes: Option<u64>,
    /// Keep nothing that every group has finished
    #[arg(long)]
    until_finished: bool,
    /// Apply the limits even to entries that a group has not finished
    #[arg(long)]
    drop_unfinished: bool,
}

impl Keep {
    fn field(self) -> Option<Retention> {
        let Self { max_age, max_length, max_bytes, until_finished, drop_unfinished: force } = self;
        Some(Retention { max_age, max_length, max_bytes, until_finished, force })
            .filter(|retention| *retention != Retention::default())
    }
}

impl Command {
    pub async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let (mut streams, as_text) = (client.stream(), out.is_json());
        match self {
            Self::Append { key, input, id, idempotency } => {
                let append = async |messages| {
                    let (key, first_id) = (key.clone(), id.clone().unwrap_or_default());
                    let idempotency_key = idempotency.field();
                    streams.append(AppendRequest { key, messages, idempotency_key, first_id }).await
                };
                input.send(out, append, |reply| reply.ids.join("\n")).await
            }
            Self::Range { key, start, end, reverse, limit } => {
                let (start, end) = (start.unwrap_or_default(), end.unwrap_or_default());
                let range = StreamServiceRangeRequest {
                    key,
                    start,
                    end,
                    reverse,
                    as_text,
                    ..Default::default()
                };
                pages(limit.max, async |max, page_token| {
                    let request = StreamServiceRangeRequest { max, page_token, ..range.clone() };
                    let reply = streams.range(request).await?.into_inner();
                    out.messages(&reply.entries)?;
                    Ok((reply.entries.len(), next_page(reply.next_page_token)))
                })
                .await
            }
            Self::Read { keys, after, max, wait } => {
                let cursor = |key| Cursor { key, after: after.clone().unwrap_or_default() };
                let cursors = keys.into_iter().map(cursor).collect();
                let request = ReadRequest { streams: cursors, max, wait, as_text };
                for batch in streams.read(request).await?.into_inner().streams {
                    // The JSON form is the whole batch, so that a script gets its cursor.
                    if as_text { out.details(&batch) } else { print_batch(out, batch) }?;
                }
                Ok(())
            }
            Self::Tail { key, after } => {
                let mut tail =
                    streams.tail(TailRequest { key, after, as_text }).await?.into_inner();
                while let Some(reply) = tail.message().await? {
                    print_batch(out, reply.batch.unwrap_or_default())?;
                }
                bail!("the broker ended the stream")
            }
            Self::Delete { key, ids, confirm } => {
                confirm.ask(format_args!("delete {} entries of {key:?}", ids.len()))?;
                let reply = streams.delete(DeleteRequest { key, ids }).await?.into_inner();
                out.result(&reply, reply.deleted)
            }
            Self::Trim { key, keep, min_id, confirm } => {
                let (keep, min_id) = (keep.field(), min_id.unwrap_or_default());
                ensure!(keep.is_some() || !min_id.is_empty(), "give a limit, such as --max-length");
                confirm.ask(format_args!("remove the oldest entries of {key:?}"))?;
                let reply = streams.trim(TrimRequest { key, keep, min_id }).await?.into_inner();
                note_unfinished(reply.unfinished);
                out.result(&reply, reply.removed)
            }
            Self::Retention { key, keep, none, confirm } => {
                let retention = keep.field();
                if !none {
                    ensure!(retention.is_some(), "give a limit, such as --max-age, or --none");
                    confirm.ask(format_args!("keep removing the oldest entries of {key:?}"))?;
                }
                let request = SetRetentionRequest { key, retention };
                let reply = streams.set_retention(request).await?.into_inner();
                note_unfinished(reply.unfinished);
                out.result(&reply, reply.removed)
            }
        }
    }
}

fn print_batch(out: &mut Output, batch: StreamBatch) -> Result<()> {
    if batch.trimmed {
        let key = batch.cursor.unwrap_or_default().key;
        note(format_args!("entries of {key:?} were trimmed away before they were read"));
    }
    out.messages(&batch.entries)
}

fn note_unfinished(count: u64) {
    if count > 0 {
        note(format_args!("removed {count} entries that a group had not finished"));
    }
}
