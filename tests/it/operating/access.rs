//! Tokens and rights. The walks take their lists from the API's descriptors and from the broker, so
//! a new call, operation or route fails them until it is given a line here.

mod redis;

use std::{collections::BTreeSet, os::unix::fs::PermissionsExt};

use serde_json::json;
use tonic::Code;

use super::*;
use crate::harness::failure;

const RIGHTS: [&str; 4] = ["read", "produce", "consume", "admin"];
const ROOT: &str = "admin:*";
const ELSEWHERE: &str = "admin:other.*";

/// What a call needs. The names of all the test's keys and channels begin with `my.`.
#[derive(Clone, Copy)]
enum Needs {
    /// One of these rights over `my.*`.
    OneOf(&'static [&'static str]),
    /// The same, but others are shown nothing rather than refused.
    ToList(&'static [&'static str]),
    /// This right over `*`.
    Everywhere(&'static str),
}

const READ: Needs = Needs::OneOf(&["read"]);
const PRODUCE: Needs = Needs::OneOf(&["produce"]);
const CONSUME: Needs = Needs::OneOf(&["consume"]);
const ADMIN: Needs = Needs::OneOf(&["admin"]);
const LISTEN: &[&str] = &["read", "consume"];

impl Needs {
    fn is_met_by(self, grants: &str) -> bool {
        let (right, pattern) = grants.split_once(':').unwrap();
        match self {
            Self::OneOf(rights) | Self::ToList(rights) => {
                pattern != "other.*" && (right == "admin" || rights.contains(&right))
            }
            Self::Everywhere(needed) => pattern == "*" && [needed, "admin"].contains(&right),
        }
    }
}

fn all_grants() -> Vec<String> {
    let grants = RIGHTS.iter().flat_map(|right| [format!("{right}:my.*"), format!("{right}:*")]);
    grants.chain([ELSEWHERE.into()]).collect()
}

/// A broker with `all_grants`, and what the calls that take a handle need.
struct Scene {
    broker: Broker,
    client: Client,
    receipt: Value,
    subscription: Value,
    _subscriber: Replies,
}

impl Scene {
    async fn new() -> Self {
        let broker = with_tokens(&all_grants().iter().map(String::as_str).collect::<Vec<_>>(), &[]);
        let (client, root) = (broker.client(), token(ROOT));
        let root = Some(root.as_str());
        let push = json!({"key": "my.held", "messages": [{}, {}]});
        call(&client, root, "ListService/Push", &push).await.unwrap();
        let receive = json!({"source": {"key": "my.held"}, "lease": "3600s"});
        let received = call(&client, root, "DeliveryService/Receive", &receive).await.unwrap();
        let subscribe = json!({"channels": ["my.news"]});
        let mut subscriber =
            open(&client, root, "PubSubService/Subscribe", &subscribe).await.unwrap();
        let confirmed = subscriber.next().await;
        let (receipt, subscription) =
            (received["deliveries"][0]["receipt"].clone(), confirmed["subscription_id"].clone());
        Self { broker, client, receipt, subscription, _subscriber: subscriber }
    }

    /// The calls that are also operations.
    fn writes(&self) -> Vec<(&'static str, Needs, Value)> {
        let receipts = json!({"receipts": [self.receipt]});
        let item = json!({"delay": "1s", "message": {}});
        vec![
            ("ListService/Push", PRODUCE, json!({"key": "my.list", "messages": [{}]})),
            ("StreamService/Append", PRODUCE, json!({"key": "my.stream", "messages": [{}]})),
            ("DelayService/Schedule", PRODUCE, json!({"key": "my.later", "items": [item]})),
            ("DelayService/Cancel", PRODUCE, json!({"key": "my.later", "ids": ["a"]})),
            ("PubSubService/Publish", PRODUCE, json!({"channel": "my.news", "messages": [{}]})),
            (
                "DeliveryService/Extend",
                CONSUME,
                json!({"receipts": [self.receipt], "lease": "99s"}),
            ),
            ("DeliveryService/Nack", CONSUME, receipts.clone()),
            ("DeliveryService/Ack", CONSUME, receipts),
        ]
    }

