//! What `consume` and `work` share: a `Consume` stream that outlasts broker restarts, and
//! stopping in two steps.

use std::{collections::VecDeque, process, time::Duration};

use anyhow::{Context, Result, bail};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tonic::{Response, Status, Streaming};

use super::{
    args::Receiver,
    client::{Client, MAX_BATCH, is_outage, next_page, pages},
    output::note,
};
use crate::proto::{
    ClaimRequest, ConsumeRequest, ConsumeResponse, DeleteConsumerRequest, PendingRequest, Source,
};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// How long a stopping process waits for a broker that may be away.
const FAREWELL: Duration = Duration::from_secs(2);

/// Repeats a call for as long as the broker is away.
pub async fn persist<T, F: Future<Output = Result<Response<T>, Status>>>(
    mut call: impl FnMut() -> F,
) -> Result<T, Status> {
    let mut pause = FIRST_RETRY;
    loop {
        match call().await {
            Err(status) if is_outage(&status) => sleep(pause).await,
            reply => return reply.map(Response::into_inner),
        }
        pause = LONGEST_RETRY.min(pause * 2);
    }
}

pub struct Feed {
    client: Client,
    request: ConsumeRequest,
    stream: Option<Streaming<ConsumeResponse>>,
    recovered: VecDeque<ConsumeResponse>,
}

impl Feed {
    /// Starts to consume, with at most `window` messages unacked.
    pub async fn open(
        client: &Client,
        from: &Receiver,
        window: u32,
        as_text: bool,
    ) -> Result<Self> {
        let mut request = ConsumeRequest {
            source: from.source.field(),
            fallbacks: from.fallbacks(),
            consumer: from.consumer.clone().unwrap_or_default(),
            lease: from.lease,
            max_in_flight: window,
            max_in_flight_bytes: 0,
            as_text,
        };
        let mut stream = client.delivery().consume(request.clone()).await?.into_inner();
        let confirmation = stream.message().await?.context("the broker ended the stream")?;
        request.consumer.clone_from(&confirmation.consumer);
        let recovered = [confirmation].into();
        Ok(Self { client: client.clone(), request, stream: Some(stream), recovered })
    }

    /// Waits for deliveries, through any outage. `holds` says whether the caller is still at work
    /// on an id.
    pub async fn next(&mut self, holds: impl Fn(&Source, &str) -> bool) -> Result<ConsumeResponse> {
        loop {
            let reply = match (self.recovered.pop_front(), &mut self.stream) {
                (Some(reply), _) => Ok(Some(reply)),
                (None, Some(stream)) => stream.message().await,
                (None, None) => {
                    self.reopen(&holds).await?;
                    note("the broker is back");
                    continue;
                }
            };
            match reply {
                Ok(Some(reply)) if reply.deliveries.is_empty() => {}
                Ok(Some(reply)) => return Ok(reply),
                Ok(None) => bail!("the consumer {:?} was deleted", self.request.consumer),
                Err(status) if is_outage(&status) => {
                    note("the broker is away; waiting for it");
                    self.stream = None;
                }
                Err(status) => return Err(status.into()),
            }
        }
    }

    /// A reply that was lost with the connection left its messages leased to this consumer, where
    /// they would fill its window. They are claimed again before the stream reopens.
    async fn reopen(&mut self, holds: impl Fn(&Source, &str) -> bool) -> Result<()> {
        let ConsumeRequest { consumer, lease, as_text, .. } = self.request.clone();
        let client = &self.client.clone();
        for source in self.sources() {
            let mut lost = Vec::new();
            pages(None, async |max, page_token| {
                let (consumer, source) = (consumer.clone(), source.clone());
                let request =
                    &PendingRequest { source: Some(source.clone()), consumer, max, page_token };
                let page = persist(|| async { client.delivery().pending(request.clone()).await });
                let page = page.await?;
                let ids = page.messages.into_iter().map(|message| message.id);
                lost.extend(ids.filter(|id| !holds(&source, id)));
                Ok((0, next_page(page.next_page_token)))
            })
            .await?;
            while !lost.is_empty() {
                let request = &ClaimRequest {
                    source: Some(source.clone()),
                    consumer: consumer.clone(),
                    ids: lost.iter().take(MAX_BATCH as usize).cloned().collect(),
                    lease,
                    as_text,
                    ..Default::default()
                };
                let claim = persist(|| async { client.delivery().claim(request.clone()).await });
                let deliveries = claim.await?.deliveries;
                // A reply may be cut short by its size, so go on after the last id in it.
                let last = deliveries.last();
                let reached =
                    last.and_then(|last| request.ids.iter().position(|id| *id == last.id));
                lost.drain(..reached.map_or(request.ids.len(), |index| index + 1));
                let (source, consumer) = (request.source.clone(), consumer.clone());
                self.recovered.push_back(ConsumeResponse { deliveries, source, consumer });
            }
        }
        let request = &self.request;
        let stream = persist(|| async { client.delivery().consume(request.clone()).await }).await?;
        self.stream = Some(stream);
        Ok(())
    }

    /// Fails during an outage, when silence does not mean that the source is empty.
    pub fn ensure_connected(&self) -> Result<()> {
        self.stream.as_ref().map(drop).context("the broker did not come back")
    }

    /// Takes no more messages. From here on, leases are no longer kept alive.
    pub fn pause(&mut self) {
        self.stream = None;
    }

    /// Gives back whatever is still leased, with no attempt charged.
    pub async fn close(mut self) {
        self.pause();
        for source in self.sources() {
            let consumer = self.request.consumer.clone();
            let request = DeleteConsumerRequest { source: Some(source), consumer };
            let reply = timeout(FAREWELL, self.client.delivery().delete_consumer(request)).await;
            if !matches!(reply, Ok(Ok(_))) {
                note("could not release the leases; they will run out instead");
            }
        }
    }

    fn sources(&self) -> Vec<Source> {
        self.request.source.iter().chain(&self.request.fallbacks).cloned().collect()
    }
}

/// The first SIGINT or SIGTERM asks to `drain`, and the second to `quit`.
#[derive(Clone, Default)]
pub struct Stop {
    pub drain: CancellationToken,
    pub quit: CancellationToken,
}

impl Stop {
    pub fn on_signals() -> Result<Self> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let stop = Self::default();
        let steps = [stop.drain.clone(), stop.quit.clone()];
        tokio::spawn(async move {
            for step in steps {
                tokio::select! {
                    _ = interrupt.recv() => step.cancel(),
                    _ = terminate.recv() => step.cancel(),
                }
            }
            // The command's own thread may be stuck writing to a pipe that nobody reads.
            sleep(FAREWELL + Duration::from_secs(1)).await;
            process::exit(1);
        });
        Ok(stop)
    }
}
