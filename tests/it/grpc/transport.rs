//! What gRPC itself must do: reflection, health, deadlines, flow control and a clean stop.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use stowq::proto::{Operation, PipelineRequest, PushRequest, operation};
use tokio::time::sleep;
use tonic::{Code, Request};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::{dynamic::API, *};
use crate::harness::{failure, messages};

fn with_deadline(request: Value, ms: u64) -> Request<stream::Iter<std::array::IntoIter<Value, 1>>> {
    let mut request = Request::new(stream::iter([request]));
    request.set_timeout(Duration::from_millis(ms));
    request
}

#[tokio::test]
async fn both_versions_of_reflection_and_health_know_every_service() {
    let (_broker, client) = start();
    macro_rules! reflected {
        ($version:ident) => {{
            use tonic_reflection::pb::$version::{
                ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
                server_reflection_request::MessageRequest,
                server_reflection_response::MessageResponse,
            };
            let message_request = Some(MessageRequest::ListServices(String::new()));
            let request =
                stream::iter([ServerReflectionRequest { message_request, host: "".into() }]);
            let mut client = ServerReflectionClient::new(client.0.clone());
            let mut replies = client.server_reflection_info(request).await.unwrap().into_inner();
            match replies.message().await.unwrap().unwrap().message_response {
                Some(MessageResponse::ListServicesResponse(list)) => {
                    Vec::from_iter(list.service.into_iter().map(|service| service.name))
                }
                other => panic!("{other:?}"),
            }
        }};
    }
    let listed = [reflected!(v1), reflected!(v1alpha)];
    for service in API.services().map(|service| service.full_name().to_owned()) {
        assert!(listed.iter().all(|names| names.contains(&service)), "{service}");
        let health =
            HealthClient::new(client.0.clone()).check(HealthCheckRequest { service }).await;
        assert_eq!(health.unwrap().get_ref().status(), ServingStatus::Serving);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_ends_every_stream_and_wait_and_keeps_the_leases() {
    let (mut broker, client) = start();
    Kind::List.produce(&client, texts("a")).await;
    let pop = json!({"keys": ["missing"], "wait": "600s"});
    let pop = tokio::spawn({
        let client = client.clone();
        async move { client.call("List/Pop", pop).await }
    });
    let (mut consume, _) =
        client.open("Delivery/Consume", json!({"source": {"key": "list"}})).await;
    let held = receipts(&consume.next().await["deliveries"]);
    let open = Request::new(stream::iter([json!({})]).chain(stream::pending()));
    let streams = [
        consume,
        client.open("Stream/Tail", json!({"key": "stream"})).await.0,
        client.open("PubSub/Subscribe", json!({"channels": ["news"]})).await.0,
        client.send("Batch/Pipeline", open).await.unwrap(),
    ];
    let watch = HealthClient::new(client.0.clone()).watch(HealthCheckRequest::default()).await;
    let mut watch = watch.unwrap().into_inner();
    assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::Serving);

    broker.signal(rustix::process::Signal::TERM);
    assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    drop(watch);
    let stopping = (Code::Unavailable, "SHUTTING_DOWN".to_owned());
    for mut stream in streams {
        assert_eq!(failure(stream.end().await), stopping);
    }
    assert_eq!(failure(pop.await.unwrap()), stopping);
    assert!(broker.wait().success());
    broker.restart();
    assert_eq!(broker.client().ok("Delivery/Ack", held).await["stale"], json!([]));
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_does_not_wait_for_a_client_that_has_stopped_reading() {
    let (mut broker, client) = start();
    Kind::Stream.produce(&client, vec![json!({"text": "x".repeat(1 << 20)}); 12]).await;
    let _unread = client.open("Stream/Tail", json!({"key": "stream"})).await;
    sleep(Duration::from_millis(100)).await;
    broker.stop();
}

#[tokio::test]
async fn a_wait_ends_as_an_empty_success_and_before_the_deadline() {
    let (_broker, client) = start();
    let empty = async |method: &str, mut request: Value, field: &str| {
        request["wait"] = "0.01s".into();
        let by_wait = client.ok(method, request.clone()).await;
        request["wait"] = "600s".into();
        // Under load, the margin that the broker leaves may be spent before the reply is read.
        for deadline_ms in [500, 5_000, 5_000] {
            if let Ok(mut replies) =
                client.send(method, with_deadline(request.clone(), deadline_ms)).await
            {
                assert_eq!(
                    each(&json!([by_wait, replies.next().await]), field),
                    [json!([]), json!([])]
                );
                return;
            }
        }
        panic!("{method} ran into its deadline");
    };
    tokio::join!(
        empty("List/Pop", json!({"keys": ["k"]}), "/messages"),
        empty("Delay/PopDue", json!({"key": "k"}), "/items"),
        empty("Stream/Read", json!({"streams": [{"key": "k"}]}), "/streams/0/entries"),
        empty("Delivery/Receive", json!({"source": {"key": "k"}}), "/deliveries"),
    );
}

#[tokio::test]
async fn dropping_a_consume_lets_its_leases_run_out() {
    let (_broker, client) = start();
    Kind::List.produce(&client, texts("a")).await;
    let request = json!({"source": {"key": "list"}, "lease": "0.05s"});
    let (mut consume, _) = client.open("Delivery/Consume", request).await;
    consume.next().await;
    let receive =
        |wait| client.ok("Delivery/Receive", json!({"source": {"key": "list"}, "wait": wait}));
    assert_eq!(receive("0.2s").await["deliveries"], json!([]), "the open stream keeps it alive");
    drop(consume);
    assert_eq!(each(&receive("30s").await["deliveries"], "/attempt"), [2]);
}

/// With h2's usual window, many small frames that wait to be read close the whole connection.
#[tokio::test]
async fn thousands_of_small_requests_sent_ahead_of_their_replies_all_arrive() {
    let (_broker, client) = start();
    let push = PushRequest { key: "list".into(), messages: messages(["x"]), ..Default::default() };
    let operations = vec![Operation { request: Some(operation::Request::Push(push)) }];
    // Yielding gives each request a frame of its own.
    let requests =
        stream::repeat(PipelineRequest { operations }).take(5_000).then(async |request| {
            tokio::task::yield_now().await;
            request
        });
    let replies = client.batch().pipeline(requests).await.unwrap().into_inner();
    assert_eq!(replies.map(Result::unwrap).count().await, 5_000);
    assert_eq!(Kind::List.counts(&client).await, [5_000, 0, 0, 0]);
}

/// Opens HTTP/2 by hand, says nothing more, and returns the first frame of the type `wanted`.
fn first_frame(broker: &Broker, wanted: u8) -> Vec<u8> {
    let mut socket = TcpStream::connect(broker.address("grpc")).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").unwrap();
    loop {
        let mut header = [0; 9];
        socket.read_exact(&mut header).unwrap();
        let mut payload =
            vec![0; u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize];
        socket.read_exact(&mut payload).unwrap();
        if header[3] == wanted {
            return payload;
        }
    }
}

#[test]
fn a_connection_has_a_huge_window_and_bounds_on_its_calls_and_their_windows() {
    const SETTINGS: u8 = 4;
    const WINDOW_UPDATE: u8 = 8;
    let broker = Broker::start();
    let number = |bytes: &[u8]| u32::from_be_bytes(bytes.try_into().unwrap());
    let settings = first_frame(&broker, SETTINGS);
    let setting = |id| settings.chunks(6).find(|pair| pair[1] == id).map(|pair| number(&pair[2..]));
    assert_eq!([setting(3), setting(4)], [Some(1024), Some(1 << 20)]);
    assert!(number(&first_frame(&broker, WINDOW_UPDATE)) > 1 << 29);
}

#[test]
#[ignore = "takes 30 s; .ci/run runs it"]
fn a_silent_connection_is_pinged() {
    const PING: u8 = 6;
    assert_eq!(first_frame(&Broker::start(), PING).len(), 8);
}
