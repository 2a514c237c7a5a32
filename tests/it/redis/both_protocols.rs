//! Both protocols see the same data.

use super::*;
use crate::grpc::{damage, each};

#[tokio::test]
async fn a_list_is_first_in_first_out_whichever_end_redis_clients_push_to() {
    let broker = Broker::start();
    let (mut redis, grpc) = (broker.redis(), broker.client());
    for (key, push, pop) in [("l", "LPUSH", "RPOP"), ("r", "RPUSH", "LPOP")] {
        redis.expect(&format!("{push} {key} a b"), "2");
        let messages = json!([{"text": "c", "fields": [{"name": "k", "text": "v"}]}]);
        grpc.ok("List/Push", json!({"key": key, "messages": messages})).await;
        let popped = grpc.ok("List/Pop", json!({"keys": [key], "as_text": true})).await;
        assert_eq!(each(&popped["messages"], "/text"), ["a"]);
        redis.expect(
            &format!("LPOS {key} c; {pop} {key} 5"),
            if key == "l" { "0; [b, c]" } else { "1; [b, c]" },
        );
    }
    let mut waiter = broker.blocked("BRPOP l 0", 1);
    grpc.ok("List/Push", json!({"key": "l", "messages": [{"text": "d"}]})).await;
    assert_eq!(waiter.reply(), "[l, d]");
}

#[tokio::test]
async fn a_leased_message_is_hidden_from_redis_until_it_is_released() {
    let broker = Broker::start();
    let (mut redis, grpc) = (broker.redis(), broker.client());
    redis.expect("LPUSH jobs a b", "2");
    let received =
        grpc.ok("Delivery/Receive", json!({"source": {"key": "jobs"}, "consumer": "w"})).await;
    redis.expect("LRANGE jobs 0 -1", "[b]");
    grpc.ok("Delivery/DeleteConsumer", json!({"source": {"key": "jobs"}, "consumer": "w"})).await;
    redis.expect("RPOPLPUSH jobs mine; LRANGE jobs 0 -1; LREM mine 0 a", "a; [b]; 1");
    let receipts = json!({"receipts": each(&received["deliveries"], "/receipt")});
    assert_eq!(grpc.ok("Delivery/Ack", receipts.clone()).await["stale"], receipts["receipts"]);
}

#[tokio::test]
async fn a_sorted_set_is_a_delayed_set() {
    let broker = Broker::start();
    let (mut redis, grpc) = (broker.redis(), broker.client());
    let items =
        json!([{"id": "o1", "deliver_at": "2100-01-01T00:00:00Z", "message": {"text": "body"}}]);
    grpc.ok("Delay/Schedule", json!({"key": "later", "items": items})).await;
    redis.expect("ZRANGE later 0 -1 WITHSCORES", "[o1, 4102444800000]");
    redis.expect("ZADD later 1 o1 2 own +inf never", "2");
    let due = grpc.ok("Delay/PopDue", json!({"key": "later", "max": 9, "as_text": true})).await;
    assert_eq!(each(&due["items"], "/id"), ["o1", "own"]);
    assert_eq!(each(&due["items"], "/message/text"), ["body", "own"]);
    redis.expect("ZRANGE later 0 -1", "[never]");
}

#[tokio::test]
async fn an_entry_s_body_is_its_first_field() {
    let broker = Broker::start();
    let (mut redis, grpc) = (broker.redis(), broker.client());
    redis.expect("XADD s 1 body a k v; XADD s 2 k v body b", "1-0; 2-0");
    let range = grpc.ok("Stream/Range", json!({"key": "s", "as_text": true})).await;
    assert_eq!(each(&range["entries"], "/message/text"), ["a", ""]);
    assert_eq!(each(&range["entries"], "/message/fields/0/name"), ["k", "k"]);

    let mut waiter = broker.blocked("XREAD BLOCK 0 STREAMS s $", 1);
    let fields = json!([{"name": "k", "text": "v"}]);
    let messages = json!([{"text": "c", "fields": fields}, {"fields": fields}, {}]);
    grpc.ok("Stream/Append", json!({"key": "s", "messages": messages})).await;
    assert_like(&waiter.reply(), "[[s, [[*, [body, c, k, v]], [*, [k, v]], [*, [body, ]]]]]");
}

