//! Faults that users of other queues have reported, where the connection matters. The others are in
//! `src/sim/scenarios/field_reports.rs`.

use std::{cell::RefCell, collections::HashSet, time::Duration};

use futures_util::{
    future::{join, join_all},
    stream,
};
use stowq::proto::{
    AckRequest, PublishRequest, ReceiveRequest, ScheduleItem, ScheduleRequest, SubscribeRequest,
};
use tokio::time::{sleep, timeout};
use tonic::{Code, Request};

use super::*;
use crate::harness::{failure, message, millis, source, text};

/// go-redis issue 697.
#[tokio::test]
async fn receives_whose_deadlines_keep_expiring_lose_nothing() {
    let (_broker, client) = start();
    for kind in Kind::ALL {
        let source = kind.create(&client).await;
        let policy = json!({"source": source, "policy": {"max_attempts": 0}});
        client.ok("Delivery/SetPolicy", policy).await;
        let request =
            json!({"source": source, "max": 200, "wait": "1s", "lease": "0.1s", "as_text": true});
        let (mut acked, mut expired) = (HashSet::new(), 0);
        let mut settle = async |reply: Value| {
            let deliveries = reply["deliveries"].as_array().unwrap();
            let ack = client.ok("Delivery/Ack", receipts(&reply["deliveries"])).await;
            let stale = ack["stale"].as_array().unwrap();
            for delivery in deliveries.iter().filter(|it| !stale.contains(&it["receipt"])) {
                assert!(acked.insert(delivery["message"].clone()), "an acked message returned");
            }
        };
        // A call is given up by its deadline, or by being dropped, before, amid or after its lease.
        let mut patience = Duration::from_micros(100);
        for round in 0..100 {
            let mut hasty = Request::new(stream::iter([request.clone()]));
            hasty.set_timeout(patience + Duration::from_millis(25 * (round % 2)));
            let receive = async { client.send("Delivery/Receive", hasty).await?.try_next().await };
            let messages = (0..100).map(|n| json!({"text": format!("{round} {n}")})).collect();
            match tokio::join!(timeout(patience, receive), kind.produce(&client, messages)).0 {
                Ok(Ok(Some(reply))) => {
                    settle(reply).await;
                    patience /= 2;
                }
                _ => {
                    expired += 1;
                    patience = patience * 5 / 4 + Duration::from_micros(200);
                }
            }
        }
        while kind.counts(&client).await != [0; 4] {
            settle(client.ok("Delivery/Receive", request.clone()).await).await;
        }
        let done = acked.len();
        assert!(done == 10_000 && expired > 10, "{done} acked, {expired} calls given up");
    }
}

/// sidekiq issue 843.
#[tokio::test]
#[ignore = "takes a minute; .ci/run runs it"]
async fn kills_amid_a_million_overdue_messages_leave_each_in_one_state() {
    const TOTAL: usize = 1_000_000;
    let (mut broker, client) = start();
    for first in (0..TOTAL).step_by(10_000) {
        let items = (first..first + 10_000)
            .map(|n| ScheduleItem { message: Some(message(n.to_string())), ..Default::default() });
        let request = ScheduleRequest {
            key: Kind::Delay.key(),
            items: items.collect(),
            ..Default::default()
        };
        client.delay().schedule(request).await.unwrap();
    }
    let seen = RefCell::new(HashSet::new());
    let receive = ReceiveRequest {
        source: source(&Kind::Delay.key(), ""),
        consumer: "w".into(),
        max: 1_000,
        lease: millis(600_000),
        ..Default::default()
    };
    // Works until the broker or the messages are gone, and returns the ack that got no answer.
    let work = async |client: Client| loop {
        let reply = client.delivery().receive(receive.clone()).await.ok()?.into_inner();
        let mut ack = AckRequest::default();
        for delivery in reply.deliveries {
            assert!(seen.borrow_mut().insert(text(&delivery.message.unwrap())), "it came twice");
            ack.receipts.push(delivery.receipt);
        }
        if ack.receipts.is_empty() {
            return None;
        }
        if client.delivery().ack(ack.clone()).await.is_err() {
            return Some(ack);
        }
    };
    for quarter in 1..=3 {
        let workers = join_all((0..4).map(|_| work(broker.client())));
        let kill = async {
            while seen.borrow().len() < quarter * TOTAL / 4 {
                sleep(Duration::from_millis(1)).await;
            }
            broker.kill();
        };
        let (unanswered, ()) =
            timeout(Duration::from_secs(240), join(workers, kill)).await.expect("they stopped");
        broker.restart();
        let client = broker.client();
        for ack in unanswered.into_iter().flatten() {
            client.delivery().ack(ack).await.unwrap();
        }
        // What is still leased was in replies that the kill cut off.
        let leaver = json!({"source": Kind::Delay.source(), "consumer": "w"});
        client.ok("Delivery/DeleteConsumer", leaver).await;
        let unseen = (TOTAL - seen.borrow().len()) as u64;
        assert_eq!(Kind::Delay.counts(&client).await, [unseen, 0, 0, 0]);
    }
    work(broker.client()).await;
    let seen = seen.take();
    assert!(seen.len() == TOTAL && (0..TOTAL).all(|n| seen.contains(&n.to_string())));
    assert_eq!(Kind::Delay.counts(&broker.client()).await, [0; 4]);
}

