//! What each call makes of its fields.

use std::{fs, os::unix::fs::FileExt};

use futures_util::stream;
use tonic::{Code, Request};

use super::*;
use crate::harness::failure;

/// Every item of a listing, fetched two at a time.
async fn pages(client: &Client, method: &str, mut request: Value, field: &str) -> Value {
    let mut items = Vec::new();
    request["max"] = 2.into();
    while request["page_token"] != "" {
        let mut reply = client.ok(method, request.clone()).await;
        let page = reply[field].as_array_mut().unwrap();
        assert!(page.len() <= 2);
        items.append(page);
        request["page_token"] = reply["next_page_token"].take();
    }
    items.into()
}

#[tokio::test]
async fn a_message_keeps_its_bytes_and_its_fields_and_is_text_only_if_asked_and_able() {
    let (_broker, client) = start();
    let fields = json!([{"name": "k", "text": "é"}, {"name": "k", "data": "/w=="}]);
    let sent = vec![json!({"data": "Yg==", "fields": fields}), json!({"data": "/w=="}), json!({})];
    for kind in Kind::ALL {
        let source = kind.create(&client).await;
        kind.produce(&client, sent.clone()).await;
        let as_text = kind.receive(&client, 9).await;
        let expected = json!([
            {"text": "b", "fields": fields}, {"data": "/w==", "fields": []}, {"text": "", "fields": []},
        ]);
        assert_eq!(Value::from(each(&as_text, "/message")), expected);
        let as_data = client.ok("Delivery/Claim", json!({"source": source})).await;
        let first = &as_data["deliveries"][0];
        assert_eq!([&first["id"], &first["attempt"]], [&as_text[0]["id"], &json!(2)]);
        assert_eq!(first["message"]["data"], "Yg==");
        assert_eq!(each(&first["message"]["fields"], "/data"), ["w6k=", "/w=="]);
    }
}

#[tokio::test]
async fn a_list_is_used_at_either_end_and_a_full_one_makes_a_push_wait() {
    let (_broker, client) = start();
    client
        .ok("Delivery/SetPolicy", json!({"source": {"key": "list"}, "policy": {"max_length": 3}}))
        .await;
    Kind::List.produce(&client, texts("b c")).await;
    client
        .ok("List/Push", json!({"key": "list", "messages": texts("a"), "end": "END_RIGHT"}))
        .await;
    let range = json!({"key": "list", "offset": 1, "from": "END_LEFT", "as_text": true});
    let range = client.ok("List/Range", range).await;
    assert_eq!(
        (each(&range["messages"], "/text"), &range["length"]),
        (vec![json!("b"), json!("a")], &json!(3))
    );

    let (pushed, popped) = tokio::join!(
        client.ok("List/Push", json!({"key": "list", "messages": texts("d"), "wait": "30s"})),
        client.ok("List/Pop", json!({"keys": ["missing", "list"], "as_text": true})),
    );
    assert_eq!([&pushed["length"], &popped["key"]], [&json!(3), &json!("list")]);
    assert_eq!(each(&popped["messages"], "/text"), ["a"]);
    let newest = json!({"keys": ["list"], "max": 2, "end": "END_LEFT", "as_text": true});
    assert_eq!(each(&client.ok("List/Pop", newest).await["messages"], "/text"), ["d", "c"]);
}

