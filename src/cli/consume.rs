//! `stowq consume`.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::timeout;

use super::{
    args::Receiver,
    client::{Client, MAX_BATCH},
    feed::{Feed, Stop, persist},
    output::{Output, note},
};
use crate::proto::AckRequest;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    receiver: Receiver,
    /// Stop after this many messages
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    max: Option<u64>,
    /// Stop once nothing has come for this long
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    idle: Option<Duration>,
    /// The most messages to hold unacked. Lower it to share a source with other consumers
    #[arg(long, value_name = "N", default_value_t = 2 * MAX_BATCH)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    window: u32,
}

impl Args {
    pub async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let stop = Stop::on_signals()?;
        let window = self.max.unwrap_or(u64::MAX).min(self.window.into()) as u32;
        let mut feed = Feed::open(client, &self.receiver, window, out.is_json()).await?;
        let copied = stop.quit.run_until_cancelled(self.copy(client, &mut feed, out, &stop)).await;
        feed.close().await;
        copied.context("quit before the last messages were acked; they may come again")?
    }

    async fn copy(
        &self,
        client: &Client,
        feed: &mut Feed,
        out: &mut Output,
        stop: &Stop,
    ) -> Result<()> {
        let mut left = self.max.unwrap_or(u64::MAX);
        while left > 0 {
            let next = timeout(self.idle.unwrap_or(Duration::MAX), feed.next(|| true));
            let mut deliveries = match stop.drain.run_until_cancelled(next).await {
                Some(Ok(reply)) => reply?.deliveries,
                Some(Err(_)) => return feed.ensure_connected(),
                None => break,
            };
            deliveries.truncate(left.try_into().unwrap_or(usize::MAX));
            left -= deliveries.len() as u64;
            out.messages(&deliveries)?;
            if left == 0 {
                feed.pause();
            }
            let receipts = deliveries.into_iter().map(|delivery| delivery.receipt).collect();
            let ack = &AckRequest { receipts };
            let stale = persist(|| async { client.delivery().ack(ack.clone()).await }).await?.stale;
            if !stale.is_empty() {
                note(format_args!(
                    "{} acks were stale; those messages may come again",
                    stale.len()
                ));
            }
        }
        Ok(())
    }
}
