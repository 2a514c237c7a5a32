//! Bad input gets its code, its reason and a sentence that says what to do, and stores nothing.

use stowq::proto::{PopRequest, ScheduleItem, ScheduleRequest, schedule_item::Due};
use tonic::Status;
use tonic_types::StatusExt;

use super::{dynamic::API, *};

const MANUAL: &str = include_str!("../../../docs/grpc.md");

/// The code must be the one that the manual gives for `reason`.
#[track_caller]
fn assert_refused(status: Status, reason: &str, words: &str) {
    let info = status.get_details_error_info().unwrap_or_else(|| panic!("no reason: {status}"));
    assert_eq!((&*info.domain, &*info.reason), ("stowq", reason), "{status}");
    let code = format!("{:?}", status.code()).to_uppercase();
    let row = format!("| `{reason}` | {code} |").replace('_', "");
    assert!(MANUAL.replace('_', "").contains(&row), "the manual has no {row}");
    let sentence = status.message();
    assert!(sentence.contains(words) && sentence.contains("; "), "{words:?} in {sentence:?}");
}

async fn everything(client: &Client) -> Vec<Value> {
    let mut details = Vec::new();
    for key in each(&client.ok("Admin/ListKeys", json!({})).await["keys"], "/key") {
        details.push(client.ok("Admin/DescribeKey", json!({"key": key})).await);
    }
    details
}