#[tokio::test]
async fn delayed_messages_are_listed_by_time_cancelled_and_popped_when_due() {
    let (_broker, client) = start();
    let items = json!([
        {"id": "far", "deliver_at": "9999-01-01T00:00:00.000000001Z", "message": {"text": "far"}},
        {"id": "hour", "delay": "3600s", "message": {"text": "hour"}},
        {"id": "soon", "delay": "0.05s", "message": {"text": "soon"}},
    ]);
    client.ok("Delay/Schedule", json!({"key": "delay", "items": items})).await;
    let all =
        pages(&client, "Delay/Range", json!({"key": "delay", "as_text": true}), "items").await;
    assert_eq!(bodies(&all), ["soon", "hour", "far"]);
    assert_eq!(all[2]["deliver_at"], "9999-01-01T00:00:00.001Z", "rounded up, so never early");
    let bounded = json!({"key": "delay", "from": all[1]["deliver_at"], "to": all[1]["deliver_at"]});
    assert_eq!(each(&client.ok("Delay/Range", bounded).await["items"], "/id"), ["hour"]);

    let due = client.ok("Delay/PopDue", json!({"key": "delay", "max": 9, "wait": "30s"})).await;
    assert_eq!(each(&due["items"], "/id"), ["soon"]);
    let cancelled =
        client.ok("Delay/Cancel", json!({"key": "delay", "ids": ["soon", "far"]})).await;
    assert_eq!(cancelled["cancelled"], json!([{"id": "far", "state": "MESSAGE_STATE_SCHEDULED"}]));
}

#[tokio::test]
async fn a_stream_is_read_by_range_by_cursor_and_by_tail() {
    let (_broker, client) = start();
    let append = json!({"key": "stream", "messages": texts("a b c d e"), "first_id": "7-1"});
    assert_eq!(client.ok("Stream/Append", append).await["ids"][4], "7-5");
    let range =
        json!({"key": "stream", "start": "7-2", "end": "7", "reverse": true, "as_text": true});
    assert_eq!(
        bodies(&pages(&client, "Stream/Range", range, "entries").await),
        ["e", "d", "c", "b"]
    );
    let deleted = client.ok("Stream/Delete", json!({"key": "stream", "ids": ["7-4", "9"]})).await;
    let trimmed = client.ok("Stream/Trim", json!({"key": "stream", "min_id": "7-3"})).await;
    assert_eq!([&deleted["deleted"], &trimmed["removed"]], [1, 2]);

    let streams = json!([{"key": "stream", "after": "7-1"}, {"key": "missing", "after": "$"}]);
    let read = client.ok("Stream/Read", json!({"streams": streams, "as_text": true})).await;
    assert_eq!(bodies(&read["streams"][0]["entries"]), ["c", "e"]);
    assert_eq!(each(&read["streams"], "/cursor/after"), ["7-5", "0-0"]);
    assert_eq!(each(&read["streams"], "/trimmed"), [true, false]);

    let tail = json!({"key": "stream", "after": "$", "as_text": true});
    let (mut tail, confirmation) = client.open("Stream/Tail", tail).await;
    assert_eq!(confirmation["batch"]["cursor"]["after"], "7-5");
    Kind::Stream.produce(&client, texts("f g")).await;
    assert_eq!(bodies(&tail.next().await["batch"]["entries"]), ["f", "g"]);
}

#[tokio::test]
async fn a_group_is_moved_described_and_deleted() {
    let (_broker, client) = start();
    let ids = Kind::Stream.produce(&client, texts("a b c")).await["ids"].take();
    client
        .ok("Stream/CreateGroup", json!({"key": "stream", "group": "workers", "after": "$"}))
        .await;
    client.ok("Stream/Seek", json!({"key": "stream", "group": "workers", "after": ids[0]})).await;
    assert_eq!(bodies(&Kind::Stream.receive(&client, 1).await), ["b"]);
    let retention = json!({"key": "stream", "retention": {"max_length": 1, "force": true}});
    let removed = client.ok("Stream/SetRetention", retention).await;
    assert_eq!(removed, json!({"removed": 2, "unfinished": 1}));

    let details = client.ok("Admin/DescribeKey", json!({"key": "stream"})).await;
    let (group, stream) = (&details["sources"][0], &details["stream"]);
    assert_eq!([&group["cursor"], &stream["first_id"]], [&ids[1], &ids[2]]);
    assert_eq!([&group["lag"], &stream["entries_added"], &stream["unfinished_removed"]], [1, 3, 1]);
    assert_eq!(each(&group["consumers"], "/name"), ["w"]);
    for existed in [true, false] {
        assert_eq!(
            client.ok("Stream/DeleteGroup", Kind::Stream.source()).await["deleted"],
            existed
        );
    }
}

