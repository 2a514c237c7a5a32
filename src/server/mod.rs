//! Puts a broker behind its listeners, and stops it cleanly.

mod config;
mod listener;

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use tokio::task::JoinSet;

pub use self::config::Config;
use self::listener::Listener;
use crate::{
    broker::Broker,
    grpc,
    model::{Reason, Result},
};

/// How long replies under way get to reach their clients when the broker stops.
const DRAIN: Duration = Duration::from_secs(2);

/// A broker that is serving.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use stowq::proto::{PushRequest, list_service_client::ListServiceClient};
///
/// let dir = tempfile::tempdir()?;
/// let server = stowq::Server::start(stowq::Config::new(dir.path())).await?;
/// let mut lists = ListServiceClient::connect(format!("http://{}", server.grpc_address())).await?;
/// let push = PushRequest { key: "jobs".into(), messages: vec![Default::default()], ..Default::default() };
/// assert_eq!(lists.push(push).await?.get_ref().length, 1);
/// server.stop().await?;
/// # Ok(()) }
/// ```
pub struct Server {
    broker: Arc<Broker>,
    grpc_address: SocketAddr,
    listeners: JoinSet<()>,
}

impl Server {
    /// Binds the listeners, recovers the data, and serves on the current tokio runtime.
    pub async fn start(config: Config) -> Result<Self> {
        let grpc = Listener::bind(config.listen)?;
        let broker =
            Arc::new(blocking(move || Broker::open(&config.data_dir, config.broker())).await?);
        let mut server =
            Self { broker: broker.clone(), grpc_address: grpc.address, listeners: JoinSet::new() };
        server.listeners.spawn(serve_grpc(grpc, broker));
        Ok(server)
    }

    /// Where gRPC is served.
    pub fn grpc_address(&self) -> SocketAddr {
        self.grpc_address
    }

    /// Completes if a fault, such as a failed sync, halts the broker. [`Server::stop`] tells which.
    pub async fn halted(&self) {
        self.broker.halted().await;
    }

    /// Ends open streams, finishes the calls under way, and closes the data directory.
    pub async fn stop(mut self) -> Result<()> {
        self.broker.close();
        let _ = tokio::time::timeout(DRAIN, async {
            while self.listeners.join_next().await.is_some() {}
        })
        .await;
        let broker = self.broker.clone();
        blocking(move || broker.stop()).await
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.broker.close();
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Reason::Io.because(error.to_string()))?
}

async fn serve_grpc(listener: Listener, broker: Arc<Broker>) {
    let connections = futures_util::stream::unfold(listener, async |listener| {
        Some((Ok::<_, Infallible>(listener.accept().await), listener))
    });
    let served = tonic::transport::Server::builder()
        // h2 closes a connection when small unread frames fill half its window, so that window is
        // huge, and the streams' windows are what bound memory.
        .initial_connection_window_size(1 << 30)
        .initial_stream_window_size(1 << 20)
        .max_frame_size(1 << 20)
        .max_concurrent_streams(1024)
        .http2_keepalive_interval(Some(Duration::from_secs(30)))
        .http2_keepalive_timeout(Some(Duration::from_secs(30)))
        .add_routes(grpc::routes(broker.clone()).await)
        .serve_with_incoming_shutdown(connections, async { drop(broker.stopping().await) });
    if let Err(error) = served.await {
        tracing::error!(%error, "the gRPC listener failed");
    }
}