#[tokio::test]
async fn channels_are_shared() {
    let broker = Broker::start();
    let (mut subscriber, grpc) = (broker.redis(), broker.client());
    subscriber.expect("PSUBSCRIBE n*", "[psubscribe, n*, 1]");
    let (mut replies, _) =
        grpc.open("PubSub/Subscribe", json!({"channels": ["news"], "as_text": true})).await;
    broker.redis().expect("PUBLISH news a; SPUBLISH news b", "2; 0");
    assert_eq!(each(&replies.next().await["messages"], "/message/text"), ["a"]);
    grpc.ok(
        "PubSub/Publish",
        json!({"channel": "news", "messages": [{"text": "c"}, {"text": "d"}]}),
    )
    .await;
    for body in ["a", "c", "d"] {
        assert_eq!(subscriber.reply(), format!("[pmessage, n*, news, {body}]"));
    }
}

#[tokio::test]
async fn a_policy_gives_an_unchanged_group_reader_redelivery_and_dead_letters() {
    let broker = Broker::start();
    let (mut redis, grpc) = (broker.redis(), broker.client());
    let (read, source) =
        ("XREADGROUP GROUP g c BLOCK 0 STREAMS s >", json!({"key": "s", "group": "g"}));
    redis.expect("XADD s 1 body poison; XADD s 2 body fine; XGROUP CREATE s g 0", "1-0; 2-0; OK");
    redis.expect(read, "[[s, [[1-0, [body, poison]], [2-0, [body, fine]]]]]");
    redis.expect("XACK s g 2; XREADGROUP GROUP g c BLOCK 100 STREAMS s >", "1; nil");

    let policy = json!({"lease": "0.05s", "max_attempts": 3});
    grpc.ok("Delivery/SetPolicy", json!({"source": source, "policy": policy})).await;
    for _attempt in [2, 3] {
        redis.expect(read, "[[s, [[1-0, [body, poison]]]]]");
    }
    redis.until("XPENDING s g", "[0, ");
    let dead = grpc.ok("Delivery/ListDead", json!({"source": source, "as_text": true})).await;
    assert_eq!(each(&dead["letters"], "/message/text"), ["poison"]);
    assert_eq!(each(&dead["letters"], "/attempts"), [3]);

    grpc.ok("Delivery/SetPolicy", json!({"source": source, "policy": {"lease": "60s"}})).await;
    grpc.ok("Delivery/Redrive", json!({"source": source, "ids": ["1-0"]})).await;
    redis.expect(&format!("{read}; XNACK s g FATAL IDS 1 1"), "[[s, [[1-0, [body, poison]]]]]; 1");
    let dead = grpc.ok("Delivery/ListDead", json!({"source": source})).await;
    assert_eq!(each(&dead["letters"], "/reason"), ["XNACK FATAL"]);
}

/// DotNetWorkQueue issue 347.
#[tokio::test]
async fn an_ack_or_a_claim_by_id_makes_the_receipt_stale() {
    let broker = Broker::start();
    let (mut redis, grpc) = (broker.redis(), broker.client());
    redis.expect("XADD s 1 body a; XADD s 2 body b; XGROUP CREATE s g 0", "1-0; 2-0; OK");
    let receive = json!({"source": {"key": "s", "group": "g"}, "consumer": "w", "max": 2});
    let receipts = each(&grpc.ok("Delivery/Receive", receive).await["deliveries"], "/receipt");
    redis.expect("XPENDING s g", "[2, 1-0, 2-0, [[w, 2]]]");
    redis.expect("XACK s g 1; XCLAIM s g c 0 2 JUSTID", "1; [2-0]");
    assert_eq!(
        grpc.ok("Delivery/Ack", json!({"receipts": receipts})).await["stale"],
        json!(receipts)
    );
}

/// nats-server issue 7549.
#[tokio::test]
async fn a_damaged_message_is_an_error_to_a_reader_and_a_dead_letter_to_a_consumer() {
    let broker = Broker::start();
    let (mut redis, grpc) = (broker.redis(), broker.client());
    redis.ask("RPUSH l fragile a fragile b fragile; XGROUP CREATE s g 0 MKSTREAM");
    redis.ask("XADD s 1 body a; XADD s 2 body fragile; XADD s 3 body b");
    damage(&broker, "fragile");
    redis.expect("LRANGE l 1 3", "[a, -DAMAGED *offset*, b]");
    redis.expect("XRANGE s 2 +", "[-DAMAGED message 2-0 *, [3-0, [body, b]]]");
    redis.expect("BLPOP l 0; LPOP l 3; RPOPLPUSH l other", "-DAMAGED *; [a, b]; -DAMAGED *");
    redis.expect("XREADGROUP GROUP g c STREAMS s >", "[[s, [[1-0, [body, a]], [3-0, [body, b]]]]]");
    for (key, group, count) in [("l", "", 2), ("other", "", 1), ("s", "g", 1)] {
        let dead =
            grpc.ok("Delivery/ListDead", json!({"source": {"key": key, "group": group}})).await;
        assert_eq!(each(&dead["letters"], "/damaged"), vec![true; count]);
    }
}