#[tokio::test]
async fn each_way_to_settle_shows_among_the_pending_or_the_dead() {
    let (_broker, client) = start();
    for kind in Kind::ALL {
        let source = kind.create(&client).await;
        kind.produce(&client, texts("kept later released x y z")).await;
        let held = kind.receive(&client, 9).await;
        let (receipts, ids) = (each(&held, "/receipt"), each(&held, "/id"));
        for (method, request) in [
            ("Delivery/Extend", json!({"receipts": receipts[..1], "lease": "7200s"})),
            ("Delivery/Nack", json!({"receipts": receipts[1..2], "delay": "3600s"})),
            ("Delivery/Nack", json!({"receipts": receipts[2..3], "release": true})),
            ("Delivery/Nack", json!({"receipts": receipts[3..], "dead": true, "reason": "bad"})),
        ] {
            assert_eq!(client.ok(method, request).await["stale"], json!([]));
        }
        let pending =
            pages(&client, "Delivery/Pending", json!({"source": source}), "messages").await;
        let states = ["LEASED", "WAITING", "READY"].map(|state| format!("MESSAGE_STATE_{state}"));
        assert_eq!(each(&pending, "/state"), states);
        assert_eq!(each(&pending, "/attempts"), [1, 1, 0]);
        assert!(pending[0]["until"].as_str() > pending[1]["until"].as_str());
        let dead = pages(&client, "Delivery/ListDead", json!({"source": source}), "letters").await;
        assert_eq!((&each(&dead, "/id")[..], &dead[2]["reason"]), (&ids[3..], &json!("bad")));

        let redriven =
            client.ok("Delivery/Redrive", json!({"source": source, "ids": ids[3..4]})).await;
        let purged = client.ok("Delivery/PurgeDead", json!({"source": source, "all": true})).await;
        let acked = client.ok("Delivery/Ack", json!({"receipts": receipts[..2]})).await;
        assert_eq!([&redriven["redriven"], &purged["purged"]], [1, 2]);
        assert_eq!(acked["stale"], json!(receipts[1..2]));
        assert_eq!(kind.counts(&client).await, [2, 0, 1, 0]);
    }
}

#[tokio::test]
async fn a_policy_has_its_defaults_and_changes_only_the_fields_present() {
    let (_broker, client) = start();
    let set = async |mut request: Value| {
        request["source"] = Kind::List.source();
        client.ok("Delivery/SetPolicy", request).await["policy"].take()
    };
    let defaults = json!({
        "lease": "30s", "max_lease": "3600s", "backoff": "1s", "max_backoff": "300s",
        "max_attempts": 20, "max_pending": 1_000_000, "consumer_expiry": "3600s", "max_length": 0,
    });
    let mut expected = defaults.clone();
    for (field, value) in [("lease", json!("5s")), ("max_attempts", json!(0))] {
        expected[field] = value.clone();
        assert_eq!(set(json!({"policy": {field: value}})).await, expected);
    }
    assert_eq!(set(json!({"reset": true})).await, defaults);
}

#[tokio::test]
async fn consume_names_its_consumer_keeps_to_its_window_and_ends_when_that_is_deleted() {
    let (_broker, client) = start();
    for kind in Kind::ALL {
        let source = kind.create(&client).await;
        let request = json!({
            "source": {"key": "missing"}, "fallbacks": [source, source], "max_in_flight": 2, "as_text": true,
        });
        let (mut replies, confirmation) = client.open("Delivery/Consume", request).await;
        let other = client.ok("Delivery/Receive", json!({"source": source})).await;
        assert!(confirmation["consumer"] != "" && confirmation["consumer"] != other["consumer"]);
        kind.produce(&client, texts("a b c d")).await;
        let first = replies.next().await;
        assert_eq!(
            (bodies(&first["deliveries"]), &first["source"]),
            (vec![json!("a"), json!("b")], &source)
        );
        client.ok("Delivery/Ack", json!({"receipts": [first["deliveries"][0]["receipt"]]})).await;
        assert_eq!(bodies(&replies.next().await["deliveries"]), ["c"]);

        let delete = json!({"source": source, "consumer": confirmation["consumer"]});
        assert_eq!(client.ok("Delivery/DeleteConsumer", delete).await["released"], 2);
        assert_eq!(replies.try_next().await.unwrap(), None);
        assert_eq!(each(&kind.receive(&client, 9).await, "/attempt"), [1, 1, 1]);
    }
}

