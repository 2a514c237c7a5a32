//! What every handler needs of its call: the caller's rights, the deadline, and a way to stream.

use std::{fmt::Display, future::Future, sync::Arc, time::Duration};

use axum::http::HeaderMap;
use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use hyper::body::Frame;
use prost::Message;
use tokio::sync::mpsc;
use tonic::{Request, Response, Status};

use super::{
    Api, convert,
    guard::{Admitted, PREFIX_BYTES},
};
use crate::{
    broker::{
        Broker, Payloads, Visit,
        gate::{Grant, Tab},
    },
    model::{Budget, Error, Reason, Result, Rights},
    state::Txn,
};

/// An idle stream sends an empty reply this often, so that proxies keep it open.
pub const HEARTBEAT: Duration = Duration::from_secs(15);

pub type Replies<T> = BoxStream<'static, Result<T, Status>>;

pub struct Call {
    pub broker: Arc<Broker>,
    pub rights: Arc<Rights>,
    grant: Arc<Grant>,
    admitted: Arc<Admitted>,
    timeout: Option<Duration>,
}

impl Api {
    /// Every handler begins here.
    pub(super) fn begin<T>(&self, mut request: Request<T>) -> Result<(Call, T)> {
        let timeout = request
            .metadata()
            .get("grpc-timeout")
            .and_then(|value| parse_timeout(value.to_str().ok()?));
        let admitted: Arc<Admitted> =
            request.extensions_mut().remove().expect("the guard let it in");
        let grant = admitted.grant.clone().expect("only a health check needs no token");
        let (broker, rights) = (self.broker.clone(), grant.rights.clone());
        Ok((Call { broker, rights, grant, admitted, timeout }, request.into_inner()))
    }
}

