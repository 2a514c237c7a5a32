//! The connection to a broker, and what its errors mean.

use std::{
    error::Error,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use hyper_util::{client::legacy::connect::HttpConnector, rt::TokioIo};
use tonic::{
    Code, Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};
use tonic_types::StatusExt;
use tower::ServiceExt;

use crate::proto::{
    admin_service_client::AdminServiceClient, batch_service_client::BatchServiceClient,
    delay_service_client::DelayServiceClient, delivery_service_client::DeliveryServiceClient,
    import_service_client::ImportServiceClient, list_service_client::ListServiceClient,
    pub_sub_service_client::PubSubServiceClient, stream_service_client::StreamServiceClient,
};
use crate::server::Cork;

/// The most messages, ids or receipts that one call may carry.
pub const MAX_BATCH: u32 = 10_000;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How to reach a broker.
#[derive(clap::Args, Clone, Default)]
#[command(about = None, next_help_heading = "Client options")]
#[group(id = "client")]
pub struct Options {
    /// The broker's gRPC address; begin it with https:// for TLS
    #[arg(long, global = true, env = "STOWQ_SERVER", value_name = "ADDR")]
    #[arg(default_value = "127.0.0.1:7470")]
    server: String,
    /// The token to send. Other users can see arguments, so prefer the variable or --token-file
    #[arg(long, global = true, env = "STOWQ_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// A file that holds the token, to send in place of --token
    #[arg(long, global = true, env = "STOWQ_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Use TLS, and trust the authorities in this PEM file rather than the system's
    #[arg(long, global = true, env = "STOWQ_CA_CERT", value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// Use TLS, and show the broker this certificate chain in PEM
    #[arg(long, global = true, env = "STOWQ_CLIENT_CERT", value_name = "FILE")]
    client_cert: Option<PathBuf>,
    /// That certificate's private key in PEM
    #[arg(long, global = true, env = "STOWQ_CLIENT_KEY", value_name = "FILE")]
    client_key: Option<PathBuf>,
}

fn read(file: &Path) -> Result<String> {
    let text =
        fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

impl Options {
    /// The defaults, for the broker at `server`.
    pub fn new(server: String) -> Self {
        Self { server, ..Self::default() }
    }

    fn bearer(&self) -> Result<Bearer> {
        let token = self.token_file.as_deref().map(read).transpose()?.or(self.token.clone());
        let Some(token) = token else { return Ok(Bearer(None)) };
        let header = format!("Bearer {}", token.trim()).parse();
        let mut header: AsciiMetadataValue =
            header.ok().context("a token is one line of ASCII; give that alone")?;
        header.set_sensitive(true);
        Ok(Bearer(Some(header)))
    }

    /// `None` unless an option or the address asks for TLS.
    fn tls(&self) -> Result<Option<ClientTlsConfig>> {
        let identity = match (&self.client_cert, &self.client_key) {
            (Some(chain), Some(key)) => Some(Identity::from_pem(read(chain)?, read(key)?)),
            (None, None) => None,
            _ => bail!("give both --client-cert and --client-key, or neither"),
        };
        let tls = ClientTlsConfig::new().timeout(CONNECT_TIMEOUT);
        let tls = match &self.ca_cert {
            Some(file) => tls.ca_certificate(Certificate::from_pem(read(file)?)),
            None if identity.is_some() || self.server.starts_with("https://") => {
                tls.with_native_roots()
            }
            None => return Ok(None),
        };
        ensure!(!self.server.starts_with("http://"), "http:// means no TLS; write https://");
        Ok(Some(identity.into_iter().fold(tls, ClientTlsConfig::identity)))
    }

    /// Opens a connection. Should it break, the next call opens another.
    pub async fn connect(&self) -> Result<Client> {
        let (server, bearer, tls) = (&self.server, self.bearer()?, self.tls()?);
        let scheme = if tls.is_some() { "https" } else { "http" };
        let uri =
            if server.contains("://") { server.clone() } else { format!("{scheme}://{server}") };
        let mut endpoint = Endpoint::from_shared(uri)
            .with_context(|| format!("{server:?} is not an address; give HOST:PORT"))?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(Duration::from_secs(30))
            .initial_connection_window_size(1 << 30)
            .initial_stream_window_size(8 << 20)
            .max_frame_size(1 << 20);
        let mut advice = "; start `stowq serve`, or give --server";
        if let Some(tls) = tls {
            endpoint = endpoint.tls_config(tls).context("the certificates cannot be used")?;
            advice = " over TLS";
        }
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let corked = tcp.map_response(|socket| TokioIo::new(Cork::new(socket.into_inner())));
        let channel = endpoint.connect_with_connector(corked).await;
        let channel = channel.with_context(|| format!("no broker answers at {server}{advice}"))?;
        Ok(Client { transport: InterceptedService::new(channel, bearer) })
    }
}

type Transport = InterceptedService<Channel, Bearer>;

/// Puts the token, if there is one, on every call.
#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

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
                let advice = "if it uses TLS, give an https:// address or --ca-cert";
                format!("the connection to the broker was lost: {}; {advice}", error.root_cause())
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