/// jedis-mock issue 771. The scenario of that name checks the order.
#[tokio::test]
async fn a_waiting_pop_whose_client_has_gone_takes_nothing() {
    let (broker, client) = start();
    let pop = json!({"keys": ["list"], "wait": "30s", "as_text": true});
    let gone = broker.client();
    let subscription = gone.open("PubSub/Subscribe", json!({"channels": ["here"]})).await;
    timeout(Duration::from_millis(100), gone.ok("List/Pop", pop.clone())).await.unwrap_err();
    drop((gone, subscription));
    let push = async {
        while client.ok("PubSub/ListChannels", json!({})).await["channels"] != json!([]) {}
        Kind::List.produce(&client, texts("x y")).await
    };
    let (b, c, _) =
        tokio::join!(client.ok("List/Pop", pop.clone()), client.ok("List/Pop", pop), push);
    let popped = each(&json!([b, c]), "/messages/0/text");
    assert!(popped == ["x", "y"] || popped == ["y", "x"], "{popped:?}");
}

/// redis issue 6887.
#[tokio::test]
async fn deleting_a_stream_ends_its_consume_with_not_found() {
    let (_broker, client) = start();
    let source = Kind::Stream.create(&client).await;
    let (mut replies, _) = client.open("Delivery/Consume", json!({"source": source})).await;
    client.ok("Admin/DeleteKey", json!({"key": "stream"})).await;
    assert_eq!(failure(replies.try_next().await), (Code::NotFound, "GROUP_NOT_FOUND".into()));
}

/// go-redis issue 915.
#[tokio::test]
async fn nothing_published_right_after_a_confirmation_is_missed() {
    let (broker, subscriber) = start();
    let publisher = broker.client();
    let rounds = async |first: u32| {
        for channel in (first..1_000).step_by(10).map(|n| n.to_string()) {
            let request =
                SubscribeRequest { channels: vec![channel.clone()], ..Default::default() };
            let mut replies = subscriber.pubsub().subscribe(request).await.unwrap().into_inner();
            replies.message().await.unwrap();
            let request = PublishRequest { channel, messages: vec![message("x")] };
            assert_eq!(publisher.pubsub().publish(request).await.unwrap().get_ref().receivers, 1);
            assert_eq!(replies.message().await.unwrap().unwrap().messages.len(), 1);
        }
    };
    join_all((0..10).map(rounds)).await;
}

/// KurrentDB issue 2544. What the broker holds for it is bounded because it is cut off.
#[tokio::test]
async fn a_subscriber_that_stops_reading_is_cut_off_and_told_while_others_go_on() {
    let (broker, client) = start();
    let request = SubscribeRequest { channels: vec!["news".into()], ..Default::default() };
    let mut healthy = client.pubsub().subscribe(request).await.unwrap().into_inner();
    healthy.message().await.unwrap();
    let request = json!({"channels": ["news"], "as_text": true});
    let (mut stalled, _) = broker.client().open("PubSub/Subscribe", request).await;

    let publish =
        PublishRequest { channel: "news".into(), messages: vec![message(vec![0; 1 << 20])] };
    let mut receivers = Vec::new();
    for _ in 0..48 {
        receivers.push(client.pubsub().publish(publish.clone()).await.unwrap().get_ref().receivers);
        while healthy.message().await.unwrap().unwrap().messages.is_empty() {}
    }
    assert_eq!([receivers[30], receivers[47]], [2, 1]);
    assert_eq!(failure(stalled.end().await), (Code::ResourceExhausted, "SLOW_SUBSCRIBER".into()));
}

/// envoy issue 6464. Each reply is awaited for 30 s, as a proxy would.
#[tokio::test]
#[ignore = "takes 15 s; .ci/run runs it"]
async fn idle_streams_send_heartbeats() {
    let (_broker, client) = start();
    let idle = async |method, request, field| {
        let (mut replies, _) = client.open(method, request).await;
        assert_eq!(replies.next().await.pointer(field), Some(&json!([])), "{method}");
        replies
    };
    let (mut consume, ..) = tokio::join!(
        idle(
            "Delivery/Consume",
            json!({"source": {"key": "list"}, "as_text": true}),
            "/deliveries"
        ),
        idle("Stream/Tail", json!({"key": "stream"}), "/batch/entries"),
        idle("PubSub/Subscribe", json!({"channels": ["news"]}), "/messages"),
    );
    Kind::List.produce(&client, texts("a")).await;
    assert_eq!(bodies(&consume.next().await["deliveries"]), ["a"]);
}

/// graph-node issue 4319. The stock client refuses a reply over 4 MiB.
#[tokio::test]
async fn large_messages_come_in_replies_that_fit_and_only_those_are_leased() {
    let (_broker, client) = start();
    let large = json!({"text": "x".repeat(1 << 20)});
    for (kind, total) in [(Kind::List, 100), (Kind::Delay, 10), (Kind::Stream, 10)] {
        let group = kind.create(&client).await["group"].take();
        for _ in 0..total / 10 {
            kind.produce(&client, vec![large.clone(); 10]).await;
        }
        client.ok(&format!("{kind:?}/Range"), json!({"key": kind.key(), "as_text": true})).await;
        let source = source(&kind.key(), group.as_str().unwrap());
        let request =
            ReceiveRequest { source, max: 100, lease: millis(600_000), ..Default::default() };
        let mut leased = 0;
        while leased < total {
            let reply = client.delivery().receive(request.clone()).await.unwrap().into_inner();
            assert_eq!(reply.deliveries.len() as u64, (total - leased).min(3));
            leased += reply.deliveries.len() as u64;
            assert_eq!(kind.counts(&client).await, [total - leased, leased, 0, 0]);
        }
    }
}