#[tokio::test]
async fn a_repeated_write_gets_its_first_reply_across_a_kill() {
    let (mut broker, client) = start();
    Kind::Stream.create(&client).await;
    let transaction = json!({"operations": Kind::ALL.map(|kind| kind.operation(texts("b")))});
    let mut writes = Kind::ALL.map(|kind| kind.write(texts("a"))).to_vec();
    writes.push(("Batch/Transact", transaction));
    let mut replies = Vec::new();
    for (method, request) in &mut writes {
        request["idempotency_key"] = "the same on every key".into();
        replies.push(client.ok(method, request.clone()).await);
    }
    broker.restart();
    let client = broker.client();
    for ((method, request), first) in writes.into_iter().zip(replies) {
        assert_eq!(client.ok(method, request).await, first);
    }
    for kind in Kind::ALL {
        assert_eq!(bodies(&kind.receive(&client, 9).await), ["a", "b"]);
    }
}

#[tokio::test]
async fn a_pipeline_answers_each_operation_in_order_and_goes_on_after_an_error() {
    let (_broker, client) = start();
    Kind::Delay.produce(&client, texts("a")).await;
    let held = receipts(&Kind::Delay.receive(&client, 1).await);
    let push = json!({"push": {"key": "list", "messages": texts("a"), "wait": "60s"}});
    client
        .ok("Delivery/SetPolicy", json!({"source": {"key": "list"}, "policy": {"max_length": 2}}))
        .await;
    let requests = [
        json!({"operations": [push, {"append": {"key": "list"}}, push]}),
        json!({}),
        json!({"operations": [push, {"extend": held}, {"nack": held}, {"ack": held}, {"publish": {"channel": "c"}}]}),
    ];
    let mut replies =
        client.send("Batch/Pipeline", Request::new(stream::iter(requests))).await.unwrap();
    let first = replies.next().await["results"].take();
    assert_eq!(each(&first, "/push/length"), [json!(1), Value::Null, json!(2)]);
    assert_eq!(first[1]["error"]["code"], Code::FailedPrecondition as i32);
    assert_eq!(replies.next().await["results"], json!([]));
    let last = replies.next().await["results"].take();
    assert_eq!(last[0]["error"]["reason"], "LIST_FULL", "no operation waits");
    assert_eq!(last[3]["ack"]["stale"], held["receipts"]);
    assert_eq!(last[4], json!({"publish": {"receivers": 0}}));
    assert_eq!(replies.try_next().await.unwrap(), None);
}

#[tokio::test]
async fn a_channel_makes_a_copy_for_each_matching_subscription() {
    let (_broker, client) = start();
    let request =
        json!({"channels": ["test", "a", "b"], "patterns": ["t[ea]st", "t*"], "as_text": true});
    let (mut replies, confirmation) = client.open("PubSub/Subscribe", request).await;
    let _other = client.open("PubSub/Subscribe", json!({"channels": ["b"]})).await;
    let channels = pages(&client, "PubSub/ListChannels", json!({}), "channels").await;
    assert_eq!(each(&channels, "/name"), ["a", "b", "test"]);
    assert_eq!(each(&channels, "/subscribers"), [1, 2, 1]);

    let mut expect = async |patterns: &[&str]| {
        let publish = json!({"channel": "test", "messages": texts("x")});
        assert_eq!(client.ok("PubSub/Publish", publish).await["receivers"], patterns.len());
        let mut copies = Vec::new();
        while copies.len() < patterns.len() {
            copies.extend(each(&replies.next().await["messages"], "/pattern"));
        }
        copies.sort_by_key(Value::to_string);
        assert_eq!(copies, patterns);
    };
    expect(&["", "t*", "t[ea]st"]).await;
    let update = json!({
        "subscription_id": confirmation["subscription_id"],
        "remove_channels": ["test"], "remove_patterns": ["t*"], "add_patterns": ["?est"],
    });
    assert_eq!(client.ok("PubSub/UpdateSubscription", update).await["subscriptions"], 4);
    expect(&["?est", "t[ea]st"]).await;
    assert_eq!(client.ok("Admin/ListKeys", json!({})).await["keys"], json!([]));
}

