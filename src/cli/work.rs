//! `stowq work`.

use std::{
    ffi::OsString,
    io::{self, ErrorKind},
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, ChildStderr, Command},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    args::Receiver,
    client::{Client, MAX_BATCH},
    feed::{Feed, Stop, persist},
    output::note,
};
use crate::{
    model::Content,
    proto::{AckRequest, Delivery, ExtendRequest, NackRequest, Source},
};

/// The most of a reason that the broker keeps.
const REASON_BYTES: usize = 1024;
/// What a lease is extended to, again and again, once no stream keeps it alive.
const EXTENSION: Duration = Duration::from_secs(30);
/// How long to read on after the command has exited, in case something it started holds stderr.
const STDERR_GRACE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(after_help = "\
The command gets the body on stdin, and STOWQ_ID, STOWQ_ATTEMPT, STOWQ_KEY and STOWQ_GROUP in its \
environment. The end of its stderr is the reason for a nack. The first Ctrl-C lets running \
commands finish, and the second kills them.")]
pub struct Args {
    #[command(flatten)]
    receiver: Receiver,
    /// How many commands may run at once
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_BATCH)))]
    concurrency: u32,
    /// Stop once no command has run for this long
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    idle: Option<Duration>,
    /// A program and its arguments, run without a shell
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

struct Worker {
    client: Client,
    command: Vec<OsString>,
    idle: Duration,
}

type Jobs = JoinSet<Result<()>>;

impl Args {
    pub async fn run(self, client: &Client) -> Result<()> {
        let stop = Stop::on_signals()?;
        let mut feed = Feed::open(client, &self.receiver, self.concurrency, false).await?;
        let idle = self.idle.unwrap_or(Duration::MAX);
        let worker = Arc::new(Worker { client: client.clone(), command: self.command, idle });
        let mut jobs = Jobs::new();

        let taking = worker.take(&mut feed, &mut jobs, self.concurrency as usize);
        let taken = stop.drain.run_until_cancelled(taking).await.unwrap_or(Ok(()));
        feed.pause();
        let drained = stop.quit.run_until_cancelled(drain(&mut jobs)).await;
        jobs.shutdown().await;
        feed.close().await;
        taken.and(drained.context("quit, and killed the running commands")?)
    }
}

/// Waits for the running jobs, and returns the first failure.
async fn drain(jobs: &mut Jobs) -> Result<()> {
    if !jobs.is_empty() {
        note(format_args!("waiting for {} running; Ctrl-C again kills them", jobs.len()));
    }
    let mut outcome = Ok(());
    while let Some(job) = jobs.join_next().await {
        outcome = outcome.and(job?);
    }
    outcome
}

impl Worker {
    /// Starts a job for each delivery, until it has been idle for long enough.
    async fn take(self: &Arc<Self>, feed: &mut Feed, jobs: &mut Jobs, limit: usize) -> Result<()> {
        loop {
            // Each job holds a share of the worker.
            let is_idle = || Arc::strong_count(self) == 1;
            let reply = {
                let mut next = std::pin::pin!(feed.next(is_idle));
                loop {
                    tokio::select! {
                        reply = &mut next => break Some(reply?),
                        () = sleep(self.idle), if jobs.is_empty() => break None,
                        Some(job) = jobs.join_next() => job??,
                    }
                }
            };
            let Some(reply) = reply else { return feed.ensure_connected() };
            let source = reply.source.unwrap_or_default();
            for delivery in reply.deliveries {
                // The window alone is no limit: it frees the place of a lease that ran out.
                if jobs.len() >= limit {
                    jobs.join_next().await.transpose()?.transpose()?;
                }
                jobs.spawn(self.clone().job(source.clone(), delivery, feed.ended.clone()));
            }
        }
    }

