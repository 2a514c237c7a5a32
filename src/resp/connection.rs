//! One connection. It reads and runs the next batch while earlier ones await their sync, and sends
//! their replies in order.

use std::{collections::VecDeque, mem::take, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use futures_util::future::{Fuse, FusedFuture, FutureExt};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::{
    Front,
    args::Refusal,
    call::Blocked,
    clients::{Blocking, Client},
    fill::fill,
    intake::Intake,
    outlet::{Outlet, has_room},
    reply::Out,
    request::{Args, Malformed},
    session::{BATCH_BYTES, Session},
    table,
};
use crate::{
    broker::{
        Broker, Payloads, Pending,
        gate::{Grant, Peer, Tab},
    },
    model::{Error, Result, Rights},
};

/// How many batches may await their sync, if their replies together are no larger than one's.
const MAX_BATCHES: usize = 16;
/// How much is taken out of a subscriber's mailbox at a time.
const MESSAGES_BYTES: usize = 256 << 10;
/// How long a client that is being closed on may go on sending.
const LINGER: Duration = Duration::from_secs(1);

/// The replies to a batch.
enum Replies {
    Unsynced(Pending<Out>),
    Durable(Out, Payloads),
}

/// The batches that have been run and not yet sent, each with its size. The first stays, without
/// its replies, while they are being made ready.
#[derive(Default)]
struct Line(VecDeque<(Option<Replies>, usize)>);

impl Line {
    fn add(&mut self, out: Out, payloads: Payloads) {
        let size = out.size();
        self.0.push_back((Some(Replies::Durable(out, payloads)), size));
    }

    fn add_error(&mut self, refusal: Refusal) {
        let mut out = Out::default();
        out.error(refusal);
        self.add(out, Payloads::default());
    }

    fn has_room(&self) -> bool {
        self.0.len() < MAX_BATCHES
            && self.0.iter().map(|(_, size)| size).sum::<usize>() < BATCH_BYTES
    }
}

impl Front {
    /// Serves a client until it leaves, breaks the protocol or loses its token, or the broker stops.
    pub async fn serve(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite,
        address: SocketAddr,
        peer: Arc<Peer>,
    ) {
        let (broker, tab) = (&*self.broker, Tab::new(peer.clone()));
        let (reader, writer) = tokio::io::split(stream);
        let (mut intake, mut outlet) =
            (Intake::new(reader, peer.clone()), Outlet::new(writer, tab.clone()));
        let session = Session::new(self.clone(), peer, address);
        if converse(broker, &tab, session, &mut intake, &mut outlet).await.is_ok() {
            let close = async {
                let _ = outlet.writer.shutdown().await;
                tokio::select! {
                    () = intake.drain() => {}
                    _ = broker.stopping() => {}
                }
            };
            let _ = Box::pin(tokio::time::timeout(LINGER, close)).await;
        }
    }
}

/// Fails if replies cannot be sent, or it is unknown whether their commands took effect.
async fn converse(
    broker: &Broker,
    tab: &Arc<Tab>,
    mut session: Session,
    intake: &mut Intake<impl AsyncRead + Unpin>,
    outlet: &mut Outlet<impl AsyncWrite + Unpin>,
) -> Result<()> {
    let (mut line, client) = (Line::default(), session.client.clone());
    if let Some(refusal) = &tab.peer.refusal {
        line.add_error(format!("ERR max number of clients reached: {refusal}").into());
        session.is_over = true;
    }
    let (mut readying, mut waiting) = (pin!(Fuse::terminated()), pin!(Fuse::terminated()));
    let mut grant = session.grant.clone();
    let mut ending = pin!(end(broker, grant.clone()).fuse());
    loop {
        if grant.as_ref().map(Arc::as_ptr) != session.grant.as_ref().map(Arc::as_ptr) {
            grant = session.grant.clone();
            ending.set(end(broker, grant.clone()).fuse());
        }
        if let Some(blocked) = session.blocked.take() {
            *client.blocking.lock() = Blocking::Soon;
            waiting.set(
                Box::pin(wait(broker, session.rights(), client.clone(), session.resp3, blocked))
                    .fuse(),
            );
        }
        let mut is_runnable = false;
        if waiting.is_terminated() && !session.is_over {
            match intake.parse(session.max_request_bytes()) {
                Ok(true) => is_runnable = true,
                Ok(false) => session.is_over = intake.has_ended,
                Err(Malformed::Http) => return Ok(()),
                Err(Malformed::Protocol(what)) => {
                    line.add_error(format!("ERR Protocol error: {what}").into());
                    session.is_over = true;
                }
            }
        } else if intake.has_ended && take(&mut *client.blocking.lock()) != Blocking::No {
            // A waiter whose client has gone takes nothing.
            waiting.set(Fuse::terminated());
            session.is_over = true;
        }
        match line.0.front_mut() {
            Some((replies, _)) => {
                if let Some(replies) = replies.take() {
                    readying.set(make_ready(broker, tab, replies).fuse());
                }
            }
            None if session.is_over && outlet.is_idle() && waiting.is_terminated() => return Ok(()),
            None => intake.rest(session.queued_bytes()),
        }

        let is_quiet = line.0.is_empty() && outlet.is_idle();
        let mailbox = session
            .subscriber
            .as_ref()
            .filter(|_| is_quiet)
            .map(|subscriber| subscriber.mailbox.clone());
        let may_advance =
            !session.is_over && if is_runnable { line.has_room() } else { !intake.has_ended };
        let (is_over, unsent_bytes, is_behind) =
            (session.is_over, outlet.unsent_bytes(), !line.0.is_empty());
        let advance = async {
            if !is_runnable {
                return intake
                    .read(session.max_request_bytes(), session.queued_bytes())
                    .await
                    .map(|()| None);
            }
            has_room(tab, unsent_bytes, broker.limits.request_bytes).await;
            Ok(Some(run(broker, &mut session, intake, is_behind).await?))
        };
        tokio::select! {
            biased;
            sent = outlet.send(), if !outlet.is_idle() => sent?,
            replies = &mut readying => {
                outlet.add(replies?);
                line.0.pop_front();
            }
            (out, payloads) = &mut waiting => line.add(out, payloads),
            advanced = advance, if may_advance => match advanced {
                Ok(batch) => line.0.extend(batch),
                Err(refusal) => {
                    line.add_error(refusal);
                    session.is_over = true;
                    intake.has_ended = true;
                }
            },
            () = async { mailbox.as_ref().expect("it is set").filled().await }, if mailbox.is_some() && !is_over => {
                let mut out = Out::new(session.resp3);
                session.take_messages(&mut out, MESSAGES_BYTES);
                outlet.add(out.text);
                // Neither the mailbox nor the socket need make it give way to other connections.
                tokio::task::consume_budget().await;
            }
            revoked = &mut ending => {
                if let Some(revoked) = revoked {
                    waiting.set(Fuse::terminated());
                    line.add_error(revoked.into());
                }
                session.is_over = true;
            }
        }
    }
}

/// Completes when the broker stops, or with an error when the token is revoked.
async fn end(broker: &Broker, grant: Option<Arc<Grant>>) -> Option<Error> {
    let revoked = async { Some(grant?.revoked().await) };
    tokio::select! {
        biased;
        _ = broker.stopping() => None,
        Some(revoked) = revoked => Some(revoked),
    }
}

/// Runs a batch. One that needs no state skips the lock, unless the connection `is_behind`: what it
/// publishes must not overtake what an earlier transaction is yet to. It is safe to cancel.
async fn run(
    broker: &Broker,
    session: &mut Session,
    intake: &mut Intake<impl AsyncRead + Unpin>,
    is_behind: bool,
) -> Result<(Option<Replies>, usize)> {
    session.grant.as_ref().map_or(Ok(()), |grant| grant.check())?;
    let (requests, next) = intake.requests();
    let needs_visit = |mut request: Args| {
        table::find(request)
            .map_or_else(|_| request.flag("exec"), |(command, _)| command.needs_visit())
    };
    if !is_behind && !requests.from(*next).any(needs_visit) {
        let out = session.run_batch(None, requests, next);
        let size = out.size();
        return Ok((Some(Replies::Durable(out, Payloads::default())), size));
    }
    let (rights, mut size) = (session.rights(), 0);
    let pending = broker.submit(&rights, |visit| {
        let out = session.run_batch(Some(visit), requests, next);
        size = out.size();
        out
    });
    let pending = pending.await?;
    Ok((Some(Replies::Unsynced(pending)), size))
}

async fn make_ready(broker: &Broker, tab: &Arc<Tab>, replies: Replies) -> Result<Vec<u8>> {
    let (out, payloads) = match replies {
        Replies::Unsynced(pending) => broker.durable(pending).await?,
        Replies::Durable(out, payloads) => (out, payloads),
    };
    if out.holes.is_empty() {
        return Ok(out.text);
    }
    let filled = Box::pin(fill(broker, out, payloads.charged_to(tab))).await;
    filled.inspect_err(|error| tracing::error!(%error, "cannot read the messages of a reply"))
}

/// Gives the reply to a blocked command, once it is durable.
async fn wait(
    broker: &Broker,
    rights: Arc<Rights>,
    client: Arc<Client>,
    resp3: bool,
    Blocked { mut attempt, timeout }: Blocked,
) -> (Out, Payloads) {
    let waiter = client.clone();
    let waited = broker.wait(&rights, timeout, move |txn| {
        let mut out = Out::new(resp3);
        let mark = out.mark();
        let outcome = attempt(txn, &mut out);
        let waits = txn.wants.as_ref().is_some_and(|wants| !wants.is_empty());
        *waiter.blocking.lock() = if waits { Blocking::Waiting } else { Blocking::No };
        match outcome {
            _ if waits => {}
            Ok(true) => {}
            Ok(false) => out.null_array(),
            Err(refusal) => out.refuse_from(mark, refusal),
        }
        Ok(out)
    });
    let waited = waited.await;
    *client.blocking.lock() = Blocking::No;
    waited.unwrap_or_else(|error| {
        let mut out = Out::new(resp3);
        out.error(error.into());
        (out, Payloads::default())
    })
}
