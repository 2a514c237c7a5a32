//! What `consume` and `work` share: a `Consume` stream that outlasts broker restarts, and
//! stopping in two steps.

use std::{process, time::Duration};

use anyhow::{Context, Result, bail};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tonic::{Response, Status, Streaming};

use super::{
    args::Receiver,
    client::{Client, is_outage},
    output::note,
};
use crate::proto::{ConsumeRequest, ConsumeResponse, DeleteConsumerRequest};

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
    /// Cancelled when the present stream ends, and so no longer keeps its leases alive.
    pub ended: CancellationToken,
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
        request.consumer = stream.message().await?.context("the broker ended the stream")?.consumer;
        let ended = CancellationToken::new();
        Ok(Self { client: client.clone(), request, stream: Some(stream), ended })
    }

    /// Waits for deliveries, through any outage. `is_idle` says whether the caller has answered
    /// for all that it was given.
    pub async fn next(&mut self, is_idle: impl Fn() -> bool) -> Result<ConsumeResponse> {
        loop {
            let Some(stream) = &mut self.stream else {
                // A reply that was lost with the connection left its messages leased. They can
                // be told from the rest only when there is no rest; otherwise they run out.
                if is_idle() {
                    self.release().await?;
                }
                let (client, request) = (&self.client, &self.request);
                let stream = persist(|| async { client.delivery().consume(request.clone()).await });
                (self.stream, self.ended) = (Some(stream.await?), CancellationToken::new());
                note("the broker is back");
                continue;
            };
            match stream.message().await {
                Ok(Some(reply)) if reply.deliveries.is_empty() => continue,
                Ok(Some(reply)) => return Ok(reply),
                Err(status) if !is_outage(&status) => return Err(status.into()),
                Ok(None) => bail!("the consumer {:?} was deleted", self.request.consumer),
                Err(_) => note("the broker is away; waiting for it"),
            }
            self.pause();
        }
    }

    /// Fails during an outage, when silence does not mean that the source is empty.
    pub fn ensure_connected(&self) -> Result<()> {
        self.stream.as_ref().map(drop).context("the broker did not come back")
    }

    /// Ends the stream.
    pub fn pause(&mut self) {
        self.stream = None;
        self.ended.cancel();
    }

    /// Gives back whatever is still leased, with no attempt charged.
    pub async fn close(mut self) {
        self.pause();
        if !matches!(timeout(FAREWELL, self.release()).await, Ok(Ok(()))) {
            note("could not release the leases; they will run out instead");
        }
    }

    async fn release(&self) -> Result<()> {
        for source in self.request.source.iter().chain(&self.request.fallbacks) {
            let consumer = self.request.consumer.clone();
            let request = &DeleteConsumerRequest { source: Some(source.clone()), consumer };
            persist(|| async { self.client.delivery().delete_consumer(request.clone()).await })
                .await?;
        }
        Ok(())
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