    /// Keeps a lease alive from when the stream that brought it has `ended`. Never returns.
    async fn keep_alive<T>(&self, receipt: &str, ended: CancellationToken) -> T {
        ended.cancelled().await;
        let request =
            &ExtendRequest { receipts: vec![receipt.into()], lease: EXTENSION.try_into().ok() };
        loop {
            // A lease that cannot be kept shows when the job's ack is stale.
            let _ =
                persist(|| async { self.client.delivery().extend(request.clone()).await }).await;
            sleep(EXTENSION / 3).await;
        }
    }

    async fn job(
        self: Arc<Self>,
        source: Source,
        delivery: Delivery,
        ended: CancellationToken,
    ) -> Result<()> {
        let outcome = tokio::select! {
            outcome = self.execute(&source, &delivery) => outcome,
            never = self.keep_alive(&delivery.receipt, ended) => never,
        };
        let failure = match outcome {
            Ok(failure) => failure,
            // No message is to blame, so none is charged an attempt.
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) =>
            {
                return Err(error).with_context(|| format!("cannot run {:?}", self.command[0]));
            }
            Err(error) => Some(format!("cannot run the command: {error}")),
        };
        let Delivery { receipt, id, attempt, .. } = delivery;
        let (client, receipts) = (&self.client, vec![receipt]);
        let stale = if let Some(reason) = failure {
            note(format_args!("attempt {attempt} at {id} failed"));
            let nack = &NackRequest { receipts, reason, action: None };
            persist(|| async { client.delivery().nack(nack.clone()).await }).await?.stale
        } else {
            let ack = &AckRequest { receipts };
            persist(|| async { client.delivery().ack(ack.clone()).await }).await?.stale
        };
        if !stale.is_empty() {
            note(format_args!("the receipt for {id} was stale; it may come again"));
        }
        Ok(())
    }

    /// Runs the command, and returns the reason if it failed.
    async fn execute(&self, source: &Source, delivery: &Delivery) -> io::Result<Option<String>> {
        let child = Command::new(&self.command[0])
            .args(&self.command[1..])
            .env("STOWQ_ID", &delivery.id)
            .env("STOWQ_ATTEMPT", delivery.attempt.to_string())
            .env("STOWQ_KEY", &source.key)
            .env("STOWQ_GROUP", &source.group)
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()?;
        let ProcessGroup(child) = &mut ProcessGroup(child);
        let mut stdin = child.stdin.take().expect("piped");
        let stderr = child.stderr.take().expect("piped");
        let write = async move {
            // A command need not read its input.
            let _ = stdin.write_all(delivery.message.as_ref().map_or(&[], Content::body)).await;
        };
        let mut tail = Vec::new();
        let status = {
            let mut pipes = std::pin::pin!(async { tokio::join!(write, relay(stderr, &mut tail)) });
            tokio::select! {
                _ = &mut pipes => child.wait().await?,
                status = child.wait() => {
                    let _ = timeout(STDERR_GRACE, pipes).await;
                    status?
                }
            }
        };
        let tail = String::from_utf8_lossy(tail.trim_ascii());
        let tail = &tail[tail.ceil_char_boundary(tail.len().saturating_sub(REASON_BYTES))..];
        let reason = if tail.is_empty() { status.to_string() } else { tail.to_owned() };
        Ok((!status.success()).then_some(reason))
    }
}

/// Passes a command's stderr on to ours, and keeps its end in `tail`.
async fn relay(mut stderr: ChildStderr, tail: &mut Vec<u8>) {
    let (mut ours, mut buffer) = (tokio::io::stderr(), vec![0; 64 << 10]);
    while let Ok(read @ 1..) = stderr.read(&mut buffer).await {
        tail.extend_from_slice(&buffer[..read]);
        tail.drain(..tail.len().saturating_sub(2 * REASON_BYTES));
        let _ = ours.write_all(&buffer[..read]).await;
        let _ = ours.flush().await;
    }
}

/// A command in a process group of its own, out of reach of the terminal's Ctrl-C. If it is still
/// running when this is dropped, it is killed with all that it started.
struct ProcessGroup(Child);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}
