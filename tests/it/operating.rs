//! What an operator relies on: access control, limits, HTTP and backup.

mod access;
mod backup;
mod http;
mod limits;
mod tls;

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    process::Output,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use serde_json::Value;
use stowq::proto::{StatusRequest, StatusResponse};
use tonic::{Request, Status};

use crate::{
    grpc::dynamic::{API, Replies},
    harness::{Broker, Client, stowq},
};

const MIB: usize = 1 << 20;

/// A token with these grants, which it spells out.
fn token(grants: &str) -> String {
    format!("secret-token-for-{}", grants.replace(' ', "+"))
}

fn write_tokens(broker: &Broker, grants: &[&str]) -> String {
    let file = broker.scratch().join("tokens");
    let lines = grants.iter().map(|grants| format!("{} {grants}\n", token(grants)));
    fs::write(&file, lines.collect::<String>()).unwrap();
    file.display().to_string()
}

/// A broker that knows a `token` for each of `grants`.
fn with_tokens(grants: &[&str], args: &[&str]) -> Broker {
    let mut broker = Broker::stopped(args);
    let file = write_tokens(&broker, grants);
    broker.args.extend(["--tokens".into(), file]);
    broker.restart();
    broker
}

/// SIGHUP. Returns once the broker has logged `outcome` once more.
async fn reload(broker: &Broker, outcome: &str) {
    let before = broker.log().matches(outcome).count();
    broker.signal(Signal::HUP);
    until(async || broker.log().matches(outcome).count() > before).await;
}

async fn until(mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < Duration::from_secs(60), "it never came to hold");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

async fn status(client: &Client) -> StatusResponse {
    client.admin().status(StatusRequest {}).await.unwrap().into_inner()
}

/// Runs a command, given as words with spaces between, against `broker`.
fn cli(broker: &Broker, words: &str) -> Result<String, String> {
    let mut command = stowq();
    command.env("STOWQ_SERVER", broker.address("grpc").to_string()).current_dir(broker.scratch());
    let Output { status, stdout, stderr } = command.args(words.split(' ')).output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|text| String::from_utf8(text).unwrap());
    if status.success() { Ok(stdout) } else { Err(stderr) }
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T, impl ToString>, expected: &str) {
    let said = result.map_err(|error| error.to_string()).unwrap_err();
    assert!(said.contains(expected), "{said}");
}

/// Begins a call of any kind, such as `ListService/Push`, with one request.
async fn open(
    client: &Client,
    token: Option<&str>,
    name: &str,
    request: &Value,
) -> Result<Replies, Status> {
    let mut request = Request::new(futures_util::stream::iter([request.clone()]));
    if let Some(token) = token {
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    }
    client.send(&name.replace("Service/", "/"), request).await
}

/// The first reply of a call.
async fn call(
    client: &Client,
    token: Option<&str>,
    name: &str,
    request: &Value,
) -> Result<Value, Status> {
    Ok(open(client, token, name, request).await?.try_next().await?.unwrap_or_default())
}

/// Sends `route`, such as `GET /metrics`, and gives the status code and the whole response.
fn http_over(
    mut stream: impl Read + Write,
    route: &str,
    headers: &[&str],
    body: &str,
) -> (u16, String) {
    let mut head = vec!["Connection: close"];
    for usual in ["Host: localhost", "Content-Type: application/json"] {
        head.extend(headers.iter().all(|header| header[..5] != usual[..5]).then_some(usual));
    }
    let (head, length) = ([&head, headers].concat().join("\r\n"), body.len());
    let request = format!("{route} HTTP/1.1\r\n{head}\r\nContent-Length: {length}\r\n\r\n{body}");
    stream.write_all(request.as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    (response[9..12].parse().unwrap(), response)
}

fn http(broker: &Broker, route: &str, headers: &[&str], body: &str) -> (u16, String) {
    http_over(TcpStream::connect(broker.address("http")).unwrap(), route, headers, body)
}

/// Every HTTP route, as the broker lists them when asked for another.
fn routes(broker: &Broker) -> Vec<String> {
    let (_, response) = http(broker, "GET /none", &[], "");
    response.split_once("these are all:\n").unwrap().1.lines().map(String::from).collect()
}
