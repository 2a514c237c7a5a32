//! Each limit, from just below and just above, and all of them together under a flood.

use std::{net::SocketAddr, sync::Arc};

use bytes::Bytes;
use futures_util::future::join_all;
use prost::Message as _;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};
use serde_json::json;
use stowq::proto::*;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    task::JoinSet,
};
use tonic::{Code, Status, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::{
    Broker, Client, Duration, MIB, Read, TcpStream, assert_says, call, fs, http, open, status,
    token, until, with_tokens,
};
use crate::harness::{failure, millis, source};

fn body(bytes: usize) -> Message {
    Message { body: Some(message::Body::Data(Bytes::from(vec![b'x'; bytes]))), fields: Vec::new() }
}

fn push(key: &str, messages: Vec<Message>) -> PushRequest {
    PushRequest { key: key.into(), messages, ..Default::default() }
}

/// A figure of `/proc/PID/status`, such as `VmHWM`, the most that was ever resident.
fn memory(broker: &Broker, figure: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", broker.pid())).unwrap();
    let line = status.lines().find(|line| line.starts_with(figure)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

/// `attempt` must succeed at `limit`, and be refused one past it in words that include `named`.
async fn holds_at<T: std::fmt::Debug>(
    limit: usize,
    named: &str,
    attempt: impl AsyncFn(usize) -> Result<T, Status>,
) {
    let refused = attempt(limit + 1).await;
    assert_says(refused.as_ref().map(drop), named);
    assert_eq!(failure(refused), (Code::InvalidArgument, "LIMIT_EXCEEDED".into()));
    attempt(limit).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn each_default_size_and_count_holds_exactly() {
    let broker = Broker::start();
    let client = broker.client();
    let send = async |request| client.list().push(request).await;
    holds_at(3 * MIB, "--max-message", async |n| send(push("a", vec![body(n)])).await).await;
    holds_at(10_000, "--max-call-items", async |n| send(push("a", vec![body(0); n])).await).await;
    holds_at(1024, "limit is 1024", async |n| send(push(&"k".repeat(n), vec![body(0)])).await)
        .await;
    holds_at(4 * MIB, "--max-publish", async |n| {
        let messages = vec![body(2 * MIB), body(n - 2 * MIB)];
        client.pubsub().publish(PublishRequest { channel: "c".into(), messages }).await
    })
    .await;
    holds_at(64 * MIB, "--max-request", async |n| {
        let mut request = push("a", vec![body(3 * MIB); 21]);
        request.messages.push(body(MIB / 2));
        request.messages[21] = body(MIB / 2 + n - request.encoded_len());
        assert_eq!(request.encoded_len(), n);
        send(request).await
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_subscriber_has_so_many_subscriptions_and_falls_so_far_behind() {
    let broker = Broker::start_with(&["--max-subscriptions", "3", "--max-backlog", "1MiB"]);
    let client = broker.client();
    let subscribe = async |count: usize| {
        let channels = (0..count).map(|n| n.to_string()).collect();
        let request = SubscribeRequest { channels, ..Default::default() };
        client.pubsub().subscribe(request).await.map(tonic::Response::into_inner)
    };
    holds_at(3, "--max-subscriptions", subscribe).await;

    let mut replies = subscribe(1).await.unwrap();
    replies.message().await.unwrap();
    let mut pass = async |bytes| {
        let request = PublishRequest { channel: "0".into(), messages: vec![body(bytes)] };
        client.pubsub().publish(request).await.unwrap();
        replies.message().await.map(drop)
    };
    pass(MIB - 1024).await.unwrap();
    assert_eq!(failure(pass(MIB).await), (Code::ResourceExhausted, "SLOW_SUBSCRIBER".into()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_or_a_call_too_many_is_told_so_and_http_still_answers() {
    let broker = Broker::start_with(&["--max-connections", "2", "--max-calls", "2"]);
    let (first, second, tail) = (broker.client(), broker.client(), json!({"key": "s"}));
    let keys =
        async |client: &Client| call(client, None, "AdminService/ListKeys", &json!({})).await;
    let _held = open(&first, None, "StreamService/Tail", &tail).await.unwrap();
    let held = open(&second, None, "StreamService/Tail", &tail).await.unwrap();
    assert_says(keys(&first).await, "--max-calls");
    let refused = keys(&broker.client()).await;
    assert_says(refused.clone(), "--max-connections");
    assert_eq!(failure(refused), (Code::Unavailable, "OVERLOADED".into()));
    let mut told = String::new();
    redis(broker.address("redis"), &[b"PING"]).await.read_to_string(&mut told).await.unwrap();
    assert!(told.starts_with("-") && told.contains("--max-connections"), "{told}");
    assert!(http(&broker, "GET /metrics", &[], "").1.contains("stowq_connections_refused_total 2"));

    drop((held, second));
    until(async || keys(&broker.client()).await.is_ok()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_connection_that_never_authenticates_is_closed() {
    let broker = with_tokens(&["admin:*"], &["--auth-timeout", "1s"]);
    let (client, root, news) = (broker.client(), token("admin:*"), json!({"channels": ["news"]}));
    let mut known = open(&client, Some(&root), "PubSubService/Subscribe", &news).await.unwrap();
    for mut silent in
        ["grpc", "redis", "http"].map(|name| TcpStream::connect(broker.address(name)).unwrap())
    {
        silent.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        silent.read_to_end(&mut Vec::new()).unwrap();
    }
    let publish = json!({"channel": "news", "messages": [{}]});
    let sent = call(&client, Some(&root), "PubSubService/Publish", &publish).await.unwrap();
    assert!(sent["receivers"] == 1 && known.try_next().await.is_ok());
}

#[tokio::test(flavor = "multi_thread")]
async fn health_checks_need_no_token_and_crowd_out_no_call() {
    let broker = with_tokens(&["admin:*"], &["--max-calls", "1"]);
    let mut health = HealthClient::new(broker.client().0);
    let _watching = health.watch(HealthCheckRequest::default()).await.unwrap();
    health.check(HealthCheckRequest::default()).await.unwrap();
    let root = token("admin:*");
    call(&broker.client(), Some(&root), "AdminService/Status", &json!({})).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_of_tiny_items_is_refused_before_it_is_decoded() {
    let broker = Broker::start();
    let before = memory(&broker, "VmHWM");
    let fields = Message { body: None, fields: vec![Field::default(); 1_000_001] };
    for (item, count, named) in [(Message::default(), 30 * MIB, "items"), (fields, 30, "fields")] {
        // Encoded messages run together make one, so the test never holds them decoded either.
        let request = push("", vec![item]).encode_to_vec().repeat(count);
        let body = [&[0][..], &(request.len() as u32).to_be_bytes(), &request].concat();
        let request = axum::http::Request::post("/stowq.v1.ListService/Push");
        let request = request.body(tonic::body::Body::new(axum::body::Body::from(body))).unwrap();
        let response = tower::ServiceExt::oneshot(broker.client().0, request).await.unwrap();
        assert_says(Err::<(), _>(Status::from_header_map(response.headers()).unwrap()), named);
    }
    assert!(memory(&broker, "VmHWM") - before < 32 * MIB);
}

/// A connection that has begun HTTP/2 and makes no call.
async fn idle(broker: &Broker) -> tokio::net::TcpStream {
    let mut stream = tokio::net::TcpStream::connect(broker.address("grpc")).await.unwrap();
    let _ = stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await;
    stream
}

#[tokio::test(flavor = "multi_thread")]
async fn running_out_of_file_descriptors_refuses_connections_and_harms_nothing_else() {
    let mut broker = Broker::start_with(&["--segment-size", "64KiB"]);
    let (client, pid) = (broker.client(), Pid::from_raw(broker.pid() as i32));
    status(&client).await;
    prlimit(pid, Resource::Nofile, Rlimit { current: Some(400), maximum: Some(400) }).unwrap();
    tokio::time::sleep(Duration::from_secs(1)).await;
    let mut crowd = Vec::new();
    for _ in 0..450 {
        crowd.push(idle(&broker).await);
    }
    until(async || status(&client).await.clients.unwrap().connections_refused > 200).await;

    // Each takes a segment, and together they take more files than were free.
    for _ in 0..200 {
        client.list().push(push("kept", vec![body(60 << 10)])).await.unwrap();
    }
    assert_eq!(http(&broker, "GET /readyz", &[], "").0, 200);
    assert!(!broker.log().contains("Too many open files"), "{}", broker.log());
    broker.stop();
}

/// Sends a Redis command, and reads nothing.
async fn redis(broker: SocketAddr, words: &[&[u8]]) -> tokio::net::TcpStream {
    let mut stream = tokio::net::TcpStream::connect(broker).await.unwrap();
    let mut command = format!("*{}\r\n", words.len()).into_bytes();
    for word in words {
        command.extend([format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"].concat());
    }
    let _ = stream.write_all(&command).await;
    stream
}

/// Makes `count` calls that are never read, ten to a connection.
async fn stall<T>(broker: &Broker, count: usize, call: impl AsyncFn(Client, usize) -> T) -> Vec<T> {
    let endpoint = Channel::from_shared(format!("http://{}", broker.address("grpc"))).unwrap();
    let endpoint = endpoint.initial_stream_window_size(64 << 10);
    let clients: Vec<_> = (0..count / 10).map(|_| Client(endpoint.connect_lazy())).collect();
    join_all((0..count).map(|n| call(clients[n / 10].clone(), n))).await
}

/// A job's whole life, for a client that does nothing wrong.
async fn behave(client: &Client, bytes: usize) {
    client.list().push(push("polite", vec![body(bytes)])).await.unwrap();
    let receive = ReceiveRequest { source: source("polite", ""), ..Default::default() };
    let deliveries = client.delivery().receive(receive).await.unwrap().into_inner().deliveries;
    let ack = AckRequest { receipts: vec![deliveries[0].receipt.clone()] };
    assert!(client.delivery().ack(ack).await.unwrap().get_ref().stale.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flood_stays_within_the_budget_and_a_polite_client_is_served() {
    const BUDGET: usize = 512 * MIB;
    const PRODUCERS: usize = 100;
    /// What docs/operating.md allows beside the budget, for each connection and each open call.
    const FIXED: usize = 32 << 10;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    assert!(maximum.is_none_or(|files| files >= 12_000), "this test needs `ulimit -Hn 12000`");
    let broker = Broker::start_with(&["--max-memory", "512MiB", "--stall-timeout", "1s"]);
    let (polite, largest) = (broker.client(), Arc::new(vec![body(3 * MIB)]));
    let policy = json!({"source": {"key": "flood"}, "policy": {"max_length": 4}});
    call(&polite, None, "DeliveryService/SetPolicy", &policy).await.unwrap();
    let at_rest = memory(&broker, "VmRSS");

    let _subscribers = stall(&broker, 1_000, async |client, n| {
        let request = json!({"channels": [(n % PRODUCERS).to_string()]});
        open(&client, None, "PubSubService/Subscribe", &request).await.unwrap()
    })
    .await;
    let _consumers = stall(&broker, 1_000, async |client, n| {
        let group = json!({"key": "orders", "group": n.to_string()});
        call(&client, None, "StreamService/CreateGroup", &group).await.unwrap();
        open(&client, None, "DeliveryService/Consume", &json!({"source": group})).await.unwrap()
    })
    .await;
    let producers: Vec<_> = (0..PRODUCERS).map(|_| broker.client()).collect();
    join_all(producers.iter().map(status)).await;
    let connections = async || status(&polite).await.clients.unwrap().connections;
    let (mut crowd, port) = (Vec::new(), broker.address("redis"));
    for n in connections().await..10_000 {
        let channel = (n as usize % PRODUCERS).to_string();
        crowd.push(match n {
            ..500 => redis(port, &[b"SUBSCRIBE", channel.as_bytes()]).await,
            500..700 => redis(port, &[b"XREAD", b"BLOCK", b"0", b"STREAMS", b"orders", b"0"]).await,
            700..5_000 => redis(port, &[b"PING"]).await,
            _ => idle(&broker).await,
        });
    }
    until(async || connections().await == 10_000).await;
    let one_more = call(&broker.client(), None, "AdminService/Status", &json!({})).await;
    assert_says(one_more, "10000 connections are open");
    let connected = memory(&broker, "VmRSS");

    // Were nothing bounded, the consumers alone would hold 3 GiB.
    let append =
        AppendRequest { key: "orders".into(), messages: largest.to_vec(), ..Default::default() };
    polite.stream().append(append).await.unwrap();
    let mut flood = JoinSet::new();
    for (n, client) in producers.into_iter().enumerate() {
        let largest = largest.clone();
        flood.spawn(async move {
            for _ in 0..3 {
                let publish = PublishRequest { channel: n.to_string(), messages: largest.to_vec() };
                let push = PushRequest { wait: millis(20), ..push("flood", largest.to_vec()) };
                let (mut pubsub, mut list) = (client.pubsub(), client.list());
                while pubsub.publish(publish.clone()).await.is_err() {
                    tokio::time::sleep(Duration::from_millis(500)).await;
                }
                let _ = list.push(push).await;
            }
        });
    }
    for mut producer in crowd.drain(1_000..1_000 + PRODUCERS) {
        let command =
            [b"*3\r\n$7\r\nPUBLISH\r\n$1\r\n0\r\n$3145728\r\n", &vec![0; 3 * MIB][..], b"\r\n"];
        let command = command.concat();
        flood.spawn(async move {
            // It may be refused, and closed, at any point.
            let _ = producer.write_all(&command).await;
            let _ = producer.read_exact(&mut [0; "+PONG\r\n:".len()]).await;
        });
    }
    let mut served = 0;
    while !flood.is_empty() {
        behave(&polite, if served % 2 == 0 { 100 } else { 100 << 10 }).await;
        served += 1;
        while flood.try_join_next().transpose().unwrap().is_some() {}
        tokio::time::sleep(Duration::from_millis(20)).await;
    }

    let (peak, clients) = (memory(&broker, "VmHWM"), status(&polite).await.clients.unwrap());
    let mib = [at_rest, connected, peak].map(|bytes| bytes / MIB);
    println!("MiB at rest, connected and at the peak: {mib:?}; {served} jobs; {clients:?}");
    assert!(connected - at_rest <= (10_000 + 2_000) * FIXED && peak - connected <= BUDGET);
    assert!(served > 1 && clients.subscribers_dropped > 0 && clients.connections_cut > 0);
}
