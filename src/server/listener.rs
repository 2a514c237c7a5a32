//! Accepting connections: what every listener does before a protocol takes over.

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use rustix::process::{Resource, getrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    runtime::Handle,
};
use tokio_rustls::{TlsAcceptor, rustls::ServerConfig, server::TlsStream};
use tokio_util::{either::Either, sync::CancellationToken, task::TaskTracker};

use super::workers::Workers;
use crate::{
    broker::gate::{Gate, Peer},
    model::{Error, Reason, Result},
};

/// How many connections past the limit are kept open at a time, only to be told so.
const MAX_REFUSED: usize = 16;
/// HTTP has room of its own, so that probes and metrics are served however many clients there are.
const MAX_HTTP: usize = 64;
/// File descriptors that no connection gets: for the index, spare segments and the runtime,
const RESERVED_FILES: usize = 48;
/// and for the log to grow into before connections are closed to make room.
const SLACK_FILES: usize = 32;
/// The kernel gives up on a silent peer after about a minute.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(30))
    .with_interval(Duration::from_secs(10))
    .with_retries(3);

/// A connection, with or without TLS. What is written must be flushed.
pub type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// The unspecified address stands for that of a client that has already gone.
pub fn remote_address(stream: &Stream) -> SocketAddr {
    let socket = match stream {
        Either::Left(socket) => socket,
        Either::Right(tls) => tls.get_ref().0,
    };
    socket.peer_addr().unwrap_or(([0; 4], 0).into())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Grpc,
    Redis,
    Http,
}

impl Protocol {
    fn alpn(self) -> Vec<Vec<u8>> {
        match self {
            Self::Grpc => vec![b"h2".into()],
            Self::Redis => Vec::new(),
            Self::Http => vec![b"http/1.1".into()],
        }
    }
}

pub struct Listener {
    socket: TcpListener,
    protocol: Protocol,
    pub address: SocketAddr,
}