fn parse_timeout(text: &str) -> Option<Duration> {
    let (amount, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(amount.parse().ok()?)
}

pub fn too_many(count: impl Display, limit: usize) -> Error {
    Reason::LimitExceeded.because(format!(
        "the call has {count} items and the limit is {limit}; split it or raise --max-call-items"
    ))
}

impl Call {
    pub fn tab(&self) -> &Arc<Tab> {
        &self.admitted.tab
    }

    /// Runs `visit`, for a reply that needs no payloads.
    pub async fn run<T>(&self, visit: impl FnOnce(&mut Visit) -> Result<T>) -> Result<T> {
        Ok(self.broker.run(&self.rights, visit).await?.0)
    }

    pub async fn read<T>(
        &self,
        visit: impl FnOnce(&mut Visit) -> Result<T>,
    ) -> Result<(T, Payloads)> {
        let (value, payloads) = self.broker.run(&self.rights, visit).await?;
        Ok((value, payloads.charged_to(self.tab())))
    }

    /// Waits as the request asks, but leaves time for the reply to beat the call's deadline.
    pub async fn wait<T: Send + 'static>(
        &self,
        wait: Option<prost_types::Duration>,
        attempt: impl FnMut(&mut Txn) -> Result<T> + Send + 'static,
    ) -> Result<(T, Payloads)> {
        let asked = Duration::from_millis(convert::duration_ms("wait", wait)?.unwrap_or(0));
        let margin = |timeout: Duration| {
            (timeout / 10).clamp(Duration::from_millis(20), Duration::from_millis(500))
        };
        let allowed = self.timeout.map_or(asked, |timeout| timeout.saturating_sub(margin(timeout)));
        self.wait_for(asked.min(allowed), attempt).await
    }

    /// A waiter whose token is revoked meanwhile takes nothing.
    pub async fn wait_for<T: Send + 'static>(
        &self,
        timeout: Duration,
        mut attempt: impl FnMut(&mut Txn) -> Result<T> + Send + 'static,
    ) -> Result<(T, Payloads)> {
        let grant = self.grant.clone();
        let attempt = move |txn: &mut Txn| grant.check().and_then(|()| attempt(txn));
        let (value, payloads) = self.broker.wait(&self.rights, timeout, attempt).await?;
        Ok((value, payloads.charged_to(self.tab())))
    }

    /// Refuses a request that holds too many messages, ids, receipts or keys.
    pub fn check_count(&self, count: usize) -> Result<()> {
        let limit = self.broker.limits.call_messages;
        if count <= limit { Ok(()) } else { Err(too_many(count, limit)) }
    }

    /// The budget of a reply for a request's `max`, where 0 means `default`.
    pub fn budget(&self, max: u32, default: usize) -> Budget {
        Budget::reply(
            if max == 0 { default } else { max as usize }.min(self.broker.limits.call_messages),
        )
    }

    /// Sends `first` and then what `source` gives, until it ends, the client goes, its token is
    /// revoked or the broker stops.
    ///
    /// The source runs as a task of its own, and only when its next reply has somewhere to go. So a
    /// client that stops reading holds one reply, and never a half-finished wait that pins the log.
    ///
    /// The replies go around the returned stream: tonic would keep a buffer the size of the largest
    /// for as long as the call lasts, outside the memory budget.
    pub fn stream<S: ReplySource, R: Send + 'static>(
        self,
        first: S::Reply,
        source: S,
    ) -> Response<Replies<R>> {
        let (sender, receiver) = mpsc::channel(1);
        *self.admitted.replies.lock() = Some(receiver);
        tokio::spawn(async move {
            let ended = tokio::select! {
                biased;
                () = sender.closed() => return,
                revoked = self.grant.revoked() => Err(revoked),
                ended = self.send_all(first, source, &sender) => ended,
            };
            self.tab().settle(0);
            let mut trailers = HeaderMap::new();
            let _ = ended.map_or_else(Status::from, |()| Status::ok("")).add_header(&mut trailers);
            let _ = sender.send(Frame::trailers(trailers)).await;
        });
        Response::new(futures_util::stream::empty().boxed())
    }

    async fn send_all<S: ReplySource>(
        &self,
        first: S::Reply,
        mut source: S,
        sender: &mpsc::Sender<Frame<Bytes>>,
    ) -> Result<()> {
        let mut next = Some(first);
        while let Some(reply) = next {
            let (bytes, written) = self.tab().send(encode(reply));
            let sent = async {
                sender.send(Frame::data(bytes)).await.ok()?;
                if let Some(written) = written {
                    let _ = written.await;
                }
                sender.reserve().await.ok().map(drop)
            };
            let sent = tokio::select! {
                biased;
                sent = sent => sent,
                stalled = source.stalled() => return Err(stalled),
            };
            next = if sent.is_some() { source.next(self).await? } else { None };
        }
        Ok(())
    }
}

/// One reply of a server stream.
pub trait Streamed: Send + 'static {
    fn append_to(self, out: &mut Vec<u8>);
}

impl<M: Message + 'static> Streamed for M {
    fn append_to(self, out: &mut Vec<u8>) {
        out.reserve(self.encoded_len());
        self.encode_raw(out);
    }
}

fn encode(reply: impl Streamed) -> Bytes {
    let mut bytes = vec![0; PREFIX_BYTES];
    reply.append_to(&mut bytes);
    let len = (bytes.len() - PREFIX_BYTES) as u32;
    bytes[1..PREFIX_BYTES].copy_from_slice(&len.to_be_bytes());
    bytes.into()
}

pub fn received<T>(mut receiver: mpsc::Receiver<T>) -> impl futures_util::Stream<Item = T> {
    futures_util::stream::poll_fn(move |context| receiver.poll_recv(context))
}

/// The replies of a server stream.
pub trait ReplySource: Send + 'static {
    type Reply: Streamed;

    /// The next reply, within a heartbeat, or `None` to end the stream.
    fn next(&mut self, call: &Call) -> impl Future<Output = Result<Option<Self::Reply>>> + Send;

    /// Completes if the client may take no longer over one reply.
    fn stalled(&self) -> impl Future<Output = Error> + Send {
        std::future::pending()
    }
}
