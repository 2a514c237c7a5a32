//! The HTTP front end: probes, metrics and the console.

mod api;
mod metrics;
mod site;

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    body::Body,
    http::{HeaderName, HeaderValue, Method, Request, StatusCode, header},
    response::{IntoResponse, Response},
};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::SetOnce,
};
use tonic::{Code, Status};

pub use self::api::Api;
use crate::broker::{Broker, gate::Peer};

/// How long a client may take over a request, or wait before the next one.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
enum Route {
    Live,
    Ready,
    /// A file of the console, with its media type. It holds no data, so it needs no token.
    File(&'static str, &'static str),
    Metrics,
    /// A call of the gRPC API, with its request and its reply in JSON.
    Call,
}

const ROUTES: [(&str, Route); 16] = [
    ("/", Route::File("text/html; charset=utf-8", include_str!("console/index.html"))),
    ("/console.css", Route::File("text/css; charset=utf-8", include_str!("console/console.css"))),
    ("/console.js", Route::File(JAVASCRIPT, include_str!("console/console.js"))),
    ("/key.js", Route::File(JAVASCRIPT, include_str!("console/key.js"))),
    ("/parts.js", Route::File(JAVASCRIPT, include_str!("console/parts.js"))),
    ("/livez", Route::Live),
    ("/readyz", Route::Ready),
    ("/metrics", Route::Metrics),
    ("/api/AdminService/Status", Route::Call),
    ("/api/AdminService/ListKeys", Route::Call),
    ("/api/AdminService/DescribeKey", Route::Call),
    ("/api/ListService/Range", Route::Call),
    ("/api/DelayService/Range", Route::Call),
    ("/api/StreamService/Range", Route::Call),
    ("/api/DeliveryService/ListDead", Route::Call),
    ("/api/DeliveryService/Redrive", Route::Call),
];
const JAVASCRIPT: &str = "text/javascript; charset=utf-8";

/// On every response. The console can load nothing from elsewhere, parse no text as markup, and be
/// neither framed nor embedded by another site.
const HEADERS: [(&str, &str); 4] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("cache-control", "no-store"),
];

impl Route {
    fn method(self) -> Method {
        if matches!(self, Self::Call) { Method::POST } else { Method::GET }
    }
}

/// Serves HTTP on connections, from before the broker has recovered its data.
pub struct Service {
    /// The names, beside addresses and `localhost`, that a broker with no tokens answers to.
    hosts: Vec<String>,
    serving: SetOnce<(Arc<Broker>, Api)>,
}

impl Service {
    pub fn new(hosts: Vec<String>) -> Arc<Self> {
        Arc::new(Self { hosts, serving: SetOnce::new() })
    }

    /// Says that recovery is over.
    pub fn open(&self, broker: Arc<Broker>, api: Api) {
        let _ = self.serving.set((broker, api));
    }

    /// Returns when the client has gone, or the broker is stopping and no request is left.
    pub async fn serve(self: Arc<Self>, io: impl AsyncRead + AsyncWrite + Unpin, peer: Arc<Peer>) {
        let service = service_fn(|request| async {
            let mut response = self.respond(request, &peer).await.unwrap_or_else(failure);
            response.headers_mut().extend(HEADERS.map(|(name, value)| {
                (HeaderName::from_static(name), HeaderValue::from_static(value))
            }));
            Ok::<_, Infallible>(response)
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(PATIENCE)
            .max_buf_size(64 << 10)
            .serve_connection(TokioIo::new(io), service);
        tokio::pin!(connection);
        tokio::select! {
            _ = &mut connection => return,
            _ = async { self.serving.wait().await.0.stopping().await } => {
                connection.as_mut().graceful_shutdown();
            }
        }
        let _ = connection.await;
    }

    async fn respond(
        &self,
        request: Request<Incoming>,
        peer: &Arc<Peer>,
    ) -> Result<Response, Status> {
        let route = find(&request)?;
        // A probe names the broker in any way it likes, and learns nothing but that it is up.
        if !matches!(route, Route::Live | Route::Ready) {
            if !peer.gate.config.requires_tokens {
                site::check_host(request.headers(), &self.hosts)?;
            }
            site::check_origin(request.headers())?;
        }
        let grant = || {
            peer.authenticate_bearer(
                request.headers().get(header::AUTHORIZATION).map(AsRef::as_ref),
            )
        };
        let serving = self.serving.get().ok_or_else(|| Status::unavailable("recovering"));
        Ok(match route {
            Route::Live => "live\n".into_response(),
            Route::Ready => serving.map(|_| "serving\n")?.into_response(),
            Route::File(kind, text) => ([(header::CONTENT_TYPE, kind)], text).into_response(),
            Route::Metrics => {
                let (rights, broker) =
                    (&grant()?.rights, serving.ok().map(|(broker, _)| &**broker));
                let text = metrics::render(broker, &peer.gate, rights).await?;
                ([(header::CONTENT_TYPE, metrics::MEDIA_TYPE)], text).into_response()
            }
            Route::Call => {
                let (grant, (_, api)) = (grant()?, serving?);
                api::call(api, request.map(Body::new), grant, peer).await?
            }
        })
    }
}

fn find(request: &Request<Incoming>) -> Result<Route, Status> {
    let method = if request.method() == Method::HEAD { &Method::GET } else { request.method() };
    let is_asked =
        |(path, route): &&(&str, Route)| *path == request.uri().path() && route.method() == method;
    ROUTES.iter().find(is_asked).map(|(_, route)| *route).ok_or_else(|| {
        let routes = ROUTES.map(|(path, route)| format!("{} {path}", route.method()));
        Status::not_found(format!("there is no such route; these are all:\n{}", routes.join("\n")))
    })
}

fn failure(status: Status) -> Response {
    let code = match status.code() {
        Code::InvalidArgument | Code::OutOfRange => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::FailedPrecondition => StatusCode::CONFLICT,
        Code::Unavailable | Code::ResourceExhausted => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    let challenge =
        (code == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
    (code, challenge, format!("{}\n", status.message())).into_response()
}

#[tokio::test]
async fn while_it_recovers_the_broker_is_live_and_not_ready() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use crate::broker::gate::{Config, Gate};

    let config = Config { requires_tokens: false, memory_bytes: 0, max_calls: 1, stall: PATIENCE };
    let peer = Peer::new(Arc::new(Gate::new(config)), None);
    for (path, code, end) in [
        ("livez", 200, "live\n"),
        ("readyz", 503, "recovering\n"),
        ("metrics", 200, "stowq_ready 0\n"),
    ] {
        let ((mut client, server), mut response) = (tokio::io::duplex(4096), String::new());
        let request = format!("GET /{path} HTTP/1.0\r\nHost: localhost\r\n\r\n");
        client.write_all(request.as_bytes()).await.unwrap();
        Service::new(Vec::new()).serve(server, peer.clone()).await;
        client.read_to_string(&mut response).await.unwrap();
        assert!(
            response[9..].starts_with(&code.to_string()) && response.ends_with(end),
            "{response}"
        );
    }
}
