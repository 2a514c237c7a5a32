//! What stands between a connection and the services. No call gets around it, so none can be
//! without a token or outside the memory budget.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use axum::http::{Request, Response, header::AUTHORIZATION};
use bytes::Bytes;
use hyper::{
    body::{Body, Frame, Incoming},
    server::conn::http2,
    service::{Service as _, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::mpsc,
};
use tonic::{Status, service::Routes};

use super::intake::Intake;
use crate::{
    broker::{
        Broker,
        gate::{Grant, Hold, Peer, Tab},
    },
    model::{Error, Result},
};

/// What precedes each message: whether it is compressed, and its length.
pub const PREFIX_BYTES: usize = 5;
/// How much a client may send on a call ahead of its being read.
pub const STREAM_WINDOW_BYTES: usize = 1 << 20;
const CALLS_PER_CONNECTION: u32 = 1024;
/// A silent connection is pinged after this long, and closed if as long again brings no answer.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// A call that was let in.
pub struct Admitted {
    /// `None` only for a health check.
    pub grant: Option<Arc<Grant>>,
    pub tab: Arc<Tab>,
    /// The room of a request that has been read, until its handler returns.
    pub request: Mutex<Option<Hold>>,
    /// Set by a handler that streams: its replies, already encoded, and then its trailers.
    pub replies: Mutex<Option<mpsc::Receiver<Frame<Bytes>>>>,
    _open: Hold,
}

impl Admitted {
    fn new(peer: &Arc<Peer>, request: &Request<Incoming>) -> Result<Self> {
        // Probes have no way to send a token, and learn nothing but that the broker is up.
        let is_probe = request.uri().path().starts_with("/grpc.health.v1.Health/");
        let header = request.headers().get(AUTHORIZATION).map(AsRef::as_ref);
        let grant = match is_probe && header.is_none() {
            true => None,
            false => Some(peer.authenticate_bearer(header)?),
        };
        Self::open(grant, Tab::new(peer.clone()))
    }

    fn open(grant: Option<Arc<Grant>>, tab: Arc<Tab>) -> Result<Self> {
        let (request, replies) = Default::default();
        Ok(Self { _open: tab.peer.open_call()?, grant, tab, request, replies })
    }

    pub async fn revoked(&self) -> Error {
        match &self.grant {
            Some(grant) => grant.revoked().await,
            None => std::future::pending().await,
        }
    }
}

/// Serves gRPC on connections.
pub struct Service {
    broker: Arc<Broker>,
    routes: TowerToHyperService<Routes>,
}

impl Service {
    pub async fn new(broker: Arc<Broker>) -> Arc<Self> {
        let routes = TowerToHyperService::new(super::routes(broker.clone()).await);
        Arc::new(Self { broker, routes })
    }

    /// Returns when the client has gone, or the broker is stopping and no call is left.
    pub async fn serve(self: Arc<Self>, io: impl AsyncRead + AsyncWrite + Unpin, peer: Arc<Peer>) {
        let service = service_fn(|request| {
            let (service, admitted) = (self.clone(), Admitted::new(&peer, &request));
            async move {
                Ok::<_, Infallible>(match admitted {
                    Ok(admitted) => service.call(Arc::new(admitted), request).await,
                    Err(error) => Status::from(error).into_http(),
                })
            }
        });
        let connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            // h2 closes a connection when small unread frames fill half its window, so that window
            // is huge, and the streams' windows are what bound memory.
            .initial_connection_window_size(1 << 30)
            .initial_stream_window_size(STREAM_WINDOW_BYTES as u32)
            .max_frame_size(1 << 20)
            .max_send_buf_size(64 << 10)
            .max_concurrent_streams(CALLS_PER_CONNECTION)
            .keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(KEEPALIVE)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(io), service);
        tokio::pin!(connection);
        tokio::select! {
            biased;
            _ = &mut connection => return,
            _ = self.broker.stopping() => connection.as_mut().graceful_shutdown(),
        }
        let _ = connection.await;
    }

    /// Makes a unary call with a small `request`, for a caller that another front end let in.
    pub async fn call_within(
        self: Arc<Self>,
        path: String,
        request: Vec<u8>,
        grant: Arc<Grant>,
        tab: Arc<Tab>,
    ) -> Result<Bytes, Status> {
        let body = [&[0][..], &(request.len() as u32).to_be_bytes(), &request].concat();
        let request = Request::post(path).extension(Arc::new(Admitted::open(Some(grant), tab)?));
        let request = request.body(axum::body::Body::from(body)).expect("the path is a method's");
        let Ok(response) = self.routes.call(request).await;
        if let Some(failure) = Status::from_header_map(response.headers()) {
            return Err(failure);
        }
        let reply = axum::body::to_bytes(axum::body::Body::new(response.into_body()), usize::MAX);
        Ok(reply.await.map_err(|error| Status::from_error(error.into()))?.split_off(PREFIX_BYTES))
    }

    async fn call(&self, call: Arc<Admitted>, request: Request<Incoming>) -> Response<Outgoing> {
        let uri = request.uri().clone();
        let mut request = request
            .map(|body| Intake::new(body, uri, call.clone(), self.broker.limits).into_body());
        request.extensions_mut().insert(call.clone());
        let Ok(response) = self.routes.call(request).await;
        *call.request.lock() = None;
        let replies = call.replies.lock().take();
        response.map(|body| Outgoing { body, replies, call: Some(call) })
    }
}

/// A response's body: `replies` if the handler streams, and otherwise what tonic encodes.
#[derive(Default)]
struct Outgoing {
    body: tonic::body::Body,
    replies: Option<mpsc::Receiver<Frame<Bytes>>>,
    call: Option<Arc<Admitted>>,
}

impl Body for Outgoing {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Some(replies) = &mut self.replies {
            return replies.poll_recv(context).map(|frame| frame.map(Ok));
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        Poll::Ready(match (frame, &self.call) {
            (Some(Ok(frame)), Some(call)) => Some(Ok(frame.map_data(|data| call.tab.send(data).0))),
            (frame, _) => frame,
        })
    }

    fn is_end_stream(&self) -> bool {
        self.replies.is_none() && self.body.is_end_stream()
    }
}