#[tokio::test]
async fn each_kind_of_bad_input_is_named_and_changes_nothing() {
    let (_broker, client) = start();
    for kind in Kind::ALL {
        kind.create(&client).await;
        kind.produce(&client, texts("a b")).await;
    }
    let (list, group, one) = (Kind::List.source(), Kind::Stream.source(), texts("x"));
    client.ok("Delivery/SetPolicy", json!({"source": list, "policy": {"max_length": 2}})).await;
    client.ok("List/Push", json!({"key": "once", "messages": one, "idempotency_key": "k"})).await;
    let held = Kind::Stream.receive(&client, 2).await;
    let (acked, leased) = (&held[0]["receipt"], &held[1]["receipt"]);
    client.ok("Delivery/Ack", json!({"receipts": [acked]})).await;
    let before = everything(&client).await;

    let (long, many) = ("n".repeat(1025), vec![json!({}); 10_001]);
    let huge = json!([{"text": "fits"}, {"text": "x".repeat((3 << 20) + 1)}]);
    let large = json!({"text": "x".repeat(3 << 20)});
    let push = json!({"push": {"key": "new", "messages": one}});
    #[rustfmt::skip]
    let cases = json!({
        "WRONG_TYPE": [
            ["List/Push", {"key": "stream", "messages": one}, "is a stream, not a list"],
            ["List/Pop", {"keys": ["missing", "delay"], "wait": "60s"}, "is a delayed set"],
            ["List/Range", {"key": "stream"}, "not a list"],
            ["Delay/Schedule", {"key": "list", "items": [{"message": {}}]}, "not a delayed set"],
            ["Delay/Cancel", {"key": "list", "ids": ["a"]}, "not a delayed set"],
            ["Delay/PopDue", {"key": "list"}, "not a delayed set"],
            ["Stream/Append", {"key": "list", "messages": one}, "not a stream"],
            ["Stream/Tail", {"key": "list"}, "not a stream"],
            ["Stream/CreateGroup", {"key": "delay", "group": "g"}, "not a stream"],
            ["Delivery/Receive", {"source": {"key": "stream"}}, "name one of its groups"],
            ["Delivery/Consume", {"source": list, "fallbacks": [{"key": "stream"}]}, "groups"],
            ["Batch/Transact", {"operations": [push, {"push": {"key": "delay"}}]}, "operation 1"],
        ],
        "INVALID_ARGUMENT": [
            ["List/Push", {"messages": one}, "no key"],
            ["List/Push", {"key": "new", "messages": one, "end": 7}, "not an end"],
            ["List/Pop", {}, "no key"],
            ["List/Pop", {"keys": ["list"], "wait": "-1s"}, "wait is negative"],
            ["Delay/Schedule", {"key": "new", "items": [{"delay": "5s"}]}, "no message"],
            ["Delay/Schedule", {"key": "new", "items": [{"delay": "-5s"}]}, "delay is negative"],
            ["Delay/Schedule", {"key": "new", "items": [{"delay": "253000000000s"}]}, "year 9999"],
            ["Delay/Range", {"key": "delay", "from": "1969-01-01T00:00:00Z"}, "from 1970"],
            ["Delay/Range", {"key": "delay", "page_token": "?"}, "page token"],
            ["Stream/Append", {"key": "new", "messages": one, "first_id": "1-x"}, "ms-seq"],
            ["Stream/Range", {"key": "stream", "start": "-"}, "ms-seq"],
            ["Stream/Range", {"key": "stream", "page_token": "?"}, "page token"],
            ["Stream/Read", {}, "no key"],
            ["Stream/Read", {"streams": [{"key": "stream", "after": ">"}]}, "ms-seq"],
            ["Stream/Delete", {"key": "stream", "ids": [held[0]["id"], "\n"]}, r#""\n" is not"#],
            ["Stream/Trim", {"key": "stream", "keep": {"force": true}}, "what to keep"],
            ["Stream/CreateGroup", {"key": "new"}, "no group"],
            ["Delivery/Receive", {}, "no source key"],
            ["Delivery/Receive", {"source": list, "lease": "0s"}, "lease cannot be 0"],
            ["Delivery/Ack", {"receipts": [leased, "r?"]}, "not a receipt"],
            ["Delivery/Nack", {"receipts": [leased], "delay": "-1s"}, "negative"],
            ["Delivery/Claim", {"source": list, "ids": ["x"]}, "not an id"],
            ["Delivery/DeleteConsumer", {"source": group}, "no consumer"],
            ["Delivery/SetPolicy", {"source": list, "policy": {"max_pending": 0}}, "cannot be 0"],
            ["Delivery/SetPolicy", {"source": group, "policy": {"max_length": 1}}, "for lists"],
            ["Delivery/Redrive", {"source": list}, "ids or all"],
            ["Delivery/PurgeDead", {"source": list, "ids": ["1"], "all": true}, "ids or all"],
            ["PubSub/Publish", {"messages": one}, "no channel"],
            ["PubSub/UpdateSubscription", {"subscription_id": "?"}, "subscription_id"],
            ["Batch/Transact", {"operations": [push, {}]}, "is empty"],
            ["Batch/Transact", {"operations": [{"push": {"idempotency_key": "k"}}]}, "whole"],
            ["Admin/ListKeys", {"page_token": "?"}, "page token"],
        ],
        "LIMIT_EXCEEDED": [
            ["List/Push", {"key": "new", "messages": huge}, "--max-message"],
            ["List/Push", {"key": "new", "messages": many}, "10000"],
            ["List/Push", {"key": long, "messages": one}, "1024"],
            ["List/Push", {"key": "new", "messages": one, "idempotency_key": long}, "1024"],
            ["List/Push", {"key": "list", "messages": texts("a b c"), "wait": "60s"}, "never"],
            ["Delay/Schedule", {"key": "new", "items": [{"id": long, "message": {}}]}, "1024"],
            ["Stream/Append", {"key": "new", "messages": [{"fields": [{"name": long}]}]}, "1024"],
            ["Stream/CreateGroup", {"key": "new", "group": long}, "1024"],
            ["Delivery/Receive", {"source": list, "consumer": long}, "1024"],
            ["PubSub/Publish", {"channel": "c", "messages": [large, large]}, "4.0 MiB"],
            ["PubSub/Subscribe", {"patterns": [long]}, "1024"],
            ["Batch/Transact", {"operations": [push, {"push": {"messages": many[1..]}}]}, "10000"],
            ["Batch/Pipeline", {"operations": many}, "10000"],
        ],
        "KEY_NOT_FOUND": [["Admin/DescribeKey", {"key": "missing"}, "no key"]],
        "GROUP_NOT_FOUND": [
            ["Delivery/Receive", {"source": {"key": "new", "group": "g"}, "wait": "60s"}, "create"],
            ["Delivery/Consume", {"source": {"key": "stream", "group": "g"}}, "create"],
            ["Stream/Seek", {"key": "stream", "group": "g"}, "create"],
        ],
        "GROUP_EXISTS": [["Stream/CreateGroup", group, "already has"]],
        "NOT_SCHEDULED": [["Delay/Schedule", {"key": "delay", "items": [{"id": "o1"}]}, "o1"]],
        "ID_TOO_SMALL": [["Stream/Append", {"key": "stream", "messages": one, "first_id": "5"}, "above"]],
        "STALE_RECEIPT": [
            ["Batch/Transact", {"operations": [push, {"ack": {"receipts": [leased, acked]}}]}, "stale"],
        ],
        "LIST_FULL": [["List/Push", {"key": "list", "messages": one, "wait": "0.01s"}, "full at 2"]],
        "IDEMPOTENCY_MISMATCH": [
            ["List/Push", {"key": "once", "messages": texts("y"), "idempotency_key": "k"}, "another"],
        ],
        "SUBSCRIPTION_NOT_FOUND": [["PubSub/UpdateSubscription", {"subscription_id": "1"}, "ended"]],
    });
    for (reason, cases) in cases.as_object().unwrap() {
        for case in cases.as_array().unwrap() {
            let (method, words) = (case[0].as_str().unwrap(), case[2].as_str().unwrap());
            println!("{method} must say {words:?}");
            assert_refused(client.call(method, case[1].clone()).await.unwrap_err(), reason, words);
        }
    }

    // JSON cannot spell these.
    let never = prost_types::Timestamp { seconds: i64::MAX, nanos: 0 };
    let items = vec![ScheduleItem { due: Some(Due::DeliverAt(never)), ..Default::default() }];
    let schedule = ScheduleRequest { key: "new".into(), items, ..Default::default() };
    assert_refused(
        client.delay().schedule(schedule).await.unwrap_err(),
        "INVALID_ARGUMENT",
        "9999",
    );
    let wait = Some(prost_types::Duration { seconds: i64::MAX, nanos: i32::MAX });
    let pop = PopRequest { keys: vec!["list".into()], wait, ..Default::default() };
    assert_refused(client.list().pop(pop).await.unwrap_err(), "INVALID_ARGUMENT", "impossibly");
    assert_eq!(everything(&client).await, before);
}

#[tokio::test]
async fn odd_but_valid_input_gets_a_plain_answer() {
    let (_broker, client) = start();
    for kind in Kind::ALL {
        kind.produce(&client, Vec::new()).await;
        assert_eq!(everything(&client).await.len(), kind as usize, "writing nothing made a key");
        kind.produce(&client, texts("a b")).await;
    }
    let (early, late, last) = ("1999-01-01T00:00:00Z", "2999-01-01T00:00:00Z", u64::MAX);
    for (method, request, field) in [
        ("List/Range", json!({"key": "list", "offset": last, "max": u32::MAX}), "/messages"),
        ("Delay/Range", json!({"key": "delay", "from": late, "to": early}), "/items"),
        (
            "Stream/Range",
            json!({"key": "stream", "start": last.to_string(), "end": "0"}),
            "/entries",
        ),
        ("Delivery/Pending", json!({"source": {"key": "missing"}}), "/messages"),
        ("Delivery/ListDead", json!({"source": {"key": "missing"}}), "/letters"),
        ("Delivery/Ack", json!({}), "/stale"),
        ("Batch/Transact", json!({}), "/results"),
    ] {
        assert_eq!(client.ok(method, request).await.pointer(field), Some(&json!([])), "{method}");
    }
    let keep = json!({"max_age": "253000000000s", "max_length": last, "max_bytes": last});
    let retention = json!({"key": "stream", "retention": keep});
    assert_eq!(client.ok("Stream/SetRetention", retention).await["removed"], 0);
}

#[tokio::test]
async fn flags_move_the_limits() {
    let broker = Broker::start_with(&["--max-message=4MiB", "--max-request=5MiB"]);
    let (client, message) = (broker.client(), json!({"text": "x".repeat(4 << 20)}));
    let push = |count| client.call("List/Push", Kind::List.write(vec![message.clone(); count]).1);
    assert_refused(push(2).await.unwrap_err(), "LIMIT_EXCEEDED", "--max-request");
    assert_eq!(push(1).await.unwrap()["length"], 1);
}

#[test]
fn the_manual_has_every_call_and_every_reason() {
    let services = API.services().filter(|service| service.name() != "ImportService");
    for method in services.flat_map(|service| service.methods().collect::<Vec<_>>()) {
        assert!(MANUAL.contains(&format!("`{}`", method.name())), "{}", method.full_name());
    }
    let arms = include_str!("../../../src/model/error.rs").lines();
    let reasons: Vec<_> =
        arms.filter_map(|arm| arm.split_once("=> \"")?.1.split('"').next()).collect();
    assert!(reasons.contains(&"WRONG_TYPE"));
    // These end a `Consume` with OK, or reach only Redis clients.
    for reason in reasons.iter().filter(|it| !["CONSUMER_DELETED", "OUT_OF_RANGE"].contains(it)) {
        assert!(MANUAL.contains(&format!("| `{reason}` |")), "{reason}");
    }
}