    #[rustfmt::skip]
    fn calls(&self) -> Vec<(&'static str, Needs, Value)> {
        let (list, later, stream) = ("my.list", "my.later", "my.stream");
        let (source, group) = (json!({"key": list}), json!({"key": stream, "group": "g"}));
        let batch = json!({"operations": [{"push": {"key": list, "messages": [{}]}}]});
        let draft = "bXkuZHJhZnQ=";
        let others = [
            ("AdminService/ListKeys", Needs::ToList(&["read"]), json!({})),
            ("AdminService/DescribeKey", READ, json!({"key": list})),
            ("AdminService/DeleteKey", ADMIN, json!({"key": "my.gone"})),
            ("AdminService/Status", Needs::Everywhere("read"), json!({})),
            ("AdminService/Backup", Needs::Everywhere("admin"), json!({})),
            ("BatchService/Transact", PRODUCE, batch.clone()),
            ("BatchService/Pipeline", PRODUCE, batch),
            ("DelayService/Range", READ, json!({"key": later})),
            ("DelayService/PopDue", CONSUME, json!({"key": later})),
            ("DeliveryService/Receive", CONSUME, json!({"source": source})),
            ("DeliveryService/Consume", CONSUME, json!({"source": source})),
            ("DeliveryService/Pending", READ, json!({"source": source})),
            ("DeliveryService/Claim", CONSUME, json!({"source": source, "consumer": "c", "min_idle": "9s"})),
            ("DeliveryService/DeleteConsumer", CONSUME, json!({"source": source, "consumer": "c"})),
            ("DeliveryService/SetPolicy", ADMIN, json!({"source": source, "policy": {"lease": "9s"}})),
            ("DeliveryService/ListDead", READ, json!({"source": source})),
            ("DeliveryService/Redrive", ADMIN, json!({"source": source, "all": true})),
            ("DeliveryService/PurgeDead", ADMIN, json!({"source": source, "all": true})),
            ("ImportService/Stage", ADMIN, json!({"key": draft, "begin": {"list": {"in_end": "END_LEFT"}}})),
            ("ImportService/Export", ADMIN, json!({"key": draft})),
            ("ImportService/Finish", ADMIN, json!({"key": draft})),
            ("ListService/Pop", CONSUME, json!({"keys": [list]})),
            ("ListService/Range", READ, json!({"key": list})),
            ("PubSubService/Subscribe", Needs::OneOf(LISTEN), json!({"channels": ["my.news"]})),
            ("PubSubService/UpdateSubscription", Needs::OneOf(LISTEN), json!({"subscription_id": self.subscription, "add_channels": ["my.news"]})),
            ("PubSubService/ListChannels", Needs::ToList(LISTEN), json!({})),
            ("StreamService/Range", READ, json!({"key": stream})),
            ("StreamService/Read", READ, json!({"streams": [{"key": stream}]})),
            ("StreamService/Tail", READ, json!({"key": stream})),
            ("StreamService/Delete", CONSUME, json!({"key": stream, "ids": ["1-1"]})),
            ("StreamService/Trim", CONSUME, json!({"key": stream, "min_id": "1-1"})),
            ("StreamService/SetRetention", ADMIN, json!({"key": stream, "retention": {"max_length": 9}})),
            ("StreamService/CreateGroup", CONSUME, group.clone()),
            ("StreamService/Seek", ADMIN, json!({"key": stream, "group": "g", "after": "0"})),
            ("StreamService/DeleteGroup", ADMIN, group),
        ];
        self.writes().into_iter().chain(others).collect()
    }

