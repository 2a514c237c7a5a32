//! The connection to a broker, and what its errors mean.

use std::{error::Error, time::Duration};

use anyhow::{Context, Result};
use tonic::{Code, Status, transport::Channel, transport::Endpoint};
use tonic_types::StatusExt;

use crate::proto::{
    admin_service_client::AdminServiceClient, batch_service_client::BatchServiceClient,
    delay_service_client::DelayServiceClient, delivery_service_client::DeliveryServiceClient,
    import_service_client::ImportServiceClient, list_service_client::ListServiceClient,
    pub_sub_service_client::PubSubServiceClient, stream_service_client::StreamServiceClient,
};

/// The most messages, ids or receipts that one call may carry.
pub const MAX_BATCH: u32 = 10_000;

/// How to reach a broker.
#[derive(clap::Args, Clone)]
#[command(about = None, next_help_heading = "Client options")]
#[group(id = "client")]
pub struct Options {
    /// The broker's gRPC address
    #[arg(long, global = true, env = "STOWQ_SERVER", value_name = "ADDR")]
    #[arg(default_value = "127.0.0.1:7470")]
    server: String,
}

impl Options {
    /// The defaults, for the broker at `server`.
    pub fn new(server: String) -> Self {
        Self { server }
    }

    /// Opens a connection. Should it break, the next call opens another.
    pub async fn connect(&self) -> Result<Client> {
        let server = &self.server;
        let uri = if server.contains("://") { server.clone() } else { format!("http://{server}") };
        let endpoint = Endpoint::from_shared(uri)
            .with_context(|| format!("{server:?} is not an address; give HOST:PORT"))?
            .connect_timeout(Duration::from_secs(10))
            .http2_keep_alive_interval(Duration::from_secs(30))
            .initial_connection_window_size(1 << 30)
            .initial_stream_window_size(8 << 20)
            .max_frame_size(1 << 20);
        let transport = endpoint.connect().await.with_context(|| {
            format!("no broker answers at {server}; start `stowq serve`, or give --server")
        })?;
        Ok(Client { transport })
    }
}

type Transport = Channel;

/// One connection, with a client for each service.
#[derive(Clone)]
pub struct Client {
    transport: Transport,
}

impl Client {
    /// For a call with a codec of its own.
    pub(super) fn untyped(&self) -> tonic::client::Grpc<Transport> {
        tonic::client::Grpc::new(self.transport.clone())
    }
}

macro_rules! services {
    ($($name:ident: $client:ident),*) => {
        impl Client {$(
            pub fn $name(&self) -> $client<Transport> {
                // A broker may be set to allow messages above gRPC's usual 4 MiB.
                $client::new(self.transport.clone()).max_decoding_message_size(usize::MAX)
            }
        )*}
    };
}

services! {
    admin: AdminServiceClient, batch: BatchServiceClient, delay: DelayServiceClient,
    delivery: DeliveryServiceClient, list: ListServiceClient, pubsub: PubSubServiceClient,
    stream: StreamServiceClient, import: ImportServiceClient
}

/// Whether a call failed because the broker is away or going, and not because it refused.
pub fn is_outage(status: &Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::Unknown) || status.source().is_some()
}

/// An error and its causes in one line, with the broker's reason if it gave one.
pub fn explain(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        let Some(status) = cause.downcast_ref::<Status>() else {
            parts.push(cause.to_string());
            continue;
        };
        parts.push(match status.get_details_error_info() {
            Some(info) => format!("{} ({})", status.message(), info.reason),
            None if is_outage(status) => {
                format!("the connection to the broker was lost: {}", error.root_cause())
            }
            None => format!("{} ({:?})", status.message(), status.code()),
        });
        break;
    }
    parts.dedup();
    parts.join(": ")
}

/// Calls `page` with a page size and a token until `max` items were seen or no token is left.
/// `page` returns how many items it got, and the next token.
pub async fn pages<T: Default>(
    max: Option<u64>,
    mut page: impl AsyncFnMut(u32, T) -> Result<(usize, Option<T>)>,
) -> Result<()> {
    let mut left = max.unwrap_or(u64::MAX);
    let mut next = Some(T::default());
    while let Some(token) = next.filter(|_| left > 0) {
        let (count, token) = page(left.min(MAX_BATCH.into()) as u32, token).await?;
        left = left.saturating_sub(count as u64);
        next = token;
    }
    Ok(())
}

/// A reply's `next_page_token`, unless that was the last page.
pub fn next_page(token: String) -> Option<String> {
    (!token.is_empty()).then_some(token)
}

#[test]
fn a_broker_that_failed_amid_a_call_is_an_outage_and_a_refusal_is_not() {
    assert!(is_outage(&crate::Reason::OutcomeUnknown.because("").into()));
    assert!(!is_outage(&crate::Reason::DiskFull.because("").into()));
}