impl Listener {
    pub fn bind(protocol: Protocol, address: SocketAddr) -> Result<Self> {
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let socket = socket.listen(4096)?;
            Ok(Self { address: socket.local_addr()?, protocol, socket })
        };
        bind().map_err(Error::in_file(format_args!("listening on {address}")))
    }

    /// The next connection. A failure, such as running out of descriptors, is waited out.
    async fn accept(&self) -> TcpStream {
        loop {
            match self.socket.accept().await {
                Ok((stream, _)) => return stream,
                Err(error) => {
                    tracing::warn!(%error, address = %self.address, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }
}

/// Which of the limits on connections one counts against.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Client,
    Refused,
    Http,
}

#[derive(Default)]
struct Open {
    /// For each class, oldest first.
    peers: [BTreeMap<u64, Arc<Peer>>; 3],
    next: u64,
    /// How many clients the file descriptors that the log leaves would do for.
    file_room: usize,
}

/// The connections of all listeners.
pub struct Connections {
    pub gate: Arc<Gate>,
    pub tls: RwLock<Option<Arc<ServerConfig>>>,
    max: usize,
    auth_timeout: Duration,
    open: Mutex<Open>,
    tasks: TaskTracker,
    pub workers: Workers,
    /// Cancelled to end the listeners, and then the connections that are left.
    closing: CancellationToken,
    closed: CancellationToken,
}

impl Connections {
    pub fn new(gate: Arc<Gate>, workers: Workers, max: usize, auth_timeout: Duration) -> Arc<Self> {
        let (tls, open, tasks, closing, closed) = Default::default();
        Arc::new(Self { gate, tls, max, auth_timeout, open, tasks, closing, closed, workers })
    }

    /// Runs `serve` for each connection, once it has shaken hands. It is dropped if the client is
    /// cut off or does not authenticate in time.
    pub fn listen<F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        listener: Listener,
        serve: impl Fn(Stream, Arc<Peer>) -> F + Clone + Send + 'static,
    ) {
        let (this, protocol) = (self.clone(), listener.protocol);
        self.tasks.spawn(async move {
            while let Some(socket) = this.closing.run_until_cancelled(listener.accept()).await {
                let Some(seat) = this.seat(protocol) else { continue };
                let serve = serve.clone();
                let Ok(socket) = socket.into_std() else { continue };
                // HTTP stays here, so that probes are answered however busy the workers are.
                let runtime = if protocol == Protocol::Http {
                    Handle::current()
                } else {
                    this.workers.next()
                };
                this.tasks.spawn_on(seat.occupy(socket, protocol, serve), &runtime);
            }
        });
    }

    fn seat(self: &Arc<Self>, protocol: Protocol) -> Option<Seat> {
        let (mut open, counters) = (self.open.lock(), &self.gate.counters);
        let [clients, refused, http] = open.peers.each_ref().map(BTreeMap::len);
        let class = match protocol {
            Protocol::Http => (http < MAX_HTTP).then_some(Class::Http),
            _ if clients < self.max.min(open.file_room) => Some(Class::Client),
            _ => (refused < MAX_REFUSED).then_some(Class::Refused),
        };
        if class.is_none_or(|class| class == Class::Refused) {
            counters.connections_refused.fetch_add(1, Relaxed);
        }
        let class = class?;
        let refusal = (class == Class::Refused).then(|| {
            let limit = match clients < self.max {
                true => "the broker's limit on open files",
                false => "--max-connections",
            };
            Reason::Overloaded
                .because(format!("{clients} connections are open; close some, or raise {limit}"))
        });
        let (peer, number) = (Peer::new(self.gate.clone(), refusal), open.next);
        open.next += 1;
        open.peers[class as usize].insert(number, peer.clone());
        counters.connections.store(open.peers[Class::Client as usize].len() as u64, Relaxed);
        Some(Seat { connections: self.clone(), class, number, peer })
    }

    /// Leaves the log its file descriptors, if need be by closing the newest connections.
    /// Returns how many clients there is room for.
    pub fn leave_files(&self, segments: usize) -> usize {
        let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
        let others =
            segments + self.workers.files() + MAX_REFUSED + MAX_HTTP + RESERVED_FILES + SLACK_FILES;
        let mut open = self.open.lock();
        open.file_room = limit.saturating_sub(others).max(1);
        let clients = &open.peers[Class::Client as usize];
        if clients.len() > open.file_room + SLACK_FILES / 2 {
            for peer in clients.values().rev().take(clients.len() - open.file_room) {
                peer.cut("since the log needs its file descriptor; raise the limit on open files");
            }
        }
        open.file_room
    }

    async fn shake_hands(
        &self,
        socket: std::net::TcpStream,
        protocol: Protocol,
    ) -> io::Result<Stream> {
        let socket = TcpStream::from_std(socket)?;
        socket.set_nodelay(true)?;
        SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
        let Some(mut tls) = self.tls.read().clone() else { return Ok(Either::Left(socket)) };
        Arc::make_mut(&mut tls).alpn_protocols = protocol.alpn();
        // On the heap, so that it adds nothing to the size of every connection's task.
        let accepted = Box::pin(TlsAcceptor::from(tls).accept(socket)).await?;
        Ok(Either::Right(Box::new(accepted)))
    }

    /// Stops accepting, and gives the open connections `grace` to finish.
    pub async fn drain(&self, grace: Duration) {
        self.closing.cancel();
        self.tasks.close();
        let _ = tokio::time::timeout(grace, self.tasks.wait()).await;
        self.close();
        self.tasks.wait().await;
    }

    pub fn close(&self) {
        self.closing.cancel();
        self.closed.cancel();
    }
}

/// A connection's place among those that are open.
struct Seat {
    connections: Arc<Connections>,
    class: Class,
    number: u64,
    peer: Arc<Peer>,
}

impl Seat {
    async fn occupy<F: Future<Output = ()>>(
        self,
        socket: std::net::TcpStream,
        protocol: Protocol,
        serve: impl FnOnce(Stream, Arc<Peer>) -> F,
    ) {
        let Self { connections, peer, .. } = &self;
        let deadline = tokio::time::Instant::now() + connections.auth_timeout;
        let served = async {
            let stream =
                tokio::time::timeout_at(deadline, connections.shake_hands(socket, protocol)).await;
            match stream.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(stream) => serve(stream, peer.clone()).await,
                Err(error) => tracing::debug!(%error, "a TLS handshake failed"),
            }
        };
        let unwanted = async {
            tokio::time::sleep_until(deadline).await;
            if peer.has_authenticated() {
                std::future::pending().await
            }
        };
        let ended = async {
            tokio::select! {
                () = unwanted => {}
                () = peer.was_cut() => {}
                () = connections.closed.cancelled() => {}
            }
        };
        // The set polls `ended` only when that is what woke the task, so a request costs it nothing.
        let mut ended = futures_util::stream::FuturesUnordered::from_iter([ended]);
        tokio::select! {
            biased;
            () = served => {}
            _ = futures_util::StreamExt::next(&mut ended) => {}
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let Connections { open, gate, .. } = &*self.connections;
        let peers = &mut open.lock().peers;
        peers[self.class as usize].remove(&self.number);
        gate.counters.connections.store(peers[Class::Client as usize].len() as u64, Relaxed);
    }
}