#[tokio::test]
async fn keys_are_listed_by_pattern_and_deleted() {
    let (_broker, client) = start();
    for kind in Kind::ALL {
        kind.produce(&client, texts("a")).await;
    }
    let all = pages(&client, "Admin/ListKeys", json!({}), "keys").await;
    assert_eq!(each(&all, "/type"), ["KEY_TYPE_DELAYED_SET", "KEY_TYPE_LIST", "KEY_TYPE_STREAM"]);
    for existed in [true, false] {
        assert_eq!(client.ok("Admin/DeleteKey", json!({"key": "list"})).await["deleted"], existed);
    }
    let some = client.ok("Admin/ListKeys", json!({"pattern": "*st*"})).await;
    assert_eq!(each(&some["keys"], "/key"), ["stream"]);
    assert_eq!(client.ok("Admin/Status", json!({})).await["keys"], 2);
}

/// Changes one byte of every copy of `body` in the log of a running broker.
pub fn damage(broker: &Broker, body: &str) {
    for file in fs::read_dir(broker.data_dir.join("log")).unwrap().map(|file| file.unwrap().path())
    {
        let mut start = vec![0; 1 << 20];
        let file = fs::File::options().read(true).write(true).open(file).unwrap();
        let len = file.read_at(&mut start, 0).unwrap();
        let copies = (0..).zip(start[..len].windows(body.len()));
        for (offset, _) in copies.filter(|(_, bytes)| *bytes == body.as_bytes()) {
            file.write_all_at(b"#", offset).unwrap();
        }
    }
}

#[tokio::test]
async fn a_damaged_message_fails_a_read_and_is_a_dead_letter_to_a_consumer() {
    let (broker, client) = start();
    for kind in Kind::ALL {
        kind.create(&client).await;
        kind.produce(&client, texts("a fragile b c fragile d")).await;
    }
    let ids = each(&client.ok("Stream/Range", json!({"key": "stream"})).await["entries"], "/id");
    damage(&broker, "fragile");
    let read = client.call("Stream/Read", json!({"streams": [{"key": "stream"}]})).await;
    assert!(read.unwrap_err().message().contains(ids[1].as_str().unwrap()));

    for kind in Kind::ALL {
        let range = client.call(&format!("{kind:?}/Range"), json!({"key": kind.key()})).await;
        assert_eq!(failure(range), (Code::DataLoss, "DAMAGED".into()));
        assert_eq!(bodies(&kind.receive(&client, 3).await), ["a", "b"]);
        let rest = match kind {
            Kind::List => {
                let pop = json!({"keys": ["list"], "max": 9, "as_text": true});
                each(&client.ok("List/Pop", pop).await["messages"], "/text")
            }
            Kind::Delay => {
                let pop = json!({"key": "delay", "max": 9, "as_text": true});
                bodies(&client.ok("Delay/PopDue", pop).await["items"])
            }
            Kind::Stream => bodies(&kind.receive(&client, 9).await),
        };
        assert_eq!(rest, ["c", "d"]);
        client.ok("Delivery/Redrive", json!({"source": kind.source(), "all": true})).await;
        let dead = client.ok("Delivery/ListDead", json!({"source": kind.source()})).await;
        assert_eq!(each(&dead["letters"], "/damaged"), [true, true]);
    }
}
