//! Puts a broker behind its listeners, and stops it cleanly.

mod config;
mod cork;
mod credentials;
mod listener;
mod workers;

use std::{net::SocketAddr, sync::Arc, time::Duration};

pub use self::{config::Config, cork::Cork};
use self::{
    credentials::Credentials,
    listener::{Connections, Listener, Protocol},
    workers::Workers,
};
use crate::{
    broker::{Broker, WrapDisk, blocking, gate::Gate},
    grpc, http,
    model::Result,
    resp,
};

/// How long replies under way get to reach their clients when the broker stops.
const DRAIN: Duration = Duration::from_secs(2);
/// How often what no request sets off is looked at: stalled subscribers, and file descriptors.
const ROUND: Duration = Duration::from_millis(500);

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
    config: Config,
    broker: Arc<Broker>,
    door: Door,
    grpc_address: SocketAddr,
    redis_address: Option<SocketAddr>,
    http_address: Option<SocketAddr>,
}

/// Closes the listeners and every connection when it is dropped.
struct Door(Arc<Connections>);

impl Drop for Door {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Server {
    /// Binds the listeners, recovers the data, and serves on threads of its own. The current tokio
    /// runtime accepts the connections.
    pub async fn start(config: Config) -> Result<Self> {
        Self::start_on(config, |disk| disk).await
    }

    #[doc(hidden)]
    pub async fn start_on(config: Config, wrap: WrapDisk) -> Result<Self> {
        let bind = |protocol, address| {
            config.check_exposure(address).and_then(|()| Listener::bind(protocol, address))
        };
        let grpc = bind(Protocol::Grpc, config.listen)?;
        let grpc_address = grpc.address;
        let redis =
            config.redis_listen.map(|address| bind(Protocol::Redis, address)).transpose()?;
        let redis_address = redis.as_ref().map(|redis| redis.address);
        let http = config.http_listen.map(|address| bind(Protocol::Http, address)).transpose()?;
        let http_address = http.as_ref().map(|listener| listener.address);

        let (max, auth_timeout) = config.connections();
        let (gate, workers) = (Arc::new(Gate::new(config.gate())), Workers::start(config.workers)?);
        let connections = Connections::new(gate, workers, max, auth_timeout);
        let door = Door(connections.clone());
        load_credentials(&config, &connections)?;

        // Probes are answered during recovery. Other clients wait in their listeners' queues.
        let console = http::Service::new(config.http_host.clone());
        if let Some(listener) = http {
            let console = console.clone();
            connections.listen(listener, move |stream, peer| console.clone().serve(stream, peer));
        }

        let (data_dir, broker) = (config.data_dir.clone(), config.broker());
        let broker = Arc::new(blocking(move || Broker::open(&data_dir, wrap, broker)).await?);
        let room = connections.leave_files(broker.segments());
        if room < max {
            tracing::warn!("the limit on open files leaves room for only {room} connections");
        }
        tokio::spawn(make_rounds(broker.clone(), connections.clone()));

        let service = grpc::Service::new(broker.clone()).await;
        let api = service.clone();
        console.open(
            broker.clone(),
            Box::new(move |path, request, grant, tab| {
                Box::pin(api.clone().call_within(path, request, grant, tab))
            }),
        );
        connections
            .listen(grpc, move |stream, peer| service.clone().serve(Cork::new(stream), peer));
        if let Some(redis) = redis {
            let front = resp::Front::new(broker.clone(), redis.address);
            connections.listen(redis, move |stream, peer| {
                let address = listener::remote_address(&stream);
                front.clone().serve(stream, address, peer)
            });
        }
        Ok(Self { config, broker, door, grpc_address, redis_address, http_address })
    }

    /// Where gRPC is served.
    pub fn grpc_address(&self) -> SocketAddr {
        self.grpc_address
    }

    /// Where the Redis protocol is served, if it is.
    pub fn redis_address(&self) -> Option<SocketAddr> {
        self.redis_address
    }

    /// Where the console, metrics and probes are served, if anywhere.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http_address
    }

    /// Reads the tokens and the certificates again. If any file is bad, nothing changes.
    pub fn reload(&self) -> Result<()> {
        load_credentials(&self.config, &self.door.0)
    }

    /// Completes if a fault, such as a failed sync, halts the broker. [`Server::stop`] tells which.
    pub async fn halted(&self) {
        self.broker.halted().await;
    }

    /// Ends open streams, finishes the calls under way, and closes the data directory.
    pub async fn stop(self) -> Result<()> {
        self.broker.close();
        self.door.0.drain(DRAIN).await;
        let (broker, connections) = (self.broker.clone(), self.door.0.clone());
        blocking(move || {
            connections.workers.stop();
            broker.stop()
        })
        .await
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.broker.close();
    }
}

fn load_credentials(config: &Config, connections: &Connections) -> Result<()> {
    let Credentials { tokens, tls } = Credentials::read(config)?;
    if let Some(tokens) = tokens {
        connections.gate.tokens.replace(tokens);
    }
    *connections.tls.write() = tls;
    Ok(())
}

async fn make_rounds(broker: Arc<Broker>, connections: Arc<Connections>) {
    while tokio::time::timeout(ROUND, broker.stopping()).await.is_err() {
        broker.pubsub.sweep(broker.now_ms());
        connections.leave_files(broker.segments());
    }
}