    async fn walk(&self, name: &str, needs: Needs, request: &Value) {
        for token in [None, Some("a-token-that-nobody-has")] {
            let refused = failure(call(&self.client, token, name, request).await);
            assert_eq!(refused, (Code::Unauthenticated, "UNAUTHENTICATED".into()), "{name}");
        }
        for grants in all_grants() {
            let reply = call(&self.client, Some(&token(&grants)), name, request).await;
            let code = reply.as_ref().map_or_else(Status::code, |_| Code::Ok);
            let reply = reply.map_or_else(|status| status.to_string(), |reply| reply.to_string());
            let is_denied = code == Code::PermissionDenied || reply.contains("PERMISSION_DENIED");
            let is_served = match needs {
                Needs::ToList(_) => reply.contains("my."),
                _ => !is_denied,
            };
            assert_ne!(code, Code::InvalidArgument, "{name}: {reply}");
            assert_eq!(
                is_served,
                needs.is_met_by(&grants),
                "{name} {request} by {grants}: {reply}"
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_call_needs_its_right() {
    let scene = Scene::new().await;
    let methods = API.services().flat_map(|service| {
        let names = service.methods().map(|method| format!("{}/{}", service.name(), method.name()));
        names.collect::<Vec<_>>()
    });
    let walked = scene.calls().into_iter().map(|(name, ..)| name.to_owned());
    assert_eq!(walked.collect::<BTreeSet<_>>(), methods.collect());
    for (name, needs, request) in scene.calls() {
        scene.walk(name, needs, &request).await;
    }
    assert!(!scene.broker.log().contains("secret-token"));
}

#[tokio::test(flavor = "multi_thread")]
async fn every_operation_of_a_batch_needs_its_right() {
    let (scene, mut walked) = (Scene::new().await, BTreeSet::new());
    for (name, needs, request) in scene.writes() {
        let field = name.split_once('/').unwrap().1.to_lowercase();
        for batch in ["BatchService/Transact", "BatchService/Pipeline"] {
            scene.walk(batch, needs, &json!({"operations": [{&field: request}]})).await;
        }
        walked.insert(field);
    }
    let operation = API.get_message_by_name("stowq.v1.Operation").unwrap();
    assert_eq!(walked, operation.fields().map(|field| field.name().to_owned()).collect());
}

#[tokio::test(flavor = "multi_thread")]
async fn every_http_route_needs_its_right() {
    let open = ["/", "/console.css", "/console.js", "/key.js", "/parts.js", "/livez", "/readyz"];
    let scene = Scene::new().await;
    for route in routes(&scene.broker) {
        let path = route.split_once(' ').unwrap().1;
        if open.contains(&path) {
            assert_eq!(http(&scene.broker, &route, &[], "").0, 200, "{route}");
            continue;
        }
        let name = if path == "/metrics" { "AdminService/Status" } else { &path["/api/".len()..] };
        let found = scene.calls().into_iter().find(|(known, ..)| *known == name);
        let (_, needs, request) = found.unwrap_or_else(|| panic!("what does {route} need?"));
        let send = |header: &str| http(&scene.broker, &route, &[header], &request.to_string());
        for header in ["Accept: */*", "Authorization: Bearer a-token-that-nobody-has"] {
            assert_eq!(send(header).0, 401, "{route}");
        }
        for grants in all_grants() {
            let (code, response) = send(&format!("Authorization: Bearer {}", token(&grants)));
            let is_served = match needs {
                Needs::ToList(_) => response.contains("my."),
                _ => code != 403,
            };
            assert!([200, 403, 404].contains(&code), "{route}: {response}");
            assert_eq!(is_served, needs.is_met_by(&grants), "{route} by {grants}: {response}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn one_key_out_of_reach_refuses_the_whole_call_and_a_pattern_shows_no_more() {
    let (scene, mine) = (Scene::new().await, token("admin:my.*"));
    let (client, mine, root) = (&scene.client, Some(mine.as_str()), token(ROOT));
    let pushes = ["my.new", "other.new"].map(|key| json!({"push": {"key": key, "messages": [{}]}}));
    let (held, other) = (json!({"key": "my.held"}), json!({"key": "other.new"}));
    for (name, request) in [
        ("BatchService/Transact", json!({"operations": pushes})),
        ("ListService/Pop", json!({"keys": ["my.held", "other.new"]})),
        ("DeliveryService/Receive", json!({"source": held, "fallbacks": [other]})),
        ("DeliveryService/Consume", json!({"source": held, "fallbacks": [other]})),
    ] {
        assert_eq!(failure(call(client, mine, name, &request).await).0, Code::PermissionDenied);
    }
    let keys = call(client, Some(&root), "AdminService/ListKeys", &json!({})).await.unwrap();
    assert_eq!(keys["keys"], json!([{"key": "my.held", "type": "KEY_TYPE_LIST", "length": 1}]));

    let everything = json!({"patterns": ["*"]});
    let mut heard = open(client, mine, "PubSubService/Subscribe", &everything).await.unwrap();
    heard.next().await;
    for channel in ["other.news", "my.news"] {
        let publish = json!({"channel": channel, "messages": [{}]});
        call(client, Some(&root), "PubSubService/Publish", &publish).await.unwrap();
    }
    let heard = heard.next().await;
    assert_eq!(heard["messages"][0]["channel"], "my.news");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reload_ends_what_a_removed_token_began_and_a_bad_file_changes_nothing() {
    let broker = with_tokens(&[ROOT, "admin:my.*"], &[]);
    let (client, root, old, new) =
        (broker.client(), token(ROOT), token("admin:my.*"), token("read:*"));
    let subscribe = ("PubSubService/Subscribe", json!({"channels": ["my.news"]}));
    let mut kept = open(&client, Some(&root), subscribe.0, &subscribe.1).await.unwrap();
    let mut doomed = Vec::new();
    for (name, request) in [
        subscribe,
        ("StreamService/Tail", json!({"key": "my.stream"})),
        ("DeliveryService/Consume", json!({"source": {"key": "my.list"}})),
    ] {
        doomed.push(open(&client, Some(&old), name, &request).await.unwrap());
    }
    let mut pipeline = Request::new(futures_util::stream::pending());
    pipeline.metadata_mut().insert("authorization", format!("Bearer {old}").parse().unwrap());
    let mut pipeline = client.batch().pipeline(pipeline).await.unwrap().into_inner();
    let (popper, pop) = (client.clone(), json!({"keys": ["my.list"], "wait": "60s"}));
    let popper = tokio::spawn(async move {
        call(&popper, Some(&token("admin:my.*")), "ListService/Pop", &pop).await
    });
    let keys = async |token| call(&client, Some(token), "AdminService/ListKeys", &json!({})).await;

    fs::write(broker.scratch().join("tokens"), format!("{new} read:*\n{root} all:*")).unwrap();
    reload(&broker, "tokens: line 2").await;
    assert!(keys(&old).await.is_ok() && keys(&new).await.is_err());

    write_tokens(&broker, &[ROOT, "read:*"]);
    reload(&broker, "reloaded").await;
    assert!(keys(&old).await.is_err() && keys(&new).await.is_ok());
    let push = json!({"key": "my.list", "messages": [{}]});
    call(&client, Some(&root), "ListService/Push", &push).await.unwrap();
    for mut replies in doomed {
        assert_eq!(failure(replies.end().await).0, Code::Unauthenticated);
    }
    assert_eq!(failure(pipeline.message().await).0, Code::Unauthenticated);
    assert_eq!(failure(popper.await.unwrap()).0, Code::Unauthenticated);
    assert_eq!(keys(&new).await.unwrap()["keys"][0]["length"], 1, "nobody took it");

    let publish = json!({"channel": "my.news", "messages": [{}]});
    let sent = call(&client, Some(&root), "PubSubService/Publish", &publish).await.unwrap();
    assert!(sent["receivers"] == 1 && kept.try_next().await.is_ok());
    assert!(!broker.log().contains("secret-token"));
}

#[test]
fn a_listener_beyond_loopback_needs_both_tls_and_tokens() {
    for listener in ["--listen", "--redis-listen", "--http-listen"] {
        for (args, missing) in [
            (&[][..], "give --tokens, --tls-cert and --tls-key, or --insecure"),
            (&["--tokens", "t"], "give --tls-cert and --tls-key, or"),
            (&["--tls-cert", "c", "--tls-key", "k"], "give --tokens, or"),
        ] {
            let mut broker = Broker::stopped(&[&[listener, "0.0.0.0:0"], args].concat());
            assert_says(broker.try_restart(), missing);
            assert!(!broker.data_dir.exists());
        }
    }
}

#[test]
fn the_data_is_private_even_after_a_careless_copy() {
    let mut broker = Broker::start();
    broker.stop();
    let dirs = ["log", "index"].map(|name| broker.data_dir.join(name));
    let mode = |path: &std::path::Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!([&broker.data_dir, &dirs[0], &dirs[1]].map(|dir| mode(dir)), [0o700; 3]);
    for dir in &dirs {
        fs::set_permissions(dir, fs::Permissions::from_mode(0o755)).unwrap();
    }
    broker.restart();
    assert_eq!(dirs.map(|dir| mode(&dir)), [0o700; 2]);
}
