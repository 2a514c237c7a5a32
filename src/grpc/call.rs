//! What every handler needs of its call: the caller's rights, the deadline, and a way to stream.

use std::{future::Future, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use tokio::sync::mpsc;
use tonic::{Request, Response, Status};

use super::{Api, convert};
use crate::{
    broker::{Broker, Payloads, Visit},
    model::{Budget, Reason, Result, Rights},
    state::Txn,
};

/// An idle stream sends an empty reply this often, so that proxies keep it open.
pub const HEARTBEAT: Duration = Duration::from_secs(15);

pub type Replies<T> = BoxStream<'static, Result<T, Status>>;

pub struct Call {
    pub broker: Arc<Broker>,
    pub rights: Arc<Rights>,
    timeout: Option<Duration>,
}

impl Api {
    /// Every handler begins here.
    pub(super) fn begin<T>(&self, request: Request<T>) -> Result<(Call, T)> {
        let timeout = request
            .metadata()
            .get("grpc-timeout")
            .and_then(|value| parse_timeout(value.to_str().ok()?));
        Ok((
            Call { broker: self.broker.clone(), rights: Arc::new(Rights::All), timeout },
            request.into_inner(),
        ))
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

impl Call {
    /// Runs `visit`, for a reply that needs no payloads.
    pub async fn run<T>(&self, visit: impl FnOnce(&mut Visit) -> Result<T>) -> Result<T> {
        Ok(self.read(visit).await?.0)
    }

    pub async fn read<T>(
        &self,
        visit: impl FnOnce(&mut Visit) -> Result<T>,
    ) -> Result<(T, Payloads)> {
        self.broker.run(&self.rights, visit).await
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
        self.broker.wait(&self.rights, asked.min(allowed), attempt).await
    }

    /// Refuses a request that holds too many messages, ids, receipts or keys.
    pub fn check_count(&self, count: usize) -> Result<()> {
        let limit = self.broker.limits.call_messages;
        if count <= limit {
            return Ok(());
        }
        Err(Reason::LimitExceeded
            .because(format!("the call has {count} items and the limit is {limit}; split it")))
    }

    /// The budget of a reply for a request's `max`, where 0 means `default`.
    pub fn budget(&self, max: u32, default: usize) -> Budget {
        Budget::reply(
            if max == 0 { default } else { max as usize }.min(self.broker.limits.call_messages),
        )
    }

    /// Sends `first` and then what `source` gives, until it ends, the client goes or the broker stops.
    ///
    /// The source runs as a task of its own, and only when its next reply has somewhere to go. So a
    /// client that stops reading holds one reply, and never a half-finished wait that pins the log.
    pub fn stream<S: ReplySource>(
        self,
        first: S::Reply,
        mut source: S,
    ) -> Response<Replies<S::Reply>> {
        let (sender, receiver) = mpsc::channel(1);
        tokio::spawn(async move {
            while let Ok(permit) = sender.reserve().await {
                let reply = tokio::select! {
                    biased;
                    () = sender.closed() => return,
                    reply = source.next(&self) => reply,
                };
                let Some(reply) = reply.transpose() else { return };
                let failed = reply.is_err();
                permit.send(reply.map_err(Status::from));
                if failed {
                    return;
                }
            }
        });
        Response::new(futures_util::stream::iter([Ok(first)]).chain(received(receiver)).boxed())
    }
}

pub fn received<T>(mut receiver: mpsc::Receiver<T>) -> impl futures_util::Stream<Item = T> {
    futures_util::stream::poll_fn(move |context| receiver.poll_recv(context))
}

/// The replies of a server stream.
pub trait ReplySource: Send + 'static {
    type Reply: Send;

    /// The next reply, within a heartbeat, or `None` to end the stream.
    fn next(&mut self, call: &Call) -> impl Future<Output = Result<Option<Self::Reply>>> + Send;
}
